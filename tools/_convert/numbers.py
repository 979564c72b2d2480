"""Read a table's cells as numbers, with a decimal point or a decimal comma."""

import numpy as np
import polars as pl

from .sheet import Sheet

WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "on": "1", "off": "0"}
OTHER = {".": ",", ",": "."}
SPACERS = " '’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # which may group the thousands
EITHER = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is a fraction in Berlin and not in Boston
EMPTY = "is empty. Fill it in or delete its row; with --time, the episode is cut at a missing row"


def decimal_mark(sheet: Sheet, names: list[str]) -> str:
    """The one that most numbers leave no doubt about. Cells with the other are refused later."""
    texts = [sheet.cells[name] for name in names if sheet.cells[name].dtype == pl.String]
    votes = dict.fromkeys(OTHER, 0)
    for text in texts:
        sample = text.gather_every(len(text) // 10_000 + 1)
        sample = sample.filter(~sample.str.contains(EITHER))
        for mark, other in OTHER.items():
            fraction = rf"^[-+−]?[\d{other}{SPACERS}]*[{mark}]\d+([eE][-+]?\d+)?$"
            votes[mark] += int(sample.str.contains(fraction).sum())
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    for text in texts:
        doubtful = text.str.contains(EITHER)
        if sheet.separator == ",":  # where commas separate, a point does not group thousands
            doubtful &= text.str.contains(",")
        fault = "may be a fraction or thousands. Give the decimal mark: --decimal . or --decimal ,"
        sheet.refuse(text, doubtful.fill_null(False).to_numpy(), fault)
    return "."


def plain(text: pl.Series, mark: str) -> pl.Series:
    if mark == ",":  # the points become commas, which no number holds
        text = text.str.replace_many([",", "."], [".", ","])
    return text.cast(pl.Float64, strict=False)


def as_numbers(column: pl.Series, mark: str) -> pl.Series:
    """With null for each cell that is none."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if column.dtype != pl.String:
        return pl.repeat(None, len(column), dtype=pl.Float64, eager=True)
    values = plain(column, mark)
    if values.null_count() == column.null_count():
        return values
    text = column.str.to_lowercase().replace(WORDS).str.replace_all("−", "-")
    spacer = f"[{OTHER[mark]}{SPACERS}]"
    grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({spacer}\d{{3}})+([{mark}]\d*)?$")
    return plain(text.str.replace_all(spacer, "").zip_with(grouped, text), mark)


def numbers(sheet: Sheet, name: str, mark: str) -> np.ndarray:
    """A column in which every cell must be a number that training can hold."""
    column = sheet.cells[name]
    sheet.refuse(column, column.is_null().to_numpy(), EMPTY)
    values = as_numbers(column, mark)
    fault = f"is not a number with '{mark}' as its decimal mark. Correct it, or delete its row"
    sheet.refuse(column, values.is_null().to_numpy(), fault)
    array = values.to_numpy()
    fault = "is not finite, or is too large to learn from. Correct it, or delete its row"
    sheet.refuse(column, ~np.isfinite(array.astype(np.float32)), fault)
    return array
