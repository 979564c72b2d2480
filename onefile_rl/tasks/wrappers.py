"""The rules by which every task is played, a user's own included."""

import math
from operator import le
from typing import Any

import gymnasium as gym
import numpy as np

from ..files import Json
from ..messages import UserError

LONGEST_EPISODE = 1_000_000  # steps, in a task that registers no time limit
TAKE_ANY_SEED = ("gymnasium", "gymnasium_robotics", "ale_py", "ogbench", __name__.split(".")[0])


def extra(env: gym.Env, name: str, default: Any = None) -> Any:
    """Something that a task may offer beyond Gymnasium's interface, as D4RL's did."""
    value = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return default if value is None else value


def count_choices(space: gym.Space) -> int:
    """0 if the actions are not discrete."""
    return int(space.n) if isinstance(space, gym.spaces.Discrete) else 0


class Rules(gym.Wrapper):
    """The task gets seeds and actions that it can take. It gives a finite float for a reward, and
    as info["success"] its latest word on the episode, which is None until it has said one. Any
    info["action_mask"] is an array of booleans."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name = name
        home = type(env.unwrapped).__module__.partition(".")[0]
        self.takes_any_seed = home in TAKE_ANY_SEED and ":" not in name
        self.action_space = env.action_space  # looked up once, not through each wrapper each step
        self.choices = count_choices(env.action_space)
        edges = [np.nan_to_num(getattr(env.action_space, edge, 0)) for edge in ("low", "high")]
        self.least, self.most = [edge.ravel().tolist() for edge in edges]
        self.longest = math.inf if env.spec and env.spec.max_episode_steps else LONGEST_EPISODE
        self.steps = 0
        self.success: float | None = None
        self.latest_mask: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[Any, Json]:
        if seed is not None:
            seed = int(seed) if self.takes_any_seed else int(seed) % 2**31  # it may be a C int
        self.steps = 0
        self.success = None
        self.latest_mask = None
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self.with_mask(info, ended=False) if self.choices else info

    def with_mask(self, info: Json, ended: bool) -> Json:
        if info.get("action_mask") is None:
            return info
        mask = np.array(info["action_mask"], bool).ravel()
        if len(mask) != self.choices:
            sizes = f"{len(mask)} entries, for {self.choices} actions"
            raise UserError(f"{self.name} gave an action_mask with {sizes}")
        if not (mask.any() or ended):
            raise UserError(f"{self.name} gave an action_mask that allows nothing, in mid-episode")
        self.latest_mask = mask if mask.any() else ~mask
        return {**info, "action_mask": self.latest_mask}

    def fit(self, action: Any) -> Any:
        space = self.action_space
        if self.choices:
            return int(action.item() if isinstance(action, np.ndarray) else action)
        if not isinstance(space, gym.spaces.Box):
            return action
        action = np.array(action).reshape(space.shape)
        values = action.ravel().tolist()  # most actions fit, which Python sees sooner than NumPy
        inside = all(map(le, self.least, values)) and all(map(le, values, self.most))
        if inside and action.dtype == space.dtype:
            return action
        if not np.isfinite(action).all():
            raise UserError("the policy gave NaN or infinity for an action: training has diverged")
        if space.dtype is not None and space.dtype.kind != "f":
            action = np.rint(action)
        # The bounds are of the space's own type, so rounding to it cannot cross one
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Json]:
        obs, reward, terminated, truncated, info = self.env.step(self.fit(action))
        reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
        if not math.isfinite(reward):
            raise UserError(f"{self.name} returned NaN or infinity in a reward")
        self.steps += 1
        if self.steps >= self.longest and not (terminated or truncated):
            raise UserError(
                f"an episode of {self.name} has not ended after {self.steps:,} steps, so it cannot "
                "be scored; register the task with max_episode_steps"
            )
        if self.choices:
            info = self.with_mask(info, terminated or truncated)
        success = info.get("success", info.get("is_success"))
        if success is not None:
            self.success = float(np.asarray(success).item())
        return obs, reward, bool(terminated), bool(truncated), {**info, "success": self.success}


class Flat(gym.ObservationWrapper):
    """A task whose observation is an array of finite numbers, which is ours to keep."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name = name
        self.data_reference: list[float] | None = None
        self.batched_from: int | None = None
        self.task_space = env.observation_space
        self.size = gym.spaces.flatdim(self.task_space)
        if not isinstance(self.task_space, gym.spaces.Box):
            self.observation_space = gym.spaces.flatten_space(self.task_space)

    def observation(self, observation: Any) -> np.ndarray:
        if not isinstance(self.task_space, gym.spaces.Box):
            observation = gym.spaces.flatten(self.task_space, observation)
        obs = np.array(observation, ndmin=1)
        if obs.size != self.size:
            shapes = f"{obs.shape}, where its space has {self.observation_space.shape}"
            raise UserError(f"{self.name} gave an observation of shape {shapes}")
        # Searching the bytes is far quicker than `all`
        if obs.dtype != np.uint8 and False in np.isfinite(np.asarray(obs, float)).tobytes():
            raise UserError(f"{self.name} returned NaN or infinity in an observation")
        return obs


class StepsAtGoal(gym.Wrapper):
    """D4RL takes an Adroit episode for a success if it has over `needed` steps at its goal."""

    def __init__(self, env: gym.Env, needed: int) -> None:
        super().__init__(env)
        self.needed = needed
        self.count = 0

    def reset(self, **options: Any) -> tuple[Any, Json]:
        self.count = 0
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, Json]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.count += bool(info["success"])
        return obs, reward, terminated, truncated, info | {"success": self.count > self.needed}
