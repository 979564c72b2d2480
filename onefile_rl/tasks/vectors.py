"""A Gymnasium vector environment under one set of rules, whichever way it resets its copies.

Arrays stay of the simulator's own kind: NumPy's, or tensors on its device.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from ..files import Json
from ..messages import UserError
from .wrappers import count_choices


class Outcome(NamedTuple):
    """One step, with an entry for each copy."""

    next_obs: Any  # at an episode's end, its real last observation
    reward: Any
    terminated: Any
    ended: Any
    real: Any  # false where the step is no transition
    success: Any  # None if the task says nothing of it
    next_mask: Any
    lost_life: Any


def as_numpy(x: Any) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)


class Vector:
    """After `reset` and each `step`, `obs` and `mask` are what the next actions are to go by."""

    def __init__(self, env: Any, name: str) -> None:
        if "autoreset_mode" not in env.metadata:  # a wrong guess would give false transitions
            remedy = "set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode"
            raise UserError(f"{name} does not say when it resets its copies; {remedy}")
        self.env = env
        self.name = name
        self.mode = AutoresetMode(env.metadata["autoreset_mode"])
        self.copies = env.num_envs
        self.choices = count_choices(env.single_action_space)
        self.xp: Any = np
        self.device: Any = "cpu"

    def array(self, x: Any, dtype: str | None = None) -> Any:
        """A copy that is ours to keep, of the simulator's kind and on its device."""
        x = x.detach() if isinstance(x, Tensor) and self.xp is torch else as_numpy(x)
        kind = dtype and getattr(self.xp, dtype)
        return self.xp.asarray(x, dtype=kind, device=self.device, copy=True)

    def rows(self, space: gym.Space, obs: Any) -> Any:
        """gymnasium.spaces.flatten, for a batch."""
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            keys = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
            return self.xp.hstack([self.rows(space[key], obs[key]) for key in keys])  # type: ignore[index]
        if isinstance(space, gym.spaces.Box):
            rows = self.array(obs)
            return rows.reshape(len(rows), -1)
        return self.array([gym.spaces.flatten(space, row) for row in as_numpy(obs)])

    def mask_in(self, info: Json) -> Any:
        if not self.choices or info.get("action_mask") is None:
            return self.all_allowed
        mask = self.array(info["action_mask"], "bool")
        return mask | ~mask.any(1)[:, None]  # an episode's last state may allow nothing

    def see(self, obs: Any, info: Json) -> None:
        self.obs = self.rows(self.env.single_observation_space, obs)
        self.mask = self.mask_in(info)
        self.lives = self.array(info["lives"]) if "lives" in info else None
        if self.obs.dtype != self.xp.uint8 and not self.xp.isfinite(self.obs).all():
            raise UserError(f"{self.name} returned NaN or infinity in an observation")

    def reset(self, seed: int) -> None:
        obs, info = self.env.reset(
            seed=seed % (2**31 - self.copies)
        )  # each copy may add its number
        part = next(iter(obs.values())) if isinstance(obs, dict) else obs
        if isinstance(part, Tensor):
            self.xp, self.device = torch, part.device
        self.all_allowed = self.array(np.ones((self.copies, self.choices)), "bool")
        self.nowhere = self.resetting = self.array(np.zeros(self.copies), "bool")
        space = self.env.single_action_space
        self.bounds = [] if self.choices else [self.array(space.low), self.array(space.high)]
        self.gives_masks = info.get("action_mask") is not None
        self.see(obs, info)

    def fit(self, actions: Any) -> Any:
        space = self.env.single_action_space
        actions = self.array(actions).reshape(self.copies, *space.shape)
        if not self.choices:
            if not self.xp.isfinite(actions).all():
                raise UserError("the policy gave NaN or infinity for an action: it has diverged")
            actions = (actions if space.dtype.kind == "f" else actions.round()).clip(*self.bounds)
        return self.array(actions, space.dtype.name)

    def step(self, actions: Any) -> Outcome:
        before, allowed, lives = self.obs, self.mask, self.lives
        obs, reward, terminated, truncated, info = self.env.step(self.fit(actions))
        self.see(obs, info)
        reward = self.array(reward).reshape(self.copies)
        if not self.xp.isfinite(reward).all():
            raise UserError(f"{self.name} returned NaN or infinity in a reward")
        terminated = self.array(terminated, "bool").reshape(self.copies)
        ended = terminated | self.array(truncated, "bool").reshape(self.copies)
        lost_life = self.nowhere if lives is None else self.lives < lives
        next_obs, next_mask, real = self.obs, self.mask, ~self.resetting

        if self.mode == AutoresetMode.NEXT_STEP:  # which spends the step after an end on the reset
            if (self.resetting & (ended | (reward != 0))).any():
                cause = "says that it spends a step on each reset, but that step paid or ended"
                raise UserError(f"{self.name} {cause}; check its metadata['autoreset_mode']")
            self.resetting = ended
        elif ended.any() and self.mode == AutoresetMode.DISABLED:
            self.see(*self.env.reset(options={"reset_mask": ended}))
            self.mask = self.xp.where(ended[:, None], self.mask, next_mask)
        elif ended.any():
            last = self.last_observations(info, ended)
            if last is None:  # so a time limit's step has no known end, and its start stands in
                last, real = before, terminated | ~ended
            next_obs = self.xp.where(ended[:, None], last, self.obs)
            if isinstance(info.get("final_info"), dict):
                info = info["final_info"]
                allowed = self.mask_in(info)
            next_mask = self.xp.where(ended[:, None], allowed, self.mask)  # or the earlier one
        success = info.get("success", info.get("is_success"))
        return Outcome(next_obs, reward, terminated, ended, real, success, next_mask, lost_life)

    def last_observations(self, info: Json, ended: Any) -> Any:
        space = self.env.single_observation_space
        last: Any = info.get("final_obs", info.get("final_observation"))
        if getattr(last, "dtype", None) != np.dtype(object):
            return None if last is None else self.rows(space, last)
        rows = self.array(self.obs)
        for k in np.flatnonzero(as_numpy(ended)):  # Gymnasium gives each copy's apart
            rows[k] = self.array(gym.spaces.flatten(space, last[k]))
        return rows


class OneCopy(gym.Env):
    """A vector environment of one copy, as an ordinary task. Evaluation plays this, and so does a
    script that takes no batches."""

    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        self.observation_space = gym.spaces.flatten_space(vector.env.single_observation_space)
        self.action_space = vector.env.single_action_space
        self.metadata = vector.env.metadata
        self.render_mode = getattr(vector.env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[Any, Json]:
        super().reset(seed=seed)
        self.vector.reset(int(self.np_random.integers(2**31)))  # so this generator decides all
        return as_numpy(self.vector.obs)[0], self.info(self.vector.mask)

    def info(self, mask: Any) -> Json:
        return {"action_mask": as_numpy(mask)[0]} if self.vector.gives_masks else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Json]:
        step = self.vector.step(np.asarray(action)[None])
        info = self.info(step.next_mask)
        if step.success is not None:
            info["success"] = as_numpy(step.success)[0]
        terminated, ended = bool(step.terminated), bool(step.ended)
        reward = float(step.reward[0])
        return as_numpy(step.next_obs)[0], reward, terminated, ended and not terminated, info

    def render(self) -> Any:
        return as_numpy(self.vector.env.render()[0])

    def close(self) -> None:
        self.vector.env.close()
