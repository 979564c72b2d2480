"""Tables as papers have them: tasks down, methods across, a mean for each benchmark, and the best in bold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from _report import published
from _report.benchmarks import benchmark
from _report.comparison import Section
from _report.formats import BLANK, Cell, Row, Table
from _report.published import Column
from _report.runs import group
from _report.score_tables import three


class Line(NamedTuple):
    label: str
    tasks: list[str]  # one, or those that it is the mean of


def lines_of(section: Section) -> list[Line]:
    """Raw returns have no mean."""
    benchmarks = group(section.tasks, lambda task: benchmark(section.runs_on(task)[0]))
    lines = []
    for name, tasks in benchmarks.items():
        lines += [Line(task, [task]) for task in tasks]
        if section.kind.comparable and len(tasks) > 1:
            lines.append(Line(f"{name}: mean", tasks))
    if section.kind.comparable and len(benchmarks) > 1:
        lines.append(Line("All tasks: mean", section.tasks))
    return lines


def figure_cell(mean: float, std: float | None, offline: float | None, digits: int) -> Cell:
    before = "" if offline is None else f"{offline:z.{digits}f} → "
    return Cell(f"{before}{mean:z.{digits}f}", "" if std is None else f"± {std:.{digits}f}")


def our_cells(section: Section, tasks: list[str], within: float) -> list[Cell]:
    digits, cells, means = section.kind.digits, {}, {}
    for method in section.covering(tasks):
        scores = section.scores(method, tasks)
        mean = float(np.mean([each.mean() for each in scores]))
        std = scores[0].std(ddof=1) if len(tasks) == 1 and len(scores[0]) > 1 else None
        cells[method] = figure_cell(mean, std, section.figure(method, tasks, "offline"), digits)
        means[method] = round(mean, digits)
    if len(means) > 1:
        best = max(means.values())
        least = round(best - abs(best) * within / 100, 9)
        cells = {method: cell._replace(bold=means[method] >= least) for method, cell in cells.items()}
    return [cells.get(method, BLANK) for method in section.methods]


def as_quoted(value: float) -> float:
    """So that a published 30.25 rounds to 30.3, as a reader would round it, whatever its binary form."""
    return value * (1 + 1e-12)


def published_cell(column: Column, tasks: list[str], digits: int) -> Cell:
    if not all(task in column for task in tasks):
        return BLANK
    scores = [column[task].score for task in tasks]
    before = [score.offline for score in scores if score.offline is not None]
    offline = as_quoted(float(np.mean(before))) if len(before) == len(scores) else None
    std = as_quoted(scores[0].std) if len(scores) == 1 and scores[0].std is not None else None
    mean = as_quoted(float(np.mean([score.mean for score in scores])))
    cell = figure_cell(mean, std, offline, digits)
    flags = "".join(sorted({flag for task in tasks for flag in column[task].flags}))
    return cell._replace(text=cell.text + flags)


def paper_table(section: Section, columns: dict[str, Column], within: float, notes: list[str]) -> Table:
    lines = lines_of(section)
    domains = dict.fromkeys(row for column in columns.values() for row in column if row not in section.tasks)
    rows = []
    for label, tasks in [*lines, *(Line(row, [row]) for row in domains)]:
        theirs = [published_cell(column, tasks, section.kind.digits) for column in columns.values()]
        rows.append(Row(label, our_cells(section, tasks, within) + theirs, len(tasks) > 1 or label in domains))
    counts = sorted({len(runs) for runs in section.cells.values()})
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else f"{counts[0]} seed{'s' * (counts[0] > 1)}"
    rules = []
    if len(section.methods) > 1:
        others = f"any within {within:g}% of it" if within else "any that equal it as shown"
        rules.append(f"Bold is the highest of our means in each row, and {others}. It is no test of significance.")
    if any("→" in cell.text for row in rows for cell in row.cells):
        rules.append("An arrow reads offline → online.")
    title = f"{section.title}: mean ± standard deviation over {seeds}"
    notes = [*rules, *notes, *published.footnotes(columns)]
    return Table(title, "Task", [*section.methods, *columns], rows, notes, published=len(columns))


def regret_table(section: Section) -> Table | None:
    methods = list(dict.fromkeys(run.method for run in section.runs if run.regret is not None))
    rows = []
    for label, tasks in lines_of(section):
        covering = section.covering(tasks)
        means = [section.figure(method, tasks, "regret") if method in covering else None for method in methods]
        if any(mean is not None for mean in means):
            rows.append(Row(label, [BLANK if mean is None else Cell(f"{mean:.2f}") for mean in means], len(tasks) > 1))
    title = "Regret: the share of online training episodes that fail, as a mean over seeds. Lower is better"
    return Table(title, "Task", methods, rows) if rows else None


def figures(section: Section, columns: dict[str, Column]) -> Iterator[list[Any]]:
    """What these tables add to scores.csv."""
    for label, tasks in lines_of(section):
        if 1 < len(tasks) < len(section.tasks):
            for method in section.covering(tasks):
                yield [section.title, method, label, "average", *three(section.mean(method, tasks)), "", ""]
    for name, column in columns.items():
        for task, (score, flags) in column.items():
            words = ["published"]
            words += ["other data"] * (published.OTHER_DATA in flags)
            words += ["other budget"] * (published.OTHER_BUDGET in flags)
            yield [section.title, name, task, "; ".join(words), score.mean, "", "", score.std, ""]
