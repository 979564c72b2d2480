"""AWAC: Advantage-Weighted Actor-Critic (Nair et al., arXiv 2006.09359), as CORL runs it.

The critics learn the policy's own Q. The actor imitates the data, the more so where the data's
action is better than its own. With ã from the policy:

    critics  (Q(s,a) - r - γ Q(s',ã'))²
    actor    -exp((Q(s,a) - Q(s,ã)) / λ) log π(a|s)

    python offline/awac.py --env hopper-medium-v2 --seed 0
"""

import copy
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive  # their ranges are checked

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
    temperature: Positive = 0.3333  # λ: the lower, the more the best actions alone are imitated
    max_weight: Annotated[float, "(0, inf]"] = 100.0  # cap on the advantage weights
    discount: Fraction = 0.99  # γ
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    normalize: bool = True  # standardise observations by the dataset's statistics
    log_std_min: float = -20.0  # lower clamp on log σ
    log_std_max: float = 2.0  # upper clamp on log σ
    actor_layers: Count = 3  # hidden layers in the actor
    critic_layers: Count = 3  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, which are CORL's for locomotion. CORL has no settings for OGBench,
# whose long mazes take the discount that is usual there. A flag overrides its preset.
OGBENCH = dict(final_eval_episodes=50)
PRESETS: runs.Presets = {
    "adroit": dict(temperature=0.1),
    "antmaze": dict(temperature=0.1, reward_shift=-1.0),
    "maze2d": dict(temperature=0.1),
    "ogbench": OGBENCH,
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-antmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(discount=0.995),
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = [torch.from_numpy(dataset.columns[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        self.transitions.reward.mul_(args.reward_scale).add_(args.reward_shift)

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


class Normalizer(nn.Module):
    """Standardises observations by the dataset's mean and standard deviation."""

    def __init__(self, obs: Tensor, enabled: bool) -> None:
        super().__init__()
        size = obs.shape[1]
        self.mean = nn.Buffer(obs.mean(0) if enabled else torch.zeros(size))
        self.std = nn.Buffer(obs.std(0, correction=0) + 1e-3 if enabled else torch.ones(size))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std


class Gaussian(NamedTuple):
    """N(mean, σ) at each state of a batch. The mean is not squashed, so samples are clipped."""

    mean: Tensor
    log_std: Tensor

    def sample(self) -> Tensor:
        return (self.mean + self.log_std.exp() * torch.randn_like(self.mean)).clamp(-1, 1)

    def log_prob(self, action: Tensor) -> Tensor:
        error = (action - self.mean) / self.log_std.exp()
        return -(0.5 * error.square() + self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


class Actor(nn.Module):
    """Its σ does not depend on the state."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
            inputs = args.hidden_dim
        self.net.append(speed.LastLinear(inputs, action_dim))
        self.log_std = nn.Parameter(torch.zeros(action_dim))
        self.log_std_range = (args.log_std_min, args.log_std_max)

    def forward(self, obs: Tensor) -> Gaussian:
        return Gaussian(self.net(obs), self.log_std.clamp(*self.log_std_range))


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    net = nn.Sequential()
    for _ in range(args.critic_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return net.append(speed.LastLinear(inputs, 1))


class TwinCritic(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.q1 = critic_network(args, obs_dim + action_dim)
        self.q2 = critic_network(args, obs_dim + action_dim)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([obs, action], -1)
        return self.q1(inputs).squeeze(-1), self.q2(inputs).squeeze(-1)

    def min(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.minimum(*self(obs, action))


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = transitions.obs.shape[1]
        action_dim = transitions.action.shape[1]
        self.normalize = Normalizer(transitions.obs, enabled=args.normalize)
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs)).mean

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        next_obs = self.normalize(batch.next_obs)

        # Q: bootstraps from an action that the policy draws
        with torch.no_grad():
            next_q = self.critic_target.min(next_obs, self.actor(next_obs).sample())
            target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        q1, q2 = self.critic(obs, batch.action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        polyak(self.critic_target, self.critic, args.polyak)

        # π: imitates the data. The Q of one action of its own stands in for V.
        policy = self.actor(obs)
        with torch.no_grad():
            q = self.critic.min(obs, batch.action)
            value = self.critic.min(obs, policy.sample())
            advantage = q - value
            weight = (advantage / args.temperature).exp().clamp(max=args.max_weight)
        actor_loss = -(weight * policy.log_prob(batch.action)).mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            **runs.spread(q=q, v=value, advantage=advantage),
            "clipped_weights": (weight >= args.max_weight).float().mean(),
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }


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
