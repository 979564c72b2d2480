"""tools/convert.py: known episodes, written in other layouts, come back as they were."""

import contextlib
import io
import itertools
import pickle
import resource
import shlex
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import ROOT, python
from onefile_rl.data import load
from onefile_rl.tools import convert

COLUMNS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")


def episode(rng, length, terminal):
    """A smooth path from a random start, in Pendulum's spaces."""
    walk = rng.normal(size=3) + 0.03 * rng.normal(size=(length + 1, 3)).cumsum(0)
    path = np.float32(walk / 4)
    last = np.arange(length) == length - 1
    return {
        "observations": path[:-1],
        "actions": rng.uniform(-2, 2, (length, 1)).astype(np.float32),
        "rewards": rng.normal(size=length).astype(np.float32),
        "terminals": last & terminal,
        "timeouts": last & (not terminal),
        "next_observations": path[1:],
    }


def episodes(*lengths, seed=0):
    """Every second one ends in a terminal."""
    rng = np.random.default_rng(seed)
    return [episode(rng, length, bool(number % 2)) for number, length in enumerate(lengths)]


def end_to_end(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def side_by_side(streams):
    """Indexed [time, environment], and cut at the shortest."""
    steps = min(len(stream["rewards"]) for stream in streams)
    return {key: np.stack([stream[key][:steps] for stream in streams], 1) for key in streams[0]}


def in_turn(arrays):
    return {key: array.reshape(-1, *array.shape[2:]) for key, array in arrays.items()}


def without(arrays, *keys):
    return {key: array for key, array in arrays.items() if key not in keys}


def three_envs():
    """Each has 60 steps, in whole episodes."""
    return [
        end_to_end(episodes(*each, seed=k))
        for k, each in enumerate([(25, 35), (40, 9, 11), (12, 18, 30)])
    ]


def run(*words):
    """Its output, and its error if any."""
    with mock.patch.object(sys, "argv", ["tools/convert.py", *map(str, words)]):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                convert.main()
            except SystemExit as stop:
                return printed.getvalue(), stop.code
        return printed.getvalue(), None


def converted(source, *flags):
    """The file that the suggested command writes."""
    description, error = run(source, *flags)
    assert error is None and "To convert it" in description, error or description
    words = shlex.split(description.splitlines()[-1])
    assert words[:2] == ["python", "tools/convert.py"]
    assert run(*words[2:])[1] is None
    assert "To convert it" not in run(words[-1])[0]
    return Path(words[-1])


def read(path):
    with h5py.File(path) as file:
        return {key: file[key][:] for key in file}


def assert_same(path, expected):
    found = read(path)
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=1e-6, err_msg=key)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def saved(arrays, name="data.npz"):
    np.savez(name, **arrays)
    return Path(name)


def test_a_description_has_the_figures():
    parts = episodes(30, 12, 20)
    write_hdf5("data.hdf5", end_to_end(parts))
    description, error = run("data.hdf5")
    assert error is None and "episodes: 3 (1 end in a terminal, 0 are unfinished" in description
    assert "steps: 62\n  lengths: 12 to 30" in description
    assert f"mean {np.mean([part['rewards'].sum() for part in parts]):.1f}" in description
    assert description.endswith("Its layout needs no conversion.\n")
    assert [path.name for path in Path().iterdir()] == ["data.hdf5"]


