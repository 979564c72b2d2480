"""Settings that only change how a policy acts are swept without training again."""

import shutil
from pathlib import Path

import pytest
import torch

from helpers import read_json
from onefile_rl.tools._report import results
from reporting import written
from sweeping import PEN, TINY, benchmark, folders


def sweep(values, *words):
    chosen = ["--scripts", "ifql", "--envs", PEN, "--seeds", 0, "--grid", f"num-samples={values}"]
    flags = [*TINY, "--steps=4", "--eval-every=2", "--eval-episodes=1", "--flow-steps=1"]
    return benchmark(*chosen, *words, "--", *flags, in_forks=True)


def test_one_run_trains_and_each_setting_gets_a_row_of_its_own():
    assert sweep("1,2", "--dry-run").count("ifql.py") == 1 and not Path("sweep").exists()
    sweep("1,2")
    sweep("1,2,3")  # a later one joins
    logs = [(folder / "output.log").read_text() for folder in folders()]
    assert ["(starting)" in log for log in logs] == [True, False, False]
    first, *others = (torch.load(x / "checkpoint.pt")["agent"] for x in folders())
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)

    runs, problems = results.collect(Path("sweep"))
    assert [run.method for run in runs] == [f"ifql num_samples={k}" for k in (1, 2, 3)]
    assert len({run.score for run in runs}) == 3 and not problems
    assert [sorted(run.evaluations) for run in runs] == [[2, 4], [4], [4]]

    with pytest.raises(SystemExit, match="would be unfair"):
        written("--score", "best", root="sweep")

    shared = read_json(folders()[2] / "result.json")["returns"]
    shutil.rmtree("sweep")
    sweep("3")
    assert read_json(folders()[0] / "result.json")["returns"] == shared
