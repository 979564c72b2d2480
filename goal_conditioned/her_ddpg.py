"""DDPG with Hindsight Experience Replay (Andrychowicz et al., arXiv 1707.01495).

An episode that missed its goal still shows how to reach the places where it went. So most replayed
steps get, for a goal g, something achieved later in the same episode, with its reward recomputed:

    critic   (Q(s,g,a) - clip(r + γ Q(s',g,π(s',g))))²
    actor    -Q(s,g,π(s,g))  +  mean π(s,g)²

The run ends by writing actor.pt, for her_actor.py.

    python goal_conditioned/her_ddpg.py --env FetchReach-v4 --steps 20000 --seed 0
"""

import copy
import functools
import io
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

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Episodes, Fraction, Positive, Weight  # their ranges are checked
from onefile_rl.tasks import hindsight

Metrics = dict[str, Tensor]
Steps = dict[str, np.ndarray]  # the fields of Batch, and the goal `achieved` after each step
UNSEEN = 1e30  # the standard deviation of an input that is ignored
make_env = functools.partial(tasks.make_env, goals="dict")


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "FetchReach-v4"  # a Gymnasium-Robotics goal task, or your own as module:Name-v0
    steps: Count = 1_000_000  # environment steps; the run stops when no whole cycle would fit
    goal_strategy: Literal["future", "final", "episode", "none"] = "future"  # source of new goals
    relabel_fraction: Fraction = 0.8  # share of replayed steps that get a new goal
    discount: Annotated[float, "[0, 1)"] = 0.98  # γ
    clip_target: bool = True  # keep the critic's target within the returns that the rewards allow
    action_l2: Weight = 1.0  # weight of the penalty on large actions
    polyak: Fraction = 0.05  # how far the targets move in a cycle
    actor_lr: Positive = 1e-3  # Adam's rate for the actor
    critic_lr: Positive = 1e-3  # Adam's rate for the critic
    random_fraction: Fraction = 0.3  # share of exploring actions that are uniform
    noise: Weight = 0.2  # standard deviation of the noise on the others
    clip_raw: Annotated[float, "(0, inf]"] = 200.0  # inputs are clipped to ± this; own task: inf
    clip_normalized: Positive = 5.0  # and to ± this once standardised
    std_floor: Positive = 0.01  # least standard deviation that they are divided by; own task: 1e-30
    ignore_constant: bool = False  # an input counts only once it has varied; own task: True
    num_envs: Count = 4  # episodes in a cycle, which one copy of the task plays in turn
    updates_per_cycle: Count = 40  # updates after those episodes
    buffer_size: Count = 1_000_000  # steps in the replay buffer
    hidden_dim: Count = 256  # units in each of the three hidden layers
    batch_size: Count = 512  # steps in an update
    final_eval_episodes: Episodes = 100  # episodes behind the final score


