"""GCBC: goal-conditioned behaviour cloning, as in OGBench (Park et al., arXiv 2410.20092).

Whatever an episode went on to reach, its actions were a way to get there. So with g an observation
from later in the same episode, the actor minimises

    - log N(a; μ(s, g), I)

The data needs no rewards and no goals.

    python goal_conditioned/gcbc.py --env pointmaze-medium-navigate-v0 --seed 0
"""

import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Positive  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = functools.partial(tasks.make_env, goals="observation")
GOALS = 5  # which an evaluation takes in turn, as in OGBench


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "pointmaze-medium-navigate-v0"  # OGBench's name; with --dataset, any task
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    steps: Count = 1_000_000  # updates
    final_eval_episodes: runs.Episodes = 250  # behind the final score; the five goals take turns
    lr: Positive = 3e-4  # Adam's rate
    layers: Count = 3  # hidden layers in the actor
    hidden_dim: Count = 512  # units in a hidden layer
    batch_size: Count = 1024  # transitions in an update


class Batch(NamedTuple):
    """Steps (s, a) with their goals, and with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    actor_goal: Tensor


class Buffer:
    """The dataset, in time order. A goal is the observation of some row, or its achieved_goal."""

    def __init__(self, dataset: data.Dataset, device: torch.device) -> None:
        self.obs = torch.from_numpy(dataset.columns["obs"]).to(device)
        self.goal = self.obs[:, slice(*dataset.spaces.get("goal_columns", [None]))]
        self.action = torch.from_numpy(dataset.columns["action"]).to(device)
        lengths = torch.from_numpy(dataset.lengths).to(device)
        self.last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)  # of each row's episode

    def later(self, rows: Tensor) -> Tensor:
        """For each row, one that is uniform over the rest of its episode."""
        last = self.last[rows]
        first = torch.minimum(rows + 1, last)
        return first + (torch.rand(len(rows), device=rows.device) * (last - first)).round().long()

    def sample(self, size: int) -> Batch:
        rows = torch.randint(len(self.obs), (size,), device=self.obs.device)
        return Batch(self.obs[rows], self.action[rows], self.goal[self.later(rows)])


class Actor(nn.Module):
    """N(μ(s, g), I), with a mean that is not squashed and starts near 0."""

    def __init__(self, args: Args, inputs: int, outputs: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for _ in range(args.layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), nn.GELU(approximate="tanh")])
            inputs = args.hidden_dim
        self.net.append(speed.LastLinear(inputs, outputs))
        for layer in self.net:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight, gain=0.1 if layer is self.net[-1] else 1.0)
                nn.init.zeros_(layer.bias)

    def forward(self, obs: Tensor, goal: Tensor) -> Tensor:
        return self.net(torch.cat([obs, goal], -1))


def log_prob(mean: Tensor, sample: Tensor) -> Tensor:
    return -0.5 * ((sample - mean).square() + math.log(2 * math.pi)).sum(-1)


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        obs_dim = spaces["obs_dim"]
        inputs = obs_dim + spaces.get("goal_dim", obs_dim)  # an observation and a goal
        action_dim = np.size(spaces["action_low"])
        self.actor = Actor(args, inputs, action_dim)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.lr)

    def act(self, obs: Tensor, goal: Tensor) -> Tensor:
        return self.actor(obs, goal).clamp(-1, 1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        actor_loss = -log_prob(self.actor(batch.obs, batch.actor_goal), batch.action).mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        return {"actor_loss": actor_loss, "actor_grad_norm": actor_grad}


def distance(obs: np.ndarray, goal: np.ndarray, spread: np.ndarray) -> float:
    """The root mean square over the columns, each in units of its spread in the data."""
    unit = np.where(spread > 0, spread, np.inf)
    return float(np.sqrt(np.square((obs.ravel() - goal.ravel()) / unit).mean()))


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    """The seed picks one of five goals. A task that sets no goal is given one from the data. It
    cannot tell success then, so the return is minus the nearest that the episode came."""
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    number = seed % GOALS + 1
    obs, start = env.reset(seed=seed, options={"task_id": number})
    goal = start.get("goal", np.array(policy.spaces["goals"][number - 1]))
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    spread = np.array(policy.spaces["obs_std"])
    total = 0.0
    nearest = math.inf
    over = False
    while not over:
        action = policy(np.array([{"observation": obs, "desired_goal": goal}]))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        goal = info.get("desired_goal", goal)  # which may move
        if "goal" not in start:
            nearest = min(nearest, distance(obs, goal, spread))
        over = terminated or truncated
    if "goal" not in start:
        return {"return": -nearest}
    success = info["success"]  # None if the task never tells, which leaves no score
    figures = {"return": total, "score": success and 100 * success, "success_rate": success}
    return figures | {f"goal{number}_success": success}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env, args.dataset) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    in_turn = [seed % 2**28 * GOALS + k % GOALS for k, seed in enumerate(seeds)]  # below 2**31
    return runs.summarize(runs.in_parallel(play, in_turn, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU: `policy({"observation": obs, "desired_goal": goal})`."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces)
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    args, device = runs.set_up(args)
    earlier = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, goals=True, units=args.units, like=earlier)
    buffer = Buffer(dataset, device)
    with device:
        agent = Agent(args, dataset.spaces)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:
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
