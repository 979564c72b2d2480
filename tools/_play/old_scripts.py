"""Playing a run that does not keep the package that it ran on, as none did before 0.3.

Its script is given the names that it knew, built on today's. Only what loading, playing and
evaluating call has to work. What only training calls is a placeholder.
"""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onefile_rl import migration, tasks
from onefile_rl.runs import evaluation, flags, stored
from onefile_rl.tasks import environments, goals, wrappers


class ReachingPolicy(tasks.Policy):
    def __init__(self, agent: Any, spaces: Any) -> None:
        super().__init__(agent, spaces)
        self.data_goals = np.array(spaces["goals"])
        self.unit = np.where(np.array(spaces["obs_std"]) > 1e-6, spaces["obs_std"], np.inf)

    def distance(self, obs: np.ndarray, goal: np.ndarray) -> float:
        return float(np.sqrt(np.square((obs.ravel() - goal.ravel()) / self.unit).mean()))


def atari_env(name: str, dataset: str | None = None, frames: int = 108_000, **options: Any) -> Any:
    options.setdefault("max_frames", frames)
    return tasks.make_env(name, dataset, **options)


def atari_policy(agent: Any) -> tasks.Policy:
    record: Any = migration.complete_record({"spaces": {"actions": 18}})
    return tasks.Policy(agent, record)


GOALS = dict(make_env=functools.partial(tasks.make_env, goals="dict"), Policy=tasks.Policy)
REACHING = dict(make_env=functools.partial(tasks.make_env, goals="observation"), GOALS=5)
ONLINE = dict(make_env=tasks.make_env, Policy=tasks.Policy, action_bounds=tasks.action_bounds)
ATARI = dict(make_env=atari_env, Policy=atari_policy, normalized_score=tasks.normalized_score)
OLD_NAMES: dict[str, dict[str, Any]] = {
    "onefile_rl.runs": vars(flags) | vars(stored) | vars(evaluation),
    "onefile_rl.tasks.atari": ATARI,
    "onefile_rl.tasks.goals": GOALS | dict(GoalTask=goals.GoalTask, TrainingTask=object),
    "onefile_rl.tasks.online": ONLINE | dict(Copies=object),
    "onefile_rl.tasks.own": vars(wrappers) | vars(environments),
    "onefile_rl.tasks.reaching": REACHING | dict(Policy=ReachingPolicy),
    "onefile_rl.tasks.replaying": dict(Task=object, Progress=object),
}


class OldModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if path in OLD_NAMES or path == "onefile_rl.tasks":
            return OldModule(path)
        if name in OLD_NAMES.get(self.__name__, {}):
            return OLD_NAMES[self.__name__][name]
        if hasattr(today := importlib.import_module(self.__name__), name):
            return getattr(today, name)
        return importlib.import_module(path)


def import_as_then(name: str, *arguments: Any) -> Any:
    """In place of `__import__`, for the package."""
    if name not in (*OLD_NAMES, "onefile_rl", "onefile_rl.tasks"):
        return __import__(name, *arguments)
    return OldModule(name if arguments[2] else "onefile_rl")


def exportable(policy: Any, args: Any, spaces: Any) -> tasks.Policy:
    """The first two releases' policies were their scripts' own, and no on-policy agent said in
    PyTorch how it acts."""
    agent = policy.agent
    if "rollout_steps" in vars(args) and "dataset" not in vars(args):
        agent.greedy = lambda: policy
        agent.act_from = getattr(agent, "act_from", None) or on_policy_act(agent)
    return tasks.Policy(agent, getattr(policy, "spaces", spaces))


def on_policy_act(agent: Any) -> Callable[[Tensor], Tensor]:
    """A copy that acted in some other way is found out when export compares the two."""
    stats = agent.obs_stats
    mean, std, low, high = map(torch.tensor, (stats.mean, stats.var + 1e-8, agent.low, agent.high))
    middle, radius = [torch.tensor(getattr(agent, name, 0)) for name in ("middle", "radius")]
    mappings: list[Callable[[Tensor], Tensor]] = [
        lambda sample: sample.clamp(low, high),
        lambda sample: (middle + radius * sample).clamp(low, high),
        lambda sample: (low + (1 + sample.tanh()) / 2 * (high - low)).clamp(low, high),
    ]
    probe = torch.stack([torch.full_like(low, sample) for sample in (-0.7, 0.3)])
    expected = torch.tensor(agent.to_task(probe.numpy()))
    to_task = min(mappings, key=lambda mapping: (mapping(probe) - expected).abs().max().item())

    def act(obs: Tensor) -> Tensor:
        if agent.args.normalize_obs:
            obs = ((obs - mean) / std.sqrt()).clamp(-stats.clip, stats.clip)
        return to_task(agent.actor(obs.float()).reshape(-1, *low.shape))

    return act
