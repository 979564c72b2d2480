"""What the reference numbers do not reach: caps, clamps, dropout, noise, schedules, presets, and the methods that
have no reference."""

import copy
import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from _scripts.fake_data import transitions, write_hdf5
from _scripts.shipped import ROOT
from check import Checker, differences, outcome
from helpers import load, metrics, read_json, script

TASK = "toy_tasks:Steer-v0"
IQL_FAMILY = ["iql", "custom_adroit", "tc_iql_adroit", "astar_iql_adroit", "hybrid_iql_td3_bc", "task_adaptive"]
OFFLINE = [f"offline/{name}.py" for name in (*IQL_FAMILY, "td3_bc", "sgc_td3_bc", "rebrac", "bc")]


def small(name, rows=64, **settings):
    """A module, a narrow agent and made-up data."""
    module = script(f"offline/{name}.py")
    torch.manual_seed(0)
    s, s2, (a, a2) = 3 * torch.randn(rows, 5) + 1, 3 * torch.randn(rows, 5), torch.rand(2, rows, 4) * 2 - 1
    data = module.Batch(s, a, torch.randn(rows), s2, a2, (torch.rand(rows) < 0.2).float())
    return module, module.Agent(module.Args(hidden_dim=16, **settings), data), data


def train(name, folder, **settings):
    checker = Checker(ROOT / f"offline/{name}.py", Path(), env=settings.pop("env", TASK))
    return checker.train(folder, **settings), checker.output.getvalue()


def test_tc_iql_with_its_terms_off_is_its_parent():
    parent = outcome(train("custom_adroit", "parent")[0])
    off = outcome(train("tc_iql_adroit", "off", delta_coef=0.0, q_coef=0.0)[0])
    assert differences(parent, off) == ["metrics.jsonl", "['agent']['action_std']", "['agent']['delta_std']"]
    assert [
        {key: row[key] for key in own} for own, row in zip(metrics("parent"), metrics("off"), strict=True)
    ] == metrics("parent")


