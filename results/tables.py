"""Write the tables of scores and timings in README.md and the docs from the files beside this.

A page asks for a table with a comment on the line above it, which names parts of results/:

    <!-- scores: kitchen door -->          a row for each method on each task
    <!-- headline: medium full -->         BC, TD3+BC and IQL; a later folder's runs come first
    <!-- cloning: autobrac medium -->      the first folder's method, beside any BC on the same file
    <!-- versus: kitchen pen -->           how far TC-IQL and A-STAR are ahead of their parent
    <!-- training: classic -->             the last training episodes' returns, beside CleanRL's
    <!-- cross: cql edac -->               how those scripts' logs in cross-check/ end
    <!-- speed: speed.txt -->              the timings that benchmarks/speed.py printed
    <!-- timings: waits.csv -->            the table that another program in benchmarks/ printed
"""

import csv
import json
import re
from pathlib import Path

import numpy as np
from scipy import stats

from onefile_rl.tools._report import comparison, estimates, labels, published, results, tables
from onefile_rl.tools._report.comparison import Section
from onefile_rl.tools._report.runs import Run, group

RESULTS = Path(__file__).resolve().parent
DOCS = [RESULTS.parent / "README.md", *sorted(RESULTS.parent.glob("docs/*.md"))]
KINDS = "scores|headline|cloning|training|cross|versus|speed|timings"
MARKED = re.compile(rf"(<!-- ({KINDS}): (.+) -->\n)(?:\|.*\n)*")
PAGES = [page for page in DOCS if MARKED.search(page.read_text("utf-8"))]
HEADLINE = ("bc", "td3_bc", "iql")
PARENTS = {"tc_iql_adroit": "custom_adroit", "astar_iql_adroit": "custom_adroit"}
OTHERS = {"cql": ["CORL", "d3rlpy"], "rebrac": ["d3rlpy"], "edac": ["CORL"]}  # of cross_check.py
COMPARED = {
    "train/q": "Q",
    "train/critic_loss": "Critics' loss",
    "train/actor_loss": "Actor's loss",
    "eval/score": "Score",
}
CLEANRL = {  # its training returns over three seeds, from docs.cleanrl.dev
    ("CartPole-v1", "ppo_discrete"): "490 ± 6",
    ("CartPole-v1", "dqn"): "489 ± 16",
    ("CartPole-v1", "pqn"): "495 ± 7",
    ("Acrobot-v1", "ppo_discrete"): "-86 ± 1",
    ("Acrobot-v1", "dqn"): "-92 ± 7",
    ("Acrobot-v1", "pqn"): "-96 ± 6",
    ("HalfCheetah-v4", "ppo_continuous"): "1443 ± 46",
    ("Hopper-v4", "ppo_continuous"): "2383 ± 272",
    ("Walker2d-v4", "ppo_continuous"): "2288 ± 572",
}
OUR_TIME = re.compile(r"ours +([\d.]+) ms a step, peak +(\d+) MB")
COMMIT = re.compile(r"[0-9a-f]{7,40}|[\d.]+")  # or a release
RATIO = re.compile(r"(\S+) +[\d.]+ ms a step.*ours is ([\d.]+)× as fast (\(.+\))")


def sections(folder: str) -> list[Section]:
    runs, problems = results.collect(RESULTS / folder)
    if problems or not runs or any(run.damage for run in runs):
        raise SystemExit(f"results/{folder} is missing or damaged; tools/report.py says how")
    return comparison.sections(runs, "", {run.task: 0 for run in runs})


def ours(section: Section, method: str, task: str) -> str:
    mean, spread = section.means([task])[method].value, section.spread(method, [task])
    return " ".join(tables.figure(mean, spread, None, 1)[:2]).strip()


def corls(section: Section, method: str, task: str) -> tuple[str, str]:
    """The name under which CORL publishes this script's score on the task, and that score."""
    script = published.simple(section.cells[method, task][0].script)
    for name, column in published.columns(section, *published.find([])).items():
        if published.simple(name) == script and task in column:
            cell = tables.published_cell(column, [task], 1)
            return name, f"{cell.text.rstrip('†‡')} {cell.spread}".strip()
    return "", ""


