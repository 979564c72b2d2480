"""ATRPO-EN: PPO with an adaptive trust region, and exploration noise.

Training plays a rollout, estimates its advantages, and then passes over it several times in
minibatches. With ρ the ratio of the new policy's probability to the old one's, A the standardised
advantage, H the entropy, and S(A) = -min(A ρ, A clip(ρ, 1 - ε, 1 + ε)), one optimiser minimises

    S(A)  +  β KL  -  α H  +  0.5 · L(V),    ε = clip(0.2 (1 + tanh(KL / 0.01 - 1)), 0.1, 0.4)

L(V) is ½ (V - R)², or that loss for V held within 0.2 of its old value, whichever is larger.
An action is the tanh of a Gaussian whose variance σ² + n² includes the noise n. At each minibatch,
β adapts to the KL from the old policy, α to a running mean of H, and n to the mean of ρ.
Source: first written for MLS-Bench. Parent: ppo_continuous.py.

Verdict: worse than PPO on all three tasks. Its training return minus PPO's, over five seeds and
with a 95% interval, is -2847 (-4174 to -1520) on HalfCheetah, -1602 (-2854 to -350) on Hopper and
-1041 (-2059 to -23) on Walker2d; see docs/online.md.

    python online/atrpo_en_continuous.py --env HalfCheetah-v5 --seed 0
"""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
Pair = tuple[float, float]
Acting = Callable[[np.ndarray], np.ndarray]  # from a batch of observations to a row for each
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, logs and evaluation's sizes
    env: str = "HalfCheetah-v5"  # a Gymnasium id, or module:id, whose actions are a Box
    steps: Count = 1_000_000  # steps over all copies of the task, rounded down to whole rollouts
    clip_coef_min: Positive = 0.1  # least ε
    clip_coef_max: Positive = 0.4  # greatest ε
    kl_coef: Weight = 0.5  # β at the start: weight of the KL penalty
    target_kl: Positive = 0.01  # the KL that β aims for
    kl_tolerance: Annotated[float, "[1, inf)"] = 1.5  # β moves only if the KL is off by this factor
    kl_factor: Positive = 2.0  # factor by which β rises or falls
    kl_coef_min: Weight = 1e-4  # least β
    kl_coef_max: Weight = 100.0  # greatest β
    noise: Weight = 0.1  # n at the start
    ratio_min: Weight = 0.8  # n falls while the mean of ρ is below this
    ratio_max: Weight = 0.95  # and rises while it is above this
    noise_up: Positive = 1.05  # factor by which n rises
    noise_down: Positive = 0.95  # factor by which n falls
    noise_min: Weight = 0.01  # least n
    noise_max: Weight = 0.5  # greatest n
    entropy_rate: Fraction = 0.01  # how far the entropy's running mean moves at each minibatch
    target_entropy: float = -0.5  # H*, for each action dimension
    entropy_tolerance: Weight = 0.1  # α moves only when the entropy is this far from H*
    alpha_up: Positive = 1.1  # factor by which α rises
    alpha_down: Positive = 0.9  # factor by which α falls
    alpha_min: Weight = 0.001  # α falls no lower
    alpha_max: Weight = 1.0  # α rises no higher
    clip_coef: Positive = 0.2  # ε when the KL is on target
    clip_vloss: bool = True  # clip the value loss too
    value_clip: Positive = 0.2  # how far V may move before its loss is clipped
    vf_coef: Weight = 0.5  # weight of the value loss
    ent_coef: Weight = 0.0  # α at the start: weight of the entropy bonus
    discount: Fraction = 0.99  # γ
    gae_lambda: Fraction = 0.95  # λ
    lr: Positive = 3e-4  # Adam's rate
    anneal_lr: bool = True  # decay it linearly to 0 over the run
    adam_eps: Positive = 1e-5  # Adam's ε
    max_grad_norm: Annotated[float, "(0, inf]"] = 0.5  # clip on the norm of the whole gradient
    normalize_obs: bool = True  # standardise observations by running statistics
    # added to their variance; 0 makes their units irrelevant, and published tasks take 1e-8
    normalize_eps: Weight = field(default=0.0, metadata={"former": 1e-8})
    normalize_reward: bool = True  # divide rewards by the running spread of the discounted return
    normalize_clip: Annotated[float, "(0, inf]"] = 10.0  # both are then clipped to ± this
    num_envs: Annotated[int, "[1, 65536]"] = 1  # copies of the task
    rollout_steps: Annotated[int, "[2, inf)"] = 2048  # steps in each copy between updates
    epochs: Annotated[int, "[1, 10000]"] = 10  # passes over each rollout
    num_minibatches: Count = 32  # minibatches in a pass
    batch_size: Annotated[int | None, "[2, inf)"] = None  # if given, it replaces --num-minibatches
    layers: Count = 2  # hidden layers in the actor and in V
    hidden_dim: Count = 64  # units in a hidden layer
    subprocesses: bool = False  # step each copy in a process of its own
    device: str = "cpu"  # cpu, cuda, cuda:N or auto; networks this small stay by the simulator


