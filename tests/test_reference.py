"""Each script's real `update` against what the original formulation computes. All numbers come from the files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from helpers import script

TOLERANCE = dict(atol=2e-5, rtol=2e-5)
OFFLINE_SETTINGS = dict(actor_lr=3e-3, critic_lr=3e-3, value_lr=3e-3, polyak=0.1, dropout=0.0, target_noise=0.0)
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
ROLES = {f"q{k}{target}": f"critic{target}.q{k}" for k in (1, 2) for target in ("", "_target")}


def reference(name):
    with np.load(Path(__file__).parent / "reference" / f"{name}.npz") as file:
        return {key: torch.from_numpy(file[key]) for key in file}


def section(arrays, prefix):
    return {key.removeprefix(f"{prefix}/"): value for key, value in arrays.items() if key.startswith(f"{prefix}/")}


def parameter(agent, key):
    """The agent's tensor for a name such as q1_target/0/weight."""
    if key == "log_std":
        return next(value for name, value in agent.named_parameters() if name.endswith("log_std"))
    role, layer, kind = key.split("/")
    network = getattr(agent, "learner", agent).get_submodule(ROLES.get(role, role))
    layer_type = nn.LayerNorm if layer.startswith("norm") else nn.Linear
    layers = [module for module in network.modules() if isinstance(module, layer_type)]
    return getattr(layers[int(layer.removeprefix("norm"))], kind)


def build(module, arrays, settings, *inputs):
    """An agent with the reference's width and initial weights."""
    settings = settings | dict(hidden_dim=len(arrays["initial/actor/0/bias"]))
    agent = module.Agent(module.Args(**{k: v for k, v in settings.items() if hasattr(module.Args, k)}), *inputs)
    initial = section(arrays, "initial")
    assert len(initial) == len(list(agent.parameters()))
    for key, value in initial.items():
        assert parameter(agent, key).shape == value.shape
        parameter(agent, key).data.copy_(value)
    return agent


def compare(agent, arrays, update):
    """Run `update(k, rows)` on each batch, and compare its metrics and the final weights."""
    for k, rows in enumerate(arrays["batches"]):
        metrics = update(k, rows)
        for key, expected in section(arrays, "expected").items():
            if expected[k].isnan():
                assert key not in metrics
            else:
                np.testing.assert_allclose(metrics[key].item(), expected[k], err_msg=f"{key}[{k}]", **TOLERANCE)
    assert section(arrays, "final")
    for key, expected in section(arrays, "final").items():
        np.testing.assert_allclose(parameter(agent, key).detach(), expected, err_msg=key, **TOLERANCE)


@pytest.mark.parametrize(("name", "numbers", "settings"), OFFLINE_CASES)
def test_offline_update(name, numbers, settings):
    module, arrays = script(f"offline/{name}.py"), reference(numbers)
    data = module.Batch(**{key: value.float() for key, value in section(arrays, "data").items()})
    agent = build(module, arrays, OFFLINE_SETTINGS | settings, data)

    def update(k, rows):
        delayed = [(k + 1) % module.Args.policy_delay == 0] if hasattr(module.Args, "policy_delay") else []
        return agent.update(module.Batch(*(column[rows] for column in data)), *delayed)

    compare(agent, arrays, update)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_iql_update():
    module, arrays = script("offline/iql.py"), reference("iql")
    data = module.Batch(**{key: value.float() for key, value in section(arrays, "data").items()})
    agent = build(module, arrays, OFFLINE_SETTINGS | IQL, data)
    chosen = arrays["batches"][0].clone()
    step = module.Graphed(lambda: agent.update(module.Batch(*[x[chosen] for x in data])), agent, False, True)

    def update(k, rows):
        chosen.copy_(rows)
        return step()

    compare(agent, arrays, update)
    assert step.compiled is not None


def test_rebrac_update(monkeypatch):
    module, arrays = script("offline/rebrac.py"), reference("rebrac")
    data = module.Batch(**{key: value.float() for key, value in section(arrays, "data").items()})
    agent = build(module, arrays, OFFLINE_SETTINGS | dict(actor_beta=0.1, critic_beta=0.5, target_noise=0.2), data)

    def update(k, rows):
        monkeypatch.setattr(torch, "randn_like", lambda _: arrays["noise/next"][k].float())
        return agent.update(module.Batch(*(column[rows] for column in data)), k % 2 == 0)

    compare(agent, arrays, update)
    np.testing.assert_allclose(agent.act(arrays["eval/obs"].float()).detach(), arrays["eval/action"], **TOLERANCE)


@pytest.mark.parametrize("as_compiled", [False, True])
@pytest.mark.parametrize("name", ONLINE_CASES)
def test_online_update(name, as_compiled, monkeypatch):
    module, arrays = script(f"online/{name}_continuous.py"), reference(name)
    data = {key.replace("return", "returns"): value.float() for key, value in section(arrays, "data").items()}
    bound = np.ones(data["sample"].shape[1])
    agent = build(
        module, arrays, dict(lr=1e-2), dict(obs_dim=data["obs"].shape[1], action_low=-bound, action_high=bound)
    )
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: as_compiled)  # FlatAdam is then written out
    compare(agent, arrays, lambda _, rows: agent.update(module.Batch(**{key: x[rows] for key, x in data.items()})))


class FixedHeads(nn.Module):
    def __init__(self, *outputs):
        super().__init__()
        self.outputs = nn.ParameterList(outputs)

    def forward(self, _):
        return tuple(self.outputs)


@pytest.mark.parametrize("name", ["diql", "dciql"])
def test_atari_update(name):
    module, arrays = script(f"atari/{name}_atari.py"), reference(name)
    data = {key: value if key == "action" else value.float() for key, value in section(arrays, "data").items()}
    args = module.Args(hidden_dim=1, max_weight=np.inf, max_grad_norm=np.inf)
    agent = module.Agent(args, data["q"].shape[1])
    agent.net = FixedHeads(data["value"], data["q"], data["logits"])
    agent.target = FixedHeads(data["next_value"], data["q"].clone(), data["logits"].clone()).requires_grad_(False)
    agent.optimizer = torch.optim.SGD(agent.net.parameters(), lr=0)
    loss = agent.update(module.Batch(None, data["action"].long(), data["reward"], None, data["terminal"]))["loss"]
    np.testing.assert_allclose(loss.item(), arrays["expected/loss"], **TOLERANCE)
    for key, output in zip(("value", "q", "logits"), agent.net.outputs, strict=True):
        np.testing.assert_allclose(output.grad, arrays[f"expected/grad_{key}"], err_msg=key, **TOLERANCE)


def test_her_actors():
    arrays = reference("her_actor")
    state, data = section(arrays, "infer_net"), section(arrays, "data")
    low, high = (data["action_centre"].numpy() + sign * data["action_half_range"].numpy() for sign in (-1, 1))
    frozen = script("goal_conditioned/her_actor.py").HERActor({"infer_net": state}, low, high)
    np.testing.assert_allclose(frozen.get_action(data["obs"], data["goal"]), arrays["expected/action"], **TOLERANCE)

    module = script("goal_conditioned/her_ddpg.py")
    spaces = dict(obs_dim=frozen.obs_dim, goal_dim=frozen.goal_dim, action_low=low, action_high=high)
    agent = module.Agent(module.Args(hidden_dim=len(state["linear1.bias"]), buffer_size=1), spaces)
    agent.actor.load_state_dict(state)
    actions = module.as_policy(agent, spaces)(dict(observation=data["obs"].numpy(), desired_goal=data["goal"].numpy()))
    np.testing.assert_allclose(actions, arrays["expected/action"], **TOLERANCE)
