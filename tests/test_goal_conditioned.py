"""Hindsight replay, the critic's clip, the frozen actor, and people's own tasks."""

import re
import shutil
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import goal_tasks
from helpers import ROOT, differences, outcome, python, read_json, script, train
from onefile_rl import runs, tasks
from onefile_rl.runs import UserError
from onefile_rl.tasks import goals, hindsight
from onefile_rl.tasks.wrappers import LONGEST_EPISODE

HER, ACTOR = "goal_conditioned/her_ddpg.py", "goal_conditioned/her_actor.py"
POINT = "goal_tasks:SaysOnlyWhenWonGoal-v0"


def exactly(method, achieved, goal):
    return (achieved == goal).all(-1) - float(method == "compute_reward")


def arrays(batch):
    return type(batch)(*[column.numpy() for column in batch])


def numbered(k, length):
    """States are (episode, t). No relabelling gives its own goal, reward or termination."""
    states = np.float32([(k, t) for t in range(length + 1)])
    rest = dict(
        goal=-np.ones((length, 2)),
        action=states[:-1],
        reward=np.full(length, 7),
        terminal=np.full(length, 0.5),
    )
    return dict(obs=states[:-1], next_obs=states[1:], achieved=states[1:], **rest)


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.integers(1, 25),
    st.sampled_from(["future", "final", "episode", "none"]),
)
def test_hindsight_goals_come_from_the_right_states_also_after_the_buffer_wraps(
    lengths, capacity, strategy
):
    module = script(HER)
    replay = module.Replay(capacity, 2, 2, 2)
    for k, length in enumerate(lengths):
        replay.add(numbered(k, length))
    args, task = module.Args(goal_strategy=strategy), types.SimpleNamespace(recompute=exactly)
    s, g, a, r, s2, d = arrays(replay.sample(5000, args, task, np.random.default_rng(0)))

    held = [(k, t) for k, length in enumerate(lengths) for t in range(length)][-capacity:]
    sources = {
        "future": lambda k, t: range(t + 1, lengths[k] + 1),
        "final": lambda k, t: [lengths[k]],
        "episode": lambda k, t: [u + 1 for j, u in held if j == k],
        "none": lambda k, t: [],
    }[strategy]
    expected = {(k, t, k, u) for k, t in held for u in sources(k, t)} | {
        (k, t, -1, -1) for k, t in held
    }
    assert set(map(tuple, np.hstack([s, g]).tolist())) == expected
    new, reached = g[:, 0] >= 0, (s2 == g).all(1)
    assert new.mean() == pytest.approx(0 if strategy == "none" else 0.8, abs=0.03)
    assert (a == s).all() and (s2 - s == [0, 1]).all()
    assert (r == np.where(new, reached - 1, 7)).all() and (d == np.where(new, reached, 0.5)).all()


def explored(env, cycles=1, **settings):
    module = script(HER)
    args = module.Args(env=env, hidden_dim=16, buffer_size=2000, **settings)
    spaces, rng = tasks.read_spaces(lambda: module.make_env(env)), np.random.default_rng(0)
    collector = tasks.Collector(lambda: hindsight.Audited(module.make_env(env)), spaces, 0)
    torch.manual_seed(0)
    agent = module.Agent(args, spaces)
    policy = tasks.Policy(agent, spaces)
    count = cycles * args.num_envs
    episodes = [module.explore(policy, collector, args, rng, 1000) for _ in range(count)]
    return collector.env, agent, episodes


def test_episodes_of_unequal_length_are_stored_as_they_happened():
    _, agent, episodes = explored(POINT, cycles=10, noise=1.0)
    assert len({len(episode["obs"]) for episode in episodes}) > 1
    for episode in episodes:
        np.testing.assert_allclose(
            episode["next_obs"], episode["obs"] + 0.2 * episode["action"], atol=1e-6
        )
        assert (episode["obs"][1:] == episode["next_obs"][:-1]).all() and not episode["terminal"][
            :-1
        ].any()
        ended = episode["reward"][-1] == 0 or episode["next_obs"][-1, 0] > 0.3
        assert episode["terminal"][-1] == ended  # a time limit is no termination
        agent.remember(episode)
    obs = np.concatenate([episode["obs"] for episode in episodes])
    np.testing.assert_allclose(
        [agent.actor.obs_mean, agent.actor.obs_std], [obs.mean(0), obs.std(0)], atol=1e-5
    )


