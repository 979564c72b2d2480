"""Published scores: which belong beside our tasks, and whether our data and budget are theirs."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from onefile_rl.messages import UserError
from onefile_rl.readers.checksums import SHA256

from . import FACTS, labels, spreadsheet
from .comparison import Section
from .runs import D4RL, OGBENCH, SUCCESS, Run, group
from .spreadsheet import Score

SHIPPED = Path(__file__).with_name("published.csv")
SOURCES: dict[str, str] = FACTS["sources"]
MARKS = {"†": "other data", "‡": "other budget"}
OFFICIAL = {sha256: name for name, sha256 in SHA256.items()}
Column = dict[str, Score]  # by the label of our task, or of an OGBench domain's row


def simple(name: str) -> str:
    """So that td3_bc is TD3+BC, and hopper_medium-v2.hdf5 is Hopper Medium v2."""
    return re.sub(r"[\W_]+", "-", name.lower().removesuffix(".hdf5")).strip("-")


def listed(words: Iterable[str], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(words))


def ogbench_domain(run: Run) -> str:
    """cube-double-play-singletask-task2-v0 is of cube-double-play."""
    return run.env.rpartition("-singletask")[0]


def find(wanted: list[str] | None) -> tuple[list[Score], list[Score]]:
    """The shipped scores of the methods that are wanted (by default all), and the files' scores."""
    table = spreadsheet.read(SHIPPED)
    by_method = group(table, lambda score: simple(score.method))
    shipped, own = table if wanted == [] else [], []
    for word in dict.fromkeys(wanted or []):
        if (path := Path(word).expanduser()).exists() and not path.is_dir():
            own += spreadsheet.read(path)
        elif simple(word) in by_method:
            shipped += by_method[simple(word)]
        else:
            methods = listed(score.method for score in table)
            raise UserError(f"--published {word} is neither a file nor one of: {methods}")
    return shipped, own


def beside(score: Score, runs: list[Run]) -> Score:
    """On our runs' scale, and marked where they had other data or another budget."""
    if runs[0].kind == SUCCESS and score.percent:
        std, offline = (value and value / 100 for value in (score.std, score.offline))
        score = score._replace(mean=score.mean / 100, std=std, offline=offline)
    if runs[0].kind == SUCCESS and score.mean > 1:
        given = f"{score.source} gives {score.method} {score.mean:g} on {score.task}"
        raise UserError(f"{given}, but a rate is at most 1. For percent, write {score.mean:g}%")
    own_file = any(run.args.get("dataset") and run.sha256 not in OFFICIAL for run in runs)
    other_data = own_file or any(map(labels.provenance, runs))
    other_budget = any(score.steps not in (None, run.args["steps"]) for run in runs)
    return score._replace(marks="†" * other_data + "‡" * other_budget)


def columns(section: Section, shipped: list[Score], own: list[Score]) -> dict[str, Column]:
    rows = {}  # each row's runs, and the names that a paper could have for it, the surest first
    for task in section.tasks:
        run = section.on_task[task][0]
        names = [task, OFFICIAL.get(run.sha256, ""), run.env, run.data]
        names = [simple(name) for name in names if name]
        # Without its version, the name of OGBench's default task is that of all five
        bare = [re.sub(r"(?<!-singletask)-v\d+$", "", name) for name in names]
        rows[task] = section.on_task[task], names + bare
    for domain, runs in group(filter(ogbench_domain, section.runs), ogbench_domain).items():
        rows[f"{domain}: published mean of its five tasks"] = runs, [f"{domain}-singletask"]
    kinds = {False: [D4RL], True: [OGBENCH, SUCCESS]}  # the shipped percentages are of successes
    scores = [score for score in shipped if section.kind in kinds[score.percent]] + own
    found: dict[tuple[str, str], Column] = {}
    for key, same in group(scores, lambda score: (score.method, score.source)).items():
        by_task = {simple(score.task): score for score in same}
        for row, (runs, names) in rows.items():
            if fitting := [by_task[name] for name in names if name in by_task]:
                found.setdefault(key, {})[row] = beside(fitting[0], runs)
    uses = Counter(method for method, _ in found)
    headings = [method + f" ({source})" * (uses[method] > 1) for method, source in found]
    return dict(zip(headings, found.values(), strict=True))


def footnotes(columns: dict[str, Column]) -> list[str]:
    if not columns:
        return []
    scores = [s._replace(method=name) for name, column in columns.items() for s in column.values()]
    sources = listed((SOURCES.get(score.source, score.source) for score in scores), "; ")
    notes = [f"Published scores enter no interval and no ranking. From: {sources}."]
    if any("†" in score.marks for score in scores):
        notes.append("† Our data is not known to be the benchmark's own file.")
    budgets = group((score for score in scores if "‡" in score.marks), lambda score: score.steps)
    theirs = [f"{n:,} steps for {listed(s.method for s in same)}" for n, same in budgets.items()]
    if told := "; ".join(theirs):
        notes.append(f"‡ A run of ours in this row had another budget. Theirs: {told}.")
    if unknown := listed(score.method for score in scores if score.steps is None):
        notes.append(f"No budget is given for {unknown}.")
    for note, same in group((s for s in scores if s.note), lambda score: score.note).items():
        methods, tasks = listed(s.method for s in same), listed(s.task for s in same)
        notes.append(f"{methods} on {tasks}: {note.rstrip('.')}.")
    return notes
