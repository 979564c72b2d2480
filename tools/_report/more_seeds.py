"""The commands that give the winners of a tuning more seeds, in their own sweep and with its frozen scripts."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from _report.runs import Run, group
from _scripts.shipped import ROOT

FILE = "more-seeds.sh"
HOW_MANY = 3
HEADING = """#!/usr/bin/env bash
# More seeds of the settings that tools/report.py chose, and of no others.
# Options given to this file, such as --workers 4 or --slurm, go to each sweep.
failed=0
trap 'failed=1' ERR
trap 'exit 75' INT
"""


class Command(NamedTuple):
    cwd: Path  # which a relative path in a flag starts from
    words: list[str]
    flags: list[str]

    def line(self, extra: str = "") -> str:
        flags = shlex.join(["--", *self.flags]) if self.flags else ""
        command = " ".join(filter(None, [shlex.join(self.words), extra, flags]))
        return f"(cd {shlex.quote(str(self.cwd))} && {command})"


def next_seeds(runs: list[Run]) -> list[int]:
    first = max(run.seed for run in runs) + 1
    return list(range(first, first + HOW_MANY))


def commands(winners: list[Run], seeds: Sequence[int]) -> list[Command]:
    """One for each script and set of flags. Runs that no sweep made have none."""
    benchmark = ROOT / "benchmark.sh"
    program = [str(benchmark)] if benchmark.exists() else [sys.executable, str(ROOT / "tools/sweep.py")]
    cells = group((run for run in winners if run.place), lambda run: (run.method_key, run.task_key))
    places = [runs[0].place for runs in cells.values() if runs[0].place]  # of the lowest seed
    found = []
    for same in group(places, lambda each: (each.sweep, each.entry.frozen, each.entry.cwd, *each.entry.flags)).values():
        sweep, entry = same[0].sweep.absolute(), same[0].entry
        words = [*program, "--scripts", str(sweep / entry.frozen), "--no-check", "--out", str(sweep)]
        words += ["--envs", *(place.entry.env for place in same), "--seeds", *map(str, seeds)]
        found.append(Command(Path(entry.cwd) if Path(entry.cwd).is_dir() else sweep, words, entry.flags))
    return found


def script(sweeps: list[Command], report: Sequence[str]) -> str:
    """Each sweep ends by writing its plain report, so the tuned one is written again last."""
    lines = [command.line('"$@"') for command in sweeps]
    if report:
        lines.append(Command(Path.cwd(), list(report), []).line())
    return HEADING + "\n".join([*lines, "exit $failed", ""])
