"""The benchmarks' bookkeeping. Nothing here asserts how long anything takes."""

import importlib
import re
import sys

import pytest
import torch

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


def test_a_score_is_held_from_the_first_evaluation_after_which_none_is_lower(benchmark):
    program = importlib.import_module("time_to_score")

    def times(*scores):
        seen = [program.Evaluation(10 * k, k, score) for k, score in enumerate(scores, 1)]
        return list(program.summary(seen, 60).values())[:2]

    assert times(50, 70, 55, 60, 80) == ["20", "40"]
    assert times(70, 50) == ["10", "over 20"] and times(50) == ["over 10", "over 10"]
    assert program.published_score() == 60.37


def test_an_updates_operations_are_counted_forward_and_backward(benchmark):
    layer, x = torch.nn.Linear(3, 5), torch.ones(7, 3)
    with importlib.import_module("updates").Operations() as counted:
        layer(x).sum().backward()
    assert counted.total == 2 * (2 * 7 * 3 * 5)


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
