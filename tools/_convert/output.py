"""Write episodes in D4RL's layout, without harm to any other file."""

import itertools
import os
import tempfile
from pathlib import Path

import h5py
import numpy as np

from _convert.continuity import flat
from _convert.episodes import Episodes, next_rows
from _convert.job import DataError, Table


def in_d4rl_layout(episodes: Episodes) -> Table:
    arrays: Table = {name: array.astype(np.float32, copy=False) for name, array in episodes.steps.items()}
    obs, terminal, last = arrays["observations"], episodes.terminal, episodes.last
    arrays["terminals"] = terminal
    if (terminal & ~last).any():
        arrays["episode_terminals"] = last

    # A timeout would make a fragment count as a whole episode. So a break in 'next_observations' ends it instead,
    # wherever that break is plain to see.
    fragments = np.flatnonzero((last & ~episodes.finished)[:-1])
    timeouts = episodes.finished & ~terminal
    if len(fragments):
        arrays.setdefault("next_observations", next_rows(obs, last))
        following = flat(arrays["next_observations"][fragments])
        unseen = np.isclose(following, flat(obs[fragments + 1]), rtol=1e-2, atol=1e-3).all(1)
        timeouts[fragments[unseen]] = True
    if episodes.limits_known or timeouts.any():  # without the key, the scripts cut at the task's own horizon
        arrays["timeouts"] = timeouts
    return arrays


def check_destination(source: Path, out: Path, overwrite: bool) -> None:
    if out.exists() and source.exists() and out.samefile(source):
        raise DataError(f"--out {out} is the input, which is never overwritten")
    if source.is_dir():
        entries = {path.resolve() for path in source.iterdir()}  # an episode may be a link to a file elsewhere
        if out.resolve() in entries or out.parent.resolve().is_relative_to(source.resolve()):
            raise DataError(f"--out {out} is part of the input folder; choose a place outside it")
    if out.suffix.lower() not in (".hdf5", ".h5"):
        raise DataError(f"--out {out} must end in .hdf5 or .h5")
    if os.path.lexists(out) and not overwrite:
        raise DataError(f"{out} exists; choose another name, or add --overwrite")


def free_name(source: Path) -> Path:
    """Beside the input if that can be written to, and otherwise in the working folder."""
    source = source.resolve() if source.name in ("", "..") else source
    folder = source.parent if os.access(source.parent, os.W_OK) else Path()
    stem = source.name if source.is_dir() else source.stem
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (folder / f"{stem}-d4rl{ending}.hdf5" for ending in endings)
    return next(name for name in names if not os.path.lexists(name))


def write(episodes: Episodes, source: Path, out: Path, overwrite: bool) -> None:
    """The file appears only when it is whole."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
            part = Path(scratch, out.name)
            with h5py.File(part, "w", locking=False) as file:
                file.update(in_d4rl_layout(episodes))
            check_destination(source, out, overwrite)  # again, since reading can take minutes
            part.replace(out)
    except (OSError, RuntimeError) as error:
        raise DataError(f"cannot write {out}: {error}") from error
