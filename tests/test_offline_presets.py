"""The settings that the IQL and TD3+BC families take, and what their buffers make of the data."""

import math
import types
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from helpers import script
from onefile_rl import runs, speed, tasks

TASK = "toy_tasks:Steer-v0"


def offline(name):
    return script(f"offline/{name}.py")


def test_task_adaptive_and_sgc_have_their_parents_tables():
    module = offline("task_adaptive")
    assert offline("iql").PRESETS == module.IQL_ROWS
    assert offline("td3_bc").PRESETS == module.TD3_BC_ROWS == offline("sgc_td3_bc").PRESETS


def dataset(returns=(0.0,), lengths=(8,), action_dim=4, **columns):
    """Made-up episodes, whose observation is the number of their episode."""
    rows = sum(lengths)
    obs = np.repeat(np.arange(len(lengths), dtype=np.float32), lengths)[:, None]
    action = np.zeros((rows, action_dim), np.float32)
    usual = dict(obs=obs, action=action, next_obs=obs, next_action=action)
    usual |= dict(reward=np.ones(rows, np.float32), terminal=np.ones(rows, np.float32))
    return types.SimpleNamespace(
        columns=usual | columns, returns=np.array(returns, float), lengths=np.array(lengths)
    )


def chosen(name, env, made_up=None, **given):
    """The settings that a run under that name would take."""
    module = offline(name)
    args = module.Args(env=env, **given)
    if name == "task_adaptive":
        return module.choose_algorithm(args, 2)
    names = tasks.preset_names(env)
    if name == "hybrid_iql_td3_bc":
        names = module.preset_names(env, made_up or dataset())
    return runs.apply_preset(args, module.PRESETS, names)


ANTMAZE = "antmaze-large-play-v2"
CUBE = "cube-single-play-singletask-task2-v0"
HUMANOID = "humanoidmaze-medium-navigate-singletask-v0"
LARGE = dict(hidden_dim=512, actor_layers=4, critic_layers=4, final_eval_episodes=50)


