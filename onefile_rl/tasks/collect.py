"""Training's copies of a task, which resume by playing their episodes again."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch

from ..files import Json
from ..generators import keeping_random_state, seed_everything
from ..messages import UserError, say
from .copies import Copy, Make, Worker
from .probe import is_undisturbed, same, trial
from .spec import Spaces


class Step(NamedTuple):
    """One step of every copy. Each field is a tuple or an array, with an entry for each copy."""

    next_obs: Any  # at an episode's end, its real last observation
    reward: Any
    terminated: Any
    ended: Any  # by termination or by the time limit
    success: Any
    # What the task's datasets hold for the step. Some benchmarks store other values than they give.
    dataset_reward: Any
    dataset_terminal: Any
    next_mask: Any  # the discrete actions that `next_obs` allows
    lost_life: Any  # in an Atari game
    real: Any  # false for no transition, as when a batched simulator spends the step on a reset


@dataclass
class Episode:
    """What it takes to play an episode in progress again, and to tell that it went the same."""

    seed: int | None = None  # None: the collector's rule gave it one, or none
    generator: Json | None = None  # the state of the task's own, before the episode
    actions: bytearray = field(default_factory=bytearray)  # in float64, one after another
    obs: Any = None  # where they led; None until the episode begins
    mask: Any = None  # the discrete actions that are allowed there
    total: float = 0.0
    length: int = 0


@dataclass
class Progress:
    """All of a collector that a checkpoint must hold."""

    playing: list[Episode]  # by copy
    steps: int = 0
    begun: int = 0  # episodes
    finished: int = 0
    won: int | None = None  # None until an episode ends with a word on its success
    exact: bool = True  # whether a resumed run goes on as an uninterrupted one would


def episode_seed(seed: int, episode: int) -> int:
    """The seed of a run's training episode, counted from 1."""
    return int(np.random.SeedSequence([seed, episode], spawn_key=[2]).generate_state(1)[0])


def reset(env: gym.Env, seed: int | None, state: Json | None, own_process: bool) -> tuple:
    """The first observation and mask, and without a seed, the task's random state before them."""
    if seed is not None:
        if own_process:  # or each fork would draw the same global numbers
            seed_everything(seed)
        obs, info = env.reset(seed=seed)
        return obs, info.get("action_mask"), None
    generator: Any = getattr(env.np_random, "bit_generator", None)
    if state:
        generator.state = state
    state = generator and generator.state
    obs, info = env.reset()
    return obs, info.get("action_mask"), state


def step(env: gym.Env, action: np.ndarray) -> tuple:
    """The fields of Step, but for the last."""
    obs, reward, terminated, truncated, info = env.step(action)
    stored = info.get("dataset_reward", reward), info.get("dataset_terminal", terminated)
    discrete = info.get("action_mask"), info.get("lost_life", False)
    return obs, reward, terminated, terminated or truncated, info["success"], *stored, *discrete


