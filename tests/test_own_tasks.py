"""A user's own task is played and scored rightly, and its data is checked against it."""

import struct
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from onefile_rl import data, tasks
from onefile_rl.messages import UserError
from onefile_rl.tasks import wrappers


class Cart(gym.Env):
    """A position and a speed that the first action drives, and a heat that the second does."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.x = self.np_random.uniform([-3, -0.1, 20], [3, 0.1, 21])
        return np.float32(self.x), {}

    def step(self, action):
        self.t += 1
        self.action = action
        self.x = self.x + np.array([self.x[1], 0.05 * action[0], 0.3 * action[1]])
        return np.float32(self.x), 1.0, *self.ending()

    def ending(self):
        return False, False, {}


@pytest.fixture
def task(monkeypatch):
    """Registers Cart, with these attributes in place of its own."""

    def register(limit=20, **changes):
        spec = gym.envs.registration.EnvSpec("Mine-v0", type("Mine", (Cart,), changes))
        spec.max_episode_steps = limit
        monkeypatch.setitem(gym.registry, "Mine-v0", spec)
        return "Mine-v0"

    return register


def play(env, seed=0):
    """An episode's return and success."""
    env.reset(seed=seed)
    total, over = 0, False
    while not over:
        _, reward, terminated, truncated, info = env.step(np.zeros(2))
        total += reward
        over = terminated or truncated
    return total, info["success"]


def record(name="Mine-v0", episodes=30, steps=20, start=None, gain=0.0, size=1.0):
    env, rng, rows = gym.make(name, disable_env_checker=True), np.random.default_rng(1), []
    for seed in range(episodes):
        obs, _ = env.reset(seed=1000 + seed)
        if start:
            obs = env.unwrapped.x = start(obs)
        for step in range(steps):
            action = rng.uniform(-size, size, env.action_space.shape) - gain * obs[1]
            action = action.clip(env.action_space.low, env.action_space.high)
            rows.append((obs, action, 1.0, False, step == steps - 1))
            obs = env.step(action)[0]
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def load(arrays, name="Mine-v0", **changes):
    np.savez("d.npz", **{key: x for key, x in (arrays | changes).items() if x is not None})
    return data.load(name, "d.npz")


class Echo(torch.nn.Linear):
    """Acts with two of the numbers that it sees."""

    def act(self, obs):
        return obs[:, 1:]


# ---- Playing ----

REPORTS = {  # what the task says at each step, and whether that makes the episode a success
    "only when won": ({20: True}, True),
    "never": ({}, None),
    "only as it happens": ({7: np.True_}, True),
    "at the goal, and off it again": ({7: True, 8: False}, False),
    "in an array": ({20: np.array([1.0])}, True),
}


@pytest.mark.parametrize("case", REPORTS)
def test_success_is_the_tasks_latest_word_on_the_episode(task, case):
    reports, expected = dict(REPORTS[case][0]), REPORTS[case][1]

    def ending(self):
        return False, False, {"is_success": reports.pop(self.t)} if self.t in reports else {}

    env = tasks.make_env(task(ending=ending, scored_by_success=True))
    assert play(env) == (20, expected)
    assert tasks.normalized_score(env, 20, expected) == (expected and 100 * expected)
    assert play(env) == (20, None)  # nothing is left over from the episode before


def test_a_task_that_ends_its_own_long_episodes_is_played_whole(task):
    name = task(limit=None, ending=lambda self: (False, self.t == 10_050, {}))
    assert play(tasks.make_env(name))[0] == 10_050


def test_a_task_that_never_ends_is_refused_before_training(task, monkeypatch):
    monkeypatch.setattr(wrappers, "LONGEST_EPISODE", 2000)
    task(limit=None)
    with pytest.raises(UserError, match=r"not ended after 2,000 steps.*max_episode_steps"):
        load(record())


def test_a_large_seed_fits_a_c_int_but_gymnasiums_tasks_get_it_whole(task):
    def reset(self, seed=None, options=None):
        struct.pack("<i", seed)
        return Cart.reset(self, seed=seed)

    env, seed = tasks.make_env(task(reset=reset)), 2**31 + 5
    assert np.array_equal(env.reset(seed=seed)[0], Cart().reset(seed=5)[0])
    pendulums = tasks.make_env("Pendulum-v1"), gym.make("Pendulum-v1")
    assert np.array_equal(*(each.reset(seed=seed)[0] for each in pendulums))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(-0.1, 0.1, (2,), np.float32), [0.1, -0.1]),
        (Box(-1, 3, (2,), np.float64), [2.6, -1]),
        (Box(0, 9, (2,), np.uint8), [3, 0]),
        (Box(-9, 9, (2, 1), np.int64), [[3], [-7]]),
    ],
)
def test_an_action_arrives_in_the_tasks_own_type_and_bounds(task, space, expected):
    def step(self, action):
        self.action = action
        return self.x, 0, False, False, {}

    env = tasks.make_env(task(action_space=space, step=step))
    env.reset(seed=0)
    env.step(np.array([2.6, -7.0]))
    found = env.unwrapped.action
    assert found.dtype == space.dtype and np.array_equal(found, np.array(expected, space.dtype))
    with pytest.raises(UserError, match="NaN or infinity for an action"):
        env.step(np.array([np.nan, 0]))


