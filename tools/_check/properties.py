"""What every shipped script has, tried on any script by short runs of it."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from onefile_rl import runs
from onefile_rl.files import Json
from onefile_rl.messages import UserError
from onefile_rl.runs.stored import read_json

from .._play.saved import Saved
from .._scripts import forked
from .._scripts.words import spell, value_of, without
from . import sizes

CPU_GRAPH = {"ONEFILE_RL_CPU_GRAPH": "1"}


class Slow(Exception):
    """The script is right, but runs eagerly."""


class Runs:
    """Short runs of one script, each by its name."""

    def __init__(self, path: Path, flags: list[str], scratch: Path, narrow: bool = True) -> None:
        self.path = path.absolute()
        self.scratch = scratch
        self.flags = forked.ask(lambda: sizes.short_run(path, flags, scratch, narrow), self.path)
        self.output = ""  # of the last run

    def train(self, name: str, variables: dict[str, str] | None = None, **settings: Any) -> Path:
        settings = {"compile": False, "run_dir": self.scratch / name} | settings
        words = without(self.flags, settings) + spell(settings)
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if value_of(words, "device") == "cpu" else {}
        ended = forked.run_script(self.path, words, hidden | (variables or {}))
        self.output = ended.output
        if ended.code != 0 and not (ended.code == 75 and "stop_after" in settings):
            raise UserError(ended.cause)
        return self.scratch / name

    def require_fast_path(self) -> None:
        for line in self.output.splitlines():
            if line.startswith("note:") and "eagerly" in line:
                raise Slow(line.removeprefix("note: "))


def weights(folder: Path) -> dict[str, torch.Tensor]:
    """The agent's matrices. Its counters and statistics change without any learning."""
    saved = runs.read_checkpoint(folder)["agent"].items()
    return {name: x.double() for name, x in saved if x.ndim > 1 and not name.startswith("(")}


def outcome(folder: Path) -> Json:
    """All that a finished run computed, by name."""
    checkpoint = runs.read_checkpoint(folder)
    state = {key: checkpoint[key] for key in ("agent", "optimizers", "step")}
    values = {keystr(path): value for path, value in tree_leaves_with_path(state)}
    values["metrics.jsonl"] = (folder / "metrics.jsonl").read_text()
    values["the final returns"] = read_json(folder / "result.json")["returns"]
    return values


class Checker(Runs):
    baseline: Path

    def expect_baseline(self, folder: Path, advice: str) -> None:
        one, other = outcome(folder), outcome(self.baseline)
        for name in one | other:
            x, y = one.get(name), other.get(name)
            same = x.equal(y) if torch.is_tensor(x) and torch.is_tensor(y) else x == y
            if type(x) is not type(y) or not same:
                raise UserError(f"{name} differs. {advice}")

    def reaches_real_updates(self) -> None:
        early = weights(self.train("resumed", stop_after=3))
        if all(x.equal(early.get(name, x)) for name, x in weights(self.baseline).items()):
            raise UserError("no weight changed: no optimiser took a step")

    def one_seed_gives_one_result(self) -> None:
        self.expect_baseline(self.train("again"), "Give each random generator a seed from --seed.")

    def resuming_equals_no_interruption(self) -> None:
        """The stops come after 3, 9, 21, 45… steps, so each of the first phases has one."""
        for doubling in itertools.count(1):
            folder = self.train("resumed", stop_after=3 * 2**doubling)
            if (folder / "result.json").exists():
                break
        self.expect_baseline(folder, "Keep what changes in the agent or a buffer, not a variable.")

    def graph_replay_equals_eager(self) -> None:
        folder = self.train("replayed", CPU_GRAPH, cuda_graph=True)
        self.expect_baseline(folder, "A graph freezes Python values: keep them in tensors.")
        self.require_fast_path()

    def reloaded_policy_acts_the_same(self) -> None:
        played = forked.ask(lambda: Saved(self.baseline, self.path).evaluate(), self.path)
        if played["returns"] != outcome(self.baseline)["the final returns"]:
            raise UserError("its returns differ. Keep what `act` takes from the data in the agent.")

    def compiles_whole(self) -> None:
        """Traces the update as --compile does, but builds no C++."""
        self.train("traced", {"ONEFILE_RL_TRACE": "1"}, compile=True)
        self.require_fast_path()

    def task_repeats(self) -> bool:
        seeding = read_json(self.baseline / "config.json")["spaces"]["seeding"]
        return seeding in ("seed", "global") and runs.read_checkpoint(self.baseline)["exact"]


COMPARISONS = [
    Checker.one_seed_gives_one_result,
    Checker.resuming_equals_no_interruption,
    Checker.graph_replay_equals_eager,
    Checker.reloaded_policy_acts_the_same,
]


def check(path: Path, flags: list[str]) -> Iterator[str]:
    """A line for each property, which starts with ok, slow, skip or FAIL."""
    with tempfile.TemporaryDirectory() as scratch:
        checker = Checker(path, flags, Path(scratch))
        try:
            checker.baseline = checker.train("baseline", cuda_graph=False)
        except UserError as error:
            yield f"FAIL  it does not train: {error}\nIts flags were: {' '.join(checker.flags)}"
            return
        for each in [Checker.reaches_real_updates, *COMPARISONS, Checker.compiles_whole]:
            title = each.__name__.replace("_", " ")
            try:
                each(checker)
                yield f"ok    {title}"
            except Slow as reason:
                yield f"slow  {title}: {reason}"
            except UserError as error:
                if each in COMPARISONS and not checker.task_repeats():
                    yield f"skip  {title}: there is no task that repeats an episode under one seed"
                else:
                    yield f"FAIL  {title}: {error}"
