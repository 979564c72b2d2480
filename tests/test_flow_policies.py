"""FQL and QC-FQL: the authors' numbers, and what those do not reach."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from _scripts.fake_data import write_hdf5
from _scripts.shipped import ROOT
from check import Checker, outcome
from helpers import script
from test_reference import ROLES, TOLERANCE, reference, section

FQL = "offline/fql.py"
QC_FQL = "offline/qc_fql.py"
CPU = torch.device("cpu")
TASK = "toy_tasks:Steer-v0"


def small(name, **settings):
    """A narrow agent, for 5 observation and 3 action dimensions."""
    module = script(name)
    torch.manual_seed(0)
    data = module.Batch(*[None] * len(module.Batch._fields))._replace(obs=torch.zeros(1, 5), action=torch.zeros(1, 3))
    return module.Agent(module.Args(**dict(hidden_dim=16) | settings), data)


def parameter(agent, key):
    """The agent's tensor for a name such as q1_target/norm0/weight."""
    role, layer, kind = key.split("/")
    wanted = nn.LayerNorm if layer.startswith("norm") else nn.Linear
    layers = [each for each in agent.get_submodule(ROLES.get(role, role)).modules() if isinstance(each, wanted)]
    return getattr(layers[int(layer.removeprefix("norm"))], kind)


@pytest.mark.parametrize(
    ("name", "numbers", "settings"),
    [
        (FQL, "fql", dict(alpha=10.0)),
        (FQL, "fql_min", dict(alpha=1.0, min_target=True, normalize_q=True)),
        (QC_FQL, "qc_fql", dict(alpha=100.0, chunk_length=3)),
    ],
)
def test_update_matches_the_authors(name, numbers, settings, monkeypatch):
    module, arrays = script(name), reference(numbers)
    data = module.Batch(**section(arrays, "data"), next_action=arrays["data/action"])
    width = len(arrays["initial/actor/0/bias"])
    agent = module.Agent(module.Args(hidden_dim=width, actor_lr=3e-3, critic_lr=3e-3, polyak=0.1, **settings), data)
    initial, final = section(arrays, "initial"), section(arrays, "final")
    assert len(initial) == len(final) == len(list(agent.parameters()))
    for key, value in initial.items():
        assert parameter(agent, key).shape == value.shape
        parameter(agent, key).data.copy_(value)

    normal, uniform = [], []
    monkeypatch.setattr(torch, "randn_like", lambda like: normal.pop(0).view_as(like))
    monkeypatch.setattr(torch, "rand_like", lambda like: uniform.pop(0).view_as(like))
    for k, rows in enumerate(arrays["batches"]):
        normal += [arrays[f"noise/{draw}"][k] for draw in ("next", "x0", "z")]
        uniform += [arrays["noise/t"][k]]
        if "chunk_length" in settings:
            rows = rows[:, None] + torch.arange(settings["chunk_length"])
        metrics = agent.update(module.Batch(*(column[rows] for column in data)))
        assert not normal and not uniform
        for key, expected in section(arrays, "expected").items():
            np.testing.assert_allclose(metrics[key].item(), expected[k], err_msg=f"{key}[{k}]", **TOLERANCE)
    for key, expected in final.items():
        np.testing.assert_allclose(parameter(agent, key).detach(), expected, err_msg=key, **TOLERANCE)
    action = agent.act_from(arrays["eval/obs"], arrays["eval/z"])
    np.testing.assert_allclose(action.detach().flatten(1), arrays["eval/action"], **TOLERANCE)


@pytest.mark.parametrize("name", [FQL, QC_FQL])
def test_networks_start_as_the_authors_do(name):
    agent = small(name, hidden_dim=512)
    for net, norms in ((agent.actor, 0), (agent.flow, 0), (agent.critic.q1, 4), (agent.critic.q2, 4)):
        layers = [each for each in net.modules() if isinstance(each, nn.Linear)]
        assert len(layers) == 5
        for layer in layers:
            bound = math.sqrt(6 / (layer.in_features + layer.out_features))
            assert 0.95 * bound < layer.weight.abs().max() <= bound
            assert layer.weight.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.1)
            assert not layer.bias.any()
        assert [each.eps for each in net.modules() if isinstance(each, nn.LayerNorm)] == [1e-6] * norms
    assert all(map(torch.equal, agent.critic.parameters(), agent.critic_target.parameters()))
    assert not torch.equal(agent.critic.q1[0].weight, agent.critic.q2[0].weight)


