"""Offline Atari: shards, stacking, the recorder, evaluation and the losses."""

import gzip
import math
import os
import shutil
import warnings
from pathlib import Path

import cv2
import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from helpers import (
    ATARI,
    ROOT,
    atari_rows,
    finish,
    launch,
    linux_only,
    peak_memory,
    read_json,
    script,
    train,
    write_shard,
)
from onefile_rl import tasks
from onefile_rl.data import atari as atari_data
from onefile_rl.runs import UserError
from onefile_rl.tasks import spec
from onefile_rl.tools import record_atari

DIQL, CPU = "atari/diql_atari.py", torch.device("cpu")


def read(env="breakout", dataset=None, fraction=1.0, shards=None, replay_run=None):
    return atari_data.load(env, dataset, fraction, shards, replay_run)


def load(env="breakout", **settings):
    return script(DIQL).Buffer(read(env, **settings), CPU)


class Player:
    def __init__(self, act):
        self.act = act

    def reset(self):
        self.steps = 0

    def __call__(self, obs):
        self.steps += 1
        return [self.act(obs)]


@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=1, max_size=4),
    st.booleans(),
)
def test_a_stack_never_crosses_an_episode_or_a_shard(parts, whole_episodes):
    expected, number = [], 0
    for terminals in parts:
        history = [0, 0, 0] if whole_episodes else []  # a shard starts in mid-episode
        for k, terminal in enumerate(terminals):
            number += 1
            history.append(number)
            if len(history) >= 4 and (terminal or k + 1 < len(terminals)):
                expected.append(
                    [
                        *history[-4:],
                        *history[-3:],
                        0 if terminal else number + 1,
                        number,
                        -number,
                        terminal,
                    ]
                )
            history = [0, 0, 0] if terminal else history
    assume(expected)
    numbers = np.arange(1, number + 1)
    pieces = np.split(numbers, np.cumsum([len(part) for part in parts])[:-1])
    frames = np.uint8(numbers)[:, None, None] * np.ones((84, 84), np.uint8)
    columns = [[n, -n, np.array(t)] for n, t in zip(pieces, parts, strict=True)]
    dataset = atari_data.Dataset(frames, columns, whole_episodes)
    data = script(DIQL).Buffer(dataset, CPU)
    s, a, r, s2, d = data[data.rows]
    assert s.dtype == torch.uint8 and np.shares_memory(data.frames.numpy(), frames)
    np.testing.assert_array_equal(
        torch.column_stack([s[:, :, 5, 7], s2[:, :, 83, 0], a, r, d]), expected
    )
    assert set(data.sample(50).action.tolist()) <= set(a.tolist())
    cloned = script("atari/bc_atari.py").Buffer(dataset, CPU)[data.rows]
    assert torch.equal(cloned.obs, s) and torch.equal(cloned.action, a)


def test_dopamines_padding_rows_are_no_transitions():
    rows = atari_rows()
    rows["observation"][25:28] = 0
    data = load(dataset=str(write_shard(Path("data"), rows)))
    assert sorted(set(range(60)) - set(data.rows.tolist())) == [0, 1, 2, 25, 26, 27, 59]
    assert not data[torch.tensor([28])].obs[0, :3].any()
    assert read(dataset="data").returns == pytest.approx([rows["reward"][25:50].sum()], abs=1e-5)


