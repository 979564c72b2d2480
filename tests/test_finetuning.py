"""The online phase of the fine-tuning scripts, and RLPD."""

import copy
import dataclasses
import itertools
import math
import re
import shutil
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import helpers
import toy_tasks
from helpers import ROOT, differences, metrics, outcome, read_json, script, transitions, write_hdf5
from onefile_rl import runs, tasks
from onefile_rl.tasks import spec

IQL = "offline/iql_finetune.py"
CAL_QL = "offline/cal_ql_finetune.py"
FQL = "offline/fql_finetune.py"
RLPD = "offline/rlpd.py"
ALL = [IQL, CAL_QL, FQL, RLPD]
PARENTS = {IQL: "offline/iql.py", CAL_QL: "offline/cql.py", FQL: "offline/fql.py"}
SMALL = dict(env="toy_tasks:Steer-v0", hidden_dim=8, batch_size=8, actor_layers=1, critic_layers=1)
SMALL |= dict(eval_every=0, final_eval_episodes=2, offline_steps=6, warmup_steps=6, steps=30)
SMALL |= dict(num_critics=3, calibrate=True, flow_steps=2)


class Solitary(toy_tasks.Steer):
    """A simulator of which only one can be open."""

    open = False

    def __init__(self):
        super().__init__()
        assert not Solitary.open
        Solitary.open = True

    def close(self):
        Solitary.open = False


class Private(toy_tasks.Steer):
    """Seeds a generator of its own once, and draws from it in `reset` and in `step`."""

    resets = 0

    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(42)

    def reset(self, *, seed=None, options=None):
        Private.resets += 1
        return super().reset()


class PrivateSolitary(Private, Solitary):
    pass


class Unrepeatable(toy_tasks.Count):
    """No seed and no new copy gives the same episode twice."""

    episodes = itertools.count(6, 7)  # which all run to the time limit

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = next(self.episodes), 0
        return np.float32([self.episode, 0]), {}


class GlobalNoise(toy_tasks.Steer):
    def step(self, action):
        obs, *rest = super().step(action)
        return obs + np.random.normal(), *rest


class Drifting(toy_tasks.Steer):
    """Takes only its own dtype, within bounds that float32 cannot hold."""

    def __init__(self):
        super().__init__()
        self.action_space = gym.spaces.Box(-0.1, 0.1, (2,), np.float64)

    def step(self, action):
        assert action.dtype == np.float64 and np.abs(action).max() <= 0.1
        self.state = self.state + np.float32(0.01)
        return self.state, -float(np.square(action).sum()), False, False, {}


for task in (Solitary, Private, PrivateSolitary, Unrepeatable, GlobalNoise, Drifting):
    gym.register(f"Online{task.__name__}-v0", task, max_episode_steps=5)


def train(name, folder, **chosen):
    """A tiny run of a shipped script's name, or of a copy's path."""
    known = {
        each.name
        for each in dataclasses.fields(script(name if name in helpers.SCRIPTS else IQL).Args)
    }
    return helpers.train(name, folder, **{key: SMALL[key] for key in SMALL.keys() & known} | chosen)


def new_rows(folder):
    saved = torch.load(folder / "checkpoint.pt")["agent"]
    return {
        name.rpartition(".")[2]: x for name, x in saved.items() if name.startswith("(buffer).new.")
    }


def logged(folder, key, after=0):
    return [
        (row["step"], row[key]) for row in metrics(folder) if key in row and row["step"] > after
    ]


# ---- The two parts ----


@pytest.mark.parametrize("name", PARENTS)
def test_the_offline_part_is_the_parent_and_pretrained_takes_its_place(name, capsys):
    parent = train(PARENTS[name], "parent", steps=6, reward_scale=2.0)
    offline = train(name, "offline", steps=6, reward_scale=2.0)
    assert differences(outcome(offline), outcome(parent)) == ["metrics.jsonl"]  # its last row
    assert metrics(offline)[:-1] == metrics(parent)[:-1]
    at_switch = read_json(parent / "result.json")["return_mean"]
    assert read_json(offline / "result.json")["offline_return_mean"] == at_switch

    whole = train(name, "whole", steps=20, reward_scale=2.0)
    result = read_json(whole / "result.json")
    assert (result["offline_steps"], result["offline_return_mean"], result["pretrained"]) == (
        6,
        at_switch,
        None,
    )
    assert result["return_mean"] != at_switch and result["regret"] is None
    for source in (parent, offline):
        run = train(
            name,
            f"after-{source}",
            steps=20,
            reward_scale=2.0,
            offline_steps=None,
            pretrained=str(source),
        )
        assert differences(outcome(run), outcome(whole)) == ["metrics.jsonl"]
        assert logged(run, "train/critic_loss") == logged(whole, "train/critic_loss", after=6)
        assert read_json(run / "result.json")["pretrained"] == str(source.absolute())
    assert "warning" not in capsys.readouterr().out