@settings(max_examples=40)
@given(
    lengths=st.lists(st.lists(st.integers(20, 35), min_size=3, max_size=4), min_size=2, max_size=7),
    layout=st.sampled_from(["in turn", "time first", "environment first"]),
    with_next=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_vector_environments_give_their_own_transitions(lengths, layout, with_next, seed):
    arrays = side_by_side(
        [end_to_end(episodes(*each, seed=[seed, k])) for k, each in enumerate(lengths)]
    )
    by_env = {key: array.swapaxes(0, 1) for key, array in arrays.items()}
    truth = in_turn(by_env)
    stored = {"in turn": in_turn(arrays), "time first": arrays, "environment first": by_env}[layout]
    with tempfile.TemporaryDirectory() as folder:
        found = read(
            converted(
                saved(stored if with_next else without(stored, COLUMNS[-1]), f"{folder}/data.npz")
            )
        )

    for key in COLUMNS[:5]:
        np.testing.assert_array_equal(found[key], truth[key])
    # An environment's last episode has no flag, and must not run on into the next environment's
    ends = truth["terminals"] | truth["timeouts"]
    edges = np.arange(1, len(lengths)) * len(arrays["rewards"]) - 1
    for row in edges[~ends[edges]]:
        assert not np.allclose(found["next_observations"][row], found["observations"][row + 1])


def test_the_scripts_read_what_was_converted_and_count_no_fragment():
    parts = [episodes(20, 30, 25, seed=1), episodes(35, 40, seed=2)]
    arrays = side_by_side([end_to_end(each) for each in parts])
    cut = {key: array[:60] for key, array in arrays.items()}
    path = converted(saved(without(in_turn(cut), "next_observations")))
    data = load("Pendulum-v1", str(path))
    returns = [part["rewards"].sum() for part in (*parts[0][:2], parts[1][0])]
    np.testing.assert_allclose(data.returns[~np.isnan(data.returns)], returns, atol=1e-4)
    assert data.lengths.tolist() == [20, 30, 10, 35, 25]


@pytest.mark.parametrize("with_next", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_autoreset_rows_are_dropped_and_no_others(mode, sparse, with_next):
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=20)

    envs = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)
    envs.action_space.seed(0)
    obs, rows = envs.reset(seed=0)[0], []
    for _ in range(63 if mode == "NextStep" else 60):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        rows.append(
            (obs, action, reward * truncated if sparse else reward, terminated, truncated, next_obs)
        )
        obs = next_obs
    names = ["obs", "actions", "rewards", "terminations", "truncations"] + ["next_obs"] * with_next
    arrays = dict(zip(names, map(np.stack, zip(*rows, strict=True)), strict=False))

    found = read(converted(saved(in_turn(arrays))))

    assert np.flatnonzero(found["timeouts"]).tolist() == list(range(19, 180, 20))
    if with_next:
        unknown = (found["next_observations"] == found["observations"]).all(1)
        np.testing.assert_array_equal(unknown, found["timeouts"] & (mode == "SameStep"))
    pendulum = make().unwrapped
    for row in np.flatnonzero(~found["timeouts"]):
        cos, sin, speed = found["observations"][row]
        pendulum.state = np.arctan2(sin, cos), speed
        np.testing.assert_allclose(
            pendulum.step(found["actions"][row])[0], found["observations"][row + 1], atol=1e-4
        )


def with_resets(stream, ends):
    """At `ends`, the next observation is the first of the following episode, recorded or not."""
    unrecorded = np.full((1, 3), 0.9, np.float32)
    following = np.concatenate([stream["observations"][1:], unrecorded])
    reached = np.where(ends[:, None], following, stream["next_observations"])
    return stream | {"next_observations": reached}


@pytest.mark.parametrize("layout", ["axes", "in turn", "one more observation", "one environment"])
@pytest.mark.parametrize("mended_timeouts", [False, True])
def test_no_next_observation_comes_from_after_a_same_step_reset(layout, mended_timeouts):
    streams = three_envs()[1:2] if layout == "one environment" else three_envs()
    mended_timeouts &= layout != "one more observation"  # which has no room for them
    lost = [each["terminals"] | (each["timeouts"] & (not mended_timeouts)) for each in streams]
    if mended_timeouts:  # nothing can show a reset after a stream's last terminal
        lost = [np.append(ends[:-1], False) for ends in lost]
    arrays = side_by_side(list(map(with_resets, streams, lost)))
    if layout == "one more observation":
        arrays = without(arrays, "next_observations") | {"observations": all_seen(arrays)}
    elif layout != "axes":
        arrays = in_turn(arrays)
    truth, rows = end_to_end(streams), np.concatenate(lost)
    truth["next_observations"][rows] = truth["observations"][rows]
    assert_same(converted(saved(arrays)), truth)


