"""A user's own task under the on-policy scripts: it works, or is refused before training."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import metrics, read_json, script
from onefile_rl import runs
from online_tasks import RANGES, roll_out

PPO = "online/ppo_continuous.py"
SMALL = dict(steps=16, rollout_steps=8, num_minibatches=2, epochs=1, hidden_dim=4, eval_every=8)
SMALL |= dict(eval_episodes=1, final_eval_episodes=2, run_dir="run")
STEPS = range(5)
OBSERVATIONS = {
    "ArrayReward": [[t] for t in STEPS],
    "SameMemory": [[t] for t in STEPS],
    "Scalars": [[t] for t in STEPS],
    "Doubles": [[t] for t in STEPS],
    "Halves": [[t] for t in STEPS],
    "Whole": [[t] for t in STEPS],
    "Image": [[t, 255, t, 255] for t in STEPS],
    "Discrete": [[t == k for k in STEPS] for t in STEPS],
    "Nested": [[1 - t % 2, t % 2, 1, t] for t in STEPS],
}


def train(env, **settings):
    """The final returns."""
    module = script(PPO)
    module.train(
        module.Args(env=env if ":" in env else f"online_tasks:{env}-v0", **SMALL | settings)
    )
    return read_json("run/result.json")["returns"]


def refusal(env, **settings):
    with pytest.raises(runs.UserError) as caught:
        train(env, **settings)
    assert not Path("run").exists() and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "subprocesses"), [*[(name, False) for name in OBSERVATIONS], ("Nested", True)]
)
def test_a_rollout_holds_what_the_task_returned(name, subprocesses):
    module = script(PPO)
    raw = dict(normalize_obs=False, normalize_reward=False)
    args = module.Args(
        env=f"online_tasks:{name}-v0", num_envs=2, rollout_steps=8, subprocesses=subprocesses, **raw
    )
    _, rollout, _ = roll_out(module, args)
    assert rollout.obs[:, 1].tolist() == OBSERVATIONS[name][:-1] * 2
    assert rollout.next_obs[:, 1].tolist() == OBSERVATIONS[name][1:] * 2
    assert rollout.terminated[:, 1].tolist() == [0, 0, 0, 1] * 2
    assert (rollout.reward == 1).all() and rollout.sample.isfinite().all()


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_it_trains_and_is_evaluated(name):
    assert train(name) == [4, 4]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Sequence", "cannot be flattened"),
        ("WrongSize", "an observation of shape (3,), where its space has (1,)"),
        ("OldInterface", "interface: ValueError: not enough values to unpack"),
        ("TwoRewards", "interface: ValueError: can only convert an array of size 1"),
        ("Clocks", "Did you mean Clock-v0"),
    ],
)
def test_a_task_that_cannot_work_is_refused(name, cause):
    assert cause in refusal(name)


@pytest.mark.parametrize("name", ["OneInstance", "OneConnection", "OneWorld"])
def test_a_single_instance_makes_way_for_evaluation_in_mid_episode(name):
    assert train(name, steps=24, rollout_steps=6, eval_every=6) == [4, 4]
    assert training_returns() == [4] * 6


def test_one_instance_to_a_process_works_with_subprocesses():
    assert train("OneInstance", num_envs=2, steps=32, subprocesses=True) == [4, 4]


def test_a_second_training_copy_that_cannot_be_made_is_named():
    message = refusal("OneInstance", num_envs=2, eval_every=0)
    assert "--num-envs 1" in message and "already in use" in message


def test_copies_that_share_a_simulator_are_refused_until_they_are_apart():
    settings = dict(num_envs=2)
    assert "share one simulator" in refusal("OneWorld", **settings)
    assert train("OneWorld", subprocesses=True, **settings) == [4, 4]
    assert training_returns() == [4] * 4


def training_returns():
    return [row["episode/return"] for row in metrics("run") if "episode/return" in row]


@pytest.mark.parametrize("subprocesses", [False, True])
def test_copies_that_would_all_play_the_same_episodes_are_refused(subprocesses):
    assert "ignores its seed" in refusal("Market", num_envs=2, subprocesses=subprocesses)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Market", {}),
        ("GlobalMarket", dict(num_envs=2)),
        ("GlobalMarket", dict(num_envs=2, subprocesses=True)),
    ],
)
def test_a_task_that_ignores_its_seed_plays_different_episodes(name, settings):
    train(name, steps=32, **settings)
    assert len(set(training_returns())) == 8


def test_a_task_that_ignores_its_seed_resumes_in_mid_episode():
    settings = dict(steps=18, rollout_steps=6, eval_every=0)
    with pytest.raises(SystemExit):
        train("Market", stop_after=1, **settings)
    train("Market", **settings)
    assert [row["step"] for row in metrics("run") if "episode/return" in row] == [4, 8, 12, 16]


def test_seeds_fit_a_c_int():
    assert train("SmallSeed", num_envs=8, steps=64, final_eval_episodes=8) == [4] * 8


def test_a_long_episode_is_scored_whole():
    assert train("Year", eval_every=0, final_eval_episodes=1) == [10_050]


def test_an_episode_that_reports_no_success_is_a_failure():
    returns = train("Lottery", final_eval_episodes=20)
    assert 0 < read_json("run/result.json")["success_rate"] == np.mean(returns) < 1


@pytest.mark.parametrize("name", RANGES)
def test_exploration_covers_the_range(name):
    torch.manual_seed(0)
    args = script(PPO).Args(
        env=f"online_tasks:{name}-v0", rollout_steps=500, normalize_reward=False
    )
    shares = roll_out(script(PPO), args)[1].reward
    assert np.histogram(shares, bins=10, range=(0, 1))[0].min() > 15


def test_an_action_without_both_bounds_keeps_its_scale_and_starts_inside():
    largest = np.finfo(np.float32).max
    low, high = np.float32([[-np.inf, 16, -np.inf, -largest], [np.inf, np.inf, -5, largest]])
    middle, radius = script(PPO).middle_and_radius(low, high)
    assert middle.tolist() == [0, 17, -6, 0] and radius.tolist() == [1] * 4


def test_gymnasiums_tasks_and_stored_policies_are_not_scaled():
    module = script(PPO)
    module.train(module.Args(env="Pendulum-v1", **SMALL | dict(run_dir="published", eval_every=0)))
    assert module.load_policy("published").agent.to_task(np.float32([0.5])).item() == 0.5
    train("Far")
    assert module.load_policy("run")(np.zeros((1, 1))).item() == pytest.approx(23, abs=0.5)
    config = read_json("run/config.json")
    del config["args"]["scale_actions"], config["spaces"]["action_dtype"]  # as before the flag
    Path("run/config.json").write_text(json.dumps(config))
    saved = torch.load("run/checkpoint.pt")
    del saved["python"]["args.scale_actions"]
    torch.save(saved, "run/checkpoint.pt")
    assert module.load_policy("run")(np.zeros((1, 1))).item() == 16


def test_a_module_in_the_working_folder_is_found_and_its_import_error_is_shown(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    Path("my_broken_task.py").write_text("\nimport a_missing_simulator\n")
    Path("my_own_task.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'online_tasks:Clock')\n"
    )
    message = refusal("my_broken_task:Hopper-v0")
    assert (
        "No module named 'a_missing_simulator' (my_broken_task.py, line 2)" in message
        and "mean" not in message
    )
    assert train("my_own_task:Mine-v0") == [4, 4]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("Clock", dict(num_envs=10**9), "--num-envs must be in [1, 65536]"),
        ("Clock", dict(rollout_steps=10**12), "GB of memory"),
        ("Clock", dict(epochs=10**9), "--epochs must be in"),
        ("Clock", dict(final_eval_episodes=10**9), "--final-eval-episodes must be in"),
        ("Clock", dict(hidden_dim=10**7), "lower --hidden-dim"),
        ("Clock", dict(num_envs=65536, rollout_steps=10**8), "GB of memory"),
        ("Wide", dict(rollout_steps=10**8), "lower --num-envs or --rollout-steps"),
    ],
)
def test_absurd_sizes_are_refused_before_the_copies_are_made(name, settings, cause, monkeypatch):
    monkeypatch.setattr("onefile_rl.tasks.Collector", None)
    assert cause in refusal(name, steps=10**15, **settings)
