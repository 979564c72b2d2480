"""One script on one device: eagerly, graphed, compiled and resumed. Prints what it found as JSON.

`tools/check.py --all` runs this file for each script, so that a fault on the GPU spoils no other's trial.
"""

import contextlib
import gc
import io
import json
import math
import shutil
import sys
import tempfile
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from _check import graph_replay
from _scripts.blocks import family
from _scripts.fake_data import small_settings
from _scripts.shipped import load_script

MIDWAY = 0.6  # of a run, where its folder is copied for a later run to resume
TIMING_SECONDS = 0.3
# Neither task has contacts, which would turn rounding into different episodes. The offline one has two actions,
# because with one, the gradient of EDAC's diversity term is nothing but rounding.
TASKS = {"offline": "Reacher-v5", "online": "Pendulum-v1"}
Weights = dict[str, Tensor]


class Fault(Exception):
    """A run did not do what it was asked to."""


@dataclass
class Outcome:
    folder: Path
    initial: Weights = field(default_factory=dict)
    final: Weights = field(default_factory=dict)
    updates: list[Any] = field(default_factory=list)  # each Graphed that the run made
    milliseconds: float | None = None  # of an update

    @property
    def midway(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}-midway")

    def busy_updates(self) -> list[Any]:
        return [each for each in self.updates if max(each.calls.values(), default=0) > each.WARM_UP]


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def weights(agent: torch.nn.Module) -> Weights:
    return {name: x.detach().to("cpu", torch.float64, copy=True) for name, x in agent.named_parameters()}


def gap(one: Weights, reference: Outcome) -> float:
    """How far the weights are from the reference's, as a share of how far training moved those. Each
    network counts alone, or a target that failed to move would be lost among the others."""
    apart: dict[str, float] = defaultdict(float)
    moved: dict[str, float] = defaultdict(float)
    for name, final in reference.final.items():
        network = name.partition(".")[0]
        apart[network] += (one[name] - final).square().sum().item()
        moved[network] += (final - reference.initial[name]).square().sum().item()
    if not any(moved.values()):
        raise Fault("no weight changed")
    if not math.isfinite(sum(apart.values())):
        raise Fault("a weight is NaN or infinite")
    return max(math.sqrt(apart[network] / (moved[network] + 1e-30)) for network in apart)


def saved_tensors(folder: Path) -> Weights:
    checkpoint = torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True)
    state = {key: checkpoint[key] for key in ("agent", "optimizers")}
    return {keystr(path): x for path, x in tree_leaves_with_path(state) if isinstance(x, Tensor)}


def check_restored(run: Any) -> None:
    """Before a resumed run trains, it must hold every number of its checkpoint."""
    run.state.save(run.folder / "restored", {"step": run.step})
    restored = saved_tensors(run.folder / "restored")
    for name, tensor in saved_tensors(run.folder).items():
        if name not in restored or not torch.equal(tensor, restored[name]):
            raise Fault(f"{name} was not restored")


def time_update(update: Any) -> float:
    """The best of a few bursts, since other trials share the machine. The last two calls are repeated,
    because an actor may step on every second one."""
    burst = list(update.recent) * (20 if update.device == "cuda" else 1)
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < TIMING_SECONDS:
        start = clock()
        for variant in burst:
            update(*variant)
        seconds.append(clock() - start)
    return 1000 * min(seconds) / len(burst)


def spy_on(script: Any, outcome: Outcome, stand_in: bool, timed: bool) -> None:
    class Graphed(script.Graphed):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self.enabled: bool = self.enabled or stand_in
            self.recent: deque[tuple] = deque(maxlen=2)
            self.first_seconds = 0.0
            outcome.updates.append(self)

        def __call__(self, *variant: Any) -> Any:
            self.recent.append(variant)
            if self.calls[variant]:
                return super().__call__(*variant)
            start = clock()
            metrics = super().__call__(*variant)
            self.first_seconds += clock() - start
            return metrics

    class Run(script.Run):
        def __enter__(self) -> Any:
            outcome.initial = weights(self.agent)
            super().__enter__()
            if self.step:
                check_restored(self)
            return self

        def advance(self, *args: Any, **options: Any) -> None:
            super().advance(*args, **options)
            if self.step >= MIDWAY * self.args.steps and not outcome.midway.exists():
                self.save()
                shutil.copytree(self.folder, outcome.midway)

        def finish(self, *args: Any, **options: Any) -> None:
            super().finish(*args, **options)
            outcome.final = weights(self.agent)
            if timed:
                outcome.milliseconds = time_update(max(outcome.updates, key=lambda each: each.calls.total()))

    script.Graphed = Graphed
    script.Run = Run
    if stand_in:
        script.capture = graph_replay.capture


