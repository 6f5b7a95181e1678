"""The figures of several requests, as those of one."""

from collections import Counter
from collections.abc import Sequence

from foredraft.core.results import DrafterStats, Piece, Stats


class WindowStats:
    def __init__(self) -> None:
        self.listening_seconds = 0.0  # Spent outside any request: the encoder's, mostly.
        self._requests: list[Stats] = []
        self._tried_at: Counter[int] = Counter()
        self._accepted_at: Counter[int] = Counter()

    def add(self, stats: Stats, pieces: Sequence[Piece]) -> None:
        """Shares cannot be added up, so the counts behind them are taken from the pieces."""
        self._requests.append(stats)
        depth = 0
        for piece in pieces:
            if piece.origin in ("guess", "correction"):
                self._tried_at[depth] += 1
                self._accepted_at[depth] += piece.origin == "guess"
            depth = depth + 1 if piece.origin == "guess" else 0

    def total(self) -> Stats:
        requests = self._requests
        tokens, steps = sum(r.new_tokens for r in requests), sum(r.steps for r in requests)
        drafted, accepted = sum(r.drafted for r in requests), sum(r.accepted for r in requests)
        decode_seconds = sum((r.decode_seconds for r in requests), 0.0)
        drafters: dict[str, DrafterStats] = {}
        for request in requests:
            for name, more in request.drafters.items():
                held = drafters.get(name, DrafterStats(0, 0, 0.0))
                drafters[name] = DrafterStats(
                    held.drafted + more.drafted,
                    held.accepted + more.accepted,
                    held.seconds + more.seconds,
                )
        return Stats(
            prompt_tokens=sum(r.prompt_tokens for r in requests),
            cached_tokens=sum(r.cached_tokens for r in requests),
            new_tokens=tokens,
            steps=steps,
            drafted=drafted,
            accepted=accepted,
            acceptance_rate=accepted / (drafted or 1),
            tokens_per_step=tokens / (steps or 1),
            tokens_per_second=(tokens - len(requests)) / decode_seconds if decode_seconds else 0.0,
            prefill_seconds=sum((r.prefill_seconds for r in requests), self.listening_seconds),
            decode_seconds=decode_seconds,
            alpha=accepted / (self._tried_at.total() or 1),
            acceptance_by_depth=[
                self._accepted_at[depth] / tried for depth, tried in sorted(self._tried_at.items())
            ],
            drafters=drafters,
            pass_seconds=sum((r.pass_seconds for r in requests), 0.0),
        )
