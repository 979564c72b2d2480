"""The policies behind D4RL's medium and expert sets: Gaussian networks with two hidden layers."""

import zipfile
from pathlib import Path

import h5py
import numpy as np

from onefile_rl.readers.arrays import reading

from .._hdf5 import arrays_in

Weights = dict[str, np.ndarray]
LAYERS = ("fc0", "fc1", "last_fc", "last_fc_log_std")


def read_weights(path: Path) -> Weights:
    """The arrays of an .npz file or of a D4RL file's metadata/policy, named like fc0.weight."""
    if not h5py.is_hdf5(path):
        if not zipfile.is_zipfile(path):
            raise ValueError("it is missing, or neither an .npz nor an HDF5 file")
        with np.load(path) as archive:
            return dict(archive)
    with h5py.File(path, locking=False) as file:
        if "metadata/policy" not in file:
            raise ValueError("it has no metadata/policy, as D4RL's medium and expert files do")
        arrays = arrays_in(file["metadata/policy"])
        weights = {key.replace("/", "."): np.array(array[()]) for key, array in arrays.items()}
        if "infos/action_log_std" in file:
            # In Adroit's files the stored layer did not draw the actions: the deviation is constant
            weights["last_fc_log_std.weight"] = np.zeros_like(weights["last_fc.weight"])
            weights["last_fc_log_std.bias"] = file["infos/action_log_std"][0]
        return weights


def from_dapg(weights: Weights) -> Weights:
    """DAPG's layout in D4RL's: the scaling of inputs and outputs is folded into the layers."""
    first = weights["W0"] / (weights["in_scale"].astype(float) + 1e-8)
    return {
        "fc0.weight": first,
        "fc0.bias": weights["b0"] - first @ weights["in_shift"],
        "fc1.weight": weights["W1"],
        "fc1.bias": weights["b1"],
        "last_fc.weight": weights["out_scale"][:, None] * weights["W2"],
        "last_fc.bias": weights["out_scale"] * weights["b2"] + weights["out_shift"],
        "last_fc_log_std.weight": np.zeros_like(weights["W2"]),
        "last_fc_log_std.bias": weights["log_std"],
        "nonlinearity": np.array("tanh"),
        "output_distribution": np.array("gaussian"),
    }


def choice(weights: Weights, key: str, known: tuple[str, ...]) -> str:
    value = weights[key].astype(str).item()
    if value not in known:
        raise ValueError(f"its {key} is {value}, and only {' and '.join(known)} are known")
    return value


class StoredPolicy:
    def __init__(self, path: Path) -> None:
        with reading(f"{path} as a policy"):
            weights = read_weights(path)
            if "W0" in weights:
                weights = from_dapg(weights)
            if "fc2.weight" in weights:
                raise ValueError("it has more than two hidden layers")
            for key in (f"{layer}.{part}" for layer in LAYERS for part in ("weight", "bias")):
                if key not in weights:
                    raise ValueError(f"it has no array named '{key}'")
                weights[key] = weights[key].astype(float)
            self.relu = choice(weights, "nonlinearity", ("relu", "tanh")) == "relu"
            output = choice(weights, "output_distribution", ("tanh_gaussian", "gaussian"))
        self.squash = output == "tanh_gaussian"
        self.weights = weights
        self.obs_dim = weights["fc0.weight"].shape[1]
        self.action_dim = weights["last_fc.weight"].shape[0]

    def linear(self, layer: str, x: np.ndarray) -> np.ndarray:
        return self.weights[f"{layer}.weight"] @ x + self.weights[f"{layer}.bias"]

    def act(self, obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The action that lies `noise` standard deviations from the mean."""
        hidden = obs
        for layer in ("fc0", "fc1"):
            hidden = self.linear(layer, hidden)
            hidden = np.maximum(hidden, 0) if self.relu else np.tanh(hidden)
        log_std = self.linear("last_fc_log_std", hidden).clip(-20, 2)  # SAC's bounds
        action = self.linear("last_fc", hidden) + np.exp(log_std) * noise
        return np.tanh(action) if self.squash else action.clip(-1, 1)
