"""A copy of whoever made the logs, noise and all. Its return is known, so it tests the models."""

import torch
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
            nn.Linear(WIDTH, PARTS * (1 + 2 * self.size)),
        )

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each part's log probability, mean and standard deviation."""
        parts = self.net(obs).view(len(obs), PARTS, -1)
        logit, mean, log_std = parts.split([1, self.size, self.size], -1)
        return logit[..., 0].log_softmax(1), mean, log_std.clamp(max=1).exp() + 0.01

    def log_likelihood(self, obs: Tensor, action: Tensor) -> Tensor:
        log_prob, mean, std = self(obs)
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
            (-self.log_likelihood(logs.obs[rows], logs.action[rows]).mean()).backward()
            optimizer.step()
            schedule.step()
        self.requires_grad_(False)

    def untried(self, actions: Tensor) -> float:
        """The share of these actions, at the fitted rows, that the logs' policy would hardly take.
        If that policy never varies, the models learn no effect of an action, and all agree."""
        rows = self.logs.rows(self.logs.fitted)
        obs = self.logs.obs[rows]
        least = self.log_likelihood(obs, self.logs.action[rows]).quantile(1 - USUAL)
        return float((self.log_likelihood(obs, actions[rows]) < least).float().mean())

    def act(self, obs: Tensor) -> Tensor:
        log_prob, mean, std = self(obs)
        chosen = torch.arange(len(obs)), torch.multinomial(log_prob.exp(), 1)[:, 0]
        return torch.normal(mean[chosen], std[chosen]).clamp(-1, 1)

    def reset(self) -> None:
        """It has no memory."""

    def receive(self, reward: Tensor) -> None:
        """Nor does it hear rewards."""
