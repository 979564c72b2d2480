"""GCBC, GCIQL and HIQL: their maths, their goals, their tasks and their data."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import references
from helpers import read_json, script, train, transitions, write_hdf5
from onefile_rl import data, runs, tasks
from onefile_rl.messages import UserError
from onefile_rl.tasks.benchmarks import catalog
from onefile_rl.tools import play, record_d4rl
from onefile_rl.tools._report import runs as reported
from references import TOLERANCE, build, compare, reference

NAMES = ["gcbc", "gciql", "hiql"]
MAZE = "pointmaze-medium-navigate-v0"
needs_ogbench = pytest.mark.skipif(not importlib.util.find_spec("ogbench"), reason="needs ogbench")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered by casting", "ignore:::glfw")


def method(name):
    return script(f"goal_conditioned/{name}.py")


@pytest.mark.parametrize("name", NAMES)
def test_the_update_and_the_action_match_the_reference(name, monkeypatch):
    roles = {f"v{k}{target}": f"value{target}.v{k}" for k in (1, 2) for target in ("", "_target")}
    monkeypatch.setattr(references, "ROLES", references.ROLES | roles | {"goal_rep": "code"})
    module, arrays = method(name), reference(name)
    columns = [arrays[f"data/{field}"].float() for field in module.Batch._fields]
    agent = build(module, arrays, dict(lr=3e-3, polyak=0.1), dict(obs_dim=5, action_low=[-1] * 3))
    compare(agent, arrays, lambda _, rows: agent.update(module.Batch(*[x[rows] for x in columns])))
    action = agent.act(arrays["eval/obs"].float(), arrays["eval/goal"].float())
    np.testing.assert_allclose(action.detach(), arrays["eval/action"], **TOLERANCE)


@pytest.mark.parametrize("name", NAMES)
def test_what_the_reference_does_not_reach(name):
    """The first weights, and LayerNorm's ε."""
    module = method(name)
    agent = module.Agent(module.Args(hidden_dim=64), dict(obs_dim=5, action_low=[-1] * 8))
    for key, layer in agent.named_modules():
        if isinstance(layer, torch.nn.Linear):
            gain = 0.1 if key.endswith("actor.net.6") else 1
            bound = gain * (6 / sum(layer.weight.shape)) ** 0.5
            assert 0.8 * bound < layer.weight.abs().max() <= bound and not layer.bias.any(), key
        assert getattr(layer, "eps", 1e-6) == 1e-6


# ---- Goals ----

LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any)
SHARE = st.sampled_from([0.0, 0.2, 0.3, 0.5])
SEED = st.integers(0, 2**32 - 1)


def draw(name, lengths, seed, size, **flags):
    """A batch from data whose observation is its row's number, and each row's episode's last."""
    module = method(name)
    rows = np.arange(sum(lengths), dtype=np.float32)[:, None]
    columns = dict(obs=rows, action=-rows, next_obs=rows + 0.5)
    dataset = SimpleNamespace(columns=columns, lengths=np.array(lengths), spaces={})
    args = [] if name == "gcbc" else [module.Args(**flags)]
    torch.manual_seed(seed)
    batch = module.Buffer(dataset, *args, torch.device("cpu")).sample(size)
    ends = [sum(lengths[: k + 1]) - 1 for k, length in enumerate(lengths) for _ in range(length)]
    return SimpleNamespace(**{k: x.numpy().ravel() for k, x in batch._asdict().items()}), ends


def assert_drawn_from(batch, goals, chances):
    """`chances[row]` is the distribution of that row's goal. Each pair's count is as likely."""
    counts = np.zeros_like(chances)
    np.add.at(counts, (batch.obs.astype(int), goals.astype(int)), 1)
    expected = chances * len(goals) / len(chances)
    assert not counts[chances == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("name", NAMES[1:])
@settings(max_examples=25)
@given(LENGTHS, SEED, SHARE, SHARE, st.sampled_from([0.3, 0.8, 0.99]))
def test_value_goals_come_from_the_mixture(name, lengths, seed, current, anywhere, discount):
    flags = dict(value_current_goals=current, value_random_goals=anywhere, discount=discount)
    batch, ends = draw(name, lengths, seed, 40_000, **flags)
    chances = current * np.eye(len(ends)) + anywhere / len(ends)
    steps = np.arange(1, 3000)
    geometric = (1 - current - anywhere) * (1 - discount) * discount ** (steps - 1)
    for row, last in enumerate(ends):
        np.add.at(chances[row], np.minimum(row + steps, last), geometric)
    assert_drawn_from(batch, batch.value_goal, chances)
    assert np.array_equal(batch.terminal, batch.value_goal == batch.obs)
    assert np.array_equal(batch.reward, batch.terminal - 1)
    assert np.array_equal(batch.next_obs, batch.obs + 0.5)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25)
