"""The on-policy scripts: rollouts, advantages, running statistics and controllers."""

import contextlib
import copy
import functools
import math
import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from helpers import (
    ONLINE,
    ROOT,
    differences,
    edited,
    finish,
    launch,
    metrics,
    outcome,
    read_json,
    script,
    small,
    train,
)
from onefile_rl import runs, speed, tasks
from online_tasks import roll_out

PPO = "online/ppo_continuous.py"
SPACES = dict(obs_dim=5, action_low=[-1.0, 0.0], action_high=[1.0, 10.0])


def agent_of(name, **settings):
    module = script(f"online/{name}_continuous.py")
    torch.manual_seed(0)
    return module.Agent(module.Args(hidden_dim=16, **settings), SPACES)


def test_gae_by_hand():
    # Step 1 hits the time limit, step 3 terminates, and the rollout stops at step 4. With γ = 0.5
    # the errors are 1 + 0.5·20 - 10 = 1, 2 + 0.5·80 - 20 = 22, 3 + 0.5·40 - 30 = -7, 4 - 40 = -36
    # and 5 + 0.5·60 - 50 = -15. Each takes γλ = 0.25 of the next advantage in its episode.
    columns = [
        [1, 2, 3, 4, 5],
        [0, 0, 0, 1, 0],
        [0, 1, 0, 1, 0],
        [10, 20, 30, 40, 50],
        [20, 80, 40, 999, 60],
    ]
    reward, terminated, ended, value, next_value = torch.tensor(columns, dtype=torch.float32)[
        ..., None
    ]
    rollout = script(PPO).Rollout(None, None, reward, None, terminated, ended, None)
    advantage = script(PPO).gae(
        script(PPO).Args(discount=0.5, gae_lambda=0.5), rollout, value, next_value
    )
    assert advantage[:, 0].tolist() == [1 + 22 / 4, 22, -7 - 36 / 4, -36, -15]


def collect(rollouts, **settings):
    args = script(PPO).Args(env="toy_tasks:Count-v0", num_envs=3, rollout_steps=23, **settings)
    return roll_out(script(PPO), args, rollouts)


@pytest.mark.parametrize("subprocesses", [False, True])
def test_every_stored_step_is_real_and_every_episode_is_logged_once(subprocesses):
    _, rollout, logged = collect(
        3, normalize_obs=False, normalize_reward=False, subprocesses=subprocesses
    )
    episode, t = rollout.obs.unbind(-1)
    assert torch.equal(rollout.next_obs, torch.stack([episode, t + 1], -1)) and torch.equal(
        rollout.reward, t + 1
    )
    assert torch.equal(rollout.terminated.bool(), t == episode % 7)
    assert torch.equal(rollout.ended.bool(), (t == episode % 7) | (t == 4))
    assert (
        torch.equal(t[1:], (t[:-1] + 1) * (1 - rollout.ended[:-1]))
        and len(episode[0].unique()) == 3
    )
    assert (
        0 < rollout.terminated.sum() < rollout.ended.sum() and rollout.sample.abs().max() > 1
    )  # stored unclipped
    lengths = {
        k + 1: (t.flatten()[k] + 1).item() for k in rollout.ended.flatten().nonzero()[:, 0].tolist()
    }
    assert logged == [
        (step, {"return": n * (n + 1) / 2, "length": n}) for step, n in lengths.items()
    ]


def test_running_statistics_are_those_of_what_was_seen():
    _, raw, _ = collect(1, normalize_obs=False, normalize_reward=False, discount=0.5)
    agent, scaled, _ = collect(1, discount=0.5, normalize_clip=1.5)
    t = raw.obs[..., 1].numpy()
    assert (agent.obs_stats.mean[1], agent.obs_stats.var[1]) == pytest.approx(
        (t.mean(), t.var()), rel=1e-4
    )
    discounted = np.array([1, 2.5, 4.25, 6.125, 8.0625])[t.astype(int)]
    np.testing.assert_allclose(
        scaled.reward, (raw.reward / discounted.std()).clamp(max=1.5), rtol=1e-4
    )
    assert scaled.obs.abs().max() == 1.5


@pytest.mark.parametrize("name", ONLINE)
def test_the_ratio_is_one_before_a_rollouts_first_update(name, monkeypatch):
    ratios = []
    surrogate = script(name).surrogate

    def spy(advantage, ratio, epsilon):
        ratios.append(ratio)
        return surrogate(advantage, ratio, epsilon)

    monkeypatch.setattr(script(name), "surrogate", spy)
    train(name, num_envs=2, lr=0.01, eval_every=0)
    ones = [torch.allclose(ratio, torch.tensor(1.0), atol=1e-5) for ratio in ratios]
    assert ones == ([True] + [False] * 7) * 4


