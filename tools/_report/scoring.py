"""Which evaluations make a run's score."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from _report import metrics
from _report.runs import Problem, Run


def evaluations_that_count(run: Run) -> np.ndarray:
    """In fine-tuning, those of the online part."""
    online = run.evaluations.values[run.evaluations.steps > run.switch]
    return online if len(online) else run.evaluations.values


class Scoring(NamedTuple):
    rule: str = "final"  # or last, or best
    last: int = 3

    @property
    def label(self) -> str:
        """It follows the kind of score in every title."""
        labels = {
            "last": f", mean of the last {self.last} evaluations",
            "best": ", best evaluation (chosen with hindsight)",
        }
        return labels.get(self.rule, "")

    def apply(self, root: Path, runs: list[Run]) -> tuple[list[Run], list[Problem]]:
        if self.rule == "final":
            return runs, []
        scored, problems = [], []
        for run in runs:
            if metrics.FILE in run.damage:
                name = os.path.relpath(run.folder / metrics.FILE, root)
                problems.append(Problem(name, "unreadable", run.damage[metrics.FILE], place=run.place))
                continue
            values = evaluations_that_count(run)
            score = values.max() if self.rule == "best" else values[-self.last :].mean()
            scored.append(replace(run, score=float(score)))
        return scored, problems

    def remarks(self, runs: list[Run]) -> list[str]:
        counts = [len(evaluations_that_count(run)) for run in runs]
        short = sum(count < self.last for count in counts)
        if self.rule == "last" and short:
            return [f"{short} runs have fewer than {self.last} evaluations, and give the mean of those that they have."]
        if self.rule == "best" and counts:
            span = "–".join(map(str, sorted({min(counts), max(counts)})))
            return [
                f"Each score is the best of a run's {span} evaluations. That overstates it, the more so the more "
                "evaluations there are, and picking that policy needs the simulator."
            ]
        return []
