"""DQN: Deep Q-Network (Mnih et al., Nature 2015) on Atari, with CleanRL's settings.

It plays ε-greedily, and learns from a buffer of its latest steps. With Q̄ a copy of Q that is
renewed now and then, it minimises

    (Q(s,a) - r - γ (1 - d) max Q̄(s',·))²

All that it sees goes into the run folder in DQN Replay's layout, so the offline scripts beside this
one take that folder as --dataset. A resumed run fills its buffer from there too.

    python atari/dqn_atari.py --env pong --seed 0
"""

import copy
import functools
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.data import atari as atari_data
from onefile_rl.runs import Count, Episodes, Fraction, Positive  # their ranges are checked

Metrics = dict[str, Tensor]


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "breakout"  # a game. As BreakoutNoFrameskip-v4, it has no sticky actions
    steps: Count = 10_000_000  # actions, of four frames each; rounded down to whole updates
    warmup_steps: Annotated[int, "[2, inf)"] = 80_000  # of those, with no update
    buffer_size: Annotated[int, "[8, inf)"] = 1_000_000  # batches come from this many latest rows
    update_every: Count = 4  # steps between updates
    target_every: Count = 1000  # steps between renewals of Q̄
    start_epsilon: Fraction = 1.0  # ε: the share of random actions at first
    end_epsilon: Fraction = 0.01  # to which it falls in a straight line
    exploration_fraction: Annotated[float, "(0, 1]"] = 0.1  # over this share of the run
    episodic_life: bool = True  # in Q's target, a lost life is a terminal
    discount: Fraction = 0.99  # γ
    lr: Positive = 1e-4  # Adam's rate
    hidden_dim: Count = 512  # units in the encoder's last layer
    batch_size: Count = 32  # transitions in an update
    shard_size: Count = 1_000_000  # rows in each file of the replay
    final_eval_episodes: Episodes = 10  # games behind the final score
    eval_epsilon: Annotated[Fraction, "scoring"] = 0.001  # share of random actions in evaluation
    eval_max_frames: Annotated[int, "[40, 2147483647]", "scoring"] = 108_000  # a game's limit


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d). A state is four 84×84 uint8 frames."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # its sign
    next_obs: Tensor
    terminal: Tensor


class Buffer:
    """A ring of rows. Each has only its state's newest frame, and a state is stacked when sampled.
    No checkpoint holds this: its rows are in the replay, on the disk."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.episodic_life = args.episodic_life
        self.device = device
        self.capacity = size = min(args.buffer_size, 2 * args.steps)
        room = 0.8 * torch.cuda.mem_get_info()[0] if device.type == "cuda" else np.inf
        self.on_device = size * 84 * 84 < room
        with torch.device(device if self.on_device else "cpu"):
            self.columns = {
                "observation": torch.empty(size, 84, 84, dtype=torch.uint8),
                "action": torch.zeros(size, dtype=torch.int64),
                "reward": torch.zeros(size),
                "terminal": torch.zeros(size, dtype=torch.bool),  # the game is over
                "lost_life": torch.zeros(size, dtype=torch.bool),
                "age": torch.zeros(size, dtype=torch.int64),  # earlier frames of its game, up to 3
            }
            self.count = torch.tensor(0)  # a tensor, so growing never recompiles
        self.replay = atari_data.Replay(args.shard_size, further=("lost_life", "age"))

    def open(self, folder: Path, game: str) -> None:
        """Once any checkpoint is loaded, which says how much of the replay had been played."""
        self.replay.open(folder, game)
        for name, column in self.columns.items():
            for first, piece in self.replay.read(name, self.capacity):
                places = torch.arange(first, first + len(piece))[-self.capacity :] % self.capacity
                column[places] = torch.from_numpy(piece[-self.capacity :]).to(column)
        self.count.fill_(len(self.replay))

    def add(self, **row: Any) -> None:
        place = len(self.replay) % self.capacity
        if row["age"] == 0 and not self.columns["terminal"][place - 1]:
            self.replay.end_shard()  # the last game was cut short
        for name, column in self.columns.items():
            column[place] = torch.as_tensor(row[name])
        self.replay.add(**row)
        self.count += 1

    def __getitem__(self, rows: Tensor) -> Batch:
        """s and s' share three frames, so five make both. Those of another game are zeros."""
        columns = self.columns
        offsets = torch.arange(-3, 2, device=rows.device)
        window = (rows[:, None] + offsets) % self.capacity
        frames = columns["observation"].index_select(0, window.flatten()).to(self.device)
        frames = frames.view(-1, 5, 84, 84)
        frames *= (offsets >= -columns["age"][rows, None])[..., None, None].to(self.device)
        terminal = columns["terminal"][rows] | (columns["lost_life"][rows] & self.episodic_life)
        return Batch(
            obs=frames[:, :4],
            action=columns["action"][rows].to(self.device),
            reward=columns["reward"][rows].to(self.device),
            next_obs=frames[:, 1:],
            terminal=terminal.to(self.device, torch.float32),
        )

    def sample(self, size: int) -> Batch:
        """The newest row has no next frame yet, and a full ring's oldest have lost their past."""
        draws = torch.randint(2**62, (size,), device=self.count.device)
        usable = (self.count - 1).clamp(max=self.capacity - 5)
        rows = (self.count - 2 - draws % usable) % self.capacity
        # The last row of a game that was cut short is only the next frame of the row before it
        is_last = self.columns["age"][(rows + 1) % self.capacity] == 0
        is_cut = is_last & ~self.columns["terminal"][rows]
        return self[(rows - is_cut.long()) % self.capacity]


