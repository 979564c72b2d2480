"""SAC: Soft Actor-Critic (Haarnoja et al., arXiv 1812.05905), as CleanRL's sac_continuous_action.

With ã from the policy, and n the number of an action's dimensions:

    critics  Σᵢ (Qᵢ(s,a) - r - γ (1 - d) (min of the targets at (s',ã') - α log π(ã'|s')))²
    actor    α log π(ã|s) - min of the Qᵢ(s,ã)
    log α    -α (log π(ã|s) - n)

The run keeps its first rows and its earlier actors, for tools/record_sets.py to make datasets of.

    python online/sac_continuous.py --env Hopper-v5 --seed 0
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "Hopper-v5"  # a Gymnasium id, your own module:Id, or a benchmark's name
    steps: Count = 1_000_000  # steps in the task
    warmup_steps: Annotated[int, "[0, inf)"] = 5000  # of those, with uniform actions and no update
    buffer_size: Count = 1_000_000  # batches come from this many of the latest rows
    discount: Fraction = 0.99  # γ
    polyak: Fraction = 0.005  # how far the targets move at each step
    policy_delay: Count = 2  # the actor and α make this many updates, once in this many steps
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 1e-3  # Adam's rate for the critics and log α
    # standardise observations by running statistics; off on published tasks, as in the paper
    normalize_obs: bool = field(default=True, metadata={"former": False})
    log_std_min: float = -5.0  # lower bound on log σ
    log_std_max: float = 2.0  # upper bound on log σ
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
    """A row for each step. The first `capacity` rows stay for good, as medium-replay data is made
    of them, and later ones go into a ring behind them. Whatever changes here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces, device: torch.device) -> None:
        obs = (spaces["obs_dim"],)
        action = (np.size(spaces["action_low"]),)
        shapes = dict(obs=obs, action=action, reward=(), next_obs=obs, terminal=(), timeout=())
        self.columns = {name: torch.zeros(0, *shapes[name], device=device) for name in shapes}
        self.count = torch.tensor(0, device=device)  # a tensor, so growing never recompiles
        self.capacity = 0
        self.actors: dict[int, Tensor] = {}  # earlier weights, by step
        self.room = min(args.steps, 2 * args.buffer_size)
        row_bytes = 4 * sum(map(math.prod, shapes.values()))
        runs.check_memory(3 * self.room * row_bytes, "lower --buffer-size")  # saving copies it

    def make_room(self, capacity: int) -> None:
        """Once any checkpoint is loaded, since a resumed run may be given more steps."""
        if capacity != self.capacity and self.count > min(capacity, self.capacity):
            raise runs.UserError(f"its rows are laid out for --buffer-size {self.capacity}")
        self.capacity = capacity
        for name, column in self.columns.items():
            self.columns[name] = column.new_zeros(self.room, *column.shape[1:])
            self.columns[name][: len(column)] = column[: self.room]

    def add(self, step: int, row: dict[str, Tensor | float]) -> None:
        place = step % self.capacity + self.capacity * (step >= self.capacity)
        for name, column in self.columns.items():
            column[place] = row[name]
        self.count.fill_(step + 1)

    def sample(self, size: int) -> Batch:
        draws = torch.randint(2**62, (size,), device=self.count.device)
        steps = self.count - 1 - draws % self.count.clamp(max=self.capacity)
        places = steps % self.capacity + self.capacity * (steps >= self.capacity)
        return Batch(*[self.columns[name].index_select(0, places) for name in Batch._fields])

    def keep_actor(self, actor: nn.Module, step: int, updates: int) -> None:
        """Every 64 updates, and later eight times in each doubling: a task may be learned in the
        first thousandth of a run, or take all of it."""
        if updates % max(64, 2 ** updates.bit_length() // 16) == 0:
            self.actors[step] = nn.utils.parameters_to_vector(actor.parameters()).detach()


class Normalizer(nn.Module):
    """Standardises observations by the mean and deviation of all seen so far. Those two are frozen
    parameters of the actor, so that an earlier actor is kept with its own."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))
        self.mean = nn.Parameter(torch.zeros(size), requires_grad=False)
        self.scale = nn.Parameter(torch.zeros(size), requires_grad=False)

    def add(self, obs: Tensor) -> None:
        count, mean, squares = self.moments  # Welford's sums
        shift = obs - mean
        mean += shift / count.add_(1)
        squares += shift * (obs - mean)
        self.mean.copy_(mean)
        self.scale.copy_((count / squares).sqrt().where(squares > 0, 0))  # 0 until it has varied

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) * self.scale).clamp(-10, 10)


class Actor(nn.Module):
    """The distribution of tanh(u), with u from N(mean, σ)."""

    def __init__(self, args: Args, obs_dim: int, half_range: Tensor) -> None:
        super().__init__()
        self.log_std_range = (args.log_std_min, args.log_std_max)
        # The density is in the task's units. In a narrower range than this no policy could reach
        # the target entropy, and α would grow without end.
        self.half_range = nn.Buffer(half_range.clamp(min=0.25), persistent=False)
        self.normalize = Normalizer(obs_dim) if args.normalize_obs else nn.Identity()
        self.net = nn.Sequential()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
            inputs = args.hidden_dim
        self.mean = speed.LastLinear(inputs, len(half_range))
        self.log_std = speed.LastLinear(inputs, len(half_range))

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.net(obs)
        low, high = self.log_std_range
        return self.mean(hidden), low + (high - low) / 2 * (self.log_std(hidden).tanh() + 1)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log-density."""
        mean, log_std = self(obs)
        noise = torch.randn_like(mean)
        action = (mean + log_std.exp() * noise).tanh()
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = (self.half_range * (1 - action.square()) + 1e-6).log()
        return action, (log_normal - log_slope).sum(-1)


class TwinCritic(nn.Module):
    """Two critics. A layer's weights are (critic, input, output), so it is one batched product."""

    def __init__(self, args: Args, inputs: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for outputs in [args.hidden_dim] * args.critic_layers + [1]:
            bound = 1 / math.sqrt(inputs)  # as in nn.Linear
            self.weights.append(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(2, 1, outputs).uniform_(-bound, bound))
            inputs = outputs

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q as (critic, row)."""
        hidden = torch.cat([obs, action], -1).expand(2, -1, -1)
        for layer in range(len(self.weights) - 1):
            hidden = torch.baddbmm(self.biases[layer], hidden, self.weights[layer]).relu_()
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would round a Q of 500
            return torch.baddbmm(self.biases[-1], hidden.float(), self.weights[-1]).squeeze(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. Its actions are in [-1, 1]."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        low, high = torch.tensor([spaces["action_low"], spaces["action_high"]]).reshape(2, -1)
        self.action_dim = len(low)
        self.actor = Actor(args, spaces["obs_dim"], (high - low) / 2)
        self.critic = TwinCritic(args, spaces["obs_dim"] + self.action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(0.0))
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.alpha_optimizer = speed.adam([self.log_alpha], args.critic_lr)

    def act(self, obs: Tensor) -> Tensor:
        mean, _ = self.actor(self.actor.normalize(obs))
        return mean.tanh()

    def explore(self, obs: Tensor) -> Tensor:
        mean, log_std = self.actor(self.actor.normalize(obs))
        return (mean + log_std.exp() * torch.randn_like(mean)).tanh()

    def act_uniformly(self, obs: Tensor) -> Tensor:
        return 2 * torch.rand(len(obs), self.action_dim, device=obs.device) - 1

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, actor_steps: bool = True) -> Metrics:
        args = self.args
        obs = self.actor.normalize(batch.obs)
        next_obs = self.actor.normalize(batch.next_obs)
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(next_obs)
            next_q = self.critic_target(next_obs, next_action).amin(0)
            next_value = next_q - self.log_alpha.exp() * next_log_prob
            target = batch.reward + args.discount * (1 - batch.terminal) * next_value
        q = self.critic(obs, batch.action)
        critic_loss = (q - target).square().mean(1).sum()
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        polyak(self.critic_target, self.critic, args.polyak)

        metrics = {"critic_loss": critic_loss, **runs.spread(q=q), "critic_grad_norm": critic_grad}
        if actor_steps:
            for _ in range(args.policy_delay):  # which makes up for the steps that it sat out
                metrics |= self.update_actor(obs)
        return metrics

    def update_actor(self, obs: Tensor) -> Metrics:
        alpha = self.log_alpha.detach().exp()
        action, log_prob = self.actor.sample(obs)
        actor_loss = (alpha * log_prob - self.critic(obs, action).amin(0)).mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)

        # α is tuned to hold the new actor's entropy at minus the action's dimensions
        with torch.no_grad():
            entropy = -self.actor.sample(obs)[1].mean()
        alpha_loss = self.log_alpha.exp() * (entropy + self.action_dim)
        speed.descend(self.alpha_optimizer, alpha_loss)
        return {
            "actor_loss": actor_loss,
            "alpha_loss": alpha_loss,
            "alpha": alpha,
            "entropy": entropy,
            "actor_grad_norm": actor_grad,
        }


# ---- Playing the task ----


@torch.no_grad()
def take_step(
    collector: tasks.Collector, policy: tasks.Policy, explore: Callable[[Tensor], Tensor]
) -> dict[str, Tensor | float]:
    """The step as the row that a dataset would hold."""
    obs = torch.from_numpy(policy.from_task(collector.observe())).to(policy.device)
    if policy.agent.args.normalize_obs:
        policy.agent.actor.normalize.add(obs[0])
    if collector.lengths[0] == 0:
        policy.reset()
    action = explore(obs)
    step = collector.step(policy.to_task(action.cpu().numpy()))
    terminal = step.dataset_terminal[0]  # a time limit is no terminal
    return {
        "obs": obs[0],
        "action": action[0],
        "reward": float(step.dataset_reward[0]),
        "next_obs": torch.from_numpy(policy.from_task(step.next_obs[0]))[0],
        "terminal": float(terminal),
        "timeout": float(step.ended[0] and not terminal),
    }


# ---- Evaluation and training ----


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
    spaces = tasks.read_spaces(lambda: make_env(args.env))
    if np.abs(tasks.action_bounds(spaces)).max() >= 1e30:  # the largest float stands for no bound
        raise runs.UserError(f"SAC squashes its actions, so give {args.env} finite bounds")
    buffer = Buffer(args, spaces, device)
    with device:
        agent = Agent(args, spaces)
    policy = tasks.Policy(agent, spaces)
    collector = tasks.Collector(lambda: make_env(args.env), spaces, args.seed)

    def collect(explore: Callable[[Tensor], Tensor]) -> None:
        buffer.add(run.step, take_step(collector, policy, explore))
        for step, episode in collector.pop_finished(run.step + 1):
            run.log("episode", episode, step)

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
        buffer.make_room(args.buffer_size)
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            if run.step < args.warmup_steps:
                collect(agent.act_uniformly)
                run.advance({})
            else:
                collect(agent.explore)
                step = run.step + 1
                metrics = update(step % args.policy_delay == 0)
                buffer.keep_actor(agent.actor, step, updates=step - args.warmup_steps)
                run.advance(metrics)
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
