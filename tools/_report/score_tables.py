"""The tables of intervals and of tuning, and the rows of the CSV files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from _report import labels
from _report.comparison import Block, Section
from _report.estimates import Estimate
from _report.formats import BLANK, Cell, Row, Table
from _report.naming import Naming
from _report.runs import Run, group
from _report.tuning import Choice

TOO_FEW = "too few seeds"
Rows = Iterator[list[Any]]


def bracket(found: Estimate, digits: int) -> str:
    return "[{:.{d}f}, {:.{d}f}]".format(*found.interval, d=digits) if found.interval else f"[{TOO_FEW}]"


def with_interval(found: Estimate, digits: int) -> Cell:
    return Cell(f"{found.value:.{digits}f}", detail=bracket(found, digits))


def cell(section: Section, method: str, task: str) -> Cell:
    if (method, task) not in section.cells:
        return BLANK
    (scores,), digits = section.scores(method, [task]), section.kind.digits
    spread = f"± {scores.std(ddof=1):.{digits}f}" if len(scores) > 1 else ""
    interval = bracket(section.mean(method, [task]), digits)
    return Cell(f"{scores.mean():.{digits}f}", spread, f"{interval} n={len(scores)}")


def averages(section: Section) -> dict[str, Estimate]:
    """Of the methods that have every task, where the tasks share a scale."""
    methods = section.covering(section.tasks) if section.kind.comparable and len(section.tasks) > 1 else []
    return {method: section.mean(method, section.tasks) for method in methods}


def score_table(section: Section) -> Table:
    """Tasks run down the page, unless there are more methods than tasks."""
    title = f"{section.title}: mean ± standard deviation [95% interval] n=seeds"
    rows = [Row(task, [cell(section, method, task) for method in section.methods]) for task in section.tasks]
    if average := {method: with_interval(found, section.kind.digits) for method, found in averages(section).items()}:
        rows.append(Row("Average", [average.get(method, BLANK) for method in section.methods], summary=True))
    if len(section.tasks) > len(section.methods):
        return Table(title, "Task", section.methods, rows)
    across = [Row(method, [row.cells[k] for row in rows]) for k, method in enumerate(section.methods)]
    return Table(title, "Method", [row.label for row in rows], across)


def scope(block: Block) -> str:
    if len(block.tasks) > 1 and block.tasks == block.section.tasks:
        return f"all {len(block.tasks)} tasks"
    return ", ".join(block.tasks)


def chance(found: Estimate) -> Cell:
    """Where every resample agrees, the bootstrap has no width to offer, though the chance is far from certain."""
    if found.interval and found.interval[0] == found.interval[1]:
        return Cell(f"{found.value:.2f}", detail="[no spread to resample]")
    return with_interval(found, 2)


def block_table(block: Block) -> Table:
    columns = {
        "IQM": {method: with_interval(found, block.section.kind.digits) for method, found in block.iqm.items()},
        f"P(beats {block.baseline})": {method: chance(found) for method, found in block.improvement.items()},
    }
    columns = {heading: cells for heading, cells in columns.items() if cells}
    rows = [Row(method, [cells.get(method, BLANK) for cells in columns.values()]) for method in block.methods]
    return Table(f"{block.section.title} over {scope(block)} [95% interval]", "Method", list(columns), rows)


def chosen_setting(choice: Choice, keys: set[str]) -> str:
    """With the values that the runs had, so that a winning default is stated too."""
    if not choice.winner:
        return "none: no setting has all the tuning runs" if choice.candidates else "none: no run has a tuning seed"
    runs = choice.winning_runs
    if choice.tried > len(choice.candidates):  # what the failed settings varied is not known
        keys = keys | runs[0].settings.keys()
    words = []
    for key in sorted(keys):
        values = {labels.used(run, key) for run in runs}
        words.append(f"{key}={values.pop() if len(values) == 1 else 'preset'}")
    return " ".join(words) or ("as given" if runs[0].settings else "the defaults")


def named(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def choices_table(choices: list[Choice], naming: Naming, seeds: Sequence[int]) -> Table:
    """A method's tasks share a row where they all have one outcome."""
    rows = []
    budgets = {run.args["steps"] for choice in choices for run in choice.winning_runs}
    for method, own in group(choices, lambda choice: choice.method).items():
        keys = labels.differing([run.settings for choice in own for run in choice.runs])
        keys |= {"steps"} if len(budgets) > 1 else set()
        lines = []
        for choice in own:
            behind = choice.tried - len(choice.complete) if choice.candidates else 0
            tried = f"{choice.tried} ({behind} incomplete)" if behind else str(choice.tried)
            lines.append((naming.of(choice.runs[0].task), chosen_setting(choice, keys), tried))
        several_tasks = len({run.task for choice in own for run in choice.runs}) > 1
        if several_tasks and len({line[1:] for line in lines}) == 1:
            lines = [("all", *lines[0][1:])]
        rows += [Row(naming.of(method), [Cell(text) for text in line]) for line in lines]
    title = f"Settings chosen on {named(seeds)}, and how many were tried"
    return Table(title, "Method", ["Task", "Chosen", "Tried"], rows, words=True)


def three(found: Estimate) -> list[float | None]:
    return [found.value, *(found.interval if found.interval and np.ptp(found.interval) else (None, None))]


def figures(sections: list[Section], blocks: list[Block]) -> Rows:
    """One to a row, unrounded."""
    yield ["kind", "method", "task", "statistic", "value", "low", "high", "std", "seeds"]
    for section in sections:
        for method, task in section.cells:
            (scores,) = section.scores(method, [task])
            spread = scores.std(ddof=1) if len(scores) > 1 else None
            yield [section.title, method, task, "mean", *three(section.mean(method, [task])), spread, len(scores)]
            for name in ("offline", "regret"):
                if (value := section.figure(method, [task], name)) is not None:
                    yield [section.title, method, task, name, value, "", "", "", len(scores)]
        for method, found in averages(section).items():
            yield [section.title, method, f"all {len(section.tasks)} tasks", "average", *three(found), "", ""]
    for block in blocks:
        for statistic, column in (("iqm", block.iqm), (f"p_beats {block.baseline}", block.improvement)):
            for method, found in column.items():
                yield [block.section.title, method, scope(block), statistic, *three(found), "", ""]


def seeds(runs: list[Run], root: Path, scoring: str) -> Rows:
    yield ["kind", "method", "task", "seed", "score", "folder"]
    for run in runs:
        yield [run.kind.title + scoring, run.method, run.task, run.seed, run.score, str(run.folder.relative_to(root))]


def tuning_scores(choices: list[Choice]) -> Rows:
    yield ["method", "setting", "task", "mean", "seeds", "chosen"]
    for choice in choices:
        for setting, runs in choice.candidates.items():
            for task, same in group(runs, lambda run: run.task).items():
                mean = np.mean([run.score for run in same])
                yield [choice.method, setting, task, mean, len(same), setting == choice.winner]
