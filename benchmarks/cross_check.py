"""Train one of our baselines, or another implementation of it, and keep a log to compare.

    python benchmarks/cross_check.py cql ours --dataset data/halfcheetah-medium.hdf5 --steps 2000
    python benchmarks/cross_check.py cql corl --dataset data/halfcheetah-medium.hdf5 --steps 2000

The others are d3rlpy's CQL and ReBRAC, and CORL's CQL and EDAC from a clone that --corl names.
Each has the published settings for halfcheetah-medium.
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


def corl_script(options: argparse.Namespace) -> dict[str, Any]:
    # Only its training loop uses these, and this file has its own
    absent = dict.fromkeys(["d4rl", "gym", "pyrallis", "tqdm", "wandb"], mock.MagicMock())
    with mock.patch.dict(sys.modules, absent):
        return runpy.run_path(str(options.corl / f"algorithms/offline/{options.script}.py"))


def corl_batch(dataset: data.Dataset) -> list[torch.Tensor]:
    rows = torch.randint(len(dataset.columns["obs"]), (256,))
    names = "obs", "action", "reward", "next_obs", "terminal"
    return [torch.from_numpy(dataset.columns[name])[rows].reshape(256, -1) for name in names]


def corl_edac(options: argparse.Namespace, dataset: data.Dataset) -> Learner:
    corl = corl_script(options)
    sizes = dataset.columns["obs"].shape[1], dataset.columns["action"].shape[1], 256
    actor, critic = corl["Actor"](*sizes), corl["VectorizedCritic"](*sizes, num_critics=10)
    actor_adam, critic_adam = (torch.optim.Adam(net.parameters(), 3e-4) for net in (actor, critic))
    trainer = corl["EDAC"](actor, actor_adam, critic, critic_adam, alpha_learning_rate=3e-4)
    return Learner(
        lambda: trainer.update(corl_batch(dataset)),
        lambda obs, action: critic(torch.tensor(obs), torch.tensor(action)).detach().numpy(),
        lambda obs: actor(torch.tensor(obs), deterministic=True)[0].detach().numpy(),
    )


def corl_cql(options: argparse.Namespace, dataset: data.Dataset) -> Learner:
    corl = corl_script(options)
    mean, std = corl["compute_mean_std"](dataset.columns["obs"], eps=1e-3)
    sizes = len(mean), dataset.columns["action"].shape[1]
    actor = corl["TanhGaussianPolicy"](*sizes, max_action=1.0, orthogonal_init=True)
    q1, q2 = (corl["FullyConnectedQFunction"](*sizes, orthogonal_init=True) for _ in range(2))
    trainer = corl["ContinuousCQL"](
        critic_1=q1,
        critic_1_optimizer=torch.optim.Adam(q1.parameters(), 3e-4),
        critic_2=q2,
        critic_2_optimizer=torch.optim.Adam(q2.parameters(), 3e-4),
        actor=actor,
        actor_optimizer=torch.optim.Adam(actor.parameters(), 3e-5),
        target_entropy=-sizes[1],
        policy_lr=3e-5,
        bc_steps=0,
        cql_alpha=10.0,
    )

    def normalize(obs: np.ndarray | torch.Tensor) -> torch.Tensor:
        return torch.from_numpy((np.asarray(obs) - mean) / std)

    def update() -> Row:
        obs, action, reward, next_obs, terminal = corl_batch(dataset)
        log = trainer.train([normalize(obs), action, reward, normalize(next_obs), terminal])
        terms = "qf1_loss", "qf2_loss", "cql_min_qf1_loss", "cql_min_qf2_loss"
        return {"critic_loss": sum(log[name] for name in terms), "actor_loss": log["policy_loss"]}

    return Learner(
        update,
        lambda obs, action: q1(normalize(obs), torch.tensor(action)).detach().numpy(),
        lambda obs: actor(normalize(obs), deterministic=True)[0].detach().numpy(),
    )


OTHERS = {
    ("cql", "corl"): corl_cql,
    ("cql", "d3rlpy"): from_d3rlpy,
    ("edac", "corl"): corl_edac,
    ("rebrac", "d3rlpy"): from_d3rlpy,
}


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
    learner = OTHERS[options.script, options.whose](options, dataset)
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
    add("whose", choices=["ours", "corl", "d3rlpy"])
    add("--dataset", required=True, help="a file of halfcheetah-medium")
    add("--steps", type=int, required=True, help=f"updates; a multiple of {2 * LOGS}")
    add("--seed", type=int, default=0)
    add("--corl", type=Path, default="CORL", help="a clone of github.com/corl-team/CORL")
    add("--peers", type=Path, default="~/.cache/onefile-rl/peers", help="where d3rlpy installs")
    add("--out", type=Path, default="runs/cross-check", help="the folder for the log")
    options = parser.parse_args()
    if options.steps <= 0 or options.steps % (2 * LOGS):
        parser.error(f"--steps must be a positive multiple of {2 * LOGS}")
    if options.whose != "ours" and (options.script, options.whose) not in OTHERS:
        parser.error(f"the other implementations are: {', '.join(map(' '.join, OTHERS))}")
    if options.whose == "corl" and not (options.corl / "algorithms/offline").is_dir():
        parser.error(f"{options.corl} is not a clone of CORL; name one with --corl")

    options.out.mkdir(parents=True, exist_ok=True)
    logged = ours(options) if options.whose == "ours" else theirs(options)
    rows = [{key: row[key] for key in KEPT if key in row} for row in logged]
    log = options.out / f"{options.script}-{options.whose}-seed{options.seed}.jsonl"
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"wrote {log}")


if __name__ == "__main__":
    main()
