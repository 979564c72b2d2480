"""The runs that tools/estimate.py has judged, ranked apart from any real scores."""

import json

from onefile_rl.files import Json
from onefile_rl.tools._estimate.verdict import VERDICTS, figures

from .formats import Cell, Row, Table
from .runs import UNSCORED, Damaged, Run, group, reading

HEADING = ["Method", "Seed", "Verdict", "Estimate", "Interval", "Logged", "Reason"]
NOTE = (
    "These are estimates of an episode's return, and not scores. Runs are ranked by their verdict, "
    "and then by the low end of their interval. An unclear run's estimate may be far off."
)


def read(run: Run) -> Json | None:
    if not (path := run.folder / "estimate.json").exists():
        return None
    with reading(path) as content:
        found = json.loads(content)
        return found | {"rank": (VERDICTS.index(found["verdict"]), -found["low"])}


def row(run: Run, found: Json | None) -> Row:
    texts = ["-"] * 4 + ["Not judged yet: run tools/estimate.py on this folder."]
    if found:
        logged, estimate, low, high = figures(found)
        texts = [found["verdict"], estimate, f"{low} to {high}", logged, found["reason"]]
    return Row(run.method, [Cell(text) for text in (str(run.seed), *texts)])


def tables(runs: list[Run]) -> list[Table]:
    """One for each file of logs. A damaged estimate is noted in its run."""
    judged: list[tuple[Run, Json | None]] = []
    for run in runs:
        found = None
        try:
            found = read(run)
        except Damaged as error:
            run.damage = error
        if found or run.kind == UNSCORED:
            judged.append((run, found))
    judged.sort(key=lambda pair: pair[1]["rank"] if pair[1] else (len(VERDICTS), 0))
    return [
        Table(f"Estimates on {task}", HEADING, [row(*pair) for pair in own], [NOTE], words=True)
        for task, own in group(judged, lambda pair: pair[0].task).items()
    ]
