"""Reading datasets: episodes and transitions, the forms that files come in, and what is refused."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from _scripts.fake_data import SMALL, transitions, write_hdf5
from _scripts.shipped import ROOT
from check import Checker
from helpers import TC_IQL, finish, launch, linux_only, load, peak_memory, read_json, script

TASK, HORIZON = "toy_tasks:Steer-v0", 10


def numbered(episodes):
    """Rows whose observation and action hold (episode, step), from a list of (length, how it ends)."""
    rows = np.array([(k, t, t == length - 1) for k, (length, _) in enumerate(episodes) for t in range(length)])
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


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(1, HORIZON), st.sampled_from(["terminal", "timeout"])), max_size=8),
    st.tuples(st.integers(3, HORIZON - 1), st.sampled_from(["terminal", "unfinished"])),
    st.sets(st.sampled_from(["timeouts", "next_observations"])),
)
def test_no_transition_crosses_the_end_of_an_episode(episodes, final, missing):
    if "timeouts" in missing:  # with neither key only the horizon can tell; with one, a cut must not be the rule
        least = HORIZON if "next_observations" in missing else 2
        episodes = [(max(length, least) if end == "timeout" else length, end) for length, end in episodes]
    episodes = [*episodes, final]
    data = load(write_hdf5(Path("d.hdf5"), without(numbered(episodes), *missing)), TASK)

    expected, returns = [], []
    for k, (length, end) in enumerate(episodes):
        expected += [(k, t, k + t / 4, k, t + 1, k, t + 1, 0) for t in range(length - 1)]
        if end == "terminal":
            t = length - 1
            expected.append((k, t, k + t / 4, k, t + ("next_observations" not in missing), k, t, 1))
        returns.append(np.nan if end == "unfinished" else sum(k + t / 4 for t in range(length)))
    s, a, r, s2, a2, d = data.transitions
    np.testing.assert_array_equal(torch.column_stack([s, r, s2, 16 * a2, d]), expected)
    np.testing.assert_array_equal(16 * a, s)
    np.testing.assert_array_equal(data.returns, returns)
    np.testing.assert_array_equal(np.repeat(range(len(episodes)), data.lengths), s[:, 0])


def test_two_files_joined_in_mid_episode():
    data = load(write_hdf5(Path("d.hdf5"), numbered([(9, "timeout"), (4, "unfinished"), (9, "timeout")])), TASK)
    assert data.lengths.tolist() == [8, 3, 8] and np.isnan(data.returns).tolist() == [False, True, False]


def test_cutting_at_the_horizon_is_warned_about(capsys):
    arrays = without(numbered([(10, "timeout")] * 2), "timeouts", "next_observations")
    assert load(write_hdf5(Path("d.hdf5"), arrays), TASK).returns.tolist() == [11.25, 21.25]
    assert "cut every 10 steps" in capsys.readouterr().out


CLEAN = numbered(
    [(10, "timeout"), (4, "terminal"), (10, "timeout"), (10, "timeout"), (7, "terminal"), (5, "unfinished")]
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
    "extras": CLEAN | {"metadata/algorithm": "SAC", "metadata/iteration": 3, "infos/qpos": np.full((2, 3), np.nan)},
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_files_load_like_clean_ones(form):
    clean, other = (load(write_hdf5(Path("my $(data) é.h5"), arrays), TASK) for arrays in (CLEAN, FORMS[form]))
    assert all(map(torch.equal, clean.transitions, other.transitions))
    np.testing.assert_array_equal(clean.returns, other.returns)


def test_actions_on_or_just_over_the_bounds_are_clipped_to_them():
    data = load(write_hdf5(Path("d.hdf5"), CLEAN | {"actions": np.tile([-1.0, 1.05], (46, 1))}), TASK)
    assert data.transitions.action.unique().tolist() == [-1, 1]


def with_value(key, row, value):
    array = np.float64(CLEAN[key])
    array[row] = value
    return CLEAN | {key: array}


def shuffled(arrays):
    order = np.random.default_rng(0).permutation(len(arrays["rewards"]))
    return {key: value[order] for key, value in arrays.items()}


REFUSED = [
    *[(without(CLEAN, key), f"no array of numbers named '{key}'") for key in ("observations", "actions", "terminals")],
    (CLEAN | {"rewards": np.full(46, b"one")}, "no array of numbers named 'rewards'"),
    (CLEAN | {"actions": CLEAN["actions"][:-1]}, "'actions' has 45 rows but 'observations' has 46"),
    (with_value("observations", 7, np.nan), "'observations' has NaN or infinity in row 7"),
    (with_value("rewards", 45, -np.inf), "'rewards' has NaN or infinity in row 45"),
    (with_value("timeouts", 0, np.nan), "'timeouts' has NaN or infinity in row 0"),
    (with_value("actions", 3, 1e300), "'actions' has NaN or infinity in row 3"),
    (CLEAN | {"observations": np.zeros((46, 5))}, "'observations' has 5 dimensions where the task needs 2"),
    (CLEAN | {"actions": np.zeros(46)}, "'actions' has 1 dimensions where the task needs 2"),
    (with_value("actions", 11, -3), "far outside the task's bounds in row 11"),
    (shuffled(CLEAN), "not in time order"),
    ({key: value[::-1] for key, value in CLEAN.items()}, "not in time order"),
    ({key: value[:0] for key, value in CLEAN.items()}, "no transitions"),
    (numbered([(1, "timeout")] * 5), "no transitions"),
]


@pytest.mark.parametrize(("arrays", "message"), REFUSED)
def test_bad_contents_are_refused(arrays, message):
    with pytest.raises(script().UserError, match=f"d.hdf5: .*{message}"):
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
    with pytest.raises(script().UserError, match="time order"):
        load(write_hdf5(Path("d.hdf5"), arrays), task)


def test_unrelated_observations_in_regular_episodes_get_only_a_warning(capsys):
    arrays = without(numbered([(10, "timeout")] * 12), "next_observations")
    arrays["observations"] = np.random.default_rng(0).normal(size=(120, 2))
    assert load(write_hdf5(Path("d.hdf5"), arrays), TASK).lengths.sum() == 108
    assert "in time order?" in capsys.readouterr().out


def test_bad_files_are_refused():
    whole = write_hdf5(Path("whole.hdf5"), CLEAN).read_bytes()
    for name, content in dict(cut=whole[: len(whole) // 2], page=b"<html></html>", empty=b"").items():
        Path(name).write_bytes(content)
    Path("folder").mkdir()
    messages = dict(cut="truncated", page="not an HDF5", empty="not an HDF5", gone="does not exist", folder="no Minari")
    for name, message in messages.items():
        with pytest.raises(script().UserError, match=f"{name}.*{message}"):
            load(name, TASK)


def test_data_larger_than_memory_is_refused_from_its_header():
    with h5py.File("huge.hdf5", "w") as file:
        for key, value in CLEAN.items():
            file.create_dataset(key, (10**12, *value.shape[1:]), value.dtype, chunks=True)
    with pytest.raises(script().UserError, match=r"needs [\d.]+ GB of memory"):
        load("huge.hdf5", TASK)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("pen-humn-v1", "Did you mean pen-human-v1"),
        ("hopper-medium-v0", "Did you mean hopper-medium-v2"),
        ("Pendulm-v1", "Did you mean Pendulum-v1"),
        ("CartPole-v1", "Discrete action space"),
        ("pen", "add --dataset"),
    ],
)
def test_bad_tasks_are_refused(env, message):
    with pytest.raises(script().UserError, match=message):
        load(None, env)


@linux_only
def test_a_million_rows_load_in_three_times_their_size():
    """Beyond a run on two episodes, whose memory is the libraries' and does not grow with the data."""
    peaks = []
    for episodes in (2, 1000):
        arrays = transitions(script().make_env("halfcheetah"), (1000,) * episodes)
        settings = dict(env="halfcheetah", dataset=write_hdf5(Path(f"{episodes}.hdf5"), arrays), hidden_dim=16)
        settings |= dict(steps=1, final_eval_episodes=1)
        assert finish(launch(ROOT / TC_IQL, settings, peak_memory))[0] == 0
        peaks.append(int(Path("peak").read_text()))
    ratio = (peaks[1] - peaks[0]) / sum(array.nbytes for array in arrays.values())
    print(f"peak: {ratio:.2f} times the arrays")
    assert 1 < ratio < 3


