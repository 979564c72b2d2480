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
import play
from _scripts.shipped import ROOT
from check import Checker, differences, outcome
from helpers import finish, launch, load, python, read_json, script

HER, ACTOR, POINT = "goal_conditioned/her_ddpg.py", "goal_conditioned/her_actor.py", "toy_tasks:Point-v0"
EXACT = types.SimpleNamespace(
    compute_reward=lambda achieved, goal, info: (achieved == goal).all(-1) - 1.0,
    compute_terminated=lambda achieved, goal, info: bool((achieved == goal).all()),
)


def numbered(k, length):
    """An episode whose states are (episode, t), and whose own goal, reward and termination no relabelling gives."""
    states = np.float32([(k, t) for t in range(length + 1)])
    rest = dict(
        goal=-np.ones((length, 2)), action=states[:-1], reward=np.full(length, 7), terminal=np.full(length, 0.5)
    )
    return dict(obs=states[:-1], next_obs=states[1:], achieved=states[1:], **rest)


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.integers(1, 25),
    st.sampled_from(["future", "final", "episode", "none"]),
)
def test_hindsight_goals_come_from_the_right_states_also_after_the_buffer_wraps(lengths, capacity, strategy):
    module = script(HER)
    replay = module.Replay(capacity, 2, 2, 2)
    for k, length in enumerate(lengths):
        replay.add(numbered(k, length))
    s, g, a, r, s2, d = replay.sample(5000, module.Args(goal_strategy=strategy), EXACT, np.random.default_rng(0))

    held = [(k, t) for k, length in enumerate(lengths) for t in range(length)][-capacity:]
    goals = {
        "future": lambda k, t: range(t + 1, lengths[k] + 1),
        "final": lambda k, t: [lengths[k]],
        "episode": lambda k, t: [u + 1 for j, u in held if j == k],
        "none": lambda k, t: [],
    }[strategy]
    expected = {(k, t, k, u) for k, t in held for u in goals(k, t)} | {(k, t, -1, -1) for k, t in held}
    assert set(map(tuple, np.hstack([s, g]).tolist())) == expected
    new, reached = g[:, 0] >= 0, (s2 == g).all(1)
    assert new.mean() == pytest.approx(0 if strategy == "none" else 0.8, abs=0.03)
    assert (a == s).all() and (s2 - s == [0, 1]).all()
    assert (r == np.where(new, reached - 1, 7)).all() and (d == np.where(new, reached, 0.5)).all()


def explored(env, cycles=1, **settings):
    module = script(HER)
    args = module.Args(env=env, hidden_dim=16, buffer_size=2000, **settings)
    explorer, rng = module.Explorer(args), np.random.default_rng(0)
    torch.manual_seed(0)
    agent = module.Agent(args, explorer.spaces)
    episodes = [episode for _ in range(cycles) for episode in explorer.play(agent, rng)]
    return explorer, agent, episodes


def test_episodes_of_unequal_length_are_stored_as_they_happened():
    _, agent, episodes = explored(POINT, cycles=10, noise=1.0)
    assert len({len(episode["obs"]) for episode in episodes}) > 1
    for episode in episodes:
        np.testing.assert_allclose(episode["next_obs"], episode["obs"] + 0.2 * episode["action"], atol=1e-6)
        assert (episode["obs"][1:] == episode["next_obs"][:-1]).all() and not episode["terminal"][:-1].any()
        assert episode["terminal"][-1] == episode["reward"][-1] + 1  # a time limit is no termination
        agent.remember(episode)
    obs = np.concatenate([episode["obs"] for episode in episodes])
    np.testing.assert_allclose([agent.actor.obs_mean, agent.actor.obs_std], [obs.mean(0), obs.std(0)], atol=1e-5)


