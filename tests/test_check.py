"""tools/check.py on users' copies, sound and broken, and what a run does when its update cannot be graphed."""

import re

import pytest
import torch

import check
from _check import graph_replay
from _scripts.shipped import ROOT
from check import Checker, differences, outcome
from helpers import edited, metrics, python

INIT, UPDATE = "        self.updates = nn.Buffer(torch.tensor(0))\n", "        self.updates.add_(1)\n"
TARGET = "y = r + args.discount * (1 - d) * v2"
FLAGS = ["--env", "Pendulum-v1"]


def added(folder, init, update, *more):
    lines = ["".join(f"        {line}\n" for line in block) for block in (init, update)]
    return edited(folder, (INIT, INIT + lines[0]), (UPDATE, UPDATE + lines[1]), *more)


def failures(path, capsys):
    passed = check.check(path, FLAGS, trace=False)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("FAIL", "slow"))]
    assert passed == (not any(line.startswith("FAIL") for line in lines))
    return "\n".join(lines)


def test_an_added_network_and_optimiser_resume_exactly(tmp_path, capsys):
    init = [
        "self.model = mlp(obs_dim, [8], obs_dim)",
        "self.log_alpha = torch.zeros((), requires_grad=True)",  # neither a Parameter nor a buffer
        "self.more = {'optimizers': [adam([*self.model.parameters(), self.log_alpha], 1e-2)]}",
    ]
    update = ["model_loss = F.mse_loss(self.model(s), s2) + (self.log_alpha - 1) ** 2"]
    update += ["descend(self.more['optimizers'][0], model_loss)", "terms |= {'model': model_loss, 'three': 3}"]
    path = added(tmp_path, init, update, (TARGET, f"{TARGET} + (self.model(s).sum(-1) * self.log_alpha).detach()"))
    assert failures(path, capsys) == ""
    folder = Checker(path, tmp_path, env="Pendulum-v1").train("run")
    assert metrics(folder)[0]["train/three"] == 3 and metrics(folder)[0]["train/model"] > 0
    assert len(torch.load(folder / "checkpoint.pt")["optimizers"]) == 4


def test_evaluation_leaves_a_network_in_the_mode_that_its_author_chose(tmp_path):
    checker = Checker(added(tmp_path, ["self.frozen = nn.Dropout().eval()"], []), tmp_path, env="Pendulum-v1")
    checker.reaches_real_updates()
    assert checker.run.agent.actor.training and not checker.run.agent.frozen.training


def test_a_python_counter_passes_and_is_named_as_slow_on_the_command_line(tmp_path):
    path = added(tmp_path, ["self.count = 0"], ["self.count += 1"], (TARGET, f"{TARGET} + self.count"))
    process = python(ROOT / "tools/check.py", path)
    assert process.returncode == 0 and "ok    resuming" in process.stdout
    assert "slow  graph replay equals eager: `count` changes in Python" in process.stdout
    assert "slow  compiles whole: the update cannot be compiled" in process.stdout


def before_gap(line):
    return "def gap(", f"{line}\ndef gap("


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        ([(TARGET, f"{TARGET} + np.random.default_rng().random()")], "FAIL  one seed gives one result"),
        ([(TARGET, f"{TARGET} + r.mean().item()")], "slow .* reads a tensor on the host"),
        ([(TARGET, f"{TARGET} + r[d == 0].mean()")], "slow .* reads a tensor on the host"),
        (
            [(TARGET, f"{TARGET} + next(TICK)"), before_gap("TICK = iter(range(99))")],
            "FAIL  resuming.*\nFAIL .* freezes",
        ),
        (
            [("    if not compiling:\n        optimizer.step()\n", ""), ("polyak(self.critic_target", "(self")],
            "no optimiser",
        ),
        ([(TARGET, "y = undefined")], "FAIL  it does not train"),
        (
            [
                (INIT, f"{INIT}        m = data.obs.mean()\n        self.f = lambda x: x - m\n"),
                ("r(obs)", "r(self.f(obs))"),
            ],
            "FAIL  reloaded",
        ),
    ],
)
def test_faults_are_caught(tmp_path, capsys, replacements, expected):
    assert re.search(expected, failures(edited(tmp_path, *replacements), capsys))


UNGRAPHABLE = [
    ([], ["terms['read'] = q.mean().item()"], "capture failed"),
    (["self.count = 0"], ["self.count += 1"], "`count`"),
    ([], ["self.value_optimizer.param_groups[0]['lr'] *= 0.9"], "`value_optimizer.lr0`"),
]


@pytest.mark.parametrize(("init", "update", "cause"), UNGRAPHABLE)
def test_a_run_that_cannot_be_graphed_says_so_and_goes_on_intact(tmp_path, init, update, cause):
    checker = Checker(added(tmp_path, init, update), tmp_path, env="Pendulum-v1")
    with pytest.raises(check.Slow, match=cause):
        checker.graph_replay_equals_eager()
    assert differences(outcome(tmp_path / "replayed"), checker.baseline) == []


@pytest.mark.cuda
@pytest.mark.parametrize(("init", "update", "cause"), UNGRAPHABLE)
def test_a_real_capture_that_fails_leaves_the_run_intact(tmp_path, init, update, cause):
    checker = Checker(added(tmp_path, init, update), tmp_path, env="Pendulum-v1", device="cuda")
    fallback = outcome(checker.train("fallback"))
    assert cause in checker.output.getvalue()
    assert differences(fallback, outcome(checker.train("eager", cuda_graph=False))) == []


def test_the_stand_in_runs_nothing_at_capture_and_no_python_at_replay():
    total, calls = torch.zeros(()), []

    def update():
        calls.append(1)
        return {"total": total.add_(len(calls)) * 2}

    run, outputs = graph_replay.capture(update)
    assert total == 0
    for _ in range(10):
        run()
    assert (total, outputs["total"], len(calls)) == (10, 20, 1)
