"""Speculation for any step-by-step process."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from foredraft.core.errors import InputError, shown

State = TypeVar("State")


def speculate(
    state: State,
    exact: Callable[[list[State], range], Sequence[State]],
    guess: Callable[[State, int], State],
    steps: int,
    *,
    gamma: int = 8,
    same: Callable[[State, State], bool] = operator.eq,
) -> Iterator[State]:
    """The states that `exact` gives one after another, found with fewer calls of it.

    `exact(states, numbers)` gives the successor of each state, as the step of that number.
    `guess(state, number)` is a cheap stand-in for one such step. Neither may keep any state: a
    random process takes its randomness from the step's number.
    """
    for name, count in (("steps", steps), ("gamma", gamma)):
        if not isinstance(count, int) or count < 0:
            raise InputError(f"{name} must be a whole number of 0 or more, not {shown(count)}.")

    def run(state: State) -> Iterator[State]:
        done = 0
        while done < steps:
            numbers, states = range(done, min(done + gamma + 1, steps)), [state]
            for number in numbers[:-1]:
                states.append(guess(states[-1], number))
            successors = exact(list(states), numbers)
            if len(successors) != len(states):
                raise InputError(
                    f"exact gave {len(successors)} states for {len(states)}. It must give one each."
                )
            for index, state in enumerate(successors, start=1):
                yield state
                done += 1
                if index < len(states) and not same(state, states[index]):
                    break

    return run(state)
