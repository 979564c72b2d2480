"""How the programs here print what they measure: a line on the hardware, and then CSV."""

import csv
import importlib.metadata
import platform
import re
import sys
from pathlib import Path


def hardware(threads: int) -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [re.search(rf"{key}\s*: (.*)", info) for key in ("model name", "cpu family")]
    model = " of family ".join(found[1] for found in names if found) or platform.machine()
    vectors = [flag for flag in ("avx2", "avx512f", "amx_bf16") if flag in info.split()]
    torch = f"torch {importlib.metadata.version('torch')}"
    return ", ".join([model, *vectors, f"threads: {threads}", torch])


class Table:
    """Prints each row as soon as it is known."""

    def __init__(self, machine: str) -> None:
        print(machine, flush=True)
        self.writer = csv.writer(sys.stdout, lineterminator="\n")
        self.has_heading = False

    def add(self, row: dict[str, str]) -> None:
        if not self.has_heading:
            self.writer.writerow(row)
            self.has_heading = True
        self.writer.writerow(row.values())
        sys.stdout.flush()
