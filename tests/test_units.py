"""Outside the benchmarks, the units of an observation's columns do not matter."""

import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import toy_tasks
from helpers import ATARI, DISCRETE, SCRIPTS, read_json, script, train, transitions, write_hdf5
from onefile_rl import data, tasks
from onefile_rl.tools import play

HER = "goal_conditioned/her_ddpg.py"
# Whose buffers hold raw observations
IN_FLOAT32 = ("online/sac_continuous.py", "online/td3_continuous.py", "online/flash_sac.py", HER)
INNER = dict(Gauges=toy_tasks.Steer, GoalGauges=toy_tasks.Point, PickGauges=toy_tasks.Pick)
UNITS = dict(scale=np.ones(3), offset=np.zeros(3))  # of the task's columns, as the test sets them


def in_units(x):
    return UNITS["offset"] + UNITS["scale"] * x


class Gauges(gym.ObservationWrapper):
    """Two moving columns and a still one."""

    def __init__(self, inner):
        super().__init__(inner())
        box = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
        parts = getattr(self.env.observation_space, "spaces", None)
        self.observation_space = gym.spaces.Dict(parts | {"observation": box}) if parts else box

    def observation(self, obs):
        if isinstance(obs, dict):
            return obs | {"observation": self.observation(obs["observation"])}
        return in_units(np.append(obs.astype(float), 0.5))


for name, inner in INNER.items():
    gym.register(f"{name}-v0", lambda inner=inner: Gauges(inner), max_episode_steps=10)


def actions_after_training(name, scale, offset):
    UNITS.update(scale=np.array(scale), offset=np.array(offset))
    chosen = dict(env="GoalGauges-v0" if name == HER else "Gauges-v0", eval_every=0)
    chosen |= dict(env="PickGauges-v0", lr=0.01) if name in DISCRETE else {}
    chosen |= dict(steps=40) if name == HER else {}
    chosen |= dict(steps=128) if "rollout_steps" in vars(script(name).Args) else {}
    policy = script(name).load_policy(train(name, tempfile.mkdtemp(dir="."), **chosen))
    obs = in_units(np.random.default_rng(0).uniform(-0.5, 0.5, (8, 3)))  # the still one drifts
    if policy.spaces["goal_dim"]:
        obs = {"observation": obs, "desired_goal": np.zeros((8, 2)) if name == HER else obs[::-1]}
    torch.manual_seed(0)
    return policy(obs)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in ATARI])
def test_a_scale_and_an_offset_for_each_column_change_the_actions_only_by_rounding(name):
    plain = actions_after_training(name, [1, 1, 1], [0, 0, 0])
    assert plain.std(0).max() > 1e-4

    # Each example has both ends of the range
    @settings(max_examples=2, phases=[Phase.generate])
    @given(st.permutations([-9, 5, 0]), st.integers(-8, 4), st.permutations([1e5, -1e-9, 3.0]))
    def check(powers, between, offset):
        scale = 10.0 ** np.array([power or between for power in powers])
        most = scale * (1e2 if name in IN_FLOAT32 else 1e8)  # or the numbers lose the signal
        found = actions_after_training(name, scale, np.clip(offset, -most, most))
        np.testing.assert_allclose(found, plain, atol=0.02 * plain.std(0).max())

    check()


@pytest.fixture
def pascals():
    UNITS.update(scale=np.array([1e-3, 1e-6, 1]), offset=np.array([1e5, 0, 0]))
    return dict(env="Gauges-v0", steps=4, eval_every=0)


@pytest.mark.parametrize("name", ["offline/dt.py", "offline/iql_finetune.py"])
def test_an_export_takes_the_tasks_own_units(name, pascals):
    run = train(name, **pascals | dict(steps=8))
    play.play(play.Options(run, export=Path("policy.pt2")))  # which compares it with the policy
    assert read_json(run / "config.json")["spaces"]["units"]["mean"][0] == pytest.approx(1e5)


def test_a_run_that_starts_from_another_keeps_its_units(pascals):
    first = train("offline/bc.py", "first", **pascals)
    with tasks.make_env("Gauges-v0") as env:
        write_hdf5("other.hdf5", transitions(env, [10, 10, 10]))
    settings = dict(dataset="other.hdf5", init="first", actor_lr=1e-30)
    second = train("offline/bc.py", "second", **pascals | settings)
    obs = in_units(np.float64([[0.1, -0.2, 0.5]]))
    one, other = (script("offline/bc.py").load_policy(run)(obs) for run in (first, second))
    np.testing.assert_allclose(one, other, atol=1e-6)


def test_a_benchmark_stays_raw_and_the_flag_decides(pascals):
    with tasks.make_env("hopper") as env:
        arrays = transitions(env, [9] * 6)
    write_hdf5("hopper.hdf5", arrays)
    raw = data.load("hopper", "hopper.hdf5", units="auto")
    assert not {"units", "limits"} & raw.spaces.keys()
    assert np.array_equal(raw.columns["obs"][0], np.float32(arrays["observations"][0]))
    assert "units" in data.load("hopper", "hopper.hdf5", units="standard").spaces
    run = train("offline/bc.py", units="raw", **pascals)
    assert "units" not in read_json(run / "config.json")["spaces"]


@pytest.mark.parametrize("jitter", [0, 1e-7, 1e-3])
def test_a_sensor_that_stood_still_or_only_flickered_is_held_to_its_range(jitter):
    with tasks.make_env("toy_tasks:Steer-v0") as env:
        arrays = transitions(env, [10] * 4)
    arrays["observations"][:, 1] = 0.2 + jitter * np.random.default_rng(0).normal(size=40)
    dataset = data.load("toy_tasks:Steer-v0", str(write_hdf5("d.hdf5", arrays)), units="auto")
    seen = tasks.Policy(torch.nn.Linear(1, 1), dataset.spaces).from_task(np.array([[0.0, 7.0]]))
    assert seen[0, 1] == dataset.columns["obs"][:, 1].max()
