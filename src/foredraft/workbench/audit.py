"""Looks for any way in which speculative decoding's answers differ from plain decoding's."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from foredraft.core.contracts import shared_prefix
from foredraft.core.draft import Distribution, Logits
from foredraft.core.results import Result
from foredraft.core.sampling import Sampler
from foredraft.core.scores import log_softmax
from foredraft.drafters.context import DraftContext, Node
from foredraft.drafters.lookup import Lookup
from foredraft.workbench.bias import BiasResult, BiasTest, Mask
from foredraft.workbench.configuration import Configuration, Skipped
from foredraft.workbench.prompt_files import Case

_CONTEXT_TOKENS = 12
_LOOKUP_SET = "those that lookup guesses"  # A value of the released JSON.

log = logging.getLogger("foredraft")


@dataclass(frozen=True)
class Token:
    id: int
    text: str


@dataclass(frozen=True)
class Difference:
    place: str
    position: int  # Among the new tokens, from 0.
    after: str  # The text just before it.
    plain: Token | None  # None if that answer had ended.
    speculative: Token | None
    margin: float | None  # Plain's logit less the other's. None if that one cannot be sampled.
    tolerance: float
    tie: bool


@dataclass
class Audit:
    config: Configuration
    skipped: Sequence[Skipped] = ()
    prompts: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    differences: list[Difference] = field(default_factory=list)  # At most one for each prompt.
    distribution: BiasResult | None = None
    impossible: Difference | None = None  # A sampled token that the target would never sample.
    complete: bool = False

    def run(self, cases: Sequence[Case], samples: int) -> None:
        """Where a seed does not fix the tokens, they are compared at temperature 0."""
        config = self.config
        seedless = not (config.coupled or config.sampler(config.encode(cases[0])).greedy)
        for case in cases:
            self._compare(config.with_options(temperature=0) if seedless else config, case)
            log.info("%d of %d: %s", self.prompts, len(cases), case.category)
        if seedless:
            self._sample(cases, samples)
        self.complete = True

    @property
    def first_difference(self) -> Difference | None:
        """Beyond a tie, if there is such a one."""
        real = [each for each in self.differences if not each.tie]
        return next(filter(None, [*real, self.impossible, *self.differences]), None)

    @property
    def passed(self) -> bool:
        first = self.first_difference
        return not ((first and not first.tie) or (self.distribution and self.distribution.biased))

    def as_json(self) -> dict[str, Any]:
        first = self.first_difference
        return {
            "version": 1,
            "passed": self.passed and self.complete,
            "complete": self.complete,
            "exact_rule": self.config.exact,
            "prompts": self.prompts,
            "matched": self.prompts - len(self.differences),
            "ties": sum(each.tie for each in self.differences),
            "tokens": self.tokens,
            "drafted": self.drafted,
            "accepted": self.accepted,
            "first_difference": first and asdict(first),
            "differences": [asdict(each) for each in self.differences],
            "distribution": self.distribution and asdict(self.distribution),
            "skipped": [asdict(each) for each in self.skipped],
        }

    def _answer(self, config: Configuration, case: Case) -> Result:
        result = config.answer(case)
        self.drafted += result.stats.drafted
        self.accepted += result.stats.accepted
        return result

    def _compare(self, config: Configuration, case: Case) -> None:
        plain, ours = config.plain().answer(case).token_ids, self._answer(config, case).token_ids
        if plain != ours:
            find = _beam_difference if config.beams > 1 else _difference
            self.differences.append(find(config, case, plain, ours))
        self.prompts += 1
        self.tokens += len(ours)

    def _sample(self, cases: Sequence[Case], samples: int) -> None:
        """Takes the first `samples` tokens, so that no token decides whether it counts."""
        seed, scored = self.config.options["seed"], 0
        test = BiasTest(seed)
        for turn, case in enumerate(itertools.cycle(cases)):
            config = self.config.with_options(seed=(seed + turn) % 2**64)
            tokens = self._answer(config, case).token_ids[: samples - scored]
            self._score(config, case, tokens, test)
            log.info("%d of %d sampled tokens", scored := scored + len(tokens), samples)
            if scored == samples:
                break
        self.distribution = test.result() if len(test) else None

    def _score(self, config: Configuration, case: Case, tokens: list[int], test: BiasTest) -> None:
        forcing = config.teacher_forcing(case)
        sampler, lookup = config.sampler(forcing.prompt), Lookup()
        context = DraftContext(sampler, False, forcing.prompt.source)
        drafts = {
            name: config.teacher_forcing(case, name).logits(tokens) for name in config.drafts(case)
        }
        for position, (token, logits) in enumerate(
            zip(tokens, forcing.logits(tokens), strict=True)
        ):
            p = sampler.distribution(logits, ())
            suspects = {_LOOKUP_SET: np.zeros(len(p), bool)}
            candidates = list(lookup.candidates(context, Node(sampler.text[-1])))
            suspects[_LOOKUP_SET][candidates[:1]] = True
            for name, draft_logits in drafts.items():
                suspects[f"those that {name} overrates"] = _overrated(
                    sampler, next(draft_logits, None), p
                )
            tolerance = config.tolerance(logits)
            if p[token]:
                test.add(token, p, suspects)
            elif not any(
                sampler.distribution(n, ())[token] for n in _near(logits, token, tolerance)
            ):
                self.impossible = self.impossible or _at(
                    config, case, tokens, position, int(p.argmax()), None, tolerance, False
                )
            sampler.text.append(token)


def _overrated(sampler: Sampler, logits: Logits | None, p: Distribution) -> Mask:
    """Where q > p. There is no q past a draft model's context, or if it lacks every valid token."""
    if logits is None or not np.isfinite(sampler.steered(logits[: len(p)], ()).max()):
        return np.zeros(len(p), bool)
    return sampler.distribution(logits[: len(p)], ()) > p