def test_a_parent_serves_other_seeds_and_online_settings_and_nothing_else():
    train("offline/iql.py", "parent", steps=6)
    both = [
        train(IQL, f"seed{k}", pretrained="parent", steps=9, seed=k, dataset_share=None)
        for k in (1, 2)
    ]
    assert not torch.equal(*(new_rows(run)["action"] for run in both))

    train("offline/bc.py", "bc", steps=2)
    shutil.copytree("parent", "unfinished", ignore=shutil.ignore_patterns("result.json"))
    with script(IQL).make_env(SMALL["env"]) as env:
        write_hdf5(Path("other.hdf5"), transitions(env, (30, 30)))
    for chosen, message in [
        (dict(beta=5.0, polyak=0.1), "beta: 3.0 there, 5.0 here; polyak: 0.005 there, 0.1 here"),
        (dict(dataset="other.hdf5"), r"\(data: "),
        (dict(offline_steps=4), "offline_steps: 6 there, 4 here"),
        (dict(steps=5), "at least the 6 offline steps"),
        (dict(init="parent"), "--init and --pretrained"),
        (dict(pretrained="unfinished"), "unfinished is unfinished"),
        (dict(pretrained="seed1"), "has online steps"),
        (dict(pretrained="bc"), "--pretrained bc "),
        (dict(pretrained="nowhere"), "nowhere"),
    ]:
        with pytest.raises(runs.UserError, match=message):
            train(IQL, "refused", **dict(pretrained="parent") | chosen)
        assert not Path("refused").exists()


@pytest.mark.parametrize(
    ("name", "chosen", "message"),
    [
        (IQL, dict(offline_steps=31), "at least the 31 offline steps"),
        (FQL, dict(steps=10**13, buffer_size=10**13), "lower --buffer-size"),
        (CAL_QL, dict(calibrate=False, calibrate_online=True), "--calibrate-online"),
        (RLPD, dict(num_targets=4), "--num-targets 4"),
        (RLPD, dict(warmup_steps=30), "--warmup-steps 30"),
    ],
)
def test_impossible_settings_are_refused_before_training(name, chosen, message):
    with pytest.raises(runs.UserError, match=message):
        train(name, "refused", **chosen)
    assert not Path("refused").exists()


def test_the_actors_rate_climbs_back_online():
    saved = torch.load(train(IQL, "run", steps=11) / "checkpoint.pt")["agent"]
    assert saved["actor_lr"].item() == pytest.approx(3e-4 * 0.5 * (1 + math.cos(math.pi * 10 / 6)))


def test_the_pages_steps_give_tc_iql_an_online_phase():
    def side(diff, other):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)

    ours, theirs = (ROOT / helpers.TC_IQL).read_text(), (ROOT / IQL).read_text()
    section = theirs[
        theirs.index("# ---- The online phase ----") : theirs.index("def play_episode")
    ]
    text = ours[: ours.index("def load_policy")] + theirs[theirs.index("def load_policy") :]
    text = text.replace("def play_episode", section + "def play_episode")
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.S):
        assert text.count(side(diff, "+")) == 1, diff
        text = text.replace(side(diff, "+"), side(diff, "-"))
    idea = Path("idea.py")
    idea.write_text(text)

    whole = train(idea, "whole")
    train(helpers.TC_IQL, "parent", steps=6)
    after = train(idea, "after", pretrained="parent")
    assert differences(outcome(after), outcome(whole)) == ["metrics.jsonl"]
    assert [step for step, _ in logged(whole, "episode/return")] == [16, 26]
    rows = new_rows(whole)
    assert torch.equal(rows["next_action"][:10], rows["action"][[*range(1, 10), 9]])


