"""What D4RL's tasks share, and those of them that are Gymnasium's with a few changes."""

from collections import ChainMap
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco.ant_v4 import AntEnv
from gymnasium.envs.registration import EnvSpec

from ...files import Json
from ...messages import UserError
from ...readers import arrays, download
from ...readers.checksums import D4RL_FILES, SHA256
from . import catalog, physics


def facts_of(name: str) -> ChainMap[str, Any]:
    return ChainMap(*[catalog.FACTS["d4rl"].get(key, {}) for key in catalog.preset_names(name)])


def make(name: str, **options: Any) -> gym.Env:
    facts = facts_of(name)
    options = {"max_episode_steps": facts["horizon"], "disable_env_checker": True} | options
    if "class" in facts:  # it needs no entry in Gymnasium's registry
        return gym.make(EnvSpec(name, f"{__package__}.{facts['class']}"), name=name, **options)
    env: Any = gym.make(facts["stock"], **options)
    physics.restore_contacts(env.unwrapped.model)
    if name.startswith(catalog.ADROIT):
        return Adroit(env, name)
    physics.restore_walker(env.unwrapped.model, facts.get("mass"))
    return Stock(env, name)


class D4RLTask:
    """D4RL's additions to an environment. A benchmark mixes this in."""

    score_kind = "d4rl"
    observation_space: Any
    action_space: Any

    def __init__(self, name: str) -> None:
        self.name = name
        self.facts = facts_of(name)
        self.ref_min_score, self.ref_max_score = self.facts["references"]

    def get_dataset(self, path: str | Path | None = None) -> arrays.Arrays:
        """The task's own data, downloaded if need be, or that of `path`: a file, or a folder that
        holds D4RL's."""
        official = D4RL_FILES.get(self.name, "")
        if not (path or official):
            raise UserError(f"--env {self.name} names no data: {arrays.NO_DATA}")
        checksum = None if path else SHA256.get(self.name)
        path = Path(path).expanduser() if path else download.fetch("D4RL", official, checksum)
        if (path / Path(official).name).exists():
            path /= Path(official).name
        with arrays.reading(path):
            data = arrays.read(path, self.observation_space, self.action_space, checksum)
            self.mend(data, path)
        return data

    def mend(self, data: arrays.Arrays, path: Path) -> None:
        """Iron out the quirks of the benchmark's files, in place."""


class Stock(D4RLTask, gym.Wrapper):
    def __init__(self, env: gym.Env, name: str) -> None:
        D4RLTask.__init__(self, name)
        gym.Wrapper.__init__(self, env)


class Adroit(Stock):
    """A robot hand turns a pen, opens a door, drives a nail or moves a ball. Under D4RL's rules a
    dropped pen ends the episode, and the hand's distance from the object costs 0.1, where
    Gymnasium-Robotics' -v1 tasks pay 0.1 for it."""

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Json]:
        obs, reward, _, truncated, info = self.env.step(action)
        if self.name.startswith("pen"):
            return obs, float(reward), bool(obs[26] < 0.075), truncated, info
        reach = {"door": obs[35:38], "hammer": obs[33:36] - obs[36:39], "relocate": obs[30:33]}
        distance = float(np.linalg.norm(reach[self.name.split("-")[0]]))
        return obs, float(reward) - 0.2 * distance, False, truncated, info


class Ant(D4RLTask, AntEnv):
    """Gymnasium's Ant-v4, with the masses and the observation that it had then."""

    task_version = 1

    def __init__(self, name: str, **options: Any) -> None:
        D4RLTask.__init__(self, name)
        AntEnv.__init__(self, **options)
        gym.utils.EzPickle.__init__(self, name, **options)
        physics.restore(self)
        physics.restore_ant(self.model)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)

    def _get_obs(self) -> np.ndarray:
        """D4RL's simulator left the contact forces at zero, and so charged no contact cost."""
        return np.concatenate([super()._get_obs(), np.zeros(84)])
