"""People's own files and Minari datasets are read right, or refused."""

import importlib.util
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import onefile_rl.data
from helpers import write_hdf5
from onefile_rl import tasks
from onefile_rl.messages import UserError
from onefile_rl.readers.episodes import check_order

TASK = "toy_tasks:Steer-v0"


def load(path, env):
    return onefile_rl.data.load(env, path and str(path))


def episodes(*shapes, seed=0):
    """Random walks, from (length, whether it is terminal), in float64 and D4RL's names."""
    rng, parts = np.random.default_rng(seed), []
    for length, terminal in shapes:
        walk = rng.normal(size=2) + 0.1 * rng.normal(size=(length + 1, 2)).cumsum(0)
        last = np.arange(length) == length - 1
        actions, rewards = rng.uniform(-1, 1, (length, 2)), rng.normal(size=length)
        parts.append(
            (walk[:-1], walk[1:], actions, rewards, last & terminal, last & (not terminal))
        )
    keys = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
    return {
        key: np.concatenate(column)
        for key, column in zip(keys, zip(*parts, strict=True), strict=True)
    }


def without(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


def read(arrays, kind="hdf5"):
    if kind == "hdf5":
        return load(write_hdf5(Path("d.hdf5"), arrays), TASK)
    (np.savez if kind == "npz" else np.savez_compressed)(
        "d.npz", **arrays, infos=np.array([{}], object)
    )
    return load("d.npz", TASK)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shapes=st.lists(st.tuples(st.integers(2, 10), st.booleans()), min_size=2, max_size=6),
    kind=st.sampled_from(["hdf5", "npz", "compressed npz"]),
    terminals=st.sets(st.sampled_from(["terminals", "terminations"]), min_size=1),
    ends=st.sets(st.sampled_from(["timeouts", "truncations", "episode_terminals"]), min_size=1),
    next_type=st.sampled_from([None, np.float16, np.float32, np.float64]),
    flag_type=st.sampled_from([bool, np.uint8, np.float32]),
)
def test_every_form_and_spelling_gives_the_same_transitions(
    shapes, kind, terminals, ends, next_type, flag_type
):
    clean = without(episodes(*shapes), *([] if next_type else ["next_observations"]))
    other = without(clean, "terminals", "timeouts") | {
        key: clean["terminals"].astype(flag_type) for key in terminals
    }
    for key in ends:
        other[key] = (
            clean["timeouts"] | (clean["terminals"] & (key == "episode_terminals"))
        ).astype(flag_type)
    if next_type:
        other["next_observations"] = clean["next_observations"].astype(next_type)
    expected, found = read(clean), read(other, kind)
    assert found.lengths.tolist() == [length for length, _ in shapes]
    np.testing.assert_array_equal(found.returns, expected.returns)
    for name, column in found.columns.items():
        rounding = 1e-3 if (name, next_type) == ("next_obs", np.float16) else 0
        np.testing.assert_allclose(column, expected.columns[name], rtol=rounding, atol=rounding)


CLEAN = episodes(*[(10, False)] * 12)


def test_a_run_of_terminal_rows_inside_an_episode_keeps_every_transition():
    # https://github.com/takuseno/d3rlpy/issues/166
    arrays = without(CLEAN, "timeouts", "next_observations") | {
        "episode_terminals": CLEAN["timeouts"]
    }
    arrays["terminals"] = np.isin(np.arange(120), [4, 5, 6])
    data = read(arrays)
    assert data.lengths.tolist() == [10] * 12 and data.columns["terminal"].sum() == 3
    np.testing.assert_array_equal(
        data.columns["next_obs"][:9], np.float32(CLEAN["observations"][1:10])
    )


def test_stray_rows_have_no_return():
    arrays = without(
        episodes((10, False), (1, False), (1, False), (6, True), (10, False)), "timeouts"
    )
    data = read(arrays)
    expected = [arrays["rewards"][rows].sum() for rows in (slice(10), slice(12, 18), slice(18, 28))]
    assert data.lengths.tolist() == [10, 1, 1, 6, 10]
    assert data.returns[np.isfinite(data.returns)] == pytest.approx(expected, abs=1e-5)


