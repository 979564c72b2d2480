"""The manual's scores are those of the shipped result files."""

import numpy as np
import pytest

from _report import results
from _report.runs import group
from _scripts.shipped import ROOT

SWEEPS = sorted(folder.name for folder in (ROOT / "results").iterdir() if folder.is_dir())


def cells(sweep):
    runs, problems = results.collect(ROOT / "results" / sweep)
    assert runs and not problems and not any(run.damage for run in runs)
    for same in group(runs, lambda run: (run.method, run.task)).values():
        scores = [run.score for run in same]
        yield f"{np.mean(scores):.1f}" + (f" ± {np.std(scores, ddof=1):.1f}" if len(scores) > 1 else "")


@pytest.mark.parametrize(("page", "sweep"), [("README.md", "medium"), *(("docs/results.md", name) for name in SWEEPS)])
def test_a_page_has_every_score_of_its_sweeps(page, sweep):
    text = (ROOT / page).read_text()
    assert not [cell for cell in cells(sweep) if f" {cell} |" not in text]
