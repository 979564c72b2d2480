"""The online phase of the fine-tuning scripts, and RLPD."""

import contextlib
import copy
import itertools
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import toy_tasks
from _scripts.fake_data import transitions, write_hdf5
from _scripts.shipped import ROOT, load_script
from check import differences, outcome
from helpers import edited, metrics, read_json, script

IQL, CAL_QL, FQL, RLPD = (f"offline/{name}.py" for name in ("iql_finetune", "cal_ql_finetune", "fql_finetune", "rlpd"))
ALL = [IQL, CAL_QL, FQL, RLPD]
PARENTS = {IQL: "offline/iql.py", CAL_QL: "offline/cql.py", FQL: "offline/fql.py"}
SMALL = dict(env="toy_tasks:Steer-v0", hidden_dim=8, batch_size=8, actor_layers=1, critic_layers=1, device="cpu")
SMALL |= dict(eval_every=0, eval_episodes=1, final_eval_episodes=2, eval_workers=1, log_every=1)
SMALL |= dict(offline_steps=6, warmup_steps=6, steps=30, utd=2, num_critics=3, calibrate=True, flow_steps=2)


class Solitary(toy_tasks.Steer):
    """A simulator of which only one can be open."""

    open = False

    def __init__(self):
        super().__init__()
        assert not Solitary.open
        Solitary.open = True

    def close(self):
        Solitary.open = False


class Unrepeatable(toy_tasks.Count):
    """No seed gives the same episode twice."""

    episodes = itertools.count(6, 7)  # which all run to the time limit

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = next(self.episodes), 0
        return np.float32([self.episode, 0]), {}


class GlobalNoise(toy_tasks.Steer):
    def step(self, action):
        obs, *rest = super().step(action)
        return obs + np.random.normal(), *rest


for task, limit in ((Solitary, 10), (Unrepeatable, 5), (GlobalNoise, 10)):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=limit, disable_env_checker=True)


def train(name, folder, module=None, **chosen):
    """A tiny run. Its dataset is made up once for each test."""
    module = module or script(name)
    chosen = {key: value for key, value in SMALL.items() if hasattr(module.Args, key)} | chosen
    if "dataset" not in chosen and not Path("data.hdf5").exists():
        with module.make_env(chosen["env"]) as env:
            write_hdf5(Path("data.hdf5"), transitions(env))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "SCRIPT", b"")  # nothing to parse for the hash
        module.train(module.Args(**{"dataset": "data.hdf5", "run_dir": folder} | chosen))
    return Path(folder)


def new_rows(folder):
    saved = torch.load(folder / "checkpoint.pt")["agent"]
    return {name.rpartition(".")[2]: x for name, x in saved.items() if name.startswith("(buffer).new.")}


def logged(folder, key, after=0):
    return [(row["step"], row[key]) for row in metrics(folder) if key in row and row["step"] > after]


# ---- The two parts ----


@pytest.mark.parametrize("name", PARENTS)
def test_the_offline_part_is_the_parent_and_pretrained_takes_its_place(name, capsys):
    parent = train(PARENTS[name], "parent", steps=6, reward_scale=2.0)
    offline = train(name, "offline", steps=6, reward_scale=2.0)
    assert differences(outcome(offline), outcome(parent)) == ["metrics.jsonl"]  # whose last row has more keys
    assert metrics(offline)[:-1] == metrics(parent)[:-1]
    at_switch = read_json(parent / "result.json")["return_mean"]
    assert read_json(offline / "result.json")["offline_return_mean"] == at_switch

    whole = train(name, "whole", steps=20, reward_scale=2.0)
    result = read_json(whole / "result.json")
    assert (result["offline_steps"], result["offline_return_mean"], result["pretrained"]) == (6, at_switch, None)
    assert result["return_mean"] != at_switch and result["regret"] is None
    for source in (parent, offline):
        run = train(name, f"after-{source}", steps=20, reward_scale=2.0, offline_steps=None, pretrained=str(source))
        assert differences(outcome(run), outcome(whole)) == ["metrics.jsonl"]
        assert logged(run, "train/critic_loss") == logged(whole, "train/critic_loss", after=6)
        assert read_json(run / "result.json")["pretrained"] == str(source.absolute())
    assert "warning" not in capsys.readouterr().out


