"""What the report compares: a section for each kind of score, and in it blocks of methods that share their tasks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from _report import estimates
from _report.estimates import Estimate
from _report.naming import matches
from _report.runs import KINDS, SUCCESS, Run, group

MOST_BLOCKS = 6  # in a section; a sweep that is half done could have one for each method


class Section:
    def __init__(self, runs: list[Run], scoring: str = "") -> None:
        self.runs, self.kind = runs, runs[0].kind
        self.title = self.kind.title + (" on regenerated data" if runs[0].regenerated else "") + scoring
        self.cells = group(runs, lambda run: (run.method, run.task))
        self.methods = list(dict.fromkeys(run.method for run in runs))
        self.tasks = [task for _, task in sorted({(run.task_rank, run.task) for run in runs})]

    def runs_on(self, task: str) -> list[Run]:
        return [run for method in self.methods for run in self.cells.get((method, task), [])]

    def figure(self, method: str, tasks: list[str], name: str) -> float | None:
        """The mean over seeds and then tasks of `offline` or `regret`, if every run has one."""
        values = [[getattr(run, name) for run in self.cells[method, task]] for task in tasks]
        return None if any(None in each for each in values) else float(np.mean([np.mean(each) for each in values]))

    def scores(self, method: str, tasks: list[str]) -> list[np.ndarray]:
        return [np.array([run.score for run in self.cells[method, task]]) for task in tasks]

    def bounded(self, found: Estimate) -> Estimate:
        if self.kind == SUCCESS and found.interval:
            return Estimate(found.value, (max(0, found.interval[0]), min(1, found.interval[1])))
        return found

    def mean(self, method: str, tasks: list[str]) -> Estimate:
        return self.bounded(estimates.mean(self.scores(method, tasks)))

    def covering(self, tasks: list[str]) -> list[str]:
        return [method for method in self.methods if all((method, task) in self.cells for task in tasks)]

    @cached_property
    def task_sets(self) -> list[list[str]]:
        """Those that some method has, and the tasks that all have; the one with the most cells first."""
        sets = {tuple(task for task in self.tasks if (method, task) in self.cells) for method in self.methods}
        sets.add(tuple(task for task in self.tasks if all(task in each for each in sets)))
        return sorted(map(list, sorted(sets - {()})), key=lambda tasks: -len(tasks) * len(self.covering(tasks)))

    def blocks(self, baseline: str | None) -> list["Block"]:
        blocks = []
        for tasks in self.task_sets[:MOST_BLOCKS]:
            found = matches(baseline, methods := self.covering(tasks))
            blocks.append(Block(self, tasks, methods, found[0] if len(found) == 1 else None))
        return blocks


@dataclass
class Block:
    section: Section
    tasks: list[str]
    methods: list[str]
    baseline: str | None

    def scores(self, method: str) -> list[np.ndarray]:
        return self.section.scores(method, self.tasks)

    @cached_property
    def iqm(self) -> dict[str, Estimate]:
        """Empty where the tasks' scores are on different scales."""
        methods = self.methods if self.section.kind.comparable or len(self.tasks) == 1 else []
        return {method: self.section.bounded(estimates.iqm(self.scores(method))) for method in methods}

    @cached_property
    def improvement(self) -> dict[str, Estimate]:
        if self.baseline is None:
            return {}
        theirs, others = self.scores(self.baseline), [method for method in self.methods if method != self.baseline]
        return {method: estimates.improvement(self.scores(method), theirs) for method in others}


def sections(runs: list[Run], scoring: str = "") -> list[Section]:
    """Regenerated data has sections of its own, so that no average mixes it with official data."""
    parts = group(runs, lambda run: (KINDS.index(run.kind), run.regenerated))
    return [Section(parts[key], scoring) for key in sorted(parts)]
