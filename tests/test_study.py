"""What a study needs of a run: warm starts, snapshots, a stable identity, and another evaluation."""

import contextlib
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from _scripts.shipped import ROOT, load_script
from check import Checker, differences, outcome
from helpers import TC_IQL, edited, read_json, script, snapshot

TASK = "toy_tasks:Steer-v0"
OTHER_CODE = ("def gap(", "UNUSED = 1\n\n\ndef gap(")


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    return Checker(ROOT / TC_IQL, tmp_path_factory.mktemp("runs"), env=TASK)


def train(checker, *edits, stop_at=None, **settings):
    """A copy's run in its default folder. Gives what it printed."""
    module = load_script(edited(Path.cwd(), *edits))
    advance = module.Run.advance

    def interrupted(run, *args):
        run.stopping = run.step + 1 == stop_at
        advance(run, *args)

    module.Run.advance = interrupted
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        module.train(module.Args(**checker.settings | settings))
    return output.getvalue()


def folders():
    return sorted(Path("runs").glob("*/*/seed*"))


def tensors(folder):
    return torch.load(folder / "checkpoint.pt")["agent"]


def test_init_takes_weights_and_leaves_counters_and_optimisers(checker):
    _ = checker.baseline
    source = checker.folder / "baseline"
    still = dict(steps=1, actor_lr=1e-30, critic_lr=1e-30, value_lr=1e-30, polyak=0.0, seed=5)
    warm = checker.train("warm", init=str(source), **still)
    for name, _ in checker.run.agent.named_parameters():
        assert torch.equal(tensors(warm)[name], tensors(source)[name]), name
    assert tensors(warm)["updates"] == 1 and tensors(source)["updates"] == 32
    assert torch.load(warm / "checkpoint.pt")["optimizers"]["value_optimizer"][0]["step"] == 1

    checker.train("deeper", init=str(source), actor_layers=3, **still)
    (warning,) = [line for line in checker.output.getvalue().splitlines() if "do not fit" in line]
    assert "actor.net.6.weight" in warning and "actor.net.0" not in warning and "critic" not in warning
    with pytest.raises(Exception, match=r"nowhere/checkpoint\.pt is damaged or missing"):
        checker.train("lost", init="nowhere")


def test_init_takes_the_statistics_that_go_with_the_weights(tmp_path):
    checker = Checker(ROOT / "offline/iql.py", tmp_path, env=TASK, steps=1)
    source = checker.train("source")
    warm = checker.train("warm", init=str(source), normalize=False)
    assert tensors(source)["normalize.mean"].any()
    assert torch.equal(tensors(warm)["normalize.mean"], tensors(source)["normalize.mean"])


def test_a_snapshot_is_the_policy_of_its_step_and_changes_nothing(checker):
    run = checker.train("kept", keep_every=12, cosine=False)
    assert sorted(path.name for path in (run / "snapshots").iterdir()) == ["step-12", "step-24"]
    obs = np.random.default_rng(0).normal(size=(3, 2))
    shorter = checker.train("shorter", steps=12, cosine=False)
    np.testing.assert_array_equal(
        script().load_policy(run / "snapshots/step-12")(obs), script().load_policy(shorter)(obs)
    )
    assert differences(outcome(run), outcome(checker.train("unkept", cosine=False))) == []


@pytest.mark.parametrize(
    "edit",
    [('say(f"device: {device}")', 'print("on", device)'), ('say(f"dataset: {where} (', 'say(f"data: {where} (')],
    ids=["the run-folder block", "a message"],
)
def test_a_mended_log_line_orphans_no_run(checker, edit):
    train(checker, stop_at=20)
    assert "resuming at step 20" in train(checker, edit)
    (folder,) = folders()
    assert differences(outcome(folder), checker.baseline) == []


def test_an_unfinished_run_of_other_code_is_named_and_then_adopted(checker):
    train(checker, stop_at=20)
    (old,) = folders()
    output = train(checker, OTHER_CODE, stop_at=3)
    assert f"{old} holds this run unfinished" in output and "(starting)" in output
    shutil.rmtree(*set(folders()) - {old})
    assert "holds this run" not in train(checker, OTHER_CODE, beta=1.0, resume=True, stop_at=3)
    shutil.rmtree(*set(folders()) - {old})

    assert "resuming at step 20" in train(checker, OTHER_CODE, resume=True, stop_at=25)
    assert "resuming at step 25" in train(checker, OTHER_CODE)
    assert "already finished" in train(checker, OTHER_CODE, resume=True)
    assert folders() == [old] and differences(outcome(old), checker.baseline) == []


def test_a_changed_default_does_not_change_an_adopted_run(checker):
    new_default = ("delta_coef: Weight = 0.05", "delta_coef: Weight = 5.0")
    train(checker, stop_at=10)
    assert "kept as stored: delta_coef 0.05" in train(checker, new_default, resume=True, stop_at=20)
    assert "resuming at step 20" in train(checker, new_default, resume=True)
    (folder,) = folders()
    assert differences(outcome(folder), checker.baseline) == []


def test_another_preset_on_resume_is_applied_whole(checker):
    train(checker, stop_at=10, run_dir="run", preset="antmaze")
    train(checker, run_dir="run", preset="maze2d", resume=True)
    args = read_json("run/config.json")["args"]
    assert (args["expectile"], args["beta"], args["reward_shift"]) == (0.7, 3, 0)


def test_a_setting_that_an_older_run_lacks_counts_as_its_default(checker):
    train(checker, stop_at=10, run_dir="run")
    output = train(checker, ("class Args:\n", "class Args:\n    novelty: float = 2.0\n"), run_dir="run", resume=True)
    assert "changed: code" in output and "novelty" not in output


def test_a_tasks_version_is_part_of_the_identity():
    identities = [script().identify(script().Args(), {"sha256": "a", "task_version": k}) for k in (1, 2)]
    assert identities[0] != identities[1]


def test_another_final_evaluation_is_played_and_the_earlier_one_kept(checker):
    run = checker.train("again", final_eval_episodes=2)
    before = snapshot(run)
    checker.train("again", final_eval_episodes=4)
    fresh = read_json(checker.train("four", final_eval_episodes=4) / "result.json")
    result = read_json(run / "result.json")
    assert result["returns"] == fresh["returns"] and result["args"]["final_eval_episodes"] == 4
    assert (run / "result-1.json").read_bytes() == before["result.json"]
    assert (run / "checkpoint.pt").read_bytes() == before["checkpoint.pt"]
    checker.train("again", final_eval_episodes=4)
    assert not (run / "result-2.json").exists()


def test_a_flag_beats_a_preset_even_at_the_usual_value():
    module = script()
    filled = module.apply_preset(module.Args(env="antmaze-umaze-v2", beta=3.0), module.PRESETS)
    assert (filled.beta, filled.expectile, filled.discount, filled.reward_shift) == (3, 0.9, 0.99, -1)
    assert module.choose_preset("antmaze-large-navigate-singletask-task2-v0", module.PRESETS) == "ogbench"
