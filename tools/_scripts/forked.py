"""Run a script as `python script.py` would, in a fork that need not import PyTorch again."""

import filecmp
import importlib
import json
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from onefile_rl.messages import UserError

from .._command import plain_errors

SLOW_IMPORTS = ["torch._dynamo", "torch.utils.tensorboard", "onefile_rl.runs", "onefile_rl.data"]
SLOW_IMPORTS += ["onefile_rl.tasks.benchmarks.physics"]
OUR_FRAMES = r"(?s).*(<frozen runpy>|in load_script\n)[^\n]*\n"  # the start of a traceback


class Ended(NamedTuple):
    code: int | None
    output: str

    @property
    def cause(self) -> str:
        """The script's message, or its traceback."""
        before, found, message = f"\n{self.output}".rpartition("\nerror: ")
        warnings = [line for line in before.splitlines() if line.startswith("warning:")]
        own_frames = re.sub(OUR_FRAMES, "Traceback:\n", self.output)
        lines = [message.strip(), *warnings] if found else [f"exit code {self.code}", own_frames]
        return "\n".join(lines).strip()


def warm_up() -> None:
    before = set(os.environ)
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    sys.modules["onefile_rl.runs.code"].definitions()  # once, for all the forks
    for name in set(os.environ) - before:  # PyTorch's default cache would pass for the user's own
        del os.environ[name]


def start_afresh(script: Path) -> None:
    """Give the fork what a new process has: the script's folder, and generators without a seed."""
    sys.modules["torch"].default_generator.seed()
    sys.modules["torch"].set_num_threads(1)
    sys.modules["numpy"].random.seed()
    sys.path[0] = str(script.parent)
    frozen = script.parent / "onefile_rl"  # a sweep's script has its own, which may be older
    names = [str(path.relative_to(frozen)) for path in frozen.rglob("*.py")]
    if any(filecmp.cmpfiles(frozen, sys.modules["onefile_rl"].__path__[0], names)[1:]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "onefile_rl"]:
            del sys.modules[name]


def fork(work: Callable[[], object], script: Path) -> Ended:
    def child() -> None:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
        start_afresh(script)
        with plain_errors():
            work()

    warm_up()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = multiprocessing.get_context("fork").Process(target=child, name=script.name)
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        output.seek(0)
        return Ended(process.exitcode, output.read())


def ask(question: Callable[[], Any], script: Path = Path(__file__), blame: str = "") -> Any:
    """An answer that JSON can hold. Neither CUDA nor a user's modules enter this process."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        ended = fork(lambda: answer.write_text(json.dumps(question(), default=str)), script)
        if not answer.exists():
            raise UserError(blame + ended.cause)
        return json.loads(answer.read_text())


def run_script(script: Path, words: list[str], variables: dict[str, str], cwd: str = ".") -> Ended:
    def main() -> None:
        os.environ.update(variables)
        os.chdir(cwd)
        sys.argv = [str(script), *words]
        runpy.run_path(str(script), run_name="__main__")

    return fork(main, script)
