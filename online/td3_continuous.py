"""TD3: Twin Delayed DDPG (Fujimoto et al., arXiv 1802.09477), as CleanRL's td3_continuous_action.

With bars for the slow copies, and a' the slow actor's action at s' plus a little clipped noise:

    critics  Σᵢ (Qᵢ(s,a) - r - γ (1 - d) min Q̄(s',a'))²
    actor    -Q₁(s,μ(s))                                   at every second update

    python online/td3_continuous.py --env HalfCheetah-v5 --seed 0
"""

import copy
import functools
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

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "HalfCheetah-v5"  # a Gymnasium id, your own module:Id, or a benchmark's name
    steps: Count = 1_000_000  # steps in the task
    warmup_steps: Annotated[int, "[0, inf)"] = (
        25_000  # of those, with uniform actions and no update
    )
    buffer_size: Count = 1_000_000  # batches come from this many of the latest rows
    explore_noise: Weight = 0.1  # σ of the noise on the actions that are played
    target_noise: Weight = 0.2  # σ of the noise on a'
    noise_clip: Weight = 0.5  # which is clipped to ± this
    policy_delay: Count = 2  # updates for each step of the actor and of the slow copies
    discount: Fraction = 0.99  # γ
    polyak: Fraction = 0.005  # how far the slow copies then move
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    normalize_obs: bool = (
        True  # standardise observations by running statistics; off on published tasks
    )
    actor_layers: Count = 2  # hidden layers in the actor
    critic_layers: Count = 2  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Buffer:
    """A ring of the latest transitions. Whatever changes here is checkpointed."""

    def __init__(self, spaces: tasks.Spaces, device: torch.device) -> None:
        obs = (spaces["obs_dim"],)
        shapes = (obs, (np.size(spaces["action_low"]),), (), obs, ())
        self.columns = [torch.zeros(0, *shape, device=device) for shape in shapes]
        self.row_bytes = 4 * sum(map(math.prod, shapes))
        self.count = torch.tensor(0, device=device)  # a tensor, so growing never recompiles

    def make_room(self, size: int) -> None:
        """Once any checkpoint is loaded, since a resumed run may be given more steps."""
        runs.check_memory(3 * size * self.row_bytes, "lower --buffer-size")  # saving copies it
        before = len(self.columns[0])
        if size != before and self.count > min(size, before):
            raise runs.UserError(f"its rows are laid out for --buffer-size {before}")
        for k, column in enumerate(self.columns):
            self.columns[k] = column.new_zeros(size, *column.shape[1:])
            self.columns[k][:before] = column[:size]

    def add(self, batch: Batch) -> None:
        places = self.count + torch.arange(len(batch.obs), device=self.count.device)
        places %= len(self.columns[0])
        for column, rows in zip(self.columns, batch, strict=True):
            column.index_copy_(0, places, rows)
        self.count += len(places)

    def sample(self, size: int) -> Batch:
        draws = torch.randint(2**62, (size,), device=self.count.device)
        rows = draws % self.count.clamp(max=len(self.columns[0]))
        return Batch(*[column.index_select(0, rows) for column in self.columns])


