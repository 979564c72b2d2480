"""Time the commands that a user waits for, each on a small and a large input, on one core.

    python benchmarks/waits.py > results/waits.csv

benchmarks/README.md says what the inputs are.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contestant import pinned
from environments import ROOT
from figures import Table, hardware
from workloads import made_up

STOPPED = 75  # a script's exit code after --stop-after
BRIEF = "--device cpu --eval-every 0 --stop-after 1"
IQL = f"offline/iql.py --env hopper {BRIEF} --dataset"
SWEEP = "--envs hopper={} --seeds 0 --out {} -- --steps 1 --final-eval-episodes 1 --device cpu"
# What is timed, and the commands for its small and its large input. Later ones read earlier runs.
WAITS = [
    ("`--help` of a script, and of a sweep", "offline/iql.py --help", "tools/sweep.py --help"),
    (
        "Start-up to the first update and checkpoint, on 5,000 and 1M rows",
        f"{IQL} few-rows.hdf5 --no-compile --run-dir small",
        f"{IQL} million-rows.hdf5 --no-compile --run-dir large",
    ),
    (
        "Start-up with compiling, of IQL and FQL",
        f"{IQL} few-rows.hdf5 --run-dir iql",
        f"offline/fql.py --env hopper {BRIEF} --dataset few-rows.hdf5 --run-dir fql",
    ),
    (
        "The same, from the cache",
        f"{IQL} few-rows.hdf5 --run-dir iql-again",
        f"offline/fql.py --env hopper {BRIEF} --dataset few-rows.hdf5 --run-dir fql-again",
    ),
    (
        "`play`, for 1,000 and 50,000 steps",
        "tools/play.py cheetah --episodes 1",
        "tools/play.py cheetah --episodes 50",
    ),
    (
        "`play --export`, of IQL and FQL",
        "tools/play.py iql --export iql.pt2",
        "tools/play.py fql --export fql.pt2",
    ),
    (
        "`convert`, of 5,000 and 1M rows",
        "tools/convert.py few-rows.hdf5 --out few.hdf5",
        "tools/convert.py million-rows.hdf5 --out million.hdf5",
    ),
    (
        "`report`, on one task and on all of `results/`",
        "tools/report.py pen",
        "tools/report.py all",
    ),
    (
        "A sweep of a copy with its checks, for one update on 5,000 and 1M rows",
        "tools/sweep.py --scripts idea.py " + SWEEP.format("few-rows.hdf5", "sweep-small"),
        "tools/sweep.py --scripts idea.py " + SWEEP.format("million-rows.hdf5", "sweep-large"),
    ),
]


def seconds(command: str, folder: Path) -> str:
    file, *flags = shlex.split(command)
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    start = time.perf_counter()
    with pinned(1):
        words = [sys.executable, str(ROOT / file), *flags]
        ended = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    if ended.returncode not in (0, STOPPED):
        sys.exit(f"error: {command} failed:\n{ended.stderr[-2000:]}")
    return f"{time.perf_counter() - start:.1f}"


def prepare(folder: Path) -> None:
    for name in ("cheetah", "few-rows", "million-rows"):
        made_up(name, folder)
    flags = "--env halfcheetah --dataset cheetah.hdf5 --no-compile --run-dir cheetah"
    seconds(f"offline/iql.py {BRIEF} {flags}", folder)
    shutil.copy(ROOT / "offline/iql.py", folder / "idea.py")
    shutil.copytree(ROOT / "results", folder / "all")
    shutil.copytree(ROOT / "results/pen", folder / "pen")


def main() -> None:
    if sys.argv[1:]:
        sys.exit(__doc__)
    table = Table(hardware(threads=1))
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        for what, *commands in WAITS:
            first, second = (seconds(command, folder) for command in commands)
            table.add({"Command": what, "First, s": first, "Second, s": second})


if __name__ == "__main__":
    main()
