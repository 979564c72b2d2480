"""PQN: Parallelised Q-Network (Gallici et al., arXiv 2407.04811), with CleanRL's settings.

Q-learning with no buffer and no target network: LayerNorm and several copies of the task keep it
steady. Training plays a rollout ε-greedily, and fixes its λ-returns with v = max Q(s',·),

    G  =  r + γ (λ G' + (1 - λ) v)        G' is the next step's; at a time limit, G = r + γ v

Then it passes over the rollout several times in minibatches, and minimises (Q(s,a) - G)².

    python online/pqn.py --env CartPole-v1 --seed 0
"""

import functools
import math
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
    steps: Count = 500_000  # steps over all copies of the task, rounded down to whole rollouts
    q_lambda: Fraction = 0.65  # λ
    discount: Fraction = 0.99  # γ
    start_epsilon: Fraction = 1.0  # ε: the share of random actions at first
    end_epsilon: Fraction = 0.05  # to which it falls in a straight line
    exploration_fraction: Annotated[float, "(0, 1]"] = 0.5  # over this share of the run
    lr: Positive = 2.5e-4  # RAdam's rate
    anneal_lr: bool = True  # decay it linearly to 0 over the run
    max_grad_norm: Annotated[float, "(0, inf]"] = 10.0  # clip on the norm of the gradient
    normalize: bool = True  # take the units out of observations and rewards; off on published tasks
    num_envs: Annotated[int, "[1, 65536]"] = 4  # copies of the task
    rollout_steps: Annotated[int, "[2, inf)"] = 128  # steps in each copy between updates
    epochs: Annotated[int, "[1, 10000]"] = 4  # passes over each rollout
    num_minibatches: Count = 4  # minibatches in a pass
    batch_size: Annotated[int | None, "[2, inf)"] = None  # if given, it replaces --num-minibatches
    hidden_dim: Count = 120  # units in the first hidden layer
    second_dim: Count = 84  # and in the second
    subprocesses: bool = False  # step each copy in a process of its own
    device: str = "cpu"  # cpu, cuda, cuda:N or auto; networks this small stay by the simulator


class Rollout(NamedTuple):
    """Steps, indexed [time, copy], with raw observations and rewards."""

    obs: Tensor
    mask: Tensor  # true for the actions that are allowed
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # at an episode's end, its real last observation
    next_mask: Tensor
    terminated: Tensor
    ended: Tensor  # by termination or by the time limit
    real: Tensor  # false where a batched simulator spent the step on a reset


class Batch(NamedTuple):
    """Steps in a flat list."""

    obs: Tensor  # normalised
    action: Tensor
    returns: Tensor  # G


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
        net.extend([orthogonal(nn.Linear(inputs, width)), nn.LayerNorm(width), nn.ReLU()])
        inputs = width
    return net.append(orthogonal(speed.LastLinear(inputs, actions)))


def orthogonal(layer: nn.Linear) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer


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
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = speed.FlatRAdam(self.q.parameters(), self.lr)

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
        """One gradient step on one minibatch."""
        q = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0]
        td_loss = F.mse_loss(q, batch.returns)
        grad_norm = self.optimizer.descend(td_loss, self.args.max_grad_norm)
        return {"td_loss": td_loss, **runs.spread(q=q), "grad_norm": grad_norm}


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


def play_rollout(agent: Agent, collector: tasks.Collector, steps_so_far: int) -> Rollout:
    """Carry each copy's episodes on. A copy that explores has random numbers in place of Q."""
    args = agent.args
    q = agent.normalize.before(agent.q)
    chances = torch.rand(args.rollout_steps, args.num_envs, 1).numpy()
    random = torch.rand(args.rollout_steps, args.num_envs, agent.actions).numpy()
    rows = []
    for t in range(args.rollout_steps):
        obs, mask = collector.observe(), collector.masks()
        explores = chances[t] < agent.epsilon(steps_so_far + (t + 1) * args.num_envs)
        action = np.where(mask, np.where(explores, random[t], q(obs)), -np.inf).argmax(-1)
        step = collector.step(action)
        ends = step.terminated, step.ended, step.real
        rows.append((obs, mask, action, step.reward, step.next_obs, step.next_mask, *ends))
    columns = [torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)]
    return Rollout(*[column.to(agent.lr.device) for column in columns])


