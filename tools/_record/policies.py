"""The stored policies behind D4RL's medium and expert sets: Gaussian networks with two hidden layers."""

import zipfile
from pathlib import Path

import h5py
import numpy as np

Weights = dict[str, np.ndarray]


def read_weights(path: Path) -> Weights:
    """The arrays of an .npz file, or of a D4RL file's metadata/policy group, under names such as fc0.weight."""
    if not path.is_file():
        raise ValueError("there is no such file")
    if not h5py.is_hdf5(path):
        if not zipfile.is_zipfile(path):
            raise ValueError("it is neither an .npz nor an HDF5 file")
        with np.load(path) as archive:
            return dict(archive)
    with h5py.File(path, locking=False) as file:
        if "metadata/policy" not in file:
            raise ValueError("it has no metadata/policy; D4RL stores a policy in its medium and expert files")
        group = file["metadata/policy"]
        keys: list[str] = []
        group.visit(keys.append)
        arrays = [key for key in keys if isinstance(group[key], h5py.Dataset)]
        weights = {key.replace("/", "."): np.array(group[key][()]) for key in arrays}
        if "infos/action_log_std" in file:
            # In the Adroit files the stored layer is not what drew the actions. DAPG's deviation is a constant.
            weights["last_fc_log_std.weight"] = np.zeros_like(weights["last_fc.weight"])
            weights["last_fc_log_std.bias"] = file["infos/action_log_std"][0]
        return weights


def from_dapg(weights: Weights) -> Weights:
    """DAPG's layout in D4RL's: the scaling of inputs and outputs is folded into the first and last layers."""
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
        try:
            weights = read_weights(path)
            if "W0" in weights:
                weights = from_dapg(weights)
            if "fc2.weight" in weights:
                raise ValueError("it has more than two hidden layers")
            self.layers = {
                layer: (weights[f"{layer}.weight"].astype(float), weights[f"{layer}.bias"].astype(float))
                for layer in ("fc0", "fc1", "last_fc", "last_fc_log_std")
            }
            self.relu = choice(weights, "nonlinearity", ("relu", "tanh")) == "relu"
            self.squash = choice(weights, "output_distribution", ("tanh_gaussian", "gaussian")) == "tanh_gaussian"
        except KeyError as error:
            raise ValueError(f"cannot use {path} as a policy: it has no array named {error}") from error
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"cannot use {path} as a policy: {error}") from error
        self.obs_dim = self.layers["fc0"][0].shape[1]
        self.action_dim = self.layers["last_fc"][0].shape[0]

    def linear(self, layer: str, x: np.ndarray) -> np.ndarray:
        weight, bias = self.layers[layer]
        return weight @ x + bias

    def act(self, obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The action that lies `noise` standard deviations from the mean."""
        hidden = obs
        for layer in ("fc0", "fc1"):
            hidden = self.linear(layer, hidden)
            hidden = np.maximum(hidden, 0) if self.relu else np.tanh(hidden)
        log_std = self.linear("last_fc_log_std", hidden).clip(-20, 2)  # SAC's bounds
        action = self.linear("last_fc", hidden) + np.exp(log_std) * noise
        return np.tanh(action) if self.squash else action.clip(-1, 1)
