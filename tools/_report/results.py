"""Find the runs under a folder. What cannot be counted is listed as a problem."""

import os
from pathlib import Path
from typing import NamedTuple

from onefile_rl.messages import UserError
from onefile_rl.tools._sweep import manifest

from . import labels
from .runs import Damaged, Run, group

JOBS = "*/*/seed*/job.json"  # within a sweep
Place = tuple[Path | None, manifest.Entry | None, str]  # sweep, entry, and what sets it apart there


class Problem(NamedTuple):
    state: str
    run: str  # or its file
    detail: str
    entry: manifest.Entry | None = None
    lines: tuple[str, ...] = ()  # the end of its log

    def __str__(self) -> str:
        return f"{self.state}: {self.run} ({self.detail})"


def damage(state: str, root: Path, error: Damaged, entry: manifest.Entry | None) -> Problem:
    path, reason = error.args
    return Problem(state, os.path.relpath(path, root), reason, entry)


def promised(sweep: Path) -> dict[Path, Place]:
    (sweep / "manifest.json").stat()  # `load` would take a missing one for an empty one
    entries = manifest.load(sweep)
    marks = manifest.marks(entries)
    return {sweep / entry.name: (sweep, entry, marks[entry.name]) for entry in entries}


def find_folders(root: Path, problems: list[Problem]) -> dict[Path, Place]:
    """Every run folder under `root`, and those that a sweep's manifest promises."""
    folders: dict[Path, Place] = {}
    for parent, children, files in os.walk(root, followlinks=True):
        here = Path(parent)
        if {"result.json", "job.json"} & {*files} or {"config.json", "script.py"} <= {*files}:
            folders.setdefault(here, (None, None, ""))
            children.clear()  # its snapshots are not runs
        elif "scripts" in children and any([*here.glob("manifest.json"), *here.glob(JOBS)]):
            children.remove("scripts")  # it links to whatever lies beside the user's modules
            try:
                folders |= promised(here)
            except (UserError, OSError):
                name = os.path.relpath(here / "manifest.json", root)
                reason = "it cannot be read, so runs that never started are not listed"
                problems.append(Problem("damaged", name, reason))
        above = {here.resolve(), *here.resolve().parents}
        looping = [name for name in children if (here / name).resolve() in above]
        children[:] = sorted(set(children) - {*looping, manifest.FORGOTTEN})
    return folders


def unfinished(name: str, folder: Path, entry: manifest.Entry | None) -> Problem:
    state = manifest.state(folder)
    started = (folder / "config.json").exists()
    detail = "unfinished: it has no result.json" if started else "not started"
    if state.log or state.name == "running":
        detail = state.detail if state.log else "running"
    lines = tuple(manifest.last_lines(state.log))
    return Problem("failed" if state.name == "failed" else "missing", name, detail, entry, lines)


def collect(root: Path) -> tuple[list[Run], list[Problem]]:
    """The runs that count, with their labels."""
    runs: list[Run] = []
    problems: list[Problem] = []
    for folder, (sweep, entry, marks) in sorted(find_folders(root, problems).items()):
        if not (folder / "result.json").exists():
            name = f"{os.path.relpath(folder, root)} {marks}".strip()
            problems.append(unfinished(name, folder, entry))
            continue
        try:
            runs.append(Run(folder, sweep, entry))
        except Damaged as error:
            problems.append(damage("unreadable", root, error, entry))
    labels.separate(runs)
    seeds = group(runs, lambda run: (run.method_key, run.task_key, run.seed)).values()
    for first, *repeats in seeds:
        detail = f"counted as {os.path.relpath(first.folder, root)}"
        problems += [Problem("repeated", os.path.relpath(r.folder, root), detail) for r in repeats]
    runs = [same[0] for same in seeds]
    labels.label_methods(runs)
    labels.label_tasks(runs)
    runs.sort(key=lambda run: (labels.natural_order(run.method), run.task, run.seed))
    return runs, problems
