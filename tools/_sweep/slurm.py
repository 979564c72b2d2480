"""Submit a sweep's runs to Slurm as job arrays, and ask after them."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path

from _sweep import job, manifest
from _sweep.manifest import Queue, UserError

DEFAULT_ARRAY_LIMIT = 1001


def call(*command: str) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"there is no {command[0]} here; use --slurm on a cluster's login node")
    # SQUEUE_PARTITION and its like would hide jobs from us, and new jobs would inherit the restarts of one we are in
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SLURM_RESTART_COUNT"))
    }
    process = subprocess.run(command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL)
    if process.returncode:
        raise UserError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout


def queue(out: Path) -> Queue | None:
    """The sweep's array tasks that Slurm still has. None on a machine without Slurm."""
    if not shutil.which("squeue"):
        return None
    if not (names := manifest.arrays(out)):
        return {}
    lines = call("squeue", "--all", "--noheader", "--array", f"--name={','.join(names)}", "--format=%j %K %T %i")
    return {(name, int(task)): f"{state}, job {id}" for name, task, state, id in map(str.split, lines.splitlines())}


def array_limit() -> int:
    config = call("scontrol", "show", "config")
    limit = min(
        map(int, re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)), default=DEFAULT_ARRAY_LIMIT
    )
    if not limit:
        raise UserError("this cluster has job arrays turned off (MaxArraySize is 0)")
    return limit


def check_time(limit: str | None, grace: int) -> None:
    """Slurm reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, and may send its warning a minute early."""
    if limit and re.fullmatch(r"\d+(:\d+){0,2}", limit):
        parts = [int(part) for part in limit.split(":")]
        seconds = sum(part * unit for part, unit in zip(parts, (3600, 60, 1)[len(parts) < 3 :], strict=False))
        if 0 < seconds <= grace:
            raise UserError(f"--time {limit} is {seconds} s, and --grace stops a run {grace} s before that; change one")


def split(jobs: list[job.Job], options: argparse.Namespace) -> list[list[job.Job]]:
    try:
        limit = array_limit()
    except UserError:
        if not options.dry_run:
            raise
        limit = DEFAULT_ARRAY_LIMIT
    size = min(limit, options.array_size or limit)
    return [jobs[first : first + size] for first in range(0, len(jobs), size)]


def batch_script(folder: Path, options: argparse.Namespace) -> str:
    """Only the set-up lines are shell code. The runs' own words travel as JSON, which no shell reads."""
    start = shlex.join([options.python, str(folder / "job.py"), "slurm", str(folder / "jobs.json")])
    lines = ["#!/bin/bash", "set -e"]
    lines.append(f"trap 'export {job.WARNED}=1' USR1")  # or the time limit's warning would kill a slow set-up
    lines += [f"cd {shlex.quote(os.getcwd())}", *options.setup, f"exec {start}"]
    return "\n".join(lines) + "\n"


def sbatch(folder: Path, jobs: list[job.Job], options: argparse.Namespace, after: str | None) -> list[str]:
    resources = {"partition": options.partition, "time": options.time, "mem": options.mem}
    resources |= {"gres": options.gpus and f"gpu:{options.gpus}", "cpus-per-task": max(each.threads for each in jobs)}
    command = ["sbatch", *(f"--{key}={value}" for key, value in resources.items() if value not in (None, "gpu:0"))]
    command += [word for extra in options.sbatch for word in shlex.split(extra)]
    # The last of two equal options wins, and the sweep depends on these
    command += ["--parsable", f"--job-name={folder.name}", "--requeue", f"--signal=B:USR1@{options.grace}"]
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write its logs under {folder.parents[1]}; choose an --out without a backslash")
    command += [f"--output={str(folder).replace('%', '%%')}/%a.log", "--open-mode=append"]
    command.append(f"--array=0-{len(jobs) - 1}" + (f"%{options.concurrency}" if options.concurrency else ""))
    if after and options.concurrency:  # Slurm counts each array's running tasks apart
        command.append(f"--dependency=afterany:{after}")
    return [*command, str(folder / "batch.sh")]


def preview(out: Path, jobs: list[job.Job], options: argparse.Namespace) -> None:
    """As comments, so that the output of --dry-run stays a list of the runs' commands."""
    folder, lines = out / "slurm/ARRAY", []
    for k, part in enumerate(split(jobs, options)):
        lines.append(shlex.join(sbatch(folder, part, options, "PREVIOUS" if k else None)))
    for line in "\n".join([*lines, "where batch.sh is:", batch_script(folder, options)]).splitlines():
        print(f"# {line}")


def submit(out: Path, jobs: list[job.Job], options: argparse.Namespace) -> None:
    """Each run records its array's name before sbatch is called, so none is ever in the queue without our knowing."""
    previous, done = None, 0
    for part in split(jobs, options):
        folder = out / "slurm" / f"onefile-{uuid.uuid4().hex[:8]}"
        job.write(folder / "job.py", Path(job.__file__).read_bytes())
        job.write(folder / "batch.sh", os.fsencode(batch_script(folder, options)))
        job.write(folder / "jobs.json", json.dumps([each._asdict() for each in part], indent=1).encode())
        for task, each in enumerate(part):
            job.record(Path(each.folder), "queued", array=folder.name, task=task)
        try:
            previous = call(*sbatch(folder, part, options, previous)).split()[-1].partition(";")[0]
        except UserError as error:
            rest = f"{done} of {len(jobs)} runs were submitted; the same command submits the rest"
            raise UserError(f"{error}\n{rest}. Under a limit on queued jobs, lower --array-size.") from error
        done += len(part)
        print(f"submitted {len(part)} runs as job {previous}", flush=True)
    if jobs and not (options.gpus or options.sbatch):
        print("no GPU was asked for; --gpus 1 would")
