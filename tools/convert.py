"""Describe a dataset, or convert it to the layout that the offline scripts read.

    python tools/convert.py FILE                    episodes, returns, ranges and what looks wrong
    python tools/convert.py FILE --out mine.hdf5    convert it
    python tools/convert.py plant.csv --episode batch --time time --actions valve heater \\
        --reward profit --out plant.hdf5

FILE is a CSV or Parquet table, an HDF5 or .npz file, or a folder with one of the last two for each
episode. It may hold the rows of vector environments, or the data of Stable-Baselines3, d3rlpy,
imitation or robomimic.
"""

import dataclasses
import itertools
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import h5py
import numpy as np
import tyro

from onefile_rl.files import atomic
from onefile_rl.messages import UserError, blame
from onefile_rl.tools._convert.continuity import Ruler, spread_over
from onefile_rl.tools._convert.episodes import Episodes, next_rows, read
from onefile_rl.tools._convert.job import Job, Table, check_flags, flat
from onefile_rl.tools._hdf5 import new_hdf5
from onefile_rl.tools._scripts.words import spell

METADATA: tuple[str, ...] = (
    "observation_names",
    "action_names",
    "reward_name",
    "action_low",
    "action_high",
)
METADATA += ("action_labels",)


def figures(episodes: Episodes) -> Iterator[str]:
    lengths = episodes.lengths()
    terminal = episodes.terminal[episodes.last]
    counted = episodes.finished[episodes.last] & (terminal | (lengths > 1))
    endings = f"{terminal.sum():,} end in a terminal, {(~counted).sum():,} are unfinished or stray"
    yield f"episodes: {len(lengths):,} ({endings})"
    yield f"steps: {lengths.sum():,}"
    yield f"lengths: {lengths.min():,} to {lengths.max():,}, mean {lengths.mean():,.1f}"
    if "rewards" in episodes.steps and counted.any():
        rewards = episodes.steps["rewards"].astype(np.float64)
        returns = np.add.reduceat(rewards, np.cumsum(lengths) - lengths)[counted]
        yield f"returns: {returns.min():.1f} to {returns.max():.1f}, mean {returns.mean():.1f}"
    for name, array in episodes.steps.items():
        shape = f", shape {array.shape[1:]}" if array.ndim > 1 else ""
        yield f"{name}: {float(array.min()):.4g} to {float(array.max()):.4g}{shape}"


def doubts(episodes: Episodes) -> Iterator[str]:
    steps, obs = episodes.steps, episodes.steps["observations"]
    if not episodes.limits_known:
        yield "Nothing marks the time limits. Add --horizon, or --rename NAME=episode_ids."
    if "rewards" not in steps:
        yield "It has no rewards, which only the goal scripts allow. Try --rename NAME=rewards."
    if singles := (episodes.lengths() == 1).sum():
        yield f"Episodes of a single row: {singles:,}. If environments took turns, add --envs."
    inner = np.flatnonzero(~episodes.last)
    if "next_observations" not in steps and len(inner) > 30:
        rows = inner[spread_over(len(inner))]
        strangers = np.random.default_rng(0).integers(len(obs), size=len(rows))
        ruler = Ruler(obs)
        if ruler.typical(rows, 1) > 0.6 * ruler.typical(rows, strangers - rows):
            yield "Neighbouring rows are unrelated, so they may not be in time order (see --envs)."
    for name in sorted(steps.keys() - {"next_observations"}):
        array = flat(steps[name])
        if len(constant := np.flatnonzero(array.min(0) == array.max(0))):
            yield f"These dimensions of '{name}' never change: {np.array_str(constant, 10**6)}."
    if steps["actions"].dtype.kind != "f":
        yield "The actions are whole numbers. If they are choices, use offline/cql_discrete.py."


def in_d4rl_layout(episodes: Episodes) -> Table:
    arrays = {}
    for name, array in episodes.steps.items():
        # float32 would lose an observation that varies little around a large value
        is_precise = name.endswith("observations") and array.dtype == np.float64
        is_whole = name.endswith(("actions", "masks")) and array.dtype.kind != "f"
        arrays[name] = array if is_precise or is_whole else np.asarray(array, np.float32)
    obs, terminal, last = arrays["observations"], episodes.terminal, episodes.last
    arrays["terminals"] = terminal
    if (terminal & ~last).any():
        arrays["episode_terminals"] = last

    # A timeout would make a fragment count as a whole episode. So a break in 'next_observations'
    # ends it instead, wherever that break is plain to see.
    fragments = np.flatnonzero((last & ~episodes.finished)[:-1])
    timeouts = episodes.finished & ~terminal
    if len(fragments):
        arrays.setdefault("next_observations", next_rows(obs, last))
        following = flat(arrays["next_observations"][fragments])
        unseen = np.isclose(following, flat(obs[fragments + 1]), rtol=1e-2, atol=1e-3).all(1)
        timeouts[fragments[unseen]] = True
    if episodes.limits_known or timeouts.any():  # without the key, the scripts find the limits
        arrays["timeouts"] = timeouts
    return arrays


