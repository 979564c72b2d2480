"""Put a table's rows in order, and cut them into episodes."""

import numpy as np
import polars as pl

from .job import Job
from .sheet import Sheet

GAP = 1.5  # times the usual step: one missing row is a gap, and a clock's jitter is not


def episode_numbers(sheet: Sheet, name: str, time: np.ndarray | None) -> np.ndarray:
    """Each row's episode, counted in the order in which they start. With a time, the order of the
    file's rows makes no difference."""
    ids = sheet.text(name)
    sheet.refuse(ids, ids.is_null().to_numpy(), "is empty. Give every row its episode")
    starts = np.arange(len(ids)) if time is None else time
    rows = pl.DataFrame({"id": ids, "start": starts})
    episodes = rows.group_by("id").agg(pl.col("start").min())
    episodes = episodes.sort("start", pl.col("id").str.len_chars(), "id")  # 9 before 10
    return rows["id"].replace_strict(episodes["id"], np.arange(episodes.height)).to_numpy()


def without_repeats(
    sheet: Sheet, rows: np.ndarray, repeated: np.ndarray, values: list[np.ndarray], job: Job
) -> np.ndarray:
    """A row that was saved twice counts once. Two that differ at one time have no order."""
    earlier, later = rows[:-1][repeated], rows[1:][repeated]
    differ = np.any([array[earlier] != array[later] for array in values], axis=0)
    if differ.any():
        second = later[differ].min()
        first = sheet.line(earlier[later == second][0])
        remedy = "" if job.episode else ", or name the column that tells them apart with --episode"
        fault = f"is also the time of {first}, whose values differ. Correct or delete one{remedy}"
        column = sheet.cells[(job.time or [])[-1]]
        sheet.refuse(column, np.arange(len(column)) == second, fault)
    if len(later):
        place = sheet.line(later.min())
        job.changes.append(f"Rows that repeat another are dropped: {len(later):,}, as on {place}.")
    return rows[np.append(True, ~repeated)]


def find_gaps(
    sheet: Sheet, rows: np.ndarray, last: np.ndarray, time: np.ndarray, unit: str, job: Job
) -> np.ndarray:
    """The rows, other than last ones, after which time jumps."""
    steps = np.diff(time[rows], append=np.inf)
    if last.all():
        return ~last
    usual = np.quantile(steps[~last], 0.5, method="lower")
    longest = job.max_gap or GAP * usual
    job.changes.append(f"The rows are sorted by time. The usual step is {usual:g}{unit}.")
    gaps = ~last & (steps > longest)
    if gaps.any():
        count = f"{gaps.sum():,}, the first after {sheet.line(rows[gaps.argmax()])}"
        job.doubts.append(
            f"Gaps of over {longest:g}{unit}, which each end an episode: {count}. "
            "To allow longer steps, add --max-gap."
        )
    if (short := ~last & (steps < usual / GAP)).any():
        count = f"{short.sum():,}, the first after {sheet.line(rows[short.argmax()])}"
        job.doubts.append(
            f"Steps much shorter than usual: {count}. Two logs may be mixed, or a clock set back."
        )
    return gaps


def at_horizon(last: np.ndarray, horizon: int) -> np.ndarray:
    """Every so many rows, counted from each episode's start."""
    rows = np.arange(len(last))
    starts = np.maximum.accumulate(np.where(np.roll(last, 1), rows, 0))
    return (rows - starts + 1) % horizon == 0
