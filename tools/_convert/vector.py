"""Take apart what vector environments recorded, into the rows of each environment."""

import numpy as np

from _convert.columns import FLAGS
from _convert.continuity import Forecast, Ruler, same_rows, spread_over
from _convert.job import DataError, Job, Table
from _convert.sources import Arrays

MOST_ENVS = 4096  # that are looked for; --envs takes any number
LEAST_ROWS = 64  # from which observations alone can show that rows are interleaved


def flagged_ends(table: Table) -> np.ndarray:
    ends = np.zeros(table["rewards"].shape, bool)
    for name in set(FLAGS) & set(table) - {"episode_starts"}:
        ends |= table[name]
    return ends


def count_envs(table: Table) -> int:
    """How many rows later the same environment is seen again."""
    obs, ends = table["observations"], flagged_ends(table)
    most = min(MOST_ENVS, len(obs) // 3)
    rows = spread_over(len(obs) - most)
    rows = rows[~ends[rows]]
    if most < 2 or not len(rows):
        return 1
    if "next_observations" in table:
        following = table["next_observations"][rows]
        for lag in range(1, most + 1):
            if same_rows(following[:50], obs[rows[:50] + lag]).mean() > 0.6:
                return lag
        return 1

    if len(obs) < LEAST_ROWS:
        return 1
    forecast = Forecast(obs, table["actions"], rows)
    near = [forecast.error(lag) for lag in range(1, 9)]
    if near[0] == min(near) and near[0] < 0.3 * min(near[3:]):  # plainly in order, which spares the search
        return 1
    errors = np.array([forecast.error(lag) for lag in range(1, most + 1)])
    lag = 1 + int(errors.argmin())
    stands_out = errors.min() < min(0.5 * errors[0], 0.25 * np.median(errors))
    # Episodes of one length that resemble each other also repeat, but then so do their ends
    ends_repeat = (ends[:-lag] & ends[lag:]).sum() > ends[:-lag].sum() / 2
    return lag if stands_out and not ends_repeat else 1


def find_time_axis(table: Table) -> int:
    """Of arrays with two leading axes."""
    obs, shape = table["observations"], table["rewards"].shape
    if obs.shape[:2] != shape:  # the axis with one more observation than steps
        return int(obs.shape[0] == shape[0])
    if min(shape) == 1:
        return int(shape[0] == 1)
    rows = {name: array.reshape(shape[0] * shape[1], -1) for name, array in table.items()}
    sample = spread_over(shape[0] * shape[1])
    position = np.unravel_index(sample, shape)
    lags = (shape[1], 1)  # rows to the neighbour along each axis
    in_time = []
    for axis, lag in enumerate(lags):
        if "next_observations" in table:
            chosen = sample[position[axis] < shape[axis] - 1]
            follows = same_rows(rows["next_observations"][chosen], rows["observations"][chosen + lag])
            in_time.append(follows.mean() > 0.6)
        else:
            chosen = sample[(position[axis] < shape[axis] - 2) & (position[1 - axis] < shape[1 - axis] - 1)]
            forecast = Forecast(rows["observations"], rows["actions"], chosen)
            # In time, one step is easier to predict than two, and than the next environment
            error = forecast.error(lag)
            in_time.append(error < 0.8 * forecast.error(2 * lag) and error < 0.5 * forecast.error(lags[1 - axis]))
    if in_time[0] == in_time[1]:
        raise DataError(
            f"its arrays start with axes of {shape[0]} and {shape[1]}, and the data does not show which is time. "
            "Add --time-axis 0 for [time, environment], as Stable-Baselines3 has it, or --time-axis 1"
        )
    return int(in_time[1])


def filled_part(table: Table, arrays: Arrays, job: Job) -> Table:
    """A replay buffer's rows, oldest first, without those that were never written."""
    rows = len(table["rewards"])
    if any(len(array) != rows for array in table.values()):
        return table
    cursor = [arrays.get(name) for name in ("pos", "full")]
    if all(each is not None and each.shape == () and each.dtype.kind in "biu" for each in cursor):
        position, full = (int(np.asarray(each)) for each in cursor)
        order = np.roll(np.arange(rows), -position) if full else np.arange(min(position, rows))
        if full and "next_observations" not in table:
            order = order[1:]  # the newest step's next observation was written over the oldest step's own
        job.change("It is a replay buffer, which is read oldest row first by its 'pos' and 'full'.")
        return {name: array[order] for name, array in table.items()}
    return without_padding(table, job)


def without_padding(table: Table, job: Job) -> Table:
    rows = len(table["rewards"])
    written = np.zeros(rows, bool)
    for array in table.values():
        written |= array.any(axis=tuple(range(1, array.ndim)))
    used = len(np.trim_zeros(written, "b"))
    if used < rows:
        job.change("Rows of nothing but zeros at the end are padding, or were never filled, and are dropped.")
    return {name: array[:used] for name, array in table.items()}


def split_axes(table: Table, arrays: Arrays, job: Job) -> list[Table]:
    shape = table["rewards"].shape
    for name, array in table.items():
        spare = np.subtract(array.shape[:2], shape) if array.ndim > 1 else [-1]
        if min(spare) < 0 or sum(spare) > (name == "observations"):
            raise DataError(f"'rewards' has shape {shape} and '{name}' {array.shape}; each step needs one reward")
    if table.get("next_observations", table["observations"]).shape != table["observations"].shape:
        raise DataError("'next_observations' and 'observations' have different shapes")
    if job.time_axis != 1:
        table = filled_part(table, arrays, job)
    if not table["rewards"].size:
        return []
    if job.time_axis is None:
        job.time_axis = find_time_axis(table)
    if job.time_axis == 1:
        table = {name: array.swapaxes(0, 1) for name, array in table.items()}
    envs = table["rewards"].shape[1]
    if job.envs not in (None, envs):
        raise DataError(f"its arrays have an axis of {envs} environments, not {job.envs}; leave out --envs")
    axes = "[environment, time]" if job.time_axis else "[time, environment]"
    job.change(f"The arrays are indexed {axes}, with {envs:,} along the environment axis.")
    return [{name: array[:, env] for name, array in table.items()} for env in range(envs)]


def split_turns(table: Table, job: Job, look: bool) -> list[Table]:
    """For rows that may come from each environment in turn. Without `look`, only --envs says that they do."""
    found = count_envs(table) if look and len(table["rewards"]) else 1
    if job.envs is None and found > 1:
        job.envs = found
    if found > 1 and job.envs != found:
        job.warn(f"The rows look like those of {found} environments in turn, not {job.envs}.")
    envs = job.envs or 1
    if envs > 1:
        job.change(f"The rows come from {envs:,} environments in turn.")
    if envs > max(1, len(table["rewards"]) // 2):
        raise DataError(f"its {len(table['rewards'])} rows are too few for --envs {envs}")
    return [{name: array[env::envs] for name, array in table.items()} for env in range(envs)]


def has_reset_rows(table: Table, after_end: np.ndarray, is_vector: bool) -> bool:
    """Gymnasium's next-step autoreset spends the step after an episode's end on the reset. That row starts from the
    episode's last observation, pays 0 and ends nothing, so the observation jumps after it and not before it."""
    obs, rows = table["observations"], np.flatnonzero(after_end)
    if not len(rows) or table["rewards"][rows].any() or flagged_ends(table)[rows].any():
        return False
    if "next_observations" in table and not same_rows(table["next_observations"][rows - 1], obs[rows]).all():
        return False
    ruler = Ruler(obs)
    inner = rows[~table["edge"][rows]]
    before, after = ruler.typical(inner - 1, 1), ruler.typical(inner, 1)
    if not is_vector:
        return len(inner) >= 3 and after > 10 * before
    if max(before, after) > 4 * min(before, after):
        return after > before
    zeros_by_chance = np.mean(table["rewards"][~after_end] == 0) ** len(rows)
    if zeros_by_chance < 1e-3:
        return True
    raise DataError(
        "every row after an episode's end pays 0, so it may be a reset and no real step. Add --autoreset next-step "
        "if it is, as by default from Gymnasium 1.0, or else --autoreset same-step"
    )
