"""From logs with no simulator to a policy and a verdict."""

import importlib
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import OFFLINE, ROOT, differences, outcome, read_json, script, train, write_hdf5
from onefile_rl import data
from onefile_rl.data import logs
from onefile_rl.messages import UserError
from onefile_rl.samples import plant
from onefile_rl.tools import estimate, play, report
from onefile_rl.tools._estimate import fqe
from onefile_rl.tools._estimate.clone import Clone
from onefile_rl.tools._estimate.episodes import Actor, Episodes
from onefile_rl.tools._estimate.judge import Judge
from onefile_rl.tools._estimate.model import Models
from onefile_rl.tools._estimate.verdict import Evidence, decide
from sweeping import benchmark

PLAYING = [name for name in OFFLINE if "finetune" in name or "rlpd" in name]
BC = "offline/bc.py"
NONE = dict(env="none", dataset="logs.hdf5")


@pytest.fixture(autouse=True)
def few_imagined_episodes(monkeypatch):
    monkeypatch.setattr("onefile_rl.tools._estimate.model.IMAGINED_STEPS", 0)


def steering(lengths=(10,) * 20, prize=0.0, terminal=False):
    """A point at 1000 ± 1 is moved by actions in 40 ± 10, and each step pays the action's tenth.
    The second column numbers the episodes."""
    rng = np.random.default_rng(0)
    episode = np.repeat(range(len(lengths)), lengths)
    last = np.diff(episode, append=-1) != 0
    actions = rng.uniform(30, 50, len(episode))
    moves = np.split((actions - 40) / 100, np.cumsum(lengths)[:-1])
    place = np.concatenate([rng.uniform(999, 1001) + x.cumsum() - x for x in moves])
    arrays = dict(observations=np.c_[place, episode], actions=actions)
    arrays |= dict(rewards=actions / 10 + prize * last)
    return arrays | dict(terminals=last & terminal, timeouts=last & (not terminal))


def episodes_of(arrays):
    write_hdf5("logs.hdf5", arrays)
    return Episodes(data.load("none", "logs.hdf5", units="standard"), logs.RESERVE)


class Steady:
    agent = None

    def __init__(self, action):
        self.action = action

    def reset(self):
        pass

    def __call__(self, obs):
        return np.full((len(obs), 1), self.action)


# ---- Training ----


@pytest.mark.parametrize("name", [name for name in OFFLINE if name not in PLAYING])
def test_every_offline_script_trains_without_a_simulator_and_can_be_judged(name, capsys):
    episodes = episodes_of(steering())
    run = train(name, steps=4, eval_every=2, **NONE)
    result = read_json(run / "result.json")
    assert (result["score"], result["return_mean"], result["returns"]) == (None, None, [])
    assert capsys.readouterr().out.endswith("next: python tools/estimate.py run\n")
    models = Models(episodes).requires_grad_(False)
    actor = Actor(script(name).load_policy(run), episodes)
    assert np.isfinite(models.imagine(actor, lambda _: None).returns).all()
    taken = actor.on_logs(episodes.fitted)
    assert torch.equal(taken[:, 0].nonzero()[:, 0], episodes.rows(episodes.fitted))


def test_autobrac_is_narrow_on_small_logs_unless_told_otherwise():
    write_hdf5("logs.hdf5", steering())
    module = script("offline/autobrac.py")
    module.train(module.Args(**NONE, steps=2, run_dir="run"))
    settings = read_json(Path("run/result.json"))["args"]
    assert (settings["critic_dim"], settings["steps"], settings["discount"]) == (64, 2, 0.99)


def test_the_estimators_learn_from_just_the_episodes_that_training_left_out():
    episodes = episodes_of(steering())
    trained = data.load("none", "logs.hdf5", reserve=None).columns["obs"][:, 1]
    assert len(episodes.fitted) == 6 and len(trained) == 140
    assert sorted([*set(trained), *episodes.fitted]) == list(range(20))


@given(st.lists(st.integers(1, 400), min_size=1, max_size=12), st.floats(0.01, 0.99))
def test_stretches_lose_no_reward_and_span_no_end(lengths, share):
    lengths = np.array(lengths)
    reward = np.arange(lengths.sum(), dtype=float)
    returns = np.add.reduceat(reward, lengths.cumsum() - lengths)
    cut, totals = logs.stretches(lengths, returns, reward)
    assert set(lengths.cumsum()) <= set(cut.cumsum()) and cut.min() > 0
    assert totals.tolist() == [x.sum() for x in np.split(reward, cut.cumsum()[:-1])]
    kept_back = logs.reserved(len(cut), share)
    assert not kept_back.all() and (kept_back.any() or len(cut) == 1)


def test_such_a_run_resumes_exactly_and_sweeps():
    write_hdf5("logs.hdf5", steering())
    whole = train(BC, "whole", **NONE)
    assert not (train(BC, "parts", stop_after=9, **NONE) / "result.json").exists()
    assert differences(outcome(train(BC, "parts", **NONE)), outcome(whole)) == []
    words = ["--scripts", "bc", "--envs", "none=logs.hdf5", "--seeds", 0, "--", "--steps", 2]
    assert "Not judged yet" in benchmark(*words, in_forks=True, reporting=True)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (BC, dict(env="hopper", dataset="logs.hdf5"), "--env none if you have no simulator"),
        (BC, dict(env="none", dataset="my logs.csv"), "python tools/convert.py 'my logs.csv'"),
        *[(name, NONE, "no simulator to play in") for name in PLAYING],
    ],
)
def test_a_wrong_start_is_told_the_right_one(name, flags, message):
    write_hdf5("logs.hdf5", steering())
    Path("my logs.csv").write_text("a,b\n1,2\n")
    with pytest.raises(UserError, match=message):
        train(name, **flags)
    assert not Path("run").exists()


