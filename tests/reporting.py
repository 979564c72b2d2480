"""What the report's tests share: made-up run folders, and ways to read a report."""

import csv
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import report
from _report import pictures, plots


def make_run(name="iql", env="pen", seed=0, score=50.0, sha256="a" * 64, code="c0de", flags=None, curve=(), **extra):
    """`extra` goes into result.json, but for `identity`, and `rows` for metrics.jsonl."""
    folder = Path("runs", str(len(list(Path("runs").glob("*")))))
    folder.mkdir(parents=True)
    identity, rows = {"code": code} | extra.pop("identity", {}), extra.pop("rows", [])
    args = {"env": env, "seed": seed, "steps": 100, "beta": 3.0, "threads": 1} | (flags or {})
    result = {"format": 1, "script": name, "env": env, "seed": seed, "steps": args["steps"], "args": args}
    result |= {"dataset": {"name": env, "sha256": sha256}, "score": score, "success_rate": None, "return_mean": 7.0}
    result |= extra
    final = {f"eval/{key}": result[key] for key in ("score", "success_rate", "return_mean") if result[key] is not None}
    rows = [*rows, *({"step": x, "eval/score": y} for x, y in curve), {"step": args["steps"], **final}]
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "config.json").write_text(json.dumps({"identity": identity, "flags": flags or {}}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def written(*words, root="runs", draw=False):
    """The command's files. Drawing is most of its time, so unless a test asks for that, only the plans are kept."""
    stand_ins = {
        name: mock.Mock(return_value=plots.Figure()) for name in ("curves", "sensitivity", "aggregates", "profiles")
    }
    stand_ins["render"] = lambda figure: {"png": b""}
    drawing = plots if draw else mock.Mock(wraps=plots, PANELS=plots.PANELS, COLOURS=plots.COLOURS, **stand_ins)
    argv = ["report.py", root, "--out", "report", *map(str, words)]
    with mock.patch.object(sys, "argv", argv), mock.patch.object(pictures, "plots", drawing):
        report.main()
    files = {path.name: path.read_bytes().decode(errors="ignore") for path in Path("report").iterdir()}
    return files | {"plots": drawing}


def figures(files, statistic="mean"):
    rows = csv.DictReader(files["scores.csv"].splitlines())
    return {(row["method"], row["task"]): float(row["value"]) for row in rows if row["statistic"] == statistic}


def table(files, title=""):
    """The rows of the first Markdown table whose title has these words."""
    blocks = files["scores.md"].split("\n\n")
    found = next(rows for above, rows in itertools.pairwise(blocks) if title in above and rows[:1] == "|")
    heading, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in found.splitlines()]
    return [heading, *rows]
