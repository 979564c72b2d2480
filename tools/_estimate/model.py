"""The first estimator: an ensemble of learned models, in which a policy plays imagined episodes.

Each model takes (s, a), and whether the clock is about to end the episode. It gives a Gaussian for
s' - s, the mean reward, and the chance of a terminal. Each weighs the logged episodes differently,
as a bootstrap does, so their spread shows how far other logs would have led to another answer.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .episodes import Episodes

MEMBERS = 5
WIDTH = 128
BATCH_SIZE = 128
USUAL = 0.995  # the models disagree unusually if they do so more than on this share of logged rows
IMAGINED_STEPS = 40_000  # about, in each model


class Player(Protocol):
    def reset(self) -> None: ...
    def act(self, obs: Tensor, mask: Tensor | None) -> Tensor: ...
    def receive(self, reward: Tensor) -> None: ...


class Imagined(NamedTuple):
    starts: np.ndarray  # the logged episode from whose first row each one began
    returns: np.ndarray  # [model, start]
    strays: float  # the share of the steps at which the models disagreed unusually
    shown: np.ndarray  # [step, episode, column]: the first few, with the reward as the last column


class Layer(nn.Module):
    """A linear layer for each model."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(gain * torch.randn(MEMBERS, inputs, outputs) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.zeros(MEMBERS, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Models(nn.Module):
    def __init__(self, logs: Episodes) -> None:
        super().__init__()
        self.logs = logs
        change = logs.next_obs - logs.obs
        change = change[logs.has_next > 0] if logs.has_next.sum() > 1 else change
        self.mean = torch.cat([change.mean(0), logs.reward.mean()[None]])
        self.std = torch.cat([change.std(0), logs.reward.std()[None]])
        self.low, self.high = widened(logs.obs)
        self.least, self.most = widened(logs.reward)
        self.falls = logs.terminal * (1 - logs.timed)  # the ends that a policy may cause or avoid
        self.usual = math.inf

        self.size = size = logs.obs.shape[1]
        inputs = size + logs.action.shape[1] + 1
        self.net = nn.Sequential()
        for pair in itertools.pairwise([inputs, WIDTH, WIDTH, WIDTH]):
            self.net.extend([Layer(*pair), nn.SiLU()])
        self.net.append(Layer(WIDTH, 2 * size + 2, gain=0.1))
        self.linear = Layer(inputs, 2 * size + 2, gain=0)  # much of most plants is linear

    def forward(self, obs: Tensor, action: Tensor, timed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised change and reward, the log of the change's spread, and the log odds of a
        terminal."""
        x = torch.cat([obs, action, timed[..., None]], -1).expand(MEMBERS, -1, -1)
        mean, log_std, odds = (self.net(x) + self.linear(x)).split(
            [self.size + 1, self.size, 1], -1
        )
        return mean, F.softplus(log_std + 6) - 6, odds[..., 0] - 4

    def losses(self, rows: Tensor) -> Tensor:
        """Each model's, on these rows or on a batch of its own."""
        logs = self.logs
        mean, log_std, odds = self(logs.obs[rows], logs.action[rows], logs.timed[rows])
        outcome = torch.cat([logs.next_obs[rows] - logs.obs[rows], logs.reward[rows, None]], -1)
        # A column that always changes by the same amount, such as a clock, has nothing to predict
        error = mean - ((outcome - self.mean) / self.std).where(self.std > 0, 0)
        # The mean is fitted by squared error. By likelihood, it would neglect the hard rows.
        misfit = error[..., :-1].detach().square() * (-2 * log_std).exp() / 2 + log_std
        change = (error[..., :-1].square() + 0.01 * misfit).mean(-1) * logs.has_next[rows]
        falls = self.falls[rows].expand_as(odds)
        ending = F.binary_cross_entropy_with_logits(odds, falls, reduction="none")
        return (change + error[..., -1].square() + ending).mean(-1)

    def fit(self, updates: int) -> None:
        logs = self.logs
        rows, tests = logs.rows(logs.fitted), logs.rows(logs.unfitted)
        tests = tests[torch.randperm(len(tests))[:4000]]
        weights = torch.empty(MEMBERS, len(logs.lengths)).exponential_()[:, logs.episode[rows]]
        batches = rows[torch.multinomial(weights, updates * BATCH_SIZE, replacement=True)]
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        best = [weight.detach().clone() for weight in self.parameters()]
        least = torch.full([MEMBERS], math.inf)
        for step, batch in enumerate(batches.split(BATCH_SIZE, 1), 1):
            optimizer.zero_grad()
            self.losses(batch).sum().backward()
            optimizer.step()
            schedule.step()
            if (updates - step) % 200 == 0:  # each model is kept as it was before it overfitted
                with torch.no_grad():
                    losses = self.losses(tests)
                    for kept, weight in zip(best, self.parameters(), strict=True):
                        kept[losses < least] = weight[losses < least]
                    least = least.minimum(losses)
        self.requires_grad_(False)
        for kept, weight in zip(best, self.parameters(), strict=True):
            weight.copy_(kept)
        mean, _, _ = self(logs.obs[tests], logs.action[tests], logs.timed[tests])
        self.usual = float(disagreement(mean).quantile(USUAL))

    def imagine(self, player: Player, mask_at: Callable[[Tensor], Tensor | None]) -> Imagined:
        """From logged first rows, and for as long as those episodes lasted or could have."""
        logs = self.logs
        longest = logs.lengths.max()
        starts = np.resize(logs.whole, np.clip(IMAGINED_STEPS // longest, 40, 2000))
        begun = np.tile(starts, MEMBERS)
        last = logs.first[begun] + logs.lengths[begun] - 1
        length = torch.from_numpy(np.where(self.falls[last] > 0, longest, logs.lengths[begun]))
        by_clock = logs.timed[last].maximum(self.falls[last])
        own = torch.arange(MEMBERS).repeat_interleave(len(starts)), torch.arange(len(begun))

        torch.manual_seed(0)
        noise = torch.Generator().manual_seed(0)  # every policy meets the same disturbances
        player.reset()
        obs = logs.obs[logs.first[begun]]
        alive = torch.ones(len(obs), dtype=torch.float64)  # the chance that it has not ended
        returns = torch.zeros_like(alive)
        steps = strays = 0.0
        shown = []
        for step in range(1, int(length.max()) + 1):
            action = player.act(obs, mask_at(obs))
            mean, log_std, odds = self(obs, action, by_clock * (length == step))
            outcome = self.mean + self.std * mean[own]
            reward = outcome[:, -1].clamp(self.least, self.most)
            player.receive(reward)
            returns += alive * reward
            steps += float(alive.sum())
            strays += float(alive[disagreement(mean) > self.usual].sum())
            shown.append(torch.cat([obs, reward[:, None]], 1).where(alive[:, None] > 0.5, math.nan))
            shown[-1] = shown[-1][:5].clone()
            disturbance = (
                self.std[:-1] * log_std[own].exp() * torch.randn(obs.shape, generator=noise)
            )
            obs = (obs + outcome[:, :-1] + disturbance).clamp(self.low, self.high)
            alive *= (length > step) * (1 - odds[own].sigmoid() * self.falls.any())
        by_model = returns.view(MEMBERS, -1).numpy()
        return Imagined(starts, by_model, strays / steps, torch.stack(shown).numpy())


def widened(column: Tensor) -> tuple[Tensor, Tensor]:
    """The logged range and a tenth more, beyond which nothing is imagined."""
    low, high = column.amin(0), column.amax(0)
    return low - (high - low) / 10, high + (high - low) / 10


def disagreement(mean: Tensor) -> Tensor:
    return (mean - mean.mean(0)).square().mean((0, 2))
