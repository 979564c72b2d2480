"""Reading datasets: episodes and transitions, the forms that files come in, and what is refused."""

import json
import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import onefile_rl.data
from helpers import transitions, write_hdf5
from onefile_rl import tasks
from onefile_rl.messages import UserError

TASK, HORIZON = "toy_tasks:Steer-v0", 10


def load(path, env):
    return onefile_rl.data.load(env, path and str(path))


def numbered(episodes):
    """Rows that hold (episode, step) as observation and action, from (length, how it ends)."""
    rows = np.array(
        [(k, t, t == length - 1) for k, (length, _) in enumerate(episodes) for t in range(length)]
    )
    ending = np.array([end for _, end in episodes])[rows[:, 0]]
    return dict(
        observations=np.float32(rows[:, :2]),
        next_observations=np.float32(rows[:, :2] + [0, 1]),
        actions=np.float32(rows[:, :2] / 16),
        rewards=np.float32(rows[:, 0] + rows[:, 1] / 4),
        terminals=(rows[:, 2] == 1) & (ending == "terminal"),
        timeouts=(rows[:, 2] == 1) & (ending == "timeout"),
    )


def without(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.integers(1, HORIZON), st.sampled_from(["terminal", "timeout"])), max_size=8
    ),
    st.tuples(st.integers(3, HORIZON - 1), st.sampled_from(["terminal", "unfinished"])),
    st.sampled_from([(), ("timeouts",), ("next_observations",)]),
)
def test_no_transition_crosses_the_end_of_an_episode(episodes, final, missing):
    if "timeouts" in missing:  # then a cut must not be the rule
        episodes = [(max(length, 2), end) for length, end in episodes]
    episodes = [*episodes, final]
    data = load(write_hdf5(Path("d.hdf5"), without(numbered(episodes), *missing)), TASK)

    expected, returns = [], []
    for k, (length, end) in enumerate(episodes):
        expected += [(k, t, k + t / 4, k, t + 1, k, t + 1, 0) for t in range(length - 1)]
        t = length - 1
        after = t + ("next_observations" not in missing)
        expected.append((k, t, k + t / 4, k, after, k, t, end == "terminal"))
        returns.append(np.nan if end == "unfinished" else sum(k + t / 4 for t in range(length)))
    keys = ("obs", "action", "reward", "next_obs", "next_action", "terminal")
    s, a, r, s2, a2, d = (data.columns[key] for key in keys)
    to_task = tasks.Policy(torch.nn.Linear(1, 1), data.spaces).to_task
    found = np.column_stack([s, r, s2, 16 * to_task(a2), d])
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(16 * to_task(a), s, atol=1e-5)
    np.testing.assert_array_equal(data.returns, returns)
    np.testing.assert_array_equal(np.repeat(range(len(episodes)), data.lengths), s[:, 0])


def test_two_files_joined_in_mid_episode():
    data = load(
        write_hdf5(Path("d.hdf5"), numbered([(9, "timeout"), (4, "unfinished"), (9, "timeout")])),
        TASK,
    )
    assert data.lengths.tolist() == [9, 4, 9]
    assert np.isnan(data.returns).tolist() == [False, True, False]


def test_episodes_of_real_transitions_without_timeouts(data):
    cheetah = load(data / "d4rl-10k/halfcheetah-medium-v2.hdf5", "halfcheetah")
    assert cheetah.lengths.tolist() == [997] * 9
    assert np.isnan(cheetah.returns).tolist() == [False] * 8 + [True]


