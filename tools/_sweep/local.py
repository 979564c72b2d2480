"""Carry out a sweep's runs on this machine."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from onefile_rl.messages import UserError

from .._scripts import forked
from . import job

GROWTH = 1e9  # bytes that a run may need beyond its trial's, for the compiler and evaluation
CONTROL_GROUPS = Path("/sys/fs/cgroup")
MOST_THREADS = 8  # by default, since matrices of these sizes give more threads little to do


def count_gpus(device: str) -> int:
    """Sets the device up as a run would, so it raises what a run would."""

    def count() -> int:
        import torch

        from onefile_rl import runs

        runs.set_up(runs.Flags(device=device))
        return torch.cuda.device_count()

    return forked.ask(count, blame="the sweep cannot use a GPU: ")


def find_gpus(devices: set[str], asked: bool) -> list[str]:
    """The cards for runs on these devices. To do without them is a fault if they were `asked`."""
    count = 0
    for device in sorted(devices - {"cpu"}):
        try:
            count = count_gpus("cuda" if device == "auto" else device)
        except UserError as error:
            if asked or device != "auto":
                raise
            if shutil.which("nvidia-smi"):
                print(f"note: {error}", file=sys.stderr)
    return (listed_gpus() or [str(k) for k in range(count)])[:count]


def listed_gpus() -> list[str]:
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    return [name for name in names if name not in ("", "-1")]


class Slots(NamedTuple):
    places: list[str | None]  # a GPU's name, or None for a run on the CPU
    most: int  # runs at a time


def slots(
    workers: int | None, per_gpu: int | None, gpus: list[str], cpu_runs: bool, threads: int = 1
) -> Slots:
    """`gpus` is empty if no run takes one. Runs on the CPU do not wait for a GPU."""
    places: list[str | None] = []
    if gpus:
        count = len(gpus) * per_gpu if per_gpu else workers or len(gpus)
        places += [gpus[k % len(gpus)] for k in range(count)]
    if cpu_runs or not gpus:
        room = min(cores() // threads, int(free_memory() / memory_of_a_run())) - len(places)
        places += [None] * (workers or max(1, room))
    return Slots(places, min(workers or len(places), len(places)))


def group_limits(name: str) -> list[list[int]]:
    """The limits of this name that Docker or Slurm has set, on our control group or above it."""
    limits = []
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for file in (CONTROL_GROUPS / group / name for group in (own, *own.parents)):
            if file.exists() and not (text := file.read_text()).startswith("max"):
                limits.append([int(word) for word in text.split()])
    return limits


def cores() -> int:
    ours = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([ours, *(max(1, quota // period) for quota, period in group_limits("cpu.max"))])


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *(x for (x,) in group_limits("memory.max"))])


def memory_of_a_run() -> float:
    """Judged by the largest of the trials, which were this process's children and read the data."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit + GROWTH


def share_of_cores(runs: int) -> int:
    """Few runs share out half of the cores, which leaves room for a second sweep."""
    return max(1, min(cores() // (2 * runs), MOST_THREADS))


def start(task: job.Job, gpu: str | None) -> subprocess.Popen:
    """In a process group of its own, so that whatever it starts can be stopped with it."""
    variables = dict(os.environ)
    if ":" not in task.device:
        variables["CUDA_VISIBLE_DEVICES"] = gpu or ""
    command = [sys.executable, job.__file__, "local", str(os.getpid()), json.dumps(task._asdict())]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, env=variables, stdin=quiet, start_new_session=True)


def kill_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def run(tasks: list[job.Job], slots: Slots, on_end: Callable[[job.Job], None]) -> bool:
    """Whether it was interrupted. A signal lets runs checkpoint, and a second Ctrl-C kills them."""
    for_cpu = [task for task in tasks if task.device == "cpu"]
    for_gpu = [task for task in tasks if task.device != "cpu"]
    signals: list[int] = []
    busy: dict[int, tuple[job.Job, subprocess.Popen]] = {}
    with contextlib.ExitStack() as stack:
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        for number in (*job.SIGNALS, *hang_up):  # nohup's choice stands
            before = signal.signal(number, lambda got, _: signals.append(got))
            stack.callback(signal.signal, number, before)
        while (busy or for_cpu or for_gpu) and not signals:
            for slot, gpu in enumerate(slots.places):
                if slot in busy and busy[slot][1].poll() is not None:
                    task, process = busy.pop(slot)
                    tidy_up(Path(task.folder), process)
                    on_end(task)
                waiting = for_gpu if gpu else for_cpu
                if waiting and slot not in busy and len(busy) < slots.most:
                    busy[slot] = waiting[0], start(waiting.pop(0), gpu)
            time.sleep(0.05)
        stop([process for _, process in busy.values()], lambda: signal.SIGINT in signals[1:])
    return bool(signals)


def tidy_up(folder: Path, process: subprocess.Popen) -> None:
    kill_group(process)
    has_failed = process.returncode not in (0, job.STOPPED)
    if has_failed and job.read_record(folder).get("state") != "failed":
        with contextlib.suppress(OSError):  # the job has said that its folder is read-only
            job.record(folder, "failed", reason=job.explain(process.returncode))


def stop(processes: list[subprocess.Popen], impatient: Callable[[], bool]) -> None:
    for process in processes:
        process.terminate()
    if processes:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print("\nstopping: the runs are saving (Ctrl-C again kills them)", flush=True)
    while any(process.poll() is None for process in processes) and not impatient():
        time.sleep(0.05)
    for process in processes:
        kill_group(process)
        process.wait()
