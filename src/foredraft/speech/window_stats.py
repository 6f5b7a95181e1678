"""The statistics of a recording's windows, each a request, as those of one request."""

from collections.abc import Sequence

from foredraft.core.results import Piece, Stats
from foredraft.engine.stats import Totals


class WindowStats:
    def __init__(self) -> None:
        self.encoder_seconds = 0.0  # Spent outside any request. It counts as prefill.
        self._totals = Totals()

    def add(self, stats: Stats, pieces: Sequence[Piece]) -> None:
        self._totals += Totals.of(stats, pieces)

    def total(self) -> Stats:
        return (self._totals + Totals(prefill_seconds=self.encoder_seconds)).stats()