def _difference(config: Configuration, case: Case, plain: list[int], ours: list[int]) -> Difference:
    """After a tie the texts diverge, so each later token is checked against what the target
    samples after the speculative text."""
    first, forcing = shared_prefix(plain, ours), config.teacher_forcing(case)
    if first == min(len(plain), len(ours)):
        return _at(config, case, ours, first, next(iter(plain[first:]), None), None, 0.0, False)
    sampler, found = config.sampler(forcing.prompt), []
    for position, (token, logits) in enumerate(zip(ours, forcing.logits(ours), strict=True)):
        expected = plain[position] if position <= first else sampler.draw(logits, ())
        if token != expected:
            scores, tolerance = sampler.tilted(logits, ()), config.tolerance(logits)
            margin = float(scores[expected]) - float(scores[token])
            tie = all(_could_draw(sampler, logits, each, tolerance) for each in (token, expected))
            found.append(_at(config, case, ours, position, expected, margin, tolerance, tie))
            if not tie:
                return found[-1]
        sampler.text.append(token)
    return found[0]


def _beam_difference(
    config: Configuration, case: Case, plain: list[int], ours: list[int]
) -> Difference:
    """A search compares whole texts, so the margin is in their mean log-probability."""
    forcing, means, tolerance = config.teacher_forcing(case), [], 0.0
    for tokens in (plain, ours):
        total = 0.0
        for token, logits in zip(tokens, forcing.logits(tokens), strict=True):
            total += float(log_softmax(logits)[token])
            tolerance = max(tolerance, config.tolerance(logits))
        means.append(total / len(tokens))
    first, margin = shared_prefix(plain, ours), means[0] - means[1]
    expected, tie = next(iter(plain[first:]), None), abs(margin) < tolerance / len(ours)
    return _at(config, case, ours, first, expected, margin, tolerance / len(ours), tie)


def _could_draw(sampler: Sampler, logits: Logits, token: int, tolerance: float) -> bool:
    rival = sampler.draw(logits, ())
    nudged = [*_near(logits, token, tolerance), *_near(logits, rival, -tolerance)]
    return any(sampler.draw(each, ()) == token for each in nudged)


def _near(logits: Logits, token: int, rounding: float) -> Iterator[Logits]:
    """The logits as rounding might have left them. Without any, there is no such thing as a tie."""
    if rounding:
        nudged = logits.copy()
        nudged[token] += rounding
        yield nudged


def _at(
    config: Configuration,
    case: Case,
    ours: list[int],
    position: int,
    expected: int | None,
    margin: float | None,
    tolerance: float,
    tie: bool,
) -> Difference:
    spell = config.checkpoint.tokenizer.spelling
    plain, speculative = (
        None if token is None else Token(token, spell([token]))
        for token in (expected, next(iter(ours[position:]), None))
    )
    after = spell(ours[max(position - _CONTEXT_TOKENS, 0) : position])
    margin = margin if margin is not None and math.isfinite(margin) else None
    return Difference(case.place, position, after, plain, speculative, margin, tolerance, tie)
