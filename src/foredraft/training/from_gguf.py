"""Starts a draft from a GGUF file, which torch cannot load."""

import copy
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from foredraft.core.errors import ModelError
from foredraft.hub.checkpoint import Checkpoint
from foredraft.training import layers


def write_folder(checkpoint: Checkpoint, chosen: list[int] | None, folder: Path) -> None:
    """The model, or its `chosen` layers, in the transformers format and with the same values."""
    config = copy.deepcopy(checkpoint.config)
    if getattr(config, "num_experts_per_tok", None):
        raise ModelError(
            f"{checkpoint.name} is a mixture of experts, which can be trained only from the "
            "transformers format. Give that, or a small dense model, as --draft."
        )
    rope = getattr(config, "rope_parameters", {})
    if factors := rope.pop("frequency_factors", None):  # They come from these settings of Llama 3.
        rope |= {"rope_type": "llama3", "factor": max(factors), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config.eos_token_id = checkpoint.generation_config["eos_token_id"]
    config.save_pretrained(folder)
    checkpoint.tokenizer.save(folder)
    tensors = {
        new: np.ascontiguousarray(tensor.values().reshape(tensor.shape))
        for name, tensor in checkpoint.tensors.items()
        if (new := layers.renamed(name, chosen, checkpoint.kind) if chosen else name)
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if chosen:
        layers.cut_config(checkpoint, chosen, folder)