def test_a_reset_that_no_later_row_confirms_is_seen_by_its_jump():
    streams = [episode(np.random.default_rng(k), 30, False) for k in range(4)]
    arrays = side_by_side([with_resets(each, each["timeouts"]) for each in streams])
    truth = end_to_end(streams)
    truth["next_observations"][truth["timeouts"]] = truth["observations"][truth["timeouts"]]
    assert_same(converted(saved(arrays)), truth)


def test_autoreset_is_asked_for_where_the_data_cannot_tell():
    arrays = without(side_by_side(three_envs()), "next_observations")
    arrays["observations"] = np.random.default_rng(0).normal(size=(60, 3, 30))
    arrays["rewards"] = arrays["terminals"] * 1.0
    path = saved(arrays)
    assert "--time-axis" in run(path)[1]
    assert "--autoreset" in run(path, "--time-axis", 0)[1]
    assert (
        len(read(converted(path, "--time-axis", 0, "--autoreset", "same-step"))["rewards"]) == 180
    )
    assert (
        len(read(converted(path, "--time-axis", 0, "--autoreset", "next-step"))["rewards"]) == 175
    )


def replay_buffer(streams):
    """Stable-Baselines3's, whose `dones` includes the timeouts, and actions are in [-1, 1]."""
    arrays = side_by_side(streams)
    dones = (arrays["terminals"] | arrays["timeouts"]).astype(np.float32)
    return without(arrays, "terminals") | {"dones": dones, "actions": arrays["actions"] / 2}


@pytest.mark.parametrize("envs", [1, 3])
def test_a_replay_buffer_that_never_filled(envs):
    streams = three_envs()[:envs]
    buffer = {
        key: np.concatenate([array, np.zeros_like(array)])
        for key, array in replay_buffer(streams).items()
    }
    assert "--action-low" in run(saved(buffer))[0]
    assert_same(converted("data.npz", "--action-low", -2, "--action-high", 2), end_to_end(streams))


def test_a_replay_buffer_that_wrapped_round():
    buffer = {key: np.roll(array, 17, 0) for key, array in replay_buffer(three_envs()).items()}
    path = saved(buffer | {"pos": 17, "full": True})
    assert_same(converted(path, "--action-low", -2, "--action-high", 2), end_to_end(three_envs()))


@pytest.mark.parametrize("key", ["dones", "episode_starts"])
def test_ends_at_a_common_length_are_time_limits(key):
    rng = np.random.default_rng(0)
    truth = end_to_end([episode(rng, length, length < 30) for length in (30, 12, 30, 30, 7)])
    ends = truth["terminals"] | truth["timeouts"]
    path = saved(
        without(truth, "terminals", "timeouts")
        | {key: ends if key == "dones" else np.roll(ends, 1)}
    )
    found = read(converted(path))
    assert np.flatnonzero(found["timeouts"]).tolist() == [29, 71, 101]
    assert np.flatnonzero(found["terminals"]).tolist() == ([41, 108] if key == "dones" else [41])
    assert not read(converted(path, "--horizon", 0))["timeouts"].any()
    assert not read(converted(path, "--no-terminals"))["terminals"].any()


def test_unmarked_time_limits_are_left_to_the_scripts_or_to_horizon():
    rng = np.random.default_rng(0)
    truth = without(end_to_end([episode(rng, 20, False) for _ in range(3)]), "next_observations")
    path = saved(without(truth, "timeouts", "terminals"))
    assert "Nothing marks the time limits" in run(path)[0]
    assert "timeouts" not in read(converted(path))
    assert_same(converted(path, "--horizon", 20), truth)


def test_episodes_that_resemble_each_other_are_not_taken_for_environments():
    jumpy = episode(np.random.default_rng(0), 20, False) | {
        "observations": np.random.default_rng(1).random((20, 3))
    }
    assert (
        "needs no conversion"
        in run(saved(without(end_to_end([jumpy] * 10), "next_observations")))[0]
    )


def robomimic(parts, path="demos.hdf5"):
    with h5py.File(path, "w") as file:
        for number, part in enumerate(parts):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(
                actions=part["actions"],
                rewards=part["rewards"],
                dones=part["terminals"].astype(int),
            )
            for group, key in (("obs", "observations"), ("next_obs", "next_observations")):
                demo[f"{group}/speed"], demo[f"{group}/angle"] = part[key][:, 2], part[key][:, :2]
                demo[f"{group}/camera"] = np.zeros((len(part[key]), 4, 4, 3), np.uint8)
        file["mask/valid"] = np.array(["demo_10", "demo_2"], "S")
    return path