def flags(run: Run) -> list[str]:
    """Those that it was given and that decide its result, as they are typed."""
    words = []
    for key in sorted(run.settings.keys() & run.flags.keys()):
        flag, value = key.replace("_", "-"), run.flags[key]
        switch = f"--{flag}" if value else f"--no-{flag}"
        words.append(switch if isinstance(value, bool) else f"--{flag} {labels.spell(value)}")
    return words


def scores(*folders: str) -> list[dict[str, str]]:
    """The flags that all the runs of a task's folders share are left to the page's command."""
    cells = [(each, cell) for name in folders for each in sections(name) for cell in each.cells]
    rows = []
    for env, own in group(cells, lambda pair: pair[0].cells[pair[1]][0].env).items():
        runs = [section.cells[cell][0] for section, cell in own]
        shared = set.intersection(*(set(flags(run)) for section, _ in own for run in section.runs))
        for run, (section, (method, task)) in zip(runs, own, strict=True):
            words = [f"--dataset {run.data}"] if len({each.sha256 for each in runs}) > 1 else []
            words += [word for word in flags(run) if word not in shared]
            offline = section.figure(method, [task], "offline")
            interval = section.means([task])[method].interval or ()
            row = {
                "Task": env if run is runs[0] else "",
                "Script and flags": f"`{' '.join([run.script, *words])}`",
                "At the switch": "" if offline is None else f"{offline:.1f}",
                "Score": ours(section, method, task),
                "Seeds": str(len(section.cells[method, task])),
                "95% interval": " to ".join(f"{end:.1f}" for end in interval),
                "CORL's": corls(section, method, task)[1],
            }
            rows.append(row)
    return rows


def latest(*folders: str) -> dict[tuple[str, str], tuple[Section, str, str]]:
    """For each task and headline script, its cell in the last of the folders that has one."""
    return {
        (runs[0].env, runs[0].script): (section, *cell)
        for name in folders
        for section in sections(name)
        for cell, runs in section.cells.items()
        if runs[0].script in HEADLINE
    }


def headline(*folders: str) -> list[dict[str, str]]:
    cells = latest(*folders)
    rows = []
    for env, script in sorted(cells, key=lambda key: (key[0], HEADLINE.index(key[1]))):
        section, method, task = cell = cells[env, script]
        runs = section.cells[method, task]
        name, theirs = corls(*cell)
        if (precision := runs[0].args.get("precision", "float32")) != "float32":
            name += f" ({precision})"
        row = {"Dataset": env, "Method": name, "Updates": f"{runs[0].args['steps']:,}"}
        rows.append(row | {"Seeds": str(len(runs)), "Score": ours(*cell), "CORL's": theirs})
    return rows


def logged(script: str, whose: str, key: str) -> dict[int, float]:
    """From the logs of benchmarks/cross_check.py."""
    log = RESULTS / f"cross-check/{script}-{whose.lower()}-seed0.jsonl"
    lines = log.read_text("utf-8").splitlines()
    return {row["step"]: row[key] for row in map(json.loads, lines) if key in row}


def cross(*scripts: str) -> list[dict[str, str]]:
    """Means over the last fifth of a run."""
    rows = []
    for script in scripts:
        for whose in ["Ours", *OTHERS[script]]:
            steps = max(logged(script, whose, "train/q"))
            row = {"Script": f"`{script}`", "Updates": f"{steps:,}", "Whose": whose}
            for key, title in COMPARED.items():
                late = [x for step, x in logged(script, whose, key).items() if step > 0.8 * steps]
                row[title] = f"{np.mean(late):.1f}"
            rows.append(row)
    return rows


