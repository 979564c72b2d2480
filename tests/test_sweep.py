"""benchmark.sh on one machine."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import sweep
from _report import results
from _scripts.fake_data import transitions, write_hdf5
from _scripts.shipped import INCIDENTAL, ROOT, SCRIPTS
from _sweep import local, manifest, status
from _sweep.suites import SUITES
from check import differences, outcome
from helpers import edited, read_json, script
from sweeping import AWKWARD, COUNTING, PEN, REAL, REAL_FLAGS, benchmark, events, folders, planned, start, until


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failure_stops_nothing_else_and_is_all_that_runs_again():
    words = [*COUNTING, "--envs", "a", "b", "--workers", 2, "--", "--failing-seed", 1]
    output = benchmark(*words, code=1)
    assert "2 of 6 runs did not finish" in output and "| error: the loss is <NaN>" in output
    assert len(events("start")) == 6 and len(events("end")) == 4
    status = benchmark("status")
    assert "6 runs: 4 finished, 0 running, 2 failed, 0 pending" in status and status.count("the loss is <NaN>") == 2
    assert "the loss is &lt;NaN&gt;" in Path("sweep/report/index.html").read_text()

    Path("repaired").touch()
    assert "6 finished runs." in benchmark(*words)
    assert [event["seed"] for event in events("start")[6:]] == [1, 1]


def test_seeds_and_new_versions_join_a_sweep():
    original = shutil.copy(ROOT / "tests/counting_script.py", "idea.py")
    words, text = ["--scripts", original, "--no-check", "--envs", "a"], Path(original).read_text()
    benchmark(*words, "--seeds", 0)
    Path(original).write_text(text + "# only a comment\n")
    assert "seed=0" not in benchmark(*words, "--seeds", 0, 1, "--dry-run", "--", "--beta=1", "--device", "cpu")

    Path(original).write_text(text.replace("args.beta + args.seed", "100"))
    assert "joins as a new version" in benchmark(*words, "--seeds", 0)
    Path(original).unlink()
    output = benchmark("--seeds", 0, 1)  # of both versions, from their frozen copies
    assert len(events("start")) == 4 and output.count("idea@") >= 2
    assert "1.5 ± 0.7" in output and "100.0 ± 0.0" in output


def test_a_failure_is_named_by_its_flags_and_can_be_forgotten():
    words = [*COUNTING, "--envs", "a", "--seeds", 0, 1, "--grid", "failing-seed=0,1"]
    assert benchmark(*words, code=1).count("--failing-seed=1 (exit code 1)") == 2  # as it ends, and in the report
    status.forget(["sweep", "--failing-seed=1"])
    assert "3 runs: 2 finished, 0 running, 1 failed" in benchmark("status")
    assert [problem.run.split()[1] for problem in results.collect(Path("sweep"))[1]] == ["--failing-seed=0"]
    assert "the loss is" in next(Path("sweep/.forgotten").rglob("output.log")).read_text()


def test_paths_and_values_stay_text(tmp_path):
    (tmp_path / AWKWARD).mkdir()
    idea, data = shutil.copy(ROOT / "tests/counting_script.py", f"{AWKWARD}/my idea.py"), Path(AWKWARD, "x=y.hdf5")
    data.touch()
    words = ["--scripts", idea, "--no-check", "--envs", f"../a={data}", "--seeds", 0, "--grid", "note", AWKWARD + ",z"]
    printed = benchmark(*words, "--dry-run", out=f"{AWKWARD}/out").splitlines()[-1]
    assert f"--note={AWKWARD},z" in shlex.split(printed) and not Path(AWKWARD, "out").exists()
    benchmark(*words, out=f"{AWKWARD}/out")
    (event,) = events("end")
    assert (event["note"], event["dataset"]) == (AWKWARD + ",z", str(tmp_path / data))
    assert Path(event["run_dir"]).resolve().parent.parent == tmp_path / AWKWARD / "out/my idea"
    assert not list(tmp_path.rglob("hacked"))


def test_runs_are_spread_over_the_gpus_and_ctrl_c_leaves_no_orphans():
    Path("hold").touch()
    process = start(*COUNTING, "--envs", "a", "b", "--per-gpu", 2, gpus="3,5")
    until(lambda: len(events("start")) == 4)
    assert sorted(event["gpu"] for event in events("start")) == ["3", "3", "5", "5"]
    assert {event["threads"] for event in events("start")} == {local.share_of_threads(4)}
    status = benchmark("status")
    assert "0 finished, 4 running, 0 failed, 2 pending" in status and status.count("| step 0") == 4
    os.killpg(process.pid, signal.SIGINT)
    assert "the same command carries on" in process.communicate()[0] and process.returncode == 75
    assert all(gone(event[who]) for event in events("start") for who in ("pid", "job"))
    assert len(events("start")) == 4 and "0 running, 0 failed, 6 pending" in benchmark("status")


@pytest.mark.parametrize(
    ("gpus", "workers", "per_gpu", "expected"),
    [("", 2, 3, [None, None]), ("0,1", None, None, "01"), ("0,1", 3, None, "010"), ("4", 8, 2, "44")],
)
def test_workers_get_their_gpus(monkeypatch, gpus, workers, per_gpu, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    slots = local.slots(workers, per_gpu, local.visible_gpus(), cpu_runs=False)
    assert slots == (list(expected), len(expected))


def test_runs_on_the_cpu_go_side_by_side_and_beside_those_on_the_gpu(monkeypatch):
    monkeypatch.setattr(local, "cores", lambda: 12)
    text = (ROOT / "tests/counting_script.py").read_text()
    Path("online.py").write_text(text.replace("SCRIPT =", 'FAMILY = "online"\nSCRIPT ='))
    Path("hold").touch()
    started = []

    def let_go():
        with contextlib.suppress(AssertionError):
            until(lambda: len(events("start")) >= 3, seconds=60)
        started.extend(events("start"))
        Path("hold").unlink()

    threading.Thread(target=let_go).start()
    assert "5 at a time" in benchmark(*COUNTING, "--scripts", "online.py", "--envs", "a", "--seeds", 0, 1, gpus="7")
    assert sorted(Path(event["run_dir"]).parts[-3] for event in started) == ["counting_script", "online", "online"]
    assert {event["eval_workers"] for event in events("start")} == {3}

    assert "4 at a time" in benchmark(*COUNTING, "--envs", "b", "--seeds", 0, "--", "--device", "cpu", gpus="7")
    assert events("start")[-1]["gpu"] == ""
    assert local.slots(2, None, ["7"], cpu_runs=True).most == 2


def test_eval_workers_are_left_alone_where_they_are_not_the_sweeps_to_set():
    text = (ROOT / "tests/counting_script.py").read_text()
    Path("released.py").write_text(text.replace("    eval_workers: int | None = None\n", ""))
    words = ["--seeds", 0, "--dry-run"]
    assert "--eval-workers" not in benchmark("--scripts", "released.py", "--envs", "a", *words)
    assert "--eval-workers" not in benchmark(*COUNTING, "--envs", "mine:Robot-v0", *words)
    assert benchmark(*COUNTING, "--envs", "a", *words, "--", "--eval-workers", 9).count("--eval-workers") == 1


@pytest.mark.parametrize(("chosen", "out"), [(None, "sweep"), ("mine", "sweep"), (None, "two words")])
def test_the_runs_share_one_compilation_cache(monkeypatch, tmp_path, chosen, out):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", chosen or "")
    if not chosen:
        monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    benchmark(*COUNTING, "--envs", "a", "--seeds", 0, 1, out=out)
    expected = None if " " in out else chosen or str(tmp_path / "sweep/.compile-cache")
    assert [event["cache"] for event in events("start")] == [expected] * 2


def test_the_sweeps_own_process_sees_no_gpu():
    text = (ROOT / "tests/counting_script.py").read_text()
    spy = 'with open("seen", "a") as seen:\n    seen.write(repr(os.environ["CUDA_VISIBLE_DEVICES"]))\n'
    Path("spy.py").write_text(text.replace("SCRIPT =", f"{spy}SCRIPT ="))
    benchmark("--scripts", "spy.py", "--no-check", "--envs", "a", "--seeds", 0, gpus="7")
    assert re.fullmatch("('')+'7'", Path("seen").read_text())  # the last is the run


def test_a_path_may_name_the_seed():
    benchmark(*COUNTING, "--envs", "a", "--seeds", 0, 1, out="first")
    pattern = str(folders("first")[0]).replace("seed0", "seed{seed}")
    words = [*COUNTING, "--envs", "a", "--seeds", 1]
    benchmark(*words, "--", "--init", pattern)
    benchmark("--seeds", 0)
    assert [event["init"] for event in events("start")[2:]] == list(map(str, folders("first")[::-1]))
    for more in ([*words, 2, "--", "--init", pattern], ["--seeds", 2]):
        assert f"--init {pattern.format(seed=2)} is not a run folder" in benchmark(*more, code=1)
    assert len(folders()) == 2


def test_threads_are_shared_out(monkeypatch):
    monkeypatch.setattr(local, "cores", lambda: 12)
    assert [local.share_of_threads(workers) for workers in (1, 2, 5, 20)] == [8, 6, 2, 1]


def test_two_sweeps_at_once_run_nothing_twice():
    Path("hold").touch()
    processes = [start(*COUNTING, "--envs", "a", "--workers", 2) for _ in range(2)]
    for process in processes:
        until(lambda process=process: "at a time" in process.stdout.readline())
    Path("hold").unlink()
    assert all("3 finished runs" in process.communicate()[0] and process.returncode == 0 for process in processes)
    assert sorted(event["seed"] for event in events("start")) == [0, 1, 2]


def test_a_run_that_keeps_stopping_is_restarted_only_so_often():
    output = benchmark(*COUNTING, "--envs", "a", "--seeds", 0, "--max-requeues", 2, "--", "--always-stop", code=1)
    assert len(events("start")) == 3 and "after 2 requeues" in output


def test_a_sweep_killed_midway_loses_and_repeats_nothing():
    words = [*REAL, "--seeds", 0, 1, "--workers", 1, "--", *REAL_FLAGS]
    benchmark(*words, out="undisturbed")

    process = start(*words)
    first, second = until(folders)
    until((first / "checkpoint.pt").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()  # the sweep alone: its run notices, and stops by itself
    process.communicate()
    until(lambda: all(gone(child.pid) for child in children))

    process = start(*words)
    until((second / "checkpoint.pt").exists)
    finished = (first / "result.json").stat().st_mtime_ns
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        each.kill()  # everything at once, as a power cut would
    process.communicate()
    assert "1 finished, 0 running, 0 failed, 1 pending" in benchmark("status")

    benchmark(*words)
    assert (first / "result.json").stat().st_mtime_ns == finished
    for folder, undisturbed in zip(folders(), folders("undisturbed"), strict=True):
        log = (folder / "output.log").read_text()
        assert log.count("(starting)") == log.count("resuming at step") == 1
        assert not differences(outcome(folder), outcome(undisturbed))


def test_a_grid_covers_any_kind_of_flag():
    entries = planned(*COUNTING, "--envs", "a", "--seeds", 0, "--grid", "beta=-1,2", "cosine=true,False")
    assert [entry.flags for entry in entries] == [
        [f"--beta={beta}", cosine] for beta in (-1, 2) for cosine in ("--cosine", "--no-cosine")
    ]
    entries = planned(*COUNTING, "--envs", "a", "--seeds", 0, "--grid", "shards=1 2,3", "--grid", "threads", 1, 2)
    assert len({entry.name for entry in entries}) == 4 and entries[1].flags == ["--shards", "1", "2", "--threads=2"]
    assert entries[1].as_job(Path(), threads=7, max_requeues=0).threads == 2


def test_a_grid_covers_compiling():
    entries = planned("--scripts", "tc_iql_adroit", "--envs", PEN, "--dry-run", "--grid", "compile=true,false")
    assert [entry.flags[0] for entry in entries[:2]] == ["--compile", "--no-compile"] and len(entries) == 6


def test_a_value_that_overrides_a_preset_is_another_setting():
    words = ["--scripts", "tc_iql_adroit", "--envs", "antmaze-umaze-v2", "--dry-run", "--seeds", 0, "--"]
    plain, usual, count, fixed = (
        planned(*words, *flags)[0].setting
        for flags in ([], ["--beta", 3], ["--final-eval-episodes", 100], ["--polyak", 0.005])
    )
    assert plain == fixed and len({plain, usual, count}) == 3


def test_a_dataset_counts_by_its_content():
    entries = []
    for path, content in (("one", "x"), ("moved", "x"), ("one", "changed")):
        Path(path).write_text(content)
        manifest.fingerprint.cache_clear()
        entries += planned(*COUNTING, "--envs", f"a={path}", "--seeds", 0)
    assert entries[0].name == entries[1].name != entries[2].name
    manifest.add(Path("sweep"), [entries[0], entries[2]], {entries[0].frozen: COUNTING[1].read_bytes()})
    assert sweep.carry_on(sweep.parse(["--out", "sweep"])).entries == [entries[2]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scripts", "iqll", "--envs", PEN], "Did you mean iql"),
        (["--scripts", "iql"], "give both --scripts and --envs"),
        (["--scripts", "iql", "--envs", PEN, "--steps", 5], "own flags go after `--`"),
        (["--scripts", "iql", "--envs", PEN, "--time", 5], "--time needs --slurm"),
        (["--scripts", "iql", "--envs", PEN, "--slurm", "--time", "2:00"], "--time 2:00 is 120 s"),
        (["--scripts", "iql", "--envs", PEN, "--", "--expectil", 1], "Did you mean --expectile"),
        (["--scripts", "iql", "bc", "--envs", PEN, "--grid", "beta=1,2"], "bc.py has no flag --beta"),
        (["--scripts", "iql", "--envs", PEN, "--grid", "expectile=0.5,2"], r"--expectile must be in \(0, 1\)"),
        (["--scripts", "iql", "--envs", PEN, "--grid", "beta"], "needs a flag and its values"),
        (["--scripts", "iql", "--envs", PEN, "--", "--steps", "many"], "iql.py refuses its flags"),
        (["--scripts", "iql", "--envs", PEN, "--", "--seed", 1], "use --seeds"),
        (["--scripts", "iql", "--envs", PEN, "--", "--device", "cuda:99"], "not available"),
        (["--scripts", "iql", "--envs", "pen=absent.hdf5"], "does not exist"),
        (["--scripts", "iql", "--envs", PEN.replace("pen", "door", 1)], "dimensions"),
        (["--scripts", "iql", "--envs", "pen-humn-v1"], "Did you mean pen-human-v1"),
        (["--scripts", "iql", "--envs", "pen-human-v1"], "cannot download"),
        (["--scripts", "ppo_continuous", "--envs", PEN], "a script that trains on data"),
        (["--scripts", "ppo_continuous", "--envs", "Hopper-v5", "--", "--steps", 5], "less than a rollout"),
        (["--scripts", "cql_atari", "--envs", "pong-mixed-v0"], "record_atari.py"),
        (["--scripts", ROOT / "goal_conditioned/her_actor.py", "--envs", "a"], "a copy of a shipped training script"),
    ],
)
def test_mistakes_are_found_before_anything_is_queued(words, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(manifest.UserError, match=message):
        planned("--no-check", *words)
    assert not Path("runs").exists()


def test_a_users_script_is_checked_on_their_own_task_and_may_be_slow(capsys):
    Path("mine.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Mine-v0', 'gymnasium.envs.classic_control:PendulumEnv', max_episode_steps=5)\n"
    )
    write_hdf5(Path("mine.hdf5"), transitions(gym.make("Pendulum-v1")))
    counter = "        self.updates.add_(1)\n        self.count = getattr(self, 'count', 0) + 1\n"
    idea = edited(Path(), ("        self.updates.add_(1)\n", counter))
    assert len(planned("--scripts", idea, "--envs", "mine:Mine-v0=mine.hdf5", "--", "--no-cuda-graph")) == 3
    assert re.search(r"(?m)^slow .*count", capsys.readouterr().out)


def test_a_script_that_fails_the_check_is_not_queued(monkeypatch):
    failed = subprocess.CompletedProcess([], 1, "FAIL  one seed gives one result\n", "")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failed)
    assert "add --no-check:\nFAIL  one seed" in benchmark(*COUNTING[:2], "--envs", "a", code=1)
    assert not Path("sweep").exists()


def test_a_script_that_does_not_look_in_the_working_folder_still_finds_a_task_there():
    Path("my_robot.py").touch()
    text = (ROOT / "tests/counting_script.py").read_text()
    Path("released.py").write_text(text.replace("    folder = Run", "    __import__('my_robot')\n    folder = Run"))
    benchmark("--scripts", "released.py", "--no-check", "--envs", "my_robot:Robot-v0", "--seeds", 0)
    assert len(events("end")) == 1


def test_a_dataset_is_fetched_once(monkeypatch):
    fetched = []

    def serve(url, timeout):
        fetched.append(url)
        response = (ROOT / "samples/pen.hdf5").open("rb")
        response.length = None
        return response

    monkeypatch.setattr("urllib.request.urlopen", serve)
    assert len(planned("--no-check", "--scripts", "iql", "bc", "--envs", "pen-human-v1")) == 6
    assert len(fetched) == 1 and Path(os.environ["D4RL_DATASET_DIR"], "pen-human-v1.hdf5").exists()


def test_every_script_is_in_a_suite_whose_tasks_exist():
    entries = [entry for name in SUITES for entry in planned("--suite", name, "--dry-run", "--seeds", 0)]
    paths = {Path(name).stem: name for name in SCRIPTS}
    assert {entry.script for entry in entries} == set(paths)
    for env, name in {entry.env: entry.script for entry in entries}.items():
        script(paths[name]).make_env(env).close()
    assert script().UNHASHED >= INCIDENTAL  # or a run would refuse the folder that the sweep gives it


def test_a_printed_command_runs():
    words = ["--suite", "smoke", "--scripts", "bc", "--seeds", 4, "--threads", 1, "--dry-run", "--", "--steps", 3]
    subprocess.run(benchmark(*words).splitlines()[-1], shell=True, check=True, capture_output=True)
    (result,) = map(read_json, Path("sweep").rglob("result.json"))
    assert (result["seed"], result["steps"], len(result["returns"])) == (4, 3, 5)
