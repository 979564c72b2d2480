"""Checkpoints: saving and restoring all that an agent holds, and what changes in its buffers."""

import contextlib
import io
import types
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import migration
from ..attributes import CODE, Slot, held, slots_in, walk
from ..files import Json, write
from ..generators import random_state, set_random_state
from ..messages import UserError, say
from .stored import FORMAT, read_checkpoint

CONTAINERS = {"dict": dict, "list": list, "tuple": tuple, "set": set, "deque": deque}
GENERATORS = (np.random.Generator, np.random.RandomState, torch.Generator)


def pack(value: Any) -> Any:
    """Plain data, in forms that load without running code. Anything else raises TypeError."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return "array", torch.from_numpy(np.array(value))
    if isinstance(value, bytearray):
        return "bytes", torch.from_numpy(np.array(value, np.uint8))
    if isinstance(value, dict):
        return "dict", [pack(item) for item in value.items()]
    if type(value) in CONTAINERS.values():
        return type(value).__name__, [pack(item) for item in value]
    raise TypeError(type(value))


def unpack(saved: Any, device: torch.device | str = "cpu") -> Any:
    if isinstance(saved, Tensor):
        return saved.detach().to(device)
    if not isinstance(saved, tuple):
        return saved
    kind, content = saved
    if kind == "array":
        return content.numpy()[()]
    if kind == "bytes":
        return bytearray(content.numpy())
    return CONTAINERS[kind]([unpack(item, device) for item in content])


def python_state(slots: Iterable[Slot]) -> Json:
    """The numbers, arrays, containers and random generators in these slots, packed."""
    found = {}
    inside = "?"  # the last container that was packed whole
    for name, holder, _, value in slots:
        if isinstance(value, np.random.Generator):
            value = value.bit_generator.state
        elif isinstance(value, torch.Generator):
            value = value.get_state().numpy()
        elif isinstance(value, np.random.RandomState):
            value = value.get_state()
        if not (name.startswith(inside) or isinstance(holder, tuple)):
            with contextlib.suppress(TypeError):
                found[name] = pack(value)
                inside = f"{name}."
    return found


def put(slot: Slot, value: Any) -> None:
    """In place where that is possible, so that whatever shares the old value sees the new one."""
    old = slot.value
    if isinstance(old, np.random.Generator):
        old.bit_generator.state = value
    elif isinstance(old, torch.Generator):
        old.set_state(torch.from_numpy(value))
    elif isinstance(old, np.random.RandomState):
        old.set_state(value)
    elif isinstance(old, np.ndarray) and old.shape == np.shape(value):
        old[...] = value
    elif isinstance(old, dict | set) and isinstance(value, dict | set):
        old.clear()
        old.update(value)
    elif isinstance(old, list | deque) and isinstance(value, list | deque):
        old.clear()
        old.extend(value)
    else:
        slot.holder[slot.key] = value


def is_unsavable(value: Any) -> bool:
    """Whether it may have a state that cannot be looked into or packed, as an iterator has."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "biufc"
    packed = (Tensor, int, float, str, bytearray, *GENERATORS, *CONTAINERS.values())
    constant = (*CODE, type(None), torch.device, torch.dtype, np.dtype, Path, range, slice, bytes)
    return not (isinstance(value, packed + constant) or callable(value) or slots_in(value))


def raw_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    """Of the content, which can change behind PyTorch's back through .data or a NumPy view. Sums
    along both sides of a table notice a shuffle too, and read gigabytes quickly on any device."""
    raw = raw_bytes(tensor)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = len(raw) - len(raw) % (8 * 1021)
    table = raw[:whole].view(torch.int64).view(-1, 1021)
    sums = torch.cat([table.sum(0), table.sum(1)]).view(torch.uint8)
    return zlib.crc32(torch.cat([sums, raw[whole:]]).cpu().numpy().data)


def fingerprint(packed: Any) -> Any:
    """Differs when a value has changed or a tensor has been replaced by another."""
    match packed:
        case Tensor():
            return id(packed)
        case ("array" | "bytes", content):
            return content.shape, checksum(content)
        case (kind, content):
            return kind, [fingerprint(item) for item in content]
    return repr(packed)


def in_buffer(name: str) -> bool:
    return name.startswith("(")


def diverged(name: str, step: int) -> UserError:
    return UserError(f"{name} is NaN or infinite at step {step}; the last good checkpoint is kept")


