"""Short real runs before anything is queued. They find what would fail, fetch the data once, and
show whether a stored run was made from today's data, simulator and first weights."""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from onefile_rl.files import Json
from onefile_rl.messages import UserError

from .._scripts import forked
from .._scripts.shipped import ROOT
from .._scripts.words import spell, value_of, without
from . import freeze, job, manifest, older_runs
from .manifest import Entry
from .plan import Script

BRIEFLY = dict(stop_after=1, device="cpu", threads=1, compile=False, track=False, resume=False)


def inputs_of(folder: Path) -> Json:
    """All that decides a run's result, less its flags. Empty if the run has not begun."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return {key: x for key, x in config["identity"].items() if key not in config["args"]}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def is_users(script: Path) -> bool:
    """A copy, or a shipped script that was edited where it stands."""
    if freeze.is_shipped(script) and (ROOT / ".git").exists():
        command = ["git", "-C", str(ROOT), "diff", "--name-only", "HEAD", "--", str(script)]
        return bool(subprocess.run(command, capture_output=True).stdout)
    return not freeze.is_shipped(script)


class Trials:
    def __init__(self, out: Path, scripts: dict[str, Script], scratch: Path) -> None:
        self.out = out
        self.scripts = scripts
        self.scratch = scratch
        self.found: dict[tuple[str, ...], Json] = {}

    def frozen(self, entry: Entry) -> Path:
        """The very files that the jobs will run."""
        files = self.scripts[entry.frozen].files
        freeze.write(files, (self.scratch / entry.frozen).parent)
        return (self.scratch if files else self.out) / entry.frozen

    def inputs(self, entry: Entry) -> Json:
        key = (entry.frozen, entry.env, *entry.flags_for_seed())
        if key not in self.found:
            print(f"trying {entry.script} on {entry.env}", flush=True)
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            own = BRIEFLY | dict(env=entry.env, seed=entry.seed, run_dir=folder)
            words = without(entry.flags_for_seed(), own) + spell(own)
            cwd = entry.cwd if os.path.isdir(entry.cwd) else "."
            ended = forked.run_script(self.frozen(entry), words, {"CUDA_VISIBLE_DEVICES": ""}, cwd)
            if ended.code not in (0, job.STOPPED) or not inputs_of(folder):
                raise UserError(f"{entry.script} cannot start on {entry.env}: {ended.cause}")
            self.found[key] = inputs_of(folder)
            (folder / "checkpoint.pt").unlink(missing_ok=True)
        return self.found[key]

    def run(self, entries: list[Entry], ignored: set[str]) -> list[Entry]:
        """Try each task and each set of flags once. A run whose folder was filled from other inputs
        gets a new one. `ignored` are the inputs that the jobs may see otherwise."""

        def differs(stored: Json, entry: Entry) -> list[str]:
            now = self.inputs(entry)
            is_adopting = stored["code"] != now["code"]
            keys = [] if is_adopting else sorted((stored.keys() | now.keys()) - ignored)
            if older_runs.as_stored(entry, adopters).adopted:  # it keeps the units that it began in
                keys = [key for key in keys if key != "transitions"]
            return [key for key in keys if stored.get(key) != now.get(key)]

        adopters = [entry for entry in manifest.load(self.out) if entry.adopted]
        first: dict[tuple[str | None, ...], Entry] = {}
        placed = []
        for entry in entries:
            asked = replace(entry, inputs=None, adopted=None)
            stored = inputs_of(self.out / older_runs.as_stored(asked, adopters).name)
            origins = [key.removesuffix("_weights") for key in stored if key.endswith("_weights")]
            paths = [value_of(entry.flags_for_seed(), flag) or "" for flag in origins]
            if not all((entry.cwd / Path(x).expanduser()).exists() for x in paths):
                placed.append(entry)  # no short run can be had, and the run's own record stands
                continue
            entry = asked
            like_task = first.setdefault((entry.frozen, entry.env, entry.data), entry)
            suspect = stored and (origins or differs(stored, like_task))
            if suspect and (changed := differs(stored, entry)):
                print(f"{entry.name} is from other {', '.join(changed)}, so it does not count")
                entry = replace(entry, inputs=manifest.digest(self.inputs(entry)))
            if not (self.out / older_runs.as_stored(entry, adopters).name / "result.json").exists():
                flags = without(entry.flags_for_seed(), ["dataset"])
                self.inputs(like_task)
                self.inputs(first.setdefault((entry.frozen, None, *flags), entry))
            placed.append(entry)
        return placed

    def check(self, entries: list[Entry]) -> None:
        """As tools/check.py does, on one task. One end of a grid often turns a new term off, so it
        takes the first set of flags and the last."""
        from .._check import properties, sizes

        known = {entry.setting for entry in manifest.load(self.out)}
        new = [entry for entry in entries if entry.setting not in known]
        for path in dict.fromkeys(self.scripts[entry.frozen].path for entry in new):
            own = [entry for entry in new if self.scripts[entry.frozen].path == path]
            ends = [entry for entry in own if (entry.env, entry.seed) == (own[0].env, own[0].seed)]
            for entry in [ends[0], *ends[1:][-1:]] if is_users(path) else []:
                flags = without(entry.flags_for_seed(), sizes.SIZES["not_from_a_sweep"])
                print("checking", path.name, *flags, flush=True)
                for line in properties.check(self.frozen(entry), [f"--env={entry.env}", *flags]):
                    if line.startswith("FAIL"):
                        remedy = "repair it, or add --no-check"
                        raise UserError(f"{path.name} fails tools/check.py; {remedy}:\n{line}")
                    if not line.startswith("ok"):
                        print(line, flush=True)