def test_tc_iql_draws_three_dropout_masks_and_evaluates_without():
    _, agent, data = small("tc_iql_adroit")
    outputs = []
    agent.actor.net.register_forward_hook(lambda net, inputs, output: outputs.append((inputs[0], output)))
    agent.update(data)
    assert [torch.equal(s, data.obs) for s, _ in outputs] == [True, True, False]
    assert not torch.equal(outputs[0][1], outputs[1][1])
    assert torch.equal(agent.eval().act(data.obs), agent.act(data.obs))


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_compiled_dropout_drops_each_unit_on_its_own_at_its_rate_and_keeps_the_mean(p, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)  # so that only ours can pass
    dropout = script().Dropout(p)
    torch.manual_seed(0)
    x = torch.ones(100_001, 7, requires_grad=True)  # no multiple of the four units that share a draw
    y = dropout(x)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    dropped = (y.detach().flatten()[:-3] == 0).float().view(-1, 4)
    assert dropped.mean(0).tolist() == pytest.approx([p] * 4, abs=0.004)
    torch.testing.assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.01, rtol=0)
    assert dropout(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(dropout.eval()(x), x)


def test_weights_are_capped_and_spreads_are_floored():
    module, agent, data = small("tc_iql_adroit")
    assert agent.weight(torch.tensor([1.5, 1.6, 1e3])).tolist() == pytest.approx([math.exp(4.5), 100, 100])
    action = data.action * torch.tensor([1, 0, 0, 0])
    agent = module.Agent(agent.args, data._replace(action=action, next_action=-action))
    assert agent.action_std.tolist() == pytest.approx([action[:, 0].std().item(), 0.1, 0.1, 0.1])
    assert agent.delta_std.tolist() == pytest.approx([2 * action[:, 0].std().item(), 0.05, 0.05, 0.05])


def test_log_std_is_clamped_on_both_sides():
    _, agent, data = small("custom_adroit", dropout=0.0)
    agent.actor.log_std.data = torch.tensor([-21, -3, 1.9, 2.1])
    normal = torch.distributions.Normal(agent.actor(data.obs), torch.tensor([-20, -3, 1.9, 2]).exp())
    torch.testing.assert_close(agent.actor.log_prob(data.obs, data.action), normal.log_prob(data.action).sum(-1))


def test_the_cosine_schedule_is_what_adam_sees():
    _, agent, data = small("custom_adroit", steps=4)
    rates = [agent.update(data) and agent.actor_optimizer.param_groups[0]["lr"].item() for _ in range(4)]
    assert rates == pytest.approx([1.5e-4 * (1 + math.cos(math.pi * k / 4)) for k in range(4)])


def test_astar_trust_has_a_floor_and_actions_of_one_are_finite():
    module, agent, data = small("astar_iql_adroit")
    s2, far = data.next_obs, torch.full_like(data.action, 5.0)
    gap = module.gap(agent.actor_target(s2), far, agent.action_std)
    expected = 0.05 * agent.value(s2)[:, 0] + 0.95 * agent.critic_target.min(s2, far) - 0.05 * gap
    torch.testing.assert_close(agent.bootstrap(s2, far), expected)
    assert all(value.isfinite() for value in agent.update(data._replace(action=data.action.sign())).values())


def test_orthogonal_gains():
    first, last = (layer for layer in script().mlp(8, [8], 8, orthogonal=True) if isinstance(layer, nn.Linear))
    for layer, gain in ((first, 2), (last, 1e-4)):
        torch.testing.assert_close(layer.weight @ layer.weight.T / gain, torch.eye(8))
        assert not layer.bias.any()


def test_target_noise_is_clipped_and_then_the_action():
    torch.manual_seed(0)
    actions = script("offline/td3_bc.py").smooth(torch.tensor([0, 0.9]).expand(20_000, 2), 0.2, 0.5)
    assert actions[:, 0].std() == pytest.approx(0.2, abs=0.01)
    assert [*actions.amin(0).tolist(), *actions.amax(0).tolist()] == pytest.approx([-0.5, 0.4, 0.5, 1])


# The methods without reference numbers, against the equations written out in float64 with PyTorch's plain Adam.


class ByHand:
    def __init__(self, agent, data):
        self.net = copy.deepcopy(agent).double()
        for name, parameter in self.net.named_parameters():  # targets that differ from their networks
            if "target" in name:
                agent.get_parameter(name).data.copy_(parameter.data.mul_(0.5))
        self.optimizers, self.data = {}, [column.double() for column in data]

    def q(self, role, s, a):
        critic = getattr(self.net, role)
        return torch.cat([critic.q1(torch.cat([s, a], 1)), critic.q2(torch.cat([s, a], 1))], 1)

    def standardised(self, s):
        return (s - self.data[0].mean(0)) / (torch.tensor(np.std(self.data[0].numpy(), axis=0)) + 1e-3)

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
        assert {key: got[key].item() for key in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)
        for name, parameter in self.net.named_parameters():
            torch.testing.assert_close(agent.get_parameter(name).double(), parameter, atol=2e-5, rtol=2e-5, msg=name)


def test_bc_by_hand():
    _, agent, data = small("bc", actor_lr=3e-3)
    hand = ByHand(agent, data)
    s, a = hand.standardised(hand.data[0]), hand.data[1]
    for _ in range(6):
        hand.check(agent, agent.update(data), hand.step("actor", ((hand.net.actor(s) - a) ** 2).mean(), 3e-3))


@pytest.mark.parametrize("lagged", [True, False])
def test_rebrac_by_hand(lagged):
    rates = dict(actor_lr=3e-3, critic_lr=2e-3, polyak=0.1, lagged_target=lagged)
    _, agent, data = small("rebrac", actor_beta=0.3, critic_beta=0.7, critic_init=0.5, actor_init=0.5, **rates)
    hand = ByHand(agent, data)
    s, a, r, s2, a2, d = hand.data
    for k in range(1, 7):
        torch.manual_seed(k)
        noisy = (hand.net.actor_target(s2) + (0.2 * torch.randn(a.shape)).clip(-0.5, 0.5)).clip(-1, 1)
        y = r + 0.99 * (1 - d) * (hand.q("critic_target", s2, noisy).amin(1) - 0.7 * ((noisy - a2) ** 2).sum(1))
        expected = hand.step("critic", ((hand.q("critic", s, a) - y[:, None]) ** 2).mean(0).sum(), 2e-3)
        if k % 2 == 0:
            pi = hand.net.actor(s)
            q = hand.q("critic", s, pi).amin(1)
            if lagged:
                hand.follow("actor", 0.1)
            expected |= hand.step("actor", (0.3 * ((pi - a) ** 2).sum(1) - q / q.abs().mean().item()).mean(), 3e-3)
            if not lagged:
                hand.follow("actor", 0.1)
            hand.follow("critic", 0.1)
        torch.manual_seed(k)
        hand.check(agent, agent.update(data, k % 2 == 0), expected)


def test_rebrac_networks():
    module, agent, _ = small("rebrac", actor_lr=1e-3, critic_lr=1e-3)
    assert [type(layer) for layer in agent.critic.q2] == [nn.Linear, nn.ReLU, nn.LayerNorm] * 3 + [module.LastLinear]
    assert not any(isinstance(layer, nn.LayerNorm) for layer in agent.actor)
    for net, bound in ((agent.actor, 1e-3), (agent.critic.q1, 3e-3)):
        *hidden, last = (layer for layer in net if isinstance(layer, nn.Linear))
        assert len(hidden) == 3 and all((layer.bias == 0.1).all() for layer in hidden)
        assert bound / 2 < max(last.weight.abs().max(), last.bias.abs().max()) <= bound


@pytest.mark.parametrize(("settings", "eps"), [({}, 1e-6), (dict(layer_norm_eps=1e-5), 1e-5)])
def test_rebrac_layer_norm_epsilon(settings, eps):
    _, agent, _ = small("rebrac", actor_lr=1e-3, critic_lr=1e-3, **settings)
    norms = [layer for layer in agent.modules() if isinstance(layer, nn.LayerNorm)]
    x = torch.tensor([1e-3, -1e-3] * 8)  # a variance of 1e-6
    assert len(norms) == 12
    for norm in norms:
        torch.testing.assert_close(norm(x), x / math.sqrt(1e-6 + eps))


def test_rebrac_logs_its_actor_on_even_updates_without_changing_the_run():
    often = outcome(train("rebrac", "often", steps=8, log_every=2, eval_every=0)[0])
    rows = [row for row in metrics("often") if "train/critic_loss" in row]
    assert [row["step"] for row in rows] == [2, 4, 6, 8]
    assert all({"train/actor_loss", "train/bc_loss", "train/actor_grad_norm"} <= row.keys() for row in rows)
    seldom = outcome(train("rebrac", "seldom", steps=8, log_every=1000, eval_every=0)[0])
    assert differences(often, seldom) == ["metrics.jsonl"]


@pytest.mark.parametrize("reward_scale", [1, 300])
def test_hybrid_by_hand(reward_scale):
    settings = dict(expectile=0.9, bc_coef=0.25, q_coef=0.3, conservative_coef=0.5, polyak=0.1, steps=8)
    _, agent, data = small("hybrid_iql_td3_bc", actor_lr=3e-3, critic_lr=2e-3, value_lr=1e-3, **settings)
    for net in (agent.critic_target.q1, agent.critic_target.q2, agent.critic.q1, agent.value):
        net[-1].weight.data *= 600  # large enough for the cap on the weights
    agent.value[-1].bias.data -= 2
    data = data._replace(reward=data.reward * reward_scale)
    hand = ByHand(agent, data)
    s, a, r, s2, _, d = hand.data
    s, s2, net = hand.standardised(s), hand.standardised(s2), hand.net
    for k in range(6):
        q = hand.q("critic_target", s, a).amin(1)
        u = q - net.value(s)[:, 0]
        expected = hand.step("value", ((0.9 - (u < 0).double()).abs() * u**2).mean(), 1e-3, 10)
        y = r + 0.99 * (1 - d) * net.value(s2)[:, 0].detach()
        excess = (hand.q("critic", s, net.actor(s).detach()) - net.value(s).detach() - 0.05 * q.abs().mean()).relu()
        expected |= hand.step(
            "critic", ((hand.q("critic", s, a) - y[:, None]) ** 2 + 0.5 * excess).mean(0).sum(), 2e-3, 10
        )
        hand.follow("critic", 0.1)
        pi, w = net.actor(s), (3 * u.detach()).exp()
        assert w.min() < 100 < w.max()
        loss = (w.clip(max=100) * ((pi - a) ** 2).sum(1)).mean() + 0.25 * ((pi - a) ** 2).mean()
        if k % 2:
            q1 = hand.q("critic", s, pi)[:, 0]
            loss = loss - 0.3 * 2.5 * q1.mean() / q1.abs().mean().item()
        expected |= hand.step("actor", loss, 1.5e-3 * (1 + math.cos(math.pi * k / 8)), 10)
        hand.check(agent, agent.update(data, k % 2 == 1), expected)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        *[(name, {}, [2, 4, 6, 8]) for name in ("td3_bc", "sgc_td3_bc")],
        ("rebrac", {}, [1, 3, 5, 7]),
        ("rebrac", dict(policy_delay=3), [1, 4, 7]),
        ("rebrac", dict(actor_first=False), [2, 4, 6, 8]),
        ("task_adaptive", dict(mode="td3_bc", policy_delay=3), [3, 6]),
        ("hybrid_iql_td3_bc", dict(warmup_steps=4), [6, 8]),
        ("hybrid_iql_td3_bc", dict(warmup_steps=3), [4, 6, 8]),
    ],
)
def test_which_updates_take_the_delayed_step(name, settings, expected):
    seen = []

    def spy(module):
        update = module.Agent.update
        module.Agent.update = lambda agent, batch, due: seen.append(due) or update(agent, batch, due)

    Checker(ROOT / f"offline/{name}.py", Path(), env=TASK).train("run", spy, steps=8, **settings)
    assert [k for k, due in enumerate(seen, 1) if due] == expected


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hybrid_iql_td3_bc", dict(preset="halfcheetah", warmup_steps=9, steps=40)),
        ("task_adaptive", dict(mode="td3_bc")),
    ],
)
def test_the_other_branches_replay_and_resume_too(name, settings):
    checker = Checker(ROOT / f"offline/{name}.py", Path(), env=TASK, **settings)
    checker.graph_replay_equals_eager()
    checker.resuming_equals_no_interruption()
    assert set(checker.graphed.graphs) == {(False,), (True,)}


