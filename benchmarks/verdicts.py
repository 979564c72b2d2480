"""How often is tools/estimate.py right? A study on eight tasks whose simulators it never sees.

    python benchmarks/verdicts.py --policies DIR --out runs/verdicts > results/verdicts.csv

For each task it records logs, trains nine policies with --env none, judges them, and then plays
them for the truth. DIR has hopper-medium.npz, halfcheetah-medium.npz and walker2d-medium.npz, the
weights of D4RL's medium policies, as tools/record_d4rl.py takes them. A task that is finished is
not repeated, and its evidence is judged again by today's thresholds.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from environments import PEERS, peer_python
from figures import Table, hardware

from onefile_rl import data, files, tasks
from onefile_rl.data.logs import RESERVE
from onefile_rl.samples import plant
from onefile_rl.tools._estimate.episodes import Actor, Episodes
from onefile_rl.tools._estimate.judge import UPDATES, Judge
from onefile_rl.tools._estimate.verdict import Evidence, decide
from onefile_rl.tools._record.policies import StoredPolicy
from onefile_rl.tools._scripts.shipped import find_script, load_script

Controller = Callable[[np.ndarray, np.random.Generator], np.ndarray]
# The tasks, with the rows of their logs
TUNING = {"plant": 10_000, "Pendulum-v1": 20_000, "Reacher-v5": 10_000, "hopper": 50_000}
HELD_APART = {"InvertedPendulum-v5": 10_000, "MountainCarContinuous-v0": 20_000}
HELD_APART |= {"halfcheetah": 50_000, "walker2d": 50_000}
CLONE = "bc"
PLAIN: dict[str, Any] = dict(fallback=False, slow_slopes=False, discount=0.997)  # its push alone
POLICIES: dict[str, dict[str, Any]] = {  # from cautious to reckless, and one that is hardly trained
    CLONE: {},
    "iql": {},
    "td3_bc": {},
    "autobrac": PLAIN,
    "autobrac, reach 1": PLAIN | dict(reach=1.0, agreement=False, holdout=0.0),
    "autobrac, reach 3": PLAIN | dict(reach=3.0, agreement=False, holdout=0.0),
    "autobrac, reach 10": PLAIN | dict(reach=10.0, agreement=False, holdout=0.0),
    "td3_bc, alpha 1000": dict(alpha=1000.0),
    "bc, 10 updates": dict(steps=10),
}
SMALL = dict(steps=4000, hidden_dim=64, compile=False, device="cpu")
TRUE_EPISODES = 30


def swing_up(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    cos, sin, speed = obs
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    balance = -10 * np.arctan2(sin, cos) - 2 * speed
    torque = balance if cos > 0.85 else 0.2 * speed * missing_energy
    return np.clip(torque, -2, 2) + rng.normal(0, 2, 1)


def reach(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angles = np.arctan2(obs[2:4], obs[:2]).cumsum()
    links = 0.1 * np.c_[-np.sin(angles), np.cos(angles)]  # how the tip moves as each link turns
    return (
        -15 * np.array([links.sum(0), links[1]]) @ obs[8:] - 0.02 * obs[6:8] + rng.normal(0, 0.2, 2)
    )


def balance(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return obs @ (0.1, 3, 0.1, 0.3) + rng.normal(0, 0.5, 1)


def rock(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 0.3 * np.sign(obs[1]) + rng.normal(0, 0.7, 1)


def open_task(name: str, policies: Path) -> tuple[gym.Env, Controller]:
    if name == "plant":
        return plant.Plant(), plant.operator
    env = tasks.make_env(name)
    controllers = {"Pendulum-v1": swing_up, "Reacher-v5": reach, "InvertedPendulum-v5": balance}
    controllers["MountainCarContinuous-v0"] = rock
    if name in controllers:
        return env, controllers[name]
    stored = StoredPolicy(policies / f"{name}-medium.npz")
    return env, lambda obs, rng: stored.act(obs, rng.normal(size=stored.action_dim))


def episode(env: Any, act: Callable[[np.ndarray], np.ndarray], seed: int) -> Iterator[tuple]:
    obs, _ = env.reset(seed=seed)
    while True:
        action = act(obs).clip(env.action_space.low, env.action_space.high)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, terminated, truncated
        obs = next_obs
        if terminated or truncated:
            return


def record(env: gym.Env, controller: Controller, count: int, path: Path) -> None:
    rng = np.random.default_rng(0)
    rows: list[tuple] = []
    while len(rows) < count:
        rows += episode(env, lambda obs: controller(obs, rng), seed=len(rows))
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    columns: dict[str, Any] = dict(zip(keys, zip(*rows, strict=True), strict=True))
    np.savez(path, **columns)


def true_return(env: gym.Env, policy: tasks.Policy) -> float:
    seeds = range(10**6, 10**6 + TRUE_EPISODES)
    played = (episode(env, lambda obs: policy(obs[None])[0], seed) for seed in seeds)
    return sum(row[2] for rows in played for row in rows) / TRUE_EPISODES


def d3rlpy_value(logs: Episodes, policy: tasks.Policy, peers: Path) -> float:
    """Its FQE on all rows, with as many updates as ours and a target that is copied as often."""
    folder = peer_python("d3rlpy", peers).parents[1]
    sys.path.append(str(next(folder.glob("lib/*/site-packages"))))
    import d3rlpy

    d3rlpy.seed(0)
    obs, action, reward, terminal = (
        x.numpy() for x in (logs.obs, logs.action, logs.reward, logs.terminal)
    )
    timeouts = np.isin(np.arange(len(obs)), logs.lengths.cumsum() - 1) & (terminal == 0)
    buffer = d3rlpy.dataset.MDPDataset(obs, action, reward / reward.std(), terminal, timeouts)
    act = Actor(policy, logs).act
    wrapped = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    config = d3rlpy.ope.FQEConfig(learning_rate=1e-3, target_update_interval=4)
    fqe = d3rlpy.ope.FQE(wrapped, config, "cpu:0")
    fqe.create_impl(obs.shape[1:], action.shape[1])
    for _ in range(UPDATES):
        fqe.update(buffer.sample_transition_batch(config.batch_size))
    return float(fqe.predict_value(obs[logs.first], act(logs.obs[logs.first]).numpy()).mean())


def study(name: str, options: argparse.Namespace) -> dict[str, dict]:
    env, controller = open_task(name, options.policies)
    path = options.out / f"{name}.npz"
    record(env, controller, (TUNING | HELD_APART)[name], path)
    logs = Episodes(data.load("none", str(path), units="standard"), RESERVE)
    judge = Judge(logs, UPDATES)
    found: dict[str, dict] = {}
    for label, flags in POLICIES.items():
        script = load_script(find_script(label.partition(",")[0]))
        folder = options.out / name / label.replace(",", "").replace(" ", "-")
        args = script.Args(env="none", dataset=str(path), run_dir=str(folder), **SMALL | flags)
        script.train(args)
        policy = script.load_policy(folder)
        found[label] = {"evidence": judge.examine(policy).evidence._asdict()}
        found[label] |= {"truth": true_return(env, policy)}
        found[label] |= {"d3rlpy": d3rlpy_value(logs, policy, options.peers)}
        print(name, label, json.dumps(found[label]), flush=True)
    return found


def counts(rows: list[dict]) -> list[str]:
    """The cells of a table's row, for these judged policies."""

    def share(among: list[dict], holds: Callable[[dict], bool]) -> str:
        return f"{sum(map(holds, among))} of {len(among)}"

    worse = [x for x in rows if x["truth"] <= x["logged"] - abs(x["logged"]) / 10]
    better = [x for x in rows if x["truth"] >= x["logged"] + abs(x["logged"]) / 5]
    decided = [x for x in rows if x["verdict"] != "unclear"]
    called = [share(among, lambda x: x["verdict"] == "better") for among in (worse, better)]
    right = share(decided, lambda x: (x["truth"] > x["logged"]) == (x["verdict"] == "better"))
    held = [
        share(among, lambda x: x["low"] <= x["truth"] <= x["high"]) for among in (rows, decided)
    ]
    return [*called, right, *held]


