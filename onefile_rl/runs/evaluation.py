"""Playing evaluation episodes side by side, apart from training, and adding up their figures."""

import contextlib
import copy
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..attributes import walk
from ..generators import keeping_random_state
from .flags import Flags
from .identity import own_maker
from .signals import STOP_SIGNALS
from .state import is_unsavable

Figures = dict[str, Any]  # of an episode or an evaluation, by name
Play = Callable[[list[int]], list[Figures]]
AnyAgent = TypeVar("AnyAgent", bound=nn.Module)


def evaluation_seeds(seed: int, episodes: int) -> list[int]:
    sequences = [np.random.SeedSequence([seed, k], spawn_key=[1]) for k in range(episodes)]
    return [int(sequence.generate_state(1)[0]) for sequence in sequences]


def cpu_copy(agent: AnyAgent, leave: tuple[str, ...] = ()) -> AnyAgent:
    """An agent to evaluate: it runs in any process, and nothing that it does reaches training.
    The attributes in `leave`, such as a large buffer, are None in the copy."""
    copies: dict[int, Any] = {id(getattr(agent, name)): None for name in leave}
    for slot in walk(agent, seen=set(copies)):
        value = slot.value
        if isinstance(value, Tensor):
            copies.setdefault(id(value), value.detach().to("cpu", copy=True))
        elif isinstance(value, torch.device):
            copies[id(value)] = torch.device("cpu")
        elif isinstance(value, torch.optim.Optimizer | types.ModuleType) or is_unsavable(value):
            copies[id(value)] = value  # these need not or cannot be copied
    return copy.deepcopy(agent, copies).eval()


def in_parallel(play: Play, seeds: list[int], args: Flags) -> list[Figures]:
    """Share the seeds out among forked processes. A user's own task gets only this one by default,
    since it may talk to a simulator or a robot that there is one of."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    is_own = ":" in args.env or own_maker(args.env) is not None
    workers = min(args.eval_workers or (1 if is_own else min(cores, 16)), len(seeds))
    shares = [share.tolist() for share in np.array_split(seeds, workers)]
    played: dict[int, list[Figures]] = {}
    with keeping_random_state(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # so that the sums are the same in any process
        with contextlib.ExitStack() as processes:
            pipes = [fork(play, share, processes) for share in shares if workers > 1]
            for k, pipe in enumerate(pipes):
                with contextlib.suppress(EOFError):
                    played[k] = pipe.recv()
        # A share whose process failed is played here, where any error is shown
        return [
            episode for k, share in enumerate(shares) for episode in played.get(k) or play(share)
        ]


def fork(play: Play, seeds: list[int], stack: contextlib.ExitStack) -> Connection:
    """Start a process that ends with the stack, or with this one. Returns its answer's pipe."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def end_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    def work() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=end_with_parent, daemon=True).start()
        with contextlib.suppress(Exception):
            sender.send(play(seeds))

    process = context.Process(target=work)
    process.start()
    sender.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return receiver


def summarize(episodes: list[Figures]) -> Figures:
    """The returns, and the mean of every figure over the episodes that give it. Many tasks report
    success only when they are won, so if any episode does, the silent ones have failed."""
    result: Figures = {"score": None, "success_rate": None}
    judged = any(episode.get("success_rate") is not None for episode in episodes)
    for key in dict.fromkeys(key for episode in episodes for key in episode):
        values = [episode[key] for episode in episodes if key in episode]
        known = [value for value in values if value is not None]
        if judged and ("success" in key or (key == "score" and known)):
            known += [0] * (len(episodes if key == "success_rate" else values) - len(known))
        result["return_mean" if key == "return" else key] = float(np.mean(known)) if known else None
    return result | {"returns": [float(episode["return"]) for episode in episodes]}


def describe(result: Figures) -> str:
    if not result["returns"]:
        return "no score, as there is no simulator"
    names = {"score": "score", "success_rate": "success rate", "return_mean": "return"}
    known = [f"{name} {result[key]:.2f}" for key, name in names.items() if result[key] is not None]
    return f"{', '.join(known)} over {len(result['returns'])} episodes"