def lambda_returns(args: Args, rollout: Rollout, next_value: Tensor) -> Tensor:
    """G: the one-step return, and γλ of what the next step's G adds to v. An exploring action does
    not cut that sum, but an episode's end does."""
    returns = (rollout.reward + args.discount * ~rollout.terminated * next_value).cpu().numpy()
    decay = (args.discount * args.q_lambda * ~rollout.ended).cpu().numpy()
    value = next_value.cpu().numpy()
    for t in reversed(range(len(returns) - 1)):
        returns[t] += decay[t] * (returns[t + 1] - value[t])
    return torch.from_numpy(returns).to(next_value.device)


@torch.no_grad()
def with_returns(agent: Agent, rollout: Rollout) -> Batch:
    next_q = agent.q(agent.normalize(rollout.next_obs))
    next_value = only_allowed(next_q, rollout.next_mask).amax(-1)
    reward = (agent.normalize.reward_scale * rollout.reward).float()
    returns = lambda_returns(agent.args, rollout._replace(reward=reward), next_value)
    batch = Batch(agent.normalize(rollout.obs), rollout.action, returns)
    return Batch(*[column.flatten(0, 1) for column in batch])


def minibatch_size(args: Args) -> int:
    size = args.rollout_steps * args.num_envs
    rollout = f"a rollout of {size} steps (--rollout-steps × --num-envs)"
    parts = args.batch_size or args.num_minibatches
    batch_size = args.batch_size or size // parts
    if size % parts or batch_size < 2:
        flag = f"--batch-size {parts}" if args.batch_size else f"--num-minibatches {parts}"
        raise runs.UserError(f"{flag} does not divide {rollout} into minibatches of 2 or more")
    if args.steps < size:
        raise runs.UserError(f"--steps {args.steps} is less than {rollout}; raise it")
    return batch_size


def train(args: Args) -> None:
    if tasks.is_published(args.env):
        args = runs.fill(args, normalize=False)
    args, device = runs.set_up(args)
    rollout_size = args.rollout_steps * args.num_envs
    batch_size = minibatch_size(args)
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make, "discrete")
    step_bytes = 40 * spaces["obs_dim"] + 30 * spaces["actions"] + 8 * args.hidden_dim
    runs.check_memory(rollout_size * step_bytes, "lower --num-envs or --rollout-steps")
    with device:
        agent = Agent(args, spaces)

    minibatch: list[Tensor] = []  # refilled in place, since a CUDA graph reads fixed addresses
    updates = args.epochs * args.steps // batch_size
    update = speed.accelerate(lambda: agent.update(Batch(*minibatch)), agent, args, updates=updates)
    collector = tasks.open_copies(make, spaces, args.seed, args.num_envs, args.subprocesses)

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    with collector, runs.Run(args, agent, spaces, episodes=collector.progress) as run:
        while run.step + rollout_size <= args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))

            rollout = play_rollout(agent, collector, run.step)
            for step, episode in collector.pop_finished(run.step + rollout_size):
                run.log("episode", episode, step)
            agent.normalize.add(rollout.obs[rollout.real], rollout.reward[rollout.real])
            batch = with_returns(agent, rollout)

            decay = 1 - run.step / args.steps if args.anneal_lr else 1
            agent.lr.fill_(args.lr * decay)
            if not minibatch:
                minibatch.extend(column[:batch_size].clone() for column in batch)
            real = rollout.real.flatten().nonzero()[:, 0]  # some of which make up for the others
            for _ in range(args.epochs):
                order = real[torch.randperm(rollout_size, device=device) % len(real)]
                for columns in zip(*[x[order].split(batch_size) for x in batch], strict=True):
                    for place, column in zip(minibatch, columns, strict=True):
                        place.copy_(column)
                    metrics = update()

            # The loss that is logged is that of the last minibatch
            epsilon = agent.epsilon(run.step + rollout_size)
            run.advance(metrics | {"epsilon": epsilon}, rollout_size)  # and logs or checkpoints
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
