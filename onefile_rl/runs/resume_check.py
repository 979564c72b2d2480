"""Noticing state that a checkpoint could not save, such as a schedule in a local variable.

A run notes what the first updates after each checkpoint did. Resumed, it must do the same again.
"""

import contextlib
import json
import math
import socket
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from ..files import Json, write
from ..generators import random_state
from ..speed.updates import ran_compiled
from .flags import Flags


class ResumeCheck:
    def __init__(self, folder: Path, agent: nn.Module, args: Flags) -> None:
        self.path = folder / ".after-checkpoint.json"
        self.agent = agent
        self.weights = dict(agent.named_parameters())
        self.on_cpu = not any(x.is_cuda for x in self.weights.values())
        processor = [socket.gethostname(), torch.backends.cpu.get_cpu_capability()]
        self.machine = [*processor, self.on_cpu, torch.__version__, args.threads]
        self.wanted = 0  # updates that are still to be noted
        self.expected: Json = {"outcomes": []}

    def begin(self, checkpoint: str, updates: int) -> None:
        """When the checkpoint of this id has been saved or loaded."""
        self.record: Json = {"checkpoint": checkpoint, "machine": self.machine, "outcomes": []}
        self.start = {name: x.detach().clone() for name, x in self.weights.items()}
        self.wanted = updates

    def recall(self, checkpoint: str) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then nothing is known
            stored = json.loads(self.path.read_bytes())
            if stored["checkpoint"] == checkpoint:
                self.expected = stored
                self.begin(checkpoint, len(stored["outcomes"]))

    @property
    def comparing(self) -> bool:
        return self.wanted > 0 and bool(self.expected["outcomes"])

    def observe(self, metrics: Json, strict_only: bool) -> str | None:
        """After an update. Returns the name of anything that came out otherwise the first time."""
        if not self.wanted:
            return None
        self.wanted -= 1
        outcome = self.outcome(metrics)
        if self.expected["outcomes"]:
            return self.compare(self.expected["outcomes"].pop(0), outcome, strict_only)
        self.record["outcomes"].append(outcome)
        write(self.path, self.record)
        return None

    def outcome(self, metrics: Json) -> Json:
        moved: dict[str, float] = {}
        for name, weight in self.weights.items():
            part = name.partition(".")[0]
            distance = (weight.detach() - self.start[name]).double().norm().item()
            moved[part] = math.hypot(moved.get(part, 0), distance)
        tensors = {key: x for key, x in metrics.items() if isinstance(x, Tensor) and x.numel() == 1}
        generator = random_state()["rng" if self.on_cpu else "cuda_rng"]
        draws = zlib.crc32(generator.numpy().data)
        return {
            "moved": moved,
            "metrics": {k: x.item() for k, x in tensors.items()},
            "draws": draws,
            "compiled": ran_compiled(self.agent),
        }

    def compare(self, then: Json, now: Json, strict_only: bool) -> str | None:
        """On the same CPU all must be equal. Elsewhere rounding differs, and grows quickly in a
        simulator, so only a first update on the same random numbers can be judged, and roughly."""
        alike = then.get("compiled") == now["compiled"]  # on a GPU, the compiler has its own draws
        strict = self.on_cpu and alike and self.expected["machine"] == self.machine
        if not strict:
            self.dismiss()
            if strict_only or then["draws"] != now["draws"] or not (alike or self.on_cpu):
                return None
        tolerance = 0 if strict else 0.02
        for name, value in now["metrics"].items():
            before = then["metrics"].get(name, value)
            close = math.isclose(value, before, rel_tol=tolerance, abs_tol=tolerance)
            if not close and (strict or name.endswith("loss")):
                return name
        for name, value in now["moved"].items():
            if not math.isclose(value, then["moved"][name], rel_tol=5 * tolerance):
                return f"the step of `{name}`"
        return None

    def dismiss(self) -> None:
        self.wanted = 0
        self.expected["outcomes"] = []
