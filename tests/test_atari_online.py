"""DQN's replay, which is also its buffer's checkpoint, and PPO on ALE's vector environment."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import metrics, script, train
from onefile_rl import tasks
from onefile_rl.data import atari, replay
from onefile_rl.messages import UserError

DQN, PPO = "atari/dqn_atari.py", "atari/ppo_atari.py"
GAMES = st.lists(st.tuples(st.integers(2, 9), st.booleans()), min_size=2, max_size=6)


def filled(games, folder, capacity):
    """Each frame shows its row's number, from 1. Returns the transitions that there really were."""
    module = script(DQN)
    buffer = module.Buffer(module.Args(buffer_size=capacity, shard_size=11), torch.device("cpu"))
    buffer.open(folder, "Pong")
    real = {}
    for length, is_over in games:
        first = len(buffer.replay) + 1
        for k in range(length):
            row = first + k
            terminal = is_over and k == length - 1
            frame = np.full((84, 84), row, np.uint8)
            ends = dict(terminal=terminal, lost_life=row % 5 == 0)
            buffer.add(observation=frame, action=row % 6, reward=1.0, age=min(k, 3), **ends)
            if terminal or k < length - 1:
                real[row] = [x * (x >= first) for x in range(row - 3, row + 1)], terminal
    return buffer, real


@settings(max_examples=15)
@given(GAMES, st.integers(8, 60))
def test_every_sample_is_a_real_transition_before_and_after_a_resume(games, capacity):
    folder = Path(tempfile.mkdtemp(dir="."))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "PIECE", 4)
        buffer, real = filled(games, folder, capacity)
        resumed, _ = filled([], folder / "other", capacity)
        resumed.replay = buffer.replay
        resumed.open(folder, "Pong")
    torch.manual_seed(0)
    batch = buffer.sample(40)
    torch.manual_seed(0)
    assert all(map(torch.equal, batch, resumed.sample(40)))
    for obs, action, _, next_obs, terminal in zip(*batch, strict=True):
        stack = obs[:, 0, 0].tolist()
        row = stack[-1]
        assert (stack, action) == (real[row][0], row % 6)
        assert terminal == (real[row][1] or row % 5 == 0)
        assert real[row][1] or next_obs[:, 0, 0].tolist() == [*stack[1:], row + 1]


def test_the_offline_scripts_read_only_real_transitions_from_it():
    buffer, real = filled([(9, True), (7, False), (9, True), (9, False)], Path("replay"), 8)
    buffer.replay.flush()
    dataset = atari.load("pong", "replay", 1.0, None, None)
    assert dataset.frames[:, 0, 0].tolist() == list(range(1, 35))
    assert len(dataset.rows) > 15
    for row in dataset.rows:
        stack, terminal = real[row + 1]
        assert (dataset.age[row] + 1, dataset.terminal[row]) == (np.count_nonzero(stack), terminal)


def test_a_checkpoint_has_no_written_frame_and_a_resume_writes_the_same_files(monkeypatch):
    monkeypatch.setattr(replay, "PIECE", 5)
    chosen = dict(steps=60, warmup_steps=50, shard_size=25, eval_every=0)
    whole = train(DQN, "whole", **chosen)
    parts = train(DQN, "parts", stop_after=53, **chosen)
    waiting = torch.load(parts / "checkpoint.pt")["python"]["(replay).waiting"]
    assert str(waiting).count("tensor") == 6 and len(waiting[1][0][1][1][1]) == 3 * 84 * 84
    train(DQN, "parts", **chosen)
    train(DQN, "parts", **chosen)  # a finished run is left alone
    one, other = ({x.name: x.read_bytes() for x in run.rglob("*.gz")} for run in (whole, parts))
    assert one == other and len(one) == 18
    assert len(atari.load("pong", "parts", 1.0, None, None).frames) == 60

    next(parts.rglob("*observation*")).unlink()
    with pytest.raises(UserError, match="missing or cut short"):
        train(DQN, "parts", resume=True, **chosen | dict(steps=70))


@pytest.mark.parametrize("name", ["breakout", "BreakoutNoFrameskip-v4"])
def test_ales_vector_environment_is_the_game_that_evaluation_plays(name):
    spaces = tasks.read_spaces(make := lambda **x: tasks.make_env(name, **x), "atari")
    with make() as env:
        first, _ = env.reset(seed=0)
        assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25 * name.islower()
    with tasks.open_copies(make, spaces, 0, 2) as collector:
        obs = collector.observe()
        assert obs.shape == (2, 4, 84, 84) and not obs[:, :3].any()
        assert np.abs(obs[0, 3].astype(int) - first[3]).mean() < 0.5
        lost = np.zeros(2)
        while not (step := collector.step(np.ones(2, int))).ended.any():
            lost += step.lost_life
    ended = step.ended.argmax()
    assert lost[ended] == 4 and step.terminated[ended] and step.next_obs[ended, 0].any()


def test_ppo_trains_and_resumes_on_it():
    chosen = dict(num_envs=2, eval_every=0)
    train(PPO, stop_after=1, **chosen)
    assert [row["step"] for row in metrics(train(PPO, **chosen))] == [16, 32, 48, 48]
