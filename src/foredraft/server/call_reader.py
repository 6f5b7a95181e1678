"""Parts a model's answer into its text and its tool calls."""

from collections.abc import Collection

from foredraft.core.results import Piece
from foredraft.server.call_format import CallFormat
from foredraft.server.call_syntax import CallSyntax
from foredraft.server.wire import Json


class CallReader:
    """Passes text on as it comes, and holds what follows the start of a call until the end."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._syntax = CallSyntax(form, names)
        self._held, self._calling, self._spoke = "", False, False

    def add(self, piece: Piece) -> str:
        """The text that is now known to be no part of a call."""
        # A marker that is a special token has no text.
        known = len(self._held)
        self._held += piece.text or self._syntax.markers.get(piece.token_id, "")
        if self._calling:
            return ""
        held, sign = self._held, self._syntax.sign
        if self._syntax.trigger:
            self._calling = sign in held
            places = range(max(known - len(sign), 0), len(held))
            starts = (at for at in places if sign.startswith(held[at : at + len(sign)]))
            cut = len(held[: next(starts, None)].rstrip())
        else:
            self._calling = not self._spoke and held.lstrip().startswith(sign)
            undecided = not self._spoke and sign.startswith(held.lstrip()[: len(sign)])
            cut = 0 if undecided else len(held)
        self._held, self._spoke = held[cut:], self._spoke or cut > 0
        return held[:cut]

    def finish(self) -> tuple[str, list[Json]]:
        """The rest of the text, and the calls. A call that is cut short or unsound stays text."""
        calls, rest = self._syntax.read(self._held) if self._calling else ([], "")
        return rest if calls else self._held, calls
