import logging

import numpy as np
import pytest
import torch
from runtimes.torch.modules import (
    assert_close,
    build,
    opened,
    passes_of,
    reference,
    shared,
    shared_model,
    source_for,
    text,
    wrap,
)

from foredraft.core.contracts import EncoderInput, Segment, chain
from foredraft.core.errors import InputError, ModelError

SHAPES = {
    **dict.fromkeys(["llama", "gpt2", "gpt_neox", "opt", "mixtral", "whisper"], "tree"),
    **dict.fromkeys(["mistral", "gemma2", "gemma3_text"], "tree"),  # With windows.
    **dict.fromkeys(["t5", "switch_transformers", "bart", "bloom"], "chain"),
    # These take position ids, but count slots for a window, a bias or a chunk.
    **dict.fromkeys(["gpt_neo", "falcon", "llama4_text"], "chain"),
    **dict.fromkeys(["mamba", "lfm2", "rwkv", "openai-gpt"], "plain"),
}
TWO_HEADS = dict.fromkeys(
    ["encoder_attention_heads", "num_attention_heads", "num_key_value_heads"], 2
)


@pytest.mark.parametrize(("kind", "shape"), SHAPES.items())
def test_family_gets_its_shape_and_the_logits_of_transformers_after_rollbacks(kind, shape, caplog):
    with caplog.at_level(logging.INFO, "foredraft"):
        model = wrap(module := shared(kind))
    logged = [record.message for record in caplog.records if record.name == "foredraft"]
    assert (model.shape, len(logged)) == (shape, shape != "tree")
    assert ("cannot be rolled back" in "".join(logged)) == (shape == "plain")

    sources = [source_for(kind, seed) for seed in range(3)]
    caches = [opened(model, text(n, n), s) for n, s in zip((20, 3, 11), sources, strict=True)]
    for members in ([0, 1, 2], [0], [1, 2]):
        segments = [chain(caches[i], [9, 7, 6], 2) for i in members]
        if shape == "tree":
            segments[0] = Segment(segments[0].cache, [9, 8, 7, 6], [-1, 0, 0, 2], 2)
        logits = model.forward(segments).reshape(len(members), 2, -1)
        for i, rows in zip(members, logits, strict=True):
            assert_close(rows, reference(module, [*caches[i].tokens, 9, 7, 6], sources[i])[-2:])
            caches[i].commit([0, caches[i].pending_tokens.index(7)])
        caches[0].truncate(caches[0].length - 9)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "t5", "whisper"])
def test_segments_share_a_pass_unless_that_would_be_mostly_padding(kind):
    model = wrap(module := build(kind))
    caches = [opened(model, text(3 + 5 * i), source_for(kind, i)) for i in range(3)]
    passes = passes_of(module)
    model.forward([chain(cache, text(1 + i), 1) for i, cache in enumerate(caches)])
    assert passes.count == 1
    caches[0].commit([])
    model.forward([chain(caches[0], [5], 1), chain(model.open(source_for(kind)), text(60), 1)])
    assert passes.count == 3


def test_model_that_ignores_its_position_ids_gets_neither_trees_nor_padding():
    def ignore(_, inputs, named):
        return inputs, {**named, "position_ids": None}

    (module := build("gpt2")).register_forward_pre_hook(ignore, with_kwargs=True)
    model = wrap(module)
    assert (model.shape, model.takes_padding) == ("chain", False)


def test_model_that_takes_no_trees_refuses_one():
    model = shared_model("bloom")
    with pytest.raises(ValueError, match="not a tree"):
        model.forward([Segment(model.open(), [3, 4], [-1, -1], 2)])


def test_recurrent_model_prefills_once_and_then_decodes_a_token_a_pass():
    model, lengths = wrap(module := build("mamba")), []
    module.get_input_embeddings().register_forward_hook(lambda _, i, o: lengths.append(o.shape[1]))
    cache = opened(model, text(9))
    for token in (4, 5, 6):
        logits = model.forward([chain(cache, [token], 1)])
        cache.commit([0])
    assert lengths == [10, 1, 1]
    assert_close(logits, reference(module, cache.tokens)[-1:])


