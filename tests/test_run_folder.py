"""The run folder: locks, signals, changes, failures and logs."""

import concurrent.futures
import contextlib
import functools
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import (
    ROOT,
    TC_IQL,
    differences,
    edited,
    finish,
    flags,
    launch,
    metrics,
    outcome,
    python,
    read_json,
    script,
    small,
    snapshot,
    train,
)
from onefile_rl import data, runs

RUN = Path("run")
TASK = "toy_tasks:Steer-v0"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("baseline")):
        return outcome(train(env=TASK))


@pytest.fixture
def run():
    """Runs the command line, and gives its exit code and output."""
    usual = small(script(), env=TASK, run_dir=RUN)

    def run(prepare=None, path=ROOT / TC_IQL, **settings):
        return finish(launch(path, usual | settings, prepare))

    return run


def at_step(step, action, module):
    advance = runs.Run.advance

    def patched(run, *args):
        advance(run, *args)
        if run.step == step:
            action(run)

    runs.Run.advance = patched


def send(number, *_, **__):
    os.kill(os.getpid(), number)


def signal_at(step, number=signal.SIGTERM):
    return functools.partial(at_step, step, functools.partial(send, number))


def expect_error(result, *phrases):
    code, output = result
    error = output[output.index("error: ") :]
    assert code == 1 and "Traceback" not in output and len(error.splitlines()) <= 2, output
    assert all(phrase in error for phrase in phrases), error


def test_a_finished_run_says_so_and_is_left_alone(run):
    _, first = run()
    before = snapshot(RUN)
    code, second = run()
    assert (
        code == 0
        and "already finished" in second
        and second.splitlines()[-1] == first.splitlines()[-1]
    )
    assert snapshot(RUN) == before


def test_changes_are_refused_by_name_unless_resume_is_given(run, tmp_path):
    run()
    before, copy = snapshot(RUN), edited(tmp_path, ("0.5 * (F.mse", "0.4 * (F.mse"))
    expect_error(run(beta=1), "beta: 3.0 -> 1.0", "--resume")
    expect_error(run(path=copy), "code: ")
    expect_error(run(hidden_dim=8, resume=True), "does not fit")
    expect_error(run(steps=8, resume=True), "already at step 32")
    assert snapshot(RUN) == before

    code, output = run(path=copy, steps=40, resume=True)
    assert code == 0 and "resuming at step 32" in output
    result = read_json(RUN / "result.json")
    assert (
        result["steps"] == 40
        and result["resumed_with_changes"][0]["changes"][0] == "steps: 32 -> 40"
    )
    assert (RUN / "script.py").read_bytes() == copy.read_bytes()
    for name in ("script.py", "config.json", "checkpoint.pt", "result.json"):
        assert (RUN / f"before-change-1.{name}").read_bytes() == before[name]


def test_a_rate_changed_on_resume_takes_effect(run):
    run(signal_at(20))
    before = torch.load(RUN / "checkpoint.pt")["agent"]
    assert run(value_lr=1e-30, resume=True)[0] == 0
    after = torch.load(RUN / "checkpoint.pt")["agent"]
    assert [
        torch.equal(before[name], after[name]) for name in ("value.0.weight", "critic.q1.0.weight")
    ] == [
        True,
        False,
    ]


def test_a_runs_own_script_carries_it_on(run, baseline):
    run(signal_at(20))
    assert run(path=RUN.resolve() / "script.py")[0] == 0
    assert differences(outcome(RUN), baseline) == []
    assert read_json(RUN / "result.json")["script"] == "tc_iql_adroit"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_checkpoints_and_exits_with_75(run, baseline, number):
    code, output = run(signal_at(20, number))
    assert (
        code == 75 and "Traceback" not in output and torch.load(RUN / "checkpoint.pt")["step"] == 21
    )
    assert run()[0] == 0 and differences(outcome(RUN), baseline) == []


def signal_in(function, module):
    setattr(
        data if function == "load" else module, function, functools.partial(send, signal.SIGTERM)
    )


@pytest.mark.parametrize("function", ["load", "evaluate"])
def test_a_signal_outside_training_stops_the_run_at_once(run, baseline, function):
    assert run(functools.partial(signal_in, function))[0] == 75
    assert run()[0] == 0 and differences(outcome(RUN), baseline) == []


def checkpoint_always_then_die(module):
    runs.checkpoints.CHECKPOINT_SECONDS = 0
    signal_at(5, signal.SIGKILL)(module)


def test_checkpoints_are_also_written_by_the_clock(run):
    assert run(checkpoint_always_then_die)[0] == -signal.SIGKILL
    assert torch.load(RUN / "checkpoint.pt")["step"] == 5


def test_tensorboard_has_each_step_once_after_a_kill(run):
    run(signal_at(25, signal.SIGKILL))
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 26, "train/')
    run()
    events = EventAccumulator(str(RUN)).Reload()
    for tag in ("train/critic_loss", "eval/return_mean"):
        expected = [(row["step"], pytest.approx(row[tag])) for row in metrics(RUN) if tag in row]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
    assert [event.step for event in events.Scalars("train/q")] == list(range(1, 33))


