"""What was asked for, and what has been found out about the data so far."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

Table = dict[str, np.ndarray]  # arrays with a row for each step


class DataError(Exception):
    """A problem that the user can put right: shown without a traceback."""


@dataclass
class Job:
    """A setting left at None is worked out from the data, and filled in if it changes how the data is read."""

    source: Path
    rename: list[str] | None = None
    obs_keys: list[str] | None = None
    filter_key: str | None = None
    envs: int | None = None
    time_axis: int | None = None
    autoreset: str | None = None
    horizon: int | None = None
    no_terminals: bool = False
    shifted: bool | None = None
    action_low: list[float] | None = None
    action_high: list[float] | None = None

    contents: list[str] = field(default_factory=list)  # a line for each array
    changes: list[str] = field(default_factory=list)  # how the data differs from what the scripts read
    warnings: list[str] = field(default_factory=list)

    def change(self, note: str) -> None:
        if note not in self.changes:
            self.changes.append(note)

    def warn(self, note: str) -> None:
        if note not in self.warnings:
            self.warnings.append(note)

    def flags(self) -> list[str]:
        """The settings as words for the command line."""
        words = []
        for name, value in vars(self).items():
            if name in ("source", "contents", "changes", "warnings") or value is None:
                continue
            flag = "--" + name.replace("_", "-")
            if name == "shifted" and not value:
                words.append("--no-shifted")
            elif isinstance(value, bool):
                words += [flag] if value else []
            else:
                words += [flag, *map(str, value if isinstance(value, list) else [value])]
        return words
