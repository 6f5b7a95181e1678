"""The drafting policy for one beam search, whose draft is accepted a whole step at a time."""

import math

from foredraft.control.estimates import DraftModelEstimates, MovingRatio
from foredraft.control.policy import DraftPolicy
from foredraft.core.draft import Budget

_TRIES, _ROUND = 3, 20  # Model-free drafters that gain nothing run in 3 steps of every 20.
_SELF_DRAFT, _OTHER_MODEL = 0.8, 0.5  # The acceptance rates to start from.


class BeamPolicy:
    def __init__(self, policy: DraftPolicy) -> None:
        self._policy = policy
        self._unused_steps = 0  # Since a draft of the model-free drafters was verified.

    @property
    def wants_model_free(self) -> bool:
        return self._unused_steps % _ROUND < _TRIES

    def record_step(self, used_model_free: bool) -> None:
        self._unused_steps = 0 if used_model_free else self._unused_steps + 1

    def model_free_level(self, name: str, width: int, confidence: float) -> MovingRatio:
        """The acceptance rate, by the `confidence` for the beam that is hardest to predict."""
        grade = int(4 * confidence)
        return self._policy.level_acceptance((name, width, grade), (grade / 5) ** 2)

    def model_level(self, name: str, width: int, self_draft: bool) -> tuple[int, MovingRatio]:
        """A draft model's beams, a quarter more than the target's, and their acceptance rate."""
        initial = _SELF_DRAFT if self_draft else _OTHER_MODEL
        return width + (width + 3) // 4, self._policy.level_acceptance((name, width), initial)

    def profit(self, gain: float, tokens: int, taken: int, budget: Budget) -> float:
        """Of verifying `tokens` draft tokens after `taken` others."""
        if not 0 < tokens <= len(budget.floors) - taken:
            return -math.inf
        return gain - sum(budget.floors[taken : taken + tokens])

    def wants_pass(
        self, model: DraftModelEstimates, tokens: int, prefill: float, saved: float, first: bool
    ) -> bool:
        """`prefill` and `saved` are in seconds. The `first` pass of a step may also be a probe."""
        seconds = model.seconds(tokens)
        if saved > seconds + prefill / self._policy.tuning.horizon:
            return True
        return first and self._policy.may_probe(model, seconds + prefill)
