"""Tables, statistics and pictures from the run folders under DIR, written to DIR/report.

python tools/report.py runs/pen --baseline iql
"""

import argparse
import base64
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from _report import comparison, estimates, plots, results, score_tables
from _report.comparison import Block, Section
from _report.results import Problem, Run
from _report.score_tables import Table
from _sweep import job
from _sweep.manifest import UserError

PICTURE_FILE = r"(curves|aggregates|profiles)-\d+\.(png|pdf)"


class Picture(NamedTuple):
    name: str
    caption: str
    width: int  # on the page
    files: dict[str, bytes]

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.files["png"]).decode()


class Chapter(NamedTuple):
    title: str
    parts: list[Table | Picture]


def picture(name: str, caption: str, figure: Figure, drawn: int, methods: int) -> Picture:
    some = f" It shows the best {drawn} of {methods} methods." if drawn < methods else ""
    return Picture(name, caption + some, round(100 * figure.get_figwidth()), plots.render(figure))


def curves(section: Section, baseline: str | None, numbers: Iterator[int]) -> Iterator[Picture]:
    caption = "Evaluations during training: the mean of the seeds, ± one standard deviation."
    for first in range(0, len(section.tasks), plots.PANELS):
        tasks = section.tasks[first : first + plots.PANELS]
        methods = [method for method in section.methods if any((method, task) in section.cells for task in tasks)]
        colours = plots.palette(section, tasks, methods, baseline)
        figure = plots.learning_curves(section, tasks, colours)
        yield picture(f"curves-{next(numbers)}", caption, figure, len(colours), len(methods))


def compare(block: Block, number: int) -> Iterator[Table | Picture]:
    colours = plots.palette(block.section, block.tasks, block.methods, block.baseline)
    counts = len(colours), len(block.methods)
    if block.iqm or block.improvement:
        yield score_tables.block_table(block)
        caption = "Bars are 95% intervals, where seeds allow."
        yield picture(f"aggregates-{number}", caption, plots.aggregates(block, colours), *counts)
    if block.iqm:
        caption = f"Performance profiles over {score_tables.scope(block)}, with pointwise 95% bands where seeds allow."
        yield picture(f"profiles-{number}", caption, plots.profiles(block, colours), *counts)


def unlabelled_flags(runs: list[Run]) -> list[str]:
    """So that a script that was given the same flags throughout is not taken for the stock one."""
    given = {}
    for script, own in results.group(runs, lambda run: run.script).items():
        unshown = {item for run in own for item in results.spelled(run.settings) if item not in run.method}
        given[script] = ", ".join(sorted(item for item in unshown if not item.startswith("steps=")))
    same = results.group((script for script in given if given[script]), given.__getitem__)
    return [f"Given to {', '.join(scripts)}: {flags}." for flags, scripts in same.items()]


def remarks(runs: list[Run], problems: list[Problem], blocks: list[Block], baseline: str | None) -> list[str]:
    counts = [f"{len(same)} {state}" for state, same in results.group(problems, lambda each: each.state).items()]
    notes = [f"{len(runs)} finished runs" + (f"; not counted: {', '.join(counts)}." if counts else ".")]
    if len(budgets := {run.args["steps"] for run in runs}) == 1:
        notes[0] += f" Each has a budget of {budgets.pop():,} steps."
    notes += unlabelled_flags(runs)
    if any(len(block.section.task_sets) > comparison.MOST_BLOCKS for block in blocks):
        notes.append(
            f"The methods have many different sets of tasks. The largest {comparison.MOST_BLOCKS} are compared."
        )
    if not all(estimates.enough_for_shares(block.scores(method)) for block in blocks for method in block.methods):
        notes.append(
            f"There are too few seeds for some intervals. Each needs {estimates.LEAST_SEEDS} seeds on every task, and "
            f"those of probabilities and profiles also {estimates.LEAST_RUNS} runs in all."
        )
    if any("unofficial" in run.task for run in runs):
        notes.append("An unofficial dataset has a D4RL name and another SHA-256. Its scores are not D4RL results.")
    if not baseline and any(len(block.methods) > 1 for block in blocks):
        notes.append("For the probability of improvement, name a --baseline.")
    for block in (block for block in blocks if baseline and not block.baseline):
        found = comparison.matches(baseline, block.methods)
        cause = f"could be any of: {'; '.join(found)}" if found else "has no finished runs"
        notes.append(f"On {score_tables.scope(block)} there is no comparison, as the baseline {baseline} {cause}.")
    return notes


def list_problems(problems: list[Problem]) -> list[str]:
    return [f"- {score_tables.markdown_text(f'{each.state}: {each.run} ({each.detail})')}" for each in problems]


def compose(root: Path, runs: list[Run], problems: list[Problem], baseline: str | None) -> dict[str, bytes]:
    """The report's files."""
    sections: list[Section] = comparison.sections(runs)
    blocks, chapters, numbers = [], [], itertools.count(1)
    for section in sections:
        chapters.append(
            Chapter(section.kind.title, [score_tables.score_table(section), *curves(section, baseline, numbers)])
        )
        for block in section.blocks(baseline):
            blocks.append(block)
            chapters[-1].parts.extend(compare(block, len(blocks)))
    parts, notes = [part for chapter in chapters for part in chapter.parts], remarks(runs, problems, blocks, baseline)
    all_tables = [part for part in parts if isinstance(part, Table)]
    template = jinja2.Template(
        (Path(__file__).parent / "_report/report.html.jinja").read_text("utf-8"), autoescape=True
    )
    remarked = [f"{score_tables.markdown_text(note)}\n" for note in notes]
    texts = {
        "index.html": template.render(
            name=root.resolve().name, notes=notes, chapters=chapters, problems=problems
        ).lstrip(),
        "scores.md": "\n".join([*map(score_tables.markdown, all_tables), *remarked, *list_problems(problems), ""]),
        "scores.tex": "\n".join(["% Needs \\usepackage{booktabs,graphicx}", *map(score_tables.latex, all_tables)]),
        "scores.csv": score_tables.as_csv(score_tables.figures(sections, blocks)),
        "runs.csv": score_tables.as_csv(score_tables.seeds(runs, root)),
    }
    pictures = {f"{p.name}.{kind}": data for p in parts if isinstance(p, Picture) for kind, data in p.files.items()}
    return {file: text.encode(errors="replace") for file, text in texts.items()} | pictures


def write(root: Path, baseline: str | None = None, out: Path | None = None, strict: bool = False) -> None:
    """A baseline that matches nothing is an error if `strict`, and otherwise a remark."""
    out, (runs, problems) = out or root / "report", results.collect(root)
    if not (runs or problems):
        raise UserError(f"there are no run folders under {root}")
    methods = list(dict.fromkeys(run.method for run in runs))
    if strict and baseline and not comparison.matches(baseline, methods):
        raise UserError(f"--baseline {baseline} is none of the methods with finished runs: {'; '.join(methods)}")
    files = compose(root, runs, problems, baseline)
    for name, content in files.items():
        job.write(out / name, content)
    for old in out.iterdir():
        if re.fullmatch(PICTURE_FILE, old.name) and old.name not in files:
            old.unlink()
    lines = files["scores.md"].decode().rstrip().splitlines()
    print("", *lines[:80], *["…"] * (len(lines) > 80), f"\nreport: {out / 'index.html'}", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--baseline", help="a script's name, with as much of its label as tells it from the others")
    parser.add_argument("--out", type=Path, help="write the report here instead")
    options = parser.parse_args()
    try:
        write(options.folder.expanduser(), options.baseline, options.out, strict=True)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
