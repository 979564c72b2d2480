"""HIQL: hierarchical implicit Q-learning (Park et al., arXiv 2307.11949), as in OGBench.

Towards a distant goal, one action changes V(s, g) by less than V's own error. So one actor picks a
subgoal w that is k steps ahead, and another picks the action that leads to w. Subgoals are given as
the code φ(s, w) that V learns. The data needs no rewards. With d = 1 at the goal, the losses are

    V, φ   |τ - 1(A < 0)| (V(s,g) - y)²,  with y = d - 1 + γ (1 - d) V̄(s',g), A = y - V̄(s,g)
    low    - exp β(V(s',w) - V(s,w)) · log N(a; μ(s, φ(s,w)), I)
    high   - exp β(V(w,g) - V(s,g)) · log N(φ(s,w); μ_high(s,g), I)

Parent: gciql.py, which has one actor, and a Q for it to climb.

    python goal_conditioned/hiql.py --env pointmaze-medium-navigate-v0 --seed 0
"""

import copy
import functools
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
make_env = functools.partial(tasks.make_env, goals="observation")
GOALS = 5  # which an evaluation takes in turn, as in OGBench


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "pointmaze-medium-navigate-v0"  # OGBench's name; with --dataset, any task
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    final_eval_episodes: runs.Episodes = 250  # behind the final score; the five goals take turns
    subgoal_steps: Count = 25  # k: how far ahead a subgoal is
    code_dim: Count = 10  # numbers in φ(s, g)
    beta: Weight = 3.0  # β: inverse temperature of both actors' advantage weights
    max_weight: Annotated[float, "(0, inf]"] = 100.0  # cap on the advantage weights
    expectile: Annotated[float, "(0, 1)"] = 0.7  # τ: the higher, the closer V is to the best value
    discount: Annotated[float, "(0, 1)"] = 0.99  # γ, which also sets how far off future goals are
    value_current_goals: Fraction = 0.2  # share of the value's goals that are the state itself
    value_random_goals: Fraction = 0.3  # share that is from anywhere; the rest is from the future
    actor_random_goals: Fraction = 0.0  # share of the high actor's goals that are from anywhere
    polyak: Fraction = 0.005  # how far the targets move at each update
    lr: Positive = 3e-4  # Adam's rate
    layers: Count = 3  # hidden layers in each network
    hidden_dim: Count = 512  # units in a hidden layer
    batch_size: Count = 1024  # transitions in an update


# OGBench's settings, where they differ from the defaults. A flag overrides its preset.
LONG = dict(discount=0.995)
STITCH = dict(actor_random_goals=0.5)
PRESETS: runs.Presets = {
    "pointmaze-stitch": STITCH,
    "pointmaze-giant": LONG,
    "pointmaze-giant-stitch": LONG | STITCH,
    "antmaze-stitch": STITCH,
    "antmaze-explore": dict(beta=10.0, actor_random_goals=1.0),
    "antmaze-giant": LONG,
    "antmaze-giant-stitch": LONG | STITCH,
    "humanoidmaze": LONG | dict(subgoal_steps=100),
    "humanoidmaze-stitch": LONG | STITCH | dict(subgoal_steps=100),
    "antsoccer-stitch": STITCH,
    "cube": dict(subgoal_steps=10),
    "scene": dict(subgoal_steps=10),
    "puzzle": dict(subgoal_steps=10),
}


