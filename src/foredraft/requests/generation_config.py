"""What a checkpoint's generation config asks for, with a request's options laid over it."""

import logging
import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.core.constraints import (
    Constraint,
    bias,
    force,
    logit_bias,
    no_repeat,
    occurrence_penalties,
    suppress,
)
from foredraft.core.errors import InputError, ModelError, gist, shown
from foredraft.core.sampling import Sampling
from foredraft.engine.beams import BeamOptions
from foredraft.hub.checkpoint import Checkpoint
from foredraft.options.checks import checked
from foredraft.requests.prompts import TokenizedPrompt

_CUTS = ("top_k", "top_p", "min_p")
_FILTERS = (*_CUTS, "repetition_penalty")
_BEAM_SETTINGS = ("length_penalty", "early_stopping")
# Settings that would change the text, with the value at which they do not.
_UNAPPLIED = {
    "num_beam_groups": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
}

log = logging.getLogger("foredraft")


@dataclass(frozen=True)
class DecodingSettings:
    sampling: Sampling
    beam_options: BeamOptions
    constraints: list[Constraint]
    stop: tuple[str, ...]
    max_length: int  # Of prompt and output together.
    forced_end: bool  # The last token that fits is an end token, whatever the model says.


class GenerationConfig:
    def __init__(self, checkpoint: Checkpoint) -> None:
        written = checkpoint.generation_config
        try:
            self._read(written, checkpoint)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"In the generation config of {checkpoint.name}, {gist(error)}. Correct it."
            ) from error
        self._warned = False
        ignored = [key for key, idle in _UNAPPLIED.items() if written.get(key, idle) != idle]
        if self._options["temperature"] and self._options.get("beams", 1) > 1:
            ignored.append("num_beams together with do_sample")
        if ignored:
            log.warning(
                "The generation config of %s sets %s, which Foredraft does not apply.",
                checkpoint.name,
                ", ".join(ignored),
            )

    def _read(self, written: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        options = {name: written.get(name) for name in (*_FILTERS, "no_repeat_ngram_size")}
        options["stop"] = written.get("stop_strings")
        options["beams"] = written.get("num_beams")
        options |= {name: written.get(name) for name in _BEAM_SETTINGS}
        options["min_tokens"] = written.get("min_new_tokens")
        options["temperature"] = written.get("temperature", 1.0) if written.get("do_sample") else 0
        self._max_length = None
        # A causal model's limit is usually a relic of some example, and would cut chats short.
        if checkpoint.kind != "text":
            options["max_tokens"] = written.get("max_new_tokens")
            self._max_length = _count(written, "max_length")
        self._options = checked(options)
        self._min_length = _count(written, "min_length")
        self._prompt_ngram_size = _count(written, "encoder_no_repeat_ngram_size")

        ends = {"eos_token_id": getattr(checkpoint.config, "eos_token_id", None), **written}
        self._ends = frozenset(_ids("eos_token_id", ends["eos_token_id"]))
        self._first, self._last, self._never, self._not_first = (
            _ids(key, written.get(key))
            for key in (
                "forced_bos_token_id",
                "forced_eos_token_id",
                "suppress_tokens",
                "begin_suppress_tokens",
            )
        )
        biases = [(_ids("sequence_bias", s), float(b)) for s, b in written.get("sequence_bias", ())]
        for words in written.get("bad_words_ids", ()):
            if not (len(ids := _ids("bad_words_ids", words)) == 1 and ids[0] in self._ends):
                biases.append((ids, -math.inf))
        self._biases = [(ids, amount) for ids, amount in biases if ids]

    def end_tokens(self, prompt: TokenizedPrompt) -> frozenset[int]:
        return self._ends | prompt.end_tokens

    def free_from(self, prompt: TokenizedPrompt) -> int:
        """The first position at which the model has a choice."""
        return len(prompt.tokens) + (bool(self._first) and len(prompt.tokens) == 1)

    def beams(self, options: Mapping[str, Any], verify: object, overlap: bool = False) -> int:
        """The config's, unless the request asks for something that beams cannot do."""
        asked = options.get("beams")
        obstacle = "a temperature above 0" if options.get("temperature") else None
        obstacle = obstacle if verify == "match" else f"the rule {verify}"
        if asked and asked > 1 and obstacle:
            raise InputError(
                f"Beam search keeps the likeliest texts, which has no meaning with {obstacle}. "
                "Leave one of the two out.",
                option="beams",
            )
        if asked and asked > 1 and overlap:
            raise InputError(
                "A beam search cannot overlap. Leave one of the two out.", option="beams"
            )
        samples = options.get("temperature", self._options["temperature"])
        beams: int = asked or (1 if obstacle or samples else self._options.get("beams", 1))
        if beams == 1 and (idle := [name for name in _BEAM_SETTINGS if name in options]):
            raise InputError(
                f"{idle[0]} is a setting of beam search. Set beams to 2 or more, or leave it out.",
                option=idle[0],
            )
        return beams

    def settings(
        self,
        options: Mapping[str, Any],
        prompt: TokenizedPrompt,
        context: int,
        beams: int,
        choice: int,
    ) -> DecodingSettings:
        merged = {"seed": secrets.randbits(64), **self._options, **options}
        if beams > 1:
            merged["temperature"] = 0
        self._warn_of_unused_filters(options, merged["temperature"])
        sampling = {key: merged[key] for key in (*_FILTERS, "temperature", "seed") if key in merged}
        start = len(prompt.tokens)
        end = start + merged["max_tokens"] if "max_tokens" in merged else self._max_length
        end = max(min(end or context, context), start + 1)
        return DecodingSettings(
            Sampling(**sampling, choice=choice),
            BeamOptions(beams, **{name: merged[name] for name in _BEAM_SETTINGS if name in merged}),
            [*self._constraints(merged, prompt, end), *prompt.constraints],
            (*merged.get("stop", ()), *prompt.stop),
            end,
            bool(self._last),
        )

    def _constraints(
        self, options: Mapping[str, Any], prompt: TokenizedPrompt, end: int
    ) -> Iterator[Constraint]:
        """In the order in which transformers applies them."""
        start = len(prompt.tokens)
        if self._biases:
            yield bias(self._biases)
        if amounts := options.get("logit_bias"):
            yield logit_bias(amounts)
        if any(
            penalties := [options.get(f"{kind}_penalty", 0) for kind in ("presence", "frequency")]
        ):
            yield occurrence_penalties(start, *penalties)
        if size := options.get("no_repeat_ngram_size"):
            yield no_repeat(size)
        if self._prompt_ngram_size:
            yield no_repeat(self._prompt_ngram_size, (prompt.source or prompt).tokens)
        least = start + options["min_tokens"] if "min_tokens" in options else self._min_length
        if least and least > start:
            yield suppress(self.end_tokens(prompt), range(least))
        if self._first and start == 1:
            yield force(self._first, 1)
            start += 1
        if self._last:
            yield force(self._last, end - 1)
        if self._never:
            yield suppress(self._never)
        if self._not_first:
            yield suppress(self._not_first, range(start, start + 1))

    def _warn_of_unused_filters(self, options: Mapping[str, Any], temperature: float) -> None:
        idle = [name for name in _CUTS if name in options]
        if idle and "temperature" not in options and not temperature and not self._warned:
            self._warned = True
            log.warning(
                "Setting %s changes nothing, since this model is greedy by default. "
                "Set a temperature above 0 to sample.",
                " or ".join(idle),
            )


def _ids(key: str, value: object) -> list[int]:
    ids: list[Any] = (
        list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    )
    if not all(isinstance(token, int) and token >= 0 for token in ids):
        raise InputError(f"{key} must be token ids, not {shown(value)}")
    return ids


def _count(written: Mapping[str, Any], key: str) -> int | None:
    value = written.get(key)
    if value is not None and not (isinstance(value, int) and value >= 0):
        raise InputError(f"{key} must be a whole number, not {shown(value)}")
    return value
