"""What users stored with earlier releases, under today's code. release/make.py made it."""

import csv
import io
import itertools
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import ROOT, load_script, metrics, read_json, script, snapshot
from onefile_rl import data, runs
from onefile_rl.tools import play, report
from sweeping import benchmark

RELEASES = FIRST, SECOND, THIRD = "24db3d4", "31e3672", "ccd3644"
REBRAC, PPO, HER = "offline/rebrac.py", "online/ppo_continuous.py", "goal_conditioned/her_ddpg.py"
BOTH = ["offline/tc_iql_adroit.py", REBRAC, PPO, HER]
STORED = [(FIRST, name) for name in (*BOTH, "atari/diql_atari.py", "atari/dciql_atari.py")]
STORED += [(SECOND, name) for name in (*BOTH, "atari/cql_atari.py", "offline/iql_finetune.py")]
STORED += [(SECOND, "offline/fql.py"), (SECOND, "offline/dt.py")]
RPO, SAC, GCBC = "online/rpo_continuous.py", "online/sac_continuous.py", "goal_conditioned/gcbc.py"
FINE_TUNING = "offline/iql_finetune.py"
STORED += [(THIRD, name) for name in (*BOTH, RPO, SAC, GCBC, FINE_TUNING)]
STORED += [(THIRD, "atari/cql_atari.py"), (THIRD, "offline/dt.py")]
each_release = pytest.mark.parametrize("release", RELEASES)
each_run = pytest.mark.parametrize(("release", "name"), STORED)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release in RELEASES:
        shutil.unpack_archive(ROOT / f"tests/release/{release}.tar.xz", folder / release)
    return folder


@pytest.fixture(autouse=True)
def index(isolated, unpacked, release, monkeypatch):
    """Puts the release's files in the working folder, and returns the index of its runs."""
    monkeypatch.setattr("onefile_rl.tools._report.plots.render", lambda _: {"png": b""})  # slow
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())  # playing adds the run's modules
    shutil.copytree(unpacked / release, ".", dirs_exist_ok=True)
    for path in Path("sweep").rglob("*.json"):
        path.write_text(path.read_text().replace("@HERE@", str(Path.cwd())))
    return read_json("index.json")["runs"]


def finished(index, name):
    return Path("finished", index[name]["folder"]).absolute()


def table(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text())))


def acted(name):
    """Observations, and the actions that the release gave for them."""
    arrays = np.load("acted.npz")
    obs = arrays[f"{name}:obs"]
    if name in (HER, GCBC):
        obs = {"observation": obs, "desired_goal": arrays[f"{name}:goals"]}
    return obs, arrays[f"{name}:actions"]


def weights(folder):
    tensors = torch.load(folder / "checkpoint.pt", weights_only=True)["agent"]
    return {name: x for name, x in tensors.items() if name.endswith((".weight", ".bias"))}


def distance(one, other):
    return torch.cat([(tensor - other[name]).flatten() for name, tensor in one.items()]).norm()


@each_run
def test_a_stored_policy_acts_the_same(index, name):
    obs, actions = acted(name)
    policy = script(name).load_policy(finished(index, name))
    torch.manual_seed(0)
    np.testing.assert_allclose(policy(obs), actions, atol=1e-5)


@each_release
def test_a_stored_actor_acts_the_same(index):
    obs, _ = acted(HER)
    actor = script("goal_conditioned/her_actor.py").HERActor.load(finished(index, HER) / "actor.pt")
    actions = actor.get_action(obs["observation"], obs["desired_goal"])
    np.testing.assert_allclose(actions, np.load("acted.npz")["actor.pt:actions"], atol=1e-5)


@each_release
def test_a_recorded_dataset_opens():
    assert data.load("Pendulum-v1", "recorded.hdf5").lengths.tolist() == [200, 200]


@pytest.mark.parametrize("release", [SECOND, THIRD])
def test_a_converted_dataset_opens():
    converted = data.load("Pendulum-v1", "converted.hdf5")
    assert converted.returns == pytest.approx(data.load("Pendulum-v1", "pendulum.hdf5").returns)


@pytest.mark.parametrize("release", [SECOND, THIRD])
def test_a_stored_program_acts_the_same():
    obs, actions = acted(REBRAC)
    program = torch.export.load("policy.pt2").module()
    np.testing.assert_allclose(program(torch.from_numpy(obs)), actions, atol=1e-5)


@each_run
def test_play_repeats_the_final_evaluation(index, name, monkeypatch, capsys):
    folder = finished(index, name)
    monkeypatch.chdir("finished")
    play.play(play.Options(folder))
    shown = re.search(r"return (\S+) over 2 episodes", capsys.readouterr().out)
    # Contacts amplify the last digits, which differ between processors
    tolerance = 0.5 if "adroit" in name else 0.01
    stored = read_json(folder / "result.json")["return_mean"]
    assert float(shown[1]) == pytest.approx(stored, rel=tolerance)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *itertools.product(RELEASES, [REBRAC, PPO, HER]),
        (THIRD, GCBC),
        (THIRD, "atari/cql_atari.py"),
    ],
)
def test_a_stored_policy_exports(index, name):
    play.play(play.Options(finished(index, name), export=Path("today.pt2")))
    obs, actions = acted(name)
    inputs = map(torch.from_numpy, obs.values() if isinstance(obs, dict) else [obs])
    np.testing.assert_allclose(torch.export.load("today.pt2").module()(*inputs), actions, atol=1e-5)


