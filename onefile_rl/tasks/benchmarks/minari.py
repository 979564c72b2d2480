"""A Minari dataset's task: the environment that the dataset records, wrappers included.

Farama collected its D4RL sets anew in the stock tasks, so their scores are not D4RL's.
"""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium_robotics.envs.franka_kitchen import KitchenEnv
from gymnasium_robotics.envs.maze.maze_v4 import MazeEnv
from minari import MinariDataset

from ...files import Json
from ...messages import UserError
from ...readers import arrays, minari
from . import mazes, physics

GOAL_SETS = ("D4RL/pointmaze/", "D4RL/antmaze/", "D4RL/kitchen/")
ONLOOKERS = ("Monitor", "RecordVideo")  # the first cannot be rebuilt, and the second writes files


def make(name: str, dataset: str | None = None, **options: Any) -> gym.Env:
    folder = minari.find(dataset) or minari.fetch(name)
    source = MinariDataset(folder)
    if source.env_spec is None:
        remedy = "give that as --env, and this as --dataset"
        raise UserError(f"{folder} does not record its environment; {remedy}")
    for wrapper in source.env_spec.additional_wrappers:
        if wrapper.name in ("NormalizeObservation", "NormalizeReward"):
            cause = f"was recorded under {wrapper.name}, whose statistics are lost"
            raise UserError(f"{folder} {cause}; record it without")
    if "ale_py" in str(source.env_spec.entry_point):
        from .. import atari

        return atari.as_recorded(source, **options)
    # The mazes were recorded with a moving goal and no time limit, unlike their evaluation's task
    spec = source._eval_env_spec or source.env_spec
    spec.additional_wrappers = tuple(w for w in spec.additional_wrappers if w.name not in ONLOOKERS)
    env = source.recover_environment(eval_env=True, **options)

    task: Any = env.unwrapped
    parts = ("point_env", "ant_env", "robot_env")  # where a maze or a kitchen keeps its simulator
    robot = next((getattr(task, part) for part in parts if hasattr(task, part)), task)
    if name.startswith("D4RL/") and hasattr(robot, "model"):
        physics.restore(robot)
    if isinstance(task, MazeEnv):
        os.remove(task.tmp_xml_file_path)  # or every evaluation would leave its files behind
        if options.get("render_mode") and not {"camera_name", "camera_id"} & set(options):
            side = task.maze.maze_size_scaling * max(task.maze.map_length, task.maze.map_width)
            robot.mujoco_renderer.default_cam_config = mazes.overhead_camera((0, 0), side)
            robot.mujoco_renderer.camera_id = -1  # walls hide the agent from the stock cameras
    if name.startswith(GOAL_SETS) and isinstance(task, KitchenEnv):
        return MinariSet(PayOnce(env), name, folder, 0, len(task.goal))
    metadata = source.storage.metadata
    low, high = (float(metadata.get(key, "nan")) for key in ("ref_min_score", "ref_max_score"))
    return MinariSet(env, name, folder, low, high)


class PayOnce(gym.Wrapper):
    """The recorded kitchen pays, at every step, for each task that is done. Here a task pays once,
    as in D4RL, so that the return is the number of tasks done."""

    paid = 0

    def reset(self, **options: Any) -> tuple[Any, Json]:
        self.paid = 0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Json]:
        obs, stored_reward, stored_terminal, truncated, info = self.env.step(action)
        info |= {"dataset_reward": float(stored_reward), "dataset_terminal": stored_terminal}
        done = len(info["episode_task_completions"])
        reward = float(done - self.paid)
        self.paid = done
        return obs, reward, done == len(obs["desired_goal"]), truncated, info


class MinariSet(gym.Wrapper):
    """Adds the data and the reference returns, and flattens observations that are not a Box."""

    score_kind = "minari"

    def __init__(self, env: gym.Env, name: str, folder: Path, low: float, high: float) -> None:
        self.nested_space = env.observation_space
        flat = isinstance(self.nested_space, gym.spaces.Box)
        super().__init__(env if flat else gym.wrappers.FlattenObservation(env))
        self.folder = folder
        self.ref_min_score = low
        self.ref_max_score = high
        self.has_goals = name.startswith(GOAL_SETS)
        if self.has_goals:
            self.task_version = 1

    def get_dataset(self, path: str | Path | None = None) -> arrays.Arrays:
        """The set that the task was made from, or that of `path`."""
        path = Path(path).expanduser() if path else self.folder
        with arrays.reading(path):
            data = arrays.read(path, self.nested_space, self.action_space)
        if self.has_goals and minari.find(path):
            # This keeps each episode's last row, which in pointmaze is the one with the reward
            data["episode_terminals"] = data["timeouts"]
            data["timeouts"] = data["timeouts"] & ~data["terminals"]
        return data
