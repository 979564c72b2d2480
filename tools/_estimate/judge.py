"""The estimators, fitted to one file of logs, and the evidence that they give on a policy."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onefile_rl.speed.products import quickest_products

from . import fqe
from .clone import Chooser, Clone
from .episodes import Actor, Episodes
from .model import Imagined, Models
from .verdict import Evidence
from .weighted import doubly_robust

UPDATES = 3000  # of each network


class Finding(NamedTuple):
    evidence: Evidence
    imagined: Imagined
    actions: Tensor  # the policy's, at the rows of the fitted episodes


class Judge:
    @quickest_products()
    def __init__(self, logs: Episodes, updates: int) -> None:
        self.logs = logs
        self.updates = updates
        torch.manual_seed(0)
        self.models = Models(logs)
        self.models.fit(updates)
        self.clone = Chooser(logs) if logs.choices else Clone(logs)
        self.clone.fit(updates)
        self.cloned = self.models.imagine(self.clone, self.clone.mask_at)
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

    def weigh(self, actions: Tensor) -> dict[str, Any]:
        """The doubly robust estimate, for discrete actions."""
        logs = self.logs
        episodes = np.intersect1d(logs.fitted, logs.whole)
        if not logs.choices or len(episodes) < 2:
            return {}
        rows = logs.rows(episodes)
        q, v = fqe.values_to_the_end(logs, rows, actions, self.updates)
        agrees = (actions[rows] * logs.action[rows]).sum(1).double()
        fitted = self.clone.log_likelihood(rows, logs.action[rows]).double().exp().clamp(min=1e-6)
        chances = {"fitted": fitted}
        if logs.probability is not None:
            chances["logged"] = logs.probability[rows]
        found = {}
        for source, chance in chances.items():
            ratio, reward = (agrees / chance).numpy(), logs.reward[rows].numpy()
            estimate, error, *rest = doubly_robust(logs.lengths[episodes], ratio, reward, q, v)
            found[source] = [logs.per_episode * estimate, logs.per_episode * error, *rest]
        return found

    @quickest_products()
    def examine(self, policy: Any) -> Finding:
        logs = self.logs
        actor = Actor(policy, logs)
        imagined = self.models.imagine(actor, self.clone.mask_at)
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
            weighted=self.weigh(actions) or None,
        )
        return Finding(evidence, imagined, actions)
