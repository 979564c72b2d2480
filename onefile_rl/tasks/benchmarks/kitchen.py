"""D4RL's Kitchen: a Franka arm has four tasks to do, each of which pays 1, once.

The observation is the arm's 9 joint positions and the objects' 21, all noisy, and then a constant
goal of 30. Gymnasium-Robotics' kitchen has D4RL's physics and controller, but another observation
and less noise.
"""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium_robotics.envs.franka_kitchen.franka_env import FrankaRobot
from gymnasium_robotics.envs.franka_kitchen.kitchen_env import OBS_ELEMENT_GOALS as GOALS
from gymnasium_robotics.envs.franka_kitchen.kitchen_env import OBS_ELEMENT_INDICES as JOINTS

from ...files import Json
from . import d4rl, physics

TOLERANCE = 0.3  # a task is done within this distance of its goal
MODEL = "../assets/kitchen_franka/kitchen_assets/kitchen_env_model.xml"

# A model takes 64 MB and half a second to load, and a run makes many kitchens. No step changes it.
models: dict[tuple[int, int], mujoco.MjModel] = {}  # by frame size


class Kitchen(d4rl.D4RLTask, FrankaRobot, gym.utils.EzPickle):
    task_version = 1

    def __init__(self, name: str, **options: Any) -> None:
        gym.utils.EzPickle.__init__(self, name, **options)
        d4rl.D4RLTask.__init__(self, name)
        # The noise also moves the arm, whose target is its last noisy position plus the action.
        FrankaRobot.__init__(self, MODEL, robot_noise_ratio=0.1, **options)
        self.tasks = self.facts["tasks"]
        self.noise = np.array(self.facts["noise"])
        self.init_qpos = np.array(self.facts["start"])
        self.init_qvel = np.zeros(self.model.nv)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (60,), np.float64)
        self.goal = np.zeros(30)
        for task in self.tasks:
            self.goal[JOINTS[task]] = GOALS[task]
        self.done_now: set[str] = set()
        self.paid: set[str] = set()

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        frame = (self.width, self.height)
        if frame not in models:
            models[frame], _ = super()._initialize_simulation()
            physics.restore_contacts(models[frame])
        return models[frame], mujoco.MjData(models[frame])

    def _get_obs(self) -> np.ndarray:
        arm = super()._get_obs()[:9]
        objects = self.data.qpos[9:] + self.np_random.uniform(-self.noise, self.noise)
        return np.concatenate([arm, objects, self.goal])

    def tasks_done(self, obs: np.ndarray) -> set[str]:
        error = obs[:30] - self.goal
        return {task for task in self.tasks if np.linalg.norm(error[JOINTS[task]]) < TOLERANCE}

    def reset_model(self) -> np.ndarray:
        obs = super().reset_model()
        self.done_now = self.tasks_done(obs)
        self.paid = set()
        return obs

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Json]:
        # D4RL's files pay, at every row, the number of tasks done in s, and go on after the fourth
        info: Json = {"dataset_reward": float(len(self.done_now)), "dataset_terminal": False}
        obs, *_ = super().step(action)
        self.done_now = self.tasks_done(obs)
        reward = float(len(self.done_now - self.paid))
        self.paid |= self.done_now
        info["episode_task_completions"] = sorted(self.paid)
        return obs, reward, len(self.paid) == len(self.tasks), False, info
