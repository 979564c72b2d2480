"""Turn scripts, tasks and flags into a sweep's runs, and find what would fail before anything is queued."""

import contextlib
import dataclasses
import difflib
import hashlib
import io
import itertools
import json
import os
import re
import subprocess
import sys
import traceback
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from _scripts import fake_data
from _scripts.shipped import INCIDENTAL, ROOT, SCRIPTS, load_script
from _sweep.manifest import Entry, UserError, by_flag, fingerprint

OWNED = {"env": "--envs", "seed": "--seeds", "run_dir": "--out"}  # a script's flag, and the sweep's option for it
# tools/check.py chooses these itself, to be quick
NOT_FOR_CHECK = {
    *fake_data.SMALL,
    *fake_data.ONLINE,
    *fake_data.GOALS,
    *fake_data.ATARI,
    *INCIDENTAL,
    "shards",
    "fraction",
}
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
        flag, kind = name.replace("_", "-"), self.fields[name].type if name in self.fields else None
        if kind is bool:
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
    data, words = fingerprint(dataset.get("dataset")), [f"--dataset={x}" for x in dataset.values()]
    identity = json.dumps([script.code, deciding(args, grid), data], sort_keys=True, default=str)
    digest, words = hashlib.sha256(identity.encode()).hexdigest()[:8], [*without(flags, {"dataset"}), *words]
    return Setting(script, args, flags, Entry(script.path.stem, script.code, env, digest, 0, words, os.getcwd(), data))


def deciding(args: Any, grid: Grid) -> dict[str, Any]:
    """The settings that make a run another run. A default written as 1 is the same as a flag that is read as 1.0."""
    settings = {key: value for key, value in dataclasses.asdict(args).items() if key in grid or key not in INCIDENTAL}
    return {key: float(value) if type(value) is int else value for key, value in settings.items()}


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


def check_ranges(settings: list[Setting], here: bool) -> None:
    """The device is checked only if the runs are to be `here`: a cluster's GPUs cannot be seen from its login node."""
    for script, args, _, _ in settings:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", args.device):
            raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {args.device}")
        card = int(args.device.partition(":")[2] or 0)
        if here and "cuda" in args.device and card >= script.module.torch.cuda.device_count():
            raise UserError(f"--device {args.device} is not available to PyTorch here")
        with script.blame("refuses its flags"), contextlib.redirect_stdout(io.StringIO()):
            script.module.set_up(dataclasses.replace(args, device="cpu"))


def check_script(script: Script, settings: list[Setting]) -> None:
    """With the first and the last of its flags, since one end of a grid often turns a new term off."""
    env = settings[0].args.env
    if "/" in env or "goal_strategy" in script.fields:  # it may need its dataset, or longer episodes than a check has
        env = script.module.Args.env
    for flags in dict.fromkeys(tuple(without(each.flags, NOT_FOR_CHECK)) for each in (settings[0], settings[-1])):
        print("checking", script.path.name, *flags, flush=True)
        command = [sys.executable, str(ROOT / "tools/check.py"), str(script.copy), f"--env={env}", *flags]
        check = subprocess.run(command, capture_output=True, text=True)
        if check.returncode:
            found = (check.stdout + check.stderr).replace(str(script.copy), str(script.path)).strip()
            raise UserError(f"{script.path.name} fails tools/check.py; repair it, or add --no-check:\n{found}")


class Ready(BaseException):
    """The script got as far as its run folder."""


def rehearse(script: Script, settings: list[Setting]) -> None:
    """Run `train` until it would write anything. That makes the task, and fetches and reads the data."""
    module = load_script(script.copy)
    load: Any = getattr(module, "load_dataset", None)
    loaded: dict[tuple, Any] = {}

    def load_once(args: Any, device: Any) -> Any:
        if (key := (args.env, args.dataset)) not in loaded:
            loaded.clear()
            loaded[key] = load(args, device)
        return loaded[key]

    def headers_only(args: Any, device: Any) -> None:
        module.make_env(args.env, args.dataset)
        for shard in [] if module.is_minari(args.env) else module.find_shards(args):
            module.count_rows(shard)
        raise Ready

    def ready(*_: Any, **__: Any) -> None:
        raise Ready

    # Atari's frames would take minutes to read, and more memory than a login node allows
    module.load_dataset = headers_only if hasattr(module, "find_shards") else load_once
    module.Run, module.say = ready, lambda message: message.startswith("downloading") and print(message, flush=True)
    print("preparing", script.path.name, flush=True)
    for setting in sorted(settings, key=lambda each: (each.args.env, getattr(each.args, "dataset", None) or "")):
        with script.blame(f"cannot start on {setting.args.env}"), contextlib.suppress(Ready):
            module.train(module.Args(**vars(setting.args) | {"device": "cpu"}))
