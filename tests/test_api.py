"""docs/api.md, and the package's shape."""

import ast
import importlib
import re
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import ROOT, SCRIPTS, read_json, train
from onefile_rl import runs, tasks
from onefile_rl.tasks import spec
from onefile_rl.tools import play

MODULES = {name: name for name in ("data", "runs", "speed", "tasks")}
MODULES |= {"atari_data": "data.atari", "hindsight": "tasks.hindsight"}


def offered():
    modules = {key: importlib.import_module(f"onefile_rl.{path}") for key, path in MODULES.items()}
    return {f"{key}.{name}" for key, module in modules.items() for name in module.__all__}


def test_scripts_take_only_what_is_offered_and_the_page_describes_all_of_that():
    for name in SCRIPTS:
        for node in ast.walk(ast.parse((ROOT / name).read_text())):
            match node:
                case ast.Attribute(ast.Name(module), attribute) if module in MODULES:
                    assert f"{module}.{attribute}" in offered(), name
                case ast.ImportFrom(str(module), names) if module.startswith("onefile_rl"):
                    for each in names:
                        taken = each.asname or each.name
                        assert taken in MODULES or f"runs.{taken}" in offered(), name
    page = (ROOT / "docs/api.md").read_text()
    assert set(re.findall(rf"`((?:{'|'.join(MODULES)})\.\w+)", page)) == offered()


@pytest.mark.parametrize(
    ("part", "allowed"),
    [("readers", []), ("tasks", ["readers"]), ("runs", ["speed"]), ("speed", [])],
)
def test_imports_point_one_way(part, allowed):
    parts = {"data", "readers", "runs", "speed", "tasks"}
    for path in (ROOT / "onefile_rl" / part).rglob("*.py"):
        assert set(re.findall(r"from \.\.+(\w+)", path.read_text())) & parts <= set(allowed), path


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_short(name):
    text = (ROOT / name).read_text()
    assert len(text.splitlines()) <= (560 if "# ---- The online phase" in text else 500)


def test_a_record_from_data_alone_serves_a_policy_in_numpy_and_in_pytorch():
    spaces = spec.from_data(2, gym.spaces.Box(np.float32([0, -30]), np.float32([400, -10])))
    assert spaces.keys() == tasks.Spaces.__required_keys__ and spaces["seeding"] is None
    agent = torch.nn.Linear(1, 1)
    agent.act = lambda obs: obs
    policy, obs = tasks.Policy(agent, spaces), np.array([[0.5, -3.0]])
    assert policy(obs).tolist() == policy.act_from(torch.tensor(obs)).tolist() == [[300, -30]]


def test_a_run_plays_and_exports_with_the_package_that_it_kept(capsys, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    run = train("offline/bc.py", steps=2, eval_every=0)
    idle = shutil.copytree(run, Path("idle"))  # as if its release had mapped actions otherwise
    for folder, addition in ((run, ""), (idle, "Policy.to_task = lambda self, action: 0 * action")):
        with (folder / "onefile_rl/tasks/policy.py").open("a") as file:
            file.write(f"\n{addition}\n")

    play.play(play.Options(run))
    stored = read_json(run / "result.json")["return_mean"]
    assert f"return {stored:.2f}" in capsys.readouterr().out.splitlines()[-1]
    play.play(play.Options(idle, export=Path("idle.pt2")))
    assert not torch.export.load("idle.pt2").module()(torch.ones(2, 3)).any()

    (run / "checkpoint.pt").write_text("damaged")
    with pytest.raises(runs.UserError, match="damaged or missing"):
        play.play(play.Options(run))
