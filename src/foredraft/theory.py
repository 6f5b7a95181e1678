"""The expected gain of speculative decoding, after Leviathan et al. 2023 (arXiv 2211.17192).

`alpha` is the acceptance rate: the probability that a draft token is accepted, given that those
before it were. `gamma` is the number of draft tokens a step. The formulas assume one α for all.
"""

import math
from collections.abc import Callable
from numbers import Integral, Real

from foredraft.core.errors import InputError, shown

__all__ = ["arithmetic", "best_gamma", "expected_tokens", "speedup"]

_MAX_GAMMA = 4096


def expected_tokens(alpha: float, gamma: int) -> float:
    """Tokens a step, the target's own included: (1 − α^(γ+1)) / (1 − α)."""
    _require("alpha", alpha, Real, lambda x: 0 <= x <= 1, "a number from 0 to 1")
    _require_count("gamma", gamma)
    # As a series, it holds at α = 1 and loses no digits near it.
    return math.fsum(alpha**depth for depth in range(gamma + 1))


def speedup(alpha: float, gamma: int, cost: float = 0.0, verify_cost: float = 1.0) -> float:
    """Over plain decoding: E / (γc + v).

    `cost` is the time of a draft pass, and `verify_cost` that of a target pass over γ + 1 tokens,
    both in target passes over one token. The paper takes the latter to be 1.
    """
    _require_ratio("cost", cost)
    _require("verify_cost", verify_cost, Real, lambda x: 0 < x < math.inf, "a number above 0")
    return expected_tokens(alpha, gamma) / (gamma * cost + verify_cost)


def arithmetic(alpha: float, gamma: int, operations: float = 0.0) -> float:
    """The growth in arithmetic: (γĉ + γ + 1) / E, where ĉ is the draft's over the target's."""
    _require_ratio("operations", operations)
    tokens = expected_tokens(alpha, gamma)
    return (gamma * operations + gamma + 1) / tokens


def best_gamma(
    alpha: float,
    cost: float,
    verify_cost: Callable[[int], float] | None = None,
    limit: int = 64,
) -> int:
    """The least γ, up to `limit`, with the greatest speed-up. It is 0 if no γ gains.

    `verify_cost` gives v for a γ of 1 or more, and defaults to the paper's 1.
    """
    _require_count("limit", limit)
    return max(
        range(limit + 1),
        key=lambda g: speedup(alpha, g, cost, verify_cost(g) if verify_cost and g else 1.0),
    )


def _require_count(name: str, value: int) -> None:
    wanted = f"a whole number from 0 to {_MAX_GAMMA}"
    _require(name, value, Integral, lambda x: 0 <= x <= _MAX_GAMMA, wanted)


def _require_ratio(name: str, value: float) -> None:
    _require(name, value, Real, lambda x: 0 <= x < math.inf, "a number of 0 or more")


def _require(
    name: str, value: float, kind: type, holds: Callable[[float], bool], wanted: str
) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise InputError(f"{name} must be {wanted}, not {shown(value)}.")
