"""Try every shipped script eagerly, graphed, compiled and resumed, and print a table of agreement and speed.

    python tools/check.py --all --device cuda
    python tools/check.py --all --device cpu iql my_idea.py

The table is Markdown, to paste into a report. The exit code is 1 if anything disagrees or could not be tried.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from _scripts.shipped import ROOT, SCRIPTS
from _sweep.local import cores
from _sweep.manifest import UserError
from _sweep.plan import find_script

# Rounding grows as Adam divides by small moments, so a faithful run is close and not equal
TOLERANCE = 0.05
TIMEOUT = 1800  # seconds for one script
HOST_BYTES = 3e9  # that a trial may take, with its compiler
GPU_BYTES = 2e9  # and on the GPU, with its CUDA context
AGREEMENTS = {
    "eager": "Eager",
    "graphed": "Graphed",
    "compiled": "Compiled",
    "compiled_to_eager": "Compiled, resumed eagerly",
    "devices": "Across devices",
}
TIMES = {
    "eager_ms": "Eager, ms",
    "graphed_ms": "Graphed, ms",
    "compiled_ms": "Compiled, ms",
    "compiling_s": "Compiling, s",
}
LEGEND = f"""
A figure of agreement is the distance from the eager run's final weights, as a share of how far training moved them,
in the network where that is largest. Above {TOLERANCE} it is a disagreement. Across devices, a resumed run must restore
every tensor exactly and finish. Times are for one update at the script's default sizes (Atari: batches of 32), with
Reacher's inputs for the offline scripts and Pendulum's for the online ones. The compiled run draws eager PyTorch's
random numbers, which costs it a little speed."""
ON_CPU = "On a CPU, a stand-in takes the place of the CUDA graph, and both devices are the CPU."


def try_script(path: Path, device: str) -> dict[str, Any]:
    environment = os.environ | {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-P", "-m", "_check.trial", str(path), device]
    try:
        process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        return {"eager": {"fault": f"the trial took over {TIMEOUT} s"}}
    print(f"tried {path.name}", file=sys.stderr, flush=True)
    for line in reversed(process.stdout.splitlines()):  # what it found stands, even if CUDA crashes on the way out
        if line.startswith('{"eager'):
            return json.loads(line)
    return {"eager": {"fault": f"the trial ended with code {process.returncode}:\n{process.stderr[-2000:]}"}}


def fault_in(value: Any) -> str | None:
    if isinstance(value, dict):
        return value["fault"]
    if isinstance(value, float) and value > TOLERANCE:
        return f"its weights are {value:.2g} from the eager run's"
    return None


def cell(value: Any) -> str:
    if fault_in(value):
        return "**FAIL**"
    if isinstance(value, float):
        return f"{value:.0e}" if value else "exact"
    return value or "–"


def figure(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def table(results: dict[str, dict[str, Any]]) -> str:
    heading = ["Script", *AGREEMENTS.values(), *TIMES.values()]
    rows = [heading, ["---"] * len(heading)]
    for name, found in results.items():
        agreements = [cell(found.get(key)) for key in AGREEMENTS]
        rows.append([name.replace("|", "\\|"), *agreements, *(figure(found.get(key)) for key in TIMES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def faults(results: dict[str, dict[str, Any]]) -> list[str]:
    found = [
        (name, title, fault_in(each.get(key))) for name, each in results.items() for key, title in AGREEMENTS.items()
    ]
    return [f"FAIL  {name}, {title.lower()}: {fault}" for name, title, fault in found if fault]


def check_device(device: str) -> None:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {device}")
    card = int(device.partition(":")[2] or 0)
    if device != "cpu" and not (torch.cuda.is_available() and card < torch.cuda.device_count()):
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise UserError(f"--device {device} is not available to PyTorch {torch.__version__}, built for {build}")


def usual_jobs(device: str) -> int:
    """Most of a trial is the compiler, which takes one core."""
    limits = [cores(), psutil.virtual_memory().available / HOST_BYTES]
    if device != "cpu":
        free, _ = torch.cuda.mem_get_info(device)
        limits.append(free / GPU_BYTES)
    return max(1, int(min(limits)))


def hardware(device: str) -> str:
    parts = [f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {cores()} cores"]
    if device != "cpu":
        parts.insert(0, f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}")
    return "; ".join([*parts, f"PyTorch {torch.__version__}", f"Python {platform.python_version()}"])


def main(words: list[str]) -> int:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("check.py --all", description=__doc__, formatter_class=style)
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help="files, or shipped scripts by name; default: all")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: cuda if there is one")
    parser.add_argument("--jobs", type=int, metavar="N", help="scripts at a time; default: as cores and memory allow")
    options = parser.parse_intermixed_args(words)
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        check_device(device)
        paths = {name: find_script(name) for name in options.scripts} or {name: ROOT / name for name in SCRIPTS}
    except UserError as error:
        sys.exit(f"error: {error}")
    jobs = min(options.jobs or usual_jobs(device), len(paths))
    print(f"trying {len(paths)} on {device}, {jobs} at a time; each takes a minute or two", file=sys.stderr, flush=True)
    start = time.monotonic()
    with ThreadPoolExecutor(jobs) as pool:
        results = dict(zip(paths, pool.map(lambda path: try_script(path, device), paths.values()), strict=True))
    print(f"{hardware(device)}; {jobs} at a time; {time.monotonic() - start:.0f} s\n")
    print(table(results))
    print(LEGEND, *[ON_CPU] * (device == "cpu"))
    for line in faults(results):
        print(f"\n{line}")
    return 1 if faults(results) else 0