@each_release
@pytest.mark.parametrize("folder", ["finished", "sweep"])
def test_the_report_gives_the_same_figures(folder):
    report.write(Path(folder))
    for name in ("runs.csv", "scores.csv"):
        today = table(f"{folder}/report/{name}")
        for row in table(f"{folder}-report/{name}"):
            assert any(row.items() <= other.items() for other in today), row


@each_run
def test_an_interrupted_run_finishes_with_its_own_settings(index, release, name, monkeypatch):
    if release == FIRST:  # its made-up observations are noise, and lie outside Pendulum's bounds
        monkeypatch.setattr("onefile_rl.data.loading.check_against_task", lambda *_, **__: None)
    # To be compared with the release's own run, it must drop each episode's last row as that did
    keeping = data.loading.transitions
    monkeypatch.setattr(data.loading, "transitions", lambda *given: keeping(*given[:-1], False))
    whole = finished(index, name)
    goal = weights(whole)
    monkeypatch.chdir("interrupted")
    folder = Path(index[name]["folder"])
    config, history, halfway = read_json(folder / "config.json"), metrics(folder), weights(folder)
    module = script(name)

    module.train(runs.flags.parse(module.Args, [*index[name]["command"].split(), "--resume"]))

    assert list(folder.parent.iterdir()) == [folder]
    result = read_json(folder / "result.json")
    assert result["steps"] == config["args"]["steps"]
    for key in config["args"].keys() & result["args"].keys() - {"resume", "ent_coef"}:
        assert config["args"][key] in (result["args"][key], None), key
    assert read_json(folder / "config.json")["id"] == config["id"]
    assert metrics(folder)[: len(history)] == history
    if release == THIRD:  # its episodes in progress, and its counts of them, go on too
        episodes = [[x for x in metrics(each) if "episode/length" in x] for each in (folder, whole)]
        assert name == HER or [x["step"] for x in episodes[0]] == [x["step"] for x in episodes[1]]
        at_switch = read_json(whole / "result.json").get("offline_return_mean", 0)
        assert result.get("offline_return_mean", 0) == pytest.approx(at_switch, rel=0.01)
    if release == THIRD or name not in (PPO, HER):  # earlier, those began new episodes
        # The first ReBRAC's update had another order, and DT drew other dropout masks
        share = 0.2 if (release, name) == (FIRST, REBRAC) or name == "offline/dt.py" else 0.01
        assert distance(goal, weights(folder)) < share * distance(goal, halfway)


@each_release
def test_a_half_done_sweep_finishes():
    (done,) = Path("sweep").glob("iql/*/seed0-*")
    (stopped,) = Path("sweep").glob("iql/*/seed1-*")
    before = snapshot(done)

    benchmark("--workers", 1, "--threads", 1, in_forks=True, reporting=True)

    assert snapshot(done) == before
    assert f"{stopped.name} (resuming at step" in (stopped / "output.log").read_text()
    rows = table("sweep/report/runs.csv")
    assert [(row["method"], row["seed"]) for row in rows] == [("iql", seed) for seed in "012"]


@pytest.mark.parametrize("release", [SECOND, THIRD])
def test_a_users_copy_still_trains_and_its_run_plays(capsys):
    module = load_script(Path("my_idea.py").absolute())
    settings = dict(env="Pendulum-v1", dataset="pendulum.hdf5", steps=4, hidden_dim=16)
    settings |= dict(eval_every=0, final_eval_episodes=1, device="cpu", run_dir="run")
    module.train(module.Args(**settings))
    final = capsys.readouterr().out.splitlines()[-1]
    play.play(play.Options(Path("run")))
    assert final == f"final: {capsys.readouterr().out.strip()}"
    assert "train/smooth_loss" in metrics("run")[0]


@pytest.mark.parametrize("release", [THIRD])
@pytest.mark.parametrize("name", ["ppo_continuous", "iql_finetune"])
def test_a_run_of_an_edited_copy_plays_and_exports_as_that_copy(name, capsys):
    folder = Path("copies", name)
    play.play(play.Options(folder))
    shown = re.search(r"return (\S+) over 2 episodes", capsys.readouterr().out)
    assert float(shown[1]) == pytest.approx(
        read_json(folder / "result.json")["return_mean"], abs=0.1
    )
    play.play(play.Options(folder, export=Path("today.pt2")))
    obs = np.float32([[1, 0, 5], [0, 1, -5]])
    actions = torch.export.load("today.pt2").module()(torch.from_numpy(obs))
    parents = script(PPO if "ppo" in name else FINE_TUNING).load_policy(folder)(obs)
    assert not np.allclose(actions, parents, atol=1e-4)
