"""RPO: Relative Policy Optimization (not CleanRL's Robust Policy Optimization).

PPO with its clipped objective S weighted by w ∝ exp(A / T), and a penalty on the KL from the old policy:

    w S(A)  +  β KL  -  α H  +  0.5 · ½ (V - R)²

T adapts to keep the spread of w in a band, and β to keep the KL near a target.
Source: first written for MLS-Bench. Parent: ppo_continuous.py, which has w = 1 and α = β = 0.

    python online/rpo_continuous.py --env HalfCheetah-v5 --seed 0
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

# A flag's type carries its range, which is checked before training.
Count = Annotated[int, "[1, inf)"]
Positive = Annotated[float, "(0, inf)"]
Weight = Annotated[float, "[0, inf)"]
Fraction = Annotated[float, "[0, 1]"]
Episodes = Annotated[int, "[1, 100000]"]
Metrics = dict[str, Tensor]


@dataclass
class Args:
    kl_coef: Weight = 0.5  # β at the start: weight of the KL penalty
    target_kl: Positive = 0.01  # the KL that β aims for
    kl_tolerance: Annotated[float, "[1, inf)"] = 1.5  # β moves only when the KL is off by this factor
    kl_factor: Positive = 2.0  # factor by which β rises or falls
    kl_coef_min: Weight = 1e-4  # least β
    kl_coef_max: Weight = 100.0  # greatest β
    alpha: Weight = 0.01  # α: weight of the entropy bonus
    advantage_clip: Positive = 10.0  # in the weights alone, standardised advantages are clipped to ± this
    temperature: Positive = 0.2  # T at the start: the lower, the more the best advantages dominate
    weight_std_min: Weight = 0.3  # T falls while the weights' standard deviation is below this
    weight_std_max: Weight = 0.7  # and rises while it is above this
    temperature_up: Positive = 1.05  # factor by which T rises
    temperature_down: Positive = 0.95  # factor by which T falls
    temperature_min: Positive = 0.05  # least T
    temperature_max: Positive = 5.0  # greatest T
    clip_coef: Positive = 0.2  # ε: how far ρ may move from 1 before the objective is clipped
    clip_vloss: bool = True  # clip the value loss too
    value_clip: Positive = 0.2  # how far V may move before its loss is clipped
    vf_coef: Weight = 0.5  # weight of the value loss
    ent_coef: Weight = 0.0  # added to α
    discount: Fraction = 0.99  # γ
    gae_lambda: Fraction = 0.95  # λ
    lr: Positive = 3e-4  # Adam's rate
    anneal_lr: bool = True  # decay it linearly to 0 over the run
    adam_eps: Positive = 1e-5  # Adam's ε
    max_grad_norm: Annotated[float, "(0, inf]"] = 0.5  # clip on the gradient
    normalize_obs: bool = True  # standardise observations by running statistics
    normalize_reward: bool = True  # divide rewards by the running spread of the discounted return
    normalize_clip: Annotated[float, "(0, inf]"] = 10.0  # both are then clipped to ± this
    num_envs: Annotated[int, "[1, 65536]"] = 1  # copies of the task
    rollout_steps: Annotated[int, "[1, 100000000]"] = 2048  # steps in each copy between updates
    epochs: Annotated[int, "[1, 10000]"] = 10  # passes over each rollout
    num_minibatches: Count = 32  # minibatches in a pass
    batch_size: Annotated[int | None, "[2, inf)"] = None  # if given, it replaces --num-minibatches
    layers: Count = 2  # hidden layers in the actor and in V
    hidden_dim: Count = 64  # units in a hidden layer

    env: str = "HalfCheetah-v5"  # a Gymnasium id, or module:id; its actions must be a Box of floats
    steps: Count = 1_000_000  # steps over all environments, rounded down to whole rollouts
    subprocesses: bool = False  # step each environment in a process of its own
    seed: Annotated[int, "[0, 4294967295]"] = 0  # of the weights, episodes and minibatches
    init: str | None = None  # start from the weights of this run folder
    device: str = "auto"  # auto, cpu, cuda or cuda:N; auto is the CPU, for networks this small
    threads: Annotated[int, "[1, 1024]"] = 1  # CPU threads for PyTorch
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"  # of the hidden layers' products
    compile: tyro.conf.DisallowNone[bool | None] = None  # compile the update; None: in a long run
    cuda_graph: bool = True  # on a GPU, replay the whole update as one CUDA graph
    eval_every: Annotated[int | None, "[0, inf)"] = None  # steps; None: steps / 20, 0: never
    eval_episodes: Episodes = 10  # episodes in each of those evaluations
    final_eval_episodes: Episodes = 100  # episodes behind the final score
    eval_workers: Annotated[int | None, "[1, 256]"] = None  # processes that play them; None: auto
    log_every: Count = 1000  # steps between logged losses
    keep_every: Annotated[int, "[0, inf)"] = 0  # steps between snapshots that are kept; 0: none
    run_dir: str | None = None  # None: runs/<script>/<env>/seed<k>-<hash>
    resume: bool = False  # carry on a run although its settings, data or code have changed
    track: bool = False  # also log to Weights & Biases


class Rollout(NamedTuple):
    """Steps, indexed [time, environment]. Observations and rewards are normalised."""

    obs: Tensor
    sample: Tensor  # as the policy drew it, before it was fitted to the task's bounds
    reward: Tensor
    next_obs: Tensor  # at an episode's end, its real last observation
    terminated: Tensor
    ended: Tensor  # by termination or by the time limit


class Batch(NamedTuple):
    """Steps in a flat list, with what the policy and V made of them before any update."""

    obs: Tensor
    sample: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor


def mlp(inputs: int, hidden: list[int], outputs: int, last_gain: float) -> nn.Sequential:
    net = nn.Sequential()
    for width in hidden:
        net.extend([orthogonal(nn.Linear(inputs, width), math.sqrt(2)), nn.Tanh()])
        inputs = width
    return net.append(orthogonal(LastLinear(inputs, outputs), last_gain))


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def gae(rollout: Rollout, value: Tensor, next_value: Tensor, discount: float, gae_lambda: float) -> Tensor:
    """Generalised advantages. A time limit still bootstraps, but no sum runs into the next episode."""
    delta = rollout.reward + discount * (1 - rollout.terminated) * next_value - value
    advantage = delta.cpu().numpy()
    decay = (discount * gae_lambda * (1 - rollout.ended)).cpu().numpy()
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.from_numpy(advantage).to(value.device)


def surrogate(advantage: Tensor, ratio: Tensor, epsilon: Any) -> Tensor:
    """PPO's clipped objective for each step, as a loss."""
    return -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - epsilon, 1 + epsilon))


