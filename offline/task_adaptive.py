"""Task-adaptive: IQL where a task has at most 3 action dimensions, and otherwise TD3+BC.

The choice is the whole method. Parents: iql.py and td3_bc.py, whose losses and presets are here
unchanged, so that a run equals its parent's bit for bit.

    python offline/task_adaptive.py --env hopper-medium-v2 --seed 0
"""

import copy
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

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
    preset: str = "auto"  # the row of the algorithm's presets to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    mode: Literal["auto", "iql", "td3_bc"] = "auto"  # the algorithm
    max_iql_dim: Annotated[int, "[0, inf)"] = 3  # auto chooses IQL up to this size of action

    expectile: Annotated[float, "(0, 1)"] = 0.7  # IQL: τ, the expectile of Q that V learns
    beta: Weight = 3.0  # IQL: β, inverse temperature of the advantage weights
    max_weight: Annotated[float, "(0, inf]"] = 100.0  # IQL: cap on the advantage weights
    deterministic: bool = False  # IQL: squared error in place of the actor's log-likelihood
    return_span: Weight = 0.0  # IQL: first scale rewards so that returns span this; 0: don't
    value_lr: Positive = 3e-4  # IQL: Adam's rate for V
    cosine: bool = True  # IQL: decay the actor's rate to 0 over the run
    dropout: Annotated[float, "[0, 1)"] = 0.0  # IQL: after each hidden layer of the actor
    log_std_min: float = -20.0  # IQL: lower clamp on log σ
    log_std_max: float = 2.0  # IQL: upper clamp on log σ

    alpha: Weight = 2.5  # TD3+BC: α, weight of the Q term, against 1 for imitation
    target_noise: Weight = 0.2  # TD3+BC: standard deviation of the noise on the target action
    noise_clip: Weight = 0.5  # TD3+BC: that noise is clipped to ± this
    policy_delay: Count = 2  # TD3+BC: updates for each actor step

    discount: Fraction = 0.99  # γ
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at a time
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    normalize: bool = True  # standardise observations by the dataset's statistics
    normalize_eps: Positive = 1e-3  # added to their standard deviation
    activation: Literal["relu", "gelu"] = "relu"  # of the hidden layers
    layer_norm: bool = False  # after each hidden layer of the critics and of V
    actor_layers: Count = 2  # hidden layers in the actor
    critic_layers: Count = 2  # hidden layers in each critic and in V
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults. A flag overrides its preset. D4RL's rows are those of the paper
# and of CORL. OGBench's are from Park et al., arXiv 2502.02538, who fix the actor's σ at 1, which
# makes its loss a squared error.
HOPPER = dict(deterministic=True, return_span=1000.0, polyak=0.001)
OGBENCH = dict(
    expectile=0.9,
    beta=10.0,
    deterministic=True,
    cosine=False,
    normalize=False,
    activation="gelu",
    layer_norm=True,
    actor_layers=4,
    critic_layers=4,
    hidden_dim=512,
    final_eval_episodes=50,
)
OGBENCH_ARM = OGBENCH | dict(hidden_dim=256)  # wider networks were found to overfit there
IQL_ROWS: runs.Presets = {
    "adroit": dict(expectile=0.8, dropout=0.1),
    "hopper-medium": HOPPER,
    "hopper-medium-replay": HOPPER,
    "hopper-medium-expert": dict(expectile=0.5, beta=6.0),
    "antmaze": dict(expectile=0.9, beta=10.0, reward_shift=-1.0),
    "maze2d": {},
    "kitchen": dict(beta=0.5, dropout=0.1),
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
# The mazes' rows are CORL's for TD3+BC. It has no published settings for OGBench, so it takes that
# benchmark's γ and episodes.
TD3_BC_ROWS: runs.Presets = {
    "antmaze": dict(reward_shift=-1.0),
    "maze2d": {},
    "ogbench": dict(final_eval_episodes=50),
    "ogbench-antmaze-giant": dict(discount=0.995, final_eval_episodes=50),
    "ogbench-pointmaze-giant": dict(discount=0.995, final_eval_episodes=50),
    "ogbench-humanoidmaze": dict(discount=0.995, final_eval_episodes=50),
    "ogbench-antsoccer": dict(discount=0.995, final_eval_episodes=50),
}
PRESETS = {"iql": IQL_ROWS, "td3_bc": TD3_BC_ROWS}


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
        if args.mode == "iql" and args.return_span:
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


def activation(args: Args) -> nn.Module:
    return nn.GELU(approximate="tanh") if args.activation == "gelu" else nn.ReLU(inplace=True)


class Actor(nn.Module):
    """IQL's N(μ(s), σ), with a tanh mean and a σ that does not depend on the state."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), activation(args)])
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


def actor_network(args: Args, obs_dim: int, action_dim: int) -> nn.Sequential:
    """TD3+BC's π(s), a deterministic action in [-1, 1]."""
    net = nn.Sequential()
    inputs = obs_dim
    for _ in range(args.actor_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), activation(args)])
        inputs = args.hidden_dim
    return net.extend([speed.LastLinear(inputs, action_dim), nn.Tanh()])


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    """From `inputs` numbers to one value: the shape of each Q and of V."""
    net = nn.Sequential()
    for _ in range(args.critic_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), activation(args)])
        if args.layer_norm:
            net.append(nn.LayerNorm(args.hidden_dim, eps=1e-6))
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


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    return (torch.where(error < 0, 1 - expectile, expectile) * error.square()).mean()


