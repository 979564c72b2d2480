"""Find what would fail before anything is queued."""

import contextlib
import dataclasses
import io
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _scripts import fake_data
from _scripts.shipped import INCIDENTAL, ROOT, load_script
from _sweep import job, local
from _sweep.manifest import Entry, UserError, fill_seed
from _sweep.plan import Script, Setting, without

ORIGINS = ("init", "pretrained")  # flags that name another run's folder
# tools/check.py chooses these itself, to be quick. No other run's weights fit its small networks.
NOT_FOR_CHECK = {*fake_data.SMALL, *fake_data.ONLINE, *fake_data.GOALS, *fake_data.ATARI}
NOT_FOR_CHECK |= {*INCIDENTAL, *ORIGINS, "shards", "fraction"}


@contextlib.contextmanager
def apart_from_runs() -> Iterator[None]:
    """For a script's code in the sweep's own process. It sees no GPU, and the runs do not inherit what
    it leaves in the environment: PyTorch puts its default cache there, as if the user had chosen it."""
    environment = dict(os.environ)
    path = list(sys.path)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path


def check_ranges(settings: list[Setting]) -> None:
    for script, args, _, _ in settings:
        with script.blame("refuses its flags"), contextlib.redirect_stdout(io.StringIO()):
            script.module.set_up(dataclasses.replace(args, device="cpu"))


def check_devices(settings: list[Setting], here: bool) -> None:
    """A GPU is looked for only if the runs are to be `here`: a cluster's cannot be seen from its login node."""
    for device in {each.args.device for each in settings}:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {device}")
        card = int(device.partition(":")[2] or 0)
        if here and "cuda" in device and card >= local.count_gpus():
            raise UserError(f"--device {device} is not available to PyTorch here")


def check_origins(out: Path, entries: list[Entry]) -> None:
    """For every seed, since a path with {seed} in it is another folder for each."""
    for entry in entries:
        for name in ORIGINS:
            path = entry.value_of(f"--{name}")
            if path in (None, "None") or (out / entry.name / "checkpoint.pt").exists():
                continue
            folder = entry.cwd / Path(str(path)).expanduser()
            if not (folder / "checkpoint.pt").exists():
                raise UserError(f"--{name} {path} is not a run folder with a checkpoint.pt")


def check_script(script: Script, settings: list[Setting]) -> None:
    """With the first and the last of its flags, since one end of a grid often turns a new term off."""
    env = settings[0].args.env
    # Minari's and OGBench's tasks need their own data, and a goal longer episodes than a check has
    if "/" in env or "-singletask" in env or script.family == "goal_conditioned":
        env = script.module.Args.env
    environment = os.environ | (job.with_working_folder(os.getcwd()) if ":" in env else {})
    for flags in dict.fromkeys(tuple(without(each.flags, NOT_FOR_CHECK)) for each in (settings[0], settings[-1])):
        print("checking", script.path.name, *flags, flush=True)
        command = [sys.executable, str(ROOT / "tools/check.py"), str(script.copy), f"--env={env}", *flags]
        check = subprocess.run(command, capture_output=True, text=True, env=environment)
        if check.returncode:
            found = (check.stdout + check.stderr).replace(str(script.copy), str(script.path)).strip()
            raise UserError(f"{script.path.name} fails tools/check.py; repair it, or add --no-check:\n{found}")
        for line in check.stdout.splitlines():
            if line.startswith("slow"):
                print(line, flush=True)


class Ready(BaseException):
    """The script got as far as its run folder."""


def on_cpu(args: Any, seed: int) -> Any:
    """The settings of one seed's run, less what takes time or a GPU."""
    texts = {key: value for key, value in vars(args).items() if isinstance(value, str) and key != "dataset"}
    changes: dict[str, Any] = {key: fill_seed(text, seed) for key, text in texts.items()}
    changes |= {"device": "cpu", "seed": seed}
    if hasattr(args, "compile"):
        changes["compile"] = False
    return vars(args) | changes


def rehearse(script: Script, settings: list[Setting], seeds: dict[str, int]) -> None:
    """Run `train` until it would write anything. That makes the task, and fetches and reads the data.
    `seeds` has one for each setting."""
    module = load_script(script.copy)
    load: Any = getattr(module, "load_dataset", None)
    loaded: dict[tuple, Any] = {}

    def load_once(args: Any, *others: Any, **named: Any) -> Any:
        if (key := (args.env, args.dataset)) not in loaded:
            loaded.clear()
            loaded[key] = load(args, *others, **named)
        return loaded[key]

    def headers_only(args: Any, *_: Any) -> None:
        module.make_env(args.env, args.dataset)
        for shard in [] if module.is_minari(args.env) else module.find_shards(args):
            module.count_rows(shard)
        raise Ready

    def ready(*_: Any, **__: Any) -> None:
        raise Ready

    # Atari's frames would take minutes to read, and more memory than a login node allows
    module.load_dataset = headers_only if script.family == "atari" else load_once
    module.Run = ready
    module.say = lambda message: message.startswith("downloading") and print(message, flush=True)
    if any(":" in each.args.env for each in settings):
        sys.path.append(os.getcwd())
    print("preparing", script.path.name, flush=True)
    for setting in sorted(settings, key=lambda each: (each.args.env, getattr(each.args, "dataset", None) or "")):
        with script.blame(f"cannot start on {setting.args.env}"), contextlib.suppress(Ready):
            module.train(module.Args(**on_cpu(setting.args, seeds[setting.entry.setting])))
