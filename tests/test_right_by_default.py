"""Rewards at an episode's end, data that disagrees with its task, goals, and a task's own files."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import edited, load_script, read_json, script, small, train, write_hdf5
from onefile_rl import data
from onefile_rl.messages import UserError
from onefile_rl.tools import play
from onefile_rl.tools._report import results
from onefile_rl.tools._sweep import freeze

BC = "offline/bc.py"


class Sled(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, low=-4, high=4):
        self.action_space = gym.spaces.Box(low, high, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 2)
        return np.float32(self.x), {}

    def step(self, action):
        self.x = 0.98 * self.x + 0.03 * action + 0.02 * np.sin(3 * self.x[::-1])
        return np.float32(self.x), 0.0, False, False, {}


for name, bounds in dict(Sled=(-4, 4), Offset=(-0.9, 5), Far=(16, 30), Wide=(-100, 100)).items():
    options = dict(zip(("low", "high"), bounds, strict=True))
    gym.register(f"{name}Sled-v0", Sled, max_episode_steps=25, kwargs=options)


def record(name, lengths=(25,) * 12, noise=0.3, scaled=True):
    """Arrays of a controller's play, and its actions in [-1, 1]."""
    env, rng, rows = gym.make(name, disable_env_checker=True), np.random.default_rng(0), []
    low, high = (env.action_space.low, env.action_space.high) if scaled else (-1, 1)
    for episode, length in enumerate(lengths):
        obs, _ = env.reset(seed=100 + episode)
        for step in range(length):
            unit = np.tanh(-2 * obs + rng.normal(0, noise, 2))
            action = low + (unit + 1) / 2 * (high - low)
            after, *_ = env.step(action)
            last = step == length - 1
            rows.append((unit, obs, action, last * (episode + 1.0), after, False, last))
            obs = after
    unit, *columns = map(np.array, zip(*rows, strict=True))
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(keys, columns, strict=True)), unit


def load(name, arrays, **changes):
    arrays = {key: x for key, x in (arrays | changes).items() if x is not None}
    return data.load(name, str(write_hdf5("d.hdf5", arrays)))


# ---- No reward is lost ----


@given(st.lists(st.integers(2, 6), min_size=1, max_size=4), st.sampled_from(["own", "reset", None]))
def test_every_reward_is_kept_and_no_next_observation_is_another_episodes(lengths, following):
    arrays, _ = record("SledSled-v0", lengths)
    obs, true_next, last = (arrays[x] for x in ("observations", "next_observations", "timeouts"))
    given = dict(own=true_next, reset=np.r_[obs[1:], obs[-1:]]).get(following)
    dataset = load("SledSled-v0", arrays, next_observations=given)
    assert dataset.columns["reward"].tolist() == arrays["rewards"].tolist()
    assert dataset.lengths.tolist() == lengths and not dataset.columns["terminal"].any()
    expected = true_next if following == "own" else np.where(last[:, None], obs, true_next)
    assert np.array_equal(dataset.columns["next_obs"], expected)


# ---- Data that disagrees with its task ----


@pytest.mark.parametrize("noise", [0.0, 0.3, 3.0])
def test_observations_from_after_the_step_are_refused_and_right_ones_are_not(noise):
    arrays, _ = record("SledSled-v0", noise=noise)
    assert load("SledSled-v0", arrays).lengths.sum() == 300
    late = dict(observations=arrays["next_observations"], next_observations=None)
    with pytest.raises(UserError, match="--observations-after"):
        load("SledSled-v0", arrays, **late)


@pytest.mark.parametrize("name", ["SledSled-v0", "OffsetSled-v0", "FarSled-v0"])
def test_actions_that_were_logged_before_their_scaling_are_refused(name):
    arrays, unit = record(name)
    assert load(name, arrays).lengths.sum() == 300
    with pytest.raises(UserError, match="--action-low"):
        load(name, arrays, actions=unit)


@pytest.mark.parametrize("name", ["SledSled-v0", "WideSled-v0"])
def test_small_actions_that_were_really_played_are_not_doubted(name):
    assert load(name, record(name, scaled=False)[0]).lengths.sum() == 300


def test_an_episode_that_swings_to_and_fro_is_not_taken_for_several_in_turn():
    arrays, _ = record("WideSled-v0", noise=0)
    steps = np.diff(arrays["observations"][5:25, 0])
    assert (steps[1:] * steps[:-1] < 0).all()
    assert load("WideSled-v0", arrays, next_observations=None).lengths.sum() == 300


# ---- Goals ----


