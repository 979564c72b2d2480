"""Time the scripts beside earlier commits and other libraries. Use an idle machine.

    python benchmarks/speed.py                            # every workload, on one core
    python benchmarks/speed.py iql td3_bc --against jax 0.2.0
    python benchmarks/speed.py iql --device cuda --against eager not-compiled
    python benchmarks/speed.py tc_iql --against eager --profile

benchmarks/README.md has the method.
"""

import argparse
import contextlib
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from contestant import Contestant, pinned
from environments import PEERS, REQUIREMENTS, ROOT, Unavailable, checkout, output, peer_python
from figures import hardware
from workloads import JAX, SBX, TEN_MILLION, WORKLOADS, made_up, script_flags

HERE = ROOT / "benchmarks"
OURS = "ours"
MODES = {  # the working tree, under other flags
    OURS: [],
    "eager": ["--no-compile", "--no-cuda-graph"],
    "not-compiled": ["--no-compile"],
    "compiled": ["--compile"],
}
LONG_RUN = "1000000000"  # steps, which no timing reaches


class Match:
    """One workload's contestants."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name = name
        self.work = WORKLOADS[name]
        self.options = options
        self.folder = folder
        self.hardware = ["--device", options.device, "--threads", str(options.threads)]

    def rivals(self) -> list[str]:
        """A library or the large file takes part only in the workloads that list it."""
        if self.name == "loading":
            return [TEN_MILLION]
        asked = dict.fromkeys(self.options.against or self.work.rivals)
        unfit = {OURS, TEN_MILLION, *REQUIREMENTS} - set(self.work.rivals)
        return [who for who in asked if who not in unfit]

    def command(self, who: str, tree: Path) -> list[str | Path]:
        work = self.work
        if who in REQUIREMENTS:
            python = peer_python(who, self.options.peers)
            file = HERE / ("jax_baselines.py" if who == JAX else "peers.py")
            return [python, file, "sbx_ppo" if who == SBX else self.name, *self.hardware]
        if self.name == "evaluation":
            return [sys.executable, HERE / "parts.py", self.name, tree / work.script, work.env]
        if self.name == "loading":
            path = made_up(str(work.data) if who == OURS else who, self.folder)
            return [sys.executable, HERE / "parts.py", self.name, work.env, path]
        flags = [*script_flags(work, self.folder), "--steps", LONG_RUN, "--run-dir", "run"]
        if who in MODES:
            flags += ["--precision", self.options.precision, *MODES[who]]
        return [sys.executable, tree / work.script, *flags, *self.hardware]

    def variables(self, tree: Path) -> dict[str, str]:
        threads = str(self.options.threads)
        variables = {f"{library}_NUM_THREADS": threads for library in ("OMP", "OPENBLAS", "MKL")}
        variables["PYTHONPATH"] = str(tree)  # a commit's scripts import that commit's package
        variables["PYTHONUNBUFFERED"] = "1"
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the others need the GPU's memory too
        if self.options.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return variables

    def start(self, who: str, stack: contextlib.ExitStack) -> Contestant:
        """Returns once it has compiled and warmed up."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        is_commit = who not in (*MODES, *REQUIREMENTS, TEN_MILLION)
        tree = checkout(who, folder / "tree") if is_commit else ROOT
        command = [str(word) for word in self.command(who, tree)]
        start = time.perf_counter()
        with pinned(self.options.threads):
            contestant = Contestant(command, folder / "work", self.variables(tree))
        stack.callback(contestant.close)
        contestant.turn(0)
        print(f"  {who} logged its first steps after {time.perf_counter() - start:.0f} s")
        contestant.turn(self.options.seconds)
        for note in re.findall(r".*eagerly.*", contestant.output()):
            print(f"  {who}: {note}")
        return contestant

    def compare(self, contestants: dict[str, Contestant]) -> None:
        rates: dict[str, list[float]] = {who: [] for who in contestants}
        for count in range(self.options.rounds):
            for who in reversed(rates) if count % 2 else rates:  # so that drift favours nobody
                rates[who].append(contestants[who].turn(self.options.seconds))
        for who, own in rates.items():
            line = f"  {who:18}{1000 / statistics.median(own):10.3f} ms a step"
            line += f", peak {contestants[who].peak_memory():4.0f} MB"
            if who != OURS:
                ratios = sorted(
                    ours / theirs for ours, theirs in zip(rates[OURS], own, strict=True)
                )
                line += f", ours is {statistics.median(ratios):.2f}× as fast"
                line += f" ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(line)

    def profile(self) -> None:
        flags = [*script_flags(self.work, self.folder), *self.hardware]
        words = ["profile", str(ROOT / self.work.script), str(self.work.log_every), *flags]
        with contextlib.chdir(tempfile.mkdtemp(dir=self.folder)), pinned(self.options.threads):
            printed = output(sys.executable, HERE / "parts.py", *words).decode()
        for line in re.findall(r"profile: .*", printed):
            print(f"  {line}")

    def play(self) -> bool:
        """Returns whether every contestant took part."""
        print(f"\n{self.name}: {self.work.script}")
        rivals = self.rivals()
        try:
            with contextlib.ExitStack() as stack:
                contestants = {OURS: self.start(OURS, stack)}
                for who in rivals:
                    try:
                        contestants[who] = self.start(who, stack)
                    except Unavailable as error:
                        print(f"  {who} is left out: {error}")
                self.compare(contestants)
            if self.options.profile and self.name not in ("evaluation", "loading"):
                self.profile()
        except Unavailable as error:
            print(f"  failed: {error}")
            return False
        return len(contestants) == 1 + len(rivals)


def machine(options: argparse.Namespace) -> str:
    parts = [hardware(options.threads)]
    if options.device != "cpu":
        query = "import sys, torch; print(torch.cuda.get_device_name(sys.argv[1]))"
        parts.append(output(sys.executable, "-c", query, options.device).decode().strip())
    return f"{', '.join(parts)}; ours in {options.precision}"


def parse() -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    rivals = ", ".join([*REQUIREMENTS, *sorted(MODES.keys() - {OURS})])
    add("--against", nargs="+", help=f"commits, or any of {rivals}; default: the workload's own")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--threads", type=int, default=1)
    add("--precision", choices=("float32", "tf32", "bfloat16"), default="float32", help="of ours")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="the least length of a turn")
    add("--profile", action="store_true", help="also show where an eager step's CPU time goes")
    add("--peers", type=Path, default=PEERS, help="where peers install")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be 1 or more")
    if not 0 <= options.seconds <= 3600:
        parser.error("--seconds must be from 0 to 3600")
    return options


def main() -> None:
    options = parse()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # a suspended contestant would be left behind
        signal.signal(ending, signal.default_int_handler)
    try:
        print(machine(options))
    except Unavailable as error:
        sys.exit(f"error: PyTorch cannot use --device {options.device}: {error}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pen.hdf5").symlink_to(ROOT / "samples/pen.hdf5")
        names = options.workloads or WORKLOADS
        complete = [Match(name, options, Path(folder)).play() for name in names]
    if not all(complete):
        sys.exit("error: some contestants did not take part; the reasons are above")


if __name__ == "__main__":
    main()
