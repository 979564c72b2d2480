"""Flags that make any script's run short, and a task for it that needs no download."""

import contextlib
import dataclasses
import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl import tasks
from onefile_rl.files import Json
from onefile_rl.messages import UserError

from .. import record_atari
from .._scripts.shipped import ROOT, load_script
from .._scripts.words import is_among, spell, value_of, without

SIZES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
PHASE = 8  # steps


def small_task(script: Any, defaults: Json, text: str) -> str:
    """The first of our tasks that the script can make."""
    if "eval_max_frames" in defaults:
        return "breakout"
    if re.search(r'"discrete"|discrete=True', text):
        return "CartPole-v1"
    for name in SIZES["with_data" if "dataset" in defaults else "without_data"]:
        with contextlib.suppress(UserError), script.make_env(name):
            return name
    raise UserError("its make_env opens none of the usual small tasks; give --env")


def random_play(name: str, path: Path) -> Path:
    rows = []
    with tasks.make_env(name) as env:
        env.action_space.seed(0)
        for seed in range(10):
            obs, _ = env.reset(seed=seed)
            ended = False
            while not ended:
                action = env.action_space.sample()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                rows.append((obs, action, reward, terminated, truncated))
                obs, ended = next_obs, terminated or truncated
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    columns: Json = dict(zip(keys, zip(*rows, strict=True), strict=True))
    np.savez(path, **columns)
    return path


def short_run(path: Path, flags: list[str], scratch: Path, narrow: bool) -> list[str]:
    """In a fork. The user's own flags win."""
    script = load_script(path)
    if not (hasattr(script, "train") and hasattr(getattr(script, "Args", None), "stop_after")):
        raise UserError(f"{path} lacks train, or Args(runs.Flags); start from a copy of a script")
    defaults: Json = {field.name: field.default for field in dataclasses.fields(script.Args)}

    # The length of a phase, and any other large count of steps
    lengths = re.findall(r"\.phase\(.*?args\.(\w+)", path.read_text())
    for name, value in defaults.items():
        is_large = type(value) is int and value >= 1000
        lengths += [name] * (is_large and name.endswith(("_steps", "_updates")))
    takes_weights = any(Path(word.split("=")[-1], "checkpoint.pt").exists() for word in flags)
    settings: Json = dict.fromkeys(lengths, PHASE) | SIZES["short"]
    settings |= SIZES["narrow"] if narrow and not takes_weights else {}
    for flag, companions in SIZES["beside"].items():
        settings |= companions if flag in defaults else {}
    if "batch_size" in settings and defaults.get("batch_size") is None:  # it follows from others
        del settings["batch_size"]

    has_task = ":" in defaults["env"] or defaults.get("dataset")
    if not (has_task or value_of(flags, "env") or value_of(flags, "dataset")):
        settings["env"] = small_task(script, defaults, path.read_text())
        settings["dataset"] = ROOT / "samples/pen.hdf5"
        if settings["env"] == "CartPole-v1":
            settings["dataset"] = random_play(settings["env"], scratch / "random.npz")
        if settings["env"] == "breakout" and "dataset" in defaults:
            settings["dataset"] = scratch / "recording"
            record_atari.record(record_atari.Options("breakout", settings["dataset"], 60))
    if "updates_per_cycle" in defaults:  # a cycle is whole episodes
        with script.make_env(value_of(flags, "env") or settings.get("env", defaults["env"])) as env:
            episode = env.spec.max_episode_steps or 50
        settings |= dict(steps=8 * episode, eval_every=4 * episode)
    given = {name for name in defaults if any(is_among(word, [name]) for word in flags)}
    own = {name: value for name, value in settings.items() if name in defaults.keys() - given}
    return spell(own) + without(flags, ["run_dir", "resume", "stop_after"])