@pytest.mark.parametrize(
    ("env", "settings", "parent"),
    [
        ("hopper-medium-v2", {}, "iql"),
        ("toy_tasks:Matrix-v0", {}, "td3_bc"),
        (TASK, dict(mode="td3_bc", preset="adroit"), "td3_bc"),
    ],
)
def test_task_adaptive_equals_the_parent_that_it_chooses(env, settings, parent):
    folder, output = train("task_adaptive", "adaptive", env=env, **settings)
    assert f"mode: {parent}" in output and read_json(folder / "config.json")["args"]["mode"] == parent
    own = {name.replace("learner.", ""): value for name, value in outcome(folder).items()}
    assert differences(own, outcome(train(parent, "parent", env=env)[0])) == []


@pytest.mark.parametrize(
    ("name", "env", "given", "expected"),
    [
        ("iql", "pen-human-v1", {}, dict(preset="adroit", expectile=0.8, dropout=0.1, polyak=0.005)),
        ("iql", "pen", dict(dropout=0.0), dict(preset="adroit", expectile=0.8, dropout=0.0)),
        ("iql", "Pendulum-v1", {}, dict(preset="default", expectile=0.7, dropout=0.0, deterministic=False)),
        ("iql", "hopper-medium-v2", {}, dict(deterministic=True, return_span=1000.0, polyak=0.001)),
        ("iql", "hopper-medium-v2", dict(deterministic=False), dict(deterministic=False, polyak=0.001)),
        ("iql", "hopper-medium-replay-v2", {}, dict(deterministic=True, return_span=1000.0, polyak=0.001)),
        ("iql", "hopper-medium-expert-v2", {}, dict(expectile=0.5, beta=6.0, deterministic=False, return_span=0.0)),
        ("iql", "hopper-medium-expert-v2", dict(beta=3.0), dict(expectile=0.5, beta=3.0)),
        ("iql", "hopper-expert-v2", {}, dict(preset="default")),
        ("rebrac", "pen-cloned-v1", {}, dict(actor_beta=0.05, critic_beta=0.5, batch_size=256, actor_lr=3e-4)),
        ("rebrac", "door-expert-v1", dict(critic_beta=0.0), dict(actor_beta=0.05, critic_beta=0.0)),
        ("rebrac", "walker2d-random-v2", {}, dict(preset="walker2d-random", batch_size=1024, critic_lr=1e-3)),
        ("rebrac", "hopper", {}, dict(preset="default", actor_beta=0.4, critic_beta=0.01, batch_size=256)),
        ("rebrac", "hopper", dict(preset="hopper-medium"), dict(preset="hopper-medium", actor_beta=0.01)),
        ("hybrid_iql_td3_bc", "hopper", {}, dict(preset="hopper", warmup_steps=20_000, q_coef=0.0)),
        ("hybrid_iql_td3_bc", "walker2d", dict(q_coef=0.0), dict(preset="walker2d", expectile=0.8, q_coef=0.0)),
        ("hybrid_iql_td3_bc", "hopper", dict(preset="halfcheetah"), dict(preset="halfcheetah", expectile=0.9)),
    ],
)
def test_presets_are_printed_and_recorded_and_flags_win(name, env, given, expected):
    unset = {
        flag: None
        for flag in ("batch_size", "warmup_steps")
        if getattr(script(f"offline/{name}.py").Args, flag, 0) is None
    }
    folder, output = train(name, "run", env=env, steps=1, **unset | given)
    recorded = read_json(folder / "config.json")["args"]
    assert {key: recorded[key] for key in expected} == expected
    assert set(read_json(folder / "config.json")["flags"]) & set(expected) == set(given) & set(expected)
    assert all(f"{key}{':' * (key == 'preset')} {value}" in output for key, value in expected.items())


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: script().adam(weights, 0.1),
        lambda weights: script().adam(weights, torch.tensor(0.1), betas=(0.5, 0.7), eps=0.1),
        lambda weights: script().adam(weights, 0.1, weight_decay=0.5, decoupled_weight_decay=True),
        lambda weights: script().adam(weights, 0.1, amsgrad=True),
        lambda weights: torch.optim.Adam([{"params": weights[:1], "lr": 0.5}, {"params": weights[1:]}], fused=True),
        lambda weights: torch.optim.SGD(weights, 0.01),
    ],
)
def test_descend_equals_the_optimisers_own_step(optimizer):
    ours = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    theirs, x = copy.deepcopy(ours), torch.randn(5, 3)
    quick, plain = optimizer(list(ours.parameters())), optimizer(list(theirs.parameters()))
    for used in (1, 1, 2, 2, 1, 2):  # a layer that has no gradient sits the step out
        script().descend(quick, sum(layer(x).square().sum() for layer in ours[:used]))
        plain.zero_grad()
        sum(layer(x).square().sum() for layer in theirs[:used]).backward()
        plain.step()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