class Batch(NamedTuple):
    """Steps (s, g, a, r, s', d), with raw observations and goals, and actions in [-1, 1]."""

    obs: Tensor
    goal: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Replay(nn.Module):
    """A ring of steps, which are numbered from the start of the run: step k is in row k % size.
    It stays on the CPU, where the task works out rewards."""

    def __init__(self, size: int, obs_dim: int, goal_dim: int, action_dim: int) -> None:
        super().__init__()
        row_bytes = 8 * (obs_dim + goal_dim) + 4 * action_dim + 24
        runs.check_memory(2.5 * row_bytes * size, "lower --buffer-size")  # a checkpoint copies it
        with torch.device("cpu"):  # plain tensors, not buffers, so that --init leaves them behind
            self.columns = {
                "obs": torch.zeros(size, obs_dim),
                "goal": torch.zeros(size, goal_dim),
                "action": torch.zeros(size, action_dim),
                "reward": torch.zeros(size),
                "next_obs": torch.zeros(size, obs_dim),
                "terminal": torch.zeros(size),
                "achieved": torch.zeros(size, goal_dim),
            }
            self.count = torch.tensor(0)
            self.episode = torch.zeros(size, 2, dtype=torch.long)  # its first and last step

    def add(self, episode: Steps) -> None:
        numbers = int(self.count) + np.arange(len(episode["obs"]))
        rows = numbers % len(self.episode)
        for name, column in self.columns.items():
            column.numpy()[rows] = episode[name]
        self.episode.numpy()[rows] = numbers[0], numbers[-1]
        self.count.add_(len(rows))

    def read(self, name: str, numbers: np.ndarray) -> np.ndarray:
        return self.columns[name].numpy().take(numbers % len(self.episode), axis=0)

    def sample(
        self, size: int, args: Args, task: hindsight.GoalTask, rng: np.random.Generator
    ) -> Batch:
        oldest = max(0, int(self.count) - len(self.episode))
        numbers = rng.integers(oldest, int(self.count), size)
        steps = {name: self.read(name, numbers) for name in self.columns}
        chosen = np.flatnonzero(rng.random(size) < args.relabel_fraction)
        if args.goal_strategy != "none" and len(chosen):
            # Hindsight: the new goal is what a step from `earliest` to the episode's last achieved
            now = numbers[chosen]
            first, last = self.episode.numpy()[now % len(self.episode)].T
            earliest = {"future": now, "final": last, "episode": first.clip(min=oldest)}
            goal = self.read("achieved", rng.integers(earliest[args.goal_strategy], last + 1))
            relabel(steps, chosen, goal, task)
        return Batch(*[torch.from_numpy(steps[name]) for name in Batch._fields])


def relabel(steps: Steps, rows: np.ndarray, goal: np.ndarray, task: hindsight.GoalTask) -> None:
    """Give these rows new goals, with the rewards and endings that those would have had."""
    achieved = steps["achieved"][rows]
    terminal = task.recompute("compute_terminated", achieved, goal)

    # An end that the old goal does not explain, such as a crash, holds for any goal
    ended = np.flatnonzero(steps["terminal"][rows] == 1)
    explained = task.recompute("compute_terminated", achieved[ended], steps["goal"][rows[ended]])
    terminal[ended[explained == 0]] = 1

    steps["goal"][rows] = goal
    steps["reward"][rows] = task.recompute("compute_reward", achieved, goal)
    steps["terminal"][rows] = terminal


