"""speed.py's side of the timing: a contestant's process, which lives through all of a workload's rounds."""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil

from _speed.environments import Unavailable


def allowed_cores() -> list[int]:
    """Empty where the system cannot pin a process, as on macOS."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


class Process:
    def __init__(self, command: list[Any], folder: Path, environment: dict[str, str], cores: list[int]) -> None:
        """It is pinned from its first instruction, because XLA sizes its thread pools by the cores that it finds."""
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        streams: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors)
        ours = allowed_cores()
        try:
            if cores:
                os.sched_setaffinity(0, cores)  # which the child inherits
            self.process: Any = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, **streams)
        finally:
            if cores:
                os.sched_setaffinity(0, ours)
        self.peak = 0  # bytes, with its compilers
        self.warm = threading.Event()

    def watch_memory(self) -> None:
        """For a thread, until the warm-up ends, during which compilers come and go. A child that has forked
        but is not yet a compiler holds only its parent's pages, which must not count twice."""
        while not self.warm.wait(0.5):  # finding the children reads every process of the machine
            with contextlib.suppress(psutil.Error):
                command = self.process.cmdline()
                children = [child for child in self.process.children(recursive=True) if child.cmdline() != command]
                self.peak = max(self.peak, sum(each.memory_info().rss for each in [self.process, *children]))

    def listen(self) -> dict[str, Any]:
        for line in self.process.stdout:
            if line.startswith(b"reply "):
                figures = json.loads(line.removeprefix(b"reply "))
                self.warm.set()
                self.peak = max(self.peak, figures["peak"])
                return figures
        code = self.process.wait()
        self.errors.seek(0)
        raise Unavailable(f"it ended with code {code}:\n{self.errors.read()[-2000:].decode(errors='replace')}")

    def ask(self, measure: str, seconds: float) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # `listen` says why
            os.write(self.process.stdin.fileno(), f"{measure} {seconds}\n".encode())
        return self.listen()

    def pin(self, cores: list[int]) -> None:
        for thread in self.process.threads() if cores else []:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    def close(self) -> None:
        self.warm.set()
        with contextlib.suppress(psutil.Error):
            for each in [*self.process.children(recursive=True), self.process]:
                each.kill()
        self.process.communicate()
        self.errors.close()