def test_samples_have_the_spread_that_the_log_probability_assumes():
    module = script("online/atrpo_en_continuous.py")
    torch.manual_seed(0)
    args = module.Args(env="toy_tasks:Lopsided-v0", rollout_steps=2000)
    agent = module.Agent(args, tasks.read_spaces(lambda: module.make_env(args.env)))
    agent.log_std.data.fill_(math.log(0.3))
    agent.frozen_noise.fill_(0.4)
    agent.actor[-1].weight.data *= 100
    _, rollout, _ = roll_out(module, args, agent=agent)
    normal = torch.distributions.Normal(agent.actor(rollout.obs).detach(), 0.5)
    assert (rollout.sample - normal.mean).std().item() == pytest.approx(0.5, rel=0.04)
    squashed = (
        normal.log_prob(rollout.sample) - (1 - rollout.sample.double().tanh() ** 2 + 1e-8).log()
    )
    torch.testing.assert_close(
        module.with_advantages(agent, rollout).log_prob, squashed.sum(-1).flatten().float()
    )
    assert agent.to_task(np.array([[0, 50.0]])).tolist() == [[200, -10]]


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.GELU()], ids=str)
def test_acting_in_numpy_is_the_network(activation):
    net, x = (
        nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2, bias=False)),
        torch.randn(5, 3),
    )
    np.testing.assert_allclose(speed.in_numpy(net)(x.numpy()), net(x).detach(), atol=1e-6)


@pytest.mark.parametrize("way", ["descend", "written out", "backward"])
@pytest.mark.parametrize("clip", [0.01, math.inf])
def test_flat_adam_is_adam_with_a_clip(clip, way, monkeypatch):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    twin = copy.deepcopy(net)
    x = torch.randn(5, 3)
    flat = speed.FlatAdam(net.parameters(), 0.1, eps=1e-2)
    plain = torch.optim.Adam(twin.parameters(), 0.1, eps=1e-2)

    def by_backward(optimizer, network):
        optimizer.zero_grad()
        network(x).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), clip)
        optimizer.step()
        return norm

    for _ in range(4):
        with monkeypatch.context() as patch:
            patch.setattr(torch.compiler, "is_compiling", lambda: way == "written out")
            norm = (
                by_backward(flat, net)
                if way == "backward"
                else flat.descend(net(x).square().sum(), clip)
            )
        torch.testing.assert_close(norm, by_backward(plain, twin), atol=0, rtol=1e-4)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_a_copy_of_the_agent_has_statistics_of_its_own_that_follow_its_tensor():
    agent = agent_of("ppo")
    twin = runs.cpu_copy(agent)
    agent.obs_stats.add(np.full((100, 5), 3.0))
    assert twin.obs_stats.mean.tolist() == [0] * 5
    twin.load_state_dict(agent.state_dict())
    assert twin.obs_stats.mean == pytest.approx([3] * 5)


def with_spread(spread, temperature):
    """Two advantages whose weights, of mean 1, have this standard deviation."""
    return temperature * torch.tensor([1 + spread / math.sqrt(2), 1 - spread / math.sqrt(2)]).log()


@pytest.mark.parametrize(
    ("name", "start", "band", "limits"),
    [
        ("awcpo", 0.1, (0.25, 0.75), (0.01, 10)),
        ("awcpo_entropy", 0.2, (0.15, 0.45), (0.05, 5)),
        ("rpo", 0.2, (0.3, 0.7), (0.05, 5)),
    ],
)
def test_temperature(name, start, band, limits):
    agent, (low, high), (least, most) = agent_of(name), band, limits
    assert agent.temperature.item() == pytest.approx(start)
    cases = [
        (1, low - 0.005, 0.95),
        (1, low + 0.005, 1),
        (1, high - 0.005, 1),
        (1, high + 0.005, 1.05),
    ]
    cases += [
        (least * 1.06, 0, least * 1.06 * 0.95),
        (least * 1.04, 0, least),
        (most * 0.94, 1, most * 0.94 * 1.05),
    ]
    for before, spread, after in [*cases, (most * 0.96, 1, most)]:
        agent.temperature.fill_(before)
        w, _ = agent.weigh(with_spread(spread, before))
        assert (w.std().item(), agent.temperature.item()) == pytest.approx(
            (spread, after), abs=1e-5
        )
    agent.temperature.fill_(least)
    assert agent.weigh(torch.tensor([1e3, 0]))[0].tolist() == [2, 0]  # no overflow


