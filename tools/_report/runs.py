"""What the report knows of a run."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from _report.metrics import Curve
from _sweep.manifest import Entry

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Kind(NamedTuple):
    """A kind of score. Two kinds are never averaged or compared."""

    title: str
    key: str  # in result.json
    digits: int
    comparable: bool = True  # from one task to another


D4RL = Kind("D4RL normalised score", "score", 1)
MINARI = Kind("Minari normalised score", "score", 1)
OGBENCH = Kind("OGBench success (%)", "score", 1)
HUMAN = Kind("Human-normalised score", "score", 1)
OWN = Kind("Normalised score", "score", 1)  # by the reference returns of a user's own task
SUCCESS = Kind("Success rate", "success_rate", 2)
RETURN = Kind("Return", "return_mean", 1, comparable=False)
KINDS = (D4RL, MINARI, OGBENCH, HUMAN, OWN, SUCCESS, RETURN)


class Place(NamedTuple):
    """Of a run in a sweep."""

    sweep: Path
    entry: Entry
    marks: str  # what sets it apart there


@dataclass
class Run:
    folder: Path
    script: str
    code: str
    env: str
    task_version: str
    data: str  # the dataset's name
    sha256: str
    regenerated: bool
    seed: int
    kind: Kind
    score: float
    args: dict[str, Any]  # every setting as it was used
    settings: dict[str, Any]  # those that make it the method it is; a preset's choices for the task are not among them
    changes: str  # what --resume let through
    speed: float | None  # steps a second
    switch: int  # the step at which fine-tuning went online, or 0
    offline: float | None  # the score at the switch
    regret: float | None
    damage: dict[str, str]  # what is wrong with each file that could not be read
    evaluations: Curve = field(default_factory=lambda: Curve(np.empty(0), np.empty(0)))
    place: Place | None = None
    task: str = ""  # labels
    method: str = ""
    task_rank: int = 0  # in the user's own order

    @property
    def task_key(self) -> tuple:
        return self.env, self.task_version, self.sha256, self.regenerated, self.kind

    @property
    def family_key(self) -> tuple:
        """A family is one version of a script, with all the settings that it was run with."""
        return self.script, self.code, self.changes

    @property
    def method_key(self) -> tuple:
        return *self.family_key, json.dumps(self.settings, sort_keys=True)


class Problem(NamedTuple):
    run: str  # or its file
    state: str
    detail: str
    lines: tuple[str, ...] = ()
    place: Place | None = None


def group(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