class State:
    """A buffer's state is named "(keyword).attribute". The dataset in it is not stored again."""

    def __init__(self, agent: nn.Module, **buffers: object) -> None:
        self.roots = {"": agent} | {f"({name}).": buffer for name, buffer in buffers.items()}
        self.device = next(agent.parameters()).device
        self.first_slots = self.slots()  # keeps their tensors alive, so that no id is used twice
        self.first = {name: fingerprint(x) for name, x in python_state(self.first_slots).items()}
        self.sums = {name: checksum(x) for name, x in self.all(Tensor).items() if in_buffer(name)}

    def slots(self) -> list[Slot]:
        seen: set[int] = set()
        return [slot for prefix, root in self.roots.items() for slot in walk(root, prefix, seen)]

    def all(self, kind: type) -> Json:
        return {slot.name: slot.value for slot in self.slots() if isinstance(slot.value, kind)}

    def save(self, folder: Path, progress: Json) -> None:
        tensors = self.all(Tensor)
        for name in self.sums.keys() & tensors.keys():
            if checksum(tensors[name]) == self.sums[name]:
                del tensors[name]
        optimizers = self.all(torch.optim.Optimizer)
        moments = {name: optimizer.state_dict()["state"] for name, optimizer in optimizers.items()}
        for name, x in (tensors | held(moments, Tensor)).items():
            learned = x.requires_grad or name not in tensors  # a bound, say, may well be infinite
            if x.isnan().any() or (learned and x.isinf().any()):
                raise diverged(name, progress["step"])

        values = python_state(self.slots())
        changed = [name for name, x in values.items() if fingerprint(x) != self.first.get(name)]
        for name in values.keys() - set(changed):
            if in_buffer(name) or name in tensors:
                del values[name]
        generators = random_state()
        generators["numpy_rng"] = pack(generators["numpy_rng"])
        state = {"format": FORMAT, **progress, **generators, "optimizers": moments}
        state |= {"agent": {name: tensor.detach() for name, tensor in tensors.items()}}
        state |= {"python": values, "changed": changed}
        content = io.BytesIO()
        torch.save(state, content)
        write(folder / "checkpoint.pt", content.getvalue())

    def load(self, folder: Path, to_train: bool) -> Json:
        """To train on, values that training never changed stay as the flags now set them. To act,
        everything is restored, since the agent was built without its data."""
        state = read_checkpoint(folder)
        slots = {slot.name: slot for slot in self.slots()}
        owners = {name: x.value for name, x in slots.items() if hasattr(x.value, "__dict__")}
        owners |= {prefix.removesuffix("."): root for prefix, root in self.roots.items()}
        names = state.get("changed" if to_train else "python", [])
        values = {name: unpack(state["python"][name], self.device) for name in names}
        for name, value in migration.collector_state(values).items():
            owner, _, attribute = name.rpartition(".")
            if name in slots:
                put(slots[name], value)
            else:  # training added the attribute
                setattr(owners.get(owner, types.SimpleNamespace()), attribute, value)

        for name, tensor in self.all(Tensor).items():
            saved = state["agent"].get(name)
            if saved is not None and saved.shape == tensor.shape:
                tensor.detach().copy_(saved)
            elif saved is not None and not to_train:  # it was sized by the data
                tensor.data = saved
            elif saved is not None or not in_buffer(name):
                raise misfit(folder, name)
        for name, optimizer in self.all(torch.optim.Optimizer).items() if to_train else ():
            groups = optimizer.param_groups
            fresh = optimizer.state_dict()
            saved = state["optimizers"].get(name, {})
            shapes = dict(enumerate(p.shape for group in groups for p in group["params"]))
            if any(x["exp_avg"].shape != shapes.get(k) for k, x in saved.items() if "exp_avg" in x):
                raise misfit(folder, name)  # fused Adam would crash on it
            optimizer.load_state_dict(fresh | {"state": fresh["state"] | saved})
            optimizer.param_groups = groups  # loading copies them, which cuts off a rate's tensor
        return state

    def resume(self, folder: Path) -> Json:
        state = self.load(folder, to_train=True)
        generators = random_state() | state  # the first release kept only PyTorch's
        if "numpy_rng" in state:
            generators["numpy_rng"] = unpack(state["numpy_rng"])
        set_random_state(generators)
        return state


def misfit(folder: Path, name: str) -> UserError:
    remedy = "use the script.py and settings beside it"
    return UserError(f"{folder}/checkpoint.pt does not fit this agent's {name}; {remedy}")


def load_checkpoint(run_dir: str | Path, agent: nn.Module) -> None:
    """Make an agent act as the saved one did."""
    State(agent).load(Path(run_dir).expanduser(), to_train=False)


def load_pretrained(run_dir: str | Path, agent: nn.Module) -> None:
    """Make an agent go on learning where the saved one stopped, optimisers and counters too."""
    State(agent).load(Path(run_dir).expanduser(), to_train=True)


def warm_start(agent: nn.Module, folder: Path, parts: tuple[str, ...]) -> None:
    """Take another run's weights and statistics. What lies beside an optimiser, such as a counter
    or a rate, starts afresh. A part that is asked for by name is taken whole, or is an error."""
    saved = read_checkpoint(folder)["agent"]
    wanted: dict[str, Tensor] = dict(agent.named_parameters())
    for prefix, module in agent.named_modules():
        if not held(module, torch.optim.Optimizer):
            wanted |= module.state_dict(prefix=f"{prefix}." if prefix else "")
    if parts:
        wanted = {name: x for part in parts for name, x in tensors_of(agent, part).items()}
    unfit = [
        name for name, x in wanted.items() if name not in saved or saved[name].shape != x.shape
    ]
    if unfit and parts:
        raise UserError(f"{folder} has no {unfit[0]} of this agent's shape; check --init-parts")
    if len(unfit) == len(wanted):
        raise UserError(f"none of the weights in {folder} fit this agent; check --init")
    for name in wanted.keys() - set(unfit):
        wanted[name].detach().copy_(saved[name])
    afresh = f"; these do not fit, and start afresh: {', '.join(unfit)}" if unfit else ""
    say(f"init: {len(wanted) - len(unfit)} of {len(wanted)} tensors come from {folder}{afresh}")


def tensors_of(agent: nn.Module, part: str) -> dict[str, Tensor]:
    tensors = held(agent, Tensor)
    found = {name: x for name, x in tensors.items() if f"{name}.".startswith(f"{part}.")}
    if not found:
        known = ", ".join(name for name, _ in agent.named_children())
        raise UserError(f"--init-parts {part} is no part of this agent, which has {known}")
    return found
