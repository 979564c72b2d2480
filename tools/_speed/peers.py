"""Steps per second of another library on one of speed.py's workloads, and its peak memory, as JSON.

speed.py runs this file with the Python of the peer's own environment.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def rate(work: Callable[[int], Any], warm_up: int, steps: int) -> float:
    work(warm_up)
    start = time.perf_counter()
    work(steps)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return steps / (time.perf_counter() - start)


def ppo(steps: int, device: str) -> float:
    """Stable-Baselines3's defaults are ppo_continuous.py's, but for the options given here."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("HalfCheetah-v5"))
    model = PPO("MlpPolicy", env, learning_rate=lambda left: 3e-4 * left, clip_range_vf=0.2, seed=0, device=device)
    return rate(lambda n: model.learn(n, reset_num_timesteps=False), 2048, steps)


def her(steps: int, device: str) -> float:
    """Four environments, 40 updates of 512 after each 200 steps, and three hidden layers of 256."""
    import gymnasium_robotics  # noqa: F401
    from stable_baselines3 import DDPG, HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("FetchReach-v4", n_envs=4), norm_reward=False)
    settings: dict[str, Any] = dict(batch_size=512, train_freq=50, gradient_steps=40, learning_starts=201, gamma=0.98)
    settings |= dict(replay_buffer_class=HerReplayBuffer, policy_kwargs=dict(net_arch=[256] * 3))
    model = DDPG("MultiInputPolicy", env, seed=0, device=device, **settings)
    return rate(lambda n: model.learn(n, reset_num_timesteps=False), 400, steps)


def continuous(config: Any, steps: int, device: str) -> float:
    """d3rlpy's default networks are ours: two hidden layers of 256, two critics, and batches of 256."""
    import d3rlpy

    rng, rows = np.random.default_rng(0), 50_000
    obs, action = rng.normal(size=(rows, 17)).astype(np.float32), rng.uniform(-1, 1, (rows, 6)).astype(np.float32)
    data = d3rlpy.dataset.MDPDataset(obs, action, rng.normal(size=rows), np.arange(rows) % 1000 == 999)
    scaler = d3rlpy.preprocessing.StandardObservationScaler(obs.mean(0), obs.std(0))
    model = config(batch_size=256, observation_scaler=scaler).create(device)
    model.create_impl((17,), 6)
    return rate(lambda n: [model.update(data.sample_transition_batch(256)) for _ in range(n)], 50, steps)


def iql(steps: int, device: str) -> float:
    from d3rlpy.algos import IQLConfig

    return continuous(IQLConfig, steps, device)


def td3_bc(steps: int, device: str) -> float:
    from d3rlpy.algos import TD3PlusBCConfig

    return continuous(TD3PlusBCConfig, steps, device)


def cql(steps: int, device: str) -> float:
    """d3rlpy's DiscreteCQL with one Nature DQN critic, stacking frames as it samples them."""
    import d3rlpy

    rng, rows = np.random.default_rng(0), 2000
    frames = rng.integers(256, size=(rows, 1, 84, 84), dtype=np.uint8)
    columns = frames, rng.integers(4, size=rows), rng.normal(size=rows), np.arange(rows) % 25 == 24
    data = d3rlpy.dataset.MDPDataset(*columns, transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4))
    scaler = d3rlpy.preprocessing.PixelObservationScaler()
    model = d3rlpy.algos.DiscreteCQLConfig(batch_size=32, learning_rate=3e-4, observation_scaler=scaler).create(device)
    model.create_impl((4, 84, 84), 4)
    return rate(lambda n: [model.update(data.sample_transition_batch(32)) for _ in range(n)], 10, steps)


def main() -> None:
    workloads = {workload.__name__: workload for workload in (iql, td3_bc, cql, ppo, her)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    found = workloads[options.workload](options.steps, "cuda:0" if options.device == "cuda" else options.device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"rates": [found], "peak": peak}))


if __name__ == "__main__":
    main()
