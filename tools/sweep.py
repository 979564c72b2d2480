"""Sweep scripts over tasks, flags and seeds, on this machine or through Slurm. benchmark.sh runs this file.

    ./benchmark.sh --scripts iql my_idea.py --envs pen-human-v1 --seeds 0 1 2 --out runs/pen -- --steps 100000
    ./benchmark.sh --suite smoke
    ./benchmark.sh --out runs/pen --seeds 3 4      more seeds of everything in that sweep
    ./benchmark.sh status runs/pen
    ./benchmark.sh forget runs/pen my_idea         take that script's unfinished runs out of the sweep

Flags after `--` go to every script, with any {seed} in them filled in.
The same command again runs only what is unfinished.
"""

import argparse
import contextlib
import functools
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from _scripts.blocks import family
from _scripts.shipped import load_script
from _sweep import adoption, job, local, manifest, plan, rehearsal, slurm, status
from _sweep.manifest import Entry, UserError
from _sweep.suites import SUITES

SLURM_ONLY = ("partition", "time", "gpus", "mem", "concurrency", "setup", "sbatch", "array_size", "python")


def whole(text: str, least: int = 1) -> int:
    if not (text.isdecimal() and least <= int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from {least} to {2**32 - 1}")
    return int(text)


def natural(text: str) -> int:
    return whole(text, least=0)


def build_parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("benchmark.sh", description=__doc__, formatter_class=style, allow_abbrev=False)
    add = parser.add_argument_group("what to run").add_argument
    add("--suite", choices=SUITES, help="named scripts and tasks; --scripts or --envs replaces its own")
    add("--scripts", nargs="+", action="extend", metavar="SCRIPT", help="files, or shipped scripts by name")
    add("--envs", nargs="+", action="extend", metavar="ENV[=FILE]", help="tasks, each with its dataset if it needs one")
    add("--seeds", nargs="+", action="extend", type=natural, metavar="K", help="default: 0 1 2")
    add("--grid", nargs="+", action="append", default=[], metavar="FLAG=A,B", help="or: --grid FLAG A B")
    add("--out", type=Path, help="the sweep's folder; default: runs/<suite>, or runs/sweep")
    add("--resume", action="store_true", help="carry on an older version's unfinished runs with today's scripts")
    add("--dry-run", action="store_true", help="print the commands; fetch, write and run nothing")
    add("--no-check", action="store_true", help="do not run tools/check.py on your own scripts")
    add("--threads", type=whole, help="for each run; default: the cores shared out, or 1 with --slurm")
    add("--max-requeues", type=natural, default=10, metavar="N", help="restarts of a stopped run; default: 10")
    add = parser.add_argument_group("on this machine").add_argument
    add("--workers", type=whole, metavar="N", help="runs at a time; default: one for each GPU, and up to 4 on the CPU")
    add("--per-gpu", type=whole, metavar="N", help="runs at a time on each GPU")
    add("--baseline", metavar="SCRIPT", help="what the report compares the others with")
    add = parser.add_argument_group("through Slurm").add_argument
    add("--slurm", action="store_true", help="submit job arrays, and return")
    add("--partition")
    add("--time", help="limit for each stretch of a run, as sbatch takes it")
    add("--gpus", metavar="[TYPE:]N", help="for each run; default: none")
    add("--mem", help="for each run, such as 8G")
    add("--concurrency", type=whole, metavar="N", help="most runs at a time")
    add("--setup", action="append", default=[], metavar="LINE", help="a shell line to run first; may be repeated")
    add("--sbatch", action="append", default=[], metavar="OPTIONS", help="such as --sbatch=--account=lab")
    add("--python", help="the Python on the nodes; default: this one")
    add(
        "--grace",
        type=whole,
        default=120,
        metavar="SECONDS",
        help="checkpoint this long before the limit; default: 120",
    )
    add("--array-size", type=whole, metavar="N", help="most runs in an array; default: the cluster's limit")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    cut = words.index("--") if "--" in words else len(words)
    own, parser = words[:cut], build_parser()
    for k in reversed([k for k, word in enumerate(own[:-1]) if word == "--sbatch"]):  # its value looks like an option
        own[k : k + 2] = [f"--sbatch={own[k + 1]}"]
    options, unknown = parser.parse_known_args(own)
    if unknown:
        raise UserError(f"unknown option {unknown[0]}. A script's own flags go after `--`; see --help.")
    options.flags = words[cut + 1 :]
    if suite := SUITES.get(options.suite):
        options.scripts, options.envs = options.scripts or suite.scripts, options.envs or suite.envs
        options.flags = [*suite.flags, *options.flags]
    if not (options.scripts and options.envs) and (options.scripts or options.envs or options.flags or options.grid):
        raise UserError("give both --scripts and --envs, or a --suite")
    for name in ("workers", "per_gpu", "baseline") if options.slurm else SLURM_ONLY:
        if getattr(options, name):
            raise UserError(f"--{name.replace('_', '-')} {'does not go with' if options.slurm else 'needs'} --slurm")
    slurm.check_time(options.time, options.grace)
    options.python = options.python or sys.executable
    options.out = (options.out or Path("runs", options.suite or "sweep")).expanduser().absolute()
    options.grid = parse_grid(options.grid)
    return options


def parse_grid(groups: list[list[str]]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for group in groups:
        axes = [word.split("=", 1) for word in group] if "=" in group[0] else [group]
        for name, *values in axes:
            values = [value for text in values for value in (text.split(",") if "=" in group[0] else [text])]
            if not (name and values and all(values)):
                raise UserError(f"--grid {' '.join(group)} needs a flag and its values, as in --grid beta=1,3")
            grid.setdefault(name.replace("-", "_"), []).extend(values)
    return grid


class Request(NamedTuple):
    entries: list[Entry]
    sources: dict[str, bytes]  # the text of each frozen script
    originals: dict[str, Path]  # and where it came from
    older: adoption.Older


Task = tuple[Entry, job.Job]


def carry_on(options: argparse.Namespace) -> Request:
    """Without --scripts: what the manifest has, with its frozen scripts."""
    if not (entries := manifest.load(options.out)):
        remedy = "give --scripts and --envs, or a --suite (see --help)"
        raise UserError(f"{options.out} holds no sweep (no manifest.json, or no runs in it); {remedy}")
    current = [entry for entry in entries if manifest.fingerprint(entry.value_of("--dataset")) == entry.data]
    if len(current) < len(entries):
        print(f"leaving out {len(entries) - len(current)} runs whose dataset has changed since", file=sys.stderr)
    if options.seeds:
        current = adoption.as_stored(manifest.with_seeds(current, options.seeds), entries)
    to_do = without_results(options.out, current)
    for name in {entry.frozen for entry in to_do}:
        manifest.check_frozen(options.out / name)
    if not options.dry_run:
        rehearsal.check_origins(options.out, to_do)
    return Request(current, {}, {}, {})


def without_results(out: Path, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not (out / entry.name / "result.json").exists()]


def prepare(options: argparse.Namespace, scratch: Path) -> Request:
    stored = manifest.load(options.out)
    paths = dict.fromkeys(map(plan.find_script, options.scripts))
    with rehearsal.apart_from_runs():
        scripts = [plan.Script(path, scratch / str(k)) for k, path in enumerate(paths)]
        settings = plan.expand(scripts, options.envs, options.flags, options.grid)
        rehearsal.check_ranges(settings)
    rehearsal.check_devices(settings, here=not (options.slurm or options.dry_run))
    entries = manifest.with_seeds([each.entry for each in settings], options.seeds or [0, 1, 2])
    if not options.dry_run:
        to_do = without_results(options.out, adoption.as_stored(entries, stored))
        rehearsal.check_origins(options.out, to_do)
        for script in scripts:
            try_out(script, settings, to_do, stored, options)
    frozen = {each.entry.frozen: each.script for each in settings}
    sources = {name: script.source for name, script in frozen.items()}
    originals = {name: script.path for name, script in frozen.items()}
    return Request(entries, sources, originals, adoption.older_versions(options.out, settings, stored, options.grid))


def try_out(
    script: plan.Script,
    settings: list[plan.Setting],
    to_do: list[Entry],
    stored: list[Entry],
    options: argparse.Namespace,
) -> None:
    seeds = {entry.setting: entry.seed for entry in reversed(to_do) if entry.script == script.path.stem}
    needed = [each for each in settings if each.script is script and each.entry.setting in seeds]
    if not needed:
        return
    known = [entry for entry in stored if entry.script == script.path.stem]
    if known and script.code not in {entry.code for entry in known}:
        print(f"{script.path.name} has changed: it joins as a new version, {script.path.stem}@{script.code[:6]}")
    checked = {entry.setting for entry in known}
    new = [each for each in needed if each.entry.setting not in checked]
    with rehearsal.apart_from_runs():
        rehearsal.rehearse(script, needed, seeds)
        if new and not options.no_check and script.is_users():
            rehearsal.check_script(script, new)


def unfinished(options: argparse.Namespace, entries: list[Entry], queue: manifest.Queue | None) -> list[Entry]:
    """What is neither finished nor in Slurm's hands. A local sweep takes up last what another is running."""
    states = {entry.name: manifest.state(options.out / entry.name, queue) for entry in entries}
    queued = sum(each.queued for each in states.values())
    summary = manifest.tally(list(states.values())) + f"; Slurm already has {queued}" * bool(queued)
    print(summary, file=sys.stderr if options.dry_run else sys.stdout, flush=True)
    skipped = ("finished", "running") if options.slurm else ("finished",)
    chosen = [entry for entry in entries if states[entry.name].name not in skipped and not states[entry.name].queued]
    chosen.sort(key=lambda entry: states[entry.name].name == "running")
    return chosen


def as_tasks(options: argparse.Namespace, request: Request, entries: list[Entry]) -> tuple[list[Task], local.Slots]:
    """Share the machine out among the runs. Under Slurm, each has the CPUs that it asks for."""

    def script_of(entry: Entry) -> Path:
        return request.originals[entry.frozen] if options.dry_run and request.originals else options.out / entry.frozen

    @functools.cache
    def usual_device(path: Path) -> str:
        with rehearsal.apart_from_runs():
            script = load_script(path)
        return "cpu" if script.Args.device == "auto" and family(script) == "online" else script.Args.device

    @functools.cache
    def takes_eval_workers(path: Path) -> bool:
        return bool(re.search(rb"(?m)^\s+eval_workers\s*:", path.read_bytes()))

    def wants_gpu(entry: Entry) -> bool:
        device = entry.value_of("--device") or "auto"
        return (usual_device(script_of(entry)) if device == "auto" else device) != "cpu"

    all_on_cpu = all(entry.value_of("--device") == "cpu" for entry in entries)
    gpus = [] if options.slurm or all_on_cpu else local.visible_gpus()
    on_gpu = {entry.name for entry in entries if gpus and wants_gpu(entry)}
    slots = local.slots(options.workers, options.per_gpu, gpus if on_gpu else [], len(on_gpu) < len(entries))
    threads = options.threads or (1 if options.slurm else local.share_of_threads(slots.most))
    at_once = max(1, min(slots.most, len(entries)))
    eval_workers = threads if options.slurm else local.share_of_eval_workers(at_once)
    tasks = []
    for entry in entries:
        # A script plays a user's own task in one process, since there may be only one of it
        shares = ":" not in entry.env and takes_eval_workers(script_of(entry))
        task = entry.as_job(options.out, threads, options.max_requeues, eval_workers if shares else None)
        tasks.append((entry, task._replace(gpu=entry.name in on_gpu)))
    return tasks, slots


def dry_run(options: argparse.Namespace, request: Request) -> None:
    queue = slurm.queue(options.out)
    entries = adoption.place(options.out, request.entries, request.older, queue, options.resume)
    tasks, _ = as_tasks(options, request, without_results(options.out, unfinished(options, entries, queue)))
    for entry, task in tasks:  # with the script where it stands, since nothing has been frozen
        print(shlex.join([options.python, str(request.originals.get(entry.frozen, task.words[0])), *task.words[1:]]))
    if options.slurm and tasks:
        slurm.preview(options.out, [task for _, task in tasks], options)


def run_here(options: argparse.Namespace, tasks: list[Task], slots: local.Slots) -> None:
    ask = shlex.join(["./benchmark.sh", "status", os.path.relpath(options.out)])
    states, marks = [], manifest.marks(manifest.load(options.out))

    def on_end(entry: Entry) -> None:
        states.append(manifest.state(options.out / entry.name, None))
        print(
            f"[{len(states)}/{len(tasks)}] {manifest.describe(entry.name, marks[entry.name], states[-1])}", flush=True
        )

    if tasks:
        print(f"running {len(tasks)}, {slots.most} at a time; for their progress: {ask}", flush=True)
    if local.run(tasks, slots, on_end):
        raise KeyboardInterrupt
    import report  # SciPy and Matplotlib take seconds to import, which `status` should not wait for

    report.write(options.out, options.baseline)
    if left := sum(each.name != "finished" for each in states):
        raise UserError(f"{left} of {len(tasks)} runs did not finish; see: {ask}")


def sweep(options: argparse.Namespace) -> None:
    if not options.dry_run:
        manifest.check_writable(options.out)
    if options.slurm and not options.dry_run:
        slurm.array_limit()  # finds out whether Slurm is here, before anything is downloaded
    with tempfile.TemporaryDirectory() as scratch:
        request = prepare(options, Path(scratch)) if options.scripts else carry_on(options)
    names = {entry.script for entry in [*manifest.load(options.out), *request.entries]}
    if options.baseline and Path(re.split("[ @]", options.baseline)[0]).stem not in names | {options.baseline}:
        raise UserError(f"--baseline {options.baseline} is none of the sweep's scripts: {', '.join(sorted(names))}")
    if options.dry_run:
        return dry_run(options, request)
    with manifest.locked(options.out):
        queue = slurm.queue(options.out)
        entries = adoption.place(options.out, request.entries, request.older, queue, options.resume)
        adoption.clear_fresh_starts(options.out, entries)
        manifest.add(options.out, entries, request.sources)
        left = unfinished(options, entries, queue)
        to_do = without_results(options.out, left)
        with_results = {entry.name for entry in left} - {entry.name for entry in to_do}
        damaged = [manifest.state(options.out / name, queue).detail for name in sorted(with_results)]
        tasks, slots = as_tasks(options, request, to_do)
        if options.slurm:
            slurm.submit(options.out, [task for _, task in tasks], options)
    if not options.slurm:
        run_here(options, tasks, slots)
    if damaged := list(filter(None, damaged)):
        raise UserError("\n".join(damaged))


def main() -> None:
    words = sys.argv[1:]
    try:
        if words and words[0] in status.COMMANDS:
            status.COMMANDS[words[0]](words[1:])
        else:
            sweep(parse(words))
    except BrokenPipeError:  # as with `| head`
        sys.exit(1)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            print("stopped: the same command carries on", file=sys.stderr)
        sys.exit(job.STOPPED)


if __name__ == "__main__":
    main()
