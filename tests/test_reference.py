"""Each script's real `update` against what the original formulation computes."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import references
from helpers import script
from onefile_rl import speed
from onefile_rl.tasks import goals
from references import TOLERANCE, build, compare, reference, section

OFFLINE_SETTINGS = dict(
    actor_lr=3e-3, critic_lr=3e-3, value_lr=3e-3, polyak=0.1, dropout=0.0, target_noise=0.0
)
OFFLINE_SETTINGS |= dict(normalize=False, steps=1_000_000)
IQL = dict(expectile=0.7, deterministic=False)
OFFLINE_CASES = [
    ("tc_iql_adroit", "tc_iql", {}),
    ("astar_iql_adroit", "astar_iql", {}),
    ("iql", "iql", IQL),
    ("sgc_td3_bc", "sgc_td3_bc", {}),
    ("td3_bc", "td3_bc", {}),
    ("task_adaptive", "iql", IQL | dict(mode="iql")),
    ("task_adaptive", "td3_bc", dict(mode="td3_bc")),
]
ONLINE_CASES = ["ppo", "awcpo", "awcpo_entropy", "rpo", "atrpo_en"]


@pytest.mark.parametrize(("name", "numbers", "settings"), OFFLINE_CASES)
def test_offline_update(name, numbers, settings):
    module, arrays = script(f"offline/{name}.py"), reference(numbers)
    data = module.Batch(*[arrays[f"data/{name}"].float() for name in module.Batch._fields])
    agent = build(module, arrays, OFFLINE_SETTINGS | settings, data)

    def update(k, rows):
        delayed = (
            [(k + 1) % module.Args.policy_delay == 0]
            if hasattr(module.Args, "policy_delay")
            else []
        )
        return agent.update(module.Batch(*(column[rows] for column in data)), *delayed)

    compare(agent, arrays, update)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_iql_update():
    module, arrays = script("offline/iql.py"), reference("iql")
    data = module.Batch(*[arrays[f"data/{name}"].float() for name in module.Batch._fields])
    agent = build(module, arrays, OFFLINE_SETTINGS | IQL, data)
    chosen = arrays["batches"][0].clone()

    def sample_and_update():
        return agent.update(module.Batch(*[column[chosen] for column in data]))

    step = speed.accelerate(sample_and_update, agent, module.Args(compile=True), updates=0)

    def update(k, rows):
        chosen.copy_(rows)
        return step()

    compare(agent, arrays, update)
    assert step.compiled and not step.obstacle


def test_rebrac_update(monkeypatch):
    module, arrays = script("offline/rebrac.py"), reference("rebrac")
    data = module.Batch(*[arrays[f"data/{name}"].float() for name in module.Batch._fields])
    agent = build(
        module,
        arrays,
        OFFLINE_SETTINGS | dict(actor_beta=0.1, critic_beta=0.5, target_noise=0.2),
        data,
    )

    def update(k, rows):
        monkeypatch.setattr(torch, "randn_like", lambda _: arrays["noise/next"][k].float())
        return agent.update(module.Batch(*(column[rows] for column in data)), k % 2 == 0)

    compare(agent, arrays, update)
    np.testing.assert_allclose(
        agent.act(arrays["eval/obs"].float()).detach(), arrays["eval/action"], **TOLERANCE
    )


@pytest.mark.parametrize("as_compiled", [False, True])
@pytest.mark.parametrize("name", ONLINE_CASES)
def test_online_update(name, as_compiled, monkeypatch):
    module, arrays = script(f"online/{name}_continuous.py"), reference(name)
    data = {
        key.replace("return", "returns"): value.float()
        for key, value in section(arrays, "data").items()
    }
    bound = np.ones(data["sample"].shape[1])
    agent = build(
        module,
        arrays,
        dict(lr=1e-2),
        dict(obs_dim=data["obs"].shape[1], action_low=-bound, action_high=bound),
    )
    monkeypatch.setattr(
        torch.compiler, "is_compiling", lambda: as_compiled
    )  # FlatAdam is then written out
    compare(
        agent,
        arrays,
        lambda _, rows: agent.update(module.Batch(**{key: x[rows] for key, x in data.items()})),
    )


CONTINUOUS_SPACES = dict(obs_dim=5, action_low=-np.ones(3), action_high=np.ones(3))


def transitions_of(module, arrays):
    return module.Batch(*[arrays[f"data/{name}"].float() for name in module.Batch._fields])


def test_td3(monkeypatch):
    module, arrays = script("online/td3_continuous.py"), reference("td3")
    data = transitions_of(module, arrays)
    agent = build(
        module,
        arrays,
        OFFLINE_SETTINGS | dict(target_noise=0.2, normalize_obs=False),
        CONTINUOUS_SPACES,
    )

    def update(k, rows):
        monkeypatch.setattr(torch, "randn_like", lambda _: arrays["noise/next"][k].float())
        return agent.update(module.Batch(*(column[rows] for column in data)), k % 2 == 1)

    compare(agent, arrays, update)
    action = agent.act(arrays["eval/obs"].float()).detach()
    np.testing.assert_allclose(action, arrays["eval/action"], **TOLERANCE)


def test_ifql(monkeypatch):
    module, arrays = script("offline/ifql.py"), reference("ifql")
    data = transitions_of(module, arrays)
    agent = build(module, arrays, OFFLINE_SETTINGS, data)

    def update(k, rows):
        monkeypatch.setattr(torch, "randn_like", lambda _: arrays["noise/x0"][k].float())
        monkeypatch.setattr(torch, "rand_like", lambda _: arrays["noise/t"][k].float())
        return agent.update(module.Batch(*(column[rows] for column in data)))

    compare(agent, arrays, update)
    action = agent.act_from(arrays["eval/obs"].float(), arrays["eval/z"].float()).detach()
    np.testing.assert_allclose(action, arrays["eval/action"], **TOLERANCE)


def flash_tensor(agent, key):
    if key == "log_alpha":
        return agent.log_alpha
    role, layer, kind = key.split("/")
    network = agent.get_submodule(references.ROLES.get(role, role))
    if layer == "norm5":
        return network.gain
    layers = network.norms if "norm" in layer else [*network.layers, *network.heads]
    return getattr(layers[int(layer.removeprefix("norm"))], kind)


def test_flash_sac(monkeypatch):
    module, arrays = script("online/flash_sac.py"), reference("flash_sac")
    data = transitions_of(module, arrays)
    settings = dict(hidden_dim=6, actor_dim=8, steps=4, lr=3e-3, final_lr=1.5e-3, polyak=0.1)
    agent = module.Agent(module.Args(**settings, normalize_obs=False), CONTINUOUS_SPACES)
    for key, value in section(arrays, "initial").items():
        flash_tensor(agent, key).data.copy_(value)
    monkeypatch.setattr(references, "parameter", flash_tensor)

    def update(k, rows):
        noises = [arrays["noise/next"][k].float(), arrays["noise/pi"][k].float()][: 2 - k % 2]
        monkeypatch.setattr(torch, "randn_like", lambda _: noises.pop())
        return agent.update(module.Batch(*(column[rows] for column in data)), k % 2 == 0)

    compare(agent, arrays, update)
    action = agent.act(arrays["eval/obs"].float()).detach()
    np.testing.assert_allclose(action, arrays["eval/action"], **TOLERANCE)

    scale, steps = module.RewardScale(module.Args(num_envs=2)), section(arrays, "scale")
    for t, reward in enumerate(steps["reward"]):
        ended = steps["terminal"][t].maximum(steps["timeout"][t]).float()
        scale.add(reward.float(), ended, torch.arange(2))
        np.testing.assert_allclose(scale.divisor, steps["divisor"][t], **TOLERANCE)


DISCRETE_SPACES = dict(obs_dim=5, actions=4)


def discrete_data(arrays):
    data = {key: value.float() for key, value in section(arrays, "data").items()}
    allowed = torch.ones(len(data["obs"]), 4, dtype=torch.bool)
    data |= dict(action=data["action"].long(), mask=allowed, next_mask=allowed)
    return data | dict(returns=data.get("return"))


def batch_of(module, data, rows):
    return module.Batch(*[data[name][rows] for name in module.Batch._fields])


def as_rollout(module, arrays, data):
    """With the next value of each step. Row 4t + i is step t of copy i."""
    ends = data["terminal"].view(16, 4) > 0
    known = dict(reward=data["reward"].view(16, 4), terminated=ends, ended=ends)
    next_value = torch.cat([data["value"][4:], arrays["last/value"].float()]).view(16, 4)
    return module.Rollout(**dict.fromkeys(module.Rollout._fields) | known), next_value


def test_discrete_ppo():
    module, arrays = script("online/ppo_discrete.py"), reference("ppo_discrete")
    data = discrete_data(arrays)
    agent = build(module, arrays, dict(lr=1e-2, normalize=False), DISCRETE_SPACES)
    rollout, next_value = as_rollout(module, arrays, data)
    advantage = module.gae(agent.args, rollout, data["value"].view(16, 4), next_value)
    np.testing.assert_allclose(advantage.flatten(), data["advantage"], **TOLERANCE)
    compare(agent, arrays, lambda _, rows: agent.update(batch_of(module, data, rows)))


def test_ppo_on_atari_has_the_same_losses_and_advantages():
    """Its encoder is swapped for the reference's two networks."""
    module, arrays = script("atari/ppo_atari.py"), reference("ppo_discrete")
    data = discrete_data(arrays)
    small = build(script("online/ppo_discrete.py"), arrays, dict(lr=1e-2), DISCRETE_SPACES)
    agent = module.Agent(module.Args(hidden_dim=1, clip_coef=0.2, value_clip=0.2), 4)
    agent.encoder, agent.actor, agent.value = nn.Identity(), small.actor, small.value
    agent.optimizer = speed.adam(agent.parameters(), 1e-2, eps=1e-5)
    rollout, next_value = as_rollout(module, arrays, data)
    advantage = module.gae(
        agent.args, rollout._replace(value=data["value"].view(16, 4)), next_value
    )
    np.testing.assert_allclose(advantage.flatten(), data["advantage"], **TOLERANCE)
    compare(agent, arrays, lambda _, rows: agent.update(batch_of(module, data, rows)))


