"""Take apart what vector environments recorded, into the rows of each environment."""

from typing import Literal

import numpy as np

from onefile_rl.messages import UserError

from .columns import FLAGS, Arrays, flagged_ends, labelled_ends
from .continuity import Forecast, Ruler, same_rows, spread_over
from .job import Job, Table, blank, missing, select

MOST_ENVS = 4096  # that are looked for; --envs takes any number
LEAST_ROWS = 64  # from which observations alone can show that rows are interleaved


def continues(table: Table, rows: np.ndarray, lag: int) -> bool:
    """Whether most of these rows' next observations are those of the rows `lag` later."""
    following = table["observations"][rows + lag]
    return bool(same_rows(table["next_observations"][rows], following).mean() > 0.6)


def count_envs(table: Table) -> int:
    """How many rows later the same environment is seen again."""
    obs, ends = table["observations"], flagged_ends(table)
    lags = range(1, min(MOST_ENVS, len(obs) // 3) + 1)
    rows = spread_over(len(obs) - len(lags))
    rows = rows[~ends[rows]]
    if "next_observations" in table:
        return next((lag for lag in lags if continues(table, rows[:50], lag)), 1)
    if len(obs) < LEAST_ROWS or not len(rows):
        return 1
    forecast = Forecast(obs, table["actions"], rows)
    near = [forecast.error(lag) for lag in lags[:8]]
    if near[0] == min(near) and near[0] < 0.3 * min(near[3:]):  # plainly in order: spare the search
        return 1
    errors = np.array([forecast.error(lag) for lag in lags])
    lag = lags[errors.argmin()]
    stands_out = errors.min() < min(0.5 * errors[0], 0.25 * np.median(errors))
    # Episodes of one length that resemble each other also repeat, but then so do their ends
    ends_repeat = (ends[:-lag] & ends[lag:]).sum() > ends[:-lag].sum() / 2
    return lag if stands_out and not ends_repeat else 1


def find_time_axis(table: Table) -> Literal[0, 1]:
    """Of arrays with two leading axes."""
    obs, shape = table["observations"], table["rewards"].shape
    if obs.shape[:2] != shape:  # the axis with one more observation than steps
        return 1 if obs.shape[0] == shape[0] else 0
    if min(shape) == 1:
        return 1 if shape[0] == 1 else 0
    padding = missing(table["actions"], 2).astype(int)  # which, in time, lasts to the end
    lasts = [(np.diff(padding, axis=axis) >= 0).all() for axis in (0, 1)]
    if lasts[0] != lasts[1]:
        return 1 if lasts[1] else 0
    rows = {name: array.reshape(shape[0] * shape[1], -1) for name, array in table.items()}
    sample = spread_over(shape[0] * shape[1])
    room = np.array(shape)[:, None] - np.unravel_index(sample, shape)  # to each axis's end
    lags = (shape[1], 1)  # rows to the neighbour along each axis

    def is_time(axis: int) -> bool:
        if "next_observations" in table:
            return continues(rows, sample[room[axis] > 1], lags[axis])
        chosen = sample[(room[axis] > 2) & (room[1 - axis] > 1)]
        error = Forecast(rows["observations"], rows["actions"], chosen).error
        # In time, one step is easier to predict than two, and than the next environment
        return error(lags[axis]) < min(0.8 * error(2 * lags[axis]), 0.5 * error(lags[1 - axis]))

    if is_time(0) == is_time(1):
        raise UserError(
            f"the data does not show which of its axes of {shape[0]} and {shape[1]} is time. Add "
            "--time-axis 0 for [time, environment], as Stable-Baselines3 has it, or --time-axis 1"
        )
    return 1 if is_time(1) else 0


def without_padding(table: Table, job: Job) -> Table:
    seen = table.get("next_observations", table["observations"])
    others = [table[key] for key in table.keys() & {"actions", "rewards", *FLAGS}]
    unwritten = np.all([blank(array) for array in (seen, *others)], axis=0)
    unwritten |= missing(seen) & missing(table["actions"])  # whatever the flags are filled with
    used = len(np.trim_zeros(~unwritten, "b"))
    if used < len(seen):
        job.changes.append("Rows of zeros or NaN at the end are padding, and are dropped.")
    return select(table, slice(used))


def filled_part(table: Table, arrays: Arrays, job: Job) -> Table:
    """A replay buffer's rows, oldest first, without those that were never written."""
    rows = len(table["rewards"])
    if any(len(array) != rows for array in table.values()):
        return table
    cursor = [arrays.get(name) for name in ("pos", "full")]
    if not all(each is not None and not each.shape and each.dtype.kind in "biu" for each in cursor):
        return without_padding(table, job)
    position, full = (int(np.asarray(each)) for each in cursor)
    order = np.roll(np.arange(rows), -position) if full else np.arange(min(position, rows))
    if full and "next_observations" not in table:
        order = order[1:]  # the newest step's next observation was written over the oldest's own
    job.changes.append("It is a replay buffer, which is read oldest row first, by 'pos'.")
    return select(table, order)


def split_axes(table: Table, arrays: Arrays, job: Job) -> list[Table]:
    shape = table["rewards"].shape
    for name, array in table.items():
        spare = np.subtract(array.shape[:2], shape) if array.ndim > 1 else [-1]
        if min(spare) < 0 or sum(spare) > (name == "observations"):
            raise UserError(f"'rewards' has shape {shape}, and '{name}' {array.shape}")
    if job.time_axis != 1:
        table = filled_part(table, arrays, job)
    if not table["rewards"].size:
        return []
    if job.time_axis is None:
        job.time_axis = find_time_axis(table)
    axis = 1 - job.time_axis
    envs = table["rewards"].shape[axis]
    if job.envs not in (None, envs):
        raise UserError(f"it has an axis of {envs} environments, not {job.envs}; leave out --envs")
    job.changes.append(f"Axis {job.time_axis} is time, and axis {axis} has {envs:,} environments.")
    by_env = {name: array.swapaxes(0, axis) for name, array in table.items()}
    return [select(by_env, env) for env in range(envs)]


def split_turns(table: Table, job: Job, look: bool) -> list[Table]:
    """For rows from each environment in turn. Without `look`, only --envs says that they are."""
    if "episode_ids" in table and not job.envs and labelled_ends(table).mean() > 0.5:
        ids = table["episode_ids"]
        if np.bincount(ids[flagged_ends(table)]).max(initial=0) < 2:  # no id is used again
            job.changes.append("The rows of different episodes are mixed, and are sorted by id.")
            return [select(table, np.argsort(ids, kind="stable"))]
    found = count_envs(table) if look else 1
    if found > 1:
        job.envs = job.envs or found
        if job.envs != found:
            job.doubts.append(f"The rows look like those of {found} environments, not {job.envs}.")
    envs = job.envs or 1
    if envs > 1:
        job.changes.append(f"The rows come from {envs:,} environments in turn.")
    if envs > max(1, len(table["rewards"]) // 2):
        raise UserError(f"its {len(table['rewards'])} rows are too few for --envs {envs}")
    return [select(table, slice(env, None, envs)) for env in range(envs)]


def has_reset_rows(table: Table, after_end: np.ndarray, is_vector: bool) -> bool:
    """Gymnasium's next-step autoreset spends the step after an episode's end on the reset. That row
    starts from the episode's last observation, so the observation jumps after it and not before."""
    obs, rows = table["observations"], np.flatnonzero(after_end)
    reached = table["next_observations"][rows - 1] if "next_observations" in table else obs[rows]
    if not len(rows) or not same_rows(reached, obs[rows]).all():
        return False
    ruler = Ruler(obs)
    inner = rows[~table["edge"][rows]]
    before, after = ruler.typical(inner - 1, 1), ruler.typical(inner, 1)
    if not is_vector:
        return len(inner) >= 3 and after > 10 * before
    if max(before, after) > 4 * min(before, after):
        return after > before
    if np.mean(table["rewards"][~after_end] == 0) ** len(rows) < 1e-3:  # too many zeros for chance
        return True
    raise UserError(
        "every row after an episode's end pays 0, so it may be a reset and no real step. Add "
        "--autoreset next-step if it is, as from Gymnasium 1.0, or else --autoreset same-step"
    )