class Arm(gym.Env):
    """Gymnasium's interface for goals. The position is only in `achieved_goal`."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(
        achieved_goal=gym.spaces.Box(99, 101, (2,)),
        desired_goal=gym.spaces.Box(99, 101, (2,)),
        observation=gym.spaces.Box(-1, 1, (2,)),
    )

    def __init__(self, tells="always"):
        self.tells = tells

    def see(self, action):
        return dict(achieved_goal=100 + self.x, desired_goal=100 + self.goal, observation=action)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.uniform(-0.9, 0.9, (2, 2))
        return self.see(np.zeros(2)), {}

    def step(self, action):
        self.x = np.clip(self.x + 0.15 * action, -1, 1)
        won = bool(np.linalg.norm(self.x - self.goal) < 0.25)
        told = dict(always=True, won=won, never=False)[self.tells]
        return self.see(action), float(won), won, False, {"is_success": won} if told else {}


for tells in ("always", "won", "never"):
    gym.register(f"Arm{tells}-v0", Arm, max_episode_steps=25, kwargs=dict(tells=tells))


def wandering():
    env, rng, rows = Arm(), np.random.default_rng(0), []
    for episode in range(100):
        obs, action = env.reset(seed=episode)[0], np.zeros(2)
        for step in range(25):
            action = np.clip(0.8 * action + rng.normal(0, 0.5, 2), -1, 1)
            rows.append((gym.spaces.flatten(env.observation_space, obs), action, step == 24))
            obs = env.step(action)[0]
    columns = map(np.array, zip(*rows, strict=True))
    arrays = dict(zip(("observations", "actions", "timeouts"), columns, strict=True))
    return str(write_hdf5("arm.hdf5", arrays))


def test_a_task_with_a_desired_goal_is_learned_and_scored_on_its_own_goals():
    chosen = dict(steps=500, lr=3e-3, hidden_dim=32, batch_size=128, eval_every=0, log_every=500)
    chosen |= dict(env="Armalways-v0", dataset=wandering(), final_eval_episodes=20)
    result = read_json(train("goal_conditioned/gcbc.py", **chosen) / "result.json")
    assert result["score"] == pytest.approx(100 * result["return_mean"]) and result["score"] > 70


@pytest.mark.parametrize("name", ["gcbc", "gciql", "hiql"])
def test_silence_is_a_failure_only_in_a_task_that_ever_reports_success(name):
    name = f"goal_conditioned/{name}.py"
    run = train(name, env="Armalways-v0", dataset=wandering(), steps=2, final_eval_episodes=40)
    expected = read_json(run / "result.json")
    assert 0 < expected["score"] < 100

    def played(tells):
        args = script(name).Args(env=f"Arm{tells}-v0")
        return script(name).evaluate(script(name).load_policy(run), args, 40)

    assert played("won").items() <= expected.items()
    silent = played("never")
    assert silent["score"] is silent["success_rate"] is silent["goal1_success"] is None
    assert silent["returns"] == expected["returns"]
    play.play(play.Options(run, export=Path("policy.pt2")))


# ---- A run has one task ----

SHOP = """
import pathlib, gymnasium as gym, numpy as np, toy_tasks
HERE = pathlib.Path(__file__).parent
class Shop(toy_tasks.Steer):
    def reset(self, **options):
        self.pay = float(np.loadtxt(HERE / f"prices.{'tab' + 'le'}"))
        with open("visits.log", "a") as log:
            log.write("one more")
        pathlib.Path("visits.log").read_text()
        return super().reset(**options)
    def step(self, action):
        return super().step(action)[0], self.pay, False, False, {}
gym.register("Shop-v0", Shop, max_episode_steps=10)
"""


@pytest.fixture
def shop():
    Path("shop.py").write_text(SHOP)
    Path("prices.table").write_text("1")
    return dict(env="shop:Shop-v0", steps=4, eval_every=0)


@pytest.mark.parametrize("name", [BC, "online/sac_continuous.py"])
def test_a_file_that_the_task_reads_counts_and_one_that_it_writes_does_not(name, shop):
    for price in "115":
        Path("prices.table").write_text(price)
        train(name, None, **shop)
    found, _ = results.collect(Path("runs"))
    assert sorted(run.score for run in found) == [10, 50] and found[0].task != found[1].task


def test_a_file_that_is_edited_in_mid_run_stops_it_until_it_is_put_back(shop):
    edit = "            Path('prices.table').write_text('5')\n            run.advance("
    path = edited(Path.cwd(), ("            run.advance(", edit), name=BC)
    module = load_script(path)
    args = module.Args(**small(module, **shop), run_dir="run")
    with pytest.raises(UserError, match=r"prices\.table has changed during this run"):
        module.train(args)
    Path("prices.table").write_text("1")
    module.train(args)
    assert read_json("run/result.json")["return_mean"] == 10


def test_a_sweep_copies_the_settings_file_that_its_task_names():
    Path("mine.py").write_text("SETTINGS = 'pay.json'")
    Path("pay.json").write_text("1")
    files = freeze.collect(edited(Path.cwd()), {"mine": Path("mine.py").absolute()}, Path("out"))
    freeze.write(files, Path("out"))
    Path("pay.json").write_text("5")
    assert Path("out/pay.json").read_text() == "1"


# ---- Smaller ones ----


@pytest.mark.parametrize("rows", [2, 12, 40])
def test_autobrac_fits_most_of_a_few_rows(rows):
    arrays, _ = record("SledSled-v0", [rows // 2] * 2)
    module = script("offline/autobrac.py")
    buffer = module.Buffer(
        load("SledSled-v0", arrays), module.Args(discount=0.99), torch.device("cpu")
    )
    assert buffer.transitions.held_out.sum() == {2: 1, 12: 2, 40: 4}[rows]


@pytest.mark.parametrize(
    ("name", "setting"),
    [(BC, "hidden_dim=8"), (BC, "actor_lr=1"), ("online/ppo_continuous.py", "normalize_clip=1")],
)
def test_set_refuses_a_setting_that_acting_does_not_read(name, setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]} is not read"):
        play.play(play.Options(train(name), set=(setting,)))
