"""Watch a policy act in its task: what it is given, what it answers, and what it changes."""

import contextlib
import copy
import itertools
import random
import types
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from _scripts.episodes import evaluation_env, play_episode

STEPS = 100
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Step(NamedTuple):
    obs: Any  # a batch of one
    action: np.ndarray
    inputs: dict[Any, Any] | None  # given to `act_from`, by position or name; None if it was not called


def contents(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Something to compare for everything that a value holds, however deep, by dotted name."""
    if isinstance(value, Tensor):
        yield name, zlib.crc32(value.detach().flatten().contiguous().view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray):
        yield name, zlib.crc32(value.tobytes())
    elif isinstance(value, np.random.Generator):
        yield name, repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        yield name, list(contents(value.get_state(), name, set()))
    elif isinstance(value, random.Random):
        yield name, value.getstate()
    elif isinstance(value, int | float | str | set | np.generic | None):
        yield name, repr(value)
    elif not isinstance(value, CODE) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | tuple | deque):
            value = dict(enumerate(value))
        for key, item in (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items():
            is_internal = key in ("_modules", "_parameters", "_buffers")
            yield from contents(item, name if is_internal else f"{name}.{key}", seen)


def random_states() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(key).tobytes(), position, random.getstate()


@contextlib.contextmanager
def changes(agent: Any) -> Iterator[list[str]]:
    """After the block, the list names whatever in the agent the block has changed."""
    before = dict(contents(agent, "self", set()))
    changed: list[str] = []
    yield changed
    after = dict(contents(agent, "self", set()))
    changed += [name for name in before | after if before.get(name) != after.get(name)]


class Enough(Exception):
    """Ends the episode in progress."""


class Watched:
    """Stands in for a policy, and keeps each of its steps."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.steps: list[Step] = []
        self.inputs: dict[Any, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def __call__(self, obs: Any) -> np.ndarray:
        if len(self.steps) == STEPS:
            raise Enough
        self.inputs = None
        given = copy.deepcopy(obs)
        action = self.policy(obs)
        self.steps.append(Step(given, np.array(action), self.inputs))
        return action


def watch(script: Any, policy: Any, agent: Any, args: Any) -> list[Step]:
    """The first steps of the run's own evaluation."""
    watched = Watched(policy)
    with contextlib.ExitStack() as stack:
        if hasattr(agent, "act_from"):
            act_from = agent.act_from

            def spy(*positional: Any, **named: Any) -> Any:
                watched.inputs = copy.deepcopy(dict(enumerate(positional)) | named)
                return act_from(*positional, **named)

            stack.enter_context(mock.patch.object(agent, "act_from", spy))
        env = stack.enter_context(contextlib.closing(evaluation_env(script, args)))
        stack.enter_context(contextlib.suppress(Enough))
        for episode in itertools.count():
            play_episode(script, watched, env, args, script.evaluation_seed(args, episode))
    return watched.steps
