"""QC-FQL: Flow Q-Learning on chunks of actions (Li et al., arXiv 2507.07969).

FQL whose action is h consecutive actions, played one after another without looking. The critics value the whole chunk,
so one backup carries a reward h steps, without the bias of an n-step return:

    y = Σ γⁱ rᵢ + γʰ (1 - d) Q̄(s', π(s', ε))          s' follows the chunk's last action

Parent: fql.py, which is the case h = 1. On a new task, tune --alpha first.

    python offline/qc_fql.py --env cube-double-play-singletask-v0 --seed 0
"""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

# A flag's type carries its range, which is checked before training.
Count = Annotated[int, "[1, inf)"]
Positive = Annotated[float, "(0, inf)"]
Weight = Annotated[float, "[0, inf)"]
Fraction = Annotated[float, "[0, 1]"]
Episodes = Annotated[int, "[1, 100000]"]
Switch = tyro.conf.DisallowNone[bool | None]  # None gives way to a preset
Metrics = dict[str, Tensor]


class Usual(float):
    """A default that gives way to a benchmark's preset. A value that you pass never does."""


class UsualCount(int):
    """The same, for a whole number."""


@dataclass
class Args:
    chunk_length: Count = 5  # h: actions in a chunk
    alpha: Weight = Usual(10.0)  # α: the higher, the closer the actor stays to the flow
    normalize_q: Switch = None  # divide the actor's Q term by E|Q|, which frees α of Q's scale
    min_target: Switch = None  # bootstrap from the smaller target critic, not from their mean
    flow_steps: Count = 10  # Euler steps from noise to action
    discount: Fraction = Usual(0.99)  # γ
    sparse_reward: Switch = None  # every reward but 0 becomes -1, before its scale
    reward_scale: Positive = Usual(1.0)  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = Usual(0.0)  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor and the flow
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    actor_layers: Count = 4  # hidden layers in the actor and in the flow
    critic_layers: Count = 4  # hidden layers in each critic
    hidden_dim: Count = 512  # units in a hidden layer
    batch_size: Count = 256  # chunks in an update

    env: str = "pen-human-v1"  # a benchmark's or Minari's name; with --dataset, any task
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = UsualCount(1_000_000)  # updates
    seed: Annotated[int, "[0, 4294967295]"] = 0  # of the weights, batches and evaluation episodes
    init: str | None = None  # start from the weights of this run folder
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Annotated[int, "[1, 1024]"] = 1  # CPU threads for PyTorch
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"  # of the hidden layers' products
    compile: tyro.conf.DisallowNone[bool | None] = None  # compile the update; None: in a long run
    cuda_graph: bool = True  # on a GPU, replay the whole update as one CUDA graph
    eval_every: Annotated[int | None, "[0, inf)"] = None  # steps; None: steps / 20, 0: never
    eval_episodes: Episodes = 10  # episodes in each of those evaluations
    final_eval_episodes: Episodes = UsualCount(50)  # episodes behind the final score
    eval_workers: Annotated[int | None, "[1, 256]"] = None  # processes that play them; None: auto
    log_every: Count = 1000  # steps between logged losses
    keep_every: Annotated[int, "[0, inf)"] = 0  # steps between snapshots that are kept; 0: none
    run_dir: str | None = None  # None: runs/<script>/<env>/seed<k>-<hash>
    resume: bool = False  # carry on a run although its settings, data or code have changed
    track: bool = False  # also log to Weights & Biases


