"""A table as Markdown, LaTeX or CSV. Labels are the user's text, and stay text in each."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LATEX_HEADING = "% Needs \\usepackage{booktabs,graphicx}"
MOST_COLUMNS, MOST_LINES = 12, 44  # of figures in one LaTeX table. Beyond them it goes on in another


class Cell(NamedTuple):
    text: str
    spread: str = ""  # in smaller type, beside the text
    detail: str = ""  # in smaller type, under it
    bold: bool = False


BLANK = Cell("-")


class Row(NamedTuple):
    label: str
    cells: list[Cell]
    summary: bool = False  # of the rows above it


@dataclass
class Table:
    title: str
    corner: str
    columns: list[str]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    published: int = 0  # how many of the last columns stand apart
    words: bool = False  # its cells are text, and not figures

    @property
    def first_published(self) -> int:
        return len(self.columns) - self.published


def markdown_text(text: str) -> str:
    """An underscore inside a word and a bracket that starts no link mean nothing to Markdown, and stay readable."""
    special = r"[\\`*|<>&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda found: "\\" + found[0], " ".join(text.split()))


def markdown_cell(cell: Cell) -> str:
    text = f"**{markdown_text(cell.text)}**" if cell.bold else markdown_text(cell.text)
    return " ".join(filter(None, [text, markdown_text(cell.spread), markdown_text(cell.detail)]))


def markdown(table: Table) -> str:
    rows = [[markdown_text(text) for text in (table.corner, *table.columns)]]
    rows += [[markdown_text(row.label), *map(markdown_cell, row.cells)] for row in table.rows]
    if table.published:
        for k, row in enumerate(rows):
            row.insert(1 + table.first_published, "" if k else "Published:")
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
    notes = (f"{markdown_text(note)}\n" for note in table.notes)
    return "\n".join([markdown_text(table.title), "", *lines, "", *notes])


def greek() -> dict[str, str]:
    """pdfLaTeX has these letters only in mathematics."""
    letters = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    names = {letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda") for letter in letters}
    return {letter: f"$\\{name if letter.islower() else name.title()}$" for letter, name in names.items()}


LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
LATEX |= {"±": r"$\pm$", "→": r"$\rightarrow$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "−": "$-$"}
LATEX |= {"≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "∞": r"$\infty$"} | greek()


def latex_text(text: str) -> str:
    printable = filter(str.isprintable, " ".join(text.split()))
    escaped = "".join(LATEX.get(character, character) for character in printable)
    return re.sub(r"-(?=-)", "-{}", re.sub(r"(^|\{\[\}|[ =])-(?=\d)", r"\1$-$", escaped))


def latex_cell(cell: Cell) -> str:
    """An interval goes under its figure, so that several methods fit across a page."""
    if cell == BLANK:
        return "--"
    text = rf"\textbf{{{latex_text(cell.text)}}}" if cell.bold else latex_text(cell.text)
    if cell.spread:
        text += rf" {{\scriptsize {latex_text(cell.spread)}}}"
    return rf"\shortstack[r]{{{text} \\ \scriptsize {latex_text(cell.detail)}}}" if cell.detail else text


def latex_heading(text: str) -> str:
    """A long label takes several lines, or it would widen its column and so shrink the table."""
    lines = [latex_text(line) for line in textwrap.wrap(text, 14, break_long_words=False, break_on_hyphens=False)]
    stacked = r" \\ ".join(lines)
    return rf"\shortstack[r]{{{stacked}}}" if len(lines) > 1 else stacked


def tabular(table: Table, rows: list[Row], columns: range) -> list[str]:
    ours = sum(column < table.first_published for column in columns)
    alignment = "l" + ("l" if table.words else "r") * ours
    lines = [r"\toprule"]
    if apart := len(columns) - ours:
        alignment += r"@{\hspace{2em}}" + "r" * apart
        lines.append("& " * (ours + 1) + rf"\multicolumn{{{apart}}}{{c}}{{Published}} \\")
        lines.append(rf"\cmidrule{{{ours + 2}-{len(columns) + 1}}}")
    heading = [table.corner, *(table.columns[column] for column in columns)]
    lines.append(" & ".join(map(latex_heading, heading)) + r" \\")
    for k, row in enumerate(rows):
        if k == 0 or row.summary or rows[k - 1].summary:
            lines.append(r"\midrule")
        lines.append(" & ".join([latex_text(row.label), *(latex_cell(row.cells[c]) for c in columns)]) + r" \\")
    return [rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\bottomrule", r"\end{tabular}"]


def even_parts(count: int, most: int) -> list[range]:
    size = math.ceil(count / math.ceil(count / most))
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def latex(table: Table) -> str:
    """It shrinks to the page's width. What would be too small to read, or too long for a page, is split."""
    lines_in_a_row = 2 if any(cell.detail for row in table.rows for cell in row.cells) else 1
    column_parts = [range(len(table.columns))]
    if len(table.columns) > MOST_COLUMNS:
        column_parts = even_parts(table.first_published, MOST_COLUMNS)
        for part in even_parts(table.published, MOST_COLUMNS) if table.published else []:
            column_parts.append(range(table.first_published + part.start, table.first_published + part.stop))
    lines: list[str] = []
    for rows in even_parts(len(table.rows), MOST_LINES // lines_in_a_row):
        for columns in column_parts:
            title = table.title + (" (continued)" if lines else "")
            lines += [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{latex_text(title)}}}"]
            lines.append(r"\smallskip\setlength{\tabcolsep}{4pt}")
            lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
            lines += tabular(table, table.rows[rows.start : rows.stop], columns)
            lines[-1] += "}"
            if table.notes:
                notes = latex_text(" ".join(table.notes))
                lines.append(rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}")
            lines.append(r"\end{table}")
    return "\n".join([*lines, ""])


def latex_file(tables: list[Table]) -> str:
    return "\n".join([LATEX_HEADING, *map(latex, tables)])


def as_csv(rows: Iterable[list[Any]]) -> str:
    """A label that a spreadsheet would take for a formula gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        writer.writerow([f"'{x}" if isinstance(x, str) and x.lstrip().startswith(tuple("=+-@")) else x for x in row])
    return text.getvalue()
