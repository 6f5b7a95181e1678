import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from runtimes.passes import divergence, load, prefill, reference, text
from safetensors.torch import load_file, save_file
from tiny import LONGROPE, YARN

from foredraft.core.contracts import chain
from foredraft.hub.registry import open_checkpoint

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = [
    ("mistral", {}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 2}),
    ("mistral", {"sliding_window": 64}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen3", {}),
    ("qwen3", {"attention_bias": True}),
    ("qwen3", {"rope_parameters": {**YARN, "attention_factor": 0.8, "truncate": False}}),
    ("phi3", {"sliding_window": 33}),
    ("phi3", {"partial_rotary_factor": 0.5}),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 160}),
    ("gemma", {"num_key_value_heads": 1}),
    ("gemma", {"hidden_act": "gelu"}),
    ("gemma2", {}),
    ("gemma2", {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gemma3_text", {}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("llama", {"num_key_value_heads": 4}),
    ("llama", {"num_key_value_heads": 1}),
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True}),
    ("llama", {"mlp_bias": True}),
    ("llama", {"head_dim": 22}),
    ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1}),
    ("llama", {"rope_parameters": LLAMA3_ROPE}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 3.0}}),
    ("smollm3", {}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 20, "rope_parameters": YARN}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("granitemoe", {}),
    ("granitemoeshared", {}),
    ("ministral", {}),
    ("ministral3", {}),
    ("mixtral", {}),
    ("mixtral", {"sliding_window": 20, "num_experts_per_tok": 1}),
    ("olmo2", {}),
    ("olmo3", {}),
    ("olmo3", {"rope_scaling": {**YARN, "attention_factor": 1.2}}),
    ("qwen3_moe", {}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ("gpt_oss", {}),
    ("gpt2", {"tie_word_embeddings": False}),
    ("gpt2", {"n_embd": 39, "n_head": 3, "n_inner": 77}),
    ("gpt2", {"activation_function": "relu", "layer_norm_epsilon": 0.1}),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
]
PROSE = (
    "The lighthouse keeper climbed the 112 steps each evening, trimmed the wick and wrote the "
    "weather in his log. One night in March the fog came in so thick that he could not see the "
    "rail, and he rang the bell until morning.\n\ndef mean(values):\n    return sum(values) / "
    "len(values)\n\nThe sky is blue because"
)


def assert_matches_transformers(folder):
    tokens = text(150)
    np.testing.assert_allclose(prefill(load(folder), tokens), reference(folder, tokens), atol=2e-4)


def rewritten(folder, destination, change):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    return destination


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
def test_any_stored_form_matches_transformers(checkpoint, kind, dtype, sharded):
    folder = checkpoint(kind, dtype=dtype, shard="30KB" if sharded else "1GB")
    assert (len(list(folder.glob("*.safetensors"))) > 1) == sharded
    assert_matches_transformers(folder)


@pytest.mark.parametrize(("kind", "changes"), VARIANTS, ids=lambda value: str(value)[:44])
def test_variant_matches_transformers(checkpoint, kind, changes):
    assert_matches_transformers(checkpoint(kind, **changes))