def steer(x: Tensor, up: Tensor, down: Tensor, factors: tuple[float, float], limits: tuple[float, float]) -> None:
    """Scale a coefficient up or down, within limits: in place, and with no branch for a graph to freeze."""
    raised = (x * factors[0]).clamp(max=limits[1])
    lowered = (x * factors[1]).clamp(min=limits[0])
    x.copy_(torch.where(up, raised, torch.where(down, lowered, x)))


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        self.low = np.array(spaces["action_low"], np.float32)
        self.high = np.array(spaces["action_high"], np.float32)
        obs_dim = spaces["obs_dim"]
        action_dim = self.low.size
        hidden = [args.hidden_dim] * args.layers
        self.actor = mlp(obs_dim, hidden, action_dim, last_gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(action_dim))
        self.value = mlp(obs_dim, hidden, 1, last_gain=1.0)
        self.obs_stats = RunningStats(obs_dim, args.normalize_clip)
        self.return_stats = RunningStats(1, args.normalize_clip)
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = FlatAdam(self.parameters(), self.lr, eps=args.adam_eps)
        self.temperature = nn.Buffer(torch.tensor(args.temperature))
        self.kl_coef = nn.Buffer(torch.tensor(args.kl_coef))

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        return self.obs_stats.apply_to(obs) if self.args.normalize_obs else obs

    # The next five methods are the action distribution: a Gaussian whose σ does not depend on the state.
    def act(self, obs: np.ndarray) -> np.ndarray:
        """The action in evaluation: the mean."""
        s = torch.tensor(self.normalize(obs), dtype=torch.float32, device=self.lr.device)
        return self.to_task(self.actor(s).cpu().numpy())

    def sampler(self) -> Callable[[np.ndarray], np.ndarray]:
        """The draw in training, for one rollout: from normalised observations to samples. It runs
        at every step, on a few rows, so it is in NumPy and its noise is drawn in advance."""
        mean = in_numpy(self.actor, self.lr.device)
        std = self.std()
        noise = std * torch.randn(self.args.rollout_steps, self.args.num_envs, len(std), device=std.device)
        each_step = iter(noise.cpu().numpy())
        return lambda s: mean(s) + next(each_step)

    def to_task(self, sample: np.ndarray) -> np.ndarray:
        return sample.reshape(-1, *self.low.shape).clip(self.low, self.high)

    def std(self) -> Tensor:
        return self.log_std.exp()

    def log_prob_and_entropy(self, s: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        std = self.std()
        z = (sample - self.actor(s)) / std
        log_norm = std.log().sum() + 0.5 * math.log(2 * math.pi) * len(std)
        log_prob = -0.5 * z.square().sum(-1) - log_norm
        entropy = log_norm + 0.5 * len(std)
        return log_prob, entropy

    @torch.no_grad()
    def prepare(self, rollout: Rollout) -> Batch:
        """Values and log-probabilities for the whole rollout at once, which is far cheaper than at
        each step. They are in the update's precision, or ρ would not start at 1."""
        with torch.autocast(self.lr.device.type, torch.bfloat16, self.args.precision == "bfloat16"):
            value = self.value(rollout.obs).squeeze(-1)
            next_value = self.value(rollout.next_obs).squeeze(-1)
            log_prob, _ = self.log_prob_and_entropy(rollout.obs, rollout.sample)
        advantage = gae(rollout, value, next_value, self.args.discount, self.args.gae_lambda)
        batch = Batch(rollout.obs, rollout.sample, log_prob, value, advantage, returns=value + advantage)
        return Batch(*[column.flatten(0, 1) for column in batch])

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors, change
    # them in place and never read one (.item(), `if tensor:`). tools/check.py says what is in the way.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        log_prob, entropy = self.log_prob_and_entropy(batch.obs, batch.sample)
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        kl = (ratio - 1 - log_ratio).mean()

        epsilon = args.clip_coef
        w, logs = self.weigh(advantage.clamp(-args.advantage_clip, args.advantage_clip))
        policy_loss = (w * surrogate(advantage, ratio, epsilon)).mean() + self.kl_coef * kl
        value_loss = self.value_loss(batch)
        alpha = args.alpha + args.ent_coef
        loss = policy_loss - alpha * entropy + args.vf_coef * value_loss
        grad_norm = self.optimizer.descend(loss, args.max_grad_norm)
        logs |= self.steer_kl_coef(kl)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": kl,
            "clip_fraction": ((ratio.detach() - 1).abs() > epsilon).float().mean(),
            "grad_norm": grad_norm,
            **logs,
        }

    def weigh(self, advantage: Tensor) -> tuple[Tensor, Metrics]:
        """Weights with mean 1 that favour high advantages. T then moves to keep their spread in its band."""
        args = self.args
        logits = advantage / self.temperature
        w = (logits - logits.max()).exp()  # the shift keeps exp from overflowing, and cancels below
        w = w / (w.mean() + 1e-8)
        spread = w.std()
        factors = (args.temperature_up, args.temperature_down)
        limits = (args.temperature_min, args.temperature_max)
        steer(self.temperature, spread > args.weight_std_max, spread < args.weight_std_min, factors, limits)
        self.temperature.clamp_(*limits)
        entropy = torch.special.entr(w / len(w)).sum()
        return w, {"temperature": self.temperature, "weight_std": spread, "weight_entropy": entropy}

    def steer_kl_coef(self, kl: Tensor) -> Metrics:
        args = self.args
        over = kl > args.target_kl * args.kl_tolerance
        under = kl < args.target_kl / args.kl_tolerance
        factors = (args.kl_factor, 1 / args.kl_factor)
        steer(self.kl_coef, over, under, factors, (args.kl_coef_min, args.kl_coef_max))
        return {"kl_coef": self.kl_coef}

    def value_loss(self, batch: Batch) -> Tensor:
        value = self.value(batch.obs).squeeze(-1)
        error = (value - batch.returns).square()
        if self.args.clip_vloss:
            change = (value - batch.value).clamp(-self.args.value_clip, self.args.value_clip)
            error = torch.maximum(error, (batch.value + change - batch.returns).square())
        return 0.5 * error.mean()


class Collector:
    """Steps the environments with the agent's samples, and keeps its running statistics up."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.envs = Environments(args)
        self.spaces = self.envs.spaces

    def restart(self, step: int) -> None:
        """Begin new episodes."""
        self.obs = self.envs.reset(step)
        self.discounted = np.zeros(self.args.num_envs)

    @torch.no_grad()
    def collect(self, agent: Agent, run: "Run") -> Rollout:
        shape = (self.args.rollout_steps, self.args.num_envs)
        obs = np.zeros((*shape, self.spaces["obs_dim"]), np.float32)
        last_obs = np.zeros_like(obs)
        reward = np.zeros(shape)
        terminated = np.zeros(shape, bool)
        truncated = np.zeros(shape, bool)
        samples = []
        draw = agent.sampler()
        for t in range(len(obs)):
            agent.obs_stats.add(self.obs)
            obs[t] = agent.normalize(self.obs)
            samples.append(draw(obs[t]))
            action = agent.to_task(samples[t])
            self.obs, reward[t], terminated[t], truncated[t], last = self.envs.step(action)
            for k, row in last.items():  # where an episode ended, self.obs is already the next one's
                last_obs[t, k] = agent.normalize(row)

        ended = terminated | truncated
        self.envs.log_episodes(reward, ended, run)
        next_obs = np.concatenate([obs[1:], [agent.normalize(self.obs)]], dtype=np.float32)
        next_obs[ended] = last_obs[ended]
        reward = self.scale_rewards(agent, reward, ended)
        columns = (obs, np.array(samples), reward, next_obs, terminated, ended)
        return Rollout(*[torch.from_numpy(x).to(agent.lr.device, torch.float32) for x in columns])

    def scale_rewards(self, agent: Agent, reward: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Divide by the spread of each episode's discounted sum of rewards so far."""
        sums = np.zeros_like(reward)
        for t in range(len(reward)):
            sums[t] = self.args.discount * self.discounted + reward[t]
            self.discounted = np.where(ended[t], 0, sums[t])
        agent.return_stats.add(sums.reshape(-1, 1))
        return agent.return_stats.apply_to(reward, center=False) if self.args.normalize_reward else reward

    def close(self) -> None:
        self.envs.close()


class Minibatches:
    """Gives shuffled minibatches to `agent.update`, through tensors that never move, as a CUDA
    graph needs."""

    def __init__(self, agent: Agent, batch_size: int, cuda_graph: bool) -> None:
        args = replace(agent.args, cuda_graph=cuda_graph)
        updates = args.epochs * args.steps // batch_size
        self.batch_size = batch_size
        self.current: list[Tensor] = []
        self.update = accelerate(lambda: agent.update(Batch(*self.current)), agent, args, updates)

    def epoch(self, batch: Batch) -> Metrics:
        """One pass over the batch. Returns the last minibatch's metrics."""
        if not self.current:
            self.current = [column[: self.batch_size].clone() for column in batch]
        order = torch.randperm(len(batch.obs), device=batch.obs.device)
        shuffled = [column[order].split(self.batch_size) for column in batch]
        for minibatch in zip(*shuffled, strict=True):
            torch._foreach_copy_(self.current, minibatch)
            metrics = self.update()
        return metrics


def explained_variance(batch: Batch) -> Tensor:
    """1 if V predicted the rollout's returns exactly, and 0 if no better than a constant."""
    return 1 - ((batch.returns - batch.value).var() + 1e-12) / (batch.returns.var() + 1e-12)


def play_episode(policy: Any, env: gym.Env, args: Args, seed: int) -> dict[str, Any]:
    seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
        total += float(reward)
        if terminated or truncated:
            return {"return": total, "success_rate": info.get("is_success", info.get("success"))}


def evaluate(policy: Any, args: Args, episodes: int) -> dict[str, Any]:
    """Each episode has a seed of its own, so any number of processes gives the same returns."""

    def play(seeds: list[int]) -> list[dict[str, Any]]:
        with contextlib.closing(make_env(args.env)) as env:
            return [play_episode(policy, env, args, seed) for seed in seeds]

    seeds = [evaluation_seed(args, k) for k in range(episodes)]
    return summarize(in_parallel(play, seeds, policy, args))


def load_policy(run_dir: str | Path) -> "AgentPolicy":
    """The saved policy, on the CPU, with the statistics that it was trained with."""
    args, spaces = load_settings(Path(run_dir))
    agent = Agent(args, spaces)
    load_checkpoint(Path(run_dir), agent)
    return as_policy(agent.eval(), spaces)


def train(args: Args) -> None:
    device = set_up(args, prefer_gpu=False)
    rollout_size, batch_size = rollout_sizes(args)
    with contextlib.closing(Collector(args)) as collector:
        with device:
            agent = Agent(args, collector.spaces)
        minibatches = Minibatches(agent, batch_size, args.cuda_graph)

        def score(episodes: int) -> dict[str, Any]:
            return evaluate(as_policy(cpu_copy(agent), collector.spaces), args, episodes)

        with Run(args, agent, collector.spaces) as run:
            collector.restart(run.step)
            while run.step + rollout_size <= args.steps:
                if run.evaluation_due():
                    run.evaluate(lambda: score(args.eval_episodes))
                batch = agent.prepare(collector.collect(agent, run))
                decay = 1 - run.step / args.steps if args.anneal_lr else 1
                agent.lr.fill_(args.lr * decay)
                for _ in range(args.epochs):
                    metrics = minibatches.epoch(batch)
                run.advance(metrics | {"explained_variance": explained_variance(batch)}, rollout_size)
            collector.close()  # frees a simulator of which there is only one
            run.finish(lambda: score(args.final_eval_episodes))


