"""The logged episodes as the estimators see them, and a run's policy in the same units."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onefile_rl import data, tasks
from onefile_rl.data import logs
from onefile_rl.messages import UserError

MOST_ROWS = 200_000  # to fit or to test on. A fit is too short to make use of more.


class Episodes:
    """Observations are standardised, actions are in [-1, 1] or one-hot, and rewards are raw."""

    def __init__(self, dataset: data.Dataset, reserve: float) -> None:
        self.spaces = dataset.spaces
        columns = {name: torch.from_numpy(column) for name, column in dataset.columns.items()}
        self.obs, self.action, self.reward = columns["obs"], columns["action"], columns["reward"]
        self.next_obs, self.terminal = columns["next_obs"], columns["terminal"]
        self.choices = self.spaces["actions"]
        if self.choices:
            self.action = torch.eye(self.choices)[self.action]
        self.mask = columns["mask"] if "masked" in self.spaces else None
        self.probability = columns.get("probability")
        if dataset.lengths.max() == 1:  # separate decisions, with nothing that follows them
            self.terminal = torch.ones_like(self.terminal)

        # The clock ends an episode that is cut, and also those that all stop at the longest length
        ends = dataset.lengths.cumsum() - 1
        is_longest = dataset.lengths == dataset.lengths.max()
        is_cut = dataset.columns["terminal"][ends] == 0
        self.timed = torch.zeros_like(self.terminal)
        self.timed[ends[is_cut | (is_longest & (is_longest.mean() > 0.5))]] = 1
        self.has_next = torch.ones_like(self.terminal)  # the row itself may stand in for the next
        self.has_next[ends] = (self.next_obs[ends] != self.obs[ends]).any(1).float()

        rewards = dataset.columns["reward"]
        self.lengths, self.returns = logs.stretches(dataset.lengths, dataset.returns, rewards)
        self.per_episode = len(self.lengths) / len(dataset.lengths)  # stretches, if it was cut so
        self.first = self.lengths.cumsum() - self.lengths
        self.episode = np.arange(len(self.lengths)).repeat(self.lengths)  # of each row
        self.order = np.random.default_rng(1).permutation(len(self.lengths))
        self.whole = self.order[np.isfinite(self.returns[self.order])]
        if len(self.whole) < 5:
            raise UserError(
                "the logs are too short to judge by: they need ten episodes or 100 rows"
            )

        # The estimators learn from episodes that the policy never saw, or they would flatter it
        self.is_fair = reserve > 0
        is_reserved = logs.reserved(len(self.lengths), reserve or 1 - logs.RESERVE)
        self.fitted = self.some(is_reserved)
        self.unfitted = self.some(~is_reserved)

    def some(self, among: np.ndarray) -> np.ndarray:
        chosen = self.order[among[self.order]]
        return chosen[self.lengths[chosen].cumsum() - self.lengths[chosen] < MOST_ROWS]

    def rows(self, episodes: np.ndarray) -> Tensor:
        return torch.from_numpy(np.flatnonzero(np.isin(self.episode, episodes)))

    def raw_obs(self, obs: Tensor) -> np.ndarray:
        units = self.spaces["units"]
        return np.array(units["mean"]) + np.array(units["std"]) * obs.numpy()

    def action_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The action that 0 stands for, and the change that 1 does."""
        low, high = tasks.action_bounds(self.spaces).reshape(2, -1)
        return (high + low) / 2, np.where(high > low, (high - low) / 2, 1)


class Actor:
    """A run's policy, which plays many episodes side by side."""

    def __init__(self, policy: Any, episodes: Episodes) -> None:
        self.policy = policy
        self.episodes = episodes

    def reset(self) -> None:
        self.policy.reset()

    def act(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        if choices := self.episodes.choices:
            labels = self.policy(self.episodes.raw_obs(obs), None if mask is None else mask.numpy())
            known = np.array(self.episodes.spaces.get("choices", range(choices)))
            return torch.from_numpy(labels[:, None] == known).float()
        middle, radius = self.episodes.action_scale()
        action = self.policy(self.episodes.raw_obs(obs)).reshape(len(obs), -1)
        if not np.isfinite(action).all():
            raise UserError("its policy gives actions that are not finite")
        return torch.from_numpy((action - middle) / radius).float()

    def receive(self, reward: Tensor) -> None:
        if hasattr(self.policy.agent, "receive"):  # as a Decision Transformer has
            self.policy.agent.receive(reward)

    def on_logs(self, chosen: np.ndarray) -> Tensor:
        """What it would do at each row of these episodes, having been shown the rows before."""
        logged = self.episodes
        actions = torch.zeros_like(logged.action)
        self.reset()
        for step in range(logged.lengths[chosen].max()):
            going = step < logged.lengths[chosen]
            rows = logged.first[chosen] + np.where(going, step, 0)
            mask = None if logged.mask is None else logged.mask[rows]
            actions[rows[going]] = self.act(logged.obs[rows], mask)[going]
            self.receive(logged.reward[rows])
        return actions
