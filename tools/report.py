"""Tables, statistics and pictures from the run folders under DIR, written to DIR/report.

python tools/report.py runs/pen --baseline iql
python tools/report.py runs/pen --tune-on 0 1 --published IQL ReBRAC --name my_idea Ours
"""

import argparse
import functools
import re
import shlex
import sys
from pathlib import Path

from onefile_rl import files
from onefile_rl.messages import UserError
from onefile_rl.tools._command import new_parser, plain_errors
from onefile_rl.tools._report import labels
from onefile_rl.tools._report.compose import Report

# Files that not every report has. One that is left from an earlier report would mislead.
OCCASIONAL = r"(curves|metric|sensitivity|aggregates|profiles)-\d+\.(png|pdf)|tuning\.csv"
MOST_LINES = 120  # of scores.md, on the terminal


def parse(words: list[str]) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    several = functools.partial(add, nargs="+", action="extend", default=[])
    add("folder", metavar="DIR", type=lambda text: Path(text).expanduser())
    add("--baseline", help="a script's name, and as much of its label as tells it from the rest")
    add("--out", type=Path, help="write the report here instead")
    add("--score", choices=("final", "last", "best"), help="default: final, or OGBench's own mean")
    add("--last", type=int, metavar="N", help="how many --score last averages; default: 3")
    several("--tune-on", type=int, metavar="SEED", help="choose settings on these, report others")
    add("--tune-once", action="store_true", help="one setting for all tasks, not one for each")
    several("--more-seeds", type=int, metavar="SEED", help="for more-seeds.sh; default: three more")
    about = "columns of published scores: shipped methods (by default all), and your own files"
    several("--published", nargs="*", default=None, metavar="METHOD|CSV", help=about)
    about = "rename a method or a task"
    several("--name", nargs=2, action="append", metavar=("LABEL", "NAME"), help=about)
    several("--order", metavar="LABEL", help="these methods or tasks come first")
    add("--bold-within", type=float, default=0, metavar="PERCENT", help="of the best in a row")
    several("--plot", metavar="METRIC", help="also draw these logged metrics")
    add("--against", choices=("steps", "time"), help="the curves' x axis; default: steps")
    options = parser.parse_args(words)
    if options.last is not None and (options.last < 1 or options.score not in (None, "last")):
        raise UserError("--last takes a number from 1 up, and goes with --score last")
    if (options.tune_once or options.more_seeds) and not options.tune_on:
        raise UserError("--tune-once and --more-seeds need --tune-on")
    if any(seed < 0 or seed in options.tune_on for seed in options.more_seeds):
        raise UserError("--more-seeds takes seeds from 0 up, other than those of --tune-on")
    if not 0 <= options.bold_within <= 100:
        raise UserError("--bold-within takes a percentage from 0 to 100")
    options.score = "last" if options.last else options.score
    options.last, options.tune_on = options.last or 3, sorted(set(options.tune_on))
    options.command = [sys.executable, str(Path(__file__).absolute()), *words]
    return options


def save(report: Report) -> None:
    out, texts = report.options.out or report.options.folder / "report", report.texts()
    # A path's bytes must come through as they are
    contents = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    for name, content in (contents | report.files).items():
        files.write(out / name, content)
    for old in out.iterdir():
        if re.fullmatch(OCCASIONAL, old.name) and old.name not in contents | report.files:
            old.unlink()
    lines = texts["scores.md"].splitlines()
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 40 : -40] = ["…"]  # the notes and problems are at its end
    if "more-seeds.sh" in texts:
        lines.append(f"For more seeds of the winners: bash {shlex.quote(f'{out}/more-seeds.sh')}")
    text = "\n".join(["", *lines, f"report: {out / 'index.html'}"])
    encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack ± or →
    print(text.encode(encoding, "replace").decode(encoding))


def write(root: Path, baseline: str | None = None) -> None:
    """A sweep's report, in which the baseline may have no finished run yet."""
    save(Report(parse([*[f"--baseline={baseline}"] * bool(baseline), "--", str(root)])))


@plain_errors()
def main() -> None:
    report = Report(parse(sys.argv[1:]))
    wanted = f"--baseline {report.options.baseline}"
    methods = list(dict.fromkeys(run.method for run in report.scored))
    if report.baseline and not labels.matches(report.baseline, methods):
        raise UserError(f"{wanted} is none of the finished methods: {'; '.join(methods)}")
    for block in (block for block in report.blocks if len(block.baselines) > 1):
        raise UserError(f"{wanted} could be any of: {'; '.join(block.baselines)}")
    save(report)


if __name__ == "__main__":
    main()
