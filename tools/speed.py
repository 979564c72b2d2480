"""Time the shipped scripts beside their first release, JAX, d3rlpy, Stable-Baselines3 and sbx-rl. Use an idle machine.

    python tools/speed.py --warm                # install the peers and compile, so that the timing itself is short
    python tools/speed.py                       # every workload, on one core
    python tools/speed.py iql --precision bfloat16 --against release
    python tools/speed.py iql --device cuda     # also times the CUDA graph against eager updates
    python tools/speed.py iql --long 100        # does the speed hold, and the memory stay flat, for 100 rounds?

Each contestant is one process, and all take short turns on the same core. Ours is compiled where a long run would be.
Each peer is installed with pip, once, into an environment of its own that borrows this one's PyTorch.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from _scripts.shipped import ROOT
from _speed.environments import REQUIREMENTS, Unavailable, output, peer_python, released_script
from _speed.processes import Process, allowed_cores
from _speed.workloads import JAX, RELEASE, SBX, WORKLOADS, write_data

OURS, EAGER, GRAPHED = "ours", "eager", "graphed"
TITLES = {EAGER: "ours, eager", GRAPHED: "ours, not compiled", RELEASE: "first release", JAX: "JAX baseline"}
LONG_RUN = 1_000_000_000  # steps, which no timing reaches


class Match:
    """One workload's contestants."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name = name
        self.work = WORKLOADS[name]
        self.options = options
        self.folder = folder
        self.cores = allowed_cores()[-options.threads :]
        self.processes: dict[str, Process] = {}
        self.ready: dict[str, dict[str, Any]] = {}
        self.absent: dict[str, str] = {}

    def command(self, who: str) -> list[Any]:
        work, options = self.work, self.options
        hardware = ["--device", options.device, "--threads", options.threads]
        if who in REQUIREMENTS:
            python = options.peer_python.absolute() if options.peer_python else peer_python(who, options.peers)
            module = "_speed.jax_baselines" if who == JAX else "_speed.peers"
            return [python, "-m", module, "sbx_ppo" if who == SBX else self.name, *hardware]
        script = released_script(work.script, self.folder) if who == RELEASE else ROOT / work.script
        command: list[Any] = [sys.executable, "-m", "_speed.timed"]
        if options.profile and who == EAGER:
            command.append("--time-simulator")
        command += [work.warm_up, work.unit, script, *work.flags.split(), "--steps", LONG_RUN, *hardware]
        if who != RELEASE:
            command += ["--precision", options.precision]
        return command + {EAGER: ["--no-compile", "--no-cuda-graph"], GRAPHED: ["--no-compile"]}.get(who, [])

    def environment(self) -> dict[str, str]:
        options = self.options
        variables = {f"{library}_NUM_THREADS": str(options.threads) for library in ("OMP", "OPENBLAS", "MKL")}
        variables["PYTHONPATH"] = str(ROOT / "tools")
        variables["TMPDIR"] = str(options.cache)  # where PyTorch keeps the C++ header that it precompiles
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(options.cache / "inductor")
        variables["JAX_COMPILATION_CACHE_DIR"] = str(options.cache / "jax")
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the others need the GPU's memory too
        if options.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return os.environ | variables

    def start(self, contestants: list[str], stack: contextlib.ExitStack) -> None:
        """All at once. Ours has the longest way to go, so the others start on other cores if there are any."""
        spare = [core for core in allowed_cores() if core not in self.cores]
        for k, who in enumerate(contestants):
            cores = [spare[k % len(spare)]] if spare and who != OURS and len(self.cores) == 1 else self.cores
            try:
                self.processes[who] = Process(self.command(who), self.folder, self.environment(), cores)
                stack.callback(self.processes[who].close)
                if who == OURS:
                    threading.Thread(target=self.processes[who].watch_memory, daemon=True).start()
            except Unavailable as error:
                self.absent[who] = str(error)
        for who, process in list(self.processes.items()):
            try:
                self.ready[who] = process.listen()
                process.pin(self.cores)
            except Unavailable as error:
                self.absent[who] = str(error)
                del self.processes[who]
        if OURS in self.absent:
            raise Unavailable(self.absent[OURS])

    def first_start(self, who: str) -> dict[str, float]:
        """What compiling cost before the cache held this workload, which only that start can show."""
        options = self.options
        path = options.cache / "first-starts" / f"{self.name}-{who}-{options.device}-{options.precision}.json"
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        figures = {"seconds": self.ready[who]["warm_up"], "peak": self.processes[who].peak}
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(figures))
        return figures

    def describe_start(self) -> None:
        for who, ready in self.ready.items():
            for note in ready.get("notes", []):
                print(f"  {TITLES.get(who, who)}: {note}")
            if ready.get("compiled") or who in (JAX, SBX):
                first = self.first_start(who)
                figures = f"{first['seconds']:.0f} CPU s and a peak of {first['peak'] / 1e6:.0f} MB"
                now = f"{ready['warm_up']:.0f} CPU s now"
                print(f"  compiling {TITLES.get(who, who)}: {figures} the first time, compilers included; {now}")
        if not self.ready[OURS]["compiled"]:
            print("  ours is not compiled")
        for who, reason in self.absent.items():
            print(f"  {TITLES.get(who, who)} is left out: {reason}")

    def compare(self) -> None:
        rates: dict[str, list[float]] = {who: [] for who in self.processes}
        for k in range(self.options.rounds):
            for who in reversed(rates) if k % 2 else rates:  # so that a drift in speed favours nobody
                rates[who].append(self.processes[who].ask("speed", self.options.seconds)["rate"])
        for who, own in rates.items():
            ratios = sorted(ours / theirs for ours, theirs in zip(rates[OURS], own, strict=True))
            ratio = f"  ours is {statistics.median(ratios):.2f}× that ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            rate = statistics.median(own)
            figures = f"{rate:8.1f} steps/s, {1000 / rate:7.3f} ms, peak {self.processes[who].peak / 1e6:4.0f} MB"
            print(f"  {TITLES.get(who, who):19}{figures}{ratio if who != OURS else ''}")
        if self.options.profile and EAGER in self.processes:
            self.profile(1 / statistics.median(rates[OURS]))

    def profile(self, step: float) -> None:
        eager = self.processes[EAGER]
        floor = eager.ask("floor", 0)["seconds"]
        print(f"  ours takes {step / floor:.2f}× the floor of {1000 * floor:.3g} ms, which is its products alone")
        shares = eager.ask("profile", self.options.seconds)["shares"]
        shares["Python and autograd"] = 1 - sum(shares.values())
        print("  eager profile:", ", ".join(f"{part} {share:.0%}" for part, share in shares.items() if share))

    def endure(self) -> None:
        count = self.options.long
        rounds = [self.processes[OURS].ask("speed", self.options.seconds) for _ in range(count)]
        fifths = [rounds[k * count // 5 : (k + 1) * count // 5] for k in range(5)]
        print(f"  by fifths of {count} rounds")
        print("  steps/s", *(f"{statistics.median(each['rate'] for each in fifth):8.1f}" for fifth in fifths))
        print("  MB     ", *(f"{max(each['memory'] for each in fifth) / 1e6:8.0f}" for fifth in fifths))

    def contestants(self) -> list[str]:
        options = self.options
        if options.long:
            return [OURS]
        rivals = [EAGER, *[GRAPHED] * (options.device != "cpu"), *self.work.rivals]
        wanted = [*options.against, *[EAGER] * options.profile] if options.against else rivals
        rivals = [who for who in rivals if who in wanted]
        if not options.warm:
            return [OURS, *rivals]
        for who in rivals:
            with contextlib.suppress(Unavailable):  # the timing will name it
                self.command(who)  # which installs it
        return [OURS, *(who for who in rivals if who in (JAX, SBX))]

    def play(self) -> bool:
        """Returns whether every contestant took part."""
        print(f"\n{self.name}: {self.work.script}", flush=True)
        try:
            with contextlib.ExitStack() as stack:
                self.start(self.contestants(), stack)
                self.describe_start()
                if self.options.long:
                    self.endure()
                elif not self.options.warm:
                    self.compare()
        except Unavailable as error:
            print(f"  failed: {error}")
            return False
        finally:
            sys.stdout.flush()
        return not self.absent


def hardware(options: argparse.Namespace) -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in info.split()]
    gpu = "no GPU used"
    if options.device != "cpu":
        query = "import sys, torch; print(torch.cuda.get_device_name(sys.argv[1]))"
        try:
            gpu = output(sys.executable, "-c", query, options.device).decode().strip()
        except Unavailable:
            sys.exit(f"error: --device {options.device} is not available to PyTorch here; use cpu")
    cpu = (name[1] if name else platform.machine()) + (f" ({', '.join(vectors)})" if vectors else "")
    cores = f"{options.threads} of {os.cpu_count()} threads, {'pinned' if allowed_cores() else 'not pinned'}"
    return f"{cpu}, {cores}, {gpu}, torch {importlib.metadata.version('torch')}; ours in {options.precision}"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    add(
        "--against",
        nargs="+",
        choices=[EAGER, GRAPHED, RELEASE, *REQUIREMENTS],
        help="default: all that a workload has",
    )
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--threads", type=int, default=1)
    add("--precision", choices=("float32", "tf32", "bfloat16"), default="float32", help="of ours alone")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="of a contestant's turn in a round; default: 1")
    add("--profile", action="store_true", help="also show where an eager step's time goes, and the floor")
    add("--long", type=int, metavar="N", help="ours alone, for N rounds")
    add("--warm", action="store_true", help="only install and compile; the machine need not be idle")
    add("--cache", type=Path, default=Path("~/.cache/onefile-rl/speed"), help="remove it to time compiling afresh")
    add("--peers", type=Path, default=Path("~/.cache/onefile-rl/peers"), help="where peers install")
    add("--peer-python", type=Path, help="a Python that already has the peers")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if min(options.rounds, options.threads) < 1 or (options.long is not None and options.long < 5):
        parser.error("--rounds and --threads must be 1 or more, and --long 5 or more")
    if not 0 <= options.seconds <= 3600:
        parser.error("--seconds must be from 0 to 3600")
    if options.peer_python and not options.peer_python.is_file():
        parser.error(f"--peer-python {options.peer_python} is not a file")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error("--device must be cpu, cuda or cuda:N")
    options.cache = options.cache.expanduser().absolute()
    return options


def main() -> None:
    options = parse()
    print(hardware(options), flush=True)
    try:
        options.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            write_data(Path(folder))
            complete = [Match(name, options, Path(folder)).play() for name in options.workloads or WORKLOADS]
    except OSError as error:
        sys.exit(f"error: {error}")
    if not all(complete):
        sys.exit("error: some contestants did not take part; the reasons are above")


if __name__ == "__main__":
    main()
