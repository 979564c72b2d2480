"""What every task in onefile_rl.tasks promises, whatever its benchmark."""

import importlib.util
import os

import gymnasium as gym
import h5py
import numpy as np
import pytest
from onefile_rl import tasks
from onefile_rl.tasks import catalog

from _scripts.fake_data import write_hdf5
from _sweep.suites import SUITES
from helpers import python

extra = pytest.mark.skipif(not importlib.util.find_spec("ogbench"), reason="needs the ogbench extra")
FILM = """
import sys
from onefile_rl import tasks

for name in sys.argv[1:]:
    env = tasks.make(name, render_mode="rgb_array", width=96, height=96)
    frames = []
    for seed in (0, 1):
        env.reset(seed=seed)
        frames.append(env.render())
    assert frames[0].shape == (96, 96, 3) and (frames[0] != frames[1]).any(), f"{name} does not show its agent"
    env.close()
"""


def play(env, seed, steps=6):
    rng = np.random.default_rng(seed)
    first, _ = env.reset(seed=seed)
    return np.array([first, *(env.step(rng.uniform(-1, 1, env.action_space.shape))[0] for _ in range(steps))])


def test_importing_the_package_loads_no_simulator():
    loaded = python("-c", "import sys; from onefile_rl import tasks; tasks.knows('x'); print(*sys.modules)").stdout
    assert "onefile_rl.tasks" in loaded and not {"mujoco", "ogbench", "torch", "gymnasium"} & set(loaded.split())


def test_names():
    assert all(map(tasks.knows, tasks.NAMES)) and len(catalog.D4RL_FILES) == 21
    others = ("pen-human-v1", "D4RL/pen/human-v2", "Ant-v4", "cube-single-play-v0", "antmaze-umaze-v0")
    assert not any(map(tasks.knows, others))
    with pytest.raises(ValueError, match="Did you mean antmaze-large-play-v2"):
        tasks.make("antmaze-large-play")


@pytest.mark.parametrize("suite", ["ant", "antmaze", "maze2d", "kitchen", "ogbench"])
def test_a_suite_holds_its_own_benchmark(suite):
    assert {catalog.benchmark(name) for name in SUITES[suite].envs} == {suite}


def test_the_files_and_checksums_are_d4rls(data):
    lines = [line.split() for line in (data / "ant/checksums.tsv").read_text().splitlines()[1:]]
    ours = {os.path.basename(catalog.D4RL_FILES[name]): checksum for name, checksum in catalog.SHA256.items()}
    assert ours == {file: checksum for file, _, checksum in lines}


@pytest.mark.parametrize(
    ("name", "obs_dim", "action_dim", "horizon"),
    [
        ("antmaze-umaze-diverse-v2", 29, 8, 700),
        ("antmaze-large-play-v2", 29, 8, 1000),
        ("ant-medium-replay-v2", 111, 8, 1000),
        ("maze2d-medium-dense-v1", 4, 2, 600),
        ("kitchen-mixed-v0", 60, 9, 280),
        pytest.param("antsoccer-arena-stitch-singletask-v0", 42, 8, 1000, marks=extra),
        pytest.param("puzzle-3x3-play-singletask-task1-v0", 55, 5, 500, marks=extra),
    ],
)
def test_a_seed_decides_the_episode_whatever_was_played_before(name, obs_dim, action_dim, horizon):
    env = tasks.make(name)
    assert (env.spec.id, env.spec.max_episode_steps) == (name, horizon)
    assert isinstance(env.observation_space, gym.spaces.Box) and env.action_space.shape == (action_dim,)
    assert env.get_wrapper_attr("task_version") >= 1
    first, other, again = play(env, 1), play(env, 2), play(env, 1)
    assert first.shape == (7, obs_dim) and env.observation_space.shape == (obs_dim,)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_the_cameras_show_the_agent(monkeypatch):
    if not os.environ.get("DISPLAY"):
        monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", "egl"))
    names = ["antmaze-umaze-v2", "maze2d-large-v1"]
    if importlib.util.find_spec("ogbench"):
        names.append("pointmaze-medium-navigate-singletask-v0")
    filmed = python("-c", FILM, *names)
    assert filmed.returncode == 0 and not filmed.stderr, filmed.stderr


def still_ball(**changes):
    arrays = dict(observations=np.tile([1.0, 1, 0, 0], (5, 1)), actions=np.zeros((5, 2)), rewards=np.ones((5, 1)))
    arrays |= dict(terminals=np.zeros(5), timeouts=np.zeros(5)) | changes
    return {key: array for key, array in arrays.items() if array is not None}


def test_a_file_comes_back_as_float32_with_its_checksum(tmp_path):
    write_hdf5(tmp_path / "maze2d-umaze-sparse-v1.hdf5", still_ball(**{"infos/goal": np.zeros((5, 2))}))
    arrays = tasks.make("maze2d-umaze-v1").get_wrapper_attr("get_dataset")(tmp_path)  # a folder that holds the file
    assert set(arrays) == {"observations", "actions", "rewards", "terminals", "timeouts", "metadata/sha256"}
    assert arrays["observations"].dtype == arrays["rewards"].dtype == np.float32 and arrays["rewards"].shape == (5,)
    assert len(arrays["metadata/sha256"]) == 64


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(observations=None), "no array of numbers named 'observations'"),
        (dict(rewards=np.array([b"a"] * 5)), "no array of numbers named 'rewards'"),
        (dict(observations=np.zeros((5, 29))), "29 dimensions where the task needs 4"),
        (dict(timeouts=np.zeros(4)), "'timeouts' has 4 rows"),
        (dict(rewards=np.array([0, 0, np.nan, 0, 0])), "NaN or infinity in row 2"),
        (dict(observations=np.zeros((0, 4))), "no transitions"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, changes, cause):
    path = write_hdf5(tmp_path / "bad.hdf5", still_ball(**changes))
    with pytest.raises(ValueError, match=f"bad.hdf5: .*{cause}"):
        tasks.make("maze2d-umaze-v1").get_wrapper_attr("get_dataset")(str(path))


def test_a_missing_cut_or_foreign_file(tmp_path):
    get_dataset = tasks.make("maze2d-umaze-v1").get_wrapper_attr("get_dataset")
    with pytest.raises(OSError, match="does not exist"):
        get_dataset("absent.hdf5")
    path = write_hdf5(tmp_path / "file", still_ball())
    path.write_bytes(path.read_bytes()[:-100])
    assert h5py.is_hdf5(path)
    with pytest.raises(ValueError, match="truncated"):
        get_dataset(path)
    path.write_text("a,b\n")
    with pytest.raises(ValueError, match="not an HDF5 file"):
        get_dataset(path)