# (script, controller, its tensor, starting value, [(before, what it sees, after)]).
# H* is -1 for two actions.
KL_CASES = [(1, 0.0151, 2), (1, 0.0149, 1), (1, 0.0067, 1), (1, 0.0066, 0.5)]
KL_CASES += [(49, 1, 98), (51, 1, 100), (2.2e-4, 0, 1.1e-4), (1.8e-4, 0, 1e-4)]
ALPHA_FLOOR = [(0.0012, 9, 0.00108), (0.0011, 9, 0.001)]
CONTROLLERS = [
    ("rpo", "steer_kl_coef", "kl_coef", 0.5, KL_CASES),
    ("atrpo_en", "steer_kl_coef", "kl_coef", 0.5, KL_CASES),
    (
        "awcpo_entropy",
        "steer_alpha",
        "alpha",
        0.01,
        [(0.05, -1.21, 0.055), (0.05, -1.19, 0.05), (0.05, -0.81, 0.05), (0.05, -0.79, 0.045)],
    ),
    (
        "awcpo_entropy",
        "steer_alpha",
        "alpha",
        0.01,
        [(0.09, -9, 0.099), (0.095, -9, 0.1), *ALPHA_FLOOR],
    ),
    (
        "atrpo_en",
        "steer_alpha",
        "alpha",
        0,
        [(0.5, -1.11, 0.55), (0.5, -1.09, 0.5), (0.5, -0.91, 0.5), (0.5, -0.89, 0.45)],
    ),
    (
        "atrpo_en",
        "steer_alpha",
        "alpha",
        0,
        [(0.9, -9, 0.99), (0.95, -9, 1), (0, -9, 0), (0, 9, 0.001), *ALPHA_FLOOR],
    ),
    (
        "atrpo_en",
        "steer_noise",
        "noise",
        0.1,
        [(0.2, 0.951, 0.21), (0.2, 0.949, 0.2), (0.2, 0.801, 0.2), (0.2, 0.799, 0.19)],
    ),
    (
        "atrpo_en",
        "steer_noise",
        "noise",
        0.1,
        [(0.47, 1, 0.4935), (0.48, 1, 0.5), (0.011, 0, 0.01045), (0.0105, 0, 0.01)],
    ),
]


@pytest.mark.parametrize(("name", "controller", "tensor", "start", "cases"), CONTROLLERS)
def test_controllers_on_both_sides_of_each_threshold_and_limit(
    name, controller, tensor, start, cases
):
    agent = agent_of(name)
    assert getattr(agent, tensor).item() == pytest.approx(start)
    for before, seen, after in cases:
        getattr(agent, tensor).fill_(before)
        (logged,) = getattr(agent, controller)(torch.tensor(float(seen))).values()
        assert logged.item() == getattr(agent, tensor).item() == pytest.approx(after), (
            before,
            seen,
        )


def batch_for(agent, log_ratio=0.0, advantage=None):
    advantage = torch.randn(8) if advantage is None else advantage
    s, sample, zero = torch.randn(len(advantage), 5), torch.randn(len(advantage), 2), 0 * advantage
    log_prob = agent.log_prob_and_entropy(s, sample)[0].detach()
    return script(PPO).Batch(s, sample, log_prob - log_ratio, zero, advantage, zero)


@pytest.mark.parametrize("log_ratio", [0, 0.09, 0.1, 0.15, 1])
def test_atrpo_clip_range_and_running_entropy(log_ratio):
    agent = agent_of("atrpo_en")
    logs, kl = agent.update(batch_for(agent, log_ratio)), math.expm1(log_ratio) - log_ratio
    assert logs["clip_coef"].item() == pytest.approx(
        max(0.2 * (1 + math.tanh(kl / 0.01 - 1)), 0.1), abs=1e-5
    )
    assert agent.mean_entropy.item() == pytest.approx(0.01 * logs["entropy"].item())


@pytest.mark.parametrize(
    ("name", "clipped"), [("awcpo", False), ("awcpo_entropy", True), ("rpo", True)]
)
def test_which_advantages_are_clipped(name, clipped):
    agent, raw = agent_of(name, temperature=5.0), torch.eye(200)[0]
    a = (raw - raw.mean()) / raw.std()  # the first is 14
    w = 200 * ((a.clamp(max=10) if clipped else a) / 5).softmax(0)
    expected = -(w * (a.clamp(max=10) if name == "awcpo_entropy" else a)).mean()
    assert agent.update(batch_for(agent, advantage=raw))["policy_loss"].item() == pytest.approx(
        expected.item(), rel=1e-4
    )