class Batch(NamedTuple):
    """Transitions (s, a, s') with their goals, and with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    next_obs: Tensor
    value_goal: Tensor
    reward: Tensor  # 0 where the value's goal is this very row, and otherwise -1
    terminal: Tensor  # 1 where it is this very row
    low_goal: Tensor  # k steps on, or the episode's end
    high_goal: Tensor
    high_target: Tensor  # the subgoal: k steps on, but not past a high goal from this episode


class Buffer:
    """The dataset, in time order. A goal is the observation of some row, or its achieved_goal."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        self.args = args
        self.obs = torch.from_numpy(dataset.columns["obs"]).to(device)
        self.goal = self.obs[:, slice(*dataset.spaces.get("goal_columns", [None]))]
        self.action = torch.from_numpy(dataset.columns["action"]).to(device)
        self.next_obs = torch.from_numpy(dataset.columns["next_obs"]).to(device)
        lengths = torch.from_numpy(dataset.lengths).to(device)
        self.last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)  # of each row's episode

    def later(self, rows: Tensor) -> Tensor:
        """For each row, one that is uniform over the rest of its episode."""
        last = self.last[rows]
        first = torch.minimum(rows + 1, last)
        return first + (torch.rand(len(rows), device=rows.device) * (last - first)).round().long()

    def value_goals(self, rows: Tensor) -> Tensor:
        """For each row: itself, any row, or one a geometric number of steps on in its episode."""
        args = self.args
        choice, wait = torch.rand(2, len(rows), device=rows.device)
        steps = 1 + ((1 - wait).log() / math.log(args.discount)).long()
        goals = torch.minimum(rows + steps, self.last[rows])
        anywhere = torch.randint_like(rows, len(self.obs))
        goals = torch.where(choice >= 1 - args.value_random_goals, anywhere, goals)
        return torch.where(choice < args.value_current_goals, rows, goals)

    def sample(self, size: int) -> Batch:
        rows = torch.randint(len(self.obs), (size,), device=self.obs.device)
        value_goals = self.value_goals(rows)
        reached = (value_goals == rows).float()
        is_random = torch.rand(size, device=rows.device) < self.args.actor_random_goals
        anywhere = torch.randint_like(rows, len(self.obs))
        later = self.later(rows)
        ahead = torch.minimum(rows + self.args.subgoal_steps, self.last[rows])
        return Batch(
            obs=self.obs[rows],
            action=self.action[rows],
            next_obs=self.next_obs[rows],
            value_goal=self.goal[value_goals],
            reward=reached - 1,
            terminal=reached,
            low_goal=self.goal[ahead],
            high_goal=self.goal[torch.where(is_random, anywhere, later)],
            high_target=self.obs[torch.where(is_random, ahead, torch.minimum(ahead, later))],
        )


def mlp(
    args: Args, inputs: int, outputs: int, layer_norm: bool, last_gain: float = 1.0
) -> nn.Sequential:
    """The authors' network. Its GELU and its LayerNorm's ε are Flax's, and not PyTorch's."""
    net = nn.Sequential()
    for _ in range(args.layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.GELU(approximate="tanh")])
        if layer_norm:
            net.append(nn.LayerNorm(args.hidden_dim, eps=1e-6))
        inputs = args.hidden_dim
    net.append(speed.LastLinear(inputs, outputs))
    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight, gain=last_gain if layer is net[-1] else 1.0)
            nn.init.zeros_(layer.bias)
    return net


class Actor(nn.Module):
    """N(μ(s, g), I), with a mean that is not squashed and starts near 0."""

    def __init__(self, args: Args, inputs: int, outputs: int) -> None:
        super().__init__()
        self.net = mlp(args, inputs, outputs, layer_norm=False, last_gain=0.1)

    def forward(self, obs: Tensor, goal: Tensor) -> Tensor:
        return self.net(torch.cat([obs, goal], -1))


def log_prob(mean: Tensor, sample: Tensor) -> Tensor:
    return -0.5 * ((sample - mean).square() + math.log(2 * math.pi)).sum(-1)


def on_sphere(code: Tensor) -> Tensor:
    """Rescaled so that its mean square is 1."""
    return F.normalize(code, dim=-1) * math.sqrt(code.shape[-1])


class GoalCode(nn.Module):
    """φ(s, g): what V needs to know of the goal, as seen from s."""

    def __init__(self, args: Args, inputs: int) -> None:
        super().__init__()
        self.net = mlp(args, inputs, args.code_dim, layer_norm=True)

    def forward(self, obs: Tensor, goal: Tensor) -> Tensor:
        return on_sphere(self.net(torch.cat([obs, goal], -1)))


