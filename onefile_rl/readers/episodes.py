"""Where a recording's episodes end, so that no transition spans a reset."""

import numpy as np

from .arrays import CONVERT, Arrays

BLOCK = 16_384  # rows that are worked on at a time, so that no array is copied whole


def find_ends(arrays: Arrays, horizon: int | None, smooth: bool) -> tuple[np.ndarray, np.ndarray]:
    """True at the last row of any episode, and at that of each one that is known to be whole.
    `smooth` says that the task's observations are known to change little in a step."""
    obs = arrays["observations"]
    terminal = arrays["terminals"]
    finished = arrays.get("episode_terminals", terminal | arrays.get("timeouts", False))
    last = finished.copy()
    broken = np.zeros_like(last)
    if "next_observations" in arrays:
        broken = find_breaks(obs, arrays["next_observations"])
        if (broken & ~finished).sum() > max(2, (~finished).sum() / 2):
            cause = "'next_observations' is rarely the next row"
            raise ValueError(f"its rows are not in time order: {cause}.\n{CONVERT}")
        last |= broken
    else:
        check_order(obs[:20_000].astype(np.float32), last[:20_000], smooth)

    if "timeouts" not in arrays and "episode_terminals" not in arrays:
        stops = np.append(np.flatnonzero(last[:-1]) + 1, len(last))
        lengths = np.diff(stops, prepend=0)
        # Next observations that never break off may be just the observations, shifted by a row
        short = "next_observations" in arrays and horizon and lengths.max() <= horizon
        if not (broken.any() or short):
            if horizon:
                steps = np.arange(1, len(last) + 1) - np.repeat(stops - lengths, lengths)
                last |= steps % horizon == 0
            check_resets(obs, last)
        last[-1] |= lengths[-1] == horizon
        stray = last & np.r_[True, last[:-1]] & ~terminal
        finished = last & ~stray
    last[-1] = True
    return last, finished


def forget_resets(arrays: Arrays, last: np.ndarray) -> None:
    """A vector environment may give the next episode's first observation as an episode's last next
    one. The row's own then stands in for it, as where there are no next observations."""
    if "next_observations" in arrays:
        obs, next_obs = arrays["observations"], arrays["next_observations"]
        rows = np.flatnonzero(last[:-1])
        rows = rows[(next_obs[rows] == obs[rows + 1]).all(1)]
        next_obs[rows] = obs[rows]


def find_breaks(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Where the next observation is not the next row's, by more than the file's rounding."""
    broken = np.zeros(len(obs), bool)
    for start in range(0, len(obs) - 1, BLOCK):
        after = obs[start + 1 : start + 1 + BLOCK]
        rows = slice(start, start + len(after))
        if obs.dtype == next_obs.dtype:
            broken[rows] = (next_obs[rows] != after).any(1)
        else:  # one of the two is float16
            broken[rows] = ~np.isclose(next_obs[rows], after, rtol=1e-3, atol=1e-7).all(1)
    return broken


def check_resets(obs: np.ndarray, last: np.ndarray) -> None:
    """Ends that were assumed from the time limit hold only if the observations bear them out: they
    jump there, and nowhere else."""
    unit = obs[:BLOCK].std(0, dtype=np.float64) + 1e-12
    blocks = (np.float32(obs[start : start + BLOCK + 1]) for start in range(0, len(obs), BLOCK))
    jumps = np.concatenate([np.linalg.norm(np.diff(x, axis=0) / unit, axis=1) for x in blocks])
    at_ends = jumps[last[:-1]]
    if jumps[~last[:-1]].max(initial=0) > (np.median(at_ends) / 2 if len(at_ends) else 0):
        raise ValueError(
            "it has no 'timeouts', and its observations do not show where its episodes end. Add "
            "'timeouts', true at the last row of each episode that is not terminal."
        )


def change(obs: np.ndarray, last: np.ndarray, lag: int) -> np.ndarray:
    """Each column's mean squared change over `lag` rows of an episode; NaN if there are too few."""
    episode = np.cumsum(last) - last
    steps = (obs[lag:] - obs[:-lag])[episode[lag:] == episode[:-lag]]
    return np.square(steps).mean(0) + 1e-30 if len(steps) > 30 else np.full(obs.shape[1], np.nan)


def check_order(obs: np.ndarray, last: np.ndarray, smooth: bool) -> None:
    """Without next observations, only smoothness can show that the rows are one trajectory."""
    obs = obs[:, obs.var(0) > 0]
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    regular = np.bincount(lengths, minlength=3)[2:].max() >= 2 + 0.3 * len(lengths)
    in_one_piece = regular and lengths.min() > 1  # then it is one episode that swings to and fro
    # In a trajectory, two steps go further than one. Among environments in turn they need not,
    # and the row that is one turn later is far closer than the next.
    one_step = change(obs, last, 1)
    if obs.size and not in_one_piece and np.median(change(obs, last, 2) / one_step) < 1.25:
        for lag in range(2, 257):
            if np.median(change(obs, last, lag) / one_step) < 0.5:
                cause = f"its rows seem to come from {lag} environments in turn"
                raise ValueError(f"{cause}.\n{CONVERT}")
    if obs.size and (one_step > obs.var(0)).all() and (smooth or not regular):
        remedy = "sort them, or add 'next_observations'"
        raise ValueError(f"its rows do not seem to be in time order; {remedy}")
