"""What the tools share as commands: how they read their options, and how they fail."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import tyro

from onefile_rl.messages import UserError

Options = TypeVar("Options")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """What the user can put right ends the process with a message, and no traceback."""
    try:
        yield
    except BrokenPipeError:  # as with `| head`
        sys.exit(1)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def new_parser(about: str | None, name: str | None = None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(name, description=about, formatter_class=layout)


@plain_errors()
def run_tool(work: Callable[[Options], object], kind: type[Options], about: str | None) -> None:
    """A tool that writes files. It takes SIGTERM as Ctrl-C, so that a half-written one goes."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        work(tyro.cli(kind, description=about))
    except KeyboardInterrupt:
        sys.exit("stopped: the unfinished file was removed")