@pytest.mark.parametrize("where", ["nowhere", "reset", "step"])
def test_a_task_that_ignores_its_seed_is_noticed(task, where):
    rng = np.random.default_rng(42)

    def reset(self, seed=None, options=None):
        return Cart.reset(self, seed=int(rng.integers(1000)) if where == "reset" else seed)

    def step(self, action):
        return Cart.step(self, action + (where == "step") * rng.normal(0, 0.1))

    name = task(reset=reset, step=step)
    assert load(record(name)).spaces["seeding"] == ("seed" if where == "nowhere" else "none")


def test_a_policy_may_keep_observations_that_the_task_overwrites(task):
    def step(self, action):
        self.x += 1
        return self.x, 0.0, False, False, {}

    env = tasks.make_env(task(step=step))
    env.reset(seed=0)
    first, second = env.step(np.zeros(2))[0], env.step(np.zeros(2))[0]
    np.testing.assert_allclose(second - first, 1)


def returning(outcome):
    return dict(step=lambda self, action: (Cart.step(self, action), outcome(self))[1])


ALLOWED = {
    "a reward in an array": returning(lambda s: (s.x, np.array([1.0]), np.array([False]), 0, {})),
    "lists and integers": returning(lambda s: (list(s.x), 1, 0, 0, {})),
}


@pytest.mark.parametrize("case", ALLOWED)
def test_what_gymnasium_allows_works(task, case):
    assert play(tasks.make_env(task(**ALLOWED[case]))) == (20, None)


