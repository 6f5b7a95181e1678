"""Finds the tool calls in generated text."""

import json
import re
import secrets
from collections.abc import Collection

from pydantic_core import from_json

from foredraft.hub.chat import MARKER
from foredraft.server.serialization import Json
from foredraft.server.tools.formats import ToolCallFormat


class ToolCallSyntax:
    def __init__(self, call_format: ToolCallFormat, names: Collection[str]) -> None:
        self._format, self._names = call_format, names
        self.trigger = call_format.trigger
        self._prefix = call_format.trigger or call_format.opening.lstrip() + "{"
        self.markers = {token: marker for marker, token in call_format.tokens.items()}
        framing = call_format.opening + (call_format.separator or "") + call_format.closing
        marks = sorted({*MARKER.findall(framing), *MARKER.sub("", framing)}, key=len, reverse=True)
        self._framing = re.compile("(?:" + "|".join([*map(re.escape, marks), r"\s"]) + ")*+")
        self._cut_tags = {mark[:end] for mark in marks for end in range(len(mark))}

    def find_start(self, text: str, searched: int = 0) -> tuple[int, bool]:
        """The first index at which the calls start or still could, and whether they do.

        The first `searched` characters are known not to hold a whole opening.
        """
        prefix = self._prefix
        if not self.trigger:
            head = text.lstrip()[: len(prefix)]
            return 0 if prefix.startswith(head) else len(text), head == prefix
        indices = range(max(searched - len(prefix), 0), len(text))
        at = next((i for i in indices if prefix.startswith(text[i : i + len(prefix)])), len(text))
        return at, text.startswith(prefix, at)

    def read(self, text: str) -> tuple[list[Json], str]:
        """The valid calls that a text starts with, and what follows them and their tags.

        A truncated tag at the end is dropped."""
        calls: list[Json] = []
        while found := self._call(rest := self._framing.sub("", text, count=1)):
            call, text = found
            calls.append(call)
        before = (text.removesuffix(tag) for tag in self._cut_tags)
        return calls, "" if any(map(self._framing.fullmatch, before)) else rest

    def is_unfinished_call(self, text: str) -> bool:
        """Whether more text could make a call of this JSON."""
        try:
            json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            try:
                begun = from_json(text, allow_partial=True)
            except ValueError:
                return False
            keys = {"name", "type", "id", self._format.key}
            return isinstance(begun, dict) and begun.keys() <= keys
        return False

    def _call(self, text: str) -> tuple[Json, str] | None:
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            name, arguments = value["name"], value.get(self._format.key, {})
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if name not in self._names or not isinstance(arguments, dict):
                return None
            serialized = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            serialized.encode()  # A lone surrogate could not be sent back.
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        # Mistral's templates accept only ids of nine letters and digits.
        call = {"id": secrets.token_hex(5)[:9], "type": "function"}
        return {**call, "function": {"name": name, "arguments": serialized}}, text[end:]
