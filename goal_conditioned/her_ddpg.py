"""DDPG with Hindsight Experience Replay (Andrychowicz et al., arXiv 1707.01495).

An episode that missed its goal still shows how to reach the places where it went. So most replayed
steps get, for a goal g, something achieved later in the same episode, with the reward worked out again:

    critic   (Q(s,g,a) - clip(r + γ Q(s',g,π(s',g))))²
    actor    -Q(s,g,π(s,g))  +  mean π(s,g)²

The run ends by writing actor.pt, for her_actor.py.

    python goal_conditioned/her_ddpg.py --env FetchReach-v4 --steps 20000 --seed 0
"""

import contextlib
import copy
from dataclasses import dataclass, replace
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
Metrics = dict[str, Tensor]
Episode = dict[str, np.ndarray]  # the fields of Batch, and the goal `achieved` after each step


@dataclass
class Args:
    goal_strategy: Literal["future", "final", "episode", "none"] = "future"  # where a new goal is from
    relabel_fraction: Fraction = 0.8  # share of replayed steps that get a new goal
    discount: Annotated[float, "[0, 1)"] = 0.98  # γ
    clip_target: bool = True  # keep the critic's target within the returns that the rewards allow
    action_l2: Weight = 1.0  # weight of the penalty on large actions
    polyak: Fraction = 0.05  # how far the targets move in a cycle
    actor_lr: Positive = 1e-3  # Adam's rate for the actor
    critic_lr: Positive = 1e-3  # Adam's rate for the critic
    random_fraction: Fraction = 0.3  # share of exploring actions that are uniform
    noise: Weight = 0.2  # standard deviation of the noise on the others
    clip_raw: Positive = 200.0  # observations and goals are clipped to ± this
    clip_normalized: Positive = 5.0  # and to ± this once standardised
    std_floor: Positive = 0.01  # least standard deviation that they are divided by
    num_envs: Count = 4  # episodes in a cycle, which one copy of the task plays in turn
    updates_per_cycle: Count = 40  # updates after those episodes
    buffer_size: Count = 1_000_000  # steps in the replay buffer
    hidden_dim: Count = 256  # units in each of the three hidden layers
    batch_size: Count = 512  # steps in an update

    env: str = "FetchReach-v4"  # a Gymnasium-Robotics goal task, or your own as module:Name-v0
    steps: Count = 1_000_000  # environment steps; the run stops when no whole cycle would fit
    seed: Annotated[int, "[0, 4294967295]"] = 0  # of the weights, batches and evaluation episodes
    init: str | None = None  # start from the weights of this run folder
    device: str = "auto"  # auto, cpu, cuda or cuda:N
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


class Batch(NamedTuple):
    """Steps (s, g, a, r, s', d), with raw observations and goals. Actions are in [-1, 1], and d is
    1 on a termination."""

    obs: Any
    goal: Any
    action: Any
    reward: Any
    next_obs: Any
    terminal: Any


class Replay(nn.Module):
    """A ring of steps, which are numbered from the start of the run: step k is in row k % size.
    It stays on the CPU, where the task works out rewards."""

    def __init__(self, size: int, obs_dim: int, goal_dim: int, action_dim: int) -> None:
        super().__init__()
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

    def add(self, episode: Episode) -> None:
        numbers = int(self.count) + np.arange(len(episode["obs"]))
        rows = numbers % len(self.episode)
        for name, column in self.columns.items():
            column.numpy()[rows] = episode[name]
        self.episode.numpy()[rows] = numbers[0], numbers[-1]
        self.count.add_(len(rows))

    def read(self, name: str, numbers: np.ndarray) -> np.ndarray:
        return self.columns[name].numpy().take(numbers % len(self.episode), axis=0)

    def sample(self, size: int, args: Args, task: Any, rng: np.random.Generator) -> Batch:
        oldest = max(0, int(self.count) - len(self.episode))
        numbers = rng.integers(oldest, int(self.count), size)
        batch = Batch(*[self.read(name, numbers) for name in Batch._fields])
        chosen = np.flatnonzero(rng.random(size) < args.relabel_fraction)
        if args.goal_strategy == "none" or not len(chosen):
            return batch

        # Hindsight: the new goal is what a step from `earliest` to the episode's last achieved
        t = numbers[chosen]
        first, last = self.episode.numpy()[t % len(self.episode)].T
        earliest = {"future": t, "final": last, "episode": first.clip(min=oldest)}[args.goal_strategy]
        goal = self.read("achieved", rng.integers(earliest, last + 1))
        achieved = self.read("achieved", t)
        terminal = recompute(task, "compute_terminated", achieved, goal)

        # An end that the old goal does not explain, such as a crash, holds for any goal
        ended = np.flatnonzero(batch.terminal[chosen] == 1)
        explained = recompute(task, "compute_terminated", achieved[ended], batch.goal[chosen[ended]])
        terminal[ended[explained == 0]] = 1

        batch.goal[chosen] = goal
        batch.reward[chosen] = recompute(task, "compute_reward", achieved, goal)
        batch.terminal[chosen] = terminal
        return batch


