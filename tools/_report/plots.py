"""The report's pictures."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from _report import estimates
from _report.comparison import Block, Section, matches
from _report.results import Run

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31", "#7b52ab", "#888888"]
PANELS = 12  # in one picture of learning curves
matplotlib.rcParams.update({"text.parse_math": False, "font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42})
matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.3})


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
    columns = max(1, int(figure.get_figwidth() / (0.6 + 0.075 * min(45, max(map(len, labels))))))
    lines = [Line2D([], [], color=colour, linewidth=2) for colour in colours.values()]
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(labels) / columns))


def mean_curve(runs: list[Run]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, mean and standard deviation. Every point is over the same seeds, interpolated where their steps differ:
    those that were evaluated during training, if any were."""
    curves = [run.curve() for run in runs]
    curves = [(x, y) for x, y in curves if len(x) > 1] or curves
    steps = np.unique(np.concatenate([x for x, _ in curves]))
    steps = steps[steps >= min(max(x[0] for x, _ in curves), steps[-1])]
    scores = np.array([np.interp(steps, x, y) for x, y in curves])
    return steps, scores.mean(0), scores.std(0, ddof=min(1, len(curves) - 1))


def learning_curves(section: Section, tasks: list[str], colours: dict[str, str]) -> Figure:
    columns = min(3, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(6.5, 3.3 * columns), 3.2 if rows == 1 else 2.4 * rows), layout="constrained")
    for k, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, k + 1, title=textwrap.fill(task, 45), xlabel="Steps")
        for method, colour in (pair for pair in colours.items() if (pair[0], task) in section.cells):
            steps, mean, spread = mean_curve(section.cells[method, task])
            axes.plot(steps, mean, color=colour, marker="o", markersize=4, markevery=[-1])
            axes.fill_between(steps, mean - spread, mean + spread, color=colour, alpha=0.13, linewidth=0)
        axes.set_xlim(left=0)
        axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=EngFormatter(sep=""))
        axes.set_ylabel("" if k % columns else section.kind.title)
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
    panels = {f"IQM of {block.section.kind.title}": block.iqm, f"P(beats {block.baseline})": block.improvement}
    panels = {title: found for title, found in panels.items() if found}
    figure = Figure(figsize=(3.2 + 3.3 * len(panels), 0.9 + 0.32 * len(colours)), layout="constrained")
    for axes, (title, found) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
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
    axes = figure.add_subplot(xlabel=f"{block.section.kind.title}, τ", ylabel="Share of runs above τ")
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
        figure.savefig(png, format="png", dpi=130)
        figure.set_layout_engine("none")  # working it out is most of the time
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
