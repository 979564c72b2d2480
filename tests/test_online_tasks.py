"""A user's own task under the on-policy scripts: it works, or is refused with the cause before training."""

import contextlib
import sys
import types
from pathlib import Path

import pytest

from helpers import finish, launch, read_json, script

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
    "Image": [[t, 255, t, 255] for t in STEPS],
    "Discrete": [[t == k for k in STEPS] for t in STEPS],
    "Nested": [[1 - t % 2, t % 2, 1, t] for t in STEPS],
}


def train(env, **settings):
    """The final returns."""
    module = script(PPO)
    module.train(module.Args(env=env if ":" in env else f"online_tasks:{env}-v0", **SMALL | settings))
    return read_json("run/result.json")["returns"]


def refusal(env, **settings):
    with pytest.raises(script(PPO).UserError) as caught:
        train(env, **settings)
    assert not Path("run").exists() and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("subprocesses", [False, True])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_rollout_holds_what_the_task_returned(name, subprocesses):
    module = script(PPO)
    raw = dict(normalize_obs=False, normalize_reward=False)
    args = module.Args(env=f"online_tasks:{name}-v0", num_envs=2, rollout_steps=8, subprocesses=subprocesses, **raw)
    run = types.SimpleNamespace(step=0, logger=types.SimpleNamespace(log=lambda *_: None))
    with contextlib.closing(module.Collector(args)) as collector:
        collector.restart(0)
        rollout = collector.collect(module.Agent(args, collector.spaces), run)
    assert rollout.obs[:, 1].tolist() == OBSERVATIONS[name][:-1] * 2
    assert rollout.next_obs[:, 1].tolist() == OBSERVATIONS[name][1:] * 2
    assert rollout.terminated[:, 1].tolist() == [0, 0, 0, 1] * 2
    assert (rollout.reward == 1).all() and rollout.sample.isfinite().all()


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_it_trains_and_is_evaluated(name, capsys):
    assert train(name) == [4, 4]
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Sequence", "observations of no fixed size"),
        ("WrongSize", "its observations have 3 and 3 numbers, and their space 1"),
        ("OldInterface", "does not follow Gymnasium's interface: ValueError: not enough values to unpack"),
        ("TwoRewards", "does not follow Gymnasium's interface: ValueError: can only convert an array of size 1"),
        ("Clocks", "Environment `Clocks` doesn't exist"),
    ],
)
def test_a_task_that_cannot_work_is_refused(name, cause):
    assert cause in refusal(name)


@pytest.mark.parametrize(("name", "cause"), [("OneInstance", "already in use"), ("OneConnection", "not connected")])
def test_a_single_instance_needs_eval_every_0_and_is_told_so(name, cause):
    message = refusal(name)
    assert cause in message and "--eval-every 0" in message
    assert train(name, eval_every=0) == [4, 4]


def test_one_instance_to_a_process_works_with_subprocesses():
    assert train("OneInstance", num_envs=2, steps=32, subprocesses=True) == [4, 4]


def test_a_second_training_copy_that_cannot_be_made_is_named():
    settings = SMALL | dict(env="online_tasks:OneInstance-v0", num_envs=2, eval_every=0)
    code, output = finish(launch(Path(script(PPO).__file__), settings))  # the first copy is never closed
    assert code == 1 and "Traceback" not in output
    assert "lower --num-envs" in output and "already in use" in output


@pytest.mark.parametrize("subprocesses", [False, True])
def test_copies_that_share_a_simulator_are_noticed(subprocesses, capsys):
    train("OneWorld", subprocesses=subprocesses)
    assert ("share one simulator" in capsys.readouterr().out) != subprocesses


def test_a_module_in_the_working_folder_is_found_and_its_import_error_is_shown(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    Path("my_broken_task.py").write_text("\nimport a_missing_simulator\n")
    Path("my_own_task.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'online_tasks:Clock')\n")
    message = refusal("my_broken_task:Hopper-v0")
    assert "No module named 'a_missing_simulator' (my_broken_task.py, line 2)" in message and "mean" not in message
    assert train("my_own_task:Mine-v0") == [4, 4]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("Clock", dict(num_envs=10**9), "--num-envs must be in [1, 65536]"),
        ("Clock", dict(rollout_steps=10**12), "--rollout-steps must be in"),
        ("Clock", dict(epochs=10**9), "--epochs must be in"),
        ("Clock", dict(final_eval_episodes=10**9), "--final-eval-episodes must be in"),
        ("Clock", dict(hidden_dim=10**7), "lower --hidden-dim"),
        ("Clock", dict(num_envs=65536, rollout_steps=10**8), "GB of memory"),
        ("Wide", dict(rollout_steps=10**8), "lower --num-envs, --rollout-steps"),
    ],
)
def test_absurd_sizes_are_refused_before_the_copies_are_made(name, settings, cause, monkeypatch):
    monkeypatch.setattr(script(PPO), "make_envs", None)
    assert cause in refusal(name, steps=10**15, **settings)
