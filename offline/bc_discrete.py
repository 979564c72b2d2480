"""BC: behavioural cloning for discrete actions, the baseline that uses no rewards.

With g the softmax over the actions that are allowed, it plays the likeliest, and minimises

    -log g(a|s)  +  β · mean over those actions of (log g)²

The second term is d3rlpy's, and is off by default: it pulls g hard towards uniform.
With --top-fraction it learns from the best episodes alone: %BC (Chen et al., arXiv 2106.01345).

    python offline/bc_discrete.py --env none --dataset logs.hdf5
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "none"  # a Minari set; with --dataset, any task with Discrete actions, or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # d3rlpy takes that library's settings
    steps: Count = 5000  # updates
    top_fraction: Annotated[float, "(0, 1]"] = 1.0  # keep this share of episodes, the best first
    beta: Weight = 0.0  # β
    lr: Positive = 1e-3  # Adam's rate
    cosine: bool = True  # decay it to 0 over the run
    layers: Count = 2  # hidden layers
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults
PRESETS: runs.Presets = {
    "d3rlpy": dict(beta=0.5, cosine=False, batch_size=100, units="raw"),
}


class Batch(NamedTuple):
    """States and the data's actions, which are counted from 0."""

    obs: Tensor
    mask: Tensor  # true for the actions that are allowed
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


def network(args: Args, inputs: int, actions: int) -> nn.Sequential:
    """A logit for each action."""
    net = nn.Sequential()
    for _ in range(args.layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return net.append(speed.LastLinear(inputs, actions))


def only_allowed(values: Tensor, mask: Tensor) -> Tensor:
    """So low for a forbidden action that no maximum or softmax takes it."""
    return values.masked_fill(~mask, -1e30)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        self.actor = network(args, transitions.obs.shape[1], transitions.mask.shape[1])
        self.updates = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = speed.adam(self.actor.parameters(), self.lr)

    def act(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        values = self.actor(obs)
        return (values if mask is None else only_allowed(values, mask)).argmax(-1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        progress = self.updates / args.steps
        self.lr.fill_(args.lr).mul_(0.5 * (1 + torch.cos(math.pi * progress)) if args.cosine else 1)
        self.updates.add_(1)

        log_probs = only_allowed(self.actor(batch.obs), batch.mask).log_softmax(-1)
        cross_entropy = -log_probs.gather(1, batch.action[:, None]).mean()
        penalty = log_probs.where(batch.mask, 0).square().sum() / batch.mask.sum()
        actor_loss = cross_entropy + args.beta * penalty
        grad_norm = speed.descend(self.optimizer, actor_loss)
        accuracy = (log_probs.argmax(-1) == batch.action).float().mean()
        return {"actor_loss": actor_loss, "accuracy": accuracy, "grad_norm": grad_norm}


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, info = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        action = policy(obs[None], info.get("action_mask"))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        if terminated or truncated:
            score = tasks.normalized_score(env, total, info["success"])  # None if the task has none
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
    args = runs.apply_preset(args, PRESETS, [])
    args, device = runs.set_up(args)
    like = runs.earlier_spaces(args)
    dataset = data.load(
        args.env, args.dataset, units=args.units, reserve=args.reserve, like=like, discrete=True
    )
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