def regrets(rows: dict[str, dict]) -> list[float]:
    """Of our favourite, d3rlpy's and the clone: each one's loss against the truly best policy, as a
    percentage of the logs' return. If no policy is called better, our favourite is the clone."""
    better = [x for x in rows.values() if x["verdict"] == "better"]
    ours = max(better, key=lambda x: x["estimate"], default=rows[CLONE])
    theirs = max(rows.values(), key=lambda x: x["d3rlpy"])
    best = max(x["truth"] for x in rows.values())
    return [100 * (best - x["truth"]) / abs(x["logged"]) for x in (ours, theirs, rows[CLONE])]


def table(folder: Path) -> list[dict[str, str]]:
    heading = ["Task", "Worse, but called better", "Better, and called so", "Verdicts right"]
    heading += ["Intervals right", "Of those with a verdict", "Regret", "d3rlpy's", "Cloning's"]
    lines = []
    for title, names in {"Tuning": TUNING, "Held apart": HELD_APART}.items():
        every: list[dict] = []
        losses = []
        for name in names:
            stored = json.loads((folder / f"{name}.json").read_text())
            rows = {label: x | decide(Evidence(**x["evidence"])) for label, x in stored.items()}
            every += rows.values()
            losses.append(regrets(rows))
            lines.append([name, *counts([*rows.values()]), *(f"{x:.0f}%" for x in losses[-1])])
        lines.append([f"**{title}**", *counts(every), *(f"{x:.0f}%" for x in np.mean(losses, 0))])
    return [dict(zip(heading, cells, strict=True)) for cells in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policies", type=Path, default=Path("."))
    parser.add_argument("--out", type=Path, default=Path("runs/verdicts"))
    parser.add_argument("--peers", type=Path, default=PEERS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in TUNING | HELD_APART:
        if not (path := options.out / f"{name}.json").exists():
            with contextlib.redirect_stdout(sys.stderr):
                files.write(path, study(name, options))
    printed = Table(hardware(threads=1))
    for row in table(options.out):
        printed.add(row)


if __name__ == "__main__":
    main()