@pytest.mark.parametrize("name", ["ppo", "awcpo", "awcpo_entropy", "rpo", "atrpo_en"])
def test_the_clip_fraction_counts_both_sides(name):
    agent = agent_of(name)
    ratio = torch.tensor(
        [0.5, 0.79, 0.81, 0.95, 1, 1.19, 1.21, 1.39]
    )  # a KL that takes ATRPO-EN's ε to 0.4
    logs = agent.update(batch_for(agent, ratio.log()))
    assert logs["clip_fraction"].item() == (1 / 8 if name == "atrpo_en" else 4 / 8)


@pytest.mark.parametrize(
    ("value", "explained"), [([0, 2, 4], 1), ([9, 9, 9], 0), ([0, 1, 2], 0.75), ([4, 2, 0], -3)]
)
def test_explained_variance(value, explained):
    batch = script(PPO).Batch(
        None, None, None, torch.tensor(value), None, torch.tensor([0.0, 2, 4])
    )
    assert script(PPO).explained_variance(batch).item() == pytest.approx(explained)


def test_the_diagnostics_are_logged():
    rows = metrics(train(PPO, steps=64))
    (row,) = [row for row in rows if "train/policy_loss" in row]
    assert (
        row["train/grad_norm"] > 0
        and 0 <= row["train/clip_fraction"] <= 1
        and row["train/explained_variance"] < 1
    )


def test_bfloat16_is_for_hidden_layers_and_the_ratio_still_starts_at_one():
    agent = agent_of("ppo", precision="bfloat16", compile=False)
    agent.actor[-1].weight.data *= 100
    agent.log_std.data.fill_(-3)  # so that the mean's rounding would show in ρ
    obs = torch.randn(64, 1, 5)
    sample = agent.actor(obs).detach() + 0.05 * torch.randn(64, 1, 2)
    zero = torch.zeros(64, 1)
    batch = script(PPO).with_advantages(
        agent, script(PPO).Rollout(obs, sample, torch.randn(64, 1), obs, zero, zero, None)
    )
    dtypes = []
    for layer in (agent.actor[0], agent.actor[-1], agent.value[0], agent.value[-1]):
        layer.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    logs = speed.accelerate(lambda: agent.update(batch), agent, agent.args, updates=1)()
    assert dtypes == [torch.bfloat16, torch.float32] * 2
    assert logs["approx_kl"] < 1e-6 and {x.dtype for x in logs.values()} == {torch.float32}


def test_the_value_loss_without_its_clip_is_the_plain_square():
    agent = agent_of("ppo", clip_vloss=False)
    batch = batch_for(agent)._replace(value=torch.full((8,), 9.0))
    torch.testing.assert_close(
        agent.value_loss(batch), 0.5 * agent.value(batch.obs).square().mean()
    )


def test_the_rate_anneals_and_steps_round_down():
    folder = train(PPO, steps=300)
    assert read_json(folder / "result.json")["steps"] == 256
    assert torch.load(folder / "checkpoint.pt")["agent"]["lr"].item() == pytest.approx(
        3e-4 * (1 - 192 / 300)
    )


def test_a_saved_policy_has_its_statistics_and_keeps_them_frozen():
    folder = train(PPO)
    policy, state, obs = (
        script(PPO).load_policy(folder),
        torch.load(folder / "checkpoint.pt")["agent"],
        np.ones((1, 3)),
    )
    count, mean, var = state["obs_stats.moments"]
    x = ((1 - mean) / var.sqrt()).float()
    for k in (0, 2, 4):
        x = state[f"actor.{k}.weight"] @ (x.tanh() if k else x) + state[f"actor.{k}.bias"]
    assert count[0].item() == pytest.approx(512, abs=0.01)  # evaluation added nothing
    assert [policy(obs).item() for _ in range(3)] == pytest.approx([x.item()] * 3, abs=1e-6)


@pytest.mark.parametrize("env", ["FetchReach-v4", "toy_tasks:Matrix-v0"])
def test_dict_and_matrix_spaces(env):
    result = read_json(train(PPO, env=env, steps=64) / "result.json")
    assert math.isfinite(result["return_mean"]) and (
        result["success_rate"] is not None
    ) == env.startswith("Fetch")


