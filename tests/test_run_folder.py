"""The run folder, whose code is the same in every script: identity, locks, signals, failures and logging."""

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

from _scripts.shipped import ROOT, load_script
from check import Checker, differences, outcome
from helpers import TC_IQL, edited, finish, flags, launch, metrics, python, read_json, script, snapshot

RUN = Path("run")


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    return Checker(ROOT / TC_IQL, tmp_path_factory.mktemp("runs"), env="toy_tasks:Steer-v0")


@pytest.fixture
def run(checker):
    """Runs the command line, and gives its exit code and output."""

    def run(prepare=None, path=checker.path, **settings):
        return finish(launch(path, checker.settings | dict(run_dir=RUN) | settings, prepare))

    return run


def at_step(step, action, module):
    advance = module.Run.advance

    def patched(run, *args):
        advance(run, *args)
        if run.step == step:
            action(run)

    module.Run.advance = patched


def send(number, *_):
    os.kill(os.getpid(), number)


def signal_at(step, number=signal.SIGTERM):
    return functools.partial(at_step, step, functools.partial(send, number))


def expect_error(result, *phrases):
    code, output = result
    error = output[output.index("error: ") :]
    assert code == 1 and "Traceback" not in output and len(error.splitlines()) <= 2, output
    assert all(phrase in error for phrase in phrases), error


def test_the_hash_covers_what_decides_the_result_and_nothing_else(checker, tmp_path):
    def folder(*replacements, sha256="a", **settings):
        module = load_script(edited(tmp_path, *replacements))
        return module.Run(module.Args(**settings), None, {}, {"sha256": sha256}).folder

    base = folder()
    assert base.parent == Path("runs/idea/pen-human-v1") and base.name.startswith("seed0-")
    assert base == folder(device="cuda", threads=4, log_every=7, eval_every=3, eval_episodes=2, track=True, dataset="x")
    assert base == folder(("# V: an upper", "\n        # V is an upper"), ('"""TC-IQL: ', '"""Mine: '))
    others = [folder(beta=1.0), folder(steps=5), folder(sha256="b"), folder(("0.5 * (F.mse", "0.4 * (F.mse"))]
    assert len({base, *others}) == 5
    assert folder(env="D4RL/pen/human-v2").parent.name == "D4RL_pen_human-v2"


def test_a_finished_run_says_so_and_is_left_alone(run):
    _, first = run()
    before = snapshot(RUN)
    code, second = run()
    assert code == 0 and "already finished" in second and second.splitlines()[-1] == first.splitlines()[-1]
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
    assert result["steps"] == 40 and result["resumed_with_changes"][0]["changes"][0] == "steps: 32 -> 40"
    assert (RUN / "script.py").read_bytes() == copy.read_bytes()
    for name in ("script.py", "config.json", "checkpoint.pt", "result.json"):
        assert (RUN / f"before-change-1.{name}").read_bytes() == before[name]


def test_a_rate_changed_on_resume_takes_effect(run):
    run(signal_at(20))
    before = torch.load(RUN / "checkpoint.pt")["agent"]
    assert run(value_lr=1e-30, resume=True)[0] == 0
    after = torch.load(RUN / "checkpoint.pt")["agent"]
    assert [torch.equal(before[name], after[name]) for name in ("value.0.weight", "critic.q1.0.weight")] == [
        True,
        False,
    ]


def test_a_runs_own_script_carries_it_on(run, checker):
    run(signal_at(20))
    assert run(path=RUN.resolve() / "script.py")[0] == 0
    assert differences(outcome(RUN), checker.baseline) == []
    assert read_json(RUN / "result.json")["script"] == "tc_iql_adroit"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_checkpoints_and_exits_with_75(run, checker, number):
    code, output = run(signal_at(20, number))
    assert code == 75 and "Traceback" not in output and torch.load(RUN / "checkpoint.pt")["step"] == 21
    assert run()[0] == 0 and differences(outcome(RUN), checker.baseline) == []


def signal_in(function, module):
    setattr(module, function, functools.partial(send, signal.SIGTERM))


@pytest.mark.parametrize("function", ["load_dataset", "evaluate"])
def test_a_signal_outside_training_stops_the_run_at_once(run, checker, function):
    assert run(functools.partial(signal_in, function))[0] == 75
    assert run()[0] == 0 and differences(outcome(RUN), checker.baseline) == []


def checkpoint_always_then_die(module):
    module.CHECKPOINT_SECONDS = 0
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


@pytest.mark.parametrize("name", ["script.py", "config.json", "metrics.jsonl", "events.out.tfevents.1"])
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
    expect_error(run(None, rebrac, layer_norm=False, resume=True), "does not fit this agent's critic_optimizer")


def poison(run):
    run.agent.value[0].weight.data[0, 0] = torch.nan


