"""A file's arrays under D4RL's names, checked against the task's spaces."""

import contextlib
import math
import shlex
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

from ..files import sha256
from ..limits import check_memory
from ..messages import UserError
from . import choices, minari

Arrays = dict[str, Any]  # a row for each step, and notes under metadata/
FLAGS = ("terminals", "timeouts", "episode_terminals")
SPELLINGS = {"terminals": "terminations", "timeouts": "truncations"}  # D4RL's, and Gymnasium's
DAMAGE = (OSError, LookupError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
CONVERT = "`python tools/convert.py FILE` describes a file, and converts other layouts"
TABLES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
CHECK_ENV = "Check --env, or give --env none if you have no simulator"
NO_DATA = "add --dataset FILE, or use a name such as pen-human-v1"


@contextlib.contextmanager
def reading(where: str | Path) -> Iterator[None]:
    """Puts the data's name before whatever is found wrong with it."""
    try:
        yield
    except DAMAGE as error:
        raise UserError(f"cannot use {where}: {error}") from error


def read(
    path: Path, obs: gym.Space, action: gym.Space, checksum: str | None = None, **options: bool
) -> Arrays:
    """An HDF5 or .npz file, or a Minari dataset. `checksum` is the file's, if that is known, and
    the `options` are those of `select`."""
    if folder := minari.find(path):
        arrays = select(minari.read(folder, obs, action), obs, action)
        return arrays | {"metadata/sha256": minari.checksum(folder)}
    with opened(path) as file:
        return select(file, obs, action, **options) | {"metadata/sha256": checksum or sha256(path)}


def opened(path: Path) -> Any:
    """An HDF5 or .npz file, as a mapping that a `with` block closes."""
    if not path.exists():
        raise ValueError("it does not exist")
    if path.is_dir():
        raise ValueError("it is a folder, but no Minari dataset; name a file in it")
    if h5py.is_hdf5(path):
        return h5py.File(path, locking=False)  # clusters often have no locks
    if path.suffix.lower() in TABLES:
        command = f"python tools/convert.py {shlex.quote(str(path))}"
        raise ValueError(f"it is a table. `{command}` says how to make a dataset of it")
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an HDF5 or .npz file, or it is cut short; replace it")
    file = np.load(path)
    check_memory(3 * sum(part.file_size for part in file.zip.infolist()), "use fewer rows")
    return file


def stored_array(file: Any, key: str) -> Any:
    stored = file.get(key)
    if not getattr(stored, "shape", None) or np.asarray(stored[:1]).dtype.kind not in "biuf":
        held = ", ".join(list(file)[:10])
        raise ValueError(f"it has no array of numbers named '{key}', only {held}.\n{CONVERT}")
    return stored


def width_of(file: Any, key: str) -> int:
    return math.prod(stored_array(file, key).shape[1:])


def one_hot(key: str, states: np.ndarray, space: Any) -> np.ndarray:
    check_memory(12 * len(states) * space.n, "use fewer rows")
    rows = states == space.start + np.arange(space.n)
    if not rows.any(1).all():
        raise ValueError(f"'{key}' is none of the task's states in row {rows.any(1).argmin()}")
    return rows.astype(np.float32)


def select(
    file: Any, obs: gym.Space, action: gym.Space, goals: bool = False, centred: bool = False
) -> Arrays:
    """The arrays that training needs, from any mapping. Learning `goals` needs no rewards. If they
    may be `centred`, the observations are counted from "metadata/origin"."""
    obs_dim = gym.spaces.flatdim(obs)
    is_counted = isinstance(obs, gym.spaces.Discrete) and width_of(file, "observations") == 1
    if is_counted:  # a state's number, where the task gives it one-hot
        obs_dim = 1
    widths = {"observations": obs_dim, "actions": gym.spaces.flatdim(action), "rewards": 1}
    if isinstance(action, gym.spaces.Discrete):
        widths |= {"actions": 1} | choices.further_widths(file, int(action.n))
    optional = dict.fromkeys([*FLAGS, *SPELLINGS.values()], 1) | {"next_observations": obs_dim}
    widths |= {key: width for key, width in optional.items() if key in file}
    if "terminations" not in file:
        widths["terminals"] = 1
    if bare := goals and "rewards" not in file:
        del widths["rewards"]
        if "terminals" not in file and widths.keys() & {"timeouts", "truncations"}:
            widths.pop("terminals", None)
    arrays: Arrays = read_columns(file, widths, centred and not is_counted)
    for key in arrays.keys() & {"observations", "next_observations"} if is_counted else ():
        arrays[key] = one_hot(key, arrays[key], obs)
    for key in arrays.keys() & choices.MASKS:
        arrays["action_masks"] = arrays.pop(key)
    if isinstance(action, gym.spaces.Discrete):  # float32 would run large numbers together
        arrays["actions"] = np.asarray(file["actions"]).reshape(-1).astype(float)
    if labels := choices.labels_in(file):
        if not isinstance(action, gym.spaces.Discrete):
            remedy = "Use offline/cql_discrete.py, or convert the table without --discrete"
            raise ValueError(f"its actions are choices among labels, and not amounts. {remedy}")
        arrays["metadata/action_labels"] = labels
    for ours, theirs in SPELLINGS.items():
        if theirs in arrays:
            flags = arrays.pop(theirs)
            arrays.setdefault(ours, flags)
            if not np.array_equal(arrays[ours], flags):
                raise ValueError(f"'{ours}' and '{theirs}' disagree; remove the wrong one")
    if bare:
        arrays["rewards"] = np.zeros(len(arrays["actions"]), np.float32)
        arrays.setdefault("terminals", arrays["rewards"] != 0)
        if arrays["terminals"][-1]:  # as in OGBench's layout,
            arrays.setdefault("timeouts", arrays["terminals"].copy())  # it marks every episode
    if "metadata/regenerated" in file:
        arrays["metadata/regenerated"] = True
    return arrays


def read_columns(file: Any, widths: dict[str, int], centred: bool = False) -> dict[str, np.ndarray]:
    """Flags come as bool, and the rest as float32 or, if it is stored so, float16. The first key
    sets the number of rows."""
    columns: dict[str, np.ndarray] = {}
    rows = 0
    for key, width in widths.items():
        stored = stored_array(file, key)
        if not columns:
            rows = len(stored)
            check_memory(8 * rows * (sum(widths.values()) + 4), "use fewer rows")
        if len(stored) != rows:
            raise ValueError(f"'{key}' has {len(stored)} rows but 'observations' has {rows}")
        if not rows:
            raise ValueError("it has no transitions")
        if (found := math.prod(stored.shape[1:])) != width:
            sizes = f"{found} dimensions where the task needs {width}"
            raise ValueError(f"'{key}' has {sizes}. {CHECK_ENV}.\n{CONVERT}")
        if centred and key == "observations" and stored.dtype == np.float64:
            columns["metadata/origin"] = find_origin(stored, file.get("next_observations", stored))
        if key.endswith("observations") and np.any(origin := columns.get("metadata/origin", 0)):
            stored = np.reshape(stored, (rows, -1)) - origin
        columns[key] = as_numbers(key, stored)
    return columns


def find_origin(obs: Any, next_obs: Any) -> np.ndarray:
    """0 for most columns. One that varies little around a large value is counted from its first
    row, or float32 would lose what a float64 file holds of it."""
    sample = np.asarray(obs[:: len(obs) // 1000 + 1], float).reshape(-1, math.prod(obs.shape[1:]))
    is_far = np.abs(sample[0]) > 1000 * np.ptp(sample, axis=0)
    return np.where(is_far & (getattr(next_obs, "dtype", None) == obs.dtype), sample[0], 0)


def as_numbers(key: str, stored: Any) -> np.ndarray:
    half = key.endswith("observations") and stored.dtype == np.float16
    with np.errstate(over="ignore"):
        array = np.asarray(stored, np.float16 if half else np.float32).reshape(len(stored), -1)
    if not np.isfinite([array.min(), array.max()]).all():
        row = np.isfinite(array).all(1).argmin()
        raise ValueError(f"'{key}' has NaN or infinity in row {row}; repair it")
    if key in (*FLAGS, *SPELLINGS.values()):
        return array[:, 0] != 0
    if "action_mask" in key:
        return array != 0
    return array[:, 0] if key in ("rewards", "action_probabilities") else array