def test_robomimics_demonstrations():
    parts = episodes(*range(5, 17))
    path = robomimic(parts)
    assert "left out: camera" in run(path)[0]
    assert_same(converted(path), end_to_end(parts))
    assert_same(converted(path, "--filter-key", "valid"), end_to_end([parts[2], parts[10]]))
    swapped = read(converted(path, "--obs-keys", "speed", "angle"))["observations"]
    np.testing.assert_array_equal(swapped, end_to_end(parts)["observations"][:, [2, 0, 1]])
    assert "has no 'torque' (it has: angle, camera, speed)" in run(path, "--obs-keys", "torque")[1]
    assert "no filter key 'train'" in run(path, "--filter-key", "train")[1]


def test_a_demonstration_that_goes_on_after_success_is_one_episode():
    parts = episodes(10, 12)
    parts[1]["terminals"][-5:] = True
    found = read(converted(robomimic(parts)))
    assert np.flatnonzero(found["episode_terminals"]).tolist() == [9, 21]
    assert np.flatnonzero(found["terminals"]).tolist() == [17, 18, 19, 20, 21]


@pytest.mark.parametrize("form", ["npz", "hdf5", "npy", "one more observation", "shifted"])
def test_a_folder_of_episodes(form):
    parts = episodes(*range(5, 17))
    folder = Path("my episodes; $(x)")
    folder.mkdir()
    (folder / "notes.txt").write_text("recorded on Monday")
    (folder / "._episode_1.npz").write_text("left by macOS")
    for number, part in enumerate(parts):
        arrays = without(part, "timeouts")
        if form in ("one more observation", "shifted"):
            arrays["observations"] = np.concatenate(
                [part["observations"], arrays.pop("next_observations")[-1:]]
            )
        if form == "shifted":
            arrays |= {
                key: np.insert(arrays[key], 0, 0, axis=0)
                for key in ("actions", "rewards", "terminals")
            }
        if form == "hdf5":
            write_hdf5(folder / f"episode_{number}.h5", arrays)
        elif form == "npy":
            (folder / str(number)).mkdir()
            for key, array in arrays.items():
                np.save(folder / str(number) / key, array)
        else:
            saved(arrays, folder / f"episode_{number}.npz")
    assert "notes.txt" in run(folder)[0]
    assert_same(converted(folder), end_to_end(parts))


def test_a_minari_dataset_is_left_to_the_scripts():
    Path("mine/data").mkdir(parents=True)
    write_hdf5("mine/data/main_data.hdf5", end_to_end(episodes(20, 30)))
    assert all("give its id as --env" in run(folder)[1] for folder in ("mine", "mine/data"))


def test_episodes_padded_to_one_length():
    parts = episodes(30, 12, 21, 25)
    padded = {
        key: np.zeros((4, 30, *array.shape[1:]), array.dtype) for key, array in parts[0].items()
    }
    for number, part in enumerate(parts):
        for key, array in part.items():
            padded[key][number, : len(array)] = array
    assert_same(converted(saved(padded)), end_to_end(parts))


def test_a_time_limit_within_a_group_ends_an_episode():
    rng = np.random.default_rng(0)
    truth = without(end_to_end([episode(rng, 10, False) for _ in range(2)]), "next_observations")
    write_hdf5(Path("data.hdf5"), {f"chunk_0/{key}": array for key, array in truth.items()})
    assert_same(converted("data.hdf5"), truth)


def test_an_odd_episode_is_named():
    Path("folder").mkdir()
    first, second = episodes(8, 9)
    saved(first, "folder/a.npz")
    saved(second | {"actions": np.zeros((9, 2))}, "folder/b.npz")
    assert "(1,) in a.npz and (2,) in b.npz" in run("folder")[1]
    saved(without(second, "rewards"), "folder/b.npz")
    assert "in b.npz, it has no 'rewards'" in run("folder")[1]


