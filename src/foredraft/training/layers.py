"""Starts a draft from some of a model's decoder layers."""

import json
import re
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from foredraft.core.errors import InputError, ModelError
from foredraft.hub.checkpoint import Checkpoint
from foredraft.training.student import copy_settings

_DEPTHS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers")
_IN_LAYER = re.compile(r"(?P<stack>(?:\D[^.]*\.)+)(?P<layer>\d+)(?P<rest>\..+)")
_SHARED = "relative_attention_bias"  # T5 keeps it in its first layer, for all of them.


def choose(checkpoint: Checkpoint, requested: int | tuple[int, ...]) -> list[int]:
    """A count is spread evenly from the first layer to the last."""
    depth = getattr(checkpoint.config, _depth_key(checkpoint))
    if isinstance(requested, int):
        if 0 < requested <= depth:
            return [round(i * (depth - 1) / max(requested - 1, 1)) for i in range(requested)]
    elif list(requested) == sorted(set(requested)) and requested[-1] < depth:
        return list(requested)
    raise InputError(
        f"{checkpoint.name} has {depth} layers. Give --layers a count from 1 to {depth}, or rising "
        f"numbers from 0 to {depth - 1}."
    )


def cut(checkpoint: Checkpoint, layers: list[int], folder: Path) -> None:
    """Writes a model of those layers. The others are never read."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if new := renamed(name, layers, checkpoint.kind):
            with safe_open(tensor.path, "pt") as file:
                tensors[new] = file.get_tensor(name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    copy_settings(checkpoint, folder)
    cut_config(checkpoint, layers, folder)


def cut_config(checkpoint: Checkpoint, layers: list[int], folder: Path) -> None:
    config, key = checkpoint.config, _depth_key(checkpoint)
    written = json.loads((folder / "config.json").read_bytes())
    written[config.attribute_map.get(key, key)] = len(layers)
    for name, value in config.to_dict().items():  # Such as layer_types.
        if "layer" in name and isinstance(value, list) and len(value) == getattr(config, key):
            written[name] = [value[layer] for layer in layers]
    (folder / "config.json").write_text(json.dumps(written, indent=2) + "\n")


def renamed(name: str, layers: list[int], kind: str) -> str | None:
    found = _IN_LAYER.fullmatch(name)
    if not found or _SHARED in name or (kind != "text" and "decoder" not in found["stack"]):
        return name
    if (layer := int(found["layer"])) not in layers:
        return None
    return f"{found['stack']}{layers.index(layer)}{found['rest']}"


def _depth_key(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    key = next((key for key in _DEPTHS if isinstance(getattr(config, key, None), int)), None)
    if key is None or config.model_type != checkpoint.model_type:
        raise ModelError(
            f"{checkpoint.name} is not one plain stack of layers, so --layers cannot cut it. Start "
            "from a small model with --draft."
        )
    return key
