"""Sweep scripts over tasks, flags and seeds, on this machine or through Slurm.

    ./benchmark.sh --scripts iql my_idea.py --envs pen-human-v1 --out runs/pen -- --steps 100000
    ./benchmark.sh --suite smoke
    ./benchmark.sh --out runs/pen --seeds 3 4      more seeds of everything in that sweep
    ./benchmark.sh status runs/pen
    ./benchmark.sh forget runs/pen my_idea         take that script's unfinished runs out

Flags after `--` go to each script that has them, with any {seed} in them filled in.
The same command again runs only what is unfinished.
"""

import argparse
import functools
import sys
import tomllib
from pathlib import Path

from onefile_rl.messages import UserError

from .._command import new_parser
from .._scripts.shipped import ROOT
from . import slurm

SUITES = tomllib.loads(Path(__file__).with_name("suites.toml").read_text("utf-8"))
LOCAL_ONLY = ["workers", "per_gpu", "baseline"]
SLURM_ONLY = ["partition", "time", "gpus", "mem", "concurrency", "setup", "sbatch", "array_size"]


def whole(text: str, least: int = 1) -> int:
    if not (text.isdecimal() and least <= int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from {least} to 2³² - 1")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__, "benchmark.sh")
    parser.allow_abbrev = False
    natural = functools.partial(whole, least=0)
    add = parser.add_argument_group("what to run").add_argument
    add("--suite", choices=SUITES, help="named scripts and tasks")
    add("--scripts", nargs="+", action="extend", help="files, or shipped scripts by name")
    add("--envs", nargs="+", action="extend", metavar="ENV[=FILE]", help="tasks, with their data")
    add("--seeds", nargs="+", action="extend", type=natural, metavar="K", help="default: 0 1 2")
    add("--grid", nargs="+", action="append", default=[], help="FLAG=A,B or FLAG A B")
    add("--out", type=Path, help="the sweep's folder; default: runs/<suite>, or runs/sweep")
    add("--resume", action="store_true", help="carry on an older version's unfinished runs")
    add("--dry-run", action="store_true", help="print the commands; fetch, write and run nothing")
    add("--no-check", action="store_true", help="do not run tools/check.py on your own scripts")
    add("--threads", type=whole, help="for each run; default: 1, or more if cores are spare")
    add("--max-requeues", type=natural, default=10, help="restarts of a stopped run; default: 10")
    add = parser.add_argument_group("on this machine").add_argument
    add("--workers", type=whole, help="runs at a time; default: one a GPU, or all that fit")
    add("--per-gpu", type=whole, help="runs at a time on each GPU")
    add("--baseline", metavar="SCRIPT", help="what the report compares the others with")
    add = parser.add_argument_group("through Slurm").add_argument
    add("--slurm", action="store_true", help="submit job arrays, and return")
    add("--partition")
    add("--time", help="limit for each stretch of a run, as sbatch takes it")
    add("--gpus", metavar="[TYPE:]N", help="for each run; default: none")
    add("--mem", help="for each run, such as 8G")
    add("--concurrency", type=whole, help="most runs at a time")
    add("--setup", action="append", default=[], help="a shell line to run first; may be repeated")
    add("--sbatch", action="append", default=[], help="such as --sbatch=--account=lab")
    add("--python", help="the Python on the nodes; default: this one")
    add("--grace", type=whole, default=120, help="seconds to checkpoint in; default: 120")
    add("--array-size", type=whole, help="most runs in an array; default: the cluster's limit")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    cut = words.index("--") if "--" in words else len(words)
    own = words[:cut]
    while "--sbatch" in own[:-1]:  # its value looks like an option
        k = own.index("--sbatch")
        own[k : k + 2] = [f"--sbatch={own[k + 1]}"]
    options, unknown = build_parser().parse_known_args(own)
    if unknown:
        raise UserError(f"unknown option {unknown[0]}. A script's own flags go after `--`.")
    options.flags = words[cut + 1 :]
    if suite := SUITES.get(options.suite):
        options.scripts = options.scripts or suite["scripts"]
        options.envs = options.envs or [env.format(root=ROOT) for env in suite["envs"]]
        options.flags = [*suite.get("flags", []), *options.flags]
    is_new = options.scripts or options.envs or options.flags or options.grid
    if is_new and not (options.scripts and options.envs):
        raise UserError("give both --scripts and --envs, or a --suite")
    for name in LOCAL_ONLY if options.slurm else [*SLURM_ONLY, "python"]:
        if getattr(options, name):
            verb = "does not go with" if options.slurm else "needs"
            raise UserError(f"--{name.replace('_', '-')} {verb} --slurm")
    slurm.check_time(options.time, options.grace)
    options.python = options.python or sys.executable
    options.out = (options.out or Path("runs", options.suite or "sweep")).expanduser().absolute()
    options.grid = parse_grid(options.grid)
    return options


def parse_grid(groups: list[list[str]]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for group in groups:
        listed = [word.replace("=", ",", 1).split(",") for word in group]
        for name, *values in listed if "=" in group[0] else [group]:
            if not (name and values and all(values)):
                raise UserError(f"--grid {' '.join(group)} needs a flag and its values: beta=1,3")
            grid.setdefault(name.replace("-", "_"), []).extend(values)
    return grid