def without_rewards(parts):
    return [without(part, "rewards") for part in parts]


def test_demonstrations_without_rewards():
    parts = without_rewards(episodes(20, 30, 25))
    arrays = {f"data/demo_{k}/{key}": x for k, part in enumerate(parts) for key, x in part.items()}
    path = converted(write_hdf5("demos.hdf5", arrays))
    assert_same(path, end_to_end(parts))
    assert "It has no rewards" in run(path)[0]
    assert len(load("Pendulum-v1", str(path), goals=True).lengths) == 3
    by_time = without(side_by_side(three_envs()), "rewards")
    assert_same(converted(saved(by_time)), end_to_end(without_rewards(three_envs())))


@pytest.mark.parametrize("in_a_tuple", [False, True])
def test_d3rlpys_dump(in_a_tuple):
    parts = episodes(*range(5, 17))
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for k, part in enumerate(parts):
        obs = part["observations"]
        split = {f"observations_{k}_0": obs[:, :2], f"observations_{k}_1": obs[:, 2:]}
        arrays |= split if in_a_tuple else {f"observations_{k}": obs}
        arrays |= {f"actions_{k}": part["actions"], f"rewards_{k}": part["rewards"][:, None]}
        arrays[f"terminated_{k}"] = part["terminals"][-1]
    path = write_hdf5("buffer.h5", arrays | {"num_episodes": 12})
    assert_same(converted(path), without(end_to_end(parts), "next_observations"))


def all_seen(part):
    return np.concatenate([part["observations"], part["next_observations"][-1:]])


def ids_of(parts, labels, more=0):
    return np.repeat(labels, [len(part["actions"]) + more for part in parts])


@pytest.mark.parametrize("ends", ["flags", "ids", "an id for each observation"])
def test_one_more_observation_in_each_episode(ends):
    parts = episodes(20, 30, 25, 9)
    truth = end_to_end(parts)
    arrays = without(truth, "next_observations")
    arrays["observations"] = np.concatenate([all_seen(part) for part in parts])
    if ends != "flags":
        arrays = without(arrays, "timeouts") | {"episode": ids_of(parts, range(4), ends != "ids")}
    assert_same(converted(saved(arrays)), truth)


@pytest.mark.parametrize("lengths", [(30, 12, 30, 30, 7), (30, 30), (12,)])
@pytest.mark.parametrize("rewarded", [True, False])
def test_imitations_archive_whose_terminal_includes_time_limits(lengths, rewarded):
    rng = np.random.default_rng(0)
    parts = [episode(rng, length, length < 30) for length in lengths]
    truth = end_to_end(parts if rewarded else without_rewards(parts))
    arrays = {"obs": np.concatenate([all_seen(part) for part in parts]), "acts": truth["actions"]}
    arrays |= {"terminal": [True] * len(parts), "indices": np.cumsum(lengths[:-1])}
    arrays |= {"infos": np.full(sum(lengths), {})} | (
        {"rews": truth["rewards"]} if rewarded else {}
    )
    assert_same(converted(saved(arrays)), truth)


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [7.0, 3.0, 7.0, 3.0], ["b", "a", "d", "c"]])
def test_episode_ids(labels):
    parts = episodes(20, 30, 25, 9)
    truth = without(end_to_end(parts), "next_observations")
    arrays = without(truth, "timeouts")
    assert_same(converted(saved(arrays | {"episode_id": ids_of(parts, labels)})), truth)
    path = saved(arrays | {"run": ids_of(parts, labels)[:, None]})
    assert_same(converted(path, "--rename", "run=episode_ids"), truth)


@pytest.mark.parametrize("labels", [range(8), [0, 1, 0, 1, 2, 0, 1, 2]])
def test_episode_ids_of_environments_in_turn(labels):
    truth = end_to_end(three_envs())
    ids = np.repeat(labels, [25, 35, 40, 9, 11, 12, 18, 30]).reshape(3, 60).T
    assert_same(converted(saved(in_turn(side_by_side(three_envs()) | {"ep_id": ids}))), truth)


