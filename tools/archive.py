"""Copy the few kilobytes of each finished run that tools/report.py reads, to ship with a paper or keep in git.

python tools/archive.py runs/pen results/pen
python tools/report.py results/pen
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from _report import compose, labels, metrics, results
from _report.runs import Run
from _sweep import job
from _sweep.manifest import UserError

LEFT_OUT = "left-out.txt"


def without_local_paths(record: dict[str, Any], root: Path) -> dict[str, Any]:
    """Paths say where the runs were made, which a reader does not need and an anonymous paper must not tell."""
    cleaned: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cleaned[key] = without_local_paths(value, root)
        elif key in ("dataset", "run_dir") and isinstance(value, str):
            cleaned[key] = Path(value).name
        elif key in labels.ORIGINS and isinstance(value, str) and os.path.isabs(value):
            cleaned[key] = os.path.relpath(value, root)  # more than its name may be what tells two methods apart
        else:
            cleaned[key] = value
    return cleaned


def small_files(run: Run, root: Path) -> dict[str, bytes]:
    """A damaged file stays behind, so that the archive's report misses it too."""
    files = {}
    for name in {"result.json", "config.json"} - run.damage.keys():
        record = without_local_paths(json.loads((run.folder / name).read_bytes()), root)
        files[name] = f"{json.dumps(record)}\n".encode()
    if metrics.FILE not in run.damage:
        log = (run.folder / metrics.FILE).read_bytes()
        files[metrics.FILE] = b"".join(line + b"\n" for line in metrics.lines_with(log, b'"eval/'))
    return files


def archive(root: Path, out: Path) -> None:
    if out.resolve().is_relative_to(root.resolve()):
        raise UserError(f"{out} is inside {root}, whose report would then find each run twice; choose another folder")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; remove it, or choose another folder")
    runs, problems = results.collect(root)
    if not runs:
        raise UserError(f"there are no finished runs under {root}")
    for run in runs:
        for name, content in small_files(run, root).items():
            job.write(out / run.folder.relative_to(root) / name, content)
    print(f"{len(runs)} runs are in {out}")
    if problems:  # failures are seldom random, so a reader should know of them
        job.write(out / LEFT_OUT, "".join(f"{compose.describe(problem)}\n" for problem in problems).encode())
        print(f"{len(problems)} that do not count are listed in {out / LEFT_OUT}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a sweep, or any folder with runs under it")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    given = parser.parse_args()
    try:
        archive(given.folder.expanduser(), given.out.expanduser())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
