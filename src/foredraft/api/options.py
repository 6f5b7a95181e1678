"""Options are checked here, once, where they enter."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from foredraft.core.errors import InputError, require_one_of, shown
from foredraft.hub.loaded import Module
from foredraft.verifiers import RULES

MAX_STOPS, MAX_STOP_LENGTH, MAX_DRAFTERS = 64, 1024, 16

Name = str | os.PathLike[str] | Module
Names = Name | Sequence[Name]
Gamma = int | Literal["auto"]


class RequestOptions(TypedDict, total=False):
    """None, like leaving one out, means the default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    prediction: str | None
    draft: Names | None
    subdraft: Names | None
    gamma: Gamma | None
    verify: str | None


_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (Integral, lambda x: x >= 1, "a whole number of 1 or more"),
    "min_tokens": (Integral, lambda x: 0 <= x < 2**31, "a whole number of 0 or more"),
    "no_repeat_ngram_size": (Integral, lambda x: x >= 0, "a whole number, or 0 to allow repeats"),
    "temperature": (Real, lambda x: 0 <= x <= 100, "a number from 0 to 100"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, or 0 for no limit"),
    "top_p": (Real, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0.01 <= x <= 100, "a number from 0.01 to 100"),
    "seed": (Integral, lambda x: 0 <= x < 2**64, "a whole number from 0 to 2^64 - 1"),
    "gamma": (Integral, lambda x: 0 <= x <= 256, "auto, or a whole number from 0 to 256"),
    "threads": (Integral, lambda x: 1 <= x <= 1024, "a whole number from 1 to 1024"),
}


@dataclass(frozen=True)
class Method:
    """How to speculate. Under `match`, none of it changes the answer."""

    draft: tuple[str | Module, ...] = ("auto",)
    subdraft: tuple[str | Module, ...] = ()
    gamma: Gamma = "auto"
    verify: str = "match"

    def updated(self, options: Mapping[str, Any]) -> "Method":
        given = {key: options[key] for key in vars(self) if key in options}
        method = replace(self, **{"subdraft": (), **given} if "draft" in given else given)
        for option, names in (("draft", method.draft), ("subdraft", method.subdraft)):
            if "none" in names and len(names) > 1:
                raise InputError(f"{option} cannot be both none and a drafter. Leave one out.")
        return method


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


def _names(option: str, value: Any) -> tuple[str | Module, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    kinds = (str, os.PathLike, Module)
    if len(names) > MAX_DRAFTERS or not all(isinstance(name, kinds) for name in names):
        raise InputError(
            f"{option} must be a name, a loaded model or a list of at most {MAX_DRAFTERS}, not "
            f"{shown(value)}."
        )
    return tuple(dict.fromkeys(n if isinstance(n, Module) else os.fspath(n) for n in names))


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
