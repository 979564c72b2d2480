"""Read run folders, and sort them into methods and tasks that may be pooled."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from _report.checksums import is_unofficial
from _scripts.shipped import INCIDENTAL
from _sweep import manifest

FORMAT = 1  # the newest result.json that this reads
PLACING = {"env", "seed", "run_dir", "dataset", "resume"}  # they say which run it is, not which method
SELECTING = ("fraction", "shards", "replay_run")  # they choose the data, so they name the task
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
HUMAN = Kind("Human-normalised score", "score", 1)
SUCCESS = Kind("Success rate", "success_rate", 2)
RETURN = Kind("Return", "return_mean", 1, comparable=False)
KINDS = (D4RL, MINARI, HUMAN, SUCCESS, RETURN)


@dataclass
class Run:
    folder: Path
    script: str
    code: str
    env: str
    data: str  # the dataset's name
    sha256: str
    seed: int
    kind: Kind
    score: float
    args: dict[str, Any]  # every setting as it was used
    settings: dict[str, Any]  # those that make it the method it is; a preset's choices for the task are not among them
    changes: str  # what --resume let through
    task: str = field(init=False)  # labels
    method: str = field(init=False)

    @property
    def task_key(self) -> tuple:
        return self.env, self.sha256, self.kind

    @property
    def method_key(self) -> tuple:
        return self.script, self.code, self.changes, json.dumps(self.settings, sort_keys=True)

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and the evaluation's score at each."""
        key, points, path = f"eval/{self.kind.key}", {}, self.folder / "metrics.jsonl"
        for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
            try:
                if key in line:
                    logged = json.loads(line)
                    points[int(logged["step"])] = float(logged[key])
            except (ValueError, KeyError, TypeError):
                continue
        points = points or {self.args["steps"]: self.score}
        return np.array(sorted(points)), np.array([points[step] for step in sorted(points)])


class Problem(NamedTuple):
    run: str
    state: str
    detail: str
    lines: tuple[str, ...] = ()


