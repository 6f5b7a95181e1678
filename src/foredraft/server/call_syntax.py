"""Finds the tool calls in what a model has written."""

import json
import re
import secrets
from collections.abc import Collection

from pydantic_core import from_json

from foredraft.hub.chat import MARKER
from foredraft.server.call_format import CallFormat
from foredraft.server.wire import Json


class CallSyntax:
    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self.trigger = form.trigger
        self.sign = form.trigger or form.opening.lstrip() + "{"  # With which calls begin.
        self.markers = {token: marker for marker, token in form.tokens.items()}
        framing = form.opening + (form.separator or "") + form.closing
        marks = sorted({*MARKER.findall(framing), *MARKER.sub("", framing)}, key=len, reverse=True)
        self._framing = re.compile("(?:" + "|".join([*map(re.escape, marks), r"\s"]) + ")*+")
        self._cut_tags = {mark[:end] for mark in marks for end in range(len(mark))}

    def read(self, text: str) -> tuple[list[Json], str]:
        """The sound calls that a text starts with, and what follows them and their tags.

        A tag that is cut short is no text."""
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
            keys = {"name", "type", "id", self._form.key}
            return isinstance(begun, dict) and begun.keys() <= keys
        return False

    def _call(self, text: str) -> tuple[Json, str] | None:
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            name, arguments = value["name"], value.get(self._form.key, {})
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if name not in self._names or not isinstance(arguments, dict):
                return None
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            written.encode()  # A lone surrogate could not be sent back.
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        # Mistral's templates take back only ids of nine letters and digits.
        call = {"id": secrets.token_hex(5)[:9], "type": "function"}
        return {**call, "function": {"name": name, "arguments": written}}, text[end:]
