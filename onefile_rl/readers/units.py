"""Taking the units out of observations, and the range to which a policy then holds them."""

import numpy as np

from ..files import Json

Columns = dict[str, np.ndarray]


def mean_and_std(obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column. One that varies by no more than rounding has a deviation of 0."""
    mean, std = np.array([(x.mean(dtype=float), x.std(dtype=float)) for x in obs.T]).T
    return mean, np.where(np.ptp(obs, axis=0) > 4 * np.spacing(np.abs(np.float32(mean))), std, 0)


def standardize(columns: Columns, origin: np.ndarray | float, earlier: Json | None) -> Json:
    """Give each column of the observations a mean of 0 and a deviation of 1, in place, or else the
    `earlier` units of a run whose weights expect them. A column that stood still becomes 0.
    Returns the units, as a policy needs them."""
    own_mean, own_std = mean_and_std(columns["obs"])
    mean, std = own_mean, own_std
    if earlier:
        known = np.array(earlier["std"]) > 0
        mean = np.where(known, np.array(earlier["mean"]) - origin, own_mean)
        std = np.where(known, earlier["std"], own_std)
    for obs in (columns["obs"], columns["next_obs"]):
        np.subtract(obs, mean, out=obs, casting="same_kind")
        np.divide(obs, np.where(std > 0, std, np.inf), out=obs, casting="same_kind")
    return {"mean": (origin + mean).tolist(), "std": std.tolist()}


def limits(columns: Columns) -> Json:
    """A network has learned nothing of values far beyond the data, and a sensor that stood still
    may drift there. In unknown units, that cannot be told from a small range. So every column is
    held: one that is constant or mere noise to its range, and any other to twice that."""
    obs, next_obs = columns["obs"], columns["next_obs"]
    rows = slice(None, None, len(obs) // 100_000 + 1)
    change = np.square(next_obs[rows] - obs[rows], dtype=float).mean(0)
    low, high = obs.min(0), obs.max(0)
    margin = np.where(change < obs[rows].var(0, dtype=float), (high - low) / 2, 0)
    return {"low": (low - margin).tolist(), "high": (high + margin).tolist()}
