"""Find the names and cells in a CSV or Parquet file, and remember where each row stood."""

import csv
import io
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from onefile_rl.limits import check_memory
from onefile_rl.messages import UserError, first_line

from .job import PARQUET

SEPARATORS = "\t;|,"  # commas come last, since they may be decimal ones
FEWEST = 3  # columns: an observation, an action and a reward
HEAD = 200_000  # characters, which show the layout
UNNAMED = "column 1"  # pandas writes its index first, with no name


def quoted(column: pl.Series, row: int) -> str:
    return repr(str(column.slice(row, 1).to_list()[0]))


@dataclass
class Sheet:
    cells: pl.DataFrame  # in a CSV file all are text, and an empty one is null
    lines: np.ndarray  # of each row, as an editor counts them
    separator: str | None = None  # Parquet has none

    def text(self, name: str) -> pl.Series:
        column = self.cells[name]
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
            raise UserError(f"the column '{name}' holds {column.dtype}; save it as numbers or text")
        return column.cast(pl.String)

    def line(self, row: int | np.integer) -> str:
        return f"{'line' if self.separator else 'row'} {self.lines[row]}"

    def refuse(self, column: pl.Series, faulty: np.ndarray, fault: str) -> None:
        """If any rows are faulty, stop with the place and value of the first."""
        if not faulty.any():
            return
        row = int(faulty.argmax())
        value = "the cell" if column[row] is None else quoted(column, row)
        count = f" ({faulty.sum():,} such cells)" if faulty.sum() > 1 else ""
        raise UserError(f"{self.line(row)}, column '{column.name}'{count}: {value} {fault}")


def find_header(head: str) -> tuple[str, list[str], int]:
    """The separator, the names, and the line on which they end. Whatever stands above them, such
    as a title or Excel's `sep=`, has fewer cells than a row."""
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        rows = [([" ".join(cell.split()) for cell in row], reader.line_num) for row in reader]
        filled = [sum(map(bool, row)) for row, _ in rows]
        usual = max(statistics.multimode(count for count in filled if count), default=0)
        if usual < FEWEST:
            continue
        for (names, line), count in zip(rows, filled, strict=True):
            if count >= max(FEWEST, usual - 1):  # an index has no name
                return separator, names, line
    raise UserError(
        f"it is no table of {FEWEST} or more columns, with commas, semicolons or tabs between them"
    )


def open_quote(text: str) -> UserError:
    odd = (number for number, line in enumerate(io.StringIO(text), 1) if line.count('"') % 2)
    place = f"line {number}" if (number := next(odd, None)) else "a cell"
    return UserError(f'{place} has a stray quotation mark ("); remove it, or quote the whole cell')


def read_csv(path: Path) -> tuple[Sheet, list[str]]:
    """The columns are numbered, and their names come apart, since some may be empty or repeated."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"line {line} is not UTF-8 text; save the table as 'CSV UTF-8'") from error
    try:
        separator, names, header = find_header(text[:HEAD])
        names.append("")  # a spare column catches the rows that are too long
        cells = pl.read_csv(
            text.encode(),
            has_header=False,
            separator=separator,
            skip_lines=header,
            schema={str(number): pl.String for number in range(len(names))},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
    except (csv.Error, pl.exceptions.ComputeError) as error:
        raise open_quote(text) from error
    lines = header + 1 + np.arange(cells.height)
    if '"' in text:  # a quoted cell may hold line breaks
        counts = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))
        breaks = cells.select(counts).to_series().to_numpy().astype(int)
        lines += np.cumsum(breaks) - breaks
    return Sheet(cells, lines, separator), names


def read_parquet(path: Path) -> tuple[Sheet, list[str]]:
    try:
        with path.open("rb") as file:  # or polars would take the name as a pattern
            cells = pl.read_parquet(file)
    except pl.exceptions.PolarsError as error:
        raise UserError(f"it is not a whole Parquet file: {first_line(error)}") from error
    cells = cells.with_columns(pl.col(pl.Categorical, pl.Enum, pl.Null).cast(pl.String))
    return Sheet(cells, 1 + np.arange(cells.height)), [name.strip() for name in cells.columns]


def trimmed(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        return column
    return column.str.strip_chars(' \t\n"\N{NO-BREAK SPACE}').replace("", None)


def read_sheet(path: Path) -> Sheet:
    if not path.is_file():
        raise UserError("it does not exist")
    check_memory(6 * path.stat().st_size, "convert it in parts")
    sheet, names = read_parquet(path) if path.suffix.lower() in PARQUET else read_csv(path)
    if not names:
        raise UserError("it has no columns")
    names[0] = names[0] or UNNAMED
    columns: dict[str, pl.Series] = {}
    for number, name in enumerate(names, 1):
        column = trimmed(sheet.cells.drop_in_place(sheet.cells.columns[0]))
        if name in columns:
            raise UserError(f"two columns are named '{name}'; rename one")
        if name:
            columns[name] = column
        else:
            fault = "has no name above it. Name the column, or look for a separator too many"
            sheet.refuse(column.alias(str(number)), column.is_not_null().to_numpy(), fault)
    cells = pl.DataFrame(columns)

    # Files that were joined end to end repeat their header
    idle = [
        column.is_null() | (column == name) if column.dtype == pl.String else column.is_null()
        for name, column in columns.items()
    ]
    kept = ~np.all([each.to_numpy() for each in idle], axis=0)
    if not kept.any():
        raise UserError("it has no rows below the names of its columns")
    return Sheet(cells.filter(kept), sheet.lines[kept], sheet.separator)
