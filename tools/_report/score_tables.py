"""The report's tables, as Markdown, LaTeX and CSV. Labels are the user's text, and stay text in each."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from _report.comparison import Block, Section
from _report.estimates import Estimate
from _report.results import Run

TOO_FEW = "too few seeds"


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the heading


def bracket(found: Estimate, digits: int) -> str:
    return "[{:.{d}f}, {:.{d}f}]".format(*found.interval, d=digits) if found.interval else f"[{TOO_FEW}]"


def with_interval(found: Estimate, digits: int) -> str:
    return f"{found.value:.{digits}f} {bracket(found, digits)}"


def cell(section: Section, method: str, task: str) -> str:
    if (method, task) not in section.cells:
        return "-"
    (scores,), digits = section.scores(method, [task]), section.kind.digits
    spread = f" ± {scores.std(ddof=1):.{digits}f}" if len(scores) > 1 else ""
    return f"{scores.mean():.{digits}f}{spread} {bracket(section.mean(method, [task]), digits)} n={len(scores)}"


def averages(section: Section) -> dict[str, Estimate]:
    """Of the methods that have every task, where the tasks share a scale."""
    methods = section.covering(section.tasks) if section.kind.comparable and len(section.tasks) > 1 else []
    return {method: section.mean(method, section.tasks) for method in methods}


def score_table(section: Section) -> Table:
    """Tasks run down the page, as in papers, unless there are more methods than tasks."""
    digits, average = section.kind.digits, averages(section)
    rows = [["Method", *section.tasks, *["Average"] * bool(average)]]
    for method in section.methods:
        last = with_interval(average[method], digits) if method in average else "-"
        rows.append([method, *(cell(section, method, task) for task in section.tasks), *[last] * bool(average)])
    if len(section.tasks) > len(section.methods):
        rows = [list(column) for column in zip(*rows, strict=True)]
        rows[0][0] = "Task"
    return Table(f"{section.kind.title}: mean ± standard deviation [95% interval] n=seeds", rows)


def scope(block: Block) -> str:
    if len(block.tasks) > 1 and block.tasks == block.section.tasks:
        return f"all {len(block.tasks)} tasks"
    return ", ".join(block.tasks)


def chance(found: Estimate) -> str:
    """Where every resample agrees, the bootstrap has no width to offer, though the chance is far from certain."""
    if found.interval and found.interval[0] == found.interval[1]:
        return f"{found.value:.2f} [no spread to resample]"
    return with_interval(found, 2)


def block_table(block: Block) -> Table:
    columns = {
        "IQM": {method: with_interval(found, block.section.kind.digits) for method, found in block.iqm.items()},
        f"P(beats {block.baseline})": {method: chance(found) for method, found in block.improvement.items()},
    }
    columns = {heading: cells for heading, cells in columns.items() if cells}
    rows = [[method, *(cells.get(method, "-") for cells in columns.values())] for method in block.methods]
    return Table(f"{block.section.kind.title} over {scope(block)} [95% interval]", [["Method", *columns], *rows])


def markdown_text(text: str) -> str:
    """An underscore inside a word and a bracket that starts no link mean nothing to Markdown, and stay readable."""
    special = r"[\\`*|<>&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda found: "\\" + found[0], " ".join(text.split()))


def markdown(table: Table) -> str:
    rows = [[markdown_text(text) for text in row] for row in table.rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
    return "\n".join([markdown_text(table.title), "", *lines, ""])


LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {"±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def latex_text(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"(^|\{\[\}|[ =])-(?=\d)", r"\1$-$", escaped).replace("--", "-{}-")


def latex(table: Table) -> str:
    """It needs booktabs and graphicx. An interval goes under its figure, so that several methods fit across a page."""

    def stacked(text: str) -> str:
        figure, bracket, rest = text.partition(" [")
        return rf"\shortstack[r]{{{latex_text(figure)} \\ \scriptsize {latex_text('[' + rest)}}}" if bracket else "--"

    heading = " & ".join(map(latex_text, table.rows[0])) + r" \\"
    body = [" & ".join([latex_text(label), *map(stacked, cells)]) + r" \\" for label, *cells in table.rows[1:]]
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(table.title)}}}"]
    lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.rows[0]) - 1)}}}", r"\toprule", heading, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def figures(sections: list[Section], blocks: list[Block]) -> Iterator[list[Any]]:
    """One to a row, unrounded."""

    def three(found: Estimate) -> list[float | None]:
        return [found.value, *(found.interval if found.interval and np.ptp(found.interval) else (None, None))]

    yield ["kind", "method", "task", "statistic", "value", "low", "high", "std", "seeds"]
    for section in sections:
        for method, task in section.cells:
            (scores,) = section.scores(method, [task])
            spread = scores.std(ddof=1) if len(scores) > 1 else None
            yield [section.kind.title, method, task, "mean", *three(section.mean(method, [task])), spread, len(scores)]
        for method, found in averages(section).items():
            yield [section.kind.title, method, f"all {len(section.tasks)} tasks", "average", *three(found), "", ""]
    for block in blocks:
        for statistic, column in (("iqm", block.iqm), (f"p_beats {block.baseline}", block.improvement)):
            for method, found in column.items():
                yield [block.section.kind.title, method, scope(block), statistic, *three(found), "", ""]


def seeds(runs: list[Run], root: Path) -> Iterator[list[Any]]:
    yield ["kind", "method", "task", "seed", "score", "folder"]
    for run in runs:
        yield [run.kind.title, run.method, run.task, run.seed, run.score, str(run.folder.relative_to(root))]


def as_csv(rows: Iterator[list[Any]]) -> str:
    """A label that a spreadsheet would take for a formula gets an apostrophe."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for row in rows:
        writer.writerow([f"'{x}" if isinstance(x, str) and x.lstrip().startswith(tuple("=+-@")) else x for x in row])
    return text.getvalue()