@pytest.mark.filterwarnings("ignore:.*Box action space maximum and minimum")
@pytest.mark.parametrize("name", ["Lopsided", "Unbounded", "Fixed", "Matrix"])
def test_any_box_will_do(tmp_path, name):
    env = script().make_env(f"toy_tasks:{name}-v0")
    arrays = transitions(env)
    low, high = np.float32(env.action_space.low.clip(-50)), np.float32(env.action_space.high.clip(max=500))
    target = low + 0.8 * (high - low)
    arrays["actions"] = np.where(np.arange(185) > 1, target[..., None], np.stack([low, high] * 93, -1)[..., 1:])
    arrays["actions"] = np.moveaxis(arrays["actions"], -1, 0)  # both bounds once, then always the target
    checker = Checker(ROOT / "offline/bc.py", tmp_path, env=f"toy_tasks:{name}-v0")
    folder = checker.train(
        "run", dataset=str(write_hdf5(Path("d.hdf5"), arrays)), steps=200, actor_lr=1e-2, eval_every=0
    )
    actions = script("offline/bc.py").load_policy(folder)(arrays["observations"][20:])
    assert actions.shape == (165, *low.shape) and (np.abs(actions - target) <= 0.1 * (high - low)).all()
    assert read_json(folder / "result.json")["score"] is None


