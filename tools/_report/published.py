"""Published scores: which of them belong beside our tasks, and whether our data and budget are theirs."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from _report import labels, spreadsheet
from _report.benchmarks import ogbench_domain
from _report.checksums import official_name
from _report.comparison import Section
from _report.runs import D4RL, OGBENCH, SUCCESS, Run, group
from _report.spreadsheet import Score
from _sweep.manifest import UserError

SHIPPED = Path(__file__).with_name("published.csv")
SOURCES = {
    "CORL": "the last scores of CORL (Tarasov et al.), github.com/corl-team/CORL",
    "Li et al.": "Li et al., arXiv 2507.07969, from plot_data in github.com/ColinQiyangLi/qc at 48283b4",
}
OTHER_DATA, OTHER_BUDGET = "†", "‡"


class Figure(NamedTuple):
    score: Score
    flags: str


Column = dict[str, Figure]  # by the label of our task, or by `domain_row`


def simple(name: str) -> str:
    """So that td3_bc is TD3+BC, and hopper_medium-v2.hdf5 is Hopper Medium v2."""
    return re.sub(r"[\W_]+", "-", name.lower().removesuffix(".hdf5")).strip("-")


def domain_row(run: Run) -> str:
    return f"{ogbench_domain(run.env)}: published mean of its five tasks"


def is_other_data(run: Run) -> bool:
    """A file that the user gave counts as theirs only if it has the official checksum."""
    return bool(labels.provenance(run) or (run.args.get("dataset") and not official_name(run.sha256)))


def aliases(run: Run) -> list[str]:
    """The names that a paper could have for this run's task, the surest first. It may leave out the version."""
    names = [simple(name) for name in (run.task, official_name(run.sha256), run.env, run.data) if name]
    return names + [re.sub(r"-v\d+$", "", name) for name in names]


class Published:
    def __init__(self, wanted: Sequence[str]) -> None:
        """`wanted` are files, and methods of the shipped table. With neither, it is the whole of that table."""
        shipped = spreadsheet.read(SHIPPED)
        by_method = group(shipped, lambda score: simple(score.method))
        self.shipped: list[Score] = [] if wanted else shipped
        self.own: list[Score] = []
        self.used: set[Score] = set()
        for word in dict.fromkeys(wanted):
            path = Path(word).expanduser()
            if path.exists() and not path.is_dir():
                self.own += spreadsheet.read(path)
            elif simple(word) in by_method:
                self.shipped += by_method[simple(word)]
            else:
                methods = ", ".join(same[0].method for same in by_method.values())
                raise UserError(f"--published {word} is neither a file nor one of: {methods}")

    def columns(self, section: Section) -> dict[str, Column]:
        kinds = {False: [D4RL], True: [OGBENCH, SUCCESS]}  # the shipped percentages are of successes
        scores = [score for score in self.shipped if section.kind in kinds[score.percent]] + self.own
        runs = {task: section.runs_on(task) for task in section.tasks}
        columns = {}
        for key, own in group(scores, lambda score: (score.method, score.source)).items():
            if column := self.column(own, runs):
                columns[key] = column
        sources = Counter(method for method, _ in columns)
        return {
            f"{method} ({source})" if sources[method] > 1 else method: column
            for (method, source), column in columns.items()
        }

    def column(self, scores: list[Score], runs: dict[str, list[Run]]) -> Column:
        by_task = {simple(score.task): score for score in scores}
        column = {}
        for task, same in runs.items():
            if found := [by_task[name] for name in aliases(same[0]) if name in by_task]:
                column[task] = self.figure(found[0], same)
        of_ogbench = (run for same in runs.values() for run in same if ogbench_domain(run.env))
        for row, same in group(of_ogbench, domain_row).items():
            if score := by_task.get(f"{ogbench_domain(same[0].env)}-singletask"):
                column[row] = self.figure(score, same)
        return column

    def figure(self, score: Score, runs: list[Run]) -> Figure:
        self.used.add(score)
        if runs[0].kind == SUCCESS and score.percent:
            std, offline = (value and value / 100 for value in (score.std, score.offline))
            score = score._replace(mean=score.mean / 100, std=std, offline=offline)
        if runs[0].kind == SUCCESS and score.mean > 1:
            raise UserError(
                f"{score.source} gives {score.method} {score.mean:g} on {score.task}, where success rates are "
                f"from 0 to 1. If it is a percentage, write {score.mean:g}%"
            )
        other_data = any(map(is_other_data, runs))
        other_budget = score.steps is not None and any(run.args["steps"] != score.steps for run in runs)
        return Figure(score, OTHER_DATA * other_data + OTHER_BUDGET * other_budget)

    def remarks(self) -> list[str]:
        """Call it after the columns are made."""
        notes = []
        matched = {score.task for score in self.used}
        if unused := list(dict.fromkeys(score.task for score in self.own if score.task not in matched)):
            some = ", ".join(unused[:20]) + (f" and {len(unused) - 20} more" if len(unused) > 20 else "")
            notes.append(f"Published scores are left out for tasks that have no row here: {some}.")
        if self.shipped and self.used.isdisjoint(self.shipped):
            notes.append("The shipped scores are for none of these tasks. They go by names such as pen-human-v1.")
        return notes


def footnotes(columns: dict[str, Column]) -> list[str]:
    if not columns:
        return []
    figures = [(name, figure) for name, column in columns.items() for figure in column.values()]
    sources = dict.fromkeys(SOURCES.get(figure.score.source, figure.score.source) for _, figure in figures)
    notes = [f"Published scores enter no interval and no ranking. From: {'; '.join(sources)}."]
    if any(OTHER_DATA in figure.flags for _, figure in figures):
        notes.append(f"{OTHER_DATA} Our data is not known to be the benchmark's own file.")
    budgets = []
    flagged = (pair for pair in figures if OTHER_BUDGET in pair[1].flags)
    for steps, same in group(flagged, lambda pair: pair[1].score.steps).items():
        budgets.append(f"{steps:,} steps for {', '.join(dict.fromkeys(name for name, _ in same))}")
    if budgets:
        notes.append(f"{OTHER_BUDGET} A run of ours in this row had another budget. Theirs: {'; '.join(budgets)}.")
    if unknown := dict.fromkeys(name for name, figure in figures if figure.score.steps is None):
        notes.append(f"No budget is given for {', '.join(unknown)}.")
    for note, same in group((pair for pair in figures if pair[1].score.note), lambda pair: pair[1].score.note).items():
        names = ", ".join(dict.fromkeys(name for name, _ in same))
        tasks = ", ".join(dict.fromkeys(figure.score.task for _, figure in same))
        notes.append(f"{names} on {tasks}: {note.rstrip('.')}.")
    return notes
