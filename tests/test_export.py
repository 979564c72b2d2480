"""tools/play.py --export."""

import gc
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import ROOT, edited, python, script, train, transitions, write_hdf5
from onefile_rl import runs
from onefile_rl.tools import play
from onefile_rl.tools._play.saved import Saved

BC, PPO, FQL = "offline/bc.py", "online/ppo_continuous.py", "offline/fql.py"
BRIEF = dict(steps=6, eval_every=0)
KINDS = {  # one of each way to act
    "offline/iql.py": BRIEF,  # Pendulum's actions are in ±2, so that scaling shows
    FQL: BRIEF,
    "offline/qc_fql.py": BRIEF,
    "offline/dt.py": BRIEF | dict(context_length=4),
    PPO: dict(steps=64, env="toy_tasks:Lopsided-v0"),
    "online/rpo_continuous.py": dict(steps=64, env="toy_tasks:Unbounded-v0"),
    "online/atrpo_en_continuous.py": dict(steps=64),
}
# Runs each program on its inputs, without the project or any library but PyTorch
ALONE = """
import gc, sys
gc.disable()
sys.modules.update(dict.fromkeys(["onefile_rl", "gymnasium", "tyro", "h5py", "mujoco"]))
import torch
torch.set_num_threads(1)
actions = {}
for path, cases in torch.load("inputs.pt").items():
    policy = torch.export.load(path).module()
    actions[path] = [policy(*case) for case in cases]
torch.save(actions, "actions.pt")
"""


@pytest.fixture(autouse=True)
def quick_tracing(monkeypatch):
    """Spares tracing the log that pytest makes it write, and the collector's walks over PyTorch."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr("onefile_rl.tools._play.export.STEPS", 12)
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Finished runs of the first release."""
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ROOT / "tests/release/24db3d4.tar.xz", folder)
    return folder / "finished/runs"


def export(run, path="policy.pt2", **options):
    play.play(play.Options(run, export=Path(path), **options))


def unseen_observations(run):
    """From random play on a seed that the export's own comparison does not use."""
    with run.make_env() as env:
        env.reset(seed=12345)
        env.action_space.seed(0)
        return np.array([env.step(env.action_space.sample())[0] for _ in range(7)])


def case(policy, obs):
    """The program's inputs, and what `load_policy` does on them at the start of an episode."""
    agent = policy.agent
    keys = ("observation", "desired_goal") if obs.dtype == object else ()
    inputs = [torch.tensor(np.array([row[key] for row in obs])) for key in keys] or [
        torch.tensor(obs)
    ]
    torch.manual_seed(1)
    if hasattr(agent, "example_inputs"):
        inputs += agent.example_inputs(len(obs)).values()
    torch.manual_seed(1)  # so that `act` draws the same noise
    policy.reset()
    if hasattr(agent, "plan"):
        return inputs, np.stack([policy(obs) for _ in range(agent.args.chunk_length)], 1)
    return inputs, policy(obs)


def test_each_kind_of_policy_acts_the_same_with_pytorch_alone(released):
    folders = [train(name, Path(name).stem, **settings) for name, settings in KINDS.items()]
    folders += [
        run
        for name in ("diql_atari", "her_ddpg", "ppo_continuous")
        for run in released.glob(f"{name}/*/*")
    ]
    assert len(folders) == len(KINDS) + 3

    inputs, expected = {}, {}
    for folder in folders:
        name = f"{folder.name}.pt2"
        export(folder, Path("alone", name))
        assert str(ROOT).encode() not in Path("alone", name).read_bytes()
        run = Saved(folder)
        obs = unseen_observations(run)
        inputs[name], expected[name] = zip(
            *[case(run.policy, obs[:size]) for size in (1, 2, 7)], strict=True
        )
    torch.save(inputs, "alone/inputs.pt")

    process = python("-I", "-c", ALONE, cwd="alone")
    assert process.returncode == 0 and not process.stderr, process.stderr
    actions = torch.load("alone/actions.pt")
    for name in inputs:
        for found, wanted in zip(actions[name], expected[name], strict=True):
            assert found.shape == wanted.shape, name
            np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", [BC, "offline/dt.py"])
