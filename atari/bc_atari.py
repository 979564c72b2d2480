"""BC: behavioural cloning from Atari frames, the baseline that uses no rewards.

It minimises -log π(a|s).

    python atari/bc_atari.py --env breakout-mixed-v0 --seed 0
"""

import contextlib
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


@dataclass
class Args:
    lr: Positive = 3e-4  # Adam's rate
    adam_eps: Positive = 1e-8  # Adam's ε
    hidden_dim: Count = 512  # units in the encoder's last layer
    batch_size: Count = 256  # transitions in an update

    env: str = "breakout-mixed-v0"  # <game>-{mixed,medium,expert}-v<0-4>, a game, or a Minari id
    dataset: str | None = None  # a folder of DQN Replay's shards, or Minari's; None: D4RL's cache
    fraction: Annotated[float, "(0, 1]"] = 1.0  # read only this first share of each shard
    shards: tuple[int, ...] | None = None  # None: the one that --env names, or else all of them
    replay_run: int | None = None  # of DQN Replay's five; None: the one that --env names, or the first
    steps: Count = 1_500_000  # updates
    seed: Annotated[int, "[0, 4294967295]"] = 0  # of the weights, batches and evaluation episodes
    init: str | None = None  # start from the weights of this run folder
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Annotated[int, "[1, 1024]"] = 1  # CPU threads for PyTorch
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"  # of the hidden layers' products
    compile: tyro.conf.DisallowNone[bool | None] = None  # compile the update; None: no
    cuda_graph: bool = True  # on a GPU, replay the whole update as one CUDA graph
    eval_every: Annotated[int | None, "[0, inf)"] = None  # steps; None: steps / 20, 0: never
    eval_episodes: Episodes = 10  # episodes in each of those evaluations
    final_eval_episodes: Episodes = 10  # episodes behind the final score
    eval_workers: Annotated[int | None, "[1, 256]"] = None  # processes that play them; None: auto
    eval_epsilon: Fraction = 0.001  # share of random actions in evaluation
    eval_max_frames: Annotated[int, "[40, 2147483647]"] = 108_000  # a game is cut after this many
    log_every: Count = 1000  # steps between logged losses
    keep_every: Annotated[int, "[0, inf)"] = 0  # steps between snapshots that are kept; 0: none
    run_dir: str | None = None  # None: runs/<script>/<env>/seed<k>-<hash>
    resume: bool = False  # carry on a run although its settings, data or code have changed
    track: bool = False  # also log to Weights & Biases


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d). A state is four 84×84 uint8 frames; d is 1 at the end of a game."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor


class Dataset:
    """The buffer: every frame once, as uint8, stacked when it is sampled. Whatever training changes
    in it, such as priorities, is checkpointed."""

    def __init__(self, frames: np.ndarray, parts: list["Part"], whole_episodes: bool, device: torch.device) -> None:
        index = index_frames(frames, parts, whole_episodes)
        self.device = device
        self.on_device = device.type == "cpu" or frames.nbytes < 0.8 * torch.cuda.mem_get_info()[0]
        home = device if self.on_device else "cpu"
        self.frames = torch.as_tensor(frames, device=home)
        self.action = torch.as_tensor(index["action"], device=home)
        self.reward = torch.as_tensor(index["reward"], device=home)
        self.terminal = torch.as_tensor(index["terminal"], device=home)
        self.age = torch.as_tensor(index["age"], device=home)  # earlier frames of its game, up to 3
        self.rows = torch.as_tensor(index["rows"], device=home)  # those that are transitions
        self.returns = index["returns"]  # of each whole game
        self.episodes = index["episodes"]

    def __getitem__(self, rows: Tensor) -> Batch:
        """s and s' share three of their frames, so five make both. Those of another game are zeros."""
        offsets = torch.arange(-3, 2, device=rows.device)
        window = (rows[:, None] + offsets).clamp(0, len(self.frames) - 1)
        same_game = (offsets >= -self.age[rows, None]) & (offsets <= 1 - self.terminal[rows, None])
        five = self.frames.index_select(0, window.flatten()).view(-1, 5, 84, 84).to(self.device)
        five *= same_game[..., None, None].to(self.device)
        return Batch(
            obs=five[:, :4],
            action=self.action[rows].to(self.device),
            reward=self.reward[rows].to(self.device),
            next_obs=five[:, 1:],
            terminal=self.terminal[rows].to(self.device),
        )

    def sample(self, size: int) -> Batch:
        chosen = torch.randint(len(self.rows), (size,), device=self.rows.device)
        return self[self.rows[chosen]]


