"""Running an update as fast as is safe: compiled, as a CUDA graph, both or neither."""

import contextlib
import ctypes
import math
import os
import pickle
import platform
import random
from collections import Counter
from collections.abc import Hashable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..messages import first_line, say
from .captured_state import CapturedState
from .compiler import compile_whole
from .graphs import Graph, Metrics, Step, Trial
from .products import onednn_products, suits_onednn

COMPILE_FROM = 30_000  # updates, which repay the time that compiling takes
WARM_UP = 3  # real updates before one is recorded
LARGE = 2**26  # bytes of a tensor that is taken for data, and not copied, unless updates change it


class Settings(Protocol):
    compile: bool | None
    cuda_graph: bool

    @property
    def precision(self) -> str: ...


def accelerate(step: Step, agent: nn.Module, args: Settings, updates: int) -> "Update":
    """`step`, as fast as the flags allow. The run is to call it about `updates` times."""
    compiled = updates >= COMPILE_FROM if args.compile is None else args.compile
    return Update(step, agent, args, compiled)


class Obstacles(dict[str, str]):
    """What has taken each of an agent's updates off the fast path. Compiled updates round otherwise
    than eager ones, so a checkpoint keeps these entries, and a resumed run does not go back."""

    ran_compiled = False  # the latest update in this process; a checkpoint does not keep it


def ran_compiled(agent: nn.Module) -> bool:
    """Whether the agent's latest update really ran compiled, whatever the flags asked for."""
    return vars(agent).get("_obstacles", Obstacles).ran_compiled


def tune_allocator() -> None:
    """The C library hands large blocks back to the system when they are freed, and the next update
    then takes a page fault for every 4 kB of its activations. It also keeps small ones in lists
    that it must tidy before each large one, and oneDNN frees hundreds in each product."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(1, 0)  # M_MXFAST


def host_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


def version(tensor: Tensor) -> float:
    """Counts its changes. Without this private name, every tensor is taken to have changed."""
    return getattr(tensor, "_version", math.nan)


class Update:
    """Calls `step`, compiled whole if asked. On a GPU, after a few real calls, it replays a CUDA
    graph of it. Each distinct argument, such as whether the actor steps, gets its own graph."""

    def __init__(self, step: Step, agent: nn.Module, args: Settings, compiled: bool) -> None:
        tune_allocator()
        self.step = step
        self.device = device = next(agent.parameters()).device.type
        can_graph = device == "cuda" or "ONEFILE_RL_CPU_GRAPH" in os.environ
        self.graphed = args.cuda_graph and can_graph
        bfloat16 = args.precision == "bfloat16"

        def eager(*variant: Hashable) -> Metrics:
            # Without autocast's cache, which would go on serving weights from before a step
            lower = bfloat16 and torch.autocast(device, torch.bfloat16, cache_enabled=False)
            with lower or contextlib.nullcontext():
                metrics = step(*variant)
            return {key: x.detach() if isinstance(x, Tensor) else x for key, x in metrics.items()}

        self.eager = eager
        self.products = onednn_products if suits_onednn(agent) else contextlib.nullcontext
        self.compiled: Step | None = None
        try:
            if compiled:
                self.refusal = torch._dynamo.exc.TorchDynamoException  # before any of it has run
                self.compiled = compile_whole(eager, device)
        except Exception as error:
            self.stop_compiling(error)
        self.calls: Counter[tuple] = Counter()
        self.graphs: dict[tuple, Graph] = {}
        self.captured: CapturedState | None = None
        self.written: set[int] = set()  # the ids of the tensors that an update changes
        self.obstacle: str | None = None  # what keeps the update from being graphed, at least
        self.known_obstacles = vars(agent).setdefault("_obstacles", Obstacles())
        self.name = getattr(step, "__qualname__", "")

    def __call__(self, *variant: Hashable) -> Metrics:
        if self.compiled or not self.obstacle:
            self.look_for_obstacle()
        self.calls[variant] += 1
        with self.products():
            if variant in self.graphs:
                metrics = self.graphs[variant]()
            elif self.calls[variant] <= WARM_UP:
                metrics = self.warm_up(variant)
            else:
                metrics = self.record(variant) if self.graphed else self.run(variant)
        self.known_obstacles.ran_compiled = self.compiled is not None
        return metrics

    def look_for_obstacle(self) -> None:
        if self.name in self.known_obstacles:
            self.slow_down(self.known_obstacles[self.name])
        elif self.captured and (name := self.captured.changed()):
            self.slow_down(f"`{name}` changes in Python")

    def warm_up(self, variant: tuple) -> Metrics:
        self.captured = CapturedState(self.step)
        versions = [(x, version(x)) for x in self.captured.tensors()]
        before = host_generators()
        if self.compiled and self.calls.total() == 1:
            say("compiling the update, which can take a minute the first time")
        metrics = self.run(variant)
        self.written |= {id(x) for x, earlier in versions if version(x) != earlier}
        if self.graphed and host_generators() != before:
            self.stop_graphing("the update draws from NumPy's or Python's generator")
        elif self.graphed and (name := self.captured.unwatchable()):
            self.stop_graphing(f"the update reads `{name}`, which is no tensor and may change")
        return metrics

    def record(self, variant: tuple) -> Metrics:
        """Make a real update, and keep a graph of it only if that does the same. The real one comes
        first, so that the memory which it used is free again for the graph."""
        tensors = CapturedState(self.step).tensors()
        trial = Trial([x for x in tensors if x.nbytes < LARGE or id(x) in self.written])
        metrics = self.run(variant)
        try:
            if graph := trial.record(lambda: self.run(variant), self.device):
                self.graphs[variant] = graph
            else:
                self.stop_graphing("a recording of the update does not compute what it does")
        except Exception as error:  # the real update has just worked, so the fault is the graph's
            self.stop_graphing(f"graph capture failed ({first_line(error.__context__ or error)})")
        return metrics

    def run(self, variant: tuple) -> Metrics:
        if self.compiled:
            try:
                return self.compiled(*variant)
            except self.refusal as error:
                self.stop_compiling(error)
        return self.eager(*variant)

    def stop_compiling(self, error: Exception) -> None:
        self.compiled = None
        unless = ", unless a CUDA graph of it proves equal" if self.graphed else ""
        say(f"note: the update cannot be compiled, so it runs eagerly{unless}: {first_line(error)}")

    def stop_graphing(self, obstacle: str) -> None:
        """A graph changes no result, so a resumed run is free to try again."""
        self.obstacle = obstacle
        self.graphed = False
        self.graphs.clear()
        how = "compiled, but with no" if self.compiled else "eagerly, with no --compile and no"
        say(f"note: {obstacle}, so updates run {how} graph")

    def slow_down(self, obstacle: str) -> None:
        self.known_obstacles[self.name] = obstacle
        self.compiled = None
        self.stop_graphing(obstacle)
