"""Copy the few kilobytes of each run that a report reads, to ship with a paper or keep in git.

    python tools/archive.py runs/pen results/pen
    python tools/report.py results/pen

The first folder is any that has runs under it, and the second is new or empty.
"""

import json
import os
import statistics
from pathlib import Path

import tyro

from onefile_rl.files import Json, write
from onefile_rl.messages import UserError
from onefile_rl.tools._command import plain_errors
from onefile_rl.tools._report import labels, results

LAST_EPISODES = 100  # of training, whose mean return is kept


def without_local_paths(record: Json, root: Path) -> Json:
    """Paths say where the runs were made, which an anonymous paper must not tell."""
    for key, value in record.items():
        if key in ("dataset", "run_dir") and isinstance(value, str):
            record[key] = Path(value).name
        elif key in labels.ORIGINS and isinstance(value, str) and os.path.isabs(value):
            record[key] = os.path.relpath(value, root)  # its name alone may not tell two apart
    return record


def archive(root: Path, out: Path, /) -> None:
    root, out = root.expanduser(), out.expanduser()
    if out.resolve().is_relative_to(root.resolve()):
        raise UserError(f"{out} is inside {root}, whose report would then find each run twice")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; remove it, or choose another folder")
    runs, problems = results.collect(root)
    if not runs:
        raise UserError(f"there are no finished runs under {root}")
    for run in runs:
        folder = out / run.folder.relative_to(root)
        played = [*run.logged("episode/return").values()][-LAST_EPISODES:]
        for name in ("result.json", "config.json"):
            content = (run.folder / name).read_bytes()
            record = json.loads(content, object_hook=lambda part: without_local_paths(part, root))
            if played and name == "result.json":  # which is what CleanRL publishes
                record["training_return"] = statistics.fmean(played)
            write(folder / name, f"{json.dumps(record)}\n".encode())
        if (estimate := run.folder / "estimate.json").exists():
            write(folder / estimate.name, estimate.read_bytes())
        if not run.damage:  # a damaged log stays behind, so that the archive's report misses it too
            lines = (run.folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
            write(folder / "metrics.jsonl", b"".join(line for line in lines if b'"eval/' in line))
    print(f"{len(runs)} runs are in {out}")
    if problems:  # failures are seldom random, so a reader should know of them
        write(out / "left-out.txt", "".join(f"{problem}\n" for problem in problems).encode())
        print(f"{len(problems)} that do not count are listed in {out / 'left-out.txt'}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(archive, description=__doc__)