def in_turn(count, *dropped):
    arrays = without(episodes(*[(60, False)] * count), *dropped)
    return {
        key: x.reshape(count, 60, -1).swapaxes(0, 1).reshape(x.shape) for key, x in arrays.items()
    }


def random_rows():
    rng = np.random.default_rng(0)
    arrays = dict(
        observations=rng.random((1000, 2)), actions=rng.random((1000, 2)), rewards=rng.random(1000)
    )
    return arrays | dict(terminals=rng.integers(2, size=1000))


REFUSED_FILES = {
    **{
        f"{n} environments": (in_turn(n, "next_observations"), f"{n} environments in turn")
        for n in (2, 3, 16)
    },
    "environments, with next observations": (in_turn(4), "not in time order.*\n.*convert.py"),
    "two spellings that disagree": (
        CLEAN | {"terminations": CLEAN["timeouts"]},
        "'terminals' and 'terminations'",
    ),
    "robomimic": (
        {"data/demo_0/actions": np.zeros((5, 2))},
        "named 'observations'.*\n.*convert.py",
    ),
    "dones": (without(CLEAN, "terminals") | {"dones": CLEAN["timeouts"]}, "named 'terminals'"),
    # https://github.com/takuseno/d3rlpy/issues/127
    "random rows and flags": (random_rows(), "time order"),
    # https://github.com/takuseno/d3rlpy/issues/18
    "one more observation": (
        CLEAN | {"observations": np.zeros((121, 2))},
        "120 rows but 'observations' has 121",
    ),
    # https://github.com/takuseno/d3rlpy/issues/391
    "observations for terminals": (
        CLEAN | {"terminals": CLEAN["observations"]},
        "'terminals' has 2 dimensions",
    ),
    # https://github.com/google-deepmind/dm_control/issues/34
    "an array that the task reused": (
        CLEAN | {"observations": CLEAN["next_observations"]},
        "rarely the next row",
    ),
}


@pytest.mark.parametrize("case", REFUSED_FILES)
def test_a_file_is_refused_with_the_cause(case):
    arrays, message = REFUSED_FILES[case]
    with pytest.raises(UserError, match=message):
        read(arrays)


def test_a_csv_and_a_damaged_or_pickled_npz_are_refused():
    # https://github.com/takuseno/d3rlpy/issues/386
    np.savetxt("data.csv", CLEAN["observations"], delimiter=",")
    np.savez("pickled.npz", **CLEAN | {"observations": np.array([{}] * 120)})
    np.savez_compressed("whole.npz", **CLEAN)
    whole = Path("whole.npz").read_bytes()
    Path("cut.npz").write_bytes(whole[:2000])
    Path("zeroed.npz").write_bytes(whole[:500] + bytes(200) + whole[700:])
    messages = {
        "data.csv": "it is a table",
        "pickled.npz": "Object arrays",
        "cut.npz": "cut short",
    }
    for name, message in (messages | {"zeroed.npz": ""}).items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            load(name, TASK)


def test_real_trajectories_are_not_taken_for_environments_in_turn(data):
    for path in [
        *data.glob("rollouts/*.hdf5"),
        *data.glob("d4rl-excerpts/*.hdf5"),
        *data.glob("maze2d/*.hdf5"),
    ]:
        with h5py.File(path) as file:
            obs, last = file["observations"][:5000], file["terminals"][:5000].ravel() != 0
        assert check_order(np.float32(obs), last, smooth=True) is None


# ---- Minari ----

gym.register("Recorded-v0", "toy_tasks:Steer", max_episode_steps=10)