def test_a_task_without_a_time_limit_gets_one():
    assert len(script().evaluate(np.zeros_like, script().Args(env="toy_tasks:Endless-v0"), 1)["returns"]) == 1


def test_every_real_excerpt_trains(data, tmp_path):
    files = sorted((data / "d4rl-excerpts").glob("*.hdf5"))
    assert len(files) >= 14
    checker = Checker(ROOT / TC_IQL, tmp_path, steps=4, eval_every=0)
    for path in files:
        folder = checker.train(path.stem, env=path.stem.replace("_", "-").split("-")[0], dataset=str(path))
        assert np.isfinite(read_json(folder / "result.json")["score"]) and "warning" not in checker.output.getvalue()


DOOR = "D4RL/door/human-v2"


@pytest.fixture
def door(data, tmp_path):
    """A writable copy of a real Minari dataset, in Minari's own folder."""
    folder = tmp_path / "minari_datasets_path" / DOOR / "data"
    folder.mkdir(parents=True)
    for file in (data / "minari" / DOOR / "data").iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def train_door(**settings):
    script().train(script().Args(**{k: v for k, v in SMALL.items() if hasattr(script().Args, k)}, **settings))
    return read_json(Path(settings["run_dir"], "result.json"))


def test_minari_transitions_are_its_episodes(door):
    data = load(None, DOOR)
    assert (len(data.returns), data.lengths.sum()) == (25, 6729 - 25)
    with h5py.File(door / "main_data.hdf5") as file:
        episode, rows = file["episode_24"], slice(-data.lengths[-1], None)
        np.testing.assert_array_equal(data.transitions.next_obs[rows], np.float32(episode["observations"][1:-1]))
        np.testing.assert_array_equal(data.transitions.next_action[rows], episode["actions"][1:].clip(-1, 1))
        assert data.returns[-1] == pytest.approx(episode["rewards"][:].sum())
    moved = Path(shutil.move(door.parent, "elsewhere"))
    for path in (moved, moved / "data", moved / "data/main_data.hdf5"):
        assert load(path, DOOR).source["sha256"] == data.source["sha256"]


def test_minari_is_scored_in_its_own_task_by_its_own_references(door):
    result, metadata = train_door(env=DOOR, run_dir="run"), read_json(door / "metadata.json")
    low, high = float(metadata.pop("ref_min_score")), float(metadata.pop("ref_max_score"))
    assert result["score"] == pytest.approx(100 * (result["return_mean"] - low) / (high - low))
    assert not isinstance(script().make_env(DOOR), script().D4RLAdroit)
    (door / "metadata.json").write_text(json.dumps(metadata))
    assert train_door(env=DOOR, run_dir="unscored")["score"] is None


def test_minari_data_in_another_task_is_warned_about(door, capsys):
    load(door, "door")
    assert "warning: this Minari data is scored in door" in capsys.readouterr().out


def test_bad_minari_datasets_are_refused(door):
    with pytest.raises(script().UserError, match="typo does not exist"):
        load("typo", DOOR)
    with pytest.raises(script().UserError, match=f"Did you mean {DOOR}"):
        load(None, "D4RL/door/humna-v2")
    (door / "main_data.hdf5").write_bytes((door / "main_data.hdf5").read_bytes()[:100_000])
    with pytest.raises(script().UserError, match="truncated"):
        load(None, DOOR)
