"""Tables, statistics and pictures from the run folders under DIR, written to DIR/report.

python tools/report.py runs/pen --baseline iql
python tools/report.py runs/pen --tune-on 0 1 --published IQL ReBRAC --name my_idea Ours
"""

import argparse
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from _report import more_seeds, pictures
from _report.compose import Options, Report
from _report.scoring import Scoring
from _sweep import job
from _sweep.manifest import UserError

OCCASIONAL_FILE = rf"{pictures.FILE}|tuning\.csv"  # an earlier report's would mislead


def show(text: str, most: int) -> None:
    lines = text.rstrip().splitlines()
    if lines:
        shown = "\n".join(["", *lines[:most], *["…"] * (len(lines) > most)])
        encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack ± or →
        print(shown.encode(encoding, "replace").decode(encoding))


def write(
    root: Path,
    baseline: str | None = None,
    out: Path | None = None,
    strict: bool = False,
    options: Options | None = None,
) -> None:
    """A baseline that matches nothing is an error if `strict`, and otherwise a remark."""
    out = out or root / "report"
    report = Report(root, baseline, options or Options(), strict)
    files = report.files()
    for name, content in files.items():
        job.write(out / name, content)
    for old in out.iterdir():
        if re.fullmatch(OCCASIONAL_FILE, old.name) and old.name not in files:
            old.unlink()
    show(report.markdown_tables(), 80)
    show(report.markdown_notes(), 40)
    show(report.markdown_problems(), 40)
    if report.commands:
        print(f"\nFor more seeds of the chosen settings alone: bash {shlex.quote(str(out / more_seeds.FILE))}")
        show("\n".join(command.line() for command in report.commands), 12)
    print(f"\nreport: {out / 'index.html'}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path)
    add("--baseline", help="a script's name, with as much of its label as tells it from the others")
    add("--out", type=Path, help="write the report here instead")
    add(
        "--score",
        choices=("final", "last", "best"),
        help="a run's final evaluation (the default), the mean of its last few, or its best, chosen with hindsight",
    )
    add("--last", type=int, metavar="N", help="the evaluations that --score last averages; default: 3")
    add = parser.add_argument_group("tuning").add_argument
    seeds: dict[str, Any] = dict(nargs="+", action="extend", type=int, default=[], metavar="SEED")
    add("--tune-on", **seeds, help="choose each method's setting on these seeds, and report it on the others")
    add("--tune-once", action="store_true", help="one setting for all tasks, and not one for each")
    add("--more-seeds", **seeds, help=f"the seeds that {more_seeds.FILE} adds; default: the next three")
    add = parser.add_argument_group("the paper's table").add_argument
    add(
        "--published",
        nargs="*",
        action="extend",
        metavar="METHOD|CSV",
        help="published scores as further columns: methods of the shipped table (by default all), and your own files",
    )
    add("--name", nargs=2, action="append", default=[], metavar=("LABEL", "NAME"), help="rename a method or a task")
    add("--order", nargs="+", action="extend", default=[], metavar="LABEL", help="these methods or tasks come first")
    add("--bold-within", type=float, default=0, metavar="PERCENT", help="of the best in a row; default: 0")
    add = parser.add_argument_group("curves").add_argument
    add("--plot", nargs="+", action="extend", default=[], metavar="METRIC", help="also draw these logged metrics")
    add("--against", choices=("steps", "time"), default="steps", help="the curves' x axis; default: steps")
    return parser


def read_options(given: argparse.Namespace) -> Options:
    if given.last is not None and (given.last < 1 or given.score not in (None, "last")):
        raise UserError("--last takes a number from 1 up, and goes with --score last")
    if (given.tune_once or given.more_seeds) and not given.tune_on:
        raise UserError("--tune-once and --more-seeds need --tune-on")
    if any(seed < 0 or seed in given.tune_on for seed in given.more_seeds):
        raise UserError("--more-seeds takes seeds from 0 up, other than those of --tune-on")
    if not 0 <= given.bold_within <= 100:
        raise UserError("--bold-within takes a percentage from 0 to 100")
    return Options(
        scoring=Scoring("last", given.last) if given.last else Scoring(given.score or "final"),
        tune_on=sorted(set(given.tune_on)),
        tune_once=given.tune_once,
        more_seeds=given.more_seeds,
        published=given.published,
        names=given.name,
        order=given.order,
        bold_within=given.bold_within,
        plot=given.plot,
        against=given.against,
        command=[sys.executable, str(Path(__file__).absolute()), *sys.argv[1:]],
    )


def main() -> None:
    given = build_parser().parse_args()
    try:
        write(given.folder.expanduser(), given.baseline, given.out, strict=True, options=read_options(given))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
