"""Read one metric from a run's metrics.jsonl, which may be damaged."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

FILE = "metrics.jsonl"


class Damaged(Exception):
    """The log is not all there, so nothing may be worked out from it."""


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def lines_with(log: bytes, word: bytes) -> Iterator[bytes]:
    """Far quicker than splitting the log, most of which is about other metrics."""
    end = 0
    while (found := log.find(word, end)) >= 0:
        end = log.index(b"\n", found)
        yield log[log.rfind(b"\n", 0, found) + 1 : end]


def read(folder: Path, key: str) -> list[tuple[int, float]]:
    """Each step at which `key` was logged, with its value, in the order of the file."""
    try:
        log = (folder / FILE).read_bytes()
    except OSError as error:
        raise Damaged("it is missing" if isinstance(error, FileNotFoundError) else error.strerror) from error
    if b"\0" in log:
        raise Damaged("part of it is overwritten with zeros")
    if not log.endswith(b"\n"):
        raise Damaged("it is cut short")
    try:
        rows = [json.loads(line) for line in lines_with(log, json.dumps(key).encode())]
        points = [(int(row["step"]), float(row[key])) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"a line with {key} cannot be read") from error
    return [(step, value) for step, value in points if math.isfinite(value)]


def evaluations(folder: Path, key: str, last_step: int, final: float) -> Curve:
    """A run that was evaluated again has two lines for its last step. The result's figure counts."""
    points = dict(read(folder, key))
    if max(points, default=-1) < last_step:
        raise Damaged("it ends before the final evaluation")
    points[last_step] = final
    steps = sorted(points)
    return Curve(np.array(steps), np.array([points[step] for step in steps]))


def series(folder: Path, key: str) -> Curve:
    """Values that share a step, such as episodes that end together, give their mean."""
    points = np.array(read(folder, key)).reshape(-1, 2)
    steps, places, counts = np.unique(points[:, 0], return_inverse=True, return_counts=True)
    return Curve(steps, np.bincount(places, points[:, 1]) / counts)


def names(folder: Path) -> set[str]:
    lines = (folder / FILE).read_bytes().split(b"\n")
    return {word.decode(errors="replace") for line in lines for word in line.split(b'"')[1::2]} - {"step"}
