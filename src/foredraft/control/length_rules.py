"""The length of a draft, for published methods that have a rule of their own for it."""

from dataclasses import dataclass


@dataclass
class LengthRule:
    max_length: int = 5
    min_top_probability: float = 0.0  # Drafting stops where the top probability is lower.
    min_token_probability: float = 0.0  # A less probable draft token is the last.

    def update(self, accepted: int, drafted: int) -> None:
        """The outcome of a step."""


@dataclass
class AdaptiveExit(LengthRule):
    """Draft & Verify (Zhang et al. 2023) adapts the threshold to an acceptance rate of 90%."""

    max_length: int = 12
    min_token_probability: float = 0.6
    _acceptance: float | None = None

    def update(self, accepted: int, drafted: int) -> None:
        if not drafted:
            return
        share = accepted / drafted
        self._acceptance = share if self._acceptance is None else (self._acceptance + share) / 2
        change = 0.01 if self._acceptance < 0.9 else 0.0 if accepted == self.max_length else -0.01
        self.min_token_probability = 0.9 * self.min_token_probability + 0.1 * (
            self.min_token_probability + change
        )
