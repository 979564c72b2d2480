"""Decision Transformer: CORL's numbers, and what those do not reach."""

import math
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from helpers import read_json, script, train
from onefile_rl import runs, speed, tasks
from onefile_rl.data import Dataset
from references import TOLERANCE, reference, section

DT = "offline/dt.py"
TASK = "toy_tasks:Steer-v0"
LAYERS = {
    r"time": "embed_time",
    r"norm(\d+)a": r"blocks.\1.attention_norm",
    r"norm(\d+)b": r"blocks.\1.mlp_norm",
    r"(qkv|out|up|down)(\d+)": r"blocks.\2.\1",
}


def parameter(agent, key):
    """The agent's tensor for a name such as actor/qkv0/weight."""
    role, layer, kind = key.split("/")
    for theirs, ours in LAYERS.items():
        layer = re.sub(f"^{theirs}$", ours, layer)
    return agent.get_parameter(f"{role}.{layer}.{kind}")


def test_update_matches_corl():
    module, arrays = script(DT), reference("dt")
    data = module.Batch(**section(arrays, "data"))
    entries, width = arrays["initial/actor/time/weight"].shape
    sizes = dict(
        hidden_dim=width, time_entries=entries, context_length=data.time.shape[1], num_layers=2
    )
    args = module.Args(
        **sizes, return_scale=1.0, dropout=0.0, actor_lr=3e-3, warmup_steps=2, weight_decay=0.1
    )
    agent = module.Agent(args, data._replace(obs=data.obs[:, 0], action=data.action[:, 0]))
    agent.actor.obs_mean.zero_()  # the reference's observations are already normalised
    agent.actor.obs_std.fill_(1)
    initial, final = section(arrays, "initial"), section(arrays, "final")
    assert len(initial) == len(final) + args.num_layers == len(list(agent.parameters()))
    for key, value in initial.items():
        assert parameter(agent, key).shape == value.shape
        parameter(agent, key).data.copy_(value)
    for rows, expected in zip(arrays["batches"], arrays["expected/actor_loss"], strict=True):
        metrics = agent.update(module.Batch(*(column[rows] for column in data)))
        np.testing.assert_allclose(metrics["actor_loss"].item(), expected, **TOLERANCE)
    for key, expected in final.items():
        np.testing.assert_allclose(
            parameter(agent, key).detach(), expected, err_msg=key, **TOLERANCE
        )


def small(**settings):
    """A narrow agent with large weights, so that every input shows, and its observations."""
    module = script(DT)
    torch.manual_seed(0)
    obs = 3 * torch.randn(10, 2) + 1
    args = module.Args(**dict(hidden_dim=16, context_length=4, return_scale=0.5) | settings)
    agent = module.Agent(args, module.Batch(obs, torch.zeros(10, 2), None, None, None))
    for weight in agent.parameters():
        nn.init.normal_(weight, std=0.3)
    return agent.eval(), obs


def window(steps):
    obs, action = torch.randn(2, 1, steps, 2)
    return script(DT).Batch(
        obs, action, torch.randn(1, steps), torch.arange(steps)[None], torch.ones(1, steps)
    )


def test_the_network_starts_as_corls_does():
    module = script(DT)
    torch.manual_seed(0)
    actor = module.Agent(
        module.Args(), module.Batch(torch.randn(9, 11), torch.zeros(9, 3), None, None, None)
    ).actor
    assert len(actor.blocks) == 3 and actor.embed_time.weight.shape == (1020, 128)
    for name, layer in actor.named_modules():
        if name.endswith("qkv"):
            assert layer.weight.abs().max().item() == pytest.approx(
                math.sqrt(6 / (4 * 128)), rel=1e-3
            )
        elif isinstance(layer, nn.Linear | nn.Embedding):
            assert layer.weight.std().item() == pytest.approx(0.02, rel=0.15)
            assert layer.weight.abs().max() > 0.04  # which a uniform draw of that spread never is
        if isinstance(layer, nn.Linear):
            assert not layer.bias.any()
    assert [layer.eps for layer in actor.modules() if isinstance(layer, nn.LayerNorm)] == [1e-5] * 8


def test_observations_are_normalised_and_returns_scaled():
    agent, obs = small()
    steps, seen = window(4), []
    for layer in (agent.actor.embed_return, agent.actor.embed_obs):
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent.actor(steps)
    np.testing.assert_allclose(seen[0][..., 0], 0.5 * steps.return_to_go)
    expected = (steps.obs.numpy() - obs.numpy().mean(0)) / (obs.numpy().std(0) + 1e-6)
    np.testing.assert_allclose(seen[1], expected, atol=1e-6)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = script(DT).Dropout(0.2)(torch.ones(10_000))
    assert dropped.unique().tolist() == [0, 1.25] and abs(dropped.mean() - 1) < 0.02


