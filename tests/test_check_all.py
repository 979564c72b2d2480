"""tools/check.py --all, with a compiler that builds no C++."""

from pathlib import Path

import pytest
import torch

from _check import every_script, trial
from _scripts.shipped import ROOT, SCRIPTS

GOOD = dict(eager="ok", graphed=0.0, devices="ok", compiled=2e-6, compiled_to_eager=3e-6, eager_ms=1.234)


def tried(monkeypatch, compiler, name="offline/td3_bc.py"):
    monkeypatch.setattr(torch, "compile", lambda update, **_: compiler(update))
    monkeypatch.setattr(trial, "TIMING_SECONDS", 0)
    return trial.Trial(ROOT / name, "cpu", Path.cwd(), hidden_dim=8, steps=16).run()


def test_a_faithful_compiler_agrees(monkeypatch):
    found = tried(monkeypatch, lambda update: update)
    assert [every_script.cell(found[key]) for key in every_script.AGREEMENTS] == ["ok", "exact", "exact", "exact", "ok"]
    assert found["eager_ms"] > 0 and found["compiled_ms"] > 0 and found["graphed_ms"] is None


def test_a_compiler_that_draws_other_batches_disagrees(monkeypatch):
    def compiler(update):
        return lambda variant: (torch.rand(1000), update(variant))[1]

    found = tried(monkeypatch, compiler)
    assert [key for key in every_script.AGREEMENTS if every_script.fault_in(found[key])] == [
        "compiled",
        "compiled_to_eager",
    ]


def test_falling_back_to_eager_updates_is_no_agreement(monkeypatch):
    def no_compiler(variant):
        raise RuntimeError("there is no C++ compiler")

    found = tried(monkeypatch, lambda update: no_compiler)
    assert "there is no C++ compiler" in found["compiled"]["fault"] and "compiled_to_eager" not in found


@pytest.mark.parametrize(("gap", "code"), [(2e-6, 0), (0.4, 1)])
def test_the_table_has_every_script_and_a_disagreement_is_the_exit_code(monkeypatch, capsys, gap, code):
    def try_script(path, device):
        return GOOD | ({"compiled": gap} if path.name == "bc.py" else {})

    monkeypatch.setattr(every_script, "try_script", try_script)
    assert every_script.main(["--device", "cpu", "--jobs", "2"]) == code
    shown = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in shown.splitlines() if line.startswith("|")]
    assert [row[0] for row in rows[2:]] == SCRIPTS
    assert rows[2][1:] == ["ok", "exact", "2e-06", "3e-06", "ok", "1.23", "–", "–", "–"]
    assert ("FAIL  offline/bc.py, compiled: its weights are 0.4" in shown) == bool(code)


@pytest.mark.parametrize(("words", "message"), [(["--device", "cuda:99"], "not available"), (["iqll"], "mean iql")])
def test_a_mistake_gets_one_line(words, message):
    with pytest.raises(SystemExit, match=message):
        every_script.main(words)