# ==== Tasks and data, and the optimiser's helpers. The same in every on-policy script. ============

import contextlib
import importlib
import io
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

FAMILY = "online"
Json = dict[str, Any]
Policy = Callable[[np.ndarray], np.ndarray]


class LastLinear(nn.Linear):
    """A last layer, which stays in float32: bfloat16 would keep only 8 bits of an action's mean."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class FlatAdam(torch.optim.Adam):
    """Adam on one flat tensor, of which the weights become views: at this size the cost is per
    tensor, not per number. A weight can belong to only one. A rate that changes must be a tensor."""

    def __init__(self, parameters: Iterable[Tensor], lr: float | Tensor, eps: float = 1e-8) -> None:
        self.weights = [p for p in parameters if p.requires_grad]
        self.flat = nn.utils.parameters_to_vector(self.weights).detach()
        nn.utils.vector_to_parameters(self.flat, self.weights)
        super().__init__([self.flat], lr, eps=eps, fused=True, capturable=self.flat.is_cuda)
        self.state[self.flat] = {  # the compiler cannot add these
            "step": torch.zeros((), device=self.flat.device),
            "exp_avg": torch.zeros_like(self.flat),
            "exp_avg_sq": torch.zeros_like(self.flat),
        }

    def descend(self, loss: Tensor, max_grad_norm: float = math.inf) -> Tensor:
        """One gradient step. Returns the gradient's norm, unclipped."""
        with torch.autocast(loss.device.type, enabled=False):
            grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        grad = torch.cat([each.flatten() for each in grads])
        norm = grad.norm()
        self.follow(grad * (max_grad_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.weights:
            weight.grad = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """After `backward()`, as with any optimiser."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.weights]
        self.follow(torch.cat([each.flatten() for each in grads]))

    @torch.no_grad()
    def follow(self, grad: Tensor) -> None:
        group = self.param_groups[0]
        state = self.state[self.flat]
        beta1, beta2 = group["betas"]
        step = state["step"].add_(1)
        if not torch.compiler.is_compiling():  # PyTorch's kernel, without its slower bookkeeping
            options = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
            tensors = [self.flat], [grad], [state["exp_avg"]], [state["exp_avg_sq"]]
            torch._fused_adam_(*tensors, [], [step], beta1=beta1, beta2=beta2, **options)
            return
        # Written out, so that the compiler can fuse it with the gradient
        assert not (group["weight_decay"] or group["maximize"])
        mean = state["exp_avg"].lerp_(grad, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2) / (1 - beta2**step)
        change = group["lr"] * mean / (square.sqrt() + group["eps"])
        parts = change.split([weight.numel() for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):
            weight.sub_(part.view_as(weight))


class RunningStats(nn.Module):
    """Mean and variance of all rows seen. It stays on the CPU, beside the simulator, where NumPy's
    calls are cheap."""

    def __init__(self, size: int, clip: float) -> None:
        super().__init__()
        self.clip = clip
        count_mean_var = np.repeat([[1e-4], [0], [1]], size, axis=1)
        self.moments = nn.Buffer(torch.from_numpy(count_mean_var))
        self.count, self.mean, self.var = self.moments.numpy()  # views of the tensor

    def __setstate__(self, state: Json) -> None:
        super().__setstate__(state)
        self.count, self.mean, self.var = self.moments.numpy()  # a deep copy has cut them loose

    def add(self, rows: np.ndarray) -> None:
        total = self.count[0] + len(rows)
        shift = rows - self.mean
        step = shift.sum(0) / total
        self.var[:] = (self.count * self.var + np.square(shift).sum(0)) / total - step * step
        np.add(self.mean, step, out=self.mean)
        self.count.fill(total)

    def apply_to(self, x: np.ndarray, center: bool = True) -> np.ndarray:
        scaled = (x - self.mean if center else x) / np.sqrt(self.var + 1e-8)
        return scaled.clip(-self.clip, self.clip)


def in_numpy(net: Any, device: torch.device) -> Policy:
    """The network as it is now, for acting. On a few rows NumPy is several times quicker; a network
    with other layers runs in PyTorch."""
    if type(net) is not nn.Sequential or {type(x) for x in net} - {nn.Linear, LastLinear, nn.Tanh}:
        return lambda x: net(torch.from_numpy(x).to(device)).numpy(force=True)
    layers = [[p.numpy(force=True).T for p in layer.parameters()] for layer in net]

    def forward(x: np.ndarray) -> np.ndarray:
        for weights in layers:  # a matrix and any bias, or nothing for a tanh
            x = sum(weights[1:], x @ weights[0]) if weights else np.tanh(x)
        return x

    return forward


# ---- Tasks ----


class Uniform(gym.Wrapper):
    """Whatever Gymnasium allows a task to take and return, as one kind of thing: a flat observation
    of floats that is ours to keep, and a finite float for a reward."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name = name
        self.task_obs = env.observation_space
        self.task_action: Any = env.action_space
        flat: Any = gym.spaces.flatten_space(self.task_obs)
        self.dtype = np.result_type(flat.dtype, np.float32)
        low, high = np.array([flat.low, flat.high], self.dtype)
        self.observation_space = gym.spaces.Box(low, high, dtype=self.dtype)

    def flatten(self, obs: Any) -> np.ndarray:
        if not isinstance(self.task_obs, gym.spaces.Box):
            obs = gym.spaces.flatten(self.task_obs, obs)
        obs = np.array(obs, self.dtype).ravel()
        if not np.isfinite(obs).all():
            raise UserError(f"{self.name} returned NaN or infinity in an observation")
        return obs

    def reset(self, **options: Any) -> tuple[np.ndarray, Json]:
        obs, info = self.env.reset(**options)
        return self.flatten(obs), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Json]:
        action = np.array(action)
        space = self.task_action
        if action.dtype != space.dtype and space.dtype.kind == "f":  # rounding can cross a bound
            action = np.array(action.astype(space.dtype).clip(space.low, space.high))
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(reward).item())
        if not math.isfinite(reward):
            raise UserError(f"{self.name} returned NaN or infinity in a reward")
        return self.flatten(obs), reward, bool(terminated), bool(truncated), info


