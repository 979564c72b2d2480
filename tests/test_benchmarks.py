"""What every task in onefile_rl.tasks promises, whatever its benchmark."""

import importlib.util
import os

import gymnasium as gym
import numpy as np
import pytest

from helpers import python, write_hdf5
from onefile_rl import tasks
from onefile_rl.data import load
from onefile_rl.messages import UserError
from onefile_rl.readers.checksums import D4RL_FILES, SHA256
from onefile_rl.tasks.benchmarks import catalog, physics

extra = pytest.mark.skipif(
    not importlib.util.find_spec("ogbench"), reason="needs the ogbench extra"
)
arm = pytest.mark.skipif(physics.version() > (3, 4), reason="the arm's tasks need MuJoCo 3.4")
FILM = """
import sys
from onefile_rl import tasks

for name in sys.argv[1:]:
    env = tasks.make(name, render_mode="rgb_array", width=96, height=96)
    frames = []
    for seed in (0, 1):
        env.reset(seed=seed)
        frames.append(env.render())
    assert frames[0].shape == (96, 96, 3) and (frames[0] != frames[1]).any(), name
    env.close()
"""


def play(env, seed, steps=6):
    rng = np.random.default_rng(seed)
    first, _ = env.reset(seed=seed)
    return np.array(
        [first, *(env.step(rng.uniform(-1, 1, env.action_space.shape))[0] for _ in range(steps))]
    )


def test_importing_the_package_loads_no_simulator():
    loaded = python("-c", "import sys, onefile_rl.data; print(*sys.modules)").stdout.split()
    assert "onefile_rl.tasks" in loaded and not {"mujoco", "ogbench", "minari"} & set(loaded)


def test_names():
    assert all(map(tasks.is_benchmark, [*tasks.NAMES, "pen", "D4RL/pen/human-v2"]))
    assert len(D4RL_FILES) == 51 and len(set(catalog.OGBENCH_NAMES)) == 47 * 6
    others = ("Ant-v4", "antmaze-umaze-v0", "mujoco/hopper/medium-v0", "ant-farm:Ant-v0")
    assert not any(map(tasks.is_benchmark, others))
    with pytest.raises(UserError, match="Did you mean antmaze-large-play-v2"):
        tasks.make("antmaze-large-play")


def test_preset_names_go_from_the_set_to_its_benchmark():
    assert tasks.preset_names("D4RL/pen/human-v2") == ["pen-human", "pen", "adroit"]
    assert tasks.preset_names("ant-medium-v2") == ["ant-medium", "ant", "locomotion"]
    names = tasks.preset_names("antmaze-large-navigate-singletask-v0")
    assert names[-3:] == ["ogbench-antmaze-large", "ogbench-antmaze", "ogbench"]


def test_the_files_and_checksums_are_d4rls(data):
    tables = [(data / name).read_text() for name in ("d4rl-checksums.tsv", "ant/checksums.tsv")]
    lines = [line.split() for table in tables for line in table.splitlines()[1:]]
    ours = {os.path.basename(D4RL_FILES[name]): checksum for name, checksum in SHA256.items()}
    assert ours == {file: checksum for file, _, checksum in lines}


@pytest.mark.parametrize(
    ("name", "file", "rows", "score"),
    [
        ("antmaze-umaze-v2", "ant/antmaze-umaze-v0.hdf5", 1400, 100),
        ("ant-medium-v2", "ant/ant_medium-v2.hdf5", 1998, 100 * 326.6 / 4205.3),
        ("kitchen-complete-v0", "kitchen", 3680, 25),
    ],
)
def test_a_benchmarks_data_loads_and_its_score_is_its_own(data, name, file, rows, score):
    dataset = load(name, str(data / file))
    assert dataset.source["task_version"] == 1 and dataset.lengths.sum() == rows
    assert tasks.normalized_score(tasks.make_env(name), 1, None) == pytest.approx(score)


@pytest.mark.parametrize(
    ("name", "obs_dim", "action_dim", "horizon"),
    [
        ("antmaze-umaze-diverse-v2", 29, 8, 700),
        ("antmaze-large-play-v2", 29, 8, 1000),
        ("ant-medium-replay-v2", 111, 8, 1000),
        ("maze2d-medium-dense-v1", 4, 2, 600),
        ("kitchen-mixed-v0", 60, 9, 280),
        pytest.param("antsoccer-arena-stitch-singletask-v0", 42, 8, 1000, marks=extra),
        pytest.param("puzzle-3x3-play-singletask-task1-v0", 55, 5, 500, marks=[extra, arm]),
    ],
)
def test_a_seed_decides_the_episode_whatever_was_played_before(name, obs_dim, action_dim, horizon):
    env = tasks.make(name)
    assert (env.spec.id, env.spec.max_episode_steps) == (name, horizon)
    assert isinstance(env.observation_space, gym.spaces.Box) and env.action_space.shape == (
        action_dim,
    )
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
    arrays = dict(
        observations=np.tile([1.0, 1, 0, 0], (5, 1)),
        actions=np.zeros((5, 2)),
        rewards=np.ones((5, 1)),
    )
    arrays |= dict(terminals=np.zeros(5), timeouts=np.zeros(5)) | changes
    return {key: array for key, array in arrays.items() if array is not None}


def test_a_file_comes_back_as_float32_with_its_checksum(tmp_path):
    write_hdf5(
        tmp_path / "maze2d-umaze-sparse-v1.hdf5", still_ball(**{"infos/goal": np.zeros((5, 2))})
    )
    arrays = tasks.make("maze2d-umaze-v1").get_wrapper_attr("get_dataset")(
        tmp_path
    )  # a folder that holds the file
    assert set(arrays) == {
        "observations",
        "actions",
        "rewards",
        "terminals",
        "timeouts",
        "metadata/sha256",
    }
    assert arrays["observations"].dtype == arrays["rewards"].dtype == np.float32 and arrays[
        "rewards"
    ].shape == (5,)
    assert len(arrays["metadata/sha256"]) == 64
