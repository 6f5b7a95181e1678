import numpy as np
import pytest
from fakes import roofline

from foredraft.control.cost import CostCurve
from foredraft.control.tuning import Tuning
from foredraft.core.contracts import ExpertReads

SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]


def fitted(curve, cost, sizes=SIZES, passes=300):
    random = np.random.default_rng(0)
    for tokens in random.choice(sizes, passes).tolist():
        curve.record(tokens, cost(tokens) * random.lognormal(0, 0.03))
    return curve


def error(curve, cost):
    return max(abs(curve.seconds(tokens) / cost(tokens) - 1) for tokens in SIZES)


@pytest.mark.parametrize("seconds", [1e-4, 2.0])
@pytest.mark.parametrize("knee", [1, 4, 8, 32])
def test_it_learns_where_tokens_stop_being_free(seconds, knee):
    cost = roofline(seconds, knee)
    assert error(fitted(CostCurve(Tuning()), cost), cost) < 0.12


def test_one_pass_sets_the_scale():
    curve = fitted(CostCurve(Tuning()), lambda tokens: 0.003, [1], passes=1)
    assert curve.seconds(1) == pytest.approx(0.003, rel=0.1)
    assert curve.seconds(1) < curve.seconds(4) < 4 * curve.seconds(1)


def test_more_tokens_read_more_experts_before_any_such_pass_is_timed():
    experts = ExpertReads(share=0.8, chosen=0.125)
    assert experts.relative_bytes(np.array([1.0, 2.0, 1e3])) == pytest.approx([1, 1.7, 6.6])

    def cost(tokens):
        return 0.01 * experts.relative_bytes(np.array(tokens**0.9)).item()

    dense, sparse = (fitted(CostCurve(Tuning(), each), cost, [1], 5) for each in (None, experts))
    assert dense.seconds(3) < 0.8 * cost(3) < sparse.seconds(3) < 1.2 * cost(3)
    assert error(fitted(sparse, cost), cost) < 0.1


def test_a_machine_that_slows_is_followed_at_every_size_from_passes_of_one():
    curve = fitted(CostCurve(Tuning()), roofline(0.1, 4))
    assert error(fitted(curve, roofline(0.2, 4), [4], passes=20), roofline(0.2, 4)) < 0.15


def test_one_stalled_pass_changes_little():
    curve = fitted(CostCurve(Tuning()), roofline(0.1, 8))
    curve.record(8, 30.0)
    assert error(curve, roofline(0.1, 8)) < 0.25


def test_tokens_are_cheap_before_the_knee_and_costly_after_it():
    margins = fitted(CostCurve(Tuning()), roofline(0.1, 8)).marginal_seconds(1, 1, 63)
    assert max(margins[:4]) < 0.003
    assert margins[12] == pytest.approx(0.1 / 8, rel=0.3)


def test_huge_and_instant_passes_keep_the_estimates_finite():
    curve = CostCurve(Tuning())
    curve.record(1, 0.0)
    curve.record(5000, 1.0)
    assert 0 < curve.seconds(1000) < curve.seconds(5000) < np.inf
    assert np.isfinite(curve.marginal_seconds(5000, 1, 63)).all()