@pytest.mark.parametrize("step", [20, 32], ids=["seen in a loss", "seen in the weights"])
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(run, checker, step):
    expect_error(run(functools.partial(at_step, step, poison)), "NaN", "last good checkpoint")
    assert torch.load(RUN / "checkpoint.pt")["step"] == 16 and not (RUN / "result.json").exists()
    assert run()[0] == 0 and differences(outcome(RUN), checker.baseline) == []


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
    (RUN / "config.json").write_text((RUN / "config.json").read_text().replace('"format": 1', '"format": 2'))
    expect_error(run(), "newer format")


def limit_file_size(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


def test_a_failed_write_loses_nothing(run, checker):
    expect_error(run(functools.partial(at_step, 20, limit_file_size)), "cannot write run/checkpoint.pt")
    assert torch.load(RUN / "checkpoint.pt")["step"] == 16 and not list(RUN.glob("*.part"))
    assert run()[0] == 0 and differences(outcome(RUN), checker.baseline) == []


def fill_disk(run):
    subprocess.run(["dd", "if=/dev/zero", "of=run/filler", "bs=4k", "count=1000"], capture_output=True)


@pytest.fixture
def small_disk():
    RUN.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", RUN], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield
    subprocess.run(["umount", RUN], check=True)


@pytest.mark.usefixtures("small_disk")
@pytest.mark.parametrize("step", [17, 32])
def test_a_full_disk_loses_nothing(run, checker, step):
    expect_error(run(functools.partial(at_step, step, fill_disk)), "No space left")
    fill_disk(None)
    expect_error(run(), "No space left")
    (RUN / "filler").unlink()
    code, output = run()
    assert code == 0 and "resuming at step 16" in output and differences(outcome(RUN), checker.baseline) == []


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
        *[(dict(device="cuda"), "--device cuda is not available")] * (not torch.cuda.is_available()),
        (dict(run_dir="/dev/null/run"), "cannot write to /dev/null/run"),
        (dict(env="pen-humn-v1"), "pen-human-v1"),
        (dict(dataset="gone.hdf5"), "gone.hdf5 does not exist"),
    ],
)
def test_a_mistake_gets_a_short_message_before_training(run, settings, message):
    expect_error(run(**settings), message)
    assert not RUN.exists()


def test_the_ends_of_a_closed_range_are_allowed():
    args = script().Args(discount=1.0, dropout=0.0, max_weight=float("inf"), batch_size=1, device="cpu")
    assert script().set_up(args).type == "cpu"


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(run, checker):
    _, output = run()
    assert "\r" not in output and "step 32 of 32" in output
    assert [line.split(":")[0] for line in output.splitlines()[:3]] == ["device", "dataset", "folder"]
    on_a_terminal = "import pty, sys; pty.spawn(['sh', '-c', 'stty cols 80 rows 9; exec \"$@\"', 'sh', *sys.argv[1:]])"
    words = [sys.executable, checker.path, *flags(checker.settings)]
    environment = os.environ | dict(PYTHONPATH=str(ROOT / "tests"))
    output = python("-c", on_a_terminal, *words, env=environment, stdin=subprocess.DEVNULL).stdout
    assert "32/32" in output and "step 32 of 32" not in output


def wandb_history(folder):
    """The run id, and the logged steps, in each of the client's offline files."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, records = path.read_bytes(), 7, []  # LevelDB's log format, all within its first block
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            records.append(Record.FromString(content[at + 7 : at + 7 + size]))
            at += 7 + size
        rows = [record.history for record in records if record.HasField("history")]
        rows = [{item.key or item.nested_key[0]: item.value_json for item in row.item} for row in rows]
        axes = [record.metric.step_metric for record in records if record.HasField("metric")]
        assert "step" in axes
        steps = [int(row["step"]) for row in rows if "train/q" in row]
        yield next(record.run.run_id for record in records if record.HasField("run")), steps


def test_wandb_carries_on_the_same_run_and_changes_nothing(run, checker):
    assert run(signal_at(20), track=True, log_every=8)[0] == 75
    time.sleep(1)  # the client names its folders by the second
    code, output = run(track=True, log_every=8)
    assert code == 0 and "without Weights" not in output
    run_id = read_json(RUN / "config.json")["id"]
    assert list(wandb_history(RUN)) == [(run_id, [8, 16]), (run_id, [24, 32])]
    assert differences(outcome(RUN), checker.baseline) == ["metrics.jsonl"]


def break_wandb(run):
    run.logger.wandb.finish()  # the real client raises at any later log


@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_wandb_failure_never_stops_training(run, checker, monkeypatch, when):
    if when == "at the start":
        monkeypatch.setenv("WANDB_PROJECT", "not/a:valid#name")
    code, output = run(functools.partial(at_step, 5, break_wandb) if when == "later" else None, track=True)
    assert code == 0 and output.count("going on without Weights & Biases") == 1
    assert differences(outcome(RUN), checker.baseline) == []
