"""What tools/speed.py times, and on which data."""

import types
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

from _scripts.fake_data import atari_rows, transitions, write_hdf5, write_shard


class Workload(NamedTuple):
    script: str
    flags: str
    rivals: tuple[str, ...]
    warm_up: int = 10  # steps
    unit: int = 1  # a round is a multiple of this many steps


RELEASE, D3RLPY, JAX, SB3, SBX = "release", "d3rlpy", "jax", "stable-baselines3", "sbx-rl"
CHEETAH = "--env halfcheetah --dataset HalfCheetah-v5.hdf5"
PEN = "--env pen --dataset pen.hdf5"
WORKLOADS = {
    "iql": Workload("offline/iql.py", CHEETAH, (RELEASE, JAX, D3RLPY)),
    "td3_bc": Workload("offline/td3_bc.py", CHEETAH, (RELEASE, JAX, D3RLPY), unit=2),
    "tc_iql": Workload("offline/tc_iql_adroit.py", PEN, (RELEASE,)),
    "astar": Workload("offline/astar_iql_adroit.py", PEN, (RELEASE,)),
    "sgc": Workload("offline/sgc_td3_bc.py", CHEETAH, (RELEASE,), unit=2),
    "ppo": Workload("online/ppo_continuous.py", "--env HalfCheetah-v5", (RELEASE, SB3, SBX), 2048, 2048),
    "her": Workload("goal_conditioned/her_ddpg.py", "--env FetchReach-v4", (RELEASE, SB3), 200, 200),
    "cql": Workload("atari/cql_atari.py", "--env breakout --dataset frames --batch-size 32", (RELEASE, D3RLPY)),
    "cql_continuous": Workload("offline/cql.py", CHEETAH, (D3RLPY,), 5),
    "awac": Workload("offline/awac.py", CHEETAH, (D3RLPY,)),
    "dt": Workload("offline/dt.py", f"{CHEETAH} --batch-size 64", (D3RLPY,), 5),
    "edac_10": Workload("offline/edac.py", f"{CHEETAH} --num-critics 10", (), 5),
    "edac_100": Workload("offline/edac.py", f"{CHEETAH} --num-critics 100", (), 2),
}


def sized(obs: int, action: int) -> types.SimpleNamespace:
    return types.SimpleNamespace(
        observation_space=gym.spaces.Box(-1, 1, (obs,)), action_space=gym.spaces.Box(-1, 1, (action,))
    )


def write_data(folder: Path) -> None:
    """Made-up rows, whose values make no difference to the arithmetic."""
    write_hdf5(folder / "HalfCheetah-v5.hdf5", transitions(sized(17, 6), (1000,) * 50))
    write_hdf5(folder / "pen.hdf5", transitions(sized(45, 24), (100,) * 200))
    write_shard(folder / "frames", atari_rows(2000, actions=4))