def make_env(name: str, **options: Any) -> gym.Env:
    """The task. Nothing is normalised here: the statistics belong to the agent."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # where the module of a user's own task will be
    warnings.filterwarnings("ignore", ".*is out of date")
    with blame(f"cannot make --env {name}"):
        if name not in gym.registry:
            with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice on import
                import gymnasium_robotics  # noqa: F401
        if ":" in name:
            importlib.import_module(name.partition(":")[0])  # Gymnasium would reword its errors
        try:
            env: Any = gym.make(name, disable_env_checker=True, **options)
        except gym.error.UnregisteredEnv as error:
            hint = "" if ":" in name else nearest(name, gym.registry)
            raise UserError(f"cannot make --env {name}.{hint or f' {error}'}") from error
        if not isinstance(env.action_space, gym.spaces.Box):
            kind = type(env.action_space).__name__
            raise UserError(f"{name} has a {kind} action space; choose a continuous (Box) task")
        if not env.observation_space.is_np_flattenable:
            raise UserError(f"{name} has observations of no fixed size; wrap it so that they have one")
        if not env.spec.max_episode_steps:  # or an evaluation might never end
            env = gym.wrappers.TimeLimit(env, 10_000)
        return Uniform(env, name)


def idle_action(space: Any) -> np.ndarray:
    return np.zeros_like(space.low).clip(space.low, space.high)


def try_env(name: str) -> Json:
    """So that a broken task fails now, and not in mid-run. Returns its sizes and bounds."""
    before = random_state()  # which a task may seed
    with blame(f"{name} does not follow Gymnasium's interface"), make_env(name) as env:
        first, _ = env.reset(seed=0)
        second, *_ = env.step(idle_action(env.action_space))
        obs_dim = gym.spaces.flatdim(env.observation_space)
        if not first.size == second.size == obs_dim:
            raise ValueError(f"its observations have {first.size} and {second.size} numbers, and their space {obs_dim}")
        space: Any = env.action_space
    set_random_state(before)
    return {"action_low": space.low.tolist(), "action_high": space.high.tolist(), "obs_dim": obs_dim}


# ---- Rollouts ----


def rollout_sizes(args: Args) -> tuple[int, int]:
    """Steps in a rollout and in a minibatch."""
    size = args.rollout_steps * args.num_envs
    rollout = f"a rollout of {size} steps (--rollout-steps × --num-envs)"
    batch_size = args.batch_size or size // args.num_minibatches
    if size % (args.batch_size or args.num_minibatches) or batch_size < 2:
        flag = f"--batch-size {args.batch_size}" if args.batch_size else f"--num-minibatches {args.num_minibatches}"
        raise UserError(f"{flag} does not divide {rollout} into equal minibatches of 2 or more; change one of them")
    if args.steps < size:
        raise UserError(f"--steps {args.steps} is less than {rollout}; raise it")
    return size, batch_size


def check_rollout_memory(args: Args, spaces: Json) -> None:
    """A rough count of the environments, the arrays and activations of a rollout, and first layers."""
    width = getattr(args, "hidden_dim", 0)
    per_step = 20 * (spaces["obs_dim"] + np.size(spaces["action_low"])) + 8 * width + 100
    per_env = (2e7 if args.subprocesses else 1e6) + args.rollout_steps * per_step
    needed = args.num_envs * per_env + 32 * spaces["obs_dim"] * width
    check_memory(needed, "lower --num-envs, --rollout-steps or --hidden-dim")


class WithoutInfo(gym.Wrapper):
    """Training reads no `info`, so none is sent between processes."""

    def step(self, action: np.ndarray) -> Any:
        return *self.env.step(action)[:4], {}


def make_envs(args: Args) -> Any:
    """Environments that reset in the step that ends an episode. By default Gymnasium spends the next
    step on that, which would store a transition that never happened."""
    parent = os.getpid()

    def build() -> gym.Env:
        if os.getpid() == parent:
            return make_env(args.env)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a worker stops when the run tells it to
        try:
            return WithoutInfo(make_env(args.env))
        except UserError as error:
            sys.exit(f"error: {error}")

    builders = [build] * args.num_envs
    same_step = gym.vector.AutoresetMode.SAME_STEP
    if not args.subprocesses:
        return gym.vector.SyncVectorEnv(builders, autoreset_mode=same_step)
    warnings.filterwarnings("ignore", "(?s).*ERROR: (Received|Raising|.*UserError)")  # ours is one line
    return gym.vector.AsyncVectorEnv(builders, autoreset_mode=same_step, context="fork")


class Environments:
    """Training's copies of the task."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.spaces = try_env(args.env)
        check_rollout_memory(args, self.spaces)
        try:
            self.vector = make_envs(args)
        except (UserError, EOFError, OSError) as error:
            cause = str(error) or "a process ended"
            raise UserError(f"cannot run {args.num_envs} copies at once; lower --num-envs ({cause})") from error
        if args.eval_every != 0:
            self.try_evaluation()

    def try_evaluation(self) -> None:
        """An evaluation makes one more copy while training's are in mid-episode."""
        name = self.args.env
        remedy = "add --eval-every 0, which leaves only the final evaluation"
        before = random_state()

        def first_step(interrupted: bool) -> np.ndarray:
            with blame(f"{name} failed"):
                self.vector.reset(seed=1)
                if interrupted:
                    try_env(name)
                obs, *_ = self.step(idle_action(self.vector.action_space))
            set_random_state(before)
            return obs

        alone = first_step(False)
        repeats = np.array_equal(first_step(False), alone)
        try:
            disturbed = not np.array_equal(first_step(True), alone)
        except UserError as error:
            self.close()
            raise UserError(f"evaluation needs a second copy beside training's; {remedy} ({error})") from error
        if repeats and disturbed:
            say(f"warning: copies of {name} seem to share one simulator; add --subprocesses, or {remedy}")

    def reset(self, step: int) -> np.ndarray:
        """A resumed run gets other seeds, so that it does not see its first episodes again."""
        seeds = np.random.SeedSequence([self.args.seed, step]).generate_state(self.args.num_envs)
        self.returns = np.zeros(self.args.num_envs)
        self.lengths = np.zeros(self.args.num_envs)
        return self.vector.reset(seed=seeds.tolist())[0]

    def step(self, action: np.ndarray) -> tuple[Any, Any, Any, Any, dict[int, np.ndarray]]:
        """Each copy's observation, reward, termination and truncation. Where an episode ended, that
        observation is the next episode's, and the dict has the real last one."""
        if self.args.subprocesses:
            return self.step_in_processes(action)
        steps = []
        last = {}
        for k, env in enumerate(self.vector.envs):  # the vector's own loop costs half a MuJoCo step
            obs, reward, terminated, truncated, _ = env.step(action[k])
            if terminated or truncated:
                last[k] = obs
                obs, _ = env.reset()
            steps.append((obs, reward, terminated, truncated))
        obs, reward, terminated, truncated = map(np.array, zip(*steps, strict=True))
        return obs, reward, terminated, truncated, last

    def step_in_processes(self, action: np.ndarray) -> Any:
        try:
            *steps, info = self.vector.step(action)
        except (EOFError, ConnectionError) as error:
            self.close(gently=False)
            raise UserError(f"a process running {self.args.env} died; the same command carries on") from error
        return *steps, {k: obs for k, obs in enumerate(info.get("final_obs", ())) if obs is not None}

    def log_episodes(self, reward: np.ndarray, ended: np.ndarray, run: "Run") -> None:
        """Log each episode that ended in a rollout, at the step where it did."""
        for t, k in np.ndindex(reward.shape):
            self.returns[k] += reward[t, k]
            self.lengths[k] += 1
            if ended[t, k]:
                episode = {"return": self.returns[k], "length": self.lengths[k]}
                run.logger.log(run.step + t * self.args.num_envs + k + 1, "episode", episode)
                self.returns[k] = self.lengths[k] = 0

    def close(self, gently: bool = True) -> None:
        if gently:
            with contextlib.suppress(EOFError, ConnectionError):
                self.vector.close()
        self.vector.closed = True
        for worker in getattr(self.vector, "processes", []):  # they ignore gentler signals
            worker.kill()


# ---- Policies ----


class AgentPolicy:
    """A function from a batch of raw observations to actions. It adds nothing to the statistics."""

    def __init__(self, agent: Agent, spaces: Json) -> None:
        self.agent: Any = agent
        self.obs_dim = spaces["obs_dim"]
        self.on_cpu = next(agent.parameters()).device.type == "cpu"

    def reset(self, *arguments: Any) -> None:
        """Tell the agent that an episode starts, if it has a `reset` to hear that."""
        if hasattr(self.agent, "reset"):
            self.agent.reset(*arguments)

    @torch.no_grad()
    def __call__(self, obs: np.ndarray) -> np.ndarray:
        return self.agent.act(np.reshape(obs, (-1, self.obs_dim)))


def as_policy(agent: Agent, spaces: Json) -> AgentPolicy:
    return AgentPolicy(agent, spaces)


# ==== Run folder: settings, checkpoints, logs and speed. The same in every script. ================

import ast
import contextlib
import difflib
import gc
import hashlib
import importlib.metadata
import io
import json
import math
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
import types
import uuid
import warnings
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import Field, asdict, fields
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import filelock
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

FORMAT = 1  # of config.json, checkpoint.pt and result.json
SCRIPT = Path(__file__).read_bytes()
RUN_FILES = ("config.json", "script.py", "checkpoint.pt", "result.json")
LIBRARIES = ("torch", "numpy", "gymnasium", "gymnasium-robotics", "mujoco", "minari", "ale-py")
CHECKPOINT_SECONDS = 180
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
SCORING = {"final_eval_episodes", "eval_epsilon", "eval_max_frames"}
# Flags that do not decide what is learned. The data counts by its content, not its path.
UNHASHED = SCORING | {"dataset", "run_dir", "resume", "track", "log_every", "keep_every"}
UNHASHED |= {"device", "threads", "compile", "cuda_graph", "subprocesses"}
UNHASHED |= {"eval_every", "eval_episodes", "eval_workers"}


class UserError(Exception):
    """A problem that the user can put right: shown without a traceback."""


def say(message: str) -> None:
    tqdm.write(message)
    sys.stdout.flush()


def nearest(name: str, names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, list(names))
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Report an error in somebody else's code, such as an environment, in one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise UserError(f"{what}: {type(error).__name__}: {error} ({place})") from error


# ---- Setting up ----


def set_up(args: Args, prefer_gpu: bool = True) -> torch.device:
    """Check the settings, choose the device and seed the random numbers."""
    if args.resume:
        keep_stored_settings(args)
    check_ranges(args)
    device = choose_device(args.device, prefer_gpu)
    check_sizes(args, device)
    if device.type == "cuda":
        with blame(f"PyTorch {torch.__version__} cannot use {device}"):  # it may be too old, or taken
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default one
            torch.ones(1, device=device).item()
        torch.backends.cudnn.deterministic = True
        torch.backends.cuda.matmul.allow_tf32 = args.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = args.precision == "tf32"
        warnings.filterwarnings("ignore", ".*(capturable=True|TensorFloat32)")  # advice that we have weighed
    elif __name__ == "__main__":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or PyTorch takes GPU memory that it never uses
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormals
    torch.manual_seed(args.seed)
    seed_everything(args.seed)
    say(f"device: {device}")
    if device.type == "cpu" and args.precision == "tf32":
        say("note: --precision tf32 is float32 on a CPU")
    return device


def check_ranges(args: Args) -> None:
    for field in fields(args):
        value = getattr(args, field.name)
        if value is None:
            continue
        flag = "--" + field.name.replace("_", "-")
        interval = str(getattr(field.type, "__metadata__", [""])[0])
        if re.fullmatch(r"[\[(]\S+, \S+[\])]", interval):
            low, high = map(float, interval[1:-1].split(","))
            above = value >= low if interval[0] == "[" else value > low
            below = value <= high if interval[-1] == "]" else value < high
            if not (above and below):
                raise UserError(f"{flag} must be in {interval}, not {value}")
        if flag.endswith("-min") and not value <= getattr(args, field.name[:-3] + "max", math.inf):
            raise UserError(f"{flag} must not be above {flag[:-3]}max")