def test_minari_and_gymnasium_names_find_their_presets():
    names = ["D4RL/pen/cloned-v2", "mujoco/hopper/medium-v0", "AdroitHandDoor-v1", "Walker2d-v5", "Pendulum-v1"]
    expected = ["pen-cloned", "hopper-medium", "default", "default", "default"]
    assert list(map(script("offline/rebrac.py").rebrac_preset, names)) == expected


def test_rebrac_has_a_row_for_every_d4rl_set():
    module = script("offline/rebrac.py")
    assert all(module.rebrac_preset(name) == name.rpartition("-")[0] for name in module.D4RL_FILES)


def under_the_name(name, env, **given):
    """One update on toy data, as if it were a benchmark's. Returns the settings, the output, and the rewards as they
    were read and as the agent got them."""
    rewards = []

    def patch(module):
        load_dataset, build = module.load_dataset, module.Agent.__init__

        def toy_data(args, device):
            data = load_dataset(dataclasses.replace(args, env=TASK), device)
            rewards.append(data.transitions.reward.clone())
            return data

        module.SCRIPT = b""  # nothing to parse for the hash
        module.load_dataset = toy_data
        module.Agent.__init__ = lambda agent, args, data: rewards.append(data.reward) or build(agent, args, data)
        module.evaluate = lambda *_: dict(return_mean=0.0, returns=[0.0], score=None, success_rate=None)

    checker = Checker(ROOT / f"offline/{name}.py", Path(), env=TASK)
    del checker.settings["final_eval_episodes"]
    folder = checker.train(env, patch, env=env, steps=1, **given)
    return read_json(folder / "config.json")["args"], checker.output.getvalue(), *rewards


