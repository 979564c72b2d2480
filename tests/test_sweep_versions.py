"""A sweep whose script changes while runs are unfinished."""

import json
from pathlib import Path

import pytest

from _scripts.shipped import ROOT
from _sweep import manifest
from helpers import edited, read_json
from sweeping import PEN, benchmark, events, folders, planned

WORDS = ["--scripts", "idea.py", "--no-check", "--envs", "a", "--seeds", 0, 1]
FLAGS = ["--", "--failing-seed", 1]
TEXT = (ROOT / "tests/counting_script.py").read_text()
CHANGED = TEXT.replace("    note: str", "    extra: int = 4\n    note: str")  # with a setting that the runs lack


@pytest.fixture
def stopped():
    """The folder of seed 1, which has a checkpoint. Seed 0 has finished."""
    Path("idea.py").write_text(TEXT)
    benchmark(*WORDS, *FLAGS, code=1)
    return folders()[1].absolute()


def test_an_older_versions_run_is_named_and_adopted(stopped):
    Path("idea.py").write_text(CHANGED)
    before = Path("sweep/manifest.json").read_bytes()
    assert f"note: {stopped} holds this run unfinished" in benchmark(*WORDS, "--dry-run", *FLAGS)
    for other in (["--beta", 2], ["--extra", 5]):
        assert "note:" not in benchmark(*WORDS, "--dry-run", "--resume", *FLAGS, *other)
    assert f"--resume --run-dir={stopped}" in benchmark(*WORDS, "--dry-run", "--resume", *FLAGS)
    assert Path("sweep/manifest.json").read_bytes() == before

    benchmark(*WORDS, "--resume", *FLAGS, code=1)
    Path("repaired").touch()
    assert "note:" not in benchmark(*WORDS, *FLAGS)  # it stays adopted
    last = events("end")[-1]
    assert (last["run_dir"], last["resume"], last["extra"]) == (str(stopped), True, 4)

    benchmark("--seeds", 0, 1)  # the old version's seed 1 is no longer to be run
    assert "3 runs: 3 finished" in benchmark("status") and len(events("end")) == 3
    content = read_json("sweep/manifest.json")
    assert content["format"] == 1 and ["adopted" in run for run in content["runs"]] == [False, True, False]


def test_a_fresh_start_gives_way_to_a_run_that_has_got_further(stopped):
    (stopped / "metrics.jsonl").write_text(json.dumps({"step": 900}) + "\n")
    Path("idea.py").write_text(CHANGED)
    words = [*WORDS[:-2], 1]
    assert "--resume would carry it on" in benchmark(*words, *FLAGS, code=1)
    fresh = folders()[-1]
    Path("repaired").touch()
    benchmark(*words, "--resume", *FLAGS)
    assert events("end")[-1]["run_dir"] == str(stopped) and len(folders()) == 2
    assert not fresh.exists() and list(Path("sweep/.forgotten").rglob(f"{fresh.name}/checkpoint.pt"))


def test_a_run_in_progress_is_not_adopted(stopped, monkeypatch):
    Path("idea.py").write_text(CHANGED)
    monkeypatch.setattr(manifest, "state", lambda folder, queue: manifest.State("pending", queued=True))
    assert f"{stopped} is running or queued" in benchmark(*WORDS, "--resume", *FLAGS, code=1)
    assert len(folders()) == 2


def test_unfinished_runs_get_a_mended_script(stopped):
    Path("idea.py").write_text(TEXT + "# mended\n")
    output = benchmark(*WORDS, *FLAGS, code=1)
    (frozen,) = Path("sweep/scripts").glob("*/idea.py")
    assert frozen.read_text().endswith("# mended\n") and "new version" not in output
    assert [event["run_dir"] for event in events("start")[2:]] == [str(stopped)]


def test_only_what_decides_the_result_makes_a_version():
    def name(*replacements):
        return planned("--scripts", edited(Path(), *replacements), "--envs", PEN, "--dry-run")[0].name

    message = ("    asked = args\n", "    asked = args  # as given\n    say('training')\n")
    run_folder = ("CHECKPOINT_SECONDS = ", "CHECKPOINT_SECONDS = 2 * ")
    assert name() == name(message, run_folder) != name(("critic_loss = 0.5", "critic_loss = 0.4"))
