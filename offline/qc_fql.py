"""QC-FQL: Flow Q-Learning on chunks of actions (Li et al., arXiv 2507.07969).

FQL (Park et al., arXiv 2502.02538) whose action a is h consecutive actions, played one after
another without looking. The critics value the whole chunk, so one backup carries a reward h steps,
without the bias of an n-step return. With s' after the chunk's last action, the three losses are

    critics   (Q(s, a) - Σ γⁱ rᵢ - γʰ (1 - d) Q̄(s', π(s', ε)))²          π = clip(μ, ±1)
    flow      (v(s, (1 - t) x₀ + t a, t) - (a - x₀))²
    actor     α (μ(s, z) - flow(s, z))²  -  Q(s, π(s, z))

Parent: fql.py, which is the case h = 1. On a new task, tune --alpha first.

    python offline/qc_fql.py --env cube-double-play-singletask-v0 --seed 0
"""

import copy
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
    env: str = "pen-human-v1"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    final_eval_episodes: runs.Episodes = 50  # episodes behind the final score
    chunk_length: Count = 5  # h: actions in a chunk
    alpha: Weight = 1.0  # α: the higher, the closer the actor stays to the flow
    normalize_q: bool = True  # divide the actor's Q term by E|Q|, which frees α of Q's scale
    min_target: bool = False  # bootstrap from the smaller target critic, not from their mean
    flow_steps: Count = 10  # Euler steps from noise to action
    discount: Fraction = 0.99  # γ
    sparse_reward: bool = False  # every reward but 0 becomes -1, before its scale
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor and the flow
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    actor_layers: Count = 4  # hidden layers in the actor and in the flow
    critic_layers: Count = 4  # hidden layers in each critic
    hidden_dim: Count = 512  # units in a hidden layer
    batch_size: Count = 256  # chunks in an update


# What differs from the defaults, which are FQL's advice for a new task: the normalised Q
# term, with α from 0.03 to 10. The published runs do not normalise. A flag overrides its preset.
RAW_Q = dict(normalize_q=False)
ANTMAZE = RAW_Q | dict(reward_shift=-1.0, steps=500_000)
ADROIT = RAW_Q | dict(min_target=True, steps=500_000)
LONG = dict(discount=0.995)
PRESETS: runs.Presets = {
    "antmaze": ANTMAZE | dict(alpha=10.0),
    "antmaze-large": ANTMAZE | dict(alpha=3.0),
    "pen-human": ADROIT | dict(alpha=10_000.0),
    "pen-cloned": ADROIT | dict(alpha=10_000.0),
    "pen-expert": ADROIT | dict(alpha=3_000.0),
    "door-human": ADROIT | dict(alpha=30_000.0),
    "door-cloned": ADROIT | dict(alpha=30_000.0),
    "door-expert": ADROIT | dict(alpha=30_000.0),
    "hammer-human": ADROIT | dict(alpha=30_000.0),
    "hammer-cloned": ADROIT | dict(alpha=10_000.0),
    "hammer-expert": ADROIT | dict(alpha=30_000.0),
    "relocate-human": ADROIT | dict(alpha=10_000.0),
    "relocate-cloned": ADROIT | dict(alpha=30_000.0),
    "relocate-expert": ADROIT | dict(alpha=30_000.0),
    "ogbench-antmaze-large-navigate": RAW_Q | dict(alpha=10.0, min_target=True),
    "ogbench-antmaze-giant-navigate": RAW_Q | LONG | dict(alpha=10.0, min_target=True),
    "ogbench-humanoidmaze-medium-navigate": RAW_Q | LONG | dict(alpha=30.0),
    "ogbench-humanoidmaze-large-navigate": RAW_Q | LONG | dict(alpha=30.0),
    "ogbench-antsoccer-arena-navigate": RAW_Q | LONG | dict(alpha=10.0),
    "ogbench-cube-single-play": RAW_Q | dict(alpha=300.0),
    "ogbench-puzzle-4x4-play": RAW_Q | dict(alpha=1_000.0),
    # The other sets of the long mazes have no published α, but the same horizon
    "ogbench-pointmaze-giant": LONG,
    "ogbench-antmaze-giant": LONG,
    "ogbench-humanoidmaze": LONG,
    "ogbench-antsoccer": LONG,
    # Published for chunks, in the paper's Table 4. The rows above are FQL's.
    "ogbench-cube-double-play": RAW_Q | dict(alpha=300.0),
    "ogbench-cube-triple-play": RAW_Q | dict(alpha=100.0),
    "ogbench-cube-quadruple-play": RAW_Q | dict(alpha=100.0),
    "ogbench-scene-play": RAW_Q | dict(alpha=300.0, sparse_reward=True),
    "ogbench-puzzle-3x3-play": RAW_Q | dict(alpha=300.0, sparse_reward=True),
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]. A sample is [batch, h, ...]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit
    episode_end: Tensor  # 1 on an episode's last transition, however it ended


