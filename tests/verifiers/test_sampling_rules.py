"""Every random outcome is enumerated, so these distributions are exact."""

from functools import cache

import numpy as np
import pytest
from fakes import (
    Clock,
    FakeModel,
    drafting,
    engine_for,
    exact_distribution,
    finish,
    hashed,
    roofline,
    start,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.control.length_rules import AdaptiveExit
from foredraft.core.draft import Draft, Guess, Verdict
from foredraft.core.sampling import Sampler, Sampling
from foredraft.drafters.lookup import Lookup
from foredraft.drafters.recycle import Recycle
from foredraft.verifiers.block import Block
from foredraft.verifiers.lenient import Lenient
from foredraft.verifiers.rejection import Rejection

PROMPT = [0, 1, 2, 3, 0, 1, 2, 3, 0]
TARGET, DRAFT, SUBDRAFT = (hashed(4, seed, spread=0.7) for seed in range(3))
FILTERED = Sampling(0.8, top_k=3, top_p=0.85, min_p=0.2, repetition_penalty=1.3)


def certain_at_first(text):
    """Nothing is drafted for the first token, and each of its values would repeat every run."""
    return np.float32([0, 50, 0, 0]) if len(text) == len(PROMPT) else TARGET(text)


class ResamplesFromTheTarget(Rejection):
    """The classic mistake: after a rejection it samples from p, not from the residual."""

    def verify(self, draft, logits, sampler):
        branch = []
        p = sampler.distribution(logits[0], branch)
        for drafted in draft.guesses:
            q = 1 if drafted.q is None else drafted.q[drafted.token]
            if not sampler.dice.chance(min(1, p[drafted.token] / q)):
                break
            branch.append(drafted.token)
            p = sampler.distribution(logits[len(branch)], branch)
        return Verdict(list(range(len(branch))), sampler.dice.pick(p))


@cache
def target_distribution(sampling, length, target=TARGET):
    def decode(dice):
        text = list(PROMPT)
        for _ in range(length):
            text.append(dice.pick(Sampler(sampling, text, 4).distribution(target(text), [])))
        return tuple(text[len(PROMPT) :])

    return exact_distribution(decode)


def distance(a, b):
    return sum(abs(a.get(outcome, 0) - b.get(outcome, 0)) for outcome in {*a, *b}) / 2


def step(rule, sampler, target, draft, gamma):
    """The tokens of one step of the papers' algorithm."""
    text, tokens, guesses = sampler.text, [], []
    for node in range(gamma):
        q = sampler.distribution(draft(text + tokens), tokens)
        tokens.append(sampler.dice.pick(q))
        guesses.append(Guess(tokens[-1], node - 1, q=q))
    logits = np.stack([target(text + tokens[:n]) for n in range(gamma + 1)])
    verdict = rule.verify(Draft(guesses), logits, sampler)
    return [*tokens[: len(verdict.path)], verdict.next_token]


def error_of_the_rule(rule, sampling):
    def decode(dice):
        sampler = Sampler(sampling, text := list(PROMPT), 4)
        sampler.dice = dice
        while (left := len(PROMPT) + 3 - len(text)) > 0:
            text += step(rule, sampler, TARGET, DRAFT, left - 1)
        return tuple(text[len(PROMPT) :])

    return distance(exact_distribution(decode), target_distribution(sampling, 3))


def error_of_the_engine(rule, levels, gamma, target=certain_at_first, length_rule=None):
    """Also the stats of every run."""
    runs = []

    def decode(dice):
        clock = Clock()
        named = {
            "lookup": Lookup,
            "recycle": Recycle,
            "draft": ("draft", FakeModel(DRAFT, clock=clock, cost=roofline(0.005, 8))),
            "tiny": ("tiny", FakeModel(SUBDRAFT, clock=clock, cost=roofline(0.0001, 8))),
            "narrow": ("narrow", FakeModel(lambda text: DRAFT(text)[:3], clock=clock)),
        }
        drafters = [[named[name] for name in level] for level in levels]
        engine, drafter = (
            engine_for(FakeModel(target, clock=clock)),
            drafting(*drafters, gamma=gamma, vocabulary=4, length_rule=length_rule),
        )
        request = start(engine, PROMPT, 4, drafter, sampling=FILTERED, rule=rule)
        request.sampler.dice = dice
        runs.append(finish(engine, request).stats)
        return tuple(request.answer.result.token_ids)

    return distance(exact_distribution(decode), target_distribution(FILTERED, 4, target)), runs


@pytest.mark.parametrize(("q", "p", "chance"), [(0.6, 0.8, 1), (0.7, 0.75, 1), (0.5, 0.2, 0.4)])
def test_a_draft_token_is_accepted_with_probability_p_over_q(q, p, chance):
    def accepted(dice):
        sampler = Sampler(Sampling(1.0), [0], 2)
        sampler.dice = dice
        draft = Draft([Guess(0, q=np.array([q, 1 - q]))])
        return len(Rejection().verify(draft, np.log(np.float32([[p, 1 - p]] * 2)), sampler).path)

    assert exact_distribution(accepted)[1] == pytest.approx(chance)


def mean_accepted(rule, target, draft, gamma):
    def accepted(dice):
        sampler = Sampler(Sampling(1.0), [0], len(target([0])))
        sampler.dice = dice
        return len(step(rule, sampler, target, draft, gamma)) - 1

    return sum(count * chance for count, chance in exact_distribution(accepted).items())


@pytest.mark.parametrize(
    ("rule", "gamma", "mean"),
    [
        (Rejection(), 2, 10 / 9),
        (Rejection(), 3, 38 / 27),
        (Block(), 2, 11 / 9),
        (Block(), 3, 5 / 3),
    ],
)
def test_the_mean_number_accepted_is_the_papers(rule, gamma, mean):
    p = np.log(np.float32([1 / 3, 2 / 3]))
    assert mean_accepted(rule, lambda _: p, lambda _: p[::-1], gamma) == pytest.approx(mean)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 3))
