"""A task's data, as the transitions that a script learns from."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from ..files import Json
from ..generators import keeping_random_state
from ..messages import UserError, blame, say
from ..readers import choices, minari
from ..readers.arrays import NO_DATA, Arrays, read, reading, select
from ..readers.episodes import find_ends, forget_resets
from ..readers.transitions import action_bounds, transitions
from ..readers.units import Columns, limits, mean_and_std, standardize
from ..tasks import Spaces, make_env, read_spaces
from ..tasks.benchmarks import catalog
from ..tasks.copies import Make
from ..tasks.environments import NO_SIMULATOR
from ..tasks.goals import goal_parts
from ..tasks.spec import Kind, check_kind, from_data
from ..tasks.wrappers import extra
from . import logs
from .matching import check_against_task

Units = Literal["auto", "standard", "raw"]  # auto is raw on a benchmark, as published
Share = Annotated[float, "[0, 1)"]
GOALS = 5  # that are taken from the data, for a task that sets none


class Dataset(NamedTuple):
    # In time order: obs, action, reward, next_obs, next_action, terminal. Actions are in [-1, 1],
    # or are choices counted from 0, which come with mask, next_mask and any logged probability.
    columns: dict[str, np.ndarray]
    returns: np.ndarray  # of each episode; NaN if it is unfinished
    lengths: np.ndarray  # transitions from each episode
    spaces: Spaces  # the task's record, with what the policy needs of the data
    source: Json  # the data's name and checksums


def load(
    name: str,
    dataset: str | None = None,
    goals: bool = False,
    units: Units = "raw",
    like: Spaces | None = None,
    reserve: float | None = 0,
    discrete: bool = False,
) -> Dataset:
    """Try the task `name`, then read and check the data: its own, or the file `dataset`. For a
    script that draws its own `goals`, rewards may be missing, and no transition is terminal.
    `like` is the record of a run whose weights expect observations in its own `units`.
    The share `reserve` of the episodes is left out, for tools/estimate.py to judge a policy by."""
    path = Path(dataset).expanduser() if dataset else None
    if path and not path.exists():
        raise UserError(f"{dataset} does not exist; check --dataset")
    benchmark = catalog.is_benchmark(name)
    if benchmark and not catalog.is_minari(name) and (folder := minari.find(path)):
        its_id = json.loads((folder / "metadata.json").read_text()).get("dataset_id", "its id")
        cause = f"{dataset} is Minari's, whose rewards and scores are not those of {name}"
        raise UserError(f"{cause}; give {its_id} as --env")

    where = dataset or name
    make, spaces = find_task(name, path, goals, discrete)
    like = like if like and like["obs_dim"] == spaces["obs_dim"] else None
    if units == "auto":
        units = "standard" if ("units" in like if like else not benchmark) else "raw"
    with keeping_random_state(), make() as env:  # a task may seed the generators
        with blame(f"cannot read {where}"), reading(where):
            arrays, whole = find_arrays(env, name, path, goals=goals, centred=units == "standard")
            last, finished = find_ends(arrays, spaces["time_limit"], smooth=benchmark)
            arrays["terminals"] &= not goals
            if discrete:
                bounds: Any = number_choices(arrays, spaces)
            else:
                bounds = action_bounds(arrays["actions"], env.action_space, narrow=not benchmark)
            if spaces["seeding"] and not benchmark:
                # A logged action may be forbidden where another episode has led
                only_starts = spaces["seeding"] == "none" or "masked" in spaces
                check_against_task(env, arrays, last, only_starts)
            if not benchmark:
                forget_resets(arrays, last)
            whole |= not (benchmark or goals)  # or a reward at an episode's end would be lost
            columns, returns, lengths = transitions(arrays, last, finished, bounds, whole)
        if not discrete:
            spaces["action_low"] = bounds[0].reshape(env.action_space.shape or ()).tolist()
            spaces["action_high"] = bounds[1].reshape(env.action_space.shape or ()).tolist()
        origin = arrays.get("metadata/origin", 0.0)
        if goals:
            add_goals(spaces, columns, origin, env)
        if units == "standard":
            spaces["units"] = standardize(columns, origin, like and like.get("units"))
        if not benchmark or "goal_columns" in spaces:
            spaces["limits"] = limits(columns)
        source: Json = {"name": path.name if path else name}
        source["sha256"] = arrays.get("metadata/sha256") or content_checksum(columns.values())
        if "metadata/regenerated" in arrays:
            source["regenerated"] = True
        if reference := extra(env, "data_reference"):
            source["reference_returns"] = reference
        if version := extra(env, "task_version"):
            source["task_version"] = version

    mean = f"{np.nanmean(returns):.1f}" if np.isfinite(returns).any() else "unknown"
    episodes = (np.isfinite(returns) | (lengths > 1)).sum()  # a stray row is no episode
    counts = f"{episodes:,} episodes, {lengths.sum():,} transitions"
    say(f"dataset: {where} ({counts if goals else f'{counts}, mean return {mean}'})")

    if reserve is None:
        reserve = 0 if spaces["seeding"] else logs.RESERVE
    if reserve:
        source["reserve"] = reserve
        lengths, returns = logs.stretches(lengths, returns, columns["reward"])
        kept = ~logs.reserved(len(lengths), reserve)
        columns = {key: column[kept.repeat(lengths)] for key, column in columns.items()}
        say(f"reserved: {lengths[~kept].sum():,} of those transitions, to judge the policy by")
        returns, lengths = returns[kept], lengths[kept]
    source["transitions"] = content_checksum([*columns.values(), returns, lengths])
    return Dataset(columns, returns, lengths, spaces, source)


def number_choices(arrays: Arrays, spaces: Spaces) -> int:
    """Count the actions from 0, in the task's order, and return how many there are."""
    known = spaces.get("choices", list(range(spaces["actions"])))
    actions = arrays["actions"]
    if labels := arrays.get("metadata/action_labels"):
        actions = choices.count_from_zero(actions, list(range(len(labels))))
        if labels != known and (isinstance(labels[0], str) or "action_masks" in arrays):
            remedy = "Give --env none, or write each of the task's numbers in the table"
            raise ValueError(f"its actions are labels such as {labels[0]!r}. {remedy}")
        if labels != known:
            actions = choices.count_from_zero(np.array(labels)[actions], known)
    else:
        actions = choices.count_from_zero(actions, known)
    arrays["actions"] = actions
    choices.check(arrays)
    if "action_masks" in arrays:
        spaces["masked"] = True
    return len(known)