def group(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def kind_of(result: dict[str, Any], args: dict[str, Any]) -> Kind:
    if result.get("score") is None:
        return RETURN if result.get("success_rate") is None else SUCCESS
    return HUMAN if "eval_max_frames" in args else MINARI if "/" in result["env"] else D4RL


def read_run(folder: Path) -> Run:
    result = json.loads((folder / "result.json").read_bytes())
    if result["format"] > FORMAT:
        raise ValueError("it is in a newer format")
    config = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").exists() else {}
    args = {"steps": result["steps"]} | result.get("args", config.get("args", {}))
    kind, data = kind_of(result, args), result.get("dataset") or {}
    if not math.isfinite(score := float(result[kind.key])):
        raise ValueError(f"its {kind.key} is {score}")
    ignored = INCIDENTAL | PLACING | set(SELECTING)
    settings = {key: value for key, value in config.get("flags", args).items() if key not in ignored}
    changes = json.dumps(result["resumed_with_changes"]) if result.get("resumed_with_changes") else ""
    origin = str(result["script"]), config.get("identity", {}).get("code", ""), str(result["env"])
    source = data.get("name", ""), data.get("sha256", "")
    return Run(folder, *origin, *source, int(result["seed"]), kind, score, args, settings, changes)


def differing(dictionaries: list[dict[str, Any]]) -> set[str]:
    first = dictionaries[0]
    return {
        key for other in dictionaries[1:] for key in first.keys() | other.keys() if first.get(key) != other.get(key)
    }


def separate(runs: list[Run]) -> None:
    """Runs that would share a cell but differ in some setting become different methods. Even a setting such as
    --threads counts where a grid has put one seed's runs with several of its values side by side."""
    for versions in group(runs, lambda run: (run.script, run.code)).values():
        telling: set[str] = set()
        for cell in group(versions, lambda run: (run.method_key, run.task_key)).values():
            telling |= differing([run.args for run in cell]) - INCIDENTAL
            for same_seed in group(cell, lambda run: (run.seed, run.folder.parent)).values():
                telling |= differing([run.args for run in same_seed])
        for run in versions:
            run.settings |= {key: run.args.get(key) for key in telling - PLACING - set(SELECTING)}


def spell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(spell, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def spelled(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={spell(value)}" for key, value in settings.items()]


def label_methods(runs: list[Run]) -> None:
    """By the script, its version if it has several, and the flags in which the methods differ."""
    methods = list(group(runs, lambda run: run.method_key).values())
    varied = {
        key
        for key in differing([method[0].settings for method in methods])
        if len({json.dumps(run.args[key]) for run in runs if key in run.args}) > 1
    }
    budgets = any(len({run.args["steps"] for run in same}) > 1 for same in group(runs, lambda run: run.kind).values())
    uses: Counter[str] = Counter()
    for family in group(methods, lambda method: method[0].script).values():
        always = differing([method[0].settings for method in family]) | ({"steps"} if budgets else set())
        for method in family:
            label = method_label(method, family, always | (varied & method[0].settings.keys()))
            uses[label] += 1  # unequal values can read the same
            for run in method:
                run.method = label + (f" #{uses[label]}" if uses[label] > 1 else "")


def method_label(method: list[Run], family: list[list[Run]], keys: set[str]) -> str:
    first = method[0]
    version = f"@{first.code[:6]}" if any(other[0].code != first.code for other in family) else ""
    flags = [f"{key}={value_of(key, method, family)}" for key in sorted(keys) if key in first.args]
    return " ".join([first.script + version, *flags, *["(resumed with changes)"] * bool(first.changes)])


def value_of(key: str, method: list[Run], family: list[list[Run]]) -> str:
    """A flag that was not given shows its default, or `preset` where that varies by task or equals a given value."""
    if key in method[0].settings:
        return spell(method[0].settings[key])
    values = {spell(run.args.get(key)) for run in method}
    given = {
        spell(other[0].settings[key])
        for other in family
        if key in other[0].settings and other[0].code == method[0].code
    }
    return "preset" if len(values) > 1 or values & given else values.pop()


def label_tasks(runs: list[Run]) -> None:
    """By the environment, the dataset's name, and as much more as tells two datasets apart."""
    tasks = list(group(runs, lambda run: run.task_key).values())

    def name(run: Run) -> str:
        chosen = [f"{key}={spell(run.args[key])}" for key in SELECTING if run.args.get(key) not in (None, 1.0)]
        unofficial = run.sha256 and is_unofficial(run.env, run.data, run.sha256)
        notes = [run.data] * (run.data not in ("", run.env)) + chosen + ["unofficial"] * bool(unofficial)
        return run.env + (f" ({', '.join(notes)})" if notes else "")

    for label, namesakes in group(tasks, lambda task: name(task[0])).items():
        ambiguous = len({task[0].sha256 for task in namesakes}) > 1
        for run in (run for task in namesakes for run in task):
            run.task = label + (f" sha256 {run.sha256[:8]}" if ambiguous else "")


def find_folders(root: Path) -> dict[Path, str]:
    """Every run folder under `root`, and those that a manifest promises, each with what sets it apart in its sweep."""
    folders: dict[Path, str] = {}
    for parent, children, files in os.walk(root, followlinks=True):
        here = Path(parent)
        if {"result.json", "job.json"} & set(files) or {"config.json", "script.py"} <= set(files):
            folders[here], children[:] = folders.get(here, ""), []
        elif "manifest.json" in files and "scripts" in children:
            folders |= {here / name: marks for name, marks in manifest.marks(manifest.load(here)).items()}
        looping = [name for name in children if here.resolve().is_relative_to((here / name).resolve())]
        children[:] = sorted(set(children) - {*looping, manifest.FORGOTTEN})
    return folders


def unfinished(root: Path, folder: Path, marks: str) -> Problem:
    name = os.path.relpath(folder, root)
    state = manifest.state(folder, None)
    started = "unfinished" if (folder / "config.json").exists() else "not started"
    detail = state.detail if state.log else "running" if state.name == "running" else started
    kind = "failed" if state.name == "failed" else "missing"
    return Problem(f"{name} {marks}".strip(), kind, detail, tuple(manifest.last_lines(state.log)))


def natural_order(label: str) -> list[Any]:
    """So that beta=3 comes before beta=10."""
    return [float(part) if k % 2 else part for k, part in enumerate(re.split(r"(?<==)(-?\d+\.?\d*(?:e-?\d+)?)", label))]


def collect(root: Path) -> tuple[list[Run], list[Problem]]:
    runs, problems = [], []
    for folder, marks in sorted(find_folders(root).items()):
        try:
            runs.append(read_run(folder))
        except FileNotFoundError:
            problems.append(unfinished(root, folder, marks))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            problems.append(Problem(os.path.relpath(folder, root), "unreadable", f"{type(error).__name__}: {error}"))
    if not runs:
        return runs, problems
    separate(runs)
    counted = []
    for first, *repeats in group(runs, lambda run: (run.method_key, run.task_key, run.seed)).values():
        counted.append(first)
        original = os.path.relpath(first.folder, root)
        problems += [
            Problem(os.path.relpath(run.folder, root), "repeated", f"counted as {original}") for run in repeats
        ]
    label_methods(counted)
    label_tasks(counted)
    return sorted(counted, key=lambda run: (natural_order(run.method), run.task, run.seed)), problems