BROKEN = {
    "unexpected keyword argument 'seed'": dict(reset=lambda self: None),
    "expected 5, got 4": returning(lambda s: (s.x, 1.0, False, {})),
    r"shape \(4,\)": returning(lambda s: (np.zeros(3 + (s.t == 10)), 1.0, False, False, {})),
    "infinity in an observation": returning(lambda s: (np.array([None, 1, 1]), 1.0, 0, 0, {})),
    "array of size 1": returning(lambda s: (s.x, s.x, False, False, {})),
    "infinity in a reward": returning(lambda s: (s.x, np.nan, False, False, {})),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_task_is_refused_before_training(task, message):
    arrays = record(task())
    with pytest.raises(UserError, match=message):
        load(arrays, task(**BROKEN[message]))


def test_a_module_is_found_in_the_working_folder_and_its_errors_are_named():
    Path("my_sim.py").write_text("import no_such_simulator")
    with pytest.raises(UserError, match=r"'no_such_simulator' \(my_sim.py, line 1"):
        tasks.make_env("my_sim:Sim-v0")


def test_a_task_can_bring_its_data_and_scores_and_keeps_its_arrays(task):
    arrays = {key: np.float32(x) for key, x in record(task()).items()}
    before = {key: x.copy() for key, x in arrays.items()}
    extras = dict(ref_min_score=5.0, ref_max_score=25.0, task_version=3)
    name = task(get_dataset=lambda self, path=None: arrays, **extras)
    dataset = data.load(name)
    assert dataset.source["task_version"] == 3 and dataset.lengths.tolist() == [20] * 30
    assert all(np.array_equal(arrays[key], before[key]) for key in before)
    assert tasks.normalized_score(tasks.make_env(name), 10, None) == 25


# ---- The data's actions and still columns ----


@pytest.mark.parametrize(
    ("bounds", "size", "shift", "expected"),
    [
        ((-100, 100), 1, 0, (-1.5, 1.5)),
        ((0, 5000), 1, 3000, (2998.5, 3001.5)),
        ((0, np.inf), 1, 3000, (2998.5, 3001)),
        ((-np.inf, np.inf), 1, 0, (-1, 1)),
        ((-100, 100), 0, 7, (6.5, 7.5)),
        ((-5, 5), 1, 0, (-5, 5)),  # not far wider, so fine-tuning may explore it all
        ((16, 30), 3, 20, (16, 30)),
    ],
)
def test_bounds_far_wider_than_the_data_give_way_to_its_range(task, bounds, size, shift, expected):
    arrays = record(task(action_space=Box(-np.inf, np.inf, (2,))), size=size)
    actions = arrays["actions"] + shift

    def step(self, action):
        return Cart.step(self, action - shift)

    dataset = load(arrays, task(action_space=Box(*bounds, (2,)), step=step), actions=actions)
    found = dataset.spaces["action_low"], dataset.spaces["action_high"]
    np.testing.assert_allclose(found, np.c_[expected, expected], atol=0.02)
    restored = tasks.Policy(Echo(1, 1), dataset.spaces).to_task(dataset.columns["action"])
    np.testing.assert_allclose(restored, actions, atol=1e-3)


def test_a_benchmark_keeps_its_bounds_and_all_its_columns():
    obs = np.c_[np.zeros(60), np.sin(np.arange(600) / 99).reshape(60, 10)]
    arrays = dict(observations=obs, actions=0.01 * obs[:, 1:4], rewards=obs[:, 0])
    spaces = load(arrays, "hopper", terminals=obs[:, 0], timeouts=obs[:, 0]).spaces
    assert spaces["action_high"] == [1] * 3 and "limits" not in spaces


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_a_column_that_is_still_in_the_data_is_held_there(task, jitter):
    arrays = record(task())
    arrays["observations"][:, 2] = 0.5 + jitter * np.random.default_rng(0).uniform(-1, 1, 600)
    spaces = load(arrays).spaces
    drifted = np.array([[0, 0.3, 0.9], [0, 0.3, 0.5 + jitter / 2]])
    held = tasks.Policy(Echo(1, 1), spaces)(drifted)
    np.testing.assert_allclose(held, [[0.3, 0.5 + jitter], [0.3, 0.5 + jitter / 2]], atol=1e-5)
    del spaces["limits"]  # as in a run that was stored without it
    np.testing.assert_allclose(tasks.Policy(Echo(1, 1), spaces)(drifted), drifted[:, 1:])


# ---- The data's observations ----


def running(obs):
    """As gymnasium.wrappers.NormalizeObservation would have saved them."""
    count = np.arange(1, len(obs) + 1)[:, None]
    mean = obs.cumsum(0, float) / count
    variance = np.square(obs, dtype=float).cumsum(0) / count - mean**2
    return (obs - mean) / np.sqrt(variance + 1e-8)


FOREIGN = {
    "standardised": (lambda x: (x - x.mean(0)) / x.std(0), "normalised"),
    "by running statistics": (running, "(normalised|on a scale)"),
    "scaled to [0, 1]": (lambda x: (x - x.min(0)) / np.ptp(x, axis=0), "column 0 is on a scale"),
    "centimetres": (lambda x: x * [100, 1, 1], "column 0 is on a scale about"),
    "tenths": (lambda x: x * [1, 1, 0.1], r"column 2 is on a scale about 0\.1 times"),
    "swapped": (lambda x: x[:, [1, 0, 2]], r"another order. Columns \[0, 1\]"),
    "rotated": (lambda x: x[:, [2, 0, 1]], r"behave as the task's \[2, 0, 1\]"),
}


@pytest.mark.parametrize("case", FOREIGN)
def test_observations_that_are_not_the_tasks_are_refused_with_the_cause(task, case):
    change, cause = FOREIGN[case]
    arrays = record(task(), episodes=100)
    with pytest.raises(UserError, match=f"observations are not the task's: .*{cause}"):
        load(arrays, observations=change(arrays["observations"]))


def test_observations_outside_the_box_are_refused_unless_the_task_oversteps_it_too(task):
    arrays = record(task(observation_space=Box(-99, 99, (3,))))
    with pytest.raises(UserError, match="column 2 spans 29"):
        load(arrays, observations=arrays["observations"] + [0, 0, 273])
    assert load(arrays, task(observation_space=Box(-1, 1, (3,)))).lengths.sum() == 600


@pytest.mark.parametrize("gain", [0, 8])
@pytest.mark.parametrize(
    "start",
    [
        lambda x: x,
        lambda x: x * [10, 1, 1],
        lambda x: x * [0.01, 0.01, 1],
        lambda x: np.zeros(3),
        lambda x: np.add(x, [50, 0, -20]),
        lambda x: x[[2, 1, 0]],
    ],
)
def test_honest_data_may_start_anywhere(task, start, gain):
    assert load(record(task(), start=start, gain=gain)).lengths.sum() == 600


def test_shuffled_rows_are_refused_unless_the_tasks_own_steps_are_unrelated(task):
    arrays = record(task())
    arrays["observations"] = np.random.default_rng(0).permutation(arrays["observations"])
    with pytest.raises(UserError, match="time order"):
        load(arrays)
    name = task(step=lambda self, action: (self.reset()[0], 1.0, False, False, {}))
    assert load(record(), name).lengths.sum() == 600


# ---- A file without timeouts ----


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(("steps", "limit"), [(12, 20), (10, 20), (40, 20), (12, None), (20, 20)])
def test_without_timeouts_only_ends_that_the_data_bears_out_are_taken(task, steps, limit, shifted):
    name = task(limit=limit, ending=lambda self: (False, self.t >= 50, {}))
    arrays = record(steps=steps) | {"timeouts": None}
    if shifted:  # next observations that run on across the resets tell nothing
        arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    if steps == limit:
        assert load(arrays, name).lengths.tolist() == [20] * 30
    else:
        with pytest.raises(UserError, match="Add 'timeouts'"):
            load(arrays, name)
