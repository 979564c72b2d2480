"""BC: behavioural cloning, the baseline that uses no rewards.

    actor    mean (π(s) - a)²

With --top-fraction it learns from the best episodes alone: %BC (Chen et al., arXiv 2106.01345).

    python offline/bc.py --env hopper-medium-v2 --seed 0
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Positive  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "hopper-medium-v2"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    top_fraction: Annotated[float, "(0, 1]"] = 1.0  # keep this share of episodes, the best first
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    normalize: bool = True  # standardise observations by the dataset's statistics
    normalize_eps: Positive = 1e-3  # added to their standard deviation
    actor_layers: Count = 2  # hidden layers in the actor
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults. BC learns in the same way on every benchmark.
PRESETS: runs.Presets = {
    "antmaze": {},
    "maze2d": {},
    "kitchen": {},
    "ogbench": dict(final_eval_episodes=50),
}


class Batch(NamedTuple):
    """States and the data's actions, which are in [-1, 1]."""

    obs: Tensor
    action: Tensor


def best_rows(dataset: data.Dataset, fraction: float) -> np.ndarray:
    """A mask of the best episodes' rows. An unfinished episode has no return, so it is left out."""
    finished = np.count_nonzero(~np.isnan(dataset.returns))
    count = math.ceil(round(fraction * finished, 9))  # 0.07 * 100 is just above 7
    ranking = np.argsort(-dataset.returns, kind="stable")  # NaN sorts last
    best = np.zeros(len(dataset.returns), dtype=bool)
    best[ranking[:count]] = True
    if not dataset.lengths[best].any():
        raise runs.UserError("--top-fraction leaves no transitions: it keeps finished episodes")
    mean = dataset.returns[best].mean()
    runs.say(f"keeping the best {count:,} of {finished:,} episodes (mean return {mean:.1f})")
    return np.repeat(best, dataset.lengths)


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = [dataset.columns[name] for name in Batch._fields]
        if args.top_fraction < 1:
            rows = best_rows(dataset, args.top_fraction)
            columns = [column[rows] for column in columns]
        self.transitions = Batch(*[torch.from_numpy(column).to(device) for column in columns])

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


class Normalizer(nn.Module):
    """Standardises observations by the dataset's mean and standard deviation."""

    def __init__(self, args: Args, obs: Tensor) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros_like(obs[0]))
        self.std: Tensor = nn.Buffer(torch.ones_like(obs[0]))
        if args.normalize:
            self.mean = obs.mean(0)
            self.std = obs.std(0, correction=0) + args.normalize_eps

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std


def actor_network(args: Args, obs_dim: int, action_dim: int) -> nn.Sequential:
    """π(s), a deterministic action in [-1, 1]."""
    net = nn.Sequential()
    inputs = obs_dim
    for _ in range(args.actor_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return net.extend([speed.LastLinear(inputs, action_dim), nn.Tanh()])


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        obs_dim = transitions.obs.shape[1]
        action_dim = transitions.action.shape[1]
        self.normalize = Normalizer(args, transitions.obs)
        self.actor = actor_network(args, obs_dim, action_dim)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs))

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        actor_loss = F.mse_loss(self.act(batch.obs), batch.action)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        return {"actor_loss": actor_loss, "actor_grad_norm": actor_grad}


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
        total += float(reward)
        if terminated or truncated:
            # 0 and 100 are the benchmark's random and expert returns, or failure and success
            score = tasks.normalized_score(env, total, info["success"])
            return {"return": total, "score": score, "success_rate": info["success"]}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env, args.dataset) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU. The checkpoint holds all that the agent took from the data."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, runs.blank_batch(run_dir, Batch))
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    args = runs.apply_preset(args, PRESETS, tasks.preset_names(args.env))
    args, device = runs.set_up(args)
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