def test_two_processes_never_share_a_folder(run):
    RUN.mkdir()
    with filelock.FileLock(RUN / ".lock"):
        expect_error(run(), "another process")
    assert snapshot(RUN) == {}


@pytest.mark.parametrize(
    "name", ["script.py", "config.json", "metrics.jsonl", "events.out.tfevents.1"]
)
def test_somebody_elses_files_are_not_overwritten(run, name):
    RUN.mkdir()
    (RUN / name).write_text("{}")
    expect_error(run(), "config.json")
    assert snapshot(RUN) == {name: b"{}"}


def test_metrics_cut_by_a_crash_do_not_block_resuming(run):
    run(signal_at(20))
    os.truncate(RUN / "metrics.jsonl", 1000)
    assert run()[0] == 0 and metrics(RUN)[-1]["step"] == 32


def test_an_optimiser_that_no_longer_fits_is_refused(run):
    rebrac = ROOT / "offline/rebrac.py"
    run(signal_at(20), rebrac)
    expect_error(
        run(None, rebrac, layer_norm=False, resume=True),
        "does not fit this agent's critic_optimizer",
    )


def poison(run):
    run.agent.value[0].weight.data[0, 0] = torch.nan


@pytest.mark.parametrize(
    ("step", "kept"), [(20, 12), (32, 28)], ids=["in a loss", "in the weights"]
)
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(run, baseline, step, kept):
    expect_error(run(functools.partial(at_step, step, poison)), "NaN", "last good checkpoint")
    assert torch.load(RUN / "checkpoint.pt")["step"] == kept and not (RUN / "result.json").exists()
    assert run()[0] == 0 and differences(outcome(RUN), baseline) == []


@pytest.mark.parametrize("damage", ["cut", "empty", "one bit"])
def test_a_damaged_checkpoint_is_named_and_nothing_is_touched(run, damage):
    run(signal_at(20))
    content = bytearray((RUN / "checkpoint.pt").read_bytes())
    weight = torch.load(RUN / "checkpoint.pt")["agent"]["value.0.weight"].numpy().tobytes()
    content[content.index(weight)] ^= damage == "one bit"
    (RUN / "checkpoint.pt").write_bytes(content[: {"cut": 5000, "empty": 0}.get(damage)])
    before = snapshot(RUN)
    expect_error(run(), "checkpoint.pt is damaged")
    assert snapshot(RUN) == before


def test_a_newer_format_is_refused(run):
    run(signal_at(20))
    (RUN / "config.json").write_text(
        (RUN / "config.json").read_text().replace('"format": 1', '"format": 2')
    )
    expect_error(run(), "newer format")


def limit_file_size(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


def test_a_failed_write_loses_nothing(run, baseline):
    expect_error(
        run(functools.partial(at_step, 20, limit_file_size)), "cannot write run/checkpoint.pt"
    )
    assert torch.load(RUN / "checkpoint.pt")["step"] == 12 and not list(RUN.glob("*.part"))
    assert run()[0] == 0 and differences(outcome(RUN), baseline) == []


def fill_disk(run):
    subprocess.run(
        ["dd", "if=/dev/zero", "of=run/filler", "bs=4k", "count=1000"], capture_output=True
    )


@pytest.fixture
def small_disk():
    RUN.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", RUN], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield
    subprocess.run(["umount", RUN], check=True)


@pytest.mark.usefixtures("small_disk")
def test_a_full_disk_loses_nothing(run, baseline):
    code, output = run(functools.partial(at_step, 17, fill_disk))
    assert code == 1 and "error: [Errno 28] No space left" in output
    fill_disk(None)
    expect_error(run(), "No space left")
    (RUN / "filler").unlink()
    code, output = run()
    assert (
        code == 0 and "resuming at step 12" in output and differences(outcome(RUN), baseline) == []
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(expectile=1), "--expectile must be in (0, 1), not 1.0"),
        (dict(discount=1.01), "--discount must be in [0, 1]"),
        (dict(actor_lr="nan"), "--actor-lr must be in (0, inf)"),
        (dict(batch_size=0), "--batch-size must be in [1, inf)"),
        (dict(seed=-1), "--seed must be"),
        (dict(log_std_min=3), "--log-std-min must not be above"),
        (dict(device="gpu"), "--device gpu is not available"),
        (dict(device="cuda:99"), "--device cuda:99 is not available"),
        *[(dict(device="cuda"), "--device cuda is not available")]
        * (not torch.cuda.is_available()),
        (dict(run_dir="/dev/null/run"), "cannot write to /dev/null/run"),
        (dict(hidden_dim=10**6), "lower --hidden-dim"),
        (dict(init="gone"), "--init gone is not a run folder"),
        (dict(init_parts=("actor",)), "--init-parts needs --init"),
        (dict(preset="mine"), "--preset must be auto or one of"),
        (dict(env="pen-humn-v1"), "pen-human-v1"),
        (dict(dataset="gone.hdf5"), "gone.hdf5 does not exist"),
    ],
)
def test_a_mistake_gets_a_short_message_before_training(run, settings, message):
    expect_error(run(**settings), message)
    assert not RUN.exists()


