"""Compiling, graphs, precision and parallel evaluation all compute what a plain run does."""

import copy
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import (
    ROOT,
    differences,
    edited,
    finish,
    flags,
    launch,
    outcome,
    python,
    read_json,
    script,
    small,
    train,
)
from onefile_rl import runs, speed
from onefile_rl.speed import compiler, graphs, products
from onefile_rl.speed.graphs import Trial
from onefile_rl.speed.optimizers import adam_step

TASK = "toy_tasks:Steer-v0"
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@needs_compiler
def test_a_compiled_run_resumes_exactly_and_carries_on_eagerly(capsys):
    settings = dict(name="offline/bc.py", env=TASK, compile=True)
    whole = outcome(train(run_dir="whole", **settings))
    shutil.copytree(train(stop_after=20, **settings), "eager")
    assert differences(outcome(train(**settings)), whole) == []
    output = capsys.readouterr().out
    assert output.count("compiling") == 3 and "eagerly" not in output
    train(run_dir="eager", **settings | dict(compile=False))
    assert "resuming at step 20" in capsys.readouterr().out


def no_compiler(module):
    import torch._inductor.config

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("cache")
    torch._inductor.config.cpp.cxx = (None, "no-such-compiler")


def test_without_a_cpp_compiler_the_run_goes_on_eagerly():
    plain = outcome(train("offline/bc.py", "plain", env=TASK))
    settings = small(script("offline/bc.py"), env=TASK, run_dir="run", compile=True)
    code, output = finish(launch(ROOT / "offline/bc.py", settings, no_compiler))
    assert code == 0 and "Traceback" not in output
    (note,) = [line for line in output.splitlines() if "eagerly" in line]
    assert "C++ compiler" in note and differences(outcome(Path("run")), plain) == []


TOP = "Metrics = dict[str, Tensor]\n"
BUFFER = "        self.transitions = Batch(*columns)\n"
SAMPLE = "        obs = self.transitions.obs\n"
REWARD = "target = batch.reward + "
LOOP = "            if run.evaluation_due():\n"
LOCALS = "    def sample_and_update() -> Metrics:\n"
BATCH = "buffer.sample(args.batch_size)"
FROZEN = {
    "NumPy's generator": [
        (TOP, f"{TOP}import numpy as np\n"),
        (REWARD, f"{REWARD}np.random.rand() + "),
    ],
    "a generator of its own": [
        (TOP, f"{TOP}import numpy as np\n"),
        (BUFFER, f"{BUFFER}        self.rng = np.random.default_rng(0)\n"),
        (SAMPLE, "        obs = self.transitions.obs[: self.rng.integers(9, 99)]\n"),
    ],
    "a counter on the buffer that matters late": [
        (BUFFER, f"{BUFFER}        self.draws = 0\n"),
        (
            SAMPLE,
            "        self.draws += 1\n"
            "        obs = self.transitions.obs[: 9 if self.draws > 20 else None]\n",
        ),
    ],
    "a size that the loop changes late": [
        (BUFFER, f"{BUFFER}        self.limit = 99\n"),
        (SAMPLE, "        obs = self.transitions.obs[: self.limit]\n"),
        (LOOP, f"            buffer.limit = 9 if run.step > 20 else 99\n{LOOP}"),
    ],
    "a global that the loop changes late": [
        (TOP, f"{TOP}BONUS = [0.0]\n"),
        (REWARD, f"{REWARD}BONUS[0] + "),
        (LOOP, f"            BONUS[0] = float(run.step > 20)\n{LOOP}"),
    ],
    "the run's step": [(BATCH, "buffer.sample(args.batch_size + (run.step > 20))")],
    "a rate that the loop changes late": [
        (
            LOOP,
            f"            agent.value_optimizer.param_groups[0]['lr'] = run.step // 20\n{LOOP}",
        )
    ],
    "a tensor's value": [(REWARD, f"{REWARD}next_value.mean().item() + ")],
}


@pytest.mark.parametrize("kind", FROZEN)
def test_a_graph_never_freezes_what_changes_in_python(kind, monkeypatch, capsys):
    path = edited(Path.cwd(), *FROZEN[kind])
    plain = outcome(train(path, "plain", env=TASK))
    capsys.readouterr()
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    assert differences(outcome(train(path, env=TASK)), plain) == []
    assert capsys.readouterr().out.count("eagerly") == 1


