"""Tasks with goals, and what their rewards and endings would have been for another goal."""

import contextlib
import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np

from ..files import Json
from ..messages import UserError, blame
from .policy import Policy
from .wrappers import extra

__all__ = ["FlatGoal", "GoalTask", "Policy", "goal_parts"]
KEYS = ("observation", "desired_goal", "achieved_goal")
CHECKED_ROWS = 512  # of each batch, which are also worked out one by one


def goal_method(env: gym.Env, name: str) -> Any:
    """The outermost wrapper's, since that sees the rewards and goals that we see."""
    method = extra(env, name)
    return None if getattr(method, "__isabstractmethod__", False) else method


def find_fault(env: Any) -> str | None:
    parts = getattr(env.observation_space, "spaces", {})
    box = env.action_space
    if any(key not in parts or parts[key].shape is None for key in KEYS):
        return f"has no goal vectors: its observation must be a Dict of {', '.join(KEYS)}"
    if parts["achieved_goal"].shape != parts["desired_goal"].shape:
        return "has achieved and desired goals of different shapes"
    if not goal_method(env, "compute_reward"):
        return "has no compute_reward"
    if not isinstance(box, gym.spaces.Box) or np.abs([box.low, box.high]).max() > 1e30:
        return "does not have bounded, continuous actions"
    return None


def goal_parts(env: gym.Env) -> tuple[slice, slice] | None:
    """Where Gymnasium's achieved and desired goals lie in a flat observation, if it has them."""
    space = extra(env, "nested_space", extra(env, "task_space"))
    if not (isinstance(space, gym.spaces.Dict) and {"achieved_goal", "desired_goal"} <= {*space}):
        return None
    stops = np.cumsum([gym.spaces.flatdim(part) for part in space.values()]).tolist()
    places = dict(zip(space, map(slice, [0, *stops], stops), strict=True))
    return places["achieved_goal"], places["desired_goal"]


class FlatGoal(gym.Wrapper):
    """`reset` gives the task's goal, if it sets one, as info["goal"]: a whole observation, or the
    `desired_goal` in it. The latter may move, so each step gives it again under that name."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.parts = goal_parts(env)

    def reset(self, **options: Any) -> tuple[Any, Json]:
        obs, info = self.env.reset(**options)
        if self.parts:
            return obs, info | {"goal": obs[self.parts[1]]}
        try:
            flat = extra(self.env, "observation")(info["goal"]) if "goal" in info else None
        except (UserError, LookupError, TypeError, ValueError) as error:
            raise UserError("reset's info['goal'] must be a whole, finite observation") from error
        return obs, info if flat is None else info | {"goal": flat}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Json]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.parts:
            info["desired_goal"] = obs[self.parts[1]]
        return obs, reward, terminated, truncated, info


class GoalTask(gym.ObservationWrapper):
    """Its observations are finite, of the declared sizes, and ours to keep."""

    def __init__(self, env: gym.Env, name: str) -> None:
        if fault := find_fault(env):
            env.close()
            raise UserError(f"{name} {fault}; choose a goal task such as FetchReach-v4")
        super().__init__(env)
        self.name = name
        self.parts: Any = env.observation_space
        self.compute_reward = goal_method(env, "compute_reward")
        self.compute_terminated = goal_method(env, "compute_terminated") or (lambda *_: False)

    def observation(self, obs: Json) -> Json:
        obs = {key: np.array(x) if key in KEYS else copy.deepcopy(x) for key, x in obs.items()}
        for key in KEYS:
            if obs[key].size != math.prod(self.parts[key].shape):
                raise UserError(f"{self.name}'s {key} has shape {obs[key].shape}, unlike its space")
            if not np.isfinite(obs[key]).all():
                raise UserError(f"{self.name} returned NaN or infinity in its {key}")
        return obs

    def as_goals(self, rows: np.ndarray) -> np.ndarray:
        """A copy of flat rows in the shape of the task's goals, and whole numbers if those are."""
        space = self.parts["achieved_goal"]
        goals = rows.reshape(-1, *space.shape)
        return goals.copy() if space.dtype.kind == "f" else np.rint(goals).astype(space.dtype)

    def row_by_row(self, method: str, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        pairs = zip(self.as_goals(achieved), self.as_goals(goal), strict=True)
        with blame(f"the task's {method} fails for a hindsight goal, which has an empty `info`"):
            answers = [getattr(self, method)(*pair, {}) for pair in pairs]
            values = np.array(answers, float).reshape(len(goal))
        if not np.isfinite(values).all():
            raise UserError(f"the task's {method} gives NaN or infinity for a hindsight goal")
        return values

    def recompute(self, method: str, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """compute_reward or compute_terminated for each row. Many tasks mishandle a batch without
        an error, so its answer is taken only if it agrees with the first rows one by one."""
        first = self.row_by_row(method, achieved[:CHECKED_ROWS], goal[:CHECKED_ROWS])
        if len(goal) <= CHECKED_ROWS:
            return first
        with contextlib.suppress(Exception):
            answer = getattr(self, method)(self.as_goals(achieved), self.as_goals(goal), {})
            values = np.array(answer, float).reshape(len(goal))
            if np.allclose(values[:CHECKED_ROWS], first, atol=1e-6) and np.isfinite(values).all():
                return values
        rest = self.row_by_row(method, achieved[CHECKED_ROWS:], goal[CHECKED_ROWS:])
        return np.concatenate([first, rest])
