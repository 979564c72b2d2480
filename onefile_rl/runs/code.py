"""The code that a run computes with: a script, the user's modules, and some of the package."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..files import sha256
from ..hashing import canonical, digest, parse, text_hash
from ..task_files import is_installed

PACKAGE = Path(__file__).resolve().parents[1]
# The readers count by the transitions that they give, and a benchmark by the record of its task
COMPUTING = ["tasks/environments", "tasks/wrappers", "tasks/goals", "tasks/collect", "tasks/policy"]
COMPUTING += ["tasks/vectors", "tasks/batches", "speed/optimizers", "speed/flat"]
NOT_FOR_RUNS = {"tools", "samples", "offline", "online", "atari", "goal_conditioned"}
# Files that count as code if a module names them. Libraries in C open such files unseen by Python.
DESCRIPTIONS = (".xml", ".urdf", ".sdf", ".mjb", ".fmu", ".yaml", ".yml", ".toml", ".json")
Modules = dict[str, tuple[Path, bytes]]  # by dotted name
first_read: dict[str, tuple[object, bytes]] = {}  # of each imported module: its spec and its text


@functools.cache
def package_files() -> dict[Path, bytes]:
    """All of the package that a script may run, by its place beside that script."""
    paths = [x for x in sorted(PACKAGE.rglob("[!.]*")) if x.is_file() and x.suffix != ".pyc"]
    paths = [x for x in paths if x.relative_to(PACKAGE).parts[0] not in NOT_FOR_RUNS]
    return {"onefile_rl" / path.relative_to(PACKAGE): path.read_bytes() for path in paths}


def names_in(tree: ast.AST) -> set[str]:
    keys = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    return {getattr(node, keys[type(node)]) for node in ast.walk(tree) if type(node) in keys}


@functools.cache
def definitions() -> list[tuple[set[str], set[str], str]]:
    """Of each statement in the computing modules: the names that it sets and uses, and its code."""
    found = []
    for module in COMPUTING:
        for node in parse(package_files()[Path(f"onefile_rl/{module}.py")]).body:
            sets = {node.name} if hasattr(node, "name") else set()
            sets = sets.union(*map(names_in, getattr(node, "targets", [])))
            found.append((sets, names_in(node), ascii(canonical(node, ours=True))))
    return found


@functools.cache
def used_of_package(*texts: bytes) -> str:
    """A hash of the computing functions and classes that these texts name, however indirectly."""
    names = {"make_env"}.union(*(names_in(parse(text)) for text in texts))
    while more := {x for sets, uses, _ in definitions() if sets & names for x in uses} - names:
        names |= more
    return digest(code for sets, _, code in definitions() if sets & names)


def imported_names(text: bytes, package: str) -> Iterator[str]:
    """Whatever a module may import, even inside a function or through an entry point's text."""
    for node in ast.walk(parse(text)):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level) if package or not level:
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in aliases)
            case ast.Constant(str(entry_point)) if re.fullmatch(r"[\w.]+:[\w.]+", entry_point):
                yield entry_point.partition(":")[0]
            case ast.Call(ast.Name("import_module") | ast.Attribute(_, "import_module"), [first]):
                yield str(getattr(first, "value", ""))


def locate(name: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """The files that importing a dotted name runs, found without running any."""
    words = name.split(".")
    for k in range(1, len(words) + 1):
        dotted = ".".join(words[:k])
        spec = importlib.machinery.PathFinder.find_spec(words[k - 1], folders)
        if spec is None and k == 1:
            with contextlib.suppress(ValueError, ImportError):
                spec = importlib.util.find_spec(dotted)  # an editable install is on no path
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield dotted, Path(spec.origin)
        folders = list(spec.submodule_search_locations or [])


def read_as_imported(name: str, path: Path) -> bytes:
    """In a notebook, a module that has been edited goes on running its old text until a reload."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or spec.origin != str(path):
        return path.read_bytes()
    if name not in first_read or first_read[name][0] is not spec:
        first_read[name] = spec, path.read_bytes()
    return first_read[name][1]


class Source:
    """A script's text as it was imported, and the user's own modules that go with it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.text = path.read_bytes()
        self.modules("")  # so that its helpers are read now too

    def modules(self, env: str) -> Modules:
        return self.follow(imported_names(self.text, "")) | self.task_modules(env)

    def task_modules(self, env: str) -> Modules:
        """The module of a task named module:Id counts even if it is installed."""
        module, colon, _ = env.partition(":")
        is_users = colon and module != "envpool"  # which counts by its version
        return self.follow([module], also=module.partition(".")[0]) if is_users else {}

    def follow(self, names: Iterable[str], also: str = "") -> Modules:
        folders = [str(self.path.parent), *sys.path, os.getcwd()]
        waiting = list(names)
        found: Modules = {}
        while waiting:
            wanted = waiting.pop()
            top = wanted.partition(".")[0]
            for name, path in locate(wanted, folders) if top != "onefile_rl" else ():
                if is_installed(path) and top != also:
                    break
                if name not in found:
                    found[name] = path, read_as_imported(name, path)
                    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                    waiting += imported_names(found[name][1], package)
        return found

    def hash(self, env: str, *more: str) -> str:
        modules = self.modules(env)
        package = used_of_package(self.text, *(text for _, text in modules.values()))
        return digest([text_hash(self.text), *hashes(modules), package, *more])

    def task_hash(self, env: str) -> str:
        modules = self.task_modules(env)
        return digest(hashes(modules)) if modules else ""


def named_files(path: Path, text: bytes) -> Iterator[Path]:
    """The model and settings files that a module names, and that can be found."""
    for node in ast.walk(parse(text)):
        word = node.value if isinstance(node, ast.Constant) else None
        if isinstance(word, str) and word.endswith(DESCRIPTIONS):
            places = filter(os.path.isfile, [path.parent / word.lstrip("/"), Path(word).absolute()])
            yield from list(places)[:1]


def hashes(modules: Modules) -> Iterator[str]:
    for name, (path, text) in sorted(modules.items()):
        yield name + text_hash(text)
        yield from map(sha256, named_files(path, text))