class Rollout(NamedTuple):
    """Steps, indexed [time, copy]. Observations and rewards are normalised."""

    obs: Tensor
    sample: Tensor  # as the policy drew it, before it was fitted to the task's bounds
    reward: Tensor
    next_obs: Tensor  # at an episode's end, its real last observation
    terminated: Tensor
    ended: Tensor  # by termination or by the time limit
    real: Tensor  # 0 where a batched simulator spent the step on a reset


class Batch(NamedTuple):
    """Steps in a flat list, with what the policy and V made of them before any update."""

    obs: Tensor
    sample: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor  # R: V's target, which is the value plus the advantage


class RunningStats(nn.Module):
    """Mean and variance of all rows seen. They stay on the CPU, where NumPy's calls are cheap."""

    def __init__(self, size: int, clip: float, eps: float) -> None:
        super().__init__()
        self.clip = clip
        self.eps = eps
        count_mean_var = np.repeat([[1e-4 if eps else 0], [0.0], [1]], size, axis=1)
        self.moments = nn.Buffer(torch.from_numpy(count_mean_var))
        self.count, self.mean, self.var = self.moments.numpy()  # views of the tensor

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.count, self.mean, self.var = self.moments.numpy()  # a deep copy has cut them loose

    def add(self, rows: np.ndarray) -> None:
        if not self.count[0]:  # so that a large offset costs no precision
            self.mean[:] = rows[0]
        total = self.count[0] + len(rows)
        shift = rows - self.mean
        step = shift.sum(0) / total
        self.var[:] = (self.count * self.var + np.square(shift).sum(0)) / total - step * step
        np.add(self.mean, step, out=self.mean)
        self.count.fill(total)

    def apply_to(self, x: np.ndarray, center: bool = True) -> np.ndarray:
        # [None] makes a row. On one row, NumPy takes longer to broadcast than to compute.
        std = np.sqrt(self.var[None] + self.eps)
        std[std == 0] = np.inf  # a column counts only once it has varied
        scaled = (x - self.mean[None] if center else x) / std
        return scaled.clip(-self.clip, self.clip)


def network(args: Args, inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    """The shape of the actor and of V, which share no weights."""
    net = nn.Sequential()
    for _ in range(args.layers):
        net.extend([orthogonal(nn.Linear(inputs, args.hidden_dim), math.sqrt(2)), nn.Tanh()])
        inputs = args.hidden_dim
    return net.append(orthogonal(speed.LastLinear(inputs, outputs), last_gain))


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def surrogate(advantage: Tensor, ratio: Tensor, epsilon: Tensor) -> Tensor:
    """S: PPO's clipped objective for each step, as a loss."""
    return -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - epsilon, 1 + epsilon))


