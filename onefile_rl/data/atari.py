"""An Atari game's recorded frames, as a script learns from them."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..files import Json
from ..messages import UserError, blame, nearest, say
from ..readers import minari
from ..readers.atari import Part, Shard, list_shards, read_minari, read_shards
from ..tasks import Spaces, make_env, spec
from ..tasks.benchmarks.catalog import atari_game, atari_games
from .replay import Replay

__all__ = ["Dataset", "Replay", "game_of", "load"]
NAMED_SHARDS = {"mixed": 1, "medium": 10, "expert": 50}


class Dataset:
    """Every frame once, in time order. A shard starts in mid-game, unlike a whole episode."""

    spaces: Spaces
    source: Json  # its name and checksum

    def __init__(self, frames: np.ndarray, parts: list[Part], whole_episodes: bool) -> None:
        action, reward, terminal = (np.concatenate(column) for column in zip(*parts, strict=True))
        ends = terminal != 0
        row = np.arange(len(frames))
        starts_part = np.isin(row, np.cumsum([0] + [len(part[0]) for part in parts]))
        first = np.maximum.accumulate(row * (starts_part | np.roll(ends, 1)))  # of each row's game
        from_start = whole_episodes | ~starts_part[first]
        self.age = np.minimum(row - first, 3)  # earlier frames of the same game, up to 3
        has_history = from_start | (self.age == 3)
        has_next = ends | ~np.roll(starts_part, -1)
        usable = has_history & has_next
        for k in np.flatnonzero(usable & (self.age < 3)):  # Dopamine stores its padding as rows
            usable[k] = frames[k].any()
        if not usable.any():
            raise UserError(f"there are no transitions in {len(frames)} frames; raise --fraction")
        self.rows = np.flatnonzero(usable)  # those that are transitions
        self.frames = frames
        self.mean_frame = frames[:: 1 + len(frames) // 10_000].mean(0)
        self.action = action.astype(np.int64)
        self.reward = reward.astype(np.float32)
        self.terminal = ends.astype(np.float32)
        self.returns = np.bincount(first, reward.astype(np.float64))[first[ends & from_start]]


def load(
    env: str, path: str | None, fraction: float, shards: tuple[int, ...] | None, run: int | None
) -> Dataset:
    """The first `fraction` of each shard. Without `shards` and `run`, the name `env` chooses."""
    is_minari = "/" in env and not env.startswith("ALE/")
    if is_minari:
        frames, parts = read_minari(open_minari(env, path), fraction)
    elif minari.find(path):  # each kind has its own emulator
        raise UserError(f"{path} is a Minari dataset; give its id as --env")
    else:
        frames, parts = read_shards(find_shards(env, path, shards, run), fraction)
    with make_env(env, path) as game:
        spaces = spec.from_env(game, "atari", "offline")

    actions = spaces["actions"]
    name = Path(path).name if path else env
    digest = hashlib.sha256(frames.data)
    for action, reward, terminal in parts:
        if len(bad := action[~np.isin(action, range(actions))]):
            raise UserError(f"{name} has action {bad[0]}, but {env} has actions 0 to {actions - 1}")
        if not np.isfinite([reward, terminal]).all():
            raise UserError(f"{name} has NaN or infinity in its rewards or terminals; repair it")
        digest.update(np.array([action, reward, terminal], np.float32).data)
    dataset = Dataset(frames, parts, whole_episodes=is_minari)
    dataset.spaces = spaces
    dataset.source = {"name": name, "sha256": digest.hexdigest()}
    stacks = np.stack([dataset.rows, dataset.age[dataset.rows]])
    dataset.source["transitions"] = hashlib.sha256(stacks.data).hexdigest()
    counts = f"{(dataset.age == 0).sum():,} episodes, {len(dataset.rows):,} transitions"
    mean = f"{dataset.returns.mean():.1f}" if len(dataset.returns) else "unknown"
    say(f"dataset: {name} ({counts}, mean return {mean})")
    return dataset


def open_minari(name: str, dataset: str | None) -> Any:
    from minari import MinariDataset

    folder = minari.find(dataset) if dataset else minari.fetch(name)
    if not folder:
        raise UserError(f"{dataset} is no Minari dataset, as {name} needs")
    with blame(f"cannot use {folder}"):
        source = MinariDataset(folder)
    if (shape := source.observation_space.shape) != (210, 160, 3):
        raise UserError(f"{folder} has observations of shape {shape}, not raw Atari frames")
    return source


def game_of(name: str) -> str:
    """The emulator's name for the game that --env names."""
    game = atari_game(name)
    if not game:
        names = [f"{known}-{kind}-v0" for known in atari_games() for kind in NAMED_SHARDS]
        hint = nearest(name.lower(), [*atari_games(), *names])
        raise UserError(f"--env {name} is no Atari game or dataset.{hint}")
    return game


def parse_name(name: str) -> tuple[str, int | None, int | None]:
    """The game, and the run and shard of DQN Replay if the name gives them."""
    game = game_of(name)
    if named := re.search(r"-(mixed|medium|expert)-v([0-4])$", name):
        return game, int(named[2]) + 1, NAMED_SHARDS[named[1]]
    return game, None, None


def find_shards(
    env: str, path: str | None, numbers: tuple[int, ...] | None, run: int | None
) -> list[Shard]:
    game, named_run, named_shard = parse_name(env)
    run = run or named_run
    place = path or os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets"
    root = Path(place).expanduser().absolute()
    if (root / game).is_dir() or not path:
        root = root / game
    runs = list_shards(root, atari_games().keys() - {game.lower()})
    numbered = any(name.isdigit() for name in runs)
    shards = runs.get(str(run) if run and numbered else min(runs, default=""), {})

    wanted = sorted(set(numbers or ([named_shard] if named_shard else shards)))
    missing = [number for number in wanted if number not in shards]
    if missing or not wanted:
        what = f"shard {missing[0]}" if missing else "shards"
        where = f"{game} run {run}" if run else game
        present = "; ".join(f"run {name}: {sorted(runs[name])}" for name in sorted(runs))
        raise UserError(
            f"{root} has no {what} of {where} (shards present: {present or 'none'}).\n"
            "Give --dataset a copy of DQN Replay, or make your own: "
            f"atari/dqn_atari.py --env {game.lower()} writes it into its run folder"
        )
    return [shards[number] for number in wanted]
