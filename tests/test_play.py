"""tools/play.py, apart from --export."""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import imageio.v2 as imageio
import numpy as np
import pytest

from helpers import ROOT, edited, python, read_json, script, train
from onefile_rl import data, runs
from onefile_rl.tools.play import Options, play

PPO = "online/ppo_continuous.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with contextlib.chdir(folder):
        train(env="hopper", final_eval_episodes=3, steps=4, eval_every=0)
    (folder / "made-up.hdf5").unlink()  # a policy must not need its data
    return folder / "run"


def test_it_repeats_the_final_evaluation(run, capsys):
    play(Options(run))
    assert capsys.readouterr().out.strip() == runs.evaluation.describe(
        read_json(run / "result.json")
    )


def test_a_recording_holds_what_the_policy_did_and_loads(run):
    play(Options(run, episodes=4, record=Path("new/plain.hdf5")))
    dataset = data.load("hopper", "new/plain.hdf5")
    assert len(dataset.returns) == dataset.columns["terminal"].sum() == 4
    evaluated = read_json(run / "result.json")["returns"]
    assert not np.isclose(dataset.returns[:, None], evaluated, atol=1e-4, rtol=0).any()
    play(Options(run, episodes=8, record=Path("noisy.hdf5"), noise=0.1))
    for name, spread in (("new/plain.hdf5", 0), ("noisy.hdf5", 0.1)):
        with h5py.File(name) as file:
            noise = file["actions"][:] - script().load_policy(run)(file["observations"][:])
        assert noise.std() == pytest.approx(spread, rel=0.15, abs=1e-6)


@pytest.mark.parametrize("env", ["toy_tasks:Matrix-v0", "toy_tasks:Point-v0"])
def test_an_on_policy_run_records_data_for_the_offline_scripts(env):
    play(Options(train(PPO, env=env, steps=64), episodes=3, record=Path("played.hdf5"), noise=0.1))
    assert len(data.load(env, "played.hdf5").returns) == 3


@pytest.mark.parametrize("name", ["a $(film).mp4", "film.gif"])
def test_video(run, name):
    process = python(ROOT / "tools/play.py", run, "--video", name)
    if "cannot draw" in process.stderr and not os.environ.get("CI"):
        pytest.skip("needs OpenGL")
    assert process.returncode == 0 and not process.stderr, process.stderr
    frames = imageio.mimread(name, memtest=False)
    assert f"{len(frames)} frames" in process.stdout and frames[0].std() > 10
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()


TASK = """
import pathlib, gymnasium, online_tasks
reward = float(pathlib.Path(__file__).with_name("reward.txt").read_text())
gymnasium.register("Paid-v0", online_tasks.Clock, kwargs=dict(reward=reward))
"""


@pytest.mark.parametrize("helper", ["", "BONUS = 500"])
def test_a_run_plays_with_its_own_modules(helper, capsys, monkeypatch):
    """Its helper is gone or edited. Its task is unchanged, and reads a file beside it."""
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    Path("paid.py").write_text(TASK)
    Path("reward.txt").write_text("2")
    Path("bonus.py").write_text("BONUS = 100")
    sys.path.insert(0, os.getcwd())
    imports = ("import math\n", "import math\nimport bonus\n")
    idea = edited(Path(), imports, ("total = 0.0", "total = bonus.BONUS"), name=PPO)
    folder = train(idea, env="paid:Paid-v0", steps=64)
    del sys.modules["bonus"], sys.modules["paid"], gym.registry["Paid-v0"]
    Path("bonus.py").write_text(helper) if helper else Path("bonus.py").unlink()
    capsys.readouterr()
    play(Options(folder))
    assert capsys.readouterr().out == "return 108.00 over 1 episodes\n"
    del gym.registry["Paid-v0"]


def test_a_first_release_run_plays_unless_its_script_was_edited(capsys):
    shutil.unpack_archive(ROOT / "tests/release/24db3d4.tar.xz", "release")
    (folder,) = Path("release/finished/runs/ppo_continuous").glob("*/*")
    play(Options(folder))
    shown = float(re.search(r"return (\S+)", capsys.readouterr().out)[1])
    assert shown == pytest.approx(read_json(folder / "result.json")["return_mean"], abs=0.02)
    path = folder / "script.py"
    path.write_text(path.read_text().replace("nn.Tanh()", "nn.ReLU()"))
    with pytest.raises(runs.UserError, match=r"first release.*own load_policy.*repeat its edits"):
        play(Options(folder))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(record=Path("taken.hdf5")), "exists"),
        (dict(run=Path("nowhere")), "not a run folder"),
        (dict(video=Path("film.txt")), ".mp4 or .gif"),
        (dict(export=Path("policy.pt")), ".onnx or .pt2"),
        (dict(episodes=0), "--episodes"),
        (dict(noise=0.1), "goes with --record"),
        (dict(set=("bata=1",)), "Did you mean beta"),
    ],
)
def test_mistakes(run, options, message):
    Path("taken.hdf5").write_text("mine")
    with pytest.raises(runs.UserError, match=message):
        play(Options(**dict(run=run) | options))


def test_a_damaged_script_is_named(run):
    shutil.copytree(run, "run")
    Path("run/script.py").write_text("def (")
    with pytest.raises(runs.UserError, match=r"cannot import run/script\.py: SyntaxError"):
        play(Options(Path("run")))


def test_the_sample_is_small_and_says_where_it_came_from():
    path = ROOT / "samples/pen.hdf5"
    assert path.stat().st_size <= 1_500_000 and np.mean(data.load("pen", str(path)).returns) > 2000
    with h5py.File(path) as file:
        assert "pen-expert-20k.hdf5" in file.attrs["policy"]
