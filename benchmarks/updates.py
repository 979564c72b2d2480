"""Time every script's update on one thread, as a share of the machine's best matrix product.

    python benchmarks/updates.py > results/updates.csv
    python benchmarks/updates.py fql hiql -- --no-compile

Flags after `--` go to each script. benchmarks/README.md has the method.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # once, for all the forks
from environments import ROOT, output
from figures import Table, hardware
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from workloads import made_up

from onefile_rl import speed
from onefile_rl.runs.flags import parse
from onefile_rl.speed import products, updates
from onefile_rl.tools._scripts.shipped import SCRIPTS, find_script, load_script

ALSO = ["autobrac --compile"]  # its run is too short to be compiled by default
MAZE = "pointmaze-medium-navigate-v0"


class Timing(NamedTuple):
    compiled: bool
    seconds: float  # for an update
    rate: float  # operations a second


class Operations(TorchDispatchMode):
    """Counts the floating-point operations in products and convolutions, and in nothing else."""

    total = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if formula := flop_registry.get(operator.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


def seconds_of(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def best_rate() -> float:
    """Operations a second in large products, by the quicker library."""
    square = torch.ones(768, 768)

    def rate() -> float:
        times = [seconds_of(lambda: square @ square) for _ in range(21)]
        return 2 * len(square) ** 3 / statistics.median(times)

    with products.onednn_products() if products.onednn_leads() else contextlib.nullcontext():
        chosen = rate()
    return max(chosen, rate())


class Clocked:
    """Stands in for an update in the script's own loop, and ends the process with its timing."""

    def __init__(self, update: updates.Update, seconds: float, pipe: Connection) -> None:
        self.update = update
        self.seconds = seconds
        self.pipe = pipe
        self.operations: dict[tuple, int] = {}
        self.calls: Counter[tuple] = Counter()
        self.spent = 0.0

    def __call__(self, *variant: Hashable) -> updates.Metrics:
        if variant not in self.operations:
            with Operations() as counted:
                self.update.eager(*variant)
            self.operations[variant] = counted.total
            for _ in range(updates.WARM_UP):
                self.update(*variant)
        start = time.process_time()
        metrics = self.update(*variant)
        self.spent += time.process_time() - start
        self.calls[variant] += 1
        if self.spent >= self.seconds:
            self.pipe.send(self.timing())
            os._exit(0)
        return metrics

    def timing(self) -> Timing:
        operations = sum(self.operations[key] * count for key, count in self.calls.items())
        compiled = self.update.compiled is not None
        return Timing(compiled, self.spent / self.calls.total(), operations / self.spent)


def task_flags(path: Path, folder: Path) -> list[str]:
    """A task of the script's kind that needs no download."""
    if path.stem == "her_ddpg":
        return []
    if path.parent.name == "online":
        return ["--env=HalfCheetah-v5"]
    if path.parent.name == "atari":
        return ["--env=breakout", f"--dataset={made_up('frames', folder)}"]
    if path.parent.name == "goal_conditioned":
        maze = folder / "maze.hdf5"
        if not maze.exists():
            recorder = ROOT / "tools/record_d4rl.py"
            output(sys.executable, recorder, f"--env={MAZE}", "--rows=3000", f"--out={maze}")
        return [f"--env={MAZE}", f"--dataset={maze}"]
    if path.stem.endswith("_adroit"):
        return ["--env=pen", f"--dataset={ROOT / 'samples/pen.hdf5'}"]
    batch = ["--batch-size=64"] * (path.stem == "dt")  # its default of 4096 is for a GPU
    return ["--env=halfcheetah", f"--dataset={made_up('cheetah', folder)}", *batch]


def train(path: Path, flags: list[str], seconds: float, pipe: Connection) -> None:
    accelerate = speed.accelerate
    vars(speed)["accelerate"] = lambda *a, **k: Clocked(accelerate(*a, **k), seconds, pipe)
    script = load_script(path)
    flags += ["--warmup-steps=2"] * hasattr(script.Args, "warmup_steps")
    sys.stdout = sys.stderr
    script.train(parse(script.Args, flags))


def measure(path: Path, flags: list[str], seconds: float, folder: Path) -> Timing:
    own = ["--device=cpu", "--eval-every=0", f"--run-dir={tempfile.mkdtemp(dir=folder)}"]
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = (path, [*task_flags(path, folder), *own, *flags], seconds, sender)
    process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    process.start()
    sender.close()
    process.join()
    if process.exitcode:
        sys.exit(f"error: {path.name} failed; the reason is above")
    return receiver.recv()


def main(words: list[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("scripts", nargs="*", help="files, or shipped scripts; default: all")
    parser.add_argument("--seconds", type=float, default=1.5, help="of timed updates for each")
    cut = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:cut])
    table = Table(hardware(threads=1))
    torch.set_num_threads(1)
    best = best_rate()
    with tempfile.TemporaryDirectory() as folder:
        for script in options.scripts or [*SCRIPTS, *ALSO]:
            name, *flags = script.split()
            path = find_script(name)
            timing = measure(path, flags + words[cut + 1 :], options.seconds, Path(folder))
            best = max(best, best_rate())  # a slow moment must not flatter a share
            row = {
                "Script": f"`{' '.join([path.stem, *flags])}`",
                "Runs": "compiled" if timing.compiled else "eagerly",
                "Milliseconds": f"{1000 * timing.seconds:.2f}",
                "GFLOP/s": f"{timing.rate / 1e9:.0f}",
                "Best product": f"{best / 1e9:.0f}",
                "Share": f"{timing.rate / best:.0%}",
            }
            table.add(row)


if __name__ == "__main__":
    main(sys.argv[1:])
