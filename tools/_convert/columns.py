"""Find the arrays in a file or folder, under any of their usual names, and make a table of them
under D4RL's. Nothing is ever unpickled."""

import re
import tomllib
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from onefile_rl.limits import check_memory
from onefile_rl.messages import UserError, blame

from .._hdf5 import arrays_in
from .job import Job, Table, flat

# By name, with a slash after a group's. None stands for an array of Python objects.
Arrays = dict[str, np.ndarray | h5py.Dataset | None]
SUFFIXES = (".npz", ".hdf5", ".h5", ".hdf")
ONE_FILE, GROUPS, FOLDER = "one file", "a group for each episode", "a folder of episodes"
NAMES = tomllib.loads(Path(__file__).with_name("names.toml").read_text("utf-8"))
ENDS = ("terminals", "timeouts", "episode_terminals", "dones")
FLAGS = (*ENDS, "episode_starts")
COPIES, IN_PARTS = 3, "convert it in parts"  # so many copies of the data are in memory at once


def in_order(names: Iterable[str]) -> list[str]:
    """With demo_2 before demo_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def unless_pickled(load: Callable[[Any], np.ndarray], source: Path | str) -> np.ndarray | None:
    try:
        return load(source)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return None


def episode_groups(file: h5py.File, filter_key: str | None) -> dict[str, h5py.Group]:
    """robomimic's data/demo_0 and so on, or numbered groups at the top as Minari has."""
    parent = file["data"] if isinstance(file.get("data"), h5py.Group) else file
    names = [name for name in parent if isinstance(parent.get(name), h5py.Group)]
    names = [name for name in names if name[-1].isdigit()]
    if filter_key:
        known = [key for key, episodes in file.get("mask", {}).items() if len(episodes)]
        if filter_key not in known:
            raise UserError(f"it has no filter key '{filter_key}' (it has: {', '.join(known)})")
        names = file["mask"][filter_key].asstr()[:]
    return {name: parent[name] for name in in_order(names)}


def d3rlpy_episodes(file: h5py.File) -> dict[str, Arrays]:
    """Its dumps have actions_0, actions_1 and so on, and observations_0_1 for a tuple's part."""
    episodes: dict[str, Arrays] = {}
    for name in in_order(file) if "num_episodes" in file else []:
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            key = f"{match[1]}/{match[3]}" if match[3] else match[1]
            episodes.setdefault(f"episode {match[2]}", {})[key] = file[name]
    return episodes


def in_file(path: Path, filter_key: str | None) -> Iterator[tuple[str, Arrays]]:
    """The name and arrays of each episode's group, or no name and all the arrays."""
    if not path.is_dir() and h5py.is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:  # cluster file systems may lack locks
            groups = episode_groups(file, filter_key) or {"": file}
            each = ((name, arrays_in(group)) for name, group in groups.items())
            yield from d3rlpy_episodes(file).items() or each
    elif filter_key:
        raise UserError("--filter-key is for robomimic's files")
    elif path.is_dir():
        yield "", {npy.stem: unless_pickled(np.load, npy) for npy in path.glob("[!.]*.npy")}
    elif zipfile.is_zipfile(path):
        with np.load(path) as archive:
            check_memory(sum(part.file_size for part in archive.zip.infolist()), IN_PARTS)
            names = [name[:-4] for name in archive.zip.namelist() if name.endswith(".npy")]
            yield "", {name: unless_pickled(archive.get, name) for name in names}
    else:
        raise UserError(
            f"{path} is not a whole HDF5 or .npz file. Load it yourself, and save its arrays with "
            "np.savez. A pickle can run code, so none is opened here"
        )


def episode_files(job: Job) -> list[Path]:
    paths = [job.source / name for name in in_order(path.name for path in job.source.glob("[!.]*"))]
    chosen = [path for path in paths if path.suffix.lower() in SUFFIXES or any(path.glob("*.npy"))]
    if not chosen:
        raise UserError("it holds no .npz or HDF5 files, and no folders of .npy files")
    if others := [path.name for path in paths if path not in chosen]:
        job.doubts.append(f"Left out as no episode files: {len(others)}, such as {others[0]}.")
    return chosen


def pieces(job: Job) -> Iterator[tuple[str, str, Arrays]]:
    """The layout, name and arrays of each piece. Its file is open until the next is asked for."""
    if not job.source.exists():
        raise UserError("it does not exist")
    if any((job.source / place / "main_data.hdf5").exists() for place in ("data", ".")):
        raise UserError("it is a Minari dataset, which needs no conversion: give its id as --env")
    is_folder = job.source.is_dir() and not any(job.source.glob("*.npy"))
    if job.source.is_dir() and not is_folder:
        job.changes.append("Each array is a .npy file of its own.")
    for path in episode_files(job) if is_folder else [job.source]:
        with blame(f"cannot read {path}"):
            for group, arrays in in_file(path, job.filter_key):
                if group:
                    yield GROUPS, f"{path.name}: {group}", arrays
                else:
                    yield FOLDER if is_folder else ONE_FILE, path.name, arrays