class Encoder(nn.Module):
    """The network of the Nature DQN paper, up to its last hidden layer."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList()
        self.convs.append(nn.Conv2d(4, 32, kernel_size=8, stride=4))
        self.convs.append(nn.Conv2d(32, 64, kernel_size=4, stride=2))
        self.convs.append(nn.Conv2d(64, 64, kernel_size=3, stride=1))
        self.linear = nn.Linear(7 * 7 * 64, hidden_dim)

    def forward(self, frames: Tensor) -> Tensor:
        channels_last = torch.stack(frames.unbind(1), -1)  # in memory, which convolves faster
        features = channels_last.permute(0, 3, 1, 2).float().div_(255)
        for conv in self.convs:
            features = conv(features).relu_()
        return self.linear(features.permute(0, 2, 3, 1).flatten(1)).relu_()


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, actions: int) -> None:
        super().__init__()
        self.args = args
        self.actions = actions
        self.q = nn.Sequential(Encoder(args.hidden_dim), speed.LastLinear(args.hidden_dim, actions))
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = speed.adam(self.q.parameters(), args.lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.q(obs).argmax(-1)

    def epsilon(self, step: int) -> float:
        args = self.args
        progress = min(1, step / (args.exploration_fraction * args.steps))
        return args.start_epsilon + progress * (args.end_epsilon - args.start_epsilon)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        next_q = self.q_target(batch.next_obs).amax(-1)
        target = batch.reward + self.args.discount * (1 - batch.terminal) * next_q
        q = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0]
        td_loss = F.mse_loss(q, target)
        grad_norm = speed.descend(self.optimizer, td_loss)
        return {"td_loss": td_loss, **runs.spread(q=q), "grad_norm": grad_norm}

    def renew_target(self) -> None:
        self.q_target.load_state_dict(self.q.state_dict())


def take_step(
    collector: tasks.Collector, policy: tasks.Policy, buffer: Buffer, epsilon: float
) -> None:
    obs = collector.observe()
    age = min(collector.lengths[0], 3)
    explores = torch.rand(()) < epsilon
    action = torch.randint(policy.agent.actions, (1,)).numpy() if explores else policy(obs)
    step = collector.step(action)
    ends = dict(terminal=step.terminated[0], lost_life=step.lost_life[0])
    reward = np.sign(step.reward[0])
    buffer.add(observation=obs[0, -1], action=action[0], reward=reward, age=age, **ends)
    if step.ended[0] and not step.terminated[0]:  # a time limit: keep the frame that it led to
        blank = dict(action=0, reward=0.0, terminal=False, lost_life=False)
        buffer.add(observation=step.next_obs[0][-1], age=min(age + 1, 3), **blank)


def make_env(name: str, max_frames: int = 108_000, **options: Any) -> gym.Env:
    return tasks.make_env(name, max_frames=max_frames, **options)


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
        with make_env(args.env, args.eval_max_frames) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU. It needs no replay."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces["actions"])
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    args, device = runs.set_up(args)
    if args.warmup_steps + args.update_every > args.steps:
        raise runs.UserError(f"--steps must be above --warmup-steps {args.warmup_steps}")
    # Bytes for a transition's frames and activations, and for a unit's weights and their copies
    needed = 400_000 * args.batch_size + 130_000 * args.hidden_dim
    runs.check_memory(needed, "lower --batch-size or --hidden-dim")
    runs.check_memory(1.1 * 84 * 84 * min(args.buffer_size, args.steps), "lower --buffer-size")
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make, "atari")
    buffer = Buffer(args, device)
    with device:
        agent = Agent(args, spaces["actions"])
    policy = tasks.Policy(agent, spaces)
    collector = tasks.Collector(make, spaces, args.seed)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    if not buffer.on_device:
        runs.say("the frames do not fit on the GPU: they stay in host memory, with no CUDA graph")
    speed_flags = replace(args, cuda_graph=args.cuda_graph and buffer.on_device)
    # updates=0: convolutions gain too little from compiling, so only --compile asks for it
    update = speed.accelerate(sample_and_update, agent, speed_flags, updates=0)
    saved = dict(replay=buffer.replay, episodes=collector.progress)
    with collector, runs.Run(args, agent, spaces, None, **saved) as run:
        if not run.finished:
            buffer.open(run.folder / "replay", atari_data.game_of(args.env))
        while (end := run.step + args.update_every) <= args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))

            for step in range(run.step, end):
                take_step(collector, policy, buffer, agent.epsilon(step))
            for step, episode in collector.pop_finished(end):
                run.log("episode", episode, step)

            metrics = update() if end > args.warmup_steps else {}
            if end % args.target_every < args.update_every:
                agent.renew_target()
            run.advance(metrics | {"epsilon": agent.epsilon(end)}, args.update_every)
        buffer.replay.flush()
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
