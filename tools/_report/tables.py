"""The tables of scores, and the rows of scores.csv."""

import re
from collections.abc import Iterator

import numpy as np

from . import FACTS, estimates, published
from .comparison import Block, Section
from .estimates import Estimate
from .formats import Cell, Row, Table
from .published import Column
from .runs import HUMAN, RETURN, Run, group


def benchmark(run: Run) -> str:
    """That over which a paper gives a mean."""
    if run.kind == HUMAN:
        return "Atari"
    task = run.env.split("/")[-2] if "/" in run.env else run.env  # as in D4RL/pen/human-v2
    word = re.split("[-_]", task.lower())[0]
    names = (name for name, words in FACTS["benchmarks"].items() if re.fullmatch(words, word))
    return published.ogbench_domain(run) or next(names, "Other tasks")


def lines_of(section: Section) -> dict[str, list[str]]:
    """The label of each row of a paper's table, with its task or those that it is the mean of."""
    benchmarks = group(section.tasks, lambda task: benchmark(section.on_task[task][0]))
    lines: dict[str, list[str]] = {}
    for name, tasks in benchmarks.items():
        lines |= {task: [task] for task in tasks}
        if section.kind != RETURN and len(tasks) > 1:
            lines[f"{name}: mean"] = tasks
    if section.kind != RETURN and len(benchmarks) > 1:
        lines["All tasks: mean"] = section.tasks
    return lines


def figure(mean: float, std: float | None, offline: float | None, digits: int) -> Cell:
    before = "" if offline is None else f"{offline:z.{digits}f} → "
    return Cell(f"{before}{mean:z.{digits}f}", "" if std is None else f"± {std:.{digits}f}")


def our_cells(section: Section, tasks: list[str], within: float) -> list[Cell]:
    digits, cells = section.kind.digits, {}
    means = {method: found.value for method, found in section.means(tasks).items()}
    best = round(max(means.values(), default=0), digits)
    for method, mean in means.items():
        offline = section.figure(method, tasks, "offline")
        cell = figure(mean, section.spread(method, tasks), offline, digits)
        leads = round(mean, digits) >= round(best - abs(best) * within / 100, 9)
        cells[method] = cell._replace(bold=leads and len(means) > 1)
    return [cells.get(method, Cell()) for method in section.methods]


def published_cell(column: Column, tasks: list[str], digits: int) -> Cell:
    if not all(task in column for task in tasks):
        return Cell()
    scores = [column[task] for task in tasks]
    values = np.array([(score.mean, score.std, score.offline) for score in scores], float)
    quoted = values.mean(0) * (1 + 1e-12)  # so that 30.25 rounds to 30.3, as a reader would
    std, offline = (None if np.isnan(value) else value for value in quoted[1:])
    cell = figure(quoted[0], std if len(tasks) == 1 else None, offline, digits)
    marks = sorted({mark for score in scores for mark in score.marks})
    return cell._replace(text=cell.text + "".join(marks))


def paper(section: Section, columns: dict[str, Column], within: float, tuned: list[str]) -> Table:
    """Tasks down, methods across, a mean for each benchmark, and the best in bold."""
    domains = {row: [row] for each in columns.values() for row in each if row not in section.tasks}
    rows, notes = [], []
    for label, tasks in (lines_of(section) | domains).items():
        cells = our_cells(section, tasks, within)
        cells += [published_cell(each, tasks, section.kind.digits) for each in columns.values()]
        rows.append(Row(label, cells, len(tasks) > 1 or label in domains))
    least, most = min(map(len, section.cells.values())), max(map(len, section.cells.values()))
    seeds = f"{least} to {most} seeds" if least < most else f"{most} seed{'s' * (most > 1)}"
    if len(section.methods) > 1:
        others = f"any within {within:g}% of it" if within else "any that equal it as shown"
        notes.append(f"Bold is the highest of our means in each row, and {others}.")
        notes[0] += " It is no test of significance."
    if any("→" in cell.text for row in rows for cell in row.cells):
        notes.append("An arrow reads offline → online.")
    title = f"{section.title}: mean ± standard deviation over {seeds}"
    notes += [*tuned, *published.footnotes(columns)]
    return Table(title, ["Task", *section.methods, *columns], rows, notes, len(columns))