def load_dataset(args: Args, device: torch.device) -> tuple[Dataset, dict[str, Any], dict[str, Any]]:
    frames, parts, spaces, source = read_dataset(args)
    data = Dataset(frames, parts, is_minari(args.env), device)
    announce(data, source)
    return data, spaces, source


class Encoder(nn.Module):
    """The network of the Nature DQN paper, up to its last hidden layer."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)])
        self.linear = nn.Linear(7 * 7 * 64, hidden_dim)

    def forward(self, frames: Tensor) -> Tensor:
        channels_last = torch.stack(frames.unbind(1), -1)  # in memory, which convolves faster
        x = channels_last.permute(0, 3, 1, 2).float().div_(255)
        for conv in self.convs:
            x = conv(x).relu_()
        return self.linear(x.permute(0, 2, 3, 1).flatten(1)).relu_()


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, actions: int) -> None:
        super().__init__()
        self.args = args
        self.net = nn.Sequential(Encoder(args.hidden_dim), LastLinear(args.hidden_dim, actions))
        self.optimizer = adam(self.net.parameters(), args.lr, eps=args.adam_eps)

    def act(self, obs: Tensor) -> Tensor:
        return self.net(obs).argmax(-1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors, change
    # them in place and never read one (.item(), `if tensor:`). tools/check.py says what is in the way.
    def update(self, batch: Batch) -> Metrics:
        logits = self.net(batch.obs)
        loss = F.cross_entropy(logits, batch.action)
        grad_norm = descend(self.optimizer, loss)
        accuracy = (logits.argmax(-1) == batch.action).float().mean()
        return {"loss": loss, "accuracy": accuracy, "grad_norm": grad_norm}


def play_episode(policy: Any, env: Any, args: Args, seed: int) -> dict[str, Any]:
    seed_everything(seed)  # so that a policy that samples repeats too
    rng = np.random.default_rng([seed, 1])
    obs, _ = env.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        action = policy(obs[None])[0]
        if rng.random() < args.eval_epsilon:
            action = rng.integers(env.action_space.n)
        obs, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        if terminated or truncated:
            return {"return": total, "score": normalized_score(env, total)}


def evaluate(policy: Any, args: Args, episodes: int) -> dict[str, Any]:
    """Each episode has a seed of its own, so any number of processes gives the same returns."""

    def play(seeds: list[int]) -> list[dict[str, Any]]:
        with contextlib.closing(make_env(args.env, args.dataset, args.eval_max_frames)) as env:
            return [play_episode(policy, env, args, seed) for seed in seeds]

    seeds = [evaluation_seed(args, k) for k in range(episodes)]
    return summarize(in_parallel(play, seeds, policy, args))


def load_policy(run_dir: str | Path) -> "AgentPolicy":
    """The saved policy, on the CPU. It needs no data."""
    args, spaces = load_settings(Path(run_dir))
    agent = Agent(args, spaces["actions"])
    load_checkpoint(Path(run_dir), agent)
    return as_policy(agent.eval(), spaces)


def train(args: Args) -> None:
    device = set_up(args)
    # Bytes for a transition's frames and activations, and for a unit's weights with all their copies
    needed = 400_000 * args.batch_size + 130_000 * args.hidden_dim
    check_memory(needed, "lower --batch-size or --hidden-dim", device)
    data, spaces, source = load_dataset(args, device)
    with device:
        agent = Agent(args, spaces["actions"])
    speed = replace(args, cuda_graph=args.cuda_graph and data.on_device)
    # updates=0: convolutions gain too little from compiling, so only --compile asks for it
    update = accelerate(lambda: agent.update(data.sample(args.batch_size)), agent, speed, updates=0)

    def score(episodes: int) -> dict[str, Any]:
        return evaluate(as_policy(cpu_copy(agent), spaces), args, episodes)

    with Run(args, agent, spaces, source, buffer=data) as run:
        while run.step < args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())
        run.finish(lambda: score(args.final_eval_episodes))


# ==== Tasks and data, and the optimiser's helpers. The same in every Atari script. ================

import contextlib
import gzip
import hashlib
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

FAMILY = "atari"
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


# ---- Games ----

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
GAMES = {spec.name.lower(): spec.name for spec in gym.registry.values() if spec.namespace == "ALE"}
NAMED_SHARDS = {"mixed": 1, "medium": 10, "expert": 50}
RANDOM_AND_HUMAN = {"Breakout": (1.7, 30.5), "Pong": (-20.7, 14.6), "Qbert": (163.9, 13455.0)}


def parse_name(name: str) -> tuple[str, int | None, int | None]:
    """The game, and the run and shard of DQN Replay if the name gives them."""
    named = re.fullmatch(r"(.+)-(mixed|medium|expert)-v([0-4])", name)
    game = named[1] if named else name.removeprefix("ALE/").removesuffix("-v5")
    key = re.sub("[-_]", "", game.lower())
    if key not in GAMES:
        names = [*GAMES, *(f"{known}-{kind}-v0" for known in GAMES for kind in NAMED_SHARDS)]
        raise UserError(f"--env {name} names no Atari game or dataset.{nearest(name.lower(), names)}")
    if named:
        return GAMES[key], int(named[3]) + 1, NAMED_SHARDS[named[2]]
    return GAMES[key], None, None


def is_minari(name: str) -> bool:
    return "/" in name and not name.startswith("ALE/")


def make_env(name: str, dataset: str | None = None, max_frames: int = 108_000, **options: Any) -> gym.Env:
    """Whole games with unclipped rewards, seen as the last four frames, with zeros before the first."""
    options |= dict(obs_type="grayscale", max_num_frames_per_episode=max_frames, disable_env_checker=True)
    env: Any
    if is_minari(name):  # the emulator as the data saw it: its own frame skip and sticky actions
        source = open_minari(find_minari(dataset) or fetch_minari(name))
        with blame(f"cannot make the emulator that {name} was recorded in"):
            env = source.recover_environment(eval_env=True, **options)
            noops = 30 // env.spec.kwargs.get("frameskip", 4)
            env = gym.wrappers.AtariPreprocessing(env, noop_max=noops, frame_skip=1)
    else:
        game, _, _ = parse_name(name)
        env = gym.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.25, **options)
        env = gym.wrappers.AtariPreprocessing(env, noop_max=30, frame_skip=4)
    env = gym.wrappers.FrameStackObservation(env, 4, padding_type="zero")
    env.metadata = env.metadata | {"render_fps": 15}
    return env


def normalized_score(env: Any, total: float) -> float | None:
    """0 for random play and 100 for a human."""
    low, high = RANDOM_AND_HUMAN.get(env.unwrapped.spec.name, (0, 0))
    return 100 * (total - low) / (high - low) if high > low else None


# ---- Minari's datasets ----

Part = tuple[np.ndarray, np.ndarray, np.ndarray]  # actions, rewards and terminals of consecutive frames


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


def open_minari(folder: Path) -> Any:
    import minari

    with blame(f"cannot use {folder}"):
        dataset: Any = minari.MinariDataset(folder)
    shape = dataset.observation_space.shape
    if shape != (210, 160, 3):
        raise UserError(f"{folder} has observations of shape {shape}, not raw Atari frames")
    return dataset


def read_minari(folder: Path, fraction: float) -> tuple[np.ndarray, list[Part]]:
    """Raw frames made grey and small, as AtariPreprocessing does it in evaluation."""
    import cv2

    dataset = open_minari(folder)
    frames = allocate_frames(round(fraction * dataset.total_steps))
    parts = []
    filled = 0
    with blame(f"{folder} is truncated or damaged; copy it again"):
        for episode in dataset:
            rows = min(len(episode.actions), len(frames) - filled)
            for k in range(rows):
                grey = cv2.cvtColor(episode.observations[k], cv2.COLOR_RGB2GRAY)
                frames[filled + k] = cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA)
            parts.append((episode.actions[:rows], episode.rewards[:rows], episode.terminations[:rows]))
            filled += rows
            if filled == len(frames):
                break
    return frames[:filled], parts


# ---- DQN Replay's shards ----

COLUMNS = ("observation", "action", "reward", "terminal")
SHARD_FILE = re.compile(rf"(?:\$store\$_)?({'|'.join(COLUMNS)})(?:_ckpt\.(\d+))?\.gz")
Shard = dict[str, Path]  # a file for each column


def list_shards(root: Path, game: str) -> dict[str, dict[int, Shard]]:
    """By run and number, in DQN Replay's own layout or d4rl-atari's, anywhere under the folder."""
    runs: dict[str, dict[int, Shard]] = {}
    for folder, _, names in os.walk(root, followlinks=True):
        for name in names:
            path = Path(folder, name)
            match = SHARD_FILE.fullmatch(name)
            games_in_path = {GAMES.get(part.lower()) for part in path.parts[-4:-1]}
            if not match or games_in_path - {None, game}:
                continue
            number = match[2] or path.parent.name
            shards = runs.setdefault(path.parents[1].name, {})
            index = int(number) if number.isdecimal() else 0
            other = shards.setdefault(index, {}).setdefault(match[1], path)
            if other.parents[1] != path.parents[1]:
                raise UserError(f"both {other.parent} and {path.parent} hold shard {index}; give --dataset one")
    return runs


def find_shards(args: Args) -> list[Shard]:
    """The shards that the flags choose."""
    game, run, named_shard = parse_name(args.env)
    run = args.replay_run or run
    place = args.dataset or os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets"
    root = Path(place).expanduser().absolute()
    if (root / game).is_dir() or not args.dataset:
        root = root / game
    runs = list_shards(root, game)
    numbered = any(name.isdigit() for name in runs)
    shards = runs.get(str(run) if run and numbered else min(runs, default=""), {})

    wanted = sorted(set(args.shards or ([named_shard] if named_shard else shards)))
    missing = [k for k in wanted if k not in shards]
    if missing or not wanted:
        what = f"shard {missing[0]}" if missing else "shards"
        where = f"{game} run {run}" if run else game
        present = "; ".join(f"run {name}: {', '.join(map(str, sorted(runs[name])))}" for name in sorted(runs))
        raise UserError(
            f"{root} has no {what} of {where} (shards present: {present or 'none'}).\n"
            f"Give --dataset a copy of DQN Replay, or record data: tools/record_atari.py --env {game.lower()} --out DIR"
        )
    for k in wanted:
        if lacking := [column for column in COLUMNS if column not in shards[k]]:
            folder = next(iter(shards[k].values())).parent
            raise UserError(f"shard {k} in {folder} has no {lacking[0]} file")
    return [shards[k] for k in wanted]


@contextlib.contextmanager
def open_array(path: Path) -> Iterator[tuple[Any, tuple[int, ...], np.dtype]]:
    """A gzipped .npy, opened at its first row, with its shape and type."""
    npy = np.lib.format
    try:
        with gzip.open(path) as stream:
            version = npy.read_magic(stream)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
            if not shape or fortran or dtype.kind not in "biuf":
                raise ValueError("it does not hold rows of numbers")
            yield stream, shape, dtype
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}); copy it again") from error


def count_rows(shard: Shard) -> int:
    """From the headers alone."""
    rows = {}
    for column, path in shard.items():
        with open_array(path) as (_, shape, dtype):
            rows[column] = shape[0]
        row = tuple(size for size in shape[1:] if size != 1)
        found = f"{path} holds {dtype} rows of shape {shape[1:]}"
        if column == "observation" and (row != (84, 84) or dtype != np.uint8):
            raise UserError(f"{found}, where DQN Replay has 84×84 uint8 frames")
        if column != "observation" and row:
            raise UserError(f"{found}, where DQN Replay has single numbers")
    if len(set(rows.values())) > 1:
        raise UserError(f"{shard['observation']} and the files beside it have unequal lengths: {rows}")
    return rows["observation"]


def read_rows(path: Path, rows: int, out: np.ndarray | None = None) -> np.ndarray:
    """Decompress the first rows and no more, a piece at a time, into the array that keeps them."""
    with open_array(path) as (stream, shape, dtype):
        out = np.empty(rows, dtype) if out is None else out
        raw = out.reshape(-1).view(np.uint8)
        for piece in np.array_split(raw, 1 + len(raw) // 2**24):
            if stream.readinto(piece) < len(piece):
                raise EOFError("it ends early")
        if rows == shape[0]:
            stream.read(1)  # at the end of the file, gzip tests its checksum
    return out


def read_replay(args: Args) -> tuple[np.ndarray, list[Part]]:
    shards = find_shards(args)
    sizes = [round(args.fraction * count_rows(shard)) for shard in shards]
    frames = allocate_frames(sum(sizes))
    places = np.split(frames, np.cumsum(sizes)[:-1])
    parts = []
    for shard, place in zip(tqdm(shards, unit="shard", disable=None), places, strict=True):
        read_rows(shard["observation"], len(place), place)
        action, reward, terminal = (read_rows(shard[column], len(place)) for column in COLUMNS[1:])
        parts.append((action, reward, terminal))
    return frames, parts


# ---- Either kind of data ----


def allocate_frames(rows: int) -> np.ndarray:
    remedy = f"lower --fraction or choose fewer --shards, which now give {rows:,} frames"
    check_memory(1.1 * rows * 84 * 84, remedy)
    return np.empty((rows, 84, 84), np.uint8)


def read_dataset(args: Args) -> tuple[np.ndarray, list[Part], Json, Json]:
    """The frames and the other columns, the task's sizes, and the data's name and SHA-256."""
    folder = find_minari(args.dataset)
    if folder and not is_minari(args.env):  # each kind of data is scored in its own emulator
        raise UserError(f"{args.dataset} is a Minari dataset; give its id as --env")
    if args.dataset and is_minari(args.env) and not folder:
        raise UserError(f"{args.dataset} is no Minari dataset, as {args.env} needs")
    with make_env(args.env, args.dataset) as env:
        actions = gym.spaces.flatdim(env.action_space)
    if is_minari(args.env):
        frames, parts = read_minari(folder or fetch_minari(args.env), args.fraction)
    else:
        frames, parts = read_replay(args)

    name = Path(args.dataset).name if args.dataset else args.env
    digest = hashlib.sha256(frames.data)
    for action, reward, terminal in parts:
        bad = action[~np.isin(action, range(actions))]
        if len(bad):
            raise UserError(f"{name} has action {bad[0]}, but {args.env} has actions 0 to {actions - 1}; check --env")
        if not np.isfinite([reward, terminal]).all():
            raise UserError(f"{name} has NaN or infinity in its rewards or terminals; repair it")
        digest.update(np.array([action, reward, terminal], np.float32).data)
    return frames, parts, {"actions": actions}, {"name": name, "sha256": digest.hexdigest()}


def index_frames(frames: np.ndarray, parts: list[Part], whole_episodes: bool) -> Json:
    """The parts joined, and which rows are transitions. A part is an episode, or else a shard,
    which starts in mid-episode."""
    action, reward, terminal = (np.concatenate(column) for column in zip(*parts, strict=True))
    terminal = terminal != 0
    row = np.arange(len(frames))
    starts_part = np.isin(row, np.cumsum([0] + [len(part[0]) for part in parts]))
    starts_play = starts_part | np.roll(terminal, 1)
    first = np.maximum.accumulate(row * starts_play)  # where each row's stretch of play begins
    age = np.minimum(row - first, 3)
    from_start = whole_episodes | ~starts_part[first]
    has_history = from_start | (age == 3)
    has_next = terminal | ~np.roll(starts_part, -1)
    usable = has_history & has_next
    for k in np.flatnonzero(usable & (age < 3)):  # Dopamine stores an episode's padding as rows
        usable[k] = frames[k].any()
    if not usable.any():
        raise UserError(f"there are no transitions in the {len(frames)} frames chosen; raise --fraction")
    return {
        "rows": np.flatnonzero(usable),
        "age": age,
        "action": action.astype(np.int64),
        "reward": reward.astype(np.float32),
        "terminal": terminal.astype(np.float32),
        "returns": np.bincount(first, reward.astype(np.float64))[first[terminal & from_start]],
        "episodes": int(starts_play.sum()),
    }


def announce(data: Dataset, source: Json) -> None:
    mean = f"{data.returns.mean():.1f}" if len(data.returns) else "unknown"
    counts = f"{data.episodes:,} episodes, {len(data.rows):,} transitions"
    say(f"dataset: {source['name']} ({counts}, mean return {mean})")
    if not data.on_device:
        say("the frames do not fit on the GPU: they stay in host memory, and updates run without a CUDA graph")


# ---- Policies ----


class AgentPolicy:
    """A function from a batch of uint8 frame stacks to actions."""

    def __init__(self, agent: Agent) -> None:
        self.agent: Any = agent
        self.device = next(agent.parameters()).device
        self.on_cpu = self.device.type == "cpu"

    def reset(self, *arguments: Any) -> None:
        """Tell the agent that an episode starts, if it has a `reset` to hear that."""
        if hasattr(self.agent, "reset"):
            self.agent.reset(*arguments)

    @torch.no_grad()
    def __call__(self, obs: np.ndarray) -> np.ndarray:
        s = torch.tensor(np.asarray(obs), device=self.device)
        return self.agent.act(s.reshape(-1, 4, 84, 84)).cpu().numpy()


def as_policy(agent: Agent, spaces: Json) -> AgentPolicy:
    return AgentPolicy(agent)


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
