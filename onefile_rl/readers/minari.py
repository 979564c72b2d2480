"""Minari's datasets. The library is slow to import, so each function imports it for itself."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..files import sha256
from ..limits import check_memory
from ..messages import UserError, first_line, nearest


def find(dataset: str | Path | None) -> Path | None:
    """The data folder, given a Minari dataset's folder, its data folder or its main file."""
    if not dataset:
        return None
    path = Path(dataset).expanduser()
    folders = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").exists()), None)


def fetch(name: str) -> Path:
    """The set's data folder in Minari's own cache."""
    import minari

    folder = minari.storage.get_dataset_path(name) / "data"
    if not ((folder / "metadata.json").exists() and len(list(folder.iterdir())) > 1):
        try:
            minari.download_dataset(name, force_download=True)
        except Exception as error:  # each of Minari's hosts has errors of its own
            hint = nearest(name, minari.list_local_datasets())
            remedy = f"Put the dataset at {folder.parent}.{hint}"
            raise UserError(f"cannot download {name}: {first_line(error)}\n{remedy}") from error
    return folder


def checksum(folder: Path) -> str:
    main = folder / "main_data.hdf5"
    return sha256(main) if main.exists() else sha256(*sorted(folder.rglob("*.arrow")))


def read(folder: Path, obs_space: gym.Space, action_space: Any) -> dict[str, np.ndarray]:
    """The dataset in D4RL's layout, for a task with these spaces."""
    import minari

    dataset = minari.MinariDataset(folder)
    theirs: Any = dataset.action_space
    same = type(theirs) is type(action_space) and theirs.shape == action_space.shape
    edges = ("start", "n") if isinstance(theirs, gym.spaces.Discrete) else ("low", "high")
    if not (same and all(np.allclose(getattr(theirs, x), getattr(action_space, x)) for x in edges)):
        raise ValueError(f"its actions are in {theirs}, the task's in {action_space}; check --env")
    size = gym.spaces.flatdim(obs_space)
    if gym.spaces.flatdim(dataset.observation_space) != size:
        raise ValueError(f"its observations are not the task's {size} numbers; check --env")
    check_memory(24 * dataset.total_steps * size, "use fewer rows")
    if any(isinstance(space, gym.spaces.Box) for space in (obs_space, dataset.observation_space)):
        obs_space = dataset.observation_space  # otherwise the task's order of keys holds
    episodes = []
    for episode in dataset:
        obs = flatten_rows(obs_space, episode.observations).astype(np.float32)
        arrays = {"observations": obs[:-1], "next_observations": obs[1:]}
        arrays |= {"actions": episode.actions, "rewards": episode.rewards}
        if (masks := (episode.infos or {}).get("action_mask")) is not None:
            arrays["action_masks"] = masks[: len(episode)]
            if len(masks) > len(episode):
                arrays["next_action_masks"] = masks[1:]
        last = np.arange(len(episode)) == len(episode) - 1
        episodes.append(arrays | {"terminals": episode.terminations, "timeouts": last})
    if not episodes:
        raise ValueError("it has no episodes")
    return {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}


def flatten_rows(space: gym.Space, rows: Any) -> np.ndarray:
    """gymnasium.spaces.flatten, for a whole episode at once."""
    if isinstance(space, gym.spaces.Dict):
        return np.hstack([flatten_rows(part, rows[key]) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return np.hstack([flatten_rows(part, rows[index]) for index, part in enumerate(space)])
    if isinstance(space, gym.spaces.Box):
        return np.reshape(rows, (len(rows), -1))
    return np.array([gym.spaces.flatten(space, row) for row in rows])