def test_block_accepts_no_fewer_tokens_than_rejection(seed, gamma):
    pair = hashed(3, seed, spread=1), hashed(3, seed + 1, spread=1)
    assert mean_accepted(Block(), *pair, gamma) >= mean_accepted(Rejection(), *pair, gamma) - 1e-12


@pytest.mark.parametrize("rule", [Rejection(), Block()], ids=str)
def test_a_draft_that_equals_the_target_is_accepted_whole(rule):
    assert mean_accepted(rule, TARGET, TARGET, 3) == pytest.approx(3)


@pytest.mark.parametrize("lenience", [0.2, 0.6])
def test_lenience_departs_from_the_target_by_at_most_its_factor(lenience):
    def first_token(dice):
        sampler = Sampler(Sampling(1.0), list(PROMPT), 4)
        sampler.dice = dice
        return tuple(step(Lenient(lenience), sampler, TARGET, DRAFT, 1)[:1])

    lenient, p = exact_distribution(first_token), target_distribution(Sampling(1.0), 1)
    assert distance(lenient, p) > 0.02
    assert all(lenient[token] <= p[token] / lenience + 1e-12 for token in p)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1.0),
        Sampling(1.5, top_k=2),
        Sampling(0.7, top_p=0.7),
        Sampling(1.0, min_p=0.4),
        FILTERED,
    ],
    ids=["greedy", "unfiltered", "top-k", "top-p", "min-p", "all"],
)
@pytest.mark.parametrize("rule", [Rejection(), Block(), Lenient(1)], ids=str)
def test_the_rule_keeps_the_targets_distribution(rule, sampling):
    assert error_of_the_rule(rule, sampling) < 1e-12


@pytest.mark.parametrize("gamma", [1, 2, "auto"])
@pytest.mark.parametrize(
    "levels",
    [
        [["draft"]],
        [["lookup"]],
        [["lookup", "recycle", "draft", "tiny"]],
        [["draft"], ["lookup"]],
        [["draft"], ["tiny"]],
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", [Rejection(), Block()], ids=str)
def test_the_engine_keeps_the_targets_distribution(rule, levels, gamma):
    error, runs = error_of_the_engine(rule, levels, gamma)
    assert error < 1e-12
    assert any(stats.accepted for stats in runs)
    assert any(stats.accepted < stats.drafted for stats in runs)


@pytest.mark.parametrize("rule", [Rejection(), Block()], ids=str)
def test_an_exit_after_an_unlikely_draft_token_keeps_the_targets_distribution(rule):
    length_rule = lambda: AdaptiveExit(min_token_probability=0.25)  # noqa: E731
    error, runs = error_of_the_engine(rule, [["draft"]], "auto", TARGET, length_rule)
    assert error < 1e-12
    # With nothing accepted, there is room for two draft tokens, then one. Some runs exit early.
    assert {stats.drafted for stats in runs if not stats.accepted} == {2, 3}


def test_a_draft_that_lacks_some_tokens_keeps_the_targets_distribution():
    error, runs = error_of_the_engine(Rejection(), [["narrow"]], 2, TARGET)
    assert error < 1e-12
    assert any(stats.accepted for stats in runs)


def test_a_wrong_rule_fails_the_same_checks():
    assert error_of_the_rule(ResamplesFromTheTarget(), FILTERED) > 0.01
    assert error_of_the_engine(ResamplesFromTheTarget(), [["draft"]], 1)[0] > 0.01
    assert error_of_the_engine(ResamplesFromTheTarget(), [["lookup"]], 1)[0] > 0.01
