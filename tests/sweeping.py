"""What the tests of local sweeps and of Slurm share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from _scripts.fake_data import SMALL
from _scripts.shipped import ROOT
from _sweep import manifest
from helpers import flags

COUNTING = ["--scripts", ROOT / "tests/counting_script.py", "--no-check"]
AWKWARD = """a b'c"d $(touch hacked) `touch hacked` ;$HOME %j"""
# A real script, with steps enough to be interrupted in
REAL = ["--scripts", "td3_bc", "--no-check", "--envs", f"pen={ROOT / 'samples/pen.hdf5'}", "--threads", 1]
REAL_FLAGS = flags({key: SMALL[key] for key in ("hidden_dim", "batch_size", "eval_episodes", "final_eval_episodes")})
REAL_FLAGS += ["--steps", 1500, "--eval-every", 300, "--log-every", 100, "--device", "cpu"]


def start(*words, gpus="", out="sweep"):
    command = [ROOT / "benchmark.sh", *([*words, out] if words[:1] == ("status",) else ["--out", out, *words])]
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": gpus}
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **streams)


def benchmark(*words, code=0, **options):
    process = start(*words, **options)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == code and "Traceback" not in output, output
    return output


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def events(kind):
    lines = Path("events").read_text().splitlines() if Path("events").exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def folders(out="sweep"):
    return [Path(out, entry.name) for entry in manifest.load(Path(out))]
