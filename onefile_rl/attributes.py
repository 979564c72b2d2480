"""Looking inside an agent or a buffer for all that it holds, however deep."""

import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MODULE_INTERNALS = set(vars(nn.Module()))
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Slot(NamedTuple):
    """A place, `holder[key]`, and what it held when it was found."""

    name: str
    holder: Any
    key: Any
    value: Any


def slots_in(value: Any) -> list[tuple[Any, Any, Any]]:
    """The label, holder and key of each thing directly inside a value."""
    if isinstance(value, torch.optim.Optimizer):
        groups = enumerate(value.param_groups)
        return [
            (f"{key}{k}", group, key) for k, group in groups for key in group if key != "params"
        ]
    if isinstance(value, nn.Module):
        holders = (vars(value), value._parameters, value._buffers, value._modules)
        return [(key, each, key) for each in holders for key in each if key not in MODULE_INTERNALS]
    if isinstance(value, list | tuple | deque):
        labels = getattr(value, "_fields", range(len(value)))
        return [(label, value, k) for k, label in enumerate(labels)]
    if isinstance(value, (Tensor, *CODE)):
        return []
    holder = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [(key, holder, key) for key in holder]


def walk(value: Any, prefix: str = "", seen: set[int] | None = None) -> Iterator[Slot]:
    """Everything that a value holds, by dotted name."""
    seen = set() if seen is None else seen
    if id(value) not in seen:
        seen.add(id(value))
        for label, holder, key in slots_in(value):
            yield Slot(f"{prefix}{label}", holder, key, holder[key])
            yield from walk(holder[key], f"{prefix}{label}.", seen)


def held(value: Any, kind: type, prefix: str = "") -> dict[str, Any]:
    return {slot.name: slot.value for slot in walk(value, prefix) if isinstance(slot.value, kind)}