def regret(section: Section) -> Table:
    methods = list(dict.fromkeys(run.method for run in section.runs if run.regret is not None))
    rows = []
    for label, tasks in lines_of(section).items():
        means = {each: section.figure(each, tasks, "regret") for each in section.covering(tasks)}
        cells = {each: Cell(f"{mean:.2f}") for each, mean in means.items() if mean is not None}
        if cells:
            rows.append(Row(label, [cells.get(each, Cell()) for each in methods], len(tasks) > 1))
    title = "Regret: the share of online training episodes that fail, as a mean over seeds"
    return Table(f"{title}. Lower is better", ["Task", *methods], rows)


def with_interval(found: Estimate | None, digits: int) -> Cell:
    if not found:
        return Cell()
    interval = ", ".join(f"{end:.{digits}f}" for end in found.interval or ()) or "too few seeds"
    return Cell(f"{found.value:.{digits}f}", detail=f"[{interval}]")


def intervals(section: Section) -> Table:
    """Tasks run down the page, unless there are more methods than tasks."""
    digits, rows = section.kind.digits, []
    for task in section.tasks:
        cells = {}
        for method, found in section.means([task]).items():
            text, _, interval, _ = with_interval(found, digits)
            spread = figure(found.value, section.spread(method, [task]), None, digits).spread
            cells[method] = Cell(text, spread, f"{interval} n={len(section.cells[method, task])}")
        rows.append(Row(task, [cells.get(method, Cell()) for method in section.methods]))
    if average := section.average:
        means = [with_interval(average.get(method), digits) for method in section.methods]
        rows.append(Row("Average", means, summary=True))
    title = f"{section.title}: mean ± standard deviation [95% interval] n=seeds"
    if len(section.tasks) > len(section.methods):
        return Table(title, ["Task", *section.methods], rows)
    across = [Row(each, [row.cells[k] for row in rows]) for k, each in enumerate(section.methods)]
    return Table(title, ["Method", *(row.label for row in rows)], across)


def aggregates(block: Block) -> Table:
    rows = []
    for method in block.scores:
        cells = [with_interval(block.iqm[method], block.section.kind.digits)] if block.iqm else []
        if block.improvement:
            cells.append(with_interval(found := block.improvement.get(method), 2))
            if found and found.interval and not np.ptp(found.interval):  # far from certain, though
                cells[-1] = cells[-1]._replace(detail="[no spread to resample]")
        rows.append(Row(method, cells))
    title = f"{block.section.title} over {block.scope} [95% interval]"
    return Table(title, ["Method", *block.columns], rows)


def figures(section: Section, blocks: list[Block], columns: dict[str, Column]) -> Iterator[tuple]:
    """Unrounded: kind, method, task, statistic, value, low, high, std and seeds."""

    def row(method: str, task: str, name: str, found: Estimate, rest: tuple = ("", "")) -> tuple:
        interval = found.interval if found.interval and np.ptp(found.interval) else ("", "")
        return section.title, method, task, name, found.value, *interval, *rest

    for (method, task), runs in section.cells.items():
        mean = section.bounded(estimates.mean(section.scores(method, [task])))
        yield row(method, task, "mean", mean, (section.spread(method, [task]), len(runs)))
        for name in ("offline", "regret"):
            if (value := section.figure(method, [task], name)) is not None:
                yield row(method, task, name, Estimate(value, None), ("", len(runs)))
    for method, found in section.average.items():
        yield row(method, f"all {len(section.tasks)} tasks", "average", found)
    for block in blocks:
        yield from (row(method, block.scope, "iqm", found) for method, found in block.iqm.items())
        for method, found in block.improvement.items():
            yield row(method, block.scope, f"p_beats {block.baselines[0]}", found)
    for label, tasks in lines_of(section).items():
        if 1 < len(tasks) < len(section.tasks):
            for method, found in section.means(tasks).items():
                yield row(method, label, "average", found)
    for name, column in columns.items():
        for task, score in column.items():
            words = "; ".join(["published", *(published.MARKS[mark] for mark in score.marks)])
            yield row(name, task, words, Estimate(score.mean, None), (score.std, ""))