@pytest.mark.parametrize(
    ("name", "env", "expected"),
    [
        (FQL, "antmaze-umaze-diverse-v2", dict(alpha=10, reward_shift=-1, steps=500_000, min_target=False)),
        (FQL, "antmaze-large-play-v2", dict(alpha=3, reward_shift=-1, normalize_q=False)),
        (FQL, "antmaze-large-navigate-singletask-v0", dict(alpha=10, reward_shift=0, min_target=True, steps=10**6)),
        (FQL, "antmaze-giant-navigate-singletask-task3-v0", dict(alpha=10, discount=0.995, min_target=True)),
        (FQL, "pen-expert-v1", dict(alpha=3000, min_target=True, steps=500_000)),
        (FQL, "puzzle-3x3-play-singletask-v0", dict(alpha=1000, sparse_reward=False, discount=0.99)),
        (FQL, "hopper-medium-v2", dict(alpha=1, normalize_q=True, min_target=False)),
        (QC_FQL, "puzzle-3x3-play-singletask-v0", dict(alpha=300, sparse_reward=True, normalize_q=False)),
        (QC_FQL, "cube-triple-play-singletask-task2-v0", dict(alpha=100, sparse_reward=False, chunk_length=5)),
        (QC_FQL, "pen-human-v1", dict(alpha=10_000, sparse_reward=False, min_target=True)),
    ],
)
def test_published_settings(name, env, expected):
    module = script(name)
    args = module.apply_preset(module.Args(env=env), module.PRESETS)
    assert {key: getattr(args, key) for key in expected} == expected


def test_sparse_rewards_come_before_the_scale_and_the_shift():
    module = script(FQL)
    args = module.Args(sparse_reward=True, reward_scale=2.0, reward_shift=0.5)
    assert module.training_reward(torch.tensor([-3.0, 0.0, -1.0]), args).tolist() == [-1.5, 0.5, -1.5]


def episodes(lengths, terminals):
    """D4RL's arrays for Steer. An observation is its episode's number and its step."""
    obs = np.array([(episode, step) for episode, length in enumerate(lengths) for step in range(length)], float)
    ends = np.cumsum(lengths) - 1
    rows = np.arange(len(obs))
    return {
        "observations": obs,
        "next_observations": obs + np.array([0, 1]),
        "actions": np.tile([-1.0, 1.0], (len(obs), 1)),
        "rewards": rows.astype(float),
        "terminals": np.isin(rows, ends[np.array(terminals)]),
        "timeouts": np.isin(rows, ends[~np.array(terminals)]),
    }


def load(name, arrays, **settings):
    module = script(name)
    dataset = write_hdf5(Path("data.hdf5"), arrays)
    return module.load_dataset(module.Args(env=TASK, dataset=str(dataset), **settings), CPU)


@pytest.mark.parametrize("name", [FQL, QC_FQL])
def test_the_datas_actions_stay_inside_their_bounds(name):
    action = load(name, episodes([9], [True])).transitions.action
    assert torch.equal(action, torch.tensor([-1 + 1e-5, 1 - 1e-5]).expand(9, 2))


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=4), st.integers(0, 4), st.integers(1, 4))
def test_chunks_are_any_consecutive_rows_and_know_where_episodes_end(shapes, place, h):
    lengths, terminals = zip(*shapes[:place], (5, False), *shapes[place:], strict=True)
    data = load(QC_FQL, episodes(lengths, terminals), chunk_length=h)
    kept = [length - (not terminal) for length, terminal in zip(lengths, terminals, strict=True)]
    steps = [(episode, step) for episode, length in enumerate(kept) for step in range(length)]
    torch.manual_seed(0)
    batch = data.sample(600)
    chunks = {tuple(map(tuple, chunk)) for chunk in batch.obs.tolist()}
    assert chunks == {tuple(steps[first : first + h]) for first in range(len(steps) - h + 1)}
    episode, step = batch.obs.long().unbind(-1)
    assert torch.equal(batch.episode_end == 1, step == torch.tensor(kept)[episode] - 1)


def test_a_chunk_longer_than_every_episode_is_refused():
    with pytest.raises(script(QC_FQL).UserError, match=r"longest episode has 4 .* --chunk-length"):
        load(QC_FQL, episodes([4, 5], [True, False]))