ANTMAZE = "antmaze-large-play-v2"
CUBE = "cube-single-play-singletask-task2-v0"
HUMANOID = "humanoidmaze-medium-navigate-singletask-v0"
IQL_SETTINGS = {
    ANTMAZE: dict(expectile=0.9, beta=10.0, reward_shift=-1.0, dropout=0.0, final_eval_episodes=100),
    "maze2d-umaze-v1": dict(expectile=0.7, beta=3.0, reward_shift=0.0, dropout=0.0),
    "kitchen-mixed-v0": dict(expectile=0.7, beta=0.5, reward_shift=0.0, dropout=0.1),
    CUBE: dict(expectile=0.9, beta=1.0, discount=0.99, reward_shift=0.0, final_eval_episodes=50),
    HUMANOID: dict(expectile=0.9, beta=10.0, discount=0.995, final_eval_episodes=50),
    "antmaze-large-navigate-singletask-v0": dict(beta=10.0, reward_shift=0.0, final_eval_episodes=50),
}


@pytest.mark.parametrize("name", ["iql", "custom_adroit", "astar_iql_adroit", "hybrid_iql_td3_bc", "task_adaptive"])
def test_iql_and_its_variants_take_its_published_settings(name):
    for env, expected in IQL_SETTINGS.items():
        args, output, read, used = under_the_name(name, env)
        assert {key: args.get(key, value) for key, value in expected.items()} == expected
        assert torch.equal(used, read - 1 if env == ANTMAZE else read)
        assert ("so it takes IQL's" in output) == (name != "iql")


