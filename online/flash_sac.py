"""FlashSAC (Kim et al., arXiv 2604.04539): SAC with large networks whose every scale is held.

Weights are projected to a fixed length after each step, each layer has batch normalisation, and
rewards are scaled so that returns fit within ±5. A critic gives a distribution p over 101 returns z
in that range, and Q is its mean. With ã from the policy, and H its entropy:

    critics  the cross-entropy from r + γ (1 - d) (z - α log π(ã'|s')), for the lower target's p
    actor    α log π(ã|s) - min of the Qᵢ(s,ã)                          at every second update
    log α    α (H - H*)                                H* is that of a Gaussian whose σ is 0.15

It explores with noise that it keeps for several steps. The settings are the authors' for
Gymnasium's MuJoCo tasks; docs/online.md has those for a batched simulator, and for a CPU.

    python online/flash_sac.py --env HalfCheetah-v5 --seed 0
"""

import copy
import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Episodes, Fraction, Positive  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "HalfCheetah-v5"  # a Gymnasium id, your own module:Id, or a benchmark's name
    steps: Count = 1_000_000  # steps over all copies of the task
    warmup_steps: Count = 10_000  # of those, with uniform actions and no update
    num_envs: Annotated[int, "[1, 65536]"] = 1  # copies of the task
    utd: Count = 1  # updates for each step of all the copies
    buffer_size: Count = 1_000_000  # batches come from this many of the latest rows
    policy_delay: Count = 2  # updates for each step of the actor and of α
    alpha: Positive = 0.01  # α at first
    target_std: Positive = 0.15  # σ of the Gaussian whose entropy is H*
    noise_steps: Count = 16  # the most for which one noise is kept; L steps have a chance of 1/L²
    max_return: Positive = 5.0  # the returns z span ± this
    atoms: Annotated[int, "[2, inf)"] = 101  # and are this many
    discount: Fraction = 0.99  # γ
    polyak: Fraction = 0.01  # how far the targets move at each update
    lr: Positive = 3e-4  # Adam's rate at first
    final_lr: Positive = 1.5e-4  # to which it falls along a cosine, by each optimiser's own steps
    schedule_steps: Annotated[int | None, "[1, inf)"] = (
        None  # a run's length for that; None: --steps
    )
    normalize_obs: bool = (
        True  # standardise observations by running statistics; off on published tasks
    )
    blocks: Count = 2  # residual blocks in each network, which are four times as wide inside
    hidden_dim: Count = 256  # the critics' width
    actor_dim: Annotated[int | None, "[1, inf)"] = None  # the actor's; None: half of that
    batch_size: Annotated[int, "[2, inf)"] = 512  # transitions in an update
    subprocesses: bool = False  # step each copy in a process of its own, unless they are batched
    final_eval_episodes: Episodes = 50  # episodes behind the final score


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Buffer:
    """A ring of the latest transitions. Whatever changes here is checkpointed."""

    def __init__(self, spaces: tasks.Spaces, device: torch.device) -> None:
        obs = (spaces["obs_dim"],)
        shapes = (obs, (np.size(spaces["action_low"]),), (), obs, ())
        self.columns = [torch.zeros(0, *shape, device=device) for shape in shapes]
        self.row_bytes = 4 * sum(map(math.prod, shapes))
        self.count = torch.tensor(0, device=device)  # a tensor, so growing never recompiles

    def make_room(self, size: int) -> None:
        """Once any checkpoint is loaded, since a resumed run may be given more steps."""
        runs.check_memory(3 * size * self.row_bytes, "lower --buffer-size")  # saving copies it
        before = len(self.columns[0])
        if size != before and self.count > min(size, before):
            raise runs.UserError(f"its rows are laid out for --buffer-size {before}")
        for k, column in enumerate(self.columns):
            self.columns[k] = column.new_zeros(size, *column.shape[1:])
            self.columns[k][:before] = column[:size]

    def add(self, batch: Batch) -> None:
        places = self.count + torch.arange(len(batch.obs), device=self.count.device)
        places %= len(self.columns[0])
        for column, rows in zip(self.columns, batch, strict=True):
            column.index_copy_(0, places, rows)
        self.count += len(places)

    def sample(self, size: int) -> Batch:
        draws = torch.randint(2**62, (size,), device=self.count.device)
        rows = draws % self.count.clamp(max=len(self.columns[0]))
        return Batch(*[column.index_select(0, rows) for column in self.columns])


