"""How the tools write an HDF5 file."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import h5py


@contextlib.contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """It is built in memory, since the HDF5 library crashes after a write to a full disk."""
    path.touch()  # a folder that cannot be written to fails before the work
    with h5py.File(content := io.BytesIO(), "w") as file:
        yield file
    path.write_bytes(content.getbuffer())
