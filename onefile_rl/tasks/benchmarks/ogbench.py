"""OGBench's state-based tasks (Park et al., arXiv 2410.20092), made by its own package.

In a single task, a step costs 1 for each unfinished subtask in s. Success is its last step's.
"""

import contextlib
import dataclasses
import importlib.util
import os
import warnings
import zipfile
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from ...files import Json, sha256
from ...messages import UserError
from ...readers import arrays, download
from . import mazes, physics

FRAME = 480  # pixels on a side, where OGBench's own frames have 200


def make(name: str, render_mode: str | None = None, **options: Any) -> gym.Env:
    if not (importlib.util.find_spec("ogbench") and importlib.util.find_spec("dm_control")):
        raise UserError(f"{name} needs the ogbench extra: pip install -e '.[ogbench]' in a clone")
    if render_mode not in (None, "rgb_array"):
        raise UserError(f"OGBench renders only as rgb_array, not as {render_mode}")
    if name.startswith(("cube", "scene", "puzzle")):
        physics.check_version(newest=(3, 4))  # on 4.2 the arm moves otherwise from its first step
    import ogbench

    if render_mode:
        options = {"width": FRAME, "height": FRAME} | options
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="glfw")  # dm_control looks for a display
        warnings.filterwarnings("ignore", ".*precision lowered by casting")
        options |= {"env_only": True, "disable_env_checker": True}
        return SingleTask(ogbench.make_env_and_datasets(name, **options), name, render_mode)


def discard_xml(path: str) -> None:
    """Each maze is built through a temporary file that OGBench neither closes nor removes. A run
    makes hundreds of mazes, and would run out of file descriptors."""
    for file in psutil.Process().open_files():
        if file.path == os.path.realpath(path):
            os.close(file.fd)
    os.remove(path)


class SingleTask(gym.Wrapper):
    """Adds the dataset, and makes a seed decide the whole episode."""

    score_kind = "ogbench"
    scored_by_success = True
    task_version = 1

    def __init__(self, env: Any, name: str, render_mode: str | None) -> None:
        super().__init__(env)
        self.name = name
        self.core = env.unwrapped
        self.core.render_mode = render_mode
        self.is_maze = hasattr(self.core, "maze_map")
        self.rng = np.random.default_rng()
        self.observation_space = self.core.observation_space  # or it is worked out at every look
        self.action_space = deepcopy(self.core.action_space)
        if self.is_maze:
            discard_xml(self.core.fullpath)
            physics.restore(self.core)
        else:
            fps = round(1 / self.core.control_timestep())
            self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
            # A reset takes random actions from `action_space`, a property that returns a new,
            # unseeded Box each time. Only a subclass can put one Box in its place.
            kind = type(self.core)
            one_box = {"action_space": deepcopy(self.action_space)}
            self.core.__class__ = type(kind.__name__, (kind,), one_box)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """Under the task's name here. OGBench's own id leaves out the kind of dataset."""
        spec: Any = self.env.spec
        return dataclasses.replace(spec, id=self.name)

    @contextlib.contextmanager
    def own_randomness(self) -> Iterator[None]:
        """OGBench draws from NumPy's global generator, which is seeded here and then put back."""
        state = np.random.get_state()
        np.random.seed(self.rng.integers(2**32))
        try:
            yield
        finally:
            np.random.set_state(state)

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[Any, Json]:
        if seed is not None:
            self.rng = np.random.default_rng([seed, 1])
        self.core.action_space.seed(int(self.rng.integers(2**32)))
        with self.own_randomness():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Json]:
        draws = "teleport" in self.name  # no other task's step is random
        with self.own_randomness() if draws else contextlib.nullcontext():
            obs, reward, terminated, truncated, info = self.env.step(action)
        info["success"] = bool(info["success"])
        info["dataset_reward"] = float(reward)  # the task judges s, as the labels do
        return obs, float(reward), bool(terminated), truncated, info

    def close(self) -> None:
        renderer = self.core.custom_renderer if self.is_maze else self.core._renderer
        if renderer:  # OGBench leaves it open, and it then fails noisily when Python exits
            renderer.close()
        super().close()

    def get_dataset(self, path: str | Path | None = None) -> arrays.Arrays:
        """The task's own data, downloaded if need be, or that of `path`: an .npz file in OGBench's
        layout, a folder that holds OGBench's, or a file in D4RL's layout. It may reset the task."""
        official = self.name[:-3].partition("-singletask")[0] + "-v0.npz"  # its tasks share it
        path = Path(path).expanduser() if path else download.fetch("OGBENCH", official)
        if path.is_dir():
            path /= official
        with arrays.reading(path):
            if "-singletask" not in self.name:
                data = arrays.read(path, self.observation_space, self.action_space, goals=True)
                self.check_positions(data["observations"])
                return data
            if not zipfile.is_zipfile(path) or "rewards" in np.load(path):
                return arrays.read(path, self.observation_space, self.action_space)
            return self.label(path) | {"metadata/sha256": sha256(path)}

    def check(self, path: Path) -> None:
        """OGBench's loader trusts its file, and would label another task's without complaint."""
        widths = {"observations": gym.spaces.flatdim(self.observation_space), "terminals": 1}
        widths |= {"actions": gym.spaces.flatdim(self.action_space), "qpos": self.core.model.nq}
        if self.name.startswith(("scene", "puzzle")):
            widths["button_states"] = self.core._num_buttons
        with np.load(path) as file:
            terminals = arrays.read_columns(file, widths)["terminals"]
        if terminals.all() or not terminals[-1]:
            raise ValueError("'terminals' must mark each episode's last row, the file's included")

    def check_positions(self, states: np.ndarray) -> None:
        if self.is_maze:
            cells = states[:, :2] / self.core._maze_unit + 1
            mazes.check_positions(self.name, self.core.maze_map.T == 1, cells)

    def label(self, path: Path) -> arrays.Arrays:
        import ogbench
        from ogbench.relabel_utils import relabel_dataset

        self.check(path)
        data = ogbench.load_dataset(str(path), add_info=True)
        relabel_dataset(self.name, self, data)
        self.check_positions(data["qpos"])
        keys = ("observations", "actions", "rewards", "next_observations")
        last = data["terminals"] != 0
        won = data["masks"] == 0  # in runs: the recording goes on after a success
        flags = {"terminals": won, "timeouts": last, "episode_terminals": last.copy()}
        return {key: data[key] for key in keys} | flags
