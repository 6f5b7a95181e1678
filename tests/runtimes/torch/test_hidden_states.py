"""The oracle is transformers' `output_hidden_states` on whole texts."""

import numpy as np
import pytest
import torch
import transformers
from runtimes.torch.modules import (
    assert_close,
    build,
    opened,
    shared,
    shared_model,
    source_for,
    text,
    wrap,
)

from foredraft.core.contracts import HiddenStateModel, Segment, chain
from foredraft.core.errors import ModelError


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
    model, module = shared_model(kind), shared(kind)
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
    model, module = shared_model(kind), shared(kind)
    cache = opened(model, text(length))  # With LongRoPE, the tree crosses the threshold of 16.
    segment = Segment(cache, [5, 6, 7, 8, 9], [-1, 0, 0, 1, 3], 5)
    hidden = model.forward_hidden([segment], layers=["norm", "layers.0"]).hidden
    for node, branch in enumerate([[5], [5, 6], [5, 7], [5, 6, 8], [5, 6, 8, 9]]):
        expected = reference(module, cache.tokens + branch)
        for name in ("norm", "layers.0"):
            assert_close(hidden[name][node], expected[name][-1])


def test_the_last_layer_is_before_the_final_norm():
    model, module = shared_model(), shared()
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
    hidden = shared_model().forward_hidden([], layers=["norm"]).hidden
    assert hidden["norm"].shape == (0, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["layers.2"]}, r"no layer 'layers\.2'\. Use embedding, layers\.0 to layers\.1"),
        ({"features": np.zeros((1, 32), np.float32)}, "takes no input features"),
    ],
)
def test_a_bad_request_is_explained_and_leaves_nothing_pending(options, message):
    model = shared_model()
    with pytest.raises(ValueError, match=message):
        model.forward_hidden([chain(cache := model.open(), [5], 1)], **options)
    assert not cache.pending


def draft_head(kind="llama", feature_width=None):
    """As in EAGLE, a linear layer joins each token's embedding with its features."""
    config = build(kind).config
    config.feature_width = feature_width

    class DraftHead(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]):
        def forward(self, input_ids, hidden_states, position_ids=None, cache=None, **options):
            joined = torch.cat([self.get_input_embeddings()(input_ids), hidden_states], -1)
            options |= {"inputs_embeds": self.join(joined), "position_ids": position_ids}
            return super().forward(cache=cache, **options)

    torch.manual_seed(0)
    module = DraftHead(config).eval()
    module.join = torch.nn.Linear(32 + (feature_width or 32), 32)
    return module


@pytest.mark.parametrize("layers", [["norm"], ["embedding", "layers.0", "layers.1"]])
def test_a_draft_head_takes_a_targets_hidden_states_as_features(layers):
    target, width = shared_model(), 32 * len(layers)
    head = wrap(module := draft_head(feature_width=width if len(layers) > 1 else None))
    assert (head.shape, head.feature_width, head.takes_padding) == ("tree", width, True)
    assert not hooks_of(module)

    def features_of(tokens):
        hidden = target.forward_hidden([chain(target.open(), tokens, 0)], layers=layers).hidden
        return np.concatenate(list(hidden.values()), axis=1)

    texts, caches = [text(5), text(9, 1)], [head.open(), head.open()]
    prefill = [chain(cache, tokens, 0) for cache, tokens in zip(caches, texts, strict=True)]
    head.forward_hidden(prefill, features=np.concatenate([features_of(each) for each in texts]))
    for cache in caches:
        cache.commit(range(cache.pending))
    segments = [Segment(caches[0], [5, 6, 7], [-1, -1, 1], 3), chain(caches[1], [8], 1)]
    branches = [[*texts[0], 5], [*texts[0], 6], [*texts[0], 6, 7], [*texts[1], 8]]
    features = [features_of(branch) for branch in branches]
    output = head.forward_hidden(segments, (), ["norm"], np.array([each[-1] for each in features]))

    for node, (branch, own) in enumerate(zip(branches, features, strict=True)):
        with torch.no_grad():
            inputs = torch.tensor([branch]), torch.tensor(own)[None]
            expected = module(*inputs, use_cache=False, output_hidden_states=True)
        assert_close(output.logits[node], expected.logits[0, -1].numpy())
        assert_close(output.hidden["norm"][node], expected.hidden_states[-1][0, -1].numpy())


def test_a_draft_head_refuses_missing_or_misshapen_features():
    head = wrap(draft_head())
    segments = [chain(cache := head.open(), [5, 6], 1)]
    with pytest.raises(ModelError, match="needs a target's hidden states"):
        head.forward(segments)
    with pytest.raises(ValueError, match=r"shape \(2, 32\), not \(1, 32\)"):
        head.forward_hidden(segments, features=np.zeros((1, 32), np.float32))
    assert not cache.pending


@pytest.mark.parametrize("kind", ["lfm2", "phi3+longrope"])
def test_a_draft_head_that_would_have_to_prefill_again_is_refused(kind):
    with pytest.raises(ModelError, match="cannot be rolled back to every prefix"):
        wrap(draft_head(kind))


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
