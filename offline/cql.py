"""CQL: Conservative Q-Learning (Kumar et al., arXiv 2006.04779), as CORL runs it.

SAC whose critics are pushed down on actions that the policy might take, and up on the data's. With
ã from the policy, and b from the policy and from a uniform distribution, at density p(b):

    critics  (Q(s,a) - r - γ Q(s',ã'))²  +  w (log Σ_b exp(Q(s,b)) / p(b)  -  Q(s,a))
    actor    α log π(ã|s) - Q(s,ã)

--calibrate gives Cal-QL (Nakamoto et al., arXiv 2303.05479), which stops pushing a policy's action
down once its Q is below the return that the data went on to get.

    python offline/cql.py --env hopper-medium-v2 --seed 0
"""

import copy
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "hopper-medium-v2"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 1_000_000  # updates
    cql_weight: Weight = 10.0  # w: weight of the conservative term
    num_actions: Count = 10  # actions from each of its three sources, and in the max backup
    gap_min: Annotated[float | None, "[-inf, inf)"] = None  # lower clamp on that term in each row
    lagrange: bool = False  # also multiply that term by α', tuned to hold it at --target-gap
    target_gap: Annotated[float, "(-inf, inf)"] = 0.8  # g: α' grows while the term is above this
    max_backup: bool = False  # bootstrap from the best of several next actions
    calibrate: bool = False  # Cal-QL's bound, and Cal-QL's presets
    sparse_reward: bool = False  # in that bound, a cut episode keeps its last reward for ever
    discount: Annotated[float, "[0, 1)"] = 0.99  # γ
    return_span: Weight = 0.0  # first scale rewards so that returns span this; 0: don't
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-5  # Adam's rate for the actor and log α
    critic_lr: Positive = 3e-4  # Adam's rate for the critics and log α'
    normalize: bool = True  # standardise observations by the dataset's statistics
    orthogonal: bool = False  # start every layer of every network orthogonal, with gain √2
    log_std_min: float = -20.0  # lower clamp on log σ
    log_std_max: float = 2.0  # upper clamp on log σ
    actor_layers: Count = 3  # hidden layers in the actor
    critic_layers: Count = 3  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, which are CORL's for locomotion. CORL has no settings for OGBench,
# whose long mazes take the discount that is usual there. A flag overrides its preset.
OGBENCH = dict(sparse_reward=True, final_eval_episodes=50)
PRESETS: runs.Presets = {
    "default": {},
    "hopper-medium": dict(return_span=1000.0),
    "hopper-medium-replay": {},
    "hopper-medium-expert": {},
    "adroit": dict(cql_weight=1.0, actor_lr=1e-4),
    "antmaze": dict(
        cql_weight=5.0,
        gap_min=-200.0,
        lagrange=True,
        max_backup=True,
        sparse_reward=True,
        reward_scale=10.0,
        reward_shift=-5.0,
        actor_lr=1e-4,
        normalize=False,
        critic_layers=5,
    ),
    "maze2d": dict(lagrange=True, target_gap=5.0),
    "ogbench": OGBENCH,
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-antmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(discount=0.995),
}
CAL_QL_PRESETS: runs.Presets = {name: row | dict(orthogonal=True) for name, row in PRESETS.items()}
CAL_QL_PRESETS["adroit"] |= dict(gap_min=-200.0, max_backup=True, normalize=False)


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit
    mc_return: Tensor  # R: the discounted return that the data went on to get


def scale_rewards(reward: np.ndarray, returns: np.ndarray, args: Args) -> np.ndarray:
    """Rewards as the critics learn them. `returns` are the dataset's, unscaled."""
    finished = returns[~np.isnan(returns)]
    span = float(np.ptp(finished)) if len(finished) else 0.0
    scale = args.reward_scale
    if args.return_span and span >= 1e-6:
        scale *= args.return_span / span
    return reward * scale + args.reward_shift