MEAN_Q = dict(normalize_q=False, min_target=False)
MIN_Q = dict(normalize_q=False, min_target=True)
PRESETS: dict[str, dict[str, Any]] = {
    # Where nothing is published: the authors advise the normalised term, with α from 0.03 to 10
    "default": dict(alpha=1.0, normalize_q=True, min_target=False),
    "antmaze": dict(alpha=10.0, **MEAN_Q, reward_shift=-1.0, steps=500_000),
    "antmaze-large": dict(alpha=3.0, **MEAN_Q, reward_shift=-1.0, steps=500_000),
    "pen-human": dict(alpha=10_000.0, **MIN_Q, steps=500_000),
    "pen-cloned": dict(alpha=10_000.0, **MIN_Q, steps=500_000),
    "pen-expert": dict(alpha=3_000.0, **MIN_Q, steps=500_000),
    "door-human": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "door-cloned": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "door-expert": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "hammer-human": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "hammer-cloned": dict(alpha=10_000.0, **MIN_Q, steps=500_000),
    "hammer-expert": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "relocate-human": dict(alpha=10_000.0, **MIN_Q, steps=500_000),
    "relocate-cloned": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "relocate-expert": dict(alpha=30_000.0, **MIN_Q, steps=500_000),
    "ogbench-antmaze-large-navigate": dict(alpha=10.0, **MIN_Q),
    "ogbench-antmaze-giant-navigate": dict(alpha=10.0, **MIN_Q, discount=0.995),
    "ogbench-humanoidmaze-medium-navigate": dict(alpha=30.0, **MEAN_Q, discount=0.995),
    "ogbench-humanoidmaze-large-navigate": dict(alpha=30.0, **MEAN_Q, discount=0.995),
    "ogbench-antsoccer-arena-navigate": dict(alpha=10.0, **MEAN_Q, discount=0.995),
    "ogbench-cube-single-play": dict(alpha=300.0, **MEAN_Q),
    "ogbench-cube-double-play": dict(alpha=300.0, **MEAN_Q),
    "ogbench-scene-play": dict(alpha=300.0, **MEAN_Q),
    "ogbench-puzzle-3x3-play": dict(alpha=1_000.0, **MEAN_Q),
    "ogbench-puzzle-4x4-play": dict(alpha=1_000.0, **MEAN_Q),
    # These two are from Li et al., arXiv 2507.07969
    "ogbench-cube-triple-play": dict(alpha=300.0, **MEAN_Q),
    "ogbench-cube-quadruple-play": dict(alpha=300.0, **MEAN_Q),
}
PUBLISHED = {  # for chunks, in the paper's Table 4. The rows above are FQL's.
    "ogbench-cube-double-play": dict(alpha=300.0, **MEAN_Q),
    "ogbench-cube-triple-play": dict(alpha=100.0, **MEAN_Q),
    "ogbench-cube-quadruple-play": dict(alpha=100.0, **MEAN_Q),
    "ogbench-scene-play": dict(alpha=300.0, **MEAN_Q, sparse_reward=True),
    "ogbench-puzzle-3x3-play": dict(alpha=300.0, **MEAN_Q, sparse_reward=True),
}
PRESETS = {name: dict(sparse_reward=False) | row for name, row in (PRESETS | PUBLISHED).items()}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', a', d). Actions are in [-1, 1], and d is 1 on a true terminal.
    Where an episode has no next action, a' = a. A sample has h consecutive transitions, so its
    fields are shaped [batch, h, ...]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor
    terminal: Tensor
    episode_end: Tensor  # 1 on an episode's last transition, however it ended


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `data` is the whole dataset."""

    def __init__(self, args: Args, data: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = data.obs.shape[1]
        action_dim = args.chunk_length * data.action.shape[1]
        self.noise_dim = action_dim
        self.plan: list[Tensor] = []  # the actions that are left of the chunk being played
        actor_hidden = [args.hidden_dim] * args.actor_layers
        critic_hidden = [args.hidden_dim] * args.critic_layers
        self.flow = Flow(mlp(obs_dim + action_dim + 1, actor_hidden, action_dim))
        self.actor = OneStepActor(mlp(obs_dim + action_dim, actor_hidden, action_dim))
        q1 = mlp(obs_dim + action_dim, critic_hidden, 1, layer_norm=True)
        q2 = mlp(obs_dim + action_dim, critic_hidden, 1, layer_norm=True)
        self.critic = TwinCritic(q1, q2)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.flow_optimizer = adam(self.flow.parameters(), args.actor_lr)
        self.actor_optimizer = adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = adam(self.critic.parameters(), args.critic_lr)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors, change
    # them in place and never read one (.item(), `if tensor:`). tools/check.py says what is in the way.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        h = args.chunk_length
        s = batch.obs[:, 0]
        a = batch.action.flatten(1)
        r = (args.discount ** torch.arange(h, device=s.device) * batch.reward).sum(1)
        s2 = batch.next_obs[:, -1]
        d = batch.terminal.amax(1)

        # A sample may run on into the next episode. The mask m is 1 on the first episode's steps.
        earlier_ends = batch.episode_end.cumsum(1) - batch.episode_end
        m = (earlier_ends == 0).float()

        # Q: the value of following the one-step actor
        with torch.no_grad():
            a2 = self.actor(s2, torch.randn_like(a)).clamp(-1, 1)
            next_q = self.critic_target.min(s2, a2) if args.min_target else self.critic_target.mean(s2, a2)
            y = r + args.discount**h * (1 - d) * next_q
        q1, q2 = self.critic(s, a)
        critic_loss = 0.5 * (m[:, -1] * ((q1 - y).square() + (q2 - y).square())).mean()

        # v: the velocity along a straight line from noise to the data's action
        x0 = torch.randn_like(a)
        t = torch.rand_like(a[:, :1])
        velocity = self.flow(s, (1 - t) * x0 + t * a, t)
        flow_error = (velocity - (a - x0)).square().view_as(batch.action)
        flow_loss = (m[:, :, None] * flow_error).mean()

        # μ: climbs Q in one step, so no gradient has to pass back through the flow's many
        z = torch.randn_like(a)
        mu = self.actor(s, z)
        with torch.no_grad():
            flow_action = self.flow.integrate(s, z, args.flow_steps).clamp(-1, 1)
        distill_loss = F.mse_loss(mu, flow_action)
        actor_q = self.critic.mean(s, mu.clamp(-1, 1))
        actor_q_loss = -actor_q.mean()
        if args.normalize_q:
            actor_q_loss = actor_q_loss / actor_q.detach().abs().mean()
        one_step_loss = args.alpha * distill_loss + actor_q_loss

        # All of it sees the weights from before this update, the targets too. The actor's gradient
        # passes through the critics, so it steps before them.
        polyak(self.critic_target, self.critic, args.polyak)
        actor_grad = descend(self.actor_optimizer, one_step_loss)
        flow_grad = descend(self.flow_optimizer, flow_loss)
        critic_grad = descend(self.critic_optimizer, critic_loss)
        return {
            "critic_loss": critic_loss,
            "actor_loss": flow_loss + one_step_loss,  # the sum that the authors log
            "flow_loss": flow_loss,
            "distill_loss": distill_loss,
            "actor_q_loss": actor_q_loss,
            **spread("q", 0.5 * (q1 + q2)),
            **spread("actor_q", actor_q),
            "whole_chunks": m[:, -1].mean(),
            "clipped_actions": (mu.abs() > 1).float().mean(),
            "critic_grad_norm": critic_grad,
            "flow_grad_norm": flow_grad,
            "actor_grad_norm": actor_grad,
        }

    def reset(self) -> None:
        self.plan = []

    def act(self, obs: Tensor) -> Tensor:
        """The chunk's next action. Only the first of a chunk depends on `obs`."""
        if not self.plan:
            noise = torch.randn(len(obs), self.noise_dim, device=obs.device)
            self.plan = list(self.act_from(obs, noise).unbind(1))
        if len(self.plan[0]) != len(obs):
            raise UserError("a chunk for another number of episodes is being played; call reset() first")
        return self.plan.pop(0)

    def act_from(self, obs: Tensor, noise: Tensor) -> Tensor:
        """The chunk π(s, z), shaped [batch, h, action]. It draws nothing itself, so it can be exported."""
        return self.actor(obs, noise).clamp(-1, 1).unflatten(1, (self.args.chunk_length, -1))

    def example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """What `act_from` takes after the observation."""
        return {"noise": torch.randn(batch_size, self.noise_dim)}


def mlp(inputs: int, hidden: list[int], outputs: int, layer_norm: bool = False) -> nn.Sequential:
    """The authors' network. Its GELU and its LayerNorm's ε are Flax's, which differ from PyTorch's."""
    net = nn.Sequential()
    for width in hidden:
        net.extend([nn.Linear(inputs, width), nn.GELU(approximate="tanh")])
        if layer_norm:
            net.append(nn.LayerNorm(width, eps=1e-6))
        inputs = width
    net.append(LastLinear(inputs, outputs))
    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return net


class Flow(nn.Module):
    """The velocity v(s, x, t) of a point x that is noise at t = 0 and an action at t = 1."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, s: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return self.net(torch.cat([s, x, t], -1))

    def integrate(self, s: Tensor, x: Tensor, steps: int) -> Tensor:
        for i in range(steps):
            t = torch.full_like(x[:, :1], i / steps)
            x = x + self(s, x, t) / steps
        return x


class OneStepActor(nn.Module):
    """μ(s, z), which is not squashed."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, s: Tensor, z: Tensor) -> Tensor:
        return self.net(torch.cat([s, z], -1))


