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

from _sweep import job
from _sweep.manifest import Entry

CPU_WORKERS = 4  # by default, since each holds a copy of its dataset
MOST_THREADS = 8  # by default, since matrices of these sizes give more threads little to do


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    import torch

    return [str(k) for k in range(torch.cuda.device_count())]


def slots(workers: int | None, per_gpu: int | None) -> list[str | None]:
    """The GPU of each worker."""
    gpus = visible_gpus()
    if gpus and per_gpu:
        workers = min(workers or len(gpus) * per_gpu, len(gpus) * per_gpu)
    return [gpus[k % len(gpus)] if gpus else None for k in range(workers or len(gpus) or min(cores(), CPU_WORKERS))]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_threads(workers: int) -> int:
    return max(1, min(cores() // workers, MOST_THREADS))


def start(entry: Entry, task: job.Job, gpu: str | None) -> subprocess.Popen:
    """In a process group of its own, so that whatever it starts can be stopped with it."""
    names_a_card = ":" in (entry.value_of("--device") or "")
    environment = os.environ | ({} if gpu is None or names_a_card else {"CUDA_VISIBLE_DEVICES": gpu})
    command = [sys.executable, job.__file__, "local", str(os.getpid()), json.dumps(task._asdict())]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)


def signal_group(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def run(tasks: list[tuple[Entry, job.Job]], gpus: list[str | None], on_end: Callable[[Entry], None]) -> bool:
    """Returns whether it was interrupted. The first signal lets runs checkpoint, and a second Ctrl-C kills them."""
    waiting, signals = tasks[::-1], []
    busy: dict[int, tuple[Entry, job.Job, subprocess.Popen]] = {}
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: signals.append(got)))
        while (waiting or busy) and not signals:
            for slot, gpu in enumerate(gpus):
                if slot in busy and busy[slot][2].poll() is not None:
                    entry, task, process = busy.pop(slot)
                    tidy_up(task, process)
                    on_end(entry)
                if slot not in busy and waiting:
                    entry, task = waiting.pop()
                    busy[slot] = entry, task, start(entry, task, gpu)
            time.sleep(0.05)
        stop([process for *_, process in busy.values()], impatient=lambda: signal.SIGINT in signals[1:])
    return bool(signals)


def tidy_up(task: job.Job, process: subprocess.Popen) -> None:
    signal_group(process, signal.SIGKILL)
    if process.returncode not in (0, job.STOPPED) and job.read_record(Path(task.folder)).get("state") != "failed":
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
