"""Make episodes of a table of logs, whose columns the user names."""

import shlex
from collections.abc import Iterator

import numpy as np

from onefile_rl.messages import UserError, nearest

from . import cuts
from .episodes import Episodes
from .job import Job, Table, flat, select
from .labels import allowed_columns, is_text, read_choices, refuse_amounts, switches
from .numbers import as_numbers, decimal_mark, numbers
from .sheet import UNNAMED, Sheet, quoted, read_sheet
from .times import times

INDEXES = (UNNAMED, "Unnamed: 0", "__index_level_0__")  # as pandas saves its row numbers
ENOUGH = 20  # episodes, since an estimate holds whole ones out
FEW = 10  # values of an action, which may then be a choice
FLAGS = (
    "--actions A B      the columns that the policy is to set (required)",
    "--discrete         that one column is a choice among its values; text always is",
    "--reward COLUMN    what each step earned; more is better (required)",
    "--episode COLUMN   the batch, trip or trial that a row belongs to, if there are several",
    "--time COLUMN      numbers or dates, which sort the rows and show the gaps",
    "--ignore A B       columns to leave out, such as text; the others are the observations",
    "--out FILE.hdf5    where to write the dataset",
)


def describe(sheet: Sheet) -> Iterator[str]:
    for column in sheet.cells:
        filled = column.drop_nulls()
        if filled.is_empty():
            yield f"{column.name}: empty"
            continue
        sample = filled.head(1000)
        has_numbers = any(not as_numbers(sample, mark).has_nulls() for mark in ".,")
        kind = "numbers" if has_numbers else "text or dates"
        counts = f"{filled.n_unique():,} distinct, {column.null_count():,} empty"
        yield f"{column.name}: {kind}, such as {quoted(filled, 0)} ({counts})"


def named_columns(sheet: Sheet, job: Job) -> list[str]:
    """All but the observations. Each must exist, and have one part to play."""
    single = [name for name in (job.episode, job.reward, job.terminal, job.probability) if name]
    named = [*single, *(job.time or []), *(job.actions or []), *(job.ignore or [])]
    known = sheet.cells.columns
    for name in [*named, *(job.observations or []), *allowed_columns(job).values()]:
        if name not in known:
            alike = [each for each in known if each.casefold() == name.casefold()]
            hint = f" Did you mean {alike[0]}?" if alike else nearest(name, known)
            raise UserError(f"it has no column '{name}'.{hint} Its columns: {shlex.join(known)}")
    for names in (named, [*(job.observations or []), *(job.actions or []), *(job.ignore or [])]):
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"the column '{twice[0]}' is named twice; give it one part")
    return named


def remaining_columns(sheet: Sheet, named: list[str], job: Job) -> list[str]:
    remaining = []
    for column in sheet.cells:
        if column.name in named:
            continue
        if column.name in INDEXES:
            job.changes.append(f"'{column.name}' is left out, as an index with no name.")
        elif column.null_count() == len(column):
            job.changes.append(f"'{column.name}' is left out, as it is empty.")
        else:
            remaining.append(column.name)
    if not remaining:
        raise UserError("no column is left for the observations")
    return remaining


def refuse_text(sheet: Sheet, names: list[str]) -> None:
    """It may be something that the operator acted on, so it is not left out unasked."""
    samples = [sheet.cells[name].drop_nulls().head(1000) for name in names]
    texts = [
        sample.name
        for sample in samples
        if all(2 * as_numbers(sample, mark).null_count() > len(sample) for mark in ".,")
    ]
    if texts:
        column = sheet.cells[texts[0]]
        faulty = column.is_not_null() & as_numbers(column, ".").is_null()
        fault = (
            "is not a number. Name a column of dates with --time. Write other text as numbers, "
            f"or leave it out with --ignore {shlex.join(texts)}"
        )
        sheet.refuse(column, faulty.to_numpy(), fault)


def bounds(sheet: Sheet, names: list[str], actions: np.ndarray, job: Job) -> dict[str, np.ndarray]:
    """As float32, like the actions, so that one at its bound is not rounded past it."""
    given = [np.array(each, np.float32) for each in (job.action_low, job.action_high)]
    if {len(each) for each in given} - {1, len(names)}:
        raise UserError(f"a bound takes one number, or one for each of the {len(names)} actions")
    low, high = (np.resize(each, len(names)) for each in given)
    if not (np.isfinite(high - low) & (low < high)).all():
        raise UserError("the action bounds must be finite, with --action-low below --action-high")
    for name, values, least, most in zip(names, actions.T, low, high, strict=True):
        fault = f"is outside the action's bounds, {least:g} to {most:g}"
        sheet.refuse(sheet.cells[name], (values < least) | (values > most), fault)
    return {"action_low": low, "action_high": high}


