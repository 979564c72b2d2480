"""The manual's scores are those of the shipped result files."""

import numpy as np
import pytest

from _report import results
from _report.runs import group
from _scripts.shipped import ROOT

SWEEPS = sorted(folder.name for folder in (ROOT / "results").iterdir() if folder.is_dir())


def cells(sweep, scripts=None):
    runs, problems = results.collect(ROOT / "results" / sweep)
    assert runs and not problems and not any(run.damage for run in runs)
    runs = [run for run in runs if scripts is None or run.script in scripts]
    for same in group(runs, lambda run: (run.method, run.task)).values():
        scores = [run.score for run in same]
        yield f"{np.mean(scores):.1f}" + (f" ± {np.std(scores, ddof=1):.1f}" if len(scores) > 1 else "")


def missing(page, wanted):
    text = (ROOT / page).read_text().replace("\N{MINUS SIGN}", "-")
    return [cell for cell in wanted if f" {cell} |" not in text]


@pytest.mark.parametrize("sweep", SWEEPS)
def test_the_results_page_has_every_score(sweep):
    assert not missing("docs/results.md", cells(sweep))


def test_the_readme_has_the_scores_that_stand_beside_published_ones():
    wanted = list(cells("medium", scripts={"bc", "td3_bc", "iql"}))
    assert len(wanted) == 6 and not missing("README.md", wanted)
