"""--compile, --precision, parallel evaluation and the choice of device."""

import functools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from _scripts.shipped import ROOT, load_script
from check import Checker, differences, outcome
from helpers import OFFLINE, TC_IQL, edited, finish, launch, read_json, script

TASK = "toy_tasks:Steer-v0"
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def die_at(step, module):
    advance = module.Run.advance

    def advance_and_die(run, *args):
        advance(run, *args)
        if run.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    module.Run.advance = advance_and_die


@needs_compiler
def test_a_copy_with_an_idea_compiles_resumes_exactly_and_opens_eagerly(tmp_path):
    source = (ROOT / "offline/bc.py").read_text()
    line = next(line for line in source.splitlines(keepends=True) if "= descend(" in line)
    idea = line, "        actor_loss = actor_loss + torch.rand(()) * next(self.parameters()).square().mean()\n" + line
    checker = Checker(edited(tmp_path, idea, name="offline/bc.py"), tmp_path, env=TASK, compile=True)
    settings = checker.settings | dict(run_dir="run")
    assert finish(launch(checker.path, settings, functools.partial(die_at, 24)))[0] == -signal.SIGKILL
    shutil.copytree("run", tmp_path / "eager")
    code, output = finish(launch(checker.path, settings))
    assert code == 0 and "compiling" in output and "eagerly" not in output and "resuming at step 16" in output
    assert differences(outcome(Path("run")), checker.baseline) == []
    checker.train("eager", compile=False)
    assert "resuming at step 16" in checker.output.getvalue() and "compiling" not in checker.output.getvalue()


def test_without_a_cpp_compiler_the_run_goes_on_eagerly(tmp_path):
    checker = Checker(ROOT / "offline/bc.py", tmp_path, env=TASK)
    code, output = finish(launch(checker.path, checker.settings | dict(run_dir="run", compile=True), no_compiler))
    assert code == 0 and "Traceback" not in output
    (note,) = [line for line in output.splitlines() if "eagerly" in line]
    assert "C++ compiler" in note and differences(outcome(Path("run")), checker.baseline) == []


def no_compiler(module):
    import torch._inductor.config

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("cache")
    torch._inductor.config.cpp.cxx = (None, "no-such-compiler")


@pytest.mark.parametrize("options", [{}, dict(weight_decay=0.1), dict(weight_decay=0.1, decoupled_weight_decay=True)])
def test_adam_written_out_is_pytorchs(options):
    torch.manual_seed(0)
    ours, theirs = (torch.linspace(-1, 1, 9).requires_grad_() for _ in range(2))
    options |= dict(betas=(0.8, 0.95), eps=1e-3)
    optimizer, reference = script().adam([ours], 0.1, **options), torch.optim.Adam([theirs], 0.1, **options)
    for grad in torch.randn(6, 9):
        script().adam_step(ours, grad, optimizer.state[ours], optimizer.param_groups[0])
        theirs.grad = grad
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_a_long_run_is_compiled_unless_the_flag_says_otherwise():
    def compiled(updates, **settings):
        return script().accelerate(dict, torch.nn.Linear(1, 1), script().Args(**settings), updates).compiled is not None

    assert [compiled(10**6), compiled(5000), compiled(10**6, compile=False), compiled(9, compile=True)] == [1, 0, 0, 1]


@pytest.mark.parametrize("name", OFFLINE)
def test_bfloat16_is_for_hidden_layers_only(name, tmp_path):
    dtypes = set()

    def spy(module):
        descend = module.descend
        module.descend = lambda optimizer, loss, *rest: (dtypes.add(loss.dtype), descend(optimizer, loss, *rest))[1]
        layer = module.LastLinear.forward
        module.LastLinear.forward = lambda self, x: (y := layer(self, x), dtypes.add(y.dtype))[0]

    checker = Checker(ROOT / name, tmp_path, env=TASK, steps=8, eval_every=0)
    run = checker.train("run", spy, precision="bfloat16")
    assert dtypes == {torch.float32} and read_json(run / "result.json")["args"]["precision"] == "bfloat16"
    assert any("weight" in key for key in differences(outcome(run), checker.baseline))


def test_a_last_layer_keeps_what_bfloat16_would_round_away():
    layer = script().LastLinear(1, 1).requires_grad_(False)
    layer.weight.fill_(500.25), layer.bias.zero_()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(1, 1, dtype=torch.bfloat16)) == 500.25


def test_a_real_task_gives_the_same_returns_in_parallel(tmp_path):
    run = Checker(ROOT / TC_IQL, tmp_path, env="hopper", steps=2).train("run", final_eval_episodes=7, eval_workers=3)
    args = script().Args(env="hopper", eval_workers=1)
    assert script().evaluate(script().load_policy(run), args, 7)["returns"] == read_json(run / "result.json")["returns"]


class Forkable:
    on_cpu = True


def test_episodes_are_played_in_other_processes_and_here_if_one_dies():
    parent = os.getpid()

    def play(seeds):
        if 2 in seeds and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return [(seed, os.getpid() == parent) for seed in seeds]

    played = script().in_parallel(play, list(range(6)), Forkable(), script().Args(eval_workers=3))
    assert played == [(0, False), (1, False), (2, True), (3, True), (4, False), (5, False)]


def test_a_driver_that_is_too_old_is_named(monkeypatch, capsys):
    Path("nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert script().set_up(script().Args()).type == "cpu"
    assert "cannot use this machine's GPU. Update the driver, or install" in capsys.readouterr().out
    with pytest.raises(script().UserError, match="--device cuda is not available"):
        script().set_up(script().Args(device="cuda"))


@pytest.mark.parametrize(("device", "prefer_gpu"), [("cpu", True), ("auto", False)])
def test_a_cpu_run_hides_the_gpu_without_asking_cuda_anything(monkeypatch, device, prefer_gpu):
    module = load_script(ROOT / TC_IQL)
    module.__name__ = "__main__"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for name in ("is_available", "device_count"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("CUDA was asked"))
    module.set_up(module.Args(device=device), prefer_gpu)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
