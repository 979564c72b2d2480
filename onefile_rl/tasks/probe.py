"""Finding out whether a task repeats under a seed, and whether a second copy of it may open.

A task that never repeats may be a real machine. So the trials begin with no action, then take a
single idle one, and stop as soon as they show that.
"""

import math
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from ..generators import keeping_random_state, seed_everything
from ..messages import blame
from .copies import Copy, Make
from .wrappers import extra

# What decides an episode:
#   seed     the seed that `reset` is given
#   global   that, and the global generators
#   private  a generator that the task seeds when it is made, so each copy plays the same series
#   none     nothing that can be repeated
Seeding = Literal["seed", "global", "private", "none"]
STEPS = 50  # in a full trial


def same(one: Any, other: Any) -> bool:
    return data_equivalence(one, other, exact=True)


def trial_action(space: Any, rng: np.random.Generator | None, mask: np.ndarray | None) -> Any:
    """A small random action, or without `rng` an idle one. Of choices, that is the first."""
    if isinstance(space, gym.spaces.Discrete):
        allowed = np.arange(space.n) if mask is None else np.flatnonzero(mask)
        return space.start + (rng.choice(allowed) if rng else allowed[0])
    idle = np.clip(0.0, space.low, space.high)
    if not rng:
        return idle
    return rng.uniform(np.maximum(space.low, idle - 1), np.minimum(space.high, idle + 1))


def trial(env: Any, steps: float, seed: int | None = 0, global_seed: int = 0) -> list[Any]:
    """The first observations and rewards under an idle action, and then small random ones. Without
    a `seed`, the episode in progress goes on."""
    rng = np.random.default_rng(0)
    name = extra(env, "name")
    with keeping_random_state(), blame(f"{name} does not follow Gymnasium's interface"):
        seed_everything(global_seed)
        seen = [] if seed is None else [deepcopy(env.reset(seed=seed)[0])]
        action = trial_action(env.action_space, None, extra(env, "latest_mask"))
        while steps > 0:
            obs, reward, terminated, truncated, info = env.step(action)
            if len(seen) <= 2 * STEPS:
                seen += [deepcopy(obs), reward]
            steps = 0 if terminated or truncated else steps - 1
            action = trial_action(env.action_space, rng, info.get("action_mask"))
    return seen


def probe(make: Make) -> Seeding:
    """What decides the task's episodes. Unless nothing does, one is also played to its end or for
    1000 steps, so that a task that is broken or never ends fails before training."""
    seeding: Seeding = "private"
    lengths: list[int] = []
    seen = []
    with make() as env:
        if env.spec and env.spec.nondeterministic:
            return "none"
        longest = 1000 if env.spec and env.spec.max_episode_steps else math.inf
        for steps in (0, 1, STEPS):
            lengths += [steps, steps]
            seen += [trial(env, steps), trial(env, steps)]
            if not same(*seen[-2:]):
                break
        else:
            seeding = "seed" if same(seen[-1], trial(env, longest, global_seed=1)) else "global"
    if seeding == "private":
        with make() as env:
            if not all(same(trial(env, n), x) for n, x in zip(lengths, seen, strict=True)):
                return "none"
            trial(env, longest)
    return seeding


def is_undisturbed(open_copy: Callable[[], Copy], open_other: Callable[[], Copy]) -> bool:
    """Whether a copy of a task that repeats plays the same if another is opened beside it, played
    and closed. A simulator that holds a port or a licence raises an error instead."""
    seen = []
    for interrupted in (False, True):
        with closing(open_copy()) as copy:
            copy.call(trial, 0)
            if interrupted:
                with closing(open_other()) as other:
                    other.call(trial, 3, 1)
            seen.append(copy.call(trial, STEPS, None))
    return same(*seen)