def steer(x: Tensor, rise: Tensor, fall: Tensor, factors: Pair, limits: Pair) -> None:
    """Multiply a coefficient by its first factor if it is to rise, and by its second if it is to
    fall, within its limits. That is done in place, with no branch for a graph to freeze."""
    raised = (x * factors[0]).clamp(max=limits[1])
    lowered = (x * factors[1]).clamp(min=limits[0])
    x.copy_(torch.where(rise, raised, torch.where(fall, lowered, x)))


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        self.low, self.high = tasks.action_bounds(spaces)
        if np.abs([self.low, self.high]).max() >= 1e30:  # the largest float stands for no bound
            problem = f"{args.env} has unbounded actions, which tanh cannot reach"
            raise runs.UserError(f"{problem}; choose another script")
        obs_dim = spaces["obs_dim"]
        action_dim = self.low.size
        self.actor = network(args, obs_dim, action_dim, last_gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(action_dim))
        self.value = network(args, obs_dim, 1, last_gain=1.0)
        self.obs_stats = RunningStats(obs_dim, args.normalize_clip, args.normalize_eps)
        self.return_stats = RunningStats(1, args.normalize_clip, eps=1e-8)
        self.discounted = np.zeros(args.num_envs)  # the return so far of each copy's episode
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = speed.FlatAdam(self.parameters(), self.lr, eps=args.adam_eps)
        self.kl_coef = nn.Buffer(torch.tensor(args.kl_coef))
        self.alpha = nn.Buffer(torch.tensor(args.ent_coef))
        self.mean_entropy = nn.Buffer(torch.tensor(0.0))
        self.noise = nn.Buffer(torch.tensor(args.noise))
        self.frozen_noise = nn.Buffer(torch.tensor(0.0))  # n as it was when the rollout began

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        return self.obs_stats.apply_to(obs) if self.args.normalize_obs else obs

    def scale_rewards(self, reward: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Divide rewards by one running spread, of the episodes' discounted sums so far. It is
        updated once for each rollout."""
        sums = np.zeros_like(reward)
        goes_on = 1.0 - ended
        for t in range(len(reward)):
            sums[t] = self.args.discount * self.discounted + reward[t]
            self.discounted[:] = sums[t] * goes_on[t]
        self.return_stats.add(sums.reshape(-1, 1))
        scaled = self.return_stats.apply_to(reward, center=False)
        return scaled if self.args.normalize_reward else reward

    def act_from(self, obs: Tensor) -> Tensor:
        """What `greedy` does, in PyTorch, so that it can be exported."""
        if self.args.normalize_obs:
            _, mean, var = self.obs_stats.moments
            std = (var + self.obs_stats.eps).sqrt()
            obs = (obs - mean) / std.where(std > 0, math.inf)
            obs = obs.clamp(-self.obs_stats.clip, self.obs_stats.clip)
        share = (1 + self.actor(obs.float()).reshape(-1, *self.low.shape).tanh()) / 2
        low, high = torch.tensor(self.low), torch.tensor(self.high)
        return (low + share * (high - low)).clamp(low, high)

    # The next five methods are the action distribution: the tanh of N(μ(s), √(σ² + n²)).
    # Acting takes a few rows at a time, so it is done in NumPy.
    def greedy(self) -> Acting:
        """What tasks.Policy evaluates: from raw observations to the action for the mean."""
        mean = speed.in_numpy(self.actor)
        return lambda obs: self.to_task(mean(self.normalize(obs).astype(np.float32)))

    def sampler(self) -> Acting:
        """For one rollout: from normalised observations to samples, with noise drawn in advance."""
        mean = speed.in_numpy(self.actor)
        std = self.std()
        shape = (self.args.rollout_steps, self.args.num_envs, len(std))
        noise = iter((std * torch.randn(shape, device=std.device)).numpy(force=True))
        return lambda obs: mean(obs) + next(noise)

    def to_task(self, sample: np.ndarray) -> np.ndarray:
        share = (1 + np.tanh(sample.reshape(-1, *self.low.shape))) / 2
        return (self.low + share * (self.high - self.low)).clip(self.low, self.high)

    def std(self) -> Tensor:
        return self.log_std.exp().hypot(self.frozen_noise)

    def log_prob_and_entropy(self, obs: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        std = self.std()
        error = (sample - self.actor(obs)) / std
        log_norm = std.log().sum() + 0.5 * math.log(2 * math.pi) * len(std)
        log_prob = -0.5 * error.square().sum(-1) - log_norm
        entropy = log_norm + 0.5 * len(std)
        log_jacobian = (sample.cosh().pow(-2) + 1e-8).log().sum(-1)  # 1 - tanh², computed stably
        return log_prob - log_jacobian, entropy + log_jacobian.mean()

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        """One gradient step on one minibatch."""
        args = self.args
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        log_prob, entropy = self.log_prob_and_entropy(batch.obs, batch.sample)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        kl = (ratio - 1 - log_ratio).mean()  # an estimate of KL(old policy ‖ new policy)

        epsilon = args.clip_coef * (1 + (kl.detach() / args.target_kl - 1).tanh())
        epsilon = epsilon.clamp(args.clip_coef_min, args.clip_coef_max)
        policy_loss = surrogate(advantage, ratio, epsilon).mean() + self.kl_coef * kl
        value_loss = self.value_loss(batch)
        self.mean_entropy.lerp_(entropy.detach(), args.entropy_rate)
        logs = self.steer_alpha(self.mean_entropy)
        loss = policy_loss - self.alpha * entropy + args.vf_coef * value_loss
        grad_norm = self.optimizer.descend(loss, args.max_grad_norm)
        logs |= self.steer_kl_coef(kl)
        logs |= self.steer_noise(ratio.mean())
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": kl,
            "clip_fraction": ((ratio.detach() - 1).abs() > epsilon).float().mean(),
            "grad_norm": grad_norm,
            "clip_coef": epsilon,
            **logs,
        }

    def steer_alpha(self, entropy: Tensor) -> Metrics:
        """A larger bonus while the entropy is under its target, and a smaller one while over it."""
        args = self.args
        excess = entropy - args.target_entropy * len(self.log_std)
        under = excess < -args.entropy_tolerance
        over = excess > args.entropy_tolerance
        factors = (args.alpha_up, args.alpha_down)
        steer(self.alpha, under, over, factors, (args.alpha_min, args.alpha_max))
        return {"entropy_coef": self.alpha}

    def steer_kl_coef(self, kl: Tensor) -> Metrics:
        """A larger penalty while the KL is over its target, and a smaller one while under it."""
        args = self.args
        over = kl > args.target_kl * args.kl_tolerance
        under = kl < args.target_kl / args.kl_tolerance
        factors = (args.kl_factor, 1 / args.kl_factor)
        steer(self.kl_coef, over, under, factors, (args.kl_coef_min, args.kl_coef_max))
        return {"kl_coef": self.kl_coef}

    def steer_noise(self, mean_ratio: Tensor) -> Metrics:
        args = self.args
        over = mean_ratio > args.ratio_max
        under = mean_ratio < args.ratio_min
        factors = (args.noise_up, args.noise_down)
        steer(self.noise, over, under, factors, (args.noise_min, args.noise_max))
        return {"noise_scale": self.noise}

    def value_loss(self, batch: Batch) -> Tensor:
        value = self.value(batch.obs).squeeze(-1)
        error = (value - batch.returns).square()
        if self.args.clip_vloss:  # V gains nothing by moving far from its old value
            change = (value - batch.value).clamp(-self.args.value_clip, self.args.value_clip)
            error = torch.maximum(error, (batch.value + change - batch.returns).square())
        return 0.5 * error.mean()


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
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


@torch.no_grad()
def play_rollout(agent: Agent, collector: tasks.Collector) -> Rollout:
    """Carry each copy's episodes on with the agent's samples, and keep its statistics up."""
    shape = (agent.args.rollout_steps, agent.args.num_envs)
    raw = collector.observe()
    agent.discounted[np.equal(collector.lengths, 0)] = 0  # a resume may have begun new episodes
    obs = np.zeros((*shape, raw.shape[1]), np.float32)
    last_obs = np.zeros_like(obs)
    reward = np.zeros(shape)
    terminated, ended, real = np.zeros((3, *shape), bool)
    samples = []
    draw = agent.sampler()
    for t in range(agent.args.rollout_steps):
        agent.obs_stats.add(raw)
        obs[t] = agent.normalize(raw)
        samples.append(draw(obs[t]))
        step = collector.step(agent.to_task(samples[t]))
        reward[t], real[t] = step.reward, step.real
        terminated[t], ended[t] = step.terminated, step.ended
        if any(step.ended):
            last_obs[t] = agent.normalize(np.array(step.next_obs))
        raw = collector.observe()  # where an episode has ended, the next one's first

    next_obs = np.concatenate([obs[1:], [agent.normalize(raw)]], dtype=np.float32)
    next_obs[ended] = last_obs[ended]
    reward = agent.scale_rewards(reward, ended)
    columns = (obs, np.array(samples), reward, next_obs, terminated, ended, real)
    return Rollout(*[torch.from_numpy(x).to(agent.lr.device, torch.float32) for x in columns])


def gae(args: Args, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
    """Generalised advantages: V's errors from each step on, summed with weights (γλ)^k. A time
    limit still bootstraps from V, but no sum runs into the next episode."""
    error = rollout.reward + args.discount * (1 - rollout.terminated) * next_value - value
    advantage = error.cpu().numpy()
    decay = (args.discount * args.gae_lambda * (1 - rollout.ended)).cpu().numpy()
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.from_numpy(advantage).to(value.device)


@torch.no_grad()
def with_advantages(agent: Agent, rollout: Rollout) -> Batch:
    """The old values and log-probabilities are far cheaper for a whole rollout than at each step.
    They are computed in the update's precision, or ρ would not start at 1."""
    with torch.autocast(agent.lr.device.type, torch.bfloat16, agent.args.precision == "bfloat16"):
        value = agent.value(rollout.obs).squeeze(-1)
        next_value = agent.value(rollout.next_obs).squeeze(-1)
        log_prob, _ = agent.log_prob_and_entropy(rollout.obs, rollout.sample)
    advantage = gae(agent.args, rollout, value, next_value)
    batch = Batch(rollout.obs, rollout.sample, log_prob, value, advantage, value + advantage)
    return Batch(*[column.flatten(0, 1) for column in batch])


def explained_variance(batch: Batch) -> Tensor:
    """1 if V predicted the rollout's returns exactly, and 0 if no better than a constant."""
    return 1 - ((batch.returns - batch.value).var() + 1e-12) / (batch.returns.var() + 1e-12)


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


def check_memory(args: Args, spaces: tasks.Spaces) -> None:
    """A rough count of bytes: for each copy of the task, and for its share of a rollout."""
    step = 20 * (spaces["obs_dim"] + np.size(spaces["action_low"])) + 8 * args.hidden_dim + 100
    copy = (2e7 if args.subprocesses else 1e6) + args.rollout_steps * step
    runs.check_memory(args.num_envs * copy, "lower --num-envs or --rollout-steps")


def train(args: Args) -> None:
    if tasks.is_published(args.env):
        args = runs.fill(args, normalize_eps=1e-8)
    args, device = runs.set_up(args)
    rollout_size = args.rollout_steps * args.num_envs
    batch_size = minibatch_size(args)
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make)
    check_memory(args, spaces)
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

            agent.frozen_noise.copy_(agent.noise)  # or ρ would move with no change to the policy
            rollout = play_rollout(agent, collector)
            for step, episode in collector.pop_finished(run.step + rollout_size):
                run.log("episode", episode, step)
            batch = with_advantages(agent, rollout)

            decay = 1 - run.step / args.steps if args.anneal_lr else 1
            agent.lr.fill_(args.lr * decay)
            if not minibatch:
                minibatch.extend(column[:batch_size].clone() for column in batch)
            real = rollout.real.flatten().nonzero()[:, 0]  # some of which make up for the others
            for _ in range(args.epochs):
                order = real[torch.randperm(rollout_size, device=device) % len(real)]
                for columns in zip(*[x[order].split(batch_size) for x in batch], strict=True):
                    torch._foreach_copy_(minibatch, columns)
                    metrics = update()

            # The losses that are logged are those of the last minibatch
            metrics = metrics | {"explained_variance": explained_variance(batch)}
            run.advance(metrics, rollout_size)  # counts the steps, and logs or checkpoints when due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
