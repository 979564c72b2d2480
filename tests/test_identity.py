"""A result belongs to what produced it, and presets fill in only what the user did not give."""

import dataclasses
import importlib
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import ROOT, edited, load_script, read_json, script, small, train
from onefile_rl import hashing, runs, tasks
from onefile_rl.runs import code, identity
from onefile_rl.tasks.benchmarks import catalog

TASK = "toy_tasks:Steer-v0"
LOSS = "critic_loss = 0.5 * ("


def folder(*replacements, sha256="a", **settings):
    module = load_script(edited(Path.cwd(), *replacements))
    agent = torch.nn.Linear(1, 1)
    return runs.Run(module.Args(**settings), agent, {}, {"sha256": sha256}).folder


def test_the_hash_covers_what_decides_the_result_and_nothing_else():
    base = folder()
    assert base.parent == Path("runs/idea/pen-human-v1") and base.name.startswith("seed0-")
    assert base == folder(device="cuda", threads=4, log_every=7, track=True, dataset="x")
    assert base == folder(("# V: an upper", "\n        # V is an upper"), ('"""TC-IQL', '"""Mine'))
    others = [folder(beta=1.0), folder(sha256="b"), folder((LOSS, "critic_loss = 0.4 * ("))]
    assert len({base, *others}) == 4
    assert folder(env="D4RL/pen/human-v2").parent.name == "D4RL_pen_human-v2"


IMPORTS = [
    "import mine.losses",
    "from mine import losses",
    "import importlib; importlib.import_module('mine.losses')",
]


@pytest.mark.parametrize("line", IMPORTS)
def test_a_helper_counts_however_deep_and_even_if_a_function_imports_it(line):
    Path("mine").mkdir()
    Path("mine/losses.py").write_text("from .constants import SCALE\n")
    folders = []
    for text in ("SCALE = 1", "SCALE = 1  # as published", "SCALE = 2"):
        Path("mine/constants.py").write_text(text)
        folders.append(folder((LOSS, f"{line}\n        {LOSS}")))
    assert folders[0] == folders[1] != folders[2]


def test_an_edited_environment_gets_a_run_of_its_own_and_is_kept_with_it():
    text = (ROOT / "tests/toy_tasks.py").read_text().replace('register("', 'register("Mine')
    for version in (text, text.replace("0.9 * self.state", "0.5 * self.state")):
        Path("mine.py").write_text(version)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        train(run_dir=None, env="mine:MineSteer-v0", steps=2)
    kept = {path.read_text() for path in Path("runs").glob("*/*/*/modules/mine.py")}
    assert len(kept) == 2 and text in kept


def test_a_model_file_that_the_task_names_counts_too():
    Path("robot.py").write_text("import os\nMODEL = os.path.dirname(__file__) + '/arm.xml'")
    folders = set()
    for mass in (1, 2):
        Path("arm.xml").write_text(f"<geom mass='{mass}'/>")
        folders.add(folder(env="robot:Arm-v0"))
    assert len(folders) == 2


def test_a_task_that_the_caller_registered_counts_too(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", "own:Own"))
    folders = set()
    for gravity in (9, 10):
        Path("own.py").write_text(f"class Own:\n    gravity = {gravity}\n")
        folders.add(folder(env="Own-v0"))
    assert len(folders) == 2


def test_a_script_edited_after_it_was_imported_counts_as_it_was_imported():
    path = edited(Path.cwd())
    module = load_script(path)
    before = identity.identify(module.Args(), None, {})
    edited(Path.cwd(), (LOSS, "critic_loss = 0.4 * ("))
    assert identity.identify(module.Args(), None, {}) == before


def test_only_the_simulators_that_a_task_uses_count():
    def simulators(name):
        spaces = tasks.read_spaces(lambda: tasks.make_env(name))
        return set(identity.identify(script().Args(), None, spaces)["simulators"])

    assert simulators("Pendulum-v1") == {"gymnasium"}
    assert "mujoco" in simulators("hopper") and "ale-py" not in simulators("hopper")


EDITS = {  # of the package: a file, the edit, and the runs that compute with it
    "Atari's logic": ("tasks/atari.py", "noop_max=30", "noop_max=20", []),
    "a message": ("tasks/wrappers.py", "has not ended after", "is still going after", []),
    "part of one": ("tasks/collect.py", "draw from self.np_random in it", "use its seed", []),
    "the readers": ("readers/episodes.py", "BLOCK = 16_384", "BLOCK = 8192", []),
    "the collector": ("tasks/collect.py", "spawn_key=[2]", "spawn_key=[3]", ["ppo"]),
    "D4RL's physics": ("tasks/benchmarks/physics.py", "density=1000", "density=900", ["iql"]),
    "the policy": ("tasks/policy.py", "(high + low) / 2", "(high + low) / 3", ["ppo", "iql"]),
}


@pytest.mark.parametrize("case", EDITS)
def test_the_identity_covers_what_a_run_computes_with(case, monkeypatch):
    name, old, new, affected = EDITS[case]
    caches = (code.package_files, code.definitions, code.used_of_package, hashing.package_hash)

    def hashes():
        for cached in caches:
            cached.cache_clear()
        pairs = dict(
            ppo=("online/ppo_continuous.py", "Pendulum-v1"), iql=("offline/iql.py", "hopper")
        )
        return {
            key: script(path).Args.script.hash(env, catalog.fingerprint(env))
            for key, (path, env) in pairs.items()
        }

    def read_edited(path, read=Path.read_bytes):
        edits = path.resolve() == code.PACKAGE / name
        return read(path).replace(old.encode(), new.encode()) if edits else read(path)

    assert old in (code.PACKAGE / name).read_text()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_edited)
        after = hashes()
    assert [key for key, before in hashes().items() if before != after[key]] == affected


