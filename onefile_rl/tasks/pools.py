"""EnvPool's tasks, under the name envpool:Id."""

import warnings
from typing import Any

import envpool


class Pool:
    """A pool ignores the seed of `reset`, so each seed gets a pool of its own."""

    def __init__(self, name: str, copies: int, **options: Any) -> None:
        self.settings = dict(task_id=name.partition(":")[2], num_envs=copies, **options)
        self.pool = envpool.make_gymnasium(**self.settings)
        with warnings.catch_warnings(action="ignore"):  # about the precision of their bounds
            self.single_observation_space = self.pool.single_observation_space
            self.single_action_space = self.pool.single_action_space

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)

    def reset(self, seed: int) -> Any:
        self.pool.close()
        self.pool = envpool.make_gymnasium(**self.settings, seed=seed)
        return self.pool.reset()
