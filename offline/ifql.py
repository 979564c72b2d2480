"""IFQL: Implicit Flow Q-Learning, a baseline of Park et al. (arXiv 2502.02538).

IQL's V and Q are learned with no policy at all, and a flow v(s, x, t) learns to carry Gaussian
noise to the data's actions. To act, it draws N actions from the flow, and plays the best by Q.

    V         |τ - 1(Q̄ < V)| (Q̄(s, a) - V(s))²                    Q̄ is the smaller target
    critics   Σᵢ (Qᵢ(s, a) - r - γ (1 - d) V(s'))²
    flow      (v(s, (1 - t) x₀ + t a, t) - (a - x₀))²

N plays no part in training, so a sweep of --num-samples trains only once.

    python offline/ifql.py --env cube-single-play-singletask-v0 --seed 0
"""

import copy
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
    env: str = "pen-human-v1"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    final_eval_episodes: runs.Episodes = 50  # episodes behind the final score
    num_samples: Annotated[Count, "scoring"] = 32  # N: the more, the further from cloning
    flow_steps: Annotated[Count, "scoring"] = 10  # Euler steps from noise to action
    expectile: Annotated[float, "(0, 1)"] = 0.9  # τ: above 0.5, V leans towards the better actions
    discount: Fraction = 0.99  # γ
    sparse_reward: bool = False  # every reward but 0 becomes -1, before its scale
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the flow
    critic_lr: Positive = 3e-4  # Adam's rate for V and the critics
    actor_layers: Count = 4  # hidden layers in the flow
    critic_layers: Count = 4  # hidden layers in V and in each critic
    hidden_dim: Count = 512  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, from the paper's tables. A flag overrides its preset.
D4RL = dict(steps=500_000)
LONG = dict(discount=0.995)
PRESETS: runs.Presets = {
    "antmaze": D4RL | dict(reward_shift=-1.0),
    "adroit": D4RL,
    "door-cloned": D4RL | dict(num_samples=128),
    "hammer-human": D4RL | dict(num_samples=128),
    "relocate-human": D4RL | dict(num_samples=128),
    "ogbench-pointmaze-giant": LONG,
    "ogbench-antmaze-giant": LONG,
    "ogbench-humanoidmaze": LONG,
    "ogbench-antsoccer": LONG,
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


def training_reward(reward: Tensor, args: Args) -> Tensor:
    if args.sparse_reward:
        reward = torch.where(reward == 0, 0.0, -1.0)
    return args.reward_scale * reward + args.reward_shift


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = [torch.from_numpy(dataset.columns[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        self.transitions.action.clamp_(-1 + 1e-5, 1 - 1e-5)
        self.transitions.reward.copy_(training_reward(self.transitions.reward, args))

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


def mlp(inputs: int, hidden: list[int], outputs: int, layer_norm: bool = False) -> nn.Sequential:
    """The authors' network. Its GELU and its LayerNorm's ε are Flax's, and not PyTorch's."""
    net = nn.Sequential()
    for width in hidden:
        net.extend([nn.Linear(inputs, width), nn.GELU(approximate="tanh")])
        if layer_norm:
            net.append(nn.LayerNorm(width, eps=1e-6))
        inputs = width
    net.append(speed.LastLinear(inputs, outputs))
    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return net


class Flow(nn.Module):
    """The velocity v(s, x, t) of a point x that is noise at time 0 and an action at time 1."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim + action_dim + 1, [args.hidden_dim] * args.actor_layers, action_dim)

    def forward(self, obs: Tensor, point: Tensor, time: Tensor) -> Tensor:
        return self.net(torch.cat([obs, point, time], -1))

    def integrate(self, obs: Tensor, point: Tensor, steps: int) -> Tensor:
        for step in range(steps):
            time = torch.full_like(point[..., :1], step / steps)
            point = point + self(obs, point, time) / steps
        return point


class TwinCritic(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        hidden = [args.hidden_dim] * args.critic_layers
        self.q1 = mlp(obs_dim + action_dim, hidden, 1, layer_norm=True)
        self.q2 = mlp(obs_dim + action_dim, hidden, 1, layer_norm=True)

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
        self.noise_dim = action_dim
        self.flow = Flow(args, obs_dim, action_dim)
        self.value = mlp(obs_dim, [args.hidden_dim] * args.critic_layers, 1, layer_norm=True)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.flow_optimizer = speed.adam(self.flow.parameters(), args.actor_lr)
        self.value_optimizer = speed.adam(self.value.parameters(), args.critic_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs, action, next_obs = batch.obs, batch.action, batch.next_obs

        # V: an upper expectile of Q, which stands in for the best action that the data supports
        value = self.value(obs).squeeze(-1)
        error = self.critic_target.min(obs, action) - value
        weight = torch.where(error < 0, 1 - args.expectile, args.expectile)
        value_loss = (weight * error.square()).mean()

        with torch.no_grad():
            next_value = self.value(next_obs).squeeze(-1)
        target = batch.reward + args.discount * (1 - batch.terminal) * next_value
        q1, q2 = self.critic(obs, action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)

        # v: the velocity along a straight line from noise to the data's action
        start = torch.randn_like(action)  # x₀
        time = torch.rand_like(action[:, :1])
        velocity = self.flow(obs, (1 - time) * start + time * action, time)
        flow_loss = F.mse_loss(velocity, action - start)

        # All of it sees the weights from before this update, the targets too
        polyak(self.critic_target, self.critic, args.polyak)
        value_grad = speed.descend(self.value_optimizer, value_loss)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        flow_grad = speed.descend(self.flow_optimizer, flow_loss)
        return {
            "value_loss": value_loss,
            "critic_loss": critic_loss,
            "flow_loss": flow_loss,
            **runs.spread(q=0.5 * (q1 + q2), v=value),
            "value_grad_norm": value_grad,
            "critic_grad_norm": critic_grad,
            "flow_grad_norm": flow_grad,
        }

    def act(self, obs: Tensor) -> Tensor:
        noise = torch.randn(len(obs), self.args.num_samples, self.noise_dim, device=obs.device)
        return self.act_from(obs, noise)

    def act_from(self, obs: Tensor, noise: Tensor) -> Tensor:
        """The best of the actions for a row's noises. It draws nothing, so it can be exported."""
        repeated = obs[:, None].expand(-1, noise.shape[1], -1)
        actions = self.flow.integrate(repeated, noise, self.args.flow_steps).clamp(-1, 1)
        best = self.critic.min(repeated, actions).argmax(1)
        return actions.gather(1, best[:, None, None].expand(-1, 1, self.noise_dim))[:, 0]

    def example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """What `act_from` takes after the observation."""
        return {"noise": torch.randn(batch_size, self.args.num_samples, self.noise_dim)}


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
