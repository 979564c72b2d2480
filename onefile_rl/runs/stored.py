"""Reading a run folder, from this release or an earlier one."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from .. import migration
from ..files import Json
from ..messages import UserError
from .flags import AnyFlags, Flags, flag_fields, settings

FORMAT = 1  # of config.json, checkpoint.pt and result.json
AnyBatch = TypeVar("AnyBatch", bound=tuple)


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise ValueError("it is in a newer format; upgrade onefile-rl")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {path} as part of a run folder: {error}") from error
    return content


def read_checkpoint(folder: Path) -> Json:
    path = folder / "checkpoint.pt"
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip():
                raise ValueError("wrong checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        return state | {"agent": dict(state["agent"])}
    except Exception as error:
        remedy = "Restore it, or remove it and train from the start."
        raise UserError(f"{path} is damaged or missing. {remedy}") from error


def stored_settings(config: Json, kind: type[Flags]) -> Json:
    """A setting that the run is older than has its field's `former` value, or else its default."""
    defaults = settings(kind())
    values = migration.settings(config, defaults)
    stored = {}
    for each in flag_fields(kind):
        default = defaults[each.name]
        value = values.get(each.name, each.metadata.get("former", default))
        stored[each.name] = (
            tuple(value) if isinstance(default, tuple) and value is not None else value
        )
    return stored


def limit_workers(args: Flags, spaces: Mapping[str, Any]) -> None:
    """If a task ignores its seed, each process's copy of it may play the same episodes."""
    if spaces.get("seeding") in ("private", "none"):
        args.eval_workers = 1


def load_settings(run_dir: str | Path, kind: type[AnyFlags]) -> tuple[AnyFlags, Any]:
    """A run's `Args`, and the record of its task."""
    config = read_json(Path(run_dir, "config.json").expanduser())
    args = kind(**stored_settings(config, kind))
    spaces = migration.complete_record(config)
    switch = config["args"].get("offline_steps")
    is_old = "seeding" not in config["spaces"] and switch is not None
    if is_old and read_checkpoint(Path(run_dir).expanduser())["step"] > switch:
        spaces.pop("limits", None)  # before 0.3, fine-tuning had none after its switch
    limit_workers(args, spaces)
    return args, spaces


def blank_batch(run_dir: str | Path, kind: type[AnyBatch]) -> AnyBatch:
    """Zeros in the shapes of a run's data, to build its agent on."""
    config = read_json(Path(run_dir, "config.json").expanduser())
    obs = [2, config["spaces"]["obs_dim"]]
    action = [2, np.size(config["spaces"]["action_low"])]
    batch: Any = kind
    columns = []
    for name in batch._fields:
        usual = obs if name.endswith("obs") else action if name.endswith("action") else [2]
        recorded = config.get("buffer", {}).get(f"transitions.{name}")
        (rows, *rest), dtype = recorded or (usual, "torch.float32")
        dtype = getattr(torch, dtype.removeprefix("torch."))
        columns.append(torch.zeros(min(rows, 1000), *rest, dtype=dtype))
    return batch(*columns)
