"""The report's pictures."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from _report import estimates
from _report.comparison import Block, Section
from _report.metrics import Curve
from _report.naming import matches

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31", "#7b52ab", "#888888"]
COLOURS += ["#9c1131", "#9acd32"]
PANELS = 12  # in one picture
MOST_POINTS = 300  # of a curve
matplotlib.rcParams.update({"text.parse_math": False, "font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.3})


class Band(NamedTuple):
    """One method's curve on one task."""

    x: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    switch: float = 0  # from offline to online


Scatter = dict[str, list[np.ndarray]]  # for each value of a setting, the seeds' scores with each choice of the others


def palette(section: Section, tasks: list[str], methods: list[str], baseline: str | None) -> dict[str, str]:
    """A method keeps its colour from picture to picture. With too many for that, the baseline and the best get one."""
    if len(section.methods) <= len(COLOURS):
        return {method: COLOURS[section.methods.index(method)] for method in methods}
    places = defaultdict(list)
    for task in tasks:
        means = {method: section.scores(method, [task])[0].mean() for method in section.covering([task])}
        for place, method in enumerate(sorted(means, key=means.__getitem__, reverse=True)):
            places[method].append((place + 0.5) / len(means))
    favoured = matches(baseline, methods)[:1]
    best = sorted(methods, key=lambda method: (method not in favoured, np.mean(places[method])))[: len(COLOURS)]
    return dict(zip((method for method in methods if method in best), COLOURS, strict=False))


def add_legend(figure: Figure, colours: dict[str, str]) -> None:
    labels = [textwrap.fill(method, 45) for method in colours]
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.08 * min(45, max(map(len, labels))))))
    lines = [Line2D([], [], color=colour, linewidth=2) for colour in colours.values()]
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
    tallest = 1 + max(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.22 * tallest * math.ceil(len(labels) / columns))


def mean_curve(curves: list[Curve]) -> Band:
    """Every point is over the same seeds, interpolated where their steps differ: those with more than a final point,
    if any have. A long curve, such as that of every episode's return, is averaged over neighbouring points."""
    curves = [curve for curve in curves if len(curve.steps) > 1] or curves
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[steps >= max(curve.steps[0] for curve in curves)]
    values = np.array([np.interp(steps, *curve) for curve in curves])
    if len(steps) > MOST_POINTS:
        starts = np.linspace(0, len(steps), MOST_POINTS, endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(steps))
        steps = np.add.reduceat(steps, starts) / sizes
        values = np.add.reduceat(values, starts, axis=1) / sizes
    return Band(steps, values.mean(0), values.std(0, ddof=min(1, len(curves) - 1)))


def grid(count: int) -> Figure:
    rows = math.ceil(count / 3)
    return Figure(figsize=(max(6.5, 3.3 * min(3, count)), 3.2 if rows == 1 else 2.4 * rows), layout="constrained")


def panels(figure: Figure, tasks: list[str], xlabel: str, ylabel: str) -> Iterator[Any]:
    columns = min(3, len(tasks))
    for k, task in enumerate(tasks):
        axes = figure.add_subplot(math.ceil(len(tasks) / columns), columns, k + 1, xlabel=xlabel)
        axes.set_title(textwrap.fill(task, 36), y=1)  # with a position, it need not be searched for at every draw
        axes.set_ylabel("" if k % columns else textwrap.fill(ylabel, 30))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        yield axes


def curves(bands: dict[str, dict[str, Band]], colours: dict[str, str], xlabel: str, ylabel: str) -> Figure:
    """`bands` are by task, then method."""
    figure = grid(len(bands))
    for axes, own in zip(panels(figure, list(bands), xlabel, ylabel), bands.values(), strict=True):
        for method, (x, mean, spread, switch) in own.items():
            colour = colours[method]
            axes.plot(x, mean, color=colour, marker="o", markersize=4, markevery=[-1])
            axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.13, linewidth=0)
            if switch:
                axes.axvline(switch, color=colour, linestyle="--", linewidth=1)
        for artist in axes.lines + axes.collections:
            artist.set_in_layout(False)  # they are clipped to the axes, and measuring them is slow
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        if xlabel == "Steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(figure, colours)
    return figure


