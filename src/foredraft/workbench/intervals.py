"""95% intervals for figures that are ratios of sums over runs."""

from collections.abc import Callable, Sequence

import numpy as np

Interval = tuple[float, float]


def jackknife(rows: Sequence[Sequence[float]], figure: Callable[..., float]) -> Interval | None:
    """Of a figure of 0 or more, which takes the sum of each column. None if rows are too few.

    A row is a whole run, since the tokens of one text are far from independent. The interval is
    symmetric on a logarithmic scale, as the error of a ratio is.
    """
    from scipy.special import stdtrit

    if (count := len(rows)) < 2:
        return None
    table = np.array(rows, float)
    total = table.sum(axis=0)
    with np.errstate(all="ignore"):
        without = np.log([figure(*(total - row)) for row in table])
        error = stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * without.var())
        low, high = figure(*total) * np.exp([-error, error])
    return (float(low), float(high)) if np.isfinite(high) else None


def share(counts: Sequence[tuple[float, int]]) -> Interval | None:
    """Of hits over tries, given for each text: Wilson's, with as many tries as the spread between
    the texts shows them to be worth (Korn and Graubard 1998)."""
    from scipy.special import stdtrit

    hits, tries = np.array([each for each in counts if each[1]], float).reshape(-1, 2).T
    if not (texts := len(tries)):
        return None
    worth, rate, z = tries.sum(), hits.sum() / tries.sum(), 1.96
    if texts > 1 and (spread := ((hits - rate * tries) ** 2).sum()) > 0:
        variance = spread / worth**2 * texts / (texts - 1)
        worth = min(worth, rate * (1 - rate) / variance * (z / stdtrit(texts - 1, 0.975)) ** 2)
    centre, scale = rate + z**2 / (2 * worth), 1 + z**2 / worth
    error = z * np.sqrt(rate * (1 - rate) / worth + z**2 / (4 * worth**2))
    return max(float((centre - error) / scale), 0.0), min(float((centre + error) / scale), 1.0)
