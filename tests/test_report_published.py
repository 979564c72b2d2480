"""Published scores: the shipped table, and a user's file."""

import csv
import re
from pathlib import Path

import pytest

from onefile_rl.messages import UserError
from onefile_rl.readers.checksums import SHA256
from onefile_rl.tools._report import published, spreadsheet
from reporting import make_run, table, written

MILLION = {"steps": 1_000_000}


def test_the_shipped_figures_are_their_sources(data):
    shipped = {(score.task, score.method): score for score in spreadsheet.read(published.SHIPPED)}
    for row in csv.DictReader((data / "corl-scores.csv").read_text().splitlines()):
        score = shipped[row["dataset"], row["method"]]
        assert (score.mean, score.std) == (float(row["mean"]), float(row["std"]))
    assert all(score.source in published.SOURCES and score.steps for score in shipped.values())


def test_published_columns_stand_apart_and_change_no_figure_of_ours():
    for env in ("hopper-medium-v2", "walker2d-medium-v2"):
        for name, score in (("bc", 1), ("idea", 2)):
            make_run(name, env, score=score, sha256=SHA256[env], flags=MILLION)
    plain, files = written(), written("--published", "iql", "td3_bc")
    assert table(files) == [
        ["Task", "bc", "idea", "Published:", "IQL", "TD3+BC"],
        ["hopper-medium-v2", "1.0", "**2.0**", "", "67.5 ± 3.8", "60.4 ± 3.5"],
        ["walker2d-medium-v2", "1.0", "**2.0**", "", "80.9 ± 3.2", "82.7 ± 4.8"],
        ["Locomotion: mean", "1.0", "**2.0**", "", "74.2", "71.5"],
    ]
    assert [row for row in files["scores.csv"].splitlines() if ",published" not in row] == plain[
        "scores.csv"
    ].splitlines()
    assert all("corl-team/CORL" in files[name] for name in ("scores.md", "paper.tex", "index.html"))


@pytest.mark.parametrize(
    ("run", "cell"),
    [
        (dict(), "67.5 ± 3.8"),
        (
            dict(env="hopper", flags=MILLION | {"dataset": "copy.hdf5"}),
            "67.5 ± 3.8",
        ),  # known by its checksum
        (dict(flags={"steps": 50_000}), "67.5‡ ± 3.8"),
        (dict(sha256="b" * 64), "67.5† ± 3.8"),
        (dict(env="maze2d-umaze-v1", sha256="b" * 64), "42.1 ± 0.6"),
        (
            dict(env="maze2d-umaze-v1", sha256="b" * 64, flags=MILLION | {"dataset": "mine.hdf5"}),
            "42.1† ± 0.6",
        ),
        (
            dict(env="maze2d-umaze-v1", flags={}, dataset={"sha256": "b", "regenerated": True}),
            "42.1†‡ ± 0.6",
        ),
    ],
)
def test_other_data_and_other_budgets_are_flagged(run, cell):
    make_run(**dict(env="hopper-medium-v2", sha256=SHA256["hopper-medium-v2"], flags=MILLION) | run)
    files = written("--published", "IQL")
    assert table(files)[1][-1] == cell
    assert ("Theirs: 1,000,000 steps for IQL" in files["scores.md"]) == ("‡" in cell)


def test_a_score_of_another_task_or_kind_is_not_shown():
    make_run(env="hopper-medium-v0")
    make_run(env="D4RL/pen/human-v2")
    make_run(env="pen-human-v1", score=None)
    text = written("--published")["scores.md"]
    assert "Published:" not in text and "for none of these tasks" in text


@pytest.mark.parametrize(
    ("scores", "cell"), [({}, "42.0 → 100.0‡"), (dict(score=None, success_rate=1), "0.42 → 1.00‡")]
)
def test_ogbenchs_mean_of_five_tasks_has_a_row_of_its_own(scores, cell):
    make_run(env="cube-double-play-singletask-task2-v0", **scores)
    _, ours, theirs = table(written("--published", "qc_fql"))
    assert ours[-1] == "-" and theirs == [
        "cube-double-play: published mean of its five tasks",
        "-",
        "",
        cell,
    ]


