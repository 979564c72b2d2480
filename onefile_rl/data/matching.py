"""Whether the data's observations are the task's own, in its order and its units.

Honest data may start its episodes elsewhere than the task does, so a mere difference proves
nothing. The task replays the data's actions, and the data is refused only if a cause fits.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..readers.episodes import check_order
from ..tasks.wrappers import extra
from .dynamics import misread, replay

EPISODES = 32
STEPS = 30  # from the start of each


class Profile(NamedTuple):
    """How each column starts and moves."""

    starts: np.ndarray  # [episode, column]
    rows: np.ndarray  # [row, column]
    pace: np.ndarray  # [column]: the root mean square of a step's change
    response: np.ndarray  # [column, action]: how that change correlates with the action


def profile(runs: list[np.ndarray], actions: list[np.ndarray]) -> Profile:
    starts = np.array([run[0] for run in runs])
    change = np.concatenate([np.diff(run, axis=0) for run in runs])
    if not len(change):
        return Profile(starts, starts, 0 * starts[0], np.zeros((starts.shape[1], 1)))
    pairs = zip(runs, actions, strict=True)
    action = np.concatenate([taken[: len(run) - 1] for run, taken in pairs])
    standard = [(x - x.mean(0)) / (x.std(0) + 1e-12) for x in (change, action)]
    response = standard[0].T @ standard[1] / len(change)
    pace = np.sqrt(np.square(change).mean(0))
    return Profile(starts, np.concatenate(runs), pace, response)


def has_one_hots(space: Any) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.spaces
        return any(map(has_one_hots, parts.values() if isinstance(parts, dict) else parts))
    return isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)


def check_against_task(
    env: Any, arrays: dict[str, Any], last: np.ndarray, only_starts: bool
) -> None:
    """With `only_starts`, as for a task that may be a real machine, it is only reset."""
    if has_one_hots(extra(env, "task_space")):  # a few episodes show too few of them to judge by
        return
    obs, origin = arrays["observations"], arrays.get("metadata/origin", 0.0)
    stops = np.flatnonzero(last) + 1
    spans = np.c_[np.r_[0, stops[:-1]], stops]
    spans = spans[spans[:, 1] - spans[:, 0] > 1]
    if not len(spans):
        return
    chosen = spans[np.linspace(0, len(spans) - 1, EPISODES).astype(int)]
    steps = 0 if only_starts else STEPS
    stretches = [slice(start, min(stop, start + steps + 1)) for start, stop in chosen]
    runs = [obs[rows].astype(float) + origin for rows in stretches]
    actions = [arrays["actions"][rows] for rows in stretches]
    if isinstance(env.action_space, gym.spaces.Discrete):
        actions = [env.action_space.start + taken[:, None] for taken in actions]
    elif steps and obs.shape[1] <= 200:
        is_unit = np.abs(arrays["actions"]).max() <= 1.001
        if cause := misread(env, runs, actions, origin, is_unit):
            raise ValueError(cause)

    played = [replay(env, seed, taken[:-1], origin) for seed, taken in enumerate(actions)]
    data, task = profile(runs, actions), profile(played, actions)

    sample = obs[:: max(1, obs.size // 2_000_000)].astype(float) + origin
    cause = outside(env.observation_space, data.starts if only_starts else sample, task)
    if len(spans) >= 5 and obs.shape[1] <= 1000:  # enough starts to judge by, and no image
        cause = reordered(data, task) or normalised(sample, data, task) or cause
        cause = cause or rescaled(data, task)
    if cause:
        raise ValueError(f"its observations are not the task's: {cause}")
    smooth = task.pace.any() and (task.pace < 0.5 * task.rows.std(0) + 1e-12).all()
    if smooth and "next_observations" not in arrays:
        check_order(obs[:20_000].astype(np.float32), last[:20_000], smooth)


def outside(space: Any, sample: np.ndarray, task: Profile) -> str | None:
    """Many tasks overstep their own Box, so only a column that the task keeps within it counts."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    slack = 0.1 * np.ptp(sample, axis=0) + 1e-6
    share = ((sample < low - slack) | (sample > high + slack)).mean(0)
    share[((task.rows < low) | (task.rows > high)).any(0)] = 0
    column = share.argmax()
    if share[column] < 0.02:
        return None
    found = f"spans {sample[:, column].min():.3g} to {sample[:, column].max():.3g}"
    return (
        f"column {column} {found}, and the task's Box {low[column]:.3g} to {high[column]:.3g}. "
        "Save them as the task gives them, not normalised or reordered, or else widen its Box."
    )


def start_distance(data: Profile, task: Profile) -> np.ndarray:
    """[data's column, task's column]: Hellinger's distance, from 0 to 1, between Gaussian fits."""
    ours = data.starts.var(0)[:, None] + 1e-12
    theirs = task.starts.var(0) + 1e-12
    gap = data.starts.mean(0)[:, None] - task.starts.mean(0)
    overlap = np.sqrt(2 * np.sqrt(ours * theirs) / (ours + theirs))
    return np.sqrt(np.maximum(0, 1 - overlap * np.exp(-(gap**2) / (4 * (ours + theirs)))))


def reordered(data: Profile, task: Profile) -> str | None:
    """Another order of the columns fits the task far better."""
    from scipy.optimize import linear_sum_assignment  # slow to import
    from scipy.spatial.distance import cdist

    misfit = start_distance(data, task) + cdist(data.response, task.response, "chebyshev")
    columns, places = linear_sum_assignment(misfit + 0.2 * (1 - np.eye(len(misfit))))
    best = misfit[columns, places]
    clear = (misfit.diagonal() > best + 0.5) & (misfit.diagonal() > 2 * best)
    if clear.sum() < 2:
        return None
    return (
        f"they are in another order. Columns {columns[clear].tolist()} behave as the task's "
        f"{places[clear].tolist()}. Save them in the task's order, which for a Dict is by key."
    )


def normalised(sample: np.ndarray, data: Profile, task: Profile) -> str | None:
    """Every column is near mean 0 and deviation 1, and one starts and moves unlike the task's."""
    moving = sample[:, sample.std(0) > 1e-6]
    if not moving.size or np.abs([moving.mean(0), moving.std(0) - 1]).max() > 0.35:
        return None
    other_pace = (task.pace > 0) & ((data.pace > 2 * task.pace) | (task.pace > 2 * data.pace))
    far = np.abs(task.starts.mean(0)) > np.abs(sample).max(0) + 1
    if not ((other_pace | far) & (start_distance(data, task).diagonal() > 0.35)).any():
        return None
    return "they are normalised to mean 0 and deviation 1. Save them as the task gives them."


def rescaled(data: Profile, task: Profile) -> str | None:
    """A column's starts and its steps are off by one large factor."""
    with np.errstate(divide="ignore", invalid="ignore"):
        factor = np.log(data.pace / task.pace)
        spread = np.log(data.starts.std(0) / task.starts.std(0))
        size = np.log(np.abs(data.starts).mean(0) / np.abs(task.starts).mean(0))
        agree = (np.abs(spread - factor) < np.log(1.6)) | (np.abs(size - factor) < np.log(1.6))
    at_zero = ~data.starts.any(0) & ~task.starts.any(0)  # which any factor leaves there
    same_cause = np.abs(data.response - task.response).max(1) < 0.2
    found = np.isfinite(factor) & (np.abs(factor) > np.log(5)) & (agree | (at_zero & same_cause))
    if not found.any():
        return None
    column = found.argmax()
    scale = f"about {np.exp(factor[column]):.2g} times the task's"
    return f"column {column} is on a scale {scale}. Save them in the task's units."