CLEAN = numbered(
    [
        (10, "timeout"),
        (4, "terminal"),
        (10, "timeout"),
        (10, "timeout"),
        (7, "terminal"),
        (5, "unfinished"),
    ]
)
SCALARS = ("rewards", "terminals", "timeouts")
FORMS = {
    "float64": {key: np.float64(value) for key, value in CLEAN.items()},
    "float16": {key: np.float16(value) for key, value in CLEAN.items()},
    "big-endian": {key: value.astype(">f4") for key, value in CLEAN.items()},
    "integer flags": CLEAN | {key: np.int8(CLEAN[key]) for key in SCALARS[1:]},
    "columns": CLEAN | {key: CLEAN[key][:, None] for key in SCALARS},
    "no timeouts": without(CLEAN, "timeouts"),
    "both flags": CLEAN | {"timeouts": CLEAN["timeouts"] | CLEAN["terminals"]},
    "extras": CLEAN
    | {"metadata/algorithm": "SAC", "metadata/iteration": 3, "infos/qpos": np.full((2, 3), np.nan)},
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_files_load_like_clean_ones(form):
    clean, other = (
        load(write_hdf5(Path("my $(data) é.h5"), arrays), TASK) for arrays in (CLEAN, FORMS[form])
    )
    assert all(np.array_equal(other.columns[key], x) for key, x in clean.columns.items())
    assert {x.dtype for x in other.columns.values()} == {np.dtype("float32")}
    np.testing.assert_array_equal(clean.returns, other.returns)


def test_actions_on_or_just_over_the_bounds_are_clipped_to_them():
    data = load(
        write_hdf5(Path("d.hdf5"), CLEAN | {"actions": np.tile([-1.0, 1.05], (46, 1))}), TASK
    )
    assert np.unique(data.columns["action"]).tolist() == [-1, 1]


def with_value(key, row, value):
    array = np.float64(CLEAN[key])
    array[row] = value
    return CLEAN | {key: array}


def shuffled(arrays):
    order = np.random.default_rng(0).permutation(len(arrays["rewards"]))
    return {key: value[order] for key, value in arrays.items()}


REFUSED = [
    *[
        (without(CLEAN, key), f"no array of numbers named '{key}'")
        for key in ("observations", "actions", "terminals")
    ],
    (CLEAN | {"rewards": np.full(46, b"one")}, "no array of numbers named 'rewards'"),
    (CLEAN | {"actions": CLEAN["actions"][:-1]}, "'actions' has 45 rows but 'observations' has 46"),
    (with_value("observations", 7, np.nan), "'observations' has NaN or infinity in row 7"),
    (with_value("rewards", 45, -np.inf), "'rewards' has NaN or infinity in row 45"),
    (with_value("timeouts", 0, np.nan), "'timeouts' has NaN or infinity in row 0"),
    (with_value("actions", 3, 1e300), "'actions' has NaN or infinity in row 3"),
    (
        CLEAN | {"observations": np.zeros((46, 5))},
        "'observations' has 5 dimensions where the task needs 2",
    ),
    (CLEAN | {"actions": np.zeros(46)}, "'actions' has 1 dimensions where the task needs 2"),
    (with_value("actions", 11, -3), "far outside the task's bounds in row 11"),
    (shuffled(CLEAN), "not in time order"),
    ({key: value[::-1] for key, value in CLEAN.items()}, "not in time order"),
    ({key: value[:0] for key, value in CLEAN.items()}, "no transitions"),
    (numbered([(1, "timeout")]), "no transitions"),
]


@pytest.mark.parametrize(("arrays", "message"), REFUSED)
def test_bad_contents_are_refused(arrays, message):
    with pytest.raises(UserError, match=f"d.hdf5: .*{message}"):
        load(write_hdf5(Path("d.hdf5"), arrays), TASK)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("rollouts/pen-expert-20k", "pen"),
        ("rollouts/hopper-medium-50k", "hopper"),
        ("d4rl-excerpts/pen-human-v1", "pen"),
    ],
)
def test_shuffled_rows_are_noticed_without_next_observations(data, name, task):
    with h5py.File(data / f"{name}.hdf5") as file:
        arrays = shuffled({key: file[key][:] for key in without(CLEAN, "next_observations")})
    with pytest.raises(UserError, match="time order"):
        load(write_hdf5(Path("d.hdf5"), arrays), task)


def test_bad_files_are_refused():
    whole = write_hdf5(Path("whole.hdf5"), CLEAN).read_bytes()
    for name, content in dict(
        cut=whole[: len(whole) // 2], page=b"<html></html>", empty=b""
    ).items():
        Path(name).write_bytes(content)
    Path("folder").mkdir()
    messages = dict(
        cut="truncated",
        page="not an HDF5",
        empty="not an HDF5",
        gone="does not exist",
        folder="no Minari",
    )
    for name, message in messages.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            load(name, TASK)


def test_data_larger_than_memory_is_refused_from_its_header():
    with h5py.File("huge.hdf5", "w") as file:
        for key, value in CLEAN.items():
            file.create_dataset(key, (10**12, *value.shape[1:]), value.dtype, chunks=True)
    with pytest.raises(UserError, match=r"needs [\d.]+ GB of memory"):
        load("huge.hdf5", TASK)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("pen-humn-v1", "Did you mean pen-human-v1"),
        ("hopper-medium-v0", "Did you mean hopper-medium-v2"),
        ("Pendulm-v1", "Did you mean Pendulum-v1"),
        ("CartPole-v1", "has discrete actions"),
        ("pen", "add --dataset"),
    ],
)
def test_bad_tasks_are_refused(env, message):
    with pytest.raises(UserError, match=message):
        load(None, env)


@pytest.mark.parametrize("with_next", [False, True])
def test_loading_takes_little_more_memory_than_the_transitions_do(with_next):
    episode = transitions(tasks.make_env("halfcheetah"), (1000,))
    arrays = {key: np.concatenate([x] * 300) for key, x in episode.items()}
    if with_next:
        arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    write_hdf5("big.hdf5", arrays)
    tracemalloc.start()
    columns = load("big.hdf5", "halfcheetah").columns
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 < peak / sum(column.nbytes for column in columns.values()) < 1.25
    kept = ~arrays["timeouts"]  # the rows span many of the reader's blocks
    np.testing.assert_array_equal(columns["obs"], np.float32(arrays["observations"][kept]))
    np.testing.assert_array_equal(columns["action"], arrays["actions"][kept])