class TwinCritic(nn.Module):
    def __init__(self, q1: nn.Module, q2: nn.Module) -> None:
        super().__init__()
        self.q1 = q1
        self.q2 = q2

    def forward(self, s: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([s, a], -1)
        return self.q1(x).squeeze(-1), self.q2(x).squeeze(-1)

    def min(self, s: Tensor, a: Tensor) -> Tensor:
        return torch.minimum(*self(s, a))

    def mean(self, s: Tensor, a: Tensor) -> Tensor:
        q1, q2 = self(s, a)
        return 0.5 * (q1 + q2)


@dataclass
class Dataset:
    """The buffer. Whatever training changes in it, such as priorities, is checkpointed."""

    transitions: Batch  # in time order, one episode after another
    returns: np.ndarray  # of each episode; NaN if it is unfinished
    lengths: np.ndarray  # the number of transitions in each episode
    spaces: dict[str, Any]  # the task's sizes and bounds
    source: dict[str, Any]  # the data's name and checksum
    chunk_length: int

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        first = torch.randint(len(obs) - self.chunk_length + 1, (size, 1), device=obs.device)
        rows = first + torch.arange(self.chunk_length, device=obs.device)
        return Batch(*[column[rows] for column in self.transitions])


def load_dataset(args: Args, device: torch.device) -> Dataset:
    arrays, returns, lengths, spaces, source = read_dataset(args)
    if lengths.max() < args.chunk_length:
        raise UserError(f"the longest episode has {lengths.max()} transitions; lower --chunk-length to that or less")
    arrays["episode_end"] = np.zeros_like(arrays["terminal"])
    arrays["episode_end"][lengths.cumsum() - 1] = 1
    columns = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    columns["action"].clamp_(-1 + 1e-5, 1 - 1e-5)
    return Dataset(Batch(**columns), returns, lengths, spaces, source, args.chunk_length)


def training_reward(reward: Tensor, args: Args) -> Tensor:
    if args.sparse_reward:
        reward = torch.where(reward == 0, 0.0, -1.0)
    return args.reward_scale * reward + args.reward_shift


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
            score = normalized_score(env, total, info["success"])
            return {"return": total, "score": score, "success_rate": info["success"]}


def evaluate(policy: Any, args: Args, episodes: int) -> dict[str, Any]:
    """Each episode has a seed of its own, so any number of processes gives the same returns."""

    def play(seeds: list[int]) -> list[dict[str, Any]]:
        with contextlib.closing(make_env(args.env, args.dataset)) as env:
            return [play_episode(policy, env, args, seed) for seed in seeds]

    seeds = [evaluation_seed(args, k) for k in range(episodes)]
    return summarize(in_parallel(play, seeds, policy, args))


def load_policy(run_dir: str | Path) -> "AgentPolicy":
    """The saved policy, on the CPU. The checkpoint holds all that the agent took from the data."""
    args, spaces = load_settings(Path(run_dir))
    agent = Agent(args, blank_transitions(Path(run_dir)))
    load_checkpoint(Path(run_dir), agent)
    return as_policy(agent.eval(), spaces)


def train(args: Args) -> None:
    device = set_up(args)
    data = load_dataset(args, device)
    asked = args
    row = choose_preset(args.env, PRESETS) if args.preset == "auto" else args.preset
    args = apply_preset(asked, PRESETS, parent=None if row in PUBLISHED else "FQL")
    data.transitions.reward.copy_(training_reward(data.transitions.reward, args))
    with device:
        agent = Agent(args, data.transitions)
    update = accelerate(lambda: agent.update(data.sample(args.batch_size)), agent, args, args.steps)

    def score(episodes: int) -> dict[str, Any]:
        return evaluate(as_policy(cpu_copy(agent), data.spaces), args, episodes)

    with Run(args, agent, data.spaces, data.source, asked, buffer=data) as run:
        while run.step < args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())
        run.finish(lambda: score(args.final_eval_episodes))


# ==== Tasks and data, and the optimiser's helpers. The same in every offline script. ==============

import contextlib
import hashlib
import http.client
import importlib
import io
import math
import os
import re
import sys
import urllib.error
import urllib.request
import warnings
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import h5py
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

FAMILY = "offline"
Json = dict[str, Any]
Policy = Callable[[np.ndarray], np.ndarray]


class LastLinear(nn.Linear):
    """A last layer, which stays in float32: bfloat16 would round a Q of 500 to an even number."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class Dropout(nn.Dropout):
    """On a CPU, a random number for each unit takes longer than the layer's product. So in a compiled
    update each draw of 64 bits decides four units, which rounds p to a multiple of 2⁻¹⁶."""

    def forward(self, x: Tensor) -> Tensor:
        dropping = self.training and 0 < self.p < 1
        if x.is_cuda or not (dropping and torch.compiler.is_compiling()):
            return super().forward(x)
        if torch._inductor.config.fallback_random:  # the compiler was asked for eager's numbers
            return super().forward(x)
        draws = torch.randint(-(2**63), 2**63 - 1, (x.numel() // 4 + 1,), device=x.device)
        quarters = draws.view(torch.int16)[: x.numel()].view(x.shape)
        kept = quarters >= int(self.p * 2**16) - 2**15
        return x * kept / (1 - self.p)


def adam(parameters: Iterable[Tensor], lr: float | Tensor, **options: Any) -> torch.optim.Adam:
    """Adam that can be compiled and graphed. For that, a rate that changes must be a tensor."""
    weights = list(parameters)
    optimizer = torch.optim.Adam(weights, lr, fused=True, capturable=weights[0].is_cuda, **options)
    for weight in weights if not options.get("amsgrad") else ():  # the compiler cannot add these
        optimizer.state[weight] = {
            "step": torch.zeros((), device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return optimizer


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = math.inf) -> Tensor:
    """One gradient step on the optimiser's own weights. Returns the gradient's norm, unclipped."""
    groups = optimizer.param_groups
    weights = [(p, group) for group in groups for p in group["params"] if p.requires_grad]
    with torch.autocast(loss.device.type, enabled=False):
        grads = torch.autograd.grad(loss, [p for p, _ in weights], allow_unused=True)
    norm = torch.stack([grad.norm() for grad in grads if grad is not None]).norm()
    compiling = torch.compiler.is_compiling() and type(optimizer) is torch.optim.Adam
    for (weight, group), grad in zip(weights, grads, strict=True):
        if grad is not None and max_grad_norm < math.inf:
            grad = grad * (max_grad_norm / (norm + 1e-6)).clamp(max=1)
        if not compiling:
            weight.grad = None if grad is None else grad.contiguous()
        elif grad is not None:
            adam_step(weight, grad, optimizer.state[weight], group)
    if not compiling:
        optimizer.step()
    return norm


@torch.no_grad()
def adam_step(weight: Tensor, grad: Tensor, state: Json, group: Json) -> None:
    """PyTorch's Adam, written out so that the compiler can fuse it with the gradient."""
    assert not (group["amsgrad"] or group["maximize"])
    beta1, beta2 = group["betas"]
    if group["decoupled_weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    elif group["weight_decay"]:
        grad = grad + group["weight_decay"] * weight
    step = state["step"].add_(1)
    mean = state["exp_avg"].lerp_(grad, 1 - beta1) / (1 - beta1**step)
    square = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2) / (1 - beta2**step)
    weight.sub_(group["lr"] * mean / (square.sqrt() + group["eps"]))


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