# ---- Settings ----


def preset(name, env):
    module = script(name)
    table = getattr(module, "CAL_QL_PRESETS", module.PRESETS)
    return runs.apply_preset(module.Args(env=env), table, tasks.preset_names(env))


@pytest.mark.parametrize("name", ALL)
def test_half_of_a_batch_is_new_unless_another_mix_is_published(name):
    for env in ("mine:Task-v0", "maze2d-umaze-v1", "hopper-medium-v2"):
        assert preset(name, env).dataset_share == 0.5
    for env in ("antmaze-umaze-v2", "pen-cloned-v1", "cube-double-play-singletask-v0"):
        assert preset(name, env).dataset_share == (None if name in (IQL, FQL) else 0.5)


@pytest.mark.parametrize("name", ALL)
def test_ogbench_has_its_sources_settings(name):
    for maze in ("antmaze-giant", "humanoidmaze-medium", "humanoidmaze-large", "antsoccer-arena"):
        assert preset(name, f"{maze}-navigate-singletask-v0").discount == 0.995
    args = preset(name, "antmaze-large-navigate-singletask-v0")
    assert args.discount == 0.99
    if name != CAL_QL:
        assert (args.actor_layers, args.critic_layers, args.hidden_dim) == (4, 4, 512)
    if name == RLPD:
        assert (args.steps, args.utd, args.backup_entropy) == (1_000_000, 1, False)


@pytest.mark.parametrize("name", PARENTS)
def test_each_preset_is_the_parents_in_all_that_the_offline_part_reads(name):
    ours, theirs = script(name), script(PARENTS[name])
    assert ours.PRESETS.keys() == theirs.PRESETS.keys()
    for key, row in ours.PRESETS.items():
        expected = runs.flags.settings(theirs.Args()) | theirs.PRESETS[key]
        if key in getattr(ours, "FINE_TUNING_ALPHA", {}):
            expected["alpha"] = ours.FINE_TUNING_ALPHA[key]
        found = runs.flags.settings(ours.Args()) | row | {"reserve": None}
        assert {x for x in expected if expected[x] != found[x]} <= {"steps", "calibrate"}


# ---- New rows ----


def replay_of(module, rows, capacity):
    """Every number in the dataset's row k is -1 - k."""
    marks = -1.0 - torch.arange(rows)
    vectors = marks[:, None].repeat(1, 2)
    buffer = object.__new__(module.Buffer)
    columns = [
        vectors if name.endswith(("obs", "action")) else marks for name in module.Batch._fields
    ]
    buffer.transitions = module.Batch(*columns)
    buffer.span_factor = 1.0
    return module.Replay(buffer, capacity)


def marks_of(batch):
    table = torch.column_stack(list(batch))
    assert (table == table[:, :1]).all()  # no row is a blend of two
    return table[:, 0]


@settings(max_examples=40)
@given(
    st.sampled_from(ALL),
    st.integers(1, 6),
    st.integers(1, 8),
    st.integers(1, 25),
    st.integers(0, 8),
)
def test_the_ring_keeps_the_newest_rows_and_the_dataset_all_of_its_own(
    name, rows, capacity, added, eighths
):
    module = script(name)
    replay = replay_of(module, rows, capacity)
    places = set()
    for k in range(1, added + 1):
        replay.add(**dict.fromkeys(module.Batch._fields, k))
        places.add(replay.new["obs"].data_ptr())
    assert len(places) == 1  # a CUDA graph reads from where it was recorded
    old = set(range(-rows, 0))
    new = set(range(1, added + 1)[-capacity:])

    torch.manual_seed(0)
    if name != RLPD:
        values, counts = marks_of(replay.sample(8000, None)).unique(return_counts=True)
        assert set(values.tolist()) == old | new
        assert counts.tolist() == pytest.approx([8000 / len(values)] * len(values), rel=0.2)
    mixed = marks_of(replay.sample(8000, eighths / 8))
    assert (mixed < 0).sum() == 1000 * eighths
    assert set(mixed[mixed >= 0].tolist()) == (new if eighths < 8 else set())


