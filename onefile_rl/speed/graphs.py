"""Recording an update as a CUDA graph, and showing that its replay is the update."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..generators import keeping_random_state, random_state, set_random_state

Metrics = dict[str, Tensor]
Step = Callable[..., Metrics]
Graph = Callable[[], Metrics]


def capture(update: Callable[[], Metrics], device: str) -> Graph:
    graph: Any
    if device == "cpu":
        from .cpu_graph import CpuGraph  # only now, as it imports PyTorch's private modules

        with CpuGraph() as graph:
            metrics = update()
    else:
        gc.collect()  # an old graph that was freed during the capture would spoil it
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        before = generator.clone_state()
        graph = torch.cuda.CUDAGraph()
        # Graphs of one stream share cuBLAS's workspace, which the first of them to end frees:
        # github.com/pytorch/pytorch/issues/193402. A failed capture would not leave its stream.
        stream = torch.cuda.Stream()
        try:
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                metrics = update()
        except Exception:
            generator.graphsafe_set_state(before)  # a failed capture leaves it unusable
            raise

    def replay() -> Metrics:
        graph.replay()
        return metrics

    return replay


class Trial:
    """Notes these tensors and the random state before a real update, to repeat it as a graph."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]
        self.before = [tensor.clone() for tensor in self.tensors]
        self.random_state = random_state()

    def put(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self.tensors, values, strict=True):
            if not torch.equal(tensor, value):  # an expanded constant could not be written to
                tensor.copy_(value)

    def record(self, update: Callable[[], Metrics], device: str) -> Graph | None:
        """The graph, if its replay is right. Whatever happens, the real update's outcome stays."""
        real = [tensor.clone() for tensor in self.tensors]
        try:
            with keeping_random_state():
                graph = capture(update, device)
                self.put(self.before)
                set_random_state(self.random_state)
                graph()
            for replayed, after, before in zip(self.tensors, real, self.before, strict=True):
                error = (after.double() - replayed.double()).norm()  # a GPU adds in any order
                if error > 1e-2 * (after.double() - before.double()).norm():
                    return None
            return graph
        finally:
            self.put(real)
