"""Put the report together: from runs and the user's options to the text of every file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from _report import comparison, formats, more_seeds, paper_tables, pictures, remarks, results, score_tables, tuning
from _report.comparison import Block, Section
from _report.formats import Table
from _report.naming import Names, Naming, matches
from _report.pictures import Picture
from _report.published import Published
from _report.runs import Problem, Run
from _report.scoring import Scoring
from _sweep.manifest import UserError

TEMPLATE = Path(__file__).with_name("report.html.jinja")


@dataclass(frozen=True)
class Options:
    scoring: Scoring = field(default_factory=Scoring)
    tune_on: Sequence[int] = ()
    tune_once: bool = False
    more_seeds: Sequence[int] = ()
    published: Sequence[str] | None = None  # if empty, the whole shipped table
    names: Names = ()
    order: Sequence[str] = ()
    bold_within: float = 0
    plot: Sequence[str] = ()
    against: str = "steps"
    command: Sequence[str] = ()  # the one that writes this report


class Chapter(NamedTuple):
    title: str
    parts: list[Table | Picture]


class Report:
    def __init__(self, root: Path, baseline: str | None, options: Options, strict: bool) -> None:
        """A baseline that matches nothing is an error if `strict`, and otherwise a remark."""
        self.root, self.options = root, options
        self.published = None if options.published is None else Published(options.published)
        self.select_runs()
        self.baseline = self.naming.baseline(baseline)
        methods = list(self.naming.methods.values())
        if strict and baseline and not matches(self.baseline, methods):
            raise UserError(f"--baseline {baseline} is none of the methods with finished runs: {'; '.join(methods)}")
        self.metrics = pictures.find_metrics(options.plot, self.all_runs)
        self.lay_out()
        self.problems += results.damaged_files(root, self.all_runs)
        self.notes = self.remarks()

    def select_runs(self) -> None:
        """`all_runs` have a score, and `runs` are those behind the tables."""
        options = self.options
        runs, problems = results.collect(self.root)
        if not (runs or problems):
            raise UserError(f"there are no run folders under {self.root}")
        self.all_runs, unscored = options.scoring.apply(self.root, runs)
        self.problems: list[Problem] = problems + unscored
        self.commands: list[more_seeds.Command] = []
        self.choices: list[tuning.Choice] = []
        chosen = self.all_runs
        if options.tune_on:
            self.choices = tuning.tune(self.all_runs, self.problems, options.tune_on, options.tune_once)
            chosen = tuning.winners(self.choices)
            self.commands = more_seeds.commands(chosen, options.more_seeds or more_seeds.next_seeds(self.all_runs))
        self.naming = Naming(chosen, options.names, options.order)
        self.runs = self.naming.apply(tuning.held_out(chosen, options.tune_on))

    def lay_out(self) -> None:
        self.gallery = pictures.Gallery(self.baseline, self.options.against)
        self.sections = comparison.sections(self.runs, self.options.scoring.label)
        self.blocks: list[Block] = []
        self.paper: list[Table] = []
        self.paper_figures: list[list[Any]] = []
        self.chapters = [self.chapter(section) for section in self.sections]
        if settings := self.on_settings():
            self.chapters.append(Chapter("Settings", settings))

    def chapter(self, section: Section) -> Chapter:
        options = self.options
        columns = self.published.columns(section) if self.published else {}
        own = [choice for choice in self.choices if choice.runs[0].kind == section.kind or options.tune_once]
        notes = remarks.on_tuned_table(own, self.naming, options.tune_on, options.tune_once) if own else []
        tables = [paper_tables.paper_table(section, columns, options.bold_within, notes)]
        if regret := paper_tables.regret_table(section):
            tables.append(regret)
        self.paper += tables
        self.paper_figures += paper_tables.figures(section, columns)
        parts: list[Table | Picture] = [*tables, score_tables.score_table(section)]
        for metric in (None, *self.metrics):
            parts += self.gallery.curves(section, metric)
        for block in section.blocks(self.baseline):
            self.blocks.append(block)
            if block.iqm or block.improvement:
                parts += [score_tables.block_table(block), *self.gallery.comparison(block, len(self.blocks))]
        return Chapter(section.title, parts)

    def on_settings(self) -> list[Table | Picture]:
        """With tuning, only the tuning seeds are drawn: the winners alone have the others."""
        parts: list[Table | Picture] = []
        seeds = self.options.tune_on
        if self.choices:
            self.paper.append(score_tables.choices_table(self.choices, self.naming, seeds))
            parts.append(self.paper[-1])
        runs: list[Run] = [run for run in self.all_runs if run.seed in seeds or not seeds]
        for section in comparison.sections(runs, self.options.scoring.label):
            parts += self.gallery.sensitivity(section, self.naming, "the tuning seeds" if seeds else "all seeds")
        return parts

    def remarks(self) -> list[str]:
        notes = remarks.on_runs(self.all_runs, self.problems) + self.options.scoring.remarks(self.all_runs)
        notes += remarks.on_tuning(self.choices, self.naming, self.options.tune_on)
        notes += remarks.on_comparisons(self.blocks, self.baseline)
        if self.options.against == "time" and (untimed := sum(not run.speed for run in self.runs)):
            notes.append(f"{untimed} runs recorded no speed. A method with only such runs has no curve against time.")
        return notes + (self.published.remarks() if self.published and self.sections else [])

    @property
    def parts(self) -> list[Table | Picture]:
        return [part for chapter in self.chapters for part in chapter.parts]

    def markdown_tables(self) -> str:
        return "\n".join(formats.markdown(part) for part in self.parts if isinstance(part, Table))

    def markdown_notes(self) -> str:
        return "\n".join(f"{formats.markdown_text(note)}\n" for note in self.notes)

    def markdown_problems(self) -> str:
        return "\n".join(f"- {formats.markdown_text(describe(problem))}" for problem in self.problems)

    def files(self) -> dict[str, bytes]:
        template = jinja2.Template(TEMPLATE.read_text("utf-8"), autoescape=True)
        figures = [*score_tables.figures(self.sections, self.blocks), *self.paper_figures]
        texts = {
            "index.html": template.render(name=self.root.resolve().name, report=self).lstrip(),
            "scores.md": "\n".join([self.markdown_tables(), self.markdown_notes(), self.markdown_problems(), ""]),
            "scores.tex": formats.latex_file([part for part in self.parts if isinstance(part, Table)]),
            "paper.tex": formats.latex_file(self.paper),
            "scores.csv": formats.as_csv(figures),
            "runs.csv": formats.as_csv(score_tables.seeds(self.runs, self.root, self.options.scoring.label)),
        }
        if self.choices:
            texts["tuning.csv"] = formats.as_csv(score_tables.tuning_scores(self.choices))
        files = {name: text.encode(errors="replace") for name, text in texts.items()}
        if self.commands:  # a path's bytes must come through as they are
            script = more_seeds.script(self.commands, self.options.command)
            files[more_seeds.FILE] = script.encode(errors="surrogateescape")
        for picture in (part for part in self.parts if isinstance(part, Picture)):
            files |= {f"{picture.name}.{kind}": data for kind, data in picture.files.items()}
        return files


def describe(problem: Problem) -> str:
    return f"{problem.state}: {problem.run} ({problem.detail})"
