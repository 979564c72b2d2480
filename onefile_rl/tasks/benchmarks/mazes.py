"""D4RL's AntMaze and maze2d, and what any maze does with its map."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import gymnasium_robotics
import h5py
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

from ...files import Json
from ...readers.arrays import Arrays
from . import catalog, d4rl, physics

BALL = Path(gymnasium_robotics.__file__).parent / "envs/assets/point/point.xml"  # it is D4RL's
RENDER_MODES = ["human", "rgb_array", "depth_array"]
WALL = {"type": mujoco.mjtGeom.mjGEOM_BOX, "rgba": (0.7, 0.5, 0.3, 1.0)}
GOAL_COLOUR = (0.9, 0.1, 0.1, 0.7)
GOAL_RADIUS = 0.5


def walls(size: str) -> np.ndarray:
    """True at the [row, column] of each wall."""
    return np.array([list(row) for row in catalog.FACTS["maps"][size]]) == "#"


def overhead_camera(centre: tuple[float, float], side: float) -> Json:
    """Looks straight down on a square with this centre and side."""
    lookat = np.array([*centre, 0.0])
    return {"lookat": lookat, "distance": 1.35 * side, "elevation": -90.0, "azimuth": 90.0}


def jumps(position: np.ndarray, longest_step: float) -> np.ndarray:
    """True at each row whose successor is too far away for one step: a reset lies between them."""
    return np.append(np.linalg.norm(np.diff(position, axis=0), axis=1) > longest_step, False)


def check_positions(name: str, wall: np.ndarray, cells: np.ndarray) -> None:
    """All mazes' files have the same columns, so only the positions, in cells, tell them apart."""
    x, y = np.rint(cells).clip(0, np.subtract(wall.shape, 1)).astype(int).T
    if (share := wall[x, y].mean()) > 0.02:
        raise ValueError(f"{share:.0%} of it lies in the walls of {name}, so it is another maze's")


class Maze(d4rl.D4RLTask, MujocoEnv, gym.utils.EzPickle):
    """The observation is qpos and qvel, and the goal is not in it."""

    task_version = 1
    robot: tuple[str, int]  # its file, and the simulator's steps in each of the task's

    def __init__(self, name: str, wall: np.ndarray | None = None, **options: Any) -> None:
        """`wall` replaces the name's own map."""
        gym.utils.EzPickle.__init__(self, name, wall, **options)
        d4rl.D4RLTask.__init__(self, name)
        self.goal = np.array(self.facts["goal"], dtype=float)
        self.wall = walls(name.split("-")[1]) if wall is None else wall
        self.free_cells = np.argwhere(~self.wall)
        options.setdefault("default_camera_config", self.camera(*self.wall.shape))
        if "camera_name" not in options:
            options.setdefault("camera_id", -1)  # walls would hide the ant from the tracking camera
        MujocoEnv.__init__(self, *self.robot, observation_space=None, **options)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.state_vector().shape, float)
        physics.restore(self)

    def camera(self, rows: int, columns: int) -> Json:
        raise NotImplementedError

    def compile(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        """The model, with room to render frames of our size."""
        model = spec.compile()
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.width)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.height)
        return model

    def move(self, action: np.ndarray) -> np.ndarray:
        self.do_simulation(action, self.frame_skip)
        if self.render_mode == "human":
            self.render()
        return self.state_vector()