class Normalizer(nn.Module):
    """Standardises observations by the mean and deviation of all seen so far."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.active = args.normalize_obs
        self.moments = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size))
        self.scale = nn.Buffer(torch.zeros(size))

    def add(self, rows: Tensor) -> None:
        if not self.active:
            return
        count, mean, squares = self.moments  # Welford's sums
        mean.copy_(mean.where(count > 0, rows[0]))
        shift = rows - mean
        mean += shift.sum(0) / count.add_(len(rows))
        squares += (shift * (rows - mean)).sum(0)
        self.mean.copy_(mean)
        self.scale.copy_((count / squares).sqrt().where(squares > 0, 0))  # 0 until it has varied

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) * self.scale).clamp(-10, 10) if self.active else obs


def network(inputs: int, hidden: list[int], outputs: int) -> nn.Sequential:
    net = nn.Sequential()
    for width in hidden:
        net.extend([nn.Linear(inputs, width), nn.ReLU(inplace=True)])
        inputs = width
    return net.append(speed.LastLinear(inputs, outputs))


class TwinCritic(nn.Module):
    def __init__(self, args: Args, inputs: int) -> None:
        super().__init__()
        self.q1 = network(inputs, [args.hidden_dim] * args.critic_layers, 1)
        self.q2 = network(inputs, [args.hidden_dim] * args.critic_layers, 1)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([obs, action], -1)
        return self.q1(inputs).squeeze(-1), self.q2(inputs).squeeze(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. Its actions are in [-1, 1]."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        obs_dim = spaces["obs_dim"]
        self.action_dim = np.size(spaces["action_low"])
        self.normalize = Normalizer(args, obs_dim)
        hidden = [args.hidden_dim] * args.actor_layers
        self.actor = network(obs_dim, hidden, self.action_dim).append(nn.Tanh())
        self.critic = TwinCritic(args, obs_dim + self.action_dim)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs))

    def explore(self, obs: Tensor) -> Tensor:
        action = self.act(obs)
        return (action + self.args.explore_noise * torch.randn_like(action)).clamp(-1, 1)

    def act_uniformly(self, obs: Tensor) -> Tensor:
        return 2 * torch.rand(len(obs), self.action_dim, device=obs.device) - 1

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, actor_steps: bool = True) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        next_obs = self.normalize(batch.next_obs)

        # The noise keeps the actor from exploiting a narrow peak of Q
        noise = args.target_noise * torch.randn_like(batch.action)
        noise = noise.clamp(-args.noise_clip, args.noise_clip)
        next_action = (self.actor_target(next_obs) + noise).clamp(-1, 1)
        next_q = torch.minimum(*self.critic_target(next_obs, next_action))
        target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        q1, q2 = self.critic(obs, batch.action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        metrics = {"critic_loss": critic_loss, **runs.spread(q=q1), "critic_grad_norm": critic_grad}
        if not actor_steps:
            return metrics

        actor_loss = -self.critic.q1(torch.cat([obs, self.actor(obs)], -1)).mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        polyak(self.actor_target, self.actor, args.polyak)
        polyak(self.critic_target, self.critic, args.polyak)
        return metrics | {"actor_loss": actor_loss, "actor_grad_norm": actor_grad}


@torch.no_grad()
def take_step(collector: tasks.Collector, policy: tasks.Policy, uniformly: bool) -> Batch:
    agent = policy.agent

    def tensor(values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32)).to(policy.device)

    obs = tensor(collector.observe())
    agent.normalize.add(obs)
    action = agent.act_uniformly(obs) if uniformly else agent.explore(obs)
    step = collector.step(policy.to_task(action.cpu().numpy()))
    return Batch(obs, action, tensor(step.reward), tensor(step.next_obs), tensor(step.terminated))


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
        total += float(reward)
        if terminated or truncated:
            score = tasks.normalized_score(env, total, info["success"])
            return {"return": total, "score": score, "success_rate": info["success"]}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces)
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    if tasks.is_published(args.env):
        args = runs.fill(args, normalize_obs=False)
    args, device = runs.set_up(args)
    if args.warmup_steps >= args.steps:
        raise runs.UserError(f"--steps must be above --warmup-steps {args.warmup_steps}")
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make)
    if np.abs(tasks.action_bounds(spaces)).max() >= 1e30:  # the largest float stands for no bound
        raise runs.UserError(f"TD3 squashes its actions, so give {args.env} finite bounds")
    buffer = Buffer(spaces, device)
    with device:
        agent = Agent(args, spaces)
    policy = tasks.Policy(agent, spaces)
    collector = tasks.Collector(make, spaces, args.seed)

    def sample_and_update(actor_steps: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), actor_steps)

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, args.steps - args.warmup_steps)
    with (
        collector,
        runs.Run(args, agent, spaces, buffer=buffer, episodes=collector.progress) as run,
    ):
        buffer.make_room(min(args.buffer_size, args.steps))
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            warm = run.step < args.warmup_steps
            buffer.add(take_step(collector, policy, uniformly=warm))
            for step, episode in collector.pop_finished(run.step + 1):
                run.log("episode", episode, step)
            run.advance({} if warm else update((run.step + 1) % args.policy_delay == 0))
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