def test_a_parent_serves_other_seeds_and_online_settings_and_nothing_else():
    train("offline/iql.py", "parent", steps=6)
    runs = [train(IQL, f"seed{k}", pretrained="parent", steps=9, seed=k, dataset_share=0.5) for k in (1, 2)]
    assert not torch.equal(*(new_rows(run)["action"] for run in runs))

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
        (dict(pretrained="nowhere"), "cannot read nowhere"),
    ]:
        with pytest.raises(script(IQL).UserError, match=message):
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
    with pytest.raises(script(name).UserError, match=message):
        train(name, "refused", **chosen)
    assert not Path("refused").exists()


def test_the_actors_rate_climbs_back_online():
    saved = torch.load(train(IQL, "run", steps=11) / "checkpoint.pt")["agent"]
    assert saved["actor_lr"].item() == pytest.approx(3e-4 * 0.5 * (1 + math.cos(math.pi * 10 / 6)))


def test_the_pages_steps_give_tc_iql_an_online_phase():
    def side(diff, other):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)

    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)
    section = re.search(r"# ---- The online phase ----.*?def play_episode", (ROOT / IQL).read_text(), re.DOTALL)
    changes = [(side(diff, "+"), side(diff, "-")) for diff in diffs]
    module = load_script(edited(Path(), *changes, ("def play_episode", section[0])))
    whole = train(None, "whole", module)
    train("offline/tc_iql_adroit.py", "parent", steps=6)
    assert differences(outcome(train(None, "after", module, pretrained="parent")), outcome(whole)) == ["metrics.jsonl"]
    assert [step for step, _ in logged(whole, "episode/return")] == [16, 26]


# ---- The buffer ----


def replay_of(module, rows, capacity):
    """Every number in the dataset's row k is -1 - k."""
    marks = -1.0 - torch.arange(rows)
    vectors = marks[:, None].repeat(1, 2)
    batch = module.Batch(*(vectors if name.endswith(("obs", "action")) else marks for name in module.Batch._fields))
    spaces = dict(obs_dim=2, action_low=[0, -30], action_high=[400, -10])
    replay = module.Replay(module.Dataset(batch, None, None, spaces, {}), capacity)
    replay.make_room()
    return replay


def marks_of(batch):
    table = torch.column_stack(list(batch))
    assert (table == table[:, :1]).all()  # no row is a blend of two
    return table[:, 0]


@settings(max_examples=40)
@given(st.sampled_from(ALL), st.integers(1, 6), st.integers(1, 8), st.integers(1, 25), st.integers(0, 8))
def test_the_ring_keeps_the_newest_rows_and_the_dataset_all_of_its_own(name, rows, capacity, added, eighths):
    module = script(name)
    replay = replay_of(module, rows, capacity)
    places = [column.data_ptr() for column in replay.new.values()]
    for k in range(1, added + 1):
        replay.add(**dict.fromkeys(module.Batch._fields, k))
    assert [column.data_ptr() for column in replay.new.values()] == places
    old = set(range(-rows, 0))
    new = set(range(1, added + 1)[-capacity:])

    torch.manual_seed(0)
    values, counts = marks_of(replay.sample(8000, None)).unique(return_counts=True)
    assert set(values.tolist()) == old | new
    assert counts.tolist() == pytest.approx([8000 / len(values)] * len(values), rel=0.2)
    mixed = marks_of(replay.sample(8000, eighths / 8))
    assert (mixed < 0).sum() == 1000 * eighths
    assert set(mixed[mixed >= 0].tolist()) == (new if eighths < 8 else set())


