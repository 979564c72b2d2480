"""Unfinished runs of a script's older version: the sweep names them, and --resume takes them on."""

import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path

from onefile_rl.messages import UserError

from . import manifest
from .manifest import Entry, Queue


def progress(folder: Path) -> int:
    """The last step that an unfinished run logged, or -1 if there is nothing to carry on."""
    if not (folder / "checkpoint.pt").exists() or (folder / "result.json").exists():
        return -1
    with contextlib.suppress(OSError):
        for line in reversed((folder / "metrics.jsonl").read_bytes().splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return json.loads(line)["step"]
    return 0


def as_stored(entry: Entry, adopters: list[Entry]) -> Entry:
    """A run that has adopted a folder stays in it, and stands for the run whose folder that was."""
    for adopter in adopters:
        if adopter.own_name == entry.own_name:
            return replace(entry, adopted=adopter.adopted)
    return next((adopter for adopter in adopters if adopter.name == entry.name), entry)


def place(
    out: Path,
    entries: list[Entry],
    older: dict[tuple[str, str], list[Entry]],
    queue: Queue | None,
    resume: bool,
) -> list[Entry]:
    """Give each run its folder: with `resume`, an older version's if that has got further."""
    adopters = [entry for entry in manifest.load(out) if entry.adopted]
    placed: dict[str, Entry] = {}
    for asked in entries:
        entry = as_stored(asked, adopters)
        twins = older.get((asked.script, asked.setting), [])
        twins = [twin for twin in twins if twin.seed == asked.seed and twin.name not in placed]
        twin = max(twins, key=lambda each: progress(out / each.name), default=None)
        if twin and is_ahead(out / twin.name, out / entry.name):
            remedy = "it carries on with today's code" if resume else "--resume would carry it on"
            note = f"note: {out / twin.name} holds this run unfinished, from other code; {remedy}"
            for folder in (out / twin.name, out / entry.name) if resume else ():
                state = manifest.state(folder, queue)
                if state.queued or state.name == "running":
                    raise UserError(f"{folder} is running or queued; stop it before --resume")
            print(note, file=sys.stderr)
            entry = replace(asked, adopted=twin.name) if resume else entry
        placed[entry.name] = entry
    return list(placed.values())


def is_ahead(twin: Path, own: Path) -> bool:
    """The two are one folder if the code has gone back to the version that began the run."""
    return twin == own or (not (own / "result.json").exists() and progress(twin) > progress(own))


def clear_fresh_starts(out: Path, entries: list[Entry]) -> None:
    """A run may have begun afresh before it adopted a folder. That start leaves the sweep."""
    adopting = {entry.own_name for entry in entries if entry.adopted}
    before = {entry.name for entry in manifest.load(out) if entry.own_name in adopting}
    place = manifest.set_aside(out, before - {entry.name for entry in entries})
    if place.exists():
        print(f"note: the runs that had begun afresh are moved to {place}", file=sys.stderr)
