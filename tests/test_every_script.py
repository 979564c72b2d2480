"""What holds for every shipped script. A script that is added to tools/_scripts/shipped.py is covered here."""

import dataclasses
import functools
import itertools
import os
import re
import shutil
import signal
import sys
import typing
from pathlib import Path

import pytest
import torch

import copies
from _scripts.shipped import ROOT, SCRIPTS
from check import CHECKS, Checker, differences, outcome
from helpers import OFFLINE, ONLINE, finish, flags, launch, metrics, python, read_json, script

# Settings under which a flag that the defaults leave idle comes into play: controllers pushed up, and pushed down.
UP = dict(
    lr=0.03, weight_std_min=0.0, weight_std_max=0.0, target_entropy=9.0, target_kl=1e-6, ent_coef=0.01, noise=0.45
)
DOWN = dict(
    temperature=2.0,
    weight_std_min=99.0,
    weight_std_max=99.0,
    target_kl=1.0,
    clip_coef_min=0.01,
    lr=0.03,
    ratio_min=9.0,
    ratio_max=9.0,
)
CONTEXTS = {
    "offline/cql.py": [dict(lagrange=True, calibrate=True)],
    "offline/iql_finetune.py": [dict(buffer_size=1, dataset_share=0.5, deterministic=True)],
    "offline/cal_ql_finetune.py": [dict(buffer_size=1, lagrange=True)],
    "offline/fql_finetune.py": [dict(buffer_size=1, dataset_share=0.5)],
    "offline/rlpd.py": [dict(buffer_size=1)],
    "offline/hybrid_iql_td3_bc.py": [dict(preset="walker2d", warmup_steps=2, margin=0.0)],
    "offline/sgc_td3_bc.py": [dict(critic_lr=0.03)],
    "offline/task_adaptive.py": [dict(mode="td3_bc")],
    "goal_conditioned/her_ddpg.py": [dict(critic_lr=0.3, polyak=1.0, discount=0.5)],
    **{name: [UP, DOWN | dict(noise=0.012, alpha=0.002), dict(target_entropy=0.3, ent_coef=0.01)] for name in ONLINE},
}
NOT_TRAINING = {"act_with", "target_return"}  # test_atari.py and test_dt.py show what they do


@pytest.fixture(scope="module", params=SCRIPTS)
def checker(request, tmp_path_factory):
    env = dict(env="Pendulum-v1") if request.param in OFFLINE + ONLINE else {}  # quicker than MuJoCo
    return Checker(ROOT / request.param, tmp_path_factory.mktemp("runs"), **env)


def test_the_copies_agree():
    assert copies.differences(ROOT) == []


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_property(checker, check):
    check(checker)  # raises check.Failure; test_check.py shows that each one can


IN_A_NEW_PYTHON = {"tc_iql_adroit", "ppo_continuous", "diql_atari", "her_ddpg"}  # that takes seconds to start


def without_the_project(module):
    """Fails if the script has imported anything of ours, and stops it from doing so later."""
    assert not re.search(r"^(from|import) (onefile_rl|_scripts|tasks|tools)", module.SCRIPT.decode(), re.MULTILINE)
    sys.modules["onefile_rl"] = None


def test_runs_alone_in_an_empty_folder(checker):
    alone = Path(shutil.copy(checker.path, ".")).absolute()
    if checker.path.stem in IN_A_NEW_PYTHON:
        process = python("-I", alone, *flags(checker.settings))
        code, output = process.returncode, process.stdout + process.stderr
    else:
        code, output = finish(launch(alone, checker.settings, without_the_project))
    assert code == 0 and "warning" not in output.lower(), output
    (folder,) = Path("runs", checker.path.stem).glob("*/seed0-*")
    assert differences(outcome(folder), checker.baseline) == []
    assert (folder / "script.py").read_bytes() == checker.path.read_bytes()
    assert list(folder.glob("events.out.tfevents.*"))
    result = read_json(folder / "result.json")
    assert result["steps"] == checker.settings["steps"] and result["steps_per_second"] > 0
    assert result.keys() >= {
        "format",
        "script",
        "env",
        "dataset",
        "seed",
        "returns",
        "score",
        "success_rate",
        "versions",
    }


