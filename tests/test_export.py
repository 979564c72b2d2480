"""tools/play.py --export."""

import gc
import logging
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import play
from _play.export import agent_of
from _scripts.blocks import family
from _scripts.episodes import evaluation_env
from _scripts.shipped import ROOT, SCRIPTS, load_script
from check import Checker
from helpers import edited, python, script

BC, PPO, FQL = "offline/bc.py", "online/ppo_continuous.py", "offline/fql.py"
SHORT = {  # Pendulum's actions are in ±2, so that scaling shows
    "offline": dict(env="Pendulum-v1", steps=6),
    "online": dict(env="Pendulum-v1", steps=128),
    "goal_conditioned": dict(steps=100),
    "atari": dict(steps=2),
}
# Runs each program on its inputs, where the project and everything that a script needs but PyTorch is missing
ALONE = """
import gc, sys
gc.disable()
sys.modules.update(dict.fromkeys(["onefile_rl", "_play", "_scripts", "gymnasium", "tyro", "h5py", "mujoco"]))
import torch
torch.set_num_threads(1)
programs = {path: (torch.export.load(path).module(), cases) for path, cases in torch.load("inputs.pt").items()}
torch.save({path: [policy(*case) for case in cases] for path, (policy, cases) in programs.items()}, "actions.pt")
"""


@pytest.fixture(autouse=True)
def quick_tracing(monkeypatch):
    """Spares tracing the log that pytest would make it write, and the collector's walks over PyTorch."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    gc.freeze()
    yield
    gc.unfreeze()


def trained(name, folder, *replacements):
    """A run of a few updates, by a shipped script or by a user's copy of it."""
    path = edited(Path(), *replacements, name=name) if replacements else ROOT / name
    folder.mkdir()
    checker = Checker(path, folder, **SHORT[family(script(name))], eval_every=0)
    return checker.train("run", skip_the_score)


def skip_the_score(module):
    module.evaluate = lambda *_: module.summarize([{"return": 0.0}])


def export(run, path="policy.pt2", **options):
    play.play(load_script(run / "script.py"), play.Options(run, export=Path(path), **options))


def unseen_observations(module, args):
    """From random play on a seed that the export's own comparison does not use."""
    with evaluation_env(module, args) as env:
        env.reset(seed=12345)
        env.action_space.seed(0)
        return np.array([env.step(env.action_space.sample())[0] for _ in range(7)])


def case(policy, obs):
    """The program's inputs, and what `load_policy` does on them at the start of an episode."""
    agent = agent_of(policy)
    keys = ("observation", "desired_goal") if obs.dtype == object else ()
    inputs = [torch.tensor(np.array([row[key] for row in obs])) for key in keys] or [torch.tensor(obs)]
    torch.manual_seed(1)
    if hasattr(agent, "example_inputs"):
        inputs += agent.example_inputs(len(obs)).values()
    torch.manual_seed(1)  # so that `act` draws the same noise
    if hasattr(policy, "reset"):
        policy.reset()
    if hasattr(agent, "plan"):
        return inputs, np.stack([policy(obs) for _ in range(agent.args.chunk_length)], 1)
    return inputs, policy(obs)


def test_every_script_and_released_run_acts_the_same_with_pytorch_alone(monkeypatch):
    monkeypatch.setattr("_play.watching.STEPS", 25)  # past a transformer's context
    runs = {name: (script(name), trained(name, Path(Path(name).stem))) for name in SCRIPTS}
    with tarfile.open(ROOT / "tests/release/fixtures.tar.xz") as archive:
        archive.extractall("release", filter="data")
    for run in Path("release/finished/runs").glob("*/*/*"):
        runs[f"released/{run.parts[3]}"] = load_script(run / "script.py"), run
    assert len(runs) == len(SCRIPTS) + 6

    inputs, expected = {}, {}
    for source, (module, run) in runs.items():
        name = f"{source}.pt2"
        play.play(module, play.Options(run, export=Path("alone", name)))
        obs = unseen_observations(module, module.load_settings(run)[0])
        policy = module.load_policy(run)
        inputs[name], expected[name] = zip(*[case(policy, obs[:size]) for size in (1, 2, 7)], strict=True)
    torch.save(inputs, "alone/inputs.pt")

    process = python("-I", "-c", ALONE, cwd="alone")
    assert process.returncode == 0 and not process.stderr, process.stderr
    largest = {}
    for name, found in torch.load("alone/actions.pt").items():
        assert [x.shape for x in found] == [x.shape for x in expected[name]], name
        largest[name] = max(np.abs(x.numpy() - y).max() for x, y in zip(found, expected[name], strict=True))
    assert largest.keys() == inputs.keys() and max(largest.values()) <= 1e-5, largest
    print(f"largest difference over {len(largest)} programs: {max(largest.values()):.2g}")


def copy_of(name, *replacements):
    return trained(name, Path("copy"), *replacements)


