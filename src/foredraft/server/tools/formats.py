"""Infers a model's tool call format, by rendering sample calls with its chat template."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.core.errors import InputError
from foredraft.hub.chat import MARKER
from foredraft.hub.tokenizer import Tokenizer

_NAME, _ID, _CONTENT = "probe_function", "probe0001", "@probe@"
_ARGUMENTS = {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": ""}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "", "parameters": _PARAMETERS},
}
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opening {"name": ..., key: ...} separator {...} closing`. Hermes' by default."""

    opening: str = "<tool_call>\n"
    separator: str | None = "\n</tool_call>\n<tool_call>\n"  # None: one call a turn.
    closing: str = "\n</tool_call>"
    key: str = "arguments"
    templated: bool = False  # Whether the template writes earlier calls itself.
    tokens: Mapping[str, int] = field(default_factory=dict)  # The markers that are single tokens.
    known: bool = True  # Whether the model uses this format without being forced to.

    @property
    def trigger(self) -> str | None:
        """The marker that starts the calls. Without one, calls can only be the whole answer."""
        found = MARKER.match(self.opening.lstrip())
        return found[0] if found else None

    def render(self, calls: list[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        texts = (
            json.dumps({"name": f["name"], self.key: f["arguments"]}, ensure_ascii=False)
            for f in functions
        )
        return self.opening + (self.separator or "").join(texts) + self.closing


def infer_format(tokenizer: Tokenizer) -> ToolCallFormat | None:
    """None if the template has no tools, or writes calls as something other than JSON."""
    if not tokenizer.takes_tools:
        return None
    one, two = _rendered_calls(tokenizer, 1), _rendered_calls(tokenizer, 2) or ""
    if one is None:
        return None
    if _NAME not in one:
        known = "<tool_call>" in tokenizer.render([_QUESTION], [_TOOL])
        return ToolCallFormat(
            tokens=_tokens(tokenizer, ToolCallFormat().render([_CALL])), known=known
        )
    if one.count(_NAME) > 1 or not (found := list(_calls(one))):
        return None
    start, end, key = found[0]
    pair = list(_calls(two))
    separator = two[pair[0][1] : pair[1][0]] if len(pair) == 2 else None
    return ToolCallFormat(
        one[:start], separator, one[end:], key, True, _tokens(tokenizer, one + two)
    )


def _rendered_calls(tokenizer: Tokenizer, calls: int) -> str | None:
    """What the template renders for calls, in place of content. None if it refuses them."""

    def render(turn: dict[str, Any]) -> str:
        result = {"role": "tool", "content": "0", "tool_call_id": _ID, "name": "f"}
        messages = [_QUESTION, {"role": "assistant", **turn}, result]
        return tokenizer.render(messages, [_TOOL])

    try:
        before, _, after = render({"content": _CONTENT}).partition(_CONTENT)
        text = render({"content": "", "tool_calls": [_CALL] * calls})
    except InputError:
        return None
    text = text[_common_prefix(before, text) :]
    return text[: len(text) - _common_prefix(after[::-1], text[::-1])]


def _common_prefix(one: str, other: str) -> int:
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
