"""The scores in the README and in the docs are those of the files in results/."""

import runpy

import pytest

from helpers import ROOT

TOOL = runpy.run_path(str(ROOT / "results/tables.py"))
PAGES = {page.name: page.read_text("utf-8") for page in TOOL["PAGES"]}


@pytest.mark.parametrize("name", PAGES)
def test_the_tables_are_what_the_results_give(name):
    assert PAGES[name] == TOOL["rewritten"](PAGES[name]), "run `make results`"


def test_every_folder_is_shown():
    tables = TOOL["MARKED"].findall("".join(PAGES.values()))
    shown = {word for found in tables for word in found[2].split()}
    assert {path.parts[-5] for path in ROOT.glob("results/*/*/*/*/result.json")} <= shown


def test_two_swapped_scores_are_put_back():
    right = TOOL["MARKED"].search(PAGES["README.md"])[0]
    cells = right.splitlines()[-1].split(" | ")
    swapped = " | ".join([cells[0], cells[3], cells[2], cells[1], *cells[4:]])
    wrong = right.replace(" | ".join(cells), swapped)
    assert wrong != right and TOOL["rewritten"](wrong) == right


def test_only_the_timings_of_earlier_commits_are_left_out():
    printed = (ROOT / "results/speed.txt").read_text("utf-8")
    rows = TOOL["speed"]("speed.txt")
    ratios = [ratio for row in rows for ratio in row["Our speed over that of"].split(", ")]
    timed = [line.split()[0] for line in printed.splitlines() if "ms a step" in line]
    rivals = [who for who in timed if who not in ("ours", "0.2.0", "31e3672", "24db3d4")]
    assert len(rows) == timed.count("ours")
    assert [ratio.split("`")[1] for ratio in ratios if ratio] == rivals
