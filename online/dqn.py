"""DQN: Deep Q-Network (Mnih et al., Nature 2015), with CleanRL's settings.

It plays ε-greedily, and learns from a buffer of its latest steps. With Q̄ a copy of Q that is
renewed now and then, and the maximum taken over the actions that s' allows, it minimises

    (Q(s,a) - r - γ (1 - d) max Q̄(s',·))²

    python online/dqn.py --env CartPole-v1 --seed 0
"""

import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, logs and evaluation's sizes
    env: str = "CartPole-v1"  # a Gymnasium id, or module:id, whose actions are Discrete
    steps: Count = 500_000  # steps in the task, rounded down to whole updates
    warmup_steps: Annotated[int, "[0, inf)"] = 10_000  # of those, with no update
    buffer_size: Count = 10_000  # batches come from this many of the latest rows
    update_every: Count = 10  # steps between updates
    target_every: Count = 500  # steps between renewals of Q̄
    polyak: Fraction = 1.0  # how far Q̄ then moves towards Q
    start_epsilon: Fraction = 1.0  # ε: the share of random actions at first
    end_epsilon: Fraction = 0.05  # to which it falls in a straight line
    exploration_fraction: Annotated[float, "(0, 1]"] = 0.5  # over this share of the run
    discount: Fraction = 0.99  # γ
    lr: Positive = 2.5e-4  # Adam's rate
    normalize: bool = True  # take the units out of observations and rewards; off on published tasks
    hidden_dim: Count = 120  # units in the first hidden layer
    second_dim: Count = 84  # and in the second
    batch_size: Count = 128  # transitions in an update
    device: str = "cpu"  # cpu, cuda, cuda:N or auto; networks this small stay by the simulator


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with raw observations and rewards."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_mask: Tensor  # true for the actions that s' allows
    terminal: Tensor  # true on a true terminal, and not at a time limit