def training_reward(reward: Tensor, args: Args) -> Tensor:
    if args.sparse_reward:
        reward = torch.where(reward == 0, 0.0, -1.0)
    return args.reward_scale * reward + args.reward_shift


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        longest = dataset.lengths.max()
        if longest < args.chunk_length:
            remedy = "lower --chunk-length to that or less"
            raise runs.UserError(f"the longest episode has {longest} transitions; {remedy}")
        self.chunk_length = args.chunk_length
        episode_end = np.zeros_like(dataset.columns["terminal"])
        episode_end[dataset.lengths.cumsum() - 1] = 1
        arrays = dataset.columns | {"episode_end": episode_end}
        columns = [torch.from_numpy(arrays[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        self.transitions.action.clamp_(-1 + 1e-5, 1 - 1e-5)
        self.transitions.reward.copy_(training_reward(self.transitions.reward, args))

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        first = torch.randint(len(obs) - self.chunk_length + 1, (size, 1), device=obs.device)
        rows = first + torch.arange(self.chunk_length, device=obs.device)
        return Batch(*[column[rows] for column in self.transitions])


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
            time = torch.full_like(point[:, :1], step / steps)
            point = point + self(obs, point, time) / steps
        return point


class OneStepActor(nn.Module):
    """μ(s, z), which is not squashed."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(obs_dim + action_dim, [args.hidden_dim] * args.actor_layers, action_dim)

    def forward(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.net(torch.cat([obs, noise], -1))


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

    def mean(self, obs: Tensor, action: Tensor) -> Tensor:
        q1, q2 = self(obs, action)
        return 0.5 * (q1 + q2)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = transitions.obs.shape[1]
        action_dim = args.chunk_length * transitions.action.shape[1]
        self.noise_dim = action_dim
        self.plan: list[Tensor] = []  # the actions that are left of the chunk being played
        self.flow = Flow(args, obs_dim, action_dim)
        self.actor = OneStepActor(args, obs_dim, action_dim)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.flow_optimizer = speed.adam(self.flow.parameters(), args.actor_lr)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs, action, next_obs = batch.obs[:, 0], batch.action.flatten(1), batch.next_obs[:, -1]
        discounts = args.discount ** torch.arange(args.chunk_length, device=obs.device)
        reward = (discounts * batch.reward).sum(1)
        terminal = batch.terminal.amax(1)

        # A sample may run on into the next episode. The mask is 1 on the first episode's steps.
        earlier_ends = batch.episode_end.cumsum(1) - batch.episode_end
        mask = (earlier_ends == 0).float()
        whole = mask[:, -1]

        # Q: the value of following the one-step actor
        with torch.no_grad():
            next_action = self.actor(next_obs, torch.randn_like(action)).clamp(-1, 1)
            target_q = self.critic_target.min if args.min_target else self.critic_target.mean
            next_q = target_q(next_obs, next_action)
            target = reward + args.discount**args.chunk_length * (1 - terminal) * next_q
        q1, q2 = self.critic(obs, action)
        critic_loss = 0.5 * (whole * ((q1 - target).square() + (q2 - target).square())).mean()

        # v: the velocity along a straight line from noise to the data's action
        start = torch.randn_like(action)  # x₀
        time = torch.rand_like(action[:, :1])
        velocity = self.flow(obs, (1 - time) * start + time * action, time)
        flow_error = (velocity - (action - start)).square().view_as(batch.action)
        flow_loss = (mask[:, :, None] * flow_error).mean()

        # μ: climbs Q in one step, so no gradient has to pass back through the flow's many
        noise = torch.randn_like(action)  # z
        actor_action = self.actor(obs, noise)
        with torch.no_grad():
            flow_action = self.flow.integrate(obs, noise, args.flow_steps).clamp(-1, 1)
        distill_loss = F.mse_loss(actor_action, flow_action)
        actor_q = self.critic.mean(obs, actor_action.clamp(-1, 1))
        actor_q_loss = -actor_q.mean()
        if args.normalize_q:
            actor_q_loss = actor_q_loss / actor_q.detach().abs().mean()
        one_step_loss = args.alpha * distill_loss + actor_q_loss

        # All of it sees the weights from before this update, the targets too. The actor's gradient
        # passes through the critics, so it steps before them.
        polyak(self.critic_target, self.critic, args.polyak)
        actor_grad = speed.descend(self.actor_optimizer, one_step_loss)
        flow_grad = speed.descend(self.flow_optimizer, flow_loss)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        return {
            "critic_loss": critic_loss,
            "actor_loss": flow_loss + one_step_loss,  # the sum that the authors log
            "flow_loss": flow_loss,
            "distill_loss": distill_loss,
            "actor_q_loss": actor_q_loss,
            **runs.spread(q=0.5 * (q1 + q2), actor_q=actor_q),
            "whole_chunks": whole.mean(),
            "clipped_actions": (actor_action.abs() > 1).float().mean(),
            "critic_grad_norm": critic_grad,
            "flow_grad_norm": flow_grad,
            "actor_grad_norm": actor_grad,
        }

    def reset(self) -> None:
        self.plan = []

    def act(self, obs: Tensor) -> Tensor:
        """The chunk's next action. Only the first of a chunk depends on `obs`."""
        if not self.plan:
            noise = torch.randn(len(obs), self.noise_dim, device=obs.device)
            self.plan = list(self.act_from(obs, noise).unbind(1))
        if len(self.plan[0]) != len(obs):
            raise runs.UserError("the chunk is for another number of episodes; call reset() first")
        return self.plan.pop(0)

    def act_from(self, obs: Tensor, noise: Tensor) -> Tensor:
        """π(s, z) as [batch, h, action]. It draws nothing itself, so it can be exported."""
        return self.actor(obs, noise).clamp(-1, 1).unflatten(1, (self.args.chunk_length, -1))

    def example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """What `act_from` takes after the observation."""
        return {"noise": torch.randn(batch_size, self.noise_dim)}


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
