"""SGC: Support-Gated Conservative TD3+BC.

TD3+BC that believes Q only where an action is supported by the data: support(x, a) is
exp(-0.7 gap(x, a)), with gap a scaled squared distance. With m the support of the target action ã,
less where the critics disagree:

    critics  (Q(s,a) - r - γ ((1 - m) Q(s',a') + m Q(s',ã)))²
             +  0.5 (1 - support) relu(Q(s,π(s)) - Q(s,a) - margin)²
    actor    (1 + 2 regret) mean (π(s) - a)²  -  2 support Q(s,π(s)) / E|Q|

Source: first written for MLS-Bench. Parent: td3_bc.py; besides the losses, the critics are deeper,
their targets move at every update, and weights start orthogonal.

    python offline/sgc_td3_bc.py --env hopper-medium-v2 --seed 0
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
    env: str = "hopper-medium-v2"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    support_sharpness: Weight = 0.7  # how fast support falls with the gap from the data's action
    action_std_floor: Positive = 0.2  # least unit of a gap between actions
    disagreement_coef: Weight = 0.5  # how fast trust in ã falls as the critics disagree
    conservative_coef: Weight = 0.5  # weight of the penalty on Q for unsupported actions
    margin: Weight = 0.05  # how far Q may exceed the data's unpenalised, as a share of E|Q| + 1
    regret_coef: Weight = 2.0  # extra imitation where the data's action is better than the policy's
    alpha: Weight = 2.0  # α: weight of the Q term, against 1 for imitation
    target_noise: Weight = 0.2  # standard deviation of the noise on the target action
    noise_clip: Weight = 0.5  # that noise is clipped to ± this
    policy_delay: Count = 2  # updates for each actor step
    discount: Fraction = 0.99  # γ
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far a target moves at each of its network's steps
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    normalize: bool = True  # standardise observations by the dataset's statistics
    normalize_eps: Positive = 1e-3  # added to their standard deviation
    actor_layers: Count = 2  # hidden layers in the actor
    critic_layers: Count = 3  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults. A flag overrides its preset. This method has no published
# settings for these benchmarks, so it borrows those of td3_bc.py.
OGBENCH = dict(final_eval_episodes=50)
PRESETS: runs.Presets = {
    "antmaze": dict(reward_shift=-1.0),
    "maze2d": {},
    "ogbench": OGBENCH,
    "ogbench-antmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(discount=0.995),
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
    """Start the weights orthogonal, with a small last layer, so that first outputs are near 0."""
    layers = [layer for layer in net if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, gain=0.01 if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return net


def actor_network(args: Args, obs_dim: int, action_dim: int) -> nn.Sequential:
    """π(s), a deterministic action in [-1, 1]."""
    net = nn.Sequential()
    inputs = obs_dim
    for _ in range(args.actor_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return orthogonal(net.extend([speed.LastLinear(inputs, action_dim), nn.Tanh()]))


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    """From `inputs` numbers to one value: the shape of each Q."""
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


def smooth(action: Tensor, noise: float, noise_clip: float) -> Tensor:
    """TD3's target smoothing, which keeps the critics from rewarding narrow peaks."""
    offset = (noise * torch.randn_like(action)).clamp(-noise_clip, noise_clip)
    return (action + offset).clamp(-1, 1)


def gap(one: Tensor, other: Tensor, std: Tensor) -> Tensor:
    """Mean squared distance between two actions, in units of the data's spread."""
    return ((one - other) / (std + 1e-6)).square().mean(-1)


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
        self.normalize = Normalizer(args, transitions.obs)
        self.actor = actor_network(args, obs_dim, action_dim)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.action_std = nn.Buffer(transitions.action.std(0).clamp(min=args.action_std_floor))

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs))

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, step_actor: bool) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        next_obs = self.normalize(batch.next_obs)
        action = batch.action
        policy_action = self.actor(obs)
        support = self.support(policy_action.detach(), action)

        # Q: an unsupported action may not look much better than the data's
        next_q = self.bootstrap(next_obs, batch.next_action)
        target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        data_q = self.critic_target.min(obs, action)
        ceiling = data_q + args.margin * (data_q.abs().mean() + 1)
        policy_q1, policy_q2 = self.critic(obs, policy_action.detach())
        excess = F.relu(policy_q1 - ceiling).square() + F.relu(policy_q2 - ceiling).square()
        penalty = ((1 - support) * excess).mean()
        q1, q2 = self.critic(obs, action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)
        critic_loss = critic_loss + args.conservative_coef * penalty
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        polyak(self.critic_target, self.critic, args.polyak)
        metrics = {"critic_loss": critic_loss, **runs.spread(q=q1), "critic_grad_norm": critic_grad}
        metrics["support"] = support.mean()
        if not step_actor:
            return metrics

        # π: follows Q where it has support, and imitates harder where the data did better
        policy_q = self.critic.min(obs, policy_action)
        data_q = self.critic_target.min(obs, action)  # the targets have moved
        regret = F.relu(data_q - policy_q.detach()) / (data_q.abs().mean() + 1)
        error = (policy_action - action).square().mean(-1)
        bc_loss = ((1 + args.regret_coef * regret) * error).mean()
        q_scale = policy_q.detach().abs().mean() + 1e-6
        actor_loss = bc_loss - args.alpha * (support * policy_q).mean() / q_scale
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        polyak(self.actor_target, self.actor, args.polyak)
        return metrics | {
            "actor_loss": actor_loss,
            "bc_loss": bc_loss,
            "actor_grad_norm": actor_grad,
        }

    def support(self, action: Tensor, data_action: Tensor) -> Tensor:
        """1 on the data's action, and towards 0 far from it."""
        return (-self.args.support_sharpness * gap(action, data_action, self.action_std)).exp()

    def bootstrap(self, next_obs: Tensor, next_action: Tensor) -> Tensor:
        """Q of the data's next action, moved towards the target policy's as far as is safe."""
        args = self.args
        target_action = smooth(self.actor_target(next_obs), args.target_noise, args.noise_clip)
        data_q = self.critic_target.min(next_obs, next_action)
        q1, q2 = self.critic_target(next_obs, target_action)
        disagreement = (q1 - q2).abs() / (data_q.abs().mean() + 1)
        agreement = (-args.disagreement_coef * disagreement).exp()
        trust = self.support(target_action, next_action) * agreement  # m
        return data_q + trust * (torch.minimum(q1, q2) - data_q)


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

    def sample_and_update(step_actor: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), step_actor)

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            step_actor = (run.step + 1) % args.policy_delay == 0
            run.advance(update(step_actor))  # counts the step, and logs or checkpoints when due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
