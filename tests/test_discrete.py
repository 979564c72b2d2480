"""Discrete actions from end to end: masks, labels, files, recording and export."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import toy_tasks
from helpers import DISCRETE, read_json, script, train, transitions, write_hdf5
from onefile_rl import data, tasks
from onefile_rl.messages import UserError
from onefile_rl.readers import arrays
from onefile_rl.tools import convert, play

BC, CQL, DQN, PQN = (
    f"{x}.py" for x in ("offline/bc_discrete", "offline/cql_discrete", "online/dqn", "online/pqn")
)
PPO = "online/ppo_discrete.py"
DOORS = "toy_tasks:Doors-v0"
ALL_MASKS = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 1]], bool)


@pytest.fixture(autouse=True)
def imports_as_before(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())


def record_doors():
    run = train(DQN, "recorder", env=DOORS, steps=4, eval_every=0)
    play.play(play.Options(run, record=Path("doors.hdf5"), episodes=30, noise=1.0))
    return "doors.hdf5"


@pytest.mark.parametrize("name", [PPO, DQN, PQN, CQL])
def test_it_learns_the_best_allowed_door_and_never_tries_a_locked_one(name):
    chosen = dict(env=DOORS, lr=0.01, discount=0.3, eval_every=0, log_every=1000)
    if name == CQL:
        chosen |= dict(dataset=record_doors(), steps=150, alpha=0.01)
    chosen |= {DQN: dict(steps=300), PQN: dict(steps=1024, epochs=4, lr=0.03)}.get(name, {})
    run = train(name, **chosen)
    policy = script(name).load_policy(run)
    assert policy(np.zeros((4, 2)), ALL_MASKS).tolist() == [7, 6, 5, 7]
    assert policy(np.zeros((1, 2))).tolist() == [7]

    play.play(play.Options(run, export=Path("policy.pt2")))
    program = torch.export.load("policy.pt2").module()
    assert program(torch.zeros(4, 2), torch.tensor(ALL_MASKS)).tolist() == [7, 6, 5, 7]


def test_a_recording_has_its_masks_and_probabilities():
    dataset = data.load(DOORS, record_doors(), discrete=True)
    columns = dataset.columns
    assert np.array_equal(columns["action"] + 5, columns["reward"])
    assert (columns["mask"].sum(1) == 2).all() and (columns["probability"] == 0.5).all()
    assert np.array_equal(columns["next_mask"][:9], columns["mask"][1:10])


@pytest.mark.parametrize("name", [DQN, PQN, CQL])
def test_a_forbidden_action_is_in_no_target(name):
    module = script(name)
    obs, mask = torch.zeros(2, 1), torch.tensor([[True, False]] * 2)
    args = module.Args(discount=1.0, **{} if name == CQL else dict(normalize=False))
    rows = dict(obs=obs, next_obs=obs, mask=mask, next_mask=mask, reward=torch.zeros(2))
    rows |= dict(action=torch.zeros(2).long(), terminal=torch.zeros(2) > 0)
    if name == CQL:
        batch = module.Batch(**rows | dict(terminal=torch.zeros(2)))
    agent = module.Agent(args, batch if name == CQL else dict(obs_dim=1, actions=2))
    for net in (agent.q, getattr(agent, "q_target", agent.q)):
        net[-1].weight.data.zero_()
        net[-1].bias.data.copy_(torch.tensor([3.0, 100.0]))
    if name == PQN:
        rows |= dict(terminated=rows["terminal"], ended=~rows["terminal"], real=None)
        rollout = [
            rows[key] if key == "real" else rows[key][None] for key in module.Rollout._fields
        ]
        assert module.with_returns(agent, module.Rollout(*rollout)).returns.tolist() == [3, 3]
    else:
        batch = batch if name == CQL else module.Batch(*[rows[key] for key in module.Batch._fields])
        metrics = agent.update(batch)
        assert metrics["td_loss"] == 0 and metrics.get("cql_gap", 0) == 0


class Counter(toy_tasks.Count):
    action_space = gym.spaces.Discrete(2)

    def step(self, action):
        self.t += 1
        return np.float32([self.episode, self.t]), 1.0, False, False, {}


gym.register("Counter-v0", Counter, max_episode_steps=3)


@pytest.mark.parametrize("name", [PPO, DQN, PQN])
def test_a_time_limit_keeps_its_real_last_observation_and_is_no_terminal(name):
    module = script(name)
    spaces = tasks.read_spaces(make := lambda: tasks.make_env("Counter-v0"), "discrete")
    agent = module.Agent(module.Args(**{} if name == DQN else dict(num_envs=1)), spaces)
    with tasks.Collector(make, spaces, 0, seed_once=True) as collector:
        if name == DQN:
            played = module.play_steps(agent, collector, range(7))
        else:
            played = module.play_rollout(agent, collector, *[0] * (name == PQN))
    assert played.obs[..., 1].flatten()[:7].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert played.next_obs[..., 1].flatten()[:7].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert not (played.terminal if name == DQN else played.terminated).any()


class Paying(gym.RewardWrapper):
    def __init__(self, factor):
        super().__init__(toy_tasks.Pick())
        self.reward = lambda reward: factor * reward


for label, factor in dict(Cents=1, Millions=2**-30).items():
    gym.register(f"{label}-v0", lambda factor=factor: Paying(factor), max_episode_steps=10)


@pytest.mark.parametrize("name", [PPO, DQN, PQN, CQL])
def test_the_unit_of_the_rewards_does_not_matter(name):
    runs = [train(name, env, env=f"{env}-v0", eval_every=0) for env in ("Cents", "Millions")]
    one, other = (script(name).load_policy(run).agent.parameters() for run in runs)
    torch.testing.assert_close([*one], [*other])


@pytest.mark.parametrize(
    ("name", "env", "counterpart"),
    [
        ("online/ppo_continuous.py", "CartPole-v1", "online/ppo_discrete.py"),
        ("online/sac_continuous.py", "pong", "atari/ppo_atari.py"),
        (PPO, "Pendulum-v1", "online/ppo_continuous.py"),
        ("offline/cql.py", "CartPole-v1", "offline/cql_discrete.py"),
        (BC, "Pendulum-v1", "bc.py"),
        (CQL, "none", "cql.py"),
        (DQN, "pong", "dqn_atari.py"),
        ("atari/dqn_atari.py", "CartPole-v1", "online/.*dqn.py"),
    ],
)
def test_the_other_kind_of_action_is_sent_to_the_counterpart(name, env, counterpart):
    with tasks.make_env("Pendulum-v1") as pendulum:
        path = str(write_hdf5("logs.hdf5", transitions(pendulum)))
    with pytest.raises(UserError, match=counterpart):
        train(name, env=env, **dict(dataset=path) if name.startswith("offline") else {})


# ---- Files ----


@pytest.fixture
def picks():
    with tasks.make_env("toy_tasks:Pick-v0") as env:
        return transitions(env, [10] * 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(actions=np.r_[np.zeros(59), 4]), "has 4 in row 59, and the actions are 0 to 3"),
        (dict(actions=np.r_[0.5, np.zeros(59)]), "has 0.5 in row 0"),
        (dict(action_masks=np.zeros((60, 4))), "row 0 took an action that its mask forbids"),
        (dict(action_masks=np.ones((60, 3))), "'action_masks' has 3 dimensions"),
        (dict(action_probabilities=np.r_[np.ones(59), 0]), "has 0 in row 59"),
        ({"metadata/action_labels": ["a", "b", "c", "d"]}, "labels such as 'a'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(picks, change, message):
    with pytest.raises(UserError, match=message):
        data.load("toy_tasks:Pick-v0", str(write_hdf5("d.hdf5", picks | change)), discrete=True)


def test_without_a_task_the_choices_are_the_files_own_numbers(picks):
    prices = np.array([-1, 20, 99, 2**40 + 1])
    write_hdf5("d.hdf5", picks | dict(actions=prices[picks["actions"], None]))
    dataset = data.load("none", "d.hdf5", discrete=True)
    assert dataset.spaces["choices"] == prices.tolist()
    assert np.array_equal(dataset.columns["action"], picks["actions"])


def test_minaris_masks_and_a_states_number_are_read():
    name = next(x for x in gym.registry if x.startswith("Taxi-"))
    env = gym.make(name, max_episode_steps=8)
    rows, episodes = [], []
    for seed in range(3):
        seen = [env.reset(seed=seed)]
        for t in range(8):
            state, info = seen[-1]
            mask = info["action_mask"]
            rows.append((state, mask.argmax(), -1, False, t == 7, mask))
            seen.append(env.step(mask.argmax())[::4])
        _, *columns, _ = map(list, zip(*rows[-8:], strict=True))
        infos = {"action_mask": np.array([info["action_mask"] for _, info in seen])}
        states = [state for state, _ in seen]
        episodes.append(EpisodeBuffer(seed, seed, None, states, *columns, infos))
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("taxi/first-v0", episodes, env)
    keys = ("observations", "actions", "rewards", "terminals", "timeouts", "action_mask")
    np.savez("taxi.npz", **dict(zip(keys, zip(*rows, strict=True), strict=True)))
    one = data.load("taxi/first-v0", discrete=True).columns
    other = data.load(name, "taxi.npz", discrete=True).columns
    for key in ("obs", "action", "mask"):
        assert np.array_equal(one[key], other[key]), key
    assert one["obs"].argmax(1).tolist() == [row[0] for row in rows] and not one["mask"].all()


def test_the_converter_keeps_masks_and_probabilities(picks, monkeypatch):
    masks = np.eye(4, dtype=bool)[picks["actions"]]
    chances = np.linspace(0.1, 1, 60, dtype=np.float32)
    np.savez("d.npz", **picks, action_mask=masks, action_probs=chances[:, None] * masks)
    monkeypatch.setattr(sys, "argv", ["convert.py", "d.npz", "--out", "d.hdf5"])
    convert.main()
    columns = data.load("none", "d.hdf5", discrete=True).columns
    assert np.array_equal(columns["mask"], masks) and np.array_equal(
        columns["probability"], chances
    )


# ---- Tables ----


def from_table(monkeypatch, labels, *words, separator=",", spoil=("", "")):
    """The first label is taken where x is low, the second where it is middling, and so on."""
    lines = [separator.join(["patient", "x", "drug", "gain", "may", "p"])]
    for row, x in enumerate(np.random.default_rng(0).integers(300, size=200)):
        cells = [row // 5, x, labels[x // 100], 1, int(x >= 200 or row % 2), 1]
        lines.append(separator.join(map(str, cells)))
    Path("t.csv").write_text("\n".join(lines).replace(*spoil, 1), "utf-8")
    named = ["--episode", "patient", "--actions", "drug", "--reward", "gain", "--observations", "x"]
    monkeypatch.setattr(sys, "argv", ["convert.py", "t.csv", *named, *words, "--out", "t.hdf5"])
    convert.main()
    return dict(env="none", dataset="t.hdf5")


def test_a_policy_and_its_onnx_file_give_the_tables_labels_back(monkeypatch, capsys):
    labels = ["wait", "Ärzte=$x$", "10 mg"]
    chosen = from_table(monkeypatch, labels, "--allowed", "10 mg=may", "--probability", "p")
    assert "offline/cql_discrete.py --env none" in capsys.readouterr().out
    run = train(BC, steps=150, lr=0.03, log_every=1000, **chosen)
    obs, mask = np.float32([[50], [150], [250], [250]]), np.ones((4, 3), bool)
    mask[3, sorted(labels).index("10 mg")] = False
    expected = [*labels, labels[1]]
    assert script(BC).load_policy(run)(obs, mask).tolist() == expected

    play.play(play.Options(run, export=Path("policy.onnx")))
    session = onnxruntime.InferenceSession("policy.onnx")
    number, text = session.run(["action", "label"], dict(obs=obs, mask=mask))
    known = json.loads(session.get_modelmeta().custom_metadata_map["action_labels"])
    assert text.tolist() == [known[k] for k in number] == expected
    with pytest.raises(UserError, match=r"has discrete actions.*cql_discrete\.py"):
        train("offline/autobrac.py", "other", **chosen)


@pytest.mark.parametrize(
    ("labels", "words", "separator", "expected"),
    [
        (["9,99", "14,5", "100"], ["--discrete"], ";", [9.99, 14.5, 100]),
        (["07", "7", "007"], ["--discrete"], ",", ["007", "07", "7"]),
        (["on", "off", "on"], [], ",", ["off", "on"]),
        (["3", "1", "none"], ["--discrete"], "\t", ["1", "3", "none"]),
        (
            [str(2**60 + k) for k in range(3)],
            ["--discrete"],
            ",",
            [str(2**60 + k) for k in range(3)],
        ),
    ],
)
def test_labels_are_numbers_if_all_of_them_are(monkeypatch, labels, words, separator, expected):
    run = train(BC, steps=2, **from_table(monkeypatch, labels, *words, separator=separator))
    assert read_json(run / "config.json")["spaces"]["choices"] == expected
    play.play(play.Options(run, export=Path("policy.pt2")))
    given = torch.export.load("policy.pt2").module()(torch.zeros(1, 1)).item()
    assert given in (range(3) if isinstance(expected[0], str) else expected)


@pytest.mark.parametrize(
    ("words", "spoil", "message"),
    [
        (["--allowed", "a=may"], ("", ""), r"line \d+, column 'may'.*forbids 'a'"),
        (["--allowed", "cc=may"], ("", ""), "no row has as its action"),
        (["--allowed", "may"], ("", ""), "LABEL=COLUMN"),
        (["--probability", "x"], ("", ""), "line 2, column 'x'.*is no probability"),
        ([], (",b,", ",NA,"), r"line \d+, column 'drug': 'NA' stands for a missing value"),
        ([], (",b,", ",,"), r"line \d+, column 'drug': the cell is empty"),
        (["--action-low", "0", "--action-high", "1"], ("", ""), "has no bounds"),
    ],
)
def test_a_faulty_table_is_refused_with_its_place(monkeypatch, words, spoil, message):
    with pytest.raises(SystemExit, match=message):
        from_table(monkeypatch, "abc", *words, spoil=spoil)
    assert not Path("t.hdf5").exists()


@pytest.mark.parametrize("labels", [["0%", "5%", "100%"], ["$4.50", "$5", "$-1"]])
def test_amounts_with_a_unit_are_not_taken_for_labels_unasked(monkeypatch, labels):
    with pytest.raises(SystemExit, match="has a unit"):
        from_table(monkeypatch, labels)


def test_a_mask_may_be_blank_for_false_and_is_observed(monkeypatch):
    words = ["--allowed", "c=may", "--observations", "x", "may"]
    from_table(monkeypatch, "abc", *words, spoil=(",1,0,1", ",1,,1"))
    columns = data.load("none", "t.hdf5", discrete=True).columns
    assert np.array_equal(columns["obs"][:, 1] > 0, columns["mask"][:, 2])


def test_labels_in_a_file_of_ones_own_are_text_and_never_amounts(picks):
    write_hdf5("d.hdf5", picks | {"metadata/action_labels": np.array([*"abcd"], "S")})
    run = train(BC, env="none", dataset="d.hdf5", steps=2)
    play.play(play.Options(run, export=Path("policy.pt2")))
    torch.export.load("policy.pt2", extra_files=(kept := {"action_labels": ""}))
    assert json.loads(kept["action_labels"]) == [*"abcd"]
    with pytest.raises(ValueError, match="not amounts"):
        arrays.read(Path("d.hdf5"), gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(0, 3))


def test_each_row_may_be_a_decision_of_its_own(monkeypatch):
    from_table(monkeypatch, "abc", "--terminal", "p")
    with h5py.File("t.hdf5") as file:
        assert file["terminals"][:].all()
    assert data.load("none", "t.hdf5", discrete=True).lengths.tolist() == [1] * 200


@pytest.mark.parametrize("name", [name for name in DISCRETE if name.startswith("offline/")])
def test_d3rlpys_settings_are_a_preset(name):
    module = script(name)
    with tasks.make_env("CartPole-v1") as env:
        write_hdf5("d.hdf5", transitions(env))
    module.train(module.Args(preset="d3rlpy", dataset="d.hdf5", steps=2, run_dir="run"))
    config = read_json("run/config.json")
    assert config["args"]["batch_size"] == (32 if name == CQL else 100)
    assert "units" not in config["spaces"]