class Scripted(gym.Env):
    """Shows (episode, step). An episode is its rewards, and whether it ends in a true end."""

    def __init__(self, episodes):
        self.episodes, self.number, self.actions = episodes, -1, []

    def reset(self, *, seed=None, options=None):
        self.number, self.t = self.number + 1, 0
        return np.float64([self.number, 0]), {}

    def step(self, action):
        self.actions.append(action)
        rewards, ends = self.episodes[self.number]
        self.t += 1
        last = self.t == len(rewards)
        obs = np.float64([self.number, self.t])
        return obs, float(rewards[self.t - 1]), last and ends, last and not ends, {"success": ends}


def stepper(module, args, capacity, env):
    """A function that plays and stores one step, with its collector and replay."""
    spaces = spec.from_data(2, gym.spaces.Box(np.float32([0, -30]), np.float32([400, -10]))) | {
        "seeding": "none"
    }
    collector = tasks.Collector(lambda: env, spaces, 0)
    replay = replay_of(module, 2, capacity)
    replay.buffer.returns = np.zeros(1)
    agent = torch.nn.Linear(1, 1)
    agent.args, agent.explore = args, lambda obs: obs / 8
    arguments = [tasks.Policy(agent, spaces), collector, replay]
    arguments += [agent.explore] * (module is script(RLPD))
    return lambda: module.take_step(*arguments), collector, replay


EPISODES = st.lists(
    st.tuples(st.lists(st.integers(-3, 3), min_size=1, max_size=6), st.booleans()),
    min_size=1,
    max_size=5,
)


@settings(max_examples=60)
@given(
    st.sampled_from([*ALL, CAL_QL]), EPISODES, st.integers(1, 30), st.integers(0, 5), st.booleans()
)
def test_new_rows_follow_their_episodes(name, episodes, capacity, unplayed, sparse):
    module = script(name)
    chosen = dict(sparse_reward=sparse) if name == CAL_QL else {}
    args = module.Args(discount=0.5, reward_scale=10.0, reward_shift=-5.0, **chosen)
    env = Scripted(episodes)
    take_step, collector, replay = stepper(module, args, capacity, env)

    steps = max(1, sum(len(rewards) for rewards, _ in episodes) - unplayed)
    expected, finished = [], []
    for e, (rewards, ends) in enumerate(episodes):
        played = min(len(rewards), steps - len(expected))
        changed = [10 * r - 5 for r in rewards]
        for t in range(played):
            row = dict(obs=[e, t], next_obs=[e, t + 1], action=[e / 8, t / 8], reward=changed[t])
            row["terminal"] = ends and t == len(rewards) - 1
            for_ever = changed[-1:] * 60 if sparse and not ends else []
            total = sum(r * 0.5**k for k, r in enumerate(changed[t:] + for_ever))
            row["mc_return"] = total if played == len(rewards) else -math.inf
            expected.append(row)
        if played == len(rewards):
            figures = {"return": sum(rewards), "length": played, "success": ends}
            finished.append((len(expected), figures))

    for _ in range(steps):
        take_step()
    for k in range(steps)[-capacity:]:
        for field, column in replay.new.items():
            np.testing.assert_allclose(
                column[k % capacity], expected[k][field], atol=1e-4, err_msg=field
            )
    actions = np.array([row["action"] for row in expected])
    np.testing.assert_allclose(env.actions, actions * (200, 10) + np.array([200, -20]))
    assert collector.pop_finished(steps) == finished
    assert collector.progress.finished == len(finished)
    assert collector.progress.finished - (collector.progress.won or 0) == sum(
        not episode["success"] for _, episode in finished
    )


@pytest.mark.parametrize("name", ALL)
def test_a_row_that_is_played_equals_the_same_row_in_the_dataset(name):
    """The task pays the step's number, as this dataset does. Its returns are 1 and 15."""
    t = np.float32([0, 0, 1, 2, 3, 4])
    obs = np.c_[[1e5] + [9e5] * 5, t]
    arrays = dict(
        observations=obs,
        next_observations=obs + np.array([0, 1]),
        actions=0.04 * t[:, None] - 0.08,
        rewards=t + 1,
    )
    write_hdf5(Path("data.hdf5"), arrays | dict(terminals=[1, 0, 0, 0, 0, 1], timeouts=[0] * 6))
    span = dict(return_span=28.0) if hasattr(script(name).Args, "return_span") else {}
    run = train(
        name,
        "run",
        env="toy_tasks:Count-v0",
        dataset="data.hdf5",
        steps=16,
        reward_scale=3.0,
        reward_shift=-1.0,
        **span,
    )
    rows = new_rows(run)
    step = t.mean() + t.std() * rows["next_obs"][:, 1]  # in the data's units
    torch.testing.assert_close(rows["reward"], (6 if span else 3) * step - 1)
    assert 0.1 < rows["action"].abs().max() <= 1  # the task's bounds are ±0.1
    assert len(rows["obs"]) == (16 if name == RLPD else 10)
    saved = torch.load(run / "checkpoint.pt")
    assert not [key for key in [*saved["agent"], *saved["python"]] if "transitions" in key]