def choose_device(name: str, prefer_gpu: bool) -> torch.device:
    if name == "cpu" or (name == "auto" and not prefer_gpu):
        return torch.device("cpu")
    gpus = [f"cuda:{k}" for k in range(torch.cuda.device_count()) if torch.cuda.is_available()]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not gpus and not hidden and shutil.which("nvidia-smi"):
        say(
            f"warning: PyTorch {torch.__version__} (CUDA {torch.version.cuda}) cannot use this machine's GPU. "
            "Update the driver, or install a build from pytorch.org for the CUDA version that nvidia-smi shows."
        )
    if name == "auto":
        return torch.device("cuda:0" if gpus else "cpu")
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in gpus:
        choices = " or ".join(["cpu", *gpus])
        raise UserError(f"--device {name} is not available to PyTorch here; use {choices}")
    return torch.device(chosen)


def check_sizes(args: Args, device: torch.device) -> None:
    """A rough count, to refuse what cannot possibly fit before the memory is taken."""
    settings = {key: value for key, value in vars(args).items() if isinstance(value, int)}
    layers = sum(value for key, value in settings.items() if key.endswith("layers"))
    width = settings.get("hidden_dim", 1)
    units = width * max(layers, 1) * settings.get("num_critics", 2)
    needed = 16 * units * width + 8 * units * settings.get("batch_size", 1)
    check_memory(needed, "lower --hidden-dim, --batch-size or the number of layers or networks", device)


def check_memory(needed: float, remedy: str, device: torch.device | None = None) -> None:
    """Refuse to take more bytes than the machine has, or than Slurm or Docker allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])  # -1 if there is none
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        group = Path(line.split(":", 2)[2])
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory{folder}/memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{name}").read_text()))
    if device and device.type == "cuda":
        limits = [torch.cuda.get_device_properties(device).total_memory]
    memory = min(limit for limit in limits if limit > 0)
    if needed > memory:
        sizes = f"{needed / 1e9:.1f} GB of memory and there is {memory / 1e9:.1f}"
        raise UserError(f"the run needs {sizes}; {remedy}")


def seed_everything(seed: int) -> None:
    """The CPU's three global generators."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def random_state() -> Json:
    return {
        "rng": torch.get_rng_state(),
        "cuda_rng": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy_rng": pack(np.random.get_state()),
        "python_rng": random.getstate(),
    }


def set_random_state(state: Json) -> None:
    torch.set_rng_state(state["rng"])
    if torch.cuda.is_initialized() and state["cuda_rng"] is not None:
        torch.cuda.set_rng_state(state["cuda_rng"])
    if "numpy_rng" in state:
        np.random.set_state(unpack(state["numpy_rng"]))
        random.setstate(state["python_rng"])


# ---- Files ----


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield part
        with part.open("ab") as file:
            os.fsync(file.fileno())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def write(path: Path, content: bytes | Json) -> None:
    if not isinstance(content, bytes):
        content = json.dumps(content, indent=2, default=str).encode()
    try:
        with atomic(path) as part:
            part.write_bytes(content)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. What was saved before is intact.") from error


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise ValueError("it is in a newer format, which the script.py beside it reads")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {path} as part of a run folder: {error}") from error
    return content


def as_json(value: Any) -> Any:
    """A value as it reads back from config.json."""
    return json.loads(json.dumps(value, default=str))


def default_of(field: Field) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def stored_settings(config: Json) -> Json:
    """A setting that the run is older than has its field's `former` value, or else its default."""
    former = {field.name: field.metadata.get("former", default_of(field)) for field in fields(Args)}
    return {key: config["args"].get(key, value) for key, value in former.items()}


def load_settings(folder: Path) -> tuple[Args, Json]:
    config = read_json(folder / "config.json")
    return Args(**stored_settings(config)), config["spaces"]


# ---- State ----

MODULE_INTERNALS = set(vars(nn.Module()))
BUFFER = "(buffer)."  # sets the names of the buffer's state apart from the agent's
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Slot(NamedTuple):
    """A place where an agent holds something, and what it held when the place was found."""

    name: str
    holder: Any
    key: Any
    value: Any


def slots_in(value: Any) -> list[tuple[Any, Any, Any]]:
    """The label, holder and key of each thing directly inside a value."""
    if isinstance(value, torch.optim.Optimizer):
        groups = enumerate(value.param_groups)
        return [(f"{key}{k}", group, key) for k, group in groups for key in group if key != "params"]
    if isinstance(value, nn.Module):
        holders = (vars(value), value._parameters, value._buffers, value._modules)
        return [(key, holder, key) for holder in holders for key in holder if key not in MODULE_INTERNALS]
    if isinstance(value, list | tuple | deque):
        return [(k, value, k) for k in range(len(value))]
    if isinstance(value, (Tensor, *CODE)):
        return []
    holder = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [(key, holder, key) for key in holder]


def walk(value: Any, prefix: str = "", seen: set[int] | None = None) -> Iterator[Slot]:
    """Everything that a value holds, however deep, by dotted name."""
    seen = set() if seen is None else seen
    if id(value) not in seen:
        seen.add(id(value))
        for label, holder, key in slots_in(value):
            yield Slot(f"{prefix}{label}", holder, key, holder[key])
            yield from walk(holder[key], f"{prefix}{label}.", seen)


def held(value: Any, kind: Any, prefix: str = "") -> Json:
    return {slot.name: slot.value for slot in walk(value, prefix) if isinstance(slot.value, kind)}


def pack(value: Any) -> Any:
    """Plain data, in forms that load without running code. Anything else raises TypeError."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return "array", torch.from_numpy(np.array(value))
    if isinstance(value, dict):
        return "dict", [pack(item) for item in value.items()]
    if type(value) in (list, tuple, set, deque):
        return type(value).__name__, [pack(item) for item in value]
    raise TypeError(type(value))


def unpack(saved: Any, device: Any = "cpu") -> Any:
    if isinstance(saved, Tensor):
        return saved.detach().to(device)
    if not isinstance(saved, tuple):
        return saved
    kind, content = saved
    if kind == "array":
        return content.numpy()[()]
    container = {"dict": dict, "list": list, "tuple": tuple, "set": set, "deque": deque}[kind]
    return container([unpack(item, device) for item in content])


def python_state(slots: Iterable[Slot]) -> Json:
    """The numbers, arrays, containers and random generators in these slots, packed."""
    found = {}
    inside = "?"  # the last container that was packed whole
    for name, holder, _, value in slots:
        if isinstance(value, np.random.Generator):
            value = value.bit_generator.state
        elif isinstance(value, torch.Generator):
            value = value.get_state().numpy()
        if not (name.startswith(inside) or isinstance(holder, tuple)):
            with contextlib.suppress(TypeError):
                found[name] = pack(value)
                inside = f"{name}."
    return found


def put(slot: Slot, value: Any) -> None:
    """In place where that is possible, so that whatever shares the old value sees the new one."""
    old = slot.value
    if isinstance(old, np.random.Generator):
        old.bit_generator.state = value
    elif isinstance(old, torch.Generator):
        old.set_state(torch.from_numpy(value))
    elif isinstance(old, np.ndarray) and old.shape == np.shape(value):
        old[...] = value
    elif isinstance(old, dict | set) and isinstance(value, dict | set):
        old.clear()
        old.update(value)
    elif isinstance(old, list | deque) and isinstance(value, list | deque):
        old.clear()
        old.extend(value)
    else:
        slot.holder[slot.key] = value


def is_unsavable(value: Any) -> bool:
    """Whether it may have a state that can be neither looked into nor packed, as an iterator has."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "biufc"
    packed = (Tensor, torch.Generator, np.random.Generator, dict, list, tuple, deque, set, int, float, str)
    constant = (*CODE, type(None), torch.device, torch.dtype, np.dtype, Path, range, slice, bytes)
    return not (isinstance(value, packed + constant) or callable(value) or slots_in(value))


def fingerprint(packed: Any) -> Any:
    """Differs when a value has changed or a tensor has been replaced by another."""
    match packed:
        case Tensor():
            return id(packed)
        case ("array", content):
            return content.shape, zlib.crc32(content.numpy().tobytes())
        case (kind, content):
            return kind, [fingerprint(item) for item in content]
    return repr(packed)