def returns_to_go(rewards: np.ndarray, terminals: np.ndarray, args: Args) -> np.ndarray:
    """R for each row of one episode. Like Q, it stops at the next terminal, of which an episode of
    AntMaze or OGBench can have many."""
    following = 0.0
    if args.sparse_reward and len(rewards):
        # Where every step costs, stopping the sum at the time limit would make failure look good
        following = float(rewards[-1]) / (1 - args.discount)
    backwards = []
    for reward, terminal in zip(rewards[::-1].tolist(), terminals[::-1].tolist(), strict=True):
        following = reward + args.discount * (1 - terminal) * following
        backwards.append(following)
    return np.array(backwards[::-1], dtype=np.float32)


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        reward = scale_rewards(dataset.columns["reward"], dataset.returns, args)
        terminal = dataset.columns["terminal"]
        ends = dataset.lengths.cumsum()[:-1]
        episodes = zip(np.split(reward, ends), np.split(terminal, ends), strict=True)
        mc_return = np.concatenate([returns_to_go(*episode, args) for episode in episodes])
        arrays = dataset.columns | {"reward": reward, "mc_return": mc_return}
        columns = [torch.from_numpy(arrays[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


class Normalizer(nn.Module):
    """Standardises observations by the dataset's mean and standard deviation."""

    def __init__(self, obs: Tensor, enabled: bool) -> None:
        super().__init__()
        size = obs.shape[1]
        self.mean = nn.Buffer(obs.mean(0) if enabled else torch.zeros(size))
        self.std = nn.Buffer(obs.std(0, correction=0) + 1e-3 if enabled else torch.ones(size))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std


class TanhGaussian(NamedTuple):
    """The distribution of tanh(u), with u from N(mean, σ), at each state of a batch."""

    mean: Tensor
    log_std: Tensor

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Actions as (row, sample, dimension), and their log-densities."""
        mean, log_std = self.mean[:, None], self.log_std[:, None]
        noise = torch.randn_like(mean.expand(-1, count, -1))
        raw = mean + log_std.exp() * noise  # u
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh²u), but finite
        return raw.tanh(), (log_normal - log_slope).sum(-1)


def make_orthogonal(net: nn.Sequential, last_gain: float) -> None:
    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, gain=last_gain if layer is net[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)


class Actor(nn.Module):
    """Gives a mean and a log σ at each state. All log σ share a learned scale and offset."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.log_std_range = (args.log_std_min, args.log_std_max)
        self.log_std_scale = nn.Parameter(torch.tensor(1.0))
        self.log_std_offset = nn.Parameter(torch.tensor(-1.0))
        self.net = nn.Sequential()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
            inputs = args.hidden_dim
        heads = speed.LastLinear(inputs, 2 * action_dim)
        self.net.append(heads)
        if args.orthogonal:
            make_orthogonal(self.net, last_gain=math.sqrt(2))
        else:
            nn.init.xavier_uniform_(heads.weight, gain=0.01)
            nn.init.zeros_(heads.bias)

    def forward(self, obs: Tensor) -> TanhGaussian:
        mean, log_std = self.net(obs).chunk(2, -1)
        log_std = self.log_std_scale * log_std + self.log_std_offset
        return TanhGaussian(mean, log_std.clamp(*self.log_std_range))


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    net = nn.Sequential()
    for _ in range(args.critic_layers):
        net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
        inputs = args.hidden_dim
    return net.append(speed.LastLinear(inputs, 1))


class TwinCritic(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.q1 = critic_network(args, obs_dim + action_dim)
        self.q2 = critic_network(args, obs_dim + action_dim)
        for net in (self.q1, self.q2):
            make_orthogonal(net, last_gain=math.sqrt(2) if args.orthogonal else 0.01)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Q as (critic, row, sample), for actions that are (row, sample, dimension)."""
        scores = []
        for first, activation, *rest in (self.q1, self.q2):
            weight, bias = first.parameters()
            state = F.linear(obs, weight[:, : obs.shape[1]], bias)  # once for all of its actions
            hidden = activation(state[:, None] + F.linear(actions, weight[:, obs.shape[1] :]))
            scores.append(nn.Sequential(*rest)(hidden.flatten(0, 1)))  # as 3 axes would cost copies
        return torch.stack(scores).view(2, *actions.shape[:2])

    def min(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self(obs, actions).amin(0)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = transitions.obs.shape[1]
        action_dim = transitions.action.shape[1]
        self.normalize = Normalizer(transitions.obs, enabled=args.normalize)
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(0.0))
        self.log_alpha_prime = nn.Parameter(torch.tensor(1.0))
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.alpha_optimizer = speed.adam([self.log_alpha], args.actor_lr)
        self.alpha_prime_optimizer = speed.adam([self.log_alpha_prime], args.critic_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.normalize(obs)).mean.tanh()

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs = self.normalize(batch.obs)
        policy = self.actor(obs)

        # π: SAC's actor, with α tuned to hold its entropy at minus the number of action dimensions
        policy_action, log_prob = policy.sample(1)
        alpha = self.log_alpha.detach().exp()
        actor_loss = (alpha * log_prob - self.critic.min(obs, policy_action)).mean()
        alpha_loss = -self.log_alpha * (log_prob.detach().mean() - policy_action.shape[-1])

        # Q: the target has no entropy. One pass scores the data's action and every proposal, at s.
        with torch.no_grad():
            next_obs = self.normalize(batch.next_obs)
            next_policy = self.actor(next_obs)
            next_actions, _ = next_policy.sample(args.num_actions if args.max_backup else 1)
            next_q = self.critic_target.min(next_obs, next_actions).amax(-1)
            target = batch.reward + args.discount * (1 - batch.terminal) * next_q
            proposals, log_density = self.propose(policy, next_policy)
        scores = self.critic(obs, torch.cat([batch.action[:, None], proposals], 1))
        q, q_proposed = scores[..., 0], scores[..., 1:]
        td_loss = (q - target).square().mean(-1).sum()

        # The conservative term: how far a soft maximum of Q over all actions is above the data's Q
        terms = {}
        if args.calibrate:
            q_uniform = q_proposed[..., : args.num_actions]
            q_policy = q_proposed[..., args.num_actions :]
            bound = batch.mc_return[:, None]
            q_proposed = torch.cat([q_uniform, q_policy.maximum(bound)], -1)
            terms["calibrated_share"] = (q_policy < bound).float().mean()
        gap = (q_proposed - log_density).logsumexp(-1) - q
        if args.gap_min is not None:
            gap = gap.clamp(min=args.gap_min)
        cql_gap = gap.mean(-1).sum()  # over both critics
        penalty = args.cql_weight * cql_gap
        if args.lagrange:
            alpha_prime = self.log_alpha_prime.exp().clamp(max=1e6)
            excess = args.cql_weight * (cql_gap - 2 * args.target_gap)
            penalty = alpha_prime.detach() * excess
            speed.descend(self.alpha_prime_optimizer, -0.5 * alpha_prime * excess.detach())
            terms["alpha_prime"] = alpha_prime
        critic_loss = td_loss + penalty

        # The actor's gradient passes through the critics, so it is taken before they change
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        speed.descend(self.alpha_optimizer, alpha_loss)
        polyak(self.critic_target, self.critic, args.polyak)
        return {
            "critic_loss": critic_loss,
            "td_loss": td_loss,
            "cql_gap": cql_gap,
            "actor_loss": actor_loss,
            "alpha_loss": alpha_loss,
            "alpha": alpha,
            "entropy": -log_prob.mean(),
            **terms,
            **runs.spread(q=q),
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }

    def propose(self, policy: TanhGaussian, next_policy: TanhGaussian) -> tuple[Tensor, Tensor]:
        """Uniform actions, then some from π(s) and from π(s'), with the log-density of each."""
        count = self.args.num_actions
        rows, action_dim = policy.mean.shape
        uniform = 2 * torch.rand(rows, count, action_dim, device=policy.mean.device) - 1
        log_uniform = torch.full_like(uniform[..., 0], -action_dim * math.log(2))
        here, log_here = policy.sample(count)
        there, log_there = next_policy.sample(count)
        actions = torch.cat([uniform, here, there], 1)
        return actions, torch.cat([log_uniform, log_here, log_there], 1)


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
        total += float(reward)
        if terminated or truncated:
            # 0 and 100 are the benchmark's random and expert returns, or failure and success
            score = tasks.normalized_score(env, total, info["success"])
            return {"return": total, "score": score, "success_rate": info["success"]}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env, args.dataset) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU. The checkpoint holds all that the agent took from the data."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, runs.blank_batch(run_dir, Batch))
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


def train(args: Args) -> None:
    presets = CAL_QL_PRESETS if args.calibrate else PRESETS
    args = runs.apply_preset(args, presets, tasks.preset_names(args.env))
    args, device = runs.set_up(args)
    scored_actions = args.batch_size * (3 * args.num_actions + 1)
    activations = 2 * scored_actions * args.critic_layers * args.hidden_dim
    runs.check_memory(4 * activations, "lower --num-actions or --batch-size")
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    # With its proposals an update is as long as tens of others, and repays compiling that soon
    update = speed.accelerate(sample_and_update, agent, args, updates=10 * args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
