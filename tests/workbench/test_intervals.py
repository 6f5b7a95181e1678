import numpy as np
import pytest
from scipy import stats

from foredraft.workbench.intervals import jackknife, share


def test_an_interval_of_a_ratio_holds_the_truth_95_times_in_100():
    random, held = np.random.default_rng(0), []
    for _ in range(400):
        tokens = random.integers(60, 128, 8)
        rows = np.c_[tokens, tokens / 20 * random.gamma(25, 1 / 25, 8)]
        low, high = jackknife(rows, lambda tokens, seconds: tokens / seconds)
        held.append(low < 20 < high)
    assert 0.92 < np.mean(held) < 0.98


def test_an_interval_of_a_share_allows_for_texts_that_differ():
    random, held = np.random.default_rng(0), []
    for _ in range(400):
        low, high = share([(random.binomial(100, rate), 100) for rate in random.beta(7, 3, 10)])
        held.append(low < 0.7 < high)
    assert 0.92 < np.mean(held) < 0.98


@pytest.mark.parametrize("hits", [0, 13, 40])
def test_one_text_gets_wilsons_interval(hits):
    wilson = stats.binomtest(hits, 40).proportion_ci(method="wilson")
    assert share([(hits, 40)]) == pytest.approx(tuple(wilson), abs=1e-4)


def test_too_little_gives_no_interval():
    assert share([(0, 0)]) is None
    assert jackknife([(5, 1)], lambda a, b: a / b) is None
    assert jackknife([(0, 0), (0, 0)], lambda a, b: a / b) is None
