"""Check a script, in seconds and on made-up data, for the properties that every shipped script has.

    python tools/check.py my_idea.py [the script's own flags]
    python tools/check.py --all --device cuda     # every shipped script, really compiled; see --all --help

Flags reach the script, so that a term which is off by default can be checked too. A line that starts with
"slow" is no fault: it names what keeps the update from being compiled or replayed as a CUDA graph.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch.utils._pytree import keystr, tree_leaves_with_path

from _check import every_script, graph_replay
from _scripts.blocks import family
from _scripts.episodes import evaluation_env, play_episode
from _scripts.fake_data import small_settings
from _scripts.shipped import load_script


class Failure(Exception):
    """The script lacks a property."""


class Slow(Exception):
    """The script is right, but runs eagerly."""


def outcome(folder: Path) -> dict[str, Any]:
    """All that a finished run computed, by name."""
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    state = {key: checkpoint[key] for key in ("agent", "optimizers", "step")}
    state["python"] = {name: checkpoint["python"][name] for name in checkpoint.get("changed", [])}
    values = {keystr(path): value for path, value in tree_leaves_with_path(state)}
    values["metrics.jsonl"] = (folder / "metrics.jsonl").read_text()
    values["the final returns"] = json.loads((folder / "result.json").read_text())["returns"]
    return values


def differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    def same(x: Any, y: Any) -> bool:
        return type(x) is type(y) and (torch.equal(x, y) if isinstance(x, torch.Tensor) else x == y)

    return [name for name in one | other if not same(one.get(name), other.get(name))]


def expect(folder: Path, expected: dict[str, Any], advice: str) -> None:
    if differing := differences(outcome(folder), expected):
        raise Failure(f"{differing[0]} differs. {advice}")


class Checker:
    """Runs a script's own `train` in this process, each time from a fresh import."""

    script: Any  # the module, Run and first weights of the baseline
    run: Any
    initial: list[torch.Tensor]
    graphed: Any = None  # of the replayed run

    def __init__(self, path: Path, folder: Path, **settings: Any) -> None:
        script = load_script(path)
        self.path, self.folder, self.family = path, folder, family(script)
        self.code_hash = functools.cache(getattr(script, "code_hash", str))  # or it is a fifth of each tiny run
        self.settings = small_settings(script, folder, settings.get("env")) | settings

    def train(self, name: str, patch: Callable[[Any], None] = lambda script: None, **settings: Any) -> Path:
        script = load_script(self.path)
        script.code_hash = self.code_hash
        patch(script)
        with contextlib.redirect_stdout(io.StringIO()) as self.output, contextlib.redirect_stderr(self.output):
            script.train(script.Args(**self.settings | settings | {"run_dir": str(self.folder / name)}))
        return self.folder / name

    @functools.cached_property
    def baseline(self) -> dict[str, Any]:
        def spy(script: Any) -> None:
            class Run(script.Run):
                def __enter__(run) -> Any:
                    self.script, self.run = script, run
                    self.initial = [parameter.clone() for parameter in run.agent.parameters()]
                    return super().__enter__()

            script.Run = Run

        return outcome(self.train("baseline", spy))

    def uninterrupted(self, step: int) -> dict[str, Any]:
        """What a run resumed at `step` must equal. An online one loses the episodes in progress, and nothing else."""
        if self.family != "online":
            return self.baseline

        def new_episodes(script: Any) -> None:
            class Collector(script.Collector):
                def collect(collector, agent: Any, run: Any) -> Any:
                    if run.step == step:
                        collector.restart(step)
                    return super().collect(agent, run)

            script.Collector = Collector

        return outcome(self.train(f"restarted-{step}", new_episodes))

    def reaches_real_updates(self) -> None:
        _ = self.baseline
        if all(map(torch.equal, self.initial, self.run.agent.parameters())):
            raise Failure("no weight changed: no optimiser took a step")

    def one_seed_gives_one_result(self) -> None:
        expect(self.train("again"), self.baseline, "Give each random generator a seed from --seed.")

    def resuming_equals_no_interruption(self) -> None:
        def interrupt(script: Any) -> None:
            class Run(script.Run):
                def advance(run, *args: Any) -> None:
                    if run.step >= run.args.steps * 0.6:
                        signal.raise_signal(signal.SIGUSR1)
                    super().advance(*args)

            script.Run, script.stop = Run, lambda: sys.exit(75)

        with contextlib.suppress(SystemExit):
            self.train("resumed", interrupt)
            raise Failure("the run did not stop on a signal")
        advice = "Keep whatever changes during training in the agent or the buffer, not in a global or a local."
        step = torch.load(self.folder / "resumed/checkpoint.pt", weights_only=True)["step"]
        expect(self.train("resumed"), self.uninterrupted(step), advice)

    def graph_replay_equals_eager(self) -> None:
        def record(script: Any) -> None:
            class Graphed(script.Graphed):
                def __init__(graphed, *args: Any) -> None:
                    super().__init__(*args)
                    graphed.enabled, self.graphed = True, graphed

            script.Graphed, script.capture = Graphed, graph_replay.capture

        _ = self.baseline
        folder = self.train("replayed", record)
        expect(folder, self.baseline, "A graph freezes Python values: keep whatever changes in a tensor.")
        if not (self.graphed and self.graphed.enabled and self.graphed.graphs):
            raise Slow(self.reason_for_eager() or "no graph was captured")

    def compiles_whole(self) -> None:
        """Traces the update as --compile does, which finds what is in its way, but builds no C++."""

        def trace(script: Any) -> None:
            class Graphed(script.Graphed):
                def __init__(graphed, update: Any, agent: Any, *_: Any) -> None:
                    super().__init__(update, agent, False, True)
                    graphed.compiled = torch.compile(graphed.eager, backend="eager", fullgraph=True, dynamic=False)

            script.Graphed = Graphed

        _ = self.baseline
        if not hasattr(self.script, "accelerate"):
            raise Slow("this is a copy of a script from before --compile")
        torch.compiler.reset()
        self.train("traced", trace)
        if reason := self.reason_for_eager():
            raise Slow(reason)

    def reason_for_eager(self) -> str | None:
        lines = [line for line in self.output.getvalue().splitlines() if "eagerly" in line]
        return lines[0].partition(": ")[2] if lines else None

    def reloaded_policy_acts_the_same(self) -> None:
        _ = self.baseline
        trained = self.script.as_policy(self.run.agent.eval(), self.run.config["spaces"])
        reloaded = load_script(self.run.folder / "script.py").load_policy(self.run.folder)
        if not np.array_equal(self.actions_of(trained), self.actions_of(reloaded)):
            raise Failure("the actions differ. Keep whatever `act` takes from the data in an attribute of the agent.")

    def actions_of(self, policy: Any) -> list[np.ndarray]:
        """The first few of an episode, which the script's own loop plays."""
        with ActionLog(evaluation_env(self.script, self.run.args)) as env:
            play_episode(self.script, policy, env, self.run.args, seed=0)
        return env.actions


