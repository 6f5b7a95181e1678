"""What a request gives back."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]
# A guess was accepted; a correction replaced a wrong one; a bonus token followed the last guess
# of a branch; a plain token came from a step without guesses.
Origin = Literal["guess", "correction", "bonus", "plain"]


@dataclass(frozen=True)
class DrafterStats:
    drafted: int
    accepted: int
    seconds: float


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int  # Of the prompt, those that were not computed again.
    new_tokens: int
    steps: int  # Passes of the target that gave tokens.
    drafted: int
    accepted: int
    acceptance_rate: float  # accepted / drafted. Only one branch of a tree can be accepted.
    tokens_per_step: float
    tokens_per_second: float  # After the first token.
    prefill_seconds: float
    decode_seconds: float
    alpha: float  # How often the text went on with a guess, where there was one to go on with.
    acceptance_by_depth: list[float]  # The same, for the first guess of a step, the second...
    drafters: dict[str, DrafterStats]
    pass_seconds: float = 0.0  # Of decode_seconds, those in the target's passes.
    accepted_prediction_tokens: int = 0  # Of a prediction, those that the answer holds too,
    rejected_prediction_tokens: int = 0  # and the others.


@dataclass(frozen=True)
class Logprob:
    """The target's own, before any penalty, temperature or filter."""

    logprob: float
    alternatives: list[tuple[int, float]]  # The likeliest tokens, each with its log-probability.


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    exact: bool = True  # Whether it was made by a rule that keeps the target's distribution.
    logprobs: list[Logprob] | None = None  # One for each token, if they were asked for.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Piece:
    """One token of a stream. Its text is empty while a character or a stop string is unfinished."""

    text: str
    token_id: int
    origin: Origin
    result: Result | None = field(default=None, repr=False)  # On the last piece.
    drafter: str = ""  # Whose guess it was.
    logprob: Logprob | None = None
