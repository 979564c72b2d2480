"""The maths of the IQL and TD3+BC families that the reference numbers do not reach: caps, clamps,
dropout, noise, schedules, and the methods that have no reference."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

from helpers import ROOT, differences, metrics, outcome, read_json, script, train
from onefile_rl import speed, tasks

TASK = "toy_tasks:Steer-v0"


def offline(name):
    return script(f"offline/{name}.py")


def narrow(name, rows=64, **settings):
    """A module, a narrow agent and made-up transitions."""
    module = offline(name)
    torch.manual_seed(0)
    columns = dict(obs=3 * torch.randn(rows, 5) + 1, next_obs=3 * torch.randn(rows, 5))
    columns["action"], columns["next_action"] = torch.rand(2, rows, 4) * 2 - 1
    columns |= dict(reward=torch.randn(rows), terminal=(torch.rand(rows) < 0.2).float())
    batch = module.Batch(*[columns[name] for name in module.Batch._fields])
    return module, module.Agent(module.Args(hidden_dim=16, **settings), batch), batch


def run(name, folder, env=TASK, **settings):
    return train(f"offline/{name}.py", folder, env=env, **settings)


def test_tc_iql_with_its_terms_off_is_its_parent():
    _, parent, batch = narrow("custom_adroit")
    expected = [parent.update(batch) for _ in range(5)]
    _, agent, batch = narrow("tc_iql_adroit", delta_coef=0.0, q_coef=0.0)
    for row in expected:
        got = agent.update(batch)
        assert all(torch.equal(got[key], value) for key, value in row.items())
    assert all(map(torch.equal, agent.parameters(), parent.parameters()))


def test_tc_iql_only_adds_lines_to_its_parent():
    parent, child = (
        iter((ROOT / f"offline/{name}.py").read_text().partition("\nimport ")[2].splitlines())
        for name in ("custom_adroit", "tc_iql_adroit")
    )
    assert [line for line in parent if line not in child] == []


def test_tc_iql_draws_three_dropout_masks_and_evaluates_without():
    _, agent, batch = narrow("tc_iql_adroit")
    outputs = []
    agent.actor.net.register_forward_hook(
        lambda net, inputs, output: outputs.append((inputs[0], output))
    )
    agent.update(batch)
    assert [torch.equal(s, batch.obs) for s, _ in outputs] == [True, True, False]
    assert not torch.equal(outputs[0][1], outputs[1][1])
    assert torch.equal(agent.eval().act(batch.obs), agent.act(batch.obs))


def test_weights_are_capped_and_spreads_are_floored():
    module, agent, batch = narrow("tc_iql_adroit")
    assert agent.weight(torch.tensor([1.5, 1.6, 1e3])).tolist() == pytest.approx(
        [math.exp(4.5), 100, 100]
    )
    action = batch.action * torch.tensor([1, 0, 0, 0])
    agent = module.Agent(agent.args, batch._replace(action=action, next_action=-action))
    assert agent.action_std.tolist() == pytest.approx([action[:, 0].std().item(), 0.1, 0.1, 0.1])
    assert agent.delta_std.tolist() == pytest.approx(
        [2 * action[:, 0].std().item(), 0.05, 0.05, 0.05]
    )


def test_log_std_is_clamped_on_both_sides():
    _, agent, batch = narrow("custom_adroit", dropout=0.0)
    agent.actor.log_std.data = torch.tensor([-21, -3, 1.9, 2.1])
    normal = torch.distributions.Normal(
        agent.actor(batch.obs), torch.tensor([-20, -3, 1.9, 2]).exp()
    )
    torch.testing.assert_close(
        agent.actor.log_prob(batch.obs, batch.action), normal.log_prob(batch.action).sum(-1)
    )


def test_the_cosine_schedule_is_what_adam_sees():
    _, agent, batch = narrow("custom_adroit", steps=4)
    rates = [
        agent.update(batch) and agent.actor_optimizer.param_groups[0]["lr"].item() for _ in range(4)
    ]
    assert rates == pytest.approx([1.5e-4 * (1 + math.cos(math.pi * k / 4)) for k in range(4)])


def test_astar_trust_has_a_floor_and_actions_of_one_are_finite():
    module, agent, batch = narrow("astar_iql_adroit")
    s2, far = batch.next_obs, torch.full_like(batch.action, 5.0)
    gap = module.gap(agent.actor_target(s2), far, agent.action_std)
    expected = 0.05 * agent.value(s2)[:, 0] + 0.95 * agent.critic_target.min(s2, far) - 0.05 * gap
    torch.testing.assert_close(agent.bootstrap(s2, far), expected)
    assert all(
        value.isfinite()
        for value in agent.update(batch._replace(action=batch.action.sign())).values()
    )


@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("custom_adroit", "value"),
        ("astar_iql_adroit", "actor.net"),
        ("astar_iql_adroit", "critic.q2"),
        ("sgc_td3_bc", "actor"),
        ("hybrid_iql_td3_bc", "value"),
    ],
)
def test_orthogonal_gains(name, network):
    net = narrow(name)[1].get_submodule(network)
    *_, hidden, last = (layer for layer in net if isinstance(layer, nn.Linear))
    for layer, gain in ((hidden, 2), (last, 1e-4)):
        product = layer.weight @ layer.weight.T / gain
        torch.testing.assert_close(product, torch.eye(layer.out_features))
        assert not layer.bias.any()


def test_target_noise_is_clipped_and_then_the_action():
    torch.manual_seed(0)
    actions = offline("td3_bc").smooth(torch.tensor([0, 0.9]).expand(20_000, 2), 0.2, 0.5)
    assert actions[:, 0].std() == pytest.approx(0.2, abs=0.01)
    assert [*actions.amin(0).tolist(), *actions.amax(0).tolist()] == pytest.approx(
        [-0.5, 0.4, 0.5, 1]
    )


# The methods without reference numbers, against their equations in float64 with plain Adam.


class ByHand:
    def __init__(self, agent, batch):
        self.net = copy.deepcopy(agent).double()
        for (
            name,
            parameter,
        ) in self.net.named_parameters():  # targets that differ from their networks
            if "target" in name:
                agent.get_parameter(name).data.copy_(parameter.data.mul_(0.5))
        self.optimizers, self.columns = {}, [column.double() for column in batch]

    def q(self, role, s, a):
        critic = getattr(self.net, role)
        return torch.cat([critic.q1(torch.cat([s, a], 1)), critic.q2(torch.cat([s, a], 1))], 1)

    def standardised(self, s):
        return (s - self.columns[0].mean(0)) / (
            torch.tensor(np.std(self.columns[0].numpy(), axis=0)) + 1e-3
        )

    def step(self, role, loss, lr, clip=math.inf):
        parameters = list(getattr(self.net, role).parameters())
        gradients = torch.autograd.grad(loss, parameters)
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient * min(1, clip / norm)
        optimizer = self.optimizers.setdefault(role, torch.optim.Adam(parameters))
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        return {f"{role}_loss": loss.item()}

    def follow(self, role, rate):
        for name, parameter in getattr(self.net, role).named_parameters():
            target = self.net.get_parameter(f"{role}_target.{name}")
            target.data = (1 - rate) * target.data + rate * parameter.data

    def check(self, agent, got, expected):
        assert {key: got[key].item() for key in expected} == pytest.approx(
            expected, rel=1e-4, abs=2e-5
        )
        for name, parameter in self.net.named_parameters():
            torch.testing.assert_close(
                agent.get_parameter(name).double(), parameter, atol=2e-5, rtol=2e-5, msg=name
            )


def test_bc_by_hand():
    _, agent, batch = narrow("bc", actor_lr=3e-3)
    hand = ByHand(agent, batch)
    s, a = hand.standardised(hand.columns[0]), hand.columns[1]
    for _ in range(6):
        hand.check(
            agent,
            agent.update(batch),
            hand.step("actor", ((hand.net.actor(s) - a) ** 2).mean(), 3e-3),
        )


def test_rebrac_by_hand():
    rates = dict(actor_lr=3e-3, critic_lr=2e-3, polyak=0.1)
    _, agent, batch = narrow(
        "rebrac", actor_beta=0.3, critic_beta=0.7, critic_init=0.5, actor_init=0.5, **rates
    )
    hand = ByHand(agent, batch)
    s, a, r, s2, a2, d = hand.columns
    for k in range(1, 7):
        torch.manual_seed(k)
        noisy = (hand.net.actor_target(s2) + (0.2 * torch.randn(a.shape)).clip(-0.5, 0.5)).clip(
            -1, 1
        )
        y = r + 0.99 * (1 - d) * (
            hand.q("critic_target", s2, noisy).amin(1) - 0.7 * ((noisy - a2) ** 2).sum(1)
        )
        expected = hand.step(
            "critic", ((hand.q("critic", s, a) - y[:, None]) ** 2).mean(0).sum(), 2e-3
        )
        if k % 2 == 0:
            pi = hand.net.actor(s)
            q = hand.q("critic", s, pi).amin(1)
            hand.follow("actor", 0.1)  # before the step
            expected |= hand.step(
                "actor", (0.3 * ((pi - a) ** 2).sum(1) - q / q.abs().mean().item()).mean(), 3e-3
            )
            hand.follow("critic", 0.1)
        torch.manual_seed(k)
        hand.check(agent, agent.update(batch, k % 2 == 0), expected)


def test_rebrac_networks():
    _, agent, _ = narrow("rebrac")
    assert [type(layer) for layer in agent.critic.q2] == [nn.Linear, nn.ReLU, nn.LayerNorm] * 3 + [
        speed.LastLinear
    ]
    assert not any(isinstance(layer, nn.LayerNorm) for layer in agent.actor)
    for net, bound in ((agent.actor, 1e-3), (agent.critic.q1, 3e-3)):
        *hidden, last = (layer for layer in net if isinstance(layer, nn.Linear))
        assert len(hidden) == 3 and all((layer.bias == 0.1).all() for layer in hidden)
        assert bound / 2 < max(last.weight.abs().max(), last.bias.abs().max()) <= bound


@pytest.mark.parametrize(("settings", "eps"), [({}, 1e-6), (dict(layer_norm_eps=1e-5), 1e-5)])
def test_rebrac_layer_norm_epsilon(settings, eps):
    _, agent, _ = narrow("rebrac", **settings)
    norms = [layer for layer in agent.modules() if isinstance(layer, nn.LayerNorm)]
    x = torch.tensor([1e-3, -1e-3] * 8)  # a variance of 1e-6
    assert len(norms) == 12
    for norm in norms:
        torch.testing.assert_close(norm(x), x / math.sqrt(1e-6 + eps))


def test_rebrac_logs_its_actor_on_even_updates_without_changing_the_run():
    often = run("rebrac", "often", steps=8, log_every=2, eval_every=0)
    rows = [row for row in metrics("often") if "train/critic_loss" in row]
    assert [row["step"] for row in rows] == [2, 4, 6, 8]
    assert all(
        {"train/actor_loss", "train/bc_loss", "train/actor_grad_norm"} <= row.keys() for row in rows
    )
    seldom = run("rebrac", "seldom", steps=8, log_every=1000, eval_every=0)
    assert differences(outcome(often), outcome(seldom)) == ["metrics.jsonl"]


@pytest.mark.parametrize("reward_scale", [1, 300])
def test_hybrid_by_hand(reward_scale):
    settings = dict(
        expectile=0.9, bc_coef=0.25, q_coef=0.3, conservative_coef=0.5, polyak=0.1, steps=8
    )
    _, agent, batch = narrow(
        "hybrid_iql_td3_bc", actor_lr=3e-3, critic_lr=2e-3, value_lr=1e-3, **settings
    )
    for net in (agent.critic_target.q1, agent.critic_target.q2, agent.critic.q1, agent.value):
        net[-1].weight.data *= 600  # large enough for the cap on the weights
    agent.value[-1].bias.data -= 2
    batch = batch._replace(reward=batch.reward * reward_scale)
    hand = ByHand(agent, batch)
    s, a, r, s2, d = hand.columns
    s, s2, net = hand.standardised(s), hand.standardised(s2), hand.net
    for k in range(6):
        q = hand.q("critic_target", s, a).amin(1)
        u = q - net.value(s)[:, 0]
        expected = hand.step("value", ((0.9 - (u < 0).double()).abs() * u**2).mean(), 1e-3, 10)
        y = r + 0.99 * (1 - d) * net.value(s2)[:, 0].detach()
        excess = (
            hand.q("critic", s, net.actor(s).detach())
            - net.value(s).detach()
            - 0.05 * q.abs().mean()
        ).relu()
        expected |= hand.step(
            "critic",
            ((hand.q("critic", s, a) - y[:, None]) ** 2 + 0.5 * excess).mean(0).sum(),
            2e-3,
            10,
        )
        hand.follow("critic", 0.1)
        pi, w = net.actor(s), (3 * u.detach()).exp()
        assert w.min() < 100 < w.max()
        loss = (w.clip(max=100) * ((pi - a) ** 2).sum(1)).mean() + 0.25 * ((pi - a) ** 2).mean()
        if k % 2:
            q1 = hand.q("critic", s, pi)[:, 0]
            loss = loss - 0.3 * 2.5 * q1.mean() / q1.abs().mean().item()
        expected |= hand.step("actor", loss, 1.5e-3 * (1 + math.cos(math.pi * k / 8)), 10)
        hand.check(agent, agent.update(batch, k % 2 == 1), expected)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("td3_bc", {}, [2, 4, 6, 8]),
        ("sgc_td3_bc", {}, [2, 4, 6, 8]),
        ("rebrac", {}, [1, 3, 5, 7]),
        ("rebrac", dict(policy_delay=3), [1, 4, 7]),
        ("task_adaptive", dict(mode="td3_bc", policy_delay=3), [3, 6]),
        ("hybrid_iql_td3_bc", dict(warmup_steps=4), [6, 8]),
        ("hybrid_iql_td3_bc", dict(warmup_steps=3), [4, 6, 8]),
    ],
)
def test_which_updates_take_the_delayed_step(name, settings, expected, monkeypatch):
    seen = []
    update = offline(name).Agent.update

    def spy(agent, batch, due):
        seen.append(due)
        return update(agent, batch, due)

    monkeypatch.setattr(offline(name).Agent, "update", spy)
    run(name, "run", steps=8, **settings)
    assert [k for k, due in enumerate(seen, 1) if due] == expected


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hybrid_iql_td3_bc", dict(preset="halfcheetah", warmup_steps=9)),
        ("task_adaptive", dict(mode="td3_bc")),
    ],
)
def test_the_other_branches_replay_and_resume_too(name, settings, monkeypatch, capsys):
    plain = outcome(run(name, "plain", steps=40, **settings))
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    run(name, "replayed", steps=40, stop_after=7, **settings)
    assert differences(plain, outcome(run(name, "replayed", steps=40, **settings))) == []
    assert "eagerly" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("env", "settings", "parent"),
    [
        ("hopper-medium-v2", {}, "iql"),
        (TASK, dict(preset="ogbench"), "iql"),
        ("toy_tasks:Matrix-v0", dict(mode="auto"), "td3_bc"),
        (TASK, dict(mode="td3_bc", preset="adroit"), "td3_bc"),
    ],
)
def test_task_adaptive_equals_the_parent_that_it_chooses(env, settings, parent):
    folder = run("task_adaptive", "adaptive", env=env, **settings)
    assert read_json(folder / "config.json")["args"]["mode"] == parent
    own = {name.replace("learner.", ""): value for name, value in outcome(folder).items()}
    expected = outcome(run(parent, "parent", env=env, **(settings if parent == "iql" else {})))
    assert differences(own, expected) == []


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A script's return on data whose actions are half good, and half random with a lean."""
    folder = tmp_path_factory.mktemp("mixed")
    rng = np.random.default_rng(0)
    rows = []
    with tasks.make_env(TASK) as env:
        for episode in range(300):
            obs, _ = env.reset(seed=episode)
            for step in range(10):
                good = rng.random() < 0.5
                action = obs + rng.normal(0, 0.05, 2) if good else rng.uniform(-0.5, 1, 2)
                next_obs, reward, *_ = env.step(action)
                rows.append((obs, action, 10 * reward, False, step == 9))
                obs = next_obs
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    np.savez(folder / "mixed.npz", **dict(zip(keys, zip(*rows, strict=True), strict=True)))

    @functools.cache
    def score(name):
        module = offline(name)
        settings = dict(env=TASK, dataset=str(folder / "mixed.npz"), run_dir=str(folder / name))
        settings |= dict(steps=600, hidden_dim=32, batch_size=64, device="cpu")
        settings |= dict(eval_every=0, final_eval_episodes=50, eval_workers=1)
        quick = dict(actor_lr=3e-3, critic_lr=3e-3, value_lr=3e-3, polyak=0.05, discount=0.5)
        quick |= dict(warmup_steps=100)
        settings |= {key: value for key, value in quick.items() if hasattr(module.Args, key)}
        module.train(module.Args(**settings))
        return read_json(folder / name / "result.json")["return_mean"]

    return score


@pytest.mark.parametrize(
    "name",
    [
        "iql",
        "tc_iql_adroit",
        "astar_iql_adroit",
        "hybrid_iql_td3_bc",
        "td3_bc",
        "sgc_td3_bc",
        "rebrac",
        "autobrac",
    ],
)
def test_a_critic_beats_imitation_on_mixed_data(mixed, name):
    assert mixed(name) > 0.6 * mixed("bc")  # returns are losses: the best is 0
