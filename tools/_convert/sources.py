"""Find the arrays in a file or folder, whatever they are called. Nothing is ever unpickled."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from _convert.job import DataError, Job

Arrays = dict[str, Any]  # by name, with a slash after a group's. None stands for an array of Python objects.
SUFFIXES = (".npz", ".hdf5", ".h5", ".hdf")
ONE_FILE, GROUPS, FOLDER = "one file", "a group for each episode", "a folder of episodes"


def in_order(names: list[str]) -> list[str]:
    """With demo_2 before demo_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def in_group(group: h5py.Group, depth: int = 3) -> Arrays:
    """The arrays are not read yet, so images that are left out cost nothing."""
    arrays = {}
    for name, item in group.items():
        if isinstance(item, h5py.Dataset):
            arrays[name] = item
        elif isinstance(item, h5py.Group) and depth:
            arrays |= {f"{name}/{inner}": array for inner, array in in_group(item, depth - 1).items()}
    return arrays


def read_npy(stream: Any) -> np.ndarray | None:
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            return None
        raise


def in_npz(path: Path) -> Arrays:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as stream:
                    arrays[name.removesuffix(".npy")] = read_npy(stream)
    return arrays


def in_npy_folder(folder: Path) -> Arrays:
    arrays = {}
    for path in sorted(folder.glob("[!.]*.npy")):
        with path.open("rb") as stream:
            arrays[path.stem] = read_npy(stream)
    return arrays


@contextlib.contextmanager
def blame(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[h5py.File | Arrays]:
    with blame(path):
        if path.is_dir():
            yield in_npy_folder(path)
        elif h5py.is_hdf5(path):
            with h5py.File(path, "r", locking=False) as file:  # cluster file systems often have no locks
                yield file
        elif zipfile.is_zipfile(path):
            yield in_npz(path)
        else:
            path.open("rb").close()  # so that a missing permission is called that
            raise DataError(
                f"{path} is not a whole HDF5 or .npz file. If it is a pickle, load it with the library "
                "that made it and save its arrays with np.savez: a pickle can run code, so none is opened here"
            )


def episode_groups(file: h5py.File, job: Job) -> dict[str, h5py.Group]:
    """robomimic's data/demo_0 and so on, or numbered groups at the top as Minari has."""
    parent = file["data"] if isinstance(file.get("data"), h5py.Group) else file
    names = [name for name in parent if name[-1].isdigit() and isinstance(parent.get(name), h5py.Group)]
    if job.filter_key:
        known = list(file.get("mask", []))
        if job.filter_key not in known:
            raise DataError(f"it has no filter key '{job.filter_key}' (it has: {', '.join(known) or 'none'})")
        names = list(file["mask"][job.filter_key].asstr()[:])
        if not names:
            raise DataError(f"its filter key '{job.filter_key}' lists no episodes")
    return {name: parent[name] for name in in_order(names)}


def minari_file(path: Path) -> Path | None:
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file() and (folder / "main_data.hdf5").is_file():
            return folder / "main_data.hdf5"
    return None


def episode_files(job: Job) -> list[Path]:
    names = in_order([path.name for path in job.source.iterdir() if not path.name.startswith(".")])
    paths = [job.source / name for name in names]
    chosen = [path for path in paths if path.suffix.lower() in SUFFIXES or any(path.glob("*.npy"))]
    if not chosen:
        raise DataError("it holds no .npz or HDF5 files, and no folders of .npy files")
    if others := [path.name for path in paths if path not in chosen]:
        job.warn(f"{len(others)} of the folder's entries, such as {others[0]}, are no episode files and are left out.")
    return chosen


def pieces(job: Job) -> Iterator[tuple[str, str, Arrays]]:
    """The layout, name and arrays of each piece of the data. Its file is open until the next is asked for."""
    if not job.source.exists():
        raise DataError("it does not exist")
    source = minari_file(job.source) or job.source
    is_folder = source.is_dir() and not any(source.glob("*.npy"))
    if source.is_dir() and not is_folder:
        job.change("Each array is a .npy file of its own.")
    for path in episode_files(job) if is_folder else [source]:
        with opened(path) as content:
            if job.filter_key and isinstance(content, dict):
                raise DataError("--filter-key is for robomimic's files")
            groups = {} if isinstance(content, dict) else episode_groups(content, job)
            for name, group in groups.items():
                yield GROUPS, f"{path.name}: {name}" if is_folder else name, in_group(group)
            if not groups:
                arrays = content if isinstance(content, dict) else in_group(content)
                yield FOLDER if is_folder else ONE_FILE, path.name, arrays
