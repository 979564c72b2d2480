"""A run's folder: claiming it, comparing what it holds with this run, and keeping its records."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
from torch import Tensor

from .. import task_files
from ..attributes import held
from ..files import Json, sha256, write
from ..hashing import versions
from ..messages import UserError, say
from .code import named_files, package_files
from .flags import Flags, as_json, given, scoring, settings
from .identity import find_folder, identify, task_code
from .stored import FORMAT, read_json, stored_settings

RUN_FILES = ("config.json", "script.py", "checkpoint.pt", "result.json")


class Folder:
    def __init__(self, args: Flags, spaces: Mapping, source: Json | None, buffer: object) -> None:
        self.args = args
        self.acts_otherwise = False  # than it did in the evaluations that the folder has
        identity = identify(args, source, spaces)
        self.path = find_folder(args, identity)
        modules = args.script.task_modules(args.env).values()
        named = [path for module in modules for path in named_files(*module)]
        self.task_files = task_files.checksums([*named, *task_files.opened[args.env]])
        self.config: Json = {
            "format": FORMAT,
            "script": args.script.path.stem,
            "id": uuid.uuid4().hex,
            "resumed_with_changes": [],
            "identity": identity,
            "method_code": args.script.hash(""),  # these two let a report compare across tasks
            "task_code": task_code(args),
            "dataset": source,
            "spaces": spaces,
            "buffer": {name: [x.shape, str(x.dtype)] for name, x in held(buffer, Tensor).items()},
            "args": as_json(settings(args)),
            "flags": as_json(given(args)),
        }

    def has(self, name: str) -> bool:
        return any(self.path.glob(name))

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            remedy = "wait, or change --run-dir"
            raise UserError(f"another process is running in {self.path}; {remedy}") from None
        except OSError as error:
            remedy = "change --run-dir"
            raise UserError(f"cannot write to {self.path}: {error.strerror}; {remedy}") from error
        try:
            yield
        finally:
            lock.release()

    def compare(self) -> list[str]:
        """How this run differs from the one already in the folder."""
        if not any(map(self.has, (*RUN_FILES, "metrics.jsonl", "events.out.tfevents.*"))):
            return []
        if not self.has("config.json"):
            found = "has files that a run would overwrite, and no config.json"
            raise UserError(f"{self.path} {found}; change --run-dir")
        config = read_json(self.path / "config.json")
        self.config |= {key: config[key] for key in ("script", "id", "resumed_with_changes")}
        stored = as_json(stored_settings(config, type(self.args)))
        acting = scoring(self.args) - {"final_eval_episodes"}
        self.acts_otherwise = any(stored[key] != self.config["args"][key] for key in acting)
        self.config["evaluations_from"] = config.get("evaluations_from", 0)
        new = self.config["identity"]
        old = {key: stored.get(key) for key in new} | config["identity"]
        changes = [f"{key}: {x} -> {new.get(key)}" for key, x in old.items() if x != new.get(key)]
        if changes and not self.args.resume:
            remedy = "Change --run-dir, or add --resume to carry it on all the same."
            raise UserError(f"{self.path} holds a different run ({'; '.join(changes)}).\n{remedy}")
        return changes

    def check_task_files(self) -> None:
        """Each evaluation makes the task again, and would be of another task after an edit."""
        for path, checksum in self.task_files.items():
            if not path.is_file() or sha256(path) != checksum:
                remedy = "Put it back to carry on, or repeat the command for a run of the new task"
                raise UserError(f"the task's {path} has changed during this run. {remedy}")

    def note_acting(self, step: int) -> None:
        """Evaluations that acted otherwise stay in the log, but are no part of this run's curve."""
        if self.acts_otherwise:
            self.config["evaluations_from"] = step

    def note_changes(self, changes: list[str], step: int) -> None:
        """What made the run so far stays beside it."""
        say(f"changed: {'; '.join(changes)} (weights, statistics and coefficients stay as saved)")
        self.config["resumed_with_changes"].append({"step": step, "changes": changes})
        prefix = f"before-change-{len(self.config['resumed_with_changes'])}"
        for name in filter(self.has, RUN_FILES):
            write(self.path / f"{prefix}.{name}", (self.path / name).read_bytes())
        for name in filter(self.has, ("modules", "onefile_rl")):
            (self.path / name).rename(self.path / f"{prefix}.{name}")
        for name in ("result.json", "estimate.json", "estimate.png"):  # of the earlier policy
            (self.path / name).unlink(missing_ok=True)

    def describe_in(self, place: Path) -> None:
        """The settings and the code, which with a checkpoint make a place a run folder."""
        write(place / "config.json", self.config)
        write(place / "script.py", self.args.script.text)
        for name, (path, text) in self.args.script.modules(self.args.env).items():
            stem = f"{name}.__init__" if path.name == "__init__.py" else name
            write(place / "modules" / f"{stem.replace('.', '/')}.py", text)
        for path, text in package_files().items():  # so that no upgrade can change the policy
            (place / path).parent.mkdir(parents=True, exist_ok=True)
            (place / path).write_bytes(text)

    def write_result(self, figures: Json) -> None:
        copied = ("format", "script", "args", "dataset", "resumed_with_changes")
        result = {key: self.config[key] for key in copied}
        result |= {"env": self.args.env, "seed": self.args.seed, **figures}
        libraries = versions("onefile-rl", "torch", "numpy", "minari")
        result["versions"] = libraries | self.config["identity"].get("simulators", {})
        write(self.path / "result.json", result)

    def was_scored_otherwise(self) -> bool:
        stored = read_json(self.path / "result.json")["args"]
        return any(stored.get(key) != self.config["args"].get(key) for key in scoring(self.args))

    def replace_score(self, figures: Json) -> None:
        path = self.path / "result.json"
        earlier = self.path / f"result-{len(list(self.path.glob('result-*.json'))) + 1}.json"
        write(earlier, path.read_bytes())
        self.note_acting(read_json(path)["steps"])
        write(self.path / "config.json", self.config)
        write(path, read_json(path) | figures | {"args": self.config["args"]})
        say(f"evaluated again; the earlier result is kept as {earlier}")
