"""What the engine advances."""

from collections.abc import Callable
from typing import Protocol

from foredraft.core.batching import PassInput
from foredraft.core.contracts import PassOutput
from foredraft.core.draft import Budget
from foredraft.drafters.passes import Drafting


class SequenceGroup(Protocol):
    """One sequence, or several that advance together: the beams of a search, or a drop-in's batch.

    `draft` and `verify` may raise `NotReadyError`. The engine then calls again in later steps.
    """

    @property
    def decoding(self) -> bool:
        """Whether its prefill is over."""

    def due(self, budget: int) -> int:
        """Its tokens in the next pass, draft tokens aside. A prefill takes `budget` at most."""

    def draft(self, tokens: int, budget: Callable[[int], Budget]) -> Drafting[PassInput]:
        """Those tokens, and its draft. `budget` is called with the depth that it has room for."""

    def verify(self, output: PassOutput, clock: Callable[[], float]) -> int:
        """Takes its part of the target's pass, and counts the tokens that it has written."""