class Normalizer(nn.Module):
    """Standardises observations by the mean and deviation of all seen so far."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.active = args.normalize_obs
        self.moments = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size))
        self.scale = nn.Buffer(torch.zeros(size))

    def add(self, rows: Tensor) -> None:
        if not self.active:
            return
        count, mean, squares = self.moments  # Welford's sums
        mean.copy_(mean.where(count > 0, rows[0]))
        shift = rows - mean
        mean += shift.sum(0) / count.add_(len(rows))
        squares += (shift * (rows - mean)).sum(0)
        self.mean.copy_(mean)
        self.scale.copy_((count / squares).sqrt().where(squares > 0, 0))  # 0 until it has varied

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) * self.scale).clamp(-10, 10) if self.active else obs


class RewardScale(nn.Module):
    """Rewards are divided by the spread of the copies' discounted sums so far, or by more if the
    largest of those would not fit among the returns z."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.sums = nn.Buffer(torch.zeros(args.num_envs, dtype=torch.float64))
        self.moments = nn.Buffer(torch.tensor([0, 0, 1, 0], dtype=torch.float64))
        self.divisor = nn.Buffer(torch.tensor(1.0))

    def add(self, reward: Tensor, ended: Tensor, copies: Tensor) -> None:
        """A step of these copies. As the authors have it, an end cuts the sum before its reward."""
        sums = self.args.discount * (1 - ended) * self.sums[copies] + reward
        self.sums[copies] = sums
        count, mean, variance, largest = self.moments
        size = len(sums)
        shift = sums.mean() - mean
        squares = size * sums.var(correction=0) + shift.square() * count * size / (count + size)
        variance.copy_((variance * (count + 1e-4) + squares) / (count + size))
        mean += shift * size / count.add_(size)
        largest.copy_(largest.maximum(sums.abs().max()))
        self.divisor.copy_((variance + 1e-8).sqrt().maximum(largest / self.args.max_return))


