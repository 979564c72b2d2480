"""AutoBRAC: a behaviour-regularised actor-critic with one setting for any dataset.

TD3+BC and ReBRAC weigh Q against imitation with a number that must be tuned for each dataset. Here
the data says how far the actor may go. In a warm-up the actor only clones, and the root mean square
error that is left, σ for each part of the action, is the data's width. After that it imitates the
data's actions with a push up the slope of Q. With gᵢ = σ ∇ₐQ̄ᵢ(s,π(s)) and their mean g,

    critics  (Qᵢ(s,a) - r₀ - γ r₁ - γ² r₂ - γ³ min Q̄(s₃,π(s₃)))²      Q̄ is a slow copy of Q
    actor    w ‖π(s) - (a + κ ρ² τ² σ g / rms(g))‖²                   no gradient through the push
    ρ        max(0, 2 g₁·g₂ / (‖g₁‖² + ‖g₂‖²))                        over the whole batch
    τ        min(1, the critics' error on rows that they fit / that on held-out rows)
    w        min(exp(β ν z), 20), over its mean                       z is the row's merit
    ν        8 (1 - the same ratio for the warm-up's clone), within [0, 1]

So the push's root mean square is at most κ widths, whatever the size of Q. It shrinks when the
critics disagree on its direction (ρ), and when they have only memorised their data (τ). Where even
the clone overfits (ν), the real returns take over: it favours the rows that led to more, and has
dropout of 0.1 ν. Q and z are in units of the returns' spread, so the rewards' scale drops out.

Parent: td3_bc.py. Cloning first is from Jelley et al. (arXiv 2406.13376), and a step in units of
the data's width from Li et al. (arXiv 2211.15956). docs/autobrac.md has the evidence.

    python offline/autobrac.py --env hopper-medium-v2 --seed 0
"""

import copy
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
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
    steps: Count = 16_000  # updates, with those of the warm-up; fewer on small data: see `train`
    warmup_steps: Count = 2000  # updates in which the actor only clones; at most half of the run
    reach: Weight = 2.0  # κ: the length of the push, in widths of the data; 0 is cloning
    agreement: bool = True  # shorten the push by ρ², when the critics disagree on its direction
    slow_slopes: bool = field(default=True, metadata={"former": False})  # push along Q̄, not Q
    holdout: Annotated[float, "[0, 1)"] = (
        0.1  # share of the rows that test the critics and the clone
    )
    fallback: bool = field(default=True, metadata={"former": False})  # adapt to scarce data at all
    favour: Weight = 2.0  # β: how much an overfitting clone prefers the rows that led to more
    dropout: Annotated[float, "[0, 1)"] = 0.1  # and the share of its units that it drops
    standardize: bool = True  # learn Q in units of the spread of the data's returns
    return_steps: Count = 3  # real rewards in the critics' target
    policy_delay: Count = 2  # updates for each actor step, after the warm-up
    discount: Annotated[float | None, "(0, 1)"] = None  # γ; None: 0.997 with terminals, else 0.99
    polyak: Fraction = 0.02  # how far the targets move at each actor step
    lr: Positive = 1e-3  # Adam's rate
    cosine: bool = True  # decay that rate to 0 after the warm-up
    normalize_eps: Positive = 1e-3  # added to the observations' standard deviation
    layer_norm: bool = True  # in each hidden layer of the critics
    layers: Count = 2  # hidden layers in each network
    hidden_dim: Count = 256  # units in a hidden layer
    critic_dim: Annotated[int | None, "[1, inf)"] = None  # if given, the critics' own
    batch_size: Count = 256  # transitions in an update


class Batch(NamedTuple):
    """Stretches of n steps, or fewer at an episode's end, with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum over the stretch
    next_obs: Tensor  # where the stretch ends
    discount: Tensor  # γⁿ, and 0 if it ends on a true terminal
    held_out: Tensor  # 1 in the rows that test the critics, and 0 in those that train them
    merit: Tensor  # z: how much more than usual the row led to, in spreads of the returns


def returns_to_go(
    reward: np.ndarray, terminal: np.ndarray, last: np.ndarray, discount: float
) -> np.ndarray:
    """Each row's discounted return. An episode that was cut off goes on as the data does on
    average, or time limits would count as part of the returns' spread."""
    ever_after = reward.mean() / (1 - discount * (1 - terminal.mean()))
    to_go = np.empty_like(reward)
    following = 0.0
    for row in reversed(range(len(reward))):
        if row == last[row]:
            following = 0.0 if terminal[row] else ever_after
        to_go[row] = following = reward[row] + discount * following
    return to_go


