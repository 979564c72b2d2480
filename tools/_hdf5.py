"""How the tools read and write an HDF5 file."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import h5py


def arrays_in(group: h5py.Group, depth: int = 3) -> dict[str, h5py.Dataset]:
    """By their paths within it. They are not read yet, so images that are left out cost nothing."""
    arrays = {}
    for name, item in group.items():
        if isinstance(item, h5py.Dataset):
            arrays[name] = item
        elif isinstance(item, h5py.Group) and depth:
            arrays |= {f"{name}/{key}": array for key, array in arrays_in(item, depth - 1).items()}
    return arrays


@contextlib.contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """It is built in memory, since the HDF5 library crashes after a write to a full disk."""
    path.touch()  # a folder that cannot be written to fails before the work
    with h5py.File(content := io.BytesIO(), "w") as file:
        yield file
    path.write_bytes(content.getbuffer())
