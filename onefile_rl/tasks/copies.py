"""One open copy of a task, in this process or in one of its own."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym

from ..messages import UserError, blame

Make = Callable[[], gym.Env]


class Copy:
    """`ask` starts `function(env, *arguments)`, and `answer` waits for its result."""

    def __init__(self, make: Make) -> None:
        self.env = make()

    def ask(self, function: Callable, *arguments: Any) -> None:
        self.result = function(self.env, *arguments)

    def answer(self) -> Any:
        return self.result

    def call(self, function: Callable, *arguments: Any) -> Any:
        self.ask(function, *arguments)
        return self.answer()

    def close(self) -> None:
        self.env.close()


class Worker(Copy):
    """In a forked process, which ends when it is closed, or with this one."""

    def __init__(self, make: Make) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=self.serve, args=(make, other_end))
        self.process.start()
        other_end.close()
        self.answer()

    def serve(self, make: Make, pipe: Connection) -> None:
        self.pipe.close()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)  # the run finishes its rollout before it stops
        try:
            with blame("the task failed"), make() as env:
                pipe.send(None)
                while True:
                    function, arguments = pipe.recv()
                    pipe.send(function(env, *arguments))
        except UserError as error:
            with contextlib.suppress(ConnectionError):  # then the error was that the run has ended
                pipe.send(error)

    def ask(self, function: Callable, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # its answer will tell
            self.pipe.send((function, arguments))

    def answer(self) -> Any:
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            answer = UserError("a process running the task died; the same command carries on")
        if isinstance(answer, UserError):
            raise answer
        return answer

    def close(self) -> None:
        self.pipe.close()
        self.process.join(10)
        self.process.kill()