def test_exploration_and_the_floor_on_the_spread():
    _, agent, episodes = explored(POINT, cycles=20, noise=1e-3)
    obs, goal, action = (
        torch.from_numpy(np.concatenate([e[key] for e in episodes])) for key in ("obs", "goal", "action")
    )
    noise = (action - agent.act(obs, goal)).detach()
    uniform = noise.abs().amax(1) > 0.01
    assert uniform.float().mean().item() == pytest.approx(0.3, abs=0.04)
    assert (noise[~uniform].std().item(), action[uniform].std().item()) == pytest.approx((1e-3, 3**-0.5), rel=0.1)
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
    explorer, agent, (episode,) = explored(env, num_envs=1)
    agent.remember(episode)
    samples = agent.replay.sample(200, agent.args, explorer.task, np.random.default_rng(0))
    batch = type(samples)(*map(torch.from_numpy, samples))
    low = 50 * samples.reward.min() if low is None else low
    assert low < high
    for value, expected in ((-1e4, low), (1e4, high), ((low + high) / 2, samples.reward.mean() + 0.49 * (low + high))):
        agent.critic_target.output.weight.zero_(), agent.critic_target.output.bias.fill_(value)
        assert agent.update(batch)["target"].item() == pytest.approx(expected, abs=1e-3)


def test_an_update_by_hand():
    explorer, agent, episodes = explored(POINT, clip_target=False, critic_lr=1e-30, actor_lr=0.1)
    for episode in episodes:
        agent.remember(episode)
    samples = agent.replay.sample(64, agent.args, explorer.task, np.random.default_rng(0))
    obs, goal, a, r, next_obs, d = batch = type(samples)(*map(torch.from_numpy, samples))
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
    torch.testing.assert_close(agent.actor_target.linear4.bias, 0.95 * before + 0.05 * agent.actor.linear4.bias)


def test_fetch_starts_with_the_block_on_the_table():
    env = script(HER).make_env("FetchPush-v4")
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        later = [env.step(np.zeros(4))[0] for _ in range(5)][-1]
        heights = [obs["achieved_goal"][2], later["achieved_goal"][2], obs["desired_goal"][2]]
        assert heights == pytest.approx([0.425] * 3, abs=0.002)


def test_a_run_with_episodes_of_unequal_length_resumes_exactly():
    checker = Checker(ROOT / HER, Path(), env=POINT, num_envs=3, steps=2000, eval_every=500)
    checker.resuming_equals_no_interruption()
    assert checker.baseline["['step']"] % 20 and differences(outcome(Path("resumed")), checker.baseline) == []


@pytest.fixture(scope="module")
def reach(tmp_path_factory):
    """A run on FetchReach that is just long enough to steer by."""
    settings = dict(steps=3000, eval_every=0, final_eval_episodes=20, hidden_dim=64, batch_size=128, buffer_size=3000)
    return Checker(ROOT / HER, tmp_path_factory.mktemp("reach")).train("run", updates_per_cycle=40, **settings)


def test_the_exported_actor_repeats_the_run_and_follows_the_subgoals_in_the_docs(reach):
    assert list(torch.load(reach / "actor.pt")) == ["infer_net"]
    rate = read_json(reach / "result.json")["success_rate"]
    process = python(ROOT / ACTOR, "--checkpoint", reach / "actor.pt", "--env", "FetchReach-v4", "--episodes", 20)
    assert process.stdout == f"success rate {rate:.2f} over 20 episodes\n" and rate > 0.5

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/goal-conditioned.md").read_text(), re.DOTALL)
    for path in (ROOT / ACTOR, reach / "actor.pt"):
        shutil.copy(path, ".")
    distances = [float(line.split()[0]) for line in python("-c", example).stdout.splitlines()]
    assert len(distances) == 4 and max(distances) < 0.07  # the corners are 0.2 apart

    play.play(script(HER), play.Options(reach, episodes=2, record=Path("reach.hdf5")))
    assert load("reach.hdf5", "FetchReach-v4").lengths.tolist() == [49, 49]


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
    np.testing.assert_allclose(expected, HERActor(state).get_action(s, g) * [1, 3] + [1, 0], atol=1e-6)
    np.testing.assert_allclose(actor.get_action(list(s[3]), torch.tensor(g[3])), expected[3], atol=1e-6)
    np.testing.assert_allclose(actor.get_action(s[3], g)[3], expected[3], atol=1e-6)
    for saved in ({"infer_net": state}, {"layer_0_actor": {"infer_net": state}, "other": 1}):
        torch.save(saved, "actor.pt")
        as_if_saved_on_a_gpu("actor.pt")
        np.testing.assert_array_equal(HERActor.load("actor.pt", [0, -3], [2, 3]).get_action(s, g), expected)
        other = HERActor({name: torch.ones_like(x) for name, x in state.items()}, [0, -3], [2, 3])
        other.load_state_dict(saved)
        np.testing.assert_array_equal(other.get_action(s, g), expected)


