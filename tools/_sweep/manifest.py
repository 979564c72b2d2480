"""A sweep's folder: its manifest, its frozen scripts, and the state of each run."""

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import filelock

from _sweep import job

FORMAT = 1
FORGOTTEN = ".forgotten"  # the folder for runs that were taken out of the sweep
CACHE = ".compile-cache"
STATES = ("finished", "running", "failed", "pending")
Queue = Mapping[tuple[str, int], str]  # what Slurm says of each array task that it still has


class UserError(Exception):
    """A problem that the user can put right: shown without a traceback."""


@dataclass(frozen=True)
class Entry:
    """One run."""

    script: str  # the file's name, less .py
    code: str  # the hash of its code, which is its version
    env: str
    setting: str  # the hash of all that decides the result but the seed
    seed: int
    flags: list[str]
    cwd: str  # which a relative path in a flag starts from
    data: str | None = None  # the dataset's fingerprint
    adopted: str | None = None  # the folder of the older version's run that it carries on

    @property
    def own_name(self) -> str:
        env = re.sub(r"[^\w.-]|^\.", "_", self.env)
        return f"{self.script}/{env}/seed{self.seed}-{self.setting}"

    @property
    def name(self) -> str:
        """Its folder, within the sweep's."""
        return self.adopted or self.own_name

    @property
    def frozen(self) -> str:
        return f"scripts/{self.code}/{self.script}.py"

    def value_of(self, flag: str) -> str | None:
        flags = self.flags_for_seed()
        pairs = zip(flags, [*flags[1:], ""], strict=False)
        values = [word.partition("=")[2] or following for word, following in pairs if word.partition("=")[0] == flag]
        return values[-1] if values else None

    def flags_for_seed(self) -> list[str]:
        return [word if word.startswith("--dataset=") else fill_seed(word, self.seed) for word in self.flags]

    def as_job(self, out: Path, threads: int, max_requeues: int, eval_workers: int | None = None) -> job.Job:
        """The run's own --threads and --eval-workers win."""
        words = [str(out / self.frozen), f"--env={self.env}", f"--seed={self.seed}", *self.flags_for_seed()]
        given = self.value_of("--threads")
        if not given:
            words.append(f"--threads={threads}")
        if eval_workers and not self.value_of("--eval-workers"):
            words.append(f"--eval-workers={eval_workers}")
        if self.adopted:
            words.append("--resume")
        words.append(f"--run-dir={out / self.name}")
        return job.Job(str(out / self.name), self.cwd, words, int(given or threads), max_requeues, compile_cache(out))


def fill_seed(text: str, seed: int) -> str:
    return text.replace("{seed}", str(seed))


def compile_cache(out: Path) -> str | None:
    """None leaves PyTorch its own cache. It puts the path in the compiler's command unquoted."""
    cache = str(out.absolute() / CACHE)
    return cache if re.fullmatch(r"[\w/.+@-]+", cache) else None


