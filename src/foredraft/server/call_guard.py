"""Keeps stop strings from cutting a tool call."""

from foredraft.server.call_syntax import CallSyntax


class CallGuard:
    """A stop string still ends the text before the calls, between two of them and after them."""

    def __init__(self, syntax: CallSyntax, forced: bool) -> None:
        self._syntax, self._text = syntax, ""
        self._start = 0 if forced else None  # Of the calls.

    def add(self, token: int, text: str) -> None:
        syntax, before = self._syntax, len(self._text)
        self._text += text
        if self._start is not None:
            return
        if not syntax.trigger:
            self._start = 0 if self._text.lstrip().startswith(syntax.sign) else None
        elif not text and syntax.markers.get(token) == syntax.trigger:
            self._start = before  # A special token has no text.
        elif (at := self._text.find(syntax.trigger, max(before - len(syntax.trigger), 0))) >= 0:
            self._start = at

    def protects(self, back: int) -> bool | None:
        at = len(self._text) - back
        if self._start is None:
            return None if self._may_open_by(at) else False
        if at < self._start:
            return False
        calls, rest = self._syntax.read(self._text[self._start : at])
        return self._syntax.is_unfinished_call(rest) if rest else not calls

    def _may_open_by(self, at: int) -> bool:
        text, sign = self._text, self._syntax.sign
        if not self._syntax.trigger:
            return sign.startswith(text.lstrip())
        return any(sign.startswith(text[i:]) for i in range(max(len(text) - len(sign), 0), at + 1))
