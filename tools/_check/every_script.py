"""Run every script eagerly, graphed, compiled and resumed, and tabulate agreement and speed.

    python tools/check.py --all --device cuda
    python tools/check.py --all --device cpu iql my_idea.py

The table is Markdown. The exit code is 1 if anything disagrees or could not be tried.
"""

import collections
import math
import multiprocessing
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from onefile_rl import runs
from onefile_rl.messages import UserError
from onefile_rl.runs.stored import read_json

from .._command import new_parser
from .._report.formats import markdown_lines, markdown_text
from .._scripts import forked
from .._scripts.shipped import SCRIPTS, find_script
from .._scripts.words import value_of
from .._sweep.local import cores
from .properties import CPU_GRAPH, Runs, Slow, weights

TOLERANCE = 0.05  # rounding grows as Adam divides by small moments, so a faithful run is only close
TRIAL_BYTES = 3e9  # of memory, with its compiler
AGREEMENTS = ["Eager", "Graphed", "Compiled", "Across devices"]
TIMES = ["Eager, ms", "Graphed, ms", "Compiled, ms"]
LEGEND = f"""
A figure of agreement is the distance from the eager run's weights, as a share of how far training
moved them, in the network where that is largest. Above {TOLERANCE} it is a disagreement. Times are
for one of --steps at the script's default sizes (Atari: batches of 8). The compiled run draws
eager PyTorch's random numbers, which costs it a little speed. On a CPU, a replay stands in for the
CUDA graph, and both devices are the CPU."""


def gap(folder: Path, eager: Path, first: Path) -> float:
    """Each network counts alone, or a target that failed to move would be lost among the others."""
    apart: dict[str, float] = collections.defaultdict(float)
    moved: dict[str, float] = collections.defaultdict(float)
    found, initial = weights(folder), weights(first)
    for name, expected in weights(eager).items():
        network = name.partition(".")[0]
        apart[network] += (found[name] - expected).square().sum().item()
        moved[network] += (expected - initial[name]).square().sum().item()
    return max(math.sqrt(apart[network] / (moved[network] + 1e-30)) for network in apart)


class Trial(Runs):
    """Each kind of run stops early to be compared, and then goes on to be timed."""

    def __init__(self, path: Path, device: str, scratch: Path) -> None:
        flags = [f"--device={device}", "--eval-every=0", "--log-every=1000000"]
        super().__init__(path, flags, scratch, narrow=False)
        steps = int(value_of(self.flags, "steps") or 0)
        self.turns = 16 if steps < 100 else 4  # calls of `advance`; a rollout is one
        self.flags += [f"--steps={steps * (3 if device == 'cpu' else 30)}"]
        self.on_cpu = device == "cpu"
        self.cells: dict[str, str] = {}
        self.faults: list[str] = []

    def compare(self, name: str, **settings: object) -> str:
        variables = CPU_GRAPH if self.on_cpu and name == "Graphed" else {}
        folder = self.train(name, variables, stop_after=self.turns, **settings)
        self.require_fast_path()
        shutil.copytree(folder, self.scratch / f"{name}-stopped")
        distance = gap(folder, self.scratch / "Eager-stopped", self.scratch / "first")
        if not variables:
            result = read_json(self.train(name, {}, **settings) / "result.json")
            self.cells[f"{name}, ms"] = f"{1000 / result['steps_per_second']:.3g}"
        if not distance <= TOLERANCE:
            raise UserError(f"its weights are {distance:.2g} from the eager run's")
        if name == "Eager":
            return "ok"
        return f"{distance:.0e}" if distance else "exact"

    def attempt(self, column: str) -> str:
        match column:
            case "Eager":
                self.train("first", stop_after=1, cuda_graph=False)
                return self.compare(column, cuda_graph=False)
            case "Graphed" | "Compiled":
                return self.compare(column, compile=column == "Compiled")
        self.train("first", stop_after=self.turns, device="cpu")  # with other random numbers
        self.train("first", stop_after=self.turns)
        self.require_fast_path()
        return "ok"


def try_script(path: Path, device: str) -> tuple[dict[str, str], list[str]]:
    import torch._inductor.config

    # In this worker, and so in the runs that it forks: eager PyTorch's draws, in their own order
    torch._inductor.config.fallback_random = True
    torch._inductor.config.reorder_for_locality = False
    torch._inductor.config.reorder_for_peak_memory = False
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(path, device, Path(scratch))
        for column in AGREEMENTS:
            try:
                trial.cells[column] = trial.attempt(column)
            except (UserError, Slow) as error:
                trial.cells[column] = "**FAIL**"
                trial.faults.append(f"FAIL  {path.name}, {column.lower()}: {error}")
                if column == "Eager":
                    break
    print(f"tried {path.name}", file=sys.stderr, flush=True)
    return trial.cells, trial.faults


def hardware(name: str) -> tuple[str, str, float]:
    """The device that a run would take, the machine in words, and the memory that is free."""
    _, device = runs.set_up(runs.Flags(device=name))
    parts = [f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"]
    parts += [f"{cores()} cores", f"PyTorch {torch.__version__}"]
    free = psutil.virtual_memory().available
    if device.type == "cuda":
        parts.insert(0, f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}")
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return str(device), "; ".join(parts), free


def main(words: list[str]) -> bool:
    parser = new_parser(__doc__, "check.py --all")
    parser.add_argument("scripts", nargs="*", help="files, or shipped scripts; default: all")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--jobs", type=int, help="at a time; default: as cores and memory allow")
    options = parser.parse_intermixed_args(words)
    names = options.scripts or SCRIPTS
    paths = list(map(find_script, names))
    device, machine, free = forked.ask(lambda: hardware(options.device))
    jobs = max(1, min(options.jobs or min(cores(), int(free / TRIAL_BYTES)), len(paths)))
    print(f"trying {len(paths)} on {device}; each takes a minute or two", file=sys.stderr)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        found = list(pool.map(try_script, paths, [device] * len(paths)))

    columns = AGREEMENTS + TIMES
    rows = [["Script", *columns]]
    for name, (cells, _) in zip(names, found, strict=True):
        rows.append([markdown_text(name), *(cells.get(column, "–") for column in columns)])
    print(f"{machine}; {jobs} at a time\n", *markdown_lines(rows), sep="\n")
    faults = [fault for _, each in found for fault in each]
    print(LEGEND, *faults, sep="\n\n")
    return not faults
