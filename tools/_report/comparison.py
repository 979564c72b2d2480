"""What is compared: a section for each kind of score, with blocks of methods that share tasks."""

import numpy as np

from . import estimates
from .estimates import Estimate
from .labels import matches
from .runs import KINDS, RETURN, SUCCESS, Run, group

MOST_BLOCKS = 6  # in a section; a sweep that is half done could have one for each method


class Section:
    def __init__(self, runs: list[Run], scoring: str, ranks: dict[str, int]) -> None:
        self.runs, self.kind = runs, runs[0].kind
        self.title = self.kind.title + " on regenerated data" * runs[0].regenerated
        self.title += scoring or runs[0].scoring
        self.cells = group(runs, lambda run: (run.method, run.task))
        self.methods = list(dict.fromkeys(run.method for run in runs))
        self.on_task = group(runs, lambda run: run.task)
        self.tasks = sorted(self.on_task, key=lambda task: (ranks[task], task))
        self.average = self.means(self.tasks) if self.kind != RETURN and self.tasks[1:] else {}

    def scores(self, method: str, tasks: list[str]) -> list[np.ndarray]:
        return [np.array([run.score for run in self.cells[method, task]]) for task in tasks]

    def spread(self, method: str, tasks: list[str]) -> float | None:
        """The standard deviation over one task's seeds."""
        scores, *others = self.scores(method, tasks)
        return None if others or len(scores) == 1 else scores.std(ddof=1)

    def figure(self, method: str, tasks: list[str], name: str) -> float | None:
        """The mean over seeds and then tasks of `offline` or `regret`, if every run has one."""
        cells = [[getattr(run, name) for run in self.cells[method, task]] for task in tasks]
        known = all(None not in values for values in cells)
        return float(np.mean([np.mean(values) for values in cells])) if known else None

    def bounded(self, found: Estimate) -> Estimate:
        if self.kind == SUCCESS and found.interval:
            return Estimate(found.value, (max(0, found.interval[0]), min(1, found.interval[1])))
        return found

    def means(self, tasks: list[str]) -> dict[str, Estimate]:
        """Of the methods that have all these tasks."""
        scores = {method: self.scores(method, tasks) for method in self.covering(tasks)}
        return {method: self.bounded(estimates.mean(own)) for method, own in scores.items()}

    def covering(self, tasks: list[str]) -> list[str]:
        return [each for each in self.methods if all((each, task) in self.cells for task in tasks)]

    def blocks(self, baseline: str | None) -> list["Block"]:
        """For the tasks of each method, and those of all. The one with most cells comes first."""
        sets = {tuple(t for t in self.tasks if (each, t) in self.cells) for each in self.methods}
        sets.add(tuple(task for task in self.tasks if all(task in each for each in sets)))
        ordered = [list(tasks) for tasks in sorted(sets) if tasks]
        ordered.sort(key=lambda tasks: -len(tasks) * len(self.covering(tasks)))
        return [Block(self, tasks, baseline) for tasks in ordered[:MOST_BLOCKS]]


class Block:
    def __init__(self, section: Section, tasks: list[str], baseline: str | None) -> None:
        self.section, self.tasks = section, tasks
        whole = len(tasks) > 1 and tasks == section.tasks
        self.scope = f"all {len(tasks)} tasks" if whole else ", ".join(tasks)
        self.scores = {method: section.scores(method, tasks) for method in section.covering(tasks)}
        self.baselines = matches(baseline, list(self.scores))
        self.iqm: dict[str, Estimate] = {}
        self.improvement: dict[str, Estimate] = {}
        for method, own in self.scores.items():
            if section.kind != RETURN or len(tasks) == 1:
                self.iqm[method] = section.bounded(estimates.iqm(own))
            if len(self.baselines) == 1 and method not in self.baselines:
                theirs = self.scores[self.baselines[0]]
                self.improvement[method] = estimates.improvement(own, theirs)
        columns = {"IQM": self.iqm, f"P(beats {''.join(self.baselines)})": self.improvement}
        self.columns = {heading: column for heading, column in columns.items() if column}


def sections(runs: list[Run], scoring: str, ranks: dict[str, int]) -> list[Section]:
    """Regenerated data has sections of its own, so that no average mixes it with official data."""
    parts = group(runs, lambda run: (KINDS.index(run.kind), run.regenerated))
    return [Section(parts[key], scoring, ranks) for key in sorted(parts)]
