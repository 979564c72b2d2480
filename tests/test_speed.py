"""The benchmarks' bookkeeping. Nothing here asserts how long anything takes."""

import importlib
import re
import sys

import pytest

from helpers import ROOT, script
from onefile_rl import runs


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")  # as `python benchmarks/speed.py` does
    return importlib.import_module("speed")


def test_each_script_takes_its_workloads_flags(benchmark, tmp_path):
    (tmp_path / "pen.hdf5").touch()
    for name, work in benchmark.WORKLOADS.items():
        if name != "loading":
            flags = [*benchmark.script_flags(work, tmp_path), *benchmark.MODES["eager"]]
            assert runs.flags.parse(script(work.script).Args, flags).log_every == work.log_every


def test_a_script_is_timed_and_a_missing_rival_is_named(benchmark, tmp_path, monkeypatch, capsys):
    tiny = benchmark.WORKLOADS["iql"]._replace(
        log_every=8, flags=("--hidden-dim", "8", "--no-compile")
    )
    monkeypatch.setitem(benchmark.WORKLOADS, "iql", tiny)
    words = ["iql", "--rounds", "2", "--seconds", "0", "--against", "no-such-commit"]
    monkeypatch.setattr(sys, "argv", ["speed.py", *words])
    assert not benchmark.Match("iql", benchmark.parse(), tmp_path).play()
    shown = capsys.readouterr().out
    assert re.search(r"ours +\d+\.\d+ ms a step", shown)
    assert "no-such-commit is left out" in shown
