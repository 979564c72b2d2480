"""Minari's Dict sets, on stand-ins that are recorded here and written by Minari itself."""

import os
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from onefile_rl import tasks
from onefile_rl.messages import UserError
from onefile_rl.tasks.benchmarks import physics  # noqa: F401 (it registers Gymnasium-Robotics' tasks)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def stack(rows):
    return (
        {key: stack([row[key] for row in rows]) for key in rows[0]}
        if isinstance(rows[0], dict)
        else np.array(rows)
    )


def collect(name, env, **metadata):
    """Two whole episodes. Returns their observations as Gymnasium flattens them."""
    buffers, seen = [], []
    env.action_space.seed(0)
    for seed in (0, 1):
        first, _ = env.reset(seed=seed)
        actions = [env.action_space.sample() for _ in range(env.spec.max_episode_steps)]
        obs, rewards, terminations, truncations, _ = zip(*map(env.step, actions), strict=True)
        columns = dict(observations=[first, *obs], actions=actions, rewards=rewards)
        columns |= dict(terminations=terminations, truncations=truncations)
        buffers.append(EpisodeBuffer(**{key: stack(rows) for key, rows in columns.items()}))
        seen.append(
            [gym.spaces.flatten(env.observation_space, row) for row in columns["observations"]]
        )
    minari.create_dataset_from_buffers(name, buffers, env=env, **metadata)
    return np.float32(seen)


@pytest.mark.parametrize(
    ("name", "gym_id"),
    [
        ("D4RL/pointmaze/umaze-v2", "PointMaze_UMaze-v3"),
        ("D4RL/antmaze/umaze-v1", "AntMaze_UMaze-v4"),
    ],
)
def test_a_maze_set_is_flattened_as_its_task_is_and_keeps_every_row(name, gym_id):
    scored_in = gym.make(gym_id, max_episode_steps=77)
    seen = collect(
        name,
        gym.make(gym_id, max_episode_steps=4),
        eval_env=scored_in,
        ref_min_score=1,
        ref_max_score=9,
    )
    env = tasks.make(name)
    assert env.spec.max_episode_steps == 77
    assert (env.get_wrapper_attr("ref_min_score"), env.get_wrapper_attr("ref_max_score")) == (1, 9)
    arrays = env.get_wrapper_attr("get_dataset")()
    assert np.array_equal(arrays["observations"], np.concatenate(seen[:, :-1]))
    assert np.array_equal(arrays["next_observations"], np.concatenate(seen[:, 1:]))
    assert (
        np.flatnonzero(arrays["episode_terminals"]).tolist() == [3, 7]
        and not arrays["terminals"].any()
    )
    assert np.array_equal(np.float32(env.reset(seed=1)[0]), seen[1, 0])
    assert "success" in env.step(arrays["actions"][4])[4]

    shutil.move(Path(os.environ["MINARI_DATASETS_PATH"], name), "moved")
    for path in ("moved", "moved/data/main_data.hdf5"):
        found = tasks.make(name, path).get_wrapper_attr("get_dataset")(path)
        assert found["metadata/sha256"] == arrays["metadata/sha256"]


def test_the_kitchen_pays_once_for_each_task():
    options = dict(
        remove_task_when_completed=False, terminate_on_tasks_completed=False, max_episode_steps=3
    )
    four = ["microwave", "kettle", "light switch", "slide cabinet"]
    seen = collect(
        "D4RL/kitchen/complete-v2", gym.make("FrankaKitchen-v1", tasks_to_complete=four, **options)
    )
    env = tasks.make("D4RL/kitchen/complete-v2")
    arrays = env.get_wrapper_attr("get_dataset")()
    assert arrays["observations"].shape == (6, 81) and arrays["actions"].dtype == np.float32
    assert np.array_equal(arrays["observations"], np.concatenate(seen[:, :-1]))
    assert env.get_wrapper_attr("ref_max_score") == 4
    for _ in range(2):
        assert np.array_equal(np.float32(env.reset(seed=0)[0]), seen[0, 0])
        env.unwrapped.data.qpos[22] = -0.75  # the microwave, open
        steps = [env.step(np.zeros(9)) for _ in range(3)]
        assert [(reward, info["dataset_reward"]) for _, reward, _, _, info in steps] == [
            (1, 1),
            (0, 1),
            (0, 1),
        ]


def test_a_set_that_cannot_be_had(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route\nand a long explanation")

    monkeypatch.setattr(minari, "download_dataset", offline)
    with pytest.raises(
        UserError, match="cannot download D4RL/pointmaze/open-v2: no route\nPut the dataset at"
    ):
        tasks.make("D4RL/pointmaze/open-v2")