def test_recorded_stacks_are_what_the_evaluation_environment_showed():
    options = record_atari.Options(
        "breakout", Path("out"), steps=800, epsilon=1.0, seed=3, shard_size=400
    )
    returns = record_atari.record(options)
    data, env, shown = load(dataset="out"), tasks.make_env("breakout-mixed-v0"), []
    obs, _ = env.reset(seed=3)
    for action in data.action.tolist():
        following, reward, terminated, *_ = env.step(action)
        shown.append((obs, following, reward, terminated))
        obs = env.reset()[0] if terminated else following
    s, s2, r, d = (np.array(column)[data.rows] for column in zip(*shown, strict=True))
    batch = data[data.rows]
    assert len(returns) == d.sum() >= 2 and len(data.rows) == 800 - 2 * 4
    assert sorted((~s.any((2, 3))).sum(1).tolist())[-3 * len(returns) :] == sorted(
        [1, 2, 3] * len(returns)
    )
    for got, expected in (
        (batch.obs, s),
        (batch.next_obs[~d], s2[~d]),
        (batch.reward, r.clip(-1, 1)),
        (batch.terminal, d),
    ):
        np.testing.assert_array_equal(got, expected)
    with gzip.open("out/Breakout/1/replay_logs/$store$_observation_ckpt.1.gz") as file:
        assert np.load(file).shape == (400, 84, 84)
    with pytest.raises(UserError, match="already holds shards"):
        record_atari.record(options)


@pytest.mark.parametrize(("game", "least"), [("Breakout", 20), ("Pong", -8)])
def test_the_scripted_player_beats_random_play(game, least):
    record_atari.record(record_atari.Options(game, Path("out"), steps=1000, epsilon=0.0))
    assert load(game, dataset="out").reward.sum() >= least  # random play: about 7 and -23


def test_a_recorded_policy_is_told_when_each_game_starts(monkeypatch):
    player = Player(lambda obs: 2 if player.steps == 1 else 1)  # it only fires, so games are short
    monkeypatch.setattr(record_atari, "BallFollower", lambda *_: player)
    record_atari.record(record_atari.Options("breakout", Path("out"), steps=400, epsilon=0.0))
    data = load(dataset="out")
    starts = [0, *(data.terminal.nonzero()[:, 0] + 1).tolist()]
    assert len(starts) > 1 and (data.action == 2).nonzero()[:, 0].tolist() == starts


def test_a_run_is_scored_against_a_human_and_recorded():
    run = train(DIQL, env="pong", steps=2)
    result = read_json(run / "result.json")
    assert result["score"] == pytest.approx(100 * (result["return_mean"] + 20.7) / (14.6 + 20.7))
    record_atari.record(record_atari.Options("pong", Path("out"), steps=20, epsilon=0, run=run))
    data = load("pong", dataset="out")
    batch = data[data.rows]
    np.testing.assert_array_equal(script(DIQL).load_policy(run)(batch.obs.numpy()), batch.action)
    with pytest.raises(UserError, match="trained on pong, which has other actions"):
        record_atari.record(record_atari.Options("breakout", Path("other"), run=run))


@pytest.fixture
def shards():
    """Shards 1 and 10 of runs 1 and 2, in both layouts. Their rewards are 100 × run + shard."""
    cache = Path(os.environ["D4RL_DATASET_DIR"])
    for run, shard in [(1, 1), (1, 10), (2, 1), (2, 10)]:
        rows = atari_rows(20) | dict(reward=np.full(20, 100.0 * run + shard))
        folder = write_shard(Path(f"dqn/SpaceInvaders/{run}/replay_logs"), rows, shard)
        (cache / f"SpaceInvaders/{run}/{shard}").mkdir(parents=True)
        for column in rows:
            shutil.copy(
                folder / f"$store$_{column}_ckpt.{shard}.gz",
                cache / f"SpaceInvaders/{run}/{shard}/{column}.gz",
            )
    return cache


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ("space-invaders-mixed-v0", {}, [101]),
        ("space-invaders-medium-v1", {}, [210]),
        ("space-invaders-medium-v1", dict(dataset="dqn"), [210]),
        ("space-invaders-expert-v0", dict(shards=(10,), replay_run=2), [210]),
        ("SpaceInvaders", {}, [101, 110]),
        ("ALE/SpaceInvaders-v5", dict(dataset="dqn/SpaceInvaders/2"), [201, 210]),
        ("space_invaders", dict(dataset="dqn/SpaceInvaders/2/replay_logs", shards=(10,)), [210]),
        ("spaceinvaders", dict(dataset="d4rl_dataset_dir/SpaceInvaders/2/1"), [201]),
    ],
)
def test_names_and_folders_choose_their_shards(shards, env, settings, expected):
    data = read(env, fraction=0.5, **settings)
    assert data.reward[::10].tolist() == expected
    np.testing.assert_array_equal(
        data.frames, np.tile(atari_rows(20)["observation"][:10], (len(expected), 1, 1))
    )


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("breakuot-mixed-v0", {}, "Did you mean breakout-mixed-v0"),
        (
            "space-invaders-expert-v0",
            {},
            r"no shard 50 of SpaceInvaders run 1 \(shards present: run 1: \[1, 10\]; run 2",
        ),
        ("space-invaders-mixed-v4", {}, "no shard 1 of SpaceInvaders run 5"),
        ("pong-mixed-v0", {}, "present: none.*\n.*atari/dqn_atari.py --env pong"),
        ("pong", dict(dataset="dqn"), "no shards of Pong"),
        ("space-invaders", dict(fraction=0.01), "no transitions.*--fraction"),
        ("space-invaders", dict(fraction=0.15), "no transitions.*--fraction"),
    ],
)
def test_missing_data_is_named(shards, env, settings, message):
    with pytest.raises(UserError, match=message):
        load(env, **settings)


