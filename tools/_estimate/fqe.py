"""The second estimator: fitted Q evaluation (Le et al., arXiv 1903.08738).

    Q(s,a)  ←  r + γ (1 - d) Q̄(s',π(s'))          Q̄ is a copy of Q, made every few updates

The mean of Q(s₀,π(s₀)) is a discounted return, so it is compared only with the same fit for the
logged actions. There is no Huber loss and no minimum over critics, since both would bias a mean.
"""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .episodes import Episodes

WIDTH = 128
BATCH_SIZE = 256
COPY_EVERY = 4  # updates. k copies reach only 1 - γᵏ of a steady reward's value.


def discount(logs: Episodes) -> float:
    """Q does not see the clock, so little weight may be left when an episode is cut."""
    return 1 - 1 / np.clip(logs.lengths.max() / 3, 2, 100)


def discounted_returns(logs: Episodes) -> np.ndarray:
    """Of each logged episode. One that was cut goes on at the mean of its later rewards."""
    gamma, reward = discount(logs), logs.reward.double().numpy()
    step = np.arange(len(reward)) - logs.first[logs.episode]
    is_late = step >= logs.lengths[logs.episode] // 2
    late = np.add.reduceat(reward * is_late, logs.first) / np.add.reduceat(1 * is_late, logs.first)
    is_cut = logs.terminal.numpy()[logs.first + logs.lengths - 1] == 0
    ever_after = is_cut * gamma**logs.lengths * late / (1 - gamma)
    return np.add.reduceat(gamma**step * reward, logs.first) + ever_after


def first_values(logs: Episodes, actions: Tensor, updates: int) -> np.ndarray:
    """Q at the first row of each fitted episode, for the policy that takes these `actions`."""
    rows = logs.rows(logs.fitted)
    is_last = np.isin(rows, logs.first + logs.lengths - 1)
    rows = rows[~is_last | (logs.terminal[rows] > 0).numpy()]  # the others have no next action
    following = (rows + 1).clamp(max=len(actions) - 1)
    inputs = torch.cat([logs.obs[rows], logs.action[rows]], 1)
    next_inputs = torch.cat([logs.next_obs[rows], actions[following]], 1)
    gamma = discount(logs)
    carried = gamma * (1 - logs.terminal[rows].double())
    q = fit(inputs, logs.reward[rows].double(), next_inputs, carried, 1 / (1 - gamma), updates)
    first = logs.first[logs.fitted]
    return q(torch.cat([logs.obs[first], actions[first]], 1))


def values_to_the_end(
    logs: Episodes, rows: Tensor, actions: Tensor, updates: int
) -> tuple[np.ndarray, np.ndarray]:
    """At these rows of whole episodes, Q for the logged action and for the policy's. This Q is not
    discounted. It sees the clock, and counts the rewards until the episode's end."""
    step = rows - torch.from_numpy(logs.first[logs.episode[rows]])
    seen = torch.cat([logs.obs[rows], 4 * step[:, None] / logs.lengths.max()], 1)
    logged, own = (torch.cat([seen, taken[rows]], 1) for taken in (logs.action, actions))
    carried = (step.roll(-1) > 0).double()
    horizon = len(rows) / int((step == 0).sum())
    q = fit(logged, logs.reward[rows].double(), own.roll(-1, 0), carried, horizon, updates)
    return q(logged), q(own)


def fit(
    inputs: Tensor,
    reward: Tensor,
    next_inputs: Tensor,
    carried: Tensor,
    horizon: float,
    updates: int,
) -> Callable[[Tensor], np.ndarray]:
    """Q. `carried` is the weight of the next row's, and `horizon` about how many rewards count."""
    # The network learns (Q - mean) / std, whose Bellman equation has the rewards below
    mean = reward.mean() / (1 - carried.mean())
    centred = reward - (1 - carried) * mean
    std = 2 * centred.std() * horizon**0.5 + 1e-30
    most = horizon if carried.max() < 1 else len(reward)  # rewards that can add up
    bounds = [torch.stack([x, x * most]) for x in reward.aminmax()]
    low, high = float((bounds[0].min() - mean) / std), float((bounds[1].max() - mean) / std)
    reward, carried = (centred / std).float(), carried.float()

    torch.manual_seed(0)  # the same first weights and batches for every policy
    critic = nn.Sequential()
    for size in (inputs.shape[1], WIDTH):
        critic.extend([nn.Linear(size, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU()])
    critic.extend([nn.Linear(WIDTH, 1), nn.Flatten(0)])
    target = copy.deepcopy(critic).requires_grad_(False)
    weights = [weight.detach() for weight in critic.parameters()]
    copies = [weight.detach() for weight in target.parameters()]
    optimizer = torch.optim.Adam(critic.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for step, batch in enumerate(torch.randint(len(inputs), (updates, BATCH_SIZE)), 1):
        goal = (reward[batch] + carried[batch] * target(next_inputs[batch])).clamp(low, high)
        optimizer.zero_grad()
        (critic(inputs[batch]) - goal).square().mean().backward()
        optimizer.step()
        schedule.step()
        if step % COPY_EVERY == 0:
            torch._foreach_copy_(copies, weights)
    return lambda rows: (mean + std * target(rows).double()).numpy()
