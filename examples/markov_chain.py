"""Speculation without a language model: Metropolis sampling of a logistic regression.

The true density reads all the data, which costs little more for several points than for one. A
Gaussian around the mode predicts which proposals will be accepted. The chain is the very same.
"""

import sys
import time

import numpy as np
from numpy.typing import NDArray

from foredraft import speculate

Point = NDArray[np.float64]
State = tuple[Point, float]  # A point and its log-density.

ROWS, WIDTH, STEPS = int(sys.argv[1]) if sys.argv[1:] else 20_000, 400, 600

random = np.random.default_rng(0)
features = random.normal(size=(ROWS, WIDTH)) / np.sqrt(WIDTH)
labels = random.random(ROWS) < 1 / (1 + np.exp(-features @ random.normal(size=WIDTH)))
pull = labels @ features


def log_densities(points: list[Point]) -> list[float]:
    batch = np.array(points)
    scores = batch @ features.T  # [points, rows]
    return list(batch @ pull - np.log1p(np.exp(scores)).sum(axis=1) - (batch**2).sum(axis=1) / 2)


mode = np.zeros(WIDTH)
for _ in range(6):  # Newton's method, which leaves the curvature at the mode.
    chances = 1 / (1 + np.exp(-features @ mode))
    curvature = (features.T * (chances * (1 - chances))) @ features + np.eye(WIDTH)
    mode += np.linalg.solve(curvature, pull - chances @ features - mode)

# Each step's randomness depends on its number alone, so `guess` and `exact` share it.
scale = np.diag(curvature).mean() ** -0.5
moves = random.normal(size=(STEPS, WIDTH)) * scale * 2.38 / np.sqrt(WIDTH)
bars = np.log(random.random(STEPS))


def guess(state: State, number: int) -> State:
    point, move = state[0], moves[number]
    gain = -move @ curvature @ (point - mode + move / 2)
    return (point + move if gain > bars[number] else point), np.nan


def exact(states: list[State], numbers: range) -> list[State]:
    """A drafted state has no density yet. If it is accepted, the step before gives it."""
    proposals = [point + moves[number] for (point, _), number in zip(states, numbers, strict=True)]
    state, successors = states[0], []
    for proposal, density, number in zip(proposals, log_densities(proposals), numbers, strict=True):
        state = (proposal, density) if density - state[1] > bars[number] else state
        successors.append(state)
    return successors


def sample(gamma: int) -> tuple[Point, float]:
    first = mode + scale * np.random.default_rng(1).normal(size=WIDTH)
    start, started = (first, log_densities([first])[0]), time.perf_counter()
    states = speculate(
        start, exact, guess, STEPS, gamma=gamma, same=lambda a, b: np.array_equal(a[0], b[0])
    )
    return np.array([point for point, _ in states]), time.perf_counter() - started


(plain, slow), (chain, fast) = sample(gamma=0), sample(gamma=15)
print(f"{len(np.unique(chain, axis=0))} points in {STEPS} steps, {slow / fast:.1f} times as fast")
print("Same chain:", np.array_equal(plain, chain))