def by_flag(words: list[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def marks(entries: list[Entry]) -> dict[str, str]:
    """What sets each run apart from the others of its script and task: its version, and its flags."""
    own = {entry.name: [f"@{entry.code[:6]}", *map(" ".join, by_flag(entry.flags))] for entry in entries}
    shared: dict[tuple[str, str], set[str]] = {}
    for entry in entries:
        shared.setdefault((entry.script, entry.env), set(own[entry.name])).intersection_update(own[entry.name])
    return {e.name: " ".join(mark for mark in own[e.name] if mark not in shared[e.script, e.env]) for e in entries}


@functools.cache
def fingerprint(dataset: str | None) -> str | None:
    """A file counts by its content. A folder, which can hold hundreds of gigabytes, counts by its path."""
    if not dataset or Path(dataset).is_dir():
        return dataset
    if not Path(dataset).exists():
        raise UserError(f"the dataset {dataset} does not exist")
    with open(dataset, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_seeds(entries: list[Entry], seeds: list[int]) -> list[Entry]:
    """Seed by seed, so that a sweep that is cut short has something of everything."""
    seeded = [replace(entry, seed=seed, adopted=None) for seed in seeds for entry in entries]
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
        raise UserError(f"{path} is damaged. Remove it and repeat the sweep: no run is lost.") from error


def check_writable(out: Path) -> None:
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"cannot write to {nearest}: {error.strerror}; change --out") from error


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """So that two commands at once neither lose each other's runs nor both queue one."""
    out.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(out / ".manifest.lock"):
        yield


def add(out: Path, entries: list[Entry], sources: dict[str, bytes]) -> None:
    """Call it with the lock held. `sources` has the text of each frozen script. It replaces an earlier text of the
    same version, which differs in nothing that decides a result, so unfinished runs get the mended one."""
    for name, source in sources.items():
        if not (out / name).exists():
            job.write(out / name, source)
        elif (out / name).read_bytes() != source:
            job.write(out / name, source)
            print(f"{out / name} is brought up to date for unfinished runs; it is the same version")
    # A run that adopts a folder takes the place of that folder's entry, and of its own earlier one
    by_folder = {entry.name: entry for entry in [*load(out), *entries]}
    folders = {entry.own_name: entry.name for entry in entries}
    save(out, [entry for entry in by_folder.values() if folders.get(entry.own_name, entry.name) == entry.name])


def save(out: Path, entries: list[Entry]) -> None:
    runs = [asdict(entry) for entry in entries]
    for run in runs:
        if not run["adopted"]:
            del run["adopted"]
    job.write(out / "manifest.json", json.dumps({"format": FORMAT, "runs": runs}, indent=1).encode())


def check_frozen(path: Path) -> None:
    """A script ends by calling `main`, so one that is cut short does not."""
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        for statement in ast.parse(path.read_bytes()).body:
            if re.match(r"(?s)if __name__ == .*\(", ast.unparse(statement)):
                return
    raise UserError(f"{path} is damaged or missing. Give --scripts again, or put a run's script.py in its place.")


def set_aside(out: Path, names: list[str]) -> Path:
    """Move run folders out of the sweep and its report. Returns where to."""
    place = out / FORGOTTEN / uuid.uuid4().hex[:8]
    for name in names:
        if (out / name).exists():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).rename(place / name)
    return place


def arrays(out: Path) -> list[str]:
    """The name of each Slurm array that the sweep has submitted."""
    return sorted(path.parent.name for path in out.glob("slurm/*/jobs.json"))


class State(NamedTuple):
    name: str  # one of STATES
    detail: str = ""
    log: Path | None = None  # of what may have gone wrong
    queued: bool = False


def state_of_result(path: Path) -> State:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return State("failed", f"{path} is damaged; remove it, and the sweep evaluates the run again")
    return State("finished")


def state(folder: Path, queue: Queue | None) -> State:
    """`queue` is None if Slurm was not asked."""
    if (folder / "result.json").exists():
        return state_of_result(folder / "result.json")
    record = job.read_record(folder)
    last, task = record.get("state"), (record.get("array", ""), record.get("task", 0))
    if last == "failed" and not (queue or {}).get(task, "").startswith("PENDING"):
        return State("failed", record["reason"], folder / job.LOG)
    if queue and task in queue:
        return State("running" if queue[task].startswith("RUNNING") else "pending", queue[task], queued=True)
    if last == "running" and job.is_locked(folder / job.CLAIM):
        return State("running", f"on {record['host']}")
    slurm_log = folder.parent.parent.parent / "slurm" / task[0] / f"{task[1]}.log"
    if last in ("queued", "running") and slurm_log.exists():
        if queue is None:
            return State("pending", "started by Slurm, and not finished", slurm_log)
        return State("failed", f"its job ended {'in set-up' if last == 'queued' else 'abruptly'}", slurm_log)
    if last == "queued":
        return State("pending", "submitted" if queue is None else "not in Slurm's queue")
    return State("pending", "interrupted" if last else "")


def last_lines(log: Path | None, count: int = 6) -> list[str]:
    if not (log and log.exists()):
        return []
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
        text = re.sub(r"\x1b\[[\d;]*\w|[\x00-\x08\x0e-\x1f\x7f]", "", file.read().decode(errors="replace"))
    return [line for line in text.splitlines() if line.strip()][-count:]


def describe(name: str, marks: str, found: State) -> str:
    heading = f"{found.name:9} {name} {marks}".rstrip() + (f" ({found.detail})" if found.detail else "")
    return "\n".join([heading, *(f"    | {line}" for line in last_lines(found.log))])


def tally(states: list[State]) -> str:
    counts = (f"{sum(each.name == name for each in states)} {name}" for name in STATES)
    return f"{len(states)} runs: {', '.join(counts)}"