@pytest.mark.parametrize(
    ("name", "env", "given", "expected", "note"),
    [
        ("td3_bc", ANTMAZE, {}, dict(reward_shift=-1.0, discount=0.99), None),
        ("td3_bc", "kitchen-mixed-v0", {}, dict(reward_shift=0.0), "its defaults"),
        ("td3_bc", HUMANOID, {}, dict(discount=0.995, final_eval_episodes=50), "the benchmark's"),
        ("td3_bc", ANTMAZE, dict(reward_shift=0.0), dict(reward_shift=0.0), None),
        ("sgc_td3_bc", ANTMAZE, {}, dict(reward_shift=-1.0), "TD3+BC's"),
        ("task_adaptive", ANTMAZE, dict(mode="td3_bc"), dict(reward_shift=-1.0, polyak=0.005), "TD3+BC's"),
        ("rebrac", ANTMAZE, {}, dict(actor_beta=0.002, reward_scale=100.0, discount=0.999, critic_lr=5e-5), None),
        ("rebrac", ANTMAZE, dict(reward_shift=-5.0), dict(reward_scale=100.0, reward_shift=-5.0), None),
        ("rebrac", "maze2d-large-v1", {}, dict(actor_beta=0.003, critic_beta=0.001, reward_scale=1.0), None),
        ("rebrac", CUBE, {}, dict(actor_beta=1.0, critic_beta=0.0, final_eval_episodes=50), None),
        ("rebrac", "cube-triple-play-singletask-v0", {}, dict(actor_beta=0.4, final_eval_episodes=50), "cautious"),
        ("rebrac", "hopper", {}, dict(actor_beta=0.4), "cautious"),
        ("rebrac", "hopper", dict(actor_beta=0.1), dict(actor_beta=0.1), None),
        ("bc", CUBE, {}, dict(final_eval_episodes=50), None),
    ],
)
def test_the_other_methods_take_the_benchmarks_settings(name, env, given, expected, note):
    args, output, read, used = under_the_name(name, env, **given)
    assert {key: args[key] for key in expected} == expected
    assert torch.equal(used, read * args.get("reward_scale", 1) + args.get("reward_shift", 0))
    assert note in output if note else "note:" not in output


