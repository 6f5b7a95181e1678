import numpy as np
import pytest
from scipy import stats

from foredraft.workbench.bias import BiasTest, _detectable, _hit_distribution, _p_values

P, SUSPECTS = np.array([0.4, 0.3, 0.2, 0.1]), np.array([False, True, False, True])


def result(drawn_from, samples, seed):
    test = BiasTest(seed)
    for token in np.random.default_rng(seed + 1000).choice(4, samples, p=drawn_from):
        test.add(token, P, {"suspects": SUSPECTS})
    return test.result()


def test_unbiased_samples_raise_no_alarm():
    p_values = np.array([result(P, 150, seed).p_value for seed in range(60)])
    assert p_values.min() > 0.001
    assert (p_values < 0.1).mean() <= 0.15


@pytest.mark.parametrize(("samples", "chance"), [(2000, 0.5), (2000, 0.02), (100, 0.3)])
def test_the_stated_shift_is_caught_with_the_stated_power(samples, chance):
    level = 0.001 / 4
    shift = _detectable(pmf := _hit_distribution([chance] * samples), level)
    alarm = int(stats.binom.isf(level / 2, samples, chance)) + 1
    assert _p_values(pmf)[alarm] < level < _p_values(pmf)[alarm - 1]
    assert 0.9 <= stats.binom.sf(alarm - 1, samples, chance + shift) < 0.97


def test_a_bias_outside_every_set_shows_in_the_ranks():
    found = result([0.4, 0.2, 0.2, 0.2], 1500, 0)
    assert min(count.p_value for count in found.counts) > 0.01
    assert found.biased
