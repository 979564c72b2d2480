"""What decides a run's result, and so which folder is that run's."""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from .. import migration, task_files
from ..files import Json
from ..hashing import digest
from ..messages import UserError, say
from . import code
from .flags import AnyFlags, Flags, as_json, fill, given, origins, settings, unhashed
from .state import raw_bytes
from .stored import read_checkpoint, read_json, stored_settings

DECIDING_FACTS = ("transitions", "task_version", "simulators", "benchmark_code")


def identify(args: Flags, source: Json | None, spaces: Mapping[str, Any]) -> Json:
    """The settings, the code, the data, the simulators, and the runs that this one starts from."""
    identity = {key: value for key, value in settings(args).items() if key not in unhashed(args)}
    identity["code"] = code_of(args)
    identity["data"] = source and source["sha256"][:16]
    facts = {**(source or {}), **spaces}
    identity |= {key: facts[key] for key in DECIDING_FACTS if key in facts}
    if files := task_files.checksums(task_files.opened[args.env]):
        identity["task_files"] = digest(sorted(files.values()))
    for flag, folder in origins(args).items():
        identity[f"{flag}_weights"] = weights_of(folder, args, flag)
    return as_json(identity)


def code_of(args: Flags) -> str:
    registered = task_code(args) if own_maker(args.env) else ""
    return args.script.hash(args.env, registered)


def task_code(args: Flags) -> str:
    """A hash of the user's own task, which is named module:Id or was registered by the caller."""
    maker = own_maker(args.env)
    if maker is None:
        return args.script.task_hash(args.env)
    module = maker.partition(":")[0] if isinstance(maker, str) else maker.__module__
    texts = [repr(gym.registry[args.env].kwargs), args.script.task_hash(f"{module}:")]
    if module == "__main__":  # a notebook has no file, but it knows the text of each function
        made = load_env_creator(maker) if isinstance(maker, str) else maker
        for function in [made, *(x for _, x in inspect.getmembers(made, inspect.isfunction))]:
            with contextlib.suppress(OSError, TypeError):
                texts.append(inspect.getsource(function))
    return digest(texts)


def own_maker(env: str) -> str | type | None:
    """The entry point of a registered task, if that is the user's own."""
    maker = getattr(gym.registry.get(env), "entry_point", None)
    module = maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
    if not module or module.startswith("onefile_rl"):
        return None
    files = [] if module == "__main__" else [path for _, path in code.locate(module, sys.path)]
    return None if any(map(code.is_installed, files)) else maker


def origin_config(folder: Path, args: Flags, flag: str) -> Json:
    """The config of another run. If that run is gone, this one's own record of it stands."""
    if (folder / "checkpoint.pt").exists():
        return read_json(folder / "config.json")
    for config in earlier_runs(args).values():
        if config["args"].get(flag) == getattr(args, flag):
            return config
    raise UserError(f"--{flag} {folder} is not a run folder with a checkpoint.pt")


def weights_of(folder: Path, args: Flags, flag: str) -> str | None:
    if not (folder / "checkpoint.pt").exists():
        return origin_config(folder, args, flag)["identity"].get(f"{flag}_weights")
    checksum = hashlib.sha256()
    for name, tensor in sorted(read_checkpoint(folder)["agent"].items()):
        checksum.update(name.encode())
        checksum.update(raw_bytes(tensor).numpy().data)
    return checksum.hexdigest()[:16]


def default_folder(args: Flags, suffix: str) -> Path:
    env = re.sub(r"[^\w.-]", "_", args.env)
    return Path("runs", args.script.path.stem, env, f"seed{args.seed}-{suffix}")


def earlier_runs(args: Flags) -> dict[Path, Json]:
    """The configs of the runs that these flags may have started, the most recently saved first."""
    pattern = default_folder(args, "*")
    named = args.run_dir and [Path(args.run_dir).expanduser()]
    saved = [
        x for x in named or pattern.parent.glob(pattern.name) if (x / "checkpoint.pt").exists()
    ]
    found = {}
    for folder in sorted(saved, key=lambda each: -(each / "checkpoint.pt").stat().st_mtime):
        with contextlib.suppress(UserError):  # a damaged run is named when it is the one asked for
            found[folder] = read_json(folder / "config.json")
    return found


def same_flags(args: Flags, config: Json) -> bool:
    """Whether a stored run agrees on every setting that was given, then or now."""
    now = as_json(settings(args))
    then = as_json(stored_settings(config, type(args)))
    named = (given(args).keys() | config.get("flags", {}).keys()) - unhashed(args)
    return all(now.get(key) == then.get(key) for key in named)


def carried_on(args: Flags) -> Json | None:
    """The config of the run that --resume would carry on."""
    for folder, config in earlier_runs(args).items() if args.resume else ():
        unfinished = not (folder / "result.json").exists()
        carries_on = unfinished or config["identity"]["code"] == code_of(args)
        if args.run_dir or (carries_on and same_flags(args, config)):
            return config
    return None


def keep_stored_settings(args: AnyFlags) -> AnyFlags:
    """Under --resume, a default or preset that has changed since a run began leaves it alone."""
    config = carried_on(args)
    if not config or given(args).get("preset") not in (None, config["args"].get("preset")):
        return dataclasses.replace(args)
    named = given(args).keys() | config.get("flags", {}).keys() | unhashed(args)
    kept = {}
    for key, value in stored_settings(config, type(args)).items():
        if key not in named and as_json(value) != as_json(getattr(args, key)):
            kept[key] = value
            say(f"kept as stored: {key} {value}")
    return fill(args, **kept)


def earlier_spaces(args: Flags) -> Any:
    """The task's record in the run whose weights this one starts from, if there is one."""
    config = carried_on(args)
    for flag, folder in origins(args).items():
        config = config or origin_config(folder, args, flag)
    return config and migration.complete_record(config)


def find_folder(args: Flags, identity: Json) -> Path:
    if args.run_dir:
        return Path(args.run_dir).expanduser()
    earlier = earlier_runs(args)
    for folder, config in earlier.items():
        if config["identity"] == identity:  # an adopted folder keeps its old name
            return folder
    inputs = [key for key in identity if key == "data" or key.endswith("_weights")]
    for folder, config in earlier.items():
        same_inputs = all(
            config["identity"].get(key, identity[key]) == identity[key] for key in inputs
        )
        if same_inputs and same_flags(args, config) and not (folder / "result.json").exists():
            if args.resume:
                return folder
            remedy = "--resume would carry it on"
            say(f"note: {folder} holds this run unfinished, from other code; {remedy}")
    return default_folder(args, digest([json.dumps(identity, sort_keys=True)])[:8])