def cosine_decay(progress: Tensor) -> Tensor:
    return 0.5 * (1 + torch.cos(math.pi * progress))


def spread(name: str, x: Tensor) -> dict[str, Tensor]:
    """A quantity's mean and range, as metrics."""
    return {name: x.mean(), f"{name}_min": x.min(), f"{name}_max": x.max()}


# ---- Tasks ----

D4RL_TASKS = {  # Gymnasium id, horizon, and the returns that score 0 and 100
    "pen": ("AdroitHandPen-v1", 100, 96.262799, 3076.8331017826877),
    "door": ("AdroitHandDoor-v1", 200, -56.512833, 2880.5693087298737),
    "hammer": ("AdroitHandHammer-v1", 200, -274.856578, 12794.134825156867),
    "relocate": ("AdroitHandRelocate-v1", 200, -6.425911, 4233.877797728884),
    "hopper": ("Hopper-v4", 1000, -20.272305, 3234.3),
    "walker2d": ("Walker2d-v4", 1000, 1.629008, 4592.3),
    "halfcheetah": ("HalfCheetah-v4", 1000, -280.178953, 12135.0),
}
ADROIT = ("pen", "door", "hammer", "relocate")
D4RL_FILES = {
    f"{task}-{kind}-v1": f"hand_dapg_v1/{task}-{kind}-v1.hdf5"
    for task in ADROIT
    for kind in ("human", "cloned", "expert")
} | {
    f"{task}-{kind}-v2": f"gym_mujoco_v2/{task}_{kind.replace('-', '_')}-v2.hdf5"
    for task in ("hopper", "walker2d", "halfcheetah")
    for kind in ("random", "medium", "expert", "medium-replay", "medium-expert", "full-replay")
}
# The benchmarks that onefile_rl.tasks brings
FURTHER_TASKS = re.compile(r"(antmaze|ant|maze2d|kitchen)-|D4RL/(pointmaze|antmaze|kitchen)/|.*-singletask-")


class D4RLAdroit(gym.Wrapper):
    """D4RL's rules: a dropped pen ends the episode, and the hand's distance from the object costs
    0.1, where the -v1 tasks pay 0.1 for it."""

    def __init__(self, env: gym.Env, task: str) -> None:
        super().__init__(env)
        self.task = task

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Json]:
        obs, reward, _, truncated, info = self.env.step(action)
        reach = {"pen": 0.0, "door": obs[35:38], "hammer": obs[33:36] - obs[36:39], "relocate": obs[30:33]}
        dropped = self.task == "pen" and bool(obs[26] < 0.075)
        return obs, float(reward) - 0.2 * float(np.linalg.norm(reach[self.task])), dropped, truncated, info


class Uniform(gym.Wrapper):
    """Whatever Gymnasium allows a task to return, as one kind of thing: an observation that is ours
    to keep, a finite float for a reward, and `success` for the episode so far."""

    def reset(self, **options: Any) -> tuple[np.ndarray, Json]:
        self.steps_at_goal = 0
        obs, info = self.env.reset(**options)
        return np.array(obs, ndmin=1), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Json]:
        obs, reward, terminated, truncated, info = self.env.step(np.array(action))
        obs = np.array(obs, ndmin=1)
        reward = float(np.asarray(reward).item())
        if not math.isfinite(reward + obs.sum(dtype=float)):
            raise UserError(f"{self.metadata['name']} returned NaN or infinity")
        success = info.get("success", info.get("is_success"))
        if self.metadata["name"].startswith("AdroitHand"):  # D4RL counts the steps at the goal
            self.steps_at_goal += bool(success)
            success = self.steps_at_goal > (20 if "Pen" in self.metadata["name"] else 25)
        return obs, reward, bool(terminated), bool(truncated), {**info, "success": success}


def restore_inertia(model: Any, total_mass: float | None) -> None:
    """D4RL was recorded in a MuJoCo that weighed a capsule (radius r, half-length h) as a cylinder
    of length 2h + r."""
    import mujoco
    from gymnasium_robotics.utils.rotations import quat2mat

    for body in range(1, model.nbody):
        geoms = model.geom_bodyid == body
        r = model.geom_size[geoms, :1]
        length = 2 * model.geom_size[geoms, 1:2] + r
        mass = 1000 * np.pi * r**2 * length
        model.body_mass[body] = mass.sum()
        model.body_ipos[body] = (mass * model.geom_pos[geoms]).sum(0) / mass.sum()
        frame = quat2mat(model.body_iquat[body])  # geoms share it, so the tensor is rotated into it
        axis = quat2mat(model.geom_quat[geoms])[:, :, 2] @ frame
        arm = (model.geom_pos[geoms] - model.body_ipos[body]) @ frame
        own = (3 * r**2 + length**2) / 12 * (1 - axis**2) + r**2 / 2 * axis**2
        model.body_inertia[body] = (mass * (own + (arm**2).sum(1, keepdims=True) - arm**2)).sum(0)
    if total_mass:
        mujoco.mj_setTotalmass(model, total_mass)
    mujoco.mj_setConst(model, mujoco.MjData(model))


def d4rl_task(name: str) -> str | None:
    return name.split("-")[0] if name in D4RL_FILES or name in D4RL_TASKS else None


def is_minari(name: str) -> bool:
    store = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    return ":" not in name and name not in gym.registry and ("/" in name or (store / name).is_dir())