class AntMaze(Maze):
    """An ant walks to a goal, which pays 1 and ends the episode. x runs along the map's columns and
    y along its rows. Gymnasium-Robotics' AntMaze has other motors and another timestep."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": 10}  # noqa: RUF012
    robot = ("ant.xml", 5)
    cell = 4.0  # a cell's side. The start, in row 1 and column 1, is the origin.

    def camera(self, rows: int, columns: int) -> Json:
        centre = (self.cell * (columns - 3) / 2, self.cell * (rows - 3) / 2)
        return overhead_camera(centre, self.cell * max(rows, columns))

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        size = (self.cell / 2, self.cell / 2, 1)
        for y, x in self.cell * (np.argwhere(self.wall) - 1):
            spec.worldbody.add_geom(pos=(x, y, 1), size=size, contype=1, conaffinity=1, **WALL)
        goal = spec.worldbody.add_site(name="goal", pos=(*self.goal, 0), rgba=GOAL_COLOUR)
        goal.size = (GOAL_RADIUS,) * 3
        floor = spec.geom("floor")  # plain, since the ant is lost against a chequered one
        floor.material = ""
        floor.rgba = (0.15, 0.2, 0.3, 1)
        floor.size = (50, 50, 40)
        model = self.compile(spec)
        # D4RL's ant differs from Gymnasium's in these
        model.opt.timestep = 0.02
        model.actuator_gear[:, 0] = 30
        model.geom_solimp[:, :3] = 0.8, 0.8, 0.01
        physics.restore_ant(model)
        return model, mujoco.MjData(model)

    def reset_model(self) -> np.ndarray:
        self.goal = self.facts["goal"] + self.np_random.uniform(0, 1, 2)
        self.goal += self.np_random.uniform(0, 0.5, 2)
        self.model.site("goal").pos[:2] = self.goal
        qpos = self.init_qpos + self.np_random.uniform(-0.1, 0.1, self.model.nq)
        self.set_state(qpos, 0.1 * self.np_random.standard_normal(self.model.nv))
        return self.state_vector()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, Json]:
        obs = self.move(action)
        success = bool(np.linalg.norm(obs[:2] - self.goal) <= GOAL_RADIUS)
        return obs, float(success), success, False, {"success": success}

    def mend(self, data: Arrays, path: Path) -> None:
        """The recorded ant walks on after reaching the goal, so terminals come in runs and end
        nothing. Episodes end at the real resets."""
        obs = data["observations"]
        if "episode_terminals" not in data:
            timeouts = data.get("timeouts", np.zeros(len(obs), bool))
            data["episode_terminals"] = find_resets(obs, timeouts, path)
        data["timeouts"] = data["episode_terminals"].copy()
        check_positions(self.name, self.wall.T, obs[:, :2] / self.cell + 1)


def find_resets(obs: np.ndarray, timeouts: np.ndarray, path: Path) -> np.ndarray:
    """True at each row after which the ant was put back. As infos/qpos, D4RL stores the state after
    the action. That shows the resets exactly, even in the v0 files, whose timeouts drift away from
    them. Other recorders store the state before it, which shows nothing."""
    if h5py.is_hdf5(path):
        with h5py.File(path, locking=False) as file:
            after = np.asarray(file.get("infos/qpos", ()), np.float32)
        if after.shape == (len(obs), 15):
            differs = (after[:-1] != obs[1:, :15]).any(1)
            if differs.mean() < 0.5:
                return np.append(differs, timeouts[-1])
    return timeouts | jumps(obs[:, :2], 1.0)  # no step in the excerpts of D4RL's files covers 0.4


class Maze2d(Maze):
    """A ball is pushed about, and is paid for every step at a fixed goal. x is the map's row and y
    its column. Nothing terminates."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": 100}  # noqa: RUF012
    robot = (str(BALL), 1)
    offset = -0.2  # from a cell's coordinates to the centre of its block, on both axes
    top_speed = 5.0

    def camera(self, rows: int, columns: int) -> Json:
        centre = ((rows - 1) / 2 + self.offset, (columns - 1) / 2 + self.offset)
        return overhead_camera(centre, max(rows, columns))

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        for x, y in np.argwhere(self.wall) + self.offset:
            spec.worldbody.add_geom(pos=(x, y, 0), size=(0.5, 0.5, 0.2), **WALL)
        spec.worldbody.add_site(pos=(*self.goal, 0), size=(0.2, 0.2, 0.2), rgba=GOAL_COLOUR)
        model = self.compile(spec)
        # This sets how soft a contact is. The factor was found by trial against recordings from
        # D4RL's simulator, which presumably averaged over three axes where the ball has two.
        model.body_invweight0[model.body("particle").id, 0] *= 2 / 3
        return model, mujoco.MjData(model)

    def reset_model(self) -> np.ndarray:
        position = self.np_random.choice(self.free_cells) + self.np_random.uniform(-0.1, 0.1, 2)
        self.set_state(position, 0.1 * self.np_random.standard_normal(2))
        return self.state_vector()

    def reward(self) -> float:
        distance = np.linalg.norm(self.data.qpos - self.goal)
        return float(np.exp(-distance) if "dense" in self.name else distance <= GOAL_RADIUS)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, Json]:
        info = {"dataset_reward": self.reward()}  # D4RL's files pay for s, and its task for s'
        self.data.qvel[:] = self.data.qvel.clip(-self.top_speed, self.top_speed)
        obs = self.move(np.clip(action, -1, 1))
        return obs, self.reward(), False, False, info

    def mend(self, data: Arrays, path: Path) -> None:
        """D4RL's files are one unbroken run, cut by timeouts wherever the collector took a new
        target. Those are kept, and one is added at any reset that has none."""
        position = data["observations"][:, :2]
        unmarked = jumps(position, 0.25) & ~data["terminals"]  # at top speed a step covers 0.08
        data["timeouts"] = data.get("timeouts", False) | unmarked
        check_positions(self.name, self.wall, position - self.offset)
        kind = "sparse" if np.isin(data["rewards"], (0, 1)).all() else "dense"
        if (kind == "dense") != ("dense" in self.name):
            raise ValueError(f"its rewards are {kind}, and {self.name}'s are not; check --env")
