"""Runs that differ only in how they act or are scored. One trains, and the rest copy it."""

import json
import shutil
import uuid
from pathlib import Path

from onefile_rl.files import write

from .manifest import Entry

OWN = ("checkpoint.pt", "result*.json", "estimate.*", "job.json", "output.log", "snapshots", ".*")


def training(entry: Entry) -> tuple[str, int, str | None]:
    return entry.trained_as or entry.setting, entry.seed, entry.inputs


def pair(out: Path, left: list[Entry], known: list[Entry]) -> dict[str, Entry]:
    """For each run that is `left` and need not train, by name: the run whose weights it takes."""

    def progress(entry: Entry) -> list[bool]:
        return [(out / entry.name / name).exists() for name in ("result.json", "job.json")]

    # A finished run leads, or else one that has begun
    candidates = [*left, *(entry for entry in known if progress(entry)[0])]
    leaders: dict[tuple, Entry] = {}
    for entry in sorted(candidates, key=progress, reverse=True):
        leaders.setdefault(training(entry), entry)
    fresh = [entry for entry in left if not (out / entry.name / "checkpoint.pt").exists()]
    pairs = {entry.name: leaders[training(entry)] for entry in fresh}
    return {name: leader for name, leader in pairs.items() if leader.name != name}


def hand_over(finished: Path, folder: Path) -> None:
    """The new folder holds a run that has made all its steps, and lacks only its final score."""
    shutil.copytree(finished, folder, ignore=shutil.ignore_patterns(*OWN), dirs_exist_ok=True)
    config = json.loads((finished / "config.json").read_bytes())
    write(folder / "config.json", config | {"id": uuid.uuid4().hex})
    write(folder / "checkpoint.pt", (finished / "checkpoint.pt").read_bytes())
