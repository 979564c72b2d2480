"""OGBench's single tasks, against the `ogbench` package itself."""

import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest

from helpers import transitions, write_hdf5
from onefile_rl import tasks
from onefile_rl.data import load
from onefile_rl.messages import UserError
from onefile_rl.tasks.benchmarks import catalog, physics

ogbench = pytest.importorskip("ogbench")
arm = pytest.mark.skipif(physics.version() > (3, 4), reason="the arm's tasks need MuJoCo 3.4")
POINT = "pointmaze-medium-navigate-singletask-task2-v0"
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered by casting", "ignore:::glfw")


@pytest.mark.parametrize(
    ("name", "file", "successes"),
    [
        (POINT, "pointmaze-medium-navigate-v0.npz", True),
        pytest.param("cube-single-play-singletask-v0", "cube-single-play-v0.npz", True, marks=arm),
        pytest.param("scene-play-singletask-task1-v0", "scene-play-v0.npz", False, marks=arm),
    ],
)
def test_transitions_rewards_and_masks_are_ogbenchs(data, capsys, name, file, successes):
    _, theirs, _ = ogbench.make_env_and_datasets(name, dataset_path=str(data / "ogbench" / file))
    env = tasks.make(name)
    ours = env.get_wrapper_attr("get_dataset")(data / "ogbench")
    for key in ("observations", "actions", "next_observations", "rewards"):
        assert ours[key].dtype == np.float32 and np.array_equal(ours[key], theirs[key])
    assert np.array_equal(1 - ours["terminals"], theirs["masks"])
    assert np.array_equal(ours["episode_terminals"], theirs["terminals"])
    assert ours["terminals"].any() or not successes
    assert env.get_wrapper_attr("scored_by_success") and not env.has_wrapper_attr("ref_max_score")
    assert not capsys.readouterr().out


def test_every_name_is_one_of_ogbenchs():
    for name in catalog.OGBENCH_NAMES:
        dataset, _, task = name.partition("-singletask")
        assert f"{dataset.rpartition('-')[0]}-singletask{task}" in gym.registry


def steer(env):
    """OGBench's own oracle for the point."""
    maze = env.unwrapped
    subgoal, _ = maze.get_oracle_subgoal(maze.get_xy(), maze.cur_goal_xy)
    offset = subgoal - maze.get_xy()
    return offset / np.linalg.norm(offset)


def test_the_last_step_says_whether_the_episode_succeeded():
    env = tasks.make(POINT)
    env.reset(seed=0)
    rewards, over = [], False
    while not over:
        _, reward, terminated, truncated, info = env.step(steer(env))
        assert info["success"] == terminated and info["dataset_reward"] == reward
        rewards.append(reward)
        over = terminated or truncated
    assert terminated and rewards[-1] == 0 and set(rewards[:-1]) == {-1}


def test_teleports_follow_the_seed_and_leave_numpys_generator_alone():
    env = tasks.make("pointmaze-teleport-navigate-singletask-v0")
    entrance = np.array(env.unwrapped._teleport_info["teleport_in_xys"][0], float)

    def exits(seed):
        env.reset(seed=seed)
        found = []
        for _ in range(12):
            env.unwrapped.set_xy(entrance)
            env.step(np.zeros(2))
            found.append(tuple(env.unwrapped.get_xy()))
        return found

    np.random.seed(0)
    first, other = exits(1), exits(2)
    assert np.random.random() == np.random.RandomState(0).random()
    assert first == exits(1) != other and len(set(first)) == 3


def test_the_arms_tasks_are_refused_on_a_later_mujoco(monkeypatch):
    monkeypatch.setattr("mujoco.__version__", "4.2.0")
    with pytest.raises(UserError, match=r"pip install 'mujoco>=3\.4,<3\.5'"):
        tasks.make("cube-single-play-singletask-v0")


@arm
def test_a_manipulation_goal_follows_the_seed():
    first, second = (tasks.make("cube-single-play-singletask-v0").reset(seed=3) for _ in range(2))
    assert np.array_equal(first[0], second[0]) and np.array_equal(
        first[1]["goal"], second[1]["goal"]
    )


def test_a_maze_leaves_no_file_open():
    before = psutil.Process().open_files()
    tasks.make(POINT).close()
    assert len(psutil.Process().open_files()) == len(before)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(qpos=None), "named 'qpos'"),
        (dict(observations=np.zeros((4, 29))), "'observations' has 29 dimensions"),
        (dict(actions=np.full((4, 2), np.nan)), "NaN or infinity"),
        (dict(terminals=np.array([0, 1, 0, 0])), "each episode's last row"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(changes, cause):
    arrays = {key: np.zeros((4, 2)) for key in ("observations", "actions", "qpos")} | {
        "terminals": [0, 0, 0, 1]
    }
    np.savez(
        "bad.npz", **{key: array for key, array in (arrays | changes).items() if array is not None}
    )
    with pytest.raises(UserError, match=f"bad.npz: .*{cause}"):
        tasks.make(POINT).get_wrapper_attr("get_dataset")("bad.npz")


def test_another_mazes_file_is_refused(data):
    env = tasks.make("pointmaze-large-navigate-singletask-v0")
    with pytest.raises(UserError, match="another maze"):
        env.get_wrapper_attr("get_dataset")(data / "ogbench/pointmaze-medium-navigate-v0-val.npz")


def test_every_transition_reaches_the_script(data):
    path = str(data / "ogbench/pointmaze-medium-navigate-v0.npz")
    _, theirs, _ = ogbench.make_env_and_datasets(POINT, dataset_path=path)
    ours = load(POINT, path).columns
    np.testing.assert_array_equal(ours["next_obs"], theirs["next_observations"])
    np.testing.assert_array_equal(ours["reward"], theirs["rewards"])
    np.testing.assert_array_equal(ours["terminal"], 1 - theirs["masks"])


def test_a_recording_in_d4rls_layout_is_taken_as_it_is(tmp_path):
    env = tasks.make(POINT)
    arrays = transitions(env)
    found = env.get_wrapper_attr("get_dataset")(write_hdf5(tmp_path / "own.hdf5", arrays))
    assert all(np.array_equal(found[key], np.float32(array)) for key, array in arrays.items())


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ogbench", None)
    with pytest.raises(UserError, match=r"pip install .*\[ogbench\]"):
        tasks.make(POINT)
