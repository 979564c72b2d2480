"""cql_discrete.py beside d3rlpy's DiscreteCQL, on the same log of CartPole and the same budget.

    python benchmarks/noisy_cartpole.py --out runs/noisy-cartpole > results/noisy-cartpole.csv

The log has 20,000 rows from a controller that takes seven actions in ten at random.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from environments import PEERS, peer_python
from figures import Table, hardware

from onefile_rl.tools._scripts.shipped import find_script, load_script

Acting = Callable[[np.ndarray], np.ndarray]  # from a batch of observations
ROWS = 20_000
UPDATES = 10_000
NOISE = 0.7
SEEDS = (0, 1, 2)
EPISODES = 30


def record(path: Path) -> float:
    """Returns the mean return."""
    env = gym.make("CartPole-v1")
    rng = np.random.default_rng(0)
    rows: list[tuple] = []
    episodes = 0
    while len(rows) < ROWS:
        obs, _ = env.reset(seed=episodes)
        episodes += 1
        ended = False
        while not ended:
            action = rng.integers(2) if rng.random() < NOISE else int(obs @ (0.1, 0.3, 3, 1) > 0)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, terminated, truncated and not terminated))
            obs, ended = next_obs, terminated or truncated
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    columns: dict[str, Any] = dict(zip(keys, zip(*rows, strict=True), strict=True))
    np.savez(path, **columns)
    return len(rows) / episodes


def true_return(act: Acting) -> float:
    """Of each copy's first episode."""
    env = gym.make_vec("CartPole-v1", EPISODES)
    obs, _ = env.reset(seed=10**6)
    going = np.ones(EPISODES, bool)
    total = 0.0
    while going.any():
        obs, reward, terminated, truncated, _ = env.step(act(obs))
        total += reward[going].sum()
        going &= ~(terminated | truncated)
    return total / EPISODES


def ours(name: str, path: Path, seed: int) -> Acting:
    script = load_script(find_script(name))
    folder = path.with_suffix("") / f"{name}-{seed}"
    flags = dict(dataset=str(path), reserve=0.0, steps=UPDATES, seed=seed, device="cpu")
    script.train(script.Args(**flags, log_every=UPDATES, run_dir=str(folder)))
    return script.load_policy(folder)


def theirs(path: Path, seed: int, like_ours: bool) -> Acting:
    import d3rlpy

    d3rlpy.seed(seed)
    file = dict(np.load(path))
    buffer = d3rlpy.dataset.MDPDataset(**file)
    settings = {}
    if like_ours:
        obs = file["observations"]
        scaler = d3rlpy.preprocessing.StandardObservationScaler(obs.mean(0), obs.std(0))
        args = load_script(find_script("cql_discrete")).Args
        settings = dict(batch_size=args.batch_size, learning_rate=args.lr, alpha=args.alpha)
        settings |= dict(target_update_interval=args.target_every, observation_scaler=scaler)
    model = d3rlpy.algos.DiscreteCQLConfig(**settings).create("cpu:0")
    model.build_with_dataset(buffer)
    for _ in range(UPDATES):
        model.update(buffer.sample_transition_batch(model.config.batch_size))
    return model.predict


CONTESTANTS: dict[str, Callable[[Path, int], Acting]] = {
    "`bc_discrete`": lambda path, seed: ours("bc_discrete", path, seed),
    "`cql_discrete`": lambda path, seed: ours("cql_discrete", path, seed),
    "d3rlpy's defaults": lambda path, seed: theirs(path, seed, like_ours=False),
    "d3rlpy with our settings": lambda path, seed: theirs(path, seed, like_ours=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/noisy-cartpole"))
    parser.add_argument("--peers", type=Path, default=PEERS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    home = peer_python("d3rlpy", options.peers).parents[1]
    sys.path.append(str(next(home.glob("lib/*/site-packages"))))
    row = {"The log": f"{record(path := options.out / 'log.npz'):.0f}"}
    for title, learn in CONTESTANTS.items():
        with contextlib.redirect_stdout(sys.stderr):
            scores = [true_return(learn(path, seed)) for seed in SEEDS]
        row[title] = f"{np.mean(scores):.0f} ± {np.std(scores, ddof=1):.0f}"
    Table(hardware(threads=1)).add(row)


if __name__ == "__main__":
    main()
