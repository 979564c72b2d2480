"""Carry out a sweep's runs on this machine."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from _sweep import job
from _sweep.manifest import Entry

CPU_WORKERS = 4  # by default, since each holds a copy of its dataset
MOST_THREADS = 8  # by default, since matrices of these sizes give more threads little to do
MOST_EVAL_WORKERS = 16  # as in the scripts
COUNT_GPUS = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


def count_gpus() -> int:
    """Those that PyTorch can use. Another process asks, so that this one never opens CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    words = subprocess.run([sys.executable, "-c", COUNT_GPUS], capture_output=True, text=True).stdout.split()
    return int(words[-1]) if words else 0


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    return [str(k) for k in range(count_gpus())]


class Slots(NamedTuple):
    places: list[str | None]  # a GPU's name, or None for a run on the CPU
    most: int  # runs at a time


def slots(workers: int | None, per_gpu: int | None, gpus: list[str], cpu_runs: bool) -> Slots:
    """`gpus` is empty if no run takes one. Runs on the CPU do not wait for a GPU."""
    places: list[str | None] = []
    if gpus:
        count = len(gpus) * per_gpu if per_gpu else workers or len(gpus)
        places += [gpus[k % len(gpus)] for k in range(count)]
    if cpu_runs or not gpus:
        spare_cores = max(1, cores() - len(places))
        places += [None] * (workers or min(spare_cores, CPU_WORKERS))
    return Slots(places, min(workers or len(places), len(places)))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_threads(workers: int) -> int:
    return max(1, min(cores() // workers, MOST_THREADS))


def share_of_eval_workers(workers: int) -> int:
    return max(1, min(cores() // workers, MOST_EVAL_WORKERS))


def start(entry: Entry, task: job.Job, gpu: str | None) -> subprocess.Popen:
    """In a process group of its own, so that whatever it starts can be stopped with it."""
    environment = dict(os.environ)
    device = entry.value_of("--device") or "auto"
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # a script of the first release would open CUDA all the same
    elif gpu is not None and ":" not in device:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    command = [sys.executable, job.__file__, "local", str(os.getpid()), json.dumps(task._asdict())]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)


def signal_group(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def run(tasks: list[tuple[Entry, job.Job]], slots: Slots, on_end: Callable[[Entry], None]) -> bool:
    """Returns whether it was interrupted. The first signal lets runs checkpoint, and a second Ctrl-C kills them."""
    waiting = {gpu: [each for each in reversed(tasks) if each[1].gpu == gpu] for gpu in (False, True)}
    signals: list[int] = []
    busy: dict[int, tuple[Entry, job.Job, subprocess.Popen]] = {}
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: signals.append(got)))
        while (busy or any(waiting.values())) and not signals:
            for slot, gpu in enumerate(slots.places):
                if slot in busy and busy[slot][2].poll() is not None:
                    entry, task, process = busy.pop(slot)
                    tidy_up(task, process)
                    on_end(entry)
                line = waiting[gpu is not None]
                if line and slot not in busy and len(busy) < slots.most:
                    entry, task = line.pop()
                    busy[slot] = entry, task, start(entry, task, gpu)
            time.sleep(0.05)
        stop([process for *_, process in busy.values()], impatient=lambda: signal.SIGINT in signals[1:])
    return bool(signals)


def tidy_up(task: job.Job, process: subprocess.Popen) -> None:
    signal_group(process, signal.SIGKILL)
    if process.returncode not in (0, job.STOPPED) and job.read_record(Path(task.folder)).get("state") != "failed":
        with contextlib.suppress(OSError):  # the job has said that its folder cannot be written to
            job.record(Path(task.folder), "failed", reason=job.explain(process.returncode))


def stop(processes: list[subprocess.Popen], impatient: Callable[[], bool]) -> None:
    for process in processes:
        process.terminate()
    if processes:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print("\nstopping: the runs are saving their checkpoints (Ctrl-C again kills them)", flush=True)
    while any(process.poll() is None for process in processes) and not impatient():
        time.sleep(0.05)
    for process in processes:
        signal_group(process, signal.SIGKILL)
        process.wait()
