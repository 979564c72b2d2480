"""The run: it counts steps, and logs, checkpoints, evaluates or stops when that is due."""

import contextlib
import math
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from ..files import Json
from ..generators import keeping_random_state
from ..messages import UserError, say
from .evaluation import Figures, describe
from .flags import Flags
from .folder import Folder
from .logs import Logger
from .resume_check import Witness
from .signals import on_signal, stop
from .state import State, is_unsavable, warm_start
from .stored import read_json

CHECKPOINT_SECONDS = 180
WITNESSED = 4  # updates after a checkpoint, so that an actor that seldom steps is among them


class Run:
    """Resumes from its folder when it is entered. A checkpoint holds all of the agent, and whatever
    has changed in the `buffers`. Set `exact` to False if the task cannot repeat its episodes."""

    def __init__(
        self,
        args: Flags,
        agent: nn.Module,
        spaces: Json,
        source: Json | None = None,
        **buffers: object,
    ) -> None:
        self.args = args
        self.agent = agent
        self.state = State(agent, **buffers)
        self.records = Folder(args, spaces, source, buffers.get("buffer"))
        self.folder = self.records.path
        self.config = self.records.config
        self.witness = Witness(self.folder, agent, args)
        self.exact = True
        if spaces.get("ignores_seed"):  # each process's copy of it would play the same episodes
            args.eval_workers = 1
        self.eval_every = math.ceil(args.steps / 20) if args.eval_every is None else args.eval_every

        self.step = 0
        self.stride = 0  # the steps that the last call of `advance` added
        self.evaluated_at = 0
        self.phases: dict[str, int] = {}  # the steps that each has made
        self.phase_metrics: Json | None = None  # of the turn in progress, while a phase runs

        self.turns = 0  # of the main loop and the phases, in this process
        self.saved_turn = -math.inf
        self.timed_steps = 0
        self.timed_seconds = 0.0
        self.signalled = False
        self.leaving = False  # the last checkpoint is saved, and only the witness is still at work
        self.evaluating = False

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.records.claim())
            changes = self.records.compare()
            self.finished = self.records.has("result.json") and not changes
            if self.finished:
                self.step = self.args.steps
                say(f"folder: {self.folder} (this run is already finished)")
            else:
                self.logger = Logger(self.folder, self.restore(changes), self.config)
                stack.push(self.logger.close)
                doing = (
                    f"resuming at step {self.step:,}" if self.step or self.phases else "starting"
                )
                say(f"folder: {self.folder} ({doing})")
                self.bar = tqdm(total=self.args.steps, initial=self.step, disable=None)
                stack.enter_context(self.bar)
                stack.enter_context(on_signal(self.ask_to_stop))
            self.first_step = self.step
            self.clock = self.saved_at = time.perf_counter()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self.stack.__exit__(*failure)

    def restore(self, changes: list[str]) -> int:
        """Go back to the checkpoint, if there is one. Returns the size of metrics.jsonl then."""
        for slot in self.state.first_slots:
            if is_unsavable(slot.value):
                say(
                    f"warning: `{slot.name}` cannot be saved, so this run may not be able to resume"
                )
        saved: Json = {}
        if self.records.has("checkpoint.pt") or self.records.has("result.json"):
            saved = self.state.resume(self.folder)
        elif self.args.init:
            warm_start(self.agent, Path(self.args.init).expanduser(), self.args.init_parts)
        self.step = saved.get("step", 0)
        self.stride = saved.get("stride", 0)
        self.phases = saved.get("phases", {})
        self.evaluated_at = saved.get("evaluated_at", 0)
        if self.step > self.args.steps:
            raise UserError(f"{self.folder} is already at step {self.step}; raise --steps")
        if changes:
            self.records.note_changes(changes, self.step)
            vars(self.agent).get("_obstacles", {}).clear()  # new code may take the fast path
        elif "id" in saved:
            self.witness.recall(saved["id"])
        self.records.describe_in(self.folder)
        return saved.get("metrics_size", 0)

    # ---- Counting and logging ----

    def due(self, every: int) -> bool:
        return every > 0 and self.step % every < self.stride

    def evaluation_due(self) -> bool:
        return self.due(self.eval_every) and self.step != self.evaluated_at and not self.leaving

    def logging_due(self, steps: int = 1) -> bool:
        """Whether `advance` is about to log its metrics."""
        step = self.step + steps
        intervals = [every for every in (self.args.log_every, self.eval_every) if every]
        return step + steps > self.args.steps or any(step % every < steps for every in intervals)

    def log(self, group: str, metrics: Json, step: int | None = None) -> None:
        if not self.leaving:
            self.logger.log(self.step if step is None else step, group, metrics)

    def advance(self, metrics: Json, steps: int = 1) -> None:
        """End a turn of the loop. Reading a metric waits for the GPU, so few of them are read."""
        if self.phase_metrics is not None:
            self.phase_metrics = metrics
            return
        if self.logging_due(steps):
            self.log("train", metrics, self.step + steps)
        self.step += steps
        self.stride = steps
        self.bar.update(steps)
        if self.bar.disable and self.due(self.args.log_every) and not self.leaving:
            say(f"step {self.step:,} of {self.args.steps:,}")
        if self.step - steps >= self.first_step + 10:  # past the warm-up
            self.timed_steps += steps
            self.timed_seconds += time.perf_counter() - self.clock
        if self.due(self.args.keep_every) and not self.leaving:
            snapshot = self.folder / "snapshots" / f"step-{self.step}"
            self.state.save(snapshot, self.progress())
            self.records.describe_in(snapshot)
        self.end_turn(metrics)

    def phase(self, name: str, steps: int) -> Iterator[int]:
        """The steps of a loop beside the main one, such as fitting a model, that are still to be
        made. What `advance` is given in it is logged under `name`. A `break` ends it for good."""
        try:
            for step in range(steps if self.finished else self.phases.get(name, 0), steps):
                self.phase_metrics = {}
                yield step
                self.phases[name] = done = step + 1
                if done % self.args.log_every == 0 or done == steps:
                    self.log(name, self.phase_metrics, done)
                    say(f"{name}: step {done:,} of {steps:,}")
                self.end_turn(self.phase_metrics)
        finally:
            self.phases[name] = max(steps, self.phases.get(name, 0))
            self.phase_metrics = None

    # ---- Checkpoints ----

    def end_turn(self, metrics: Json) -> None:
        self.turns += 1
        if not self.exact:
            self.witness.dismiss()
        if name := self.witness.observe(metrics, strict_only=self.stride > 1):
            self.went_otherwise(name)
        stopping = self.signalled or self.turns == self.args.stop_after
        if stopping and self.witness.comparing:
            stop()  # the checkpoint that this process started from is only a few steps back
        if stopping and not self.leaving:
            self.save()
            self.leaving = True
        elif not (self.leaving or self.witness.wanted) and self.checkpoint_due():
            self.save()
        if self.leaving and not self.witness.wanted:
            stop()
        self.clock = time.perf_counter()

    def witnessed(self) -> int:
        return WITNESSED if self.stride <= 1 else 1

    def checkpoint_due(self) -> bool:
        """Every few minutes, and just far enough before an evaluation for the witness to finish."""
        if time.perf_counter() - self.saved_at > CHECKPOINT_SECONDS:
            return True
        ahead = -self.step % self.eval_every if self.eval_every else 0
        return self.phase_metrics is None and 0 < ahead <= self.witnessed() * self.stride

    def progress(self) -> Json:
        counts = {"step": self.step, "stride": self.stride, "phases": self.phases}
        return counts | {"evaluated_at": self.evaluated_at, "exact": self.exact, "metrics_size": 0}

    def save(self) -> None:
        mark = {"id": uuid.uuid4().hex, "metrics_size": self.logger.path.stat().st_size}
        self.state.save(self.folder, self.progress() | mark)
        self.witness.dismiss()
        self.witness.begin(str(mark["id"]), self.witnessed() if self.exact else 0)
        self.saved_turn = self.turns
        self.saved_at = time.perf_counter()

    def went_otherwise(self, name: str) -> None:
        found = f"{name} is not what it was after this checkpoint the first time"
        if not self.args.resume:
            raise UserError(
                f"{self.folder} cannot resume exactly: {found}. Something that changes in training "
                "was not saved, such as a local or global variable. Keep it in the agent or a "
                "buffer and start again, or add --resume to carry on all the same."
            )
        self.witness.dismiss()
        self.records.note_changes([found], self.first_step)
        self.records.describe_in(self.folder)

    def ask_to_stop(self) -> None:
        if self.evaluating or self.leaving:  # the checkpoint is fresh
            stop()
        self.signalled = True

    # ---- Evaluation ----

    def play(self, play: Callable[[], Json]) -> Json:
        """Without dropout, and without using up training's random numbers."""
        modes = {module: module.training for module in self.agent.modules()}
        self.agent.eval()
        with keeping_random_state():
            result = play()
        for module, training in modes.items():
            module.training = training
        return result

    def evaluate(self, play: Callable[[], Figures]) -> Figures:
        last = self.step + self.stride > self.args.steps
        stale = self.turns - self.saved_turn > self.witnessed() and not self.witness.comparing
        if (last or stale) and not self.leaving:
            self.save()
        self.evaluating = True
        if self.signalled or self.leaving:
            stop()
        result = self.play(play)
        self.evaluating = False
        self.evaluated_at = self.step
        self.log("eval", {key: x for key, x in result.items() if not isinstance(x, str | list)})
        if not last:
            say(f"step {self.step:,}: {describe(result)}")
        self.clock = time.perf_counter()
        return result

    def finish(self, play: Callable[[], Figures]) -> None:
        """Play the final evaluation, and write the result."""
        if not self.finished:
            if not self.leaving and self.step + self.stride <= self.args.steps:
                self.save()  # a loop may end early, and the result must be of the saved policy
            speed = self.timed_steps / self.timed_seconds if self.timed_steps else None
            figures = self.evaluate(play)
            self.records.write_result({"steps": self.step, **figures, "steps_per_second": speed})
            self.witness.path.unlink(missing_ok=True)
            self.bar.close()
        if self.records.was_scored_otherwise():
            self.state.load(self.folder, to_train=True)
            self.records.replace_score(self.play(play))
        say(f"final: {describe(read_json(self.folder / 'result.json'))}")
