import itertools
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.theory import arithmetic, best_gamma, expected_tokens, speedup

chances = st.floats(0, 1)


@pytest.mark.parametrize(
    ("alpha", "gamma", "operations", "speed"),
    [
        (0.6, 2, 1.53, 1.96),
        (0.7, 3, 1.58, 2.53),
        (0.8, 2, 1.23, 2.44),
        (0.8, 5, 1.63, 3.69),
        (0.9, 2, 1.11, 2.71),
        (0.9, 10, 1.60, 6.86),
    ],
)
def test_the_table_of_leviathan_et_al_is_reproduced(alpha, gamma, operations, speed):
    assert round(arithmetic(alpha, gamma), 2) == operations
    assert round(speedup(alpha, gamma), 2) == speed


@given(chances, st.integers(0, 6))
def test_tokens_a_step_are_the_mean_over_every_outcome(alpha, gamma):
    mean = sum(
        math.prod(alpha if hit else 1 - alpha for hit in hits) * ([*hits, False].index(False) + 1)
        for hits in itertools.product([True, False], repeat=gamma)
    )
    assert expected_tokens(alpha, gamma) == pytest.approx(mean)


@pytest.mark.parametrize(("gamma", "accepted"), [(2, 10 / 9), (3, 38 / 27)])
def test_the_example_of_sun_et_al_accepts_as_many_by_token(gamma, accepted):
    assert expected_tokens(2 / 3, gamma) - 1 == pytest.approx(accepted)


def test_costs_enter_as_in_the_formulas():
    assert speedup(0.5, 2, cost=0.1) == pytest.approx(1.75 / 1.2)
    assert speedup(0.5, 2, cost=0.1, verify_cost=1.3) == pytest.approx(1.75 / 1.5)
    assert arithmetic(0.5, 2, operations=0.25) == pytest.approx(2)


@given(st.floats(0.01, 0.99), st.floats(0.01, 2))
def test_drafting_gains_exactly_when_alpha_exceeds_the_cost(alpha, cost):
    if abs(alpha - cost) > 1e-9:  # The paper's corollary 3.9.
        assert (best_gamma(alpha, cost) > 0) == (alpha > cost)


def test_the_best_gamma_grows_with_alpha_and_stops_where_verifying_gets_costly():
    assert [best_gamma(alpha, 0.05) for alpha in (0.5, 0.7, 0.8)] == [3, 6, 8]
    assert best_gamma(0.8, 0.05, lambda gamma: 1 if gamma < 4 else 2) == 3
    assert best_gamma(1, 0, limit=12) == 12
    assert best_gamma(0, 0) == 0


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: expected_tokens(1.1, 2), "alpha"),
        (lambda: expected_tokens(math.nan, 2), "alpha"),
        (lambda: expected_tokens(0.5, 2.5), "gamma"),
        (lambda: arithmetic(0.5, "2"), "gamma"),
        (lambda: speedup(0.5, 10**9), "gamma"),
        (lambda: speedup(0.5, 2, cost=-1), "cost"),
        (lambda: speedup(0.5, 2, verify_cost=0), "verify_cost"),
        (lambda: best_gamma(0.5, 0.1, limit=-1), "limit"),
    ],
)
def test_a_value_out_of_range_is_named(call, name):
    with pytest.raises(ForedraftError, match=f"^{name} must be"):
        call()


def test_the_example_in_the_manual_holds():
    page = (Path(__file__).parents[1] / "docs" / "choosing.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(example, scope := {})
    assert scope["gamma"]
