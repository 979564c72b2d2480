"""What a policy would do differently: its actions, and its imagined episodes, beside the logged."""

import io
import math
import warnings

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from onefile_rl.files import Json

from .episodes import Episodes
from .judge import Finding
from .verdict import describe

PER_ROW = 4  # panels
MOST_COLUMNS = 11  # of the observation, with the reward after them
MOST_CHOICES = 30  # the commonest
LOGGED, POLICY = "#888888", "#0072b2"


def names_of(logs: Episodes, kind: str, count: int) -> list[str]:
    return logs.spaces.get("names", {}).get(kind) or [f"{kind[:-1]} {k}" for k in range(count)]


def panels(figure: SubFigure, titles: list[str], width: int) -> list[Axes]:
    rows = math.ceil(len(titles) / width)
    return [figure.add_subplot(rows, width, k, title=x) for k, x in enumerate(titles, 1)]


def draw_actions(axes: list[Axes], logs: Episodes, finding: Finding) -> None:
    rows = logs.rows(logs.fitted)
    rows = rows[:: len(rows) // 2000 + 1]
    middle, radius = logs.action_scale()
    logged, ours = (middle + radius * x[rows].numpy() for x in (logs.action, finding.actions))
    for k, panel in enumerate(axes):
        panel.scatter(logged[:, k], ours[:, k], s=4, alpha=0.3, color=POLICY, linewidths=0)
        ends = middle[k] - radius[k], middle[k] + radius[k]
        panel.plot(ends, ends, color=LOGGED, linewidth=1)
        panel.set_xlabel(f"logged (mean {logged[:, k].mean():.4g})")
        panel.set_ylabel(f"policy (mean {ours[:, k].mean():.4g})")


def draw_choices(panel: Axes, logs: Episodes, finding: Finding) -> None:
    rows = logs.rows(logs.fitted)
    logged, ours = (100 * x[rows].mean(0).numpy() for x in (logs.action, finding.actions))
    shown = np.sort(np.argsort(-np.maximum(logged, ours))[:MOST_CHOICES])
    places = np.arange(len(shown))
    panel.bar(places - 0.2, logged[shown], 0.4, color=LOGGED, label="logged")
    panel.bar(places + 0.2, ours[shown], 0.4, color=POLICY, label="policy")
    labels = logs.spaces.get("choices", range(logs.choices))
    panel.set_xticks(places, [str(labels[k])[:20] for k in shown], rotation=30 * (len(shown) > 8))
    panel.set_ylabel("% of the logged situations")
    panel.legend(frameon=False)


def draw_episodes(axes: list[Axes], logs: Episodes, finding: Finding) -> None:
    for k, episode in enumerate(finding.imagined.starts[: finding.imagined.shown.shape[1]]):
        rows = slice(logs.first[episode], logs.first[episode] + logs.lengths[episode])
        shown = torch.from_numpy(finding.imagined.shown[:, k])
        pairs = {
            "logged": (logs.obs[rows], logs.reward[rows], LOGGED),
            "imagined": (shown[:, :-1], shown[:, -1], POLICY),
        }
        for label, (obs, reward, colour) in pairs.items():
            columns = np.c_[logs.raw_obs(obs)[:, :MOST_COLUMNS], reward]
            for panel, column in zip(axes, columns.T, strict=True):
                panel.plot(column, color=colour, linewidth=1, label=None if k else label)
                panel.set_xlabel("step")
    axes[0].legend(frameon=False)


@matplotlib.rc_context({"text.parse_math": False, "font.size": 9})  # a name may hold a $
def draw(logs: Episodes, finding: Finding, result: Json) -> bytes:
    actions = names_of(logs, "actions", 1 if logs.choices else logs.action.shape[1])
    columns = names_of(logs, "observations", logs.obs.shape[1])[:MOST_COLUMNS]
    columns = [*columns, logs.spaces.get("names", {}).get("reward", "reward")]
    width = len(columns) if len(columns) <= PER_ROW + 1 else PER_ROW
    heights = [math.ceil(len(titles) / width) + 0.15 for titles in (actions, columns)]
    figure = Figure((max(3 * width, 9), 2.6 * sum(heights) + 0.4), layout="constrained")
    figure.suptitle(f"{result['verdict'].capitalize()}. {describe(result)}", fontweight="bold")
    grid = figure.add_gridspec(2, height_ratios=heights)
    upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    if logs.choices:
        upper.suptitle("How often it would take each action, and how often the logs did.")
        draw_choices(upper.add_subplot(title=actions[0]), logs, finding)
    else:
        upper.suptitle(
            "Its action in each logged situation. On the grey line it is the logged one."
        )
        draw_actions(panels(upper, actions, width), logs, finding)
    lower.suptitle("Its imagined episodes, and the logged ones that began at the same rows.")
    draw_episodes(panels(lower, columns, width), logs, finding)
    png = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about characters that the font lacks
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