class Actor(nn.Module):
    """What actor.pt holds: four layers, and the statistics of observations and goals."""

    def __init__(self, args: Args, obs_dim: int, goal_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.linear1 = nn.Linear(obs_dim + goal_dim, args.hidden_dim)
        self.linear2 = nn.Linear(args.hidden_dim, args.hidden_dim)
        self.linear3 = nn.Linear(args.hidden_dim, args.hidden_dim)
        self.linear4 = speed.LastLinear(args.hidden_dim, action_dim)
        self.obs_mean = nn.Buffer(torch.zeros(obs_dim))
        first_std = UNSEEN if args.ignore_constant else 1.0
        self.obs_std = nn.Buffer(torch.full([obs_dim], first_std))
        self.goal_mean = nn.Buffer(torch.zeros(goal_dim))
        self.goal_std = nn.Buffer(torch.full([goal_dim], first_std))

    def inputs(self, obs: Tensor, goal: Tensor) -> Tensor:
        """The observation and the goal, standardised. The critic takes these too."""
        raw = torch.cat([obs, goal], -1).clamp(-self.args.clip_raw, self.args.clip_raw)
        mean = torch.cat([self.obs_mean, self.goal_mean])
        std = torch.cat([self.obs_std, self.goal_std])
        return ((raw - mean) / std).clamp(-self.args.clip_normalized, self.args.clip_normalized)

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs
        for layer in (self.linear1, self.linear2, self.linear3):
            features = layer(features).relu_()
        return self.linear4(features).tanh()


class Critic(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in (inputs, width, width))
        self.output = speed.LastLinear(width, 1)

    def forward(self, inputs: Tensor, action: Tensor) -> Tensor:
        features = torch.cat([inputs, action], -1)
        for layer in self.hidden:
            features = layer(features).relu_()
        return self.output(features).squeeze(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        obs_dim = spaces["obs_dim"]
        goal_dim = spaces["goal_dim"]
        action_dim = int(np.size(spaces["action_low"]))
        self.actor = Actor(args, obs_dim, goal_dim, action_dim)
        self.critic = Critic(obs_dim + goal_dim + action_dim, args.hidden_dim)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.replay = Replay(args.buffer_size, obs_dim, goal_dim, action_dim)
        self.obs_sums = nn.Buffer(torch.zeros(3, obs_dim, dtype=torch.float64))  # of 1, x and x²
        self.goal_sums = nn.Buffer(torch.zeros(3, goal_dim, dtype=torch.float64))
        self.least_reward = nn.Buffer(torch.tensor(0.0))
        self.most_reward = nn.Buffer(torch.tensor(0.0))

    def act(self, obs: Tensor, goal: Tensor) -> Tensor:
        return self.actor(self.actor.inputs(obs, goal))

    def remember(self, episode: Steps) -> None:
        self.replay.add(episode)
        all_goals = np.concatenate([episode["goal"], episode["achieved"]])  # both are replayed
        self.track(episode["obs"], self.obs_sums, self.actor.obs_mean, self.actor.obs_std)
        self.track(all_goals, self.goal_sums, self.actor.goal_mean, self.actor.goal_std)

    def track(self, rows: np.ndarray, sums: Tensor, mean: Tensor, std: Tensor) -> None:
        """Add rows to a running mean and standard deviation."""
        raw = torch.from_numpy(rows).to(sums).clamp(-self.args.clip_raw, self.args.clip_raw)
        sums.add_(torch.stack([torch.ones_like(raw), raw, raw * raw]).sum(1))
        count, total, squares = sums
        variance = squares / count - (total / count) ** 2
        mean.copy_(total / count)
        std.copy_(variance.clamp(min=self.args.std_floor**2).sqrt())
        if self.args.ignore_constant:  # its weights are untrained, so a drift must not reach them
            std.masked_fill_(variance <= 1e-13 * squares / count, UNSEEN)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        inputs = self.actor.inputs(batch.obs, batch.goal)
        next_inputs = self.actor.inputs(batch.next_obs, batch.goal)

        # Q: no return lies beyond what the lowest or the highest reward so far would add up to
        self.least_reward.clamp_(max=batch.reward.min())
        self.most_reward.clamp_(min=batch.reward.max())
        next_q = self.critic_target(next_inputs, self.actor_target(next_inputs))
        target = unclipped = batch.reward + args.discount * (1 - batch.terminal) * next_q
        if args.clip_target:
            least_return = self.least_reward / (1 - args.discount)
            most_return = self.most_reward / (1 - args.discount)
            target = target.clamp(least_return, most_return)
        q = self.critic(inputs, batch.action)
        critic_loss = F.mse_loss(q, target)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)

        # π: follows Q; the penalty keeps tanh from saturating
        action = self.actor(inputs)
        actor_loss = -self.critic(inputs, action).mean() + args.action_l2 * action.square().mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "target": target.mean(),
            "clipped_targets": (target != unclipped).float().mean(),
            **runs.spread(q=q),
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }

    def move_targets(self) -> None:
        polyak(self.actor_target, self.actor, self.args.polyak)
        polyak(self.critic_target, self.critic, self.args.polyak)


def explore(
    policy: tasks.Policy,
    collector: tasks.Collector,
    args: Args,
    rng: np.random.Generator,
    max_steps: int,
) -> Steps:
    """A whole episode with noisy actions, so that none is in progress at a checkpoint."""
    collector.begin(0, seed=int(rng.integers(2**32)))
    (obs,) = collector.observe()
    policy.reset()
    steps = []
    for _ in range(max_steps):
        action = policy.act([obs])[0]
        if rng.random() < args.random_fraction:
            action = rng.uniform(-1, 1, action.shape)
        else:
            action = (action + rng.normal(0, args.noise, action.shape)).clip(-1, 1)
        step = collector.step(policy.to_task(action))
        (next_obs,) = step.next_obs
        steps.append(
            {
                "obs": obs["observation"].ravel(),
                "goal": obs["desired_goal"].ravel(),
                "action": action,
                "reward": step.reward[0],
                "next_obs": next_obs["observation"].ravel(),
                "terminal": step.terminated[0],
                "achieved": next_obs["achieved_goal"].ravel(),
            }
        )
        if step.ended[0]:
            break
        obs = next_obs
    return {name: np.array([row[name] for row in steps], np.float32) for name in steps[0]}


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(np.array([obs]))[0])
        total += float(reward)
        if terminated or truncated:
            return {"return": total, "success_rate": info["success"]}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU, with the statistics that it was trained with."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(replace(args, buffer_size=1), spaces)  # loading gives the replay its real size
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(runs.cpu_copy(agent, leave=("replay",)), spaces)