class State:
    """Saves and restores all that an agent holds, and whatever changes in its buffer."""

    def __init__(self, agent: nn.Module, buffer: Any = None) -> None:
        self.agent = agent
        self.buffer = buffer
        self.first_slots = self.slots()  # keeps their tensors alive, so that no id is used twice
        self.first = {name: fingerprint(x) for name, x in python_state(self.first_slots).items()}
        self.versions = {name: x._version for name, x in held(buffer, Tensor, BUFFER).items()}

    def slots(self) -> list[Slot]:
        seen: set[int] = set()
        return [*walk(self.agent, "", seen), *walk(self.buffer, BUFFER, seen)]

    def save(self, folder: Path, progress: Json) -> None:
        tensors = held(self.agent, Tensor)
        for name, tensor in held(self.buffer, Tensor, BUFFER).items():
            if tensor._version != self.versions.get(name):
                tensors[name] = tensor
        optimizers = held(self.agent, torch.optim.Optimizer)
        moments = {name: optimizer.state_dict()["state"] for name, optimizer in optimizers.items()}
        for name, x in (tensors | held(moments, Tensor)).items():
            learned = x.requires_grad or name not in tensors  # a bound, say, may well be infinite
            if x.isnan().any() or (learned and x.isinf().any()):
                raise diverged(name, progress["step"])

        values = python_state(self.slots())
        changed = [name for name, x in values.items() if fingerprint(x) != self.first.get(name)]
        for name in values.keys() - set(changed):
            if name.startswith(BUFFER) or name in tensors:
                del values[name]
        state = {"format": FORMAT, **progress, **random_state(), "optimizers": moments}
        state |= {"agent": {name: tensor.detach() for name, tensor in tensors.items()}}
        state |= {"python": values, "changed": changed}
        content = io.BytesIO()
        torch.save(state, content)
        write(folder / "checkpoint.pt", content.getvalue())

    def load(self, folder: Path, to_train: bool) -> Json:
        """To train on, values that training never changed stay as the flags now set them. To act,
        everything is restored, since the agent was built without its data."""
        state = read_checkpoint(folder)
        device = next(self.agent.parameters()).device
        slots = {slot.name: slot for slot in self.slots()}
        owners = {name: slot.value for name, slot in slots.items() if hasattr(slot.value, "__dict__")}
        owners |= {"": self.agent, "(buffer)": self.buffer or types.SimpleNamespace()}
        for name in state.get("changed" if to_train else "python", []):
            value = unpack(state["python"][name], device)
            owner, _, attribute = name.rpartition(".")
            if name in slots:
                put(slots[name], value)
            elif owner in owners:  # training added the attribute
                setattr(owners[owner], attribute, value)

        misfit = "{}/checkpoint.pt does not fit this agent's {}; use the script.py and settings beside it"
        for name, tensor in (held(self.agent, Tensor) | held(self.buffer, Tensor, BUFFER)).items():
            saved = state["agent"].get(name)
            if saved is not None and saved.shape == tensor.shape:
                tensor.detach().copy_(saved)
            elif saved is not None and not to_train:  # it was sized by the data
                tensor.data = saved
            elif saved is not None or not name.startswith(BUFFER):
                raise UserError(misfit.format(folder, name))
        for name, optimizer in held(self.agent, torch.optim.Optimizer).items() if to_train else ():
            groups = optimizer.param_groups
            fresh = optimizer.state_dict()
            saved = state["optimizers"].get(name, {})
            shapes = dict(enumerate(p.shape for group in groups for p in group["params"]))
            if any(x["exp_avg"].shape != shapes.get(k) for k, x in saved.items() if "exp_avg" in x):
                raise UserError(misfit.format(folder, name))  # fused Adam would crash on it
            optimizer.load_state_dict(fresh | {"state": fresh["state"] | saved})
            optimizer.param_groups = groups  # loading copies them, which cuts off a rate's tensor
        return state


def diverged(name: str, step: int) -> UserError:
    return UserError(f"{name} is NaN or infinite at step {step}; the last good checkpoint is kept")