class Buffer:
    """A ring of the latest transitions. Whatever changes here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces, device: torch.device) -> None:
        self.capacity = size = args.buffer_size
        row_bytes = 16 * spaces["obs_dim"] + spaces["actions"] + 17
        runs.check_memory(3 * size * row_bytes, "lower --buffer-size")  # saving copies it
        with device:  # float32 would lose an observation that varies little around a large value
            self.transitions = Batch(
                obs=torch.zeros(size, spaces["obs_dim"], dtype=torch.float64),
                action=torch.zeros(size, dtype=torch.int64),
                reward=torch.zeros(size, dtype=torch.float64),
                next_obs=torch.zeros(size, spaces["obs_dim"], dtype=torch.float64),
                next_mask=torch.zeros(size, spaces["actions"], dtype=torch.bool),
                terminal=torch.zeros(size, dtype=torch.bool),
            )
            self.count = torch.tensor(0)  # a tensor, so growing never recompiles

    def add(self, batch: Batch) -> None:
        places = (
            self.count + torch.arange(len(batch.obs), device=self.count.device)
        ) % self.capacity
        for column, rows in zip(self.transitions, batch, strict=True):
            column.index_copy_(0, places, rows.to(column))
        self.count += len(places)

    def sample(self, size: int) -> Batch:
        draws = torch.randint(2**62, (size,), device=self.count.device)
        rows = draws % self.count.clamp(max=self.capacity)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


class Normalizer(nn.Module):
    """Takes the units out of observations and rewards, by the statistics of all seen so far."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.active = args.normalize
        self.moments = nn.Buffer(torch.zeros(3, size + 1, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.scale = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))

    def add(self, obs: Tensor, reward: Tensor) -> None:
        if not self.active:
            return
        rows = torch.cat([obs, reward[:, None]], 1)
        count, mean, squares = self.moments  # Welford's sums
        mean.copy_(mean.where(count > 0, rows[0]))  # so that a large offset costs no precision
        shift = rows - mean
        mean += shift.sum(0) / count.add_(len(rows))
        squares += (shift * (rows - mean)).sum(0)
        variance = squares / count
        self.mean.copy_(mean[:-1])
        self.scale.copy_(variance.rsqrt().where(variance > 0, 0)[:-1])  # 0 until it has varied
        # Rewards get a root mean square of 1, as CartPole's have. A shift would change the task.
        power = variance[-1] + mean[-1].square()
        self.reward_scale.copy_(power.rsqrt().where(power > 0, 1))

    def forward(self, obs: Tensor) -> Tensor:
        return (((obs - self.mean) * self.scale).clamp(-10, 10) if self.active else obs).float()

    def before(self, net: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
        """The network on raw observations, in NumPy, which is quicker on a few rows."""
        forward = speed.in_numpy(net)
        if not self.active:
            return lambda obs: forward(obs.astype(np.float32))
        mean, scale = self.mean.numpy(force=True), self.scale.numpy(force=True)
        return lambda obs: forward(((obs - mean) * scale).clip(-10, 10).astype(np.float32))


def network(args: Args, inputs: int, actions: int) -> nn.Sequential:
    """Q(s,·), with an output for each action."""
    net = nn.Sequential()
    for width in (args.hidden_dim, args.second_dim):
        net.extend([nn.Linear(inputs, width), nn.ReLU(inplace=True)])
        inputs = width
    return net.append(speed.LastLinear(inputs, actions))


def only_allowed(values: Tensor, mask: Tensor) -> Tensor:
    """So low for a forbidden action that no maximum takes it."""
    return values.masked_fill(~mask, -1e30)


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        self.actions = spaces["actions"]
        self.normalize = Normalizer(args, spaces["obs_dim"])
        self.q = network(args, spaces["obs_dim"], self.actions)
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = speed.FlatAdam(self.q.parameters(), args.lr)

    def greedy(self) -> Callable[..., np.ndarray]:
        """What tasks.Policy evaluates: from raw observations to the best allowed action."""
        values = self.normalize.before(self.q)
        return lambda obs, mask=True: np.where(mask, values(obs), -np.inf).argmax(-1)

    def act_from(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """What `greedy` does, in PyTorch, so that it can be exported."""
        values = self.q(self.normalize(obs))
        return (values if mask is None else only_allowed(values, mask)).argmax(-1)

    def epsilon(self, step: int) -> float:
        args = self.args
        progress = min(1, step / (args.exploration_fraction * args.steps))
        return args.start_epsilon + progress * (args.end_epsilon - args.start_epsilon)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        next_q = only_allowed(self.q_target(self.normalize(batch.next_obs)), batch.next_mask)
        reward = (self.normalize.reward_scale * batch.reward).float()
        target = reward + self.args.discount * ~batch.terminal * next_q.amax(-1)
        q = self.q(self.normalize(batch.obs)).gather(1, batch.action[:, None])[:, 0]
        td_loss = F.mse_loss(q, target)
        grad_norm = self.optimizer.descend(td_loss)
        return {"td_loss": td_loss, **runs.spread(q=q), "grad_norm": grad_norm}

    @torch.no_grad()
    def renew_target(self) -> None:
        torch._foreach_lerp_(
            [*self.q_target.parameters()], [*self.q.parameters()], self.args.polyak
        )


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, info = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        action = policy(obs[None], info.get("action_mask"))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        if terminated or truncated:
            score = tasks.normalized_score(env, total, info["success"])  # None if the task has none
            return {"return": total, "score": score, "success_rate": info["success"]}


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
    agent = Agent(args, spaces)
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval().requires_grad_(False), spaces)


def play_steps(agent: Agent, collector: tasks.Collector, steps: range) -> Batch:
    """Carry the episode on. A step that explores has random numbers in place of Q."""
    q = agent.normalize.before(agent.q)
    draws = torch.rand(len(steps), 1 + agent.actions).numpy()
    rows = []
    for t, chance, random in zip(steps, draws[:, 0], draws[:, None, 1:], strict=True):
        obs = collector.observe()
        values = random if chance < agent.epsilon(t) else q(obs)
        action = np.where(collector.masks(), values, -np.inf).argmax(-1)
        step = collector.step(action)
        rows.append((obs, action, step.reward, step.next_obs, step.next_mask, step.terminated))
    columns = [torch.from_numpy(np.array(column)[:, 0]) for column in zip(*rows, strict=True)]
    return Batch(*[column.to(agent.normalize.mean.device) for column in columns])


def train(args: Args) -> None:
    if tasks.is_published(args.env):
        args = runs.fill(args, normalize=False)
    args, device = runs.set_up(args)
    if args.warmup_steps + args.update_every > args.steps:
        raise runs.UserError(f"--steps must be above --warmup-steps {args.warmup_steps}")
    if args.buffer_size < args.update_every:
        raise runs.UserError(f"--buffer-size must be at least --update-every {args.update_every}")
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make, "discrete")
    buffer = Buffer(args, spaces, device)
    with device:
        agent = Agent(args, spaces)
    collector = tasks.Collector(make, spaces, args.seed, seed_once=True)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    # Compiling saves little time on so small an update, so it takes more of them to pay
    updates = (args.steps - args.warmup_steps) // args.update_every
    update = speed.accelerate(sample_and_update, agent, args, updates // 5)
    with (
        collector,
        runs.Run(args, agent, spaces, buffer=buffer, episodes=collector.progress) as run,
    ):
        while (end := run.step + args.update_every) <= args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))

            played = play_steps(agent, collector, range(run.step, end))
            buffer.add(played)
            agent.normalize.add(played.obs, played.reward)
            for step, episode in collector.pop_finished(end):
                run.log("episode", episode, step)

            metrics = update() if end > args.warmup_steps else {}
            if end % args.target_every < args.update_every:
                agent.renew_target()
            run.advance(metrics | {"epsilon": agent.epsilon(end)}, args.update_every)
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
