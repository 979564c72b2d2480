"""Parts of a run that no command does alone. speed.py runs this file."""

import importlib.util
import sys
from collections import Counter
from types import ModuleType

import torch
from progress import repeat

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mkldnn_convolution", "convolution_backward"}


def load_script(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("timed_script", path)
    assert spec and spec.loader
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def evaluation(path: str, env: str) -> None:
    """A step is an episode, ten at a time, as during training."""
    script = load_script(path)
    args = script.Args(env=env, steps=2048, eval_every=0, final_eval_episodes=1, run_dir="trained")
    script.train(args)
    policy = script.load_policy("trained")

    def work() -> int:
        script.evaluate(policy, args, 10)
        return 10

    repeat(work)


def loading(env: str, path: str) -> None:
    """A step is one reading of the whole file."""
    from onefile_rl import data  # which earlier commits lack

    def work() -> int:
        data.load(env, path)
        return 1

    repeat(work)


def profile(path: str, steps: str, *flags: str) -> None:
    """The CPU time of each operator in an eager step. It is the difference between a run and one
    twice as long, which leaves out the start and the final evaluation."""
    from onefile_rl.runs.flags import parse

    script = load_script(path)

    def milliseconds(length: int, run_dir: str) -> Counter[str]:
        words = [*flags, "--steps", str(length), "--run-dir", run_dir, "--no-compile"]
        with torch.profiler.profile() as profiler:
            script.train(parse(script.Args, [*words, "--final-eval-episodes", "1"]))
        return Counter({op.key: op.self_cpu_time_total / 1e3 for op in profiler.key_averages()})

    short = milliseconds(int(steps), "short")
    extra = milliseconds(2 * int(steps), "long") - short
    spent = Counter({op.removeprefix("aten::"): ms / int(steps) for op, ms in extra.items()})
    largest = ", ".join(f"{op} {ms:.3f}" for op, ms in spent.most_common(8))
    print(f"profile: products take {sum(spent[op] for op in PRODUCTS):.3f} ms of an eager step")
    print(f"profile: {largest}")


if __name__ == "__main__":
    part, *words = sys.argv[1:]
    {"evaluation": evaluation, "loading": loading, "profile": profile}[part](*words)