def read_amounts(sheet: Sheet, mark: str, job: Job) -> Table:
    names = job.actions or []
    actions = np.stack([numbers(sheet, name, mark) for name in names], axis=1, dtype=np.float32)
    if job.action_low:
        job.metadata |= bounds(sheet, names, actions, job)
    if (
        len(names) == 1
        and 1 < (count := len(np.unique(actions[:10_000]))) <= FEW < len(actions) / 5
    ):
        remedy = "If the policy must choose among those, add --discrete."
        job.doubts.append(f"'{names[0]}' takes only {count} values. {remedy}")
    return {"actions": actions}


def arrange(
    sheet: Sheet, values: list[np.ndarray], terminal: np.ndarray, mark: str, job: Job
) -> tuple[np.ndarray, np.ndarray]:
    """The sheet's rows in the dataset's order, and which of those end an episode."""
    time, unit = times(sheet, job.time, mark, job) if job.time else (None, "")
    episode = np.zeros(len(terminal), int)
    if job.episode:
        episode = cuts.episode_numbers(sheet, job.episode, time)
    if time is None:
        rows = np.argsort(episode, kind="stable")
        job.doubts.append("Without --time, the rows count as in order, and no gap can be seen.")
        if (np.diff(episode) < 0).any():
            job.doubts.append(f"Rows that lie apart are joined if they share a '{job.episode}'.")
    else:
        rows = np.lexsort((time, episode))
        repeated = (np.diff(episode[rows]) == 0) & (np.diff(time[rows]) == 0)
        rows = cuts.without_repeats(sheet, rows, repeated, [*values, terminal], job)
    last = (np.diff(episode[rows], append=-1) != 0) | terminal[rows]
    if time is not None:
        last |= cuts.find_gaps(sheet, rows, last, time, unit, job)
    if job.horizon:
        last |= cuts.at_horizon(last, job.horizon)
        job.changes.append(f"Episodes are cut after every {job.horizon:,} rows.")
    return rows, last


def doubts(episodes: Episodes, names: list[str]) -> Iterator[str]:
    """`names` are those of the observations, the actions and the reward."""
    lengths, obs = episodes.lengths(), episodes.steps["observations"]
    if len(lengths) < ENOUGH:
        horizon = lengths.sum() // (2 * ENOUGH)
        remedy = f" To cut the log into more, add --horizon {horizon}." if horizon >= 10 else ""
        yield f"Episodes: only {len(lengths)}. A verdict is surest from about {ENOUGH}.{remedy}"
    if singles := ((lengths == 1) & ~episodes.terminal[episodes.last]).sum():
        yield f"Episodes of a single row: {singles:,}. Check --episode, --terminal and --max-gap."
    columns = [*obs.T, *flat(episodes.steps["actions"]).T, episodes.steps["rewards"]]
    for name, values in zip(names, columns, strict=True):
        if values.min() == values.max():
            yield f"'{name}' never changes."
    for name, values in zip(names, obs.T, strict=False):
        steps = np.diff(values)[~episodes.last[:-1]]
        if len(steps) > 10 and steps[0] and np.mean(np.isclose(steps, steps[0])) > 0.9:
            yield f"The observation '{name}' counts the rows. It may be for --time or --ignore."


def read_table(job: Job) -> Episodes | None:
    """None if the columns were only to be described."""
    sheet = read_sheet(job.source)
    if not (job.actions and job.reward):
        job.contents += describe(sheet)
        return None
    named = named_columns(sheet, job)
    observed = job.observations or remaining_columns(sheet, named, job)
    if not job.observations:
        refuse_text(sheet, observed)
    names = [*observed, *job.actions, job.reward]
    has_labels = len(job.actions) == 1 and is_text(sheet.cells[job.actions[0]])
    job.discrete |= bool(job.allowed or job.probability)
    if has_labels and not job.discrete:
        refuse_amounts(sheet, job.actions[0])
        job.discrete = True
    further = [*(job.time or []), *([job.probability] if job.probability else [])]
    mark = job.decimal or decimal_mark(sheet, [*names, *further])
    job.changes.append(f"The observations are {', '.join(observed)}.")
    if mark == ",":
        job.changes.append("The numbers have decimal commas.")

    marked = allowed_columns(job).values()  # in which an empty cell is false
    obs = [1.0 * (switches if x in marked else numbers)(sheet, x, mark) for x in observed]
    reward = numbers(sheet, job.reward, mark)
    job.metadata = {
        "observation_names": observed,
        "action_names": job.actions,
        "reward_name": job.reward,
    }
    taken = read_choices(sheet, mark, job) if job.discrete else read_amounts(sheet, mark, job)
    terminal = switches(sheet, job.terminal, mark) if job.terminal else np.zeros(len(reward), bool)

    rows, last = arrange(sheet, [*obs, *flat(taken["actions"]).T, reward], terminal, mark, job)
    if last.all() and not terminal.all():  # which says that each row is a decision of its own
        raise UserError("every episode has one row; check --episode, --terminal and --max-gap")
    steps = {
        "observations": np.stack([each[rows] for each in obs], axis=1),
        **select(taken, rows),
        "rewards": reward[rows].astype(np.float32),
    }
    episodes = Episodes(steps, terminal[rows], last, finished=last, limits_known=True)
    job.doubts += doubts(episodes, names)
    return episodes
