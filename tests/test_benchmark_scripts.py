"""A user's copy of a script, in an empty folder, on each further benchmark."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from _scripts.shipped import ROOT, load_script
from helpers import TC_IQL, read_json

SETS = {
    "antmaze-umaze-v2": "ant/antmaze-umaze-v0.hdf5",
    "ant-medium-v2": "ant/ant_medium-v2.hdf5",
    "maze2d-umaze-v1": "maze2d/maze2d-umaze-regenerated-100k.hdf5",
    "kitchen-complete-v0": "kitchen/mini_kitchen_microwave_kettle_light_slider-v0.hdf5",
    "pointmaze-medium-navigate-singletask-v0": "ogbench/pointmaze-medium-navigate-v0.npz",
}


@pytest.fixture
def copy():
    return load_script(Path(shutil.copy(ROOT / TC_IQL, "mine.py")))


def train(copy, env, dataset):
    settings = dict(steps=2, hidden_dim=8, eval_every=0, final_eval_episodes=1, run_dir=env, device="cpu")
    copy.train(copy.Args(env=env, dataset=str(dataset), **settings))
    return read_json(Path(env, "result.json"))


@pytest.mark.parametrize("env", SETS)
def test_a_copy_trains_and_gives_the_benchmarks_score(copy, data, env):
    if "singletask" in env:
        pytest.importorskip("ogbench")
    result = train(copy, env, data / SETS[env])
    assert np.isfinite(result["score"]) and result["dataset"]["task_version"] >= 1
    assert result["args"]["reward_shift"] == -env.startswith("antmaze")
    if env.startswith(("antmaze", "pointmaze")):
        assert result["score"] == 100 * result["success_rate"]


def test_every_ogbench_transition_reaches_the_buffer(copy, data):
    ogbench = pytest.importorskip("ogbench")
    name = "pointmaze-medium-navigate-singletask-v0"
    _, theirs, _ = ogbench.make_env_and_datasets(name, dataset_path=str(data / SETS[name]))
    ours = copy.load_dataset(copy.Args(env=name, dataset=str(data / SETS[name])), "cpu").transitions
    np.testing.assert_array_equal(ours.next_obs, theirs["next_observations"])
    np.testing.assert_array_equal(ours.reward, theirs["rewards"])
    np.testing.assert_array_equal(ours.terminal, 1 - theirs["masks"])


def test_without_the_package_a_copy_runs_pen_and_hopper_and_says_what_antmaze_needs(copy, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "onefile_rl", None)
    for env, file in (("pen", "pen-human-v1.hdf5"), ("hopper", "hopper_medium-v2.hdf5")):
        assert np.isfinite(train(copy, env, data / "d4rl-excerpts" / file)["score"])
    with pytest.raises(copy.UserError, match=r"^antmaze-umaze-v2 needs onefile_rl.tasks: run `pip install .*$"):
        copy.make_env("antmaze-umaze-v2")
