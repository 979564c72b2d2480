"""CQL: Conservative Q-Learning (Kumar et al., arXiv 2006.04779), for discrete actions.

Double DQN, with a term that lowers Q for the actions that the data did not take. With Q̄ a copy of
Q that is renewed now and then, and only the allowed actions in the argmax and the sum, it minimises

    huber(Q(s,a) - r - γ (1 - d) Q̄(s', argmax Q(s',·)))  +  α (logsumexp Q(s,·) - Q(s,a))

Rewards are divided by their root mean square, so α means the same in any units.

    python offline/cql_discrete.py --env none --dataset logs.hdf5
"""

import copy
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "none"  # a Minari set; with --dataset, any task with Discrete actions, or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # d3rlpy takes that library's settings
    steps: Count = 10_000  # updates
    alpha: Weight = 1.0  # α: higher keeps the policy nearer to the data's commonest action
    target_every: Count = 50  # updates between renewals of Q̄, each of which looks a step further
    discount: Fraction = 0.99  # γ
    normalize_reward: bool = True  # divide rewards by their root mean square
    lr: Positive = 1e-3  # Adam's rate
    cosine: bool = True  # decay it to 0 over the run
    layers: Count = 2  # hidden layers
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults. d3rlpy's are those of an Atari run of millions of updates.
PRESETS: runs.Presets = {
    "d3rlpy": dict(
        target_every=8000,
        normalize_reward=False,
        lr=6.25e-5,
        cosine=False,
        batch_size=32,
        units="raw",
    ),
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions that are counted from 0."""

    obs: Tensor
    mask: Tensor  # true for the actions that s allows
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_mask: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = {name: torch.from_numpy(dataset.columns[name]) for name in Batch._fields}
        if args.normalize_reward:
            size = columns["reward"].double().square().mean().sqrt().item()
            columns["reward"] = columns["reward"] / (size or 1)
        self.transitions = Batch(*[column.to(device) for column in columns.values()])

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


def network(args: Args, inputs: int, actions: int) -> nn.Sequential:
    """Q(s,·), with an output for each action."""
    net = nn.Sequential()
    for _ in range(args.layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return net.append(speed.LastLinear(inputs, actions))


def only_allowed(values: Tensor, mask: Tensor) -> Tensor:
    """So low for a forbidden action that no maximum or softmax takes it."""
    return values.masked_fill(~mask, -1e30)


def value_of(action: Tensor, all_q: Tensor) -> Tensor:
    return all_q.gather(1, action[:, None])[:, 0]


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        self.q = network(args, transitions.obs.shape[1], transitions.mask.shape[1])
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.updates = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = speed.adam(self.q.parameters(), self.lr)

    def act(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        values = self.q(obs)
        return (values if mask is None else only_allowed(values, mask)).argmax(-1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        progress = self.updates / args.steps
        self.lr.fill_(args.lr).mul_(0.5 * (1 + torch.cos(math.pi * progress)) if args.cosine else 1)
        self.updates.add_(1)

        # Double DQN: one network chooses the next action, and the other values it
        with torch.no_grad():
            next_action = self.act(batch.next_obs, batch.next_mask)
            next_q = value_of(next_action, self.q_target(batch.next_obs))
        target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        all_q = self.q(batch.obs)
        q = value_of(batch.action, all_q)
        td_loss = F.huber_loss(q, target)

        # Lowers Q for the actions that the data did not take, so that it is safe to act on
        cql_gap = (only_allowed(all_q, batch.mask).logsumexp(-1) - q).mean()

        critic_loss = td_loss + args.alpha * cql_gap
        grad_norm = speed.descend(self.optimizer, critic_loss)
        return {
            "critic_loss": critic_loss,
            "td_loss": td_loss,
            "cql_gap": cql_gap,
            **runs.spread(q=q),
            "grad_norm": grad_norm,
        }

    def renew_target(self) -> None:
        self.q_target.load_state_dict(self.q.state_dict())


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
            metrics = update()
            if run.step % args.target_every == 0:
                agent.renew_target()
            run.advance(metrics)  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