@given(LENGTHS, SEED, st.sampled_from([0.0, 0.5, 1.0]))
def test_actor_goals_come_from_the_mixture(name, lengths, seed, anywhere):
    anywhere *= name != "gcbc"
    batch, ends = draw(name, lengths, seed, 40_000, actor_random_goals=anywhere)
    chances = np.full((len(ends), len(ends)), anywhere / len(ends))
    uniform = (np.arange(4000) + 0.5) / 4000
    for row, last in enumerate(ends):
        goals = np.rint(uniform * min(row + 1, last) + (1 - uniform) * last).astype(int)
        np.add.at(chances[row], goals, (1 - anywhere) / len(uniform))
    assert_drawn_from(batch, batch.high_goal if name == "hiql" else batch.actor_goal, chances)
    assert np.array_equal(batch.action, -batch.obs)


@given(LENGTHS, SEED, st.integers(1, 15), st.booleans())
def test_no_subgoal_leaves_its_episode_or_passes_its_goal(lengths, seed, steps, is_random):
    flags = dict(subgoal_steps=steps, actor_random_goals=float(is_random))
    batch, ends = draw("hiql", lengths, seed, 500, **flags)
    ahead = np.minimum(batch.obs + steps, np.array(ends)[batch.obs.astype(int)])
    assert np.array_equal(batch.low_goal, ahead)
    limit = ahead if is_random else batch.high_goal
    assert np.array_equal(batch.high_target, np.minimum(ahead, limit))


def test_shares_that_add_up_to_more_than_one_are_refused():
    with pytest.raises(UserError, match="more than 1"):
        train("goal_conditioned/gciql.py", value_current_goals=0.8)


# ---- OGBench ----


def test_every_set_has_its_published_settings():
    assert len(catalog.GOAL_NAMES) == 47
    alphas = dict(pointmaze=0.003, antmaze=0.3, humanoidmaze=0.1, antsoccer=0.1)
    for env in catalog.GOAL_NAMES:
        world, kind = env.split("-")[0], env.split("-")[-2]
        gciql, hiql = [
            runs.apply_preset(module.Args(), module.PRESETS, tasks.preset_names(env))
            for module in map(method, NAMES[1:])
        ]
        for args in (gciql, hiql):
            assert args.discount == (0.995 if "giant" in env or "humanoid" in env else 0.99)
            assert args.actor_random_goals == dict(stitch=0.5, explore=1).get(kind, 0)
        assert gciql.alpha == dict(explore=0.01, play=1, noisy=0.03).get(kind, alphas.get(world))
        assert hiql.beta == (10 if kind == "explore" else 3)
        assert hiql.subgoal_steps == (100 if "humanoid" in env else 25 if world in alphas else 10)


@pytest.mark.parametrize(
    ("name", "env", "hint"),
    [
        ("offline/iql.py", MAZE, "gcbc.py, gciql.py and hiql.py.*navigate-singletask-v0"),
        ("online/ppo_continuous.py", MAZE, "gcbc.py"),
        ("goal_conditioned/her_ddpg.py", MAZE, "gcbc.py"),
        ("goal_conditioned/gcbc.py", "scene-play-singletask-task2-v0", "iql.py.* scene-play-v0"),
    ],
)
def test_a_name_that_a_script_cannot_run_names_those_that_can(name, env, hint):
    with pytest.raises(UserError, match=hint):
        script(name).train(script(name).Args(env=env))


@needs_ogbench
def test_ogbenchs_file_gives_ogbenchs_transitions(request):
    import ogbench

    folder = request.getfixturevalue("data") / "ogbench"
    theirs = ogbench.load_dataset(str(folder / f"{MAZE}.npz"))
    ours = data.load(MAZE, str(folder), goals=True)
    assert np.array_equal(ours.columns["obs"], theirs["observations"])
    assert np.array_equal(ours.columns["next_obs"], theirs["next_observations"])
    assert np.array_equal(ours.columns["action"], theirs["actions"])
    assert np.array_equal(ours.lengths.cumsum() - 1, np.flatnonzero(theirs["terminals"]))


PLANE = dict(obs_dim=2, goal_dim=2, goals=[[0, 0]] * 5, obs_std=[1, 1])


class Oracle(tasks.Policy):
    """Walks to any goal but the first task's."""

    def __init__(self, maze):
        spaces = PLANE | dict(action_low=[-1, -1], action_high=[1, 1])
        super().__init__(torch.nn.Linear(1, 1), spaces)
        self.maze = maze

    def __call__(self, rows):
        obs, goal = rows[0]["observation"], rows[0]["desired_goal"]
        here, there = self.maze.xy_to_ij(obs), self.maze.xy_to_ij(goal)
        way = (goal if here == there else self.maze.get_oracle_subgoal(obs, goal)[0]) - obs
        return np.sign(way)[None] * (there != self.maze.task_infos[0]["goal_ij"])


