import shutil

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runtimes.passes import divergence, load, loaded, same_bits, text
from safetensors.torch import load_file, save_file
from transformers.models.t5.modeling_t5 import T5Attention

from foredraft import _native
from foredraft.core.contracts import EncoderInput, Segment, chain
from foredraft.hub.registry import open_checkpoint
from foredraft.runtimes.native.architectures.t5 import _buckets
from foredraft.runtimes.native.encoder import NativeEncoder
from foredraft.runtimes.native.loader import NativeLoader

KINDS = ["t5", "bart", "whisper"]
VARIANTS = [
    *((kind, {}) for kind in KINDS),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("t5", {"num_decoder_layers": 3, "dtype": torch.bfloat16}),
    ("t5", {"relative_attention_num_buckets": 10, "relative_attention_max_distance": 20}),
    ("bart", {"scale_embedding": True, "activation_function": "relu"}),
    ("bart", {"tie_word_embeddings": False, "encoder_layers": 1}),
    ("whisper", {"num_mel_bins": 33, "dtype": torch.float16, "tie_word_embeddings": False}),
]


def source_for(kind, size=170, seed=1):
    if kind != "whisper":
        return EncoderInput(text(size, seed))
    return EncoderInput(samples=np.random.default_rng(seed).normal(0, 0.1, 320 * size).astype("f"))


def decode(model, source, tokens):
    return model.forward([chain(model.open(source), tokens, len(tokens))])


def reference(folder, kind, source, tokens):
    model = tiny.HEADS[kind].from_pretrained(folder, dtype=torch.float32)
    read = open_checkpoint(str(folder)).features(source) if kind == "whisper" else source.tokens
    with torch.no_grad():
        found = model(torch.tensor(read)[None], decoder_input_ids=torch.tensor([tokens]))
    return found.logits[0].numpy()


@pytest.mark.parametrize(("kind", "changes"), VARIANTS, ids=lambda value: str(value)[:44])
def test_variant_matches_transformers(checkpoint, kind, changes):
    folder, source, tokens = checkpoint(kind, **changes), source_for(kind), text(150)
    expected = reference(folder, kind, source, tokens)
    found = decode(load(folder), source, tokens)
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("size", [1, 64, 65, 256])
def test_source_of_any_length_matches_transformers(checkpoint, kind, size):
    source = source_for(kind, size)
    expected = reference(checkpoint(kind), kind, source, text(5))
    found = decode(loaded(checkpoint(kind)), source, text(5))
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "reach"), [(32, 128), (32, 256), (64, 256), (16, 100), (8, 32)])
def test_relative_positions_fall_into_the_buckets_of_transformers(count, reach, causal):
    offsets = torch.arange(-reach - 50, reach + 51)
    expected = T5Attention._relative_position_bucket(offsets, not causal, count, reach)
    assert np.pad(_buckets(count, reach, causal), 50, "edge").tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("kind", "weights"), [*((kind, "stored") for kind in KINDS), ("t5", "int4"), ("bart", "int8")]
)
@settings(max_examples=5)
@given(
    length=st.integers(0, 70),
    parents=st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=9),
    threads=st.sampled_from([2, 3]),
)
def test_token_has_the_same_bits_in_a_tree_beside_another_source(
    checkpoint, kind, weights, length, parents, threads
):
    model, plain = (loaded(checkpoint(kind), weights, count) for count in (threads, 1))
    parents = [int(share * (node + 1)) - 1 for node, share in enumerate(parents)]
    source, other = source_for(kind), source_for(kind, 30, seed=2)
    cache, tokens = model.open(source), text(len(parents), 3)
    if length:
        model.forward([chain(cache, text(length), 0)])
        cache.commit(range(length))
    tree = Segment(cache, tokens, parents, len(tokens))
    logits = model.forward([chain(model.open(other), [1, 2], 2), tree])

    assert same_bits(logits[:2], decode(plain, other, [1, 2]))
    branches = {-1: text(length)}
    for node, parent in enumerate(parents):
        branches[node] = [*branches[parent], tokens[node]]
    node = len(parents) - 1
    assert same_bits(logits[2 + node], decode(plain, source, branches[node])[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_model_stays_close_to_the_stored_one(checkpoint, kind):
    folder = checkpoint(kind, initializer_factor=1.0) if kind == "t5" else checkpoint(kind)
    stored, int8 = (
        decode(loaded(folder, weights), source_for(kind, 20), text(40))
        for weights in ("stored", "int8")
    )
    assert 0 < divergence(stored, int8) < 0.01


def test_only_an_encoder_decoder_takes_a_source(checkpoint):
    with pytest.raises(ValueError, match="source"):
        loaded(checkpoint("t5")).open()
    with pytest.raises(ValueError, match="source"):
        loaded(checkpoint("llama")).open(EncoderInput([1]))


@pytest.mark.parametrize("kind", ["bart", "whisper"])
@pytest.mark.parametrize("changed", ["decoder", "encoder"])
def test_a_draft_shares_the_work_of_an_identical_encoder_only(
    checkpoint, tmp_path, monkeypatch, kind, changed
):
    target = checkpoint(kind, dtype=torch.float16)
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    tensors = {name: t.float() for name, t in load_file(target / "model.safetensors").items()}
    tensors[f"model.{changed}.layers.1.fc2.weight"][-1, -1] += 0.25
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    runtime = _native.Runtime(_native.available_kernels()[0], 1)
    first = NativeLoader(open_checkpoint(str(target)), "stored")
    second = NativeLoader(open_checkpoint(str(tmp_path)), "stored", target=first)
    models, runs, run = [first.load(runtime), second.load(runtime)], [], NativeEncoder.run
    monkeypatch.setattr(NativeEncoder, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    source = source_for(kind)
    _, found = (decode(model, source, text(9)) for model in models)

    assert len(runs) == (1 if changed == "decoder" else 2)
    assert (second.bytes < first.bytes) == (changed == "decoder")
    np.testing.assert_allclose(found, reference(tmp_path, kind, source, text(9)), atol=1e-3)
