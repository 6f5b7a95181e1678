import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import ForedraftError, speculate


def successor(state, number):
    return (state * 31 + number) % 1009


@given(st.integers(0, 40), st.integers(0, 9), st.sets(st.integers(0, 40)))
def test_the_states_are_those_of_stepping_one_by_one(steps, gamma, wrong):
    calls, expected = [], [7]

    def exact(states, numbers):
        calls.append(len(states))
        return list(map(successor, states, numbers))

    def guess(state, number):
        return successor(state, number) + (number in wrong)

    for number in range(steps):
        expected.append(successor(expected[-1], number))
    assert list(speculate(7, exact, guess, steps, gamma=gamma)) == expected[1:]
    assert max(calls, default=0) <= gamma + 1
    assert len(calls) <= -(-steps // (gamma + 1)) + len(wrong)


def test_mistakes_are_named():
    with pytest.raises(ForedraftError, match="gamma must be"):
        speculate(0, lambda states, _: states, successor, 5, gamma=-1)
    with pytest.raises(ForedraftError, match="exact gave 1 states for 5"):
        list(speculate(0, lambda states, _: states[:1], successor, 5))
