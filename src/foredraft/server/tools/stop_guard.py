"""Keeps stop strings from cutting a tool call."""

from foredraft.server.tools.syntax import ToolCallSyntax


class ToolCallStopGuard:
    """A stop string still ends the text before the calls, between two of them and after them."""

    def __init__(self, syntax: ToolCallSyntax, forced: bool) -> None:
        self._syntax, self._text = syntax, ""
        self._start, self._started = 0, forced  # Where the calls start, or still could.

    def add(self, token: int, text: str) -> None:
        syntax, before = self._syntax, len(self._text)
        self._text += text
        if self._started:
            return
        if syntax.trigger and not text and syntax.markers.get(token) == syntax.trigger:
            self._start, self._started = before, True  # A special token has no text.
        else:
            self._start, self._started = syntax.find_start(self._text, before)

    def protects(self, back: int) -> bool | None:
        at = len(self._text) - back
        if at < self._start:
            return False
        if not self._started:
            return None
        calls, rest = self._syntax.read(self._text[self._start : at])
        return self._syntax.is_unfinished_call(rest) if rest else not calls