def test_two_recordings_under_one_folder_are_not_chosen_between():
    for name in ("good", "noisy"):
        write_shard(Path("data", name, "Breakout/1/replay_logs"), atari_rows(9))
    with pytest.raises(UserError, match="both have shard 0"):
        load(dataset="data")


ROWS = atari_rows()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({key: ROWS[key] for key in ("observation", "action", "terminal")}, "has no reward file"),
        (ROWS | dict(action=ROWS["action"][1:]), "unequal lengths.*'action': 59"),
        (
            ROWS | dict(observation=ROWS["observation"][:, :64, :64]),
            r"\(64, 64\), where DQN Replay has 84×84",
        ),
        (ROWS | dict(observation=ROWS["observation"] / 255), "float64 rows"),
        (ROWS | dict(action=ROWS["action"] + 2), "has action 4, but breakout has actions 0 to 3"),
        (ROWS | dict(reward=ROWS["reward"] * np.nan), "NaN"),
    ],
)
def test_bad_shards_are_refused(arrays, message):
    with pytest.raises(UserError, match=message):
        load(dataset=str(write_shard(Path("data"), arrays)))


def test_other_number_types_load_the_same():
    forms = dict(
        action=np.int64(ROWS["action"])[:, None],
        reward=ROWS["reward"].astype(">f8"),
        terminal=ROWS["terminal"] > 0,
    )
    plain, other = (
        load(dataset=str(write_shard(Path(name), x)))
        for name, x in dict(a=ROWS, b=ROWS | forms).items()
    )
    assert all(map(torch.equal, plain[plain.rows], other[other.rows]))


