"""Episodes on which to try a policy that has no task, because it learned from logs alone."""

from typing import Any

import gymnasium as gym
import numpy as np

from onefile_rl import tasks


class MadeUpTask(gym.Env):
    """Draws each observation afresh around the data, from the task's record. It pays nothing."""

    def __init__(self, spaces: tasks.Spaces) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, spaces["obs_shape"], np.float64)
        self.choices = spaces["actions"]
        self.masked = spaces.get("masked", False)
        if self.choices:
            self.action_space = gym.spaces.Discrete(self.choices)
        else:
            self.action_space = gym.spaces.Box(*tasks.action_bounds(spaces))
        self.time_limit = spaces["time_limit"] or 100  # nothing else would end an episode
        self.middle: Any = 0.0
        self.spread: Any = 1.0
        if units := spaces.get("units"):
            self.middle = np.array(units["mean"])
            self.spread = np.array(units["std"])
        elif limits := spaces.get("limits"):
            low = np.array(limits["low"])
            high = np.array(limits["high"])
            self.middle = (low + high) / 2
            self.spread = (high - low) / 4

    def draw(self) -> np.ndarray:
        return self.middle + self.spread * self.np_random.normal(size=self.observation_space.shape)

    def info(self) -> dict[str, Any]:
        if not self.masked:
            return {"success": None}
        return {"success": None, "action_mask": self.np_random.permutation(self.choices) % 2 == 0}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), self.info()

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.draw(), 0.0, False, self.steps == self.time_limit, self.info()
