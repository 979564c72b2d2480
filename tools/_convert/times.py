"""Read a table's times, which may be numbers or dates."""

import numpy as np
import polars as pl

from onefile_rl.messages import UserError

from .job import Job
from .numbers import as_numbers
from .sheet import Sheet

YEARS = ("%y", "%Y")
DAYS = {
    "ymd": [f"{year}{s}%m{s}%d" for s in "-/" for year in YEARS] + ["%Y.%m.%d"],
    "dmy": [f"%d{s}{m}{s}{y}" for s in "./- " for m in ("%m", "%b", "%B") for y in YEARS],
    "mdy": [f"%m{s}%d{s}{year}" for s in "./-" for year in YEARS] + ["%b %d, %Y", "%B %d, %Y"],
}
CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f %#z", "%H:%M %#z")
COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[T _]?(\d\d)(\d\d)(\d\d)?)?$"
ORDER_NAMES = {"ymd": "year, month, day", "dmy": "day, month, year", "mdy": "month, day, year"}


def in_format(text: pl.Series, form: str) -> pl.Series:
    """In microseconds. %Y also takes a year of two digits, which is no reading of it."""
    stamps = text.str.to_datetime(form, strict=False, time_unit="us", cache=False)
    return stamps.dt.epoch("us").set((stamps.dt.year() < 1000).fill_null(False), None)


def in_order(text: pl.Series, order: str) -> pl.Series:
    """Null from the first cell that is no date of that order. The formats may vary, since Excel
    leaves out the time at midnight, but a time with a zone cannot be set against one without."""
    ends = ["", *(f"{joint}{clock}" for joint in (" ", "T", ", ") for clock in CLOCKS)]
    forms = [day + end for day in DAYS[order] for end in ends]
    stamps = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    while stamps.has_nulls():
        cell = text.filter(stamps.is_null()).head(1)
        tried = (pl.first().str.to_datetime(form, strict=False).dt.year() for form in forms)
        years = cell.to_frame().select(year.alias(str(k)) for k, year in enumerate(tried)).row(0)
        fitting = [form for form, year in zip(forms, years, strict=True) if (year or 0) >= 1000]
        if not fitting:
            break
        stamps = stamps.fill_null(in_format(text, fitting[0]))
        forms = [form for form in forms if ("%#z" in form) == ("%#z" in fitting[0])]
        forms.remove(fitting[0])
    return stamps


def settle(readings: dict[str, np.ndarray], name: str) -> str:
    """If all readings put the rows in one order, they differ only in the gaps. The shortest is
    right, or else the log would pause for a month or a year whenever its date changed."""
    first, *others = readings.values()
    if others:
        rows = np.argsort(first, kind="stable")
        if any((np.diff(other[rows]) < 0).any() for other in others):
            orders = " or as ".join(ORDER_NAMES[order] for order in readings)
            flags = " or ".join(f"--date-order {order}" for order in readings)
            raise UserError(f"the dates in '{name}' can be read as {orders}; add {flags}")
    return min(readings, key=lambda order: np.ptp(readings[order]))


def dates(sheet: Sheet, column: pl.Series, job: Job) -> np.ndarray:
    """In seconds since the earliest."""
    text = column
    if clock_only := text.head(1).str.contains(r"^\d+:\d\d").all():
        job.doubts.append(f"'{column.name}' has no dates, so a log is cut in two at midnight.")
        text = "2000-01-01 " + text
    elif text.head(1).str.contains(COMPACT).all():
        text = text.str.replace(COMPACT, "$1-$2-$3 $4:$5:$6").str.strip_chars_end(": ")
    text = text.str.strip_suffix(" UTC")

    orders = [job.date_order] if job.date_order and not clock_only else [*DAYS]
    tried = {order: in_order(text, order) for order in orders}
    best = min(tried.values(), key=pl.Series.null_count)
    fault = "is not a time, or not of the others' kind. Write numbers, or as 2024-01-31 13:45:00"
    sheet.refuse(column, best.is_null().to_numpy(), fault)
    readings = {order: each.to_numpy() for order, each in tried.items() if not each.has_nulls()}
    order = settle(readings, column.name)
    if not clock_only:
        other = " If they are not, add --date-order." if len(readings) > 1 else ""
        job.changes.append(f"The dates are read as {ORDER_NAMES[order]}.{other}")
    return (readings[order] - readings[order].min()) / 1e6


def times(sheet: Sheet, names: list[str], mark: str, job: Job) -> tuple[np.ndarray, str]:
    """Each row's time, and its unit if that is known. A date and its time of day may stand in two
    columns."""
    parts = [sheet.cells[name] for name in names]
    for part in parts:
        sheet.refuse(part, part.is_null().to_numpy(), "is empty. Fill it in, or delete its row")
    if parts[0].dtype == pl.Duration:
        return parts[0].dt.total_microseconds().to_numpy() / 1e6, " seconds"
    joined = pl.concat_str([pl.lit(sheet.text(name)) for name in names], separator=" ")
    column = pl.select(joined).to_series().alias(" ".join(names))
    values = as_numbers(parts[0] if len(parts) == 1 else column, mark)
    if 2 * values.null_count() > len(values) or column.str.contains(COMPACT).all():
        return dates(sheet, column, job), " seconds"
    sheet.refuse(column, ~np.isfinite(values.to_numpy()), "is not a number, unlike the other times")
    return values.to_numpy(), ""
