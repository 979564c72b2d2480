"""Put the report together: from runs and the user's options to the content of every file."""

import base64
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable

import numpy as np

from onefile_rl.messages import UserError, nearest

from . import comparison, formats, labels, plots, published, results, tables, tuning, verdicts
from .formats import Table
from .runs import OGBENCH, UNSCORED, Run, group


def rescore(runs: list[Run], rule: str, last: int) -> str:
    """By the best evaluation or the last few. Returns the words for it in every title."""
    counts = []
    for run in runs:
        online = [value for step, value in run.evaluations.items() if step > run.switch]
        values = online or list(run.evaluations.values())
        run.score = max(values) if rule == "best" else float(np.mean(values[-last:]))
        counts.append(len(values[-last:]))
    if rule == "best":
        return ", best evaluation (chosen with hindsight)"
    return f", mean of the last {tuning.span(counts or [last])} evaluations"


def score_as_ogbench(runs: list[Run]) -> None:
    """Its papers average the evaluations at 800k, 900k and 1M of 1M offline updates. This does the
    like only if all its runs have those, since one table must not mix two ways of scoring."""
    own = [run for run in runs if run.kind == OGBENCH]
    late = [[run.evaluations.get(run.args["steps"] * k / 10) for k in (8, 9, 10)] for run in own]
    is_offline = not any("dataset_share" in run.args for run in own)
    if is_offline and all(None not in scores for scores in late):
        for run, scores in zip(own, late, strict=True):
            run.score = float(np.mean(np.array(scores)))
            run.scoring = ", mean of the evaluations at 80%, 90% and 100% of training"


def find_metrics(wanted: list[str], runs: list[Run]) -> list[str]:
    """A metric may go without its group: q_loss is train/q_loss."""
    whole = (run for run in runs if wanted and not run.damage)
    logged: set[str] = set()
    for run, *_ in group(whole, lambda run: (run.method_key, run.task_key)).values():
        log = (run.folder / "metrics.jsonl").read_text("utf-8", "replace")
        logged |= set(re.findall(r'"([^"]+)":', log)) - {"step"}
    found = []
    for word in wanted:
        names = [word] if word in logged else [n for n in logged if n.partition("/")[2] == word]
        if not names:
            known = f"These were: {', '.join(sorted(logged)) or 'none'}"
            raise UserError(f"--plot {word} was not logged.{nearest(word, logged)} {known}")
        found += sorted(names)
    return list(dict.fromkeys(found))


def describe(runs: list[Run], problems: list[results.Problem]) -> list[str]:
    """What a reader must know of the runs that their labels do not say."""
    states = Counter(problem.state for problem in problems if problem.state != "damaged")
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    notes = [f"{len(runs)} finished runs" + (f"; not counted: {counts}." if counts else ".")]
    if len(budgets := {run.args["steps"] for run in runs}) == 1:
        notes[0] += f" Each has a budget of {budgets.pop():,} steps."
    given: dict[str, list[str]] = {}  # so that a script with flags is not taken for the stock one
    for script, own in group(runs, lambda run: run.script).items():
        words = {(f"{k}={labels.spell(v)}", r.setting) for r in own for k, v in r.settings.items()}
        unshown = {word for word, label in words if word not in label and word[:6] != "steps="}
        given.setdefault(", ".join(sorted(unshown)), []).append(script)
    return notes + [f"Given to {', '.join(own)}: {flags}." for flags, own in given.items() if flags]


