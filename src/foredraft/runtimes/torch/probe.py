"""Finds what a module's pass can verify, by trying it on a few tokens.

A signature proves little: a module may take position ids and ignore them, or take a mask and lay
its own over it. So each ability has to reproduce the logits of plain decoding.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from foredraft.core.contracts import Segment, chain
from foredraft.core.draft import Logits
from foredraft.core.errors import ForedraftError, ModelError, gist
from foredraft.core.scores import on_host
from foredraft.runtimes.torch.batch import Window
from foredraft.runtimes.torch.cache import TorchCache
from foredraft.runtimes.torch.encoder import Spectrogram, TorchEncoder
from foredraft.runtimes.torch.hidden import find_taps
from foredraft.runtimes.torch.longrope import LongRopeModel, rope_threshold
from foredraft.runtimes.torch.model import TorchModel
from foredraft.runtimes.torch.network import FEATURES_ARGUMENT, UNBOUNDED, Network
from foredraft.runtimes.torch.plain import PlainModel
from foredraft.runtimes.torch.sublayers import find_sublayers

# Slots between a text and its continuation. Whatever counts slots instead of positions then goes
# far wrong.
_GAP = 300
_TOLERANCE = 5e-3  # Of the logits' spread. A GPU may multiply float32 with fewer bits.
# Part of a state may be lost for little error, so rounding gets no allowance. A false alarm, as is
# usual in half precision, costs only the prefix cache.
_RESUME_TOLERANCE = 1e-4
_KV_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DummyLayer,
)
_STATEFUL = "its state cannot be rolled back"

log = logging.getLogger("foredraft")


def wrap(network: Network, spectrogram: Spectrogram) -> TorchModel | PlainModel:
    """The most capable model whose trials the module passes."""
    encoder = TorchEncoder(network, spectrogram) if network.has_encoder else None
    return _draft_head(network, encoder) if network.feature_width else _probed(network, encoder)


def _draft_head(network: Network, encoder: TorchEncoder | None) -> TorchModel:
    """Its trials run with features of zero."""

    def add_features(module: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tokens = inputs[f"{network.prefix}input_ids"]
        zeros = tokens.new_zeros((*tokens.shape, network.feature_width), dtype=module.dtype)
        return args, {**inputs, FEATURES_ARGUMENT: zeros}

    with network.module.register_forward_pre_hook(add_features, with_kwargs=True):
        model = _probed(network, encoder)
    # These two prefill a text again when they must, and its features are gone by then.
    if isinstance(model, PlainModel | LongRopeModel):
        raise ModelError(
            f"{network.name} is a draft head whose KV cache cannot be rolled back to every prefix. "
            "Pick one with attention layers only, and without LongRoPE."
        )
    model.feature_width = network.feature_width
    return model


def _probed(network: Network, encoder: TorchEncoder | None) -> TorchModel | PlainModel:
    plain = PlainModel(network, encoder)
    if (windows := _windows(network)) is None:
        return _plain_decoding(plain, _STATEFUL)
    kind = LongRopeModel if rope_threshold(network.config) else TorchModel
    model = kind(network, encoder, plain.vocabulary, windows)
    probe = _Probe(model, plain, network)
    if fault := _fault(probe.rollback):
        return _plain_decoding(plain, f"{_STATEFUL} ({fault})")

    model.shape = "tree"
    if reason := _why_no_mask(network, windows) or _fault(probe.tree):
        model.shape = "chain"
        log.info("%s verifies chains of draft tokens, and not trees: %s.", network.name, reason)
    # In half precision a trial could miss a table of positions that counts the padding.
    if f"{network.prefix}position_ids" in network.takes or network.context == UNBOUNDED:
        model.takes_padding = True
        model.takes_padding = not _fault(probe.padding)
    model.blocks = find_sublayers(network)
    if model.blocks and _fault(probe.skipping):
        model.blocks = ()
    model.taps = find_taps(network)
    if model.taps and _fault(probe.hidden_states):
        model.taps = {}
    return model


def _plain_decoding(model: PlainModel, reason: str) -> PlainModel:
    log.warning("%s gets plain decoding: %s.", model.network.name, reason)
    model.resumes_prefill = True
    model.resumes_prefill = not _fault(lambda: _resumes_prefill(model))
    return model


def _resumes_prefill(model: PlainModel) -> bool:
    """Some recurrent layers start from an empty state whenever a pass has several tokens."""
    source = model.encoder.sample() if model.encoder else None
    text, cache = [model.vocabulary * n // 23 for n in (2, 5, 3, 7, 11, 4)], model.open(source)
    expected = on_host(model.forward([chain(model.open(source), text, 1)]))
    model.forward([chain(cache, text[:4], 1)])
    cache.commit(range(4))
    if not cache.restorable(4):
        return False
    return _close(on_host(model.forward([chain(cache, text[4:], 1)])), expected, _RESUME_TOLERANCE)


def _close(logits: Logits, expected: Logits, tolerance: float) -> bool:
    finite = np.isfinite(expected)
    error = np.std(logits[finite] - expected[finite])
    return bool(error <= tolerance * np.std(expected[finite]))


def _windows(network: Network) -> list[Window] | None:
    """Each layer's, or None if some layer keeps more than keys and values."""
    module, config = network.module, network.config
    if not module._supports_default_dynamic_cache():
        return None
    try:
        layers = cache_utils.DynamicCache(config=config).layers
    except (AttributeError, KeyError):  # A config or a kind of layer that only its model knows.
        return None
    if any(type(layer) not in _KV_LAYERS for layer in layers):
        return None
    windows: list[Window] = [getattr(layer, "sliding_window", None) for layer in layers]
    return windows + [None] * ((getattr(config, "num_decoder_layers", 0) or 0) - len(windows))


