"""Evidence on which row follows which."""

import math

import numpy as np

SAMPLE = 500  # rows
MOST_DIMENSIONS = 32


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
    """Some of an array's varying columns, in units of their spread."""

    def __init__(self, array: np.ndarray, most: int = MOST_DIMENSIONS) -> None:
        self.array = flat(array)
        sample = self.array[spread_over(len(array))].astype(np.float64)
        varying = np.flatnonzero(sample.std(0) > 0)
        self.columns = varying[:: max(1, math.ceil(len(varying) / most))]
        self.mean, self.std = sample.mean(0)[self.columns], sample.std(0)[self.columns]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        scaled = (self.array[np.ix_(rows, self.columns)] - self.mean) / self.std
        return np.nan_to_num(scaled, posinf=0, neginf=0)  # such values are refused later, by row

    def typical(self, rows: np.ndarray, lag: int | np.ndarray) -> float:
        """The median squared distance from these rows to those `lag` later. Resets do not move a median."""
        if not len(rows) or not len(self.columns):
            return 0.0
        return float(np.median(np.square(self[rows + lag] - self[rows]).mean(1)))


class Forecast:
    """How well some rows' observations and actions predict later observations, by least squares. The row that really
    follows is predicted best, even in a gait so fast that it lies far away."""

    def __init__(self, obs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> None:
        most = min(MOST_DIMENSIONS, max(1, len(rows) // 10))  # more inputs would fit anything
        self.obs, self.rows = Ruler(obs, most), rows
        inputs = np.column_stack([self.obs[rows], Ruler(actions, most)[rows], np.ones(len(rows))])
        self.basis = np.linalg.qr(inputs)[0]

    def error(self, lag: int) -> float:
        """A geometric mean over the dimensions, so that the noisy ones do not drown the others."""
        later = self.obs[self.rows + lag]
        if not later.size:
            return 1.0
        missed = later - self.basis @ (self.basis.T @ later)
        return float(np.exp(np.log(np.median(np.square(missed), 0) + 1e-5).mean()))