def renamed(arrays: Arrays, job: Job) -> Arrays:
    for pair in (pair for pairs in job.rename for pair in pairs):
        theirs, _, ours = pair.rpartition("=")
        if ours not in NAMES or not theirs:
            raise UserError(f"--rename takes YOUR_NAME=NAME, with NAME one of {', '.join(NAMES)}")
        moved = [name for name in arrays if f"{name}/".startswith(f"{theirs}/")]
        if not moved:
            raise UserError(f"it has no '{theirs}' to rename")
        kept = [name for name in arrays if name.split("/")[0] not in NAMES[ours]]
        new = {ours + name.removeprefix(theirs): arrays[name] for name in moved}
        arrays = {name: arrays[name] for name in kept if name not in moved} | new
        job.changes.append(f"'{theirs}' is read as '{ours}'.")
    return arrays


def numbers(name: str, arrays: Arrays) -> np.ndarray:
    if name not in arrays:
        raise UserError(f"'{name}' is a group; choose its array, as in --rename {name}/KEY=NAME")
    array = arrays[name]
    if array is None:
        raise UserError(f"'{name}' holds Python objects, which are never unpickled; save numbers")
    if array.dtype.kind not in "biuf" or array.shape is None:
        raise UserError(f"'{name}' is not an array of numbers with a row for each step")
    check_memory(COPIES * array.nbytes, IN_PARTS)
    with blame(f"cannot read '{name}'"):
        return np.atleast_1d(array)


def joined(group: str, arrays: Arrays, leading: int, job: Job) -> np.ndarray:
    """A group of observations as one vector, by default in the order of Gymnasium's Dict space."""
    inside = [name for name in arrays if name.startswith(f"{group}/")]
    parts = {name.partition("/")[2]: arrays[name] for name in inside}
    if not job.obs_keys:
        images = [key for key, x in parts.items() if x is not None and x.ndim >= leading + 3]
        job.obs_keys = sorted(set(parts) - set(images))
        if not job.obs_keys:
            raise UserError(f"'{group}' holds only images; name those to flatten with --obs-keys")
        if images:
            job.doubts.append(f"The images in '{group}' are left out: {', '.join(images)}.")
    if missing := [key for key in job.obs_keys if key not in parts]:
        raise UserError(f"'{group}' has no '{missing[0]}' (it has: {', '.join(parts)})")
    columns = [flat(numbers(f"{group}/{key}", arrays), leading) for key in job.obs_keys]
    if len({column.shape[:-1] for column in columns}) > 1:
        raise UserError(f"the arrays in '{group}' have unequal lengths; choose with --obs-keys")
    job.changes.append(f"The observations are joined from {', '.join(job.obs_keys)}, in order.")
    return np.concatenate(columns, -1)


def count_leading_axes(arrays: Arrays, found: dict[str, list[str]]) -> int:
    """Two where every array is indexed [time, environment], or the other way round."""
    actions = numbers(found["actions"][0], arrays)
    scalars = [name for ours in ("rewards", *FLAGS) for name in found.get(ours, [])]
    rewards = numbers(scalars[0], arrays) if scalars else actions[..., 0]  # or what has their shape
    if rewards.ndim < 2:
        return 1
    # A column of rewards is ordinary, unless it is one environment's, and all arrays have its axis
    observed = [arrays[name] for name in arrays if name.split("/")[0] == found["observations"][0]]
    everywhere = all(x is not None and x.shape[1:2] == (1,) for x in [actions, *observed])
    return 2 if rewards.shape[1] > 1 or (everywhere and actions.ndim > 2) else 1


def one_for_each_step(name: str, arrays: Arrays, leading: int) -> np.ndarray:
    array = numbers(name, arrays)
    if array.ndim < leading or np.prod(array.shape[leading:]) != 1:
        raise UserError(f"'{name}' has shape {array.shape}, which is not one number for each step")
    return array.reshape(array.shape[:leading])


def of_the_action_taken(name: str, arrays: Arrays, actions: np.ndarray, leading: int) -> np.ndarray:
    """The array may have a chance for every choice."""
    chances, taken = flat(numbers(name, arrays), leading), flat(actions, leading)
    if chances.shape[-1] > 1 and taken.shape == (*chances.shape[:-1], 1):
        is_taken = taken == np.arange(chances.shape[-1])
        return np.where(is_taken, chances, 0).sum(-1)
    return one_for_each_step(name, arrays, leading)


