"""A trained HER actor as a frozen controller: give it a state and a goal, and it returns an action.

This is the bottom level of a hierarchy such as HiDe (Christen et al., IEEE RA-L 2021).
her_ddpg.py trains one. The actor needs only PyTorch and NumPy, so this file can be copied alone.

    actor = HERActor.load("actor.pt", env.action_space.low, env.action_space.high)
    action = actor.get_action(obs["observation"], subgoal)

    python goal_conditioned/her_actor.py --checkpoint RUN/actor.pt --env FetchReach-v4
"""

import contextlib
import io
import os
import random
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

LONGEST_EPISODE = 1_000_000  # steps, in a task that registers no time limit


def unwrap(saved: Any) -> Mapping[str, Tensor]:
    """The actor's state, from itself, from {"infer_net": state}, or from HiDe's nesting of that."""
    for key in ("layer_0_actor", "infer_net"):
        saved = saved.get(key, saved) if isinstance(saved, Mapping) else saved
    layers = [f"linear{k}.{part}" for k in (1, 2, 3, 4) for part in ("weight", "bias")]
    for name in [*layers, "obs_mean", "obs_std", "goal_mean", "goal_std"]:
        if not isinstance(saved, Mapping) or not isinstance(saved.get(name), Tensor):
            raise ValueError(f"it is no HER actor: it has no {name}")
        divides_by_zero = name.endswith("std") and (saved[name] <= 0).any()
        if divides_by_zero or not saved[name].isfinite().all():
            raise ValueError(f"its {name} would make the actions NaN")
    return saved


class HERActor(nn.Module):
    """Takes its sizes from the weights. The file holds no action bounds, so they are arguments.
    The clips are the file's, or else 200 and 5."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        action_low: ArrayLike = -1.0,
        action_high: ArrayLike = 1.0,
        clip_raw: float | None = None,
        clip_normalized: float | None = None,
    ) -> None:
        super().__init__()
        state = unwrap(saved)
        self.obs_dim = state["obs_mean"].numel()
        self.goal_dim = state["goal_mean"].numel()
        *widths, self.action_dim = (state[f"linear{k}.bias"].numel() for k in (1, 2, 3, 4))
        self.linear1 = nn.Linear(self.obs_dim + self.goal_dim, widths[0])
        self.linear2 = nn.Linear(widths[0], widths[1])
        self.linear3 = nn.Linear(widths[1], widths[2])
        self.linear4 = nn.Linear(widths[2], self.action_dim)
        self.obs_mean = nn.Buffer(torch.zeros(self.obs_dim))
        self.obs_std = nn.Buffer(torch.ones(self.obs_dim))
        self.goal_mean = nn.Buffer(torch.zeros(self.goal_dim))
        self.goal_std = nn.Buffer(torch.ones(self.goal_dim))
        self.clip_raw = clip_raw or saved.get("clip_raw", 200.0)
        self.clip_normalized = clip_normalized or saved.get("clip_normalized", 5.0)

        self.dtype = action_low.dtype if isinstance(action_low, np.ndarray) else np.dtype("float32")
        self.low = np.asarray(action_low, self.dtype)
        self.high = np.asarray(action_high, self.dtype)
        if not {self.low.size, self.high.size} <= {1, self.action_dim}:
            sizes = f"{self.action_dim} actions, and the bounds are for {self.low.size}"
            raise ValueError(f"the actor has {sizes}")
        low = torch.tensor(self.low, dtype=torch.float32).flatten()
        high = torch.tensor(self.high, dtype=torch.float32).flatten()
        self.centre = nn.Buffer((high + low) / 2, persistent=False)
        self.half_range = nn.Buffer((high - low) / 2, persistent=False)
        self.requires_grad_(False).load_state_dict(state)

    @classmethod
    def load(cls, path: str | Path, *bounds: Any, **options: Any) -> "HERActor":
        """From a file, wherever it was saved. The other arguments are the constructor's."""
        with Path(path).expanduser().open("rb") as file:
            try:
                saved = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:
                reason = "it is damaged, or not a PyTorch file of tensors"
                raise ValueError(f"it is no HER actor: {reason}") from error
        return cls(saved, *bounds, **options)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        state = unwrap(state_dict)
        self.clip_raw = state_dict.get("clip_raw", self.clip_raw)
        self.clip_normalized = state_dict.get("clip_normalized", self.clip_normalized)
        return super().load_state_dict(state, strict, assign)

    def forward(self, state: Tensor, goal: Tensor) -> Tensor:
        raw = torch.cat([state, goal], -1).clamp(-self.clip_raw, self.clip_raw)
        mean = torch.cat([self.obs_mean, self.goal_mean])
        std = torch.cat([self.obs_std, self.goal_std])
        features = ((raw - mean) / std).clamp(-self.clip_normalized, self.clip_normalized)
        for layer in (self.linear1, self.linear2, self.linear3):
            features = layer(features).relu()
        return self.linear4(features).tanh() * self.half_range + self.centre

    @torch.no_grad()
    def get_action(self, state: ArrayLike, goal: ArrayLike) -> np.ndarray:
        """For one state and goal, a batch of each, or a batch of one and a single other. An action
        is within the bounds, and has their shape and dtype if they are arrays."""
        states = self.as_tensor(state)
        goals = self.as_tensor(goal)
        if (states.shape[-1:], goals.shape[-1:]) != ((self.obs_dim,), (self.goal_dim,)):
            expected = f"states of size {self.obs_dim} and goals of size {self.goal_dim}"
            given = f"{tuple(states.shape)} and {tuple(goals.shape)}"
            raise ValueError(f"the actor takes {expected}, not {given}")
        batch = torch.broadcast_shapes(states.shape[:-1], goals.shape[:-1])
        action = self(states.expand(*batch, -1), goals.expand(*batch, -1)).cpu().numpy()
        if self.low.ndim > 1:
            action = action.reshape(*batch, *self.low.shape)
        if self.dtype.kind != "f":
            action = action.round()
        return action.clip(self.low, self.high).astype(self.dtype)

    def as_tensor(self, values: ArrayLike) -> Tensor:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        return tensor.to(self.obs_mean)


