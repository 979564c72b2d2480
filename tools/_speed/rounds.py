"""A contestant's side of the timing. It says when it is ready, then answers each request with a line of JSON.

Peers import this file in their own environments, so it needs nothing beyond the standard library.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any


def cpu_seconds() -> float:
    """Of this process and the compilers that it has waited for."""
    return sum(os.times()[:4])


def reply(**figures: Any) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nreply {json.dumps(figures | {'peak': peak})}", file=sys.__stdout__, flush=True)


def requests() -> Iterator[tuple[str, float]]:
    """What to measure, and for about how many seconds."""
    for line in sys.stdin:
        measure, seconds = line.split()
        yield measure, float(seconds)


def serve(work: Callable[[], int], wait: Callable[[], Any] = lambda: None, warm_up: int = 1) -> None:
    """`work` takes some steps and says how many. `wait` returns once the device has done them."""
    start = cpu_seconds()
    for _ in range(warm_up):
        work()
    wait()
    reply(warm_up=cpu_seconds() - start)
    for _, seconds in requests():
        start = time.perf_counter()
        steps = work()
        while time.perf_counter() - start < seconds:
            steps += work()
        wait()
        reply(rate=steps / (time.perf_counter() - start))