def test_the_frozen_actors_mistakes(state):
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
    code, output = finish(launch(ROOT / ACTOR, dict(checkpoint="gone.pt")))
    assert code == 1 and output.startswith("error: cannot run gone.pt") and len(output.splitlines()) == 1


def test_a_mistake_gets_one_line():
    code, output = finish(launch(ROOT / HER, dict(env="Hopper-v5")))
    assert code == 1 and output.splitlines()[-1].startswith("error: Hopper-v5 has no goal vectors")


# ---- People's own tasks ----

TINY = dict(hidden_dim=16, batch_size=300, updates_per_cycle=3, num_envs=2, buffer_size=200, device="cpu")
TINY |= dict(steps=160, eval_every=80, eval_episodes=1, final_eval_episodes=3)


def own(name):
    return f"goal_tasks:{name}Goal-v0"


def trained(folder, env, **settings):
    module = script(HER)
    module.train(module.Args(**TINY | settings, env=env, run_dir=str(folder)))
    return Path(folder)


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
    explorer, agent, episodes = explored(env, cycles, **settings)
    for episode in episodes:
        agent.remember(episode)
    return explorer, agent.replay.sample(1500, agent.args, explorer.task, np.random.default_rng(0))


def test_a_wrapper_with_its_own_compute_reward_is_the_one_asked():
    _, batch = replayed(own("Doubled"))
    np.testing.assert_array_equal(batch.reward, 3 * (goal_tasks.near(batch.next_obs / 2, batch.goal / 2) - 1.0))


def test_a_wrappers_action_bounds_are_the_ones_used():
    explorer, batch = replayed(own("RescaledActions"))
    assert explorer.spaces["action_low"] == [3, 3]
    np.testing.assert_allclose(batch.next_obs - batch.obs, 0.2 * batch.action, atol=1e-6)


def test_goals_of_whole_numbers_stay_whole():
    _, batch = replayed(own("Bits"))
    np.testing.assert_array_equal(batch.reward, -1.0 * (batch.next_obs != batch.goal).any(1))


def test_a_crash_ends_the_episode_under_any_goal():
    explorer, agent, episodes = explored(own("Crashes"), cycles=5)
    for episode in episodes:
        agent.remember(episode)
    batch = agent.replay.sample(1500, agent.args, explorer.task, np.random.default_rng(0))
    crashes = {tuple(episode["next_obs"][-1]) for episode in episodes if episode["terminal"][-1]}
    assert crashes and batch.terminal.tolist() == [tuple(obs) in crashes for obs in batch.next_obs]


@pytest.mark.parametrize("name", ["MovesItsGoal", "AtTheThreshold"])
def test_honest_rewards_are_not_refused(name):
    _, _, episodes = explored(own(name), cycles=3)
    assert set(np.concatenate([episode["reward"] for episode in episodes])) == {-1, 0}


def test_the_pens_rewards_are_those_of_single_rows():
    module = script(HER)
    explorer, agent, (episode,) = explored("HandManipulatePenRotate-v1", num_envs=1)
    agent.remember(episode)
    batch = agent.replay.sample(800, agent.args, explorer.task, np.random.default_rng(0))
    task, achieved = explorer.task.unwrapped, batch.next_obs[:, -7:]
    expected = [task.compute_reward(*pair, {}) for pair in zip(achieved, batch.goal, strict=True)]
    assert len(expected) * 0.7 > module.CHECKED_ROWS and batch.reward.tolist() == expected
    assert (task.compute_reward(achieved, batch.goal, {}) != expected).mean() > 0.02


