"""benchmark.sh on one machine."""

import os
import re
import shlex
import shutil
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from helpers import ROOT, SCRIPTS, differences, edited, outcome, read_json, script
from onefile_rl.tools._scripts import forked
from onefile_rl.tools._sweep import local, status
from onefile_rl.tools._sweep.options import SUITES
from sweeping import AWKWARD, COUNTING, PEN, TINY, benchmark, events, folders, planned, start, until

TEXT = (ROOT / "tests/counting_script.py").read_text()
ON_CPU = TEXT.replace("    steps: int", '    device: str = "cpu"\n    steps: int')


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def once_started(count, action):
    """Runs wait for this, which comes from another thread."""

    def wait():
        try:
            until(lambda: len(events("start")) >= count, seconds=90)
            action()
        finally:
            Path("hold").unlink()

    Path("hold").touch()
    threading.Thread(target=wait).start()


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(local, "count_gpus", lambda device: len(local.listed_gpus()))


def test_a_failure_stops_nothing_else_and_is_all_that_runs_again(monkeypatch):
    monkeypatch.setattr("onefile_rl.tools._report.plots.render", lambda figure: {"png": b""})
    words = [*COUNTING, "--envs", "a", "--workers", 2, "--", "--failing-seed", 1]
    output = benchmark(*words, code=1, reporting=True)
    assert "1 of 3 runs did not finish" in output and "| error: the loss is <NaN>" in output
    assert "device: cpu for 3 runs" in output and output.count("[cpu]") == 3
    assert "3 runs: 2 finished, 0 running, 1 failed, 0 pending" in benchmark("status")
    assert "the loss is &lt;NaN&gt;" in Path("sweep/report/index.html").read_text()

    Path("repaired").touch()
    benchmark(*words)
    assert [event["seed"] for event in events("start")[3:]] == [1]


def test_a_failure_is_named_by_its_flags_and_can_be_forgotten():
    words = [*COUNTING, "--envs", "a", "--seeds", 0, 1, "--grid", "failing-seed=0,1"]
    assert "--failing-seed=1 (exit code 1)" in benchmark(*words, code=1)
    status.forget(["sweep", "--failing-seed=1"])
    assert "3 runs: 2 finished, 0 running, 1 failed" in benchmark("status")
    assert "the loss is" in next(Path("sweep/.forgotten").rglob("output.log")).read_text()


def test_paths_and_values_stay_text(tmp_path):
    Path(AWKWARD).mkdir()
    idea, data, out = (Path(AWKWARD, name) for name in ("my idea.py", "x=y.hdf5", "out"))
    idea.write_text(TEXT)
    data.touch()
    words = ["--scripts", idea, "--no-check", "--envs", f"../a={data}", "--seeds", 0]
    words += ["--grid", "note", AWKWARD + ",z"]
    printed = benchmark(*words, "--dry-run", out=out).splitlines()[-1]
    assert f"--note={AWKWARD},z" in shlex.split(printed) and not out.exists()
    benchmark(*words, out=out)
    (event,) = events("end")
    assert (event["note"], event["dataset"]) == (AWKWARD + ",z", str(tmp_path / data))
    assert Path(event["run_dir"]).parent.parent == tmp_path / out / "my idea"
    assert not Path("hacked").exists() and "compile-cache" not in str(event["cache"])


def test_runs_are_spread_over_the_gpus_and_ctrl_c_leaves_no_orphans(cards):
    once_started(4, lambda: (os.kill(os.getpid(), signal.SIGINT), until(lambda: stopped)))
    stopped = []
    output = benchmark(*COUNTING, "--envs", "a", "b", "--per-gpu", 2, gpus="3,5", code=75)
    stopped.append(True)
    assert "the same command carries on" in output and "device: cuda for 6 runs" in output
    assert sorted(event["gpu"] for event in events("start")) == ["3", "3", "5", "5"]
    assert {event["device"] for event in events("start")} == {"cuda"}  # never auto's fallback
    assert all(gone(event[who]) for event in events("start") for who in ("pid", "job"))
    assert "0 running, 0 failed, 6 pending" in benchmark("status")
    until(lambda: not Path("hold").exists())


@pytest.mark.parametrize(
    ("gpus", "workers", "per_gpu", "expected"),
    [
        ("", 2, None, [None, None]),
        ("01", None, None, "01"),
        ("01", 3, None, "010"),
        ("4", 8, 2, "44"),
    ],
)
def test_workers_get_their_gpus(gpus, workers, per_gpu, expected):
    assert local.slots(workers, per_gpu, list(gpus), False) == (list(expected), len(expected))


