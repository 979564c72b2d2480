"""TC-IQL: Trajectory-Consistent Implicit Q-Learning.

IQL (Kostrikov et al., arXiv 2110.06169) whose actor also matches how the demonstrator's action
changes from step to step, and follows Q only near the data. With w = min(exp(β (Q - V)), 100), w'
the same at (s', a'), and d = 1 on a terminal, the actor minimises

    - w log π(a|s)
    + 0.05 (1 - d) √(w w') / E√(w w') · gap(μ(s') - μ(s), a' - a)
    - 0.01 exp(-gap(μ(s), a) / 0.5) Q(s, μ(s)) / E|Q|

A gap is a mean squared distance, in units of the data's spread. The gradient passes through
neither the weights nor the exponential. A benchmark's observations are used as they are.

Source: first written for MLS-Bench. Parent: custom_adroit.py, which has the first term alone.

    python offline/tc_iql_adroit.py --env pen-human-v1 --seed 0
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
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "pen-human-v1"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    delta_coef: Weight = 0.05  # weight of the term that matches the change in action
    q_coef: Weight = 0.01  # weight of the term that follows Q
    gate_width: Positive = 0.5  # the gap from the data's action at which the Q term fades to 1/e
    action_std_floor: Positive = 0.10  # least unit of a gap between actions
    delta_std_floor: Positive = 0.05  # least unit of a gap between changes in action
    q_scale_floor: Positive = 1.0  # least E|Q|, which divides the Q term
    expectile: Annotated[float, "(0, 1)"] = 0.8  # τ: the higher, the closer V is to the best Q
    beta: Weight = 3.0  # β: inverse temperature of the advantage weights
    max_weight: Annotated[float, "(0, inf]"] = 100.0  # cap on the advantage weights
    discount: Fraction = 0.99  # γ
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    value_lr: Positive = 3e-4  # Adam's rate for V
    cosine: bool = True  # decay the actor's rate to 0 over the run
    dropout: Annotated[float, "[0, 1)"] = 0.1  # after each hidden layer of the actor
    log_std_min: float = -20.0  # lower clamp on log σ
    log_std_max: float = 2.0  # upper clamp on log σ
    actor_layers: Count = 2  # hidden layers in the actor
    critic_layers: Count = 3  # hidden layers in each critic and in V
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, which are for Adroit. This method has no published settings for
# the other benchmarks, so it borrows IQL's, with its sizes on OGBench. A flag overrides its preset.
LARGE = dict(actor_layers=4, critic_layers=4, hidden_dim=512)
OGBENCH = LARGE | dict(expectile=0.9, beta=10.0, dropout=0.0, final_eval_episodes=50)
OGBENCH_ARM = OGBENCH | dict(hidden_dim=256)  # wider networks were found to overfit there
PRESETS: runs.Presets = {
    "antmaze": dict(expectile=0.9, beta=10.0, dropout=0.0, reward_shift=-1.0),
    "maze2d": dict(expectile=0.7, dropout=0.0),
    "kitchen": dict(expectile=0.7, beta=0.5),
    "ogbench": OGBENCH,
    "ogbench-antmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(beta=1.0, discount=0.995),
    "ogbench-cube": OGBENCH_ARM,
    "ogbench-scene": OGBENCH_ARM,
    "ogbench-puzzle": OGBENCH_ARM,
    "ogbench-cube-single": OGBENCH_ARM | dict(beta=1.0),
    "ogbench-cube-double": OGBENCH_ARM | dict(beta=0.3),
    "ogbench-puzzle-4x4": OGBENCH_ARM | dict(beta=3.0),
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', a', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor  # where an episode has none, the action itself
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


class Actor(nn.Module):
    """N(μ(s), σ), with a tanh mean and a σ that does not depend on the state."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
            if args.dropout:
                self.net.append(nn.Dropout(args.dropout))
            inputs = args.hidden_dim
        self.net.append(speed.LastLinear(inputs, action_dim))
        self.log_std = nn.Parameter(torch.zeros(action_dim))
        self.log_std_range = (args.log_std_min, args.log_std_max)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        log_std = self.log_std.clamp(*self.log_std_range)
        error = (action - self(obs)) / log_std.exp()
        return -(0.5 * error.square() + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    """From `inputs` numbers to one value: the shape of each Q and of V."""
    net = nn.Sequential()
    for _ in range(args.critic_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return net.append(speed.LastLinear(inputs, 1))


def value_network(args: Args, obs_dim: int) -> nn.Sequential:
    """V starts orthogonal, with a small last layer, so that its first values are near 0."""
    net = critic_network(args, obs_dim)
    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, gain=0.01 if layer is net[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return net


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


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    return (torch.where(error < 0, 1 - expectile, expectile) * error.square()).mean()


def gap(one: Tensor, other: Tensor, std: Tensor) -> Tensor:
    """Mean squared distance between two actions, in units of the data's spread."""
    return ((one - other) / (std + 1e-6)).square().mean(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


def cosine_decay(progress: Tensor) -> Tensor:
    return 0.5 * (1 + torch.cos(math.pi * progress))


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = transitions.obs.shape[1]
        action_dim = transitions.action.shape[1]
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.value = value_network(args, obs_dim)
        self.updates = nn.Buffer(torch.tensor(0))
        self.actor_lr = nn.Buffer(torch.tensor(args.actor_lr))
        self.actor_optimizer = speed.adam(self.actor.parameters(), self.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.value_optimizer = speed.adam(self.value.parameters(), args.value_lr)
        delta = transitions.next_action - transitions.action
        self.action_std = nn.Buffer(transitions.action.std(0).clamp(min=args.action_std_floor))
        self.delta_std = nn.Buffer(delta.std(0).clamp(min=args.delta_std_floor))

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(obs)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs, action = batch.obs, batch.action

        # V: an upper expectile of Q over the data's actions
        error = self.critic_target.min(obs, action) - self.value(obs).squeeze(-1)
        value_loss = expectile_loss(error, args.expectile)
        value_grad = speed.descend(self.value_optimizer, value_loss)

        # Q: bootstraps from V, so its loss needs no action from outside the data
        with torch.no_grad():
            value = self.value(obs).squeeze(-1)
            next_value = self.value(batch.next_obs).squeeze(-1)
        target = batch.reward + args.discount * (1 - batch.terminal) * next_value
        q1, q2 = self.critic(obs, action)
        critic_loss = 0.5 * (F.mse_loss(q1, target) + F.mse_loss(q2, target))
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        polyak(self.critic_target, self.critic, args.polyak)

        # π: imitates the data, the more so where the action was better than V
        q = self.critic_target.min(obs, action)
        advantage = q - value
        weight = self.weight(advantage)
        bc_loss = -(weight * self.actor.log_prob(obs, action.clamp(-1 + 1e-6, 1 - 1e-6))).mean()
        actor_loss = bc_loss
        terms = {"bc_loss": bc_loss}
        if args.delta_coef or args.q_coef:
            delta_loss, q_loss = self.trajectory_losses(batch, q, weight, next_value)
            actor_loss = bc_loss + args.delta_coef * delta_loss + args.q_coef * q_loss
            terms |= {"delta_loss": delta_loss, "actor_q_loss": q_loss}
        decay = cosine_decay(self.updates / args.steps) if args.cosine else 1
        self.actor_lr.fill_(args.actor_lr).mul_(decay)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)  # steps the actor alone

        self.updates.add_(1)
        return {
            "value_loss": value_loss,
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            **terms,
            **runs.spread(q=q, v=value, advantage=advantage),
            "clipped_weights": (weight >= args.max_weight).float().mean(),
            "value_grad_norm": value_grad,
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }

    def weight(self, advantage: Tensor) -> Tensor:
        return (self.args.beta * advantage).exp().clamp(max=self.args.max_weight)

    def trajectory_losses(
        self, batch: Batch, q: Tensor, weight: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        args = self.args
        mean = self.actor(batch.obs)  # μ(s). Each pass through the actor has its own dropout mask.
        next_mean = self.actor(batch.next_obs)

        # A change of action is worth copying only if the steps on both sides of it were good
        next_q = self.critic_target.min(batch.next_obs, batch.next_action)
        pair_weight = (weight * self.weight(next_q - next_value)).sqrt()
        pair_weight = (1 - batch.terminal) * pair_weight / (pair_weight.mean() + 1e-6)
        delta_gap = gap(next_mean - mean, batch.next_action - batch.action, self.delta_std)
        delta_loss = (pair_weight * delta_gap).mean()

        # Q can be trusted only near the data's action
        gate = (-gap(mean.detach(), batch.action, self.action_std) / args.gate_width).exp()
        q_scale = q.abs().mean().clamp(min=args.q_scale_floor)
        q_loss = -(gate * self.critic.min(batch.obs, mean)).mean() / q_scale
        return delta_loss, q_loss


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
