"""A copy of whoever made the logs, noise and all. Its return is known, so it tests the models."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .episodes import Episodes
from .model import USUAL

PARTS = 4  # Gaussians in a mixture, since operators differ
WIDTH = 128
BATCH_SIZE = 256


class Clone(nn.Module):
    def __init__(self, logs: Episodes) -> None:
        super().__init__()
        self.logs = logs
        self.size = logs.action.shape[1]
        self.net = nn.Sequential(
            nn.Linear(logs.obs.shape[1], WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, 2 * self.size if logs.choices else PARTS * (1 + 2 * self.size)),
        )

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each part's log probability, mean and standard deviation."""
        parts = self.net(obs).view(len(obs), PARTS, -1)
        logit, mean, log_std = parts.split([1, self.size, self.size], -1)
        return logit[..., 0].log_softmax(1), mean, log_std.clamp(max=1).exp() + 0.01

    def log_likelihood(self, rows: Tensor, action: Tensor) -> Tensor:
        log_prob, mean, std = self(self.logs.obs[rows])
        action = action[:, None]
        z = (action - mean) / std
        # An action at a bound stands for all beyond it, as when a valve is fully open
        beyond = torch.special.log_ndtr(-action * z)
        log_density = beyond.where(action.abs() > 0.999, -z.square() / 2 - std.log())
        return (log_prob + log_density.sum(-1)).logsumexp(1)

    def fit(self, updates: int) -> None:
        logs = self.logs
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        for rows in torch.randint(len(logs.obs), (updates, BATCH_SIZE)):
            optimizer.zero_grad()
            (-self.log_likelihood(rows, logs.action[rows]).mean()).backward()
            optimizer.step()
            schedule.step()
        self.requires_grad_(False)

    def untried(self, actions: Tensor) -> float:
        """The share of these actions, at the fitted rows, that the logs' policy would hardly take.
        If that policy never varies, the models learn no effect of an action, and all agree."""
        rows = self.logs.rows(self.logs.fitted)
        least = self.log_likelihood(rows, self.logs.action[rows]).quantile(1 - USUAL)
        return float((self.log_likelihood(rows, actions[rows]) < least).float().mean())

    def mask_at(self, obs: Tensor) -> Tensor | None:
        """Only discrete actions have one."""
        return None

    def act(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        log_prob, mean, std = self(obs)
        chosen = torch.arange(len(obs)), torch.multinomial(log_prob.exp(), 1)[:, 0]
        return torch.normal(mean[chosen], std[chosen]).clamp(-1, 1)

    def reset(self) -> None:
        """It has no memory."""

    def receive(self, reward: Tensor) -> None:
        """Nor does it hear rewards."""


class Chooser(Clone):
    """For discrete actions: a softmax over those allowed, and the chance that each is allowed.

    It stands in for any probabilities that were not logged, so it never sees the episodes that the
    estimators use. A fit that had seen them would give narrow, wrong intervals.
    """

    def log_probs(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        logits = self.net(obs)[:, : self.size]
        return (logits if mask is None else logits.masked_fill(~mask, -1e30)).log_softmax(1)

    def log_likelihood(self, rows: Tensor, action: Tensor) -> Tensor:
        mask = None if self.logs.mask is None else self.logs.mask[rows]
        return (self.log_probs(self.logs.obs[rows], mask) * action).sum(1)

    def loss(self, rows: Tensor) -> Tensor:
        logs = self.logs
        loss = -self.log_likelihood(rows, logs.action[rows]).mean()
        if logs.mask is None:
            return loss
        odds = self.net(logs.obs[rows])[:, self.size :]
        return loss + self.size * F.binary_cross_entropy_with_logits(odds, logs.mask[rows].float())

    def fit(self, updates: int) -> None:
        """It is kept as it was before it overfitted, by a tenth of its episodes."""
        episodes = self.logs.unfitted
        tests = self.logs.rows(episodes[::10])
        rows = self.logs.rows(np.delete(episodes, np.s_[::10])) if len(episodes) > 1 else tests
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        least, best = math.inf, self.net.state_dict()
        for step, batch in enumerate(rows[torch.randint(len(rows), (updates, BATCH_SIZE))], 1):
            optimizer.zero_grad()
            self.loss(batch).backward()
            optimizer.step()
            schedule.step()
            if (updates - step) % 100 == 0 and (loss := self.loss(tests).item()) < least:
                least, best = loss, copy.deepcopy(self.net.state_dict())
        self.net.load_state_dict(best)
        self.requires_grad_(False)

    def mask_at(self, obs: Tensor) -> Tensor | None:
        """A draw of the actions that an imagined state allows. If none, the likeliest."""
        if self.logs.mask is None:
            return None
        chance = self.net(obs)[:, self.size :].sigmoid()
        mask = torch.rand_like(chance) < chance
        return mask | (~mask.any(1, keepdim=True) & (chance == chance.amax(1, keepdim=True)))

    def act(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        return torch.eye(self.size)[torch.multinomial(self.log_probs(obs, mask).exp(), 1)[:, 0]]