@pytest.mark.parametrize(
    ("threads", "limits", "expected"),
    [
        (1, {}, 64),
        (4, {}, 16),
        (1, {"cpu.max": "max 100000", "memory.max": "21000000000"}, 10),
        (1, {"cpu.max": "600000 100000", "memory.max": "max"}, 6),
        (1, {"memory.max": "1000"}, 1),
    ],
)
def test_a_large_machine_is_filled_as_cores_and_memory_allow(
    threads, limits, expected, monkeypatch
):
    for name, text in limits.items():
        Path(name).write_text(text)
    monkeypatch.setattr(local, "CONTROL_GROUPS", Path.cwd())
    monkeypatch.setattr(local.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(local.psutil, "virtual_memory", lambda: SimpleNamespace(available=500e9))
    monkeypatch.setattr(local, "memory_of_a_run", lambda: 2e9)
    assert local.slots(None, None, [], True, threads).most == expected


def test_runs_for_the_cpu_go_beside_those_on_the_gpu(cards, monkeypatch):
    monkeypatch.setattr(local, "cores", lambda: 12)
    Path("online.py").write_text(ON_CPU)
    seen = []
    once_started(3, lambda: seen.extend(events("start")))
    words = [*COUNTING, "--scripts", "online.py", "--envs", "a", "--seeds", 0, 1]
    output = benchmark(*words, gpus="7")
    assert sorted(event["gpu"] for event in seen) == ["", "", "7"]
    assert output.count("[cpu]") == output.count("[cuda]") == 2


@pytest.mark.parametrize(
    ("words", "gpus"), [(["--per-gpu", 1], ""), (["--", "--device", "cuda"], ""), ([], "99")]
)
def test_a_sweep_that_was_asked_for_gpus_fails_without_them(words, gpus):
    output = benchmark(*COUNTING, "--envs", "a", *words, gpus=gpus, code=1)
    assert "cannot use a GPU" in output and not Path("sweep").exists()


def test_gpus_are_not_reserved_for_runs_that_would_leave_them_idle():
    Path("online.py").write_text(ON_CPU)
    words = ["--envs", "a", "--seeds", 0, "--slurm", "--dry-run", "--sbatch=--gres=gpu:1"]
    assert "add -- --device cuda" in benchmark("--scripts", "online.py", *words, code=1)
    assert " --device=cuda " in benchmark(*COUNTING, *words)


def test_a_sweep_leaves_room_for_another_and_its_threads_do_not_spin(monkeypatch, tmp_path):
    monkeypatch.setattr(local, "cores", lambda: 16)
    for name in ("OMP_WAIT_POLICY", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert "4 at a time" in benchmark(*COUNTING, "--envs", "a", "b", "c", "d", "--seeds", 0)
    for event in events("end"):
        assert (event["threads"], event["omp"], event["eval_workers"]) == (2, "2", 2)
        assert (event["waits"], event["cache"]) == ("PASSIVE", f"{tmp_path}/sweep/.compile-cache")


def test_a_runs_own_threads_and_eval_workers_stand():
    words = [*COUNTING, "--seeds", 0, "--dry-run", "--envs"]
    assert "--eval-workers" not in benchmark(*words, "mine:Robot-v0")
    printed = benchmark(*words, "a", "--", "--eval-workers", 9, "--threads=7")
    assert re.findall(r"--(?:threads|eval-workers)\S*", printed) == [
        "--threads=7",
        "--eval-workers=9",
    ]


def test_two_sweeps_at_once_run_nothing_twice():
    words = [*COUNTING, "--envs", "a", "--workers", 2]
    Path("hold").touch()
    other = start(*words)
    until(lambda: len(events("start")) == 2)
    assert "0 finished, 2 running, 0 failed, 1 pending" in benchmark("status")
    once_started(3, lambda: None)
    benchmark(*words)
    assert other.communicate() and other.returncode == 0
    assert sorted(event["seed"] for event in events("start")) == [0, 1, 2]


def test_the_runs_of_a_killed_sweep_stop_by_themselves():
    Path("hold").touch()
    process = start(*COUNTING, "--envs", "a", "--seeds", 0)
    (event,) = until(lambda: events("start"))
    process.kill()
    process.communicate()
    until(lambda: gone(event["pid"]) and gone(event["job"]))
    assert "0 running, 0 failed, 1 pending" in benchmark("status")


def test_a_run_that_keeps_stopping_is_restarted_only_so_often():
    words = [*COUNTING, "--envs", "a", "--seeds", 0, "--max-requeues", 2, "--", "--always-stop"]
    assert "after 2 requeues" in benchmark(*words, code=1) and len(events("start")) == 3


def test_a_stopped_run_ends_as_the_printed_command_does():
    words = ["--suite", "smoke", "--scripts", "bc", "--seeds", 4]
    flags = ["--", *TINY, "--steps=8"]
    _, path, *printed = shlex.split(benchmark(*words, "--dry-run", *flags).splitlines()[-1])
    assert forked.run_script(Path(path), printed, {}).code == 0
    benchmark(*words, *flags, "--stop-after=5", out="stopped", in_forks=True, code=1)
    benchmark(out="stopped", in_forks=True)
    (stopped,), (whole,) = folders("stopped"), Path("sweep").glob("bc/pen/*")
    assert stopped.name == whole.name and not differences(outcome(stopped), outcome(whole))
    assert read_json(whole / "result.json")["seed"] == 4


def test_a_grid_covers_any_kind_of_flag():
    words = [*COUNTING, "--envs", "a", "--seeds", 0, "--grid"]
    assert [entry.flags for entry in planned(*words, "beta=-1,2", "cosine=true,False")] == [
        [f"--beta={beta}", cosine] for beta in (-1, 2) for cosine in ("--cosine", "--no-cosine")
    ]
    entries = planned(*words, "shards=1 2,3", "--grid", "compile", "true", "false")
    assert len(entries) == 4 and entries[1].flags == ["--shards", "1", "2", "--no-compile"]


def test_a_flag_goes_to_the_scripts_that_have_it(capsys):
    words = ["--scripts", "iql", "bc", "ppo_continuous", "--envs", PEN, "--seeds", 0]
    entries = planned(*words, "--grid", "beta=1,2", "--", "--no-cosine", "--hidden-dim", 8)
    assert [(entry.script, [word[:9] for word in entry.flags]) for entry in entries] == [
        ("iql", ["--no-cosi", "--hidden-", "8", "--beta=1", "--dataset"]),
        ("iql", ["--no-cosi", "--hidden-", "8", "--beta=2", "--dataset"]),
        ("bc", ["--hidden-", "8", "--dataset"]),
        ("ppo_continuous", ["--hidden-", "8"]),
    ]
    assert "--beta is left out for bc.py, ppo_continuous.py" in capsys.readouterr().out


IQL = ["--scripts", "iql", "--envs", PEN]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scripts", "iqll", "--envs", PEN], "Did you mean iql"),
        (["--scripts", "iql"], "give both --scripts and --envs"),
        ([*IQL, "--steps", 5], "own flags go after `--`"),
        ([*IQL, "--time", 5], "--time needs --slurm"),
        ([*IQL, "--slurm", "--time", "3"], "--time 3 is 180 s.*60 s early; give at least 240 s"),
        ([*IQL, "--slurm", "--time", "2:30"], "--time 2:30 is 150 s"),
        ([*IQL, "--slurm", "--time", "0:10:00", "--grace", 540], "is 600 s.*at least 660 s"),
        ([*IQL, "--slurm", "--time", "0-0:3"], "--time 0-0:3 is 180 s"),
        ([*IQL, "--baseline", "bc"], "none of the sweep's scripts"),
        ([*IQL, "--", "--expectil", 1], "Did you mean --expectile"),
        ([*IQL, "--scripts", "bc", "--grid", "alpha=1,2"], "no script has the flag --alpha"),
        ([*IQL, "--grid", "expectile=0.5,2"], r"--expectile must be in \(0, 1\)"),
        ([*IQL, "--grid", "beta"], "needs a flag and its values"),
        ([*IQL, "--", "--steps", "many"], "iql.py refuses its flags"),
        ([*IQL, "--", "--seed", 1], "use --seeds"),
        ([*IQL, "--", "--device", "gpu"], "--device must be"),
        (["--scripts", "iql", "--envs", "pen=absent.hdf5"], "does not exist"),
        ([*IQL, PEN.replace("pen", "Pendulum-v1", 1)], "iql cannot start on Pendulum-v1"),
        (["--scripts", "iql", "--envs", "pen-humn-v1"], "Did you mean pen-human-v1"),
        (["--scripts", "ppo_continuous", "--envs", PEN], "no script has the flag --dataset"),
        (["--scripts", "cql_atari", "--envs", "pong-mixed-v0"], "dqn_atari.py"),
        (["--scripts", ROOT / "goal_conditioned/her_actor.py", "--envs", "a"], "a shipped script"),
    ],
)
def test_mistakes_are_found_before_anything_is_queued(words, message):
    assert re.search(message, benchmark("--no-check", *words, code=1))
    assert not Path("sweep").exists() and not Path("runs").exists()


def test_a_users_script_is_checked_with_the_sweeps_data_and_flags():
    noise = "target = np.random.default_rng().random() * (args.beta == 7) + batch.reward"
    idea = edited(
        Path(), ("target = batch.reward", noise), ("import sys", "import sys, numpy as np")
    )
    shutil.copy(ROOT / "samples/pen.hdf5", "mine.hdf5")
    words = ["--scripts", idea, "--envs", "pen=mine.hdf5", "--", "--beta=7", "--steps=9999999"]
    output = benchmark(*words, code=1)
    assert re.search(r"checking \S+ --beta=7 --dataset=\S+mine.hdf5\n", output)
    assert "add --no-check:\nFAIL  one seed" in output and not Path("sweep").exists()


def test_every_script_is_in_a_suite_whose_tasks_exist():
    paths = {Path(name).stem: name for name in SCRIPTS}
    assert {name for suite in SUITES.values() for name in suite["scripts"]} == set(paths)
    makers = {env: suite["scripts"][0] for suite in SUITES.values() for env in suite["envs"]}
    for env, name in makers.items():
        script(paths[name]).make_env(env.partition("=")[0]).close()
