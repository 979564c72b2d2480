"""Tasks that treat random numbers or their own copies awkwardly, under every script that takes a
user's task."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import toy_tasks
from helpers import ATARI, DISCRETE, SCRIPTS, metrics, read_json, script, train
from onefile_rl import runs

HER = "goal_conditioned/her_ddpg.py"
INNER = dict(Awkward=toy_tasks.Steer, AwkwardGoals=toy_tasks.Point, AwkwardPick=toy_tasks.Pick)


class Awkward(gym.Wrapper):
    """Only one can be open. It seeds PyTorch when it is made and reset, and it ignores its seed in
    favour of a generator of its own, so that every new copy plays the same series."""

    is_open = False

    def __init__(self, inner):
        assert not Awkward.is_open
        Awkward.is_open = True
        super().__init__(inner())
        torch.manual_seed(0)
        self.seeds = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        torch.manual_seed(0)
        obs, info = self.env.reset(seed=int(self.seeds.integers(2**31)))
        self.luck = 1e-6 * self.seeds.random()  # so that no two episodes have one return
        return obs, info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.luck, *rest

    def close(self):
        Awkward.is_open = False


for name, inner in INNER.items():
    gym.register(f"{name}-v0", lambda inner=inner: Awkward(inner), max_episode_steps=6)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in ATARI])
def test_seeds_and_episodes_differ(name):
    chosen = dict(env="AwkwardGoals-v0" if name == HER else "Awkward-v0")
    chosen |= dict(env="AwkwardPick-v0") if name in DISCRETE else {}
    chosen |= dict(eval_workers=3, final_eval_episodes=6)
    one, other = (train(name, f"seed{seed}", seed=seed, **chosen) for seed in (1, 2))

    assert len(set(read_json(one / "result.json")["returns"])) == 6
    played = [row["episode/return"] for row in metrics(one) if "episode/return" in row]
    assert len(set(played)) == len(played)
    assert played or "dataset_share" not in read_json(one / "config.json")["args"]
    first, second = (torch.load(run / "checkpoint.pt") for run in (one, other))
    matrix = next(key for key, x in first["agent"].items() if x.ndim > 1 and "weight" in key)
    assert (first["agent"][matrix] - second["agent"][matrix]).abs().max() > 0.02
    assert not torch.equal(first["rng"], second["rng"])
    assert runs.load_settings(one, script(name).Args)[0].eval_workers == 1  # when it is played too
    assert not Awkward.is_open


class Machine(toy_tasks.Steer):
    """Its sensors are noisy, as a real one's are. It notes each action."""

    actions: list = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


gym.register("Machine-v0", Machine, max_episode_steps=7)


@pytest.mark.parametrize("name", ["offline/iql_finetune.py", "online/sac_continuous.py"])
def test_a_real_machine_gets_only_the_agents_actions(name):
    train(name, "first", env="Machine-v0", steps=8)  # which also records data on it
    chosen = dict(dataset="made-up.hdf5") if Path("made-up.hdf5").exists() else {}
    chosen |= dict(env="Machine-v0", steps=20, eval_every=8)
    Machine.actions.clear()
    train(name, **chosen)
    evaluations, online = (4, 15) if "dataset" in chosen else (3, 20)
    assert len(Machine.actions) == 7 * evaluations + online
