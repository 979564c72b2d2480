"""benchmark.sh's commands for a sweep that exists: `status` and `forget`."""

import argparse
import re
import sys
from pathlib import Path

from _sweep import job, manifest, slurm
from _sweep.manifest import Entry, UserError

SHOWN = 20  # of each state but failed


def entries_of(out: Path) -> list[Entry]:
    if not (entries := manifest.load(out)):
        raise UserError(f"{out} holds no sweep (no manifest.json, or no runs in it)")
    return entries


def status(words: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.sh status", description="Show the state of a sweep's runs.")
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"), help="another way to name the folder")
    parser.add_argument("--all", action="store_true", help=f"default: all failures, and {SHOWN} of each other state")
    options = parser.parse_args(words)
    out = (options.folder or options.out).expanduser()
    marks, queue = manifest.marks(entries_of(out)), None
    try:
        queue = slurm.queue(out)
    except UserError as error:
        print(f"warning: going by the folders alone, as {error}", file=sys.stderr)
    states = {name: manifest.state(out / name, queue) for name in marks}
    for kind in ("finished", "pending", "running", "failed"):
        names = [name for name, found in states.items() if found.name == kind]
        shown = names if options.all or kind == "failed" else names[:SHOWN]
        for name in shown:
            print(manifest.describe(name, marks[name], states[name]))
            for line in manifest.last_lines(out / name / job.LOG, 1) if kind == "running" else []:
                print(f"    | {line}")
        if len(shown) < len(names):
            print(f"{kind:9} and {len(names) - len(shown)} more (--all lists them)")
    print(manifest.tally(list(states.values())))


def forget(words: list[str]) -> None:
    description = "Take out of a sweep the failed and pending runs whose line in `status` has all of these words."
    parser = argparse.ArgumentParser("benchmark.sh forget", description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs=argparse.REMAINDER, help="such as: failed my_idea @3f9a1c --beta=100")
    options = parser.parse_args(words)
    out, wanted = options.folder.expanduser(), set(re.findall(r"[^\s/]+", " ".join(options.words)))
    if not (entries_of(out) and wanted):
        raise UserError("say which runs to forget, in words from `status`, such as: failed")
    with manifest.locked(out):
        entries = entries_of(out)
        queue = slurm.queue(out)
        marks = manifest.marks(entries)
        kept = []
        forgotten = []
        for entry in entries:
            state = manifest.state(out / entry.name, queue)
            own = {state.name, *re.split(r"[\s/]", f"{entry.name} {marks[entry.name]}"), f"@{entry.code[:6]}"}
            if state.name in ("finished", "running") or state.queued or not wanted <= own:
                kept.append(entry)
            else:
                forgotten.append(entry.name)
        place = manifest.set_aside(out, forgotten)
        manifest.save(out, kept)
    print(f"forgot {len(forgotten)} runs" + f"; their folders are in {place}" * place.exists())


COMMANDS = {"status": status, "forget": forget}
