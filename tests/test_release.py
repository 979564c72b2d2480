"""What users stored and wrote with the first release, under today's scripts and tools. release/make.py made it."""

import csv
import io
import re
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro

import play
import report
import sweep
from _scripts.shipped import ROOT, load_script
from check import check
from helpers import load, metrics, read_json, script, snapshot

RELEASE = ROOT / "tests/release"
NAMES = read_json(RELEASE / "names.json")
HER = "goal_conditioned/her_ddpg.py"
ON_DATA = ["offline/tc_iql_adroit.py", "offline/rebrac.py", "atari/diql_atari.py", "atari/dciql_atari.py"]
STORED = [*ON_DATA, "online/ppo_continuous.py", HER]


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASE / "fixtures.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """It is most of a report's time."""
    monkeypatch.setattr("_report.plots.render", lambda figure: {"png": b""})


@pytest.fixture
def index(isolated, unpacked):
    """Puts the release's files in the working folder, and returns their commands and folders."""
    shutil.copytree(unpacked, ".", dirs_exist_ok=True)
    for path in Path("sweep").rglob("*.json"):
        path.write_text(path.read_text().replace("@HERE@", str(Path.cwd())))
    return read_json("index.json")


def finished(index, name):
    return Path("finished", index["runs"][name]["folder"]).absolute()


def run_main(tool, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", [tool.__file__, *map(str, words)])
    tool.main()


def train(module, words):
    module.train(tyro.cli(module.Args, args=words))


def run_in_this_process(tasks, gpus, on_end):
    """In place of a process for each run, which would import PyTorch again."""
    for entry, job in tasks:
        train(load_script(Path(job.words[0])), job.words[1:])
        on_end(entry)


def table(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text())))


def acted(name):
    """Observations, and the actions that the release gave for them."""
    arrays = np.load("acted.npz")
    obs = arrays[f"{name}:obs"]
    if name == HER:
        obs = {"observation": obs, "desired_goal": arrays[f"{name}:goals"]}
    return obs, arrays[f"{name}:actions"]


def weights(folder):
    tensors = torch.load(folder / "checkpoint.pt", weights_only=True)["agent"]
    return {name: tensor for name, tensor in tensors.items() if name.endswith((".weight", ".bias"))}


def distance(one, other):
    return torch.cat([(tensor - other[name]).flatten() for name, tensor in one.items()]).norm()


@pytest.mark.parametrize("name", NAMES)
def test_the_released_names_stay_importable(name):
    assert not [each for each in NAMES[name]["public"].split() if not hasattr(script(name), each)]


@pytest.mark.parametrize("name", STORED)
def test_a_stored_policy_acts_the_same(index, name):
    obs, actions = acted(name)
    policy = script(name).load_policy(finished(index, name))
    np.testing.assert_allclose(policy(obs), actions, atol=1e-5)


def test_a_stored_actor_acts_the_same(index):
    obs, _ = acted(HER)
    actor = script("goal_conditioned/her_actor.py").HERActor.load(finished(index, HER) / "actor.pt")
    actions = actor.get_action(obs["observation"], obs["desired_goal"])
    np.testing.assert_allclose(actions, np.load("acted.npz")["actor.pt:actions"], atol=1e-5)


def test_a_recorded_dataset_opens(index):
    assert load("recorded.hdf5").lengths.tolist() == [199, 199]


@pytest.mark.parametrize("name", STORED)
def test_play_repeats_the_final_evaluation(index, name, monkeypatch, capsys):
    folder = finished(index, name)
    monkeypatch.chdir("finished")
    run_main(play, monkeypatch, folder)
    shown = re.search(r"return (\S+) over 2 episodes", capsys.readouterr().out)
    # Contacts amplify the last digits, which differ between processors
    tolerance = 0.5 if "adroit" in name else 0.01
    assert float(shown[1]) == pytest.approx(read_json(folder / "result.json")["return_mean"], rel=tolerance)


@pytest.mark.parametrize("folder", ["finished", "sweep"])
def test_the_report_gives_the_same_figures(index, folder, monkeypatch):
    run_main(report, monkeypatch, folder)
    for name in ("runs.csv", "scores.csv"):
        today = table(f"{folder}/report/{name}")
        for row in table(f"{folder}-report/{name}"):
            assert any(row.items() <= other.items() for other in today), row


@pytest.mark.parametrize("place", ["named", "default"])
@pytest.mark.parametrize("name", STORED)
def test_an_interrupted_run_carries_on_with_its_own_settings(index, name, place, monkeypatch):
    goal = weights(finished(index, name))
    monkeypatch.chdir("interrupted")
    command, folder = index["runs"][name]["command"], Path(index["runs"][name]["folder"])
    config, history, halfway = read_json(folder / "config.json"), metrics(folder), weights(folder)

    where = ["--run-dir", str(folder)] if place == "named" else []
    train(script(name), [*command.split(), "--resume", *where])

    assert list(folder.parent.iterdir()) == [folder]
    result = read_json(folder / "result.json")
    assert result["steps"] == config["args"]["steps"]
    stored = {key: value for key, value in config["args"].items() if key not in ("resume", "run_dir")}
    assert {key: result["args"][key] for key in stored} == stored
    assert read_json(folder / "config.json")["id"] == config["id"]
    assert metrics(folder)[: len(history)] == history
    if name in ON_DATA:  # the others meet the environment again, where rounding grows and episodes restart
        assert distance(goal, weights(folder)) < 0.01 * distance(goal, halfway)


def test_the_sweep_carries_on_and_takes_another_seed(index, monkeypatch, capsys):
    monkeypatch.setattr("_sweep.local.run", run_in_this_process)
    (done,) = Path("sweep").glob("iql/*/seed0-*")
    (stopped,) = Path("sweep").glob("iql/*/seed1-*")
    before = snapshot(done)

    run_main(sweep, monkeypatch, "--out", "sweep", "--seeds", 0, 1, 3, "--workers", 1, "--threads", 1)

    assert snapshot(done) == before
    assert f"{stopped.name} (resuming at step" in capsys.readouterr().out
    rows = table("sweep/report/runs.csv")
    assert [(row["method"], row["seed"]) for row in rows] == [("iql", "0"), ("iql", "1"), ("iql", "3")]
    assert re.search(r"seed2-\w+ \(not started\)", Path("sweep/report/scores.md").read_text())


def test_a_users_copy_passes_the_check(index):
    assert check(Path("my_idea.py"), ["--env", "Pendulum-v1", "--smooth-coef", "2"])


def test_a_users_copy_joins_the_sweep(index, monkeypatch):
    words = ["--scripts", "my_idea.py", "--envs", "Pendulum-v1=pendulum.hdf5", "--seeds", 0, "--out", "sweep"]
    words += ["--threads", 1, "--no-check", "--", "--steps", 8, "--eval-every", 0, "--final-eval-episodes", 1]
    run_main(sweep, monkeypatch, *words, "--hidden-dim", 16, "--device", "cpu")

    (folder,) = Path("sweep").glob("my_idea/*/seed0-*")
    assert any("train/smooth_loss" in line for line in metrics(folder))
    assert {row["method"].split()[0] for row in table("sweep/report/runs.csv")} == {"iql", "my_idea"}