def with_filler(part, late):
    """A row for each observation. The arrays that are `late` start with NaN, and others end so."""
    arrays = {"observations": all_seen(part)}
    for key in COLUMNS[1:5]:
        row = 0 if key in late else len(part[key])
        arrays[key] = np.insert(np.float32(part[key]), row, np.nan, axis=0)
    return arrays


@pytest.mark.parametrize("late", [(), COLUMNS[1:5], COLUMNS[2:5]])
@pytest.mark.parametrize("in_one_file", [False, True])
def test_nan_as_filler_in_each_episodes_spare_row(late, in_one_file):
    parts = episodes(20, 30, 25)
    filled = [with_filler(part, late) for part in parts]

    def source():
        if in_one_file:
            return saved(end_to_end(filled))
        arrays = {f"demo_{k}/{key}": x for k, part in enumerate(filled) for key, x in part.items()}
        return write_hdf5("data.hdf5", arrays)

    assert_same(converted(source()), end_to_end(parts))
    filled[0]["actions"][7] = filled[0]["rewards"][7] = np.nan
    assert "has NaN or infinity in row 7 of" in run(source())[1]


@pytest.mark.parametrize("filler", [0, np.nan])
def test_padded_episodes_with_their_last_observations(filler):
    parts = episodes(30, 12, 21, 25)
    padded = {key: np.full((4, 30, *parts[0][key].shape[1:]), filler, "f") for key in COLUMNS[1:5]}
    padded["observations"] = np.full((4, 31, 3), filler, "f")
    for number, part in enumerate(parts):
        for key, array in without(part | {COLUMNS[0]: all_seen(part)}, COLUMNS[-1]).items():
            padded[key][number, : len(array)] = array
    assert_same(converted(saved(padded)), end_to_end(parts))


def test_nan_as_filler_in_an_unfilled_buffer_and_after_a_terminal():
    truth = end_to_end(episodes(20, 30, 25))
    buffer = {key: np.concatenate([x, x * np.nan]) for key, x in truth.items()}
    buffer["next_observations"][49] = np.nan
    truth["next_observations"][49] = truth["observations"][49]
    assert_same(converted(saved(buffer)), truth)


@pytest.mark.parametrize(
    ("lengths", "prizes", "terminal"),
    [
        ([8, 8, 8], [3, 1, -2], [1, 1, 1]),
        ([8, 8, 8], [0, 1, 0], [1, 1, 1]),  # the task ends there, whether won or lost
        ([8, 3, 8, 8], [1, 0, 1, 1], [1, 1, 1, 1]),
        ([8, 3, 8, 8], [0, 1, 1, 0], [0, 1, 1, 0]),  # one is won just at the limit
    ],
)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_equal_length_successes_are_no_time_limits(lengths, prizes, terminal, noise):
    arrays, ends = end_to_end(episodes(*lengths)), np.cumsum(lengths) - 1
    arrays["rewards"] *= noise
    arrays["rewards"][ends] += prizes
    arrays["dones"] = arrays.pop("terminals") | arrays.pop("timeouts")
    found = read(converted(saved(arrays)))
    assert found["terminals"][ends].tolist() == terminal
    assert (found["terminals"] != found["timeouts"]).tolist() == arrays["dones"].tolist()
    np.testing.assert_array_equal(found["rewards"], arrays["rewards"])


def test_successes_that_are_recorded_to_one_length_stay_terminal():
    parts = episodes(10, 10, 10)
    for part in parts:
        part["terminals"][-3:] = True
    found = read(converted(robomimic(parts)))
    np.testing.assert_array_equal(found["terminals"], end_to_end(parts)["terminals"])


def test_observations_logged_after_the_action():
    parts = episodes(20, 30, 1, 25)
    arrays = end_to_end(parts)
    arrays["observations"] = arrays.pop("next_observations")
    truth = end_to_end([{key: x[1:] for key, x in part.items()} for part in parts])
    assert_same(converted(saved(arrays), "--observations-after"), truth)
    path = saved(arrays | {"next_observations": arrays["observations"]})
    assert_same(converted(path, "--observations-after"), truth)
    path = saved(without(arrays, "timeouts"))
    assert "add --horizon" in run(path, "--observations-after")[1]
    path = saved(end_to_end([with_filler(part, COLUMNS[1:5]) for part in parts[:2]]))
    assert_same(converted(path, "--observations-after"), end_to_end(parts[:2]))