@pytest.mark.filterwarnings("ignore:.*Box action space maximum and minimum")
@pytest.mark.parametrize("name", ["Lopsided", "Unbounded", "Fixed", "Matrix"])
def test_actions_in_any_box_go_to_the_unit_range_and_back(name):
    env = tasks.make_env(f"toy_tasks:{name}-v0")
    arrays = transitions(env)
    arrays["actions"] = arrays["actions"].clip(env.action_space.low, env.action_space.high)
    dataset = load(write_hdf5("d.hdf5", arrays), f"toy_tasks:{name}-v0")
    restored = tasks.Policy(torch.nn.Linear(1, 1), dataset.spaces).to_task(
        dataset.columns["action"]
    )
    assert np.abs(dataset.columns["action"]).max() <= 1
    np.testing.assert_allclose(restored, arrays["actions"], atol=1e-4)


def test_every_real_excerpt_loads(data):
    files = sorted((data / "d4rl-excerpts").glob("*.hdf5"))
    assert len(files) >= 14
    for path in files:
        dataset = load(path, path.stem.replace("_", "-").split("-")[0])
        with h5py.File(path, locking=False) as file:
            assert 0 <= len(file["rewards"]) - dataset.lengths.sum() <= len(dataset.lengths)


@pytest.mark.parametrize(
    ("env", "file"),
    [
        ("Hopper-v4", "rollouts/hopper-medium-50k"),
        ("Walker2d-v5", "d4rl-10k/walker2d-medium-v2"),
        ("AdroitHandPen-v1", "rollouts/pen-expert-20k"),
    ],
)
def test_real_data_passes_for_the_stock_tasks_own_unless_it_is_normalised(data, env, file):
    assert load(data / f"{file}.hdf5", env).lengths.sum() > 5000
    with h5py.File(data / f"{file}.hdf5", locking=False) as source:
        arrays = {key: source[key][:] for key in CLEAN if key in source}
    mean, std = arrays["observations"].mean(0), arrays["observations"].std(0) + 1e-8
    arrays |= {key: (x - mean) / std for key, x in arrays.items() if "observations" in key}
    with pytest.raises(UserError, match="observations are not the task's"):
        load(write_hdf5("d.hdf5", arrays), env)


DOOR = "D4RL/door/human-v2"


@pytest.fixture
def door(data, tmp_path):
    """A writable copy of a real Minari dataset, in Minari's own folder."""
    folder = tmp_path / "minari_datasets_path" / DOOR / "data"
    folder.mkdir(parents=True)
    for file in (data / "minari" / DOOR / "data").iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def test_minari_transitions_are_its_episodes(door):
    data = load(None, DOOR)
    assert (len(data.returns), data.lengths.sum()) == (25, 6729 - 25)
    with h5py.File(door / "main_data.hdf5") as file:
        episode, rows = file["episode_24"], slice(-data.lengths[-1], None)
        np.testing.assert_array_equal(
            data.columns["next_obs"][rows], np.float32(episode["observations"][1:-1])
        )
        np.testing.assert_array_equal(
            data.columns["next_action"][rows], episode["actions"][1:].clip(-1, 1)
        )
        assert data.returns[-1] == pytest.approx(episode["rewards"][:].sum())
    moved = Path(shutil.move(door.parent, "elsewhere"))
    for path in (moved, moved / "data", moved / "data/main_data.hdf5"):
        assert load(path, DOOR).source["sha256"] == data.source["sha256"]


def test_minari_is_scored_in_its_own_task_by_its_own_references(door):
    metadata = json.loads((door / "metadata.json").read_text())
    low, high = float(metadata.pop("ref_min_score")), float(metadata.pop("ref_max_score"))
    env = tasks.make_env(DOOR)
    assert tasks.normalized_score(env, 500, None) == pytest.approx(100 * (500 - low) / (high - low))
    stock = tasks.make_env("AdroitHandDoor-v1")
    assert env.reset(seed=0)[0].tolist() == stock.reset(seed=0)[0].tolist()
    assert env.step(np.zeros(28))[1] == pytest.approx(stock.step(np.zeros(28))[1], abs=1e-3)
    (door / "metadata.json").write_text(json.dumps(metadata))
    assert tasks.normalized_score(tasks.make_env(DOOR), 500, None) is None


def test_minari_data_is_not_scored_as_d4rls(door):
    with pytest.raises(UserError, match=f"not those of door-human-v1; give {DOOR} as --env"):
        load(door, "door-human-v1")


def test_bad_minari_datasets_are_refused(door):
    with pytest.raises(UserError, match="typo does not exist"):
        load("typo", DOOR)
    with pytest.raises(UserError, match=f"Did you mean {DOOR}"):
        load(None, "D4RL/door/humna-v2")
    (door / "main_data.hdf5").write_bytes((door / "main_data.hdf5").read_bytes()[:100_000])
    with pytest.raises(UserError, match="truncated"):
        load(None, DOOR)