@pytest.mark.parametrize("as_compiled", [False, True])
def test_pqn(as_compiled, monkeypatch):
    module, arrays = script("online/pqn.py"), reference("pqn")
    data = discrete_data(arrays)
    agent = build(module, arrays, dict(lr=1e-2, normalize=False), DISCRETE_SPACES)
    returns = module.lambda_returns(agent.args, *as_rollout(module, arrays, data))
    np.testing.assert_allclose(returns.flatten(), data["returns"], **TOLERANCE)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: as_compiled)
    compare(agent, arrays, lambda _, rows: agent.update(batch_of(module, data, rows)))
    assert agent.greedy()(arrays["eval/obs"].numpy()).tolist() == arrays["eval/action"].tolist()


@pytest.mark.parametrize(
    ("name", "copies"), [("online/dqn", [3]), ("offline/cql_discrete", [0, 4])]
)
def test_q_learning_with_a_target(name, copies):
    module, arrays = script(f"{name}.py"), reference(name.split("/")[1])
    data = discrete_data(arrays)
    settings = dict(lr=3e-3, normalize=False, alpha=0.5, cosine=False)
    if name == "online/dqn":
        data["terminal"] = data["terminal"] > 0
        agent = build(module, arrays, settings, DISCRETE_SPACES)
    else:
        agent = build(module, arrays, settings, batch_of(module, data, slice(None)))

    def update(k, rows):
        metrics = agent.update(batch_of(module, data, rows))
        if k in copies:
            agent.renew_target()
        return metrics

    compare(agent, arrays, update)
    act = getattr(agent, "act", None) or agent.act_from
    assert act(arrays["eval/obs"].float()).tolist() == arrays["eval/action"].tolist()


