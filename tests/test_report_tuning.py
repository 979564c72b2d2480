"""The tuned row, the sensitivity plots, and the commands for more seeds."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT
from onefile_rl.tools._report import results, tuning
from onefile_rl.tools._sweep import manifest
from reporting import drawn, figures, in_sweep, make_run, points, table, written
from sweeping import AWKWARD

# Seeds 0 and 1 choose, and 2 and 3 are reported. On those, the loser happens to do better.
WORKED = {
    ("door", 1.0): [10, 20, 1, 3],  # 15 on the tuning seeds
    ("door", 3.0): [13, 15, 50, 60],  # 14
    ("pen", 1.0): [30, 30, 80, 90],  # 30
    ("pen", 3.0): [20, 60, 5, 7],  # 40
}


def make_worked():
    for (env, beta), scores in WORKED.items():
        for seed, score in enumerate(scores):
            make_run("idea", env, seed, score, flags={} if beta == 3 else {"beta": beta})
            if beta == 3:
                make_run("bc", env, seed, 10 * seed)


def test_a_worked_case():
    make_worked()
    files = written("--tune-on", 0, 1, "--baseline", "idea")
    expected = {
        ("bc", "door"): 25,
        ("bc", "pen"): 25,
        ("idea tuned", "door"): 2,
        ("idea tuned", "pen"): 6,
    }
    assert figures(files) == expected
    assert figures(files, "p_beats idea tuned") == {("bc", "all 2 tasks"): 1}
    assert table(files, "Settings chosen on seeds 0, 1")[1:] == [
        ["bc", "all", "the defaults", "1"],
        ["idea tuned", "door", "beta=1", "2"],
        ["idea tuned", "pen", "beta=3", "2"],
    ]
    assert (
        "Settings tried: bc 1; idea tuned 2." in files["paper.tex"]
        and "beta=1" in files["paper.tex"]
    )
    assert "idea tuned,idea beta=3,pen,40.0,2,True" in files["tuning.csv"]
    assert {line.split(",")[3] for line in files["runs.csv"].splitlines()[1:]} == {"2", "3"}
    assert "no command for more seeds" in files["scores.md"] and "more-seeds.sh" not in files

    files = written("--tune-on", 0, 1, "--tune-once")  # (15 + 30) / 2 is less than (14 + 40) / 2
    assert figures(files) == expected | {("idea tuned", "door"): 55}
    assert table(files, "Settings chosen")[2] == ["idea tuned", "all", "beta=3", "2"]
    assert "tuning.csv" not in written()


def test_with_equal_settings_the_tuned_row_is_unbiased_and_picking_on_all_seeds_is_not():
    make_run()
    (model,), _ = results.collect(Path("runs"))
    rng, tuned, picked = np.random.default_rng(0), [], []
    for _ in range(1000):
        runs = []
        for (k, seed), score in np.ndenumerate(rng.normal(50, 10, (8, 5))):  # settings × seeds
            runs.append(run := copy.copy(model))
            run.seed, run.score, run.setting = seed, score, f"iql beta={k}"
        tuned.append(np.mean([run.score for run in tuning.Choice(runs, [], [0, 1]).winning[2:]]))
        picked.append(np.mean([run.score for run in tuning.Choice(runs, [], range(5)).winning]))
    error = np.std(tuned) / len(tuned) ** 0.5
    print(f"tuned {np.mean(tuned):.2f} ± {error:.2f}, picked on all seeds {np.mean(picked):.2f}")
    assert abs(np.mean(tuned) - 50) < 3 * error
    assert np.mean(picked) == pytest.approx(
        50 + 1.424 * 10 / 5**0.5, abs=0.3
    )  # the largest of 8 normal draws


def test_returns_are_tuned_once_by_rank_so_that_no_task_outweighs_the_rest():
    for beta, returns in ((1.0, (9000, 1, 1)), (2.0, (1000, 2, 2))):
        for env, value in zip("abc", returns, strict=True):
            make_run(env=env, score=None, return_mean=value, flags={"beta": beta})
    assert table(written("--tune-on", 0, "--tune-once"), "Settings chosen")[1][2] == "beta=2"


def test_the_choice_states_what_was_varied_and_unequal_budgets():
    for beta in (1.0, 2.0):
        make_run(score=beta, flags={"beta": beta, "hidden_dim": 16})
    assert table(written("--tune-on", 0), "Settings chosen")[1][2] == "beta=2"
    make_run("bc", flags={"steps": 200})
    chosen = [row[2] for row in table(written("--tune-on", 0), "Settings chosen")[1:]]
    assert chosen == ["steps=200", "beta=2 steps=100"]


def test_a_setting_that_failed_cannot_win_and_counts_as_tried():
    failures = {1.0: [], 2.0: [1], 4.0: [0, 1]}
    for beta, failing in failures.items():
        for seed in range(2):
            run = dict(failed=True) if seed in failing else dict(score=beta, flags={"beta": beta})
            in_sweep(seed, f"beta{beta}", [f"--beta={beta}"], **run)
    files = written("--tune-on", 0, 1)
    assert table(files, "Settings chosen")[1] == ["iql tuned", "pen", "beta=1", "3 (2 incomplete)"]
    assert "has only the tuning seeds" in files["scores.md"] and not figures(files)


def test_sensitivity_has_a_picture_for_each_swept_setting():
    for beta in (10.0, 3.0):
        for cosine in (True, False):
            for seed in range(2):
                make_run(
                    seed=seed,
                    score=beta + 100 * cosine + 1000 * seed,
                    flags={"beta": beta, "cosine": cosine},
                )
    make_run("bc")
    found = {}
    for axes in drawn("--tune-on", 0)[-2:]:
        values = [label.get_text() for label in axes.get_xticklabels()]
        found[axes.get_xlabel()] = list(zip(values, axes.lines[0].get_ydata(), strict=True))
    assert found == {"beta": [("3", 53), ("10", 60)], "cosine": [("False", 6.5), ("True", 106.5)]}


def test_the_commands_add_seeds_for_the_winners_alone(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    source, out = Path("idea.py"), AWKWARD.replace("%j", "")
    source.write_bytes((ROOT / "tests/counting_script.py").read_bytes())
    words = [
        "--scripts",
        source,
        "--no-check",
        "--envs",
        "a",
        "b",
        "--seeds",
        "0",
        "--grid",
        "beta=1,2",
        "--out",
        out,
    ]
    subprocess.run(
        [ROOT / "benchmark.sh", *words, "--", "--note", AWKWARD], check=True, capture_output=True
    )
    source.write_text("raise SystemExit('only the frozen script will do')")
    before = manifest.load(Path(out))
    assert not figures(written("--tune-on", 0, "--more-seeds", 5, root=out))

    os.mkdir("elsewhere")
    subprocess.run(
        ["bash", "../report/more-seeds.sh", "--workers", "1"], cwd="elsewhere", check=True
    )
    winners = [entry for entry in before if "--beta=2" in entry.flags]
    assert manifest.load(Path(out)) == before + [replace(entry, seed=5) for entry in winners]
    found = figures({"scores.csv": Path("report/scores.csv").read_text()})
    assert found == {("idea tuned", "a"): 7, ("idea tuned", "b"): 7}  # it scores beta + seed
    assert not list(Path().rglob("hacked"))


def test_the_plot_of_a_swept_setting_has_the_baselines_level():
    for beta in (1.0, 3.0):
        make_run("idea", score=beta, flags={"beta": beta})
    for seed in (0, 1):
        make_run("bc", seed=seed, score=40 + 4 * seed)
    (axes,) = [each for each in drawn("--baseline", "bc") if each.get_xlabel() == "beta"]
    assert [points(line)[1] for line in axes.lines] == [[1, 3], [42, 42]]
