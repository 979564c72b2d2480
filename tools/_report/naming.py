"""Find the methods and tasks that a user means, and give them the user's own names and order."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from _report.runs import Run, group
from _sweep.manifest import UserError

WORD = r"[^\s@]+"
Word = str | tuple[str, float | str]
Names = Sequence[Sequence[str]]  # pairs of some words of a label, and the name that takes their place


def read_word(word: str) -> Word:
    """So that `actor-lr=1e-3` is `actor_lr=0.001`."""
    flag, equals, value = word.partition("=")
    try:
        return (flag.replace("-", "_"), float(value)) if equals else word
    except ValueError:
        return flag.replace("-", "_"), value.lower()


def words_of(label: str) -> set[Word]:
    """A script may be named by its file."""
    return set(map(read_word, re.findall(WORD, Path(label).stem if label.endswith(".py") else label)))


def matches(wanted: str | None, labels: list[str]) -> list[str]:
    """The label that is wanted, or else all that have its words."""
    if not wanted or wanted in labels:
        return [wanted] if wanted else []
    return [label for label in labels if words_of(wanted) <= words_of(label)]


def renamed(label: str, names: Names) -> str:
    """The closest match applies. The rest of the label stays, so that no mark such as `tuned` is lost by accident."""
    fitting = [(words_of(old), new) for old, new in names if words_of(old) <= words_of(label)]
    if not fitting:
        return label
    words, name = max(fitting, key=lambda pair: len(pair[0]))
    rest = [found[0] for found in re.finditer(rf"\s*@?({WORD})", label) if read_word(found[1]) not in words]
    if rest and not rest[0].startswith((" ", "@")):
        name += " "
    return name + "".join(rest)


def check_known(option: str, wanted: Iterable[str], labels: list[str]) -> None:
    for each in wanted:
        if not (words_of(each) and matches(each, labels)):
            raise UserError(f"{option} {each} is none of the methods and tasks: {'; '.join(labels)}")


def new_names(labels: Iterable[str], names: Names) -> dict[str, str]:
    found = {label: renamed(label, names) for label in labels}
    for name, same in group(found, found.__getitem__).items():
        if len(same) > 1:
            raise UserError(f"--name would call both {same[0]} and {same[1]} {name}")
    return found


class Naming:
    def __init__(self, runs: list[Run], names: Names, order: Sequence[str]) -> None:
        self.names, self.order = names, order
        self.methods = new_names((run.method for run in runs), names)
        self.tasks = new_names((run.task for run in runs), names)
        old = [*self.methods, *self.tasks]
        check_known("--name", (label for label, _ in names), old)
        check_known("--order", order, list(dict.fromkeys([*old, *self.methods.values(), *self.tasks.values()])))

    def of(self, label: str) -> str:
        return renamed(label, self.names)

    def ranks(self, labels: dict[str, str]) -> dict[str, int]:
        """--order takes old labels and new names alike. What it leaves out comes last."""
        ranks: dict[str, int] = {}
        for rank, wanted in enumerate(self.order):
            new = matches(wanted, list(labels.values()))
            for label in matches(wanted, list(labels)) or [old for old in labels if labels[old] in new]:
                ranks.setdefault(label, rank)
        return {label: ranks.get(label, len(self.order)) for label in labels}

    def apply(self, runs: list[Run]) -> list[Run]:
        method_ranks, task_ranks = self.ranks(self.methods), self.ranks(self.tasks)
        return [
            replace(run, method=self.methods[run.method], task=self.tasks[run.task], task_rank=task_ranks[run.task])
            for run in sorted(runs, key=lambda run: method_ranks[run.method])
        ]

    def baseline(self, wanted: str | None) -> str | None:
        """The baseline may go by its old label."""
        if not (wanted and self.names):
            return wanted
        found = matches(wanted, list(self.methods))
        return self.methods[found[0]] if len(found) == 1 else renamed(wanted, self.names)
