"""A stand-in for CUDA graph capture that works on the CPU.

Like a graph, it keeps the operators of one update with the very tensors that they used, and runs no Python on replay.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def reads_on_host(operator: Any, args: tuple) -> bool:
    """Whether the CPU has to see a tensor's values: for a number, or for the shape of the result."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple] = []
        self.originals: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if reads_on_host(operator, args):
            raise RuntimeError(f"update reads a tensor on the host ({operator}), which a graph cannot do")
        if operator._schema.is_mutable:
            for storage in (tensor.untyped_storage() for tensor in tensors((args, kwargs))):
                if storage.data_ptr() not in self.originals:
                    self.originals[storage.data_ptr()] = storage, storage.clone()
        result = operator(*args, **kwargs or {})
        if tensors((args, kwargs, result)) and not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            # Aliases, so that a later change of shape in place does not reach back into the tape
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for operator, args, kwargs, result in self.calls:
            for recorded, fresh in zip(tensors(result), tensors(operator(*args, **kwargs)), strict=True):
                if recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)


def capture(update: Callable[[], dict]) -> tuple[Callable[[], None], dict]:
    """Replaces a script's `capture`. Real capture runs nothing, so what the recording changed is put back."""
    tape = Tape()
    try:
        with torch.random.fork_rng([]), tape:
            return tape.replay, update()
    finally:
        for storage, original in tape.originals.values():
            storage.copy_(original)