def test_a_users_file_names_what_it_could_not_place():
    make_run(env="pen-human-v1", sha256=SHA256["pen-human-v1"])
    Path("mine.csv").write_text("Task,<i>A&B</i>\nPen Human,12.5 ± 1\npen-humna,3\n", "utf-8")
    files = written("--published", "mine.csv")
    assert (
        table(files)[1] == ["pen-human-v1", "50.0", "", "12.5 ± 1.0"]
        and "<i>" not in files["index.html"]
    )
    assert (
        "no row here: pen-humna." in files["scores.md"]
        and "No budget is given" in files["scores.md"]
    )


@pytest.mark.parametrize(
    "text",
    [
        "task,method,mean,std,steps\npen,Zoë,1234.5,2,1000000\ndoor,Zoë,-3,,1e6\n",
        "\ufeffEnv;Method;Score;SD;Steps\r\npen;Zoë;1.234,5;2;1.000.000\r\ndoor;Zoë;−3,0;;1M\r\n;;",
        'Table 1,,\nTask,Zoë,steps\npen,"1,234.5 ± 2","1,000,000"\ndoor,-3,1.00E+06\nant,n/a,\n',
        "task\tZoë\tbudget\r\npen\t1 234,5 (2)\t1000k\r\ndoor\t-3\t1 000 000\r\n",
        "task,Zoë,steps,status\npen,1234.5±2,1M,checked\ndoor,-3,1M,\nAverage,615.75,,\n",
        "sep=;\rMethod;pen;door;steps;\rZoë;1234.5 +/- 2; -3 ;1000000.0;\r",
    ],
)
def test_a_file_as_spreadsheets_save_it(text):
    Path("mine.csv").write_bytes(text.encode())
    found = [(s.task, s.method, s.mean, s.std, s.steps) for s in spreadsheet.read(Path("mine.csv"))]
    assert found == [("pen", "Zoë", 1234.5, 2, 1_000_000), ("door", "Zoë", -3, None, 1_000_000)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('task,A\npen,"1,234"\n', "line 2: `1,234` could have a decimal mark or a thousands"),
        ("task;A\npen;1.234\n", "line 2: `1.234` could have"),
        ("task,A\npen,48,3\n", "line 2 has more cells than the heading"),
        ("task,A\npen,48 3\n", "line 2: `48 3` is not a figure"),
        ("task,A\npen,03-Apr\n", "line 2: `03-Apr` is not a figure"),
        ("task,A\npen,1\npen,2\n", "line 3: it gives A a second score on pen"),
        ("task,method,mean\npen,A,1\n,B,2\n", "line 3: it lacks its task"),
        ("task,mean\npen,1\n", "no column is headed `method`"),
        ("pen,A,1\n", "no column is headed `task`"),
        ("task,A\n", "has no scores"),
        ("task,Zoë\npen,1 ± 2\n", "save it as CSV UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(text, message):
    Path("mine.csv").write_text(text, "cp1252")
    with pytest.raises(UserError, match=re.escape(message)):
        spreadsheet.read(Path("mine.csv"))


def test_a_percentage_is_not_taken_for_a_success_rate():
    make_run(env="FetchPush-v4", score=None, success_rate=0.5)
    Path("mine.csv").write_text("task,HER\nFetchPush,98%\n")
    assert table(written("--published", "mine.csv"))[1][-1] == "0.98"
    Path("mine.csv").write_text("task,HER\nFetchPush,98\n")
    with pytest.raises(SystemExit, match="write 98%"):
        written("--published", "mine.csv")


OGBENCH = dict(env="cube-double-play-singletask-v0", config={"spaces": {"score_kind": "ogbench"}})


def test_ogbench_is_scored_as_its_papers_do_beside_their_figure_for_that_very_task():
    curve = [(700_000, 0), (800_000, 10), (850_000, 99), (900_000, 20)]
    make_run("fql", score=60, flags=MILLION, curve=curve, **OGBENCH)
    rows = table(written("--published", "FQL"), "80%, 90% and 100%")
    assert rows[1][1:] == ["30.0", "", "36.0 ± 6.0"] and rows[2][-1] == "29.0 ± 2.0"
    assert table(written("--published", "QC"))[1][-1] in ("", "–", "-")  # theirs is of five tasks
    assert table(written("--score", "final"))[1][1] == "60.0"
    make_run("iql", score=5, flags=MILLION, **OGBENCH)  # which has no earlier evaluations
    assert table(written())[1][1:] == ["**60.0**", "5.0"]
