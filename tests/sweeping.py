"""What the tests of local sweeps and of Slurm share."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import sweep
from _scripts.fake_data import SMALL
from _scripts.shipped import ROOT
from _sweep import manifest
from helpers import flags

COUNTING = ["--scripts", ROOT / "tests/counting_script.py", "--no-check"]
PEN = f"pen={ROOT / 'samples/pen.hdf5'}"
AWKWARD = """a b'c"d $(touch hacked) `touch hacked` ;$HOME %j"""
# A real script, with steps enough to be interrupted in
REAL = ["--scripts", "td3_bc", "--no-check", "--envs", PEN, "--threads", 1]
REAL_FLAGS = flags({key: SMALL[key] for key in ("hidden_dim", "batch_size", "eval_episodes", "final_eval_episodes")})
REAL_FLAGS += ["--steps", 1500, "--eval-every", 300, "--log-every", 100, "--device", "cpu"]


def arguments(words, out):
    return list(map(str, [*words, out] if words[:1] == ("status",) else ["--out", out, *words]))


def start(*words, gpus="", out="sweep"):
    """benchmark.sh itself, in a process of its own."""
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": gpus}
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    command = [ROOT / "benchmark.sh", *arguments(words, out)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


def benchmark(*words, code=0, gpus="", out="sweep"):
    """Its output. The sweep is in this process and draws no pictures, which saves seconds; its runs are real."""
    manifest.fingerprint.cache_clear()
    ended = 0
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=gpus),
        mock.patch("sys.argv", ["benchmark.sh", *arguments(words, out)]),
        mock.patch("_report.plots.render", lambda figure: {"png": b""}),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        try:
            sweep.main()
        except SystemExit as end:
            ended = end.code
        if isinstance(ended, str):
            print(ended)
            ended = 1
    assert ended == code and "Traceback" not in output.getvalue(), output.getvalue()
    return output.getvalue()


def planned(*words):
    """All that happens before a run starts."""
    options = sweep.parse([str(word) for word in words])
    (scratch := Path(f"scratch{len(list(Path().glob('scratch*')))}")).mkdir()
    return sweep.prepare(options, scratch.absolute()).entries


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
