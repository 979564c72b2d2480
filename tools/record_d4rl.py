"""Record a set like one of D4RL's, in the restored task. The file is marked as regenerated: it is not D4RL's data.

    python tools/record_d4rl.py --env maze2d-umaze-v1 --out data/maze2d-umaze.hdf5
    python tools/record_d4rl.py --env hopper --policy hopper_medium-v2.hdf5 --out data/hopper-medium.hdf5

maze2d is played by D4RL's waypoint controller. Every other task needs --policy.
"""

import dataclasses
import itertools
import math
import signal
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import mujoco
import numpy as np
import tyro
from onefile_rl import tasks
from onefile_rl.tasks.download import sha256
from tqdm import tqdm

from _record.policies import StoredPolicy
from _record.waypoints import Route
from _scripts.shipped import ROOT, load_script

Row = dict[str, Any]  # one step, under D4RL's keys
ADROIT = ("pen", "door", "hammer", "relocate")
LOCOMOTION = ("hopper", "walker2d", "halfcheetah", "ant")
MAZES = [name for name in tasks.NAMES if name.startswith("maze2d-")]
BLOCK = 10_000  # rows held in memory at a time


@dataclasses.dataclass
class Options:
    env: str  # a maze2d name, or hopper, walker2d, halfcheetah, ant, pen, door, hammer or relocate
    out: Path  # the HDF5 file to write
    policy: Path | None = None  # a D4RL medium or expert file, which holds its policy, or an .npz of the weights
    rows: int = 1_000_000  # steps to record
    seed: int = 0
    noise: float | None = None  # scales the action noise; None: 0.5 for maze2d, and 1 for a policy's own


def play_maze(env: Any, noise: float, seed: int) -> Iterator[Row]:
    """One unbroken run, as D4RL's is. A timeout marks a new target, and the ball goes on from where it is."""
    rng = np.random.default_rng([seed, 1])
    maze = env.unwrapped
    obs, _ = maze.reset(seed=seed)
    while True:
        target = rng.choice(maze.free_cells)
        route = Route(maze.wall, obs[:2], target, rng)
        for step in range(1, env.spec.max_episode_steps + 1):
            action = route.steer(obs) + noise * rng.standard_normal(2)
            action = action.clip(-1, 1).astype(np.float32)
            next_obs, _, _, _, info = maze.step(action)
            yield {
                "observations": obs,
                "actions": action,
                "rewards": info["dataset_reward"],
                "terminals": False,
                "timeouts": route.arrived or step == env.spec.max_episode_steps,
                "infos/goal": target,
            }
            obs = next_obs
            if route.arrived:
                break


def play_policy(env: Any, policy: StoredPolicy, noise: float, seed: int, keep_next: bool) -> Iterator[Row]:
    """Episode after episode, with sampled actions."""
    rng = np.random.default_rng([seed, 1])
    obs, _ = env.reset(seed=seed)
    while True:
        action = policy.act(obs, rng.normal(0, noise, (policy.action_dim,))).astype(np.float32)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        row = {
            "observations": obs,
            "actions": action,
            "rewards": reward,
            "terminals": bool(terminated),
            "timeouts": bool(truncated and not terminated),
        }
        if keep_next:
            row["next_observations"] = next_obs
        yield row
        obs = env.reset()[0] if terminated or truncated else next_obs


def start(options: Options) -> tuple[Iterator[Row], dict[str, Any]]:
    """Endless rows, and a note of who plays them."""
    if options.env in MAZES:
        if options.policy:
            raise ValueError("maze2d is played by its waypoint controller; leave out --policy")
        noise = 0.5 if options.noise is None else options.noise
        rows = play_maze(tasks.make(options.env), noise, options.seed)
        return rows, {"player": "waypoint controller", "noise": noise}

    task = options.env.split("-")[0]  # a set's whole name, such as hopper-medium-v2, will do
    if task not in ADROIT + LOCOMOTION:
        raise ValueError(f"cannot record {options.env}; choose from {', '.join([*LOCOMOTION, *ADROIT, *MAZES])}")
    if not options.policy:
        raise ValueError(f"{task} needs --policy: a D4RL medium or expert file, or an .npz of its policy's weights")
    path = options.policy.expanduser()
    policy = StoredPolicy(path)
    env = tasks.make("ant-medium-v2") if task == "ant" else load_script(ROOT / "offline/bc.py").make_env(task)
    needed = (*env.observation_space.shape, *env.action_space.shape)
    found = (policy.obs_dim, policy.action_dim)
    if found != needed:
        raise ValueError(f"{path} is another task's policy: its sizes are {found}, where {task} needs {needed}")
    noise = 1.0 if options.noise is None else options.noise
    rows = play_policy(env, policy, noise, options.seed, keep_next=task in LOCOMOTION)  # as in D4RL's files
    return rows, {"player": path.name, "player_sha256": sha256(path), "noise": noise}


def write_rows(file: h5py.File, rows: Iterator[Row], count: int) -> None:
    with tqdm(total=count, unit="row", disable=None) as bar:
        for first in range(0, count, BLOCK):
            block = list(itertools.islice(rows, min(BLOCK, count - first)))
            for key in block[0]:
                dtype = bool if key in ("terminals", "timeouts") else np.float32
                values = np.array([row[key] for row in block], dtype)
                column = file.require_dataset(key, (count, *values.shape[1:]), dtype)
                column[first : first + len(block)] = values
            bar.update(len(block))
            if bar.disable and first and (first + len(block)) % (10 * BLOCK) == 0:  # a log file has no bar
                print(f"row {first + len(block):,} of {count:,}", flush=True)


def finished_returns(file: h5py.File) -> np.ndarray:
    ends = file["terminals"][:] | file["timeouts"][:]
    totals = np.cumsum(file["rewards"][:], dtype=np.float64)[ends]
    return np.diff(totals, prepend=0)


def record(options: Options) -> np.ndarray:
    """Returns the returns of the episodes that were finished."""
    if options.rows < 1 or not 0 <= options.seed < 2**32 or not 0 <= (options.noise or 0) < math.inf:
        raise ValueError("--rows must be 1 or more, --seed from 0 to 4294967295, and --noise 0 or more")
    out = options.out.expanduser()
    if out.exists():
        raise ValueError(f"{out} already exists; choose another --out")
    rows, provenance = start(options)
    provenance |= {"regenerated": True, "recorded_by": "onefile-rl tools/record_d4rl.py"}
    provenance |= {"task": options.env, "seed": options.seed, "mujoco": mujoco.__version__}

    out.parent.mkdir(parents=True, exist_ok=True)
    part = out.with_name(f".{out.name}.{uuid.uuid4().hex}.part")  # so that an interrupted recording leaves no set
    try:
        with h5py.File(part, "w", locking=False) as file:
            for key, value in provenance.items():
                file[f"metadata/{key}"] = value
            write_rows(file, rows, options.rows)
            returns = finished_returns(file)
        part.replace(out)
    finally:
        part.unlink(missing_ok=True)
    mean = f", mean return {returns.mean():.1f}" if len(returns) else ""
    print(f"wrote {out}: {options.rows:,} rows, {len(returns):,} finished episodes{mean}")
    return returns


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        record(options)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped: nothing was written")


if __name__ == "__main__":
    main()
