"""Batched simulators: no false transition, whichever way they reset their copies."""

import functools
import importlib.util

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from helpers import metrics, read_json, script, train
from onefile_rl import tasks
from onefile_rl.messages import UserError

PPO, FLASH = "online/ppo_continuous.py", "online/flash_sac.py"
WAYS = [mode.value for mode in AutoresetMode]


class Clock(gym.Env):
    """Shows its step and its episode's length, and pays 1. Only odd lengths end in a terminal."""

    observation_space = gym.spaces.Dict(
        length=gym.spaces.Box(0, 9, (1,)), step=gym.spaces.Box(0, 9, (1,))
    )

    def __init__(self, choices):
        self.action_space = gym.spaces.Discrete(2, start=3) if choices else gym.spaces.Box(-2, 2)

    def seen(self):
        obs = dict(length=np.float32([self.length]), step=np.float32([self.t]))
        return obs, {"action_mask": np.arange(2) == self.t % 2}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(1, 6)
        return self.seen()

    def step(self, action):
        assert self.action_space.contains(action)
        assert action.dtype.kind == "f" or action == 3 + self.t % 2
        self.t += 1
        ended = self.t == self.length
        obs, info = self.seen()
        return obs, 1.0, ended and self.t % 2 == 1, ended and self.t % 2 == 0, info


class InTensors(gym.vector.VectorWrapper):
    """As simulators on a GPU are: it takes only tensors, and gives no last observation."""

    def reset(self, **options):
        return self.tensors(self.env.reset(**options)[0]), {}

    def tensors(self, obs):
        return {key: torch.from_numpy(part) for key, part in obs.items()}

    def step(self, actions):
        obs, *rest, _ = self.env.step(actions.numpy())
        return self.tensors(obs), *map(torch.from_numpy, rest), {}


def clocks(num_envs, way, choices=False, says=None):
    mode = "SameStep" if way == "Tensors" else way
    env = SyncVectorEnv([functools.partial(Clock, choices)] * num_envs, autoreset_mode=mode)
    if says is not None:
        env.metadata = says
    return InTensors(env) if way == "Tensors" else env


for way in [*WAYS, "Tensors"]:
    gym.register(f"{way}-v0", vector_entry_point=clocks, kwargs=dict(way=way))
    gym.register(f"{way}Choices-v0", vector_entry_point=clocks, kwargs=dict(way=way, choices=True))
gym.register("Silent-v0", vector_entry_point=clocks, kwargs=dict(way="SameStep", says={}))
WRONG = dict(way="SameStep", says={"autoreset_mode": "NextStep"})
gym.register("Wrong-v0", vector_entry_point=clocks, kwargs=WRONG)


@functools.cache
def opened(name, kind="continuous"):
    make = functools.partial(tasks.make_env, name)
    return make, tasks.read_spaces(make, kind)


@given(st.sampled_from(WAYS), st.integers(1, 4), st.integers(0, 2**32 - 1))
def test_each_real_step_is_a_transition_and_none_is_lost(way, copies, seed):
    with tasks.open_copies(*opened(f"{way}Choices-v0", "discrete"), seed, copies) as collector:
        expected = np.zeros(copies)
        for _ in range(12):
            obs, masks = collector.observe(), collector.masks()
            step = collector.step(masks.argmax(1))
            for k in np.flatnonzero(step.real):
                length, t = obs[k]
                assert t == expected[k] and step.next_obs[k].tolist() == [length, t + 1]
                assert step.next_mask[k].argmax() == (t + 1) % 2 and step.reward[k] == 1
                assert step.ended[k] == (t + 1 == length)
                assert step.terminated[k] == (t + 1 == length and length % 2 == 1)
                expected[k] = (t + 1) % length
        episodes = [figures for _, figures in collector.pop_finished(0)]
    assert len(episodes) >= 2 * copies
    assert all(each["return"] == each["length"] <= 5 for each in episodes)