def test_what_the_readers_make_of_a_file_counts(monkeypatch):
    train(run_dir=None, env=TASK, steps=2)
    monkeypatch.setattr(
        "onefile_rl.data.loading.action_bounds", lambda *_, **__: np.float32([[-2, -2], [2, 2]])
    )
    train(run_dir=None, env=TASK, steps=2)
    assert len(list(Path("runs").glob("*/*/*/result.json"))) == 2


def test_the_run_behind_init_counts_by_its_weights_and_may_be_deleted_later(capsys):
    for seed in (0, 1):
        shutil.rmtree("first", ignore_errors=True)
        train(run_dir="first", env=TASK, steps=2, seed=seed)
        train(run_dir=None, env=TASK, steps=2, init="first")
    assert len(list(Path("runs").glob("*/*/*/result.json"))) == 2
    shutil.rmtree("first")
    train(run_dir=None, env=TASK, steps=2, init="first")
    assert capsys.readouterr().out.count("already finished") == 1


# Python 3.12 changed how f-strings are parsed and printed, and added fields to functions
SAMPLE = b"""
class A:
    def f(self, x: int = 1, *y) -> str:
        return f"{x!r:>{y[0]}} {'a'}{x=}" + f'{x:.2f}' "\\u03b2"
"""


def test_the_hash_is_the_same_under_every_python():
    assert code.text_hash(SAMPLE)[:16] == "fca488dc23350dda"  # from Python 3.11, 3.12 and 3.14


def test_an_unfinished_run_from_other_code_is_named_and_resume_adopts_it(capsys):
    train(edited(Path.cwd()), None, env=TASK, stop_after=9)
    (first,) = Path("runs").glob("*/*/*")
    changed = edited(Path.cwd(), ("beta: Weight = 3.0", "beta: Weight = 5.0"))
    train(changed, None, env=TASK, stop_after=1)
    assert f"{first} holds this run unfinished" in capsys.readouterr().out
    (second,) = set(Path("runs").glob("*/*/*")) - {first}
    shutil.rmtree(second)
    train(changed, None, env=TASK, resume=True)
    assert read_json(first / "result.json")["args"]["beta"] == 3.0


def filled(args):
    return runs.apply_preset(args, {"maze": dict(expectile=0.9, beta=10.0)}, ["maze-large", "maze"])


def test_a_value_that_is_given_beats_the_preset_even_if_it_is_the_default():
    kind = script().Args
    changed = kind()
    changed.beta = 4.0
    ways = [
        kind(beta=3.0),
        runs.flags.parse(kind, ["--beta", "3"]),
        runs.flags.parse(kind, ["--beta=3"]),
    ]
    ways += [dataclasses.replace(kind(beta=3.0), seed=1), changed, kind()]
    assert [filled(args).beta for args in ways] == [3, 3, 3, 3, 4, 10]
    assert all(filled(args).expectile == 0.9 for args in ways)
    assert filled(kind(preset="default")).expectile == 0.8


def test_a_switch_and_a_flag_with_underscores_count_as_given():
    args = runs.flags.parse(script().Args, ["--no-cosine", "--batch_size", "256", "--compile"])
    assert runs.flags.given(args) == dict(cosine=False, batch_size=256, compile=True)


def test_train_from_python_gets_its_preset_and_leaves_the_callers_settings_alone():
    args = script().Args(**small(script(), env="maze2d-umaze-v1", steps=2), run_dir="run")
    script().train(args)
    assert read_json("run/config.json")["args"]["expectile"] == 0.7 and args.expectile == 0.8


def test_help_lists_the_methods_flags_first(capsys):
    with pytest.raises(SystemExit):
        runs.flags.parse(script().Args, ["--help"])
    text = capsys.readouterr().out
    assert text.index("--expectile") < text.index("--seed") and "implied" not in text
    assert "inverse temperature" in text and "CPU threads" in text
