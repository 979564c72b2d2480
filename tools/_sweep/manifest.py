"""A sweep's folder: its manifest, and the state of each run."""

import contextlib
import functools
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import filelock

from onefile_rl.files import sha256, write
from onefile_rl.messages import UserError

from .._scripts.words import by_flag
from . import job

FORMAT = 1
FORGOTTEN = ".forgotten"  # the folder for runs that were taken out of the sweep
STATES = ("finished", "running", "failed", "pending")
Queue = Mapping[tuple[str, int], str]  # what Slurm says of each array task that it still has


@dataclass(frozen=True)
class Entry:
    """One run."""

    script: str  # the file's name, less .py
    code: str  # the hash of its code, which is its version
    env: str
    setting: str  # the hash of the code, the task, the flags and the dataset's fingerprint
    seed: int
    flags: list[str]
    cwd: str  # which a relative path in a flag starts from
    data: str | None = None  # the dataset's fingerprint
    adopted: str | None = None  # the folder of the older version's run that it carries on
    inputs: str | None = None  # a hash, if this run was made before from other data or weights
    trained_as: str | None = (
        None  # `setting` without the flags that only act or score, if it has any
    )

    @property
    def own_name(self) -> str:
        env = re.sub(r"[^\w.-]|^\.", "_", self.env)
        suffix = f"-{self.inputs}" if self.inputs else ""
        return f"{self.script}/{env}/seed{self.seed}-{self.setting}{suffix}"

    @property
    def name(self) -> str:
        """Its folder, within the sweep's."""
        return self.adopted or self.own_name

    @property
    def frozen(self) -> str:
        return f"scripts/{self.code}/{self.script}.py"

    def flags_for_seed(self) -> list[str]:
        return [
            word if word.startswith("--dataset=") else word.replace("{seed}", str(self.seed))
            for word in self.flags
        ]


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


def marks(entries: list[Entry]) -> dict[str, str]:
    """What sets each run apart from the others of its script and task: its version and flags."""
    own = {e.name: [f"@{e.code[:6]}", *map(" ".join, by_flag(e.flags))] for e in entries}
    shared: dict[tuple[str, str], set[str]] = {}
    for e in entries:
        shared.setdefault((e.script, e.env), set(own[e.name])).intersection_update(own[e.name])
    return {
        e.name: " ".join(mark for mark in own[e.name] if mark not in shared[e.script, e.env])
        for e in entries
    }


@functools.cache
def fingerprint(dataset: str | None) -> str | None:
    """A file's content. Of a folder only the script knows what it reads, which its trial shows."""
    if not dataset or Path(dataset).is_dir():
        return dataset
    if not Path(dataset).exists():
        raise UserError(f"the dataset {dataset} does not exist")
    return sha256(Path(dataset))


def with_seeds(entries: list[Entry], seeds: list[int]) -> list[Entry]:
    """Seed by seed, so that a sweep that is cut short has something of everything."""
    seeded = [replace(e, seed=seed, adopted=None, inputs=None) for seed in seeds for e in entries]
    return list({entry.name: entry for entry in seeded}.values())


def load(out: Path) -> list[Entry]:
    path = out / "manifest.json"
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise UserError(f"{path} is in a newer format; update these tools")
        return [Entry(**run) for run in content["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        remedy = "Remove it and repeat the sweep: no run is lost."
        raise UserError(f"{path} is damaged. {remedy}") from error


def locked(out: Path) -> filelock.BaseFileLock:
    """So that two commands at once neither lose each other's runs nor both queue one."""
    return filelock.FileLock(out / ".manifest.lock")  # which makes the folder


def add(out: Path, entries: list[Entry]) -> None:
    """With the lock held. A run that adopts a folder replaces its entry, and its own."""
    by_folder = {entry.name: entry for entry in [*load(out), *entries]}
    folders = {entry.own_name: entry.name for entry in entries}
    save(out, [e for e in by_folder.values() if folders.get(e.own_name, e.name) == e.name])


def save(out: Path, entries: list[Entry]) -> None:
    runs = [{key: x for key, x in asdict(e).items() if x is not None} for e in entries]
    write(out / "manifest.json", {"format": FORMAT, "runs": runs})


def set_aside(out: Path, names: Iterable[str]) -> Path:
    """Move run folders out of the sweep and its report. Returns where to."""
    place = out / FORGOTTEN / uuid.uuid4().hex[:8]
    for name in names:
        if (out / name).exists():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).rename(place / name)
    return place


class State(NamedTuple):
    name: str  # one of STATES
    detail: str = ""
    log: Path | None = None  # of what may have gone wrong
    queued: bool = False


def state(folder: Path, queue: Queue | None = None) -> State:
    """`queue` is None if Slurm was not asked."""
    if (result := folder / "result.json").exists():
        with contextlib.suppress(ValueError):
            json.loads(result.read_bytes())
            return State("finished")
        return State("failed", f"{result} is damaged; remove it, and the run is evaluated again")
    record = job.read_record(folder)
    last, task = record.get("state"), (record.get("array", ""), record.get("task", 0))
    if last == "failed" and not (queue or {}).get(task, "").startswith("PENDING"):
        return State("failed", record["reason"], folder / job.LOG)
    if queue and task in queue:
        kind = "running" if queue[task].startswith("RUNNING") else "pending"
        return State(kind, queue[task], queued=True)
    if last == "running" and job.is_locked(folder / job.CLAIM):
        return State("running", f"on {record['host']}")
    slurm_log = folder.parent.parent.parent / "slurm" / task[0] / f"{task[1]}.log"
    if last in ("queued", "running") and slurm_log.exists():
        if queue is None:
            return State("pending", "started by Slurm, and not finished", slurm_log)
        how = "in set-up" if last == "queued" else "abruptly"
        return State("failed", f"its job ended {how}", slurm_log)
    if last == "queued":
        return State("pending", "submitted" if queue is None else "not in Slurm's queue")
    return State("pending", "interrupted" if last else "")


def read_log(log: Path | None) -> str:
    """Less any terminal's control codes."""
    text = log.read_text(errors="replace") if log and log.exists() else ""
    return re.sub(r"\x1b\[[\d;]*\w|[\x00-\x08\x0e-\x1f\x7f]", "", text)


def last_lines(log: Path | None, count: int = 6) -> list[str]:
    return [line for line in read_log(log)[-4000:].splitlines() if line.strip()][-count:]


def describe(out: Path, name: str, marks: str, found: State) -> str:
    """With the device that the run itself said it got."""
    log = out / name / job.LOG
    devices = re.findall(r"(?m)^device: (\S+)", read_log(log))
    words = [f"{found.name:9}", name, marks, found.detail and f"({found.detail})"]
    heading = " ".join(filter(None, [*words, *(f"[{device}]" for device in devices[-1:])]))
    lines = last_lines(log, 1) if found.name == "running" else last_lines(found.log)
    return "\n".join([heading, *(f"    | {line}" for line in lines)])


def tally(states: list[State]) -> str:
    counts = (f"{sum(each.name == name for each in states)} {name}" for name in STATES)
    return f"{len(states)} runs: {', '.join(counts)}"
