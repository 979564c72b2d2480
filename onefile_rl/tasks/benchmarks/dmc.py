"""The DeepMind Control Suite (Tassa et al., arXiv 1801.00690), from states, with no repeats."""

import math
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from ...files import Json
from ...messages import UserError, nearest
from .catalog import control_task


def make(name: str, render_mode: str | None = None) -> gym.Env:
    try:
        with warnings.catch_warnings(action="ignore"):  # that there is no display
            from dm_control import suite
    except ModuleNotFoundError as error:
        raise UserError(f'{name} needs dm_control: pip install -e ".[dmc]"') from error
    domain, task = control_task(name) or ("", "")
    if (domain, task) not in suite.ALL_TASKS:
        names = ["-".join(each) for each in suite.ALL_TASKS]
        raise UserError(f"DeepMind Control has no task {name}.{nearest(f'{domain}-{task}', names)}")
    return Control(suite.load(domain, task), name, render_mode)


class Control(gym.Env):
    """An observation is the task's parts, in the suite's own order."""

    def __init__(self, env: Any, name: str, render_mode: str | None) -> None:
        self.env = env
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / env.control_timestep()}
        size = sum(math.prod(part.shape) for part in env.observation_spec().values())
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        action = env.action_spec()
        low, high = (np.float32(action.minimum), np.float32(action.maximum))
        self.action_space = gym.spaces.Box(low, high, action.shape)

    def flat(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate(list(observation.values()), axis=None)

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[Any, Json]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        return self.flat(self.env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, Json]:
        step = self.env.step(action)
        terminated = step.last() and step.discount == 0  # nearly every end is the time limit
        return self.flat(step.observation), step.reward, terminated, step.last() > terminated, {}

    def render(self) -> Any:
        return self.env.physics.render(height=480, width=480, camera_id=0)

    def close(self) -> None:
        self.env.close()
