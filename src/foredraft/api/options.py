"""Options are checked here, once, where they enter."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from foredraft.core.errors import InputError, ModelError, require_one_of, shown
from foredraft.core.sampling import Sampling
from foredraft.verifiers import RULES

MAX_STOPS, MAX_STOP_LENGTH, MAX_DRAFTERS = 64, 1024, 16

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]
Gamma = int | Literal["auto"]


class RequestOptions(TypedDict, total=False):
    """None, like leaving one out, means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    prediction: str | None
    draft: Names | None
    subdraft: Names | None
    gamma: Gamma | None
    verify: str | None


_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (Integral, lambda x: x >= 1, "a whole number of 1 or more"),
    "temperature": (Real, lambda x: 0 <= x <= 100, "a number from 0 to 100"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, or 0 for no limit"),
    "top_p": (Real, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0.01 <= x <= 100, "a number from 0.01 to 100"),
    "seed": (Integral, lambda x: 0 <= x < 2**64, "a whole number from 0 to 2^64 - 1"),
    "gamma": (Integral, lambda x: 0 <= x <= 256, "auto, or a whole number from 0 to 256"),
    "threads": (Integral, lambda x: 1 <= x <= 1024, "a whole number from 1 to 1024"),
}
_CUTS = ("top_k", "top_p", "min_p")
_FILTERS = (*_CUTS, "repetition_penalty")
# Settings of a generation config that would change the text, with the value at which they do not.
_UNAPPLIED = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}

log = logging.getLogger("foredraft")


@dataclass(frozen=True)
class Method:
    """How to speculate. Under `match`, none of it changes the answer."""

    draft: tuple[str, ...] = ("auto",)
    subdraft: tuple[str, ...] = ()
    gamma: Gamma = "auto"
    verify: str = "match"

    def updated(self, options: Mapping[str, Any]) -> "Method":
        given = {key: options[key] for key in vars(self) if key in options}
        method = replace(self, **{"subdraft": (), **given} if "draft" in given else given)
        for option, names in (("draft", method.draft), ("subdraft", method.subdraft)):
            if "none" in names and len(names) > 1:
                raise InputError(f"{option} cannot be both none and a drafter. Leave one out.")
        return method


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_tokens: int | None
    stop: tuple[str, ...]


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, each in one canonical form."""
    for name in options:
        require_one_of("An option's name", name, RequestOptions.__annotations__)
    return {name: _checked(name, value) for name, value in options.items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    if name in ("draft", "subdraft"):
        return _names(name, value)
    if name == "stop":
        return _stops(value)
    if name == "verify":
        require_one_of(name, value, RULES)
    elif name == "prediction":
        if not isinstance(value, str):
            raise InputError(f"prediction must be a string, not {shown(value)}.")
    elif not (name == "gamma" and isinstance(value, str) and value == "auto"):
        return number(name, value)
    return value


def number(name: str, value: Any) -> Any:
    kind, holds, wanted = _RANGES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise InputError(f"{name} must be {wanted}, not {shown(value)}.")
    number: Any = value
    return int(number) if kind is Integral else float(number)


def _names(option: str, value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    if len(names) > MAX_DRAFTERS or not all(isinstance(n, str | os.PathLike) for n in names):
        raise InputError(
            f"{option} must be a name or a list of at most {MAX_DRAFTERS}, not {shown(value)}."
        )
    return tuple(dict.fromkeys(map(os.fspath, names)))


def _stops(value: Any) -> tuple[str, ...]:
    stops = value if isinstance(value, list | tuple) else [value]
    if len(stops) > MAX_STOPS or not all(
        isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops
    ):
        raise InputError(
            f"stop must be at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters, "
            f"not {shown(value)}."
        )
    return tuple(stops)


class Defaults:
    """What a checkpoint's generation config asks for."""

    def __init__(self, model: str, written: Mapping[str, Any], config_end: object) -> None:
        options = {name: written.get(name) for name in _FILTERS}
        options["stop"] = written.get("stop_strings")
        options["temperature"] = written.get("temperature", 1.0) if written.get("do_sample") else 0
        ends = written.get("eos_token_id", config_end)
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        try:
            self._options = checked(options)
            if not all(isinstance(token, int) for token in ends):
                raise InputError(f"eos_token_id must be token ids, not {shown(ends)}.")
        except InputError as error:
            raise ModelError(f"In the generation config of {model}, {error} Mend it.") from error
        self.end_tokens = frozenset(ends)
        self._warned = False
        if ignored := [key for key, idle in _UNAPPLIED.items() if written.get(key, idle) != idle]:
            log.warning(
                "The generation config of %s sets %s, which Foredraft does not apply.",
                model,
                ", ".join(ignored),
            )

    def settings(self, options: Mapping[str, Any]) -> Settings:
        merged = {"seed": secrets.randbits(64), **self._options, **options}
        idle = [name for name in _CUTS if name in options]
        if idle and "temperature" not in options and not merged["temperature"] and not self._warned:
            self._warned = True
            log.warning(
                "Setting %s changes nothing, since this model is greedy by default. "
                "Set a temperature above 0 to sample.",
                " or ".join(idle),
            )
        sampling = {key: merged[key] for key in (*_FILTERS, "temperature", "seed") if key in merged}
        return Settings(Sampling(**sampling), merged.get("max_tokens"), merged.get("stop", ()))
