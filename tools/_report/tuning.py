"""Choose each method's setting on some seeds, so that it can be reported on the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from _report import labels
from _report.runs import Problem, Run, group
from _sweep.manifest import UserError


@dataclass
class Choice:
    """One family's setting for one task, or for all of them."""

    method: str  # the label of its row
    runs: list[Run]  # of every setting, on every seed
    candidates: dict[str, list[Run]]  # each setting's runs on the tuning seeds
    complete: list[str]  # the settings that may win
    winner: str | None
    tried: int

    @property
    def winning_runs(self) -> list[Run]:
        return [run for run in self.runs if run.method == self.winner]


def merits(candidates: list[list[Run]]) -> np.ndarray:
    """The mean score over tasks, or the mean rank where the tasks' scores are on different scales."""
    table = []
    for runs in candidates:
        cells = group(runs, lambda run: (run.task, run.kind))
        table.append([np.mean([run.score for run in cells[task]]) for task in sorted(cells)])
    kinds = {run.kind for run in candidates[0]}
    one_scale = len(kinds) == 1 and kinds.pop().comparable
    return np.mean(table if one_scale else stats.rankdata(table, axis=0), axis=1)


def count_tried(runs: list[Run], problems: list[Problem], seeds: Sequence[int]) -> int:
    """The settings that were run on one task's tuning seeds, with any that diverged on all of them."""
    tuning = [run for run in runs if run.seed in seeds]
    finished = {run.place.entry.setting for run in tuning if run.place}
    scope = {(run.script, run.code, run.env, run.place.entry.data) for run in runs if run.place}
    entries = [problem.place.entry for problem in problems if problem.place and problem.place.entry.seed in seeds]
    lost = {entry.setting for entry in entries if (entry.script, entry.code, entry.env, entry.data) in scope}
    return len({run.method for run in tuning}) + len(lost - finished)


def choose(method: str, runs: list[Run], problems: list[Problem], seeds: Sequence[int]) -> Choice:
    """A setting that lacks a tuning run cannot win: its mean would leave out its failure, or its hardest task."""
    candidates = group((run for run in runs if run.seed in seeds), lambda run: run.method)
    needed = {(run.task_key, run.seed) for own in candidates.values() for run in own}
    complete = [label for label, own in candidates.items() if len(own) == len(needed)]
    settings = {run.method for run in runs}
    winner = settings.pop() if len(settings) == 1 else None
    if complete:
        winner = complete[int(np.argmax(merits([candidates[label] for label in complete])))]
    tried = [count_tried(same, problems, seeds) for same in group(runs, lambda run: run.task_key).values()]
    return Choice(method, runs, candidates, complete, winner, max(len(candidates), int(bool(winner)), *tried))


def tune(runs: list[Run], problems: list[Problem], seeds: Sequence[int], once: bool) -> list[Choice]:
    if absent := sorted(set(seeds) - {run.seed for run in runs}):
        present = " ".join(map(str, sorted({run.seed for run in runs})))
        raise UserError(f"--tune-on {absent[0]}: no finished run has that seed. The seeds are: {present}")
    choices: list[Choice] = []
    for family in group(runs, lambda run: run.family_key).values():
        first = family[0]
        codes = {run.code for run in runs if run.script == first.script}
        method = labels.family_label(first, codes, ["tuned"])
        scopes = [family] if once else list(group(family, lambda run: run.task_key).values())
        own = [choose(method, scope, problems, seeds) for scope in scopes]
        if len({run.method for run in family}) == 1 and all(choice.tried == 1 for choice in own):
            own = [replace(choice, method=first.method) for choice in own]
        taken = {choice.method for choice in choices}
        if own[0].method in taken:  # two families that were resumed with different changes
            own = [replace(choice, method=f"{choice.method} #{len(taken) + 1}") for choice in own]
        choices += own
    return choices


def winners(choices: list[Choice]) -> list[Run]:
    """The chosen settings' runs, on every seed, under their method's label."""
    return [replace(run, method=choice.method) for choice in choices for run in choice.winning_runs]


def held_out(runs: list[Run], seeds: Sequence[int]) -> list[Run]:
    """A winner's tuning runs were picked for being good, so they say too much for it."""
    return [run for run in runs if run.seed not in seeds]
