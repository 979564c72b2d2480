"""Read a table of scores from a CSV file, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from _sweep.manifest import UserError

HEADINGS = {
    "task": "task|task name|dataset|data set|env|environment|game",
    "method": "method|algorithm|algo",
    "mean": "mean|score|mean score|normali[sz]ed score",
    "std": "std|sd|std dev|stdev|stddev|standard deviation",
    "offline": "offline",
    "steps": "steps|budget",
    "source": "source",
    "note": "note|comment",
}
NO_FIGURE = {"", "-", "--", "–", "—", "n/a", "#n/a", "na", "nan", "null", "none"}
FIGURE = re.compile(r"(?:(?P<offline>[^→>]+?)(?:→|->))?(?P<mean>[^±(]+?)(?:(?:±|\+/?-|\()(?P<std>[^()]+)\)?)?")
SCALES = {"": 1, "k": 1_000, "m": 1_000_000}


class Score(NamedTuple):
    task: str
    method: str
    mean: float
    std: float | None
    offline: float | None  # before fine-tuning
    percent: bool  # it was written with a % sign
    steps: int | None
    source: str
    note: str


class Record(NamedTuple):
    line: int
    cells: dict[str, str]  # by the keys of HEADINGS


def role(heading: str) -> str | None:
    words = " ".join(re.findall("[a-z]+", heading.lower()))
    return next((name for name, spellings in HEADINGS.items() if re.fullmatch(f"({spellings})s?", words)), None)


def split(text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and the numbered rows from the heading on. Any title above the heading is passed over."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
        for k, (_, cells) in enumerate(rows):
            if {"task", "method"} & set(map(role, cells)) and sum(map(bool, cells)) > 1:
                return delimiter, rows[k:]
    raise ValueError(
        "no column is headed `task`. Give it the columns task, method and mean, or task and one for each method"
    )


def has_scores(cells: list[str]) -> bool:
    """A subtitle or a footnote has none, and the report works out its own means."""
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and filled[0].lower().rstrip(":") not in ("total", "sum", "average", "mean")


def records(rows: list[tuple[int, list[str]]]) -> Iterator[Record]:
    """One for each figure, whether the file has a row for each, or methods or tasks across the top."""
    heading = rows[0][1]
    roles = [role(text) for text in heading]
    if twice := [name for name in HEADINGS if roles.count(name) > 1]:
        raise ValueError(f"line {rows[0][0]}: two columns give the {twice[0]}")
    across = next((name for name in ("task", "method") if name not in roles), None)
    if bool(across) == ("mean" in roles):
        raise ValueError(f"line {rows[0][0]}: no column is headed `{across or 'mean'}`")
    named = max(k for k, text in enumerate(heading) if text) + 1
    body = [(line, cells) for line, cells in rows if cells != heading and has_scores(cells)]
    numeric = {k for _, cells in body for k, cell in enumerate(cells) if re.match(r"\W*\d", cell)}
    for line, cells in body:
        if any(cells[named:]):
            raise ValueError(f"line {line} has more cells than the heading. Is a decimal comma unquoted?")
        known = {name: cell for name, cell in zip(roles, cells, strict=False) if name}
        if not across:
            yield Record(line, known)
            continue
        for k, cell in enumerate(cells[:named]):
            if heading[k] and not roles[k] and k in numeric:  # a column of words is no method's
                yield Record(line, known | {across: heading[k], "mean": cell})


def decimal_mark(found: list[Record], delimiter: str) -> str | None:
    """As the file's unambiguous figures show it. It decides whether 1,234 is above a thousand."""
    text = " ".join(record.cells.get(name, "") for record in found for name in ("mean", "std", "offline"))
    marks = set(re.findall(r"\d([.,])(?:\d{1,2}|\d{4,})(?![\d.,])", text))
    marks |= set(re.findall(r"(?<![\d.,])(?:0|\d{4,})([.,])\d", text))
    if not marks and delimiter == "," and "," not in text:
        return "."
    return marks.pop() if len(marks) == 1 else None


def number(text: str, mark: str | None) -> float:
    plain = text.removesuffix("%")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", plain):
        if not mark:
            raise ValueError(
                "could have a decimal mark or a thousands separator; write it with another number of decimals"
            )
        plain = plain if mark in plain else re.sub("[.,]", "", plain)
    elif grouped := re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", plain):
        plain = plain.replace(grouped[1], "")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", plain):
        raise ValueError("is not a score, such as 48.3 or 48.3 ± 0.2")
    return float(plain.replace(",", "."))


def squeezed(text: str) -> str:
    """Less the spaces and apostrophes that group digits, and with a plain minus."""
    return re.sub(r"(?<=\d) (?=\d{3}\b)|(?<!\d) | (?!\d)|['’]", "", text).replace("−", "-").replace("–", "-")


def budget(text: str) -> int | None:
    if text.lower() in NO_FIGURE:
        return None
    found = re.fullmatch(r"([\d.,]+(?:e\+?\d{1,2})?)([km]?)", squeezed(text).lower().replace("_", ""))
    if not found:
        raise ValueError("is not a number of steps, such as 1000000 or 1M")
    digits, scale = found.groups()
    if not scale and re.fullmatch(r"\d{1,3}[.,]\d{3}", digits):  # steps are whole
        digits = re.sub("[.,]", "", digits)
    return round(number(digits, None) * SCALES[scale])


def score(record: Record, mark: str | None, source: str) -> Score:
    cells = record.cells
    if not (cells.get("task") and cells.get("method")):
        raise ValueError(f"line {record.line} lacks its task or its method. Merged cells must be filled in")
    text = cells["mean"]
    try:
        parts = FIGURE.fullmatch(squeezed(text))
        mean = number(parts["mean"] if parts else text, mark)
        others: dict[str, float | None] = {}
        for name in ("std", "offline"):
            text = (parts[name] if parts else None) or cells.get(name, "")
            others[name] = None if text.lower() in NO_FIGURE else number(squeezed(text).removeprefix("±"), mark)
        text = cells.get("steps", "")
        steps = budget(text)
    except ValueError as error:
        raise ValueError(f"line {record.line}: `{text}` {error}") from None
    percent = "%" in cells["mean"]
    source, note = cells.get("source") or source, cells.get("note", "")
    return Score(cells["task"], cells["method"], mean, others["std"], others["offline"], percent, steps, source, note)


def read(path: Path) -> list[Score]:
    text = charset_normalizer.from_path(path, threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None or "\0" in str(text):
        raise UserError(f"{path} is not text. In a spreadsheet, save it as CSV")
    try:
        delimiter, rows = split(str(text))
        found = [record for record in records(rows) if record.cells.get("mean", "").lower() not in NO_FIGURE]
        mark = decimal_mark(found, delimiter)
        scores: dict[tuple[str, str, str], Score] = {}
        for record in found:
            new = score(record, mark, path.name)
            if scores.setdefault((new.task, new.method, new.source), new) != new:
                raise ValueError(f"line {record.line} gives {new.method} a second score on {new.task}")
        if not scores:
            raise ValueError("it has no scores")
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path}: {error}") from None
    return list(scores.values())
