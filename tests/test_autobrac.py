"""AutoBRAC's targets, its push and its two phases."""

import copy
import math
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import script, train

NAME = "offline/autobrac.py"
autobrac = script(NAME)


def transitions(lengths, ends, reward, inside=(), **settings):
    """The observation is the row's number, and `ends` says which episodes end on a terminal."""
    obs = np.arange(len(reward), dtype=np.float32)[:, None]
    terminal = np.zeros(len(reward), np.float32)
    terminal[list(inside)] = 1
    for stop, length, ended in zip(np.cumsum(lengths), lengths, ends, strict=True):
        if length:
            terminal[stop - 1] = ended
    columns = dict(obs=obs, next_obs=obs + 1, action=0 * obs, reward=reward, terminal=terminal)
    dataset = types.SimpleNamespace(columns=columns, lengths=np.array(lengths))
    return autobrac.Buffer(
        dataset, autobrac.Args(**dict(discount=0.997) | settings), torch.device("cpu")
    ).transitions


def narrow(**settings):
    torch.manual_seed(0)
    obs, next_obs = torch.randn(2, 64, 5)
    action, held_out = torch.rand(64, 3) - 0.5, (torch.arange(64) < 8).float()
    reward = torch.randn(64) + 3 * held_out  # so that the critics do worse there
    batch = autobrac.Batch(obs, action, reward, next_obs, torch.rand(64), held_out, torch.randn(64))
    return autobrac.Agent(autobrac.Args(hidden_dim=16, **settings), batch), batch


@given(st.lists(st.tuples(st.integers(0, 7), st.booleans()), max_size=5), st.integers(1, 4))
def test_no_target_looks_past_its_episode(episodes, n):
    lengths, ends = zip((3, True), *episodes, strict=True)
    reward = np.random.default_rng(0).normal(5, 3, sum(lengths))
    got = transitions(lengths, ends, reward, return_steps=n, discount=0.9)

    going_on = 1 - np.dot(ends, np.sign(lengths)) / len(reward)
    expected = []
    for stop, length, ended in zip(np.cumsum(lengths), lengths, ends, strict=True):
        for row in range(stop - length, stop):
            rest = [0.9**k * r for k, r in enumerate(reward[row:stop])]
            beyond = 0 if ended else 0.9 ** len(rest) * reward.mean() / (1 - 0.9 * going_on)
            steps = min(n, len(rest))
            discount = 0 if ended and steps == len(rest) else 0.9**steps
            expected.append((sum(rest) + beyond, sum(rest[:n]), discount, row + steps))
    to_go, total, discount, next_row = np.array(expected).T
    mean, std = to_go.mean(), to_go.std()
    np.testing.assert_array_equal(got.next_obs[:, 0], next_row)
    # A standardised target, for any next value, is the standardised form of the true one
    for next_q in (0.0, 7.0):
        target = (got.reward + got.discount * (next_q - mean) / std).numpy()
        np.testing.assert_allclose(mean + std * target, total + discount * next_q, atol=1e-4)


@pytest.mark.parametrize("scale", [100, 0.01, 1e-12])
def test_the_scale_of_the_rewards_drops_out(scale):
    reward = np.random.default_rng(0).normal(5, 3, 30)
    plain, scaled = (transitions([10, 20], [True, False], k * reward) for k in (1, scale))
    torch.testing.assert_close(scaled, plain)


@pytest.mark.parametrize("reward", [0.0, 0.1])
def test_rewards_that_are_all_alike_give_targets_of_zero(reward):
    got = transitions([10, 20], [False, False], np.full(30, reward))
    assert got.reward.abs().max() < 1e-6


def test_a_terminal_within_an_episode_ends_the_return():
    reward = np.random.default_rng(0).normal(5, 3, 30)
    apart = transitions([10, 1, 19], [True, True, False], reward)
    torch.testing.assert_close(transitions([30], [False], reward, inside=[9, 10]), apart)


@pytest.mark.parametrize(
    ("rows", "holdout", "blocks", "size"), [(5000, 0.1, 10, 50), (5000, 0, 0, 50), (40, 0.1, 1, 4)]
)
def test_whole_blocks_are_held_out(rows, holdout, blocks, size):
    held_out = transitions([rows], [False], np.ones(rows), holdout=holdout).held_out.view(-1, size)
    assert (held_out == held_out[:, :1]).all() and held_out[:, 0].sum() == blocks


