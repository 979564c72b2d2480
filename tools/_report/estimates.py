"""The report's statistics. IQM, profiles and the probability of improvement follow Agarwal et al., arXiv 2108.13264.

Each takes one array of scores for each task, with the seeds on its last axis, and gives every task the same weight.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.95
RESAMPLES = 2000
LEAST_SEEDS = 3  # on every task, for any interval
LEAST_RUNS = 5  # in all, for the interval of a share: with fewer, its percentiles cover well under LEVEL
Tasks = Sequence[np.ndarray]
Interval = tuple[np.ndarray, np.ndarray]


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None: too few seeds


def mean(tasks: Tasks) -> Estimate:
    """The mean of the tasks' means, with Student's t interval. Over several tasks, that is Welch's."""
    value, seeds = float(np.mean([scores.mean() for scores in tasks])), np.array([len(scores) for scores in tasks])
    if seeds.min() < LEAST_SEEDS:
        return Estimate(value, None)
    variances = np.array([scores.var(ddof=1) for scores in tasks]) / seeds / len(tasks) ** 2
    if not variances.any():
        return Estimate(value, (value, value))
    freedom = variances.sum() ** 2 / (variances**2 / (seeds - 1)).sum()
    reach = float(stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(variances.sum()))
    return Estimate(value, (value - reach, value + reach))


def interquartile_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the middle half of all runs. With equal seeds on every task, that is scipy.stats.trim_mean."""
    scores = np.concatenate(tasks, axis)
    weights = np.concatenate([np.full(each.shape[-1], 1 / each.shape[-1] / len(tasks)) for each in tasks])
    order, cut = scores.argsort(axis), len(weights) // 4 / len(weights)
    kept = np.diff(weights[order].cumsum(axis).clip(cut, 1 - cut), axis=axis, prepend=cut)
    return (kept * np.take_along_axis(scores, order, axis)).sum(axis) / kept.sum(axis)


def share_of_wins(*both: np.ndarray, axis: int = -1) -> np.ndarray:
    """Of one method's runs over another's, from the Mann-Whitney U; a tie counts half. The first's tasks come first."""
    shares = []
    for ours, theirs in zip(both[: len(both) // 2], both[len(both) // 2 :], strict=True):
        n, m = ours.shape[-1], theirs.shape[-1]
        ranks = stats.rankdata(np.concatenate([ours, theirs], axis), axis=axis)
        shares.append((ranks[..., :n].sum(axis) - n * (n + 1) / 2) / (n * m))
    return np.mean(shares, 0)


def share_above(thresholds: np.ndarray, *tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.array([np.mean([(scores > threshold).mean(axis) for scores in tasks], 0) for threshold in thresholds])


def bootstrap(statistic: Callable[..., np.ndarray], tasks: Tasks, telling: float = 1) -> tuple[Any, float]:
    """SciPy's result of resampling the seeds within each task, and the standard errors that an interval should reach.

    With few seeds the usual 1.96 is too few, as a resample's variance is (n - 1) / n of the real one and is itself
    uncertain. The reach makes up for the first, and takes the second from Student's t. The percentiles move to match.
    `telling` is the share of the tasks that move the statistic, and so of the degrees of freedom.
    """
    seeds = np.array([len(scores) for scores in tasks])
    reach = float(np.sqrt(np.mean(seeds / (seeds - 1))) * stats.t.ppf((1 + LEVEL) / 2, telling * (seeds - 1).sum()))
    options = dict(n_resamples=RESAMPLES, vectorized=True, axis=-1, method="percentile", rng=np.random.default_rng(0))
    return stats.bootstrap(tasks, statistic, confidence_level=1 - 2 * stats.norm.sf(reach), **options), reach


def iqm(tasks: Tasks) -> Estimate:
    """Its interval is from the bootstrap's standard error: percentiles cannot reach beyond the few scores there are."""
    value = float(interquartile_mean(*tasks))
    if min(map(len, tasks)) < LEAST_SEEDS:
        return Estimate(value, None)
    found, reach = bootstrap(interquartile_mean, tasks, telling=math.ceil(len(tasks) / 2) / len(tasks))
    return Estimate(value, (value - reach * float(found.standard_error), value + reach * float(found.standard_error)))


def enough_for_shares(tasks: Tasks) -> bool:
    return min(map(len, tasks)) >= LEAST_SEEDS and sum(map(len, tasks)) >= LEAST_RUNS


def improvement(tasks: Tasks, baseline: Tasks) -> Estimate:
    """The chance that a run beats one of the baseline's on a task drawn at random."""
    value = float(share_of_wins(*tasks, *baseline))
    if not (enough_for_shares(tasks) and enough_for_shares(baseline)):
        return Estimate(value, None)
    low, high = bootstrap(share_of_wins, [*tasks, *baseline])[0].confidence_interval
    return Estimate(value, (float(low), float(high)))


def profile(tasks: Tasks, thresholds: np.ndarray) -> tuple[np.ndarray, Interval | None]:
    """The share of runs that score above each threshold, with a pointwise band."""
    statistic = functools.partial(share_above, thresholds)
    return statistic(*tasks), bootstrap(statistic, tasks)[0].confidence_interval if enough_for_shares(tasks) else None
