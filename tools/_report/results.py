"""Find the run folders under a folder and read them. What cannot be counted is listed as a problem."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from _report import labels, metrics
from _report.runs import D4RL, HUMAN, MINARI, OGBENCH, OWN, RETURN, SUCCESS, Kind, Place, Problem, Run, group
from _sweep import manifest

FORMAT = 1  # the newest result.json that this reads
FAULTS = (OSError, ValueError, KeyError, TypeError, AttributeError)


class Config(NamedTuple):
    args: dict[str, Any]
    flags: dict[str, Any] | None
    identity: dict[str, Any]
    fault: str = ""


def kind_of(result: dict[str, Any], args: dict[str, Any]) -> Kind:
    if result.get("score") is None:
        return RETURN if result.get("success_rate") is None else SUCCESS
    if "eval_max_frames" in args:
        return HUMAN
    for sign, kind in ((":", OWN), ("/", MINARI), ("-singletask", OGBENCH)):
        if sign in result["env"]:
            return kind
    return D4RL


def read_config(folder: Path) -> Config:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        flags = dict(config["flags"]) if "flags" in config else None
        return Config(dict(config.get("args", {})), flags, dict(config["identity"]))
    except FAULTS as error:
        return Config({}, None, {}, "it is missing" if isinstance(error, FileNotFoundError) else "it is damaged")


def finite(result: dict[str, Any], key: str) -> float:
    if not math.isfinite(value := float(result[key])):
        raise ValueError(f"its {key} is {value}")
    return value


def optional(result: dict[str, Any], key: str) -> float | None:
    return None if result.get(key) is None else finite(result, key)


def read_run(folder: Path) -> Run:
    result = json.loads((folder / "result.json").read_bytes())
    if result["format"] > FORMAT:
        raise ValueError("it is in a newer format")
    config = read_config(folder)
    args = {"steps": result["steps"]} | result.get("args", config.args)
    if "offline_steps" in result:  # with --pretrained, it is the parent's length and not the flag's
        args["offline_steps"] = int(result["offline_steps"])
    kind = kind_of(result, args)
    data = result.get("dataset") or {}
    version = config.identity.get("task_version")
    run = Run(
        folder=folder,
        script=str(result["script"]),
        code=config.identity.get("code", ""),
        env=str(result["env"]),
        task_version="1" if version is None else str(version),
        data=data.get("name", ""),
        sha256=data.get("sha256", ""),
        regenerated=bool(data.get("regenerated")),
        seed=int(result["seed"]),
        kind=kind,
        score=finite(result, kind.key),
        args=args,
        settings=labels.settings_among(args if config.flags is None else config.flags),
        changes=json.dumps(result["resumed_with_changes"]) if result.get("resumed_with_changes") else "",
        speed=optional(result, "steps_per_second"),
        switch=int(result.get("offline_steps", 0)),
        offline=optional(result, f"offline_{kind.key}"),
        regret=optional(result, "regret"),
        damage={"config.json": config.fault} if config.fault else {},
    )
    add_evaluations(run, int(result["steps"]))
    return run


def add_evaluations(run: Run, last_step: int) -> None:
    try:
        run.evaluations = metrics.evaluations(run.folder, f"eval/{run.kind.key}", last_step, run.score)
    except metrics.Damaged as error:
        run.evaluations = metrics.Curve(np.array([last_step]), np.array([run.score]))
        run.damage[metrics.FILE] = str(error)
    at_switch = run.evaluations.values[run.evaluations.steps == run.switch]
    if run.switch and run.offline is None and len(at_switch):  # result.json has no success rate for the switch
        run.offline = float(at_switch[0])


def read_manifest(root: Path, sweep: Path) -> tuple[list[manifest.Entry], list[Problem]]:
    fault = "it is missing"
    if (sweep / "manifest.json").exists():
        try:
            return manifest.load(sweep), []
        except (manifest.UserError, OSError):
            fault = "it is damaged, or in a newer format"
    name = os.path.relpath(sweep / "manifest.json", root)
    return [], [Problem(name, "damaged", f"{fault}, so runs that never started are not listed")]


def is_run(folder: Path, files: list[str]) -> bool:
    if folder.parent.name == "snapshots" and re.fullmatch(r"step-\d+", folder.name):
        return False
    return bool({"result.json", "job.json"} & set(files)) or {"config.json", "script.py"} <= set(files)


def is_sweep(folder: Path, files: list[str]) -> bool:
    return (folder / "scripts").is_dir() and ("manifest.json" in files or any(folder.glob("*/*/seed*/job.json")))


def find_folders(root: Path) -> tuple[dict[Path, Place | None], list[Problem]]:
    """Every run folder under `root`, and those that a manifest promises, each with its place in a sweep."""
    folders: dict[Path, Place | None] = {}
    problems = []
    for parent, children, files in os.walk(root, followlinks=True):
        here = Path(parent)
        if is_run(here, files):
            folders.setdefault(here, None)
            children.clear()
        elif is_sweep(here, files):
            entries, faults = read_manifest(root, here)
            problems += faults
            marks = manifest.marks(entries)
            folders |= {here / entry.name: Place(here, entry, marks[entry.name]) for entry in entries}
        links = [name for name in children if (here / name).is_symlink()]
        looping = [name for name in links if here.resolve().is_relative_to((here / name).resolve())]
        children[:] = sorted(set(children) - {*looping, manifest.FORGOTTEN})
    return folders, problems


def unfinished(root: Path, folder: Path, place: Place | None) -> Problem:
    name = f"{os.path.relpath(folder, root)} {place.marks if place else ''}".strip()
    state = manifest.state(folder, None)
    if state.log:
        detail = state.detail
    elif state.name == "running":
        detail = "running"
    else:
        detail = "unfinished: it has no result.json" if (folder / "config.json").exists() else "not started"
    kind = "failed" if state.name == "failed" else "missing"
    return Problem(name, kind, detail, tuple(manifest.last_lines(state.log)), place)


def describe_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | UnicodeError):
        return "it is damaged"
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def without_strangers(root: Path, runs: list[Run], problems: list[Problem]) -> list[Run]:
    """A run's code and flags are in config.json. Without them it cannot be set among its script's other runs."""
    known = {run.script for run in runs if "config.json" not in run.damage}
    kept = []
    for run in runs:
        if "config.json" in run.damage and run.script in known:
            name = os.path.relpath(run.folder / "config.json", root)
            problems.append(Problem(name, "unreadable", run.damage["config.json"], place=run.place))
        else:
            kept.append(run)
    return kept


def without_repeats(root: Path, runs: list[Run], problems: list[Problem]) -> list[Run]:
    counted = []
    for first, *repeats in group(runs, lambda run: (run.method_key, run.task_key, run.seed)).values():
        counted.append(first)
        for run in repeats:
            detail = f"counted as {os.path.relpath(first.folder, root)}"
            problems.append(Problem(os.path.relpath(run.folder, root), "repeated", detail))
    return counted


def collect(root: Path) -> tuple[list[Run], list[Problem]]:
    """The runs that count, with their labels."""
    folders, problems = find_folders(root)
    runs = []
    for folder in sorted(folders):
        place = folders[folder]
        try:
            runs.append(read_run(folder))
            runs[-1].place = place
        except FileNotFoundError:
            problems.append(unfinished(root, folder, place))
        except FAULTS as error:
            name = os.path.relpath(folder / "result.json", root)
            problems.append(Problem(name, "unreadable", describe_fault(error), place=place))
    runs = without_strangers(root, runs, problems)
    if not runs:
        return runs, problems
    labels.separate(runs)
    runs = without_repeats(root, runs, problems)
    labels.label_methods(runs)
    labels.label_tasks(runs)
    return sorted(runs, key=lambda run: (labels.natural_order(run.method), run.task, run.seed)), problems


def damaged_files(root: Path, runs: list[Run]) -> list[Problem]:
    """Of runs that count all the same."""
    effects = {"config.json": "the run's code is not known", metrics.FILE: "only the run's final score is used"}
    return [
        Problem(os.path.relpath(run.folder / file, root), "damaged", f"{fault}, so {effects[file]}")
        for run in runs
        for file, fault in run.damage.items()
    ]