class Nested(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Keys out of order, a tuple and a discrete part."""

    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        pair = gym.spaces.Tuple([gym.spaces.Discrete(2), env.observation_space])
        self.observation_space = gym.spaces.Dict([("z", env.observation_space), ("a", pair)])

    def observation(self, obs):
        return {"z": obs, "a": (int(obs[0] > 0), 2 * obs)}


class Monitor(gym.Wrapper):
    """Like Stable-Baselines3's, it cannot be rebuilt from a spec."""


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return (
        tuple(map(stacked, zip(*rows, strict=True)))
        if isinstance(rows[0], tuple)
        else np.array(rows)
    )


def record(wrap, keep=lambda obs: obs, **options):
    """Stores three episodes, and gives the flat observations that the environment itself gave.

    Minari's own collector needs JAX, so the episodes go in as buffers."""
    env, buffers, seen = wrap(gym.make("Recorded-v0")), [], []
    env.action_space.seed(0)
    for seed in range(3):
        first, _ = env.reset(seed=seed)
        actions = np.array([env.action_space.sample() for _ in range(10)])
        later, rewards, terminations, truncations, _ = zip(*map(env.step, actions), strict=True)
        seen += [gym.spaces.flatten(env.observation_space, obs) for obs in (first, *later[:-1])]
        flags = dict(terminations=list(terminations), truncations=list(truncations))
        obs = keep(stacked([first, *later]))
        buffers.append(
            EpisodeBuffer(observations=obs, actions=actions, rewards=list(rewards), **flags)
        )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("mine-v0", buffers, env=env, **options)
    return np.float32(seen)


WRAPPERS = {
    "none": lambda env: env,
    "nested spaces": Nested,
    "rescaled actions": lambda env: gym.wrappers.RescaleAction(env, 0.0, 5.0),
    # https://github.com/Farama-Foundation/Minari/issues/307
    "stacked frames": lambda env: gym.wrappers.FrameStackObservation(env, 3),
    "Monitor": Monitor,  # https://github.com/Farama-Foundation/Minari/issues/302
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_recorded_minari_set_is_read_for_its_own_environment(wrapper):
    seen = record(WRAPPERS[wrapper])
    np.testing.assert_array_equal(load(None, "mine-v0").columns["obs"], seen)
    with tasks.make_env("mine-v0") as env:
        np.testing.assert_array_equal(np.float32(env.reset(seed=0)[0]).ravel(), seen[0])
        assert env.action_space.high[0] == (5 if wrapper == "rescaled actions" else 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minaris_arrow_format_is_read_or_its_package_is_named():
    if importlib.util.find_spec("pyarrow"):
        seen = record(Nested, data_format="arrow")
        np.testing.assert_array_equal(load(None, "mine-v0").columns["obs"], seen)
        return
    record(Nested)
    path = Path("minari_datasets_path/mine-v0/data/metadata.json")
    path.write_text(path.read_text().replace('"hdf5"', '"arrow"'))
    for dataset, env in ((None, "mine-v0"), (path.parent, TASK)):
        with pytest.raises(UserError, match=r"pip install .minari\[arrow\]"):
            load(dataset, env)


SUBSET = dict(keep=lambda obs: obs[:, :1], observation_space=gym.spaces.Box(-np.inf, np.inf, (1,)))
REFUSED_SETS = {
    "running statistics": (
        gym.wrappers.NormalizeObservation,
        {},
        "NormalizeObservation, whose statistics are lost",
    ),
    "a wrapper that cannot be rebuilt": (Doubled, {}, "Doubled wrapper does not inherit"),
    "a function in a wrapper": (
        lambda env: gym.wrappers.TransformReward(env, abs),
        {},
        "does not record its env",
    ),
    # https://github.com/Farama-Foundation/Minari/issues/57
    "part of the observation": (lambda env: env, SUBSET, "not the task's 2 numbers"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", REFUSED_SETS)
def test_a_minari_set_is_refused_with_the_cause(case):
    wrap, options, message = REFUSED_SETS[case]
    record(wrap, **options)
    with pytest.raises(UserError, match=message):
        load(None, "mine-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_set_is_not_read_in_another_tasks_units():
    record(lambda env: gym.wrappers.RescaleAction(env, -0.5, 0.5))
    with pytest.raises(UserError, match="its actions are in Box"):
        load("minari_datasets_path/mine-v0", TASK)
