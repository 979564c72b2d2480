"""Describe a dataset, or convert it to the layout that the offline scripts read.

    python tools/convert.py FILE                     episodes, returns, ranges, what looks wrong, and how to convert it
    python tools/convert.py FILE --out mine.hdf5     convert it

FILE is an HDF5 or .npz file, or a folder of them with one for each episode. It may hold the rows of vector
environments, a Stable-Baselines3 buffer's arrays or robomimic's demonstrations. It is never changed.
"""

import argparse
import shlex
import sys
from pathlib import Path

import numpy as np

from _convert import episodes, output, sources, summary
from _convert.job import DataError, Job


def whole(text: str, least: int = 1) -> int:
    if not (text.isdecimal() and least <= int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from {least} to {2**31 - 1}")
    return int(text)


def natural(text: str) -> int:
    return whole(text, least=0)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="FILE")
    parser.add_argument("--out", type=Path, metavar="OUT.hdf5", help="write the converted file here")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing --out")
    add = parser.add_argument_group("which arrays").add_argument
    add("--rename", nargs="+", action="extend", metavar="YOURS=NAME", help="as in --rename states=observations")
    add("--obs-keys", nargs="+", metavar="KEY", help="the parts of a group of observations to join, in order")
    add("--filter-key", metavar="NAME", help="only the demonstrations in robomimic's mask/NAME")
    add = parser.add_argument_group("how they were recorded; by default the data decides").add_argument
    add("--envs", type=whole, metavar="N", help="the rows come from this many environments in turn")
    add("--time-axis", type=int, choices=(0, 1), help="0 for arrays indexed [time, environment], 1 for the reverse")
    add("--autoreset", choices=("next-step", "same-step"), help="next-step drops the row after each episode's end")
    add("--horizon", type=natural, metavar="N", help="an end after this many steps is a time limit; 0: there is none")
    add("--shifted", action=argparse.BooleanOptionalAction, help="each action is stored with the observation after it")
    add = parser.add_argument_group("what the data cannot show").add_argument
    add("--no-terminals", action="store_true", help="no end is a true terminal")
    add("--action-low", nargs="+", type=float, metavar="X", help="the task's bounds, for actions stored in [-1, 1]")
    add("--action-high", nargs="+", type=float, metavar="X")
    return parser


def show(title: str, lines: list[str]) -> None:
    if lines:
        print(f"{title}:", *(f"  {line}" for line in lines), sep="\n")


def as_word(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def advice(job: Job, has_doubts: bool) -> str:
    if sources.minari_file(job.source):
        return "It is a Minari dataset, which needs no conversion: give a script its id as --env."
    if not job.changes:
        return "Its layout needs no conversion" + (", but see what looks wrong." if has_doubts else ".")
    out = output.free_name(job.source)
    words = ["python", sys.argv[0], as_word(job.source), *job.flags(), "--out", as_word(out)]
    return f"To convert it:\n  {shlex.join(words)}"


def run(job: Job, out: Path | None, overwrite: bool) -> None:
    if out:
        output.check_destination(job.source, out, overwrite)
    try:
        data = episodes.read(job)
    finally:
        show("Arrays", job.contents)  # also when they cannot be read, since the remedy often needs their names
    show("How it is read", job.changes)
    show("Figures", summary.figures(data))
    doubts = job.warnings + summary.doubts(data)
    show("What looks wrong", doubts)
    if out:
        output.write(data, job.source, out, overwrite)
        print(f"wrote {out}")
    else:
        print(advice(job, bool(doubts)))


def main() -> None:
    parser = build_parser()
    options = vars(parser.parse_args())
    if bool(options["action_low"]) != bool(options["action_high"]):
        parser.error("--action-low and --action-high go together")
    out, overwrite = options.pop("out"), options.pop("overwrite")
    job = Job(**options | {"source": options["source"].expanduser()})
    try:
        with np.errstate(all="ignore"):  # NaN and overflow are reported by row
            run(job, out and out.expanduser(), overwrite)
    except (DataError, OSError, MemoryError) as error:
        sys.stdout.flush()
        sys.exit(f"error: {job.source}: {error}")


if __name__ == "__main__":
    main()