def test_dropout_is_in_corls_places_and_in_training_alone(monkeypatch):
    agent, _ = small()
    rates = []

    def attention(q, k, v, mask, dropout):
        rates.append(("attention", dropout))
        return v

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", attention)
    for layer in agent.modules():
        if isinstance(layer, nn.Dropout):
            layer.register_forward_hook(
                lambda layer, *_: rates.append(("tokens", layer.p * layer.training))
            )
    for training in (True, False):
        rates.clear()
        agent.train(training).actor(window(4))
        places = ["tokens"] + ["attention", "tokens", "tokens"] * 3
        assert rates == [(place, 0.1 * training) for place in places]


@pytest.mark.parametrize("heads", [1, 4])
def test_an_action_depends_on_the_past_and_not_on_itself(heads):
    agent, _ = small(num_heads=heads)
    steps = window(4)
    inputs = [x.requires_grad_() for x in (steps.return_to_go, steps.obs, steps.action)]
    grads = torch.autograd.grad(agent.actor(steps)[0, 2].sum(), inputs)
    assert [grad.view(4, -1).any(1).tolist() for grad in grads] == [
        [1, 1, 1, 0],
        [1, 1, 1, 0],
        [1, 1, 0, 0],
    ]


def recorded(*episodes):
    """Pairs of rewards and an ending, as the loader gives them: only a terminal last row is kept.
    An observation is its episode's number and its step."""
    rows, returns, lengths = [], [], []
    for number, (rewards, ending) in enumerate(episodes):
        kept = len(rewards) - (ending != "terminal")
        rows += [(number, t, rewards[t], t == len(rewards) - 1) for t in range(kept)]
        returns.append(sum(rewards) if ending else math.nan)
        lengths.append(kept)
    table = np.float32(rows)
    columns = dict(obs=table[:, :2], action=np.full_like(table[:, :2], 0.5))
    columns |= dict(reward=table[:, 2], terminal=table[:, 3])
    return Dataset(columns, np.array(returns), np.array(lengths), {}, {})


def buffer_of(dataset, **settings):
    return script(DT).Buffer(dataset, script(DT).Args(**settings), torch.device("cpu"))


REWARDS = st.lists(st.integers(-9, 9), min_size=1, max_size=6)
FINISHED = st.lists(st.tuples(REWARDS, st.sampled_from(["terminal", "timeout"])), max_size=4)


@given(FINISHED, st.integers(0, 4), st.lists(REWARDS, max_size=1), st.integers(1, 7))
def test_windows_start_anywhere_and_are_padded_at_their_episodes_end(
    finished, place, unfinished, length
):
    episodes = [*finished[:place], ([1, 2, 4], "timeout"), *finished[place:]]
    episodes += [(rewards, "") for rewards in unfinished]
    data = buffer_of(recorded(*episodes), context_length=length)
    expected = set()
    for episode, (rewards, ending) in enumerate(episodes):
        kept = {"terminal": len(rewards), "timeout": len(rewards) - 1, "": 0}[ending]
        steps = [(episode, t, 0.5, 0.5, sum(rewards[t:]), t, 1) for t in range(kept)]
        padded = steps + [(0,) * 7] * length
        expected |= {tuple(padded[first : first + length]) for first in range(kept)}
    torch.manual_seed(0)
    windows = torch.cat([column.view(600, length, -1) for column in data.sample(600)], -1)
    assert {tuple(map(tuple, each)) for each in windows.tolist()} == expected


def test_a_return_stops_at_a_terminal_although_the_recording_goes_on():
    dataset = recorded(
        ([0, 0, 1, 1, 0, 0, 5], "timeout"), ([0, 1, 7], "timeout"), ([0, 1, 0, 0], "")
    )
    dataset.columns["terminal"] = np.float32(dataset.columns["reward"] == 1)
    steps = buffer_of(dataset).transitions
    assert steps.return_to_go.tolist() == [1, 1, 1, 1, 5, 5, 1, 1, 1, 1]
    assert steps.time.tolist() == [0, 1, 2, 0, 0, 1, 0, 1, 0, 1]


def test_unfinished_episodes_are_left_out_aloud(capsys):
    buffer_of(recorded(([1, 2], "terminal"), ([3, 4, 5, 6], "")))
    assert "3 steps of unfinished episodes are left out" in capsys.readouterr().out
    with pytest.raises(runs.UserError, match="no episode in the data is finished"):
        buffer_of(recorded(([3, 4, 5, 6], "")))