def flags(names: list[str], arrays: Arrays, leading: int, has_filler: bool) -> np.ndarray:
    """One kind of flag, which may be stored under several of its names."""
    stored = (one_for_each_step(name, arrays, leading) for name in names)
    array, *others = map(np.nan_to_num, stored) if has_filler else stored
    if len(odd := np.nonzero((array != 0) & (array != 1))[0]):
        raise UserError(f"'{names[0]}' must hold only 0 and 1, and row {odd[0]} does not")
    if not all(np.array_equal(array, other) for other in others):
        raise UserError(f"{' and '.join(names)} disagree; choose one with --rename")
    return array != 0


def to_table(arrays: Arrays, job: Job) -> Table:
    arrays = renamed(arrays, job)
    if "infos/action_mask" in arrays:
        arrays = {"action_mask": arrays["infos/action_mask"]} | arrays
    present = {name.split("/")[0] for name in arrays}
    found = {ours: [name for name in names if name in present] for ours, names in NAMES.items()}
    required = ["observations", "actions", *(["rewards"] if job.has_rewards else [])]
    for name in required:
        if not found[name]:
            raise UserError(f"it has no '{name}'. For another name, add --rename NAME={name}")
    if found["rewards"] and job.has_rewards is False:
        raise UserError("it has 'rewards', unlike the episodes before it")
    job.has_rewards = bool(found["rewards"])
    if found["terminals"] and found["timeouts"]:  # then vaguer flags add nothing
        del found["dones"], found["episode_starts"]
    ids = [arrays.get(name) for name in found.pop("episode_ids")]
    leading = count_leading_axes(arrays, found)
    table: Table = {}
    for ours, names in found.items():
        if not names:
            continue
        if names[0] not in (ours, "terminations", "truncations"):  # which the scripts read too
            job.changes.append(f"'{names[0]}' is read as '{ours}'.")
        if ours in FLAGS:
            table[ours] = flags(names, arrays, leading, bool(np.isnan(table["actions"]).any()))
        elif ours == "action_probabilities":
            table[ours] = of_the_action_taken(names[0], arrays, table["actions"], leading)
        elif ours == "rewards":
            table[ours] = one_for_each_step(names[0], arrays, leading)
        elif ours == "actions" or names[0] in arrays:
            table[ours] = numbers(names[0], arrays)
        else:
            table[ours] = joined(names[0], arrays, leading, job)
    rewards = table.setdefault("rewards", np.zeros(table["actions"].shape[:leading]))
    if {"acts", "terminal", "indices"} <= arrays.keys():  # imitation's: where each episode starts,
        ids = [np.searchsorted(numbers("indices", arrays), np.arange(len(rewards)), "right")]
        table["dones"] = table.pop("terminals")  # and whether it ended, if only at the time limit
    for labels in ids:  # numbers or text. A single one only names its file
        if labels is not None and labels.size >= max(2, rewards.size):
            ranks = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
            table["episode_ids"] = one_for_each_step("episode_ids", {"episode_ids": ranks}, leading)
    return table


def flagged_ends(table: Table) -> np.ndarray:
    none = np.zeros(table["rewards"].shape, bool)
    return np.any([table.get(name, none) for name in ENDS], axis=0)


def labelled_ends(table: Table) -> np.ndarray:
    """The rows after which the episode's id changes, and the last of each stream."""
    ids = table.get("episode_ids", np.zeros(len(table["actions"])))
    return (np.diff(ids, append=-1) != 0) | table.get("edge", False)


def check_lengths(table: Table, job: Job) -> Table:
    """For one environment's rows. Each episode may have one more observation, or a single flag."""
    rows, obs = len(table["actions"]), table["observations"]
    if "episode_ids" in table and rows < len(obs) == len(table["episode_ids"]):
        table["episode_ids"] = table["episode_ids"][~labelled_ends(table)]
    last = labelled_ends(table)
    for name, array in table.items():
        if name in ENDS and len(array) == last.sum():
            table[name] = np.isin(np.arange(rows), np.flatnonzero(last)[array])
        elif len(array) != rows and name != "observations":
            raise UserError(f"'actions' has {rows} rows but '{name}' has {len(array)}")
    if len(obs) != rows + last.sum():
        last |= flagged_ends(table) | np.roll(table.get("episode_starts", False), -1)
    if len(obs) - rows in (1, last.sum()) and "next_observations" not in table:
        job.changes.append("There are more observations than steps: they give 'next_observations'.")
        own = np.arange(rows) + (np.cumsum(last) - last) * (len(obs) > rows + 1)
        table = table | {"observations": obs[own], "next_observations": obs[own + 1]}
    elif len(obs) != rows:
        raise UserError(f"'actions' has {rows} rows but 'observations' has {len(obs)}")
    if table.get("next_observations", obs).shape[1:] != obs.shape[1:]:
        raise UserError("'next_observations' and 'observations' have different shapes")
    return table