@pytest.mark.parametrize("name", ["custom_adroit", "tc_iql_adroit", "astar_iql_adroit", "hybrid_iql_td3_bc"])
def test_a_borrowed_row_agrees_with_iql(name):
    module = script(f"offline/{name}.py")
    borrowed = getattr(module, "FROM_IQL", None) or module.PRESETS
    iql = script("offline/iql.py")
    for preset, row in iql.IQL_PRESETS.items():
        if preset.startswith(("antmaze", "maze2d", "kitchen", "ogbench")):
            for key in ("expectile", "beta", "discount", "reward_shift", "final_eval_episodes"):
                own = borrowed[preset].get(key, getattr(module.Args, key))
                assert own == row.get(key, getattr(iql.Args, key)), (preset, key)


def test_task_adaptive_has_its_parents_tables():
    module = script("offline/task_adaptive.py")
    assert script("offline/iql.py").IQL_PRESETS == module.IQL_PRESETS
    assert script("offline/td3_bc.py").PRESETS == module.TD3_BC_PRESETS == script("offline/sgc_td3_bc.py").PRESETS


def test_the_hybrid_tells_tasks_apart_by_their_share_of_terminals():
    module = script("offline/hybrid_iql_td3_bc.py")
    for rows, preset in ((9_000, "walker2d"), (11_000, "halfcheetah")):
        data = module.Batch(*[torch.zeros(rows, 4)] * 5, terminal=(torch.arange(rows) == 0).float())
        assert module.hybrid_preset(data) == preset


def uneven(module, rewards, lengths=(3, 7, 2, 5, 9)):
    """Episodes that all time out, but for an unfinished last one. Each has a constant reward."""
    arrays = transitions(module.make_env(TASK), lengths)
    arrays["timeouts"], arrays["terminals"] = arrays["timeouts"] | arrays["terminals"], np.zeros(sum(lengths), bool)
    arrays["timeouts"][-1], arrays["rewards"] = False, np.repeat(rewards, lengths)
    return load(write_hdf5(Path("d.hdf5"), arrays), TASK, module)


