"""The offline part of a fine-tuning run, which a --pretrained run may stand in for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..files import Json
from ..messages import UserError, say
from .flags import as_json, settings, unhashed
from .identity import identify
from .stored import read_json, stored_settings

# A parent may have any of these, and an online part of any length may follow it
FREE = {"pretrained", "preset", "steps", "seed", "init", "init_parts"}


def place_switch(args: Any, source: Json, online_flags: Iterable[str]) -> int:
    """The length of the offline part. `args` has the flags `pretrained` and `offline_steps`, and
    `online_flags` are those that the offline part does not read."""
    steps = args.steps // 2 if args.offline_steps is None else args.offline_steps
    if args.pretrained:
        steps = check(args, source, online_flags)
    if steps > args.steps:
        raise UserError(f"--steps counts both parts; give at least the {steps} offline steps")
    say(f"steps: {steps:,} offline, then {args.steps - steps:,} online")
    return steps


def with_offline_figures(final: Json, at_switch: Json, args: Any) -> Json:
    """The final evaluation, and what a report needs to know of the offline part."""
    steps = getattr(args, "offline_steps", 0)
    parent = getattr(args, "pretrained", None)
    at_switch = final if steps == args.steps else at_switch
    keys = ("score", "return_mean", "success_rate")
    figures = {f"offline_{key}": at_switch.get(key) for key in keys}
    figures["pretrained"] = parent and str(Path(parent).expanduser().absolute())
    return final | {"offline_steps": steps} | figures


def check(args: Any, source: Json, online_flags: Iterable[str]) -> int:
    """That the parent is the offline part that this run would have trained. Returns its steps."""
    if args.init:
        raise UserError("--init and --pretrained both give the first weights; choose one")
    folder = Path(args.pretrained).expanduser()
    config = read_json(folder / "config.json")
    if not (folder / "result.json").exists():
        raise UserError(f"--pretrained {folder} is unfinished; finish that run first")
    result = read_json(folder / "result.json")
    steps = result["steps"]
    if result.get("offline_steps", steps) != steps:
        raise UserError(f"--pretrained {folder} has online steps; give a run that has none")
    if config["args"].get("reserve"):
        raise UserError(f"--pretrained {folder} reserved some data; give a run that did not")
    if config["args"].keys() - settings(args).keys() - {"reserve"}:
        raise UserError(f"--pretrained {folder} is a run of {config['script']}, another method")

    ours = identify(args, source, {})
    theirs = as_json(stored_settings(config, type(args))) | config["identity"]
    theirs["offline_steps"] = steps
    if args.offline_steps is None:
        ours["offline_steps"] = steps
    deciding = {*settings(args), "data", "task_version"} - {*unhashed(args), *FREE, *online_flags}
    found = "; ".join(
        f"{key}: {theirs.get(key)} there, {ours.get(key)} here"
        for key in sorted(deciding)
        if theirs.get(key) != ours.get(key)
    )
    if found:
        remedy = "give the same settings and data"
        raise UserError(f"--pretrained {folder} was trained otherwise ({found}); {remedy}")
    return steps
