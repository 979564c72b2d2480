"""All the code that a sweep's jobs run: the script, the user's own modules, and this package."""

import os
from pathlib import Path

from onefile_rl.files import write as write_file

from .._scripts.shipped import ROOT, SCRIPTS

Files = dict[Path, bytes | Path]  # by its place in the frozen folder: a text, or a link's target


def collect(script: Path, modules: dict[str, Path], out: Path) -> Files:
    """Python looks first in a script's folder, so the jobs import these and not the originals.
    What else lies beside the user's files is linked, so that they still find their data."""
    from onefile_rl.runs.code import named_files, package_files  # `status` must not load PyTorch

    own = {Path(script.name): script}
    for name, path in modules.items():
        folders = name.split(".") if path.stem == "__init__" else name.split(".")[:-1]
        own[Path(*folders, path.name)] = path
    files: Files = {place: path.read_bytes() for place, path in own.items()}
    for place, path in own.items():  # the settings files that they name are part of the version
        for named in [] if is_shipped(path) else named_files(path, path.read_bytes()):
            if named.parent == path.parent:
                files[place.with_name(named.name)] = named.read_bytes()
    taken = {folder for place in own for folder in place.parents}
    for place, path in reversed(own.items()):  # a module's neighbour wins over the script's
        for frozen, original in zip(place.parents, path.parents, strict=False):
            for neighbour in [] if is_shipped(path) else filter(is_data, original.iterdir()):
                if frozen / neighbour.name not in taken and not out.is_relative_to(neighbour):
                    files.setdefault(frozen / neighbour.name, neighbour.absolute())

    files |= package_files()
    texts = b"".join(path.read_bytes() for path in own.values())
    for name in SCRIPTS:  # a copy may load another script's policy
        if f"onefile_rl.{Path(name).parent}".encode() in texts:
            files[Path("onefile_rl", name)] = (ROOT / name).read_bytes()
    return files


def is_shipped(path: Path) -> bool:
    return path.resolve() in [ROOT / script for script in SCRIPTS]


def is_data(path: Path) -> bool:
    """Code that no import names is no part of the version, so a job must not reach it."""
    is_code = path.suffix == ".py" or path.name in ("__pycache__", "onefile_rl")
    return not (is_code or path.name.startswith(".") or os.path.exists(path / "__init__.py"))


def write(files: Files, folder: Path) -> None:
    """An earlier text of the same version differs in nothing that decides a result. It is replaced,
    so that unfinished runs get the mended one."""
    for place, content in files.items():
        path = folder / place
        if isinstance(content, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path) or (path.is_symlink() and path.readlink() != content):
                path.unlink(missing_ok=True)
                path.symlink_to(content)
        elif path.is_symlink() or not path.exists() or path.read_bytes() != content:
            write_file(path, content)
