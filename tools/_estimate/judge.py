"""Both estimators, fitted to one file of logs, and the evidence that they give on a policy."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import fqe
from .clone import Clone
from .episodes import Actor, Episodes
from .model import Imagined, Models
from .verdict import Evidence

UPDATES = 3000  # of each network


class Finding(NamedTuple):
    evidence: Evidence
    imagined: Imagined
    actions: Tensor  # the policy's, at the rows of the fitted episodes


class Judge:
    def __init__(self, logs: Episodes, updates: int) -> None:
        self.logs = logs
        self.updates = updates
        torch.manual_seed(0)
        self.models = Models(logs)
        self.models.fit(updates)
        self.clone = Clone(logs)
        self.clone.fit(updates)
        self.cloned = self.models.imagine(self.clone)
        self.logged_values = fqe.first_values(logs, logs.action, updates)

    def gain(self, imagined: Imagined) -> tuple[float, float]:
        """Over the logged episodes that began at the same rows, and its standard error."""
        episodes, places, counts = np.unique(
            imagined.starts, return_inverse=True, return_counts=True
        )
        means = np.array([np.bincount(places, returns) / counts for returns in imagined.returns])
        gains = self.logs.per_episode * (means - self.logs.returns[episodes])  # [model, episode]
        between_episodes = gains.mean(0).var(ddof=1) / len(episodes)
        between_models = gains.mean(1).var(ddof=1)
        return float(gains.mean()), float(np.sqrt(between_episodes + between_models))

    def examine(self, policy: Any) -> Finding:
        logs = self.logs
        actor = Actor(policy, logs)
        imagined = self.models.imagine(actor)
        actions = actor.on_logs(logs.fitted)
        values = fqe.first_values(logs, actions, self.updates)
        returns = logs.returns[logs.whole]
        discounted = fqe.discounted_returns(logs)
        gain, error = self.gain(imagined)
        evidence = Evidence(
            is_fair=logs.is_fair,
            logged=float(logs.per_episode * returns.mean()),
            spread=float(logs.per_episode * returns.std()),
            gain=gain,
            error=error,
            miss=self.gain(self.cloned)[0],
            fqe_spread=float(discounted[logs.whole].std()),
            fqe_gain=float((values - self.logged_values).mean()),
            fqe_miss=float((self.logged_values - discounted[logs.fitted]).mean()),
            strays=imagined.strays,
            clone_strays=self.cloned.strays,
            untried=self.clone.untried(actions),
        )
        return Finding(evidence, imagined, actions)