class Collector:
    """Call `observe` and `step` in turn, and `make_way` before an evaluation.

    Each episode gets a seed, which also seeds the global generators. With `seed_once`, only each
    copy's first episode does, and the global generators are left alone.
    """

    def __init__(
        self,
        make: Make,
        spaces: Spaces,
        seed: int,
        copies: int = 1,
        subprocesses: bool = False,
        seed_once: bool = False,
    ) -> None:
        self.open_copy = functools.partial(Worker if subprocesses else Copy, make)
        self.spaces = spaces
        self.seed = seed
        self.seed_once = seed_once
        self.subprocesses = subprocesses
        self.all_allowed = np.ones(spaces["actions"], bool)
        self.first_choice = spaces.get("choices", [0])[0]
        self.copies: list[Copy] = []
        self.finished: list[tuple[int, Json]] = []
        self.progress = Progress([Episode() for _ in range(copies)])
        seeding = spaces["seeding"]
        if seeding is None:
            make()  # which says that there is no simulator, before any offline training
        self.progress.exact = seeding == "seed" or (seeding == "global" and not subprocesses)
        self.stays_open = False  # while an evaluation plays in a copy of its own
        if seeding != "none":
            with contextlib.suppress(UserError):
                self.stays_open = is_undisturbed(self.open_copy, lambda: Copy(make))
        if copies > 1:
            assert seed_once  # episodes of several copies have no order to be numbered in
            self.check_copies()

    def check_copies(self) -> None:
        if self.spaces["seeding"] == "private":
            remedy = "draw from self.np_random in it, or use --num-envs 1"
            raise UserError(f"the task ignores its seed, so its copies play alike; {remedy}")
        remedy = "add --subprocesses, or " * (not self.subprocesses) + "use --num-envs 1"
        try:
            if self.spaces["seeding"] == "none":  # then a shared simulator cannot be seen
                self.open()
            elif not is_undisturbed(self.open_copy, self.open_copy):
                raise UserError("they share one simulator")
        except (UserError, OSError) as error:
            raise UserError(f"the task's copies cannot run together ({error}); {remedy}") from error
        finally:
            self.close()

    @property
    def env(self) -> Any:
        """The first copy, if it is in this process."""
        self.open()
        return self.copies[0].env

    @property
    def lengths(self) -> list[int]:
        """The steps so far in each copy's episode, or in the one that has just ended."""
        return [episode.length for episode in self.progress.playing]

    def observe(self) -> np.ndarray:
        """A row for each copy. One that has no episode in progress begins one."""
        self.open()
        progress = self.progress
        for k, episode in enumerate(progress.playing):
            if episode.obs is None and self.seed_once:
                seeds = np.random.SeedSequence([self.seed, progress.steps]).generate_state(k + 1)
                self.begin(k, int(seeds[k]))
            elif episode.obs is None:
                self.begin(k)
        return np.array([episode.obs for episode in progress.playing])

    def masks(self) -> np.ndarray:
        """After `observe`: a row for each copy, which is true for the actions that it allows."""
        return np.array([episode.mask for episode in self.progress.playing])

    def begin(self, copy: int, seed: int | None = None) -> None:
        """Start a new episode in this copy. A `seed` replaces the one that it would get."""
        self.open()
        self.progress.begun += 1
        episode = self.progress.playing[copy]
        vars(episode).update(vars(Episode(seed)))
        episode.obs, mask, episode.generator = self.reset(copy, episode)
        episode.mask = self.all_allowed if mask is None else mask

    def reset(self, copy: int, episode: Episode) -> tuple[Any, Any, Json | None]:
        seed = episode.seed
        if seed is None and not self.seed_once:
            seed = episode_seed(self.seed, self.progress.begun)
            seed_everything(seed)  # so that a task that draws from the global generators repeats
        ours = torch.get_rng_state()
        obs, mask, state = self.copies[copy].call(reset, seed, episode.generator, self.subprocesses)
        if self.spaces["seeding"] != "global":  # a task that seeds PyTorch must not reach training
            torch.set_rng_state(ours)
        return self.shaped(obs), mask, state

    def shaped(self, obs: Any) -> Any:
        return obs if isinstance(obs, dict) else obs.reshape(self.spaces["obs_shape"])

    def step(self, actions: Any) -> Step:
        """Play an action in each copy: in the task's own units, or a choice counted from 0."""
        progress = self.progress
        if isinstance(actions, torch.Tensor):
            actions = actions.numpy(force=True)
        if self.first_choice:
            actions = np.add(actions, self.first_choice)
        for copy, episode, action in zip(self.copies, progress.playing, actions, strict=True):
            episode.actions += np.asarray(action, float).tobytes()
            copy.ask(step, action)
        rows = []
        for k, episode in enumerate(progress.playing):
            obs, reward, terminated, ended, success, *stored, mask, lost = self.copies[k].answer()
            episode.obs = obs = self.shaped(obs)
            episode.mask = mask = self.all_allowed if mask is None else mask
            episode.total += reward
            episode.length += 1
            progress.steps += 1
            rows.append((obs, reward, terminated, ended, success, *stored, mask, lost, True))
            if ended:
                self.note_end(episode.total, episode.length, success)
                episode.obs = None
                if self.seed_once:
                    self.begin(k)
        return Step(*zip(*rows, strict=True))

    def note_end(self, total: float, length: int, success: float | None) -> None:
        progress = self.progress
        figures = {"return": total, "length": length, "success": success}
        self.finished.append((progress.steps, figures))
        progress.finished += 1
        if success is not None:
            progress.won = (progress.won or 0) + bool(success)

    def pop_finished(self, now: int) -> list[tuple[int, Json]]:
        """The episodes that have ended since the last call, each with the step at which it did. The
        latest step counts as step `now`."""
        finished, self.finished = self.finished, []
        return [(now - self.progress.steps + at, figures) for at, figures in finished]

    def open(self) -> None:
        if self.copies:
            return
        progress = self.progress
        for _ in progress.playing:
            self.copies.append(self.open_copy())
        if self.spaces["seeding"] == "private":  # use up what the past episodes drew
            current = progress.playing[0]
            past = progress.begun - (current.obs is not None)
            steps = progress.steps - current.length * (current.obs is not None)
            for _ in range(past):
                self.copies[0].call(trial, steps / past)
        for k, episode in enumerate(progress.playing):
            if episode.obs is not None and not self.replay(k, episode):
                say("note: the task did not repeat the episode in progress, so a new one begins")
                progress.exact = False
                episode.obs = None

    def replay(self, copy: int, episode: Episode) -> bool:
        """Whether the episode's actions lead to where they did. They are sent without a look at
        the observations, so never to a task that may be a real machine."""
        if self.spaces["seeding"] == "none":
            return False
        total = 0.0
        size = np.size(self.spaces["action_low"]) or 1
        with keeping_random_state():
            obs, *_ = self.reset(copy, episode)
            for action in np.frombuffer(bytes(episode.actions)).reshape(-1, size):
                obs, reward, _, ended, *_ = self.copies[copy].call(step, action)
                total += reward
                if ended:
                    return False
        return same((self.shaped(obs), total), (episode.obs, episode.total))

    def make_way(self) -> None:
        """Close the copies, unless another is known to run beside them without harm."""
        if not self.stays_open:
            self.close()

    def close(self) -> None:
        while self.copies:
            self.copies.pop().close()  # the last first: a process holds the pipes of earlier ones

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