@pytest.mark.parametrize(
    ("name", "env", "given", "expected"),
    [
        (
            "iql",
            "pen-human-v1",
            {},
            dict(preset="adroit", expectile=0.8, dropout=0.1, polyak=0.005),
        ),
        ("iql", "pen", dict(dropout=0.0), dict(preset="adroit", expectile=0.8, dropout=0.0)),
        (
            "iql",
            "Pendulum-v1",
            {},
            dict(preset="default", expectile=0.7, dropout=0.0, deterministic=False),
        ),
        ("iql", "hopper-medium-v2", {}, dict(deterministic=True, return_span=1000.0, polyak=0.001)),
        (
            "iql",
            "hopper-medium-v2",
            dict(deterministic=False),
            dict(deterministic=False, polyak=0.001),
        ),
        (
            "iql",
            "hopper-medium-replay-v2",
            {},
            dict(deterministic=True, return_span=1000.0, polyak=0.001),
        ),
        (
            "iql",
            "hopper-medium-expert-v2",
            {},
            dict(expectile=0.5, beta=6.0, deterministic=False, return_span=0.0),
        ),
        ("iql", "hopper-medium-expert-v2", dict(beta=3.0), dict(expectile=0.5, beta=3.0)),
        ("iql", "hopper-expert-v2", {}, dict(preset="default")),
        (
            "rebrac",
            "pen-cloned-v1",
            {},
            dict(actor_beta=0.05, critic_beta=0.5, batch_size=256, actor_lr=3e-4),
        ),
        ("rebrac", "door-expert-v1", dict(critic_beta=0.0), dict(actor_beta=0.05, critic_beta=0.0)),
        (
            "rebrac",
            "walker2d-random-v2",
            {},
            dict(preset="walker2d-random", batch_size=1024, critic_lr=1e-3),
        ),
        (
            "rebrac",
            "hopper",
            {},
            dict(preset="default", actor_beta=0.4, critic_beta=0.01, batch_size=256),
        ),
        (
            "rebrac",
            "hopper",
            dict(preset="hopper-medium"),
            dict(preset="hopper-medium", actor_beta=0.01),
        ),
        ("td3_bc", ANTMAZE, {}, dict(reward_shift=-1.0, discount=0.99)),
        ("td3_bc", "kitchen-mixed-v0", {}, dict(reward_shift=0.0)),
        ("td3_bc", HUMANOID, {}, dict(discount=0.995, final_eval_episodes=50)),
        ("td3_bc", ANTMAZE, dict(reward_shift=0.0), dict(reward_shift=0.0)),
        ("sgc_td3_bc", ANTMAZE, {}, dict(reward_shift=-1.0)),
        ("task_adaptive", ANTMAZE, dict(mode="td3_bc"), dict(reward_shift=-1.0, polyak=0.005)),
        (
            "rebrac",
            ANTMAZE,
            {},
            dict(actor_beta=0.002, reward_scale=100.0, discount=0.999, critic_lr=5e-5),
        ),
        ("rebrac", ANTMAZE, dict(reward_shift=-5.0), dict(reward_scale=100.0, reward_shift=-5.0)),
        (
            "rebrac",
            "maze2d-large-v1",
            {},
            dict(actor_beta=0.003, critic_beta=0.001, reward_scale=1.0),
        ),
        ("rebrac", CUBE, {}, dict(actor_beta=1.0, critic_beta=0.0, final_eval_episodes=50)),
        (
            "rebrac",
            "cube-triple-play-singletask-v0",
            {},
            dict(actor_beta=0.4, final_eval_episodes=50),
        ),
        ("rebrac", "D4RL/pen/cloned-v2", {}, dict(preset="pen-cloned")),
        ("rebrac", "mujoco/hopper/medium-v0", {}, dict(preset="hopper-medium")),
        ("rebrac", "AdroitHandDoor-v1", {}, dict(preset="default")),
        ("hybrid_iql_td3_bc", "hopper", dict(q_coef=0.0), dict(expectile=0.8, q_coef=0.0)),
        ("hybrid_iql_td3_bc", "hopper", dict(preset="halfcheetah"), dict(expectile=0.9)),
        ("bc", CUBE, {}, dict(final_eval_episodes=50)),
    ],
)
def test_a_preset_has_the_published_settings_and_flags_win(name, env, given, expected):
    args = chosen(name, env, **given)
    assert {key: getattr(args, key) for key in expected} == expected


IQL_SETTINGS = {
    ANTMAZE: dict(expectile=0.9, beta=10.0, reward_shift=-1.0, dropout=0.0, hidden_dim=256),
    "maze2d-umaze-v1": dict(expectile=0.7, beta=3.0, reward_shift=0.0, dropout=0.0),
    "kitchen-mixed-v0": dict(expectile=0.7, beta=0.5, reward_shift=0.0, dropout=0.1),
} | {
    f"{name}-singletask-v0": dict(
        LARGE, expectile=0.9, beta=beta, discount=discount, reward_shift=0
    )
    | dict(hidden_dim=256 if name.endswith("-play") else 512)
    for name, beta, discount in [
        ("antmaze-large-navigate", 10, 0.99),
        ("antmaze-giant-navigate", 10, 0.995),
        ("pointmaze-giant-navigate", 10, 0.995),
        ("humanoidmaze-medium-navigate", 10, 0.995),
        ("antsoccer-arena-navigate", 1, 0.995),
        ("cube-single-play", 1, 0.99),
        ("cube-double-play", 0.3, 0.99),
        ("scene-play", 10, 0.99),
        ("puzzle-3x3-play", 10, 0.99),
        ("puzzle-4x4-play", 3, 0.99),
    ]
}
BORROWERS = ["custom_adroit", "tc_iql_adroit", "astar_iql_adroit", "hybrid_iql_td3_bc"]


@pytest.mark.parametrize("name", ["iql", "task_adaptive", *BORROWERS])
def test_iql_and_its_variants_take_its_published_settings(name):
    for env, expected in IQL_SETTINGS.items():
        args = chosen(name, env)
        own = {
            key: getattr(args, key) for key in expected if key != "dropout" or hasattr(args, key)
        }
        assert own.items() <= expected.items(), env
        assert not getattr(args, "return_span", 0)