def export(actor: Actor, args: Args, path: Path) -> None:
    """HiDe's format, in which the clips are 200 and 5 unless the file says otherwise."""
    saved: dict = {"infer_net": {name: x.cpu() for name, x in actor.state_dict().items()}}
    if (args.clip_raw, args.clip_normalized) != (200, 5):
        saved |= {"clip_raw": args.clip_raw, "clip_normalized": args.clip_normalized}
    content = io.BytesIO()
    torch.save(saved, content)
    runs.write(path, content.getvalue())


def inherit_sums(agent: Agent, run_dir: str) -> None:
    """Or else the first episode would replace the statistics that came with the actor."""
    saved = runs.read_checkpoint(Path(run_dir).expanduser())["agent"]
    for name in ("obs_sums", "goal_sums"):
        if name in saved and saved[name].shape == agent.get_buffer(name).shape:
            agent.get_buffer(name).copy_(saved[name])


def train(args: Args) -> None:
    if not tasks.is_published(args.env):  # the published treatment of inputs suits robots in metres
        args = runs.fill(args, clip_raw=math.inf, std_floor=1e-30, ignore_constant=True)
    args, device = runs.set_up(args)
    relabels = args.goal_strategy != "none" and args.relabel_fraction > 0

    def make_for_training() -> gym.Env:
        env = make_env(args.env)
        return hindsight.Audited(env) if relabels else env

    spaces = tasks.read_spaces(make_for_training)
    cycle_steps = args.num_envs * hindsight.try_task(make_for_training, spaces)
    if args.steps < cycle_steps:
        raise runs.UserError(f"--steps {args.steps} is less than a cycle of {cycle_steps} steps")
    with device:
        agent = Agent(args, spaces)
    policy = tasks.Policy(agent, spaces)
    collector = tasks.Collector(make_for_training, spaces, args.seed)
    # Each batch is copied into these tensors, which never move, as a CUDA graph needs
    blank = [agent.replay.read(name, np.zeros(args.batch_size, int)) for name in Batch._fields]
    batch = Batch(*[torch.from_numpy(column).to(device) for column in blank])

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        frozen = tasks.Policy(runs.cpu_copy(agent, leave=("replay",)), spaces)
        return evaluate(frozen, args, episodes)

    updates = args.steps // cycle_steps * args.updates_per_cycle
    update = speed.accelerate(lambda: agent.update(batch), agent, args, updates=updates)
    with collector, runs.Run(args, agent, spaces, episodes=collector.progress) as run:
        if args.init and run.step == 0 and "actor" in (args.init_parts or ["actor"]):
            inherit_sums(agent, args.init)
        while run.step + cycle_steps <= args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            rng = np.random.default_rng([args.seed, run.step])  # a resumed run draws the same
            max_steps = (args.steps - run.step) // args.num_envs  # for a task with no time limit
            episodes = [
                explore(policy, collector, args, rng, max_steps) for _ in range(args.num_envs)
            ]
            for episode in episodes:
                agent.remember(episode)
            played = sum(len(episode["obs"]) for episode in episodes)
            for step, figures in collector.pop_finished(run.step + played):
                run.log("episode", figures, step)

            size = args.updates_per_cycle * args.batch_size
            samples = agent.replay.sample(size, args, collector.env, rng)
            columns = [column.to(device).split(args.batch_size) for column in samples]
            for rows in zip(*columns, strict=True):
                torch._foreach_copy_(list(batch), list(rows))
                metrics = update()
            agent.move_targets()
            run.advance(metrics, steps=played)
        if not run.finished:
            export(agent.actor, args, run.folder / "actor.pt")
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
