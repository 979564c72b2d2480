"""Train one of our baselines and another implementation of it on the same file, and keep both logs.

    python benchmarks/cross_check.py cql --dataset data/halfcheetah-medium.hdf5 --steps 3000

CQL and ReBRAC are d3rlpy's. EDAC is CORL's, from a clone that --corl names. Both sides have the
published settings for halfcheetah-medium, and their own first weights and batches.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from environments import ROOT, peer_python

from onefile_rl import data, runs, tasks

ENV = "halfcheetah-medium-v2"
KEPT = ("step", "train/q", "train/critic_loss", "train/actor_loss", "eval/score")
LOGS = 50  # of the losses, in a run
EVALUATIONS = 10
EPISODES = 5
Row = dict[str, float]


class Learner(NamedTuple):
    update: Callable[[], Row]  # takes one step on a batch of its own, and gives the losses
    q: Callable[[np.ndarray, np.ndarray], np.ndarray]
    act: Callable[[np.ndarray], np.ndarray]


def from_d3rlpy(options: argparse.Namespace, dataset: data.Dataset) -> Learner:
    # After our own packages, as d3rlpy pins an older Gymnasium than the tasks need
    folder = peer_python("d3rlpy", options.peers).parents[1]
    sys.path.append(str(next(folder.glob("lib/*/site-packages"))))
    import d3rlpy

    obs, action, reward = (dataset.columns[name] for name in ("obs", "action", "reward"))
    timeouts = np.isin(np.arange(len(obs)), dataset.lengths.cumsum() - 1)
    buffer = d3rlpy.dataset.MDPDataset(obs, action, reward, np.zeros(len(obs)), timeouts)
    plain = d3rlpy.models.VectorEncoderFactory([256] * 3)
    if options.script == "rebrac":  # its other defaults are the published ones
        normed = d3rlpy.models.VectorEncoderFactory([256] * 3, use_layer_norm=True)
        config = d3rlpy.algos.ReBRACConfig(
            actor_encoder_factory=plain, critic_encoder_factory=normed
        )
    else:
        config = d3rlpy.algos.CQLConfig(
            actor_encoder_factory=plain,
            critic_encoder_factory=plain,
            observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(
                obs.mean(0), obs.std(0)
            ),
            actor_learning_rate=3e-5,
            temp_learning_rate=3e-5,
            conservative_weight=10.0,
            alpha_learning_rate=0.0,  # no Lagrange multiplier
            alpha_threshold=0.0,  # which would then only shift the loss
        )
    model = config.create("cpu:0")
    model.create_impl(obs.shape[1:], action.shape[1])
    return Learner(
        lambda: model.update(buffer.sample_transition_batch(config.batch_size)),
        model.predict_value,
        model.predict,
    )


def from_corl(options: argparse.Namespace, dataset: data.Dataset) -> Learner:
    # Only its training loop uses these, and this file has its own
    absent = dict.fromkeys(["d4rl", "gym", "pyrallis", "tqdm", "wandb"], mock.MagicMock())
    with mock.patch.dict(sys.modules, absent):
        corl = runpy.run_path(str(options.corl / "algorithms/offline/edac.py"))
    names = "obs", "action", "reward", "next_obs", "terminal"
    columns = [torch.from_numpy(dataset.columns[name]) for name in names]
    columns = [column.reshape(len(column), -1) for column in columns]
    sizes = columns[0].shape[1], columns[1].shape[1], 256
    actor, critic = corl["Actor"](*sizes), corl["VectorizedCritic"](*sizes, num_critics=10)
    actor_adam, critic_adam = (torch.optim.Adam(net.parameters(), 3e-4) for net in (actor, critic))
    trainer = corl["EDAC"](actor, actor_adam, critic, critic_adam, alpha_learning_rate=3e-4)

    def update() -> Row:
        rows = torch.randint(len(columns[0]), (256,))
        return trainer.update([column[rows] for column in columns])

    return Learner(
        update,
        lambda obs, action: critic(torch.tensor(obs), torch.tensor(action)).detach().numpy(),
        lambda obs: actor(torch.tensor(obs), deterministic=True)[0].detach().numpy(),
    )


def score(learner: Learner, seed: int) -> float:
    total = 0.0
    with tasks.make_env(ENV) as env:
        for episode_seed in runs.evaluation_seeds(seed, EPISODES):
            obs, _ = env.reset(seed=episode_seed)
            truncated = False
            while not truncated:  # a half-cheetah's episode ends in no other way
                action = learner.act(obs[None].astype(np.float32))[0]
                obs, reward, _, truncated, _ = env.step(action)
                total += float(reward)
        normalized = tasks.normalized_score(env, total / EPISODES, False)
    assert normalized is not None  # D4RL has reference returns for this task
    return normalized


def theirs(options: argparse.Namespace) -> Iterator[Row]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    runs.seed_everything(options.seed)
    dataset = data.load(ENV, options.dataset)
    obs, action = dataset.columns["obs"], dataset.columns["action"]
    learner = (from_corl if options.script == "edac" else from_d3rlpy)(options, dataset)
    losses: Row = {}
    for step in range(1, options.steps + 1):
        losses |= learner.update()  # ReBRAC's actor takes only every second step
        if step % (options.steps // LOGS) == 0:
            rows = np.random.randint(len(obs), size=256)
            losses["q"] = float(learner.q(obs[rows], action[rows]).mean())
            yield {"step": step} | {f"train/{name}": value for name, value in losses.items()}
        if step % (options.steps // EVALUATIONS) == 0:
            yield {"step": step, "eval/score": score(learner, options.seed)}


def ours(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        flags: dict[str, Any] = {
            "env": ENV,
            "dataset": options.dataset,
            "steps": options.steps,
            "seed": options.seed,
            "device": "cpu",
            "log-every": options.steps // LOGS,
            "eval-every": options.steps // EVALUATIONS,
            "eval-episodes": EPISODES,
            "final-eval-episodes": EPISODES,
            "run-dir": folder,
        }
        command = [sys.executable, str(ROOT / f"offline/{options.script}.py")]
        subprocess.run(command + [f"--{key}={value}" for key, value in flags.items()], check=True)
        yield from map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("script", choices=["cql", "rebrac", "edac"])
    add("--dataset", required=True, help="a file of halfcheetah-medium")
    add("--steps", type=int, required=True, help=f"updates; a multiple of {2 * LOGS}")
    add("--seed", type=int, default=0)
    add("--corl", type=Path, default="CORL", help="a clone of github.com/corl-team/CORL")
    add("--peers", type=Path, default="~/.cache/onefile-rl/peers", help="where d3rlpy installs")
    add("--out", type=Path, default="runs/cross-check", help="the folder for the two logs")
    options = parser.parse_args()
    if options.steps <= 0 or options.steps % (2 * LOGS):
        parser.error(f"--steps must be a positive multiple of {2 * LOGS}")
    if options.script == "edac" and not (options.corl / "algorithms/offline/edac.py").is_file():
        parser.error(f"{options.corl} is not a clone of CORL; name one with --corl")

    options.out.mkdir(parents=True, exist_ok=True)
    for side in (theirs, ours):
        rows = [{key: row[key] for key in KEPT if key in row} for row in side(options)]
        log = options.out / f"{options.script}-{side.__name__}-seed{options.seed}.jsonl"
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"wrote {log}")


if __name__ == "__main__":
    main()