def training(*folders: str) -> list[dict[str, str]]:
    """A variant of PPO is compared with it: the difference of the means, and Welch's interval."""
    runs = [run for name in folders for each in sections(name) for run in each.runs]
    cells = group(sorted(runs, key=lambda run: run.env), lambda run: (run.env, run.script))
    returns = {
        cell: [json.loads((x.folder / "result.json").read_bytes())["training_return"] for x in own]
        for cell, own in cells.items()
    }
    rows = []
    for (env, script), own in returns.items():
        parent = returns.get((env, "ppo_continuous"), [])
        ahead = ""
        if script != "ppo_continuous" and min(len(own), len(parent)) > 1:
            low, high = stats.ttest_ind(own, parent, equal_var=False).confidence_interval()
            ahead = f"{np.mean(own) - np.mean(parent):.0f} ({low:.0f} to {high:.0f})"
        spread = f" ± {np.std(own, ddof=1):.0f}" if len(own) > 1 else ""
        row = {"Task": env, "Script": f"`{script}`", "Seeds": str(len(own))}
        row["Final policy"] = f"{np.mean([run.score for run in cells[env, script]]):.0f}"
        row["Training"] = f"{np.mean(own):.0f}{spread}"
        rows.append(row | {"CleanRL's": CLEANRL.get((env, script), ""), "Ahead of PPO by": ahead})
    return rows


def cloning(*folders: str) -> list[dict[str, str]]:
    """Where BC ran in several ways, its best counts. Two machines' recordings of one policy differ
    by rounding, so a file goes by its name."""
    found = [
        (name, each, cell) for name in folders for each in sections(name) for cell in each.cells
    ]
    cells = [(name, each.cells[cell], ours(each, *cell)) for name, each, cell in found]
    rows = []
    for folder, runs, score in cells:
        run = runs[0]
        if folder == folders[0] and run.script != "bc":
            same_file = [(others[0], text) for _, others, text in cells]
            bc = [text for x, text in same_file if (x.script, x.data) == ("bc", run.data)]
            best = max(bc, key=lambda text: float(text.split()[0]))
            row = {"Task": run.env, "File": run.data, f"`{run.script}`": score, "`bc`": best}
            rows.append(row | {"Seeds": str(len(runs))})
    return rows


def versus(*folders: str) -> list[dict[str, str]]:
    """The difference of the means, with Welch's interval, and the report's P(beats baseline)."""
    rows = []
    for section in (each for name in folders for each in sections(name)):
        cells = group(section.runs, lambda run: (run.env, run.script, *flags(run)))
        for (env, script, *words), runs in cells.items():
            if script not in PARENTS:
                continue
            own = np.array([run.score for run in runs])
            parent = np.array([run.score for run in cells[env, PARENTS[script], *words]])
            ends = stats.ttest_ind(own, parent, equal_var=False).confidence_interval()
            wins = estimates.improvement([own], [parent])
            row = {
                "Task": env,
                "Script": f"`{script}`",
                "Seeds": f"{min(run.seed for run in runs)} to {max(run.seed for run in runs)}",
                "Ahead of its parent by": f"{own.mean() - parent.mean():.1f}",
                "95% interval": " to ".join(f"{end:.1f}" for end in ends),
                "P(beats its parent)": f"{wins.value:.2f}",
            }
            rows.append(row)
    return rows


def speed(file: str) -> list[dict[str, str]]:
    """The output has a line on the hardware, and then a paragraph for each workload.

    Ratios against this project's own earlier commits are history, and stay out of the table.
    """
    rows = []
    for paragraph in (RESULTS / file).read_text("utf-8").split("\n\n")[1:]:
        [(milliseconds, memory)] = OUR_TIME.findall(paragraph)
        rivals = [found for found in RATIO.findall(paragraph) if not COMMIT.fullmatch(found[0])]
        ratios = [f"`{who}` {ratio} {ends}" for who, ratio, ends in rivals]
        row = {
            "Workload": f"`{paragraph.split(':')[0]}`",
            "Milliseconds a step": f"{float(milliseconds):.2f}",
            "Peak MB": memory,
            "Our speed over that of": ", ".join(ratios),
        }
        rows.append(row)
    return rows


def timings(file: str) -> list[dict[str, str]]:
    _hardware, *lines = (RESULTS / file).read_text("utf-8").splitlines()
    return list(csv.DictReader(lines))


def table(marked: re.Match[str]) -> str:
    """Columns that are empty throughout are left out."""
    kinds = (scores, headline, cloning, training, cross, versus, speed, timings)
    rows = {kind.__name__: kind for kind in kinds}[marked[2]](*marked[3].split())
    heading = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [heading, ["---"] * len(heading), *([row[key] for key in heading] for row in rows)]
    return marked[1] + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rewritten(text: str) -> str:
    return MARKED.sub(table, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
