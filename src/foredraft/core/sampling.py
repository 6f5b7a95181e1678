"""From logits to a token: penalty, constraints, temperature, filters and keyed randomness."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from foredraft.core.constraints import Constraint
from foredraft.core.draft import Distribution, Logits
from foredraft.core.errors import ModelError
from foredraft.core.noise import GumbelNoise
from foredraft.core.scores import (
    beside,
    copy,
    is_native,
    kth_largest,
    noisy_best,
    nucleus_floor,
    on_host,
)

_NOISE, _DICE = 0, 1  # Separate streams of one seed.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    choice: int = 0  # Which of several answers to one prompt this is.


class Dice(Protocol):
    """Fresh randomness, for verification rules that keep the distribution but not the tokens."""

    def chance(self, probability: float) -> bool: ...

    def pick(self, weights: Distribution) -> int: ...


class SeededDice:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling

    @cached_property
    def _random(self) -> np.random.Generator:
        return _stream(self._sampling, _DICE, 0)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A retry then gets the same random numbers, which keeps it unbiased."""
        state = self._random.bit_generator.state
        try:
            yield
        except Exception:
            self._random.bit_generator.state = state
            raise

    def chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def pick(self, weights: Distribution) -> int:
        return int(self._random.choice(len(weights), p=weights / weights.sum()))


def _stream(sampling: Sampling, purpose: int, position: int) -> np.random.Generator:
    key = np.random.SeedSequence(sampling.seed, spawn_key=(purpose, sampling.choice, position))
    return np.random.Generator(np.random.PCG64(key))


class Sampler:
    """Samples what follows a text and a branch of draft tokens after it.

    It samples by Gumbel-max. The noise depends only on the seed, the position and the token, so
    the sample is the same however the position was reached.
    """

    def __init__(
        self,
        sampling: Sampling,
        text: list[int],
        vocabulary: int,
        constraints: Sequence[Constraint] = (),
    ) -> None:
        self.sampling = sampling
        self.text = text
        self.dice: Dice = SeededDice(sampling)
        self._vocabulary = vocabulary
        self._constraints = constraints
        self._noise = GumbelNoise(
            partial(_stream, sampling, _NOISE), vocabulary, sampling.temperature
        )
        self._seen = np.zeros(vocabulary, bool)
        self._seen_length = 0

    def swapping(self, old: Constraint, new: Constraint) -> "Sampler":
        """One with another constraint in the place of one, and the same text and randomness."""
        constraints = [new if each is old else each for each in self._constraints]
        other = Sampler(self.sampling, self.text, self._vocabulary, constraints)
        other.dice, other._noise = self.dice, self._noise
        return other

    @property
    def greedy(self) -> bool:
        return self.sampling.temperature == 0

    @property
    def steers(self) -> bool:
        """Whether a penalty or a constraint changes the logits."""
        return bool(self._constraints) or self.sampling.repetition_penalty != 1

    def draw(self, logits: Logits, branch: Sequence[int]) -> int:
        """The token that plain decoding would sample after the text and the branch."""
        scores = self.steered(logits, branch)
        if not self.greedy and is_native(scores):
            # After top-k, few scores are left to sort.
            mass = 1 if self._limits_count(scores) else self.sampling.top_p
            floor = self._floor(scores, self.sampling.top_p if mass == 1 else 1)
            noise = self.noise(len(branch))[: len(scores)]
            token = noisy_best(scores, noise, floor, mass, self.sampling.temperature)
            if token is not None:
                return token
        scores = self._with_noise(self._filter(scores), len(branch))
        return _finite(int(scores.argmax()), scores)

    def tilted(self, logits: Logits, branch: Sequence[int]) -> Logits:
        """The filtered logits plus the Gumbel noise. Their arg-max is what `draw` gives."""
        return self._with_noise(self.filtered(logits, branch), len(branch))

    def distribution(self, logits: Logits, branch: Sequence[int]) -> Distribution:
        """What `draw` samples from."""
        scores = on_host(self.filtered(logits, branch))
        best = _finite(int(scores.argmax()), scores)
        weights = np.zeros(self._vocabulary)
        if self.greedy:
            weights[best] = 1
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                gaps = scores.astype(np.float64) - scores[best]
                weights[: len(scores)] = np.exp(gaps / self.sampling.temperature)
        weights /= weights.sum()
        return weights

    def confidences(self, logits: Logits, branch: Sequence[int]) -> Distribution:
        """The softmax at temperature 1, unfiltered. Under greedy `distribution` all are 0 or 1."""
        scores = on_host(self.steered(logits, branch)).astype(np.float64)
        with np.errstate(invalid="ignore"):
            weights: Distribution = np.exp(scores - scores.max())
        weights /= weights.sum()
        return weights

    def noise(self, depth: int) -> Logits:
        """Gumbel noise times the temperature, for the position `depth` tokens past the text."""
        self._noise.drop_before(len(self.text))
        return self._noise.at(len(self.text) + depth)

    def prefetch_noise(self, positions: int) -> None:
        """Has another thread compute the noise of the next positions."""
        if not self.greedy:
            self._noise.prefetch(range(len(self.text), len(self.text) + positions))

    def filtered(self, logits: Logits, branch: Sequence[int]) -> Logits:
        """The logits of `steered`, with -inf where top-k, top-p and min-p, in that order, cut."""
        return self._filter(self.steered(logits, branch))

    def steered(self, logits: Logits, branch: Sequence[int]) -> Logits:
        """The logits after the repetition penalty and the constraints."""
        if not self.steers:
            return logits
        scores = copy(logits)
        if (penalty := self.sampling.repetition_penalty) != 1:
            self._seen[self.text[self._seen_length :]] = True
            self._seen_length = len(self.text)
            seen = self._seen.copy()
            seen[list(branch)] = True
            tokens = beside(scores, np.flatnonzero(seen[: len(scores)]))
            values = scores[tokens]
            negative = values < 0
            values[negative] *= penalty
            values[~negative] /= penalty
            scores[tokens] = values
        if self._constraints:
            text = [*self.text, *branch]
            for constraint in self._constraints:
                constraint(scores, text)
        return scores

    def _with_noise(self, scores: Logits, depth: int) -> Logits:
        if self.greedy:
            return scores
        noisy: Logits = scores + beside(scores, self.noise(depth)[: len(scores)])
        return noisy

    def _filter(self, scores: Logits) -> Logits:
        if not self.greedy and (floor := self._floor(scores, self.sampling.top_p)) != -math.inf:
            scores = copy(scores)
            scores[scores < floor] = -math.inf
        return scores

    def _floor(self, scores: Logits, top_p: float) -> float:
        """The lowest score that the filters keep."""
        sampling, floor, kept = self.sampling, -math.inf, scores
        if self._limits_count(scores):
            floor = kth_largest(scores, sampling.top_k)
            kept = scores[scores >= floor] if top_p < 1 else kept
        if top_p < 1 and len(kept):
            floor = nucleus_floor(kept, top_p, sampling.temperature)
        if sampling.min_p > 0:
            floor = max(
                floor, float(scores.max()) + sampling.temperature * math.log(sampling.min_p)
            )
        return floor

    def _limits_count(self, scores: Logits) -> bool:
        return 0 < self.sampling.top_k < len(scores)


def _finite(token: int, scores: Logits) -> int:
    if not math.isfinite(scores[token]):
        raise ModelError(
            "The model's scores are not finite numbers. Its weights are damaged or overflow their "
            "type, or its generation config forbids every token. Download or export it again."
        )
    return token
