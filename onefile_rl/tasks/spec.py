"""What a script or a tool must know of a task, read from an environment or from data alone."""

import math
from typing import Any, Literal, NotRequired, TypedDict

import gymnasium as gym
import numpy as np

from .. import task_files
from ..files import Json
from ..hashing import versions
from ..messages import UserError
from .benchmarks import catalog
from .copies import Make
from .probe import Seeding, probe
from .wrappers import extra

ScoreKind = Literal["d4rl", "minari", "ogbench", "human", "own"]


class Spaces(TypedDict):
    """The record of a task. It is plain JSON, and a run keeps it in config.json."""

    obs_dim: int  # numbers in an observation
    obs_shape: list[int]  # as an agent gets it: one row, or a stack of frames
    obs_dtype: str
    goal_dim: int  # numbers in a goal; 0 if the policy takes none
    actions: int  # choices; 0 if an action is a Box
    action_low: Any  # the Box's bounds, as nested lists
    action_high: Any
    action_dtype: str
    time_limit: int | None
    seeding: Seeding | None  # None if there is no environment
    score_kind: ScoreKind | None  # None leaves the return, and any successes
    simulators: dict[str, str]  # the version of each library that can change what the task does
    benchmark_code: str  # a hash of our code that makes it
    # The rest comes from a dataset
    names: NotRequired[Json]  # of the observations, actions and reward, if a table gave them
    units: NotRequired[Json]  # each column's mean and std, if the agent sees it standardised
    limits: NotRequired[Json]  # the low and high to which each column is then held
    goal_columns: NotRequired[list[int]]  # where `achieved_goal` starts and stops in an observation
    goals: NotRequired[list[list[float]]]  # from the data, for a task that sets none
    obs_std: NotRequired[list[float]]  # each column's spread in the data, to judge nearness by


def from_data(obs_dim: int, low: np.ndarray, high: np.ndarray) -> Spaces:
    """For rows of numbers and actions within these bounds, with no environment."""
    return Spaces(
        obs_dim=obs_dim,
        obs_shape=[obs_dim],
        obs_dtype="float32",
        goal_dim=0,
        actions=0,
        action_low=low.tolist(),
        action_high=high.tolist(),
        action_dtype=np.result_type(low.dtype, np.float32).name,
        time_limit=None,
        seeding=None,
        score_kind=None,
        simulators={},
        benchmark_code="",
    )


def from_env(env: Any, discrete: bool = False) -> Spaces:
    """For an environment of `make_env`'s. It is taken to follow its seed."""
    name = extra(env, "name")
    if not isinstance(env.action_space, gym.spaces.Discrete if discrete else gym.spaces.Box):
        found = f"{name} has a {type(env.action_space).__name__} action space"
        raise UserError(f"{found}; choose a {'discrete' if discrete else 'continuous (Box)'} task")
    action: Any = env.action_space
    parts = getattr(env.observation_space, "spaces", {"observation": env.observation_space})
    obs = parts["observation"]
    bounds = np.zeros((2, 0), np.float32) if discrete else (action.low, action.high)
    spaces = from_data(math.prod(obs.shape), *bounds)
    if discrete:
        spaces["actions"] = int(action.n)
    if discrete and obs.dtype == np.uint8:  # frames
        spaces.update({"obs_shape": list(obs.shape), "obs_dtype": "uint8"})
    if "desired_goal" in parts:
        spaces["goal_dim"] = math.prod(parts["desired_goal"].shape)
    spaces["time_limit"] = env.spec and env.spec.max_episode_steps
    spaces["seeding"] = "seed"
    spaces["score_kind"] = score_kind(env)
    spaces["simulators"] = versions(*simulators(env))
    spaces["benchmark_code"] = catalog.fingerprint(name)
    return spaces


def score_kind(env: gym.Env) -> ScoreKind | None:
    if extra(env, "data_reference"):
        return "own"
    has_own = extra(env, "scored_by_success") or extra(env, "ref_max_score") is not None
    return extra(env, "score_kind", "own" if has_own else None)


def simulators(env: gym.Env) -> list[str]:
    home = type(env.unwrapped).__module__
    if home.startswith("ale_py"):
        return ["gymnasium", "ale-py"]
    if home.startswith(("gymnasium.envs.classic_control", "gymnasium.envs.box2d")):
        return ["gymnasium"]
    if home.startswith(("gymnasium", str(__package__))):
        return ["gymnasium", "gymnasium-robotics", "mujoco"]
    return ["gymnasium", "gymnasium-robotics", "mujoco", "ogbench"]


def read_spaces(make: Make) -> Spaces:
    """The record of the task that `make` opens. A broken task fails here, and not in mid-run."""
    with make() as env:
        spaces = from_env(env)
    name = extra(env, "name")
    if not catalog.is_benchmark(name):
        before = set(task_files.opened[name])
        with task_files.watching(name):
            spaces["seeding"] = probe(make)
        if spaces["seeding"] == "none":  # its episodes may open other files each time
            task_files.opened[name] = before
    return spaces


def action_bounds(spaces: Spaces) -> np.ndarray:
    """The lowest action and the highest, as floats that are at least as fine as the task's."""
    return np.array([spaces["action_low"], spaces["action_high"]], spaces.get("action_dtype", "f"))
