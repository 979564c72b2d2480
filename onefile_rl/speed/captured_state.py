"""What an update reads from Python, all of which a compiled or recorded one has frozen into it.

The search starts at the update's function. It follows closures, globals, methods and attributes,
but only by names that the code found so far mentions. So a buffer may count its rows in Python,
as long as the update never looks at that count.
"""

import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..attributes import Slot, slots_in

LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "gymnasium", "tqdm"} - {"__main__"}
CONTAINERS = (list, tuple, dict, set, deque)
HIDDEN_STATE = (np.ndarray, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)


class Cell:
    """A closure's variable, as a holder."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, _: str) -> Any:
        return self.cell.cell_contents


def package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0]


def names_in(code: types.CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    texts = [each for each in code.co_consts if isinstance(each, str)]  # as in getattr(x, "name")
    return {*code.co_names, *texts}.union(*map(names_in, inner))


def parts_of(value: Any, names: set[str]) -> list[tuple[Any, Any, Any]]:
    """As `slots_in`, but with code too. The names that a function mentions are added to `names`."""
    if isinstance(value, types.MethodType):
        return [("", [value.__self__], 0), ("", [value.__func__], 0)]
    if isinstance(value, functools.partial):
        return [("", [part], 0) for part in (value.func, value.args, value.keywords)]
    if isinstance(value, property | staticmethod | classmethod):
        return [("", [value.fget if isinstance(value, property) else value.__func__], 0)]
    if isinstance(value, types.FunctionType):
        function = inspect.unwrap(value)
        if package_of(function) in LIBRARIES:
            return []
        mentioned = names_in(function.__code__)
        names |= mentioned
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        parts: list = [(name, Cell(cell), name) for name, cell in cells if cell != types.CellType()]
        shared = function.__globals__
        return parts + [(name, shared, name) for name in sorted(mentioned & shared.keys())]
    if isinstance(value, type | types.ModuleType):
        own = {} if package_of(value) in LIBRARIES else vars(value)
        return [(name, own, name) for name in own if name in names]
    parts = slots_in(value)
    is_torch = package_of(type(value)) == "torch"  # its code is not searched, and may read anything
    if not (isinstance(value, (*CONTAINERS, torch.optim.Optimizer)) or is_torch):
        parts = [part for part in parts if part[0] in names]
    return parts + [("", [kind], 0) for kind in type(value).__mro__]


def search(value: Any, path: str, names: set[str], seen: set[int]) -> Iterator[Slot]:
    if id(value) not in seen:
        seen.add(id(value))
        for label, holder, key in parts_of(value, names):
            name = f"{path}.{label}".strip(".")
            yield Slot(name, holder, key, holder[key])
            yield from search(holder[key], name, names, seen)


class CapturedState:
    """The places that `update` may read, with what they hold now."""

    def __init__(self, update: Callable) -> None:
        names = {"forward", "__call__", "__getitem__", "__len__", "__iter__", "__next__"}
        known = 0
        while len(names) > known:
            known = len(names)
            self.slots = list(search(update, "", names, set()))
        code = (type, types.ModuleType, types.FunctionType)
        self.watched = [slot for slot in self.slots if not isinstance(slot.value, code)]
        self.sizes = [(x, len(x.value)) for x in self.slots if isinstance(x.value, CONTAINERS)]

    def changed(self) -> str | None:
        """The name of one that holds something else by now."""
        for slot, size in self.sizes:
            if len(slot.value) != size:
                return slot.name
        for name, holder, key, then in self.watched:
            now = holder[key]
            if now is not then and not (type(now) in (int, float, str) and now == then):
                return name
        return None

    def unwatchable(self) -> str | None:
        """The name of one that can change without being replaced, and is no tensor."""
        return next((x.name for x in self.slots if isinstance(x.value, HIDDEN_STATE)), None)

    def tensors(self) -> list[torch.Tensor]:
        """All that the update may change."""
        found = []
        for slot in self.slots:
            if isinstance(slot.value, torch.Tensor):
                found.append(slot.value)
            elif isinstance(slot.value, torch.nn.Module):
                found += [*slot.value.parameters(), *slot.value.buffers()]
            elif isinstance(slot.value, torch.optim.Optimizer):
                for weight, state in slot.value.state.items():
                    found += [weight, *filter(torch.is_tensor, state.values())]
        return list({id(tensor): tensor for tensor in found}.values())