def test_a_copy_with_its_own_network_and_optimiser_resumes_on_the_fast_path(monkeypatch, capsys):
    update = "        value_loss = self.value_loss(batch)\n"
    own = "        self.model = nn.Linear(obs_dim, 1)\n"
    own += "        self.mine = speed.FlatAdam(self.model.parameters(), 0.1)\n"
    step = "        self.mine.descend(self.model(batch.obs).square().mean())\n"
    normalize = "\n    def normalize("
    path = edited(Path(), (normalize, own + normalize), (update, update + step), name=PPO)
    unbroken = outcome(train(path, "unbroken"))
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    train(path, stop_after=3)
    assert differences(outcome(train(path)), unbroken) == []
    assert any("mine" in name for name in unbroken) and "eagerly" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Hopper-v5", dict(num_envs=2)),
        ("HalfCheetah-v5", {}),  # still in its first episode
        ("toy_tasks:Steer-v0", dict(num_envs=2, subprocesses=True)),  # with noise at each step
    ],
)
def test_a_resumed_run_carries_its_episodes_on(env, settings):
    settings = settings | dict(env=env, steps=384, eval_every=0)
    for stop_after in (1, 1, None):
        train(PPO, stop_after=stop_after, **settings)
    assert differences(outcome(Path("run")), outcome(train(PPO, "unbroken", **settings))) == []


def test_a_checkpoint_without_its_episodes_begins_new_ones():
    path = train(PPO, stop_after=2) / "checkpoint.pt"
    saved = torch.load(path)
    saved["changed"] = [name for name in saved["changed"] if "episodes" not in name]
    torch.save(saved, path)
    ends = [row["step"] for row in metrics(train(PPO, resume=True)) if "episode/return" in row]
    assert ends == [128 + 200]


def signal_everyone(number, module):
    """In mid-rollout: to the workers too, as from Ctrl-C or Slurm, unless it is a kill."""
    play_rollout = module.play_rollout

    def signalled(agent, envs):
        workers = [worker.process.pid for worker in envs.copies]
        Path("workers").write_text(" ".join(map(str, workers)))
        for pid in (
            [*workers * (number != signal.SIGKILL), os.getpid()]
            if envs.progress.steps == 128
            else []
        ):
            os.kill(pid, number)
        return play_rollout(agent, envs)

    module.play_rollout = signalled


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 75), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_subprocesses_change_nothing_and_end_with_the_run(number, code):
    settings = small(script(PPO), num_envs=2, subprocesses=True, run_dir="run")
    assert (
        finish(launch(ROOT / PPO, settings, functools.partial(signal_everyone, number)))[0] == code
    )
    patience = iter(range(1, 300))
    for pid in map(int, Path("workers").read_text().split()):
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert next(patience, None), "a worker outlived its run"
                time.sleep(0.1)
    resumed = outcome(train(PPO, num_envs=2, subprocesses=True))
    assert differences(resumed, outcome(train(PPO, "unbroken", num_envs=2))) == []


def test_a_worker_that_dies_ends_the_run():
    def make():
        return tasks.make_env("Pendulum-v1")

    with tasks.Collector(make, tasks.read_spaces(make), 0, 3, True, seed_once=True) as envs:
        envs.observe()
        envs.copies[1].process.kill()
        envs.copies[1].process.join()
        with pytest.raises(runs.UserError, match="a process running the task died"):
            envs.step(np.zeros((3, 1)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (PPO, dict(env="HalfCheeta-v5"), "Did you mean HalfCheetah-v5"),
        (PPO, dict(env="CartPole-v1"), "has discrete actions"),
        (PPO, dict(num_minibatches=5), "--num-minibatches 5 does not divide a rollout of 64 steps"),
        (PPO, dict(num_minibatches=64), "minibatches of 2 or more"),
        (PPO, dict(batch_size=48), "--batch-size 48 does not divide"),
        (PPO, dict(steps=100, num_envs=2), "--steps 100 is less than a rollout of 128"),
        (PPO, dict(env="toy_tasks:NanObs-v0"), "returned NaN or infinity in an observation"),
        (
            PPO,
            dict(env="toy_tasks:NanReward-v0", subprocesses=True),
            "returned NaN or infinity in a reward",
        ),
        ("online/atrpo_en_continuous.py", dict(env="toy_tasks:Unbounded-v0"), "unbounded actions"),
    ],
)
def test_mistakes(name, settings, message):
    with pytest.raises(runs.UserError) as refusal:
        train(name, **settings)
    assert message in str(refusal.value)
