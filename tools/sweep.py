"""Plan a sweep, try it, freeze its code and run it. benchmark.sh runs this file; see --help."""

import argparse
import collections
import contextlib
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

from onefile_rl.messages import UserError
from onefile_rl.tools._command import plain_errors
from onefile_rl.tools._scripts.shipped import find_script
from onefile_rl.tools._scripts.words import spell, value_of, without
from onefile_rl.tools._sweep import (
    freeze,
    job,
    local,
    manifest,
    older_runs,
    plan,
    slurm,
    status,
    twins,
)
from onefile_rl.tools._sweep.manifest import Entry
from onefile_rl.tools._sweep.options import parse
from onefile_rl.tools._sweep.trials import Trials


def has_result(out: Path, entry: Entry) -> bool:
    return (out / entry.name / "result.json").exists()


def carry_on(options: argparse.Namespace, stored: list[Entry]) -> plan.Plan:
    """Runs that the manifest has, with their frozen code."""
    entries = [e for e in stored if manifest.fingerprint(value_of(e.flags, "dataset")) == e.data]
    if left_out := len(stored) - len(entries):
        print(f"leaving out {left_out} runs whose dataset has changed since", file=sys.stderr)
    if options.seeds:
        adopters = [entry for entry in stored if entry.adopted]
        entries = manifest.with_seeds(entries, options.seeds)
        entries = [older_runs.as_stored(entry, adopters) for entry in entries]
    else:
        entries = [e for e in entries if manifest.state(options.out / e.name).name != "finished"]
    names = {entry.frozen for entry in entries}
    return plan.Plan(entries, {name: plan.read_script(options.out / name) for name in names}, {})


