"""Read one finished run: its result, its settings and its logged metrics."""

import contextlib
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from onefile_rl import migration
from onefile_rl.files import Json
from onefile_rl.hashing import digest
from onefile_rl.tools._sweep.manifest import Entry

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
FORMAT = 1  # the newest result.json that this reads
Curve = dict[int, float]  # by step, in order


class Kind(NamedTuple):
    """A kind of score. Two kinds are never averaged or compared."""

    title: str
    key: str = "score"  # in result.json
    digits: int = 1


D4RL = Kind("D4RL normalised score")
MINARI = Kind("Minari normalised score")
OGBENCH = Kind("OGBench success (%)")
HUMAN = Kind("Human-normalised score")
OWN = Kind("Normalised score")  # by the reference returns of a user's own task or data
SUCCESS = Kind("Success rate", "success_rate", 2)
RETURN = Kind("Return", "return_mean")  # its scale differs from task to task
UNSCORED = Kind("No score")  # of a run with no simulator
SCORES = dict(d4rl=D4RL, minari=MINARI, ogbench=OGBENCH, human=HUMAN, own=OWN)
KINDS = (*SCORES.values(), SUCCESS, RETURN)


def group(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Damaged(Exception):
    """Nothing may be worked out from a file. The arguments are its path and the reason."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[bytes]:
    try:
        yield path.read_bytes()
    except FileNotFoundError:
        raise Damaged(path, "it is missing") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, "it is damaged") from error


def kind_of(result: Json, spaces: Json) -> Kind:
    """A task without a kind of score may still have one, from its successes or from the script."""
    kind = spaces["score_kind"] if "score_kind" in spaces else migration.score_kind(result)
    if spaces.get("seeding", "seed") is None:
        return UNSCORED
    if result.get("score") is not None and kind:
        return SCORES[kind]
    if result.get("success_rate") is not None:
        return SUCCESS
    return RETURN if result.get("score") is None else OWN


class Run:
    settings: Json  # those that make it the method it is, and not a preset's choices for the task
    version: str  # the script's name, with its code's hash if the report has several
    setting: str  # the label of its version and settings
    method: str  # that label as the tables show it, after --tune-on and --name
    task: str
    scoring = ""  # for a title, if its score is not the final evaluation's

    def __init__(self, folder: Path, sweep: Path | None = None, entry: Entry | None = None) -> None:
        self.folder, self.sweep, self.entry = folder, sweep, entry
        with reading(folder / "config.json") as content:
            config = json.loads(content)
            identity = config["identity"]
            self.code: str = config.get("method_code", identity["code"])
            self.task_code: str = config.get("task_code") or identity.get("benchmark_code", "")
            if "task_files" in identity:
                self.task_code = digest([self.task_code, identity["task_files"]])
            self.first_step = config.get("evaluations_from", 0)  # before which it acted otherwise
            self.task_version = str(identity.get("task_version") or 1)
        with reading(path := folder / "result.json") as content:
            result = json.loads(content)
            if result["format"] > FORMAT:
                raise Damaged(path, "it is in a newer format")
            self.script, self.env, self.seed = result["script"], result["env"], int(result["seed"])
            self.args: Json = {"steps": result["steps"]} | result["args"]
            self.flags: Json = dict(config.get("flags", self.args))  # those that were given
            self.switch = int(result.get("offline_steps", 0))  # from offline to online
            if "offline_steps" in result:  # with --pretrained, it is the parent's length
                self.args["offline_steps"] = self.switch
            data = result.get("dataset") or {}
            if "transitions" in data:  # another reader may make other ones of the same file
                self.args["transitions"] = data["transitions"][:6]
            self.data, self.sha256 = data.get("name", ""), data.get("sha256", "")
            self.regenerated = bool(data.get("regenerated"))
            self.simulators = dict(identity.get("simulators") or result.get("versions", {}))
            self.weights = {key: identity.get(f"{key}_weights") for key in ("init", "pretrained")}
            self.changes = json.dumps(result.get("resumed_with_changes") or [])
            self.kind = kind_of(result, config.get("spaces", {}))
            self.score = 0.0 if self.kind == UNSCORED else float(result[self.kind.key])
            if not math.isfinite(self.score):
                raise Damaged(path, f"its {self.kind.key} is {self.score}")
            self.speed: float | None = result.get("steps_per_second")
            self.regret: float | None = result.get("regret")
            last_step = int(result["steps"])
        self.damage: Damaged | None = None  # to its log, which leaves the final score standing
        evaluations = self.logged(f"eval/{self.kind.key}")
        is_short = self.kind != UNSCORED and max(evaluations, default=-1) < last_step
        if is_short and not self.damage:
            self.damage = Damaged(folder / "metrics.jsonl", "it ends before the final evaluation")
        evaluations = {step: x for step, x in evaluations.items() if step >= self.first_step}
        # A run that was evaluated again has two lines for its last step. The result's counts.
        self.evaluations = ({} if self.damage else evaluations) | {last_step: self.score}
        self.offline: float | None = result.get(f"offline_{self.kind.key}")
        if self.switch and self.offline is None:  # older results lack the switch's success rate
            self.offline = self.evaluations.get(self.switch)

    def logged(self, key: str) -> Curve:
        """Values that share a step, such as episodes that end together, give their mean."""
        word = json.dumps(key).encode()  # searching for it is far quicker than parsing every line
        try:
            with reading(path := self.folder / "metrics.jsonl") as log:
                if b"\0" in log or not log.endswith(b"\n"):
                    raise Damaged(path, "it is cut short or overwritten")
                rows = [json.loads(line) for line in log.split(b"\n") if word in line]
                steps = group((r for r in rows if math.isfinite(r[key])), lambda r: int(r["step"]))
        except Damaged as error:
            self.damage, steps = error, {}
        return {step: float(np.mean([row[key] for row in steps[step]])) for step in sorted(steps)}

    @property
    def task_key(self) -> tuple:
        world = self.env, self.task_version, self.task_code, *sorted(self.simulators.items())
        return world, self.sha256, self.regenerated, self.kind

    @property
    def family_key(self) -> tuple[str, str, str]:
        """A family is one version of a script, with all the settings that it was run with."""
        return self.script, self.code, self.changes

    @property
    def method_key(self) -> tuple[str, ...]:
        return *self.family_key, json.dumps(self.settings, sort_keys=True)