def test_a_program_holds_the_columns_that_stood_still(name):
    arrays = transitions(script(name).make_env("Pendulum-v1"))
    arrays["observations"][:, 2] = 0.25
    run = train(name, dataset=str(write_hdf5("still.hdf5", arrays)), **BRIEF)
    export(run)
    program = torch.export.load("policy.pt2")
    inputs = [torch.ones_like(x) for x in program.example_inputs[0]]
    drifted = [x + torch.tensor([0, 0, 5.0]) if x.shape[-1] == 3 else x for x in inputs]
    assert torch.equal(program.module()(*inputs), program.module()(*drifted))


def copy_of(name, *replacements, **settings):
    return train(edited(Path(), *replacements, name=name), **BRIEF | settings)


BC_ACT = "        return self.actor(self.normalize(obs))\n"
FQL_ACT = "        return self.act_from(obs, noise)\n"
FQL_PURE = "        return self.actor(obs, noise).clamp(-1, 1)\n"
PPO_NORMALIZE = "self.obs_stats.apply_to(obs) if"
REFUSED = {
    "faint noise": (
        BC,
        BC_ACT,
        "return self.actor(obs) + 1e-9 * torch.randn(1)",
        "draws random.*act_from",
    ),
    "rare noise": (
        BC,
        BC_ACT,
        "return self.actor(obs) * (np.random.rand() > 1e-9)",
        "draws random.*act_from",
    ),
    "late state": (
        BC,
        BC_ACT,
        "self.t = getattr(self, 't', 0) + 1; return self.actor(obs) * (self.t < 5000)",
        "changes `self.t`.*act_from.*example_inputs",
    ),
    "branch": (
        BC,
        BC_ACT,
        "return self.actor(obs) if obs.sum() > 0 else -self.actor(obs)",
        r"script.py, line \d+",
    ),
    "more in act": (
        FQL,
        FQL_ACT,
        "return 0.5 * self.act_from(obs, noise)",
        "differ from load_policy's",
    ),
    "other input": (
        FQL,
        FQL_ACT,
        "return self.act_from(2 * obs, noise)",
        "differ from load_policy's",
    ),
    "bypassed": (FQL, FQL_ACT, "return self.actor(obs, noise)", "Have `act` call it"),
    "impure": (
        FQL,
        FQL_PURE,
        "return self.actor(obs, torch.randn_like(noise))",
        "`act_from` draws",
    ),
}


@pytest.mark.parametrize("idea", REFUSED)
def test_what_would_be_exported_wrongly_is_refused(idea):
    name, old, new, message = REFUSED[idea]
    run = copy_of(name, (old, f"        {new}\n"))
    Path("policy.pt2").write_text("mine")
    with pytest.raises(runs.UserError, match=message) as refusal:
        export(run, overwrite=True)
    assert "\n" not in str(refusal.value)
    assert [path.read_text() for path in Path().glob("*policy.pt2*")] == ["mine"]


def test_an_online_copy_that_differs_only_far_from_its_episodes_is_refused():
    clipped = (PPO_NORMALIZE, "self.obs_stats.apply_to(obs.clip(-9, 9)) if")
    run = copy_of(PPO, clipped, steps=64, normalize_clip=1e6)
    with pytest.raises(runs.UserError, match=r"differ from load_policy's.*`act_from\(obs\)`"):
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
    assert (
        "obs [batch, 3], hidden [1, batch, 3] -> actions [batch, 1], state [1, batch, 3]"
        in capsys.readouterr().out
    )
    program = torch.export.load("policy.pt2").module()
    policy = Saved(run).policy
    policy.reset()
    hidden = torch.zeros(1, 5, 3)
    for obs in torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0)):
        action, hidden = program(obs, hidden)
        np.testing.assert_allclose(action, policy(obs.numpy()), atol=1e-5)


def test_a_program_holds_the_actor_alone_and_takes_either_float():
    run = train("offline/iql.py", **BRIEF)
    export(run)
    program = torch.export.load("policy.pt2")
    actor = sum(
        weight.numel()
        for weight in script("offline/iql.py").load_policy(run).agent.actor.parameters()
    )
    assert sum(x.numel() for x in (program.state_dict | program.constants).values()) < actor + 20
    obs = torch.ones(1, 3)
    assert torch.equal(program.module()(obs), program.module()(obs.double()))


def test_set_reaches_the_program_and_a_released_run(released):
    (run,) = released.glob("her_ddpg/*/*")
    export(run, set=("clip_normalized=1e-9",))  # which leaves the actor nothing to see
    actions = torch.export.load("policy.pt2").module()(torch.eye(4, 10), torch.eye(4, 3))
    assert actions.std(0).max() < 1e-6