class Report:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.published = published.find(options.published)
        self.chapters: dict[str, list[Table | dict[str, str]]] = {}  # of tables and pictures
        self.paper: list[Table] = []
        self.figures: list[tuple] = []
        self.blocks: list[comparison.Block] = []
        self.quoted: set[str] = set()  # the tasks of the published scores that are shown
        self.files: dict[str, bytes] = {}  # of the pictures
        found, self.problems = results.collect(options.folder)
        if not (found or self.problems):
            raise UserError(f"there are no run folders under {options.folder}")
        if options.score in ("best", "last") and any(run.first_step for run in found):
            cause = "some runs took another's weights, and have only their final evaluation"
            raise UserError(f"--score {options.score} would be unfair: {cause}")
        final = options.score in ("final", None)  # which is the only score that needs no log
        counted = [run for run in found if final or not run.damage]
        self.scored = [run for run in counted if run.kind != UNSCORED]
        self.scoring = "" if final else rescore(self.scored, options.score, options.last)
        if options.score is None:
            score_as_ogbench(self.scored)
        self.choose_and_name()
        self.lay_out()
        if judged := verdicts.tables(counted):
            self.chapters["Estimates from logs"] = [*judged]
        state = "damaged" if final else "unreadable"
        for run in found:  # only now, since drawing a metric can bring damage to light
            if run.damage:
                self.problems.append(results.damage(state, options.folder, run.damage, run.entry))
        self.notes = describe(counted, self.problems) + self.remarks()

    def choose_and_name(self) -> None:
        options, runs, seeds = self.options, self.scored, self.options.tune_on
        self.choices = tuning.tune(runs, self.problems, seeds, options.tune_once) if seeds else []
        self.winners = [run for choice in self.choices for run in choice.winning]
        meant = labels.matches(options.baseline, list({run.method for run in runs}))
        baseline = meant[0] if len(meant) == 1 else options.baseline  # an old label, or a new name
        self.baseline = baseline and labels.renamed(baseline, options.name)
        self.ranks = labels.rename(runs, options.name, options.order)
        # A winner's tuning runs were picked for being good, so they say too much for it
        held_out = [run for run in self.winners if run.seed not in seeds] if seeds else runs
        self.runs = sorted(held_out, key=lambda run: self.ranks[run.method])

    def lay_out(self) -> None:
        seeds, metrics = self.options.tune_on, find_metrics(self.options.plot, self.scored)
        for section in comparison.sections(self.runs, self.scoring, self.ranks):
            self.add_section(section, metrics)
        if self.choices:
            self.paper.append(tuning.table(self.choices, seeds))
            self.chapters["Settings"] = [self.paper[-1]]
        swept = [run for run in self.scored if run.seed in seeds or not seeds]
        for section in comparison.sections(swept, self.scoring, self.ranks):
            self.add_pictures(
                "Settings", plots.sensitivity(section, self.options.name, self.baseline)
            )

    def add_pictures(self, chapter: str, pictures: Iterable[plots.Picture]) -> None:
        for kind, caption, figure in pictures:
            number = 1 + sum(name.startswith(kind) and name.endswith("png") for name in self.files)
            name, rendered = f"{kind}-{number}", plots.render(figure)
            self.files |= {f"{name}.{suffix}": content for suffix, content in rendered.items()}
            png, width = base64.b64encode(rendered["png"]).decode(), 100 * figure.get_figwidth()
            shown = dict(name=name, caption=caption, png=png, width=f"{width:.0f}")
            self.chapters.setdefault(chapter, []).append(shown)

    def add_section(self, section: comparison.Section, metrics: list[str]) -> None:
        options, title, timed = self.options, section.title, self.options.against == "time"
        columns = published.columns(section, *self.published)
        self.quoted |= {score.task for column in columns.values() for score in column.values()}
        own = [c for c in self.choices if c.runs[0].kind == section.kind or options.tune_once]
        tuned = [tuning.note(own, options.tune_on, options.tune_once)] if own else []
        paper = [tables.paper(section, columns, options.bold_within, tuned), tables.regret(section)]
        paper = [table for table in paper if table.rows]
        self.paper += paper
        self.chapters[title] = [*paper, tables.intervals(section)]
        for metric in ("", *metrics):
            self.add_pictures(title, plots.curves(section, metric, self.baseline, timed))
        blocks = section.blocks(self.baseline)
        for block in (block for block in blocks if block.columns):
            self.chapters[title].append(tables.aggregates(block))
            colours = plots.palette(section, list(block.scores), self.baseline)
            self.add_pictures(title, [plots.aggregates(block, colours)])
            self.add_pictures(title, [plots.profiles(block, colours)] if block.iqm else [])
        self.blocks += blocks
        self.figures += tables.figures(section, blocks, columns)

    def remarks(self) -> list[str]:
        """What was asked for and is not there."""
        notes, (shipped, own) = [], self.published
        if methods := published.listed(run.method for run in self.runs if run.first_step):
            notes.append(
                f"{methods} took another run's weights, so only final scores are compared."
            )
        shown = {(run.method, run.task) for run in self.runs}
        waiting = (run.method for run in self.winners if (run.method, run.task) not in shown)
        if methods := published.listed(waiting):
            notes.append(f"On some task, the winner for {methods} has only the tuning seeds.")
        if methods := published.listed(run.method for run in self.winners if not run.entry):
            notes.append(f"No sweep here lists {methods}, so there is no command for more seeds.")
        for block in (each for each in self.blocks if self.baseline and len(each.baselines) != 1):
            found = "; ".join(block.baselines)
            cause = f"could be any of: {found}" if found else "has no finished runs"
            notes.append(f"On {block.scope} there is no comparison, as {self.baseline} {cause}.")
        if tasks := published.listed(score.task for score in own if score.task not in self.quoted):
            notes.append(f"Published scores are left out for tasks that have no row here: {tasks}.")
        if shipped and self.runs and self.quoted.isdisjoint(score.task for score in shipped):
            notes.append("The shipped scores are for none of these tasks.")
        return notes

    def texts(self) -> dict[str, str]:
        root = self.options.folder
        every = [part for own in self.chapters.values() for part in own if isinstance(part, Table)]
        markdown = [*map(formats.markdown, every)]
        markdown += [f"{formats.markdown_text(note)}\n" for note in self.notes]
        markdown += [f"- {formats.markdown_text(str(problem))}" for problem in self.problems]
        page = formats.template("report.html", autoescape=True)
        seeds = []
        for run in self.runs:
            kind, folder = run.kind.title + self.scoring, str(run.folder.relative_to(root))
            seeds.append((kind, run.method, run.task, run.seed, run.score, folder))
        texts = {
            "index.html": page.render(name=root.resolve().name, report=self).lstrip(),
            "scores.md": "\n".join([*markdown, ""]),
            "scores.tex": formats.latex(every),
            "paper.tex": formats.latex(self.paper),
            "runs.csv": formats.as_csv("kind method task seed score folder", seeds),
        }
        heading = "kind method task statistic value low high std seeds"
        texts["scores.csv"] = formats.as_csv(heading, self.figures)
        if self.choices:
            heading = "method setting task mean seeds chosen"
            texts["tuning.csv"] = formats.as_csv(heading, tuning.scores(self.choices))
            first = max(run.seed for run in self.scored) + 1
            more = self.options.more_seeds or [first, first + 1, first + 2]
            if script := tuning.more_seeds(self.winners, more, self.options.command):
                texts["more-seeds.sh"] = script
        return texts
