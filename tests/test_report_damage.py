"""A damaged file never ends a report, and never changes a figure in silence."""

from pathlib import Path

import pytest

from _sweep import job, manifest
from reporting import figures, make_run, written

DAMAGES = {
    "cut": lambda content: content[: len(content) // 2 + 1],
    "emptied": lambda content: b"",
    "cut at a line": lambda content: content[: content.rfind(b"\n", 0, -1) + 1],
    "zeroed": lambda content: content[:40] + bytes(20) + content[60:],
    "missing": None,
}
FOLDER = "iql/pen/seed2-5e77"
EVENTS = f"{FOLDER}/events.out.tfevents.1"


@pytest.fixture(autouse=True)
def sweep(isolated):
    """Final scores 10, 20 and 60. Each run's best is 10 more."""
    for seed, score in enumerate([10, 20, 60]):
        entry = manifest.Entry("iql", "c0de", "pen", "5e77", seed, [], ".")
        manifest.add(Path("runs"), [entry], {entry.frozen: b""})
        folder = Path("runs", entry.name)
        folder.parent.mkdir(parents=True, exist_ok=True)
        make_run(seed=seed, score=score, curve=[(25, 0), (50, score + 10), (75, 0)]).rename(folder)
        job.record(folder, "finished")
    Path("runs", EVENTS).write_bytes(bytes(range(200)))


def damage(name, how):
    path = Path("runs", name)
    if DAMAGES[how]:
        path.write_bytes(DAMAGES[how](path.read_bytes()))
    else:
        path.unlink()


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize(
    ("name", "final", "best"),
    [
        (f"{FOLDER}/metrics.jsonl", 30, 25),
        (f"{FOLDER}/config.json", 15, 25),
        (f"{FOLDER}/result.json", 15, 25),
        ("manifest.json", 30, 40),
    ],
)
def test_one_line_names_the_file(name, final, best, how, capsys):
    damage(name, how)
    for rule, mean in (("final", final), ("best", best)):
        files = written("--score", rule)
        assert figures(files) == {("iql", "pen"): mean}
        for text in (capsys.readouterr().out, files["scores.md"], files["index.html"]):
            (line,) = [line for line in text.splitlines() if Path(name).name in line]
            assert str(Path(name).parent).strip(".") in line


@pytest.mark.parametrize("how", DAMAGES)
def test_the_report_does_not_depend_on_event_files(how):
    before = written()
    damage(EVENTS, how)
    assert written() | {"plots": None} == before | {"plots": None}


def test_a_damaged_log_is_left_out_of_the_whole_curve():
    damage(f"{FOLDER}/metrics.jsonl", "zeroed")
    bands = written()["plots"].curves.call_args.args[0]
    assert bands["pen"]["iql"].mean.tolist() == [0, 25, 0, 15]


def test_results_that_were_copied_without_their_other_files_still_count():
    for path in [*Path("runs").rglob("config.json"), *Path("runs").rglob("metrics.jsonl")]:
        path.unlink()
    files = written()
    assert figures(files) == {("iql", "pen"): 30} and files["scores.md"].count("it is missing") == 6
