"""What a reader must know to trust the tables."""

from collections.abc import Sequence

from _report import comparison, estimates, labels
from _report.comparison import Block
from _report.naming import Naming, matches
from _report.runs import Problem, Run, group
from _report.score_tables import named, scope
from _report.tuning import Choice


def unlabelled_flags(runs: list[Run]) -> list[str]:
    """So that a script that was given the same flags throughout is not taken for the stock one."""
    given = {}
    for script, own in group(runs, lambda run: run.script).items():
        unshown = {item for run in own for item in labels.spelled(run.settings) if item not in run.method}
        given[script] = ", ".join(sorted(item for item in unshown if not item.startswith("steps=")))
    same = group((script for script in given if given[script]), given.__getitem__)
    return [f"Given to {', '.join(scripts)}: {flags}." for flags, scripts in same.items()]


def on_runs(runs: list[Run], problems: list[Problem]) -> list[str]:
    uncounted = group((each for each in problems if each.state != "damaged"), lambda each: each.state)
    counts = [f"{len(same)} {state}" for state, same in uncounted.items()]
    notes = [f"{len(runs)} finished runs" + (f"; not counted: {', '.join(counts)}." if counts else ".")]
    if len(budgets := {run.args["steps"] for run in runs}) == 1:
        notes[0] += f" Each has a budget of {budgets.pop():,} steps."
    notes += unlabelled_flags(runs)
    marks = {labels.provenance(run) for run in runs}
    if "unofficial" in marks:
        notes.append("An unofficial dataset has a D4RL name and another SHA-256. Its scores are not D4RL results.")
    if "regenerated" in marks:
        notes.append("Regenerated data was recorded again in D4RL's task. Its scores are not D4RL results.")
    return notes


def on_comparisons(blocks: list[Block], baseline: str | None) -> list[str]:
    notes = []
    if any(len(block.section.task_sets) > comparison.MOST_BLOCKS for block in blocks):
        most = comparison.MOST_BLOCKS
        notes.append(f"The methods have many different sets of tasks. The largest {most} are compared.")
    if not all(estimates.enough_for_shares(block.scores(method)) for block in blocks for method in block.methods):
        notes.append(
            f"There are too few seeds for some intervals. Each needs {estimates.LEAST_SEEDS} seeds on every task, and "
            f"those of probabilities and profiles also {estimates.LEAST_RUNS} runs in all."
        )
    if not baseline and any(len(block.methods) > 1 for block in blocks):
        notes.append("For the probability of improvement, name a --baseline.")
    for block in (block for block in blocks if baseline and not block.baseline):
        found = matches(baseline, block.methods)
        cause = f"could be any of: {'; '.join(found)}" if found else "has no finished runs"
        notes.append(f"On {scope(block)} there is no comparison, as the baseline {baseline} {cause}.")
    return notes


def on_tuned_table(choices: list[Choice], naming: Naming, seeds: Sequence[int], once: bool) -> list[str]:
    """It stands under the paper's table, since tuning one method more than another is the usual flaw."""
    tried = []
    for method, own in group(choices, lambda choice: choice.method).items():
        counts = [choice.tried for choice in own]
        tried.append(f"{naming.of(method)} {'–'.join(map(str, sorted({min(counts), max(counts)})))}")
    how = "once for all tasks" if once else "for each task"
    return [
        f"Settings were chosen {how} on {named(seeds)}, and every figure of ours is from the other seeds. "
        f"Settings tried: {'; '.join(tried)}."
    ]


def on_tuning(choices: list[Choice], naming: Naming, seeds: Sequence[int]) -> list[str]:
    notes = []
    if any(choice.candidates and choice.tried > len(choice.complete) for choice in choices):
        notes.append("An incomplete setting lacks a tuning run that another has, and could not be chosen.")
    waiting = [each for each in choices if each.winner and all(run.seed in seeds for run in each.winning_runs)]
    if methods := ", ".join(dict.fromkeys(naming.of(choice.method) for choice in waiting)):
        notes.append(f"No score yet on some task for {methods}: the chosen setting has only the tuning seeds.")
    by_hand = [each for each in choices if each.winner and not any(run.place for run in each.winning_runs)]
    if methods := ", ".join(dict.fromkeys(naming.of(choice.method) for choice in by_hand)):
        notes.append(f"No sweep in this folder lists the runs of {methods}, so there is no command for more seeds.")
    return notes