BC_ACT = "        return self.actor(self.normalize(obs))\n"
FQL_ACT = "        return self.act_from(obs, noise)\n"
FQL_PURE = "        return self.actor(obs, noise).clamp(-1, 1)\n"
PPO_NORMALIZE = "self.obs_stats.apply_to(obs) if"
REFUSED = {
    "faint noise": (BC, BC_ACT, "return self.actor(obs) + 1e-9 * torch.randn(1)", "draws random.*act_from"),
    "rare noise": (BC, BC_ACT, "return self.actor(obs) * (np.random.rand() > 1e-9)", "draws random.*act_from"),
    "late state": (
        BC,
        BC_ACT,
        "self.t = getattr(self, 't', 0) + 1; return self.actor(obs) * (self.t < 5000)",
        "changes `self.t`.*act_from.*example_inputs",
    ),
    "branch": (BC, BC_ACT, "return self.actor(obs) if obs.sum() > 0 else -self.actor(obs)", r"script.py, line \d+"),
    "more in act": (FQL, FQL_ACT, "return 0.5 * self.act_from(obs, noise)", "differ from load_policy's"),
    "other input": (FQL, FQL_ACT, "return self.act_from(2 * obs, noise)", "differ from load_policy's"),
    "bypassed": (FQL, FQL_ACT, "return self.actor(obs, noise)", "Have `act` call it"),
    "impure": (FQL, FQL_PURE, "return self.actor(obs, torch.randn_like(noise))", "`act_from` draws"),
}


@pytest.mark.parametrize("idea", REFUSED)
def test_what_would_be_exported_wrongly_is_refused(idea):
    name, old, new, message = REFUSED[idea]
    run = copy_of(name, (old, f"        {new}\n"))
    Path("policy.pt2").write_text("mine")
    with pytest.raises(Exception, match=message) as refusal:
        export(run, overwrite=True)
    assert refusal.typename == "UserError" and "\n" not in str(refusal.value)
    assert [path.read_text() for path in Path().glob("*policy.pt2*")] == ["mine"]


def test_an_online_copy_that_differs_only_far_from_its_episodes_is_refused():
    run = copy_of(PPO, (PPO_NORMALIZE, "self.obs_stats.apply_to(obs.clip(-9, 9)) if"))
    with pytest.raises(Exception, match=r"differ from load_policy's.*`act_from\(obs\)`"):
        export(run)


RECURRENT = """\
        if self.training:
            return self.actor(obs)
        hidden = torch.zeros(1, len(obs), 3) if self.hidden is None else self.hidden
        action, self.hidden = self.act_from(obs, hidden)
        return action

    def reset(self):
        self.hidden = None

    def act_from(self, obs, hidden):
        hidden = 0.5 * hidden + obs.view(1, len(obs), 3)
        return self.actor(hidden[0]), hidden

    def example_inputs(self, batch_size):
        return {"hidden": torch.zeros(1, batch_size, 3)}
"""


def test_a_recurrent_copy_hands_its_state_back(capsys):
    run = copy_of(BC, (BC_ACT, RECURRENT))
    export(run)
    assert "obs [batch, 3], hidden [1, batch, 3] -> actions [batch, 1], state [1, batch, 3]" in capsys.readouterr().out
    program = torch.export.load("policy.pt2").module()
    policy = load_script(run / "script.py").load_policy(run)
    policy.reset()
    hidden = torch.zeros(1, 5, 3)
    for obs in torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0)):
        action, hidden = program(obs, hidden)
        np.testing.assert_allclose(action, policy(obs.numpy()), atol=1e-5)


def test_a_program_holds_the_actor_alone_and_takes_either_float():
    run = trained("offline/iql.py", Path("iql"))
    export(run)
    program = torch.export.load("policy.pt2")
    actor = sum(weight.numel() for weight in script("offline/iql.py").load_policy(run).agent.actor.parameters())
    assert sum(x.numel() for x in (program.state_dict | program.constants).values()) < actor + 20
    obs = torch.ones(1, 3)
    assert torch.equal(program.module()(obs), program.module()(obs.double()))


def test_set_reaches_the_program_and_a_released_run():
    with tarfile.open(ROOT / "tests/release/fixtures.tar.xz") as archive:
        archive.extractall("release", filter="data")
    (run,) = Path("release/finished/runs/her_ddpg").glob("*/*")
    export(run, set=("clip_normalized=1e-9",))  # which leaves the actor nothing to see
    actions = torch.export.load("policy.pt2").module()(torch.eye(4, 10), torch.eye(4, 3))
    assert actions.std(0).max() < 1e-6


def test_mistakes():
    Path("script.py").touch()
    Path("taken.pt2").touch()
    assert "exists" in play.problem(play.Options(Path(), export=Path("taken.pt2")))
    assert ".pt2" in play.problem(play.Options(Path(), export=Path("policy.onnx")))
    assert play.problem(play.Options(Path(), export=Path("taken.pt2"), overwrite=True)) is None