class TwinValue(nn.Module):
    def __init__(self, args: Args, obs_dim: int) -> None:
        super().__init__()
        self.v1 = mlp(args, obs_dim + args.code_dim, 1, layer_norm=True)
        self.v2 = mlp(args, obs_dim + args.code_dim, 1, layer_norm=True)

    def forward(self, obs: Tensor, code: Tensor) -> Tensor:
        """[2, batch]."""
        inputs = torch.cat([obs, code], -1)
        return torch.stack([self.v1(inputs), self.v2(inputs)]).squeeze(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        obs_dim = spaces["obs_dim"]
        inputs = obs_dim + spaces.get("goal_dim", obs_dim)  # an observation and a goal
        action_dim = np.size(spaces["action_low"])
        self.goal_columns = slice(*spaces.get("goal_columns", [None]))
        self.actor = Actor(args, obs_dim + args.code_dim, action_dim)
        self.high_actor = Actor(args, inputs, args.code_dim)
        self.code = GoalCode(args, inputs)  # it has no target
        self.value = TwinValue(args, obs_dim)
        self.value_target = copy.deepcopy(self.value).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.lr)
        self.high_actor_optimizer = speed.adam(self.high_actor.parameters(), args.lr)
        value_weights = [*self.value.parameters(), *self.code.parameters()]
        self.value_optimizer = speed.adam(value_weights, args.lr)

    def act(self, obs: Tensor, goal: Tensor) -> Tensor:
        return self.actor(obs, on_sphere(self.high_actor(obs, goal))).clamp(-1, 1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs, next_obs, goal = batch.obs, batch.next_obs, batch.value_goal

        # V and φ: an upper expectile of the data's next steps. The targets say which side an error
        # is on, so that V does not take its own noise for an advantage.
        code = self.code(obs, goal)
        with torch.no_grad():
            next_values = self.value_target(next_obs, self.code(next_obs, goal))
            targets = batch.reward + args.discount * (1 - batch.terminal) * next_values
            advantage = targets.amin(0) - self.value_target(obs, code).mean(0)
        values = self.value(obs, code)
        side = torch.where(advantage < 0, 1 - args.expectile, args.expectile)
        value_loss = (side * (targets - values).square()).sum(0).mean()

        # The low actor imitates the data's action, the more so where it neared the subgoal
        with torch.no_grad():
            low_code = self.code(obs, batch.low_goal)
            low_weight = self.weight(obs, next_obs, batch.low_goal)
        actor_loss = -(low_weight * log_prob(self.actor(obs, low_code), batch.action)).mean()

        # The high actor imitates the data's subgoal, the more so where it neared the goal
        with torch.no_grad():
            high_code = self.code(obs, batch.high_target[:, self.goal_columns])
            high_weight = self.weight(obs, batch.high_target, batch.high_goal)
        high_mean = self.high_actor(obs, batch.high_goal)
        high_actor_loss = -(high_weight * log_prob(high_mean, high_code)).mean()

        # All of it sees the weights from before this update, the targets too
        polyak(self.value_target, self.value, args.polyak)
        value_grad = speed.descend(self.value_optimizer, value_loss)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        high_actor_grad = speed.descend(self.high_actor_optimizer, high_actor_loss)
        return {
            "value_loss": value_loss,
            "actor_loss": actor_loss,
            "high_actor_loss": high_actor_loss,
            **runs.spread(v=values.mean(0), low_weight=low_weight, high_weight=high_weight),
            "value_grad_norm": value_grad,
            "actor_grad_norm": actor_grad,
            "high_actor_grad_norm": high_actor_grad,
        }

    def weight(self, before: Tensor, after: Tensor, goal: Tensor) -> Tensor:
        """Grows with how much nearer to the goal a move has come."""
        value_before = self.value(before, self.code(before, goal)).mean(0)
        value_after = self.value(after, self.code(after, goal)).mean(0)
        return (self.args.beta * (value_after - value_before)).exp().clamp(max=self.args.max_weight)


def distance(obs: np.ndarray, goal: np.ndarray, spread: np.ndarray) -> float:
    """The root mean square over the columns, each in units of its spread in the data."""
    unit = np.where(spread > 0, spread, np.inf)
    return float(np.sqrt(np.square((obs.ravel() - goal.ravel()) / unit).mean()))


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    """The seed picks one of five goals. A task that sets no goal is given one from the data. It
    cannot tell success then, so the return is minus the nearest that the episode came."""
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    number = seed % GOALS + 1
    obs, start = env.reset(seed=seed, options={"task_id": number})
    goal = start.get("goal", np.array(policy.spaces["goals"][number - 1]))
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    spread = np.array(policy.spaces["obs_std"])
    total = 0.0
    nearest = math.inf
    over = False
    while not over:
        action = policy(np.array([{"observation": obs, "desired_goal": goal}]))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        goal = info.get("desired_goal", goal)  # which may move
        if "goal" not in start:
            nearest = min(nearest, distance(obs, goal, spread))
        over = terminated or truncated
    if "goal" not in start:
        return {"return": -nearest}
    success = info["success"]  # None if the task never tells, which leaves no score
    figures = {"return": total, "score": success and 100 * success, "success_rate": success}
    return figures | {f"goal{number}_success": success}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env, args.dataset) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    in_turn = [seed % 2**28 * GOALS + k % GOALS for k, seed in enumerate(seeds)]  # below 2**31
    return runs.summarize(runs.in_parallel(play, in_turn, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU: `policy({"observation": obs, "desired_goal": goal})`."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces)
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    args = runs.apply_preset(args, PRESETS, tasks.preset_names(args.env))
    args, device = runs.set_up(args)
    if args.value_current_goals + args.value_random_goals > 1:
        raise runs.UserError("--value-current-goals and --value-random-goals add up to more than 1")
    earlier = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, goals=True, units=args.units, like=earlier)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, dataset.spaces)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:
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