@pytest.mark.parametrize(("rewards", "scale"), [([1, 2, -3, 1, 100], 1000 / (14 + 6)), ([70, 30, 105, 42, 0], 1)])
def test_rewards_are_scaled_by_the_real_episodes(rewards, scale):
    module = script("offline/hybrid_iql_td3_bc.py")
    data = uneven(module, rewards)
    assert module.scale_rewards(data, 0) == 1
    assert module.scale_rewards(data, 1000) == pytest.approx(scale)
    np.testing.assert_allclose(data.transitions.reward, scale * np.repeat(rewards, [2, 6, 1, 4, 8]))


@pytest.mark.parametrize(
    ("fraction", "kept"), [(0.01, [2] * 6), (0.5, [2] * 6 + [1.5] * 4), (0.51, [1] * 2 + [2] * 6 + [1.5] * 4)]
)
def test_top_fraction_keeps_the_best_finished_episodes(fraction, kept):
    module = script("offline/bc.py")
    assert module.keep_best(uneven(module, [1, 2, -3, 1.5, 100]), fraction).transitions.reward.tolist() == kept
    with pytest.raises(module.UserError, match="finished episodes"):
        module.keep_best(uneven(module, [1], (9,)), fraction)


@pytest.mark.parametrize("name", OFFLINE)
def test_real_transitions_without_timeouts_and_adroit_data_train(data, name):
    checker = Checker(ROOT / name, Path(), env=TASK, steps=4, eval_every=0)
    files = {task: f"d4rl-10k/{task}-medium-v2.hdf5" for task in ("hopper", "walker2d", "halfcheetah")}
    for task, file in (files | {"pen": "d4rl-excerpts/pen-human-v1.hdf5"}).items():
        folder = checker.train(task, env=task, dataset=str(data / file))
        assert math.isfinite(read_json(folder / "result.json")["score"]) and "warning" not in checker.output.getvalue()


def test_episodes_of_real_transitions_without_timeouts(data):
    cheetah = load(data / "d4rl-10k/halfcheetah-medium-v2.hdf5", "halfcheetah")
    assert cheetah.lengths.tolist() == [997] * 9 and np.isnan(cheetah.returns).tolist() == [False] * 8 + [True]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Trains a script on data in which half of the actions are good and the others are random, leaning to one side."""
    folder, env, rng, rows = tmp_path_factory.mktemp("mixed"), script().make_env(TASK), np.random.default_rng(0), []
    for episode in range(300):
        obs, _ = env.reset(seed=episode)
        for step in range(10):
            action = obs + rng.normal(0, 0.05, 2) if rng.random() < 0.5 else rng.uniform(-0.5, 1, 2)
            before, (obs, reward, *_) = obs, env.step(action)
            rows.append((before, action, 10 * reward, False, step == 9))
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    dataset = write_hdf5(folder / "mixed.hdf5", dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True)))

    @functools.cache
    def score(name):
        fields = script(name).Args.__dataclass_fields__
        quick = dict(actor_lr=3e-3, critic_lr=3e-3, value_lr=3e-3, polyak=0.05, discount=0.5, warmup_steps=100)
        settings = dict(steps=600, hidden_dim=32, batch_size=64, eval_every=0, log_every=600, final_eval_episodes=50)
        settings |= {key: value for key, value in quick.items() if key in fields}
        run = Checker(ROOT / name, folder, env=TASK).train(Path(name).stem, dataset=str(dataset), **settings)
        return read_json(run / "result.json")["return_mean"]

    return score


@pytest.mark.parametrize("name", [name for name in OFFLINE if name not in ("offline/bc.py", "offline/dt.py")])
def test_a_critic_beats_imitation_on_mixed_data(mixed, name):
    own, cloned = mixed(name), mixed("offline/bc.py")
    print(f"{name}: {own:.3f}, against BC's {cloned:.3f}")
    assert own > 0.6 * cloned  # returns are losses: the best is 0
