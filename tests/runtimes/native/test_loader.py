import json
import shutil

import pytest
import torch
from runtimes.passes import divergence, load, loaded, prefill, text
from safetensors.torch import load_file, save_file

from foredraft import _native
from foredraft.core.errors import ModelError
from foredraft.hub.checkpoint import Checkpoint
from foredraft.runtimes.native.loader import WEIGHT_FORMATS, Plan


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("sample", [[], [5], [10**6, *text(300)]], ids=["none", "short", "long"])
def test_quantized_model_stays_close_to_the_stored_one(checkpoint, kind, sample):
    stored = prefill(loaded(checkpoint(kind)), text(100))
    int8, int4 = (
        divergence(stored, prefill(load(checkpoint(kind), weights, sample=sample), text(100)))
        for weights in ("int8", "int4")
    )
    assert 0 < int8 < 0.005 < int4 < 0.3


@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_progress_adds_up_to_the_planned_size(checkpoint, weights):
    plan, sizes = Plan(Checkpoint(str(checkpoint("gpt2"))), weights), []
    model = plan.load(_native.Runtime("portable", 1), text(5), sizes.append)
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
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'", "gpt2, llama"),
        ("llama", {"model_type": None}, "architecture", "gpt2, llama"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized", "original"),
        ("llama", {"vocab_size": 300}, "[257, 48], but the config implies [300, 48]", "Use the"),
        ("llama", {"intermediate_size": 99}, "gate_proj.weight has the shape", "Use the"),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight has the shape", "Use the"),
        ("llama", {"num_hidden_layers": 10**9}, "lack layers.2.", "Use the"),
        ("llama", {"attention_bias": True}, "lack layers.0.self_attn.q_proj.bias", "Use the"),
        ("llama", {"hidden_act": "mish"}, "activation to 'mish'", "Pick a model"),
        ("llama", {"head_dim": 10**12}, "head_dim", "Pick a model"),
        ("llama", {"hidden_size": "wide"}, "not valid", "Restore"),
        ("llama", {"num_attention_heads": 0}, "not valid", "Restore"),
        ("llama", {"max_position_embeddings": 0}, "context holds 0", "Restore"),
        ("llama", {"rope_parameters": {"rope_theta": -1}}, "not valid", "Restore"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "not valid", "Restore"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 0}}, "valid", "Restore"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "'proportional'", "Pick a"),
        ("llama", {"rms_norm_eps": -1.0}, "not valid", "Restore"),
        ("gpt2", {"n_positions": 512}, "wpe.weight has the shape", "Use the"),
        ("gpt2", {"n_head": 5}, "c_proj.weight has the shape", "Use the"),
        ("gpt2", {"n_head": -4}, "config.json", "Restore"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention", "Pick a model"),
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
    assert "lm_head.weight is stored as I8. Use a checkpoint in bfloat16" in refusal(tmp_path)


def test_memory_that_runs_out_while_loading_gives_a_cure(checkpoint, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr("foredraft.hub.tensors.Tensor.read", exhausted)
    assert "Memory ran out while loading . Free some" in refusal(checkpoint())
