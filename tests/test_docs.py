"""The manual's examples and links."""

import re
from pathlib import Path

import pytest

from _scripts.shipped import ROOT, SCRIPTS
from check import check
from helpers import edited

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def guides_idea(folder):
    def side(diff, other):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)

    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    return edited(folder, *((side(diff, "+"), side(diff, "-")) for diff in diffs), name="offline/custom_adroit.py")


def test_the_guides_idea_passes_the_check():
    assert check(guides_idea(Path()), ["--model-coef", "2"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_script():
    assert not [name for name in SCRIPTS if f"({name})" not in (ROOT / "README.md").read_text()]