def make_env(name: str, dataset: str | None = None, **options: Any) -> gym.Env:
    """The evaluation environment. Its metadata has `reference`: the returns that score 0 and 100."""
    with blame(f"cannot make --env {name}"):
        env, reference = build_env(name, dataset, options)
        if not isinstance(env.action_space, gym.spaces.Box):
            kind = type(env.action_space).__name__
            raise UserError(f"{name} has a {kind} action space; choose a continuous (Box) task")
        nested = None if isinstance(env.observation_space, gym.spaces.Box) else env.observation_space
        if nested is not None:
            env = gym.wrappers.FlattenObservation(env)
    if not env.spec.max_episode_steps:  # or an evaluation might never end
        env = gym.wrappers.TimeLimit(env, 10_000)
    notes = {"name": env.spec.id, "nested": nested, "reference": [float(x) for x in reference]}
    env = Uniform(env)
    env.metadata = env.metadata | notes
    return env


def build_env(name: str, dataset: str | None, options: Json) -> tuple[Any, list[float]]:
    with contextlib.redirect_stderr(io.StringIO()):  # its notice is about what D4RLAdroit corrects
        import gymnasium_robotics  # noqa: F401
    warnings.filterwarnings("ignore", ".*is out of date")
    env: Any
    if task := d4rl_task(name):
        gym_id, horizon, *reference = D4RL_TASKS[task]
        env = gym.make(gym_id, max_episode_steps=horizon, **options)
        if task in ADROIT:
            return D4RLAdroit(env, task), reference
        restore_inertia(env.unwrapped.model, total_mass=14.0 if task == "halfcheetah" else None)
        return env, reference
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # where the module of a user's own task will be
    if ":" in name:
        importlib.import_module(name.partition(":")[0])  # Gymnasium would reword its errors
        env = gym.make(name, disable_env_checker=True, **options)
    elif FURTHER_TASKS.match(name):
        try:
            from onefile_rl import tasks
        except ImportError:
            raise UserError(f"{name} needs onefile_rl.tasks: run `pip install .` in a clone of onefile-rl") from None
        try:
            env = tasks.make(name, dataset, **options)
        except (ValueError, OSError, ImportError) as error:
            raise UserError(str(error)) from error
    elif is_minari(name):
        return minari_env(find_minari(dataset) or fetch_minari(name), options)
    else:
        try:
            env = gym.make(name, disable_env_checker=True, **options)
        except gym.error.Error as error:
            hint = nearest(name, [*D4RL_FILES, *D4RL_TASKS, *gym.registry])
            raise UserError(f"cannot make --env {name}.{hint or f' {error}'}") from error
    return env, [extra(env, "ref_min_score", math.nan), extra(env, "ref_max_score", math.nan)]


def extra(env: gym.Env, name: str, default: Any = None) -> Any:
    """Something that a benchmark offers beyond Gymnasium's interface, as D4RL's tasks did."""
    value = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return default if value is None else value


def normalized_score(env: gym.Env, total: float, success: float | None) -> float | None:
    """The benchmark's own score for an episode, from 0 to about 100."""
    if extra(env, "scored_by_success"):
        return 100 * float(success or 0)
    low, high = env.metadata["reference"]
    return 100 * (total - low) / (high - low) if high > low else None


def short_name(env: str) -> str:
    """pen-human for both pen-human-v1 and D4RL/pen/human-v2, and pen for AdroitHandPen-v1. OGBench's
    names get `ogbench-` in front, since its antmaze is not D4RL's."""
    name = re.sub(r"^(d4rl/|mujoco/|adroithand)|-v\d+$", "", env.lower()).replace("/", "-")
    return f"ogbench-{name}" if "-singletask" in name else name


def choose_preset(env: str, presets: Iterable[str]) -> str:
    """The most specific: antmaze-large-play, or else antmaze-large, antmaze, and last `default`."""
    words = short_name(env).split("-")
    names = ["-".join(words[:k]) for k in range(len(words), 0, -1)]
    if words[0] in (*D4RL_TASKS, "ant"):
        names.append("adroit" if words[0] in ADROIT else "locomotion")
    return next((name for name in names if name in presets), "default")


def apply_preset(args: Args, presets: Json, auto: str | None = None, parent: str | None = None) -> Args:
    """Fill in each setting that no flag gave. `parent` names the method whose published settings the
    table borrows. config.json records the outcome."""
    name = args.preset if args.preset != "auto" else auto or choose_preset(args.env, presets)
    if name not in presets:
        raise UserError(f"--preset must be auto or one of {', '.join(presets)}, not {name}")
    chosen: Json = {"preset": name}
    for key, value in vars(args).items():
        if value is None or is_usual(value):
            chosen[key] = presets[name].get(key, as_json(value))
    filled = replace(args, **chosen)
    settings = ", ".join(f"{key} {getattr(filled, key)}" for key in presets[name])
    if settings:
        say(f"preset: {name}{f', chosen for {args.env}' if args.preset == 'auto' else ''} ({settings})")
    if FURTHER_TASKS.match(args.env) and (parent or name == "default"):
        taken = "its defaults" if name == "default" else f"{parent}'s"
        say(f"note: this method has no published settings for {args.env}, so it takes {taken}")
    return filled


# ---- Finding data ----

D4RL_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
DOWNLOAD_TIMEOUT = 30  # seconds of silence from the server
# How each official file's SHA-256 begins, in the order of D4RL_FILES (from TensorFlow Datasets)
CHECKSUMS = """
    209e345b2150b6 6d1a982cee1950 3791b8ca6a8020 f9691288c3ddf2 1f6a60ecc4d2a2 66df4cd4e0a1e0
    3e42f3f49b5c92 e48d75b159bdd7 1c069a0f6e4852 8820800fd73315 8baf2b7f0a7e44 ab13714637424e
    63103ef7059db4 5bdf1bc4a713c8 01aa219a5f8eea e121c5f7c9857a 9d51ad87f8c905 56baf95963c51c
    4e863bb6090cf4 cf00f43add04c1 2985dc3d436a8b e75de96a4f77ac 6b8d7f868c45bb f2720f9d27b2ac
    25407aef85b5d1 41324e8487a955 d9fe53bb994eb1 48d494a4770c11 015db75dae5bbe 27fdf7ea86e5a2
"""


def is_official(name: str, sha256: str) -> bool:
    return sha256.startswith(CHECKSUMS.split()[list(D4RL_FILES).index(name)])


