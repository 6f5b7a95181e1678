"""A drafter yields the draft passes that it wants, so that the engine can run one for all."""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from foredraft.control.cost import CostCurve
from foredraft.core.batching import PassInput, forward_batch
from foredraft.core.contracts import HiddenStateReader, Model, PassOutput
from foredraft.core.draft import Budget, Draft, Logits, Verdict

T = TypeVar("T")


@dataclass(frozen=True)
class DraftPass:
    model: Model
    input: PassInput
    cost: CostCurve  # The model's, which is told how long the whole batch took.

    @property
    def batch_key(self) -> Hashable:
        """Passes with the same key can run as one."""
        return id(self.model)


DraftOutput = tuple[PassOutput, float]  # With the request's share of the pass, in seconds.
Drafting = Generator[DraftPass, DraftOutput, T]


class BatchedDrafter(Protocol):
    """A `Drafter` as the engine drives it."""

    @property
    def seconds(self) -> Mapping[str, float]:
        """The time spent so far, by the drafter names that its draft tokens carry."""

    @property
    def readers(self) -> Sequence[HiddenStateReader]:
        """Its parts that follow the target's passes."""

    def prepare(self) -> bool:
        """Does a slice of any long work that must come before `propose`. True if none is left."""

    def propose(self, budget: Budget) -> Drafting[Draft]: ...

    def observe(self, draft: Draft, verdict: Verdict, logits: Logits) -> None: ...


def run_batch(passes: Sequence[DraftPass], clock: Callable[[], float]) -> list[DraftOutput]:
    """Of passes with one `batch_key`."""
    started, tokens = clock(), sum(each.input.tokens for each in passes)
    outputs = forward_batch(passes[0].model, [each.input for each in passes])
    seconds = clock() - started
    passes[0].cost.record(tokens, seconds)
    shares = (seconds * each.input.tokens / max(tokens, 1) for each in passes)
    return list(zip(outputs, shares, strict=True))


def run_alone(work: Drafting[T], clock: Callable[[], float]) -> T:
    """Runs each pass as it is asked for."""
    try:
        wanted = next(work)
        while True:
            wanted = work.send(*run_batch([wanted], clock))
    except StopIteration as end:
        result: T = end.value
        return result
