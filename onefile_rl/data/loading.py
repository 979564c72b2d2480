"""A task's data, as the transitions that a script learns from."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from ..files import Json
from ..generators import keeping_random_state
from ..messages import UserError, blame, say
from ..readers import minari
from ..readers.arrays import NO_DATA, Arrays, read, reading, select
from ..readers.episodes import find_ends
from ..readers.transitions import action_bounds, transitions
from ..tasks import Spaces, make_env, read_spaces
from ..tasks.benchmarks import catalog
from ..tasks.wrappers import extra
from .matching import check_observations

GOALS = 5  # that are taken from the data, for a task that sets none


class Dataset(NamedTuple):
    # In time order: obs, action, reward, next_obs, next_action, terminal. Actions are in [-1, 1].
    columns: dict[str, np.ndarray]
    returns: np.ndarray  # of each episode; NaN if it is unfinished
    lengths: np.ndarray  # transitions from each episode
    spaces: Spaces  # the task's record, with what the policy needs of the data
    source: Json  # the data's name and checksums


def load(name: str, dataset: str | None = None, goals: bool = False) -> Dataset:
    """Try the task `name`, then read and check the data: its own, or the file `dataset`. For a
    script that draws its own `goals`, rewards may be missing, and no transition is terminal."""
    path = Path(dataset).expanduser() if dataset else None
    if path and not path.exists():
        raise UserError(f"{dataset} does not exist; check --dataset")
    benchmark = catalog.is_benchmark(name)
    if benchmark and not catalog.is_minari(name) and (folder := minari.find(path)):
        its_id = json.loads((folder / "metadata.json").read_text()).get("dataset_id", "its id")
        cause = f"{dataset} is Minari's, whose rewards and scores are not those of {name}"
        raise UserError(f"{cause}; give {its_id} as --env")

    where = dataset or name
    make = functools.partial(make_env, name, dataset, goals="observation" if goals else None)
    spaces = read_spaces(make)
    with keeping_random_state(), make() as env:  # a task may seed the generators
        with blame(f"cannot read {where}"), reading(where):
            arrays, whole = find_arrays(env, name, path, goals)
            last, finished = find_ends(arrays, spaces["time_limit"], smooth=benchmark)
            arrays["terminals"] &= not goals
            low, high = action_bounds(arrays["actions"], env.action_space, narrow=not benchmark)
            if not benchmark and spaces["seeding"] != "none":  # or it may be a real machine
                check_observations(env, arrays, last)
            columns, returns, lengths = transitions(arrays, last, finished, (low, high), whole)
        spaces["action_low"] = low.reshape(env.action_space.shape or ()).tolist()
        spaces["action_high"] = high.reshape(env.action_space.shape or ()).tolist()
        if goals:
            add_goals(spaces, columns["obs"])
        elif not benchmark:
            add_still_columns(spaces, columns["obs"])
        source: Json = {"name": path.name if path else name}
        source["transitions"] = content_checksum([*columns.values(), returns, lengths])
        source["sha256"] = arrays.get("metadata/sha256") or content_checksum(columns.values())
        if "metadata/regenerated" in arrays:
            source["regenerated"] = True
        if reference := extra(env, "data_reference"):
            source["reference_returns"] = reference
        if version := extra(env, "task_version"):
            source["task_version"] = version

    mean = f"{np.nanmean(returns):.1f}" if np.isfinite(returns).any() else "unknown"
    counts = f"{len(returns):,} episodes, {lengths.sum():,} transitions"
    say(f"dataset: {where} ({counts if goals else f'{counts}, mean return {mean}'})")
    return Dataset(columns, returns, lengths, spaces, source)


def find_arrays(env: gym.Env, name: str, path: Path | None, goals: bool) -> tuple[Arrays, bool]:
    """The arrays, which are ours to change, and whether the task gives whole transitions."""
    spaces = extra(env, "task_space"), env.action_space
    get_dataset = extra(env, "get_dataset")
    if not get_dataset:
        if not path:
            raise UserError(f"--env {name} names no data: {NO_DATA}")
        return read(path, *spaces, goals=goals), False
    arrays = get_dataset(str(path)) if path else get_dataset()
    if not catalog.maker(name):  # a user's task, which may keep what it gave
        notes = {key: str(arrays[key]) for key in ["metadata/sha256"] if key in arrays}
        arrays = {key: np.copy(x) for key, x in select(arrays, *spaces, goals).items()} | notes
    return arrays, "next_observations" in arrays and "episode_terminals" in arrays


def content_checksum(columns: Iterable[np.ndarray]) -> str:
    digests = [hashlib.sha256(column.data).digest() for column in columns]
    return hashlib.sha256(b"".join(digests)).hexdigest()


def add_goals(spaces: Spaces, obs: np.ndarray) -> None:
    """For a task that sets no goal: the last observation of each fifth of the data."""
    ends = np.arange(1, GOALS + 1) * len(obs) // GOALS - 1
    spaces["goal_dim"] = spaces["obs_dim"]
    spaces["goals"] = obs[ends].tolist()
    spaces["obs_std"] = obs[:: len(obs) // 100_000 + 1].std(0, dtype=float).tolist()


def add_still_columns(spaces: Spaces, obs: np.ndarray) -> None:
    """The columns that are constant or all but so, for tasks.Policy to hold."""
    low, high = obs.min(0), obs.max(0)
    still = np.flatnonzero(high - low < 0.01 + 1e-5 * np.abs(high))
    if len(still):
        spaces["still"] = dict(
            columns=still.tolist(), low=low[still].tolist(), high=high[still].tolist()
        )
