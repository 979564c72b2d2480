"""A script's own `train` as a contestant, paused between rounds. speed.py runs this file."""

import argparse
import contextlib
import functools
import math
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import psutil
import torch
import tyro
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from _scripts.shipped import load_script
from _speed.rounds import cpu_seconds, reply, requests

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
# A measure yields to let training go on, and is sent the run's count of steps each time that moves
Measure = Generator[None, int, Any]


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Products(TorchDispatchMode):
    """Counts matrix products by their shapes, and keeps one call of each to time."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, str]] = Counter()
        self.calls: dict[tuple[str, str], Callable[[], Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if (name := op.overloadpacket.__name__) in PRODUCTS:
            key = name, str([(x.shape, x.stride()) if torch.is_tensor(x) else x for x in tree_leaves(args)])
            self.counts[key] += 1
            self.calls.setdefault(key, functools.partial(op, *args, **kwargs or {}))
        return op(*args, **kwargs or {})


@torch.no_grad()
def best_time(call: Callable[[], Any]) -> float:
    times: list[float] = []
    repeats = 1
    for _ in range(7):
        start = clock()
        for _ in range(repeats):
            call()
        times.append((clock() - start) / repeats)
        repeats = 10 if min(times) < 2e-3 else 1
    return min(times)


class Contestant:
    def __init__(self, script: Any, unit: int) -> None:
        self.script = script
        self.unit = unit  # the fewest steps that hold each kind of work in its true share
        self.step = 0
        self.updates: list[Any] = []  # each Graphed
        self.notes: list[str] = []
        self.simulator = 0.0  # seconds
        self.started = 0.0

    def take(self, seconds: float) -> Measure:
        """Whole units of steps, for that long. Returns how many steps."""
        first = self.step
        start = time.perf_counter()
        while True:
            goal = self.step + self.unit
            while self.step < goal:
                self.step = yield
            if time.perf_counter() - start >= seconds:
                return self.step - first

    def speed(self, seconds: float) -> Measure:
        start = clock()
        steps = yield from self.take(seconds)
        return {"rate": steps / (clock() - start), "memory": psutil.Process().memory_info().rss}

    def floor(self, seconds: float) -> Measure:
        """The seconds that a step's products take alone, each at its best: repeated, with its inputs in the cache."""
        with Products() as products:
            steps = yield from self.take(0)
        return {"seconds": sum(n * best_time(products.calls[key]) for key, n in products.counts.items()) / steps}

    def profile(self, seconds: float) -> Measure:
        """The shares of the time that go to products, other kernels and the simulator, as they run."""
        self.simulator = 0.0
        with torch.profiler.profile() as profiler:
            start = clock()
            yield from self.take(seconds / 4)
            whole = clock() - start
        unit = "device" if torch.cuda.is_initialized() else "cpu"
        ops = {op.key.removeprefix("aten::"): op for op in profiler.key_averages() if op.key.startswith("aten::")}
        products = sum(getattr(ops[name], f"{unit}_time_total") for name in PRODUCTS & ops.keys()) / 1e6
        kernels = sum(getattr(op, f"self_{unit}_time_total") for op in ops.values()) / 1e6
        parts = {"products": products, "other kernels": kernels - products, "simulator": self.simulator}
        return {"shares": {part: spent / whole for part, spent in parts.items()}}

    def serve(self, warm_up: int) -> Measure:
        while self.step < warm_up:
            self.step = yield
        clock()
        compiled = any(getattr(update, "compiled", None) for update in self.updates)
        reply(warm_up=cpu_seconds() - self.started, compiled=compiled, notes=self.notes)
        for measure, seconds in requests():
            reply(**(yield from getattr(self, measure)(seconds)))

    def hear(self, message: str) -> None:
        if "eagerly" in message:
            self.notes.append(message)

    def time_simulator(self) -> None:
        make_env = self.script.make_env

        def timed(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **options)
            self.simulator += time.perf_counter() - start
            return result

        def make_timed_env(*args: Any, **options: Any) -> Any:
            env = make_env(*args, **options)
            env.step = functools.partial(timed, env.step)
            env.reset = functools.partial(timed, env.reset)
            return env

        self.script.make_env = make_timed_env

    def train(self, flags: list[str], warm_up: int) -> None:
        """Until the requests end."""
        script = self.script
        server = self.serve(warm_up)
        next(server)

        class Run(script.Run):  # type: ignore[name-defined]
            def __enter__(run) -> Any:
                super().__enter__()
                self.started = cpu_seconds()
                return run

            def advance(run, *args: Any, **options: Any) -> None:
                super().advance(*args, **options)
                server.send(run.step)

        class Graphed(script.Graphed):  # type: ignore[name-defined]
            def __init__(graphed, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options)
                self.updates.append(graphed)

        script.Run = Run
        script.Graphed = Graphed
        script.say = self.hear
        script.CHECKPOINT_SECONDS = math.inf  # most of the clock's time is the others' rounds
        with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.suppress(StopIteration):
            script.train(tyro.cli(script.Args, args=[*flags, "--eval-every", "0", "--run-dir", folder]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-simulator", action="store_true")
    parser.add_argument("warm_up", type=int)
    parser.add_argument("unit", type=int)
    parser.add_argument("script", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    contestant = Contestant(load_script(options.script), options.unit)
    if options.time_simulator:
        contestant.time_simulator()
    try:
        contestant.train(options.flags, options.warm_up)
    except contestant.script.UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