class FixedHeads(nn.Module):
    def __init__(self, *outputs):
        super().__init__()
        self.outputs = nn.ParameterList(outputs)

    def forward(self, _):
        return tuple(self.outputs)


@pytest.mark.parametrize("name", ["diql", "dciql"])
def test_atari_update(name):
    module, arrays = script(f"atari/{name}_atari.py"), reference(name)
    data = {
        key: value if key == "action" else value.float()
        for key, value in section(arrays, "data").items()
    }
    args = module.Args(hidden_dim=1, max_weight=np.inf, max_grad_norm=np.inf)
    agent = module.Agent(args, data["q"].shape[1], np.zeros((84, 84)))
    agent.net = FixedHeads(data["value"], data["q"], data["logits"])
    agent.target = FixedHeads(
        data["next_value"], data["q"].clone(), data["logits"].clone()
    ).requires_grad_(False)
    agent.optimizer = torch.optim.SGD(agent.net.parameters(), lr=0)
    loss = agent.update(
        module.Batch(None, data["action"].long(), data["reward"], None, data["terminal"])
    )["loss"]
    np.testing.assert_allclose(loss.item(), arrays["expected/loss"], **TOLERANCE)
    for key, output in zip(("value", "q", "logits"), agent.net.outputs, strict=True):
        np.testing.assert_allclose(
            output.grad, arrays[f"expected/grad_{key}"], err_msg=key, **TOLERANCE
        )


def test_her_actors():
    arrays = reference("her_actor")
    state, data = section(arrays, "infer_net"), section(arrays, "data")
    low, high = (
        data["action_centre"].numpy() + sign * data["action_half_range"].numpy() for sign in (-1, 1)
    )
    frozen = script("goal_conditioned/her_actor.py").HERActor({"infer_net": state}, low, high)
    np.testing.assert_allclose(
        frozen.get_action(data["obs"], data["goal"]), arrays["expected/action"], **TOLERANCE
    )

    module = script("goal_conditioned/her_ddpg.py")
    spaces = dict(
        obs_dim=frozen.obs_dim, goal_dim=frozen.goal_dim, action_low=low, action_high=high
    )
    agent = module.Agent(module.Args(hidden_dim=len(state["linear1.bias"]), buffer_size=1), spaces)
    agent.actor.load_state_dict(state)
    actions = goals.Policy(agent, spaces)(
        dict(observation=data["obs"].numpy(), desired_goal=data["goal"].numpy())
    )
    np.testing.assert_allclose(actions, arrays["expected/action"], **TOLERANCE)
