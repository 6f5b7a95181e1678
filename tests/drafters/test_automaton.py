import sys

import numpy as np
import pytest
from fakes import FakeModel, drafting, engine_for, reciting, start
from hypothesis import given
from hypothesis import strategies as st

from foredraft.drafters.automaton import SuffixAutomaton, SuffixMatch
from foredraft.drafters.lookup import Lookup

TEXTS = st.lists(st.integers(0, 2), max_size=40)


def brute_force(corpus, text):
    """The length of the text's longest end that goes on in the corpus, and how it goes on."""
    for length in range(len(text), 0, -1):
        ends = range(length, len(corpus))
        if after := {corpus[end] for end in ends if corpus[end - length : end] == text[-length:]}:
            return length, after
    return 0, set()


@given(TEXTS)
def test_it_finds_the_longest_repeated_end_as_it_grows(text):
    automaton = SuffixAutomaton()
    for size, token in enumerate(text, start=1):
        automaton.extend([token])
        match = automaton.own_end()
        found = match.length, set(automaton.successors(match))
        assert found == brute_force(text[:size], text[:size])


@given(TEXTS, st.lists(st.integers(0, 3), max_size=30))
def test_it_follows_another_text(corpus, text):
    automaton, match = SuffixAutomaton(corpus), SuffixMatch()
    for size, token in enumerate(text, start=1):
        match = automaton.follow(match, token)
        assert (match.length, set(automaton.successors(match))) == brute_force(corpus, text[:size])


def lines_run(action):
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


def test_leaving_a_long_repetition_takes_bounded_work():
    def work(length):
        automaton = SuffixAutomaton([1] * length)
        return lines_run(lambda: automaton.follow(automaton.own_end(), 2))

    assert work(20_000) <= work(1000)


@pytest.mark.parametrize("alphabet", [1, 4, 200])
def test_a_step_of_lookup_takes_no_more_work_on_a_long_context(alphabet):
    def work_for_a_row(length):
        script = np.random.default_rng(0).integers(alphabet, size=length + 2000).tolist()
        model = FakeModel(reciting(script), context=len(script), cost=lambda rows: 1 + rows / 8)
        engine = engine_for(model)
        request = start(engine, script[:length], 2000, drafting([Lookup], gamma=4))
        request.cache.tokens = script[: length - 1]
        engine.step([request])
        engine.step([request])
        return lines_run(lambda: [engine.step([request]) for _ in range(20)]) / sum(model.passes)

    assert work_for_a_row(20_000) < 1.5 * work_for_a_row(500)
