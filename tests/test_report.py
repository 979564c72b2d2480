"""The report, on made-up run folders and on real ones."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import report
from _report import comparison, plots, results
from _report.checksums import SHA256
from _scripts.shipped import ROOT
from _sweep import job, manifest
from check import Checker
from helpers import python, script


def make_run(name="iql", env="pen", seed=0, score=50.0, sha256="a" * 64, code="c0de", flags=None, curve=(), **extra):
    folder = Path("runs", str(len(list(Path("runs").glob("*")))))
    folder.mkdir(parents=True)
    args = {"env": env, "seed": seed, "steps": 100, "beta": 3.0, "threads": 1} | (flags or {})
    result = {"format": 1, "script": name, "env": env, "seed": seed, "steps": args["steps"], "args": args}
    result |= {"dataset": {"name": env, "sha256": sha256}, "score": score, "success_rate": None, "return_mean": 7.0}
    (folder / "result.json").write_text(json.dumps(result | extra))
    (folder / "config.json").write_text(json.dumps({"identity": {"code": code}, "flags": flags or {}}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": x, "eval/score": y}) + "\n" for x, y in curve))
    return folder


def labels(root="runs"):
    return [(run.method, run.task) for run in results.collect(Path(root))[0]]


def written(baseline=None):
    report.write(Path("runs"), baseline, Path("report"))
    return {path.name: path.read_bytes().decode(errors="ignore") for path in Path("report").iterdir()}


def test_every_format_has_the_figures():
    for name, lead in (("bc", 0), ("my_idea", 3)):
        for env, base in (("pen", 1), ("door", 11)):
            for seed in range(3):
                make_run(name, env, seed, base + 2 * seed + lead, curve=[(50, 0), (100, base)])
    files = written("offline/bc.py")
    row = r"\| bc +\| 13.0 ± 2.0 \[8.0, 18.0\] n=3 +\| 3.0 ± 2.0 \[-2.0, 8.0\] n=3 +\| 8.0 \[5.7, 10.3\]"
    assert re.search(row, files["scores.md"]) and "too few" not in files["scores.md"]
    assert r"my\_idea & \shortstack[r]{16.0 $\pm$ 2.0 \\ \scriptsize {[}11.0, 21.0{]} n=3}" in files["scores.tex"]
    rows = {(r["method"], r["statistic"]): r["value"] for r in csv.DictReader(files["scores.csv"].splitlines())}
    assert float(rows["my_idea", "p_beats bc"]) == pytest.approx(8 / 9)
    assert float(rows["bc", "iqm"]) == pytest.approx((3 + 5 + 11 + 13) / 4)
    assert [source[:22] for source in re.findall('(?:src|href)="(.*?)"', files["index.html"])] == [
        "data:image/png;base64,"
    ] * 3
    assert all(files[f"{name}-1.pdf"].startswith("%PDF") for name in ("curves", "aggregates", "profiles"))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (dict(flags={"threads": 8}), [("iql", "pen")] * 2),
        (dict(flags={"beta": 10.0}), [("iql beta=3", "pen"), ("iql beta=10", "pen")]),
        (dict(flags={"steps": 200}), [("iql steps=100", "pen"), ("iql steps=200", "pen")]),
        (dict(name="bc", flags={"steps": 200}), [("bc steps=200", "pen"), ("iql steps=100", "pen")]),
        (dict(name="bc", flags={"beta": 1.0}), [("bc beta=1", "pen"), ("iql", "pen")]),
        (dict(code="ed17ed"), [("iql@c0de", "pen"), ("iql@ed17ed", "pen")]),
        (dict(sha256="b" * 64), [("iql", "pen sha256 aaaaaaaa"), ("iql", "pen sha256 bbbbbbbb")]),
        (dict(sha256="b" * 64, flags={"fraction": 0.1}), [("iql", "pen"), ("iql", "pen (fraction=0.1)")]),
        (dict(resumed_with_changes=[{"step": 5}]), [("iql", "pen"), ("iql (resumed with changes)", "pen")]),
        (dict(seed=0, flags={"threads": 8}), [("iql threads=1", "pen"), ("iql threads=8", "pen")]),
    ],
)
def test_only_equal_runs_share_a_label(other, expected):
    make_run()
    make_run(**{"seed": 1} | other)
    assert labels() == expected


def test_unequal_settings_that_read_the_same_stay_apart():
    make_run(flags={"note": None})
    make_run(flags={"note": "None"}, seed=1)
    assert labels() == [("iql note=None", "pen"), ("iql note=None #2", "pen")]


def test_a_stray_repeat_with_other_threads_splits_nothing():
    for seed in range(3):
        make_run(seed=seed)
    Path("runs/by-hand").mkdir()
    make_run(flags={"threads": 8}).rename("runs/by-hand/again")
    assert labels() == [("iql", "pen")] * 3


def test_flags_that_no_label_shows_are_stated_and_success_stays_within_its_bounds():
    for seed, rate in enumerate([1, 1, 0.9]):
        make_run(seed=seed, flags={"expectile": 0.95}, score=None, success_rate=rate)
    files = written()
    assert "Given to iql: expectile=0.95." in files["scores.md"] and files["scores.md"].count(", 1.00]") == 2
    assert files["runs.csv"].splitlines()[-1] == "Success rate,iql,pen,2,0.9,2"


def test_a_baseline_is_found_however_its_flags_are_spelt():
    methods = ["iql actor_lr=0.001", "iql actor_lr=0.01", "bc"]
    assert comparison.matches("iql actor-lr=1e-3", methods) == methods[:1]
    assert comparison.matches("iql", methods) == methods[:2]


def test_a_preset_is_one_method_across_tasks_and_a_flag_is_another():
    for env, name, given in (("hopper", "a", {}), ("pen", "b", {}), ("pen", "c", {"expectile": 0.7})):
        Checker(ROOT / "offline/iql.py", Path(), env=env, steps=1, **given).train(f"runs/{name}")
    assert [(method, task.split()[0]) for method, task in labels()] == [
        ("iql expectile=0.7", "pen"),
        ("iql expectile=preset", "hopper"),
        ("iql expectile=preset", "pen"),
    ]
    assert [run.curve()[1][-1] == run.score for run in results.collect(Path("runs"))[0]] == [True] * 3


def test_kinds_of_score_stay_apart_and_returns_are_not_averaged():
    make_run(env="pen")
    make_run(env="D4RL/pen/human-v2")
    make_run(env="pong", flags={"eval_max_frames": 100})
    make_run(env="FetchReach-v4", score=None, success_rate=0.5)
    for env in ("Hopper-v5", "Ant-v5"):
        make_run(env=env, score=None)
    sections = comparison.sections(results.collect(Path("runs"))[0])
    assert [(section.kind, len(section.tasks)) for section in sections] == list(
        zip(results.KINDS, [1, 1, 1, 1, 2], strict=True)
    )
    assert not sections[-1].blocks(None)[0].iqm and "Average" not in written()["scores.md"]


def test_methods_are_compared_only_on_tasks_that_they_share():
    for name, envs in (("a", "xy"), ("b", "xy"), ("c", "xyz"), ("d", "z")):
        for env in envs:
            make_run(name, env)
    (section,) = comparison.sections(results.collect(Path("runs"))[0])
    found = [("".join(block.tasks), "".join(block.methods), block.baseline) for block in section.blocks("a")]
    assert found == [("xy", "abc", "a"), ("xyz", "c", None), ("z", "cd", None)]


def test_a_dataset_with_a_d4rl_name_and_another_checksum_is_unofficial():
    make_run(env="pen-human-v1", sha256=SHA256["pen-human-v1"])
    make_run(env="door-human-v1")
    make_run(env="hopper", dataset={"name": "hopper_medium-v2.hdf5", "sha256": "f" * 64})
    expected = ["door-human-v1 (unofficial)", "hopper (hopper_medium-v2.hdf5, unofficial)", "pen-human-v1"]
    assert [task for _, task in labels()] == expected


def test_the_checksums_are_the_official_ones(data):
    rows = csv.DictReader((data / "d4rl-checksums.tsv").read_text().splitlines(), delimiter="\t")
    official = {row["file"]: row["sha256"] for row in rows}
    assert {name: official[Path(path).name] for name, path in script().D4RL_FILES.items()} == SHA256


def test_runs_that_are_not_counted_are_listed():
    shutil.copytree(make_run(), "runs/copy")
    (make_run(seed=1) / "result.json").write_text('{"format"')
    make_run(seed=2, score=float("nan"))
    entries = [manifest.Entry("iql", "c0de", "pen", "5e77", seed, [], ".") for seed in (3, 4)]
    manifest.add(Path("runs"), entries, {entries[0].frozen: b""})
    job.record(Path("runs", entries[0].name), "failed", reason="exit code 1")
    text = written()["scores.md"]
    assert "1 finished runs; not counted: 2 unreadable, 1 failed, 1 missing, 1 repeated" in text
    assert "missing: iql/pen/seed4-5e77 (not started)" in text and "50.0 [too few seeds] n=1" in text


def test_labels_stay_text():
    make_run("=SUM(1)", flags={"note": r"<script>x</script>|$\foo$ [a](b) 5% _{"}, curve=[(1, 2)])
    make_run("=SUM(1)", flags={"note": ""})
    files = written()
    assert "<script>" not in files["index.html"] and "&lt;script&gt;" in files["index.html"]
    assert r"\<script\>x\</script\>\|\$\\foo\$ [a\](b) 5% \_{" in files["scores.md"]
    assert r"\textbar{}\$\textbackslash{}foo\$ {[}a{]}(b) 5\% \_\{" in files["scores.tex"]
    assert all(row["method"].startswith("'=SUM") for row in csv.DictReader(files["scores.csv"].splitlines()))


def test_a_curve_is_over_the_same_seeds_at_every_point():
    make_run(seed=0, curve=[(10, 0), (20, 10), (40, 30)])
    make_run(seed=1, curve=[(20, 20), (30, 40), (40, 30)])
    make_run(seed=2, curve=[(40, 1000)])  # it was evaluated only at the end
    steps, mean, spread = plots.mean_curve(results.collect(Path("runs"))[0])
    assert (steps.tolist(), mean.tolist()) == ([20, 30, 40], [15, 30, 30])
    np.testing.assert_allclose(spread, np.array([10, 20, 0]) / 2**0.5)


def test_the_command_names_its_mistakes():
    assert "no run folders under absent" in python(ROOT / "tools/report.py", "absent").stderr
    make_run()
    failed = python(ROOT / "tools/report.py", "runs", "--baseline", "cql")
    assert failed.returncode == 1 and "none of the methods with finished runs: iql" in failed.stderr
