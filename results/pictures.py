"""Draw the README's picture and that of the cross-check, from the runs beside this file."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tables import COMPARED, HEADLINE, OTHERS, RESULTS, corls, latest, logged, sections

from onefile_rl.tools._report import plots

IMAGES = RESULTS.parent / "docs/images"


def beside_published() -> Figure:
    cells = latest("medium", "full")
    envs = sorted({env for env, _ in cells})
    names = {script: corls(*cell)[0] for (_, script), cell in cells.items()}
    colours = dict(zip([*map(names.get, HEADLINE), "AutoBRAC"], plots.COLOURS, strict=False))
    figure = plots.panels(envs, "Updates", "Score", colours)
    panels = dict(zip(envs, figure.axes, strict=True))
    for (env, _), (section, *cell) in cells.items():
        name, published = corls(section, *cell)
        curves = [run.evaluations for run in section.cells[*cell]]
        curves = [{step: score for step, score in curve.items() if step} for curve in curves]
        plots.draw_curve(panels[env], curves, 1, 0, colours[name])
        panels[env].axhline(float(published.split()[0]), color=colours[name], linestyle="--")
    for section in sections("autobrac"):
        for runs in section.cells.values():
            if runs[0].script == "autobrac" and runs[0].env in panels:
                curves = [run.evaluations for run in runs]
                plots.draw_curve(panels[runs[0].env], curves, 1, 0, colours["AutoBRAC"])
    for axes in figure.axes:
        axes.set(xscale="log", xlim=(8e3, 1.2e6))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def cross_check() -> Figure:
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    colours = dict(zip(["Ours", "CORL", "d3rlpy"], plots.COLOURS, strict=False))
    for row, script in zip(figure.subplots(len(OTHERS), len(COMPARED)), OTHERS, strict=True):
        for axes, (key, title) in zip(row, COMPARED.items(), strict=True):
            for whose in ["Ours", *OTHERS[script]]:
                curve = logged(script, whose, key)
                axes.plot(list(curve), list(curve.values()), color=colours[whose], label=whose)
            axes.set(title=f"{script}: {title}", xlabel="Updates")
        row[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    for name, figure in {"published": beside_published(), "cross-check": cross_check()}.items():
        figure.savefig(IMAGES / f"{name}.png", dpi=130)
