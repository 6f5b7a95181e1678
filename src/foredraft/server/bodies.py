"""From the bytes of a body to a checked request, or to an error that names the field."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from foredraft.core.errors import gist, shown
from foredraft.server import limits
from foredraft.server.errors import Refusal, invalid

Shape = TypeVar("Shape", bound=BaseModel)
Path = Sequence[str | int]


def parsed(body: bytes, shape: type[Shape]) -> Shape:
    fields = sound_json(body)
    if not isinstance(fields, dict):
        raise Refusal(400, f"The body must be a JSON object, not {shown(fields)}.")
    return validated(fields, shape)


def sound_json(text: bytes | str) -> Any:
    """Python's parser lets through NaN, infinities and lone surrogates, so their place is known."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(()) from None
    except ValueError as error:
        raise _refusal((), f"is not valid JSON in UTF-8: {gist(error)}.") from None
    _inspect(value, (), count(1))
    return value


def validated(fields: dict[str, Any], shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors(include_url=False)[0]
    field = _dotted(error["loc"])
    if error["type"] == "extra_forbidden":
        message = f"{field} is not supported by this server. Leave it out."
        raise invalid(field, message, "unsupported_parameter")
    if error["type"] == "missing":
        raise invalid(field, f"{field} is required.", "missing_required_parameter")
    wanted = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    raise invalid(field, f"{wanted.removeprefix('Value error, ')}; got {shown(error['input'])}.")


def _inspect(value: Any, path: Path, counter: Iterator[int]) -> None:
    if next(counter) > limits.VALUES:
        raise _refusal(path[:1], f"holds more than {limits.VALUES:,} values. Send less.")
    if isinstance(value, float) and not math.isfinite(value):
        raise _refusal(path, f"must be a finite number, not {value}.")
    if isinstance(value, str):
        _require_unicode(value, path)
    elif isinstance(value, dict | list):
        if len(path) >= limits.NESTING:
            raise _too_deep(path[:1])
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str):
                _require_unicode(key, path)
            _inspect(inner, (*path, key), counter)


def _require_unicode(text: str, path: Path) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"has a lone surrogate at character {error.start + 1}. Send whole characters."
        raise _refusal(path, problem) from None


def _too_deep(path: Path) -> Refusal:
    return _refusal(path, f"is nested more than {limits.NESTING} levels deep. Flatten it.")


def _refusal(path: Path, problem: str) -> Refusal:
    field = _dotted(path)
    return Refusal(400, f"{field or 'The body'} {problem}", field or None)


def _dotted(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
    return "".join(steps).removeprefix(".")
