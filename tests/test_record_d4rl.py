"""Regenerated sets."""

import contextlib
import io
import os
import resource
from pathlib import Path

import h5py
import numpy as np
import pytest

from onefile_rl import tasks
from onefile_rl.messages import UserError
from onefile_rl.tasks.benchmarks import mazes
from onefile_rl.tools import record_d4rl
from onefile_rl.tools._record.policies import StoredPolicy
from onefile_rl.tools._record.waypoints import shortest_path


def record(env, out="set.hdf5", **options):
    """The file's arrays, and the returns of its finished episodes."""
    returns = record_d4rl.record(record_d4rl.Options(env, Path(out), **options))
    with h5py.File(out) as file:
        return {key: file[key][:] for key in file if isinstance(file[key], h5py.Dataset)}, returns


def test_maze2d_is_one_unbroken_run_that_reaches_its_targets(monkeypatch):
    monkeypatch.setattr(record_d4rl, "BLOCK", 700)
    arrays, returns = record("maze2d-medium-v1", rows=3000)
    with h5py.File("set.hdf5") as file:
        targets = file["infos/goal"][:]
    obs, ends = arrays["observations"], arrays["timeouts"]
    assert len(obs) == 3000 and len(returns) == ends.sum() > 8
    assert np.linalg.norm(obs[ends, :2] - targets[ends], axis=1).max() < 0.1
    assert np.allclose(np.diff(obs[:, :2], axis=0), 0.01 * obs[1:, 2:], atol=1e-5)
    assert np.array_equal(arrays["rewards"], np.linalg.norm(obs[:, :2] - 6, axis=1) <= 0.5)
    loaded = tasks.make("maze2d-medium-v1").get_wrapper_attr("get_dataset")("set.hdf5")
    assert loaded["metadata/regenerated"] is True and np.array_equal(loaded["timeouts"], ends)


def test_a_full_disk_is_an_error_and_leaves_no_file():
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"), contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, (soft, hard))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # pytest's is a file
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard))
        record("maze2d-umaze-v1", rows=600)
    assert not list(Path().glob("*set.hdf5*"))


def test_a_seed_decides_the_file():
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        record("maze2d-umaze-v1", out, rows=200, seed=seed)
    assert Path("a").read_bytes() == Path("b").read_bytes() != Path("c").read_bytes()


def test_a_path_goes_round_the_wall():
    assert shortest_path(mazes.walls("umaze"), (1, 1), (3, 2)) == [
        (1, 2),
        (1, 3),
        (2, 3),
        (3, 3),
        (3, 2),
    ]
    assert shortest_path(mazes.walls("umaze"), (1, 1), (1, 1)) == [(1, 1)]


@pytest.mark.parametrize(
    "source", ["policies/door-expert.npz", "d4rl-excerpts/door-expert-v1.hdf5"]
)
def test_an_adroit_policy_has_the_mean_and_deviation_that_d4rl_stored(data, source):
    policy = StoredPolicy(data / source)
    with h5py.File(data / "d4rl-excerpts/door-expert-v1.hdf5", locking=False) as file:
        obs, mean, log_std = (
            file[key][:] for key in ("observations", "infos/action_mean", "infos/action_log_std")
        )
    for noise in (0, 1):
        actions = [policy.act(row, np.full(28, noise)) for row in obs]
        assert np.allclose(actions, np.clip(mean + noise * np.exp(log_std), -1, 1), atol=1e-5)


@pytest.mark.parametrize(
    "source", ["policies/hopper-medium.npz", "d4rl-excerpts/hopper_medium-v2.hdf5"]
)
def test_d4rls_own_actions_are_draws_from_the_medium_policy(data, source):
    policy = StoredPolicy(data / source)
    with h5py.File(data / "d4rl-excerpts/hopper_medium-v2.hdf5", locking=False) as file:
        obs, actions = file["observations"][:], file["actions"][:]
    low, high = (np.array([policy.act(row, np.full(3, noise)) for row in obs]) for noise in (-1, 1))
    assert np.mean((low < actions) & (actions < high)) == pytest.approx(0.683, abs=0.03)


@pytest.mark.parametrize(
    ("env", "source", "rows", "least"),
    [
        ("hopper-medium-v2", "policies/hopper-medium.npz", 1500, 1000),
        ("ant", "ant/ant_medium-v2.hdf5", 1100, 1000),
        ("pen", "policies/pen-expert.npz", 350, 1000),
    ],
)
def test_a_stored_policy_is_recorded_in_d4rls_layout(data, env, source, rows, least):
    arrays, returns = record(env, policy=data / source, rows=rows)
    ends = arrays["terminals"] | arrays["timeouts"]
    assert {len(array) for array in arrays.values()} == {rows} and np.abs(
        arrays["actions"]
    ).max() <= 1
    assert returns.mean() > least and returns[0] == pytest.approx(
        arrays["rewards"][: ends.argmax() + 1].sum()
    )
    assert ("next_observations" in arrays) == (env != "pen")
    if env != "pen":
        assert np.array_equal(
            (arrays["next_observations"][:-1] != arrays["observations"][1:]).any(1), ends[:-1]
        )
    with h5py.File("set.hdf5") as file:
        assert (
            file["metadata/regenerated"][()]
            and file["metadata/player"].asstr()[()] == Path(source).name
        )


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ("kitchen-mixed-v0", {}, "cannot record"),
        ("hopper", {}, "needs --policy"),
        ("maze2d-umaze-v1", dict(policy="policies/pen-expert.npz"), "leave out --policy"),
        ("maze2d-umaze-v1", dict(rows=0), "--rows must"),
        ("maze2d-umaze-v1", dict(noise=float("nan")), "--noise"),
        ("ant", dict(policy="policies/pen-expert.npz"), "another task's policy"),
        ("ant", dict(policy="rollouts/pen-expert-20k.hdf5"), "no metadata/policy"),
        ("ant", dict(policy="ogbench/scene-play-v0.npz"), "no array named 'fc0.weight'"),
        ("ant", dict(policy="corl-scores.csv"), "neither an .npz nor"),
    ],
)
def test_bad_input_writes_nothing(data, env, options, cause):
    if "policy" in options:
        options = {"policy": data / options["policy"]}
    with pytest.raises(UserError, match=cause):
        record(env, **options)
    assert not os.listdir()


def test_nothing_is_overwritten_and_an_interruption_leaves_nothing(monkeypatch):
    Path("set.hdf5").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        record("maze2d-umaze-v1", rows=10)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(record_d4rl, "write_rows", interrupt)
    with pytest.raises(KeyboardInterrupt):
        record("maze2d-umaze-v1", "other.hdf5", rows=10)
    assert os.listdir() == ["set.hdf5"] and Path("set.hdf5").read_text() == "mine"