def test_exploration_and_the_floor_on_the_spread():
    _, agent, episodes = explored(own("Reach"), cycles=20, noise=1e-3)
    obs, goal, action = (
        torch.from_numpy(np.concatenate([e[key] for e in episodes]))
        for key in ("obs", "goal", "action")
    )
    noise = (action - agent.act(obs, goal)).detach()
    uniform = noise.abs().amax(1) > 0.01
    assert uniform.float().mean().item() == pytest.approx(0.3, abs=0.04)
    assert (noise[~uniform].std().item(), action[uniform].std().item()) == pytest.approx(
        (1e-3, 3**-0.5), rel=0.1
    )
    agent.remember(numbered(3, 3))
    assert agent.actor.obs_std.tolist() == pytest.approx([0.01, (2 / 3) ** 0.5])


@pytest.mark.parametrize(
    ("env", "low", "high"),
    [
        ("FetchReach-v4", -50, 0),
        ("PointMaze_UMaze-v3", 0, 50),
        ("FetchReachDense-v4", None, 0),
        ("HandReach-v3", -50, 0),
    ],
)
def test_the_clip_on_targets_follows_the_tasks_rewards(env, low, high):
    task, agent, (episode,) = explored(env, num_envs=1)
    agent.remember(episode)
    batch = agent.replay.sample(200, agent.args, task, np.random.default_rng(0))
    samples = arrays(batch)
    low = 50 * samples.reward.min() if low is None else low
    assert low < high
    for value, expected in (
        (-1e4, low),
        (1e4, high),
        ((low + high) / 2, samples.reward.mean() + 0.49 * (low + high)),
    ):
        agent.critic_target.output.weight.zero_(), agent.critic_target.output.bias.fill_(value)
        assert agent.update(batch)["target"].item() == pytest.approx(expected, abs=1e-3)


def test_an_update_by_hand():
    task, agent, episodes = explored(POINT, clip_target=False, critic_lr=1e-30, actor_lr=0.1)
    for episode in episodes:
        agent.remember(episode)
    batch = agent.replay.sample(64, agent.args, task, np.random.default_rng(0))
    obs, goal, a, r, next_obs, d = batch
    agent.actor_target.linear4.bias += 1
    agent.critic_target.output.bias += 3
    s, s2, before = (
        agent.actor.inputs(obs, goal),
        agent.actor.inputs(next_obs, goal),
        agent.actor_target.linear4.bias.clone(),
    )
    y = r + 0.98 * (1 - d) * agent.critic_target(s2, agent.actor_target(s2))
    expected = (
        ((agent.critic(s, a) - y) ** 2).mean(),
        (agent.actor(s) ** 2).mean() - agent.critic(s, agent.actor(s)).mean(),
    )
    metrics = agent.update(batch)
    torch.testing.assert_close((metrics["critic_loss"], metrics["actor_loss"]), expected)
    assert 0 < d.mean() < 1 and torch.equal(agent.actor_target.linear4.bias, before)
    agent.move_targets()
    torch.testing.assert_close(
        agent.actor_target.linear4.bias, 0.95 * before + 0.05 * agent.actor.linear4.bias
    )


def test_fetch_starts_with_the_block_on_the_table():
    env = script(HER).make_env("FetchPush-v4")
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        later = [env.step(np.zeros(4))[0] for _ in range(5)][-1]
        heights = [obs["achieved_goal"][2], later["achieved_goal"][2], obs["desired_goal"][2]]
        assert heights == pytest.approx([0.425] * 3, abs=0.002)


@pytest.mark.parametrize("name", ["SaysOnlyWhenWon", "DrawsGlobally"])
def test_a_run_on_an_own_task_resumes_exactly(name):
    unbroken = outcome(trained("unbroken", own(name)))
    assert not (trained("resumed", own(name), stop_after=1) / "result.json").exists()
    assert differences(outcome(trained("resumed", own(name))), unbroken) == []


