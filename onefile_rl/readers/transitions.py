"""From a recording's rows to the transitions that a script learns from."""

from typing import Any

import numpy as np

from . import choices
from .arrays import CHECK_ENV, Arrays
from .episodes import BLOCK

Bounds = tuple[np.ndarray, np.ndarray]  # the lowest and the highest action
SCALE_ACTIONS = (
    "If they were logged in [-1, 1], scale them to the task's bounds: "
    "python tools/convert.py FILE --action-low LOW --action-high HIGH --out NEW"
)
FAR_WIDER = 8  # bounds of over this many times the data's range only stand in for none


def action_bounds(actions: np.ndarray, space: Any, narrow: bool) -> Bounds:
    """The actions that become -1 and 1: the task's bounds, or the data's where it has none."""
    least, most = actions.min(0), actions.max(0)
    low = np.where(space.low.ravel() > -1e30, space.low.ravel(), least).astype(np.float32)
    high = np.where(space.high.ravel() < 1e30, space.high.ravel(), most).astype(np.float32)
    slack = np.where(high > low, (high - low) / 4, 1.5)
    if (least < low - slack).any() or (most > high + slack).any():
        row = np.maximum(low - slack - actions, actions - high - slack).max(1).argmax()
        cause = f"'actions' is far outside the task's bounds in row {row}"
        is_unit = np.abs([least, most]).max() <= 1
        remedy = SCALE_ACTIONS if is_unit else f"{CHECK_ENV}, or clip them"
        raise ValueError(f"{cause}. {remedy}")
    if narrow:  # or the data would be a speck in [-1, 1], which no network could resolve
        least, most = least.clip(low, high), most.clip(low, high)
        span = np.where(most > least, most - least, 2)  # a constant is given the usual room
        wide = high - low > FAR_WIDER * span
        low = np.where(wide, np.maximum(low, least - span / 4), low)
        high = np.where(wide, np.minimum(high, most + span / 4), high)
    return low, high


def compact(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """array[rows] as float32, for rows that ascend, in the array's own memory."""
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        array[start : start + len(block)] = array.take(block, axis=0)
    return array[: len(rows)].astype(np.float32, copy=False)


def scaled_actions(
    action: np.ndarray, rows: np.ndarray, following: np.ndarray, bounds: Bounds
) -> dict[str, np.ndarray]:
    low, high = bounds
    action -= (high + low) / 2
    action /= np.where(high > low, (high - low) / 2, 1)
    action.clip(-1, 1, out=action)
    next_action = action.take(following, axis=0)
    return {"action": compact(action, rows), "next_action": next_action}


def transitions(
    arrays: Arrays, last: np.ndarray, finished: np.ndarray, bounds: Bounds | int, whole: bool
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The columns, and each episode's return and length. The last row of an episode has no next
    action. D4RL drops it unless it is terminal, and `whole` keeps it. For discrete actions,
    `bounds` is their number."""
    kept = arrays["terminals"] | ~last | whole
    if kept.sum() < 2:
        raise ValueError("it has no transitions, or one, without each cut episode's last row")
    starts = np.r_[0, np.flatnonzero(last)[:-1] + 1]
    totals = np.add.reduceat(arrays["rewards"], starts, dtype=np.float64)
    returns = np.where(finished[last], totals, np.nan)
    lengths = np.add.reduceat(kept, starts, dtype=np.int64)
    real = finished[last] | (lengths > 0)  # a stray row is no episode

    rows = np.flatnonzero(kept)
    following = rows + ~last[kept]
    if isinstance(bounds, int):
        actions = choices.columns(arrays, rows, following, bounds)
    else:
        actions = scaled_actions(arrays["actions"], rows, following, bounds)
    if "next_observations" in arrays:
        next_obs = compact(arrays["next_observations"], rows)
    else:
        next_obs = arrays["observations"].take(following, axis=0).astype(np.float32, copy=False)
    columns = {
        "next_obs": next_obs,
        "obs": compact(arrays["observations"], rows),
        **actions,
        "reward": compact(arrays["rewards"], rows),
        "terminal": arrays["terminals"][kept].astype(np.float32),
    }
    return columns, returns[real], lengths[real]
