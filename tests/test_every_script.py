"""What holds for every script that tools/_scripts/shipped.toml lists."""

import contextlib

import pytest
import torch

from helpers import SCRIPTS, differences, outcome, read_json, script, train
from onefile_rl import runs


@pytest.fixture(scope="module", params=SCRIPTS)
def plain(request, tmp_path_factory):
    """A script's name, and the folder of a short run of it."""
    with contextlib.chdir(tmp_path_factory.mktemp("plain")):
        return request.param, train(request.param).absolute()


def test_stopped_resumed_and_replayed_from_a_graph_it_ends_the_same(plain, monkeypatch, capsys):
    name, folder = plain
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    turns = 20 if read_json(folder / "result.json")["steps"] == 32 else 3
    assert not (train(name, stop_after=turns) / "result.json").exists()
    assert differences(outcome(train(name)), outcome(folder)) == []
    output = capsys.readouterr().out
    assert "resuming at step" in output and "eagerly" not in output and "warning" not in output


def test_its_policy_loads_and_repeats_the_final_evaluation(plain):
    name, folder = plain
    module = script(name)
    args, _ = runs.load_settings(folder, module.Args)
    with contextlib.chdir(folder.parent):
        played = module.evaluate(module.load_policy(folder), args, 1)
    assert played["returns"] == read_json(folder / "result.json")["returns"]


def test_bfloat16_changes_the_weights_but_no_loss_is_rounded(plain, monkeypatch):
    name, folder = plain
    dtypes = set()
    grad = torch.autograd.grad

    def noting_the_loss(loss, *args, **options):
        dtypes.add(loss.dtype)
        return grad(loss, *args, **options)

    monkeypatch.setattr(torch.autograd, "grad", noting_the_loss)
    rounded = outcome(train(name, precision="bfloat16", eval_every=0))
    assert dtypes == {torch.float32}
    assert any("weight" in key for key in differences(rounded, outcome(folder)))


@pytest.mark.cuda
def test_a_run_moves_from_a_gpu_to_the_cpu_and_back():
    train("offline/bc.py", device="cuda", stop_after=3)
    train("offline/bc.py", device="cpu", stop_after=10)
    folder = train("offline/bc.py", device="cuda")
    assert read_json(folder / "result.json")["resumed_with_changes"] == []


@pytest.mark.cuda
def test_a_real_graph_equals_eager_updates(plain, capsys):
    name, _ = plain
    graphed = outcome(train(name, "graphed", device="cuda"))
    assert "eagerly" not in capsys.readouterr().out
    for key, value in outcome(train(name, "eager", device="cuda", cuda_graph=False)).items():
        if torch.is_tensor(value):
            torch.testing.assert_close(graphed[key], value, atol=1e-4, rtol=1e-3, msg=key)