@pytest.mark.parametrize("end", range(4))
def test_the_next_episode_trains_neither_the_critics_nor_the_flows_targets(end):
    """Chunks of 4 whose episode ends on row `end`, with networks that output their last bias, 0."""
    agent = small(QC_FQL, chunk_length=4, discount=0.5)
    for net in (agent.flow.net, agent.critic.q1, agent.critic.q2, agent.critic_target.q1, agent.critic_target.q2):
        nn.init.zeros_(net[-1].weight)
    obs, action, ends = torch.randn(8, 4, 5), torch.rand(8, 4, 3), torch.eye(4)[end].expand(8, 4)
    agent.update(script(QC_FQL).Batch(obs, action, torch.ones(8, 4), obs, action, torch.zeros(8, 4), ends))
    assert agent.flow.net[-1].bias.view(4, 3).all(1).tolist() == [step <= end for step in range(4)]
    assert agent.critic.q1[-1].bias.any() == (end == 3)


def test_chunks_of_one_are_fql():
    settings = dict(env=TASK, steps=4, eval_every=0)
    plain = outcome(Checker(ROOT / FQL, Path(), **settings).train("plain"))
    chunked = outcome(Checker(ROOT / QC_FQL, Path(), **settings).train("chunked", chunk_length=1))
    weights = [key for key in plain if key.startswith("['agent']")]
    assert weights
    for key in [*weights, "the final returns"]:
        torch.testing.assert_close(chunked[key], plain[key], atol=1e-6, rtol=1e-4)


def test_a_chunk_is_played_to_its_end_or_the_episodes():
    agent = small(QC_FQL, chunk_length=3)
    obs = torch.randn(6, 2, 5)
    torch.manual_seed(1)
    chunks = [agent.act_from(obs[step], **agent.example_inputs(2)) for step in (0, 3, 5)]
    assert chunks[0].shape == (2, 3, 3)
    torch.manual_seed(1)
    actions = [agent.act(each) for each in obs[:5]]
    agent.reset()
    actions.append(agent.act(obs[5]))
    assert torch.equal(torch.stack(actions, 1), torch.cat([chunks[0], chunks[1][:, :2], chunks[2][:, :1]], 1))
    with pytest.raises(script(QC_FQL).UserError, match="reset"):
        agent.act(obs[0, :1])


def test_fql_draws_fresh_noise_at_every_step_and_clips():
    agent = small(FQL)
    obs = 30 * torch.randn(50, 5)
    torch.manual_seed(1)
    expected = [agent.act_from(obs, **agent.example_inputs(50)) for _ in range(2)]
    torch.manual_seed(1)
    assert all(torch.equal(agent.act(obs), each) for each in expected)
    assert not torch.equal(*expected) and expected[0].abs().max() == 1


def test_fql_keeps_two_modes_where_a_gaussian_falls_between():
    """One step, which pays 1 within 0.2 of ±0.6. Four fifths of the data is near those, and the rest is uniform."""
    torch.manual_seed(0)
    rows = 4000
    good = 0.6 * torch.randn(rows, 1).sign() + 0.05 * torch.randn(rows, 1)
    action = torch.where(torch.rand(rows, 1) < 0.8, good, 2 * torch.rand(rows, 1) - 1)
    obs = torch.zeros(rows, 1)

    def in_a_mode(a):
        return ((a[:, 0].abs() - 0.6).abs() < 0.2).float()

    def trained(name, **settings):
        module = script(name)
        data = module.Batch(obs, action, in_a_mode(action), obs, action, torch.ones(rows))
        quick = dict(hidden_dim=32, actor_layers=2, critic_layers=2, actor_lr=3e-3, critic_lr=3e-3, polyak=0.1)
        agent = module.Agent(module.Args(**quick | settings), data)
        for _ in range(settings["steps"]):
            chosen = torch.randint(rows, (128,))
            agent.update(module.Batch(*(column[chosen] for column in data)))
        return agent.eval()

    flow = trained(FQL, steps=800, **script(FQL).PRESETS["default"]).act(obs)
    iql = trained("offline/tc_iql_adroit.py", steps=400, value_lr=3e-3, dropout=0.0, delta_coef=0.0, q_coef=0.0)
    mean = iql.act(obs)
    sampled = mean + iql.actor.log_std.exp() * torch.randn(rows, 1)
    shares = {name: in_a_mode(a).mean().item() for name, a in dict(flow=flow, mean=mean, sampled=sampled).items()}
    print(f"in a mode: {shares}; FQL in the upper: {(flow > 0).float().mean():.2f}; Gaussian's mean: {mean[0, 0]:.2f}")
    assert shares["flow"] > 0.8 and 0.3 < (flow > 0).float().mean() < 0.7
    assert mean.abs().max() < 0.2 and shares["sampled"] < 0.45
