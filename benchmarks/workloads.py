"""What speed.py times, and the made-up data for it."""

import gzip
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np


class Workload(NamedTuple):
    script: str
    env: str
    data: str | None  # a key of DATA, "pen" or "frames"
    log_every: int  # about a second of steps, with each kind of work in its true share
    rivals: tuple[str, ...]  # libraries and commits
    flags: tuple[str, ...] = ()


D3RLPY, JAX, SB3, SBX = "d3rlpy", "jax", "stable-baselines3", "sbx-rl"
RELEASE = "0.2.0"  # the one before this
TEN_MILLION = "ten-million-rows"
CHEETAH = ("halfcheetah", "cheetah")
PPO = ("online/ppo_continuous.py", "HalfCheetah-v5", None, 4096)
BATCH = "--batch-size"
EAGER = ("--no-compile",)  # as in a run of the default length
LEARNING = (*EAGER, "--warmup-steps", "100", "--start-epsilon", "0.05")  # as in its second half
WORKLOADS = {
    "iql": Workload("offline/iql.py", *CHEETAH, 160, (RELEASE, JAX, D3RLPY)),
    "td3_bc": Workload("offline/td3_bc.py", *CHEETAH, 160, (RELEASE, JAX, D3RLPY)),
    "tc_iql": Workload("offline/tc_iql_adroit.py", "pen", "pen", 40, (RELEASE,)),
    "astar": Workload("offline/astar_iql_adroit.py", "pen", "pen", 40, (RELEASE,)),
    "sgc": Workload("offline/sgc_td3_bc.py", *CHEETAH, 80, (RELEASE,)),
    "cql_continuous": Workload("offline/cql.py", *CHEETAH, 8, (RELEASE, D3RLPY)),
    "awac": Workload("offline/awac.py", *CHEETAH, 80, (RELEASE, D3RLPY)),
    "dt": Workload("offline/dt.py", *CHEETAH, 8, (RELEASE, D3RLPY), (BATCH, "64")),
    "fql": Workload("offline/fql.py", *CHEETAH, 4, (RELEASE,)),
    "edac_10": Workload("offline/edac.py", *CHEETAH, 8, (RELEASE,), ("--num-critics", "10")),
    "edac_100": Workload("offline/edac.py", *CHEETAH, 2, (RELEASE,), ("--num-critics", "100")),
    "ppo": Workload(*PPO, (RELEASE, SB3, SBX)),
    "sac": Workload(
        "online/sac_continuous.py", "HalfCheetah-v5", None, 100, (SB3,), ("--warmup-steps", "100")
    ),
    "td3": Workload(
        "online/td3_continuous.py", "HalfCheetah-v5", None, 200, (SB3,), ("--warmup-steps", "100")
    ),
    "ppo_discrete": Workload("online/ppo_discrete.py", "CartPole-v1", None, 4096, (SB3,), EAGER),
    "dqn": Workload("online/dqn.py", "CartPole-v1", None, 2000, (SB3,), LEARNING),
    "her": Workload("goal_conditioned/her_ddpg.py", "FetchReach-v4", None, 200, (RELEASE, SB3)),
    "cql": Workload(
        "atari/cql_atari.py", "breakout", "frames", 40, (RELEASE, D3RLPY), (BATCH, "32")
    ),
    # These two time no training: see parts.py
    "evaluation": Workload(*PPO, (RELEASE,)),
    "loading": Workload("onefile_rl/data", "hopper", "million-rows", 1, (TEN_MILLION,)),
}
DATA = {  # rows, and the sizes of an observation, an action and an episode
    "cheetah": (50_000, 17, 6, 1000),
    "few-rows": (5000, 11, 3, 1000),
    "million-rows": (1_000_000, 11, 3, 1000),
    TEN_MILLION: (10_000_000, 11, 3, 1000),
}


def write_transitions(path: Path, rows: int, obs_dim: int, action_dim: int, horizon: int) -> None:
    """In D4RL's layout. Observations move smoothly, or the rows would be refused as shuffled."""
    rng = np.random.default_rng(0)
    walk = rng.standard_normal((rows, obs_dim), np.float32).cumsum(0)
    with h5py.File(path, "w") as file:
        file["observations"] = np.sin(0.1 * walk)
        file["actions"] = 2 * rng.random((rows, action_dim), np.float32) - 1
        file["rewards"] = rng.standard_normal(rows, np.float32)
        file["terminals"] = np.zeros(rows, bool)
        file["timeouts"] = np.arange(rows) % horizon == horizon - 1


def write_frames(folder: Path, rows: int = 2000) -> None:
    """One shard in DQN Replay's layout, in games of 25 steps."""
    rng = np.random.default_rng(0)
    columns = {
        "observation": rng.integers(256, size=(rows, 84, 84), dtype=np.uint8),
        "action": rng.integers(4, size=rows, dtype=np.int32),
        "reward": rng.standard_normal(rows, np.float32),
        "terminal": (np.arange(rows) % 25 == 24).astype(np.uint8),
    }
    folder.mkdir()
    for name, column in columns.items():
        with gzip.open(folder / f"$store$_{name}_ckpt.0.gz", "wb", compresslevel=1) as file:
            np.save(file, column)


def made_up(name: str, folder: Path) -> Path:
    """The data's path. It is written when it is first asked for."""
    path = folder / (name if name == "frames" else f"{name}.hdf5")
    if path.exists():
        return path
    if name in DATA:
        write_transitions(path, *DATA[name])
    else:
        write_frames(path)
    return path


def script_flags(work: Workload, folder: Path) -> list[str]:
    """Those that every release takes."""
    flags = [
        "--env",
        work.env,
        "--eval-every",
        "0",
        "--log-every",
        str(work.log_every),
        *work.flags,
    ]
    return flags + (["--dataset", str(made_up(work.data, folder))] if work.data else [])