def find_task(name: str, path: Path | None, goals: bool, discrete: bool) -> tuple[Make, Spaces]:
    """How to open the task, and its record. Without a simulator, both come from the file."""
    kind: Kind = "discrete" if discrete else "continuous"
    if name != NO_SIMULATOR:
        dataset = str(path) if path else None
        make = functools.partial(make_env, name, dataset, goals="observation" if goals else None)
        return make, read_spaces(make, kind, "offline")
    if not path:
        raise UserError(f"--env {name} needs --dataset FILE")
    if minari.find(path):
        raise UserError(f"{path} is a Minari dataset, which has its own task; give its id as --env")
    with reading(path):
        task: Any = logs.Logged(path, discrete)
    check_kind(str(path), task, kind, "offline")
    spaces = from_data(task.task_space.shape[0], task.action_space)
    if discrete and task.choices != list(range(spaces["actions"])):
        spaces["choices"] = task.choices
    if task.names:
        spaces["names"] = task.names
    return lambda: task, spaces


def find_arrays(env: gym.Env, name: str, path: Path | None, **options: bool) -> tuple[Arrays, bool]:
    """The arrays, which are ours to change, and whether the task gives whole transitions."""
    obs, action = extra(env, "task_space"), env.action_space
    get_dataset = extra(env, "get_dataset")
    if not get_dataset:
        if not path:
            raise UserError(f"--env {name} names no data: {NO_DATA}")
        return read(path, obs, action, None, **options), False
    arrays = get_dataset(str(path)) if path else get_dataset()
    if not catalog.maker(name):  # a user's task, which may keep what it gave
        notes = {key: str(arrays[key]) for key in ["metadata/sha256"] if key in arrays}
        selected = select(arrays, obs, action, **options)
        arrays = {key: np.copy(x) for key, x in selected.items()} | notes
    return arrays, "next_observations" in arrays and "episode_terminals" in arrays


def content_checksum(columns: Iterable[np.ndarray]) -> str:
    digests = [hashlib.sha256(column.data).digest() for column in columns]
    return hashlib.sha256(b"".join(digests)).hexdigest()


def add_goals(spaces: Spaces, columns: Columns, origin: np.ndarray | float, env: gym.Env) -> None:
    """A goal is an observation, or its `achieved_goal` if the task has one. For a task that sets no
    goal, they are the last observation of each fifth of the data."""
    obs = columns["obs"]
    achieved = slice(0, spaces["obs_dim"])
    if parts := goal_parts(env):
        achieved, desired = parts
        spaces["goal_columns"] = [achieved.start, achieved.stop]
        obs[:, desired] = columns["next_obs"][:, desired] = 0  # the recorder's goals are not ours
    ends = np.arange(1, GOALS + 1) * len(obs) // GOALS - 1
    spaces["goal_dim"] = achieved.stop - achieved.start
    spaces["goals"] = (origin + obs[ends].astype(float))[:, achieved].tolist()
    spaces["obs_std"] = mean_and_std(obs[:: len(obs) // 100_000 + 1])[1].tolist()