def sensitivity(
    scatters: dict[str, dict[str, Scatter]], values: list[str], colours: dict[str, str], xlabel: str, ylabel: str
) -> Figure:
    """`scatters` are by task, then method. Even spacing suits a geometric grid and words alike."""
    figure = grid(len(scatters))
    ticks = [textwrap.fill(value, 20) for value in values]
    crowded = len(values) * (2 + max(map(len, values))) > 36
    for axes, own in zip(panels(figure, list(scatters), xlabel, ylabel), scatters.values(), strict=True):
        for method, scatter in own.items():
            x = [k for k, value in enumerate(values) if value in scatter]
            settings = [scatter[values[k]] for k in x]
            means = [np.mean([scores.mean() for scores in same]) for same in settings]
            axes.plot(x, means, color=colours[method], marker="o", markersize=4)
            dots = [(k, score) for k, same in zip(x, settings, strict=True) for score in np.concatenate(same)]
            axes.plot(*np.transpose(dots), ".", color=colours[method], alpha=0.3, markersize=4)
        axes.set_xticks(range(len(values)), ticks, rotation=90 if crowded else 0)
        axes.set_xlim(-0.5, len(values) - 0.5)
    add_legend(figure, colours)
    return figure


def draw_estimates(axes: Any, found: dict[str, estimates.Estimate], colours: dict[str, str]) -> None:
    for row, (method, colour) in enumerate(colours.items()):
        if method in found:
            if interval := found[method].interval:
                axes.plot(interval, [row, row], color=colour, linewidth=7, alpha=0.4, solid_capstyle="butt")
            axes.plot(found[method].value, row, "o", color=colour, clip_on=False)
    axes.set_yticks(range(len(colours)), [textwrap.fill(method, 40) for method in colours])
    axes.set_ylim(len(colours) - 0.5, -0.5)


def aggregates(block: Block, colours: dict[str, str]) -> Figure:
    shown = {f"IQM of {block.section.title}": block.iqm, f"P(beats {block.baseline})": block.improvement}
    shown = {title: found for title, found in shown.items() if found}
    tallest = max(2, *(len(textwrap.wrap(method, 40)) for method in colours))
    figure = Figure(figsize=(3.2 + 3.3 * len(shown), 1 + 0.16 * tallest * len(colours)), layout="constrained")
    row = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, (title, found) in zip(row, shown.items(), strict=True):
        draw_estimates(axes, found, colours)
        axes.set_xlabel(textwrap.fill(title, 45))
        if found is block.improvement:
            axes.set_xlim(0, 1)
            axes.axvline(0.5, color="grey", linestyle=":")
    return figure


def profiles(block: Block, colours: dict[str, str]) -> Figure:
    figure = Figure(figsize=(6.5, 3.2), layout="constrained")
    scores = np.concatenate([each for method in colours for each in block.scores(method)])
    margin = 0.05 * (np.ptp(scores) or 1)
    thresholds = np.linspace(scores.min() - margin, scores.max() + margin, 150)
    axes = figure.add_subplot(xlabel=textwrap.fill(f"{block.section.title}, τ", 80), ylabel="Share of runs above τ")
    for method, colour in colours.items():
        share, band = estimates.profile(block.scores(method), thresholds)
        axes.step(thresholds, share, where="mid", color=colour)
        if band:
            axes.fill_between(thresholds, *band, step="mid", color=colour, alpha=0.13, linewidth=0)
    add_legend(figure, colours)
    return figure


def render(figure: Figure) -> dict[str, bytes]:
    """A PNG for the page, and a PDF for a paper."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about characters in a label that the font lacks
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)  # or each save would work it out again, which is most of the time
        figure.savefig(png, format="png", dpi=130)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