def merits(to_go: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Halfway between a row's return and the best that its episode reaches from there on. By its
    own alone, a slow start would count for nothing, and the actor would never learn to begin."""
    episodes = np.split(to_go, stops[:-1] + 1)
    best = np.concatenate([np.maximum.accumulate(each[::-1])[::-1] for each in episodes])
    merit = (to_go + best) / 2
    # Where the episodes all did alike, the returns' ups and downs tell of no better way to act
    by_episode = np.concatenate([np.full(len(each), each.mean()) for each in episodes])
    return (merit - merit.mean()) * by_episode.std() / (to_go.std() or 1)


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        assert args.discount
        reward = dataset.columns["reward"].astype(np.float64)
        terminal = dataset.columns["terminal"].astype(np.float64)
        rows = np.arange(len(reward))
        # AntMaze's episodes go on after a terminal, but no return may
        stops = np.union1d(dataset.lengths.cumsum() - 1, np.flatnonzero(terminal))
        last = stops[np.searchsorted(stops, rows)]  # the last row that counts in each row's return

        # One action changes the next state very little. A few steps show more of what it led to.
        end = np.minimum(rows + args.return_steps - 1, last)
        total = np.zeros_like(reward)
        for k in range(args.return_steps):
            total += args.discount**k * np.where(rows + k <= end, np.roll(reward, -k), 0)
        discount = args.discount ** (end - rows + 1) * (1 - terminal[end])

        # The critics learn (Q - mean) / std, whose Bellman equation has the rewards below
        to_go = returns_to_go(reward, terminal, last, args.discount)
        mean = to_go.mean()
        std = max(to_go.std(), 1e-6 * abs(mean)) or 1.0  # all returns may be alike
        merit = merits(to_go, stops) / std
        if not args.standardize:
            mean, std = 0.0, 1.0

        # Rows are held out up to 50 at a time, as one alone would be given away by its neighbours
        block = rows // np.clip(len(rows) // 10, 1, 50)
        order = np.random.default_rng(args.seed).permutation(block[-1] + 1)
        held_out = order[block] < min(args.holdout * len(order), len(order) - 1)

        columns = {
            "obs": dataset.columns["obs"],
            "action": dataset.columns["action"],
            "reward": (total - (1 - discount) * mean) / std,
            "next_obs": dataset.columns["next_obs"][end],
            "discount": discount,
            "held_out": held_out,
            "merit": merit,
        }
        self.transitions = Batch(
            *[torch.from_numpy(columns[name]).float().to(device) for name in Batch._fields]
        )

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


class Normalizer(nn.Module):
    """Standardises observations by the dataset's mean and standard deviation."""

    def __init__(self, args: Args, obs: Tensor) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(obs.mean(0))
        self.std: Tensor = nn.Buffer(obs.std(0, correction=0) + args.normalize_eps)

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std


def network(args: Args, inputs: int, width: int, outputs: int, layer_norm: bool) -> nn.Sequential:
    net = nn.Sequential()
    for _ in range(args.layers):
        net.append(nn.Linear(inputs, width))
        if layer_norm:  # which bounds what a critic can claim far from the data
            net.append(nn.LayerNorm(width))
        net.append(nn.ReLU(inplace=True))
        inputs = width
    return net.append(speed.LastLinear(inputs, outputs))


class TwinCritic(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        width = args.critic_dim or args.hidden_dim
        self.q1 = network(args, obs_dim + action_dim, width, 1, args.layer_norm)
        self.q2 = network(args, obs_dim + action_dim, width, 1, args.layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([obs, action], -1)
        return self.q1(inputs).squeeze(-1), self.q2(inputs).squeeze(-1)

    def min(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.minimum(*self(obs, action))

    def slopes(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """∇ₐQ of each critic."""
        q1, q2 = self(obs, action)
        (slope1,) = torch.autograd.grad(q1.sum(), action, retain_graph=True)
        (slope2,) = torch.autograd.grad(q2.sum(), action, retain_graph=True)
        return slope1.detach(), slope2.detach()


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


def cosine_decay(progress: Tensor) -> Tensor:
    return 0.5 * (1 + torch.cos(math.pi * progress))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (mask * values).sum() / mask.sum().clamp(min=1e-20)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        self.warm_steps = min(args.warmup_steps, args.steps // 2)
        obs_dim = transitions.obs.shape[1]
        action_dim = transitions.action.shape[1]
        self.normalize = Normalizer(args, transitions.obs)
        self.actor = network(args, obs_dim, args.hidden_dim, action_dim, False).append(nn.Tanh())
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.variance = nn.Buffer(torch.zeros(action_dim))  # σ², fixed once the warm-up ends
        self.fitted_error = nn.Buffer(torch.tensor(0.0))  # the critics', in the latest batches
        self.held_out_error = nn.Buffer(torch.tensor(0.0))
        if args.fallback:
            self.clone_errors = nn.Buffer(torch.zeros(2))  # the same two, fixed like σ
        self.updates = nn.Buffer(torch.tensor(0))
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.actor_optimizer = speed.adam(self.actor.parameters(), self.lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), self.lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs))

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, warm: bool, step_actor: bool) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        progress = (self.updates - self.warm_steps).clamp(min=0) / (args.steps - self.warm_steps)
        self.lr.fill_(args.lr).mul_(cosine_decay(progress) if args.cosine else 1)
        self.updates.add_(1)

        # Q: a few of the data's rewards, and then the value of π
        with torch.no_grad():
            next_obs = self.normalize(batch.next_obs)
            next_q = self.critic_target.min(next_obs, self.actor(next_obs))
        target = batch.reward + batch.discount * next_q
        q1, q2 = self.critic(obs, batch.action)
        losses = (q1 - target).square() + (q2 - target).square()
        critic_loss = masked_mean(losses, 1 - batch.held_out)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        metrics = {"critic_loss": critic_loss, **runs.spread(q=q1), "critic_grad_norm": critic_grad}
        metrics["trust"] = trust = self.trust(losses.detach().sqrt(), batch.held_out)
        if not step_actor:
            return metrics

        # π: first the data's actions, and then those after a push, which may pass their bounds
        weight = torch.ones_like(batch.merit)
        if args.fallback and not warm:
            metrics["need"] = need = self.need()
            weight = (args.favour * need * batch.merit).exp().clamp(1e-6, 20)
            action = self.with_dropout(obs, args.dropout * need)
        else:
            action = self.actor(obs)
        error = (action.detach() - batch.action).square()
        if warm:
            # The mean of all batches so far, and later of about the last hundred
            self.variance.lerp_(error.mean(0), (1 / self.updates).clamp(min=0.01))
            goal = batch.action
        else:
            push, metrics["agreement"] = self.push(obs, action)
            goal = batch.action + trust.square() * push
        if args.fallback and warm:  # only now are the held-out rows kept from the actor too
            weight = 1 - batch.held_out
            sizes = error.mean(1).sqrt()
            errors = masked_mean(sizes, weight), masked_mean(sizes, batch.held_out)
            self.clone_errors.lerp_(torch.stack(errors), 0.01)
        actor_loss = masked_mean((action - goal).square().mean(1), weight)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        polyak(self.critic_target, self.critic, args.polyak)
        return metrics | {
            "actor_loss": actor_loss,
            "bc_loss": error.mean(),
            "width": self.variance.mean().sqrt(),
            "actor_grad_norm": actor_grad,
        }

    def with_dropout(self, obs: Tensor, rate: Tensor) -> Tensor:
        """π(s). PyTorch's own dropout takes no tensor as its rate."""
        hidden = obs
        for layer in self.actor:
            hidden = layer(hidden)
            if isinstance(layer, nn.ReLU):
                hidden = hidden * ((torch.rand_like(hidden) >= rate) / (1 - rate))
        return hidden

    def need(self) -> Tensor:
        """ν. It is 1 once the clone errs an eighth less on rows that it fits than on others."""
        fitted, held_out = self.clone_errors
        return (8 * (1 - fitted / (held_out + 1e-20))).clamp(0, 1) * (held_out > 0)

    def trust(self, errors: Tensor, held_out: Tensor) -> Tensor:
        """τ, over about a hundred batches. The errors are not squared, or a few would decide it."""
        self.fitted_error.lerp_(masked_mean(errors, 1 - held_out), 0.01)
        self.held_out_error.lerp_(masked_mean(errors, held_out), 0.01)
        return (self.fitted_error / (self.held_out_error + 1e-20)).clamp(max=1)

    def push(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The step that gains the most Q for its mean squared length in widths, and ρ."""
        width = self.variance.sqrt()
        critic = self.critic_target if self.args.slow_slopes else self.critic  # Q̄ is steadier
        slope1, slope2 = critic.slopes(obs, action)
        g1, g2 = width * slope1, width * slope2

        # What the data does not decide of a slope depends on a critic's first weights, and so
        # differs between the two. They agree less on small data, but can still share an error.
        agreement = 2 * (g1 * g2).mean() / ((g1.square() + g2.square()).mean() + 1e-20)
        length = self.args.reach * (agreement.clamp(min=0).square() if self.args.agreement else 1)

        # One norm for the whole batch, so that the push goes to the states where the action matters
        g = (g1 + g2) / 2
        return length * width * g / (g.square().mean().sqrt() + 1e-10), agreement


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
    args, device = runs.set_up(args)
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    if args.fallback and dataset.lengths.sum() < 30_000:
        # Full-size critics would memorise so few rows, and τ would leave only cloning
        narrow = min(64, args.hidden_dim)
        args = runs.fill(args, critic_dim=narrow, steps=6000, warmup_steps=1500, policy_delay=1)
    if not args.discount:
        # At 0.99, a fall 200 steps away is cheap. Where nothing falls, a longer view adds noise.
        args = runs.fill(args, discount=0.997 if dataset.columns["terminal"].any() else 0.99)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update(warm: bool, step_actor: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), warm, step_actor)

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            warm = run.step < agent.warm_steps
            step_actor = warm or (run.step + 1) % args.policy_delay == 0
            run.advance(update(warm, step_actor))  # counts the step, and logs or checkpoints
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
