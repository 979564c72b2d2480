"""From arrays under any of their usual names to a table under D4RL's."""

from typing import Any

import numpy as np

from _convert.job import DataError, Job, Table
from _convert.sources import Arrays

NAMES = {
    "observations": ("observations", "observation", "obs"),
    "next_observations": ("next_observations", "next_observation", "next_obs"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews"),
    "terminals": ("terminals", "terminations", "terminal", "terminated", "is_terminal"),
    "timeouts": ("timeouts", "truncations", "timeout", "truncated"),
    "episode_terminals": ("episode_terminals",),
    "dones": ("dones", "done"),  # an end of either kind
    "episode_starts": ("episode_starts",),
}
FLAGS = ("terminals", "timeouts", "episode_terminals", "dones", "episode_starts")
SCRIPTS_READ = {*NAMES, "terminations", "truncations"} - {"dones", "episode_starts"}
MOST_LISTED = 30


def list_contents(arrays: Arrays) -> list[str]:
    lines = []
    width = max(map(len, arrays), default=0)
    for name, array in list(arrays.items())[:MOST_LISTED]:
        kind = "Python objects, not read" if array is None else f"{array.dtype} {array.shape}"
        lines.append(f"{name:{width}}  {kind}")
    if len(arrays) > MOST_LISTED:
        lines.append(f"and {len(arrays) - MOST_LISTED} more")
    return lines


def renamed(arrays: Arrays, job: Job) -> Arrays:
    for pair in job.rename or []:
        theirs, _, ours = pair.rpartition("=")
        if ours not in NAMES or not theirs:
            raise DataError(f"--rename {pair} must be YOUR_NAME=NAME, where NAME is one of {', '.join(NAMES)}")
        moved = {name: ours + name[len(theirs) :] for name in arrays if f"{name}/".startswith(f"{theirs}/")}
        if not moved:
            raise DataError(f"it has no '{theirs}' to rename")
        kept = [name for name in arrays if name not in moved and name.split("/")[0] not in NAMES[ours]]
        arrays = {moved.get(name, name): arrays[name] for name in [*kept, *moved]}
        job.change(f"'{theirs}' is read as '{ours}'.")
    return arrays


def numbers(name: str, array: Any) -> np.ndarray:
    if array is None:
        raise DataError(f"'{name}' holds Python objects, which are never unpickled; save it as an array of numbers")
    if array.dtype.kind not in "biuf" or not array.shape:
        raise DataError(f"'{name}' is not an array of numbers with a row for each step")
    try:
        return np.asarray(array)
    except OSError as error:
        raise DataError(f"'{name}' is damaged: {error}") from error


def joined(group: str, arrays: Arrays, leading: int, job: Job) -> np.ndarray:
    """A group of observations as one vector. The default order is that in which Gymnasium flattens a Dict space."""
    parts = {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{group}/")}
    if job.obs_keys is None:
        images = [key for key, array in parts.items() if array is not None and array.ndim >= leading + 3]
        job.obs_keys = sorted(set(parts) - set(images))
        if not job.obs_keys:
            raise DataError(f"'{group}' holds only images; name those to flatten with --obs-keys")
        if images:
            job.warn(f"The images in '{group}' are left out: {', '.join(images)}.")
    columns = []
    for key in job.obs_keys:
        if key not in parts:
            raise DataError(f"'{group}' has no '{key}' (it has: {', '.join(parts)}); choose with --obs-keys")
        column = numbers(f"{group}/{key}", parts[key])
        columns.append(column.reshape(*column.shape[:leading], int(np.prod(column.shape[leading:]))))
    if len({column.shape[:-1] for column in columns}) > 1:
        raise DataError(f"the arrays in '{group}' have unequal lengths; choose among them with --obs-keys")
    job.change(f"The observations are joined from {', '.join(job.obs_keys)}, in that order.")
    return np.concatenate(columns, -1)


def count_leading_axes(arrays: Arrays) -> int:
    """Two where every array is indexed [time, environment], or the other way round."""
    rewards = next((arrays[name] for name in NAMES["rewards"] if arrays.get(name) is not None), None)
    if rewards is None or rewards.ndim < 2:
        return 1
    if rewards.shape[1] > 1:
        return 2
    # A column of rewards is ordinary. Stable-Baselines3 with one environment has that axis in the actions too.
    actions = next((arrays[name] for name in NAMES["actions"] if arrays.get(name) is not None), None)
    observed = [array for name, array in arrays.items() if name.split("/")[0] in NAMES["observations"]]
    everywhere = all(array is not None and array.shape[1:2] == (1,) for array in [actions, *observed])
    return 2 if everywhere and actions is not None and actions.ndim > 2 else 1


def as_flags(name: str, array: np.ndarray) -> np.ndarray:
    odd = (array != 0) & (array != 1)
    if odd.any():
        raise DataError(f"'{name}' must hold only 0 and 1, but has {array[odd][0]} in row {np.nonzero(odd)[0][0]}")
    return array != 0


def one_for_each_step(name: str, array: np.ndarray, leading: int) -> np.ndarray:
    if array.ndim < leading or np.prod(array.shape[leading:]) != 1:
        raise DataError(f"'{name}' has shape {array.shape}, which is not one number for each step")
    return array.reshape(array.shape[:leading])


def to_table(arrays: Arrays, job: Job) -> Table:
    arrays = renamed(arrays, job)
    leading = count_leading_axes(arrays)
    present = {name.split("/")[0] for name in arrays}
    table: Table = {}
    for ours, spellings in NAMES.items():
        found = [name for name in spellings if name in present]
        # Beside flags that tell the two kinds of end apart, vaguer ones add nothing
        redundant = ours in ("dones", "episode_starts") and {"terminals", "timeouts"} <= table.keys()
        if not found or redundant:
            continue
        name = found[0]
        if name not in SCRIPTS_READ and name != ours:
            job.change(f"'{name}' is read as '{ours}'.")
        if name in arrays:
            table[ours] = numbers(name, arrays[name])
        elif ours.endswith("observations"):
            table[ours] = joined(name, arrays, leading, job)
        else:
            raise DataError(f"'{name}' is a group; name the array to use, as in --rename {name}/KEY={ours}")
        if ours == "rewards" or ours in FLAGS:
            table[ours] = one_for_each_step(name, table[ours], leading)
        if ours in FLAGS:
            table[ours] = as_flags(name, table[ours])
        for other in found[1:] if ours in FLAGS else []:
            flags = one_for_each_step(other, numbers(other, arrays.get(other)), leading)
            if not np.array_equal(flags != 0, table[ours]):
                raise DataError(f"'{name}' and '{other}' disagree; choose one, as in --rename {other}={ours}")
    for required in ("observations", "actions", "rewards"):
        if required not in table:
            raise DataError(f"it has no '{required}'. If they go by another name, add --rename NAME={required}")
    return table


def check_lengths(table: Table, job: Job) -> Table:
    """For one environment's rows. One observation more than there are steps is the last one's next observation."""
    rows = len(table["rewards"])
    obs = table["observations"]
    if len(obs) == rows + 1 and "next_observations" not in table:
        job.change("There is one more observation than there are steps, which gives 'next_observations'.")
        table = table | {"observations": obs[:-1], "next_observations": obs[1:]}
    for name, array in table.items():
        if len(array) != rows:
            raise DataError(f"'{name}' has {len(array)} rows but 'rewards' has {rows}; they must be equal")
    if table.get("next_observations", obs).shape[1:] != obs.shape[1:]:
        raise DataError("'next_observations' and 'observations' have different shapes")
    return table