class Actor(nn.Module):
    """Its state is what actor.pt holds: four layers, and the statistics of observations and goals."""

    def __init__(self, args: Args, obs_dim: int, goal_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.linear1 = nn.Linear(obs_dim + goal_dim, args.hidden_dim)
        self.linear2 = nn.Linear(args.hidden_dim, args.hidden_dim)
        self.linear3 = nn.Linear(args.hidden_dim, args.hidden_dim)
        self.linear4 = LastLinear(args.hidden_dim, action_dim)
        self.obs_mean = nn.Buffer(torch.zeros(obs_dim))
        self.obs_std = nn.Buffer(torch.ones(obs_dim))
        self.goal_mean = nn.Buffer(torch.zeros(goal_dim))
        self.goal_std = nn.Buffer(torch.ones(goal_dim))

    def inputs(self, obs: Tensor, goal: Tensor) -> Tensor:
        x = torch.cat([obs, goal], -1).clamp(-self.args.clip_raw, self.args.clip_raw)
        mean = torch.cat([self.obs_mean, self.goal_mean])
        std = torch.cat([self.obs_std, self.goal_std])
        return ((x - mean) / std).clamp(-self.args.clip_normalized, self.args.clip_normalized)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.linear1, self.linear2, self.linear3):
            x = layer(x).relu_()
        return self.linear4(x).tanh()


