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
from foredraft.workbench.bias import BiasTest, Finding, Mask
from foredraft.workbench.prompt_files import Case
from foredraft.workbench.subject import Skipped, Subject

_CONTEXT_TOKENS = 12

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
    margin: float | None  # Of plain's score over the other's. None if that one cannot be drawn.
    tolerance: float
    tie: bool


@dataclass
class Audit:
    subject: Subject
    skipped: Sequence[Skipped] = ()
    prompts: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    differences: list[Difference] = field(default_factory=list)  # At most one for each prompt.
    distribution: Finding | None = None
    impossible: Difference | None = None  # A sampled token that the target would never draw.
    complete: bool = False

    def run(self, cases: Sequence[Case], samples: int) -> None:
        """Where a seed does not fix the tokens, they are compared at temperature 0."""
        subject = self.subject
        free = not (subject.coupled or subject.sampler(subject.encode(cases[0])).greedy)
        for case in cases:
            self._compare(subject.but(temperature=0) if free else subject, case)
            log.info("%d of %d: %s", self.prompts, len(cases), case.category)
        if free:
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
            "exact_rule": self.subject.exact,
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

    def _answer(self, subject: Subject, case: Case) -> Result:
        result = subject.answer(case)
        self.drafted += result.stats.drafted
        self.accepted += result.stats.accepted
        return result

    def _compare(self, subject: Subject, case: Case) -> None:
        plain, ours = subject.plain().answer(case).token_ids, self._answer(subject, case).token_ids
        if plain != ours:
            find = _beam_difference if subject.beams > 1 else _difference
            self.differences.append(find(subject, case, plain, ours))
        self.prompts += 1
        self.tokens += len(ours)

    def _sample(self, cases: Sequence[Case], samples: int) -> None:
        """Takes the first `samples` tokens, so that no token decides whether it counts."""
        seed, read = self.subject.options["seed"], 0
        test = BiasTest(seed)
        for turn, case in enumerate(itertools.cycle(cases)):
            subject = self.subject.but(seed=(seed + turn) % 2**64)
            tokens = self._answer(subject, case).token_ids[: samples - read]
            self._score(subject, case, tokens, test)
            log.info("%d of %d sampled tokens", read := read + len(tokens), samples)
            if read == samples:
                break
        self.distribution = test.finding() if len(test) else None

    def _score(self, subject: Subject, case: Case, tokens: list[int], test: BiasTest) -> None:
        reader = subject.reader(case)
        sampler, lookup = subject.sampler(reader.prompt), Lookup()
        context = DraftContext(sampler, False, reader.prompt.source)
        drafts = {name: subject.reader(case, name).logits(tokens) for name in subject.drafts(case)}
        for position, (token, logits) in enumerate(zip(tokens, reader.logits(tokens), strict=True)):
            p = sampler.distribution(logits, ())
            suspects = {"those that lookup guesses": np.zeros(len(p), bool)}
            guesses = list(lookup.candidates(context, Node(sampler.text[-1])))
            suspects["those that lookup guesses"][guesses[:1]] = True
            for name, rows in drafts.items():
                suspects[f"those that {name} overrates"] = _overrated(sampler, next(rows, None), p)
            tolerance = subject.tolerance(logits)
            if p[token]:
                test.add(token, p, suspects)
            elif not any(
                sampler.distribution(n, ())[token] for n in _near(logits, token, tolerance)
            ):
                self.impossible = self.impossible or _at(
                    subject, case, tokens, position, int(p.argmax()), None, tolerance, False
                )
            sampler.text.append(token)


def _overrated(sampler: Sampler, logits: Logits | None, p: Distribution) -> Mask:
    """A draft has no opinion past its context, or where it cannot spell the next token."""
    if logits is None or not np.isfinite(sampler.steered(logits[: len(p)], ()).max()):
        return np.zeros(len(p), bool)
    return sampler.distribution(logits[: len(p)], ()) > p


def _difference(subject: Subject, case: Case, plain: list[int], ours: list[int]) -> Difference:
    """After a tie the texts go their own ways, so each later token is checked against what the
    target draws after that very text."""
    first, reader = shared_prefix(plain, ours), subject.reader(case)
    if first == min(len(plain), len(ours)):
        return _at(subject, case, ours, first, next(iter(plain[first:]), None), None, 0.0, False)
    sampler, found = subject.sampler(reader.prompt), []
    for position, (token, logits) in enumerate(zip(ours, reader.logits(ours), strict=True)):
        due = plain[position] if position <= first else sampler.draw(logits, ())
        if token != due:
            scores, tolerance = sampler.tilted(logits, ()), subject.tolerance(logits)
            margin = float(scores[due]) - float(scores[token])
            tie = all(_could_draw(sampler, logits, each, tolerance) for each in (token, due))
            found.append(_at(subject, case, ours, position, due, margin, tolerance, tie))
            if not tie:
                return found[-1]
        sampler.text.append(token)
    return found[0]


def _beam_difference(subject: Subject, case: Case, plain: list[int], ours: list[int]) -> Difference:
    """A search compares whole texts, so the margin is in their mean log-probability."""
    reader, means, tolerance = subject.reader(case), [], 0.0
    for tokens in (plain, ours):
        total = 0.0
        for token, logits in zip(tokens, reader.logits(tokens), strict=True):
            total += float(log_softmax(logits)[token])
            tolerance = max(tolerance, subject.tolerance(logits))
        means.append(total / len(tokens))
    first, margin = shared_prefix(plain, ours), means[0] - means[1]
    due, tie = next(iter(plain[first:]), None), abs(margin) < tolerance / len(ours)
    return _at(subject, case, ours, first, due, margin, tolerance / len(ours), tie)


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
    subject: Subject,
    case: Case,
    ours: list[int],
    position: int,
    due: int | None,
    margin: float | None,
    tolerance: float,
    tie: bool,
) -> Difference:
    spell = subject.checkpoint.tokenizer.spelling
    plain, speculative = (
        None if token is None else Token(token, spell([token]))
        for token in (due, next(iter(ours[position:]), None))
    )
    after = spell(ours[max(position - _CONTEXT_TOKENS, 0) : position])
    margin = margin if margin is not None and math.isfinite(margin) else None
    return Difference(case.place, position, after, plain, speculative, margin, tolerance, tie)
