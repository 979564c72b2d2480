"""The run: it counts steps, and logs or evaluates when that is due."""

import contextlib
import math
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from tqdm import tqdm

from ..files import Json
from ..generators import keeping_random_state
from ..messages import say
from .checkpoints import Checkpoints
from .evaluation import Figures, describe
from .flags import Flags
from .folder import Folder
from .logs import Logger
from .signals import on_signal
from .stored import limit_workers, read_json


class Run:
    """Resumes from its folder when it is entered. A checkpoint holds all of the agent, and whatever
    has changed in the `buffers`."""

    def __init__(
        self,
        args: Flags,
        agent: nn.Module,
        spaces: Mapping[str, Any],
        source: Json | None = None,
        **buffers: object,
    ) -> None:
        self.args = args
        self.agent = agent
        self.records = Folder(args, spaces, source, buffers.get("buffer"))
        self.folder = self.records.path
        self.checkpoints = Checkpoints(self.records, agent, buffers, self.progress)
        limit_workers(args, spaces)
        self.eval_every = math.ceil(args.steps / 20) if args.eval_every is None else args.eval_every
        self.can_play = spaces.get("seeding", "seed") is not None  # logs alone give no score
        self.eval_every *= self.can_play

        self.step = 0
        self.stride = 0  # the steps that the last call of `advance` added
        self.evaluated_at = 0
        self.phases: dict[str, int] = {}  # the steps that each has made
        self.phase_metrics: Json | None = None  # of the turn in progress, while a phase runs
        self.timed_steps = 0
        self.timed_seconds = 0.0

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.records.claim())
            changes = self.records.compare()
            self.finished = self.records.has("result.json") and not changes
            if self.finished:
                self.step = self.args.steps
                say(f"folder: {self.folder} (this run is already finished)")
            else:
                saved = self.checkpoints.restore(changes)
                vars(self).update({key: saved[key] for key in self.progress() if key in saved})
                self.logger = Logger(self.folder, saved.get("metrics_size", 0), self.records.config)
                stack.push(self.logger.close)
                doing = (
                    f"resuming at step {self.step:,}" if self.step or self.phases else "starting"
                )
                say(f"folder: {self.folder} ({doing})")
                self.bar = tqdm(total=self.args.steps, initial=self.step, disable=None)
                stack.enter_context(self.bar)
                stack.enter_context(on_signal(self.checkpoints.ask_to_stop))
            self.first_step = self.step
            self.clock = time.perf_counter()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self.stack.__exit__(*failure)

    def progress(self) -> Json:
        return {key: getattr(self, key) for key in ("step", "stride", "phases", "evaluated_at")}

    # ---- Counting and logging ----

    def due(self, every: int) -> bool:
        return every > 0 and self.step % every < self.stride

    def evaluation_due(self) -> bool:
        is_new = self.step != self.evaluated_at
        return self.due(self.eval_every) and is_new and not self.checkpoints.leaving

    def logging_due(self, steps: int = 1) -> bool:
        """Whether `advance` is about to log its metrics."""
        step = self.step + steps
        intervals = [every for every in (self.args.log_every, self.eval_every) if every]
        return step + steps > self.args.steps or any(step % every < steps for every in intervals)

    def log(self, group: str, metrics: Json, step: int | None = None) -> None:
        if not self.checkpoints.leaving:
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
        if self.bar.disable and self.due(self.args.log_every) and not self.checkpoints.leaving:
            say(f"step {self.step:,} of {self.args.steps:,}")
        if self.step - steps >= self.first_step + 10:  # past the warm-up
            self.timed_steps += steps
            self.timed_seconds += time.perf_counter() - self.clock
        if self.due(self.args.keep_every) and not self.checkpoints.leaving:
            self.checkpoints.snapshot(self.step)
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

    def end_turn(self, metrics: Json) -> None:
        evaluates = self.eval_every and self.phase_metrics is None
        ahead = -self.step % self.eval_every if evaluates else 0
        self.checkpoints.end_turn(metrics, self.stride, ahead)
        self.clock = time.perf_counter()

    # ---- Evaluation ----

    def play(self, play: Callable[[], Json]) -> Json:
        """Without dropout, and without using up training's random numbers."""
        if not self.can_play:
            return {"score": None, "success_rate": None, "return_mean": None, "returns": []}
        modes = {module: module.training for module in self.agent.modules()}
        self.agent.eval()
        with keeping_random_state():
            result = play()
        self.records.check_task_files()
        for module, training in modes.items():
            module.training = training
        return result

    def evaluate(self, play: Callable[[], Figures]) -> Figures:
        last = self.step + self.stride > self.args.steps
        self.checkpoints.begin_evaluation(last)
        result = self.play(play)
        self.checkpoints.evaluating = False
        self.evaluated_at = self.step
        self.log("eval", {key: x for key, x in result.items() if not isinstance(x, str | list)})
        if not last:
            say(f"step {self.step:,}: {describe(result)}")
        self.clock = time.perf_counter()
        return result

    def finish(self, play: Callable[[], Figures]) -> None:
        """Play the final evaluation, and write the result."""
        if not self.finished:
            if not self.checkpoints.leaving and self.step + self.stride <= self.args.steps:
                self.checkpoints.save()  # a loop may end early; the result is the saved policy's
            speed = self.timed_steps / self.timed_seconds if self.timed_steps else None
            figures = self.evaluate(play)
            self.records.write_result({"steps": self.step, **figures, "steps_per_second": speed})
            self.checkpoints.check.path.unlink(missing_ok=True)
            self.bar.close()
        if self.records.was_scored_otherwise():
            self.checkpoints.state.load(self.folder, to_train=True)
            self.records.replace_score(self.play(play))
        say(f"final: {describe(read_json(self.folder / 'result.json'))}")
        if not self.can_play and "reserve" in self.records.config["dataset"]:
            say(f"next: python tools/estimate.py {shlex.quote(str(self.folder))}")
