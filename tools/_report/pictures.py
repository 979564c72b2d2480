"""Which pictures the report has, what goes into each, and their captions."""

import base64
import contextlib
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from _report import labels, metrics, plots
from _report.comparison import Block, Section
from _report.naming import Naming
from _report.plots import Band, Scatter
from _report.runs import Run, group
from _report.score_tables import scope
from _sweep.manifest import UserError

FILE = r"(curves|metric|sensitivity|aggregates|profiles)-\d+\.(png|pdf)"
UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}


class Picture(NamedTuple):
    name: str
    caption: str
    width: int  # on the page
    files: dict[str, bytes]

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.files["png"]).decode()


def in_pages(tasks: list[str]) -> list[list[str]]:
    return [tasks[first : first + plots.PANELS] for first in range(0, len(tasks), plots.PANELS)]


def find_metrics(wanted: Sequence[str], runs: list[Run]) -> list[str]:
    """A metric may go without its group: q_loss is train/q_loss."""
    if not wanted:
        return []
    whole = (run for run in runs if metrics.FILE not in run.damage)
    samples = group(whole, lambda run: (run.method_key, run.task_key)).values()
    logged = sorted({name for same in samples for name in metrics.names(same[0].folder)})
    found = []
    for word in wanted:
        names = [word] if word in logged else [name for name in logged if name.partition("/")[2] == word]
        if not names:
            hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(word, logged, n=1))
            raise UserError(f"--plot {word} was not logged.{hint} These were: {', '.join(logged) or 'none'}")
        found += names
    return list(dict.fromkeys(found))


def read_curves(runs: list[Run], metric: str | None) -> list[metrics.Curve]:
    """Damage that shows only now is added to the run's own."""
    if metric is None:
        return [run.evaluations for run in runs]
    found = []
    for run in (run for run in runs if metrics.FILE not in run.damage):
        try:
            found.append(metrics.series(run.folder, metric))
        except metrics.Damaged as error:
            run.damage[metrics.FILE] = str(error)
    return [curve for curve in found if len(curve.steps)]


def swept_values(runs: list[Run]) -> dict[str, dict[str, Scatter]]:
    """For one family: by setting and then task, where that setting took several values there."""
    found: dict[str, dict[str, Scatter]] = {}
    for task, same in group(runs, lambda run: run.task).items():
        methods = list(group(same, lambda run: run.method).values())
        for key in sorted(labels.differing([method[0].settings for method in methods])):
            scatter: Scatter = {}
            for own in methods:
                scatter.setdefault(labels.used(own[0], key), []).append(np.array([run.score for run in own]))
            if len(scatter) > 1:
                found.setdefault(key, {})[task] = scatter
    return found


def value_order(value: str) -> tuple[float, str]:
    with contextlib.suppress(ValueError):
        return float(value), ""
    return np.inf, value


class Gallery:
    """Numbers the pictures of each kind."""

    def __init__(self, baseline: str | None, against: str) -> None:
        self.baseline, self.against = baseline, against
        self.counts: Counter[str] = Counter()

    def add(self, kind: str, caption: str, figure: Figure, drawn: int, methods: int, number: int = 0) -> Picture:
        self.counts[kind] += 1
        some = f" It shows the best {drawn} of {methods} methods." if drawn < methods else ""
        name = f"{kind}-{number or self.counts[kind]}"
        return Picture(name, caption + some, round(100 * figure.get_figwidth()), plots.render(figure))

    def x_axis(self, section: Section) -> tuple[str, int]:
        """Its label, and the seconds in its unit."""
        if self.against == "steps":
            return "Steps", 1
        longest = max((run.args["steps"] / run.speed for run in section.runs if run.speed), default=0)
        unit = next((unit for unit, seconds in UNITS.items() if longest >= 3 * seconds), "seconds")
        return f"Training time ({unit})", UNITS[unit]

    def band(self, runs: list[Run], metric: str | None, unit: int) -> Band | None:
        """Against time, a step takes the mean of the seeds' times, so each point is still over the same seeds."""
        paces = [1 / run.speed for run in runs if run.speed] if self.against == "time" else [1]
        curves = read_curves(runs, metric)
        if not (curves and paces):
            return None
        band, scale = plots.mean_curve(curves), float(np.mean(paces)) / unit
        return band._replace(x=band.x * scale, switch=runs[0].switch * scale)

    def curves(self, section: Section, metric: str | None = None) -> Iterator[Picture]:
        """Of a logged metric, or else of the evaluations."""
        xlabel, unit = self.x_axis(section)
        for tasks in in_pages(section.tasks):
            methods = [method for method in section.methods if any((method, task) in section.cells for task in tasks)]
            colours = plots.palette(section, tasks, methods, self.baseline)
            bands: dict[str, dict[str, Band]] = {}
            for task in tasks:
                for method in (method for method in colours if (method, task) in section.cells):
                    if band := self.band(section.cells[method, task], metric, unit):
                        bands.setdefault(task, {})[method] = band
            if not bands:
                continue
            caption = f"{metric or 'Evaluations'} during training: the mean of the seeds, ± one standard deviation."
            if any(band.switch for own in bands.values() for band in own.values()):
                caption += " A dashed line marks the switch from offline to online."
            if self.against == "time":
                caption += " Time is steps over the runs' mean speed, without evaluations."
            drawn = {
                method: colour for method, colour in colours.items() if any(method in own for own in bands.values())
            }
            figure = plots.curves(bands, drawn, xlabel, metric or section.kind.title)
            yield self.add("metric" if metric else "curves", caption, figure, len(colours), len(methods))

    def sensitivity(self, section: Section, naming: Naming, seeds: str) -> Iterator[Picture]:
        """For each setting that was swept, with a line for each script that it was swept for."""
        swept: dict[str, dict[str, dict[str, Scatter]]] = {}  # by setting, task and family
        for family in group(section.runs, lambda run: run.family_key).values():
            codes = {run.code for run in section.runs if run.script == family[0].script}
            name = naming.of(labels.family_label(family[0], codes, []))
            for key, by_task in swept_values(family).items():
                for task, scatter in by_task.items():
                    swept.setdefault(key, {}).setdefault(task, {})[name] = scatter
        for key, tasks in swept.items():
            names = list(dict.fromkeys(name for own in tasks.values() for name in own))
            colours = {name: plots.COLOURS[k % len(plots.COLOURS)] for k, name in enumerate(names)}
            values = {value for own in tasks.values() for scatter in own.values() for value in scatter}
            caption = f"Sensitivity to {key}, on {seeds}. A dot is a run, and a line the mean over other settings."
            for page in in_pages([task for task in section.tasks if task in tasks]):
                scatters = {naming.of(task): tasks[task] for task in page}
                figure = plots.sensitivity(scatters, sorted(values, key=value_order), colours, key, section.title)
                yield self.add("sensitivity", caption, figure, len(names), len(names))

    def comparison(self, block: Block, number: int) -> Iterator[Picture]:
        colours = plots.palette(block.section, block.tasks, block.methods, block.baseline)
        counts = len(colours), len(block.methods)
        caption = "Bars are 95% intervals, where seeds allow."
        yield self.add("aggregates", caption, plots.aggregates(block, colours), *counts, number)
        if block.iqm:
            caption = f"Performance profiles over {scope(block)}, with pointwise 95% bands where seeds allow."
            yield self.add("profiles", caption, plots.profiles(block, colours), *counts, number)