def test_any_files_actions_are_scaled_to_the_tasks_bounds():
    truth = end_to_end(episodes(20, 30))
    unit = np.c_[truth["actions"], -truth["actions"]] / 2
    path = write_hdf5("data.hdf5", truth | {"actions": unit})
    path = converted(path, "--action-low", -4, 16, "--action-high", 4, 30)
    assert_same(path, truth | {"actions": np.float32(unit * [4.0, 7.0] + [0, 23])})


def test_too_large_a_file_is_not_called_damaged():
    with h5py.File("big.hdf5", "w") as file:
        for key in COLUMNS[:3]:
            file.create_dataset(key, (10**13,), "f", chunks=True)
    assert "GB of memory" in run("big.hdf5")[1]


def test_a_full_disk_is_named_and_leaves_no_file():
    def leave_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    words = ROOT / "tools/convert.py", saved(end_to_end(episodes(600, 600))), "--out", "out.hdf5"
    process = python(*words, preexec_fn=leave_little_room)
    assert process.returncode == 1 and process.stderr.count("\n") == 1
    assert "cannot write out.hdf5" in process.stderr and "too large" in process.stderr
    assert [path.name for path in Path().iterdir()] == ["data.npz"]


def test_other_names_and_precisions():
    truth = end_to_end(episodes(20, 30))
    precise = truth["next_observations"].astype(np.float64) * (1 + 1e-8)
    path = saved(
        without(truth, "observations")
        | {"states": truth["observations"], "next_observations": precise}
    )
    description, error = run(path)
    assert "states" in description and "--rename NAME=observations" in error
    assert_same(converted(path, "--rename", "states=observations"), truth)


def test_a_group_of_observations_in_an_npz_file():
    truth = without(end_to_end(episodes(20, 30)), "next_observations")
    parts = {"obs/b": truth["observations"][:, 2], "obs/a": truth["observations"][:, :2]}
    assert_same(converted(saved(without(truth, "observations") | parts)), truth)


def test_stray_rows_count_in_no_return():
    rng = np.random.default_rng(0)
    parts = [episode(rng, length, False) for length in (20, 1, 20, 1, 20)]
    description, _ = run(saved(without(end_to_end(parts), "timeouts")))
    assert (
        f"mean {np.mean([part['rewards'].sum() for part in parts[::2]]):.1f}\n  observations"
        in description
    )
    assert "Episodes of a single row: 2" in description