class Trial:
    def __init__(self, path: Path, device: str, folder: Path, **settings: Any) -> None:
        self.path = Path(shutil.copy(path, folder))  # so that an edit meanwhile does not make it another run
        script = load_script(self.path)
        self.device = device
        self.folder = folder
        self.family = family(script)
        small = small_settings(script, folder, TASKS.get(self.family))
        # The networks and batches keep their real sizes, so that the times mean something
        self.settings = {key: value for key, value in small.items() if key not in ("hidden_dim", "batch_size")}
        if self.family == "atari":
            self.settings["batch_size"] = 32
        self.settings |= dict(device=device, compile=False, cuda_graph=False, eval_every=0, eval_workers=1)
        self.settings |= settings
        self.found: dict[str, Any] = {}
        self.output = io.StringIO()

    def train(self, name: str, start: Outcome | None = None, stand_in: bool = False, **settings: Any) -> Outcome:
        """From the beginning, or from the middle of the run `start`."""
        outcome = Outcome(self.folder / name)
        if start:
            shutil.copytree(start.midway, outcome.folder)
        script = load_script(self.path)
        spy_on(script, outcome, stand_in, timed=name in ("eager", "graphed", "compiled") and not stand_in)
        gc.collect()  # or an earlier run's graph might be destroyed during a capture, which spoils that
        with contextlib.redirect_stdout(io.StringIO()) as self.output, contextlib.redirect_stderr(self.output):
            script.train(script.Args(**self.settings | settings | {"run_dir": str(outcome.folder)}))
        if start and outcome.updates and "resuming at step" not in self.output.getvalue():
            raise Fault("it started afresh")
        return outcome

    def require(self, outcome: Outcome, holds: Callable[[Any], Any], otherwise: str) -> None:
        """A run that fell back to eager updates would agree with them, and prove nothing."""
        if not (outcome.busy_updates() and all(map(holds, outcome.busy_updates()))):
            notes = [line.partition(": ")[2] for line in self.output.getvalue().splitlines() if "eagerly" in line]
            raise Fault(notes[0] if notes else otherwise)

    def try_eager(self) -> str:
        self.eager = self.train("eager")
        self.found["eager_ms"] = self.eager.milliseconds
        self.resumed = self.eager
        if self.family == "online":  # it loses the episodes in progress when it stops
            self.resumed = self.train("resumed", self.eager)
        return "ok"

    def try_graphed(self) -> float:
        graphed = self.train("graphed", stand_in=self.device == "cpu", cuda_graph=True)
        self.require(graphed, is_graphed, "no graph was captured")
        self.found["graphed_ms"] = graphed.milliseconds
        return gap(graphed.final, self.eager)

    def try_devices(self) -> str:
        """Each device has its own random numbers, so what can agree is the state that is restored."""
        self.train("to-cpu", self.eager, device="cpu")
        if self.device != "cpu":
            on_gpu = self.train("from-cpu", self.train("on-cpu", device="cpu"), cuda_graph=True)
            self.require(on_gpu, is_graphed, "no graph was captured")
        return "ok"

    def try_compiled(self) -> float:
        import torch._inductor.config

        with torch._inductor.config.patch(fallback_random=True):  # so that it draws what eager PyTorch draws
            self.compiled = self.train("compiled", compile=True, cuda_graph=True)
        self.require(self.compiled, lambda update: update.compiled, "it was not compiled")
        if self.device != "cpu":
            self.require(self.compiled, is_graphed, "no graph was captured")
        self.found["compiled_ms"] = self.compiled.milliseconds
        self.found["compiling_s"] = sum(each.first_seconds for each in self.compiled.updates)
        return gap(self.compiled.final, self.eager)

    def try_compiled_to_eager(self) -> float:
        return gap(self.train("uncompiled", self.compiled).final, self.resumed)

    def attempt(self, name: str) -> bool:
        try:
            self.found[name] = getattr(self, f"try_{name}")()
        except Exception as error:
            plain = isinstance(error, Fault) or type(error).__name__ == "UserError"
            self.found[name] = {"fault": str(error) if plain else traceback.format_exc()}
        return not isinstance(self.found[name], dict)

    def run(self) -> dict[str, Any]:
        if self.attempt("eager"):
            self.attempt("graphed")
            self.attempt("devices")
            if self.attempt("compiled"):
                self.attempt("compiled_to_eager")
        return self.found


def is_graphed(update: Any) -> bool:
    return update.enabled and bool(update.graphs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(Trial(Path(sys.argv[1]), sys.argv[2], Path(scratch)).run()))