class Critic(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in (inputs, width, width))
        self.output = LastLinear(width, 1)

    def forward(self, x: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([x, action], -1)
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.output(x).squeeze(-1)


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: dict[str, Any]) -> None:
        super().__init__()
        self.args = args
        obs_dim = spaces["obs_dim"]
        goal_dim = spaces["goal_dim"]
        action_dim = int(np.size(spaces["action_low"]))
        self.actor = Actor(args, obs_dim, goal_dim, action_dim)
        self.critic = Critic(obs_dim + goal_dim + action_dim, args.hidden_dim)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = adam(self.critic.parameters(), args.critic_lr)
        self.replay = Replay(args.buffer_size, obs_dim, goal_dim, action_dim)
        self.obs_sums = nn.Buffer(torch.zeros(3, obs_dim, dtype=torch.float64))  # of 1, x and x²
        self.goal_sums = nn.Buffer(torch.zeros(3, goal_dim, dtype=torch.float64))
        self.least_reward = nn.Buffer(torch.tensor(0.0))
        self.most_reward = nn.Buffer(torch.tensor(0.0))

    def act(self, obs: Tensor, goal: Tensor) -> Tensor:
        return self.actor(self.actor.inputs(obs, goal))

    def remember(self, episode: Episode) -> None:
        self.replay.add(episode)
        goals = np.concatenate([episode["goal"], episode["achieved"]])  # hindsight replays both
        self.track(episode["obs"], self.obs_sums, self.actor.obs_mean, self.actor.obs_std)
        self.track(goals, self.goal_sums, self.actor.goal_mean, self.actor.goal_std)

    def track(self, rows: np.ndarray, sums: Tensor, mean: Tensor, std: Tensor) -> None:
        """Add rows to a running mean and standard deviation."""
        x = torch.from_numpy(rows).to(sums).clamp(-self.args.clip_raw, self.args.clip_raw)
        sums.add_(torch.stack([torch.ones_like(x), x, x * x]).sum(1))
        count, total, squares = sums
        variance = squares / count - (total / count) ** 2
        mean.copy_(total / count)
        std.copy_(variance.clamp(min=self.args.std_floor**2).sqrt())

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors, change
    # them in place and never read one (.item(), `if tensor:`). tools/check.py says what is in the way.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        a, r, d = batch.action, batch.reward, batch.terminal
        s = self.actor.inputs(batch.obs, batch.goal)
        s2 = self.actor.inputs(batch.next_obs, batch.goal)

        # Q: no return lies beyond what the lowest or the highest reward so far would add up to
        self.least_reward.clamp_(max=r.min())
        self.most_reward.clamp_(min=r.max())
        y = unclipped = r + args.discount * (1 - d) * self.critic_target(s2, self.actor_target(s2))
        if args.clip_target:
            y = y.clamp(self.least_reward / (1 - args.discount), self.most_reward / (1 - args.discount))
        q = self.critic(s, a)
        critic_loss = F.mse_loss(q, y)
        critic_grad = descend(self.critic_optimizer, critic_loss)

        # π: follows Q; the penalty keeps tanh from saturating
        pi = self.actor(s)
        actor_loss = -self.critic(s, pi).mean() + args.action_l2 * pi.square().mean()
        actor_grad = descend(self.actor_optimizer, actor_loss)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "target": y.mean(),
            "clipped_targets": (y != unclipped).float().mean(),
            **spread("q", q),
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }

    def move_targets(self) -> None:
        polyak(self.actor_target, self.actor, self.args.polyak)
        polyak(self.critic_target, self.critic, self.args.polyak)


class Explorer:
    """Plays whole episodes, so that none is in progress when a checkpoint is written."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.task = TrainingTask(args.env, relabels=args.goal_strategy != "none" and args.relabel_fraction > 0)
        self.spaces = self.task.spaces
        self.longest_cycle = args.num_envs * self.task.horizon

    def play(self, agent: Agent, rng: np.random.Generator) -> list[Episode]:
        policy = as_policy(agent, self.spaces)
        return [self.episode(policy, rng) for _ in range(self.args.num_envs)]

    def episode(self, policy: "AgentPolicy", rng: np.random.Generator) -> Episode:
        obs, _ = self.task.reset(seed=int(rng.integers(2**32)))
        policy.reset()
        steps = []
        while True:
            action = self.explore(policy.act([obs])[0], rng)
            next_obs, reward, terminated, truncated, _ = self.task.step(policy.to_task(action)[0])
            steps.append(
                {
                    "obs": obs["observation"].ravel(),
                    "goal": obs["desired_goal"].ravel(),
                    "action": action,
                    "reward": reward,
                    "next_obs": next_obs["observation"].ravel(),
                    "terminal": terminated,
                    "achieved": next_obs["achieved_goal"].ravel(),
                }
            )
            if terminated or truncated:
                return {name: np.array([step[name] for step in steps], np.float32) for name in steps[0]}
            obs = next_obs

    def explore(self, action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < self.args.random_fraction:
            return rng.uniform(-1, 1, action.shape)
        return (action + rng.normal(0, self.args.noise, action.shape)).clip(-1, 1)


def play_episode(policy: Any, env: gym.Env, args: Args, seed: int) -> dict[str, Any]:
    seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(np.array([obs]))[0])
        total += float(reward)
        if terminated or truncated:
            return {"return": total, "success_rate": info["success"]}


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
    agent = Agent(replace(args, buffer_size=1), spaces)  # loading gives the replay its real size
    load_checkpoint(Path(run_dir), agent)
    return as_policy(acting_copy(agent), spaces)


def train(args: Args) -> None:
    device = set_up(args)
    explorer = Explorer(args)
    with explorer.task as task:
        check_cycle(args, explorer.spaces, explorer.longest_cycle, device)
        with device:
            agent = Agent(args, explorer.spaces)
        updates = Updates(agent, args, args.steps // explorer.longest_cycle * args.updates_per_cycle)

        def score(episodes: int) -> dict[str, Any]:
            with task.making_room():
                return evaluate(as_policy(acting_copy(agent), explorer.spaces), args, episodes)

        with Run(args, agent, explorer.spaces) as run:
            if args.init and run.step == 0:  # or the first episode would replace the actor's statistics
                inherit(agent, ["obs_sums", "goal_sums"], Path(args.init))
            while run.step + explorer.longest_cycle <= args.steps:
                if run.evaluation_due():
                    run.evaluate(lambda: score(args.eval_episodes))
                rng = np.random.default_rng([args.seed, run.step])  # a resumed run draws the same
                episodes = explorer.play(agent, rng)
                for episode in episodes:
                    agent.remember(episode)
                samples = agent.replay.sample(args.updates_per_cycle * args.batch_size, args, task, rng)
                metrics = updates(samples)
                agent.move_targets()
                run.advance(metrics, sum(len(episode["obs"]) for episode in episodes))
            if not run.finished:
                export(agent.actor, run.folder / "actor.pt")
            run.finish(lambda: score(args.final_eval_episodes))


# ==== Tasks and data, and the optimiser's helpers. The same in every goal-conditioned script. =====

import contextlib
import importlib
import io
import itertools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

FAMILY = "goal_conditioned"
Json = dict[str, Any]
Policy = Callable[[np.ndarray], np.ndarray]


class LastLinear(nn.Linear):
    """A last layer, which stays in float32: bfloat16 would round a Q of 500 to an even number."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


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