def test_a_recording_that_differs_from_the_update_is_never_replayed(monkeypatch):
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    agent = nn.Linear(1, 1).requires_grad_(False)
    agent.bias.zero_()

    def step():
        agent.bias.numpy()[:] += 1  # which a recording does not see
        return {}

    update = speed.accelerate(step, agent, script().Args(), updates=9)
    for _ in range(9):
        update()
    assert agent.bias == 9 and "does not compute" in update.obstacle


def counting(monkeypatch, **settings):
    """An agent after nine updates that each add 1, traced and graphed where that works."""
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    monkeypatch.setenv("ONEFILE_RL_TRACE", "1")
    agent = nn.Linear(1, 1).requires_grad_(False)
    agent.bias.zero_()
    update = speed.accelerate(
        lambda: {"count": agent.bias.add_(1)}, agent, script().Args(**settings), updates=9
    )
    for _ in range(9):
        update()
    assert agent.bias == 9
    return agent


def test_a_failed_capture_keeps_compiling_and_is_not_stored(monkeypatch, capsys):
    def capture(update, device):
        update()
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(graphs, "capture", capture)
    agent = counting(monkeypatch, compile=True)
    assert speed.updates.ran_compiled(agent) and agent._obstacles == {}
    assert capsys.readouterr().out.count("capture failed (no room), so updates run compiled") == 1


def test_private_names_that_have_moved_cost_only_speed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch._inductor.runtime.cache_dir_utils", None)
    monkeypatch.setitem(sys.modules, "onefile_rl.speed.cpu_graph", None)
    assert not speed.updates.ran_compiled(counting(monkeypatch, compile=True))
    output = capsys.readouterr().out
    assert "cannot be compiled" in output and "capture failed" in output


def test_each_kind_of_processor_has_its_own_cache(monkeypatch, tmp_path):
    def cache(instructions):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
        for _ in range(2):  # as in a script with two updates
            compiler.compile_whole(lambda: {}, "cpu")
        return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])

    assert cache("AVX2") == cache("AVX2") != cache("AVX512")
    assert cache("AVX2").parent == tmp_path


def test_a_count_that_the_update_does_not_read_keeps_it_on_the_fast_path(monkeypatch, capsys):
    edits = (
        (BUFFER, f"{BUFFER}        self.turns = 0\n"),
        (LOOP, f"            buffer.turns += 1\n{LOOP}"),
    )
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    train(edited(Path.cwd(), *edits), env=TASK)
    assert "eagerly" not in capsys.readouterr().out


def test_an_update_that_has_left_the_fast_path_stays_off_it_when_resumed(monkeypatch, capsys):
    monkeypatch.setenv("ONEFILE_RL_TRACE", "1")
    path = edited(Path.cwd(), (LOOP, f"            args.beta *= 0.99\n{LOOP}"))
    for stop_after in (9, None):
        train(path, env=TASK, compile=True, stop_after=stop_after)
    output = capsys.readouterr().out
    assert output.count("compiling") == 1 and output.count("beta` changes in Python") == 2


@pytest.mark.parametrize("shape", [(256, 256, 256), (256, 23, 256), (1, 256, 6), (3, 200, 130, 64)])
def test_the_chosen_library_keeps_all_of_float32_and_is_used_only_in_an_update(shape):
    torch.manual_seed(0)
    *batch, rows, depth, columns = shape
    a, b = torch.randn(*batch, depth, rows).mT, torch.randn(*batch, depth, columns)
    before = a @ b
    update = speed.accelerate(lambda: {"x": a @ b}, nn.Linear(128, 128), script().Args(), 0)
    torch.testing.assert_close(update()["x"], (a.double() @ b.double()).float(), atol=1e-4, rtol=0)
    assert torch.equal(a @ b, before)


@pytest.mark.parametrize(
    "facts",
    [
        "AVX512 GenuineIntel avx512_bf16",
        "AVX2 AuthenticAMD avx512_bf16",
        "AVX512 AuthenticAMD avx512_bf16 amx_bf16",
        "aarch64 SVE256 bf16",
    ],
)
def test_other_processors_keep_pytorchs_products(facts, monkeypatch):
    monkeypatch.setattr(products, "processor", lambda: facts)
    assert not products.onednn_leads.__wrapped__()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 3, 4), (2, 1, 4), (2, 3, 1), (2, 3, 4)])
