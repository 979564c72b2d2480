"""Recording an update as a CUDA graph, and showing that its replay is the update."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from ..generators import keeping_random_state
from .cpu_graph import CpuGraph

Metrics = dict[str, Tensor]
Graph = Callable[[], Metrics]


def capture(update: Callable[[], Metrics], device: str) -> Graph:
    graph: CpuGraph | torch.cuda.CUDAGraph
    if device == "cpu":
        with CpuGraph() as graph:
            metrics = update()
    else:
        gc.collect()  # an old graph that was freed during the capture would spoil it
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        before = generator.clone_state()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                metrics = update()
        except RuntimeError:
            generator.graphsafe_set_state(before)  # a failed capture leaves it unusable
            raise

    def replay() -> Metrics:
        graph.replay()
        return metrics

    return replay


class Trial:
    """Tries things on these tensors, and then puts them and the random state back."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]
        self.before = [tensor.clone() for tensor in self.tensors]

    def undo(self) -> None:
        for tensor, before in zip(self.tensors, self.before, strict=True):
            if not torch.equal(tensor, before):  # an expanded constant could not be written to
                tensor.copy_(before)

    def record(self, update: Callable[[], Metrics], device: str) -> Graph:
        try:
            with keeping_random_state():
                graph = capture(update, device)
            self.undo()  # whatever was not on the GPU has really run
            with keeping_random_state():
                graph()
            self.replayed = [tensor.clone() for tensor in self.tensors]
        finally:
            self.undo()
        return graph

    def replay_was_right(self) -> bool:
        """After a real update. A GPU may add in another order, so rounding is allowed for."""
        for real, replayed, before in zip(self.tensors, self.replayed, self.before, strict=True):
            error = (real.double() - replayed.double()).norm()
            if error > 1e-2 * (real.double() - before.double()).norm():
                return False
        return True