def test_only_what_is_needed_is_decompressed():
    path = write_shard(Path("data"), atari_rows(200)) / "$store$_observation_ckpt.0.gz"
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 4])
    assert len(load(dataset="data", fraction=0.1).frames) == 20
    for content in (whole[: len(whole) // 4], whole[:-8] + bytes(8), b"<html>", b""):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"observation_ckpt\.0\.gz is truncated or damaged"):
            load(dataset="data")


def test_a_selection_too_large_is_refused_from_the_headers():
    for path in write_shard(Path("data"), ROWS).iterdir():
        with gzip.open(path, "wb") as file:
            shape = (10**10, 84, 84)[: 3 if "observation" in path.name else 1]
            np.lib.format.write_array_header_1_0(
                file, {"descr": "|u1", "fortran_order": False, "shape": shape}
            )
    with pytest.raises(UserError, match=r"lower --fraction .* 10,000,000,000 frames"):
        load(dataset="data")


@pytest.mark.parametrize("name", [name for name in ATARI if "ppo" not in name])
def test_an_absurd_size_is_refused_before_any_data_is_read(name):
    module = script(name)
    with pytest.raises(UserError, match=r"GB of memory .* lower --batch-size"):
        module.train(module.Args(device="cpu", hidden_dim=8, batch_size=10**7))


@linux_only
def test_memory_grows_with_the_frames_kept_and_no_faster():
    rows = {key: np.ones((20_000, *value.shape[1:]), value.dtype) for key, value in ROWS.items()}
    for number in (0, 1):
        write_shard(Path("data"), rows, number)
    settings = dict(
        env="breakout", dataset="data", steps=2, batch_size=4, eval_every=0, final_eval_episodes=1
    )
    peaks = []
    for fraction in (0.25, 1):
        assert (
            finish(
                launch(
                    ROOT / DIQL, settings | dict(eval_max_frames=80, fraction=fraction), peak_memory
                )
            )[0]
            == 0
        )
        peaks.append(int(Path("peak").read_text()))
    assert 0.8 < (peaks[1] - peaks[0]) / (30_000 * 84 * 84) < 1.2


def make_minari(name, jpeg):
    """Two short episodes of raw frames, stored as Minari's own Atari sets are."""
    env, episodes = gym.make("ALE/Breakout-v5", repeat_action_probability=0.0), []
    for actions in ([1, 2, 2, 3, 0, 3, 3, 2], [1, 3, 3, 0, 2]):
        frames = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]
        ends = [False] * (len(actions) - 1)
        columns = dict(
            rewards=[0.0] * len(actions),
            terminations=[*ends, not episodes],
            truncations=[*ends, bool(episodes)],
        )
        episodes.append(
            minari.data_collector.EpisodeBuffer(observations=frames, actions=actions, **columns)
        )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(name, episodes, env, jpeg_encoding=jpeg)


@pytest.mark.parametrize("jpeg", [False, True])
def test_minari_frames_match_their_evaluation(jpeg):
    name = "atari/breakout/made-v0"
    make_minari(name, jpeg)
    data, env = load(name), tasks.make_env(name)
    assert len(data.rows) == 8 + 4 and len(load(name, fraction=0.5).frames) == 6
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0
    for settings in (dict(env=name, dataset="typo"), dict(dataset=f"minari_datasets_path/{name}")):
        with pytest.raises(UserError, match="Minari dataset"):
            load(**settings)
    env.set_wrapper_attr("noop_max", 0)
    shown = np.array(
        [env.reset(seed=0)[0], *(env.step(action)[0] for action in data.action[:7].tolist())]
    )
    error = np.abs(data[data.rows[:8]].obs.numpy() - np.float32(shown))
    assert error.mean() < 1.5 if jpeg else error.max() <= 1
    folder = train(DIQL, env=name, dataset=None, steps=2)
    assert read_json(folder / "result.json")["score"] is not None


def test_the_evaluation_protocol():
    module = script(DIQL)
    env = module.make_env("qbert")
    ale, (_, info) = env.unwrapped.ale, env.reset(seed=0)
    assert (
        1 <= info["episode_frame_number"] <= 30
        and env.step(0)[4]["episode_frame_number"] == info["episode_frame_number"] + 4
    )
    assert (
        ale.getFloat("repeat_action_probability"),
        ale.getInt("max_num_frames_per_episode"),
    ) == (0.25, 108_000)
    assert env.action_space.n == len(ale.getMinimalActionSet()) == 6
    args = module.Args(env="qbert", eval_epsilon=1.0, eval_max_frames=600)
    returns = module.evaluate(Player(lambda obs: 0), args, 2)["returns"]
    assert sum(returns) >= 25 and sum(returns) % 25 == 0  # unclipped


def test_a_game_lasts_all_its_lives_and_a_frame_is_the_brighter_of_the_last_two():
    module, screens = script(DIQL), []
    env = module.make_env("breakout")
    ale, step = env.unwrapped.ale, env.unwrapped.step
    env.unwrapped.step = lambda action: (step(action), screens.append(ale.getScreenGrayscale()))[0]
    seen = []

    def fire(obs):
        seen.append((obs[0, -1], ale.lives(), screens[-2:]))
        return 1

    module.play_episode(Player(fire), env, module.Args(), seed=0)
    assert {lives for _, lives, _ in seen} == {5, 4, 3, 2, 1} and ale.lives() == 0
    for frame, _, pair in seen[1:]:
        np.testing.assert_array_equal(
            frame, cv2.resize(np.maximum(*pair), (84, 84), interpolation=cv2.INTER_AREA)
        )
    assert any((one != other).any() for _, _, (one, other) in seen[1:])


def test_a_policy_that_samples_scores_the_same_in_any_number_of_processes():
    module = script(DIQL)
    agent = module.Agent(module.Args(hidden_dim=8), 6, np.zeros((84, 84)))
    agent.act = lambda obs: torch.randint(6, (len(obs),))
    policy = tasks.Policy(agent, spec.from_env(tasks.make_env("qbert"), "atari"))
    one, two = (
        module.evaluate(
            policy, module.Args(env="qbert", eval_max_frames=700, eval_workers=workers), 3
        )
        for workers in (1, 2)
    )
    assert one == two and len(set(one["returns"])) > 1


def test_a_policy_that_never_fires_cannot_hang_evaluation():
    module, player = script(DIQL), Player(lambda obs: 0)
    args = module.Args(env="breakout", eval_epsilon=0.0, eval_max_frames=1000)
    assert module.evaluate(player, args, 1)["returns"] == [0]
    assert 240 < player.steps <= 250


def agent_and_batch(name, **settings):
    module = script(f"atari/{name}_atari.py")
    torch.manual_seed(0)
    s, s2 = torch.randint(256, (2, 4, 4, 84, 84), dtype=torch.uint8)
    reward, terminal = torch.tensor([[5, -0.5, -7, 0], [0, 1, 0, 0]])
    columns = (s, torch.tensor([0, 1, 2, 1]), reward, s2, terminal)
    batch = module.Batch(*columns[: len(module.Batch._fields)])
    return module.Agent(module.Args(hidden_dim=8, **settings), 3, np.full((84, 84), 100)), batch


@pytest.mark.parametrize(("name", "expectile"), [("diql", 0.3), ("dciql", 0.1)])
def test_v_learns_the_default_expectile(name, expectile):
    agent, batch = agent_and_batch(name, lr=0.02)
    agent.net.encoder = agent.target.encoder = torch.nn.Identity()
    features = torch.zeros(2, 8)
    outcomes = torch.tensor([0.0, 1])  # of one state, with even chances
    for _ in range(300):
        agent.update(type(batch)(features, torch.tensor([0, 1]), outcomes, features, torch.ones(2)))
    assert agent.net(features)[0][0].item() == pytest.approx(expectile, abs=0.01)


@pytest.mark.parametrize(
    ("advantage", "max_weight", "weight"),
    [
        (4.5, 100, math.exp(4.5)),
        (4.7, 100, 100),
        (9, math.inf, math.exp(9)),
        (11, math.inf, math.exp(10)),
        (-11, 100, math.exp(-10)),
    ],
)
def test_the_weights_clip_and_cap(advantage, max_weight, weight):
    agent, batch = agent_and_batch("diql", max_weight=max_weight)
    agent.net.encoder.linear.bias.data.fill_(-99)  # no features: each head is its bias
    agent.net.q.bias.data.fill_(advantage)
    metrics = agent.update(batch)
    assert metrics["actor_loss"].item() == pytest.approx(weight * math.log(3), rel=1e-5)
    assert metrics["clipped_weights"] == (weight == 100) and metrics[
        "advantage_max"
    ] == pytest.approx(advantage)


@pytest.mark.parametrize(
    ("name", "settings", "action"),
    [
        ("diql", {}, 1),
        ("dciql", {}, 2),
        ("diql", dict(act_with="q"), 2),
        ("dciql", dict(act_with="policy"), 1),
    ],
)
def test_which_head_acts(name, settings, action):
    agent, batch = agent_and_batch(name, **settings)
    agent.net.policy.bias.data[1] = agent.net.q.bias.data[2] = 9
    passes = []
    agent.net.encoder.register_forward_hook(lambda *_: passes.append(1))
    agent.update(batch)
    assert len(passes) == 1 and agent.act(batch.obs).tolist() == [action] * 4


def test_cql_and_bc_by_hand():
    agent, batch = agent_and_batch("cql")
    agent.net[1].bias.data, agent.target[1].bias.data = (
        torch.tensor([0.0, 3, 1]),
        torch.tensor([4.0, 2, 0]),
    )
    s, a, _, s2, d = batch
    assert (agent.net(s2).argmax(1) == 1).all() and (agent.target(s2).argmax(1) == 0).all()
    q, before = agent.net(s).detach().numpy(), agent.target[1].bias.clone()
    y = np.array([1, -0.5, -1, 0]) + 0.99 * (1 - d.numpy()) * agent.target(s2)[:, 1].numpy()
    error = np.abs(q[range(4), a] - y)
    expected = (
        np.where(error < 1, error**2 / 2, error - 0.5) + np.log(np.exp(q).sum(1)) - q[range(4), a]
    )
    assert error.min() < 1 < error.max() and agent.update(batch)["loss"].item() == pytest.approx(
        expected.mean()
    )
    torch.testing.assert_close(agent.target[1].bias, 0.995 * before + 0.005 * agent.net[1].bias)

    agent, batch = agent_and_batch("bc")
    expected = -agent.net(batch.obs).softmax(1)[range(4), batch.action].log().mean()
    assert agent.update(batch)["loss"].item() == pytest.approx(expected.item())


@pytest.mark.parametrize(("center_frames", "mean"), [(True, 100), (False, 0)])
def test_the_encoder_is_nature_dqns(center_frames, mean):
    agent, batch = agent_and_batch("bc", center_frames=center_frames)
    encoder, x = agent.net[0], (batch.obs.float() - mean) / 255
    for conv, (shape, stride) in zip(
        encoder.convs, [((32, 4, 8, 8), 4), ((64, 32, 4, 4), 2), ((64, 64, 3, 3), 1)], strict=True
    ):
        assert conv.weight.shape == shape
        x = torch.conv2d(x, conv.weight, conv.bias, stride).relu()
    torch.testing.assert_close(
        encoder(batch.obs), encoder.linear(x.movedim(1, -1).flatten(1)).relu()
    )


@pytest.mark.cuda
def test_frames_that_do_not_fit_on_the_gpu_stay_on_the_host(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
    assert read_json(train(DIQL, device="cuda") / "result.json")["steps"] == 32
    assert "stay in host memory" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["bc", "cql", "diql", "dciql"])
def test_a_still_background_is_hidden_from_the_network(name):
    """It is subtracted, so that it cannot drown a small ball, and the saved policy keeps it."""
    rows = atari_rows()
    rows["observation"] //= 2
    court = np.random.default_rng(1).integers(128, size=(84, 84), dtype=np.uint8)
    stacks = rows["observation"].reshape(-1, 4, 84, 84)
    features = []
    for folder, background in (("dark", 0), ("bright", court)):
        write_shard(Path(folder), rows | {"observation": rows["observation"] + background})
        run = train(f"atari/{name}_atari.py", f"{folder}-run", dataset=folder, steps=1, lr=1e-12)
        module = script(f"atari/{name}_atari.py")
        parts = module.load_policy(run).agent.modules()
        encoder = next(part for part in parts if isinstance(part, module.Encoder))
        features.append(encoder(torch.tensor(stacks + background)))
    assert features[0].std(0).max() > 1e-4
    torch.testing.assert_close(*features, atol=1e-6, rtol=0)