def test_new_rows_take_the_reward_and_terminal_that_a_benchmark_would_have_stored():
    class Stored(Scripted):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info | {"dataset_reward": 7.0, "dataset_terminal": False}

    for name in ALL:
        args = script(name).Args(reward_shift=-1.0)
        take_step, collector, replay = stepper(script(name), args, 1, Stored([([1], True)]))
        take_step()
        assert (replay.new["reward"], replay.new["terminal"]) == (6, 0)
        assert collector.pop_finished(1)[0][1]["return"] == 1


def test_the_bound_stays_on_online_only_when_asked():
    for keep in (False, True):
        run = train(CAL_QL, f"run-{keep}", steps=12, reward_shift=5.0, calibrate_online=keep)
        shares = [share for _, share in logged(run, "train/calibrated_share")]
        assert all(shares[:6]) and [share > 0 for share in shares[6:]] == [keep] * 6


@pytest.mark.parametrize("name", ALL)
def test_regret_counts_an_episode_that_ends_without_the_flag_as_failed(name, monkeypatch):
    def step(env, action, step=toy_tasks.Count.step):
        obs, reward, terminated, truncated, _ = step(env, action)
        return obs, reward, terminated, truncated, {"is_success": True} if terminated else {}

    monkeypatch.setattr(toy_tasks.Count, "step", step)
    run = train(name, "run", env="toy_tasks:Count-v0", steps=50)
    won = new_rows(run)["terminal"].sum().item()
    episodes = len(logged(run, "episode/return"))
    assert 0 < won < episodes
    assert read_json(run / "result.json")["regret"] == pytest.approx(1 - won / episodes)

    never_won = types.SimpleNamespace(progress=types.SimpleNamespace(won=None, finished=3))
    assert script(name).regret(never_won, {"success_rate": 0.1}) == 1
    assert script(name).regret(never_won, {"success_rate": None}) is None


@pytest.mark.parametrize("name", ALL)
def test_a_sensor_that_is_still_in_the_data_is_seen_online(name):
    """The task also checks each action's dtype and bounds."""
    arrays = transitions(tasks.make_env("OnlineDrifting-v0"), [5] * 40)
    arrays["observations"][:, 1] = 0
    chosen = dict(env="OnlineDrifting-v0", dataset=str(write_hdf5("data.hdf5", arrays)))

    def response(folder):
        policy = script(name).load_policy(folder)
        actions = []
        for sensor in (0.0, 0.001):
            torch.manual_seed(0)
            actions.append(policy(np.array([[0.1, sensor]])))
        return np.abs(actions[1] - actions[0]).max()

    assert 0 < response(train(name, "whole", **chosen)) < 0.02
    if name != RLPD:
        assert response(train(name, "offline", steps=6, **chosen)) == 0
        after = train(name, "after", pretrained="offline", **chosen)
        assert differences(outcome(after), outcome(Path("whole"))) == ["metrics.jsonl"]


def test_growing_and_wrapping_never_compile_again():
    module = script(IQL)
    replay = replay_of(module, 1, 3)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    sample = torch.compile(
        lambda: replay.sample(200, None), backend=backend, fullgraph=True, dynamic=False
    )
    for k in range(1, 8):
        replay.add(**dict.fromkeys(module.Batch._fields, k))
        assert set(marks_of(sample()).tolist()) == {-1, *range(1, k + 1)[-3:]}
    assert len(graphs) == 1


# ---- Evaluating, stopping and going on ----


