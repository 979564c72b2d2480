"""The report, on made-up run folders and on real ones."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import train
from onefile_rl import runs as package_runs
from onefile_rl.readers.checksums import SHA256
from onefile_rl.tools._report import labels as labelling
from onefile_rl.tools._report import plots, results
from reporting import drawn, figures, in_sweep, make_run, points, table, whole, written


def labels(root="runs"):
    return [(run.method, run.task) for run in results.collect(Path(root))[0]]


def test_every_format_has_the_figures():
    for name, lead in (("bc", 0), ("my_idea", 3)):
        for env, base in (("pen", 1), ("door", 11)):
            for seed in range(3):
                make_run(name, env, seed, base + 2 * seed + lead, curve=[(50, 0)])
    files = whole("--baseline", "offline/bc.py")
    cells = ["13.0 ± 2.0 [8.0, 18.0] n=3", "3.0 ± 2.0 [-2.0, 8.0] n=3", "8.0 [5.7, 10.3]"]
    assert table(files, "n=seeds")[1] == ["bc", *cells] and "too few" not in files["scores.md"]
    cell = r"\shortstack[r]{16.0 {\scriptsize $\pm$ 2.0} \\ \scriptsize {[}11.0, 21.0{]} n=3}"
    assert rf"my\_idea & {cell}" in files["scores.tex"]
    rows = {
        (r["method"], r["statistic"]): r["value"]
        for r in csv.DictReader(files["scores.csv"].splitlines())
    }
    assert float(rows["my_idea", "p_beats bc"]) == pytest.approx(8 / 9)
    assert float(rows["bc", "iqm"]) == pytest.approx((3 + 5 + 11 + 13) / 4)
    assert [source[:22] for source in re.findall('(?:src|href)="(.*?)"', files["index.html"])] == [
        "data:image/png;base64,"
    ] * 3
    assert all(
        files[f"{name}-1.pdf"].startswith("%PDF") for name in ("curves", "aggregates", "profiles")
    )


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (dict(flags={"threads": 8}), [("iql", "pen")] * 2),
        (dict(flags={"stop_after": 5}), [("iql", "pen")] * 2),
        (dict(flags={"beta": 10.0}), [("iql beta=3", "pen"), ("iql beta=10", "pen")]),
        (dict(flags={"steps": 200}), [("iql steps=100", "pen"), ("iql steps=200", "pen")]),
        (
            dict(name="bc", flags={"steps": 200}),
            [("bc steps=200", "pen"), ("iql steps=100", "pen")],
        ),
        (dict(name="bc", flags={"beta": 1.0}), [("bc beta=1", "pen"), ("iql", "pen")]),
        (dict(identity={"code": "ed17ed"}), [("iql@c0de", "pen"), ("iql@ed17ed", "pen")]),
        (dict(sha256="b" * 64), [("iql", "pen sha256 aaaaaaaa"), ("iql", "pen sha256 bbbbbbbb")]),
        (
            dict(sha256="b" * 64, flags={"fraction": 0.1}),
            [("iql", "pen"), ("iql", "pen (fraction=0.1)")],
        ),
        (
            dict(resumed_with_changes=[{"step": 5}]),
            [("iql", "pen"), ("iql (resumed with changes)", "pen")],
        ),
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
    assert (
        "Given to iql: expectile=0.95." in files["scores.md"]
        and files["scores.md"].count(", 1.00]") == 2
    )
    assert files["runs.csv"].splitlines()[-1] == "Success rate,iql,pen,2,0.9,2"


def test_a_baseline_is_found_however_its_flags_are_spelt():
    methods = ["iql actor_lr=0.001", "iql actor_lr=0.01", "bc"]
    assert labelling.matches("iql actor-lr=1e-3", methods) == methods[:1]
    assert labelling.matches("iql", methods) == methods[:2]


def test_a_preset_is_one_method_across_tasks_and_a_flag_is_another():
    for env, value in (("hopper", 0.7), ("pen", 0.8)):
        make_run(env=env, args={"steps": 100, "expectile": value})
    make_run(flags={"expectile": 0.7})
    presets = [("iql expectile=preset", "hopper"), ("iql expectile=preset", "pen")]
    assert labels() == [("iql expectile=0.7", "pen"), *presets]


def test_the_report_knows_every_incidental_flag():
    assert package_runs.flags.INCIDENTAL <= labelling.INCIDENTAL | labelling.PLACING


def test_kinds_of_score_stay_apart_and_returns_are_not_averaged():
    make_run(env="pen")
    make_run(env="D4RL/pen/human-v2")
    make_run(env="scene-play-singletask-v0")
    make_run(env="pong", flags={"eval_max_frames": 100})
    make_run(env="mine:Task-v0")
    make_run(env="FetchReach-v4", score=None, success_rate=0.5)
    for env in ("Hopper-v5", "Ant-v5"):
        make_run(env=env, score=None)
    files = written()
    kinds = [row["kind"] for row in csv.DictReader(files["runs.csv"].splitlines())]
    assert sorted(map(kinds.count, set(kinds))) == [1] * 6 + [2]
    assert len(figures(files, "iqm")) == 6 and not figures(files, "average")


def test_methods_are_compared_only_on_tasks_that_they_share():
    for name, envs in (("a", "xy"), ("b", "xy"), ("c", "xyz"), ("d", "z")):
        for env in envs:
            make_run(name, env)
    files = written("--baseline", "a")
    assert list(figures(files, "p_beats a")) == [("b", "x, y"), ("c", "x, y")]
    assert list(figures(files, "iqm"))[3:] == [("c", "all 3 tasks"), ("c", "z"), ("d", "z")]
    assert "On z there is no comparison, as a has no finished runs" in files["scores.md"]


def test_a_baseline_that_could_be_two_methods_is_refused():
    make_run()
    make_run(flags={"beta": 10.0})
    with pytest.raises(SystemExit, match="could be any of: iql beta=3; iql beta=10"):
        written("--baseline", "iql")


def test_a_dataset_with_a_d4rl_name_and_another_checksum_is_unofficial():
    make_run(env="pen-human-v1", sha256=SHA256["pen-human-v1"])
    make_run(env="door-human-v1")
    make_run(env="hopper", dataset={"name": "hopper_medium-v2.hdf5", "sha256": "f" * 64})
    expected = [
        "door-human-v1 (unofficial)",
        "hopper (hopper_medium-v2.hdf5, unofficial)",
        "pen-human-v1",
    ]
    assert [task for _, task in labels()] == expected


def test_runs_that_are_not_counted_are_listed():
    shutil.copytree(make_run(), "runs/copy")
    (make_run(seed=1) / "result.json").write_text('{"format"')
    make_run(seed=2, score=float("nan"))
    in_sweep(3, failed=True)
    in_sweep(4)
    text = written()["scores.md"]
    assert "1 finished runs; not counted: 2 unreadable, 1 failed, 1 missing, 1 repeated" in text
    assert (
        "missing: iql/pen/seed4-5e77 (not started)" in text and "50.0 [too few seeds] n=1" in text
    )


def test_labels_stay_text():
    make_run("=SUM(1)", flags={"note": r"<script>x</script>|$\foo$ [a](b) 5% _{"}, curve=[(1, 2)])
    make_run("=SUM(1)", flags={"note": ""})
    files = written()
    assert "<script>" not in files["index.html"] and "&lt;script&gt;" in files["index.html"]
    assert r"\<script\>x\</script\>\|\$\\foo\$ [a\](b) 5% \_{" in files["scores.md"]
    assert r"\textbar{}\$\textbackslash{}foo\$ {[}a{]}(b) 5\% \_\{" in files["scores.tex"]
    assert all(
        row["method"].startswith("'=SUM")
        for row in csv.DictReader(files["scores.csv"].splitlines())
    )


def test_a_curve_is_over_the_same_seeds_at_every_point():
    make_run(seed=0, score=30, curve=[(10, 0), (20, 10)], flags={"steps": 40})
    make_run(seed=1, score=30, curve=[(20, 20), (30, 40)], flags={"steps": 40})
    make_run(seed=2, score=1000, flags={"steps": 40})  # it was evaluated only at the end
    steps, mean, spread = plots.mean_curve(
        [r.evaluations for r in results.collect(Path("runs"))[0]]
    )
    assert (steps.tolist(), mean.tolist()) == ([20, 30, 40], [15, 30, 30])
    np.testing.assert_allclose(spread, np.array([10, 20, 0]) / 2**0.5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--baseline cql", "none of the finished methods: iql"),
        ("--tune-on 7", "no finished run has that seed. The seeds are: 0"),
        ("--tune-once", "need --tune-on"),
        ("--tune-on 0 --more-seeds 0", "other than those of --tune-on"),
        ("--score best --last 2", "goes with --score last"),
        ("--name cql CQL", "--name cql is none of the methods and tasks: iql; pen"),
        ("--order cql", "--order cql is none of"),
        ("--plot eval/scor", "Did you mean eval/score"),
        ("--published mine.csv", "neither a file nor one of: BC, "),
    ],
)
def test_the_command_names_its_mistakes(words, message):
    with pytest.raises(SystemExit, match="no run folders under runs"):
        written()
    make_run()
    with pytest.raises(SystemExit, match=re.escape(message)):
        written(*words.split())
    assert not Path("report").exists()


def test_a_run_that_lacks_a_setting_has_its_default():
    make_run(seed=0)
    make_run(
        seed=1,
        args={"steps": 100, "beta": 3.0, "precision": "float32", "init": None, "compile": False},
    )
    make_run(seed=2, flags={"compile": True, "eval_workers": 4, "keep_every": 10})
    make_run(seed=0, flags={"precision": "bfloat16"})
    assert [method for method, _ in labels()] == ["iql"] * 3 + ["iql precision=bfloat16"]


@pytest.mark.parametrize("key", ["init", "pretrained"])
def test_the_path_of_a_starting_run_splits_no_seeds_unless_it_was_varied(key):
    def start_from(parent):
        for env in ("door", "pen"):
            for seed in range(2):
                path = f"runs/{parent}/{env}/seed{seed}-0000000{seed}"
                make_run(
                    env=env, seed=seed, flags={key: path}, identity={f"{key}_weights": path[::-1]}
                )

    start_from("bc")
    assert [method for method, _ in labels()] == ["iql"] * 4
    start_from("cql")
    expected = [f"iql {key}=runs/{parent}/*/seed*" for parent in ("bc", "cql") for _ in range(4)]
    assert [method for method, _ in labels()] == expected


@pytest.mark.parametrize("key", ["init", "pretrained"])
def test_seeds_from_before_and_after_their_starting_run_was_trained_again_stay_apart(key):
    for seed, weights, score in ((0, "aaaaaaaa", 10), (1, "aaaaaaaa", 20), (1, "bbbbbbbb", 90)):
        make_run(seed=seed, score=score, flags={key: "bc"}, identity={f"{key}_weights": weights})
    assert sorted(figures(written()).values()) == [15, 90]
    assert labels()[-1] == (f"iql {key}=given#bbbbbb", "pen")


def test_starting_from_other_parts_of_a_run_is_another_method():
    for seed, parts in enumerate([["actor"], ["actor", "critic"]]):
        make_run(seed=seed, flags={"init": "bc", "init_parts": parts})
    assert [method for method, _ in labels()] == [
        "iql init_parts=actor",
        "iql init_parts=actor critic",
    ]


@pytest.mark.parametrize("recorded", ["identity", "versions"])
@pytest.mark.parametrize(
    ("run", "library", "expected"),
    [
        ({}, "mujoco", {"pen (mujoco 1)": 15, "pen (mujoco 2)": 90}),
        ({}, "torch", {"pen": 40}),
        ({}, "ale-py", {"pen": 40}),
        ({"env": "a:A"}, "ogbench", {"a:A (ogbench 1)": 15, "a:A (ogbench 2)": 90}),
        ({"env": "Pendulum-v1"}, "mujoco", {"Pendulum-v1": 40}),
        ({"flags": {"eval_max_frames": 9}}, "mujoco", {"pen": 40}),
        ({"flags": {"eval_max_frames": 9}}, "ale-py", {"pen (ale-py 1)": 15, "pen (ale-py 2)": 90}),
    ],
)
def test_versions_of_a_simulator_that_the_task_uses_stay_apart(recorded, run, library, expected):
    for seed, (version, score) in enumerate([("1", 10), ("1", 20), ("2", 90)]):
        versions = {library: version} | (
            {"gymnasium": "1"} if seed else {}
        )  # one did not record it
        record = versions if recorded == "versions" else {"simulators": versions}
        make_run(seed=seed, score=score, **run, **{recorded: record})
    assert figures(written()) == {("iql", task): mean for task, mean in expected.items()}


def test_an_edited_environment_is_another_task_and_the_script_is_still_one_method():
    for env, code, seed, score in (("a:A", "1", 0, 10), ("a:A", "2", 1, 90), ("b:B", "3", 0, 5)):
        config = {"method_code": "c0de", "task_code": code}
        make_run(env=env, seed=seed, score=score, identity={"code": code}, config=config)
    means = {"a:A (code 1)": 10, "a:A (code 2)": 90, "b:B": 5}
    assert figures(written()) == {("iql", task): mean for task, mean in means.items()}


OWN_TASK = """
import gymnasium as gym

