"""How often is tools/estimate.py right about discrete policies? A study on ICU-Sepsis.

    python benchmarks/sepsis.py MODEL.npz --out runs/sepsis > results/sepsis.csv

ICU-Sepsis (Choudhary, Gupta and Thomas, arXiv 2406.05646) is a table of how patients respond to 25
treatments, so any policy's chance of survival is known exactly. MODEL.npz has its `transitions`
[713 states, 25 actions, 715], `start`, `clinicians` (their policy) and `features` (47 for each
state). Column 713 is death, and 714 survival. A log that is finished is not repeated, and its
evidence is judged again by today's thresholds.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from figures import Table, hardware

from onefile_rl import data, files
from onefile_rl.data.logs import RESERVE
from onefile_rl.tools._estimate.episodes import Episodes
from onefile_rl.tools._estimate.judge import UPDATES, Judge
from onefile_rl.tools._estimate.verdict import Evidence, decide
from onefile_rl.tools._scripts.shipped import find_script, load_script

LOGS = 20
PATIENTS = 10_000  # in a log
STATES, SURVIVAL = 713, 714
SMALL = dict(steps=3000, hidden_dim=64, device="cpu")
ALPHAS = (1.0, 0.0)  # of cql_discrete.py: its default, and no penalty at all


class Ward:
    def __init__(self, path: Path) -> None:
        model = {key: array.astype(float) for key, array in np.load(path).items()}
        self.features = model["features"]
        chances = [model[key] for key in ("transitions", "start", "clinicians")]
        self.moves, self.start, self.clinicians = (x / x.sum(-1, keepdims=True) for x in chances)

    def values(self, policy: np.ndarray) -> np.ndarray:
        """Each state's chance of survival, under these probabilities or these choices."""
        policy = np.eye(self.moves.shape[1])[policy] if policy.ndim == 1 else policy
        moves = np.einsum("sa,san->sn", policy, self.moves)
        return np.linalg.solve(np.eye(STATES) - moves[:, :STATES], moves[:, SURVIVAL])

    def truth(self, policy: np.ndarray) -> float:
        return float(self.start @ self.values(policy))

    def best(self) -> np.ndarray:
        """By policy iteration."""
        policy = self.clinicians
        for _ in range(10):
            policy = (self.moves @ np.r_[self.values(policy), 0, 1]).argmax(1)
        return policy

    def record(self, seed: int, path: Path) -> None:
        rng = np.random.default_rng(seed)

        def draw(chances: np.ndarray) -> np.ndarray:
            return (chances.cumsum(1)[:, :-1] < rng.random((len(chances), 1))).sum(1)

        patient = np.arange(PATIENTS)
        state = rng.choice(STATES, PATIENTS, p=self.start)
        steps = []
        while len(state):
            action = draw(self.clinicians[state])
            reached = draw(self.moves[state, action])
            steps.append(np.c_[patient, state, action, reached])
            patient, state = patient[reached < STATES], reached[reached < STATES]
        rows = np.concatenate(steps)
        _, state, action, reached = rows[rows[:, 0].argsort(kind="stable")].T
        arrays: dict[str, Any] = dict(observations=np.float32(self.features[state]), actions=action)
        arrays |= dict(rewards=reached == SURVIVAL, terminals=reached >= STATES)
        arrays |= dict(timeouts=reached < 0, action_probabilities=self.clinicians[state, action])
        np.savez(path, **arrays)


class Lookup:
    """A table of choices, as a policy. An imagined patient is in the nearest state."""

    agent = None

    def __init__(self, ward: Ward, choices: np.ndarray) -> None:
        self.features = ward.features
        self.choices = choices

    def reset(self) -> None:
        """It has no memory."""

    def __call__(self, obs: np.ndarray, mask: None = None) -> np.ndarray:
        distances = np.square(self.features).sum(1) - 2 * obs @ self.features.T
        return self.choices[distances.argmin(1)]


def study(ward: Ward, seed: int, out: Path) -> dict[str, dict]:
    ward.record(seed, path := out / f"log-{seed}.npz")
    dataset = data.load("none", str(path), units="standard", discrete=True)
    judge = Judge(Episodes(dataset, RESERVE), UPDATES)
    policies: dict[str, Any] = {}
    script = load_script(find_script("cql_discrete"))
    for alpha in ALPHAS:
        folder = out / f"log-{seed}" / f"alpha-{alpha:g}"
        script.train(script.Args(dataset=str(path), alpha=alpha, run_dir=str(folder), **SMALL))
        policies[f"`cql_discrete --alpha {alpha:g}`"] = script.load_policy(folder)
    policies["The best policy"] = Lookup(ward, ward.best())
    found = {}
    for label, policy in policies.items():
        truth = dict(
            truth=ward.truth(policy(ward.features)), clinicians=ward.truth(ward.clinicians)
        )
        found[label] = truth | {"evidence": judge.examine(policy).evidence._asdict()}
        print(seed, label, json.dumps(found[label]), flush=True)
    path.unlink()
    return found


def counts(rows: list[dict]) -> dict[str, str]:
    def share(among: list[dict], holds: Callable[[dict], bool]) -> str:
        return f"{sum(map(holds, among))} of {len(among)}"

    def judged(row: dict, source: str) -> dict:
        evidence = row["evidence"]
        return decide(Evidence(**evidence | {"weighted": {source: evidence["weighted"][source]}}))

    def is_called_better(row: dict) -> bool:
        return any(judged(row, source)["verdict"] == "better" for source in ("logged", "fitted"))

    def holds(row: dict, interval: dict) -> bool:
        return interval["low"] <= row["truth"] <= interval["high"]

    worse = [x for x in rows if x["truth"] < x["clinicians"]]
    better = [x for x in rows if x["truth"] >= x["clinicians"]]
    truths = [x["truth"] for x in rows]
    return {
        "True survival": f"{min(truths):.3f} to {max(truths):.3f}",
        "Worse, but called better": share(worse, is_called_better),
        "Better, and called so": share(better, is_called_better),
        "The models' interval is right": share(rows, lambda x: holds(x, judged(x, "logged"))),
        "Doubly robust, logged": share(rows, lambda x: holds(x, judged(x, "logged")["weighted"])),
        "Doubly robust, fitted": share(rows, lambda x: holds(x, judged(x, "fitted")["weighted"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/sepsis"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(LOGS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    logs = []
    for seed in options.seeds:
        if not (path := options.out / f"{seed}.json").exists():
            with contextlib.redirect_stdout(sys.stderr):
                files.write(path, study(Ward(options.model), seed, options.out))
        logs.append(json.loads(path.read_text()))
    printed = Table(hardware(threads=1))
    for label in logs[0]:
        printed.add({"Policy": label} | counts([log[label] for log in logs]))
    printed.add({"Policy": "**All**"} | counts([row for log in logs for row in log.values()]))


if __name__ == "__main__":
    main()