@pytest.mark.parametrize(
    ("name", "chosen"),
    [(IQL, dict(dropout=0.1)), (CAL_QL, dict(calibrate_online=True, buffer_size=13))],
)
def test_stopped_around_the_switch_and_within_episodes_equals_uninterrupted(name, chosen):
    chosen = chosen | dict(eval_every=15)
    expected = outcome(train(name, "whole", **chosen))
    steps = []
    for turns in (5, 1, 6, 11):
        train(name, "stopped", stop_after=turns, **chosen)
        steps.append(torch.load("stopped/checkpoint.pt")["step"])
    assert steps[:2] == [5, 6] and 16 < steps[-1] < 30
    assert differences(outcome(train(name, "stopped", **chosen)), expected) == []


def test_a_finished_run_can_be_lengthened():
    module = script(FQL)
    chosen = helpers.small(module, env=SMALL["env"], eval_every=0)
    del chosen["offline_steps"]  # the switch stays at half of the first length
    module.train(module.Args(**chosen | dict(steps=13, run_dir="run")))
    module.train(module.Args(**chosen | dict(steps=22, run_dir="run", resume=True)))
    module.train(module.Args(**chosen | dict(steps=22, run_dir="whole", offline_steps=6)))
    assert differences(outcome(Path("run")), outcome(Path("whole"))) == []


def collector_in(name):
    def make():
        return tasks.make_env(name)

    return tasks.Collector(make, tasks.read_spaces(make), 0)


@pytest.mark.parametrize(
    "env", ["OnlineSolitary-v0", "OnlineGlobalNoise-v0", "maze2d-umaze-v1", "pen-human-v1"]
)
def test_a_closed_task_goes_on_where_it_was(env):
    def play(close_at):
        seen = []
        with collector_in(env) as collector:
            for step in range(12):
                if step in close_at:
                    collector.close()
                    with tasks.make_env(env) as other:
                        other.reset(seed=1)
                seen.append(collector.observe())
                collector.step([np.full(collector.env.action_space.shape, step / 20, np.float32)])
        assert collector.progress.exact
        return np.array(seen)

    assert np.array_equal(play(close_at=(3, 10)), play(close_at=()))


@pytest.mark.parametrize("env", ["OnlinePrivate-v0", "OnlinePrivateSolitary-v0"])
def test_a_task_that_ignores_its_seed_repeats_no_episode_after_an_evaluation_or_a_resume(env):
    chosen = dict(env=env, offline_steps=0, steps=60)
    expected = new_rows(train(IQL, "plain", **chosen))["obs"]
    assert len(expected.unique(dim=0)) == 60
    train(IQL, "run", eval_every=10, stop_after=23, **chosen)
    run = train(IQL, "run", eval_every=10, **chosen)
    assert torch.equal(new_rows(run)["obs"], expected)


def test_a_task_that_ignores_its_seed_is_not_wound_forward_if_it_can_stay_open():
    task = collector_in("OnlinePrivate-v0")
    before = Private.resets
    for _ in range(20):
        task.observe()
        task.step(np.zeros((1, 2)))
        task.make_way()
    assert Private.resets - before == 4


def test_a_task_that_does_not_repeat_starts_a_new_episode_and_keeps_its_rows(capsys):
    chosen = dict(env="OnlineUnrepeatable-v0", steps=16, units="raw")
    train(IQL, "run", stop_after=9, **chosen)
    run = train(IQL, "run", dataset="made-up.hdf5", **chosen)  # not refused for going otherwise
    rows = new_rows(run)
    assert rows["obs"][:, 1].tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1]
    assert torch.equal(rows["next_obs"], rows["obs"] + torch.tensor([0, 1]))
    assert not rows["terminal"].any()
    assert logged(run, "episode/return") == [(14, 15)]
    assert "did not repeat" in capsys.readouterr().out


# ---- RLPD ----


