"""One answer in OpenAI's shapes. A stream writes it a step at a time, and a plain reply at once."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from foredraft.core.results import Piece
from foredraft.server.completions import CompletionRequest
from foredraft.server.wire import Json

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity.


class Choice:
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, job: CompletionRequest, index: int) -> None:
        self._job, self._index = job, index

    def opening(self) -> Json | None:
        return None

    def write(self, pieces: Sequence[Piece]) -> Json:
        result = pieces[-1].result
        choice: Json = {
            "index": self._index,
            "logprobs": self._logprobs(pieces) if pieces[0].logprob else None,
            "finish_reason": result.finish_reason if result else None,
        }
        if self._job.asked.trace:
            tokens = [
                {"id": p.token_id, "text": p.text, "origin": p.origin, "drafter": p.drafter or None}
                for p in pieces
            ]
            choice["trace"] = {"tokens": tokens, "stats": asdict(result.stats) if result else None}
        return choice | self._said(pieces)

    def _said(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def _scored(self, pieces: Sequence[Piece]) -> list[Json]:
        return [
            self._token(piece.token_id, piece.logprob.logprob)
            | {"top_logprobs": [self._token(*other) for other in piece.logprob.alternatives]}
            for piece in pieces
            if piece.logprob
        ]

    def _token(self, token: int, logprob: float) -> Json:
        """A special token has a name, but no bytes in the text."""
        tokenizer = self._job.model.tokenizer
        spelling = tokenizer.token_bytes(token)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": logprob if math.isfinite(logprob) else _IMPOSSIBLE,
            "bytes": list(spelling) if tokenizer.spelling([token]) else [],
        }


class ChatChoice(Choice):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: CompletionRequest, index: int) -> None:
        super().__init__(job, index)
        self._reader = job.tools.reader() if job.tools else None

    def opening(self) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _said(self, pieces: Sequence[Piece]) -> Json:
        reader, result = self._reader, pieces[-1].result
        text = "".join(reader.add(piece) if reader else piece.text for piece in pieces)
        rest, calls = reader.finish() if reader and result else ("", [])
        streamed = self._job.asked.stream
        message: Json = {} if streamed else {"role": "assistant", "refusal": None}
        message["content"] = text + rest or (None if calls else "")
        if calls:
            numbered = [{"index": index, **call} for index, call in enumerate(calls)]
            message["tool_calls"] = numbered if streamed else calls
        said: Json = {"delta" if streamed else "message": message}
        if calls and result and result.finish_reason == "stop":
            said["finish_reason"] = "tool_calls"
        return said

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        return {"content": self._scored(pieces), "refusal": None}


class TextChoice(Choice):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _offset = 0  # Characters so far.

    def _said(self, pieces: Sequence[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        scored, offsets = self._scored(pieces), []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(piece.text)
        return {
            "tokens": [each["token"] for each in scored],
            "token_logprobs": [each["logprob"] for each in scored],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in (*each["top_logprobs"], each)}
                for each in scored
            ],
            "text_offset": offsets,
        }