def test_another_seed_gives_another_result(checker):
    _ = checker.baseline
    assert differences(weights(checker.train("seed1", seed=1)), weights(checker.folder / "baseline"))


def test_evaluation_does_not_change_training(checker):
    other = outcome(checker.train("evaluated", eval_every=checker.settings["steps"] // 5, eval_episodes=2))
    assert differences(other, checker.baseline) == ["metrics.jsonl"]


def die(moment, module):
    """SIGKILL in the last quarter of the run: before an update, or as a checkpoint is about to replace the last one."""
    advance = module.Run.advance

    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def advance_and_die(run, *args):
        advance(run, *args)
        if run.step >= 0.75 * run.args.steps:
            Path.replace = kill() if moment == "update" else kill

    module.Run.advance = advance_and_die


def test_killed_and_resumed_equals_uninterrupted(checker):
    settings = checker.settings | dict(run_dir="run")
    for moment in ("update", "checkpoint"):
        assert finish(launch(checker.path, settings, functools.partial(die, moment)))[0] == -signal.SIGKILL
        assert metrics("run")[-1]["step"] > torch.load("run/checkpoint.pt")["step"]
    code, output = finish(launch(checker.path, settings))
    assert code == 0 and "resuming at step" in output
    assert differences(outcome(Path("run")), checker.uninterrupted(checker.settings["eval_every"])) == []
    assert not list(Path("run").glob("*.part"))


def other_values(field, value):
    """Values to try for a flag, mild ones first. A cap or a clamp needs one far enough out to bind."""
    if typing.get_origin(field.type) is typing.Literal:
        return [choice for choice in typing.get_args(field.type) if choice not in (value, "auto")]
    if isinstance(value, bool):
        return [not value]
    if value is None:
        return [32]
    if isinstance(value, int):
        return [value * 2, value + 1, 0]
    return ["pen-human"] if isinstance(value, str) else [value / 2, 0.9, 1e-3, 5.0, -1.0, 0.3, 1e6]


def weights(folder):
    return {name: value for name, value in outcome(folder).items() if name.endswith(("weight']", "log_std']"))}


def test_every_algorithm_flag_changes_the_outcome(checker):
    name, runs = checker.path.relative_to(ROOT).as_posix(), itertools.count()
    fields = {field.name: field for field in dataclasses.fields(script(name).Args)}
    algorithm = [flag for flag in itertools.takewhile(lambda flag: flag != "env", fields) if flag not in NOT_TRAINING]
    make_env = functools.cache(script(name).make_env)

    finished = []

    def hurry(module):
        module.Run.finish = lambda run, play: finished.append(run)  # no checkpoint, and no evaluation
        module.SCRIPT = b""  # nothing to parse for the hash
        module.make_env = make_env if "dataset" in fields else module.make_env  # with data, only spaces are read
        module.evaluate = lambda *_: dict(return_mean=0.0, returns=[0.0], score=None, success_rate=None)

    def train(settings):
        brief = dict(steps=checker.settings["steps"] // 4, eval_every=0, log_every=10**6)
        checker.train(f"flag{next(runs)}", hurry, **brief | {k: v for k, v in settings.items() if k in fields})
        return finished.pop()

    def learned(run):
        return {key: x.detach() for key, x in run.agent.named_parameters() if key.endswith(("weight", "log_std"))}

    def trials(flag, context, base):
        for value in other_values(fields[flag], base.config["args"][flag]):
            try:
                yield bool(differences(learned(train(context | {flag: value})), learned(base)))
            except Exception as error:
                if type(error).__name__ != "UserError":  # the value is out of range
                    raise

    def matters(flag):
        pending = [trials(flag, *base) for base in bases]  # each value in every context, before the next value
        return any(next(each, False) for _ in range(7) for each in pending)

    bases = [(context, train(context)) for context in [{}, *CONTEXTS.get(name, [])]]
    assert algorithm and [flag for flag in algorithm if not matters(flag)] == []


@pytest.mark.cuda
def test_real_graph_equals_eager(checker):
    graphed = outcome(checker.train("cuda-graph", device="cuda"))
    assert "eagerly" not in checker.output.getvalue()
    eager = outcome(checker.train("cuda-eager", device="cuda", cuda_graph=False))
    for name, value in eager.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(graphed[name], value, atol=1e-4, rtol=1e-3, msg=name)
