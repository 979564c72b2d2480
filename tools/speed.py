"""Time the shipped scripts beside d3rlpy and Stable-Baselines3, in alternating rounds. Use an idle machine.

    python tools/speed.py                       # every workload, on one CPU thread
    python tools/speed.py iql --device cuda     # also times the CUDA graph against eager updates
    python tools/speed.py iql --long 100        # does the speed hold, and the memory stay flat, for 100 rounds' steps?

Each peer is installed with pip, once, into an environment of its own that borrows this one's PyTorch.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import site
import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from _scripts.fake_data import atari_rows, transitions, write_hdf5, write_shard
from _scripts.shipped import ROOT


class Workload(NamedTuple):
    script: str
    flags: str
    warm_up: int  # steps
    steps: int  # timed in a round
    peer: str | None


D3RLPY, SB3 = "d3rlpy==2.8.1", "stable-baselines3==2.9.2"
CHEETAH = "--env halfcheetah --dataset HalfCheetah-v5.hdf5"
WORKLOADS = {
    "iql": Workload("offline/iql.py", CHEETAH, 50, 600, D3RLPY),
    "td3_bc": Workload("offline/td3_bc.py", CHEETAH, 50, 800, D3RLPY),
    "cql": Workload("atari/cql_atari.py", "--env breakout --dataset frames --batch-size 32", 10, 150, D3RLPY),
    "ppo": Workload("online/ppo_continuous.py", "--env HalfCheetah-v5", 2048, 8192, SB3),
    "her": Workload("goal_conditioned/her_ddpg.py", "--env FetchReach-v4", 200, 1200, SB3),
    "tc_iql": Workload("offline/tc_iql_adroit.py", "--env pen --dataset pen.hdf5", 20, 250, None),
}


def write_data(folder: Path) -> None:
    """Made-up rows, whose values make no difference to the arithmetic, and the pen sample's sizes."""
    write_hdf5(folder / "HalfCheetah-v5.hdf5", transitions(gym.make("HalfCheetah-v5"), (1000,) * 50))
    pen = argparse.Namespace(observation_space=gym.spaces.Box(-1, 1, (45,)), action_space=gym.spaces.Box(-1, 1, (24,)))
    write_hdf5(folder / "pen.hdf5", transitions(pen, (100,) * 200))
    write_shard(folder / "frames", atari_rows(2000, actions=4))


def peer_python(requirement: str, options: argparse.Namespace) -> Path:
    if options.peer_python:
        return options.peer_python.absolute()
    folder = options.peers.expanduser().absolute() / requirement.replace("==", "-")
    if not (folder / "installed").exists():
        print(f"installing {requirement} in {folder}", flush=True)
        venv.create(folder, with_pip=True)
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        output([folder / "bin/python", "-m", "pip", "install", requirement])
        (folder / "installed").touch()
    return folder / "bin/python"


def output(command: list[Any], **options: Any) -> str:
    words = [str(word) for word in command]
    process = subprocess.run(words, capture_output=True, text=True, **options)
    if process.returncode:
        sys.exit(f"error: {' '.join(words)} failed:\n{process.stderr[-2000:]}")
    return process.stdout