@pytest.mark.parametrize("name", ["iql", "rebrac"])
def test_the_networks_on_ogbench_are_those_of_the_source(name):
    """Four layers of 512 with GELU on raw observations, and LayerNorm in all but the actor."""
    batch = offline(name).Batch(*[torch.randn(8, 4) + 1 for _ in offline(name).Batch._fields])
    agent = offline(name).Agent(chosen(name, HUMANOID), batch)
    actor = agent.actor.net if name == "iql" else agent.actor
    critics = [agent.critic.q1, agent.critic.q2, *([agent.value] if name == "iql" else [])]
    for net in (actor, *critics):
        layers = [layer for layer in net if not isinstance(layer, nn.Identity | nn.Tanh)]
        hidden = [nn.Linear, nn.GELU] if net is actor else [nn.Linear, nn.GELU, nn.LayerNorm]
        assert [type(layer) for layer in layers] == hidden * 4 + [speed.LastLinear]
        assert {layer.in_features for layer in layers[1:] if isinstance(layer, nn.Linear)} == {512}
    assert torch.equal(agent.act(batch.obs), agent.actor(batch.obs))


def test_iql_on_ogbench_has_a_fixed_sigma_and_rate():
    args = chosen("iql", CUBE)
    assert args.deterministic and not args.cosine


def test_rebrac_has_a_row_for_every_adroit_and_locomotion_set():
    hands = product(["pen", "door", "hammer", "relocate"], ["human", "cloned", "expert"], ["v1"])
    kinds = ["random", "medium", "expert", "medium-replay", "medium-expert", "full-replay"]
    for task, kind, version in (
        *hands,
        *product(["hopper", "walker2d", "halfcheetah"], kinds, ["v2"]),
    ):
        assert chosen("rebrac", f"{task}-{kind}-{version}").preset == f"{task}-{kind}"


@pytest.mark.parametrize(
    ("rows", "action_dim", "preset"),
    [(9_000, 4, "walker2d"), (11_000, 4, "halfcheetah"), (11_000, 3, "hopper")],
)
def test_the_hybrid_goes_by_the_data_and_not_its_name(rows, action_dim, preset):
    terminal = (np.arange(rows) == 0).astype(np.float32)
    made_up = dataset(lengths=[rows], action_dim=action_dim, terminal=terminal)
    for env in ("hopper-medium-v2", "halfcheetah", TASK):
        assert chosen("hybrid_iql_td3_bc", env, made_up).preset == preset


@pytest.mark.parametrize("name", ["iql", "hybrid_iql_td3_bc"])
@pytest.mark.parametrize(
    ("returns", "span", "factor"),
    [
        ([3, 14, -6, math.nan], 1000.0, 50),
        ([3, 14, -6, math.nan], 0.0, 1),
        ([7, 7, 7, math.nan], 1000.0, 1),
        ([math.nan] * 4, 1000.0, 1),
    ],
)
def test_rewards_are_spanned_by_finished_episodes_then_scaled_then_shifted(
    name, returns, span, factor
):
    args = offline(name).Args(return_span=span, reward_scale=2.0, reward_shift=-1.0)
    buffer = offline(name).Buffer(dataset(returns, [1] * 4), args, "cpu")
    assert buffer.transitions.reward.tolist() == [2 * factor - 1] * 4


@pytest.mark.parametrize(
    ("fraction", "episodes"),
    [(0.01, [1] * 3), (0.5, [1] * 3 + [3] * 2), (0.51, [0] + [1] * 3 + [3] * 2)],
)
def test_top_fraction_keeps_the_best_finished_episodes(fraction, episodes):
    module = offline("bc")
    args = module.Args(top_fraction=fraction)
    buffer = module.Buffer(dataset([3, 14, -6, 7.5, math.nan], [1, 3, 1, 2, 4]), args, "cpu")
    assert buffer.transitions.obs.flatten().tolist() == episodes
    with pytest.raises(runs.UserError, match="finished episodes"):
        module.Buffer(dataset([math.nan]), args, "cpu")