class BatchNorm(nn.Module):
    """Each call takes either the batch's statistics, which it then learns, or those learned."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))
        self.running_mean = nn.Buffer(torch.zeros(size))
        self.running_var = nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, by_batch, momentum=0.01)


class Network(nn.Module):
    """Residual blocks, and then a linear head for each output."""

    def __init__(self, inputs: int, width: int, blocks: int, outputs: list[int]) -> None:
        super().__init__()
        sizes = [(inputs, width), *[(width, 4 * width), (4 * width, width)] * blocks]
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in sizes)
        self.norms = nn.ModuleList(map(BatchNorm, [inputs, *(size for _, size in sizes[1:])]))
        self.gain = nn.Parameter(torch.ones(width))
        self.heads = nn.ModuleList(speed.LastLinear(width, size) for size in outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
            if isinstance(layer, speed.LastLinear):
                nn.init.zeros_(layer.bias)
        self.project()

    def forward(self, x: Tensor, by_batch: bool) -> list[Tensor]:
        x = self.layers[0](self.norms[0](x, by_batch))
        for k in range(1, len(self.layers), 2):
            inner = self.norms[k](self.layers[k](x), by_batch).relu()
            x = x + self.norms[k + 1](self.layers[k + 1](inner), by_batch).relu()
        x = x.float()
        x = self.gain * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return [head(x) for head in self.heads]

    @torch.no_grad()
    def project(self) -> None:
        """Each output's weights get a length of 1, and each normalisation's a mean square of 1."""
        layer: Any
        for layer in (*self.layers, *self.heads):
            layer.weight.div_(layer.weight.norm(dim=1, keepdim=True).clamp(min=1e-12))
        for layer in self.norms:
            squares = layer.weight.square().sum() + layer.bias.square().sum()
            factor = (len(layer.weight) / (squares + 1e-8)).sqrt()
            layer.weight.mul_(factor)
            layer.bias.mul_(factor)
        self.gain.mul_((len(self.gain) / (self.gain.square().sum() + 1e-8)).sqrt())


class TwinCritic(nn.Module):
    def __init__(self, args: Args, inputs: int) -> None:
        super().__init__()
        self.q1 = Network(inputs, args.hidden_dim, args.blocks, [args.atoms])
        self.q2 = Network(inputs, args.hidden_dim, args.blocks, [args.atoms])

    def forward(self, obs: Tensor, action: Tensor, by_batch: bool) -> Tensor:
        """log p, as (critic, row, return)."""
        inputs = torch.cat([obs, action], -1)
        return torch.stack([*self.q1(inputs, by_batch), *self.q2(inputs, by_batch)]).log_softmax(-1)


def squashed(mean: Tensor, spread: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action for the actor's two outputs and this noise, and its log-density."""
    log_std = -10 + 6 * (1 + spread.tanh())
    unsquashed = mean + log_std.exp() * noise
    log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
    return unsquashed.tanh(), (log_normal - log_slope).sum(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. Its actions are in [-1, 1]."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        self.low, self.high = (nn.Buffer(torch.tensor(x)) for x in tasks.action_bounds(spaces))
        obs_dim, action_dim = spaces["obs_dim"], self.low.numel()
        self.normalize = Normalizer(args, obs_dim)
        self.reward_scale = RewardScale(args)
        width = args.actor_dim or math.ceil(args.hidden_dim / 2)
        self.actor = Network(obs_dim, width, args.blocks, [action_dim, action_dim])
        self.critic = TwinCritic(args, obs_dim + action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.returns = nn.Buffer(torch.linspace(-args.max_return, args.max_return, args.atoms))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.target_entropy = action_dim / 2 * math.log(2 * math.pi * math.e * args.target_std**2)
        self.noise = nn.Buffer(torch.zeros(args.num_envs, action_dim))
        self.noise_left = 0  # steps for which that is still kept

        self.updates = nn.Buffer(torch.tensor(0))
        self.actor_lr = nn.Buffer(torch.tensor(args.lr))
        self.critic_lr = nn.Buffer(torch.tensor(args.lr))
        self.actor_optimizer = speed.adam(self.actor.parameters(), self.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), self.critic_lr)
        self.alpha_optimizer = speed.adam([self.log_alpha], self.actor_lr)

    def act(self, obs: Tensor) -> Tensor:
        mean, _ = self.actor(self.normalize(obs), by_batch=False)
        return mean.tanh()

    def explore(self, obs: Tensor) -> Tensor:
        if not self.noise_left:
            chances = torch.arange(1.0, self.args.noise_steps + 1) ** -2
            self.noise_left = 1 + int(torch.multinomial(chances, 1))
            self.noise.normal_()
        self.noise_left -= 1
        mean, spread = self.actor(self.normalize(obs), by_batch=False)
        return squashed(mean, spread, self.noise)[0]

    def rate(self, steps: Tensor) -> Tensor:
        args = self.args
        planned = args.utd * max(1, (args.schedule_steps or args.steps) // args.num_envs)
        share = 0.5 * (1 + torch.cos(math.pi * (steps / planned).clamp(max=1)))
        return args.final_lr + share * (args.lr - args.final_lr)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, actor_steps: bool = True) -> Metrics:
        self.actor_lr.copy_(self.rate(self.updates // self.args.policy_delay))
        self.critic_lr.copy_(self.rate(self.updates))
        self.updates.add_(1)
        # One pass takes s and then s', so that batch normalisation treats the two alike
        both = self.normalize(torch.cat([batch.obs, batch.next_obs]))
        metrics = self.update_actor(both) if actor_steps else {}
        metrics |= self.update_critics(both, batch)
        polyak(self.critic_target, self.critic, self.args.polyak)
        return metrics

    def update_actor(self, both: Tensor) -> Metrics:
        rows = len(both) // 2
        mean, spread = (output[:rows] for output in self.actor(both, by_batch=True))
        action, log_prob = squashed(mean, spread, torch.randn_like(mean))
        q = (self.critic(both[:rows], action, by_batch=False).exp() * self.returns).sum(-1)
        alpha = self.log_alpha.detach().exp()
        actor_loss = (alpha * log_prob - q.amin(0)).mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        self.actor.project()

        entropy = -log_prob.detach().mean()
        alpha_loss = self.log_alpha.exp() * (entropy - self.target_entropy)
        speed.descend(self.alpha_optimizer, alpha_loss)
        return {
            "actor_loss": actor_loss,
            "alpha_loss": alpha_loss,
            "alpha": alpha,
            "entropy": entropy,
            **runs.spread(q=q),
            "actor_grad_norm": actor_grad,
        }

    def update_critics(self, both: Tensor, batch: Batch) -> Metrics:
        rows = len(both) // 2
        with torch.no_grad():
            mean, spread = self.actor(both[rows:], by_batch=False)
            next_action, log_prob = squashed(mean, spread, torch.randn_like(mean))
            actions = torch.cat([batch.action, next_action])
            first, second = self.critic_target(both, actions, by_batch=True)[:, rows:].exp()
            is_lower = ((first - second) * self.returns).sum(-1, keepdim=True) <= 0
            later = self.returns - self.log_alpha.exp() * log_prob[:, None]
            carried = self.args.discount * (1 - batch.terminal[:, None])
            moved = batch.reward[:, None] / self.reward_scale.divisor + carried * later
            target = self.spread_over_returns(first.where(is_lower, second), moved)
        log_p = self.critic(both, actions, by_batch=True)[:, :rows]
        critic_loss = -(target * log_p).sum(-1).mean()
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        self.critic.q1.project()
        self.critic.q2.project()
        return {"critic_loss": critic_loss, "critic_grad_norm": critic_grad}

    def spread_over_returns(self, chances: Tensor, values: Tensor) -> Tensor:
        """Each value's chance goes to the two returns around it, and more of it to the nearer."""
        limit = self.args.max_return
        distance = (values.clamp(-limit, limit)[..., None] - self.returns).abs()
        nearness = (1 - distance * (self.args.atoms - 1) / (2 * limit)).relu()
        # No scatter_add: a GPU adds that in any order, and one seed would not give one result
        return (chances[..., None] * nearness).sum(1)


@torch.no_grad()
def take_step(agent: Agent, collector: tasks.Collector, buffer: Buffer, uniformly: bool) -> None:
    """In every copy. A simulator's tensors never pass through the CPU."""

    def tensor(values: Any) -> Tensor:
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        return values.to(agent.noise.device, torch.float32)

    obs = tensor(collector.observe())
    agent.normalize.add(obs)
    action = 2 * torch.rand_like(agent.noise) - 1 if uniformly else agent.explore(obs)
    share = (action.view(-1, *agent.low.shape) + 1) / 2
    step = collector.step(agent.low + share * (agent.high - agent.low))
    played = Batch(obs, action, *map(tensor, (step.reward, step.next_obs, step.terminated)))
    real = tensor(step.real).nonzero()[:, 0]  # a batched simulator may spend a step on a reset
    if len(real):
        buffer.add(Batch(*[column[real] for column in played]))
        agent.reward_scale.add(played.reward[real], tensor(step.ended)[real], real)


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
        total += float(reward)
        if terminated or truncated:
            score = tasks.normalized_score(env, total, info["success"])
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
    """The saved policy, on the CPU."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces)
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    if tasks.is_published(args.env):
        args = runs.fill(args, normalize_obs=False)
    args, device = runs.set_up(args)
    if args.warmup_steps + 2 * args.num_envs - 1 > args.steps:
        raise runs.UserError(f"--steps must be above --warmup-steps {args.warmup_steps}")
    if args.buffer_size < args.num_envs:
        raise runs.UserError(f"--buffer-size must be at least --num-envs {args.num_envs}")
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make)
    if np.abs(tasks.action_bounds(spaces)).max() >= 1e30:  # the largest float stands for no bound
        raise runs.UserError(f"FlashSAC squashes its actions, so give {args.env} finite bounds")
    buffer = Buffer(spaces, device)
    with device:
        agent = Agent(args, spaces)
    collector = tasks.open_copies(
        make, spaces, args.seed, args.num_envs, args.subprocesses, tensors=True
    )

    def sample_and_update(actor_steps: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), actor_steps)

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    updates = args.utd * (args.steps - args.warmup_steps) // args.num_envs
    update = speed.accelerate(sample_and_update, agent, args, updates)
    with (
        collector,
        runs.Run(args, agent, spaces, buffer=buffer, episodes=collector.progress) as run,
    ):
        buffer.make_room(min(args.buffer_size, args.steps))
        while run.step + args.num_envs <= args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            warm = run.step < args.warmup_steps
            take_step(agent, collector, buffer, uniformly=warm)
            for step, episode in collector.pop_finished(run.step + args.num_envs):
                run.log("episode", episode, step)
            metrics: Metrics = {}
            earlier = args.utd * run.step // args.num_envs  # so that a logged step has the actor's
            for k in range(0 if warm else args.utd):
                metrics |= update((earlier + k + 1) % args.policy_delay == 0)
            run.advance(metrics, args.num_envs)
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