def test_long_rope_gives_each_token_the_logits_of_the_text_up_to_it(checkpoint):
    folder = checkpoint("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=64)
    model, tokens = load(folder), text(150)
    expected = np.vstack([reference(folder, tokens[:64]), reference(folder, tokens)[64:]])
    assert model.context == 256
    np.testing.assert_allclose(prefill(model, tokens), expected, atol=2e-4)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_in_stacks(checkpoint, tmp_path, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(kind))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in open_checkpoint(str(tmp_path)).tensors
    assert_matches_transformers(tmp_path)


def test_gpt_oss_in_mxfp4_is_close_to_what_transformers_makes_of_it(checkpoint, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, packed = checkpoint("gpt_oss", num_experts_per_tok=6), {}
    torch.manual_seed(0)
    for name, stack in load_file(source / "model.safetensors").items():
        if name.endswith("_proj"):
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            packed[f"{name}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)

    def widened(name):
        pair = packed[f"{name}_blocks"], packed[f"{name}_scales"]
        return convert_moe_packed_tensors(*pair).float().contiguous()

    def widen(tensors):
        return {name: widened(name) if name.endswith("_proj") else t for name, t in tensors.items()}

    def pack(tensors):
        return {name: t for name, t in tensors.items() if not name.endswith("_proj")} | packed

    expected = reference(rewritten(source, tmp_path / "wide", widen), text(50))
    config = rewritten(source, tmp_path / "packed", pack) / "config.json"
    method = {"quantization_config": {"quant_method": "mxfp4"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | method))
    assert 0 < divergence(expected, prefill(load(config.parent), text(50))) < 1e-3


@pytest.mark.parametrize(("weights", "bound"), [("int8", 0.002), ("int4", 0.2)])
def test_experts_that_calibration_does_not_reach_are_quantized_as_well(
    checkpoint, monkeypatch, weights, bound
):
    monkeypatch.setattr("foredraft.runtimes.native.calibration.sample_tokens", lambda _: [1, 1])
    folder = checkpoint("granitemoe", logits_scaling=1.0)
    exact, quantized = load(folder), load(folder, weights)
    assert quantized.weight_bytes < exact.weight_bytes / 2
    assert 0 < divergence(prefill(exact, text(150)), prefill(quantized, text(150))) < bound


@pytest.mark.parametrize("kind", ["mistral", "ministral3"])
def test_the_language_model_of_mistral_3_matches_transformers(tmp_path, kind):
    own = {"model_type": kind, "vocab_size": 300, "initializer_range": 0.2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config=tiny.CONFIGS[kind] | own,
        vision_config={**vision, "model_type": "pixtral", "num_attention_heads": 2},
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    (model := transformers.Mistral3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    expected = model(torch.tensor([text(150)])).logits[0].detach()
    np.testing.assert_allclose(prefill(load(tmp_path), text(150)), expected, atol=2e-4)


def test_a_mistral_with_layer_types_has_a_window_only_on_those_layers(checkpoint, tmp_path):
    shutil.copytree(checkpoint("mistral"), tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    kinds = {"layer_types": ["full_attention", "sliding_attention"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | kinds))
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("original_names", [True, False])
def test_the_language_model_of_a_multimodal_gemma_matches_transformers(
    tmp_path, caplog, original_names
):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config={**tiny.CONFIGS["gemma3_text"], "vocab_size": 300, "initializer_range": 0.2},
        vision_config={**vision, "num_attention_heads": 2, "image_size": 32, "patch_size": 16},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(
        tmp_path, save_original_format=original_names
    )
    prefix = "language_model.model" if original_names else "model.language_model"
    assert f"{prefix}.norm.weight" in open_checkpoint(str(tmp_path)).tensors
    assert_matches_transformers(tmp_path)
    assert "unused" not in caplog.text


def test_a_trimmed_head_is_soft_capped_like_a_whole_one(checkpoint):
    model, tokens = load(checkpoint("gemma2")), text(5)
    trimmed = model.forward([chain(model.open(), tokens, 5)], [1, 2])
    np.testing.assert_array_equal(trimmed[:, 16:48], prefill(model, tokens)[:, 16:48])
    assert np.isneginf(trimmed[:, 48:]).all()


def test_checkpoint_of_the_bare_model_needs_no_prefix(checkpoint, tmp_path):
    def strip(tensors):
        return {name.removeprefix("transformer."): value for name, value in tensors.items()}

    assert_matches_transformers(rewritten(checkpoint("gpt2"), tmp_path, strip))


def test_layers_of_mixed_types_can_share_a_matrix(checkpoint, tmp_path):
    def mix(tensors):
        types = {"k_proj": torch.bfloat16, "v_proj": torch.float16}
        return {
            name: value.to(types.get(name.split(".")[-2], torch.float32))
            for name, value in tensors.items()
        }

    assert_matches_transformers(rewritten(checkpoint(), tmp_path, mix))


def test_tied_table_may_be_stored_under_the_heads_name(checkpoint, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        return tensors

    assert_matches_transformers(rewritten(checkpoint(tie_word_embeddings=True), tmp_path, rename))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_matrices_read_in_many_chunks_match_transformers(checkpoint, monkeypatch, kind):
    monkeypatch.setattr("foredraft.runtimes.native.matrices._CHUNK_BYTES", 1)
    assert_matches_transformers(checkpoint(kind))


# Some rows of GPT-2's logits lie near -200, where the two attention implementations of transformers
# differ from each other by 1.8e-3. So a few of its rows get an allowance for their size.
@pytest.mark.parametrize(
    ("name", "rtol"), [("HuggingFaceTB/SmolLM2-135M", 0), ("openai-community/gpt2", 2e-5)]
)
def test_real_model_has_the_logits_and_greedy_tokens_of_transformers(name, rtol):
    source, model = open_checkpoint(name), load(name)
    prompt = source.tokenizer.encode(PROSE, model.context, add_special_tokens=True)
    cache, rows, unseen = model.open(), [], prompt
    for _ in range(32):
        rows.append(model.forward([chain(cache, unseen, len(unseen))]))
        cache.commit(range(len(unseen)))
        unseen = [int(rows[-1][-1].argmax())]
    logits, expected = np.vstack(rows), reference(source.folder, cache.tokens)
    np.testing.assert_allclose(logits, expected, rtol=rtol, atol=1e-3)
    assert np.mean(np.abs(logits - expected).max(1) <= 1e-3) >= 0.9
    ours = np.take_along_axis(expected, logits.argmax(1)[:, None], 1)[:, 0]
    assert (expected.max(1) - ours <= 1e-3).all()


@pytest.mark.parametrize(("weights", "bound"), [("int8", 0.003), ("int4", 0.2)])
def test_real_model_stays_close_when_quantized(weights, bound):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = open_checkpoint(name).tokenizer.encode(PROSE, 1000, add_special_tokens=True)
    quantized = prefill(load(name, weights), tokens)
    assert 0 < divergence(prefill(load(name), tokens), quantized) < bound
