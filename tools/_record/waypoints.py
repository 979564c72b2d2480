"""The controller that collected D4RL's maze2d data: it steers the ball through the cells of a shortest path."""

from collections import deque

import numpy as np

Cell = tuple[int, int]
POSITION_GAIN = 10.0
NEAR = 0.1  # a waypoint is passed within this distance of it, once a step moves the ball less than this too


def shortest_path(wall: np.ndarray, start: Cell, target: Cell) -> list[Cell]:
    """The cells after `start`, up to and including `target`, which is the only one if the two are the same."""
    towards_target = {target: target}
    queue = deque([target])
    while queue:
        row, column = cell = queue.popleft()
        for neighbour in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            if not wall[neighbour] and neighbour not in towards_target:
                towards_target[neighbour] = cell
                queue.append(neighbour)
    path = [towards_target[start]]
    while path[-1] != target:
        path.append(towards_target[path[-1]])
    return path


class Route:
    """One journey to a target cell."""

    def __init__(self, wall: np.ndarray, position: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> None:
        free_cells = np.argwhere(~wall)
        start = free_cells[np.linalg.norm(free_cells - position, axis=1).argmin()]
        waypoints = np.array(shortest_path(wall, tuple(start), tuple(target)), dtype=float)
        waypoints[:-1] += rng.uniform(-0.2, 0, waypoints[:-1].shape)
        self.waypoints = deque(waypoints)
        self.previous = position

    @property
    def arrived(self) -> bool:
        return not self.waypoints

    def steer(self, obs: np.ndarray) -> np.ndarray:
        position, velocity = obs[:2], obs[2:]
        offset = self.waypoints[0] - position
        if np.linalg.norm(offset) < NEAR and np.linalg.norm(position - self.previous) < NEAR:
            self.waypoints.popleft()
        self.previous = position
        return np.clip(POSITION_GAIN * offset - velocity, -1, 1)