class Scripted(gym.Env):
    """Shows (episode, step). Each episode is a list of rewards, and whether it ends in a true end."""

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


EPISODES = st.lists(
    st.tuples(st.lists(st.integers(-3, 3), min_size=1, max_size=6), st.booleans()), min_size=1, max_size=5
)


@settings(max_examples=100)
@given(st.sampled_from([*ALL, CAL_QL]), EPISODES, st.integers(1, 30), st.integers(0, 5), st.booleans())
def test_new_rows_follow_their_episodes(name, episodes, capacity, unplayed, sparse):
    module = script(name)
    args = types.SimpleNamespace(seed=0, discount=0.5, sparse_reward=sparse)
    replay = replay_of(module, 2, capacity)
    collector = module.Collector(torch.nn.Linear(1, 1), replay, args, lambda r: 10 * r - 5)
    collector.env = Scripted(episodes)
    log = []
    run = types.SimpleNamespace(step=0, logger=types.SimpleNamespace(log=lambda *row: log.append(row)))

    steps = max(1, sum(len(rewards) for rewards, _ in episodes) - unplayed)
    expected, finished = [], []
    for e, (rewards, ends) in enumerate(episodes):
        played = min(len(rewards), steps - len(expected))
        changed = [10 * r - 5 for r in rewards]
        for t in range(played):
            row = dict(obs=[e, t], next_obs=[e, t + 1], action=[e / 8, t / 8], reward=changed[t])
            row["terminal"] = ends and t == len(rewards) - 1
            row["next_action"] = [e / 8, min(t + 1, played - 1) / 8]
            for_ever = changed[-1:] * 60 if sparse and not ends else []
            total = sum(r * 0.5**k for k, r in enumerate(changed[t:] + for_ever))
            row["mc_return"] = total if played == len(rewards) else -math.inf
            expected.append(row)
        if played == len(rewards):
            finished.append((len(expected), "episode", {"return": sum(rewards), "length": played, "success": ends}))

    for run.step in range(steps):
        collector.step(lambda s: s / 8, run)
    for k in range(steps)[-capacity:]:
        for field, column in replay.new.items():
            np.testing.assert_allclose(column[k % capacity], expected[k][field], atol=1e-4, err_msg=field)
    actions = np.array([row["action"] for row in expected])
    np.testing.assert_allclose(collector.env.actions, actions * (200, 10) + np.array([200, -20]))
    assert log == finished
    assert replay.progress.judged == len(finished)
    assert replay.progress.failed == sum(not episode["success"] for *_, episode in finished)


@pytest.mark.parametrize("name", ALL)
def test_a_row_that_is_played_equals_the_same_row_in_the_dataset(name):
    """The task pays the step's number, as this dataset does. Its returns are 1 and 15."""
    t = np.float32([0, 0, 1, 2, 3, 4])
    arrays = dict(observations=np.c_[t, t], next_observations=np.c_[t, t] + 1, actions=0.01 * t[:, None], rewards=t + 1)
    write_hdf5(Path("data.hdf5"), arrays | dict(terminals=[1, 0, 0, 0, 0, 1], timeouts=[0] * 6))
    span = dict(return_span=28.0) if hasattr(script(name).Args, "return_span") else {}
    run = train(name, "run", env="toy_tasks:Count-v0", steps=16, reward_scale=3.0, reward_shift=-1.0, **span)
    rows = new_rows(run)
    assert torch.equal(rows["reward"], (6 if span else 3) * rows["next_obs"][:, 1] - 1)
    assert 0.1 < rows["action"].abs().max() <= 1  # the task's bounds are ±0.1
    assert len(rows["obs"]) == (16 if name == RLPD else 10)
    saved = torch.load(run / "checkpoint.pt")
    assert not [key for key in [*saved["agent"], *saved["python"]] if "transitions" in key or ".data." in key]


