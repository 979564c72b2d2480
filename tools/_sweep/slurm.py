"""Submit a sweep's runs to Slurm as job arrays, and ask after them."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import textwrap
import uuid
from pathlib import Path

from onefile_rl.files import write
from onefile_rl.messages import UserError

from . import job
from .manifest import Queue

DEFAULT_ARRAY_LIMIT = 1001
EARLY = 60  # seconds by which Slurm may signal sooner than it was asked to
START_UP = 60  # seconds that a run needs to begin training


def call(*command: str) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"there is no {command[0]} here; use --slurm on a cluster's login node")
    # SQUEUE_PARTITION would hide jobs, and new jobs would inherit the restarts of one we are in
    hidden = ("SQUEUE_", "SLURM_RESTART_COUNT")
    variables = {name: x for name, x in os.environ.items() if not name.startswith(hidden)}
    process = subprocess.run(command, input="", capture_output=True, text=True, env=variables)
    if process.returncode:
        raise UserError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout


def queue(out: Path) -> Queue | None:
    """The sweep's array tasks that Slurm still has. None on a machine without Slurm."""
    if not shutil.which("squeue"):
        return None
    if not (names := ",".join(path.parent.name for path in out.glob("slurm/*/jobs.json"))):
        return {}
    text = call("squeue", "--all", "-h", "--array", f"--name={names}", "--format=%j %K %T %i")
    lines = map(str.split, text.splitlines())
    return {(name, int(task)): f"{state}, job {id}" for name, task, state, id in lines}


def array_limit() -> int:
    config = call("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    if not (limit := min(map(int, limits), default=DEFAULT_ARRAY_LIMIT)):
        raise UserError("this cluster has job arrays turned off (MaxArraySize is 0)")
    return limit


def check_time(limit: str | None, grace: int) -> None:
    """Slurm reads M, M:S and H:M:S, and after a number of days and a dash, H, H:M and H:M:S."""
    if limit and re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        parts = [int(part) for part in re.split("[-:]", limit)]
        units = (86400, 3600, 60, 1)[0 if "-" in limit else 1 if len(parts) == 3 else 2 :]
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
        if 0 < seconds < (least := grace + EARLY + START_UP):
            cause = f"--grace takes {grace} s of that, and Slurm may signal {EARLY} s early"
            raise UserError(f"--time {limit} is {seconds} s, but {cause}; give at least {least} s")


def asks_for_gpus(options: argparse.Namespace) -> bool:
    extra = " ".join(options.sbatch)
    by_hand = re.search(r"--gres[= ]\S*gpu|--gpus|(^| )-G", extra)
    return bool(by_hand or (options.gpus and options.gpus.rpartition(":")[2] != "0"))


def split(jobs: list[job.Job], options: argparse.Namespace) -> list[list[job.Job]]:
    limit = DEFAULT_ARRAY_LIMIT if options.dry_run else array_limit()
    size = min(limit, options.array_size or limit)
    return [jobs[first : first + size] for first in range(0, len(jobs), size)]


def batch_script(folder: Path, options: argparse.Namespace) -> str:
    """Only the set-up lines are shell code. The runs' words travel as JSON, past any shell."""
    start = shlex.join([options.python, f"{folder}/job.py", "slurm", f"{folder}/jobs.json"])
    lines = ["#!/bin/bash", "set -e"]
    lines.append(f"trap 'export {job.WARNED}=1' USR1")  # or a warning would kill a slow set-up
    lines += [f"cd {shlex.quote(os.getcwd())}", *options.setup, f"exec {start}"]
    return "\n".join(lines) + "\n"


def sbatch(folder: Path, jobs: list[job.Job], options: argparse.Namespace, after: str) -> list[str]:
    wanted = {"partition": options.partition, "time": options.time, "mem": options.mem}
    wanted["gres"] = options.gpus and f"gpu:{options.gpus}"
    wanted["cpus-per-task"] = max(each.threads for each in jobs)
    command = ["sbatch", *(f"--{key}={x}" for key, x in wanted.items() if x not in (None, "gpu:0"))]
    command += [word for extra in options.sbatch for word in shlex.split(extra)]
    # The last of two equal options wins, and the sweep depends on these
    command += ["--parsable", f"--job-name={folder.name}", "--requeue"]
    command.append(f"--signal=B:USR1@{options.grace}")
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write logs under {folder}; take the backslash out of --out")
    command += [f"--output={str(folder).replace('%', '%%')}/%a.log", "--open-mode=append"]
    throttle = f"%{options.concurrency}" if options.concurrency else ""
    command.append(f"--array=0-{len(jobs) - 1}{throttle}")
    if after and options.concurrency:  # Slurm counts each array's running tasks apart
        command.append(f"--dependency=afterany:{after}")
    return [*command, str(folder / "batch.sh")]


def preview(out: Path, jobs: list[job.Job], options: argparse.Namespace) -> None:
    """As comments, so that the output of --dry-run stays a list of the runs' commands."""
    folder, lines = out / "slurm/ARRAY", []
    for k, part in enumerate(split(jobs, options)):
        lines.append(shlex.join(sbatch(folder, part, options, "PREVIOUS" if k else "")))
    lines += ["where batch.sh is:", batch_script(folder, options)]
    print(textwrap.indent("\n".join(lines), "# "), end="")


def submit(out: Path, jobs: list[job.Job], options: argparse.Namespace) -> None:
    """Each run records its array before sbatch is called, so none is queued without our knowing."""
    previous, done = "", 0
    for part in split(jobs, options):
        folder = out / "slurm" / f"onefile-{uuid.uuid4().hex[:8]}"
        write(folder / "job.py", Path(job.__file__).read_bytes())
        write(folder / "batch.sh", os.fsencode(batch_script(folder, options)))
        write(folder / "jobs.json", json.dumps([each._asdict() for each in part]).encode())
        for task, each in enumerate(part):
            job.record(Path(each.folder), "queued", array=folder.name, task=task)
        try:
            previous = call(*sbatch(folder, part, options, previous)).split()[-1].partition(";")[0]
        except UserError as error:
            rest = f"{done} of {len(jobs)} runs were submitted; the same command submits the rest."
            advice = "Under a limit on queued jobs, lower --array-size."
            raise UserError(f"{error}\n{rest} {advice}") from error
        done += len(part)
        print(f"submitted {len(part)} runs as job {previous}", flush=True)
