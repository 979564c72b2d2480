"""Made-up data, and settings that shrink a script's run to a fraction of a second."""

import dataclasses
import gzip
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from _scripts.blocks import family

# Each is used where a script has the flag. There are enough steps for ten replays of each of two graphs.
SMALL = dict(hidden_dim=16, batch_size=32, steps=32, warmup_steps=2, device="cpu", threads=1, track=False)
SMALL |= dict(eval_every=16, eval_episodes=1, final_eval_episodes=1, log_every=1)
SMALL |= dict(offline_steps=5, utd=2)  # so that most of a fine-tuning run is online
ONLINE = dict(steps=512, eval_every=256, rollout_steps=64, num_envs=1, epochs=2, num_minibatches=4, batch_size=None)
GOALS = dict(steps=400, eval_every=200, num_envs=1, updates_per_cycle=2, buffer_size=80)
ATARI = dict(batch_size=4, eval_max_frames=80)


def write_hdf5(path: Path, arrays: dict[str, Any]) -> Path:
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def transitions(env: Any, lengths: tuple[int, ...] = (40, 25, 40, 9, 31, 40)) -> dict[str, np.ndarray]:
    """Random walks in the task's spaces and D4RL's layout. Every second episode ends in a terminal."""
    rng, rows, ends = np.random.default_rng(0), sum(lengths), np.cumsum(lengths) - 1
    low, high = env.action_space.low.clip(-10, 10), env.action_space.high.clip(-10, 10)
    return {
        "observations": 0.1 * rng.normal(size=(rows, *env.observation_space.shape)).cumsum(0).astype(np.float32),
        "actions": rng.uniform(low, high, size=(rows, *low.shape)).astype(np.float32),
        "rewards": rng.normal(size=rows).astype(np.float32),
        "terminals": np.isin(np.arange(rows), ends[1::2]),
        "timeouts": np.isin(np.arange(rows), ends[::2]),
    }


def write_shard(folder: Path, arrays: dict[str, np.ndarray], number: int = 0) -> Path:
    """In DQN Replay's own layout."""
    folder.mkdir(parents=True, exist_ok=True)
    for column, array in arrays.items():
        with gzip.open(folder / f"$store$_{column}_ckpt.{number}.gz", "wb", compresslevel=1) as file:
            np.save(file, array)
    return folder


def atari_rows(rows: int = 60, actions: int = 3) -> dict[str, np.ndarray]:
    """Noise for frames, in games of 25 steps."""
    rng = np.random.default_rng(0)
    return {
        "observation": rng.integers(256, size=(rows, 84, 84), dtype=np.uint8),
        "action": rng.integers(actions, size=rows, dtype=np.int32),
        "reward": rng.normal(size=rows).astype(np.float32),
        "terminal": (np.arange(rows) % 25 == 24).astype(np.uint8),
    }


def small_settings(script: Any, folder: Path, env: str | None = None) -> dict[str, Any]:
    """Settings for a tiny run of the script, with any data that it needs written under `folder`."""
    flags = {field.name for field in dataclasses.fields(script.Args)}
    settings: dict[str, Any] = {flag: value for flag, value in SMALL.items() if flag in flags}
    settings["env"] = env or script.Args.env
    if family(script) == "online":
        return settings | ONLINE
    if family(script) == "goal_conditioned":
        return settings | GOALS
    if family(script) == "atari":
        return settings | ATARI | dict(dataset=str(write_shard(folder / "made-up", atari_rows())), shards=(0,))
    with script.make_env(settings["env"]) as task:
        settings["dataset"] = str(write_hdf5(folder / "made-up.hdf5", transitions(task)))
    return settings
