"""A run folder of any release, with the code that plays it."""

import builtins
import hashlib
import importlib
import importlib.util
import os
import sys
import types
import uuid
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from onefile_rl import runs
from onefile_rl.files import Json
from onefile_rl.messages import UserError, blame
from onefile_rl.runs.code import package_files
from onefile_rl.runs.stored import read_json

from .._scripts.shipped import SHIPPED, find_script, load_script
from . import old_scripts
from .made_up import MadeUpTask

NEEDED = ("Args", "make_env", "play_episode", "evaluate", "load_policy")


def import_kept(folder: Path) -> Callable[..., Any]:
    """In place of `__import__`, for the package: the run's own copy of it, under another name."""
    alias = f"onefile_rl_{uuid.uuid4().hex}"
    spec: Any = importlib.util.spec_from_file_location(alias, folder / "__init__.py")
    sys.modules[alias] = importlib.util.module_from_spec(spec)
    vars(importlib.import_module(f"{alias}.messages"))["UserError"] = UserError  # which tools show

    def import_package(name: str, *arguments: Any) -> Any:
        is_kept = importlib.util.find_spec(".".join([alias, *name.split(".")[1:2]]))  # no script is
        return __import__(name.replace("onefile_rl", alias) if is_kept else name, *arguments)

    return import_package


def length(value: Any) -> Any:
    """Python's own `len` would fix the size of the batch in an exported program."""
    return value.shape[0] if isinstance(value, torch.Tensor) else len(value)


def builtins_for(folder: Path) -> Json:
    """With these, a run's code imports the package as it was when the run was made."""
    today = package_files().items()
    if all((folder / x).is_file() and (folder / x).read_bytes() == text for x, text in today):
        import_package: Callable[..., Any] = __import__
    elif (folder / "onefile_rl").is_dir():
        import_package = import_kept(folder.absolute() / "onefile_rl")
    else:
        import_package = old_scripts.import_as_then

    def import_any(name: str, *arguments: Any) -> Any:
        is_ours = name.partition(".")[0] == "onefile_rl"
        return import_package(name, *arguments) if is_ours else __import__(name, *arguments)

    return vars(builtins) | {"__import__": import_any, "len": length}


class KeptModules:
    """Imports a run's own modules from its folder. One that is unchanged where Python would find it
    is taken from there, since it may read files that lie beside it."""

    def __init__(self, folder: Path, builtins: Json) -> None:
        self.builtins = builtins
        self.places: dict[str, list[str] | None] = {}  # by top-level name; None is Python's path
        for kept in folder.rglob("*.py"):
            name = kept.relative_to(folder)
            top = name.parts[0].removesuffix(".py")
            live = next((x for place in sys.path if (x := Path(place, name)).is_file()), None)
            unchanged = live and live.read_bytes() == kept.read_bytes()
            self.places[top] = self.places.get(top) if unchanged else [str(folder)]

    def find_spec(self, name: str, path: Any = None, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.places:
            return None
        spec = PathFinder.find_spec(name, path or self.places[name])
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader.create_module = self.create_module  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        module = types.ModuleType(spec.name)
        vars(module)["__builtins__"] = self.builtins
        return module


class Saved:
    """The run's script, settings and policy. By default the script is the folder's own copy."""

    def __init__(self, folder: Path, script: Path | None = None) -> None:
        path = script or folder / "script.py"
        if not path.is_file():
            raise UserError(f"{folder} is not a run folder: it has no script.py")
        self.folder = folder
        self.config = read_json(folder / "config.json")
        if hashlib.sha256(path.read_bytes()).hexdigest()[:8] in SHIPPED["first_release"]:
            path = find_script(self.config["script"])
        sys.path.append(os.getcwd())  # where a user's own modules are
        with blame(f"cannot import {path}"):
            imports = builtins_for(folder)
            sys.meta_path.insert(0, KeptModules(folder.absolute() / "modules", imports))
            self.script = load_script(path, __builtins__=imports)
        if missing := [name for name in NEEDED if not hasattr(self.script, name)]:
            raise UserError(
                f"{path} has no {missing[0]}: it is cut short, or an edited script of the first "
                "release. Such a script's own load_policy still gives the policy in Python. To "
                "play it here, repeat its edits in a copy of today's script, and put that in its "
                "place."
            )
        self.args, self.spaces = runs.load_settings(folder, self.script.Args)
        self.changed: Json = {}  # settings to play with, in place of the run's own
        self.policy = self.load_policy()
        torch.set_num_threads(1)  # both as in the run's own evaluation
        torch.set_flush_denormal(True)

    def load_policy(self) -> Any:
        policy = self.script.load_policy(self.folder)
        if hasattr(policy.agent, "args"):  # in place, since the agent's networks may share them
            vars(policy.agent.args).update(self.changed)
        return policy

    def exportable(self) -> Any:
        """The policy, as a tasks.Policy whose `act_from` says all that it does."""
        if "seeding" in self.config["spaces"]:
            return self.policy
        return old_scripts.exportable(self.policy, self.args, self.spaces)

    def make_env(self, **options: Any) -> gym.Env:
        """The task, as the script's `evaluate` makes it."""
        names = [name for name in ("env", "dataset", "eval_max_frames") if name in vars(self.args)]
        return self.script.make_env(*[getattr(self.args, name) for name in names], **options)

    def trial_env(self) -> gym.Env:
        """Somewhere to watch the policy act, even if the run has no task."""
        return MadeUpTask(self.spaces) if self.args.env == "none" else self.make_env()

    def evaluate(self, episodes: int | None = None) -> runs.Figures:
        episodes = episodes or self.args.final_eval_episodes
        return self.script.evaluate(self.policy, self.args, episodes)
