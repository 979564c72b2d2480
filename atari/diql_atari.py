"""DIQL: Discrete Implicit Q-Learning, from Atari frames.

IQL (Kostrikov et al., arXiv 2110.06169) with V, Q and the policy as three heads on one encoder.
With y = r + γ V(s') from a target network, it minimises

    |τ - 1(y < V)| (y - V(s))²  +  (Q(s,a) - y)²  -  exp(β (Q(s,a) - V(s))) log π(a|s)

Source: first written for MLS-Bench.
Verdict: in short runs on Pong, three seeds cannot tell it from CQL or BC; see docs/atari.md.

    python atari/diql_atari.py --env breakout-mixed-v0 --seed 0
"""

import copy
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.data import atari as atari_data
from onefile_rl.runs import Count, Episodes, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "breakout-mixed-v0"  # <game>-{mixed,medium,expert}-v<0-4>, a game, or a Minari id
    dataset: str | None = None  # a folder of DQN Replay's shards, or Minari's; None: D4RL's cache
    fraction: Annotated[float, "(0, 1]"] = 1.0  # read only this first share of each shard
    shards: tuple[int, ...] | None = None  # None: the one that --env names, or else all of them
    replay_run: int | None = None  # of DQN Replay's five; None: the one that --env names, or 1
    steps: Count = 1_500_000  # updates
    expectile: Annotated[float, "(0, 1)"] = 0.3  # τ: below 0.5, V leans towards the worse outcomes
    beta: Weight = 1.0  # β: inverse temperature of the advantage weights
    advantage_clip: Annotated[float, "(0, inf]"] = 10.0  # advantages are clipped to ± this
    max_weight: Annotated[float, "(0, inf]"] = 100.0  # cap on the advantage weights
    act_with: Annotated[Literal["policy", "q"], "scoring"] = "policy"  # the largest logit, or Q
    orthogonal: bool = True  # start the heads orthogonal and small, not at PyTorch's default
    weight_decay: Weight = 1e-4  # Adam's L2 form
    max_grad_norm: Annotated[float, "(0, inf]"] = 1.0  # clip on the gradient
    reward_clip: Annotated[float, "(0, inf]"] = 1.0  # training rewards are clipped to ± this
    discount: Fraction = 0.99  # γ
    polyak: Fraction = 0.005  # how far the target network moves at each update
    lr: Positive = 3e-4  # Adam's rate
    adam_eps: Positive = 1e-8  # Adam's ε
    # Subtract the data's mean frame. A bright, still background, as Pong's, can kill every filter
    center_frames: bool = field(default=True, metadata={"former": False})
    hidden_dim: Count = 512  # units in the encoder's last layer
    batch_size: Count = 256  # transitions in an update
    final_eval_episodes: Episodes = 10  # games behind the final score
    eval_epsilon: Annotated[Fraction, "scoring"] = 0.001  # share of random actions in evaluation
    eval_max_frames: Annotated[int, "[40, 2147483647]", "scoring"] = 108_000  # a game's limit


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d). A state is four 84×84 uint8 frames."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 at the end of a game


class Buffer:
    """Every frame once, stacked when sampled. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: atari_data.Dataset, device: torch.device) -> None:
        self.device = device
        room = 0.8 * torch.cuda.mem_get_info()[0] if device.type == "cuda" else np.inf
        self.on_device = dataset.frames.nbytes < room
        home = device if self.on_device else "cpu"
        self.frames = torch.as_tensor(dataset.frames, device=home)
        self.action = torch.as_tensor(dataset.action, device=home)
        self.reward = torch.as_tensor(dataset.reward, device=home)
        self.terminal = torch.as_tensor(dataset.terminal, device=home)
        self.age = torch.as_tensor(dataset.age, device=home)  # earlier frames of its game, up to 3
        self.rows = torch.as_tensor(dataset.rows, device=home)  # those that are transitions

    def __getitem__(self, rows: Tensor) -> Batch:
        """s and s' share three frames, so five make both. Those of another game are zeros."""
        offsets = torch.arange(-3, 2, device=rows.device)
        window = (rows[:, None] + offsets).clamp(0, len(self.frames) - 1)
        same_game = (offsets >= -self.age[rows, None]) & (offsets <= 1 - self.terminal[rows, None])
        frames = self.frames.index_select(0, window.flatten()).view(-1, 5, 84, 84).to(self.device)
        frames *= same_game[..., None, None].to(self.device)
        return Batch(
            obs=frames[:, :4],
            action=self.action[rows].to(self.device),
            reward=self.reward[rows].to(self.device),
            next_obs=frames[:, 1:],
            terminal=self.terminal[rows].to(self.device),
        )

    def sample(self, size: int) -> Batch:
        chosen = torch.randint(len(self.rows), (size,), device=self.rows.device)
        return self[self.rows[chosen]]


