"""How a model writes tool calls, learned by having its chat template write some."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.core.errors import InputError
from foredraft.hub.chat import MARKER
from foredraft.hub.tokenizer import Tokenizer

_NAME, _ID, _SAID = "probe_function", "probe0001", "@probe@"
_ARGUMENTS = {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": ""}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "", "parameters": _PARAMETERS},
}
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening {"name": ..., key: ...} separator {...} closing`. Hermes' by default."""

    opening: str = "<tool_call>\n"
    separator: str | None = "\n</tool_call>\n<tool_call>\n"  # None: one call a turn.
    closing: str = "\n</tool_call>"
    key: str = "arguments"
    templated: bool = False  # Whether the template writes earlier calls itself.
    tokens: Mapping[str, int] = field(default_factory=dict)  # The markers that are single tokens.
    known: bool = True  # Whether the model writes calls so of its own accord.

    @property
    def trigger(self) -> str | None:
        """What tells calls from text. Without it, they can only be the whole answer."""
        found = MARKER.match(self.opening.lstrip())
        return found[0] if found else None

    def written(self, calls: list[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        texts = (
            json.dumps({"name": f["name"], self.key: f["arguments"]}, ensure_ascii=False)
            for f in functions
        )
        return self.opening + (self.separator or "").join(texts) + self.closing


def learned(tokenizer: Tokenizer) -> CallFormat | None:
    """None if the template has no tools, or writes calls as something other than JSON."""
    if not tokenizer.takes_tools:
        return None
    one, two = _written(tokenizer, 1), _written(tokenizer, 2) or ""
    if one is None:
        return None
    if _NAME not in one:
        taught = "<tool_call>" in tokenizer.render([_QUESTION], [_TOOL])
        return CallFormat(tokens=_tokens(tokenizer, CallFormat().written([_CALL])), known=taught)
    if one.count(_NAME) > 1 or not (found := list(_calls(one))):
        return None
    start, end, key = found[0]
    pair = list(_calls(two))
    separator = two[pair[0][1] : pair[1][0]] if len(pair) == 2 else None
    return CallFormat(one[:start], separator, one[end:], key, True, _tokens(tokenizer, one + two))


def _written(tokenizer: Tokenizer, calls: int) -> str | None:
    """What a turn with calls has in the place of a turn's text. None if it is refused."""

    def render(turn: dict[str, Any]) -> str:
        result = {"role": "tool", "content": "0", "tool_call_id": _ID, "name": "f"}
        messages = [_QUESTION, {"role": "assistant", **turn}, result]
        return tokenizer.render(messages, [_TOOL])

    try:
        before, _, after = render({"content": _SAID}).partition(_SAID)
        text = render({"content": "", "tool_calls": [_CALL] * calls})
    except InputError:
        return None
    text = text[_shared(before, text) :]
    return text[: len(text) - _shared(after[::-1], text[::-1])]


def _shared(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _calls(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, the end and the arguments' key of each call in JSON."""
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        if value.get("name") == _NAME:
            yield from ((brace.start(), end, key) for key in value if value[key] == _ARGUMENTS)


def _tokens(tokenizer: Tokenizer, text: str) -> dict[str, int]:
    vocabulary = tokenizer.vocabulary
    return {marker: vocabulary[marker] for marker in MARKER.findall(text) if marker in vocabulary}