def test_shuffled_rows():
    truth = end_to_end(episodes(*[20] * 10))
    order = np.random.default_rng(0).permutation(200)
    shuffled = {key: array[order] for key, array in truth.items()}
    assert "shuffled" in run(saved(shuffled))[1]
    assert "may not be in time order" in run(saved(without(shuffled, "next_observations")))[0]


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        (
            {"rewards": np.r_[np.zeros(7), np.nan, np.zeros(42)]},
            [],
            "'rewards' has NaN or infinity in row 7",
        ),
        ({"actions": np.full((50, 1), 1e300)}, [], "'actions' has NaN or infinity in row 0"),
        ({"actions": np.zeros((49, 1))}, [], "'actions' has 49 rows"),
        ({"actions": np.array(["left"] * 50)}, [], "'actions' is not an array of numbers"),
        ({"rewards": np.zeros((50, 2))}, [], "not one number for each step"),
        ({"rewards": np.float32(1)}, [], "'rewards' has 1"),
        ({"terminals": np.full(50, 0.99)}, [], "only 0 and 1"),
        ({"terminations": np.ones(50)}, [], "disagree"),
        ({"next_observations": np.zeros((50, 2))}, [], "different shapes"),
        ({}, ["--envs", 4], "is not the next row"),
        ({}, ["--envs", 10**9], "too few"),
        ({}, ["--horizon", 25], "episode of 30 steps"),
        ({}, ["--autoreset", "next-step"], "have a reward"),
        ({}, ["--rename", "actions"], "YOUR_NAME=NAME"),
        ({}, ["--action-low", -2, "--action-high", 2], "not scaled"),
        ({"observations": np.zeros((53, 3))}, [], "'observations' has 53"),
        ({}, ["--shifted"], "a file or group for each episode"),
    ],
)
def test_bad_input_is_refused_in_a_line(changes, flags, cause):
    error = run(saved(end_to_end(episodes(20, 30)) | changes), "--out", "out.hdf5", *flags)[1]
    assert cause in error and "\n" not in error
    assert not Path("out.hdf5").exists()


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
def test_a_damaged_or_empty_file_is_refused_in_a_line(name):
    arrays = end_to_end(episodes(20, 30))
    save = saved if name.endswith("npz") else lambda arrays, name: write_hdf5(Path(name), arrays)
    assert "it does not exist" in run(name)[1]
    assert "no steps" in run(save({key: array[:0] for key, array in arrays.items()}, name))[1]
    content = save(arrays, name).read_bytes()
    for damaged in (
        b"",
        content[: len(content) // 2],
        content[:100] + bytes(1500) + content[1600:],
    ):
        Path(name).write_bytes(damaged)
        assert run(name)[1].startswith(f"error: {name}: ")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def test_nothing_is_unpickled():
    arrays, trap = end_to_end(episodes(20, 30)), np.array([Trap()] * 50)
    assert run(saved(arrays | {"infos": trap}))[1] is None
    assert "never unpickled" in run(saved(arrays | {"observations": trap}))[1]
    Path("buffer.pkl").write_bytes(pickle.dumps(Trap()))
    assert "np.savez" in run("buffer.pkl")[1]
    assert not Path("unpickled").exists()


def test_the_input_is_never_overwritten_nor_anything_else_unasked():
    Path("folder").mkdir()
    source = write_hdf5(Path("folder/data.hdf5"), end_to_end(episodes(20, 30)))
    before = source.read_bytes()
    Path("soft.hdf5").symlink_to(source)
    Path("hard.hdf5").hardlink_to(source)
    for out in (source, "soft.hdf5", "hard.hdf5", "folder/../folder/data.hdf5"):
        assert "is the input" in run(source, "--out", out, "--overwrite")[1]
    for out in (source, "soft.hdf5", "folder/new.hdf5"):
        assert "part of the input folder" in run("folder", "--out", out, "--overwrite")[1]
    assert source.read_bytes() == before

    Path("other.hdf5").write_text("precious")
    assert "add --overwrite" in run(source, "--out", "other.hdf5")[1]
    with mock.patch.object(
        convert, "in_d4rl_layout", side_effect=OSError("No space left on device")
    ):
        assert "cannot write other.hdf5" in run(source, "--out", "other.hdf5", "--overwrite")[1]
    assert Path("other.hdf5").read_text() == "precious" and not list(Path().glob(".other*"))
    assert run(source, "--out", "other.hdf5", "--overwrite")[1] is None
    assert_same("other.hdf5", read(source))


def test_real_files_in_d4rls_layout_need_no_conversion(data):
    for path in itertools.chain(data.glob("d4rl-excerpts/*.hdf5"), data.glob("d4rl-10k/*.hdf5")):
        description, error = run(path)
        assert error is None and "needs no conversion" in description, path.name


@pytest.mark.parametrize("task", ["halfcheetah", "hopper"])
def test_a_fast_gait_does_not_hide_the_environments(data, task):
    arrays = read(data / f"rollouts/{task}-medium-50k.hdf5")
    truth = {key: arrays[key][:2400] for key in COLUMNS[:5]}
    by_time = {
        key: array.reshape(4, 600, *array.shape[1:]).swapaxes(0, 1) for key, array in truth.items()
    }
    assert "needs no conversion" in run(saved(truth))[0]
    assert "--envs 4 --out" in run(saved(in_turn(by_time)))[0]
    assert "--time-axis 0 --out" in run(saved(by_time))[0]


def test_the_command_does_not_import_pytorch():
    process = python("-X", "importtime", ROOT / "tools/convert.py", ROOT / "samples/pen.hdf5")
    assert "episodes: 58" in process.stdout
    assert "h5py" in process.stderr and "torch" not in process.stderr
