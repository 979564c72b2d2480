"""A reward-normalised hybrid of IQL and TD3+BC.

IQL's V and critics, on rewards scaled so that returns span 1000, with a deterministic actor that
after a warm-up also takes TD3+BC's step up Q.
With the advantage u = Q - V, the three losses are

    V        |τ - 1(u < 0)| u²
    critics  (Q(s,a) - r - γ V(s'))²  +  κ relu(Q(s,π(s)) - V(s) - 0.05 E|Q|)
    actor    exp(β u) ‖π(s) - a‖²  +  b mean (π(s) - a)²  -  η α Q(s,π(s)) / E|Q|

Source: first written for MLS-Bench. The actor's loss is a reconstruction from the method's
description and constants. Parent: iql.py; weights also start orthogonal, and gradients are clipped.

    python offline/hybrid_iql_td3_bc.py --env hopper-medium-v2 --seed 0
"""

import copy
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
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "hopper-medium-v2"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env, or else by the data
    steps: Count = 1_000_000  # updates
    warmup_steps: Annotated[int, "[0, inf)"] = 5_000  # updates before the actor follows Q
    bc_coef: Weight = 0.25  # b: weight of plain imitation
    q_coef: Weight = 0.15  # η: weight of the term that follows Q
    conservative_coef: Weight = 0.10  # κ: weight of the penalty on Q above V
    margin: Weight = 0.05  # how far Q may exceed V unpenalised, as a share of E|Q|
    alpha: Weight = 2.5  # α: TD3+BC's scale for the Q term
    policy_delay: Count = 2  # updates for each one that follows Q
    max_grad_norm: Annotated[float, "(0, inf]"] = 10.0  # clip on each of the three gradients
    expectile: Annotated[float, "(0, 1)"] = 0.8  # τ: the higher, the closer V is to the best Q
    beta: Weight = 3.0  # β: inverse temperature of the advantage weights
    max_weight: Annotated[float, "(0, inf]"] = 100.0  # cap on the advantage weights
    discount: Fraction = 0.99  # γ
    return_span: Weight = 1000.0  # first scale rewards so that returns span this; 0: don't
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    value_lr: Positive = 3e-4  # Adam's rate for V
    cosine: bool = True  # decay the actor's rate to 0 over the run
    normalize: bool = True  # standardise observations by the dataset's statistics
    normalize_eps: Positive = 1e-3  # added to their standard deviation
    actor_layers: Count = 2  # hidden layers in the actor
    critic_layers: Count = 2  # hidden layers in each critic and in V
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, which are for walker2d. A flag overrides its preset. This method
# has no published settings beyond locomotion, so it borrows IQL's, with its sizes on OGBench.
IMITATING = dict(warmup_steps=20_000, bc_coef=0.5, q_coef=0.0, conservative_coef=0.0)
OGBENCH = dict(
    expectile=0.9,
    beta=10.0,
    return_span=0.0,
    actor_layers=4,
    critic_layers=4,
    hidden_dim=512,
    final_eval_episodes=50,
)
OGBENCH_ARM = OGBENCH | dict(hidden_dim=256)  # wider networks were found to overfit there
PRESETS: runs.Presets = {
    "hopper": IMITATING | dict(expectile=0.7),
    "halfcheetah": dict(expectile=0.9, q_coef=0.30, conservative_coef=0.05),
    "walker2d": {},
    "antmaze": dict(expectile=0.9, beta=10.0, return_span=0.0, reward_shift=-1.0),
    "maze2d": IMITATING | dict(expectile=0.7, return_span=0.0),
    "kitchen": dict(expectile=0.7, beta=0.5, return_span=0.0),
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


def preset_names(env: str, dataset: data.Dataset) -> list[str]:
    """The three locomotion rows go by the data and never by its name, so they serve any task."""
    locomotion = ("hopper", "halfcheetah", "walker2d")
    named = [name for name in tasks.preset_names(env) if name not in locomotion]
    if dataset.columns["action"].shape[1] <= 3:
        return [*named, "hopper"]
    never_ends_early = dataset.columns["terminal"].mean() < 1e-4
    return [*named, "halfcheetah" if never_ends_early else "walker2d"]


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


def span_factor(returns: np.ndarray, span: float) -> float:
    """The scale of rewards that puts the best and the worst finished episode `span` apart."""
    finished = returns[~np.isnan(returns)]
    found = float(np.ptp(finished)) if len(finished) else 0.0
    factor = span / found if found >= 1e-6 else 1.0
    runs.say(f"rewards: multiplied by {factor:.6g}")
    return factor


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = [torch.from_numpy(dataset.columns[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        if args.return_span:
            self.transitions.reward.mul_(span_factor(dataset.returns, args.return_span))
        self.transitions.reward.mul_(args.reward_scale).add_(args.reward_shift)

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


def orthogonal(net: nn.Sequential) -> nn.Sequential:
    """Every network starts orthogonal, with a small last layer, so its first outputs are near 0."""
    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, gain=0.01 if layer is net[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return net


class Actor(nn.Sequential):
    """π(s), a deterministic action with a tanh."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
            inputs = args.hidden_dim
        self.append(speed.LastLinear(inputs, action_dim))
        orthogonal(self)

    def forward(self, obs: Tensor) -> Tensor:
        return super().forward(obs).tanh()


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    """From `inputs` numbers to one value: the shape of each Q and of V."""
    net = nn.Sequential()
    for _ in range(args.critic_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return orthogonal(net.append(speed.LastLinear(inputs, 1)))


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
        self.normalize = Normalizer(args, transitions.obs)
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.value = critic_network(args, obs_dim)
        self.updates = nn.Buffer(torch.tensor(0))
        self.actor_lr = nn.Buffer(torch.tensor(args.actor_lr))
        self.actor_optimizer = speed.adam(self.actor.parameters(), self.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.value_optimizer = speed.adam(self.value.parameters(), args.value_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs))

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, follow_q: bool) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        next_obs = self.normalize(batch.next_obs)
        action = batch.action

        # V: an upper expectile of Q over the data's actions
        q = self.critic_target.min(obs, action)
        value = self.value(obs).squeeze(-1)
        advantage = q - value
        value_loss = expectile_loss(advantage, args.expectile)
        value_grad = speed.descend(self.value_optimizer, value_loss, args.max_grad_norm)

        # Q: bootstraps from V, and may not put the policy's action far above V
        with torch.no_grad():  # from after the V step
            next_value = self.value(next_obs).squeeze(-1)
        target = batch.reward + args.discount * (1 - batch.terminal) * next_value
        q1, q2 = self.critic(obs, action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)
        policy_action = self.actor(obs)
        if args.conservative_coef:
            ceiling = self.value(obs).detach().squeeze(-1) + args.margin * q.abs().mean()
            policy_q1, policy_q2 = self.critic(obs, policy_action.detach())
            excess = F.relu(policy_q1 - ceiling).mean() + F.relu(policy_q2 - ceiling).mean()
            critic_loss = critic_loss + args.conservative_coef * excess
        critic_grad = speed.descend(self.critic_optimizer, critic_loss, args.max_grad_norm)
        polyak(self.critic_target, self.critic, args.polyak)

        # π: imitates the data, the more so where the action was better than V
        weight = (args.beta * advantage.detach()).exp().clamp(max=args.max_weight)
        actor_loss = (weight * (policy_action - action).square().sum(-1)).mean()
        actor_loss = actor_loss + args.bc_coef * F.mse_loss(policy_action, action)
        if follow_q and args.q_coef:  # TD3+BC's step up Q
            policy_q = self.critic.q1(torch.cat([obs, policy_action], -1))
            q_scale = policy_q.detach().abs().mean()
            actor_loss = actor_loss - args.q_coef * args.alpha * policy_q.mean() / q_scale
        decay = cosine_decay(self.updates / args.steps) if args.cosine else 1
        self.actor_lr.fill_(args.actor_lr).mul_(decay)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss, args.max_grad_norm)

        self.updates.add_(1)
        return {
            "value_loss": value_loss,
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            **runs.spread(q=q, v=value, advantage=advantage),
            "clipped_weights": (weight >= args.max_weight).float().mean(),
            "value_grad_norm": value_grad,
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
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    args = runs.apply_preset(args, PRESETS, preset_names(args.env, dataset))
    args, device = runs.set_up(args)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update(follow_q: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), follow_q)

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            follow_q = run.step >= args.warmup_steps and (run.step + 1) % args.policy_delay == 0
            run.advance(update(follow_q))  # counts the step, and logs or checkpoints when due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