def make_plan(options: argparse.Namespace) -> plan.Plan:
    out, stored = options.out, manifest.load(options.out)
    if not options.scripts:
        return carry_on(options, status.entries_of(out))
    paths = list(dict.fromkeys(map(find_script, options.scripts)))
    named = [e for e in stored if out / e.frozen in paths and e.flags == options.flags]
    if set(options.envs) <= {entry.env for entry in named} and len(paths) == 1:  # more-seeds.sh
        return carry_on(options, [entry for entry in named if entry.env in options.envs])

    scripts = [plan.read_script(path) for path in paths]
    plan.share_out(scripts, options.flags, options.grid, options.envs)
    under_way = [entry for entry in stored if older_runs.progress(out / entry.name) >= 0]
    whole = plan.Plan([], {}, {})
    for script in scripts:
        codes = plan.expand(whole, script, options, under_way)
        known = {entry.code for entry in stored if entry.script == script.path.stem}
        for code in codes - known if known else ():
            print(f"# {script.path.stem}@{code[:6]} joins as a new version")
    return whole._replace(entries=manifest.with_seeds(whole.entries, options.seeds or [0, 1, 2]))


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.out: Path = options.out
        self.entries, self.scripts, self.older = make_plan(options)
        devices = set(map(self.device, self.entries))
        if wrong := [name for name in devices if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)]:
            raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {wrong[0]}")
        self.asked = slurm.asks_for_gpus(options) or bool(options.per_gpu)
        if self.asked and devices == {"cpu"} and options.scripts:
            raise UserError("GPUs were asked for, but no run takes one; add -- --device cuda")
        self.asked |= bool(local.listed_gpus()) and not options.slurm
        here = not (options.slurm or options.dry_run)  # a login node cannot see the cluster's
        self.gpus = local.find_gpus(devices, self.asked) if here else []

    def script(self, entry: Entry) -> plan.Script:
        if entry.frozen not in self.scripts:
            self.scripts[entry.frozen] = plan.read_script(self.out / entry.frozen)
        return self.scripts[entry.frozen]

    def device(self, entry: Entry) -> str:
        return value_of(entry.flags, "device") or self.script(entry).device

    def try_out(self) -> None:
        for script in self.scripts.values():
            if "stop_after" not in script.fields:
                remedy = "give --scripts a copy of today's script"
                raise UserError(f"{script.path} has no runs.Flags; {remedy}")
        ignored = {"simulators"} if self.options.python != sys.executable else set()
        with tempfile.TemporaryDirectory() as scratch:
            trials = Trials(self.out, self.scripts, Path(scratch))
            self.entries = trials.run(self.entries, ignored)
            if not self.options.no_check:
                trials.check(self.entries)

    def as_job(self, entry: Entry, threads: int, eval_workers: int) -> job.Job:
        """The run's own --threads and --eval-workers win."""
        flags = entry.flags_for_seed()
        own: dict[str, object] = {"threads": value_of(flags, "threads") or threads}
        # A script plays a user's own task in one process, since there may be only one of it
        if ":" not in entry.env and "eval_workers" in self.script(entry).fields:
            own["eval_workers"] = value_of(flags, "eval_workers") or eval_workers
        device = self.device(entry)
        if device == "auto" and self.asked:  # so that it fails rather than take the CPU
            own["device"] = device = "cuda"
        elif device == "auto" and not self.options.slurm:
            device = "cuda" if self.gpus else "cpu"
        own |= {"resume": True} if entry.adopted else {}
        folder = str(self.out / entry.name)
        words = [str(self.out / entry.frozen), f"--env={entry.env}", f"--seed={entry.seed}"]
        words += [*without(flags, own), *spell(own), f"--run-dir={folder}"]
        cache = str(self.out / ".compile-cache")  # PyTorch puts it in a command, unquoted
        safe = cache if re.fullmatch(r"[\w/.+@-]+", cache) else None
        threads = int(str(own["threads"]))
        return job.Job(folder, entry.cwd, words, threads, self.options.max_requeues, safe, device)

    def without_twins(self, left: list[Entry]) -> set[str]:
        """Give each run the weights of a finished twin. Returns those whose twin is unfinished."""
        waiting = set()
        for name, twin in twins.pair(self.out, left, manifest.load(self.out)).items():
            if not has_result(self.out, twin):
                waiting.add(name)
            elif not self.options.dry_run and (self.out / twin.name / "checkpoint.pt").exists():
                twins.hand_over(self.out / twin.name, self.out / name)
        if waiting:
            when = "; repeat this command once that has finished" * self.options.slurm
            print(f"# {len(waiting)} runs only act otherwise, and wait for another's weights{when}")
        return waiting

    def to_do(self, queue: manifest.Queue | None) -> tuple[list[job.Job], local.Slots]:
        """What is neither finished nor Slurm's. What another sweep is running comes last."""
        options = self.options
        shown = self.entries if options.scripts or options.seeds else manifest.load(self.out)
        states = {e.name: manifest.state(self.out / e.name, queue) for e in [*shown, *self.entries]}
        queued = sum(state.queued for state in states.values())
        summary = manifest.tally(list(states.values())) + f"; Slurm has {queued}" * bool(queued)
        print(summary, file=sys.stderr if options.dry_run else sys.stdout, flush=True)
        left = [entry for entry in self.entries if not has_result(self.out, entry)]
        self.waiting = self.without_twins(left)
        left = [e for e in left if not (states[e.name].queued or e.name in self.waiting)]
        running = [entry for entry in left if states[entry.name].name == "running"]
        left = [entry for entry in left if entry not in running] + running * (not options.slurm)

        on_cpu = [self.device(entry) == "cpu" for entry in left]
        gpus = [] if all(on_cpu) else self.gpus
        asked = [int(value_of(e.flags_for_seed(), "threads") or options.threads or 1) for e in left]
        slots = local.slots(options.workers, options.per_gpu, gpus, any(on_cpu), max([1, *asked]))
        # Threads change the rounding, so they do not depend on what is left or on the free memory
        sharing = min(options.workers or len(states), len(states)) or 1
        threads = options.threads or (1 if options.slurm else local.share_of_cores(sharing))
        at_once = max(1, min(slots.most, len(left)))
        eval_workers = threads if options.slurm else local.share_of_cores(at_once)
        return [self.as_job(entry, threads, eval_workers) for entry in left], slots

    def place(self) -> manifest.Queue | None:
        queue, resume = slurm.queue(self.out), self.options.resume
        self.entries = older_runs.place(self.out, self.entries, self.older, queue, resume)
        return queue

    def dry_run(self) -> None:
        jobs, _ = self.to_do(self.place())
        originals = {str(self.out / name): script.path for name, script in self.scripts.items()}
        for script, *flags in (each.words for each in jobs):  # nothing has been frozen
            print(shlex.join([self.options.python, str(originals[script]), *flags]))
        if self.options.slurm and jobs:
            slurm.preview(self.out, jobs, self.options)

    def run(self) -> None:
        out, options = self.out, self.options
        with manifest.locked(out):
            queue = self.place()
            older_runs.clear_fresh_starts(out, self.entries)
            for name, script in self.scripts.items():
                freeze.write(script.files, (out / name).parent)
            manifest.add(out, self.entries)
            jobs, slots = self.to_do(queue)
            for device, count in collections.Counter(each.device for each in jobs).items():
                hint = " (no GPU was asked for; --gpus 1 would)" if device == "auto" else ""
                print(f"device: {device} for {count} runs{hint}", flush=True)
            if options.slurm:
                slurm.submit(out, jobs, options)
        if not options.slurm:
            self.run_here(jobs, slots)
        done = [entry for entry in self.entries if has_result(out, entry)]
        states = [manifest.state(out / entry.name) for entry in done]
        if damaged := [state.detail for state in states if state.name == "failed"]:
            raise UserError("\n".join(damaged))

    def run_here(self, jobs: list[job.Job], slots: local.Slots) -> None:
        ask = shlex.join(["./benchmark.sh", "status", os.path.relpath(self.out)])
        marks = manifest.marks(manifest.load(self.out))
        states = []

        def on_end(ended: job.Job) -> None:
            name = os.path.relpath(ended.folder, self.out)
            states.append(manifest.state(self.out / name))
            line = manifest.describe(self.out, name, marks[name], states[-1])
            print(f"[{len(states)}/{total}] {line}", flush=True)

        total = len(jobs) + len(self.waiting)
        if at_once := min(slots.most, len(jobs)):
            print(f"running {len(jobs)}, {at_once} at a time; see: {ask}", flush=True)
        if local.run(jobs, slots, on_end):
            raise KeyboardInterrupt
        if waited := {str(self.out / name) for name in self.waiting}:
            with manifest.locked(self.out):
                jobs, slots = self.to_do(None)
            if local.run([each for each in jobs if each.folder in waited], slots, on_end):
                raise KeyboardInterrupt
        from onefile_rl.tools import report  # `status` should not wait for SciPy and Matplotlib

        report.write(self.out, self.options.baseline)
        if left := total - sum(state.name == "finished" for state in states):
            raise UserError(f"{left} of {total} runs did not finish; see: {ask}")


def sweep(options: argparse.Namespace) -> None:
    if not options.dry_run:  # before anything is downloaded
        nearest = next(path for path in (options.out, *options.out.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"cannot write to {nearest}; change --out")
        if options.slurm:
            slurm.array_limit()
    planned = Sweep(options)
    names = sorted({entry.script for entry in [*manifest.load(options.out), *planned.entries]})
    baseline = options.baseline or ""
    if baseline and not {baseline, Path(re.split("[ @]", baseline)[0]).stem} & set(names):
        raise UserError(f"--baseline {baseline} is none of the sweep's scripts: {', '.join(names)}")
    if options.dry_run:
        return planned.dry_run()
    if options.scripts or options.seeds:  # or else all were tried when they joined the sweep
        planned.try_out()
    planned.run()


@plain_errors()
def main() -> None:
    words = sys.argv[1:]
    try:
        if words and words[0] in status.COMMANDS:
            status.COMMANDS[words[0]](words[1:])
        else:
            sweep(parse(words))
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            print("stopped: the same command carries on", file=sys.stderr)
        sys.exit(job.STOPPED)


if __name__ == "__main__":
    main()