def read_checkpoint(folder: Path) -> Json:
    path = folder / "checkpoint.pt"
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip():
                raise ValueError("wrong checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        return state | {"agent": dict(state["agent"])}
    except Exception as error:
        remedy = "Restore it, or remove it and train from the start."
        raise UserError(f"{path} is damaged or missing. {remedy}") from error


def load_checkpoint(folder: Path, agent: nn.Module) -> Json:
    """Make an agent act as the saved one did."""
    return State(agent).load(folder, to_train=False)


def warm_start(agent: nn.Module, folder: Path) -> None:
    """Take another run's weights and statistics. What lies beside an optimiser, such as a counter
    or a rate, starts afresh."""
    saved = read_checkpoint(folder)["agent"]
    wanted = dict(agent.named_parameters())
    for prefix, module in agent.named_modules():
        if not held(module, torch.optim.Optimizer):
            wanted |= module.state_dict(prefix=f"{prefix}." if prefix else "")
    misfits = [name for name, x in wanted.items() if name not in saved or saved[name].shape != x.shape]
    if len(misfits) == len(wanted):
        raise UserError(f"none of the weights in {folder} fit this agent; check --init")
    for name in wanted.keys() - set(misfits):
        wanted[name].detach().copy_(saved[name])
    say(f"init: {len(wanted) - len(misfits)} of {len(wanted)} tensors come from {folder}")
    if misfits:
        say(f"warning: these do not fit, and start afresh: {', '.join(misfits)}")


# ---- Identity ----


def identify(args: Args, dataset: Json | None) -> Json:
    """What decides the result: the settings, the code and the data."""
    identity = {key: value for key, value in asdict(args).items() if key not in UNHASHED}
    identity["code"] = code_hash(SCRIPT)
    identity["data"] = dataset and dataset["sha256"][:16]
    if dataset and "task_version" in dataset:
        identity["task_version"] = dataset["task_version"]
    return as_json(identity)


def code_hash(source: bytes) -> str:
    """Of the code above this block, less its comments, docstrings and messages."""
    tree = ast.parse(source.partition(b"\n# ==== Run folder")[0])
    for node in ast.walk(tree):
        for body in (getattr(node, "body", None), getattr(node, "orelse", None)):
            if isinstance(body, list):
                body[:] = [statement for statement in body if not is_remark(statement)]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


def is_remark(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant() | ast.Call(ast.Name("say"))):
            return True
    return False


def is_usual(value: Any) -> bool:
    return type(value).__name__ in ("Usual", "UsualCount")


def given_flags(args: Args) -> Json:
    """The settings that are not at their defaults. Passing a preset's `Usual` value counts too."""
    given = {}
    for field in fields(args):
        value = getattr(args, field.name)
        if value != default_of(field) or is_usual(field.default) != is_usual(value):
            given[field.name] = value
    return as_json(given)


def default_folder(args: Args, digest: str) -> Path:
    env = re.sub(r"[^\w.-]", "_", args.env)
    return Path("runs", Path(__file__).stem, env, f"seed{args.seed}-{digest}")


def earlier_runs(args: Args) -> dict[Path, Json]:
    """The configs of the runs that these flags may have started, the most recently saved first."""
    pattern = default_folder(args, "*")
    folders = [Path(args.run_dir).expanduser()] if args.run_dir else pattern.parent.glob(pattern.name)
    saved = [folder for folder in folders if (folder / "checkpoint.pt").exists()]
    found = {}
    for folder in sorted(saved, key=lambda each: -(each / "checkpoint.pt").stat().st_mtime):
        with contextlib.suppress(UserError):  # a damaged run is named when it is the one asked for
            found[folder] = read_json(folder / "config.json")
    return found


def same_flags(args: Args, config: Json) -> bool:
    """Whether a stored run agrees on every setting that was given, then or now."""
    now = as_json(vars(args))
    then = as_json(stored_settings(config))
    given = (given_flags(args).keys() | config.get("flags", {}).keys()) - UNHASHED
    return all(now.get(key) == then.get(key) for key in given)


def keep_stored_settings(args: Args) -> None:
    """A default that has changed since a run began must not change that run."""
    code = code_hash(SCRIPT)
    for folder, config in earlier_runs(args).items():
        carries_on = config["identity"]["code"] == code or not (folder / "result.json").exists()
        if args.run_dir or (carries_on and same_flags(args, config)):
            given = given_flags(args).keys() | config.get("flags", {}).keys() | UNHASHED
            if getattr(args, "preset", "auto") not in ("auto", config["args"].get("preset")):
                given |= {key for key, value in vars(args).items() if value is None or is_usual(value)}
            for key, value in stored_settings(config).items():
                if key not in given and value != as_json(getattr(args, key)):
                    setattr(args, key, value)
                    say(f"kept as stored: {key} {value}")
            return


def find_folder(args: Args, identity: Json) -> Path:
    if args.run_dir:
        return Path(args.run_dir).expanduser()
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    earlier = earlier_runs(args)
    for folder, config in earlier.items():
        if config["identity"] == identity:  # an adopted folder keeps its old name
            return folder
    for folder, config in earlier.items():
        twin = config["identity"]["data"] == identity["data"] and same_flags(args, config)
        if twin and not (folder / "result.json").exists():
            if args.resume:
                return folder
            say(f"note: {folder} holds this run unfinished, from other code; --resume would carry it on")
    return default_folder(args, digest)


# ---- Logs ----


class Logger:
    """metrics.jsonl is the record. TensorBoard's file is rebuilt from it at each start, so that a
    curve never doubles back."""

    def __init__(self, folder: Path, size: int, config: Json) -> None:
        # Not SummaryWriter, whose background thread dies with a traceback when the disk fills
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.path = folder / "metrics.jsonl"
        history = self.path.read_bytes()[:size] if self.path.exists() else b""
        history = history[: history.rfind(b"\n") + 1]  # a crash may have left half a line
        write(self.path, history)
        for old in [*folder.glob("events.out.tfevents.*"), *folder.glob(".*.part")]:
            old.unlink()
        self.event = Event
        self.board = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb", buffering=0))
        self.board.write(Event(file_version="brain.Event:2").SerializeToString())
        self.wandb: Any = None
        self.refused: set[str] = set()
        damaged = len(history) < size
        for line in history.splitlines():
            try:
                self.plot(**json.loads(line))
            except (ValueError, TypeError):
                damaged = True
        if damaged:
            say(f"warning: {self.path} is damaged, so its curves will have a gap")
        if config["args"]["track"]:
            with self.tolerate_wandb():
                self.start_wandb(folder, config)

    def start_wandb(self, folder: Path, config: Json) -> None:
        import wandb

        self.wandb = wandb.init(
            id=config["id"],
            resume="allow",
            name=f"{config['script']}/{config['args']['env']}",
            config=config["args"],
            allow_val_change=True,
            dir=folder,
            settings=wandb.Settings(finish_timeout=60),
        )
        # W&B drops a row whose own step goes back, as ours does after a kill. So ours is a column.
        self.wandb.define_metric("*", step_metric="step")

    @contextlib.contextmanager
    def tolerate_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.wandb = None
            say(f"warning: going on without Weights & Biases: {error}")

    def plot(self, step: int, **values: float) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        event = self.event(wall_time=time.time(), step=step, summary={"value": scalars})
        self.board.write(event.SerializeToString())
        if self.wandb:
            with self.tolerate_wandb():
                self.wandb.log({"step": step, **values})

    def log(self, step: int, group: str, metrics: Json) -> None:
        values = {}
        for key, metric in metrics.items():
            name = f"{group}/{key}"
            try:
                values[name] = float(metric.item() if hasattr(metric, "item") else metric)
            except (TypeError, ValueError, RuntimeError):
                if metric is not None and name not in self.refused:
                    self.refused.add(name)
                    say(f"warning: {name} is not logged, because it is not a single number")
            if not math.isfinite(values.get(name, 0)):
                raise diverged(name, step)
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
        self.plot(step, **values)

    def close(self, failure: Any, *_: Any) -> None:
        if self.wandb:
            with self.tolerate_wandb():
                self.wandb.finish(exit_code=int(failure is not None))
        self.board.close()


# ---- The run ----


class Run:
    """Owns the run folder: resumes from it, counts steps, logs, checkpoints, and stops cleanly on a
    signal. `asked` is the settings before a preset filled any in."""

    def __init__(
        self,
        args: Args,
        agent: Agent,
        spaces: Json,
        dataset: Json | None = None,
        asked: Args | None = None,
        buffer: Any = None,
    ) -> None:
        self.args = args
        self.agent = agent
        self.state = State(agent, buffer)
        identity = identify(args, dataset)
        self.folder = find_folder(asked or args, identity)
        self.config: Json = {
            "format": FORMAT,
            "script": Path(__file__).stem,
            "id": uuid.uuid4().hex,
            "resumed_with_changes": [],
            "identity": identity,
            "dataset": dataset,
            "spaces": spaces,
            "buffer": {name: [x.shape, str(x.dtype)] for name, x in held(buffer, Tensor).items()},
            "args": as_json(asdict(args)),
            "flags": given_flags(asked or args),
        }
        self.eval_every = math.ceil(args.steps / 20) if args.eval_every is None else args.eval_every
        self.step = 0
        self.stride = 0  # the steps that the last call of `advance` added
        self.stopping = False
        self.evaluating = False
        self.timed_steps = 0
        self.timed_seconds = 0.0

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"another process is running in {self.folder}; wait, or change --run-dir") from None
            except OSError as error:
                raise UserError(f"cannot write to {self.folder}: {error.strerror}; change --run-dir") from error
            changes = self.compare()
            self.finished = (self.folder / "result.json").exists() and not changes
            if self.finished:
                self.step = self.args.steps
                say(f"folder: {self.folder} (this run is already finished)")
            else:
                self.logger = Logger(self.folder, self.restore(changes), self.config)
                stack.push(self.logger.close)
                doing = f"resuming at step {self.step:,}" if self.step else "starting"
                say(f"folder: {self.folder} ({doing})")
                self.bar = stack.enter_context(tqdm(total=self.args.steps, initial=self.step, disable=None))
                for number in STOP_SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self.on_signal))
            self.first_step = self.step
            self.clock = self.saved_at = time.perf_counter()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self.stack.__exit__(*failure)

    def compare(self) -> list[str]:
        """How this run differs from the one already in the folder."""
        ours = (*RUN_FILES, "metrics.jsonl", "events.out.tfevents.*")
        if not any(any(self.folder.glob(name)) for name in ours):
            return []
        if not (self.folder / "config.json").exists():
            raise UserError(f"{self.folder} has files that a run would overwrite, and no config.json; change --run-dir")
        config = read_json(self.folder / "config.json")
        self.config |= {key: config[key] for key in ("script", "id", "resumed_with_changes")}
        stored = as_json(stored_settings(config))
        for key, value in list(self.config["flags"].items()):
            if key not in config.get("flags", {}) and value == stored[key]:  # kept, and not given
                del self.config["flags"][key]
        new = self.config["identity"]
        old = {key: stored.get(key) for key in new} | config["identity"]
        changes = [f"{key}: {old[key]} -> {new.get(key)}" for key in old if old[key] != new.get(key)]
        if changes and not self.args.resume:
            remedy = "Change --run-dir, or add --resume to carry it on all the same."
            raise UserError(f"{self.folder} holds a different run ({'; '.join(changes)}).\n{remedy}")
        return changes

    def restore(self, changes: list[str]) -> int:
        """Go back to the checkpoint, if there is one. Returns the size that metrics.jsonl had then."""
        for slot in self.state.first_slots:
            if is_unsavable(slot.value):
                say(f"warning: `{slot.name}` cannot be saved, so a resumed run starts it afresh")
        state = {"step": 0, "stride": 0, "metrics_size": 0}
        if (self.folder / "checkpoint.pt").exists() or (self.folder / "result.json").exists():
            state = self.state.load(self.folder, to_train=True)
            set_random_state(state)
        elif self.args.init:
            warm_start(self.agent, Path(self.args.init).expanduser())
        self.step = state["step"]
        self.stride = state["stride"]
        if self.step > self.args.steps:
            raise UserError(f"{self.folder} is already at step {self.step}; raise --steps")
        if changes:  # what made the run so far stays beside it
            say(f"changed: {'; '.join(changes)} (weights, statistics and adaptive coefficients stay as saved)")
            self.config["resumed_with_changes"].append({"step": self.step, "changes": changes})
            prefix = f"before-change-{len(self.config['resumed_with_changes'])}"
            for name in RUN_FILES:
                if (self.folder / name).exists():
                    write(self.folder / f"{prefix}.{name}", (self.folder / name).read_bytes())
            (self.folder / "result.json").unlink(missing_ok=True)
        write(self.folder / "config.json", self.config)
        write(self.folder / "script.py", SCRIPT)
        return state["metrics_size"]

    def due(self, every: int) -> bool:
        return every > 0 and self.step % every < self.stride

    def evaluation_due(self) -> bool:
        return self.due(self.eval_every)

    def advance(self, metrics: Json, steps: int = 1) -> None:
        """Count steps. Reading a metric waits for the GPU, so that is done only when one is logged."""
        self.step += steps
        self.stride = steps
        if self.due(self.args.log_every) or self.evaluation_due() or self.step + steps > self.args.steps:
            self.logger.log(self.step, "train", metrics)
            if self.bar.disable and self.due(self.args.log_every):
                say(f"step {self.step:,} of {self.args.steps:,}")
        self.bar.update(steps)
        now = time.perf_counter()
        if self.step - steps >= self.first_step + 10:  # past the warm-up
            self.timed_steps += steps
            self.timed_seconds += now - self.clock
        self.clock = now
        if self.due(self.args.keep_every):
            snapshot = self.folder / "snapshots" / f"step-{self.step}"
            self.state.save(snapshot, {"step": self.step, "stride": steps, "metrics_size": 0})
            write(snapshot / "config.json", self.config)
            write(snapshot / "script.py", SCRIPT)
        if self.stopping or now - self.saved_at > CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        size = self.logger.path.stat().st_size
        self.state.save(self.folder, {"step": self.step, "stride": self.stride, "metrics_size": size})
        self.clock = self.saved_at = time.perf_counter()
        if self.stopping:
            stop()

    def on_signal(self, *_: Any) -> None:
        self.stopping = True
        if self.evaluating:  # the checkpoint is fresh, and the next start repeats the evaluation
            stop()

    def play(self, play: Callable[[], Json]) -> Json:
        """Without dropout, and without using up training's random numbers."""
        modes = {module: module.training for module in self.agent.modules()}
        before = random_state()
        self.agent.eval()
        result = play()
        set_random_state(before)
        for module, training in modes.items():
            module.training = training
        return result

    def evaluate(self, play: Callable[[], Json]) -> Json:
        self.save()
        self.evaluating = True
        if self.stopping:
            stop()
        result = self.play(play)
        self.evaluating = False
        self.clock = time.perf_counter()
        self.logger.log(self.step, "eval", {key: x for key, x in result.items() if not isinstance(x, str | list)})
        if self.step + self.stride <= self.args.steps:
            say(f"step {self.step:,}: {describe(result)}")
        return result

    def finish(self, play: Callable[[], Json]) -> None:
        path = self.folder / "result.json"
        if not self.finished:
            result = {key: self.config[key] for key in ("format", "script", "args", "dataset", "resumed_with_changes")}
            result |= {"env": self.args.env, "seed": self.args.seed, "steps": self.step}
            result |= self.evaluate(play)
            result["steps_per_second"] = self.timed_steps / self.timed_seconds if self.timed_steps else None
            found = (each for name in LIBRARIES for each in importlib.metadata.distributions(name=name))
            result["versions"] = {each.name: each.version for each in found}
            write(path, result)
            self.bar.close()
        result = read_json(path)
        if any(result["args"].get(key) != self.config["args"].get(key) for key in SCORING):
            self.state.load(self.folder, to_train=True)
            result |= self.play(play) | {"args": self.config["args"]}
            earlier = self.folder / f"result-{len(list(self.folder.glob('result-*.json'))) + 1}.json"
            write(earlier, path.read_bytes())
            write(self.folder / "config.json", self.config)
            write(path, result)
            say(f"evaluated again; the earlier result is kept as {earlier}")
        say(f"final: {describe(result)}")


