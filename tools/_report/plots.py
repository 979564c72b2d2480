"""The report's pictures."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from onefile_rl.messages import UserError

from . import FACTS, estimates, labels
from .comparison import Block, Section
from .runs import Curve, Run, group

COLOURS: list[str] = FACTS["colours"]
PANELS = 12  # in one picture
MOST_POINTS = 300  # of a curve
matplotlib.rcParams.update(FACTS["matplotlib"])


class Picture(NamedTuple):
    kind: str
    caption: str
    figure: Figure


def palette(section: Section, methods: list[str], baseline: str | None) -> dict[str, str]:
    """A method keeps its colour throughout. Of too many, only the baseline and the best show."""
    if len(section.methods) <= len(COLOURS):
        return {method: COLOURS[section.methods.index(method)] for method in methods}
    places: dict[str, list[float]] = {}
    for means in (section.means([task]) for task in section.tasks):
        for place, method in enumerate(sorted(means, key=lambda method: -means[method].value)):
            places.setdefault(method, []).append((place + 0.5) / len(means))
    favoured = labels.matches(baseline, methods)[:1]
    best = sorted(methods, key=lambda method: (method not in favoured, np.mean(places[method])))
    return dict(zip(sorted(best[: len(COLOURS)], key=methods.index), COLOURS, strict=False))


def panels(titles: list[str], xlabel: str, ylabel: str, colours: dict[str, str]) -> Figure:
    """A grid of empty axes, over a legend."""
    rows, columns = math.ceil(len(titles) / 3), min(3, len(titles))
    names = [textwrap.fill(name, 45) for name in colours]
    width = max(6.5, 3.3 * columns)
    across = max(1, int(width / (0.7 + 0.08 * min(45, max(map(len, names))))))
    legend = 0.22 * max(name.count("\n") + 1 for name in names) * math.ceil(len(names) / across)
    figure = Figure(figsize=(width, max(3.2, 2.4 * rows) + legend), layout="constrained")
    for k, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, k + 1, xlabel=xlabel)
        axes.set_title(textwrap.fill(title, 36), y=1)  # or its place is searched for at each draw
        axes.set_ylabel("" if k % columns else textwrap.fill(ylabel, 30))
    lines = [Line2D([], [], color=colour, linewidth=2) for colour in colours.values()]
    figure.legend(lines, names, loc="outside lower center", ncols=across, frameon=False)
    return figure


def pages(tasks: list[str]) -> list[list[str]]:
    return [tasks[first : first + PANELS] for first in range(0, len(tasks), PANELS)]


def mean_curve(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, means and deviations. Every point is over the same seeds, interpolated if need be."""
    curves = [curve for curve in curves if len(curve) > 1] or curves
    steps = np.array(sorted({step for curve in curves for step in curve}))
    steps = steps[steps >= max(map(min, curves))]
    values = np.array([np.interp(steps, list(curve), list(curve.values())) for curve in curves])
    parts = np.array_split(np.vstack([steps, values]), min(len(steps), MOST_POINTS), axis=1)
    points = np.transpose([part.mean(1) for part in parts])  # a long curve's neighbours are merged
    return points[0], points[1:].mean(0), points[1:].std(0, ddof=min(1, len(curves) - 1))


def minutes_a_step(runs: list[Run]) -> float:
    if paces := [1 / 60 / run.speed for run in runs if run.speed]:
        return float(np.mean(paces))
    raise UserError(f"--against time: {runs[0].method} recorded no speed on {runs[0].task}")


def draw_curve(axes: Axes, seeds: list[Curve], pace: float, switch: int, colour: str) -> None:
    steps, mean, std = mean_curve(seeds)
    axes.plot(steps * pace, mean, color=colour, marker="o", markersize=4, markevery=[-1])
    axes.fill_between(steps * pace, mean - std, mean + std, color=colour, alpha=0.13, linewidth=0)
    if switch:
        axes.axvline(switch * pace, color=colour, linestyle="--", linewidth=1)


def curves(section: Section, metric: str, baseline: str | None, timed: bool) -> Iterator[Picture]:
    """Of a logged metric, or else of the evaluations."""
    found = {}
    for cell, runs in section.cells.items():
        if own := list(filter(None, (r.logged(metric) if metric else r.evaluations for r in runs))):
            found[cell] = own
    in_main_loop = metric.partition("/")[0] in ("", "eval", "train", "episode")
    timed = timed and in_main_loop  # a phase counts steps of its own, at a speed that is not known
    caption = f"{metric or 'Evaluations'} in training: the seeds' mean, ± one standard deviation."
    if in_main_loop and any(run.switch for run in section.runs):
        caption += " A dashed line marks the switch from offline to online."
    xlabel = "Training time (minutes)" if timed else "Steps"
    for tasks in pages([task for task in section.tasks if any(task == t for _, t in found)]):
        methods = [each for each in section.methods if any((each, t) in found for t in tasks)]
        colours = palette(section, methods, baseline)
        figure = panels(tasks, xlabel, metric or section.kind.title, colours)
        for axes, task in zip(figure.axes, tasks, strict=True):
            for method, colour in colours.items():
                if own := found.get((method, task), []):
                    runs = section.cells[method, task]
                    pace = minutes_a_step(runs) if timed else 1
                    draw_curve(axes, own, pace, runs[0].switch * in_main_loop, colour)
            axes.set_xlim(left=0)
            axes.xaxis.set_major_locator(MaxNLocator(5))
            if not timed:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        yield Picture("metric" if metric else "curves", caption, figure)


