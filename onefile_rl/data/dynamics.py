"""Whether the data's actions did what they do in the task.

A linear model of the task's steps is fitted to its own replays, and then predicts the data's. The
data is refused only if another reading of its actions is predicted well, and far better.
"""

import contextlib
from typing import Any

import numpy as np

from ..messages import UserError
from ..readers.transitions import SCALE_ACTIONS

Runs = list[np.ndarray]  # a stretch of rows from each of several episodes
AFTER = (
    "each row seems to hold the observation after its action, and not the one before. "
    "Pair them again: python tools/convert.py FILE --observations-after --out NEW"
)


def replay(env: Any, seed: int, actions: np.ndarray, origin: Any) -> np.ndarray:
    """The observations, rounded as the data's are."""
    seen = [env.reset(seed=seed)[0].ravel()]
    for action in actions:
        obs, _, terminated, truncated, _ = env.step(action)
        seen.append(obs.ravel())
        if terminated or truncated:
            break
    return (np.array(seen, float) - origin).astype(np.float32).astype(float) + origin


def steps_of(runs: Runs, actions: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Each step's observation and action, and the change that followed."""
    pairs = zip(runs, actions, strict=True)
    inputs = [np.hstack([run[:-1], taken[: len(run) - 1]]) for run, taken in pairs]
    return np.concatenate(inputs), np.concatenate([np.diff(run, axis=0) for run in runs])


def errors(task: tuple, data: tuple) -> np.ndarray:
    """For each column, the share of its change in the data that the task's model misses."""
    mean, std = task[0].mean(0), task[0].std(0)
    unit = np.where(std > 1e-7 * np.abs(mean), std, np.inf)
    fitted, judged = (np.c_[(x - mean) / unit, np.ones(len(x))] for x, _ in (task, data))
    typical = np.ones(len(fitted), bool)
    for _ in range(3):  # the worst rows, such as those at a wall or a limit, are left out
        weights = np.linalg.lstsq(fitted[typical], task[1][typical], rcond=1e-5)[0]
        missed = np.square((fitted @ weights - task[1]) / (task[1].std(0) + 1e-300)).sum(1)
        typical = missed <= np.quantile(missed, 0.75)
    moves = data[1].var(0) > 0
    missed = np.quantile(np.square(judged @ weights - data[1]), 0.7, axis=0)
    return missed[moves] / data[1].var(0)[moves]


def fits_far_better(other: np.ndarray, as_logged: np.ndarray) -> bool:
    """In a column that is then well predicted, and by far more than it fits worse in another."""
    ratio = (other + 1e-4) / (as_logged + 1e-4)  # below which it is all rounding
    gain = 1 / ratio[other < 0.5].min(initial=1)
    loss = ratio[as_logged < 0.5].max(initial=1)
    return bool(gain > 2.5 * loss**2)


def misread(env: Any, runs: Runs, actions: Runs, origin: Any, is_unit: bool) -> str | None:
    """Why the data should be read otherwise. `is_unit` says that all its actions are in [-1, 1]."""
    low, high = env.action_space.low.ravel(), env.action_space.high.ravel()
    if len(np.unique(steps_of(runs, actions)[0], axis=0)) < 20:
        return None

    def model(middle: Any, radius: Any, least: Any, most: Any) -> tuple:
        """Some noise keeps the actions from following the observations, which would hide them."""
        rng = np.random.default_rng(0)
        spread = 0.5 * np.concatenate(actions).std(0)
        tried = [(x + spread * rng.normal(size=x.shape)).clip(least, most) for x in actions]
        played = [replay(env, k, middle + radius * x[:-1], origin) for k, x in enumerate(tried)]
        return steps_of(played, tried)

    task, data = model(0, 1, low, high), steps_of(runs, actions)
    as_logged = errors(task, data)
    if fits_far_better(errors(task, steps_of(runs, [x[1:] for x in actions])), as_logged):
        return AFTER
    if is_unit and 0 < np.abs([low + 1, high - 1]).max() < 1e30:
        with contextlib.suppress(UserError):  # such large actions may upset the task
            scaled = model((high + low) / 2, (high - low) / 2, -1, 1)
            if fits_far_better(errors(scaled, data), as_logged):
                return f"its actions have another effect than they do in the task. {SCALE_ACTIONS}"
    return None