@pytest.fixture
def reach():
    """A run on FetchReach that is just long enough to steer by."""
    settings = dict(steps=2000, eval_every=0, final_eval_episodes=6, buffer_size=2000)
    return train(
        HER,
        hidden_dim=64,
        batch_size=128,
        updates_per_cycle=25,
        actor_lr=3e-3,
        critic_lr=3e-3,
        **settings,
    )


def test_the_exported_actor_repeats_the_run_and_follows_the_subgoals_in_the_docs(reach):
    assert list(torch.load(reach / "actor.pt")) == ["infer_net"]
    rate = read_json(reach / "result.json")["success_rate"]
    module = script(ACTOR)
    assert module.success_rate(module.Args(reach / "actor.pt", episodes=6)) == rate > 0.5

    page = (ROOT / "docs/goal-conditioned.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for path in (ROOT / ACTOR, reach / "actor.pt"):
        shutil.copy(path, ".")
    process = python("-c", f"import sys; sys.modules['onefile_rl'] = None\n{example}")
    distances = [float(line.split()[0]) for line in process.stdout.splitlines()]
    assert len(distances) == 4 and max(distances) < 0.07  # the corners are 0.2 apart


def as_if_saved_on_a_gpu(path):
    """A GPU's file differs in the device that its pickle names."""
    with zipfile.ZipFile(path) as file:
        parts = {name: file.read(name) for name in file.namelist()}
    with zipfile.ZipFile(path, "w") as file:
        for name, content in parts.items():
            cuda = content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            assert (cuda != content) == name.endswith("data.pkl")
            file.writestr(name, cuda)


@pytest.fixture
def state():
    _, agent, episodes = explored(POINT)
    agent.remember(episodes[0])
    return agent.actor.state_dict()


def test_every_form_of_the_file_gives_the_same_actions(state):
    HERActor, (s, g) = script(ACTOR).HERActor, np.random.default_rng(0).normal(size=(2, 5, 2))
    actor = HERActor({"infer_net": state}, [0, -3], [2, 3])
    expected = actor.get_action(s, g)
    assert expected.shape == (5, 2) and actor.state_dict().keys() == state.keys()
    np.testing.assert_allclose(
        expected, HERActor(state).get_action(s, g) * [1, 3] + [1, 0], atol=1e-6
    )
    np.testing.assert_allclose(
        actor.get_action(list(s[3]), torch.tensor(g[3])), expected[3], atol=1e-6
    )
    np.testing.assert_allclose(actor.get_action(s[3], g)[3], expected[3], atol=1e-6)
    for saved in ({"infer_net": state}, {"layer_0_actor": {"infer_net": state}, "other": 1}):
        torch.save(saved, "actor.pt")
        as_if_saved_on_a_gpu("actor.pt")
        np.testing.assert_array_equal(
            HERActor.load("actor.pt", [0, -3], [2, 3]).get_action(s, g), expected
        )
        other = HERActor({name: torch.ones_like(x) for name, x in state.items()}, [0, -3], [2, 3])
        other.load_state_dict(saved)
        np.testing.assert_array_equal(other.get_action(s, g), expected)


def test_the_frozen_actors_mistakes(state, monkeypatch):
    module = script(ACTOR)
    torch.save({"infer_net": state}, "point.pt")
    torch.save({"infer_net": state | dict(obs_std=torch.zeros(2))}, "zero.pt")
    torch.save([1, 2], "list.pt")
    Path("text.pt").write_text("hello")
    for file, env, message in [
        ("point.pt", "Pendulum-v1", "has no goals"),
        ("point.pt", "FetchReach-v4", "the actor has 2 actions, and the bounds are for 4"),
        ("point.pt", "PointMaze_UMaze-v3", r"states of size 2 and goals of size 2, not \(4,\)"),
        ("point.pt", "FetchReech-v4", "FetchReach"),
        ("zero.pt", POINT, "obs_std would make the actions NaN"),
        ("list.pt", POINT, "no HER actor"),
        ("text.pt", POINT, "no HER actor"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.success_rate(module.Args(Path(file), env))
    monkeypatch.setattr("sys.argv", ["her_actor.py", "--checkpoint", "gone.pt", "--env", POINT])
    with pytest.raises(SystemExit, match=r"^error: cannot run gone\.pt.*$"):
        module.main()


# ---- People's own tasks ----

TINY = dict(
    hidden_dim=16, batch_size=300, updates_per_cycle=3, num_envs=2, buffer_size=200, device="cpu"
)
TINY |= dict(steps=160, eval_every=80, eval_episodes=1, final_eval_episodes=3)


def own(name):
    return f"goal_tasks:{name}Goal-v0"


def trained(folder, env, **settings):
    return train(HER, folder, env=env, **TINY | settings)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return outcome(trained(tmp_path_factory.mktemp("plain"), own("Reach")))


@pytest.mark.parametrize(
    "name",
    [
        "OneGoalAtATime",
        "RefusesABatch",
        "MishandlesABatch",
        "OverwritesItsArguments",
        "ArrayReward",
        "ReusesMemory",
        "OneInstance",
        "Matrices",
        "UnwrittenTermination",
    ],
)
def test_the_same_task_written_another_way_gives_the_same_run(plain, name):
    assert differences(outcome(trained("run", own(name))), plain) == []
    assert not goal_tasks.OneInstance.in_use


def replayed(env, cycles=3, **settings):
    task, agent, episodes = explored(env, cycles, **settings)
    for episode in episodes:
        agent.remember(episode)
    return task, arrays(agent.replay.sample(1500, agent.args, task, np.random.default_rng(0)))


def test_a_wrapper_with_its_own_compute_reward_is_the_one_asked():
    _, batch = replayed(own("Doubled"))
    np.testing.assert_array_equal(
        batch.reward, 3 * (goal_tasks.near(batch.next_obs / 2, batch.goal / 2) - 1.0)
    )


def test_a_wrappers_action_bounds_are_the_ones_used():
    task, batch = replayed(own("RescaledActions"))
    assert task.action_space.low.tolist() == [3, 3]
    np.testing.assert_allclose(batch.next_obs - batch.obs, 0.2 * batch.action, atol=1e-6)


def test_goals_of_whole_numbers_stay_whole():
    _, batch = replayed(own("Bits"))
    np.testing.assert_array_equal(batch.reward, -1.0 * (batch.next_obs != batch.goal).any(1))


@pytest.mark.parametrize("name", ["Crashes", "CrashesSilently"])
def test_a_crash_ends_the_episode_under_any_goal(name):
    task, agent, episodes = explored(own(name), cycles=5)
    for episode in episodes:
        agent.remember(episode)
    batch = arrays(agent.replay.sample(1500, agent.args, task, np.random.default_rng(0)))
    crashes = {tuple(episode["next_obs"][-1]) for episode in episodes if episode["terminal"][-1]}
    assert crashes and batch.terminal.tolist() == [tuple(obs) in crashes for obs in batch.next_obs]


@pytest.mark.parametrize("name", ["MovesItsGoal", "AtTheThreshold"])
def test_honest_rewards_are_not_refused(name):
    _, _, episodes = explored(own(name), cycles=3)
    assert set(np.concatenate([episode["reward"] for episode in episodes])) == {-1, 0}


def test_the_pens_rewards_are_those_of_single_rows():
    task, agent, (episode,) = explored("HandManipulatePenRotate-v1", num_envs=1)
    agent.remember(episode)
    batch = arrays(agent.replay.sample(800, agent.args, task, np.random.default_rng(0)))
    task, achieved = task.unwrapped, batch.next_obs[:, -7:]
    expected = [task.compute_reward(*pair, {}) for pair in zip(achieved, batch.goal, strict=True)]
    assert len(expected) * 0.7 > goals.CHECKED_ROWS and batch.reward.tolist() == expected
    assert (task.compute_reward(achieved, batch.goal, {}) != expected).mean() > 0.02


def test_a_task_that_takes_a_batch_is_given_one():
    task, sizes = script(HER).make_env(own("Reach")), []

    def compute_reward(achieved, goal, info):
        sizes.append(achieved.shape[:-1])
        return (achieved - goal).sum(-1)

    task.compute_reward = compute_reward
    rows = np.random.default_rng(0).normal(size=(2, 2000, 2))
    assert (task.recompute("compute_reward", *rows) == (rows[0] - rows[1]).sum(-1)).all()
    assert sizes == [()] * goals.CHECKED_ROWS + [(2000,)]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (own("RewardReadsInfo"), "compute_reward fails .* empty `info`: KeyError: 'effort'"),
        (own("RewardMayReadInfo"), "step gave .* where its compute_reward gives"),
        (own("ShiftedRewards"), "step gave .* outermost wrapper"),
        (own("ScaledGoals"), "step gave 0 where its compute_reward gives -1"),
        (own("EndsAtTheGoal"), "step gave 1 where its compute_terminated gives 0"),
        (own("EndsAtTheGoalSilently"), "step gave 1 where its compute_terminated gives 0"),
        (own("ReadsItsOwnGoal"), "must go by its two goals"),
        (own("ReadsItsOwnPosition"), "must go by its two goals"),
    ],
)
def test_a_task_whose_rewards_hindsight_cannot_repeat_trains_only_without_it(env, message):
    with pytest.raises(UserError, match=message):
        trained("run", env)
    assert not Path("run").exists()
    assert read_json(trained("run", env, goal_strategy="none") / "result.json")["steps"] > 100


def test_a_reward_that_goes_wrong_only_later_stops_the_run(monkeypatch):
    task, _, _ = explored(own("Reach"))
    monkeypatch.setattr(goal_tasks.Reach, "pay", lambda *_: 5.0)
    with pytest.raises(UserError, match="step gave 5"):
        hindsight.random_play(task, hindsight.TRIAL_STEPS)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (own("NoComputeReward"), {}, "has no compute_reward"),
        (own("ReturnsNan"), {}, "returned NaN"),
        (
            own("OldStep"),
            {},
            "does not follow Gymnasium's interface: ValueError: not enough values",
        ),
        (own("Raech"), {}, "Did you mean ReachGoal-v0"),
        ("faulty:Task-v0", {}, r"No module named 'absent_simulator' \(faulty.py, line 1\)"),
        (own("OneInstance"), dict(steps=39), "less than a cycle of 40 steps"),
        (own("Reach"), dict(buffer_size=10**12), "GB of memory .* lower --buffer-size"),
        ("Pendulum-v1", {}, "has no goal vectors"),
    ],
)
def test_refusals_come_before_training(env, settings, message):
    Path("faulty.py").write_text("import absent_simulator\n")
    with pytest.raises(UserError, match=message):
        trained("run", env, **settings)
    assert not Path("run").exists() and not goal_tasks.OneInstance.in_use


