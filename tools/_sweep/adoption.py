"""Unfinished runs of a script's older version: the sweep names them, and with --resume carries them on."""

import contextlib
import dataclasses
import functools
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from _sweep import manifest, plan
from _sweep.manifest import Entry, Queue, UserError

Older = dict[str, list[Entry]]  # by a run's own name, the unfinished runs that differ from it only in code
NAMED = 10  # runs, before the rest are only counted


def is_under_way(folder: Path) -> bool:
    return (folder / "checkpoint.pt").exists() and not (folder / "result.json").exists()


def progress(folder: Path) -> int:
    """The last step that a run logged, or -1 if it has no checkpoint."""
    if not (folder / "checkpoint.pt").exists():
        return -1
    with contextlib.suppress(OSError):
        for line in reversed((folder / "metrics.jsonl").read_bytes().splitlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return json.loads(line)["step"]
    return 0


def older_versions(out: Path, settings: list[plan.Setting], stored: list[Entry], grid: plan.Grid) -> Older:
    """Today's script reads the stored flags, so a setting that an older run lacks counts as its default."""

    @functools.cache
    def read(script: plan.Script, env: str, *flags: str) -> dict[str, Any] | None:
        try:
            return plan.deciding(dataclasses.replace(script.parse(list(flags)), env=env), grid)
        except UserError:  # it has lost a flag that the run was given
            return None

    older = defaultdict(list)
    under_way = [entry for entry in stored if is_under_way(out / entry.name)]
    for script, args, _, new in settings:
        wanted = plan.deciding(args, grid)
        for old in under_way:
            same_task = (old.script, old.env, old.data) == (new.script, new.env, new.data)
            if same_task and old.code != new.code and read(script, old.env, *old.flags) == wanted:
                older[dataclasses.replace(new, seed=old.seed).own_name].append(old)
    return dict(older)


def as_stored(entries: list[Entry], stored: list[Entry]) -> list[Entry]:
    """A run that has adopted a folder stays in it, and stands for the run whose folder that was."""
    adopters = [entry for entry in stored if entry.adopted]
    folders = {entry.own_name: entry.adopted for entry in adopters}
    holders = {entry.name: entry for entry in adopters}
    placed = {}
    for entry in entries:
        if entry.own_name in folders:
            entry = dataclasses.replace(entry, adopted=folders[entry.own_name])
        else:
            entry = holders.get(entry.name, entry)
        placed[entry.name] = entry
    return list(placed.values())


def place(out: Path, entries: list[Entry], older: Older, queue: Queue | None, resume: bool) -> list[Entry]:
    """Give each run its folder: with `resume`, an older version's if that has got further."""
    adopters = [entry for entry in manifest.load(out) if entry.adopted]
    placed: dict[str, Entry] = {}
    notes = []
    for asked in entries:
        (entry,) = as_stored([asked], adopters)
        twins = [twin for twin in older.get(asked.own_name, []) if twin.name not in placed]
        twin = max(twins, key=lambda each: progress(out / each.name), default=None)
        if twin and is_ahead(out, twin, entry):
            if resume:
                check_idle(out, [twin, entry], queue)
                entry = dataclasses.replace(asked, adopted=twin.name)
            notes.append(out / twin.name)
        placed[entry.name] = entry
    name_twins(notes, resume)
    return list(placed.values())


def is_ahead(out: Path, twin: Entry, entry: Entry) -> bool:
    if twin.name == entry.name:  # the code has gone back to the version that began the run
        return True
    return not (out / entry.name / "result.json").exists() and progress(out / twin.name) > progress(out / entry.name)


def check_idle(out: Path, entries: list[Entry], queue: Queue | None) -> None:
    for entry in entries:
        state = manifest.state(out / entry.name, queue)
        if state.queued or state.name == "running":
            raise UserError(f"{out / entry.name} is running or queued; stop it before you use --resume")


def name_twins(folders: list[Path], resume: bool) -> None:
    """On the error stream, since --dry-run prints commands alone."""
    remedy = "it carries on with today's code" if resume else "--resume would carry it on"
    for folder in folders[:NAMED]:
        print(f"note: {folder} holds this run unfinished, from other code; {remedy}", file=sys.stderr)
    if len(folders) > NAMED:
        print(f"note: and so do {len(folders) - NAMED} more", file=sys.stderr)


def clear_fresh_starts(out: Path, entries: list[Entry]) -> None:
    """A run may have begun afresh before it was told to adopt a folder. That start is kept, outside the sweep."""
    stored = {entry.own_name: entry.name for entry in manifest.load(out)}
    taken = {entry.name for entry in entries}
    before = [stored[entry.own_name] for entry in entries if entry.adopted and entry.own_name in stored]
    place = manifest.set_aside(out, [name for name in before if name not in taken])
    if place.exists():
        print(f"note: the runs that had begun afresh are moved to {place}", file=sys.stderr)
