"""Writing Atari play in DQN Replay's layout, as it happens.

Each file is a gzipped .npy, and gzip reads a series of pieces as one stream. So new rows go on the
end as a further piece, and only the first piece, which holds the count of rows, is written again.
"""

import gzip
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..messages import UserError
from ..readers.atari import open_array

COLUMNS = {"observation": "(84,84)u1", "action": "i4", "reward": "f4", "terminal": "u1"}
PIECE = 1000  # rows that wait in memory before they are written


def header(dtype: np.dtype, rows: int) -> bytes:
    """NumPy pads it to one length for any count, and uncompressed it keeps that length."""
    facts = {"descr": dtype.base.str, "fortran_order": False, "shape": (rows, *dtype.shape)}
    np.lib.format.write_array_header_1_0(text := io.BytesIO(), facts)
    return gzip.compress(text.getvalue(), compresslevel=0, mtime=0)


class Replay:
    """A checkpoint of this holds the files' sizes and the rows that are waiting, and no others.
    `further` names columns of bytes to keep beside DQN Replay's four."""

    def __init__(self, shard_size: int, further: tuple[str, ...] = ()) -> None:
        self.shard_size = shard_size
        self.types = COLUMNS | dict.fromkeys(further, "u1")
        self.waiting = {name: bytearray() for name in self.types}
        self.rows = [0]  # that each shard's files hold
        self.sizes: dict[str, int] = {}  # of the files, by name

    def path(self, column: str, shard: int) -> Path:
        return self.folder / f"$store$_{column}_ckpt.{shard}.gz"

    def open(self, root: Path, game: str) -> None:
        """Once any checkpoint is loaded. Rows that were written after it will be played again."""
        self.folder = root / game / "1" / "replay_logs"
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, size in self.sizes.items():
            path = self.folder / name
            if not path.exists() or path.stat().st_size < size:
                raise UserError(f"{path} is missing or cut short, and the run needs it to resume")
        for path in self.folder.glob("$store$_*.gz"):
            if path.name in self.sizes:
                os.truncate(path, self.sizes[path.name])
            else:
                path.unlink()
        for shard in np.flatnonzero(self.rows).tolist():
            self.write_headers(shard)

    def add(self, **row: Any) -> None:
        for name, dtype in self.types.items():
            self.waiting[name] += np.asarray(row[name], np.dtype(dtype).base).tobytes()
        waiting = len(self.waiting["terminal"])
        if self.rows[-1] + waiting >= self.shard_size:
            self.end_shard()
        elif waiting == PIECE:
            self.flush()

    def end_shard(self) -> None:
        """A shard's edge is also the layout's only way to mark a game that was cut short."""
        self.flush()
        if self.rows[-1]:
            self.rows.append(0)

    def flush(self) -> None:
        shard = len(self.rows) - 1
        if not (count := len(self.waiting["terminal"])):
            return
        for name, content in self.waiting.items():
            path = self.path(name, shard)
            with path.open("ab") as file:
                if not self.rows[shard]:
                    file.write(header(np.dtype(self.types[name]), 0))
                file.write(gzip.compress(content, compresslevel=3, mtime=0))
                self.sizes[path.name] = file.tell()
            content.clear()
        self.rows[shard] += count
        self.write_headers(shard)

    def write_headers(self, shard: int) -> None:
        for name, dtype in self.types.items():
            with self.path(name, shard).open("r+b") as file:
                file.write(header(np.dtype(dtype), self.rows[shard]))
                file.flush()
                os.fsync(file.fileno())  # before any checkpoint counts on these rows

    def __len__(self) -> int:
        return sum(self.rows) + len(self.waiting["terminal"])

    def read(self, column: str, latest: int) -> Iterator[tuple[int, np.ndarray]]:
        """At least the `latest` rows of a column, in pieces. Each comes with its first row's number
        in the whole replay."""
        dtype = np.dtype(self.types[column])
        first = 0
        for shard, rows in enumerate(self.rows):
            if rows and first + rows > len(self) - latest:
                with open_array(self.path(column, shard)) as (stream, _, _):
                    for start in range(first, first + rows, PIECE):
                        content = bytearray(stream.read(PIECE * dtype.itemsize))
                        yield start, np.frombuffer(content, dtype)
            first += rows
        yield first, np.frombuffer(self.waiting[column].copy(), dtype)