def _why_no_mask(network: Network, windows: list[Window]) -> str | None:
    config: Any = network.config
    if f"{network.prefix}position_ids" not in network.takes:
        return "it takes no position ids"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"{config._attn_implementation} takes no mask of a tree"
    if getattr(config, "attention_chunk_size", None) or len(set(windows) - {None}) > 1:
        return "its attention is in chunks, or in windows of several sizes"
    if "local" in getattr(config, "attention_layers", ()):  # Half precision can hide it in a trial.
        return "its local attention counts slots, and not positions"
    return None


def _fault(trial: Callable[[], bool]) -> str | None:
    try:
        return None if trial() else "a trial gave other logits than plain decoding"
    except ForedraftError:
        raise
    except Exception as error:  # A module may refuse in any way.
        return f"a trial failed with: {gist(error)}"


class _Probe:
    """Its trials go on from the same two tokens, and `rollback` has to come first."""

    def __init__(self, model: TorchModel, plain: PlainModel, network: Network) -> None:
        self._model = model
        source = model.encoder.sample() if model.encoder else None
        text = [model.vocabulary * n // 23 for n in (2, 5, 3, 7)]
        self._start, self._rest, self._stray = text[:2], text[2:], model.vocabulary // 2
        self._expected = on_host(plain.forward([chain(plain.open(source), text, 2)]))
        # Rounding moves bfloat16 logits by a few hundredths of their spread.
        self._rounding = 12 * torch.finfo(network.module.dtype).eps
        self._gap = max(min(_GAP, (rope_threshold(network.config) or model.context) - 8), 1)
        self._cache, self._other = model.open(source), model.open(source)

    def rollback(self) -> bool:
        self._model.forward([chain(self._cache, [*self._start, self._stray], 0)])
        self._cache.commit([0, 1])
        if not self._cache.buffers:  # It has ignored the cache.
            return False
        # A fault here is gross, and a false alarm would cost all speculation.
        return self._agrees([chain(self._cache, self._rest, 2)], slack=3)

    def tree(self) -> bool:
        self._leave_gap(self._cache, self._gap)
        tokens, parents = [self._stray, *self._rest], [-1, -1, self._gap + 1]
        return self._agrees([Segment(self._cache, tokens, parents, 2)])

    def padding(self) -> bool:
        self._other.buffers = {key: own[:, :, :0] for key, own in self._cache.buffers.items()}
        self._leave_gap(self._other, self._gap)
        self._other.commit(range(self._gap))
        return self._agrees([chain(self._cache, self._rest, 2), chain(self._other, self._rest, 0)])

    def skipping(self) -> bool:
        """With every block left out, nothing carries one token to the next."""
        view = self._model.without(range(len(self._model.blocks)))
        texts = [[first, self._stray] for first in self._start]
        a, b = on_host(view.forward([chain(view.open(), text, 1) for text in texts]))
        return bool(np.allclose(a, b, atol=max(_TOLERANCE, self._rounding)))

    def hidden_states(self) -> bool:
        """Every tap gives one vector for each token. It notes their widths."""
        model = self._model
        try:
            segment = chain(self._cache, self._rest, 0)
            hidden = model.forward_hidden([segment], layers=model.layers).hidden
        finally:
            self._cache.commit([])
        model.hidden_widths = {name: states.shape[-1] for name, states in hidden.items()}
        return all(states.shape[:-1] == (len(self._rest),) for states in hidden.values())

    def _leave_gap(self, cache: TorchCache, slots: int) -> None:
        """A pending chain of zeros, which no pass has to compute."""
        with torch.inference_mode():
            for key, buffer in cache.buffers.items():
                cache.write(key, buffer.new_zeros(*buffer.shape[:2], slots, buffer.shape[3]))
        cache.add(chain(cache, [self._stray] * slots, 0))

    def _agrees(self, segments: list[Segment], slack: float = 1) -> bool:
        try:
            logits, expected = on_host(self._model.forward(segments)), self._expected
        finally:
            self._cache.commit([])
        return _close(logits, expected, max(_TOLERANCE, slack * self._rounding))
