"""Measure a script's own `train` from inside its process, and print the figures as JSON. speed.py runs this file."""

import argparse
import contextlib
import functools
import itertools
import json
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import tyro
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from _scripts.shipped import load_script

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def train(script: Any, flags: list[str], on_step: Callable[[int], None]) -> None:
    """Train, calling `on_step` with the count after every step, and leave before the final evaluation."""

    class Run(script.Run):
        def advance(run, *args: Any) -> None:
            super().advance(*args)
            on_step(run.step)

        def finish(run, play: Any) -> None:
            pass

    script.Run = Run
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        script.train(tyro.cli(script.Args, args=[*flags, "--eval-every", "0", "--run-dir", folder]))


def speed(script: Any, flags: list[str], warm_up: int, window: int) -> dict[str, Any]:
    """The rate and the resident memory in each window of steps after the warm-up."""
    marks: list[tuple[int, float, int]] = []

    def mark(step: int) -> None:
        if step >= warm_up + len(marks) * window:
            marks.append((step, clock(), psutil.Process().memory_info().rss))

    train(script, flags, mark)
    rates = [(after[0] - before[0]) / (after[1] - before[1]) for before, after in itertools.pairwise(marks)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"rates": rates, "memory": [each[2] for each in marks[1:]], "peak": peak}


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
    times = []
    for _ in range(7):
        start = clock()
        for _ in range(10):
            call()
        times.append((clock() - start) / 10)
    return min(times)


def floor(script: Any, flags: list[str], warm_up: int, window: int) -> dict[str, Any]:
    """The seconds that a step's products take alone, each at its best: repeated, with its inputs in the cache."""
    products, steps = Products(), [warm_up]

    def count(step: int) -> None:
        if step <= warm_up:
            products.counts.clear()
            steps.clear()
        steps.append(step)

    with products:
        train(script, flags, count)
    seconds = sum(n * best_time(products.calls[key]) for key, n in products.counts.items())
    return {"seconds": seconds / (steps[-1] - steps[0])}


def profile(script: Any, flags: list[str], warm_up: int, window: int) -> dict[str, Any]:
    """The shares of the time after the warm-up that go to products, other kernels and the simulator, as they run."""
    profiler, simulator, make_env = torch.profiler.profile(), [0.0], script.make_env
    times: list[float] = []

    def timed(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = method(*args, **kwargs)
        simulator[0] += (time.perf_counter() - start) if times else 0
        return result

    def make_timed_env(*args: Any, **kwargs: Any) -> Any:
        env = make_env(*args, **kwargs)
        env.step, env.reset = functools.partial(timed, env.step), functools.partial(timed, env.reset)
        return env

    def mark(step: int) -> None:
        if step >= warm_up:
            if not times:
                profiler.start()
            times.append(clock())

    script.make_env = make_timed_env
    train(script, flags, mark)
    profiler.stop()
    unit = "device" if torch.cuda.is_initialized() else "cpu"
    ops = {op.key.removeprefix("aten::"): op for op in profiler.key_averages() if op.key.startswith("aten::")}
    products = sum(getattr(ops[name], f"{unit}_time_total") for name in PRODUCTS & ops.keys()) / 1e6
    kernels = sum(getattr(op, f"self_{unit}_time_total") for op in ops.values()) / 1e6
    parts = {"products": products, "other kernels": kernels - products, "simulator": simulator[0]}
    return {part: seconds / (times[-1] - times[0]) for part, seconds in parts.items()}


def main() -> None:
    measures = {"speed": speed, "floor": floor, "profile": profile}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("warm_up", type=int)
    parser.add_argument("window", type=int)
    parser.add_argument("script", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    script = load_script(options.script)
    try:
        print(json.dumps(measures[options.measure](script, options.flags, options.warm_up, options.window)))
    except script.UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