# ---- The estimators ----


@pytest.mark.parametrize(
    ("lengths", "prize", "terminal"),
    [((1,) * 300, 0, False), ((10,) * 60, 20, False), ((10,) * 60, 20, True), ((600,), 0, False)],
    ids=["separate decisions", "paid when cut", "paid at a timed end", "one unbroken log"],
)
def test_the_models_give_a_known_return_in_the_users_units(lengths, prize, terminal):
    arrays = steering(lengths, prize, terminal)
    found = Judge(episodes_of(arrays), updates=200).examine(Steady(47)).evidence
    assert found.logged == pytest.approx(arrays["rewards"].sum() / len(lengths))
    assert found.logged + found.gain == pytest.approx(4.7 * lengths[0] + prize, rel=0.03)


def test_logs_whose_actions_never_vary_in_one_situation_cover_no_other_action():
    arrays = steering((10,) * 60)
    arrays["actions"] = 40 + 10 * (arrays["observations"][:, 0] - 1000)
    episodes = episodes_of(arrays)
    clone = Clone(episodes)
    clone.fit(200)
    assert clone.untried(episodes.action) < 0.01 and clone.untried(episodes.action + 0.2) > 0.9


def test_fitted_q_evaluation_gives_a_known_discounted_return():
    episodes = episodes_of(steering((12,) * 60))
    assert fqe.discount(episodes) == 0.75
    actions = Actor(Steady(47), episodes).on_logs(episodes.fitted)
    assert fqe.first_values(episodes, actions, 400).mean() == pytest.approx(4.7 * 4, rel=0.02)
    assert fqe.discounted_returns(episodes).mean() == pytest.approx(4.0 * 4, rel=0.02)


SOUND = Evidence(True, 100, 10, 30, 2, 1, 5, 10, 0.5, 0.01, 0.01, 0)


@pytest.mark.parametrize(
    ("changes", "verdict", "reason"),
    [
        ({}, "better", "earns more"),
        (dict(gain=-30, fqe_gain=-10), "worse", "earns less"),
        (dict(gain=4), "unclear", "within the uncertainty"),
        (dict(fqe_gain=-10), "unclear", "disagree on whether"),
        (dict(miss=-20), "unclear", "models miss the logs' own return by 20"),
        (dict(fqe_miss=8), "unclear", "Q evaluation misses"),
        (dict(strays=0.4), "unclear", "40% of its steps"),
        (dict(untried=0.9), "unclear", "hardly ever tried"),
        (dict(is_fair=False), "unclear", "--reserve"),
        *[({key: math.nan}, "unclear", "") for key in ("gain", "error", "miss", "fqe_gain")],
    ],
)
def test_better_needs_every_condition(changes, verdict, reason):
    found = decide(SOUND._replace(**changes))
    assert found["verdict"] == verdict and reason in found["reason"]


def test_the_published_study_is_what_todays_thresholds_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    rows = importlib.import_module("verdicts").table(ROOT / "results/verdicts")
    published = (ROOT / "results/verdicts.csv").read_text().splitlines()[2:]
    assert [",".join(row.values()) for row in rows] == published


# ---- The commands ----


def test_from_a_table_to_a_verdict_a_report_and_an_export(capsys):
    plant.write_logs("plant.csv", batches=20)
    flags = "--episode batch --time time --actions valve heater --reward profit --out logs.hdf5"
    convert = [sys.executable, ROOT / "tools/convert.py", "plant.csv", *flags.split()]
    subprocess.run(convert, check=True, capture_output=True)
    folders = [train(BC, f"runs/{n}", steps=n, eval_every=0, **NONE) for n in (1, 20)]
    names = read_json(folders[0] / "config.json")["spaces"]["names"]
    assert names == dict(
        observations=[*plant.COLUMNS], actions=["valve", "heater"], reward="profit"
    )

    Path("logs.hdf5").rename("moved.hdf5")
    with pytest.raises(UserError, match="give its place as --dataset"):
        estimate.estimate(estimate.Options([Path("runs")]))
    with pytest.raises(UserError, match="not the data that the run learned from"):
        estimate.estimate(estimate.Options(folders, str(write_hdf5("other.hdf5", steering()))))
    estimate.estimate(estimate.Options([Path("runs")], "moved.hdf5", updates=20))
    assert capsys.readouterr().out.count("fitting the estimators to 600 rows") == 1
    found = [read_json(folder / "estimate.json") for folder in folders]
    profit = np.loadtxt("plant.csv", delimiter=",", skiprows=1, usecols=-1)
    assert found[0]["logged"] == pytest.approx(profit.sum() / 20)
    assert all(x["low"] < x["estimate"] < x["high"] for x in found)
    assert (folders[0] / "estimate.png").read_bytes().startswith(b"\x89PNG")

    report.write(Path("runs"))
    page = Path("runs/report/scores.md").read_text()
    assert (page.index("steps=1 ") < page.index("steps=20")) == (found[0]["low"] > found[1]["low"])
    assert len(Path("runs/report/runs.csv").read_text().splitlines()) == 1  # no score among them

    play.play(play.Options(folders[0], export=Path("policy.pt2")))
    assert "valve" in capsys.readouterr().out
    with pytest.raises(UserError, match="no simulator"):
        play.play(play.Options(folders[0]))
