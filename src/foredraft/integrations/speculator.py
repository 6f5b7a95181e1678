"""What lasts between calls for one model: its draft models and its drafting policy."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from foredraft.control.policy import DraftPolicy
from foredraft.core.contracts import EncoderInput
from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters.context import DraftContext
from foredraft.engine.loop import Engine
from foredraft.engine.prefix_cache import CacheEntry
from foredraft.hub.loaded import LoadedCheckpoint
from foredraft.integrations.call import Call
from foredraft.integrations.lockstep import BatchRow, Lockstep
from foredraft.loading.models import Models
from foredraft.loading.runtimes import RuntimeOptions, Runtimes
from foredraft.options.method import Method, is_model
from foredraft.requests.drafters import build_drafter, drafter_levels
from foredraft.runtimes.torch.cache import TorchCache
from foredraft.runtimes.torch.longrope import rope_threshold
from foredraft.runtimes.torch.model import TorchModel


def state_of(model: Any) -> object:
    """If this changes, what was learnt of the model no longer holds."""
    config = model.config.get_text_config(decoder=True)
    return model.device, model.dtype, config._attn_implementation, config.vocab_size


class Speculator:
    def __init__(
        self,
        model: Any,
        method: Method,
        tokenizer: Any,
        draft_setup: RuntimeOptions,
        trust_remote_code: bool,
    ) -> None:
        self.state, self._method = state_of(model), method
        checkpoint = LoadedCheckpoint(weakref.proxy(model), tokenizer)
        self._models = Models(
            checkpoint,
            Runtimes(),
            RuntimeOptions(),
            draft_setup,
            trust_remote_code=trust_remote_code,
        )
        with torch.random.fork_rng(devices=[]):  # Loading must not use up the caller's seed.
            self.target = self._models.load_target(method.draft + method.subdraft)
            drafter_levels(method, self._models)
        # Acceptance rates differ under sampling, and pass times differ in a batch.
        self._policies: dict[tuple[bool, bool], DraftPolicy] = defaultdict(DraftPolicy)
        self._lock = threading.RLock()

    def obstacle(self, call: Call) -> str | None:
        """Why this model's passes could give other logits than transformers' own."""
        target, lengths = self._torch_target, call.mask.sum(1)
        longest = call.criteria.max_length
        if longest is None or max(longest - 1, call.input_ids.shape[1]) > target.context:
            return "its text may outgrow the model's context"
        threshold = rope_threshold(call.model.config.get_text_config(decoder=True))
        if threshold and lengths.min() <= threshold < longest:
            return "the model's positions change on the way, as its text grows long"
        if not call.mask.all() and not target.takes_padding:
            return "the model counts padding among its positions"
        if call.input_ids.max() >= target.vocabulary:
            return "its prompt has tokens that the model cannot write"
        return None

    def generate(self, call: Call) -> Any:
        prompts = call.prompts()
        sources = self._sources(call) if call.has_encoder else [None] * len(prompts)
        with self._lock:
            policy = self._policies[bool(call.config.do_sample), len(prompts) > 1]
            engine = Engine(self.target, policy)
            rows = [self._row(call, *each, engine) for each in zip(prompts, sources, strict=True)]
        batch = Lockstep(call, rows, call.criteria.max_length)
        while not batch.finished:
            with self._lock:
                engine.step([batch])
        if call.streamer is not None:
            call.streamer.end()
        if not call.config.return_dict_in_generate:
            return batch.sequences
        if (cache := call.kwargs.get("cache")) is not None:
            _fill(cache.self_attention_cache if call.has_encoder else cache, rows, batch)
        output: Any = (
            GenerateEncoderDecoderOutput if call.has_encoder else GenerateDecoderOnlyOutput
        )
        return output(
            sequences=batch.sequences, scores=batch.scores, logits=batch.logits, cache=cache
        )

    @property
    def _torch_target(self) -> TorchModel:
        assert isinstance(self.target, TorchModel)
        return self.target

    def _sources(self, call: Call) -> Sequence[EncoderInput | None]:
        """generate() has run the target's encoder already."""
        encoder, sources = self._torch_target.encoder, []
        assert encoder
        for source, hidden in call.sources():
            encoder.adopt(source, hidden, type(call.kwargs["encoder_outputs"]))
            sources += [source] * call.config.num_return_sequences
        return sources

    def _row(
        self, call: Call, text: list[int], source: EncoderInput | None, engine: Engine
    ) -> BatchRow:
        method = self._method
        if source and not source.tokens and source.samples is None:  # No other encoder can read it.
            model_free = tuple(n for n in self._models.resolve(method.draft) if not is_model(n))
            method = replace(method, draft=model_free, subdraft=())
        entry = CacheEntry(self.target.open(source), source)
        entry.begin(list(text))
        # Drafters cannot know torch's draws, so they propose the likeliest tokens.
        sampling = Sampling(repetition_penalty=call.config.repetition_penalty or 1.0)
        context = DraftContext(Sampler(sampling, text, self.target.vocabulary), True, source)
        return BatchRow(
            text, entry.cache, build_drafter(method, [], context, entry, self._models, engine)
        )


def _fill(cache: Any, rows: Sequence[BatchRow], batch: Lockstep) -> None:
    """The cache that transformers returns, from which a later call can go on."""
    caches = [row.cache for row in rows if isinstance(row.cache, TorchCache)]
    length = batch.sequences.shape[1] - 1
    for layer in sorted({layer for layer, _ in caches[0].buffers}):
        keys, values = (
            torch.cat(
                [
                    pad(
                        own.buffers[layer, kind][:, :, : own.length], (0, 0, length - own.length, 0)
                    )
                    for own in caches
                ]
            )
            for kind in (0, 1)
        )
        cache.update(keys, values, layer)
