"""The files that a user's own task reads, as Python's audit hook shows them."""

import collections
import contextlib
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from .files import sha256

INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
# But for /dev/shm, where clusters often keep data
SYSTEM = re.compile("/(dev/(?!shm/)|etc/|proc/|run/|sys/|usr/lib|usr/share/)")
opened: dict[str, set[Path]] = collections.defaultdict(set)  # by the task's name
written: set[Path] = set()  # a task's logs and scratch files, which decide nothing
watched: list[str] = []


def is_installed(path: Path) -> bool:
    real = path.resolve()  # some installers fill an environment with links
    in_a_library = {"site-packages", "dist-packages"} & {*path.parts, *real.parts}
    return bool(in_a_library) or any(real.is_relative_to(folder) for folder in INSTALLED)


def notice(event: str, arguments: tuple) -> None:
    if event == "open" and watched and not isinstance(arguments[0], int):
        path = Path(os.fsdecode(arguments[0])).absolute()
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(path)
        elif not (path.suffix in (".py", ".pyc") or SYSTEM.match(str(path))):
            opened[watched[-1]].add(path)


add_hook = functools.cache(lambda: sys.addaudithook(notice))  # once, since none can be removed


@contextlib.contextmanager
def watching(name: str) -> Iterator[None]:
    add_hook()
    watched.append(name)
    try:
        yield
    finally:
        watched.pop()


def checksums(paths: Iterable[Path]) -> dict[Path, str]:
    """Of those that are the user's own inputs, and not a library's."""
    ours = Path(__file__).parent
    inputs = [x for x in paths if x.is_file() and x not in written and not x.is_relative_to(ours)]
    return {x: sha256(x) for x in inputs if not (is_installed(x) or ".cache" in x.parts)}