class ActionLog(gym.Wrapper):
    """Keeps the actions, and ends the episode after twenty."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.actions: list[np.ndarray] = []

    def step(self, action: Any) -> Any:
        self.actions.append(np.array(action))
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated or len(self.actions) == 20, info


CHECKS = [
    Checker.reaches_real_updates,
    Checker.one_seed_gives_one_result,
    Checker.resuming_equals_no_interruption,
    Checker.graph_replay_equals_eager,
    Checker.reloaded_policy_acts_the_same,
]


def check(path: Path, flags: list[str], trace: bool = True) -> bool:
    script, passed = load_script(path), True
    if missing := [name for name in ("Args", "train", "Run", "Graphed") if not hasattr(script, name)]:
        sys.exit(f"error: {path} has no {missing[0]}; start from a copy of a shipped training script")
    given = dataclasses.asdict(tyro.cli(script.Args, args=flags))
    named = {flag.removeprefix("--").removeprefix("no-").partition("=")[0].replace("-", "_") for flag in flags}
    with tempfile.TemporaryDirectory() as folder:
        try:
            checker = Checker(path, Path(folder), **{key: value for key, value in given.items() if key in named})
            _ = checker.baseline
        except Exception as error:
            cause = str(error) if type(error).__name__ == "UserError" else traceback.format_exc()
            print(f"FAIL  it does not train: {cause}")
            return False
        for each in [*CHECKS, Checker.compiles_whole] if trace else CHECKS:
            title = each.__name__.replace("_", " ")
            try:
                each(checker)
                print(f"ok    {title}")
            except Slow as reason:
                print(f"slow  {title}: {reason}")
            except Exception as error:
                print(f"FAIL  {title}: {error if isinstance(error, Failure) else traceback.format_exc()}")
                passed = False
    return passed


def main() -> None:
    if "--all" in sys.argv[1:]:
        sys.exit(every_script.main([word for word in sys.argv[1:] if word != "--all"]))
    if not any(word.partition("=")[0] == "--device" for word in sys.argv):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or PyTorch takes GPU memory that the checks never use
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.script.is_file():
        sys.exit(f"error: {options.script} is not a file")
    sys.exit(0 if check(options.script, [flag for flag in options.flags if flag != "--"]) else 1)


if __name__ == "__main__":
    main()