def check_destination(source: Path, out: Path, overwrite: bool) -> None:
    if out.exists() and source.exists() and out.samefile(source):
        raise UserError(f"--out {out} is the input, which is never overwritten")
    entries = [path.resolve() for path in source.glob("*")]  # an episode may be a link
    if out.resolve() in entries or out.parent.resolve().is_relative_to(source.resolve()):
        raise UserError(f"--out {out} is part of the input folder; choose a place outside it")
    if out.suffix.lower() not in (".hdf5", ".h5"):
        raise UserError(f"--out {out} must end in .hdf5 or .h5")
    if os.path.lexists(out) and not overwrite:
        raise UserError(f"{out} exists; choose another name, or add --overwrite")


def from_table(job: Job) -> Episodes | None:
    """None if its columns are only described."""
    from onefile_rl.tools._convert import tables  # polars is slow to import

    if data := tables.read_table(job):
        return data
    show("Columns", job.contents)
    show("To convert it, name its columns", tables.FLAGS)
    job.contents.clear()
    if job.out or job.actions or job.reward:
        raise UserError("a table needs both --actions and --reward")
    return None


def from_arrays(job: Job) -> Episodes:
    data = read(job)
    if not job.has_rewards:
        del data.steps["rewards"]
    job.doubts += doubts(data)
    if job.source.is_file() and h5py.is_hdf5(job.source):  # it may have been a table once
        with h5py.File(job.source, locking=False) as file:
            stored = {name: file.get(f"metadata/{name}") for name in METADATA}
            job.metadata = {name: each[()] for name, each in stored.items() if each is not None}
    if job.action_low and "action_low" in job.metadata:  # the actions have been scaled anew
        width = len(job.metadata["action_low"])
        job.metadata["action_low"] = np.resize(np.array(job.action_low, np.float32), width)
        job.metadata["action_high"] = np.resize(np.array(job.action_high, np.float32), width)
    return data


def write(data: Episodes, out: Path, job: Job) -> None:
    with blame(f"cannot write {out}"), atomic(out) as part:
        with new_hdf5(part) as file:
            file.update(in_d4rl_layout(data))
            for name, value in job.metadata.items():
                kind = h5py.string_dtype() if np.asarray(value).dtype.kind in "USO" else None
                file.create_dataset(f"metadata/{name}", data=value, dtype=kind)
        check_destination(job.source, out, job.overwrite)  # reading can take minutes
    print(f"wrote {out}")
    if job.is_table:
        dataset = out.absolute() if str(out).startswith("-") else out
        script = "offline/cql_discrete.py" if job.discrete else "offline/autobrac.py"
        words = ["python", script, "--env", "none", "--dataset", str(dataset)]
        show("To learn a policy from it", [shlex.join(words)])


def show(title: str, lines: Iterable[str]) -> None:
    if distinct := dict.fromkeys(lines):
        print(f"{title}:", *distinct, sep="\n  ", flush=True)


def command(job: Job) -> str:
    """What converts the data, with each setting that was given or worked out."""
    source = job.source.absolute() if str(job.source).startswith("-") else job.source
    words = ["python", sys.argv[0], str(source)]
    for name, unset in dataclasses.asdict(Job(job.source)).items():
        if (value := getattr(job, name)) == unset:
            continue
        values = [*itertools.chain(*value)] if name == "rename" else np.ravel(value).tolist()
        flag = f"--{name.replace('_', '-')}"
        words += spell({name: value}) if isinstance(value, bool) else [flag, *map(str, values)]
    source = source.resolve() if source.name in ("", "..") else source
    folder = source.parent if os.access(source.parent, os.W_OK) else Path()
    names = (f"{source.stem}-d4rl{f'-{k}' if k > 1 else ''}.hdf5" for k in itertools.count(1))
    out = next(folder / name for name in names if not os.path.lexists(folder / name))
    return shlex.join([*words, "--out", str(out)])


def main() -> None:
    job = tyro.cli(Job, description=__doc__, config=[tyro.conf.DisallowNone])
    if bool(job.action_low) != bool(job.action_high):
        sys.exit("error: --action-low and --action-high go together")
    if (job.envs is not None and job.envs < 1) or not 0 <= (job.horizon or 0) < 2**31:
        sys.exit("error: --envs must be at least 1, and --horizon from 0 to 2147483647")
    try:
        check_flags(job)
        if job.out:
            check_destination(job.source, job.out, job.overwrite)
        with np.errstate(all="ignore"):  # NaN and overflow are reported by row
            data = from_table(job) if job.is_table else from_arrays(job)
        if data is None:
            return
        show("Arrays", job.contents)
        show("How it is read", job.changes)
        show("Figures", figures(data))
        show("What looks wrong", job.doubts)
        if job.out:
            write(data, job.out, job)
        elif job.changes:
            show("To convert it", [command(job)])
        else:
            print("Its layout needs no conversion.")
    except (UserError, OSError, MemoryError) as error:
        show("Arrays", job.contents)  # the remedy often needs their names
        cause = "there is too little memory for it" if isinstance(error, MemoryError) else error
        sys.exit(f"error: {job.source}: {cause}")


if __name__ == "__main__":
    main()