def test_long_rope_gives_each_token_the_frequencies_of_its_own_length():
    model = wrap(module := shared("phi3+longrope"))
    cache = opened(model, text(12))
    for accepted in (2, 1, 4, 3):
        tokens, parents = [5, 6, 7, 8, 9], [-1, 0, 1, 2, 0]
        logits = model.forward([Segment(cache, tokens, parents, 5)])
        for row, branch in zip(logits, [*(tokens[:n] for n in range(1, 5)), [5, 9]], strict=True):
            assert_close(row, reference(module, cache.tokens + branch)[-1])
        cache.commit(range(accepted))
    cache.truncate(10)
    assert_close(
        model.forward([chain(cache, [5], 1)])[0], reference(module, [*cache.tokens, 5])[-1]
    )


def test_module_in_training_runs_without_dropout_and_is_left_in_training():
    module = build("gpt2", resid_pdrop=0.5)
    expected = reference(module, text(5))
    module.train().lm_head.eval()
    model = wrap(module)
    assert_close(model.forward([chain(model.open(), text(5), 5)]), expected)
    assert [part for part in module.modules() if not part.training] == [module.lm_head]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")]
)
def test_running_out_of_memory_is_explained_and_leaves_the_cache_usable(error):
    def fail(*_):
        raise error

    model = wrap(module := build())
    cache, hook = opened(model, text(4)), module.model.layers[1].register_forward_hook(fail)
    with pytest.raises(ModelError, match=r"Memory ran out .* shorter"):
        model.forward([chain(cache, [5, 6], 1)])
    hook.remove()
    assert_close(model.forward([chain(cache, [7], 1)]), reference(module, [*text(4), 7])[-1:])


def test_cache_outgrows_its_first_buffers_and_frees_them_when_truncated():
    model = wrap(module := shared("mistral", max_position_embeddings=4096))
    cache = opened(model, text(3))
    for _ in range(8):
        model.forward([chain(cache, text(300), 0)])
        cache.commit(range(300))
    cache.truncate(200)
    assert all(buffer.shape[2] < 1500 for buffer in cache.buffers.values())
    assert_close(model.forward([chain(cache, [7], 1)]), reference(module, [*cache.tokens, 7])[-1:])


@pytest.mark.parametrize(("changes", "runs"), [({}, 0), ({"seed": 1}, 1), (TWO_HEADS, 1)])
def test_encoder_runs_once_for_models_whose_encoders_are_identical(changes, runs):
    target, draft = build("whisper"), build("whisper", decoder_layers=1, **changes)
    if "seed" not in changes:
        draft.get_encoder().load_state_dict(target.get_encoder().state_dict())
    models, source = [wrap(target), wrap(draft)], source_for("whisper")
    expected = reference(draft, [1, 5], source)
    passes = [passes_of(module.get_encoder()) for module in (target, draft)]
    *_, cache = (model.open(source) for model in models * 2)
    assert [each.count for each in passes] == [1, runs]
    assert_close(models[1].forward([chain(cache, [1, 5], 2)]), expected)


def test_input_longer_than_the_encoder_takes_is_refused():
    with pytest.raises(InputError, match=r"129 tokens, .* 1 to 128"):
        shared_model("bart").open(EncoderInput(text(129)))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3", "gpt2", "gpt_neox"])
def test_view_skips_sublayers_on_the_cache_of_the_whole_model(kind):
    model = wrap(module := shared(kind))
    assert model.sublayers == ["attention", "mlp"] * 2
    view = model.without({1, 2})
    assert view.weight_bytes < model.weight_bytes

    # The skipped blocks come after the only attention that is left, so its cache is the same.
    silenced = build(kind)
    for block in wrap(silenced).blocks[1:3]:
        for weight in getattr(block.layer, block.name).parameters():
            weight.data.zero_()
    cache = opened(model, text(12))
    view.forward([Segment(cache, [5, 6], [-1, -1], 0)])
    logits = view.forward([Segment(cache, [7], [1], 1)])
    assert_close(logits, reference(silenced, [*text(12), 6, 7])[-1:])

    cache.commit([])
    assert_close(model.forward([chain(cache, [7], 1)]), reference(module, [*text(12), 7])[-1:])


@pytest.mark.parametrize("kind", ["opt", "t5", "mamba"])
def test_unknown_layout_offers_no_sublayers(kind):
    model = shared_model(kind)
    assert not model.sublayers
    with pytest.raises(ValueError, match="sublayers"):
        model.without({0})


@pytest.mark.parametrize(("kind", "shape"), [("llama", "tree"), ("gpt_neo", "chain")])
def test_probe_tells_rounding_from_error_in_half_precision(kind, shape):
    model = wrap(build(kind).bfloat16())
    assert model.shape == shape
    assert model.forward([chain(model.open(), text(3), 1)]).dtype == np.float32
