import json
import shutil

import numpy as np
import pytest
import torch
from runtimes.passes import divergence, load, loaded, prefill, reference, text
from safetensors.torch import load_file, save_file

from foredraft import _native
from foredraft.core.errors import ModelError
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.loader import WEIGHT_FORMATS, Plan


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("tokenizer", [True, False], ids=["calibrated", "without a tokenizer"])
def test_quantized_model_stays_close_to_the_stored_one(checkpoint, tmp_path, kind, tokenizer):
    ignore = None if tokenizer else shutil.ignore_patterns("tokenizer*")
    folder = shutil.copytree(checkpoint(kind), tmp_path / "model", ignore=ignore)
    stored = prefill(loaded(checkpoint(kind)), text(100))
    int8, int4 = (
        divergence(stored, prefill(load(folder, weights), text(100)))
        for weights in ("int8", "int4")
    )
    assert 0 < int8 < 0.005 < int4 < 0.3


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spoilt", [False, True], ids=["exact", "one late value needs more bits"])
def test_float32_that_was_widened_is_narrowed_only_without_loss(
    checkpoint, tmp_path, narrow, spoilt
):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    stored = load_file(checkpoint() / "model.safetensors")
    tensors = {name: tensor.to(narrow).float() for name, tensor in stored.items()}
    tensors["lm_head.weight"][200, 7] += 10.123 * spoilt
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert 2 * Plan(Checkpoint(str(tmp_path)), "stored").bytes == loaded(checkpoint()).weight_bytes
    found, expected = prefill(load(tmp_path), text(20)), reference(tmp_path, text(20))
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_progress_adds_up_to_the_planned_size(checkpoint, weights):
    plan, sizes = Plan(Checkpoint(str(checkpoint("gpt2"))), weights), []
    model = plan.load(_native.Runtime("portable", 1), sizes.append)
    assert sum(sizes) == plan.bytes == model.weight_bytes


def test_tied_table_is_held_once(checkpoint):
    untied, tied = (
        Plan(Checkpoint(str(checkpoint(tie_word_embeddings=tie))), "stored").bytes
        for tie in (False, True)
    )
    assert untied - tied == _native.Matrix.bytes_for(_native.Format.f32, 257, 48)


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        load(folder)
    message = str(caught.value).replace(str(folder), "")
    assert len(message) < 350
    assert "\n" not in message
    return message


@pytest.mark.parametrize(
    ("kind", "changes", "cause", "cure"),
    [
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'", "native runtime"),
        ("llama", {"model_type": None}, "architecture", "Upgrade transformers"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized", "native"),
        ("llama", {"vocab_size": 300}, "[257, 48], but the config implies [300, 48]", "Use the"),
        ("llama", {"intermediate_size": 99}, "gate_proj.weight has the shape", "Use the"),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight has the shape", "Use the"),
        ("llama", {"num_hidden_layers": 10**9}, "lack layers.2.", "Use the"),
        ("llama", {"attention_bias": True}, "lack layers.0.self_attn.q_proj.bias", "Use the"),
        ("llama", {"hidden_act": "mish"}, "activation to 'mish'", "native runtime"),
        ("llama", {"head_dim": 10**12}, "head_dim", "native runtime"),
        ("llama", {"hidden_size": "wide"}, "not valid", "Restore"),
        ("llama", {"num_attention_heads": 0}, "not valid", "Restore"),
        ("llama", {"max_position_embeddings": 0}, "context holds 0", "Restore"),
        ("llama", {"rope_parameters": {"rope_theta": -1}}, "not valid", "Restore"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "not valid", "Restore"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 0}}, "valid", "Restore"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "'proportional'", "native"),
        ("llama", {"rms_norm_eps": -1.0}, "not valid", "Restore"),
        ("gpt2", {"n_positions": 512}, "wpe.weight has the shape", "Use the"),
        ("gpt2", {"n_head": 5}, "c_proj.weight has the shape", "Use the"),
        ("gpt2", {"n_head": -4}, "config.json", "Restore"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention", "native runtime"),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_config_that_cannot_be_run_gives_cause_and_cure(
    checkpoint, tmp_path, kind, changes, cause, cure
):
    shutil.copytree(checkpoint(kind), tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    message = refusal(tmp_path)
    assert cause in message
    assert cure in message


def test_tensor_of_another_type_is_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path, dirs_exist_ok=True)
    tensors = load_file(checkpoint() / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, tmp_path / "model.safetensors")
    assert "lm_head.weight is stored as I8, and the native runtime reads only" in refusal(tmp_path)


def test_memory_that_runs_out_while_loading_gives_a_cure(checkpoint, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr("foredraft.hub.tensors.Tensor.read", exhausted)
    assert "Memory ran out while loading . Free some" in refusal(checkpoint())
