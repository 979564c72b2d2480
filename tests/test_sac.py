"""SAC's update and buffer, and the five sets that tools/record_sets.py makes of a run."""

import contextlib
import copy
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import differences, outcome, read_json, script, train
from onefile_rl import data, runs, tasks
from onefile_rl.tools import play, record_sets
from onefile_rl.tools._report.runs import OWN, Run

SAC = "online/sac_continuous.py"
HEATER = "test_sac:Heater-v0"
sac = script(SAC)


class Heater(gym.Env):
    """Pays for a high setting. It ends itself after three steps if it starts above zero, and
    otherwise meets its time limit of five."""

    observation_space = gym.spaces.Box(-1, 5, (2,))

    def __init__(self, low=16.0, high=30.0, reference=(None, None)):
        self.action_space = gym.spaces.Box(low, high, (1,))
        self.ref_min_score, self.ref_max_score = reference

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([0, self.np_random.uniform(-1, 1)])
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.obs = self.obs + np.float32([1, 0])
        return self.obs, float(action[0]) - 23, self.obs[0] == 3 and self.obs[1] > 0, False, {}


gym.register("Heater-v0", Heater, max_episode_steps=5)
gym.register("Rated-v0", Heater, max_episode_steps=5, kwargs=dict(reference=(0, 200)))
gym.register("Unbounded-v0", Heater, max_episode_steps=5, kwargs=dict(high=np.inf))


# ---- The update ----


