"""The wall time, from the command, until a method reaches CORL's TD3+BC score and stays there.

    python benchmarks/time_to_score.py data/hopper-medium.hdf5 > results/time-to-score.csv

AutoBRAC and then our JAX TD3+BC train on one core. benchmarks/README.md has the method.
"""

import argparse
import contextlib
import csv
import itertools
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from contestant import Contestant, pinned
from environments import PEERS, ROOT, Unavailable, peer_python
from figures import Table, hardware
from progress import METRICS
from workloads import JAX

ENV = "hopper-medium-v2"


class Evaluation(NamedTuple):
    seconds: float  # since the command
    updates: int
    score: float


def published_score() -> float:
    with (ROOT / "tools/_report/published.csv").open(encoding="utf-8") as file:
        rows = {(row["task"], row["method"], row["source"]): row for row in csv.DictReader(file)}
    return float(rows[ENV, "TD3+BC", "CORL"]["mean"])


def logged_scores(path: Path) -> list[dict]:
    *whole_lines, _ = (path.read_text() if path.exists() else "").split("\n")
    return [json.loads(line) for line in whole_lines if '"eval/score"' in line]


def watch(command: list[str], folder: Path, limit: float) -> list[Evaluation]:
    """Each evaluation, with the time at which it was logged. The compiler's cache starts empty."""
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
    seen: list[Evaluation] = []
    start = time.perf_counter()
    with pinned(1):
        run = Contestant(command, folder, variables)
    with contextlib.closing(run):
        while run.process.poll() is None and time.perf_counter() - start < limit:
            time.sleep(0.1)
            for row in logged_scores(folder / METRICS)[len(seen) :]:
                seen.append(Evaluation(time.perf_counter() - start, row["step"], row["eval/score"]))
        if run.process.returncode or not seen:
            raise Unavailable(f"it gave no score:\n{run.output()[-2000:]}")
    return seen


def summary(seen: list[Evaluation], target: float) -> dict[str, str]:
    reached = [each for each in seen if each.score >= target]
    stayed = list(itertools.takewhile(lambda each: each.score >= target, reversed(seen)))
    last = seen[-1]
    never = f"over {last.seconds:.0f}"
    return {
        f"First at {target:.1f} or more, s": f"{reached[0].seconds:.0f}" if reached else never,
        "Stays there from, s": f"{stayed[-1].seconds:.0f}" if stayed else never,
        "Watched for, s": f"{last.seconds:.0f}",
        "Updates by then": f"{last.updates:,}",
        "Last score": f"{last.score:.1f}",
    }


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("dataset", type=Path, help=f"the HDF5 file of {ENV}")
    add("--seed", type=int, default=0)
    add("--limit", type=float, default=math.inf, help="seconds after which a run is ended")
    add("--peers", type=Path, default=PEERS, help="where JAX installs")
    options = parser.parse_args()
    flags = [f"--env={ENV}", f"--dataset={options.dataset.resolve()}", f"--seed={options.seed}"]
    table = Table(hardware(threads=1))
    try:
        ours = [sys.executable, ROOT / "offline/autobrac.py", "--run-dir=run"]
        jax = [peer_python(JAX, options.peers), ROOT / "benchmarks/jax_training.py"]
        for name, command in (("AutoBRAC", ours), ("TD3+BC in JAX", jax)):
            with tempfile.TemporaryDirectory() as folder:
                seen = watch([*map(str, command), *flags], Path(folder, "work"), options.limit)
            curve = [f"{each.score:.1f} at {each.seconds:.0f} s" for each in seen]
            print(f"{name}: {', '.join(curve)}", file=sys.stderr)
            table.add({"Method": name, **summary(seen, published_score())})
    except Unavailable as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