@pytest.mark.parametrize(("targets", "entropy"), [(2, True), (1, False)])
def test_rlpd_matches_its_equations(targets, entropy):
    module = script(RLPD)
    torch.manual_seed(0)
    args = module.Args(
        hidden_dim=16,
        num_targets=targets,
        backup_entropy=entropy,
        polyak=0.1,
        actor_lr=1e-2,
        critic_lr=3e-3,
    )
    s, s2 = torch.randn(2, 32, 5).double()
    a, r, d = torch.rand(32, 3).double(), torch.randn(32).double(), (torch.rand(32) < 0.3).double()
    batch = module.Batch(*(column.float() for column in (s, a, r, s2, d)))
    agent = module.Agent(args, batch)
    for weight in agent.parameters():  # so that no two critics, norms or targets are alike
        weight.data.add_(0.1 * torch.randn_like(weight))
    actor, critic, target = (
        copy.deepcopy(net).double() for net in (agent.actor, agent.critic, agent.critic_target)
    )
    log_alpha = agent.log_alpha.detach().double().requires_grad_()
    critic_adam = torch.optim.Adam(critic.parameters(), 3e-3)
    actor_adam = torch.optim.Adam(actor.parameters(), 1e-2)
    alpha_adam = torch.optim.Adam([log_alpha], 1e-2)

    def q(net, i, obs, action):
        x = torch.cat([obs, action], 1)
        for k in range(2):
            x = x @ net.weights[k][i] + net.biases[k][i]
            x = (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, correction=0) + 1e-6).sqrt()
            x = F.relu(x * net.norm_scales[k][i] + net.norm_shifts[k][i])
        return (x @ net.weights[2][i] + net.biases[2][i])[:, 0]

    def sample(obs):
        x = F.relu(actor.net[2](F.relu(actor.net[0](obs))))
        normal = torch.distributions.Normal(actor.mean(x), actor.log_std(x).clamp(-20, 2).exp())
        u = normal.mean + normal.stddev * torch.randn(32, 3)
        return u.tanh(), (normal.log_prob(u) + 2 * u.cosh().log()).sum(1)

    def step(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    for k, actor_steps in enumerate([False, False, True] * 2):
        torch.manual_seed(k)
        found = agent.update(batch, actor_steps)
        torch.manual_seed(k)
        alpha = log_alpha.exp().item()
        a2, log_pi2 = sample(s2)
        lowest = torch.stack(
            [q(target, i, s2, a2) for i in torch.rand(10).argsort()[:targets]]
        ).amin(0)
        y = (r + 0.99 * (1 - d) * (lowest - entropy * alpha * log_pi2)).detach()
        losses = {
            "critic_loss": step(
                critic_adam, sum(F.mse_loss(q(critic, i, s, a), y) for i in range(10)) / 10
            )
        }
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.copy_(0.9 * slow + 0.1 * fast.detach())
        if actor_steps:
            pi, log_pi = sample(s)
            mean_q = sum(q(critic, i, s, pi) for i in range(10)) / 10
            losses["actor_loss"] = step(actor_adam, (alpha * log_pi - mean_q).mean())
            losses["alpha_loss"] = step(
                alpha_adam, log_alpha.exp() * (3 / 2 - log_pi.mean().item())
            )
        assert {key: found[key].item() for key in losses} == pytest.approx(
            losses, rel=2e-5, abs=2e-5
        )
    for ours, theirs in (
        (agent.actor, actor),
        (agent.critic, critic),
        (agent.critic_target, target),
    ):
        torch.testing.assert_close(
            ours.state_dict(), theirs.float().state_dict(), atol=2e-5, rtol=2e-5
        )
    assert agent.log_alpha.item() == pytest.approx(log_alpha.item(), abs=2e-5)
    torch.testing.assert_close(agent.act(batch.obs), actor(batch.obs)[0].tanh(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("share", [0.5, 0.0])
def test_rlpd_warms_up_and_then_makes_its_updates_on_new_mixed_batches(share, monkeypatch):
    calls = []

    def update(agent, batch, actor_steps):
        calls.append((actor_steps, batch))
        return {}

    monkeypatch.setattr(script(RLPD).Agent, "update", update)
    run = train(RLPD, "run", steps=10, utd=3, dataset_share=share)
    assert [actor_steps for actor_steps, _ in calls] == [False, False, True] * 4
    assert len({tuple(batch.reward.tolist()) for _, batch in calls}) == 12
    for _, batch in calls:
        assert torch.isin(batch.reward, new_rows(run)["reward"]).sum() == 8 * (1 - share)
    result = read_json(run / "result.json")
    assert (result["offline_steps"], result["offline_score"], result["pretrained"]) == (
        0,
        None,
        None,
    )
