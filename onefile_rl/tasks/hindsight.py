"""Whether a goal task's own rewards and endings are those that hindsight would work out."""

import itertools
import math
from typing import Any

import numpy as np

from ..files import Json
from ..generators import keeping_random_state, seed_everything
from ..messages import UserError, blame
from .copies import Make
from .goals import GoalTask
from .spec import Spaces
from .wrappers import extra

__all__ = ["Audited", "GoalTask", "try_task"]
TRIAL_STEPS = 100  # of random play before training, and between two audits


def random_play(env: Any, steps: float, episodes: float = math.inf) -> list[tuple]:
    """Each step's achieved goal and reward."""
    seed_everything(0)
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    seen: list[tuple] = []
    while len(seen) < steps and episodes:
        action = rng.uniform(env.action_space.low, env.action_space.high)
        obs, reward, terminated, truncated, _ = env.step(action)
        seen.append((obs["achieved_goal"], reward))
        if terminated or truncated:
            episodes -= 1
            env.reset()
    return seen


def try_task(make: Make, spaces: Spaces) -> int:
    """Audit some random play before training, unless the task may be a real machine. Returns the
    time limit, or else the length of a random episode."""
    if spaces["seeding"] == "none":
        return spaces["time_limit"] or TRIAL_STEPS
    with keeping_random_state(), make() as env, blame(f"{extra(env, 'name')} failed"):
        if isinstance(env, Audited):
            check_reward_is_stateless(env.env)
            random_play(env, TRIAL_STEPS)
        horizon = spaces["time_limit"] or len(random_play(env, math.inf, episodes=1))
    return horizon


def check_reward_is_stateless(env: Any) -> None:
    places, rewards = map(np.array, zip(*random_play(env, TRIAL_STEPS), strict=True))
    if_reached = env.row_by_row("compute_reward", places, places)
    env.reset()
    later = env.row_by_row("compute_reward", places, places)
    if np.allclose(if_reached, rewards) or not np.allclose(if_reached, later):
        raise UserError(f"{env.name}'s compute_reward must go by its two goals alone, and no state")


class Audited(GoalTask):
    """A goal task that stops the run if one of its steps differs from what hindsight gives."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, extra(env, "name"))
        self.unaudited: list[tuple] = []
        self.seen: set[tuple] = set()  # which pairs of (success, terminated) there have been
        self.best_without_end = -math.inf  # the highest reward after which an episode went on

    def reset(self, **options: Any) -> tuple[Json, Json]:
        obs, info = self.env.reset(**options)
        self.goal = obs["desired_goal"]
        return obs, info

    def step(self, action: np.ndarray) -> tuple[Json, Any, bool, bool, Json]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        goals = (obs["achieved_goal"], self.goal, obs["desired_goal"])
        self.unaudited.append((*goals, reward, terminated, info["success"]))
        self.goal = obs["desired_goal"]
        if len(self.unaudited) == TRIAL_STEPS:
            self.audit()
        return obs, reward, terminated, truncated, info

    def audit(self) -> None:
        """Compare the latest steps with what hindsight would work out for their own goals."""
        *goals, reward, ended, success = map(np.array, zip(*self.unaudited, strict=True))
        self.unaudited.clear()
        self.expect("compute_reward", reward, *goals)

        # An end away from the goal is a crash, which compute_terminated need not explain. So is
        # one at the goal, in a task that can crash and whose goal has been seen not to end it.
        self.best_without_end = reward[~ended].max(initial=self.best_without_end)
        self.seen |= set(zip(success, ended, strict=True))
        flags_success = bool(self.seen & {(1, True), (1, False)})
        unflagged_miss = (success != 1) & (flags_success | (reward <= self.best_without_end))
        crashed = ended & ((success == 0) | unflagged_miss)
        self.seen |= {(0, True)} if crashed.any() else set()
        crashed |= ended & (self.seen >= {(0, True), (1, False)})
        self.expect("compute_terminated", ended[~crashed], *[rows[~crashed] for rows in goals])

    def expect(self, method: str, got: np.ndarray, achieved: np.ndarray, *goals: Any) -> None:
        """A task that moves its goal may pay for the old one or the new. At a threshold, rounding
        may fall on either side, so a little nearer and a little further are tried too."""
        agrees = np.zeros(len(got), bool)
        answers = []
        for nudge, goal in itertools.product((0, 1e-3, -1e-3), goals):
            moved = achieved + nudge * (goal - achieved.astype(float)) if nudge else achieved
            answers.append(self.row_by_row(method, moved, goal))
            agrees |= np.isclose(answers[-1], got, rtol=1e-4, atol=1e-5)
            if agrees.all():
                return
        k = agrees.argmin()
        raise UserError(
            f"{self.name}'s step gave {float(got[k]):g} where its {method} gives "
            f"{answers[0][k]:g}, so hindsight would be wrong. Define {method}(achieved, goal, "
            "info) to match `step` with an empty `info`, in the outermost wrapper that changes "
            "rewards, goals or endings. Or pass --goal-strategy none."
        )