class Constant(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    def reset(self, seed=None, options=None):
        return self.observation_space.low, {}
    def step(self, action):
        return self.observation_space.low, REWARD, True, False, {}

gym.register("Constant-v0", Constant, max_episode_steps=5)
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_real_runs_from_before_and_after_an_edit_of_the_environment_stay_apart():
    for seed, reward in enumerate(["1.0", "1.0", "25.0"]):
        Path("mine.py").write_text(OWN_TASK.replace("REWARD", reward))
        sys.modules.pop("mine", None)
        train("online/ppo_continuous.py", f"runs/{seed}", env="mine:Constant-v0", seed=seed)
    files = written()
    assert sorted(figures(files).values()) == [1, 25] and "damaged" not in files["scores.md"]


def test_a_warm_start_is_not_pooled_with_a_cold_one():
    make_run(seed=0, args={"steps": 100, "init": None})
    make_run(seed=1, flags={"init": "runs/bc"})
    assert {method for method, _ in labels()} == {"iql init=None", "iql init=given"}


def test_two_versions_of_a_task_stay_apart():
    for seed, identity in enumerate([{}, {"task_version": 1}, {"task_version": 2}]):
        make_run(seed=seed, identity=identity)
    assert [task for _, task in labels()] == ["pen (task version 1)"] * 2 + ["pen (task version 2)"]


def test_regenerated_data_is_marked_and_enters_no_average_with_official_data():
    for env in ("hopper-medium-v2", "walker2d-medium-v2"):
        make_run(env=env, score=10, sha256=SHA256[env])
        make_run(env=env, score=90, dataset={"name": env, "sha256": "b" * 64, "regenerated": True})
    files = written()
    assert table(files, "D4RL normalised score:")[-1] == ["Locomotion: mean", "10.0"]
    assert table(files, "on regenerated data")[1] == ["hopper-medium-v2 (regenerated)", "90.0"]
    rows = csv.DictReader(files["scores.csv"].splitlines())
    assert {float(row["value"]) for row in rows} == {10, 90}


def test_snapshots_and_earlier_results_are_not_runs():
    for seed in range(2):
        folder = make_run(seed=seed, curve=[(100, 99)])
        (folder / "result-1.json").write_text(json.dumps({"score": 99}))
        (folder / "snapshots/step-5").mkdir(parents=True)
        for name in ("config.json", "script.py"):
            shutil.copy(folder / "config.json", folder / "snapshots/step-5" / name)
    (folder / "result.json").unlink()
    (folder / "script.py").touch()
    assert [each.run for each in results.collect(Path("runs"))[1]] == ["1"]
    assert figures(written("--score", "best")) == {("iql", "pen"): 50}


@pytest.mark.parametrize(
    ("words", "score", "title"),
    [
        ("", 20, "D4RL normalised score:"),
        ("--score last", 30, "mean of the last 3 evaluations"),
        ("--score last --last 2", 15, "mean of the last 2 evaluations"),
        ("--last 9", 22.5, "mean of the last 4 evaluations"),
        ("--score best", 60, "best evaluation (chosen with hindsight)"),
    ],
)
def test_each_score_is_worked_out_and_named(words, score, title):
    make_run(score=20, curve=[(25, 0), (50, 60), (75, 10)])
    files = written(*words.split())
    assert figures(files) == {("iql", "pen"): score} and f",{float(score)}," in files["runs.csv"]
    assert all(title in files[name] for name in ("scores.md", "paper.tex", "index.html"))


def test_fine_tuning_gives_offline_to_online_and_regret_and_marks_the_switch():
    for seed, (offline, online, regret) in enumerate([(70, 40, 0.2), (80, 60, 0.4)]):
        ends = dict(offline_steps=60, offline_score=offline, regret=regret, pretrained=None)
        make_run("iql_finetune", seed=seed, score=online, curve=[(60, offline)], **ends)
    make_run("rlpd", score=5, offline_steps=0, offline_score=None, regret=None)
    files = written()
    assert table(files)[1] == ["pen", "**75.0 → 50.0** ± 14.1", "5.0"]
    assert table(files, "Regret") == [["Task", "iql_finetune"], ["pen", "0.30"]]
    assert figures(files, "offline") == {("iql_finetune", "pen"): 75}
    assert r"75.0 $\rightarrow$ 50.0" in files["paper.tex"]
    assert [line.get_xdata()[0] for line in drawn()[0].lines if line.get_linestyle() == "--"] == [
        60
    ]
    assert (
        figures(written("--score", "best"))["iql_finetune", "pen"] == 50
    )  # the best of the online part


def test_any_metric_is_drawn_against_steps_or_time():
    for seed, speed in enumerate([10, 2.5]):
        rows = [
            {"step": step, "episode/return": value + seed}
            for step, value in ((20, 1), (20, 3), (40, 6))
        ]
        make_run(seed=seed, rows=rows, steps_per_second=speed)
    for against, x in (("steps", [20, 40]), ("time", [5 / 60, 10 / 60])):
        axes = drawn("--plot", "return", "--against", against)[1]
        assert points(axes.lines[0]) == [pytest.approx(x), [2.5, 6.5]]
        assert axes.get_ylabel() == "episode/return" and against in axes.get_xlabel().lower()
    assert Path("report/metric-1.png").exists() and "metric-1.png" not in written()


def test_the_rows_of_another_phase_disturb_no_curve():
    rows = [{"step": step, "model/loss": 1 / step} for step in (50, 500)]
    make_run(score=20, curve=[(50, 10)], rows=[*rows, {"step": 50, "train/loss": 3}])
    curves = {axes.get_ylabel(): points(axes.lines[0]) for axes in drawn("--plot", "loss")[:3]}
    assert curves == {
        "D4RL normalised score": [[50, 100], [10, 20]],
        "model/loss": [[50, 500], [1 / 50, 1 / 500]],
        "train/loss": [[50], [3]],
    }
    with pytest.raises(SystemExit, match="iql recorded no speed on pen"):
        drawn("--against", "time")
    make_run(seed=1, steps_per_second=1)
    axes = drawn("--plot", "model/loss", "--against", "time")[1]
    assert axes.get_xlabel() == "Steps" and points(axes.lines[0])[0] == [50, 500]


def test_of_many_methods_a_picture_has_the_baseline_and_the_best():
    for k in range(14):
        make_run(f"m{k}", score=k)
    shown = [line.get_ydata()[-1] for line in drawn("--baseline", "m0")[0].lines]
    assert sorted(shown) == [0, *range(3, 14)]


def test_the_papers_table():
    scores = {
        "hopper-medium-v2": (10, 10.04),
        "pen-human-v1": (96, 100),
        "walker2d-medium-v2": (50, 20),
    }
    for env, pair in scores.items():
        for name, score in zip(("bc", "iql"), pair, strict=True):
            make_run(name, env, 0, score - 1, SHA256[env])
            make_run(name, env, 1, score + 1, SHA256[env])
    make_run("cql", "pen-human-v1", score=3, sha256=SHA256["pen-human-v1"])
    files = written()
    assert table(files) == [
        ["Task", "bc", "cql", "iql"],
        ["hopper-medium-v2", "**10.0** ± 1.4", "-", "**10.0** ± 1.4"],
        ["walker2d-medium-v2", "**50.0** ± 1.4", "-", "20.0 ± 1.4"],
        ["Locomotion: mean", "**30.0**", "-", "15.0"],
        ["pen-human-v1", "96.0 ± 1.4", "3.0", "**100.0** ± 1.4"],
        ["All tasks: mean", "**52.0**", "-", "43.3"],
    ]
    assert r"Locomotion: mean & \textbf{30.0} & -- & 15.0 \\" in files["paper.tex"]
    assert (
        "Bold is the highest" in files["paper.tex"]
        and figures(files, "average")["bc", "Locomotion: mean"] == 30
    )
    assert table(written("--bold-within", 5))[4] == [
        "pen-human-v1",
        "**96.0** ± 1.4",
        "3.0",
        "**100.0** ± 1.4",
    ]


def test_the_users_names_and_order():
    for env in ("door-human-v1", "pen"):
        make_run("bc", env)
        make_run("iql", env)
        make_run("iql", env, flags={"beta": 10.0})
    names = [
        "--name",
        "iql",
        "IQL",
        "--name",
        "iql beta=1e1",
        "<β> & 5%",
        "--name",
        "door-human-v1",
        "Door",
    ]
    files = written(*names, "--order", "iql beta=10", "IQL", "pen", "--baseline", "iql beta=3")
    heading, *rows = table(files)
    assert heading == ["Task", r"\<β\> \& 5%", "IQL beta=3", "bc"]
    assert [row[0] for row in rows[:2]] == ["pen", "Door (unofficial)"]
    assert (
        r"\textless{}$\beta$\textgreater{} \& 5\%" in files["paper.tex"]
        and "<β>" not in files["index.html"]
    )
    assert ("bc", "all 2 tasks") in figures(files, "p_beats IQL beta=3")
    with pytest.raises(SystemExit, match="would call both bc and iql beta=3 X"):
        written("--name", "bc", "X", "--name", "iql beta=3", "X")


def test_a_latex_table_that_is_too_large_for_a_page_is_split_and_loses_nothing():
    for k in range(50):
        make_run(f"m{k % 13}", f"t{k}", score=100 + k)
    text = written()["paper.tex"]
    assert text.count(r"\begin{table}") == 4 and all(
        text.count(f" {100 + k}.0 ") == 1 for k in range(50)
    )