@needs_ogbench
def test_the_five_goals_take_turns_and_each_has_its_success():
    module = method("hiql")
    with tasks.make(MAZE) as env:
        result = module.evaluate(Oracle(env.unwrapped), module.Args(eval_workers=1), 5)
    assert [result[f"goal{k}_success"] for k in range(1, 6)] == [0, 1, 1, 1, 1]
    assert result["score"] == 80 and result["returns"] == [0, 1, 1, 1, 1]
    assert reported.kind_of(result | {"env": MAZE}, {}) == reported.OGBENCH


@needs_ogbench
@pytest.mark.parametrize(("kind", "length"), [("navigate", 1001), ("stitch", 201)])
def test_a_pointmaze_set_is_regenerated_by_the_recipe(kind, length):
    name = f"pointmaze-medium-{kind}-v0"
    record_d4rl.record(record_d4rl.Options(name, Path("set.hdf5"), rows=2000))
    with h5py.File("set.hdf5") as file:
        assert "rewards" not in file
        episodes = file["observations"][:].reshape(-1, length, 2)
    dataset = data.load(name, "set.hdf5", goals=True)
    assert dataset.source["regenerated"] and list(dataset.lengths) == [length - 1] * len(episodes)
    with tasks.make(name) as env:
        maze = env.unwrapped
        for episode in episodes:
            moves = maze.get_oracle_subgoal(episode[0], episode[0])[1]
            cells = [maze.xy_to_ij(xy) for xy in episode]
            if kind == "stitch":
                assert moves[cells[-1]] == 4
            else:  # it goes on from goal to goal
                assert sum(map(tuple.__ne__, cells, cells[1:])) > 20
    with pytest.raises(UserError, match="another maze's"):
        data.load(name.replace("medium", "large"), "set.hdf5", goals=True)


# ---- A user's own logs ----


def logs(flag="timeouts"):
    with gym.make("Pendulum-v1") as env:
        arrays = transitions(env, lengths=(30, 9, 30))
    ends = arrays.pop("terminals") | arrays.pop("timeouts")
    del arrays["rewards"]
    return arrays | {flag: ends}


@pytest.mark.parametrize("flag", ["terminals", "timeouts", "terminations", "truncations"])
def test_any_flag_marks_the_episodes_of_logs_without_rewards(flag):
    arrays = logs(flag)
    np.savez("logs.npz", **arrays)
    dataset = data.load("Pendulum-v1", "logs.npz", goals=True)
    assert list(dataset.lengths) == [29, 8, 29]
    rows = np.flatnonzero(~arrays[flag])
    assert np.array_equal(dataset.columns["next_obs"], arrays["observations"][rows + 1])
    with pytest.raises(UserError, match="'rewards'"):
        data.load("Pendulum-v1", "logs.npz")


def test_a_task_without_goals_trains_exports_and_records():
    write_hdf5("logs.hdf5", logs())
    run = train("goal_conditioned/hiql.py", dataset="logs.hdf5", steps=2, eval_every=0)
    result = read_json(run / "result.json")
    assert result["score"] is None and result["success_rate"] is None and result["return_mean"] < 0
    Path("logs.hdf5").unlink()
    play.play(play.Options(run, export=Path("policy.pt2"), record=Path("played.hdf5")))
    obs, goal = torch.eye(3), torch.eye(3).flip(0)
    policy = method("hiql").load_policy(run)
    expected = policy({"observation": obs.numpy(), "desired_goal": goal.numpy()})
    found = torch.export.load("policy.pt2").module()(obs, goal)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert list(data.load("Pendulum-v1", "played.hdf5", goals=True).lengths) == [199]


class Line(gym.Env):
    """Stands still, at what is the goal of the second task."""

    observation_space = gym.spaces.Dict({"x": gym.spaces.Box(0, 9), "y": gym.spaces.Box(0, 9)})
    action_space = gym.spaces.Box(-1, 1)

    def __init__(self, keys):
        self.keys = keys

    def reset(self, *, seed=None, options=None):
        self.task = (options or {}).get("task_id", 1)
        return dict(x=[2], y=[2]), {"goal": {key: [self.task] for key in self.keys}}

    def step(self, action):
        return dict(x=[2], y=[2]), 0, True, False, {"is_success": True} if self.task == 2 else {}


def test_a_users_task_may_set_the_goal_and_tell_success(monkeypatch):
    for keys in ("xy", "x"):
        spec = gym.envs.registration.EnvSpec(f"Line{keys}-v0", Line, kwargs=dict(keys=keys))
        monkeypatch.setitem(gym.registry, spec.id, spec)
    module = method("gcbc")
    spaces = PLANE | dict(action_low=[-1], action_high=[1])
    args = module.Args(env="Linexy-v0", hidden_dim=4)
    result = module.evaluate(tasks.Policy(module.Agent(args, spaces), spaces), args, 10)
    assert (result["score"], result["goal2_success"], result["goal3_success"]) == (20, 1, 0)
    with pytest.raises(UserError, match="whole, finite observation"):
        data.load("Linex-v0", goals=True)