def test_new_rows_take_the_reward_and_terminal_that_a_benchmark_would_have_stored():
    class Stored(Scripted):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info | {"dataset_reward": 7.0, "dataset_terminal": False}

    for name in ALL:
        replay = replay_of(script(name), 2, 1)
        collector = script(name).Collector(torch.nn.Linear(1, 1), replay, script(name).Args(), lambda r: r - 1)
        collector.env = Stored([([1], True)])
        collector.step(torch.tanh, types.SimpleNamespace(step=0, logger=types.SimpleNamespace(log=lambda *_: None)))
        assert (replay.new["reward"], replay.new["terminal"], replay.progress.total) == (6, 0, 1)


def test_the_bound_stays_on_online_only_when_asked():
    for keep in (False, True):
        run = train(CAL_QL, f"run-{keep}", steps=12, reward_shift=5.0, calibrate_online=keep)
        shares = [share for _, share in logged(run, "train/calibrated_share")]
        assert all(shares[:6]) and [share > 0 for share in shares[6:]] == [keep] * 6


@pytest.mark.parametrize("name", [IQL, RLPD])
def test_regret_is_the_share_of_episodes_that_fail(name, monkeypatch):
    def step(env, action, step=toy_tasks.Count.step):
        obs, reward, terminated, truncated, _ = step(env, action)
        return obs, reward, terminated, truncated, {"success": terminated}

    monkeypatch.setattr(toy_tasks.Count, "step", step)
    run = train(name, "run", env="toy_tasks:Count-v0", steps=50)
    successes = [success for _, success in logged(run, "episode/success")]
    assert 0 < read_json(run / "result.json")["regret"] == pytest.approx(1 - np.mean(successes))
    assert any(successes)


def test_growing_and_wrapping_never_compile_again():
    module = script(IQL)
    replay = replay_of(module, 1, 3)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    sample = torch.compile(lambda: replay.sample(200, None), backend=backend, fullgraph=True, dynamic=False)
    for k in range(1, 8):
        replay.add(**dict.fromkeys(module.Batch._fields, k))
        assert set(marks_of(sample()).tolist()) == {-1, *range(1, k + 1)[-3:]}
    assert len(graphs) == 1


# ---- Stopping and going on ----


def train_until_killed(name, chosen, moment, count):
    """In a forked process, which dies at the `count`th call of something."""
    module = script(name)
    module.CHECKPOINT_SECONDS = math.inf
    advance = module.Run.advance

    def advance_and_save(run, *arguments):
        advance(run, *arguments)
        if run.step % 4 == 0:
            run.save()

    module.Run.advance = advance_and_save
    owner, attribute = {
        "update": (module.Agent, "update"),
        "evaluation": (module, "evaluate"),
        "row": (module.Replay, "add"),
        "log": (module.Logger, "log"),
        "checkpoint": (module, "write"),
    }[moment]
    original = getattr(owner, attribute)
    calls = itertools.count(1)

    def call_and_die(*arguments, **named):
        result = original(*arguments, **named)
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, attribute, call_and_die)
    train(name, "killed", **chosen)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [(IQL, dict(dropout=0.1)), (CAL_QL, dict(calibrate_online=True, buffer_size=13)), (FQL, {}), (RLPD, {})],
)
def test_killed_again_and_again_equals_uninterrupted(name, chosen):
    chosen = chosen | dict(steps=44, eval_every=15)
    expected = outcome(train(name, "whole", **chosen))
    rng = random.Random(name)
    # In the offline part, at the switch, straight after it, and then anywhere
    kills = [("update", 5), ("evaluation", 1), ("row", 1)]
    kills += [(rng.choice(["update", "row", "log", "checkpoint"]), rng.randint(3, 6)) for _ in range(4)]
    for kill in kills:
        process = multiprocessing.get_context("fork").Process(target=train_until_killed, args=(name, chosen, *kill))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert 6 < torch.load("killed/checkpoint.pt")["step"] < 44
    assert differences(outcome(train(name, "killed", **chosen)), expected) == []


