"""Play an episode as a script's own evaluation does, whichever its family or its release."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from _scripts.blocks import family


def evaluation_env(script: Any, args: Any, **options: Any) -> gym.Env:
    if family(script) == "atari":
        return script.make_env(args.env, args.dataset, args.eval_max_frames, **options)
    if family(script) == "offline":
        return script.make_env(args.env, args.dataset, **options)
    return script.make_env(args.env, **options)


def play_episode(script: Any, policy: Any, env: gym.Env, args: Any, seed: int) -> None:
    """To see what happens, wrap the environment."""
    if hasattr(script, "play_episode"):
        script.play_episode(policy, env, args, seed)
        return
    # A script of the first release has no loop for a single episode
    obs, _ = env.reset(seed=seed)
    while True:
        obs, _, terminated, truncated, _ = env.step(policy(np.asarray(copy.deepcopy(obs))[None])[0])
        if terminated or truncated:
            return