def test_the_compilers_rewrites_compute_what_they_replace(rows, depth, columns):
    torch.manual_seed(0)
    a, b, bias = torch.randn(5, rows, depth), torch.randn(5, depth, columns), torch.randn(columns)
    inputs = {"mm": (a[0], b[0]), "bmm": (a, b), "addmm": (bias, a[0], b[0])}
    inputs |= {"baddbmm": (bias, a, b), "tanh": (torch.tensor([-1e9, -3, 0, 1e-9, 0.5, 1e9]),)}
    for operator, rewrite in compiler.REWRITES.items():
        given = inputs[operator.overloadpacket.__name__]
        if (found := rewrite(*given)) is not NotImplemented:
            torch.testing.assert_close(found, operator(*given), atol=1e-6, rtol=0)


def test_a_long_run_is_compiled_unless_the_flag_says_otherwise():
    def compiled(updates, **settings):
        update = speed.accelerate(dict, nn.Linear(1, 1), script().Args(**settings), updates)
        return update.compiled is not None

    assert compiled(10**6) and compiled(9, compile=True)
    assert not compiled(5000) and not compiled(10**6, compile=False)


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_written_out_is_pytorchs(decoupled):
    torch.manual_seed(0)
    ours, theirs = (torch.linspace(-1, 1, 9).requires_grad_() for _ in range(2))
    options = dict(betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1, decoupled_weight_decay=decoupled)
    optimizer = speed.adam([ours], 0.1, **options)
    reference = torch.optim.Adam([theirs], 0.1, **options)
    for grad in torch.randn(6, 9):
        adam_step(ours, grad, optimizer.state[ours], optimizer.param_groups[0])
        theirs.grad = grad
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_descend_equals_the_optimisers_own_step():
    torch.manual_seed(0)
    ours = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    theirs, x = copy.deepcopy(ours), torch.randn(5, 3)
    quick, plain = (torch.optim.AdamW(each.parameters(), 0.1) for each in (ours, theirs))
    for used in (1, 1, 2, 2, 1, 2):  # a layer that has no gradient sits the step out
        speed.descend(quick, sum(layer(x).square().sum() for layer in ours[:used]))
        plain.zero_grad()
        sum(layer(x).square().sum() for layer in theirs[:used]).backward()
        plain.step()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


def test_a_last_layer_keeps_what_bfloat16_would_round_away():
    layer = speed.LastLinear(1, 1).requires_grad_(False)
    layer.weight.fill_(500.25)
    layer.bias.zero_()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(1, 1, dtype=torch.bfloat16)) == 500.25


def test_several_threads_wait_without_spinning(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    settings = small(script("offline/bc.py"), threads=2, steps=2)
    process = python(ROOT / "offline/bc.py", *flags(settings))
    assert process.returncode == 0 and "GOMP_SPINCOUNT = '0'" in process.stderr


def test_a_real_task_gives_the_same_returns_in_parallel():
    run = train(env="hopper", steps=2, final_eval_episodes=7, eval_workers=3)
    args = script().Args(env="hopper", eval_workers=1)
    alone = script().evaluate(script().load_policy(run), args, 7)
    assert alone["returns"] == read_json(run / "result.json")["returns"]


def test_episodes_are_played_in_other_processes_and_here_if_one_dies():
    parent = os.getpid()

    def play(seeds):
        if 2 in seeds and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return [(seed, os.getpid() == parent) for seed in seeds]

    played = runs.in_parallel(play, list(range(6)), script().Args(eval_workers=3))
    assert played == [(0, False), (1, False), (2, True), (3, True), (4, False), (5, False)]


def test_a_large_buffer_that_only_playing_changes_is_not_copied_to_try_a_graph(monkeypatch):
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    monkeypatch.setattr("onefile_rl.speed.updates.LARGE", 1)
    copied = []
    monkeypatch.setattr(
        "onefile_rl.speed.updates.Trial", lambda tensors: copied.extend(tensors) or Trial(tensors)
    )
    agent, ring, total = torch.nn.Linear(1, 1), torch.zeros(9), torch.zeros(1)
    args = runs.Flags(compile=False)
    update = speed.accelerate(lambda: {"total": total.add_(ring.sum())}, agent, args, updates=0)
    for k in range(6):
        ring[k] = 1
        update()
    assert total == 21 and [x is total for x in copied] == [True] and update.graphs