def test_a_task_that_takes_a_batch_is_given_one():
    module, sizes = script(HER), []

    def compute_reward(achieved, goal, info):
        sizes.append(achieved.shape[:-1])
        return (achieved - goal).sum(-1)

    rows = np.random.default_rng(0).normal(size=(2, 2000, 3))
    task = types.SimpleNamespace(compute_reward=compute_reward)
    np.testing.assert_array_equal(module.recompute(task, "compute_reward", *rows), (rows[0] - rows[1]).sum(-1))
    assert sizes == [()] * module.CHECKED_ROWS + [(2000,)]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (own("RewardReadsInfo"), "compute_reward fails .* empty `info`: KeyError: 'effort'"),
        (own("RewardMayReadInfo"), "gave a reward of .* where its compute_reward gives"),
        (own("ShiftedRewards"), "gave a reward of .* outermost wrapper"),
        (own("ScaledGoals"), "gave a reward of 0 where its compute_reward gives -1"),
        (own("EndsAtTheGoal"), "termination flag of 1 where its compute_terminated gives 0"),
        (own("ReadsItsOwnGoal"), "must go by the two goals"),
        (own("ReadsItsOwnPosition"), "gave a reward of .* where its compute_reward gives"),
    ],
)
def test_a_task_whose_rewards_hindsight_cannot_repeat_trains_only_without_it(env, message):
    with pytest.raises(script(HER).UserError, match=message):
        trained("run", env)
    assert not Path("run").exists()
    assert read_json(trained("run", env, goal_strategy="none") / "result.json")["steps"] > 100


def test_a_reward_that_goes_wrong_only_later_stops_the_run(monkeypatch):
    explorer, agent, _ = explored(own("Reach"))
    monkeypatch.setattr(goal_tasks.Reach, "pay", lambda *_: 5.0)
    with pytest.raises(script(HER).UserError, match="gave a reward of 5"):
        explorer.play(agent, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (own("NoComputeReward"), {}, "has no compute_reward"),
        (own("ReturnsNan"), {}, "returned NaN"),
        (own("OldStep"), {}, "does not follow Gymnasium's interface: ValueError: not enough values"),
        (own("Raech"), {}, "Did you mean ReachGoal-v0"),
        ("faulty:Task-v0", {}, r"No module named 'absent_simulator' \(faulty.py, line 1\)"),
        (own("OneInstance"), dict(steps=39), "less than a cycle of 40 steps"),
        (own("Reach"), dict(buffer_size=10**8), "GB of memory .* lower --buffer-size"),
        (own("Reach"), dict(updates_per_cycle=10**6), "GB of memory .*--updates-per-cycle"),
        (own("Reach"), dict(num_envs=10**7, steps=10**9), "GB of memory .*--num-envs"),
        (own("Reach"), dict(hidden_dim=10_000), "GB of memory .*--hidden-dim"),
    ],
)
def test_refusals_come_before_training(env, settings, message, monkeypatch):
    module = script(HER)
    monkeypatch.setattr(module.resource, "getrlimit", lambda _: (8 * 10**9,) * 2)
    Path("faulty.py").write_text("import absent_simulator\n")
    with pytest.raises(module.UserError, match=message):
        trained("run", env, **settings)
    assert not Path("run").exists() and not goal_tasks.OneInstance.in_use


def tensors(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["agent"]


def test_init_takes_the_weights_and_statistics_but_not_the_replay():
    first = tensors(trained("first", own("Reach")))
    second = tensors(trained("second", own("Reach"), init="first", steps=40, seed=1, actor_lr=1e-30))
    assert torch.equal(second["actor.linear1.weight"], first["actor.linear1.weight"])
    assert second["obs_sums"][0].tolist() == [200, 200]
    assert second["replay.count"] == 40 and not second["replay.columns.obs"][40:].any()


def test_the_replay_is_not_copied_to_act(monkeypatch):
    module, sizes = script(HER), []
    evaluate = module.evaluate

    def measured(policy, *rest):
        sizes.append(max(len(x) for x in module.held(policy.agent, torch.Tensor).values() if x.ndim))
        return evaluate(policy, *rest)

    monkeypatch.setattr(module, "evaluate", measured)
    folder = trained("run", own("Reach"))
    result = measured(module.load_policy(folder), module.load_settings(folder)[0], 3)
    assert sizes == [16] * 3 and result["returns"] == read_json(folder / "result.json")["returns"]
    assert len(tensors(folder)["replay.columns.obs"]) == 200