class Encoder(nn.Module):
    """The network of the Nature DQN paper, up to its last hidden layer."""

    def __init__(self, args: Args, mean_frame: np.ndarray) -> None:
        super().__init__()
        self.mean_frame = nn.Buffer(torch.tensor(mean_frame).float()) if args.center_frames else 0
        self.convs = nn.ModuleList()
        self.convs.append(nn.Conv2d(4, 32, kernel_size=8, stride=4))
        self.convs.append(nn.Conv2d(32, 64, kernel_size=4, stride=2))
        self.convs.append(nn.Conv2d(64, 64, kernel_size=3, stride=1))
        self.linear = nn.Linear(7 * 7 * 64, args.hidden_dim)

    def forward(self, frames: Tensor) -> Tensor:
        channels_last = torch.stack(frames.unbind(1), -1)  # in memory, which convolves faster
        features = channels_last.permute(0, 3, 1, 2).float().sub_(self.mean_frame).div_(255)
        for conv in self.convs:
            features = conv(features).relu_()
        return self.linear(features.permute(0, 2, 3, 1).flatten(1)).relu_()


class Heads(nn.Module):
    """V, Q and the policy's logits, from one pass through the encoder."""

    def __init__(self, args: Args, actions: int, mean_frame: np.ndarray) -> None:
        super().__init__()
        self.encoder = Encoder(args, mean_frame)
        self.value = speed.LastLinear(args.hidden_dim, 1)
        self.q = speed.LastLinear(args.hidden_dim, actions)
        self.policy = speed.LastLinear(args.hidden_dim, actions)
        if args.orthogonal:
            for head in (self.value, self.q, self.policy):
                nn.init.orthogonal_(head.weight, gain=0.01)
                nn.init.zeros_(head.bias)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.encoder(frames)
        return self.value(features).squeeze(-1), self.q(features), self.policy(features)


def value_of(action: Tensor, all_q: Tensor) -> Tensor:
    return all_q.gather(1, action[:, None])[:, 0]


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    return (torch.where(error < 0, 1 - expectile, expectile) * error.square()).mean()


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, actions: int, mean_frame: np.ndarray) -> None:
        super().__init__()
        self.args = args
        self.net = Heads(args, actions, mean_frame)
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.optimizer = speed.adam(
            self.net.parameters(), args.lr, eps=args.adam_eps, weight_decay=args.weight_decay
        )

    def act(self, obs: Tensor) -> Tensor:
        _, all_q, logits = self.net(obs)
        preference = all_q if self.args.act_with == "q" else logits
        return preference.argmax(-1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        value, all_q, logits = self.net(batch.obs)
        q = value_of(batch.action, all_q)

        # V is an expectile of the one-step return, and Q its mean
        next_value, _, _ = self.target(batch.next_obs)
        reward = batch.reward.clamp(-args.reward_clip, args.reward_clip)
        target = reward + args.discount * (1 - batch.terminal) * next_value
        value_loss = expectile_loss(target - value, args.expectile)
        critic_loss = F.mse_loss(q, target)

        # π: imitates the data, the more so where the action was better than V
        advantage = (q - value).detach()
        clipped = advantage.clamp(-args.advantage_clip, args.advantage_clip)
        weight = (args.beta * clipped).exp().clamp(max=args.max_weight)
        actor_loss = (weight * F.cross_entropy(logits, batch.action, reduction="none")).mean()

        loss = value_loss + critic_loss + actor_loss
        grad_norm = speed.descend(self.optimizer, loss, args.max_grad_norm)
        polyak(self.target, self.net, args.polyak)
        return {
            "loss": loss,
            "value_loss": value_loss,
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            **runs.spread(q=q, v=value, advantage=advantage),
            "clipped_weights": (weight >= args.max_weight).float().mean(),
            "grad_norm": grad_norm,
        }


def make_env(
    name: str, dataset: str | None = None, max_frames: int = 108_000, **options: Any
) -> gym.Env:
    return tasks.make_env(name, dataset, max_frames=max_frames, **options)


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    """A whole game, with all its lives and unclipped rewards."""
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    rng = np.random.default_rng([seed, 1])
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        action = policy(obs[None])[0]
        if rng.random() < args.eval_epsilon:
            action = rng.integers(gym.spaces.flatdim(env.action_space))
        obs, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        if terminated or truncated:
            return {"return": total, "score": tasks.normalized_score(env, total)}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env, args.dataset, args.eval_max_frames) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU. It needs no data."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces["actions"], np.zeros((84, 84)))  # the checkpoint has the mean frame
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    args, device = runs.set_up(args)
    # Bytes for a transition's frames and activations, and for a unit's weights and their copies
    needed = 400_000 * args.batch_size + 130_000 * args.hidden_dim
    runs.check_memory(needed, "lower --batch-size or --hidden-dim")
    dataset = atari_data.load(args.env, args.dataset, args.fraction, args.shards, args.replay_run)
    buffer = Buffer(dataset, device)
    with device:
        agent = Agent(args, dataset.spaces["actions"], dataset.mean_frame)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    if not buffer.on_device:
        runs.say("the frames do not fit on the GPU: they stay in host memory, with no CUDA graph")
    speed_flags = replace(args, cuda_graph=args.cuda_graph and buffer.on_device)
    # updates=0: convolutions gain too little from compiling, so only --compile asks for it
    update = speed.accelerate(sample_and_update, agent, speed_flags, updates=0)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
