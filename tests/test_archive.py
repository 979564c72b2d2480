"""An archive is small, tells nothing of the machine, and gives the same report."""

from pathlib import Path

import pytest

from helpers import read_json
from onefile_rl.messages import UserError
from onefile_rl.tools.archive import archive
from reporting import make_run, written


@pytest.fixture(autouse=True)
def runs(isolated):
    for seed in range(3):
        for parent in ("short", "long"):
            flags = dict(dataset="/home/me/pen.hdf5", run_dir=f"/home/me/runs/{parent}{seed}")
            flags["init"] = str(Path(parent, f"seed{seed}").absolute())
            losses = [{"step": step, "train/loss": 1.0} for step in range(100)]
            folder = make_run(
                seed=seed,
                score=seed + len(parent),
                flags=flags,
                curve=[(50, 9 * seed)],
                rows=losses,
            )
            (folder / "checkpoint.pt").write_bytes(bytes(100_000))


@pytest.mark.parametrize("score", ["final", "best"])
def test_the_report_of_an_archive_has_the_same_figures(score):
    archive(Path("runs"), Path("kept"))
    whole = written("--score", score)["scores.csv"]
    assert "short" in whole and "long" in whole
    assert written("--score", score, root="kept")["scores.csv"] == whole.replace(
        str(Path.cwd()), ".."
    )


def test_it_keeps_the_mean_return_of_the_last_hundred_training_episodes():
    folder = make_run("ppo", rows=[{"step": k, "episode/return": k} for k in range(150)])
    archive(Path("runs"), Path("kept"))
    assert read_json(Path("kept", folder.name, "result.json"))["training_return"] == 99.5


def test_an_archive_is_small_and_has_no_local_path():
    archive(Path("runs"), Path("kept"))
    text = "".join(path.read_text() for path in Path("kept").glob("*/*"))
    assert 6 * 100 < len(text) < 6 * 1000
    assert "/home/me" not in text and str(Path.cwd()) not in text


def test_runs_that_do_not_count_are_listed_and_damage_is_not_hidden():
    Path("runs/0/result.json").write_text("{")
    with Path("runs/1/metrics.jsonl").open("ab") as log:
        log.write(bytes(10))
    archive(Path("runs"), Path("kept"))
    assert Path("kept/left-out.txt").read_text() == "unreadable: 0/result.json (it is damaged)\n"
    assert "1/metrics.jsonl" in written(root="kept")["scores.md"]


@pytest.mark.parametrize(
    ("root", "out", "message"),
    [
        ("runs/0", "runs/1", "not empty"),
        ("runs", "runs/kept", "inside"),
        ("nowhere", "kept", "no finished runs"),
    ],
)
def test_nothing_is_written_where_it_would_harm(root, out, message):
    before = sorted(Path().rglob("*"))
    with pytest.raises(UserError, match=message):
        archive(Path(root), Path(out))
    assert sorted(Path().rglob("*")) == before