class Updates:
    """Gives a cycle's samples to `agent.update` a batch at a time, through tensors that never move,
    as a CUDA graph needs. `total` is about how many updates the run will take."""

    def __init__(self, agent: Agent, args: Args, total: int = 0) -> None:
        self.device = next(agent.parameters()).device
        self.batch_size = args.batch_size
        self.batch: list[Tensor] = []
        self.update = accelerate(lambda: agent.update(Batch(*self.batch)), agent, args, total)

    def __call__(self, samples: Batch) -> Json:
        columns = [torch.from_numpy(column).to(self.device).split(self.batch_size) for column in samples]
        if not self.batch:
            self.batch = [torch.empty_like(column[0]) for column in columns]
        for batch in zip(*columns, strict=True):
            torch._foreach_copy_(self.batch, list(batch))
            metrics = self.update()
        return metrics


def check_cycle(args: Args, spaces: Json, longest_cycle: int, device: torch.device) -> None:
    """Refuse sizes that cannot work, before their memory is taken."""
    if args.steps < longest_cycle:
        raise UserError(f"--steps {args.steps} is less than a cycle of {longest_cycle} steps; raise it")
    weights = args.hidden_dim * (2 * args.hidden_dim + spaces["obs_dim"] + spaces["goal_dim"])
    networks = 80 * weights + 50 * args.hidden_dim * args.batch_size
    check_memory(networks, "lower --hidden-dim or --batch-size", device)
    row = 8 * (spaces["obs_dim"] + spaces["goal_dim"]) + 4 * int(np.size(spaces["action_low"])) + 24
    cycle = 3 * row * (args.updates_per_cycle * args.batch_size + longest_cycle)
    check_memory(cycle, "lower --batch-size, --updates-per-cycle or --num-envs")
    check_memory(cycle + 2.5 * row * args.buffer_size, "lower --buffer-size")  # a checkpoint copies it


def inherit(agent: nn.Module, names: list[str], folder: Path) -> None:
    """Take buffers from another run, where they fit."""
    saved = read_checkpoint(folder.expanduser())["agent"]
    for name in names:
        if name in saved and saved[name].shape == agent.get_buffer(name).shape:
            agent.get_buffer(name).copy_(saved[name])


# ---- Tasks ----

GOAL_KEYS = ("observation", "desired_goal", "achieved_goal")


