import os
from pathlib import Path

import h5py
import imageio.v2 as imageio
import numpy as np
import pytest

import play
from _scripts.shipped import ROOT
from check import Checker
from helpers import TC_IQL, load, python, read_json, script


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run = Checker(ROOT / TC_IQL, folder, env="hopper").train("run", final_eval_episodes=3)
    (folder / "made-up.hdf5").unlink()  # a policy must not need its data
    return run


def test_a_new_process_repeats_the_final_evaluation(run):
    process = python(ROOT / "tools/play.py", run)
    assert process.stdout.strip() == script().describe(read_json(run / "result.json")), process.stderr


def test_a_recording_holds_what_the_policy_did_and_loads(run):
    play.play(script(), play.Options(run, episodes=4, record=Path("new/plain.hdf5")))
    data = load("new/plain.hdf5", "hopper")
    assert len(data.returns) == data.transitions.terminal.sum() == 4
    assert not np.isclose(data.returns[:, None], read_json(run / "result.json")["returns"], atol=1e-4, rtol=0).any()
    play.play(script(), play.Options(run, episodes=8, record=Path("noisy.hdf5"), noise=0.1))
    for name, spread in (("new/plain.hdf5", 0), ("noisy.hdf5", 0.1)):
        with h5py.File(name) as file:
            noise = file["actions"][:] - script().load_policy(run)(file["observations"][:])
        assert noise.std() == pytest.approx(spread, rel=0.15, abs=1e-6)


@pytest.mark.parametrize("name", ["a $(film).mp4", "film.gif"])
def test_video(run, name):
    process = python(ROOT / "tools/play.py", run, "--video", name)
    if "cannot draw" in process.stderr and not os.environ.get("CI"):
        pytest.skip("needs OpenGL")
    assert process.returncode == 0 and not process.stderr, process.stderr
    frames = imageio.mimread(name, memtest=False)
    assert (
        f"{len(frames)} frames" in process.stdout
        and frames[0].std() > 10
        and (frames[0][..., :3] != frames[-1][..., :3]).any()
    )


def test_mistakes(run):
    Path("taken.hdf5").write_text("mine")
    assert "exists" in play.problem(play.Options(run, record=Path("taken.hdf5")))
    assert "not a run folder" in play.problem(play.Options(Path("nowhere")))
    assert ".mp4 or .gif" in play.problem(play.Options(run, video=Path("film.txt")))
    assert "--episodes" in play.problem(play.Options(run, episodes=0))
    assert play.problem(play.Options(run, record=Path("taken.hdf5"), overwrite=True)) is None


def test_the_sample_is_small_and_says_where_it_came_from():
    path = ROOT / "samples/pen.hdf5"
    assert path.stat().st_size <= 1_500_000 and np.mean(load(path, "pen").returns) > 2000
    with h5py.File(path) as file:
        assert "pen-expert-20k.hdf5" in file.attrs["policy"]
