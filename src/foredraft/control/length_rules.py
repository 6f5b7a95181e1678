"""How long a chain of guesses runs, where a method has a rule of its own for that."""

from dataclasses import dataclass


@dataclass
class LengthRule:
    longest: int = 5
    least_top: float = 0.0  # No guess is made where the draft's top probability is lower.
    least_guess: float = 0.0  # A less probable guess is the last.

    def hear(self, accepted: int, drafted: int) -> None:
        """The outcome of a step."""


@dataclass
class AdaptiveExit(LengthRule):
    """Draft & Verify (Zhang et al. 2023) steers the threshold towards 90% of guesses accepted."""

    longest: int = 12
    least_guess: float = 0.6
    _acceptance: float | None = None

    def hear(self, accepted: int, drafted: int) -> None:
        if not drafted:
            return
        share = accepted / drafted
        self._acceptance = share if self._acceptance is None else (self._acceptance + share) / 2
        change = 0.01 if self._acceptance < 0.9 else 0.0 if accepted == self.longest else -0.01
        self.least_guess = 0.9 * self.least_guess + 0.1 * (self.least_guess + change)
