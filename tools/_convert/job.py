"""What was asked for, and what has been found out about the data so far."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction, arg

from onefile_rl.messages import UserError
from onefile_rl.readers.arrays import TABLES

Table = dict[str, np.ndarray]  # arrays with a row for each step
PARQUET = (".parquet", ".pq")
FOR_ANY = {"source", "out", "overwrite", "horizon", "action_low", "action_high"}
FOR_TABLES = {"episode", "time", "actions", "reward", "terminal", "observations", "ignore"}
FOR_TABLES |= {"max_gap", "date_order", "decimal", "discrete", "allowed", "probability"}


@dataclass
class Job:
    """A setting left at None is worked out from the data, and filled in if it matters."""

    source: Annotated[Path, Positional, arg(metavar="FILE")]
    out: Path | None = None  # write the converted HDF5 file here
    overwrite: FlagCreatePairsOff[bool] = False  # replace an existing --out
    rename: UseAppendAction[list[list[str]]] = field(default_factory=list)  # as states=observations
    obs_keys: list[str] | None = None  # the parts of an observation, in order
    filter_key: str | None = None  # only the demonstrations in robomimic's mask/NAME
    envs: int | None = None  # the rows come from so many environments in turn
    time_axis: Literal[0, 1] | None = None  # 0: [time, environment]; 1: the reverse
    autoreset: Literal["next-step", "same-step"] | None = None  # next-step drops a row after ends
    horizon: int | None = None  # an end after so many steps is a time limit; 0: there is none
    shifted: bool | None = None  # actions are stored a row late
    observations_after: FlagCreatePairsOff[bool] = False  # a row has its action's outcome
    no_terminals: FlagCreatePairsOff[bool] = False  # no end is a true terminal
    action_low: list[float] | None = None  # a table's bounds; other files are scaled from [-1, 1]
    action_high: list[float] | None = None
    episode: str | None = None  # a table's column that tells its episodes apart
    time: list[str] | None = None  # a table's column of numbers or dates, or its date and its time
    actions: list[str] | None = None  # a table's columns that the policy is to set
    discrete: FlagCreatePairsOff[bool] = False  # that one column is a choice, even if of numbers
    allowed: list[str] | None = None  # LABEL=COLUMN: a table's column that is 1 where it is allowed
    probability: str | None = None  # a table's column with the chance of the action that was taken
    reward: str | None = None  # a table's column of rewards
    terminal: str | None = None  # a table's column that is 1 or true where the task ended
    observations: list[str] | None = None  # a table's columns to observe; by default, the others
    ignore: list[str] | None = None  # a table's columns to leave out
    max_gap: float | None = None  # a longer step in --time ends an episode; for dates, in seconds
    date_order: Literal["ymd", "dmy", "mdy"] | None = None  # where a table's dates leave it open
    decimal: Literal[".", ","] | None = None  # the decimal mark, where a table leaves it open

    def __post_init__(self) -> None:
        self.source = self.source.expanduser()
        self.out = self.out and self.out.expanduser()
        self.has_rewards: bool | None = None  # without any, zeros stand in until it is written
        self.contents: list[str] = []  # a line for each array
        self.changes: list[str] = []  # how it differs from what the scripts read
        self.doubts: list[str] = []  # what looks wrong
        self.metadata: dict[str, Any] = {}  # the names and bounds of a table's columns
        self.is_table = self.source.suffix.lower() in TABLES and not self.source.is_dir()


def check_flags(job: Job) -> None:
    """A flag for the other kind of file would do nothing."""
    for name, unset in asdict(Job(job.source)).items():
        if name in FOR_ANY or getattr(job, name) == unset:
            continue
        flag = f"--{name.replace('_', '-')}"
        if job.is_table and name not in FOR_TABLES:
            raise UserError(f"{flag} is for files of arrays, and this is a table")
        if not job.is_table and name in FOR_TABLES:
            kinds = f"whose names end in {', '.join(TABLES)}"
            raise UserError(f"{flag} is for tables, {kinds}. Save a spreadsheet as CSV")
    if job.max_gap is not None and not (job.time and job.max_gap > 0):
        raise UserError("--max-gap must be above 0, and needs --time")


def flat(array: np.ndarray, leading: int = 1) -> np.ndarray:
    return array.reshape(*array.shape[:leading], int(np.prod(array.shape[leading:])))


def missing(array: np.ndarray, leading: int = 1) -> np.ndarray:
    """The rows that hold only NaN."""
    return np.isnan(flat(array, leading)).all(-1)


def blank(array: np.ndarray) -> np.ndarray:
    """The rows that hold only filler: zeros or NaN."""
    return ((flat(array) == 0) | np.isnan(flat(array))).all(1)


def select(table: Table, rows: np.ndarray | slice | int) -> Table:
    return {name: array[rows] for name, array in table.items()}
