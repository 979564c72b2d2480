"""The simulators against D4RL's own transitions, rewards and policies."""

import h5py
import numpy as np
import pytest

from onefile_rl import tasks
from onefile_rl.messages import UserError
from onefile_rl.tasks import environments
from onefile_rl.tasks.benchmarks import d4rl


def excerpt(data, name):
    with h5py.File(data / "d4rl-excerpts" / f"{name}.hdf5") as file:
        arrays = {key: file[key][:] for key in file if isinstance(file[key], h5py.Dataset)}
        return arrays | {key: value[:] for key, value in file["infos"].items()}


def locomotion_errors(env, rows):
    env.reset(seed=0)
    for i in np.flatnonzero(np.abs(rows["qvel"]).max(1) != 10):  # 10 is a clipped speed
        env.unwrapped.set_state(rows["qpos"][i], rows["qvel"][i])
        obs, reward, *_ = env.unwrapped.step(rows["actions"][i])
        yield np.abs(obs - rows["next_observations"][i]).max(), abs(reward - rows["rewards"][i])


@pytest.mark.parametrize("task", ["hopper", "walker2d", "halfcheetah"])
def test_locomotion_one_step_error(data, task):
    rows = excerpt(data, f"{task}_medium-v2")
    restored = np.array(list(locomotion_errors(tasks.make_env(task), rows)))
    stock_env = tasks.make_env(d4rl.facts_of(task)["stock"])
    stock = np.array(list(locomotion_errors(stock_env, rows)))
    print(
        f"{task}: {len(restored)} rows, largest {restored.max(0)}, median {np.median(restored, 0)}"
    )
    assert len(restored) > 500 and restored.max() < 1e-4
    assert np.median(stock[:, 0]) > 1e-3


def test_masses():
    assert tasks.make_env("hopper").unwrapped.model.body_mass[1] == pytest.approx(3.5343, abs=1e-4)
    assert tasks.make_env("halfcheetah").unwrapped.model.body_mass.sum() == pytest.approx(14)


def place_objects(sim, task, rows):
    """Set up the first episode's scene."""
    if task == "pen":
        sim.model.body("target").quat = rows["desired_orien"][0]
    elif task == "door":
        sim.model.body("frame").pos = rows["door_body_pos"][0]
    elif task == "hammer":
        sim.model.body("nail_board").pos = rows["board_pos"][0]
    else:  # relocate's stored positions are unusable, but its first observation gives them away
        sim.set_state(rows["qpos"][0], rows["qvel"][0])
        palm, obs = sim.data.site("S_grasp").xpos.copy(), rows["observations"][0]
        sim.model.body("Object").pos = palm - obs[30:33] - rows["qpos"][0][30:33]
        sim.model.site("target").pos = palm - obs[33:36]


@pytest.mark.parametrize(
    ("task", "qpos_error"), [("door", 1e-6), ("pen", 1e-4), ("hammer", 1e-4), ("relocate", 1e-4)]
)
def test_adroit_one_step_error_and_reward(data, task, qpos_error):
    rows, env, errors = excerpt(data, f"{task}-human-v1"), tasks.make_env(task), []
    env.reset(seed=0)
    place_objects(env.unwrapped, task, rows)
    for i in range(rows["timeouts"].argmax()):
        env.unwrapped.set_state(rows["qpos"][i], rows["qvel"][i])
        reward = env.step(rows["actions"][i])[1]
        errors.append(
            (
                np.abs(env.unwrapped.data.qpos - rows["qpos"][i + 1]).max(),
                abs(reward - rows["rewards"][i]),
            )
        )
    print(f"{task}: median errors in qpos and reward {np.median(errors, 0)}")
    assert (np.median(errors, 0) < [qpos_error, 1e-4 if task == "pen" else 1e-6]).all()


def play(name, policy, episodes):
    """The mean score and success rate."""
    env, results = tasks.make_env(name), []
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        total, over = 0, False
        while not over:
            obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
            total += reward
            over = terminated or truncated
        results.append((tasks.normalized_score(env, total, None), bool(info["success"])))
    return np.mean(results, 0)


def dapg_expert(path):
    p = dict(np.load(path))

    def policy(obs):
        h = np.tanh((obs - p["in_shift"]) / (p["in_scale"] + 1e-8) @ p["W0"].T + p["b0"])
        return (np.tanh(h @ p["W1"].T + p["b1"]) @ p["W2"].T + p["b2"]) * p["out_scale"] + p[
            "out_shift"
        ]

    return policy


@pytest.mark.parametrize(
    ("task", "score", "within"),
    [("pen", 110, 15), ("door", 104, 5), ("hammer", 127, 5), ("relocate", 101, 5)],
)
def test_experts_score_as_they_did_in_d4rl(data, task, score, within):
    expert, episodes = (
        dapg_expert(data / f"policies/{task}-expert.npz"),
        60 if task == "pen" else 10,
    )
    found, success_rate = play(task, expert, episodes)
    print(task, found, success_rate)
    assert found == pytest.approx(score, abs=within) and success_rate > 0.7


def test_the_medium_hopper_scores_as_it_did_in_d4rl(data):
    p, rng = dict(np.load(data / "policies/hopper-medium.npz")), np.random.default_rng(0)

    def policy(obs):
        def layer(name, x):
            return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

        h = layer("fc1", layer("fc0", obs).clip(0)).clip(0)
        return np.tanh(
            layer("last_fc", h)
            + np.exp(layer("last_fc_log_std", h)) * rng.normal(size=(len(obs), 3))
        )

    score, _ = play("hopper", policy, 40)
    print("hopper", score)
    assert score == pytest.approx(45.4, abs=4)  # 38.4 on the stock task


SHAPES = dict(pen=(100, 45, 24), door=(200, 39, 28), hammer=(200, 46, 26), relocate=(200, 39, 30))
SHAPES |= dict(hopper=(1000, 11, 3), walker2d=(1000, 17, 6), halfcheetah=(1000, 17, 6))


@pytest.mark.parametrize(("task", "shape"), SHAPES.items())
def test_horizons_and_sizes(task, shape):
    env = tasks.make_env(task)
    assert (
        env.spec.max_episode_steps,
        *env.observation_space.shape,
        *env.action_space.shape,
    ) == shape


def test_a_dropped_pen_ends_the_episode():
    env = tasks.make_env("pen")
    env.reset(seed=0)
    heights, over, rng = [], False, np.random.default_rng(0)
    while not over:
        obs, _, terminated, truncated, _ = env.step(rng.choice([-1.0, 1.0], 24))
        heights.append(obs[26])
        over = terminated or truncated
    assert terminated and heights[-1] < 0.075 <= min(heights[:-1])


@pytest.mark.parametrize("version", ["3.3.7", "4.3.0", "10.0.0"])
@pytest.mark.parametrize("task", ["hopper", "door", "antmaze-umaze-v2"])
def test_a_mujoco_on_which_the_physics_is_not_known_to_hold_is_refused(monkeypatch, task, version):
    monkeypatch.setattr("mujoco.__version__", version)
    with pytest.raises(UserError, match=f"MuJoCo {version}; run pip install 'mujoco>=3.4,<4.3'"):
        tasks.make_env(task)


def test_gymnasium_robotics_builds_on_this_mujoco_with_the_block_on_the_table():
    obs, _ = environments.make_own("FetchPush-v4").reset(seed=0)
    assert obs["achieved_goal"][2] == pytest.approx(0.425, abs=0.002)