def tensors(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["agent"]


def test_init_takes_the_weights_and_statistics_but_not_the_replay():
    first = tensors(trained("first", own("Reach")))
    second = tensors(
        trained("second", own("Reach"), init="first", steps=40, seed=1, actor_lr=1e-30)
    )
    assert torch.equal(second["actor.linear1.weight"], first["actor.linear1.weight"])
    assert second["obs_sums"][0].tolist() == [200, 200]
    assert second["replay.count"] == 40 and not second["replay.columns.obs"][40:].any()


def test_the_replay_is_not_copied_to_act():
    module, folder = script(HER), trained("run", own("Reach"))
    policy = module.load_policy(folder)
    result = module.evaluate(policy, runs.load_settings(folder, module.Args)[0], 3)
    assert result["returns"] == read_json(folder / "result.json")["returns"]
    assert policy.agent.replay is None and len(tensors(folder)["replay.columns.obs"]) == 200


def frozen_rate(folder, env, episodes):
    module = script(ACTOR)
    return module.success_rate(module.Args(folder / "actor.pt", env, episodes))


def test_an_episode_that_reports_no_success_has_failed():
    result = read_json(trained("run", POINT, final_eval_episodes=20) / "result.json")
    policy, env = script(HER).load_policy("run"), script(HER).make_env(POINT)
    won = []
    for seed in runs.evaluation_seeds(0, 20):
        script(HER).play_episode(policy, env, None, seed)
        won.append(goal_tasks.near(env.unwrapped.x, env.unwrapped.goal))
    assert 0 < np.mean(won) < 1
    assert result["success_rate"] == frozen_rate(Path("run"), POINT, 20) == np.mean(won)


@pytest.mark.parametrize(
    "name", ["SeedIsAnInt", "DrawsGlobally", "NarrowActions", "WholeActions", "Matrices"]
)
def test_the_task_gets_seeds_and_actions_that_it_takes_from_either_script(name, monkeypatch):
    folder = trained("run", own(name), noise=9.0, final_eval_episodes=8)
    step, seen = goal_tasks.Reach.step, []

    def watched(self, action):
        seen.append([*self.x, *self.goal, *action.ravel()])
        return step(self, action)

    monkeypatch.setattr(goal_tasks.Reach, "step", watched)
    module = script(HER)
    module.evaluate(module.load_policy(folder), module.Args(env=own(name)), 8)
    assert frozen_rate(folder, own(name), 8) == read_json(folder / "result.json")["success_rate"]
    assert max(runs.evaluation_seeds(0, 8)) >= 2**31
    np.testing.assert_allclose(seen[:160], seen[160:], atol=1e-5)


def test_a_saturated_frozen_actor_stays_within_bounds(state):
    space = goal_tasks.NarrowActions.action_space
    state["linear4.bias"] = torch.tensor([99.0, -99])
    action = script(ACTOR).HERActor(state, space.low, space.high).get_action([0, 0], [0, 0])
    assert action.tolist() == [0.1, -0.1]


def test_a_task_with_no_time_limit_is_played_whole():
    settings = dict(steps=10_050, num_envs=1, eval_every=0, final_eval_episodes=1)
    folder = trained("run", own("Year"), goal_strategy="none", **settings)
    result = read_json(folder / "result.json")
    assert (result["steps"], result["return_mean"], result["success_rate"]) == (10_050, -10_050, 1)
    assert frozen_rate(folder, own("Year"), 1) == 1


def test_a_task_that_never_ends_is_an_error(state, monkeypatch):
    monkeypatch.setattr("onefile_rl.tasks.wrappers.LONGEST_EPISODE", 300)
    monkeypatch.setattr(script(ACTOR), "LONGEST_EPISODE", 300)
    with pytest.raises(UserError, match="has not ended after 300 steps"):
        trained("run", own("Endless"))
    assert not Path("run").exists()
    torch.save(state, "actor.pt")
    with pytest.raises(ValueError, match="has not ended in 300 steps"):
        frozen_rate(Path(), own("Endless"), 1)


def test_the_frozen_actor_gives_up_where_training_does():
    assert script(ACTOR).LONGEST_EPISODE == LONGEST_EPISODE


@pytest.mark.parametrize("name", ["IgnoresItsSeed", "OneInstanceIgnoresItsSeed"])
def test_a_task_that_ignores_its_seed_repeats_no_episode_after_an_evaluation_or_a_stop(name):
    settings = dict(steps=400, buffer_size=400, eval_every=80)
    assert not (trained("run", own(name), stop_after=5, **settings) / "result.json").exists()
    played = tensors(trained("run", own(name), **settings))["replay.columns.goal"]
    assert len(played.unique(dim=0)) == 400 / 20


def test_inputs_far_from_zero_count_and_a_constant_one_does_not():
    folder = trained("run", own("StillSensor"))
    obs = np.float32([[1000, 1000, 0.3], [1000, 1000, 5.3], [1000.5, 1000, 0.3]])
    usual, drifted, moved = actions = script(HER).load_policy(folder)(
        dict(observation=obs, desired_goal=np.zeros((3, 2)))
    )
    assert abs(drifted - usual).max() < 1e-6 and abs(moved - usual).max() > 1e-3
    frozen = script(ACTOR).HERActor.load(folder / "actor.pt")
    np.testing.assert_allclose(frozen.get_action(obs, [0, 0]), actions, atol=1e-6)
