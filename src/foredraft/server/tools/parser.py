"""Splits a model's output into content and tool calls."""

from collections.abc import Collection

from foredraft.core.results import Piece
from foredraft.server.serialization import Json
from foredraft.server.tools.formats import ToolCallFormat
from foredraft.server.tools.syntax import ToolCallSyntax


class ToolCallParser:
    """Streams content, and buffers everything from the first call to the end."""

    def __init__(self, call_format: ToolCallFormat, names: Collection[str]) -> None:
        self._syntax = ToolCallSyntax(call_format, names)
        self._buffer, self._in_calls, self._has_content = "", False, False

    def add(self, piece: Piece) -> str:
        """Returns the text that is now known not to be part of a call."""
        syntax, searched = self._syntax, len(self._buffer)
        # A marker that is a special token has no text.
        self._buffer = text = self._buffer + (piece.text or syntax.markers.get(piece.token_id, ""))
        if self._in_calls:
            return ""
        if syntax.trigger:
            start, self._in_calls = syntax.find_start(text, searched)
            end = len(text[:start].rstrip())
        elif self._has_content:  # Without a trigger, calls can only be the whole answer.
            end = len(text)
        else:
            end, self._in_calls = syntax.find_start(text)
        self._buffer, self._has_content = text[end:], self._has_content or end > 0
        return text[:end]

    def finish(self) -> tuple[str, list[Json]]:
        """The rest of the text, and the calls. A truncated or malformed call stays text."""
        calls, rest = self._syntax.read(self._buffer) if self._in_calls else ([], "")
        return rest if calls else self._buffer, calls