def sensitivity(section: Section, names: labels.Names, baseline: str | None) -> Iterator[Picture]:
    """For each setting that was swept, with a line for each script that it was swept for, and a
    level one for a baseline that has none."""
    swept: dict[str, list[list[Run]]] = {}
    for same in group(section.runs, lambda run: (run.family_key, run.task)).values():
        for key in sorted(labels.differing([run.settings for run in same])):
            if len({labels.used([run], key) for run in same}) > 1:
                swept.setdefault(key, []).append(same)
    for key, lines in swept.items():
        values = {labels.used([run], key) for same in lines for run in same}
        ticks = sorted(values, key=labels.natural_order)
        scripts = dict.fromkeys(labels.renamed(same[0].version, names) for same in lines)
        colours = {name: COLOURS[k % len(COLOURS)] for k, name in enumerate(scripts)}
        drawn = {run.method for same in lines for run in same}
        level = [each for each in labels.matches(baseline, section.methods) if each not in drawn]
        level = level if len(level) == 1 else []
        colours |= dict.fromkeys(level, "#555555")
        on_task = group(lines, lambda same: same[0].task)
        for tasks in pages([task for task in section.tasks if task in on_task]):
            figure = panels(tasks, key, section.title, colours)
            for axes, task in zip(figure.axes, tasks, strict=True):
                for same in on_task[task]:
                    colour = colours[labels.renamed(same[0].version, names)]
                    draw_scatter(axes, same, key, ticks, colour)
                for method in (each for each in level if (each, task) in section.cells):
                    mean = section.scores(method, [task])[0].mean()
                    axes.axhline(mean, color=colours[method], linestyle="--")
                crowded = len(ticks) * (2 + max(map(len, ticks))) > 36
                wrapped = [textwrap.fill(tick, 20) for tick in ticks]
                axes.set_xticks(range(len(ticks)), wrapped, rotation=90 if crowded else 0)
            caption = f"Sensitivity to {key}. Dots are runs, and lines means over other settings."
            caption += " The dashed line is the baseline's mean." * bool(level)
            yield Picture("sensitivity", caption, figure)


def draw_scatter(axes: Axes, runs: list[Run], key: str, ticks: list[str], colour: str) -> None:
    """Even spacing suits a geometric grid and words alike."""
    places = group(runs, lambda run: ticks.index(labels.used([run], key)))
    means = {}
    for place, own in sorted(places.items()):
        settings = group(own, lambda run: run.setting).values()
        means[place] = np.mean([np.mean([run.score for run in same]) for same in settings])
        axes.scatter([place] * len(own), [run.score for run in own], 4, colour, alpha=0.3)
    axes.plot(list(means), list(means.values()), "o-", color=colour, markersize=4)


def aggregates(block: Block, colours: dict[str, str]) -> Picture:
    size = 3.2 + 3.3 * len(block.columns), 1 + 0.4 * len(colours)
    figure = Figure(figsize=size, layout="constrained")
    figure.subplots(1, len(block.columns), sharey=True)
    for axes, (title, column) in zip(figure.axes, block.columns.items(), strict=True):
        for row, (method, colour) in enumerate(colours.items()):
            if found := column.get(method):
                low, high = found.interval or (found.value, found.value)
                axes.hlines(row, low, high, color=colour, linewidth=7, alpha=0.4)
                axes.plot(found.value, row, "o", color=colour, clip_on=False)
        axes.set_yticks(range(len(colours)), [textwrap.fill(method, 40) for method in colours])
        xlabel = f"IQM of {block.section.title}" if column is block.iqm else title
        axes.set(xlabel=textwrap.fill(xlabel, 45), ylim=(len(colours) - 0.5, -0.5))
        if column is block.improvement:
            axes.set_xlim(0, 1)
            axes.axvline(0.5, color="grey", linestyle=":")
    return Picture("aggregates", "Bars are 95% intervals, where seeds allow.", figure)


def profiles(block: Block, colours: dict[str, str]) -> Picture:
    figure = panels([""], f"{block.section.title}, τ", "Share of runs above τ", colours)
    scores = np.concatenate([each for method in colours for each in block.scores[method]])
    margin = 0.05 * (np.ptp(scores) or 1)
    thresholds = np.linspace(scores.min() - margin, scores.max() + margin, 150)
    for method, colour in colours.items():
        share, band = estimates.profile(block.scores[method], thresholds)
        figure.axes[0].step(thresholds, share, where="mid", color=colour)
        if band:
            figure.axes[0].fill_between(thresholds, *band, step="mid", color=colour, alpha=0.13)
    caption = f"Performance profiles over {block.scope}, with 95% bands where seeds allow."
    return Picture("profiles", caption, figure)


def render(figure: Figure) -> dict[str, bytes]:
    """A PNG for the page, and a PDF for a paper."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about characters that the font lacks
        figure.savefig(png, format="png", dpi=130)
        figure.set_layout_engine(None)  # or the second save would work it out again
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