@pytest.mark.parametrize("way", [*WAYS, "Tensors"])
def test_flash_sac_stores_only_transitions_and_resumes(way):
    chosen = dict(env=f"{way}-v0", num_envs=4, steps=60, warmup_steps=40, utd=1, eval_every=0)
    train(FLASH, stop_after=12, **chosen)
    run = train(FLASH, **chosen)
    saved = torch.load(run / "checkpoint.pt")["agent"]
    obs, next_obs = (saved[f"(buffer).columns.{k}"][: saved["(buffer).count"]] for k in (0, 3))
    terminal = saved["(buffer).columns.4"][: len(obs)] > 0
    known = ~terminal if way == "Tensors" else slice(None)
    assert len(obs) > 35 and (next_obs - obs)[known].unique(dim=0).tolist() == [[0, 1]]
    assert (obs[:, 1] < obs[:, 0]).all() and read_json(run / "result.json")["return_mean"] <= 5


def test_tensors_stay_tensors_only_for_a_script_that_asks():
    for tensors, kind in ((True, torch.Tensor), (False, np.ndarray)):
        with tasks.open_copies(*opened("Tensors-v0"), 0, 2, tensors=tensors) as collector:
            assert isinstance(collector.observe(), kind)
            assert isinstance(collector.step(torch.zeros(2, 1)).next_obs, kind)


@pytest.mark.parametrize("name", [PPO, "online/ppo_discrete.py", "online/pqn.py"])
def test_an_on_policy_script_learns_from_no_reset(name, monkeypatch):
    agent, seen = script(name).Agent, []
    update = agent.update
    monkeypatch.setattr(
        agent, "update", lambda self, x: seen.append(x.obs.clone()) or update(self, x)
    )
    chosen = dict(env="NextStep-v0", normalize_obs=False)
    if name != PPO:
        chosen = dict(env="NextStepChoices-v0", normalize=False)
    run = train(name, num_envs=4, steps=256, **chosen)
    length, step = torch.cat(seen).T
    assert (step < length).all() and any("episode/return" in row for row in metrics(run))


@pytest.mark.parametrize(
    ("name", "cause"), [("Silent", "does not say"), ("Wrong", "that step paid")]
)
def test_a_simulator_that_misleads_about_its_resets_is_refused(name, cause):
    with pytest.raises(UserError, match=cause):
        train(PPO, env=f"{name}-v0", num_envs=4)


def test_a_task_with_both_forms_is_batched_only_from_many_copies_and_without_wrappers():
    make, spaces = opened("CartPole-v1", "discrete")
    for copies, exact in ((4, True), (16, False)):
        with tasks.open_copies(make, spaces, 0, copies) as collector:
            assert collector.progress.exact == exact
    with tasks.open_copies(lambda: make(), spaces, 0, 16) as collector:  # which takes no keywords
        assert collector.progress.exact
    wrapped = tasks.read_spaces(lambda: gym.wrappers.ClipReward(make(), 0, 0.5), "discrete")
    assert "batched_from" not in wrapped


@pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="needs the envpool extra")
def test_envpool_repeats_under_a_seed():
    chosen = dict(
        env="envpool:Pendulum-v1", num_envs=4, rollout_steps=256, steps=1024, eval_every=0
    )
    one, again, other = (train(PPO, k, seed=int(k) // 2, **chosen) for k in "012")
    assert metrics(one) == metrics(again) != metrics(other)
    assert [row["episode/length"] for row in metrics(one) if "episode/length" in row] == [200] * 4


@pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="needs the dmc extra")
def test_deepmind_control_under_its_usual_names():
    seen = []
    for name, seed in [("hopper-hop", 1), ("dm_control/hopper-hop-v0", 1), ("hopper-hop", 2)]:
        with tasks.make_env(name) as env:
            seen.append(env.reset(seed=seed)[0].tolist())
    assert seen[0] == seen[1] != seen[2] and len(seen[0]) == 15
    run = train("online/td3_continuous.py", env="cartpole-swingup", steps=4, eval_every=0)
    assert 0 < read_json(run / "result.json")["return_mean"] < 1000
    with tasks.make_env("pendulum-swingup") as env:
        env.reset(seed=0)
        ends = [env.step(np.zeros(1))[2:4] for _ in range(1000)]
    assert ends == [(False, False)] * 999 + [(False, True)]
    with pytest.raises(UserError, match="cheetah-run"):
        tasks.make_env("cheetah-runn")
