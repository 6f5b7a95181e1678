"""The oracle is transformers' `output_hidden_states` on whole texts."""

import numpy as np
import pytest
import torch
from runtimes.torch.modules import assert_close, build, opened, shared, source_for, text, wrap

from foredraft.core.contracts import HiddenStateModel, Segment, chain


def reference(module, tokens, source=None):
    """By layer, [tokens, width]."""
    ids, options = torch.tensor([tokens]), {"output_hidden_states": True, "use_cache": False}
    with torch.no_grad():
        if module.config.is_encoder_decoder:
            given = torch.as_tensor(source.tokens if source.samples is None else source.samples)
            states = module(given[None], decoder_input_ids=ids, **options).decoder_hidden_states
        else:
            states = module(ids, **options).hidden_states
    # In the place of the last layer's output, transformers gives the final norm's.
    names = ["embedding", *(f"layers.{n}" for n in range(len(states) - 2)), "norm"]
    return {name: each[0].numpy() for name, each in zip(names, states, strict=True)}


def hooks_of(module):
    return sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules())


@pytest.mark.parametrize(
    "kind",
    ["llama", "gpt2", "gpt_neox", "opt", "mixtral", "gemma2", "bloom", "t5", "bart", "whisper"],
)
def test_every_token_of_a_padded_batch_has_the_hidden_states_of_transformers(kind):
    model = wrap(module := shared(kind))
    assert isinstance(model, HiddenStateModel)
    sources = [source_for(kind, seed) for seed in range(3)]
    caches = [opened(model, text(n, n), s) for n, s in zip((9, 3, 14), sources, strict=True)]
    segments = [
        chain(caches[0], [9, 7], 2),
        chain(caches[1], text(40), 0),  # A prefill chunk, too long to share the others' batch.
        chain(caches[2], [4, 5, 6, 8], 1),
    ]
    output = model.forward_hidden(segments, layers=model.layers)

    assert (len(output.logits), list(output.hidden)) == (3, model.layers)
    assert {(len(each), each.dtype.name) for each in output.hidden.values()} == {(46, "float32")}
    start = 0
    for segment, source in zip(segments, sources, strict=True):
        count = len(segment.tokens)
        expected = reference(module, [*segment.cache.tokens, *segment.tokens], source)
        assert len(expected) == len(model.layers) - 1
        for name, states in expected.items():
            assert_close(output.hidden[name][start : start + count], states[-count:])
        start += count


@pytest.mark.parametrize(("kind", "length"), [("llama", 12), ("phi3+longrope", 14)])
def test_each_node_of_a_tree_has_the_hidden_states_of_its_branch(kind, length):
    model = wrap(module := shared(kind))
    cache = opened(model, text(length))  # With LongRoPE, the tree crosses the threshold of 16.
    segment = Segment(cache, [5, 6, 7, 8, 9], [-1, 0, 0, 1, 3], 5)
    hidden = model.forward_hidden([segment], layers=["norm", "layers.0"]).hidden
    for node, branch in enumerate([[5], [5, 6], [5, 7], [5, 6, 8], [5, 6, 8, 9]]):
        expected = reference(module, cache.tokens + branch)
        for name in ("norm", "layers.0"):
            assert_close(hidden[name][node], expected[name][-1])


def test_the_last_layer_is_before_the_final_norm():
    model = wrap(module := shared())
    assert (model.layers, model.feature_width) == (["embedding", "layers.0", "layers.1", "norm"], 0)
    hidden = model.forward_hidden([chain(model.open(), text(5), 0)], layers=model.layers).hidden
    with torch.no_grad():
        assert_close(module.model.norm(torch.tensor(hidden["layers.1"])), hidden["norm"])
    assert not np.allclose(hidden["layers.1"], hidden["norm"], atol=0.1)


def test_the_logits_are_those_of_forward_and_no_hook_is_left():
    module = build().bfloat16()
    before, model = hooks_of(module), wrap(module)
    output = model.forward_hidden([chain(model.open(), text(5), 2)], layers=["layers.0"])
    assert np.array_equal(output.logits, model.forward([chain(model.open(), text(5), 2)]))
    assert (output.hidden["layers.0"].dtype, hooks_of(module)) == (np.float32, before)


def test_a_pass_without_tokens_has_no_hidden_states():
    hidden = wrap(shared()).forward_hidden([], layers=["norm"]).hidden
    assert hidden["norm"].shape == (0, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["layers.2"]}, r"no layer 'layers\.2'\. Use embedding, layers\.0 to layers\.1"),
        ({"features": np.zeros((1, 32), np.float32)}, "takes no input features"),
    ],
)
def test_a_bad_request_is_explained_and_leaves_nothing_pending(options, message):
    model = wrap(shared())
    with pytest.raises(ValueError, match=message):
        model.forward_hidden([chain(cache := model.open(), [5], 1)], **options)
    assert not cache.pending


def test_a_model_whose_layers_cannot_be_tapped_reports_none():
    module = build()
    module.model.layers[1] = module.model.layers[0]  # One module then runs twice in a pass.
    module.model.layers[0].self_attn.register_forward_pre_hook(_next_layer, with_kwargs=True)
    model = wrap(module)
    assert (model.shape, model.layers) == ("tree", [])
    with pytest.raises(ValueError, match="gives no hidden states"):
        model.forward_hidden([chain(model.open(), [5], 1)], layers=["norm"])


def _next_layer(attention, args, kwargs):
    """Gives each of the two runs its own layer of the KV cache."""
    attention.runs = getattr(attention, "runs", -1) + 1
    attention.layer_idx = attention.runs % 2
