import numpy as np
import pytest
from fakes import roofline

from foredraft.control.cost import CostCurve

SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]


def teach(curve, cost, sizes=SIZES, passes=300):
    random = np.random.default_rng(0)
    for rows in random.choice(sizes, passes).tolist():
        curve.record(rows, cost(rows) * random.lognormal(0, 0.03))
    return curve


def error(curve, cost):
    return max(abs(curve.seconds(rows) / cost(rows) - 1) for rows in SIZES)


@pytest.mark.parametrize("seconds", [1e-4, 2.0])
@pytest.mark.parametrize("knee", [1, 4, 8, 32])
def test_it_learns_where_rows_stop_being_free(seconds, knee):
    cost = roofline(seconds, knee)
    assert error(teach(CostCurve(), cost), cost) < 0.12


def test_one_pass_sets_the_scale():
    curve = teach(CostCurve(), lambda rows: 0.003, [1], passes=1)
    assert curve.seconds(1) == pytest.approx(0.003, rel=0.1)
    assert curve.seconds(1) < curve.seconds(4) < 4 * curve.seconds(1)


def test_a_machine_that_slows_is_followed_at_every_size_from_passes_of_one():
    curve = teach(CostCurve(), roofline(0.1, 4))
    assert error(teach(curve, roofline(0.2, 4), [4], passes=20), roofline(0.2, 4)) < 0.15


def test_one_stalled_pass_changes_little():
    curve = teach(CostCurve(), roofline(0.1, 8))
    curve.record(8, 30.0)
    assert error(curve, roofline(0.1, 8)) < 0.25


def test_rows_are_cheap_before_the_knee_and_dear_after_it():
    margins = teach(CostCurve(), roofline(0.1, 8)).margins(1)
    assert max(margins[:4]) < 0.003
    assert margins[12] == pytest.approx(0.1 / 8, rel=0.3)


def test_huge_and_instant_passes_keep_the_estimates_finite():
    curve = CostCurve()
    curve.record(1, 0.0)
    curve.record(5000, 1.0)
    assert 0 < curve.seconds(1000) < curve.seconds(5000) < np.inf
    assert np.isfinite(curve.margins(5000)).all()
