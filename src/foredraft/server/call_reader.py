"""Parts a model's answer into its text and its tool calls."""

import json
import re
import secrets
from collections.abc import Collection

from foredraft.core.results import Piece
from foredraft.server.call_format import MARKER, CallFormat
from foredraft.server.wire import Json


class CallReader:
    """Passes text on as it comes, and holds what follows the start of a call until the end."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._markers = {token: marker for marker, token in form.tokens.items()}
        self._sign = form.trigger or form.opening.lstrip() + "{"
        framing = form.opening + (form.separator or "") + form.closing
        marks = {*MARKER.findall(framing), *MARKER.sub("", framing)}
        frames = map(re.escape, sorted(marks, key=len, reverse=True))
        self._framing = re.compile("(?:" + "|".join([*frames, r"\s"]) + ")*")
        self._held, self._calling, self._spoke = "", False, False

    def add(self, piece: Piece) -> str:
        """The text that is now known to be no part of a call."""
        # A marker that is a special token has no text.
        self._held += piece.text or self._markers.get(piece.token_id, "")
        if self._calling:
            return ""
        held, sign = self._held, self._sign
        if self._form.trigger:
            self._calling = sign in held
            starts = (at for at in range(len(held)) if sign.startswith(held[at : at + len(sign)]))
            cut = len(held[: next(starts, None)].rstrip())
        else:
            self._calling = not self._spoke and held.lstrip().startswith(sign)
            undecided = not self._spoke and sign.startswith(held.lstrip()[: len(sign)])
            cut = 0 if undecided else len(held)
        self._held, self._spoke = held[cut:], self._spoke or cut > 0
        return held[:cut]

    def finish(self) -> tuple[str, list[Json]]:
        """The rest of the text, and the calls. A call that is cut short or unsound stays text."""
        calls: list[Json] = []
        rest = self._held
        while self._calling and (found := self._call(self._unframed(rest))):
            call, rest = found
            calls.append(call)
        return self._unframed(rest) if calls else rest, calls

    def _unframed(self, text: str) -> str:
        return self._framing.sub("", text, count=1)

    def _call(self, text: str) -> tuple[Json, str] | None:
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            name, arguments = value["name"], value.get(self._form.key, {})
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if name not in self._names or not isinstance(arguments, dict):
                return None
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        function = {"name": name, "arguments": written}
        # Mistral's templates take back only ids of nine letters and digits.
        return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}, text[
            end:
        ]