class Log(gym.Wrapper):
    """Keeps each step. With `stored`, the data's rewards are not the task's."""

    def __init__(self, env, stored):
        super().__init__(env)
        self.stored = stored

    def reset(self, **options):
        self.rows = []
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rows.append((self.obs, action, self.stored or reward))
        self.obs = obs
        return (
            obs,
            reward,
            terminated,
            truncated,
            info | ({"dataset_reward": self.stored} if self.stored else {}),
        )


@pytest.mark.parametrize(
    ("length", "target", "stored"), [(4, 3.0, None), (1, 0.0, None), (20, -2.0, 0.25)]
)
def test_play_feeds_the_last_steps_and_counts_down_from_the_target_in_its_args(
    length, target, stored
):
    module = script(DT)
    agent, _ = small(context_length=length, target_return=9.0, time_entries=7)
    policy = tasks.Policy(agent, dict(obs_dim=2, action_low=[-1, -1], action_high=[1, 1]))
    env = Log(module.make_env(TASK), stored)
    for seed in (0, 1):  # the second episode must forget the first
        module.play_episode(policy, env, module.Args(target_return=target), seed)
    obs, action, reward = (
        torch.tensor(np.array(x), dtype=torch.float32) for x in zip(*env.rows, strict=True)
    )
    time = torch.arange(10).clamp(max=6)
    episode = module.Batch(obs, action, target - reward.cumsum(0) + reward, time, torch.ones(10))
    for step in range(10):
        unpadded = module.Batch(
            *(column[None, max(0, step + 1 - length) : step + 1] for column in episode)
        )
        torch.testing.assert_close(action[step], agent.actor(unpadded)[0, -1])


def test_act_from_keeps_nothing_and_takes_its_example_inputs():
    agent, obs = small(target_return=2.0)
    inputs = agent.example_inputs(10)
    assert all(len(each) == 10 for each in inputs.values())
    first = agent.act_from(obs, *inputs.values())
    torch.testing.assert_close(agent.act(obs), first)
    assert torch.equal(agent.act_from(obs, *inputs.values()), first)
    with pytest.raises(runs.UserError, match="reset"):
        agent.act(obs[:1])


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("hopper-medium-replay-v2", (3600, 0.001, 4096, 8e-4)),
        ("hammer-cloned-v1", (12800, 1, 4096, 8e-4)),
        ("antmaze-large-play-v2", (1, 1, 64, 1e-4)),
        ("maze2d-large-v1", (280, 1, 4096, 8e-4)),
        ("antmaze-large-navigate-singletask-v0", (None, None, 64, 1e-4)),
        ("D4RL/antmaze/umaze-v1", (None, None, 64, 1e-4)),
    ],
)
def test_published_settings(env, expected):
    module = script(DT)
    args = runs.apply_preset(module.Args(env=env), module.PRESETS, module.preset_names(env))
    assert (args.target_return, args.return_scale, args.batch_size, args.actor_lr) == expected


def short_run(**settings):
    """On two episodes, of which a time limit cuts the first. Returns the run's settings."""
    obs = np.random.default_rng(0).uniform(-0.5, 0.5, (7, 2))
    ends = dict(timeouts=np.arange(6) == 2, terminals=np.arange(6) == 5)
    steps = dict(observations=obs[:-1], next_observations=obs[1:], actions=obs[:-1])
    np.savez("data.npz", **steps, **ends, rewards=[1.0, 2, 3, 5, -4, -4])
    folder = train(DT, env=TASK, dataset="data.npz", steps=1, eval_every=0, **settings)
    return read_json(folder / "config.json")["args"]


@pytest.mark.parametrize(("flags", "expected"), [({}, 6), (dict(target_return=0.0), 0)])
def test_without_a_preset_the_target_and_the_scale_come_from_the_data(flags, expected):
    args = short_run(**flags)
    assert (args["target_return"], args["return_scale"]) == (expected, 1 / 8)


def test_no_length_of_run_makes_it_compile(monkeypatch):
    accelerate, told = speed.accelerate, []

    def spy(*arguments, updates):
        told.append(updates)
        return accelerate(*arguments, updates=updates)

    monkeypatch.setattr(speed, "accelerate", spy)
    short_run()
    assert told == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(num_heads=3), "--num-heads 3 must divide"),
        (dict(context_length=10**6), "GB of memory.*--context-length"),
    ],
)
def test_a_network_that_cannot_work_is_refused(settings, message):
    module = script(DT)
    with pytest.raises(runs.UserError, match=message):
        module.check_network(module.Args(**settings))