def test_updates_follow_the_equations():
    """Written out again with PyTorch's own layers, distribution and optimiser."""
    torch.manual_seed(0)
    spaces = dict(obs_dim=3, action_low=[-2, 0], action_high=[2, 1])
    agent = sac.Agent(sac.Args(hidden_dim=8, normalize_obs=False), spaces)
    names = ("actor", "critic", "critic_target", "log_alpha")
    actor, critic, lagging, log_alpha = (copy.deepcopy(getattr(agent, name)) for name in names)
    actor_adam = torch.optim.Adam(actor.parameters(), 3e-4)
    critic_adam = torch.optim.Adam(critic.parameters(), 1e-3)
    alpha_adam = torch.optim.Adam([log_alpha], 1e-3)

    def sample(obs):
        hidden = actor.net(obs)
        std = (-5 + 3.5 * (actor.log_std(hidden).tanh() + 1)).exp()
        normal = torch.distributions.Normal(actor.mean(hidden), std)
        u = normal.mean + std * torch.randn_like(std)
        slope = torch.tensor([2, 0.5]) * (1 - u.tanh() ** 2) + 1e-6
        return u.tanh(), (normal.log_prob(u) - slope.log()).sum(1)

    def both(net, obs, action):
        for k in range(2):
            x = torch.cat([obs, action], 1)
            for layer, (weight, bias) in enumerate(zip(net.weights, net.biases, strict=True)):
                x = F.linear(x.relu() if layer else x, weight[k].T, bias[k, 0])
            yield x[:, 0]

    def step(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    for turn in range(1, 7):
        obs, next_obs = torch.randn(2, 16, 3)
        action, reward = 2 * torch.rand(16, 2) - 1, torch.randn(16)
        done = (torch.arange(16) % 4 == 0).float()
        torch.manual_seed(turn)
        found = agent.update(sac.Batch(obs, action, reward, next_obs, done), turn % 2 == 0)

        torch.manual_seed(turn)
        with torch.no_grad():
            next_action, log_prob = sample(next_obs)
            value = torch.min(*both(lagging, next_obs, next_action)) - log_alpha.exp() * log_prob
            y = reward + 0.99 * (1 - done) * value
        loss = sum(F.mse_loss(q, y) for q in both(critic, obs, action))
        losses = {"critic_loss": step(critic_adam, loss)}
        for _ in range(2 if turn % 2 == 0 else 0):
            chosen, log_prob = sample(obs)
            loss = log_alpha.exp().item() * log_prob - torch.min(*both(critic, obs, chosen))
            losses["actor_loss"] = step(actor_adam, loss.mean())
            loss = -log_alpha.exp() * (sample(obs)[1].detach() - 2)
            losses["alpha_loss"] = step(alpha_adam, loss.mean())
        for old, new in zip(lagging.parameters(), critic.parameters(), strict=True):
            old.data = 0.995 * old.data + 0.005 * new.data
        torch.testing.assert_close({k: x for k, x in found.items() if "loss" in k}, losses)

    for name, net in zip(names[:3], (actor, critic, lagging), strict=True):
        torch.testing.assert_close(
            getattr(agent, name).state_dict(), net.state_dict(), atol=1e-6, rtol=1e-5
        )
    torch.testing.assert_close(agent.log_alpha, log_alpha)


def test_the_target_entropy_is_within_reach_of_a_narrow_range():
    spaces = dict(obs_dim=1, action_low=[-0.001, 5], action_high=[0.001, 5])
    actor = sac.Agent(sac.Args(hidden_dim=4), spaces).actor
    for head, bias in ((actor.mean, 0), (actor.log_std, 0.4)):  # σ is near 0.85
        head.weight.data.zero_()
        head.bias.data.fill_(bias)
    torch.manual_seed(0)
    assert -actor.sample(torch.zeros(2000, 1))[1].mean() > -2


def test_batches_come_from_the_latest_rows_and_the_first_stay():
    spaces = dict(obs_dim=1, action_low=[0])
    buffer = sac.Buffer(sac.Args(steps=100, buffer_size=4), spaces, torch.device("cpu"))
    buffer.make_room(4)
    torch.manual_seed(0)
    for step in range(15):
        buffer.add(step, dict.fromkeys(buffer.columns, step + 1.0))
        assert set(buffer.sample(200).reward.tolist()) == set(range(max(1, step - 2), step + 2))
    assert buffer.columns["reward"][:4].tolist() == [1, 2, 3, 4]


def test_a_run_whose_ring_has_wrapped_resumes_and_is_extended_exactly():
    settings = dict(env=HEATER, buffer_size=40, eval_every=0, log_every=100)
    plain = outcome(train(SAC, "plain", steps=100, **settings))
    train(SAC, steps=70, stop_after=68, **settings)
    resumed = outcome(train(SAC, steps=100, resume=True, **settings))
    assert set(differences(resumed, plain)) <= {"metrics.jsonl"}
    assert any("actors.66" in name for name in resumed)
    with pytest.raises(runs.UserError, match="laid out for --buffer-size 40"):
        train(SAC, steps=110, resume=True, **settings | dict(buffer_size=50))


def test_a_task_without_bounds_is_refused():
    with pytest.raises(runs.UserError, match="finite bounds"):
        train(SAC, env="test_sac:Unbounded-v0")


# ---- The sets ----


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a run that learns the task, and its sets."""
    folder = tmp_path_factory.mktemp("sac")
    with contextlib.chdir(folder):
        settings = dict(steps=620, warmup_steps=20, buffer_size=400, actor_lr=3e-4, critic_lr=1e-2)
        train(SAC, env=HEATER, discount=0.5, eval_every=0, log_every=1000, **settings)
        record_sets.record(record_sets.Options(Path("run"), Path("sets"), rows=302, episodes=50))
    return folder


def read(folder, name):
    with h5py.File(folder / f"sets/{name}.hdf5") as file:
        notes = {key: x[()] for key, x in file["metadata"].items()}
        return {key: file[key][:] for key in record_sets.KEYS.values()}, notes


@pytest.mark.parametrize("name", record_sets.SETS)
def test_a_set_holds_true_transitions_and_loads(made, name):
    rows, _ = read(made, name)
    after = rows["next_observations"]
    assert (after == rows["observations"] + [1, 0]).all()
    np.testing.assert_allclose(rows["rewards"], rows["actions"][:, 0] - 23, atol=1e-5)
    assert (rows["terminals"] == ((after[:, 0] == 3) & (after[:, 1] > 0))).all()
    assert (rows["timeouts"] == (after[:, 0] == 5)).all()  # so a time limit is bootstrapped from
    ends = rows["terminals"] | rows["timeouts"]
    assert (ends[:-1] == (rows["observations"][1:, 0] == 0)).all()
    assert rows["actions"].std() > 0.05  # they are sampled
    assert np.isfinite(data.load(HEATER, str(made / f"sets/{name}.hdf5")).returns[:-1]).all()


def test_the_sets_follow_the_recipe(made):
    sets = {name: read(made, name)[0] for name in record_sets.SETS}
    notes = read(made, "medium")[1]
    low, high = notes["ref_min_score"], notes["ref_max_score"]
    for name, score in (("random", 0), ("medium", 33), ("expert", 100)):
        total = np.nanmean(data.load(HEATER, str(made / f"sets/{name}.hdf5")).returns)
        assert 100 * (total - low) / (high - low) == pytest.approx(score, abs=15)
    starts = [set(sets[name]["observations"][:, 1]) for name in record_sets.SETS[:4]]
    assert len(set.union(*starts)) == sum(map(len, starts))  # no two share an episode

    replay = runs.read_checkpoint(made / "run")["agent"]["(buffer).columns.reward"]
    assert sets["medium-replay"]["rewards"].tolist() == replay[: notes["medium_step"]].tolist()
    for half, name in zip(
        np.split(sets["medium-expert"]["actions"], 2), ("medium", "expert"), strict=True
    ):
        assert len(half) >= 298 and (half == sets[name]["actions"][: len(half)]).all()


def test_training_play_and_the_report_score_by_the_files_reference(made, capsys):
    shutil.copy(made / "sets/medium.hdf5", "medium.hdf5")
    notes = read(made, "medium")[1]
    low, high = notes["ref_min_score"], notes["ref_max_score"]
    folder = train("offline/bc.py", env=HEATER, dataset="medium.hdf5", final_eval_episodes=3)
    result = read_json(folder / "result.json")
    assert result["score"] == pytest.approx(100 * (result["return_mean"] - low) / (high - low))
    assert (Run(folder).kind, Run(folder).score) == (OWN, result["score"])
    with tasks.make_env("test_sac:Rated-v0", "medium.hdf5") as env:
        assert tasks.normalized_score(env, 50, None) == 25  # a task's own reference wins

    Path("medium.hdf5").unlink()
    capsys.readouterr()
    play.play(play.Options(folder))
    assert capsys.readouterr().out.startswith(f"score {result['score']:.2f},")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(medium_score=-50), "nearest to medium is the actor of step 84"),
        (dict(medium_score=100), "kept only its first --buffer-size rows"),
        (dict(rows=0), "--rows must"),
    ],
)
def test_sets_that_would_not_be_what_their_names_say_are_refused(made, options, message):
    with pytest.raises(runs.UserError, match=message):
        record_sets.record(record_sets.Options(made / "run", Path("out"), episodes=5, **options))
    assert not Path("out").exists()


def test_an_unfinished_run_or_a_used_folder_is_refused(made):
    with pytest.raises(runs.UserError, match="not a finished run"):
        record_sets.record(record_sets.Options(train(SAC, stop_after=3), Path("out")))
    with pytest.raises(runs.UserError, match="already exists"):
        record_sets.record(record_sets.Options(made / "run", made / "sets"))