def checksum(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def fetch_d4rl(name: str) -> Path:
    """The file in D4RL's own cache, where a download arrives only when it is whole."""
    host = (os.environ.get("D4RL_URL") or D4RL_URL).rstrip("/")
    url = f"{host}/{D4RL_FILES[name]}"
    path = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets", Path(url).name).expanduser()
    if path.exists():
        return path
    try:
        with atomic(path) as part:
            try:
                download(url, part)
            except urllib.error.HTTPError:  # somebody's mirror, without D4RL's folders?
                download(f"{host}/{path.name}", part)
                if not is_official(name, checksum([part])):
                    raise OSError("the mirror's file has the wrong checksum") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"cannot download {url}: {error}\nPut the file at {path}, or set D4RL_URL.") from error
    return path


def download(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response, path.open("wb") as file:
        say(f"downloading {url}")
        with tqdm(total=response.length, unit="B", unit_scale=True, disable=None) as bar:
            while chunk := response.read(1 << 20):
                bar.update(file.write(chunk))
    if response.length or not h5py.is_hdf5(path):
        raise OSError("it was cut short" if response.length else "the reply is not an HDF5 file")
    h5py.File(path, locking=False).close()  # HDF5 knows its own length, even if the server did not say


def fetch_minari(name: str) -> Path:
    import minari

    folder = minari.storage.get_dataset_path(name) / "data"
    if not ((folder / "metadata.json").exists() and len(list(folder.iterdir())) > 1):
        try:
            minari.download_dataset(name, force_download=True)
        except Exception as error:
            advice = f"Put the dataset at {folder.parent}.{nearest(name, minari.list_local_datasets())}"
            raise UserError(f"cannot download {name}: {first_line(error)}\n{advice}") from error
    return folder


def find_minari(dataset: str | None) -> Path | None:
    """The data folder, given a Minari dataset's folder, its data folder or its main file."""
    path = Path(dataset or os.devnull).expanduser()
    folders = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").exists()), None)


def find_dataset(args: Args) -> Path:
    if args.dataset:
        path = Path(args.dataset).expanduser()
        in_folder = path / Path(D4RL_FILES.get(args.env, "?")).name
        return find_minari(args.dataset) or (in_folder if in_folder.exists() else path)
    if args.env in D4RL_FILES:
        return fetch_d4rl(args.env)
    if is_minari(args.env):
        return fetch_minari(args.env)
    raise UserError(f"--env {args.env} names no data: add --dataset FILE, or use a name such as pen-human-v1")


def minari_env(folder: Path, options: Json) -> tuple[Any, list[float]]:
    import minari

    source = minari.MinariDataset(folder)
    if source.env_spec is None:
        raise UserError(f"{folder} does not record its environment; give that as --env, and this as --dataset")
    spec = source._eval_env_spec or source.env_spec
    for wrapper in source.env_spec.additional_wrappers:
        if wrapper.name in ("NormalizeObservation", "NormalizeReward"):
            raise UserError(f"{folder} was recorded under {wrapper.name}, whose statistics are lost; record it without")
    onlookers = ("Monitor", "RecordVideo")  # the first cannot be rebuilt, and the second writes files
    spec.additional_wrappers = tuple(each for each in spec.additional_wrappers if each.name not in onlookers)
    reference = [source.storage.metadata.get(key, math.nan) for key in ("ref_min_score", "ref_max_score")]
    return source.recover_environment(eval_env=True, **options), reference


def flatten_minari(folder: Path, env: Any) -> dict[str, np.ndarray]:
    """A Minari dataset in D4RL's layout."""
    import minari

    if not (folder / "metadata.json").exists():
        raise ValueError("it is a folder, but no Minari dataset; name a file in it, or see tools/convert.py")
    dataset: Any = minari.MinariDataset(folder)
    theirs, ours = dataset.action_space, env.action_space
    if theirs.shape != ours.shape or not np.allclose([theirs.low, theirs.high], [ours.low, ours.high]):
        raise ValueError(f"its actions are in {theirs} and the task's in {ours}; check --env")
    size = gym.spaces.flatdim(env.observation_space)
    if gym.spaces.flatdim(dataset.observation_space) != size:
        raise ValueError(f"its observations are not the task's {size} numbers; give --env a task that has the same")
    check_memory(24 * dataset.total_steps * size, "use fewer rows")
    space = env.metadata["nested"] or dataset.observation_space  # in the task's order of keys
    episodes = []
    for episode in dataset:
        obs = flatten_rows(space, episode.observations)
        timeouts = np.append(episode.truncations[:-1], True)
        episodes.append((obs[:-1], obs[1:], episode.actions, episode.rewards, episode.terminations, timeouts))
    keys = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
    return {key: np.concatenate(column) for key, column in zip(keys, zip(*episodes, strict=True), strict=False)}


def flatten_rows(space: Any, rows: Any) -> np.ndarray:
    """Each row as Gymnasium would flatten it."""
    if isinstance(space, gym.spaces.Dict):
        return np.hstack([flatten_rows(part, rows[key]) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return np.hstack([flatten_rows(part, rows[k]) for k, part in enumerate(space)])
    if isinstance(space, gym.spaces.Box):
        return np.reshape(rows, (len(rows), -1))
    return np.array([gym.spaces.flatten(space, row) for row in rows])


# ---- Reading data ----

SPELLINGS = {"terminations": "terminals", "truncations": "timeouts"}  # Gymnasium's, and D4RL's
CONVERT = "`python tools/convert.py FILE` describes a file, and converts other layouts"


class Recording(NamedTuple):
    columns: dict[str, np.ndarray]  # transitions in time order, by the names in Batch
    returns: np.ndarray  # of each episode; NaN if it is unfinished
    lengths: np.ndarray  # transitions from each episode
    spaces: Json  # what it takes to rebuild the policy without the data
    source: Json  # the data's name and SHA-256


def read_dataset(args: Args) -> Recording:
    """Try the task, then find, check and read its data."""
    if args.dataset and not Path(args.dataset).expanduser().exists():
        raise UserError(f"{args.dataset} does not exist; check --dataset")
    source: Json = {"name": Path(args.dataset).name if args.dataset else args.env}
    with make_env(args.env, args.dataset) as env, contextlib.ExitStack() as stack:
        stack.callback(set_random_state, random_state())  # a task may seed the global generators
        try_env(env, steps=1000 if ":" in args.env else 1)
        where: Any = args.dataset or args.env
        stack.enter_context(blame(f"cannot read {where}"))
        try:
            if get_dataset := extra(env, "get_dataset"):
                file = get_dataset(os.path.expanduser(args.dataset)) if args.dataset else get_dataset()
            else:
                where = find_dataset(args)
                file = open_arrays(where, env, stack)
            recording = read_transitions(file, env, source, whole=bool(get_dataset))
            source["sha256"] = data_checksum(where, file, recording)
            if "metadata/regenerated" in file:
                source["regenerated"] = True
        except (OSError, LookupError, ValueError, ImportError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot use {where}: {error}") from error
        if version := extra(env, "task_version"):
            source["task_version"] = version

    finished = recording.returns[~np.isnan(recording.returns)]
    mean = f"{finished.mean():.1f}" if len(finished) else "unknown"
    counts = f"{len(recording.returns):,} episodes, {recording.lengths.sum():,} transitions"
    say(f"dataset: {where} ({counts}, mean return {mean})")
    if find_minari(args.dataset) and not is_minari(args.env):
        say(f"warning: this Minari data is scored in {args.env}; give its id as --env for its own task and scores")
    if args.env in D4RL_FILES and not args.dataset and not is_official(args.env, source["sha256"]):
        say(f"warning: by its checksum, {where} is not the file that D4RL published")
    if d4rl_task(args.env) and sys.modules["mujoco"].mj_version() > 340:
        say("warning: contacts in this MuJoCo differ from D4RL's; scores need mujoco==3.4.0")
    return recording


def try_env(env: Any, steps: int) -> None:
    """So that a broken task fails now, and not at the first evaluation."""
    action = np.zeros_like(env.action_space.low).clip(env.action_space.low, env.action_space.high)
    with blame(f"{env.metadata['name']} does not follow Gymnasium's interface"):
        seen = [env.reset(seed=0)[0]]
        for _ in range(steps):
            obs, _, terminated, truncated, _ = env.step(action)
            seen.append(obs)
            if terminated or truncated:
                break
    for obs in seen:
        if obs.size != gym.spaces.flatdim(env.observation_space):
            shapes = f"{obs.shape}, where its space has {env.observation_space.shape}"
            raise UserError(f"{env.metadata['name']} gave an observation of shape {shapes}")


def open_arrays(path: Path, env: Any, stack: contextlib.ExitStack) -> Any:
    if path.is_dir():
        return flatten_minari(path, env)
    if h5py.is_hdf5(path):
        return stack.enter_context(h5py.File(path, locking=False))  # clusters often have no locks
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an HDF5 or .npz file, or it is cut short; replace it")
    check_memory(3 * sum(part.file_size for part in zipfile.ZipFile(path).infolist()), "use fewer rows")
    archive = stack.enter_context(np.load(path))
    used = (*SPELLINGS, *SPELLINGS.values(), "episode_terminals", "observations", "next_observations")
    return {key: archive[key] if key in (*used, "actions", "rewards") else None for key in archive}


def data_checksum(where: Any, file: Any, recording: Recording) -> str:
    if isinstance(where, Path) and where.is_dir():
        main = where / "main_data.hdf5"
        return checksum([main] if main.exists() else sorted(where.rglob("*.arrow")))
    if isinstance(where, Path):
        return checksum([where])
    if "metadata/sha256" in file:
        return str(file["metadata/sha256"])
    return hashlib.sha256(b"".join(hashlib.sha256(x.data).digest() for x in recording.columns.values())).hexdigest()


def named_arrays(file: Any, obs_dim: int, action_dim: int) -> Json:
    """The arrays that training needs, by D4RL's names, checked as far as their headers tell."""
    arrays = {key: file[key] for key in file}
    for theirs, ours in SPELLINGS.items():
        if theirs in arrays and not np.array_equal(arrays.setdefault(ours, arrays[theirs]), arrays[theirs]):
            raise ValueError(f"'{ours}' and '{theirs}' disagree; remove the wrong one")
    widths = {"observations": obs_dim, "actions": action_dim, "rewards": 1, "terminals": 1}
    optional = {"timeouts": 1, "episode_terminals": 1, "next_observations": obs_dim}
    widths |= {key: width for key, width in optional.items() if key in arrays}
    for key, width in widths.items():
        array: Any = arrays.get(key)
        if not getattr(array, "shape", None) or np.asarray(array[:1]).dtype.kind not in "biuf":
            raise ValueError(f"it has no array of numbers named '{key}', only {', '.join(list(file)[:10])}.\n{CONVERT}")
        rows = len(arrays["observations"])
        if len(array) != rows:
            raise ValueError(f"'{key}' has {len(array)} rows but 'observations' has {rows}; they must be equal")
        if not rows:
            raise ValueError("it has no transitions")
        if math.prod(array.shape[1:]) != width:
            found = math.prod(array.shape[1:])
            raise ValueError(f"'{key}' has {found} dimensions where the task needs {width}; check --env.\n{CONVERT}")
    check_memory(12 * rows * (obs_dim + action_dim + 4), "use fewer rows")
    return {key: arrays[key] for key in widths}


def read_array(arrays: Json, key: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.asarray(arrays[key], dtype=np.float32).reshape(len(arrays[key]), -1)
    if not np.isfinite(array).all():
        raise ValueError(f"'{key}' has NaN or infinity in row {np.isfinite(array).all(1).argmin()}; repair it")
    return array


def read_actions(arrays: Json, space: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Actions scaled to [-1, 1], and the bounds used: the data's own, where the task has none."""
    action = read_array(arrays, "actions")
    low = np.where(space.low.ravel() > -1e30, space.low.ravel(), action.min(0)).astype(np.float32)
    high = np.where(space.high.ravel() < 1e30, space.high.ravel(), action.max(0)).astype(np.float32)
    action = action - (high + low) / 2
    action /= np.where(high > low, (high - low) / 2, 1)
    if max(action.max(), -action.min()) > 1.5:
        row = np.abs(action).max(1).argmax()
        raise ValueError(f"'actions' is far outside the task's bounds in row {row}; check --env, or clip them")
    return action.clip(-1, 1, out=action), low.reshape(space.shape), high.reshape(space.shape)


def check_order(obs: np.ndarray, last: np.ndarray) -> None:
    """Without next observations, only smoothness can show that the rows are one trajectory."""
    episode = np.cumsum(last) - last
    obs = obs[:, obs.var(0) > 0]

    def change(lag: int) -> np.ndarray:
        steps = (obs[lag:] - obs[:-lag])[episode[lag:] == episode[:-lag]]
        return np.square(steps).mean(0) + 1e-30 if len(steps) > 30 else np.full(obs.shape[1], np.nan)

    # In a trajectory, two steps go further than one. Among environments in turn they need not,
    # and the row that is one turn later is far closer than the next.
    one_step = change(1)
    if obs.size and np.median(change(2) / one_step) < 1.25:
        for lag in range(2, 257):
            if np.median(change(lag) / one_step) < 0.5:
                raise ValueError(f"its rows seem to come from {lag} environments in turn.\n{CONVERT}")
    if obs.size and (one_step > obs.var(0)).all():
        lengths = np.diff(np.flatnonzero(last), prepend=-1)
        if np.bincount(lengths, minlength=3)[2:].max() < 2 + 0.3 * len(lengths):
            raise ValueError("its rows do not seem to be in time order; sort them, or add 'next_observations'")
        say("warning: neighbouring observations are unrelated. Are the rows in time order?")


def breaks(arrays: Json, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Where the next observation is not the next row's, by more than the file's rounding."""
    broken = np.append((next_obs[:-1] != obs[1:]).any(1), False)
    kinds = {arrays[key].dtype.itemsize for key in ("observations", "next_observations")}
    for rows in np.array_split(np.flatnonzero(broken), 100) if len(kinds) > 1 else ():
        rounding = 1e-3 if min(kinds) == 2 else 2e-7
        broken[rows] = ~np.isclose(next_obs[rows], obs[rows + 1], rounding, atol=1e-7).all(1)
    return broken


def split_episodes(arrays: Json, obs: np.ndarray, next_obs: np.ndarray | None, horizon: int) -> tuple[np.ndarray, ...]:
    """Three masks over the rows: terminal, last of a finished episode, last of any episode."""
    flags = {key: read_array(arrays, key)[:, 0] != 0 for key in arrays if key.endswith(("terminals", "timeouts"))}
    terminal = flags["terminals"]
    finished = flags.get("episode_terminals", terminal | flags.get("timeouts", False))
    last = finished.copy()
    if next_obs is None:
        check_order(obs[:20_000], last[:20_000])
    else:
        last |= breaks(arrays, obs, next_obs)
        if (last & ~finished).sum() > max(2, (~finished).sum() / 2):
            raise ValueError(f"its rows are not in time order: 'next_observations' is rarely the next row.\n{CONVERT}")
    if len(flags) == 1:  # time limits are not marked, so they have to be inferred
        if next_obs is None:
            say(f"warning: no 'timeouts' or 'next_observations', so episodes are cut every {horizon} steps")
        starts = np.r_[0, np.flatnonzero(last) + 1]
        for start, stop in zip(starts, [*starts[1:], len(last)], strict=True):
            if next_obs is None or stop - start == horizon:
                last[start + horizon - 1 : stop : horizon] = True
        stray = last & np.r_[True, last[:-1]] & ~terminal
        finished = last & ~stray
    last[-1] = True
    return terminal, finished, last


def read_transitions(file: Any, env: Any, source: Json, whole: bool) -> Recording:
    """The last row of an episode has no next action, so it is dropped unless it is terminal, or a
    benchmark gives its transitions `whole`."""
    arrays = named_arrays(file, gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space))
    obs = read_array(arrays, "observations")
    next_obs = read_array(arrays, "next_observations") if "next_observations" in arrays else None
    terminal, finished, last = split_episodes(arrays, obs, next_obs, env.spec.max_episode_steps)
    kept = terminal | ~last | (whole and next_obs is not None and "episode_terminals" in arrays)
    if kept.sum() < 2:
        raise ValueError("it has no transitions, or only one, once the last row of each cut episode is dropped")
    following = np.flatnonzero(kept) + ~last[kept]
    columns = {"next_obs": obs[following] if next_obs is None else next_obs[kept], "obs": obs[kept]}
    del obs, next_obs  # before the actions take memory too
    action, low, high = read_actions(arrays, env.action_space)
    reward = read_array(arrays, "rewards")[:, 0]
    columns |= {"action": action[kept], "next_action": action[following], "reward": reward[kept]}
    columns["terminal"] = terminal[kept].astype(np.float32)

    starts = np.r_[0, np.flatnonzero(last)[:-1] + 1]
    returns = np.where(finished[last], np.add.reduceat(reward, starts, dtype=np.float64), np.nan)
    lengths = np.add.reduceat(kept, starts, dtype=np.int64)
    real = finished[last] | (lengths > 0)  # a stray row is no episode
    spaces = {"obs_dim": columns["obs"].shape[1], "action_low": low.tolist(), "action_high": high.tolist()}
    return Recording(columns, returns[real], lengths[real], spaces, source)


# ---- Policies ----


class AgentPolicy:
    """A function from a batch of raw observations to actions in the task's own units."""

    def __init__(self, agent: Agent, spaces: Json) -> None:
        self.agent: Any = agent
        self.obs_dim = spaces["obs_dim"]
        self.low = np.array(spaces["action_low"], np.float32)
        self.high = np.array(spaces["action_high"], np.float32)
        self.device = next(agent.parameters()).device
        self.on_cpu = self.device.type == "cpu"

    def reset(self, *arguments: Any) -> None:
        """Tell the agent that an episode starts, if it has a `reset` to hear that."""
        if hasattr(self.agent, "reset"):
            self.agent.reset(*arguments)

    def to_task(self, action: np.ndarray) -> np.ndarray:
        action = action.reshape(-1, *self.low.shape)
        scaled = (self.high + self.low) / 2 + action * (self.high - self.low) / 2
        return scaled.clip(self.low, self.high)

    @torch.no_grad()
    def __call__(self, obs: np.ndarray) -> np.ndarray:
        s = torch.tensor(np.asarray(obs), dtype=torch.float32, device=self.device)
        return self.to_task(self.agent.act(s.reshape(-1, self.obs_dim)).cpu().numpy())


def as_policy(agent: Agent, spaces: Json) -> AgentPolicy:
    return AgentPolicy(agent, spaces)


def blank_transitions(folder: Path) -> Batch:
    """Zeros in the shapes of a run's data, to build its agent on."""
    config = read_json(folder / "config.json")
    obs = [2, config["spaces"]["obs_dim"]]
    action = [2, np.size(config["spaces"]["action_low"])]
    columns = []
    for k, name in enumerate(Batch._fields):
        usual = obs if name.endswith("obs") else action if name.endswith("action") else [2]
        (rows, *rest), dtype = config.get("buffer", {}).get(f"transitions.{k}", (usual, "torch.float32"))
        columns.append(torch.zeros(min(rows, 1000), *rest, dtype=getattr(torch, dtype.removeprefix("torch."))))
    return Batch(*columns)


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
