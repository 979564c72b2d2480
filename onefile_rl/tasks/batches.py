"""Training's copies of a task, in a simulator that steps them all at once."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..generators import keeping_random_state
from .collect import Collector, Progress, Step, episode_seed
from .spec import Spaces
from .vectors import Vector, as_numpy


def open_copies(
    make: Callable[..., Any],
    spaces: Spaces,
    seed: int,
    copies: int,
    subprocesses: bool = False,
    tensors: bool = False,
) -> Collector:
    """A collector, which is batched if the task's record says that so many copies should be. The
    caller must then leave out each step that is not `real`."""
    options = inspect.signature(make).parameters.values()
    passes_them_on = any(each.name == "copies" or each.kind is each.VAR_KEYWORD for each in options)
    if passes_them_on and copies >= spaces.get("batched_from", np.inf):
        return BatchedCollector(make, spaces, seed, copies, tensors)
    is_atari = spaces["obs_dtype"] == "uint8"  # whose sticky actions repeat only under a new seed
    return Collector(make, spaces, seed, copies, subprocesses, seed_once=copies > 1 or not is_atari)


class BatchedCollector(Collector):
    """No copy's episode can be played again on its own, so a resumed run begins new ones. With
    `tensors`, whatever the simulator gives as tensors stays so."""

    def __init__(
        self, make: Callable[..., Any], spaces: Spaces, seed: int, copies: int, tensors: bool
    ) -> None:
        self.make = make
        self.spaces = spaces
        self.seed = seed
        self.convert: Callable[[Any], Any] = (lambda x: x) if tensors else as_numpy
        self.first_choice = spaces.get("choices", [0])[0]
        self.finished = []
        self.progress = Progress([], exact=False)
        self.counts = np.zeros(copies, int)  # the steps in each copy's episode
        self.totals = np.zeros(copies)
        self.vector: Vector = make(copies=copies)
        self.has_begun = False

    @property
    def env(self) -> Any:
        return self.vector.env

    @property
    def lengths(self) -> list[int]:
        return self.counts.tolist()

    def shaped(self, obs: Any) -> Any:
        return self.convert(obs).reshape(-1, *self.spaces["obs_shape"])

    def observe(self) -> np.ndarray:
        if not self.has_begun:  # not before now, when any checkpoint has been loaded
            with keeping_random_state():
                self.vector.reset(episode_seed(self.seed, self.progress.steps))
            self.has_begun = True
        return self.shaped(self.vector.obs)

    def masks(self) -> np.ndarray:
        return self.convert(self.vector.mask)

    def step(self, actions: Any) -> Step:
        progress = self.progress
        was_resetting = as_numpy(self.vector.resetting)
        step = self.vector.step(actions + self.first_choice if self.first_choice else actions)
        progress.steps += len(self.counts)
        self.counts += ~was_resetting
        self.totals += as_numpy(step.reward)
        success = [None] * len(self.counts) if step.success is None else as_numpy(step.success)
        for k in np.flatnonzero(as_numpy(step.ended)):
            won = None if success[k] is None else float(success[k])  # type: ignore[arg-type]
            self.note_end(float(self.totals[k]), int(self.counts[k]), won)
            self.totals[k] = self.counts[k] = 0
        reward, terminated, ended = map(self.convert, (step.reward, step.terminated, step.ended))
        rest = map(self.convert, (step.next_mask, step.lost_life, step.real))
        next_obs = self.shaped(step.next_obs)
        return Step(next_obs, reward, terminated, ended, success, reward, terminated, *rest)

    def make_way(self) -> None:
        """The batch stays open, since closing it would end its episodes."""

    def close(self) -> None:
        self.vector.env.close()
