"""A stand-in for a CUDA graph that works on the CPU, to check a script without a GPU.

Like a graph, it keeps the operators of one update with the very tensors that they used, and runs
no Python on replay.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def reads_on_host(operator: Any, args: tuple) -> bool:
    """Whether the CPU has to see a tensor's values: for a number, or for the result's shape."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(reading & set(operator.tags))


class CpuGraph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if reads_on_host(operator, args):
            raise RuntimeError(f"the update reads a tensor on the host, in {operator}")
        result = operator(*args, **kwargs or {})
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if tensors((args, kwargs, result)) and not is_view:
            # Aliases, so that a later change of shape in place does not reach back into the record
            aliases = tree_map_only(Tensor, torch.detach, (args, kwargs or {}, result))
            self.calls.append((operator, *aliases))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for operator, args, kwargs, result in self.calls:
            results = tensors(operator(*args, **kwargs))
            for recorded, fresh in zip(tensors(result), results, strict=True):
                if recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)