class Uniform(gym.Wrapper):
    """Whatever Gymnasium allows a task to return, as one kind of thing: an observation that is ours
    to keep, a finite float for a reward, and `success`."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name = name
        self.compute_reward = goal_method(env, "compute_reward")
        self.compute_terminated = goal_method(env, "compute_terminated") or (lambda *_: False)

    def observe(self, obs: Json, reward: float = 0.0) -> Json:
        obs = {key: np.array(x) if key in GOAL_KEYS else deepcopy(x) for key, x in obs.items()}
        if not math.isfinite(reward + sum(obs[key].sum(dtype=float) for key in GOAL_KEYS)):
            raise UserError(f"{self.name} returned NaN or infinity")
        return obs

    def reset(self, **options: Any) -> tuple[Json, Json]:
        obs, info = self.env.reset(**options)
        return self.observe(obs), info

    def step(self, action: np.ndarray) -> tuple[Json, float, bool, bool, Json]:
        dtype: Any = self.action_space.dtype
        action = np.array(action, dtype if dtype.kind == "f" else np.float32)
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(reward).item())
        success = info.get("is_success", info.get("success"))
        info = {**info, "success": None if success is None else float(np.asarray(success).item())}
        return self.observe(obs, reward), reward, bool(terminated), bool(truncated), info


def goal_method(env: gym.Env, name: str) -> Any:
    """The outermost wrapper's, since that sees the rewards and goals that we see."""
    method = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return None if getattr(method, "__isabstractmethod__", False) else method


def make_env(name: str, **options: Any) -> Uniform:
    """A task with an observation, a desired and an achieved goal, and bounded continuous actions."""
    with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice on import
        import gymnasium_robotics  # noqa: F401
    warnings.filterwarnings("ignore", ".*is out of date")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # where the module of a user's own task will be
    with blame(f"cannot make --env {name}"):
        if ":" in name:
            importlib.import_module(name.partition(":")[0])  # Gymnasium would reword its errors
        try:
            env: Any = gym.make(name, disable_env_checker=True, **options)
        except gym.error.UnregisteredEnv as error:
            hint = nearest(name.rpartition(":")[2], gym.registry)
            raise UserError(f"cannot make --env {name}.{hint or f' {error}'}") from error
    if not env.spec.max_episode_steps:  # or an evaluation might never end
        env = gym.wrappers.TimeLimit(env, 10_000)
    if fault := unsuitable(env):
        env.close()
        raise UserError(f"{name} {fault}; choose a goal task such as FetchReach-v4")
    return Uniform(env, name)


def unsuitable(env: gym.Env) -> str | None:
    parts = env.observation_space.spaces if isinstance(env.observation_space, gym.spaces.Dict) else {}
    if any(key not in parts or parts[key].shape is None for key in GOAL_KEYS):
        return f"has no goal vectors: its observation must be a Dict of the arrays {', '.join(GOAL_KEYS)}"
    if parts["achieved_goal"].shape != parts["desired_goal"].shape:
        return "has achieved and desired goals of different shapes"
    if not goal_method(env, "compute_reward"):
        return "has no compute_reward"
    actions: Any = env.action_space
    continuous = isinstance(actions, gym.spaces.Box)
    if not continuous or np.abs([actions.low, actions.high]).max() > 1e30:
        return "does not have bounded, continuous actions"
    return None


# ---- Hindsight rewards ----

CHECKED_ROWS = 512  # of each batch, which are also worked out one by one


def as_goals(task: Any, rows: np.ndarray) -> np.ndarray:
    """A copy of flat rows, in the shape of the task's own goals, and whole numbers if those are."""
    if not hasattr(task, "observation_space"):
        return rows.copy()
    space = task.observation_space["achieved_goal"]
    goals = rows.reshape(-1, *space.shape)
    return goals.copy() if space.dtype.kind == "f" else np.rint(goals).astype(space.dtype)