@dataclass
class Args:
    checkpoint: Path  # an actor.pt
    env: str = "FetchReach-v4"  # a Gymnasium-Robotics goal task, or your own as module:Name-v0
    episodes: int = 100
    seed: int = 0  # with a run's own seed, these are the episodes of its final evaluation
    clip_raw: float | None = None  # None: the file's, or else 200
    clip_normalized: float | None = None  # None: the file's, or else 5


def make_env(name: str) -> Any:
    import gymnasium as gym
    import mujoco

    with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice on import
        from gymnasium_robotics.utils import mujoco_utils
    # Gymnasium-Robotics compares joint types with NumPy's integers, which MuJoCo 4's do not equal
    joints = {name: int(value) for name, value in mujoco.mjtJoint.__members__.items()}
    mended = vars(mujoco) | {"mjtJoint": types.SimpleNamespace(**joints)}
    mujoco_utils.mujoco = types.SimpleNamespace(**mended)
    sys.path.append(os.getcwd())  # where the module of a user's own task is
    try:
        env = gym.make(name, disable_env_checker=True)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(error) from error
    if "desired_goal" not in getattr(env.observation_space, "spaces", {}):
        raise ValueError("the task has no goals; choose a goal task such as FetchReach-v4")
    return env


def play_episode(actor: HERActor, env: Any, seed: int, seed_limit: int) -> bool | None:
    """The task's last word on whether it succeeded, if it has one."""
    torch.manual_seed(seed)  # a task may draw from the global generators
    np.random.seed(seed)
    random.seed(seed)
    obs, _ = env.reset(seed=seed % seed_limit)
    success = None
    for _ in range(env.spec.max_episode_steps or LONGEST_EPISODE):
        action = actor.get_action(np.ravel(obs["observation"]), np.ravel(obs["desired_goal"]))
        obs, _, terminated, truncated, info = env.step(action)
        word = info.get("success", info.get("is_success"))
        success = success if word is None else bool(word)
        if terminated or truncated:
            return success
    raise ValueError(f"an episode has not ended in {LONGEST_EPISODE:,} steps; register a limit")


def success_rate(args: Args) -> float:
    if args.episodes < 1 or args.seed < 0:
        raise ValueError("--episodes must be 1 or more, and --seed 0 or more")
    with make_env(args.env) as env:
        bounds = env.action_space.low, env.action_space.high
        actor = HERActor.load(args.checkpoint, *bounds, args.clip_raw, args.clip_normalized)
        home = type(env.unwrapped).__module__.partition(".")[0]
        is_own = ":" in args.env or home != "gymnasium_robotics"
        seed_limit = 2**31 if is_own else 2**32  # a user's simulator may keep its seed in a C int
        successes = []
        for episode in range(args.episodes):
            seed = np.random.SeedSequence([args.seed, episode], spawn_key=[1]).generate_state(1)[0]
            successes.append(play_episode(actor, env, int(seed), seed_limit))
    if all(success is None for success in successes):
        raise ValueError("no episode's `info` had `is_success` or `success`, so there is no score")
    return float(np.mean([bool(success) for success in successes]))


def main() -> None:
    import tyro

    args = tyro.cli(Args, description=__doc__)
    torch.set_num_threads(1)
    try:
        print(f"success rate {success_rate(args):.2f} over {args.episodes} episodes")
    except (OSError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        sys.exit(f"error: cannot run {args.checkpoint} on {args.env}: {reason}")


if __name__ == "__main__":
    main()
