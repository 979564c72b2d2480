"""Running an update as fast as is safe: compiled, as a CUDA graph, both or neither."""

import ctypes
import os
import pickle
import platform
import random
import types
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..messages import first_line, say
from .captured_state import CapturedState
from .graphs import Graph, Metrics, Trial

COMPILE_FROM = 30_000  # updates, which repay the minute that compiling takes
WARM_UP = 3  # real updates before one is recorded
LARGE = 2**26  # bytes of a tensor that is taken for data, and not copied, unless it has changed


class Settings(Protocol):
    compile: bool | None
    cuda_graph: bool

    @property
    def precision(self) -> str: ...


def accelerate(
    step: Callable[..., Metrics], agent: nn.Module, args: Settings, updates: int
) -> "Update":
    """`step`, as fast as the flags allow. The run is to call it about `updates` times."""
    compiled = updates >= COMPILE_FROM if args.compile is None else args.compile
    return Update(step, agent, args.cuda_graph, compiled, args.precision == "bfloat16")


def keep_freed_memory() -> None:
    """The C library hands large blocks back to the system when they are freed, and the next update
    then takes a page fault for every 4 kB of its activations."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def host_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


class Update:
    """Calls `step`, compiled whole if asked. On a GPU, after a few real calls, it replays a CUDA
    graph of it. Each distinct argument, such as whether the actor steps, gets its own graph."""

    def __init__(
        self,
        step: Callable[..., Metrics],
        agent: nn.Module,
        graphed: bool,
        compiled: bool,
        bfloat16: bool,
    ) -> None:
        keep_freed_memory()
        self.step = step
        self.device = device = next(agent.parameters()).device.type
        self.graphed = graphed and (device == "cuda" or "ONEFILE_RL_CPU_GRAPH" in os.environ)

        def eager(*variant: Hashable) -> Metrics:
            # Without autocast's cache, which would go on serving weights from before a step
            with torch.autocast(device, torch.bfloat16, bfloat16, cache_enabled=False):
                metrics = step(*variant)
            return {key: x.detach() if isinstance(x, Tensor) else x for key, x in metrics.items()}

        self.eager = eager
        self.compiled = compile_whole(eager, device) if compiled else None
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, Graph] = {}
        self.captured: CapturedState | None = None
        self.versions: dict[int, int] = {}
        self.obstacle: str | None = None  # what keeps the update off the fast path
        # Compiled updates round otherwise than eager ones. So once an update has left the fast
        # path, the agent's checkpoint says so, and a resumed run does not go back to it.
        self.known_obstacles = vars(agent).setdefault("_obstacles", {})
        self.name = getattr(step, "__qualname__", "")

    def __call__(self, *variant: Hashable) -> Metrics:
        if self.obstacle is None:
            self.look_for_obstacle()
        if self.obstacle:
            return self.eager(*variant)
        self.calls[variant] += 1
        if variant in self.graphs:
            return self.graphs[variant]()
        if self.calls[variant] <= WARM_UP:
            return self.warm_up(variant)
        return self.record(variant) if self.graphed else self.run(variant)

    def look_for_obstacle(self) -> None:
        if self.name in self.known_obstacles:
            self.slow_down(self.known_obstacles[self.name])
        elif self.captured and (name := self.captured.changed()):
            self.slow_down(f"`{name}` changes in Python")

    def warm_up(self, variant: tuple) -> Metrics:
        self.captured = CapturedState(self.step)
        self.versions = {id(x): x._version for x in self.captured.tensors()} | self.versions
        before = host_generators()
        if self.compiled and self.calls.total() == 1:
            say("compiling the update, which takes about a minute the first time")
        metrics = self.run(variant)
        if self.graphed and host_generators() != before:
            self.slow_down("the update draws from NumPy's or Python's generator")
        elif self.graphed and (name := self.captured.unwatchable()):
            self.slow_down(f"the update reads `{name}`, which is no tensor and may change")
        return metrics

    def record(self, variant: tuple) -> Metrics:
        """Make a real update, and keep a graph of it only if that does the same."""
        tensors = CapturedState(self.step).tensors()
        changing = [
            x for x in tensors if x.nbytes < LARGE or x._version != self.versions.get(id(x))
        ]
        trial = Trial(changing)
        try:
            graph = trial.record(lambda: self.run(variant), self.device)
        except RuntimeError as error:
            self.slow_down(f"graph capture failed ({first_line(error.__context__ or error)})")
            return self.eager(*variant)
        metrics = self.run(variant)
        if trial.replay_was_right():
            self.graphs[variant] = graph
        else:
            self.slow_down("a recording of the update does not compute what the update does")
        return metrics

    def run(self, variant: tuple) -> Metrics:
        if self.compiled:
            try:
                return self.compiled(*variant)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.compiled = None
                unless = ", unless a CUDA graph of it proves equal" if self.graphed else ""
                reason = first_line(error)
                say(f"note: the update cannot be compiled, so it runs eagerly{unless}: {reason}")
        return self.eager(*variant)

    def slow_down(self, obstacle: str) -> None:
        self.obstacle = self.known_obstacles[self.name] = obstacle
        self.graphs.clear()
        say(f"note: {obstacle}, so updates run eagerly, without the speed of --compile or graphs")


def compile_whole(function: Callable[..., Metrics], device: str) -> Callable[..., Metrics]:
    # The compiler keeps a few versions of each piece of code and then gives up. With its own copy
    # of the code, an update does not share that allowance with earlier runs in this process.
    code = function.__code__.replace()
    function = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    if "ONEFILE_RL_TRACE" in os.environ:
        compiled = torch.compile(function, fullgraph=True, dynamic=False, backend="eager")
    else:
        from . import sparse  # only now, since the compiler is slow to import

        options: dict = {"compile_threads": 1, "deterministic": True}  # no kernel wins by timing
        if device == "cpu":  # where PyTorch's own random numbers are quicker than the compiler's
            options |= {"fallback_random": True, **sparse.options()}
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    # Gradients are traced with the rest, and a change to a Python value is an error at once
    tracing = torch._dynamo.config.patch(trace_autograd_ops=True, side_effect_replay_policy="error")
    return tracing(compiled)