def test_a_finished_run_can_be_lengthened():
    train(FQL, "run", steps=13, offline_steps=None)
    longer = train(FQL, "run", steps=22, offline_steps=None, resume=True)
    assert differences(outcome(longer), outcome(train(FQL, "whole", steps=22))) == []


@pytest.mark.parametrize("env", ["Solitary-v0", "GlobalNoise-v0", "maze2d-umaze-v1", "pen"])
def test_evaluating_within_an_episode_changes_nothing(env, monkeypatch):
    def evaluate(policy, args, episodes):
        with contextlib.closing(script(IQL).make_env(args.env)) as other:
            other.reset(seed=1)
        return dict(return_mean=0.0, returns=[0.0], score=None, success_rate=None)

    monkeypatch.setattr(script(IQL), "evaluate", evaluate)
    runs = [train(IQL, f"run{every}", env=env, steps=14, eval_every=every) for every in (0, 11)]
    assert differences(*map(outcome, runs)) == ["metrics.jsonl"]


def test_a_task_that_does_not_repeat_starts_a_new_episode_and_keeps_its_rows(capsys):
    run = train(IQL, "run", env="Unrepeatable-v0", steps=16, eval_every=9)
    rows = new_rows(run)
    assert rows["obs"][:, 1].tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1]
    assert torch.equal(rows["next_obs"], rows["obs"] + torch.tensor([0, 1]))
    assert torch.equal(rows["next_action"][2], rows["action"][2]) and not rows["terminal"].any()
    assert logged(run, "episode/return") == [(14, 15)]
    assert "did not repeat" in capsys.readouterr().out


# ---- RLPD ----


@pytest.mark.parametrize(("targets", "entropy"), [(2, True), (1, False)])
def test_rlpd_matches_its_equations(targets, entropy):
    module = script(RLPD)
    torch.manual_seed(0)
    args = module.Args(
        hidden_dim=16, num_targets=targets, backup_entropy=entropy, polyak=0.1, actor_lr=1e-2, critic_lr=3e-3
    )
    s, s2 = torch.randn(2, 32, 5).double()
    a, r, d = torch.rand(32, 3).double(), torch.randn(32).double(), (torch.rand(32) < 0.3).double()
    batch = module.Batch(*(column.float() for column in (s, a, r, s2, d)))
    agent = module.Agent(args, batch)
    for weight in agent.parameters():  # so that no two critics, norms or targets are alike
        weight.data.add_(0.1 * torch.randn_like(weight))
    actor, critic, target = (copy.deepcopy(net).double() for net in (agent.actor, agent.critic, agent.critic_target))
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
        lowest = torch.stack([q(target, i, s2, a2) for i in torch.rand(10).argsort()[:targets]]).amin(0)
        y = (r + 0.99 * (1 - d) * (lowest - entropy * alpha * log_pi2)).detach()
        losses = {"critic_loss": step(critic_adam, sum(F.mse_loss(q(critic, i, s, a), y) for i in range(10)) / 10)}
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.copy_(0.9 * slow + 0.1 * fast.detach())
        if actor_steps:
            pi, log_pi = sample(s)
            mean_q = sum(q(critic, i, s, pi) for i in range(10)) / 10
            losses["actor_loss"] = step(actor_adam, (alpha * log_pi - mean_q).mean())
            losses["alpha_loss"] = step(alpha_adam, log_alpha.exp() * (3 / 2 - log_pi.mean().item()))
        assert {key: found[key].item() for key in losses} == pytest.approx(losses, rel=2e-5, abs=2e-5)
    for ours, theirs in ((agent.actor, actor), (agent.critic, critic), (agent.critic_target, target)):
        torch.testing.assert_close(ours.state_dict(), theirs.float().state_dict(), atol=2e-5, rtol=2e-5)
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
    assert (result["offline_steps"], result["offline_score"], result["pretrained"]) == (0, None, None)