def row_by_row(task: Any, method: str, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
    function = getattr(task, method)
    with blame(f"the task's {method} fails for a hindsight goal, which comes with an empty `info`"):
        pairs = zip(as_goals(task, achieved), as_goals(task, goal), strict=True)
        values = np.array([function(one, other, {}) for one, other in pairs], float).reshape(len(goal))
    if not np.isfinite(values).all():
        raise UserError(f"the task's {method} gives NaN or infinity, as it may for a goal that is exactly reached")
    return values


def recompute(task: Any, method: str, achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """The task's compute_reward or compute_terminated for each row. Many tasks mishandle a batch
    without an error, so its answer is taken only if it agrees with the rows one by one."""
    first = row_by_row(task, method, achieved[:CHECKED_ROWS], goal[:CHECKED_ROWS])
    if len(goal) <= CHECKED_ROWS:
        return first
    with contextlib.suppress(Exception):
        answer = getattr(task, method)(as_goals(task, achieved), as_goals(task, goal), {})
        values = np.array(answer, float).reshape(len(goal))
        if np.allclose(values[:CHECKED_ROWS], first, atol=1e-6) and np.isfinite(values).all():
            return values
    rest = row_by_row(task, method, achieved[CHECKED_ROWS:], goal[CHECKED_ROWS:])
    return np.concatenate([first, rest])


class TrainingTask(gym.Wrapper):
    """The copy that exploration plays in. It is tried before training, and if goals are to be
    relabelled, each step's reward and termination must be what hindsight would work out."""

    def __init__(self, name: str, relabels: bool) -> None:
        self.name = name
        self.relabels = relabels
        self.open()
        try:
            make_env(name).close()
            self.only_one = False
        except UserError:  # as with a simulator that holds a port or a licence
            self.only_one = True
        self.seen: set[tuple] = set()  # which pairs of (success, terminated) there have been
        task: Any = self.env
        self.horizon = task.spec.max_episode_steps
        self.spaces = {
            "obs_dim": math.prod(task.observation_space["observation"].shape),
            "goal_dim": math.prod(task.observation_space["desired_goal"].shape),
            "action_low": task.action_space.low.tolist(),
            "action_high": task.action_space.high.tolist(),
        }
        with contextlib.ExitStack() as on_failure, blame(f"{name} does not follow Gymnasium's interface"):
            on_failure.callback(self.close)
            self.try_out()
            on_failure.pop_all()

    def open(self) -> None:
        env = make_env(self.name)
        super().__init__(env)
        self.compute_reward = env.compute_reward
        self.compute_terminated = env.compute_terminated

    @contextlib.contextmanager
    def making_room(self) -> Iterator[None]:
        """For an evaluation's own copy, where there can be only one."""
        if self.only_one:
            self.close()
        yield
        if self.only_one:
            self.open()

    def try_out(self) -> None:
        """Random play, so that a broken task fails before a run folder is made."""
        rng = np.random.default_rng(0)
        spaces: Any = self.observation_space
        actions: Any = self.action_space
        rewards = []
        places = []
        self.reset(seed=0)
        for _ in range(100):
            obs, reward, terminated, truncated, _ = self.step(rng.uniform(actions.low, actions.high))
            for key in GOAL_KEYS:
                if obs[key].size != math.prod(spaces[key].shape):
                    raise ValueError(f"its {key} has shape {obs[key].shape}, and its space {spaces[key].shape}")
            rewards.append(reward)
            places.append(obs["achieved_goal"].ravel())
            if terminated or truncated:
                self.reset()
        if self.steps:
            self.audit()
        if self.relabels:  # a reward that reads the task's own goal would pass each audit
            if_reached = row_by_row(self, "compute_reward", np.array(places), np.array(places))
            self.reset()
            later = row_by_row(self, "compute_reward", np.array(places), np.array(places))
            if np.allclose(if_reached, rewards) or not np.allclose(if_reached, later):
                raise UserError(f"{self.name}'s compute_reward must go by the two goals that it is given, and no state")

    def reset(self, **options: Any) -> tuple[Json, Json]:
        obs, info = self.env.reset(**options)
        self.goal = obs["desired_goal"]
        self.steps: list[tuple] = []
        return obs, info

    def step(self, action: np.ndarray) -> tuple[Json, Any, bool, bool, Json]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.relabels:
            # An end away from the goal is a crash. So is one at the goal, in a task that can crash
            # and whose goal has been seen not to end it.
            self.seen.add((info["success"], terminated))
            crashed = terminated and (info["success"] == 0 or self.seen >= {(0, True), (1, False)})
            self.steps.append((obs["achieved_goal"], self.goal, obs["desired_goal"], reward, terminated, crashed))
            self.goal = obs["desired_goal"]
            if terminated or truncated:
                self.audit()
        return obs, reward, terminated, truncated, info

    def audit(self) -> None:
        """Compare the episode so far with what hindsight would work out for its own goals."""
        achieved, old, new, reward, terminated, crashed = map(np.array, zip(*self.steps, strict=True))
        goals = [x.reshape(len(x), -1) for x in (achieved, old, new)]
        self.expect("compute_reward", "a reward", reward, *goals)
        self.expect("compute_terminated", "a termination flag", terminated[~crashed], *[x[~crashed] for x in goals])

    def expect(self, method: str, what: str, paid: np.ndarray, achieved: np.ndarray, *goals: np.ndarray) -> None:
        """A task that moves its goal may pay for the old one or the new. At a threshold, rounding
        may fall on either side, so a little nearer and a little further are tried too."""
        agrees = np.zeros(len(paid), bool)
        answers = []
        for nudge, goal in itertools.product((0, 1e-3, -1e-3), goals):
            moved = achieved + nudge * (goal - achieved.astype(float)) if nudge else achieved
            answers.append(row_by_row(self, method, moved, goal))
            agrees |= np.isclose(answers[-1], paid, rtol=1e-4, atol=1e-5)
            if agrees.all():
                return
        k = agrees.argmin()
        raise UserError(
            f"{self.name} gave {what} of {float(paid[k]):g} where its {method} gives {answers[0][k]:g}, so hindsight "
            f"would be wrong. Define {method}(achieved, goal, info) to match `step` with an empty `info`, in the "
            "outermost wrapper that changes rewards, goals or endings. Or pass --goal-strategy none."
        )


# ---- Policies ----


class AgentPolicy:
    """A function from a batch of raw observations to actions in the task's own units. The batch is
    a list of the task's dictionaries, or one dictionary of arrays."""

    def __init__(self, agent: Agent, spaces: Json) -> None:
        self.agent: Any = agent
        self.sizes = {"observation": spaces["obs_dim"], "desired_goal": spaces["goal_dim"]}
        self.low = np.array(spaces["action_low"], np.float32)
        self.high = np.array(spaces["action_high"], np.float32)
        self.device = next(agent.parameters()).device
        self.on_cpu = self.device.type == "cpu"

    def reset(self, *arguments: Any) -> None:
        """Tell the agent that an episode starts, if it has a `reset` to hear that."""
        if hasattr(self.agent, "reset"):
            self.agent.reset(*arguments)

    @torch.no_grad()
    def act(self, obs: Any) -> np.ndarray:
        """In [-1, 1]."""
        inputs = []
        for key, size in self.sizes.items():
            rows = obs[key] if isinstance(obs, dict) else [each[key] for each in obs]
            inputs.append(torch.from_numpy(np.array(rows, np.float32).reshape(-1, size)).to(self.device))
        return self.agent.act(*inputs).cpu().numpy()

    def to_task(self, action: np.ndarray) -> np.ndarray:
        action = action.reshape(-1, *self.low.shape)
        scaled = (self.high + self.low) / 2 + action * (self.high - self.low) / 2
        return scaled.clip(self.low, self.high)

    def __call__(self, obs: Any) -> np.ndarray:
        return self.to_task(self.act(obs))


def as_policy(agent: Agent, spaces: Json) -> AgentPolicy:
    return AgentPolicy(agent, spaces)


def acting_copy(agent: Any) -> Any:
    """`cpu_copy`, less the replay, which is large and which acting does not need."""
    replay = agent.replay
    agent.replay = None
    try:
        return cpu_copy(agent)
    finally:
        agent.replay = replay


def export(actor: nn.Module, path: Path) -> None:
    content = io.BytesIO()
    torch.save({"infer_net": {name: x.cpu() for name, x in actor.state_dict().items()}}, content)
    write(path, content.getvalue())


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
