"""Turn scripts, tasks and flags into a sweep's runs."""

import contextlib
import dataclasses
import difflib
import hashlib
import io
import itertools
import json
import os
import subprocess
import traceback
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from _scripts.blocks import family
from _scripts.shipped import INCIDENTAL, ROOT, SCRIPTS, load_script
from _scripts.their_flags import translate
from _sweep.manifest import Entry, UserError, by_flag, fingerprint

OWNED = {"env": "--envs", "seed": "--seeds", "run_dir": "--out"}  # a script's flag, and the sweep's option for it
Grid = dict[str, list[str]]


def field_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def find_script(name: str) -> Path:
    """A file, or a shipped script by its name."""
    shipped = {key: ROOT / script for script in SCRIPTS for key in (script, Path(script).name, Path(script).stem)}
    path = Path(name).expanduser()
    if path.is_file() or name in shipped:
        return path.absolute() if path.is_file() else shipped[name]
    matches = difflib.get_close_matches(name, shipped, n=1)
    raise UserError(f"there is no script {name}." + "".join(f" Did you mean {match}?" for match in matches))


class Script:
    """A script as it was when the sweep began: the checks see the very text that is frozen."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.source, self.copy = path, path.read_bytes(), scratch / f"{path.stem}.py"
        scratch.mkdir()
        self.copy.write_bytes(self.source)
        with self.blame("cannot be imported"):
            self.module = load_script(self.copy)
        if missing := [name for name in ("Args", "train", "Run", "identify") if not hasattr(self.module, name)]:
            raise UserError(f"{path} has no {missing[0]}; a sweep needs a copy of a shipped training script")
        self.fields = {field.name: field for field in dataclasses.fields(self.module.Args)}
        self.family = family(self.module)
        self.code = self.module.identify(self.module.Args(), None)["code"]

    @contextlib.contextmanager
    def blame(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            ordinary = type(error).__name__ == "UserError" or isinstance(error, OSError)
            cause = str(error) if ordinary else traceback.format_exc().replace(str(self.copy), str(self.path))
            if isinstance(error, ImportError) and self.path.with_name(f"{error.name}.py").exists():
                cause = f"it imports {error.name}.py, and a sweep freezes the one file alone; copy that code into it"
            raise UserError(f"{self.path.name} {what}: {cause}") from error

    def is_users(self) -> bool:
        """A copy, or a shipped script that was edited where it stands."""
        if self.path.resolve() not in [ROOT / script for script in SCRIPTS]:
            return True
        with contextlib.suppress(OSError):
            command = ["git", "-C", str(ROOT), "diff", "--name-only", "HEAD", "--", str(self.path.resolve())]
            return bool(subprocess.run(command, capture_output=True).stdout)
        return False

    def spell(self, name: str, value: str) -> list[str]:
        """A grid's value as words for the command line."""
        flag = name.replace("_", "-")
        kind: Any = self.fields[name].type if name in self.fields else None
        marks = getattr(kind, "__metadata__", ())
        if marks:
            kind = typing.get_args(kind)[0]
        if kind is bool or (kind == bool | None and tyro.conf.DisallowNone in marks):
            if value.lower() not in ("true", "false"):
                raise UserError(f"--grid {flag} takes true and false, not {value}")
            return [f"--{flag}" if value.lower() == "true" else f"--no-{flag}"]
        if any(typing.get_origin(each) in (tuple, list) for each in (kind, *typing.get_args(kind))):
            return [f"--{flag}", *value.split()]
        return [f"--{flag}={value.title() if value in ('true', 'false') and 'bool' in str(kind) else value}"]

    def parse(self, flags: list[str]) -> Any:
        for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
            if (name := field_name(flag)) in OWNED:
                raise UserError(f"the sweep sets {flag} itself; use {OWNED[name]}")
            if not {name, name.removeprefix("no_"), name.partition(".")[0]} & set(self.fields):
                matches = difflib.get_close_matches(name, self.fields, n=1)
                hint = "".join(f" Did you mean --{match.replace('_', '-')}?" for match in matches)
                if theirs := translate([flag], list(self.fields)):
                    hint = f" {theirs.strip()}"
                raise UserError(f"{self.path.name} has no flag {flag}.{hint}")
        try:
            with contextlib.redirect_stderr(io.StringIO()) as message:
                return tyro.cli(self.module.Args, args=flags, prog=self.path.name, add_help=False)
        except SystemExit:
            raise UserError(f"{self.path.name} refuses its flags:\n{message.getvalue().strip()}") from None


class Setting(NamedTuple):
    """A script on one task with one choice of flags."""

    script: Script
    args: Any
    flags: list[str]  # less the dataset
    entry: Entry  # for seed 0


def on_task(script: Script, args: Any, flags: list[str], task: str, grid: Grid) -> Setting:
    env, paired, path = task.partition("=")
    if paired and not (path and "dataset" in script.fields and args.dataset is None):
        raise UserError(f"--envs {task} needs a file, a script that trains on data, and no other --dataset")
    path = path or getattr(args, "dataset", "")
    dataset = {"dataset": str(Path(path).expanduser().absolute())} if path else {}
    args = dataclasses.replace(args, env=env, **dataset)
    data = fingerprint(dataset.get("dataset"))
    identity = json.dumps([script.code, deciding(args, grid), data], sort_keys=True, default=str)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    words = [*without(flags, {"dataset"}), *(f"--dataset={x}" for x in dataset.values())]
    return Setting(script, args, flags, Entry(script.path.stem, script.code, env, digest, 0, words, os.getcwd(), data))


def deciding(args: Any, grid: Grid) -> dict[str, Any]:
    """The settings that make a run another run."""
    settings = {}
    for key, value in dataclasses.asdict(args).items():
        if type(value).__name__ in ("Usual", "UsualCount"):
            value = "the preset's"  # which the same number, given as a flag, overrides
        elif type(value) is int:
            value = float(value)  # a default written as 1 is the same as a flag that is read as 1.0
        if key in grid or key not in INCIDENTAL:
            settings[key] = value
    return settings


def without(flags: list[str], names: set[str]) -> list[str]:
    """The flags less the named ones and their values."""
    return [word for words in by_flag(flags) if field_name(words[0]).removeprefix("no_") not in names for word in words]


def expand(scripts: list[Script], tasks: list[str], flags: list[str], grid: Grid) -> list[Setting]:
    settings: dict[str, Setting] = {}
    for script, values in itertools.product(scripts, itertools.product(*grid.values())):
        point = [word for pair in zip(grid, values, strict=True) for word in script.spell(*pair)]
        words = [*without(flags, set(grid)), *point]
        args = script.parse(words)
        for setting in (on_task(script, args, words, task, grid) for task in tasks):
            settings.setdefault(setting.entry.name, setting)
    return list(settings.values())
