"""Logs with no simulator: the task that they imply, and the episodes kept back to judge by."""

import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..files import Json
from ..readers import choices
from ..readers.arrays import opened, stored_array, width_of

RESERVE = 0.3  # the share of episodes that is kept back by default
FEWEST = 10  # episodes. Any fewer are too few to share out whole,
STRETCHES = 50  # and are cut into about this many stretches, which stand in for episodes
LONGEST = 1000  # rows, about, in a stretch. Episodes of over twice that are always cut.


class Logged(gym.Env):
    """The spaces of the task that made a file, and its columns' names. It cannot be played."""

    def __init__(self, path: Path, discrete: bool) -> None:
        with opened(path) as file:
            obs, action = (stored_array(file, key).shape[1:] for key in ("observations", "actions"))
            size = math.prod(action)
            low = np.broadcast_to(file.get("metadata/action_low", -np.inf), size)
            high = np.broadcast_to(file.get("metadata/action_high", np.inf), size)
            self.names: Json = {}
            if "metadata/action_names" in file:
                self.names["observations"] = file["metadata/observation_names"].asstr()[:].tolist()
                self.names["actions"] = file["metadata/action_names"].asstr()[:].tolist()
            if "metadata/reward_name" in file:
                self.names["reward"] = file["metadata/reward_name"].asstr()[()]
            self.choices = choices.labels_in(file) or (logged_choices(file) if discrete else None)
        self.task_space = gym.spaces.Box(-np.inf, np.inf, (math.prod(obs),))
        self.action_space = gym.spaces.Box(low.astype(np.float32), high.astype(np.float32))
        if self.choices:
            self.action_space = gym.spaces.Discrete(len(self.choices))


def logged_choices(file: Any) -> list[int] | None:
    """The whole numbers among the actions, or with a mask all that it has a place for. None if the
    actions are of another kind."""
    actions = np.asarray(file["actions"])
    found = np.unique(actions[np.isfinite(actions)]).astype(float)
    if actions.size != len(actions) or (found != found.round()).any():
        return None
    masks = [key for key in choices.MASKS if key in file]
    return list(range(width_of(file, masks[0]))) if masks else found.astype(int).tolist()


def stretches(
    lengths: np.ndarray, returns: np.ndarray, reward: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The episodes' lengths and returns, or those of stretches if they are few or very long."""
    if len(lengths) >= FEWEST and lengths.max() <= 2 * LONGEST:
        return lengths, returns
    counts = np.maximum(1, lengths // np.clip(lengths.sum() // STRETCHES, 10, LONGEST))
    pairs = zip(lengths, counts, strict=True)
    lengths = np.concatenate([np.diff(np.linspace(0, n, k + 1, dtype=int)) for n, k in pairs])
    return lengths, np.add.reduceat(reward, lengths.cumsum() - lengths, dtype=float)


def reserved(episodes: int, share: float) -> np.ndarray:
    """True for the episodes that are kept back. Every run on a file keeps back the same ones."""
    count = min(math.ceil(share * episodes), episodes - 1)
    return np.random.default_rng(0).permutation(episodes) < count