def describe(result: Json) -> str:
    names = {"score": "score", "success_rate": "success rate", "return_mean": "return"}
    figures = [f"{name} {result[key]:.2f}" for key, name in names.items() if result[key] is not None]
    return f"{', '.join(figures)} over {len(result['returns'])} episodes"


def stop(*_: Any) -> NoReturn:
    os.write(2, b"\nstopped: the same command carries on\n")
    sys.exit(75)  # EX_TEMPFAIL, which tells a sweep to requeue the run


# ---- Evaluation ----


def evaluation_seed(args: Args, episode: int) -> int:
    return int(np.random.SeedSequence([args.seed, episode], spawn_key=[1]).generate_state(1)[0])


def cpu_copy(agent: Any) -> Any:
    """An agent to evaluate: it runs in any process, and nothing that it does reaches training."""
    copies: dict[int, Any] = {}
    for slot in walk(agent):
        if isinstance(slot.value, Tensor):
            copies[id(slot.value)] = slot.value.detach().to("cpu", copy=True)
        elif isinstance(slot.value, torch.device):
            copies[id(slot.value)] = torch.device("cpu")
        elif isinstance(slot.value, torch.optim.Optimizer | types.ModuleType) or is_unsavable(slot.value):
            copies[id(slot.value)] = slot.value  # these need not or cannot be copied
    return deepcopy(agent, copies).eval()


def in_parallel(play: Callable[[list[int]], list[Json]], seeds: list[int], policy: Any, args: Args) -> list[Json]:
    """Share the seeds out among forked processes, where the policy and the machine allow that."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    is_users_task = ":" in args.env  # which may talk to a simulator or a robot that there is one of
    workers = args.eval_workers or (1 if is_users_task else min(cores, 16))
    workers = min(workers, len(seeds)) if getattr(policy, "on_cpu", False) else 1
    shares = [share.tolist() for share in np.array_split(seeds, workers)]
    played: dict[int, list[Json]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(set_random_state, random_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # so that the sums are the same in any process
        with contextlib.ExitStack() as processes:
            pipes = [fork(play, share, processes) for share in shares if workers > 1]
            for k, pipe in enumerate(pipes):
                with contextlib.suppress(EOFError):
                    played[k] = pipe.recv()
        # A share whose process failed is played here, where any error is shown
        return [episode for k, share in enumerate(shares) for episode in played.get(k) or play(share)]


def fork(job: Callable[[Any], Any], argument: Any, stack: contextlib.ExitStack) -> Any:
    """Start a process that ends with the stack, or with this one. Returns the pipe to its answer."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def end_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    def work() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=end_with_parent, daemon=True).start()
        with contextlib.suppress(Exception):
            sender.send(job(argument))

    process = context.Process(target=work)
    process.start()
    sender.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return receiver


def summarize(episodes: list[Json]) -> Json:
    """The returns, and the mean of every figure that the episodes give."""
    result: Json = {"score": None, "success_rate": None}
    for key in episodes[0]:
        values = [episode[key] for episode in episodes if episode.get(key) is not None]
        result["return_mean" if key == "return" else key] = float(np.mean(values)) if values else None
    return result | {"returns": [float(episode["return"]) for episode in episodes]}


# ---- Speed ----

COMPILE_FROM = 30_000  # updates, which repay the minute that compiling takes


def accelerate(update: Callable[..., Json], agent: nn.Module, args: Args, updates: int) -> "Graphed":
    """`update`, as fast as the flags allow. The run is to call it about `updates` times."""
    compiled = updates >= COMPILE_FROM if args.compile is None else args.compile
    return Graphed(update, agent, args.cuda_graph, compiled, args.precision == "bfloat16")


def capture(update: Callable[[], Json]) -> tuple[Callable[[], None], Json]:
    """Record the kernels of one update without running them. Returns the replay, and the tensors
    that it fills."""
    gc.collect()  # an old graph that was freed during the capture would spoil it
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    before = generator.clone_state()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            metrics = update()
    except RuntimeError:
        generator.graphsafe_set_state(before)  # a failed capture leaves the generator unusable
        raise
    return graph.replay, metrics


class Graphed:
    """Calls `update`, compiled whole if asked. On a GPU, after a few real calls, it replays a CUDA
    graph of it. Each distinct argument, such as whether the actor steps, gets its own graph."""

    WARM_UP = 3

    def __init__(
        self,
        update: Callable[..., Json],
        agent: nn.Module,
        enabled: bool,
        compiled: bool = False,
        bfloat16: bool = False,
    ) -> None:
        self.update = update
        self.agent = agent
        self.device = next(agent.parameters()).device.type
        self.enabled = enabled and self.device == "cuda"
        self.bfloat16 = bfloat16
        self.compiled: Any = None
        if compiled:
            torch._dynamo.config.trace_autograd_ops = True
            torch._dynamo.config.side_effect_replay_policy = "error"  # so a Python counter fails at once
            options: Json = {"compile_threads": 1, "size_asserts": False}
            options["deterministic"] = True  # no kernel is chosen by its timing
            self.compiled = torch.compile(self.eager, fullgraph=True, dynamic=False, options=options)
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, tuple[Callable[[], None], Json]] = {}
        self.watched: list[tuple[Slot, int]] = []
        self.obstacle: str | None = None  # what keeps the update off the fast path

    def __call__(self, *variant: Any) -> Json:
        self.calls[variant] += 1
        if self.obstacle is None:
            self.watch(again=self.calls[variant] <= self.WARM_UP)
        if self.enabled and self.calls[variant] > self.WARM_UP and variant not in self.graphs:
            try:
                self.graphs[variant] = capture(lambda: self.step(variant))
            except RuntimeError as error:
                self.enabled = False
                self.slow_down(f"graph capture failed ({first_line(error.__context__ or error)})")
        if self.enabled and variant in self.graphs:
            replay, metrics = self.graphs[variant]
            replay()
            return metrics
        return self.step(variant)

    def step(self, variant: tuple) -> Json:
        if self.compiled:
            if self.calls.total() == 1:
                say("compiling the update, which takes about a minute the first time")
            try:
                return self.compiled(variant)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.compiled = None
                say(f"note: the update cannot be compiled, so it runs eagerly: {first_line(error)}")
        return self.eager(variant)

    def eager(self, variant: tuple) -> Json:
        # Without autocast's cache, which would go on serving weights from before a step
        with torch.autocast(self.device, torch.bfloat16, self.bfloat16, cache_enabled=False):
            metrics = self.update(*variant)
        return {key: x.detach() if isinstance(x, Tensor) else x for key, x in metrics.items()}

    def watch(self, again: bool) -> None:
        """A compiled or recorded update has Python's values frozen into it, so none may change."""
        for (name, holder, key, value), size in self.watched:
            if holder[key] is not value or (size >= 0 and len(value) != size):
                return self.slow_down(f"`{name}` changes in Python")
        if again:
            growing = (list, dict, set, deque)
            self.watched = [(x, len(x.value) if isinstance(x.value, growing) else -1) for x in walk(self.agent)]

    def slow_down(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.enabled = False
        self.compiled = None
        say(f"note: {obstacle}, so updates run eagerly, without the speed of --compile or CUDA graphs")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        args = tyro.cli(Args, description=__doc__)
    except SystemExit as refusal:
        with contextlib.suppress(ImportError):  # a script runs without the project, too
            from onefile_rl.tools._scripts.their_flags import translate

            if refusal.code:
                sys.stderr.write(translate(sys.argv[1:], [field.name for field in fields(Args)]))
        raise
    try:
        train(args)
    except (UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