def test_the_ends_of_a_closed_range_are_allowed():
    args = script().Args(
        discount=1.0, dropout=0.0, max_weight=float("inf"), batch_size=1, device="cpu"
    )
    assert runs.set_up(args)[1].type == "cpu"


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(run):
    _, output = run()
    assert "\r" not in output and "step 32 of 32" in output
    assert [line.split(":")[0] for line in output.splitlines()[:3]] == [
        "device",
        "dataset",
        "folder",
    ]
    shell = 'stty cols 80 rows 9; exec "$@"'
    on_a_terminal = f"import pty, sys; pty.spawn(['sh', '-c', {shell!r}, 'sh', *sys.argv[1:]])"
    words = [sys.executable, ROOT / TC_IQL, *flags(small(script(), env=TASK))]
    environment = os.environ | dict(PYTHONPATH=str(ROOT / "tests"))
    output = python("-c", on_a_terminal, *words, env=environment, stdin=subprocess.DEVNULL).stdout
    assert "32/32" in output and "step 32 of 32" not in output


def wandb_history(folder):
    """The run id, and the logged steps, in each of the client's offline files."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, records = path.read_bytes(), 7, []  # LevelDB's log format, in one block
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            records.append(Record.FromString(content[at + 7 : at + 7 + size]))
            at += 7 + size
        rows = [record.history for record in records if record.HasField("history")]
        rows = [
            {item.key or item.nested_key[0]: item.value_json for item in row.item} for row in rows
        ]
        axes = [record.metric.step_metric for record in records if record.HasField("metric")]
        assert "step" in axes
        steps = [int(row["step"]) for row in rows if "train/q" in row]
        yield next(record.run.run_id for record in records if record.HasField("run")), steps


def test_wandb_carries_on_the_same_run_and_changes_nothing(run, baseline):
    assert run(signal_at(20), track=True, log_every=8)[0] == 75
    time.sleep(1)  # the client names its folders by the second
    code, output = run(track=True, log_every=8)
    assert code == 0 and "without Weights" not in output
    run_id = read_json(RUN / "config.json")["id"]
    assert list(wandb_history(RUN)) == [(run_id, [8, 16]), (run_id, [24, 32])]
    assert differences(outcome(RUN), baseline) == ["metrics.jsonl"]


def break_wandb(run):
    run.logger.wandb.finish()  # the real client raises at any later log


@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_wandb_failure_never_stops_training(run, baseline, monkeypatch, when):
    if when == "at the start":
        monkeypatch.setenv("WANDB_PROJECT", "not/a:valid#name")
    code, output = run(
        functools.partial(at_step, 5, break_wandb) if when == "later" else None, track=True
    )
    assert code == 0 and output.count("going on without Weights & Biases") == 1
    assert differences(outcome(RUN), baseline) == []


@pytest.mark.parametrize(
    "name", ["config.json", "script.py", "metrics.jsonl", "events.out.*", ".after-*"]
)
def test_a_run_with_a_file_cut_short_carries_on_or_names_it(name, baseline):
    train(env=TASK, stop_after=20)
    (path,) = RUN.glob(name)
    os.truncate(path, path.stat().st_size // 2)
    before = snapshot(RUN)
    if name == "config.json":
        with pytest.raises(runs.UserError, match=name):
            train(env=TASK)
        assert snapshot(RUN) == before
    else:
        assert differences(outcome(train(env=TASK)), baseline) == [name] * (name == "metrics.jsonl")


def test_a_lost_result_is_evaluated_again(baseline):
    (train(env=TASK) / "result.json").unlink()
    assert differences(outcome(train(env=TASK)), baseline) == []


def test_another_final_evaluation_is_played_and_the_earlier_one_kept():
    train(env=TASK)
    train(env=TASK, final_eval_episodes=3)
    earlier, later = read_json(RUN / "result-1.json"), read_json(RUN / "result.json")
    assert len(later["returns"]) == 3 and later["returns"][:1] == earlier["returns"]


def test_an_infinite_weight_is_refused_and_an_infinite_bound_is_not():
    agent = torch.nn.Linear(2, 2)
    agent.best = torch.tensor(-torch.inf)
    runs.state.State(agent).save(RUN, {"step": 1})
    agent.bias.data[0] = torch.inf
    with pytest.raises(runs.UserError, match="bias is NaN or infinite at step 2"):
        runs.state.State(agent).save(RUN, {"step": 2})
    assert torch.load("run/checkpoint.pt")["step"] == 1


def test_train_works_again_in_one_process_and_in_a_thread(baseline, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    handler = signal.getsignal(signal.SIGINT)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        threaded = pool.submit(train, run_dir="thread", env=TASK).result()
    for folder in (threaded, train(env=TASK)):
        assert differences(outcome(folder), baseline) == []
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0" and signal.getsignal(signal.SIGINT) is handler


def test_a_card_that_pytorch_cannot_use_gets_the_advice_for_old_ones(monkeypatch, capsys):
    Path("nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(runs.UserError, match="--device cuda is not available"):
        runs.set_up(script().Args(device="cuda"))
    assert "V100 or P100" in capsys.readouterr().out
