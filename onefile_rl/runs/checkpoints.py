"""When a run saves its state or stops, and the check that a resumed one goes on as it did."""

import math
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from torch import nn

from ..files import Json
from ..messages import UserError, say
from .folder import Folder
from .resume_check import ResumeCheck
from .signals import stop
from .state import State, is_unsavable, warm_start

CHECKPOINT_SECONDS = 180
CHECKED = 4  # updates after a checkpoint, so that an actor that seldom steps is among them


class Checkpoints:
    """`progress` gives the run's counts, which are saved with the state."""

    def __init__(
        self, records: Folder, agent: nn.Module, buffers: Json, progress: Callable[[], Json]
    ) -> None:
        self.records = records
        self.folder = records.path
        self.args = records.args
        self.agent = agent
        self.buffers = buffers
        self.progress = progress
        self.state = State(agent, **buffers)
        self.check = ResumeCheck(records.path, agent, self.args)
        self.turns = 0  # of the main loop and the phases, in this process
        self.turns_checked = CHECKED  # after a checkpoint; one, if a turn makes many updates
        self.saved_turn = -math.inf
        self.saved_at = time.perf_counter()
        self.signalled = False
        self.leaving = False  # the last checkpoint is saved, and only the check is still at work
        self.evaluating = False

    @property
    def exact(self) -> bool:
        """A collector's progress says so if its task cannot repeat its episodes."""
        return all(getattr(each, "exact", True) for each in self.buffers.values())

    def restore(self, changes: list[str]) -> Json:
        """Go back to the checkpoint, if there is one, and return it."""
        for name in [slot.name for slot in self.state.first_slots if is_unsavable(slot.value)]:
            say(f"warning: `{name}` cannot be saved, so this run may not be able to resume")
        saved: Json = {}
        if self.records.has("checkpoint.pt") or self.records.has("result.json"):
            saved = self.state.resume(self.folder)
        elif self.args.init:
            warm_start(self.agent, Path(self.args.init).expanduser(), self.args.init_parts)
        self.first_step = saved.get("step", 0)
        if self.first_step > self.args.steps:
            raise UserError(f"{self.folder} is already at step {self.first_step}; raise --steps")
        if changes:
            self.records.note_changes(changes, self.first_step)
            vars(self.agent).get("_obstacles", {}).clear()  # new code may take the fast path
        elif "id" in saved:
            self.check.recall(saved["id"])
        self.records.note_acting(self.first_step)
        self.records.describe_in(self.folder)
        return saved

    def save(self) -> None:
        size = (self.folder / "metrics.jsonl").stat().st_size
        mark: Json = {"id": uuid.uuid4().hex, "metrics_size": size, "exact": self.exact}
        self.state.save(self.folder, self.progress() | mark)
        self.check.dismiss()
        self.check.begin(mark["id"], self.turns_checked if self.exact else 0)
        self.saved_turn = self.turns
        self.saved_at = time.perf_counter()

    def snapshot(self, step: int) -> None:
        place = self.folder / "snapshots" / f"step-{step}"
        self.state.save(place, self.progress() | {"metrics_size": 0})
        self.records.describe_in(place)

    def end_turn(self, metrics: Json, stride: int, to_evaluation: int) -> None:
        """Save every few minutes, and just far enough before an evaluation for the check to finish.
        A turn is `stride` steps, and `to_evaluation` is 0 if none is ahead."""
        self.turns += 1
        self.turns_checked = CHECKED if stride <= 1 else 1
        if not self.exact:
            self.check.dismiss()
        if name := self.check.observe(metrics, strict_only=stride > 1):
            self.went_otherwise(name)
        stopping = self.signalled or self.turns == self.args.stop_after
        if stopping and self.check.comparing:
            stop()  # the checkpoint that this process started from is only a few steps back
        due = time.perf_counter() - self.saved_at > CHECKPOINT_SECONDS
        due |= 0 < to_evaluation <= self.turns_checked * stride
        if not self.leaving and (stopping or (due and not self.check.wanted)):
            self.save()
        self.leaving |= stopping
        if self.leaving and not self.check.wanted:
            stop()

    def begin_evaluation(self, last: bool) -> None:
        stale = self.turns - self.saved_turn > self.turns_checked and not self.check.comparing
        if (last or stale) and not self.leaving:
            self.save()
        self.evaluating = True
        if self.signalled or self.leaving:
            stop()

    def went_otherwise(self, name: str) -> None:
        found = f"{name} is not what it was after this checkpoint the first time"
        if not self.args.resume:
            raise UserError(
                f"{self.folder} cannot resume exactly: {found}. Something that changes in "
                "training was not saved, such as a local or global variable. Keep it in the agent "
                "or a buffer and start again, or add --resume to carry on all the same."
            )
        self.check.dismiss()
        self.records.note_changes([found], self.first_step)
        self.records.describe_in(self.folder)

    def ask_to_stop(self) -> None:
        if self.evaluating or self.leaving:  # the checkpoint is fresh
            stop()
        self.signalled = True
