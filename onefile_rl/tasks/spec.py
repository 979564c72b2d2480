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
from .probe import Seeding, probe, trial
from .wrappers import Flat, count_choices, extra

ScoreKind = Literal["d4rl", "minari", "ogbench", "human", "own"]
Kind = Literal["continuous", "discrete", "atari"]  # of task that a script is for
Family = Literal["online", "offline"]
COUNTERPARTS = {
    "online": {
        "continuous": "online/ppo_continuous.py or sac_continuous.py",
        "discrete": "online/ppo_discrete.py, dqn.py or pqn.py",
        "atari": "atari/ppo_atari.py or dqn_atari.py",
    },
    "offline": {
        "continuous": "offline/autobrac.py, cql.py or bc.py",
        "discrete": "offline/cql_discrete.py or bc_discrete.py",
        "atari": "atari/cql_atari.py or bc_atari.py",
    },
}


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
    choices: NotRequired[list[Any]]  # the actions' own numbers or labels, unless they are 0, 1, 2…
    masked: NotRequired[bool]  # whether the task or the data says which actions are allowed
    batched_from: NotRequired[int]  # the fewest copies that are stepped by one batched simulator
    # The rest comes from a dataset
    names: NotRequired[Json]  # of the observations, actions and reward, if a table gave them
    units: NotRequired[Json]  # each column's mean and std, if the agent sees it standardised
    limits: NotRequired[Json]  # the low and high to which each column is then held
    goal_columns: NotRequired[list[int]]  # where `achieved_goal` starts and stops in an observation
    goals: NotRequired[list[list[float]]]  # from the data, for a task that sets none
    obs_std: NotRequired[list[float]]  # each column's spread in the data, to judge nearness by


def from_data(obs_dim: int, action: Any) -> Spaces:
    """For rows of numbers and this space of actions, with no environment."""
    low, high = np.zeros((2, 0), np.float32) if count_choices(action) else (action.low, action.high)
    return Spaces(
        obs_dim=obs_dim,
        obs_shape=[obs_dim],
        obs_dtype="float32",
        goal_dim=0,
        actions=count_choices(action),
        action_low=low.tolist(),
        action_high=high.tolist(),
        action_dtype=np.result_type(low.dtype, np.float32).name,
        time_limit=None,
        seeding=None,
        score_kind=None,
        simulators={},
        benchmark_code="",
    )


def check_kind(name: str, env: gym.Env, kind: Kind, family: Family) -> None:
    """Refuse actions of another kind than the script's, and name the scripts that take them."""
    action = env.action_space
    has_frames = env.has_wrapper_attr("noop_max")
    if not isinstance(action, gym.spaces.Discrete | gym.spaces.Box):
        cause = f"{name} has a {type(action).__name__} action space"
        raise UserError(f"{cause}; the scripts take a Box or a Discrete one")
    found = "discrete" if count_choices(action) else "continuous"
    found = "atari" if has_frames else found
    if found != kind:
        what = "is an Atari game" if has_frames else f"has {found} actions"
        other = COUNTERPARTS[family][found]
        raise UserError(f"{name} {what}, which this script does not take; use {other}")


def from_env(env: Any, kind: Kind = "continuous", family: Family = "online") -> Spaces:
    """For an environment of `make_env`'s. It is taken to follow its seed."""
    name = extra(env, "name")
    action: Any = env.action_space
    check_kind(name, env, kind, family)
    parts = getattr(env.observation_space, "spaces", {"observation": env.observation_space})
    obs = parts["observation"]
    spaces = from_data(math.prod(obs.shape), action)
    if kind == "discrete" and action.start:
        spaces["choices"] = (action.start + np.arange(action.n)).tolist()
    if kind == "atari":
        spaces.update({"obs_shape": list(obs.shape), "obs_dtype": "uint8"})
    if isinstance(env, Flat) and env.batched_from:  # a batch would lack any wrapper of the script's
        spaces["batched_from"] = env.batched_from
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
    if home.endswith(".dmc"):
        return ["gymnasium", "dm_control", "mujoco"]
    if extra(env, "name").startswith("envpool:"):
        return ["gymnasium", "envpool"]
    if home.startswith(("gymnasium.envs.classic_control", "gymnasium.envs.box2d")):
        return ["gymnasium"]
    if home.startswith(("gymnasium", str(__package__))):
        return ["gymnasium", "gymnasium-robotics", "mujoco"]
    return ["gymnasium", "gymnasium-robotics", "mujoco", "ogbench"]


def read_spaces(make: Make, kind: Kind = "continuous", family: Family = "online") -> Spaces:
    """The record of the task that `make` opens. A broken task fails here, and not in mid-run."""
    with make() as env:
        spaces = from_env(env, kind, family)
    name = extra(env, "name")
    if not catalog.is_benchmark(name):
        before = set(task_files.opened[name])
        with task_files.watching(name):
            spaces["seeding"] = probe(make)
            if kind == "discrete" and gives_masks(make):
                spaces["masked"] = True
        if spaces["seeding"] == "none":  # its episodes may open other files each time
            task_files.opened[name] = before
    return spaces


def gives_masks(make: Make) -> bool:
    with make() as env:
        trial(env, 1)
        mask = extra(env, "latest_mask")
    return mask is not None


def action_bounds(spaces: Spaces) -> np.ndarray:
    """The lowest action and the highest, as floats that are at least as fine as the task's."""
    return np.array([spaces["action_low"], spaces["action_high"]], spaces.get("action_dtype", "f"))
