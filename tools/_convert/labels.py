"""A table's action as a choice among labels, with what else the table says of each choice."""

import numpy as np
import polars as pl

from onefile_rl.messages import UserError, nearest

from .job import Job, Table
from .numbers import EMPTY, as_numbers, numbers
from .sheet import Sheet

MOST_SHOWN = 12
MISSING = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]  # as R, Excel or SQL save it


def is_text(column: pl.Series) -> bool:
    """Most of its cells have no digit, or are no number. Words such as on and off count as text."""
    sample = column.drop_nulls().head(1000)
    if sample.dtype != pl.String:
        return sample.dtype == pl.Boolean
    has_digit = sample.str.contains(r"\d")
    counts = [(as_numbers(sample, mark).is_not_null() & has_digit).sum() for mark in ".,"]
    return 2 * max(counts) < len(sample)


def refuse_amounts(sheet: Sheet, name: str) -> None:
    """Numbers with one unit, such as 40% or $4.50, may well be amounts and no labels."""
    text = sheet.text(name).drop_nulls().head(1000)
    is_number = text.str.contains(r"^[^\w\s]?\s*[-+]?[\d.,]*\d\s*\D*$")
    if is_number.all() and text.str.replace_all(r"[-+\d.,\s]", "").n_unique() == 1:
        fault = "has a unit. Write amounts as plain numbers, or add --discrete if they are labels"
        sheet.refuse(sheet.cells[name], sheet.cells[name].is_not_null().to_numpy(), fault)


def allowed_columns(job: Job) -> dict[str, str]:
    """By label. Either may hold an equals sign, but a label more often does."""
    if odd := [pair for pair in job.allowed or [] if "=" not in pair]:
        raise UserError(f"--allowed takes LABEL=COLUMN, not {odd[0]}")
    return {pair.rpartition("=")[0]: pair.rpartition("=")[2] for pair in job.allowed or []}


def switches(sheet: Sheet, name: str, mark: str) -> np.ndarray:
    """An empty cell is false, since people mark only what is true."""
    column = sheet.cells[name]
    values = as_numbers(column, mark).to_numpy()
    faulty = column.is_not_null().to_numpy() & (values != 0) & (values != 1)
    sheet.refuse(column, faulty, "is not 0 or 1, nor true or false")
    return values == 1


def find_labels(sheet: Sheet, name: str, mark: str) -> tuple[list, np.ndarray]:
    """The sorted labels, and each row's place among them. They are numbers if all are."""
    column = sheet.cells[name]
    sheet.refuse(column, column.is_null().to_numpy(), EMPTY)
    text = sheet.text(name)
    sheet.refuse(
        column, text.is_in(MISSING).to_numpy(), f"stands for a missing value, so it {EMPTY}"
    )
    has_codes = text.str.contains(r"^0\d").any()  # 07 is not 7
    if is_text(column) or as_numbers(column, mark).has_nulls() or has_codes:
        column = text
    else:
        values = numbers(sheet, name, mark)
        column = pl.Series(values.astype(int) if (values == values.round()).all() else values)
        if np.abs(values).max() > 2**53:  # identifiers, which a float would run together
            column = text
    return column.unique().sort().to_list(), column.rank("dense").to_numpy().astype(int) - 1


def masks(sheet: Sheet, labels: list, places: np.ndarray, mark: str, job: Job) -> np.ndarray:
    allowed = np.ones((len(places), len(labels)), bool)
    for label, name in allowed_columns(job).items():
        value = label if isinstance(labels[0], str) else as_numbers(pl.Series([label]), mark)[0]
        if value not in labels:
            hint = nearest(label, [str(each) for each in labels])
            raise UserError(f"--allowed names '{label}', which no row has as its action.{hint}")
        place = labels.index(value)
        allowed[:, place] = switches(sheet, name, mark)
        fault = f"forbids '{label}', which is the action of that row"
        sheet.refuse(sheet.cells[name], (places == place) & ~allowed[:, place], fault)
    return allowed


def read_choices(sheet: Sheet, mark: str, job: Job) -> Table:
    """The arrays 'actions', and any 'action_masks' and 'action_probabilities'."""
    name, *others = job.actions or []
    if others or job.action_low:
        remedy = "Join the columns into one, with a label for each combination"
        cause = f"one column. {remedy}" if others else "no bounds; leave those out"
        raise UserError(f"an action that is a choice among labels has {cause}")
    labels, places = find_labels(sheet, name, mark)
    if len(labels) < 2 or len(labels) > len(places) / 2:
        counts = f"{len(labels):,} different labels in {len(places):,} rows"
        raise UserError(f"'{name}' has {counts}, so there is no choice to learn; check --actions")
    job.metadata["action_labels"] = labels
    shown = ", ".join(map(repr, labels[:MOST_SHOWN])) + ", …" * (len(labels) > MOST_SHOWN)
    job.changes.append(f"The action is a choice among {len(labels):,} labels: {shown}.")
    if len({str(label).casefold() for label in labels}) < len(labels):
        job.doubts.append(f"Some labels in '{name}' differ only in case, and count as different.")
    if len(rare := np.flatnonzero(np.bincount(places) == 1)):
        example = f"such as {labels[rare[0]]!r}, which may be a slip"
        job.doubts.append(f"Labels that occur only once: {len(rare):,}, {example}.")

    arrays = {"actions": places}
    if job.allowed:
        arrays["action_masks"] = masks(sheet, labels, places, mark, job)
    if job.probability:
        arrays["action_probabilities"] = chance = numbers(sheet, job.probability, mark)
        fault = "is no probability of the action that was taken, which is above 0 and at most 1"
        sheet.refuse(sheet.cells[job.probability], (chance <= 0) | (chance > 1), fault)
    return arrays
