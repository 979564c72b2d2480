"""A whole run of the JAX TD3+BC, with CORL's schedule of evaluations. time_to_score.py runs it."""

import argparse
import json

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from environments import ROOT
from jax_baselines import UPDATES_PER_CALL, Batch, new_td3_bc, several_updates, update_td3_bc
from parts import load_script
from progress import METRICS

UPDATES, EVAL_EVERY, EPISODES = 1_000_000, 5000, 10


class Policy:
    """In NumPy, which is quicker than JAX on one row. Actions are in [-1, 1], as hopper's are."""

    def __init__(self, layers: list, mean: np.ndarray, std: np.ndarray) -> None:
        self.layers = jax.tree.map(np.array, layers)
        self.mean = mean
        self.std = std

    def reset(self) -> None:
        pass

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        x = (obs.astype(np.float32) - self.mean) / self.std
        for matrix, bias in self.layers[:-1]:
            x = np.maximum(x @ matrix + bias, 0)
        matrix, bias = self.layers[-1]
        return np.tanh(x @ matrix + bias)


def read(path: str) -> Batch:
    """As D4RL's `qlearning_dataset` does, less the last row of each episode that timed out."""
    with h5py.File(path) as file:
        names = ("observations", "actions", "rewards", "terminals")
        obs, action, reward, terminal = (file[name][:].astype(np.float32) for name in names)
        rows = np.flatnonzero(~file["timeouts"][:-1].astype(bool))
    return Batch(obs[rows], action[rows], reward[rows], obs[rows + 1], terminal[rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ours = load_script(str(ROOT / "offline/td3_bc.py"))  # so that both are scored alike
    args = ours.Args(**vars(options))

    raw = read(options.dataset)
    mean, std = raw.obs.mean(0), raw.obs.std(0) + 1e-3
    scaled = raw._replace(obs=(raw.obs - mean) / std, next_obs=(raw.next_obs - mean) / std)
    data = Batch(*map(jnp.asarray, scaled))
    key, first = jax.random.split(jax.random.key(options.seed))
    state = jax.jit(new_td3_bc)(first, data)
    METRICS.parent.mkdir()
    with METRICS.open("w") as file:
        for step in range(EVAL_EVERY, UPDATES + 1, EVAL_EVERY):
            for _ in range(EVAL_EVERY // UPDATES_PER_CALL):
                state, key = several_updates(update_td3_bc, state, data, key)
            policy = Policy(state["actor"].weights, mean, std)
            score = ours.evaluate(policy, args, EPISODES)["score"]
            print(json.dumps({"step": step, "eval/score": score}), file=file, flush=True)


if __name__ == "__main__":
    main()