@pytest.mark.parametrize(("states", "lowest", "highest"), [(500, 0, 0.2), (2, 0.8, 1)])
def test_critics_that_can_only_memorise_lose_trust(states, lowest, highest):
    """The reward is noise. It can be learned by heart if each row has a state of its own."""
    torch.manual_seed(0)
    obs = torch.randn(states, 20).repeat(500 // states, 1)
    held_out = (torch.arange(500) < 100).float()
    noise, zeros = torch.randn(500), torch.zeros(500)
    batch = autobrac.Batch(obs, 0 * obs[:, :1], noise, obs, zeros, held_out, zeros)
    agent = autobrac.Agent(autobrac.Args(hidden_dim=32, lr=0.01), batch)
    for _ in range(400):
        trust = agent.update(batch, warm=True, step_actor=False)["trust"]
    assert lowest < trust <= highest


@pytest.mark.parametrize(("states", "lowest", "highest"), [(500, 1, 1), (2, 0, 0.5)])
def test_a_clone_that_can_only_memorise_needs_the_fallback(states, lowest, highest):
    torch.manual_seed(0)
    obs = torch.randn(states, 20).repeat(500 // states, 1)
    held_out, zeros = (torch.arange(500) < 100).float(), torch.zeros(500)
    batch = autobrac.Batch(obs, torch.rand(500, 4) - 0.5, zeros, obs, zeros, held_out, zeros)
    agent = autobrac.Agent(autobrac.Args(hidden_dim=32, critic_dim=2, lr=0.01), batch)
    for _ in range(150):
        agent.update(batch, warm=True, step_actor=True)
    assert lowest <= agent.need() <= highest


def test_a_slow_start_shares_the_merit_of_what_follows_it_in_its_own_episode():
    to_go = np.array([0.0, 8, 4, 2, 20])
    merit = autobrac.merits(to_go, stops=np.array([3, 4]))
    share = np.std([3.5] * 4 + [20]) / to_go.std()
    np.testing.assert_allclose(merit - merit[3], share * (np.array([4, 8, 4, 2, 20]) - 2))


def test_no_row_is_favoured_if_the_episodes_all_did_alike():
    assert not autobrac.merits(np.tile([0.0, 8, 4], 3), stops=np.array([2, 5, 8])).any()


def test_dropout_keeps_a_layers_mean():
    agent, batch = narrow(layers=1)
    del agent.actor[-1]
    rows = batch.obs[:1].expand(20_000, -1)
    dropped = agent.with_dropout(rows, torch.tensor(0.5))
    torch.testing.assert_close(dropped.mean(0), agent.actor(rows[0]), atol=0.01, rtol=0)
    assert dropped.std(0).min() > 0.05


def test_with_nothing_held_out_the_critics_are_trusted():
    agent, batch = narrow()
    assert agent.update(batch._replace(held_out=torch.zeros(64)), False, True)["trust"] == 1


@pytest.mark.parametrize(
    ("second", "settings", "length"),
    [(1, {}, 2), (0.5, {}, 2 * 0.8**2), (-0.5, {}, 0), (0.5, dict(agreement=False, reach=3.0), 3)],
)
def test_the_push_climbs_q_by_so_many_widths(second, settings, length):
    agent, batch = narrow(**settings)
    width = torch.tensor([0.1, 0.3, 0.0])
    agent.variance.copy_(width**2)
    critic = agent.critic_target
    critic.q2 = copy.deepcopy(critic.q1)
    critic.q2[-1].weight.data *= second
    action = batch.action.requires_grad_()
    push, agreement = agent.push(batch.obs, action)

    (slope,) = torch.autograd.grad(critic(batch.obs, action)[0].sum(), action)
    expected = length * width**2 * slope / (width * slope).square().mean().sqrt()
    torch.testing.assert_close(push, expected)
    assert agreement.item() == pytest.approx(2 * second / (1 + second**2), abs=1e-5)


def test_the_losses_of_each_phase():
    agent, batch = narrow(steps=10, warmup_steps=2, dropout=0.0, polyak=0.0)
    batch.action[:8] *= 1.1  # so that the clone does a little worse there
    obs, next_obs = agent.normalize(batch.obs), agent.normalize(batch.next_obs)
    variance, fitted, unseen = torch.zeros(3), 0, 0
    for k in range(10):
        warm, before = k < 2, copy.deepcopy(agent)
        got = agent.update(batch, warm, step_actor=True)

        next_q = torch.minimum(*before.critic_target(next_obs, before.actor(next_obs)))
        target = batch.reward + batch.discount * next_q
        losses = sum((q - target).square() for q in before.critic(obs, batch.action))
        fitted = 0.99 * fitted + 0.01 * losses[8:].sqrt().mean()
        unseen = 0.99 * unseen + 0.01 * losses[:8].sqrt().mean()
        assert fitted < unseen
        action = before.actor(obs)
        push = (fitted / unseen) ** 2 * agent.push(obs, action)[0]
        goal = batch.action if warm else batch.action + push
        if warm:
            variance = (k * variance + (action - goal).square().mean(0)) / (k + 1)
        need = (8 * (1 - agent.clone_errors[0] / agent.clone_errors[1])).clamp(0, 1)
        weight = 1 - batch.held_out if warm else (2 * need * batch.merit).exp().clamp(max=20)
        loss = (weight * (action - goal).square().mean(1)).sum() / weight.sum()
        assert need > 0
        torch.testing.assert_close(got["critic_loss"], losses[8:].mean())
        torch.testing.assert_close(got["actor_loss"], loss)
        torch.testing.assert_close(agent.variance, variance)
        decay = 1 if warm else (1 + math.cos(math.pi * (k - 2) / 8)) / 2
        rate = agent.actor_optimizer.param_groups[0]["lr"].item()
        assert rate == pytest.approx(1e-3 * decay, rel=1e-4)


def test_the_actor_steps_at_every_update_of_the_warm_up_and_then_at_every_second(monkeypatch):
    seen = []
    update = autobrac.Agent.update

    def spy(agent, batch, warm, step_actor):
        seen.append((warm, step_actor))
        return update(agent, batch, warm, step_actor)

    monkeypatch.setattr(autobrac.Agent, "update", spy)
    train(NAME, "run", env="toy_tasks:Steer-v0", steps=8, warmup_steps=2, policy_delay=2)
    assert seen == [(True, True)] * 2 + [(False, False), (False, True)] * 3
