"""Record a set like one of D4RL's, in the restored task. The file is marked as regenerated.

    python tools/record_d4rl.py --env maze2d-umaze-v1 --out maze2d-umaze.hdf5
    python tools/record_d4rl.py --env hopper --policy hopper_medium-v2.hdf5 --out hopper.hdf5

maze2d is played by D4RL's waypoint controller, and a set such as pointmaze-medium-navigate-v0 by
OGBench's. Every other task needs --policy.
"""

import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import h5py
import mujoco
import numpy as np
from tqdm import tqdm

from onefile_rl import files, runs, tasks
from onefile_rl.files import Json
from onefile_rl.messages import UserError
from onefile_rl.runs.flags import check_ranges
from onefile_rl.tasks.benchmarks.catalog import ADROIT, GOAL_NAMES, LOCOMOTION
from onefile_rl.tools._command import run_tool
from onefile_rl.tools._hdf5 import new_hdf5
from onefile_rl.tools._record.policies import StoredPolicy
from onefile_rl.tools._record.waypoints import episode_rows, play_maze, play_pointmaze

ROBOTS = (*LOCOMOTION, "ant", *ADROIT)
POINTMAZES = [name for name in GOAL_NAMES if name.startswith("pointmaze-")]
MAZES = [name for name in tasks.NAMES if name.startswith("maze2d-")] + POINTMAZES
BLOCK = 10_000  # rows held in memory at a time


@dataclasses.dataclass
class Options:
    env: str  # a maze's name, or hopper, walker2d, halfcheetah, ant, pen, door, hammer or relocate
    out: Path  # the HDF5 file to write
    policy: Path | None = None  # a D4RL medium or expert file, or an .npz of its policy's weights
    rows: runs.Count = 1_000_000  # steps to record
    seed: Annotated[int, "[0, 4294967295]"] = 0
    noise: Annotated[float | None, "[0, inf)"] = None  # of actions; None: maze 0.5, policy 1


def play_policy(env: gym.Env, policy: StoredPolicy, noise: float, seed: int) -> Iterator[Json]:
    """Episode after episode, with sampled actions."""
    rng = np.random.default_rng([seed, 1])
    obs, _ = env.reset(seed=seed)
    while True:
        action = policy.act(obs, rng.normal(0, noise, (policy.action_dim,))).astype(np.float32)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        row = {"observations": obs, "actions": action, "rewards": reward}
        row |= {"terminals": terminated, "timeouts": truncated and not terminated}
        if "Adroit" not in str(env.unwrapped):  # as in D4RL's files
            row["next_observations"] = next_obs
        yield row
        obs = env.reset()[0] if terminated or truncated else next_obs


def start(options: Options) -> tuple[Iterator[Json], Json]:
    """Endless rows under D4RL's keys, and a note of who plays them."""
    if options.env in MAZES:
        if options.policy:
            raise UserError("a maze is played by its waypoint controller; leave out --policy")
        noise = 0.5 if options.noise is None else options.noise
        play = play_pointmaze if options.env in POINTMAZES else play_maze
        rows = play(tasks.make(options.env), noise, options.seed)
        return rows, {"player": "waypoint controller", "noise": noise}

    task = options.env.split("-")[0]  # a set's whole name, such as hopper-medium-v2, will do
    if task not in ROBOTS:
        raise UserError(f"cannot record {options.env}; choose from {', '.join([*ROBOTS, *MAZES])}")
    if not options.policy:
        raise UserError(f"{task} needs --policy: a D4RL medium or expert file, or an .npz file")
    path = options.policy.expanduser()
    policy = StoredPolicy(path)
    env = tasks.make("ant-medium-v2" if task == "ant" else task)
    needed = (gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space))
    if (found := (policy.obs_dim, policy.action_dim)) != needed:
        raise UserError(f"{path} is another task's policy: its sizes are {found}, not {needed}")
    noise = 1.0 if options.noise is None else options.noise
    rows = play_policy(env, policy, noise, options.seed)
    return rows, {"player": path.name, "player_sha256": files.sha256(path), "noise": noise}


def write_rows(file: h5py.File, rows: Iterator[Json], count: int) -> None:
    pause = 0.1 if sys.stderr.isatty() else 60  # seconds between reports
    rows = iter(tqdm(itertools.islice(rows, count), total=count, unit="row", mininterval=pause))
    for first in range(0, count, BLOCK):
        block = list(itertools.islice(rows, BLOCK))
        for key in block[0]:
            dtype = bool if key in ("terminals", "timeouts") else np.float32
            values = np.array([row[key] for row in block], dtype)
            column = file.require_dataset(key, (count, *values.shape[1:]), dtype)
            column[first : first + len(block)] = values


def record(options: Options) -> np.ndarray:
    """Returns the returns of the episodes that were finished."""
    check_ranges(options)
    out = options.out.expanduser()
    if out.exists():
        raise UserError(f"{out} already exists; choose another --out")
    if options.env in POINTMAZES:  # whole episodes, each with a row more than it has steps
        length = episode_rows(options.env)
        options = dataclasses.replace(options, rows=math.ceil(options.rows / (length - 1)) * length)
    rows, provenance = start(options)
    provenance |= {"regenerated": True, "recorded_by": "onefile-rl tools/record_d4rl.py"}
    provenance |= {"task": options.env, "seed": options.seed, "mujoco": mujoco.__version__}
    with files.atomic(out) as part, new_hdf5(part) as file:
        for key, value in provenance.items():
            file[f"metadata/{key}"] = value
        write_rows(file, rows, options.rows)
        ends = file["terminals"][:] | file["timeouts"][:]
        rewards = file["rewards"][:] if "rewards" in file else np.zeros(len(ends))
        returns = np.diff(np.cumsum(rewards, dtype=np.float64)[ends], prepend=0)
    mean = f", mean return {returns.mean():.1f}" if len(returns) and rewards.any() else ""
    print(f"wrote {out}: {options.rows:,} rows, {len(returns):,} finished episodes{mean}")
    return returns


if __name__ == "__main__":
    run_tool(record, Options, __doc__)