def smooth(action: Tensor, noise: float, noise_clip: float) -> Tensor:
    """TD3's target smoothing, which keeps the critics from rewarding narrow peaks."""
    offset = (noise * torch.randn_like(action)).clamp(-noise_clip, noise_clip)
    return (action + offset).clamp(-1, 1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


def cosine_decay(progress: Tensor) -> Tensor:
    return 0.5 * (1 + torch.cos(math.pi * progress))


class IQL(nn.Module):
    """The agent of iql.py."""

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

    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        next_obs = self.normalize(batch.next_obs)
        action = batch.action
        with torch.no_grad():  # from before the V step, so that the three losses are independent
            next_value = self.value(next_obs).squeeze(-1)

        # V: an upper expectile of Q over the data's actions
        q = self.critic_target.min(obs, action)
        value = self.value(obs).squeeze(-1)
        advantage = q - value
        value_loss = expectile_loss(advantage, args.expectile)
        value_grad = speed.descend(self.value_optimizer, value_loss)

        # Q: bootstraps from V, so its loss needs no action from outside the data
        target = batch.reward + args.discount * (1 - batch.terminal) * next_value
        q1, q2 = self.critic(obs, action)
        critic_loss = 0.5 * (F.mse_loss(q1, target) + F.mse_loss(q2, target))
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        polyak(self.critic_target, self.critic, args.polyak)

        # π: imitates the data, the more so where the action was better than V
        weight = (args.beta * advantage.detach()).exp().clamp(max=args.max_weight)
        if args.deterministic:
            actor_loss = (weight * (self.actor(obs) - action).square().sum(-1)).mean()
        else:
            actor_loss = -(weight * self.actor.log_prob(obs, action)).mean()
        decay = cosine_decay(self.updates / args.steps) if args.cosine else 1
        self.actor_lr.fill_(args.actor_lr).mul_(decay)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)  # steps the actor alone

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


class TD3BC(nn.Module):
    """The agent of td3_bc.py."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = transitions.obs.shape[1]
        action_dim = transitions.action.shape[1]
        self.normalize = Normalizer(args, transitions.obs)
        self.actor = actor_network(args, obs_dim, action_dim)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs))

    def update(self, batch: Batch, step_actor: bool) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        next_obs = self.normalize(batch.next_obs)
        action = batch.action

        # Q: bootstraps from the target policy's action
        target_action = smooth(self.actor_target(next_obs), args.target_noise, args.noise_clip)
        next_q = self.critic_target.min(next_obs, target_action)
        target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        q1, q2 = self.critic(obs, action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        metrics = {"critic_loss": critic_loss, **runs.spread(q=q1), "critic_grad_norm": critic_grad}
        if not step_actor:
            return metrics

        # π: follows Q, on a scale that makes α the same for every task, while it imitates the data
        policy_action = self.actor(obs)
        policy_q = self.critic.q1(torch.cat([obs, policy_action], -1))
        bc_loss = F.mse_loss(policy_action, action)
        actor_loss = bc_loss - args.alpha * policy_q.mean() / policy_q.detach().abs().mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        polyak(self.actor_target, self.actor, args.polyak)
        polyak(self.critic_target, self.critic, args.polyak)
        return metrics | {
            "actor_loss": actor_loss,
            "bc_loss": bc_loss,
            "actor_grad_norm": actor_grad,
        }


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.learner = IQL(args, transitions) if args.mode == "iql" else TD3BC(args, transitions)

    def act(self, obs: Tensor) -> Tensor:
        return self.learner.act(obs)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, step_actor: bool) -> Metrics:
        if isinstance(self.learner, IQL):
            return self.learner.update(batch)
        return self.learner.update(batch, step_actor)


def choose_algorithm(args: Args, action_dim: int) -> Args:
    """The settings with the mode decided, and with that algorithm's preset."""
    mode = args.mode
    if mode == "auto":
        mode = "iql" if action_dim <= args.max_iql_dim else "td3_bc"
    runs.say(f"mode: {mode}")
    # A row that only IQL has is ignored, as IQL's flags are, so that one command serves every task
    if mode == "td3_bc" and args.preset in IQL_ROWS.keys() - TD3_BC_ROWS.keys():
        args = replace(args, preset="auto")
    args = runs.apply_preset(args, PRESETS[mode], tasks.preset_names(args.env))
    return runs.fill(args, mode=mode)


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
    args = choose_algorithm(args, dataset.columns["action"].shape[1])
    args, device = runs.set_up(args)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update(step_actor: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), step_actor)

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            step_actor = args.mode == "iql" or (run.step + 1) % args.policy_delay == 0
            run.advance(update(step_actor))  # counts the step, and logs or checkpoints when due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
