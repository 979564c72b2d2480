"""From a task's name to its environment, and from an episode to its score."""

import contextlib
import importlib
import math
import os
import sys
import warnings
from typing import Any, Literal

import gymnasium as gym
import h5py

from .. import task_files
from ..generators import keeping_random_state
from ..messages import UserError, blame, nearest
from .benchmarks import catalog
from .goals import FlatGoal, GoalTask
from .vectors import OneCopy, Vector
from .wrappers import Flat, Rules, StepsAtGoal, extra

GoalKind = Literal["dict", "observation"] | None
NO_SIMULATOR = "none"  # as --env
ENVPOOL = "envpool:"  # before the name of one of its tasks


def make(name: str, dataset: str | None = None, **options: Any) -> gym.Env:
    """A benchmark's task. `options` are gymnasium.make's, such as render_mode. Only a Minari set
    needs `dataset`, which is its folder if that is not in Minari's cache."""
    maker = catalog.maker(name)
    if maker is None:
        raise UserError(f"there is no task named {name}.{nearest(name, catalog.NAMES)}")
    if maker == "atari":
        return importlib.import_module(".atari", __package__).make(name, **options)
    register_tasks(name)
    module = importlib.import_module(f".benchmarks.{maker}", __package__)  # it is slow to import
    options |= {"dataset": dataset} if maker == "minari" else {}
    return module.make(name, **options)


def make_env(
    name: str,
    dataset: str | None = None,
    *,
    goals: GoalKind = None,
    copies: int | None = None,
    **options: Any,
) -> Any:
    """A benchmark's task, a Gymnasium id, or module:Id with the module in the working folder.

    Observations are flat. With `goals="dict"` they are Gymnasium's dictionary of an observation
    and two goals. With `goals="observation"`, `reset` may give one to reach as info["goal"].
    With `copies`, it is the task's batched simulator, which is for the collector.
    """
    if name == NO_SIMULATOR:
        remedy = "Train an offline method, and judge its run with tools/estimate.py"
        raise UserError(f"with --env {name} there is no simulator to play in. {remedy}")
    check_goals(name, goals)
    if catalog.maker(name) not in ("atari", "minari"):  # so that it opens, and its kind is named
        options.pop("max_frames", None)
    with keeping_random_state(), blame(f"cannot make --env {name}"):  # it may seed the generators
        if copies:
            return make_vector(name, copies, **options)
        env = make(name, dataset, **options) if catalog.maker(name) else make_own(name, **options)
        env = Rules(env, name)
        if goals == "dict":
            return GoalTask(env, name)
        if env.spec and env.spec.id.startswith("AdroitHand"):
            env = StepsAtGoal(env, needed=20 if "Pen" in env.spec.id else 25)
        flat = Flat(env, name)
        flat.batched_from = batched_from(name)
        if dataset and normalized_score(env, 0) is None:  # the task's own reference wins
            flat.data_reference = stored_reference(os.path.expanduser(dataset))
        return FlatGoal(flat) if goals else flat


def check_goals(name: str, goals: GoalKind) -> None:
    """OGBench has each world under one name with five goals, and under others with one."""
    if name in catalog.GOAL_NAMES and goals != "observation":
        remedy = f"gciql.py and hiql.py. For offline/, use {name[:-3]}-singletask-v0"
        raise UserError(f"{name} has five goals, and is for goal_conditioned/gcbc.py, {remedy}")
    if name in catalog.OGBENCH_NAMES and goals == "observation":
        remedy = f"offline/, such as iql.py and fql.py. Here, use {name.split('-singletask')[0]}-v0"
        raise UserError(f"{name} has one fixed goal, and is for the scripts in {remedy}")


def make_own(name: str, **options: Any) -> gym.Env:
    try:
        with task_files.watching(name):
            register_tasks(name)
            if batched_from(name) == 2:
                return OneCopy(make_vector(name, 1, **options))
            return gym.make(name, disable_env_checker=True, **options)
    except gym.error.UnregisteredEnv as error:
        hint = nearest(name.rpartition(":")[2], [*catalog.NAMES, *gym.registry])
        raise UserError(f"cannot make --env {name}.{hint or f' {error}'}") from error


def batched_from(name: str) -> int | None:
    """The fewest copies for which training takes the task's batched simulator, if it has one. A few
    separate copies are about as quick, and they resume exactly."""
    if catalog.maker(name) or name.startswith(ENVPOOL):
        return 2 if catalog.maker(name) in ("atari", None) else None
    spec = gym.registry.get(name.rpartition(":")[2])
    if not (spec and spec.vector_entry_point):
        return None
    return 16 if spec.entry_point else 2


def make_vector(name: str, copies: int, **options: Any) -> Vector:
    if catalog.maker(name):
        env = importlib.import_module(".atari", __package__).make_vector(name, copies, **options)
    elif name.startswith(ENVPOOL):
        env = importlib.import_module(".pools", __package__).Pool(name, copies, **options)
    else:
        env = gym.make_vec(name, copies, vectorization_mode="vector_entry_point", **options)
    return Vector(env, name)


def register_tasks(name: str) -> None:
    """Import whatever may register the task of this name."""
    warnings.filterwarnings("ignore", ".*is out of date")  # D4RL was recorded in the older versions
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if name not in gym.registry or "gymnasium_robotics" in sys.modules:
        importlib.import_module(".benchmarks.physics", __package__)  # and Gymnasium-Robotics
    if ":" in name:
        importlib.import_module(name.partition(":")[0])  # Gymnasium would reword its errors


def is_published(name: str) -> bool:
    """Whether it is a benchmark's or Gymnasium's task, on which a method runs as published."""
    register_tasks(name.rpartition(":")[2])
    makers = [spec.entry_point for spec in gym.registry.values() if name in (spec.id, spec.name)]
    is_gymnasiums = any(str(x).startswith(("gymnasium.", "gymnasium_robotics.")) for x in makers)
    return is_gymnasiums or name.startswith(ENVPOOL) or catalog.is_benchmark(name)


def stored_reference(path: str) -> list[float] | None:
    """The returns that score 0 and 100, if the file has them. The loader names any damage."""
    with contextlib.suppress(OSError, KeyError), h5py.File(path, locking=False) as file:
        low, high = (float(file[f"metadata/ref_{end}_score"][()]) for end in ("min", "max"))
        return [low, high] if high > low else None
    return None


def normalized_score(env: gym.Env, total: float, success: float | None = None) -> float | None:
    """The benchmark's own score for an episode, from 0 to about 100."""
    if extra(env, "scored_by_success"):
        return None if success is None else 100 * float(success)
    low = float(extra(env, "ref_min_score", math.nan))
    high = float(extra(env, "ref_max_score", math.nan))
    low, high = extra(env, "data_reference", (low, high))
    return 100 * (total - low) / (high - low) if high > low else None
