"""The third estimator, for discrete actions: weighted doubly robust (Thomas and Brunskill, arXiv
1604.00923). It is a fitted Q's estimate, corrected by the logged episodes that acted as π would:

    Σₜ Σᵢ  w̄ᵢₜ (rᵢₜ - Q(sᵢₜ,aᵢₜ))  +  w̄ᵢ,ₜ₋₁ V(sᵢₜ)

wᵢₜ is episode i's product of π(a|s) / b(a|s) up to step t, where b made the logs, and w̄ᵢₜ is its
share of all episodes' at that step. One that has ended keeps its last weight, and its share.
"""

from typing import NamedTuple

import numpy as np

DRAWS = 200  # of the episodes, for the standard error


class Weighted(NamedTuple):
    estimate: float  # of an episode's return
    error: float  # its standard error, from drawing the episodes again
    episodes: float  # how many equally weighted ones the final weights are worth
    unseen: float  # the share of π's episodes that the logs have nothing like


def log_sums(logs: np.ndarray, counts: np.ndarray, steps: np.ndarray, size: int) -> np.ndarray:
    """log Σ count · exp(log) for each step. A product of a thousand ratios overflows a float."""
    logs = np.where(counts > 0, logs, -np.inf)
    largest = np.full(size, -1e300)
    np.maximum.at(largest, steps, logs)
    return largest + np.log(np.bincount(steps, counts * np.exp(logs - largest[steps]), size))


@np.errstate(divide="ignore")
def doubly_robust(
    lengths: np.ndarray, ratio: np.ndarray, reward: np.ndarray, q: np.ndarray, v: np.ndarray
) -> Weighted:
    """`lengths` are the episodes'. The rest have a row for each step, an episode after another."""
    first, last = lengths.cumsum() - lengths, lengths.cumsum() - 1
    episode = np.arange(len(lengths)).repeat(lengths)
    step = np.arange(len(episode)) - first[episode]

    def so_far(values: np.ndarray) -> np.ndarray:
        sums = values.cumsum(dtype=float)
        return sums - (sums - values)[first][episode]

    log_weight = so_far(np.log(np.where(ratio > 0, ratio, 1), dtype=float))
    log_weight[so_far(ratio == 0) > 0] = -np.inf
    size = lengths.max() + 1

    def estimate(counts: np.ndarray) -> float:
        """With each episode counted so many times."""
        going = log_sums(log_weight, counts[episode], step, size)
        ended = np.logaddexp.accumulate(log_sums(log_weight[last], counts, lengths, size))
        total = np.logaddexp(going, ended).clip(min=-1e300)[step]
        share = counts[episode] * np.exp((log_weight - total).clip(max=0))
        earlier = np.where(step > 0, np.roll(share, 1), counts[episode] / counts.sum())
        return float((share * (reward - q) + earlier * v).sum())

    even = np.full(len(lengths), 1 / len(lengths))
    draws = np.random.default_rng(0).multinomial(len(lengths), even, DRAWS)
    error = float(np.std([estimate(counts) for counts in draws], ddof=1))
    final = np.exp(log_weight[last] - log_weight[last].max(initial=-1e300))
    worth = final.sum() ** 2 / max(np.square(final).sum(), 1)
    # The final weights have a mean of 1, but for those ways of acting that no episode took
    seen = np.exp(min(0, np.logaddexp.reduce(log_weight[last]) - np.log(len(lengths))))
    return Weighted(estimate(np.ones(len(lengths))), error, float(worth), float(1 - seen))
