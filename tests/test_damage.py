"""Damaged run folders, oversized settings and diverging runs: carry on, or stop with one line."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

import play
from _scripts.shipped import ROOT
from check import Checker, differences, outcome
from helpers import TC_IQL, finish, launch, script, snapshot

TASK = "toy_tasks:Steer-v0"
FILES = ["config.json", "script.py", "checkpoint.pt", "metrics.jsonl", "events.out.tfevents.*"]
DAMAGES = ["cut", "zeroed", "removed"]


def damage(path, how):
    content = path.read_bytes()
    half = len(content) // 2
    path.unlink()
    if how != "removed":
        path.write_bytes(content[:half] + (bytes(200) + content[half + 200 :] if how == "zeroed" else b""))


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    checker = Checker(ROOT / TC_IQL, tmp_path_factory.mktemp("runs"), env=TASK)

    def interrupt(module):
        advance = module.Run.advance
        module.Run.advance = lambda run, *args: (setattr(run, "stopping", run.step == 20), advance(run, *args))

    with pytest.raises(SystemExit):
        checker.train("stopped", interrupt)
    _ = checker.baseline
    return checker


def damaged_copy(checker, source, name, how):
    run = shutil.copytree(checker.folder / source, Path("run").absolute())
    damage(next(run.glob(name)), how)
    return run


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_an_unfinished_run(checker, name, how):
    run = damaged_copy(checker, "stopped", name, how)
    before = snapshot(run)
    if name == "config.json" or (name == "checkpoint.pt" and how != "removed"):
        with pytest.raises(Exception, match=name) as error:
            checker.train(run)
        assert type(error.value).__name__ == "UserError" and "\n" not in str(error.value)
        assert snapshot(run) == before
    else:
        checker.train(run)
        assert differences(outcome(run), checker.baseline) == ["metrics.jsonl"] * (name == "metrics.jsonl")
        assert checker.output.getvalue().count("metrics.jsonl is damaged") == (name == "metrics.jsonl")


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", [*FILES, "result.json"])
def test_a_finished_run(checker, name, how):
    run = damaged_copy(checker, "baseline", name, how)
    before = snapshot(run)
    if name == "config.json" or (name == "result.json" and how != "removed"):
        with pytest.raises(Exception, match=name) as error:
            checker.train(run)
        assert type(error.value).__name__ == "UserError"
    else:
        checker.train(run)
        assert "final: return" in checker.output.getvalue()
    if (name, how) == ("result.json", "removed"):
        assert differences(outcome(run), checker.baseline) == []
    else:
        assert snapshot(run) == before


@pytest.mark.parametrize("how", ["cut", "zeroed"])
def test_play_names_a_damaged_script(checker, how):
    with pytest.raises(SystemExit, match=r"script\.py is (damaged|cut short)"):
        play.load_runs_script(damaged_copy(checker, "baseline", "script.py", how))


def become_nobody(module):
    """Root may write anywhere, so the run gives that up once it has imported all that it needs."""
    enter = module.Run.__enter__
    module.Run.__enter__ = lambda run: (os.geteuid() or os.seteuid(65534), enter(run))[1]


def test_a_read_only_folder_gets_one_line(checker):
    run = shutil.copytree(checker.folder / "stopped", Path("run"))
    for path in [*run.iterdir(), run]:
        path.chmod(0o555)
    code, output = finish(launch(checker.path, checker.settings | dict(run_dir=run), become_nobody))
    run.chmod(0o755)
    assert code == 1 and output.splitlines()[-1].startswith("error: cannot write to run") and "Traceback" not in output


@pytest.fixture
def cap(monkeypatch):
    """A limit of 8 GB on a cgroup above ours, as Slurm sets it."""
    files = {"/proc/self/cgroup": "0::/slurm/job_7/step_0\n", "/sys/fs/cgroup/slurm/job_7/memory.max": "8000000000\n"}
    files["/sys/fs/cgroup/slurm/job_7/step_0/memory.max"] = "max\n"
    read_text, exists = Path.read_text, Path.exists
    monkeypatch.setattr(Path, "read_text", lambda path, *a, **k: files.get(str(path)) or read_text(path, *a, **k))
    monkeypatch.setattr(Path, "exists", lambda path, **k: str(path) in files or exists(path, **k))
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 20)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (-1, -1))


@pytest.mark.usefixtures("cap")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(hidden_dim=12_000), "there is 8.0; lower --hidden-dim"),
        (dict(batch_size=2_000_000), "there is 8.0; lower .*--batch-size"),
        (dict(critic_layers=10**6), "number of layers"),
        (dict(final_eval_episodes=10**9), "--final-eval-episodes must be in"),
        (dict(threads=10**6), "--threads must be in"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_loaded(settings, message):
    with pytest.raises(script().UserError, match=message):
        script().set_up(script().Args(device="cpu", **settings))


@pytest.mark.usefixtures("cap")
def test_large_sizes_that_people_use_are_allowed():
    assert script().set_up(script().Args(device="cpu", hidden_dim=2048, critic_layers=8, batch_size=8192)).type == "cpu"


def test_a_run_that_blows_up_is_a_failure(tmp_path):
    checker = Checker(ROOT / "offline/td3_bc.py", tmp_path, env="Pendulum-v1", hidden_dim=256, log_every=1000)
    with pytest.raises(Exception, match="NaN or infinite"):
        checker.train("run", critic_lr=1e4, steps=300, eval_every=0)
    assert not (tmp_path / "run/result.json").exists()


def test_an_infinite_weight_is_refused_and_an_infinite_bound_is_not():
    agent = torch.nn.Linear(2, 2)
    agent.best = torch.tensor(-torch.inf)
    script().State(agent).save(Path("run"), {"step": 1})
    agent.bias.data[0] = torch.inf
    with pytest.raises(script().UserError, match="bias is NaN or infinite at step 2"):
        script().State(agent).save(Path("run"), {"step": 2})
    assert torch.load("run/checkpoint.pt")["step"] == 1