class Bench:
    """Takes each measurement in a new process."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.hardware = ["--device", options.device, "--threads", options.threads]

    def run(self, *command: Any) -> dict[str, Any]:
        threads = {f"{library}_NUM_THREADS": str(self.options.threads) for library in ("OMP", "OPENBLAS", "MKL")}
        return json.loads(
            output(
                list(command), cwd=self.folder, env=os.environ | threads | {"PYTHONPATH": str(ROOT / "tools")}
            ).splitlines()[-1]
        )

    def ours(self, measure: str, work: Workload, window: int, windows: int = 1, *flags: str) -> dict[str, Any]:
        command = [sys.executable, "-m", "_speed.timed", measure, work.warm_up, window, ROOT / work.script]
        steps = work.warm_up + window * windows
        return self.run(*command, *work.flags.split(), "--steps", steps, *self.hardware, *flags)

    def compare(self, name: str) -> None:
        work, rivals = WORKLOADS[name], {}
        if work.peer:
            peer = [
                peer_python(work.peer, self.options),
                ROOT / "tools/_speed/peers.py",
                name,
                work.steps,
                *self.hardware,
            ]
            rivals[work.peer.partition("==")[0]] = lambda: self.run(*peer)
        if self.options.device != "cpu":
            rivals["eager updates"] = lambda: self.ours("speed", work, work.steps, 1, "--no-cuda-graph")
        rounds, floors = [], []
        for _ in range(self.options.rounds):  # the floor too, since a shared machine's speed drifts
            rounds.append({"ours": self.ours("speed", work, work.steps)} | {who: run() for who, run in rivals.items()})
            floors.append(self.ours("floor", work, work.warm_up, 1, "--no-cuda-graph")["seconds"])
        rates = {who: [each[who]["rates"][0] for each in rounds] for who in rounds[0]}
        print(f"\n{work.script}")
        for who, own in rates.items():
            ratios = sorted(ours / theirs for ours, theirs in zip(rates["ours"], own, strict=True))
            ratio = f"  ours is {statistics.median(ratios):.2f}× that ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            figures = f"{statistics.median(own):8.1f} steps/s, peak {max(r[who]['peak'] for r in rounds) / 1e6:4.0f} MB"
            print(f"  {who:18}{figures}{ratio if who != 'ours' else ''}")
        step, floor = 1 / statistics.median(rates["ours"]), statistics.median(floors)
        print(f"  {1000 * step:.3g} ms a step: {step / floor:.2f}× the floor of {1000 * floor:.3g} ms")
        shares = self.ours("profile", work, 2 * work.warm_up, 1, "--no-cuda-graph")
        shares["Python and autograd"] = 1 - sum(shares.values())
        print("  profile:", ", ".join(f"{part} {share:.0%}" for part, share in shares.items() if share), flush=True)

    def endure(self, name: str) -> None:
        work = WORKLOADS[name]
        found = self.ours("speed", work, work.steps, self.options.long)
        print(f"\n{work.script}, by fifths of {work.steps * self.options.long:,} steps")
        fifths = [slice(k * self.options.long // 5, (k + 1) * self.options.long // 5) for k in range(5)]
        print("  steps/s", *(f"{statistics.median(found['rates'][part]):8.1f}" for part in fifths))
        print("  MB     ", *(f"{max(found['memory'][part]) / 1e6:8.0f}" for part in fifths), flush=True)


def hardware(options: argparse.Namespace) -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    query = "import sys, torch; print(torch.backends.cpu.get_cpu_capability()); gpu = torch.cuda.is_available()\n"
    query += "print('no GPU used' if sys.argv[1] == 'cpu' else torch.cuda.get_device_name(sys.argv[1]) if gpu else '')"
    vectors, gpu = output([sys.executable, "-c", query, options.device]).splitlines()
    if not gpu:
        sys.exit(f"error: --device {options.device} is not available to PyTorch here; use cpu")
    cpu = f"{name[1] if name else platform.machine()} ({vectors}), {options.threads} of {os.cpu_count()} threads"
    return f"{cpu}, {gpu}, torch {importlib.metadata.version('torch')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", type=int, metavar="N", help="one run, N times as long as a round, without the peer")
    parser.add_argument("--peers", type=Path, default=Path("~/.cache/onefile-rl/peers"), help="where peers install")
    parser.add_argument("--peer-python", type=Path, help="a Python that already has the peer")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if min(options.rounds, options.threads) < 1 or (options.long is not None and options.long < 5):
        parser.error("--rounds and --threads must be 1 or more, and --long 5 or more")
    if options.peer_python and not options.peer_python.is_file():
        parser.error(f"--peer-python {options.peer_python} is not a file")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error("--device must be cpu, cuda or cuda:N")
    print(hardware(options), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        bench = Bench(options, Path(folder))
        for name in options.workloads or WORKLOADS:
            (bench.endure if options.long else bench.compare)(name)


if __name__ == "__main__":
    main()
