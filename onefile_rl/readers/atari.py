"""Recorded Atari frames, from DQN Replay's shards or from a Minari dataset."""

import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from ..limits import check_memory
from ..messages import UserError, blame

COLUMNS = ("observation", "action", "reward", "terminal")
SHARD_FILE = re.compile(rf"(?:\$store\$_)?({'|'.join(COLUMNS)})(?:_ckpt\.(\d+))?\.gz")
Shard = dict[str, Path]  # a file for each column
Part = list[np.ndarray]  # the actions, rewards and terminals of an episode or a shard


def allocate_frames(rows: int) -> np.ndarray:
    remedy = f"lower --fraction or choose fewer --shards, which now give {rows:,} frames"
    check_memory(1.1 * rows * 84 * 84, remedy)
    return np.empty((rows, 84, 84), np.uint8)


def read_minari(source: Any, fraction: float) -> tuple[np.ndarray, list[Part]]:
    """Raw frames made grey and small, as AtariPreprocessing does it in evaluation."""
    frames = allocate_frames(round(fraction * source.total_steps))
    parts = []
    filled = 0
    with blame(f"{source.storage.data_path} is truncated or damaged; copy it again"):
        for episode in source:
            rows = min(len(episode.actions), len(frames) - filled)
            for k in range(rows):
                grey = cv2.cvtColor(episode.observations[k], cv2.COLOR_RGB2GRAY)
                frames[filled + k] = cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA)
            columns = (episode.actions, episode.rewards, episode.terminations)
            parts.append([column[:rows] for column in columns])
            filled += rows
            if filled == len(frames):
                break
    return frames[:filled], parts


def list_shards(root: Path, other_games: Container[str]) -> dict[str, dict[int, Shard]]:
    """By run and number, in DQN Replay's own layout or d4rl-atari's, anywhere under the folder."""
    runs: dict[str, dict[int, Shard]] = {}
    for folder, _, names in os.walk(root, followlinks=True):
        for path in (Path(folder, name) for name in names):
            match = SHARD_FILE.fullmatch(path.name)
            if not match or any(part.lower() in other_games for part in path.parts[-4:-1]):
                continue
            label = match[2] or path.parent.name
            number = int(label) if label.isdecimal() else 0
            shard = runs.setdefault(path.parents[1].name, {}).setdefault(number, {})
            other = shard.setdefault(match[1], path).parent
            if other.parent != path.parents[1]:
                raise UserError(f"{other} and {folder} both have shard {number}; narrow --dataset")
    return runs


@contextlib.contextmanager
def open_array(path: Path) -> Iterator[tuple[gzip.GzipFile, tuple[int, ...], np.dtype]]:
    """A gzipped .npy, opened at its first row, with its shape and type."""
    npy = np.lib.format
    try:
        with gzip.open(path) as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, fortran, dtype = read(stream)
            if not shape or fortran or dtype.kind not in "biuf":
                raise ValueError("it does not hold rows of numbers")
            yield stream, shape, dtype
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}); copy it again") from error


def count_rows(shard: Shard) -> int:
    """From the headers alone."""
    some_file = next(iter(shard.values()))
    rows = {}
    for column in COLUMNS:
        if column not in shard:
            raise UserError(f"the shard of {some_file} has no {column} file")
        with open_array(shard[column]) as (_, shape, dtype):
            rows[column] = shape[0]
        row = tuple(size for size in shape[1:] if size != 1)
        found = f"{shard[column]} holds {dtype} rows of shape {shape[1:]}"
        if column == "observation" and (row != (84, 84) or dtype != np.uint8):
            raise UserError(f"{found}, where DQN Replay has 84×84 uint8 frames")
        if column != "observation" and row:
            raise UserError(f"{found}, where DQN Replay has single numbers")
    if len(set(rows.values())) > 1:
        raise UserError(f"{some_file} and the files beside it have unequal lengths: {rows}")
    return rows["observation"]


def read_rows(path: Path, rows: int, out: np.ndarray | None = None) -> np.ndarray:
    """Decompress the first rows and no more, a piece at a time, into the array that keeps them."""
    with open_array(path) as (stream, shape, dtype):
        out = np.empty(rows, dtype) if out is None else out
        raw = out.reshape(-1).view(np.uint8)
        for piece in np.array_split(raw, 1 + len(raw) // 2**24):
            if stream.readinto(piece.data) < len(piece):
                raise EOFError("it ends early")
        if rows == shape[0]:
            stream.read(1)  # at the end of the file, gzip tests its checksum
    return out


def read_shards(shards: list[Shard], fraction: float) -> tuple[np.ndarray, list[Part]]:
    sizes = [round(fraction * count_rows(shard)) for shard in shards]
    frames = allocate_frames(sum(sizes))
    places = np.split(frames, np.cumsum(sizes)[:-1])
    parts = []
    for shard, place in zip(tqdm(shards, unit="shard", disable=None), places, strict=True):
        read_rows(shard["observation"], len(place), place)
        parts.append([read_rows(shard[column], len(place)) for column in COLUMNS[1:]])
    return frames, parts
