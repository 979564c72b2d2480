"""Evidence on which row follows which."""

import numpy as np

SAMPLE = 500  # rows
MOST_DIMENSIONS = 64


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def same_rows(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Equal as far as the coarser of their two precisions can tell."""
    floats = [np.dtype(np.float32), *(array.dtype for array in (one, other) if array.dtype.kind == "f")]
    coarsest = np.finfo(min(floats, key=lambda dtype: dtype.itemsize))
    same = np.ones(len(one), bool)
    for start in range(0, len(one), 100_000):  # in pieces, for the sake of memory
        rows = slice(start, start + 100_000)
        x, y = flat(one[rows]).astype(np.float32), flat(other[rows]).astype(np.float32)
        close = np.isclose(x, y, rtol=float(coarsest.eps), atol=float(coarsest.smallest_subnormal), equal_nan=True)
        same[rows] = close.all(1)
    return same


def spread_over(rows: int) -> np.ndarray:
    """A fixed sample of row numbers. Evenly spaced ones could all belong to one environment."""
    return np.random.default_rng(0).choice(rows, min(rows, SAMPLE), replace=False)


class Ruler:
    """Squared distances between observations, on a scale where two unrelated ones are about 2 apart."""

    def __init__(self, obs: np.ndarray) -> None:
        self.obs = flat(obs)
        std = self.obs[spread_over(len(obs))].astype(np.float64).std(0)
        varying = np.flatnonzero(std > 0)
        self.columns = varying[:: len(varying) // MOST_DIMENSIONS + 1]
        self.std = std[self.columns]

    def typical(self, rows: np.ndarray, lag: int | np.ndarray) -> float:
        """The median distance from these rows to those `lag` later. Resets do not move a median."""
        if not len(rows) or not len(self.columns):
            return 0.0
        start = self.obs[np.ix_(rows, self.columns)].astype(np.float64)
        steps = (self.obs[np.ix_(rows + lag, self.columns)] - start) / self.std
        return float(np.median(np.square(steps).mean(1)))

    def drifts(self, rows: np.ndarray, lag: int) -> bool:
        """Along a trajectory, two steps lead further than one. Across environments they do not."""
        return self.typical(rows, 2 * lag) > 1.4 * self.typical(rows, lag)
