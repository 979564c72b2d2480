"""Cal-QL (Nakamoto et al., arXiv 2303.05479), trained offline and then fine-tuned online.

The offline part is cql.py --calibrate: CQL that stops pushing a policy's action down once its Q is
below the return R that the data went on to get. With ã from the policy, and b from the policy and
from a uniform distribution, at density p(b):

    critics  (Q(s,a) - r - γ Q(s',ã'))²  +  w (log Σ_b exp(Q(s,b)) / p(b)  -  Q(s,a))
             with max(Q(s,b), R) in place of Q(s,b) for the policy's b
    actor    α log π(ã|s) - Q(s,ã)

Then each step plays an action drawn from the actor, stores the row, and makes the same update on a
batch that is half old rows and half new. CORL, whose settings these are, drops the bound online.
--calibrate-online keeps it, as the authors do.

    python offline/cal_ql_finetune.py --env antmaze-umaze-v2 --seed 0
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
    env: str = "hopper-medium-v2"  # a benchmark's or Minari's name; with --dataset, any task
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 2_000_000  # offline updates, plus online steps of one update each
    offline_steps: Annotated[int | None, "[0, inf)"] = None  # None: half, or those of --pretrained
    pretrained: runs.Origin = None  # a finished run of cql.py, in place of the offline part
    dataset_share: Annotated[float | None, "[0, 1]"] = 0.5  # of an online batch; None: rows alike
    buffer_size: Count = 1_000_000  # new rows that are kept; the oldest make way
    calibrate_online: bool = False  # keep the bound online, with R from finished episodes
    cql_weight: Weight = 10.0  # w: weight of the conservative term
    num_actions: Count = 10  # actions from each of its three sources, and in the max backup
    gap_min: Annotated[float | None, "[-inf, inf)"] = None  # lower clamp on that term in each row
    lagrange: bool = False  # also multiply that term by α', tuned to hold it at --target-gap
    target_gap: Annotated[float, "(-inf, inf)"] = 0.8  # g: α' grows while the term is above this
    max_backup: bool = False  # bootstrap from the best of several next actions
    calibrate: bool = True  # Cal-QL's bound, and Cal-QL's presets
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


# The flags that the offline part does not read, and that a --pretrained run need not share
ONLINE_FLAGS = ("dataset_share", "buffer_size", "calibrate_online")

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
        self.returns = dataset.returns  # unscaled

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

    def explore(self, obs: Tensor) -> Tensor:
        actions, _ = self.actor(self.normalize(obs)).sample(1)
        return actions[:, 0]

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


# ---- The online phase ----


class Replay:
    """The dataset, and beside it a ring of new rows. A checkpoint holds only what has changed, and
    so leaves the dataset out."""

    def __init__(self, buffer: Buffer, capacity: int) -> None:
        self.transitions = buffer.transitions
        self.buffer = buffer
        self.capacity = capacity
        self.device = buffer.transitions.obs.device
        self.new: dict[str, Tensor] = {}  # a column for each field of Batch
        self.size = torch.tensor(0, device=self.device)  # a tensor, so growing never recompiles
        self.end = 0  # the place after the newest row
        self.at_switch: runs.Figures = {}  # the evaluation before the first new row
        row_bytes = sum(column[0].nbytes for column in buffer.transitions)
        runs.check_memory(3 * capacity * row_bytes, "lower --buffer-size")  # saving copies it

    def add(self, **row: Tensor | float) -> None:
        if len(self.new.get("obs", [])) < self.capacity:
            self.make_room()
        place = self.end % len(self.new["obs"])
        for name in Batch._fields:
            self.new[name][place] = row[name]
        self.end = place + 1
        self.size.clamp_(min=self.end)

    def make_room(self) -> None:
        """For the first new row, and again if a resumed run is given more steps."""
        for name, column in self.transitions._asdict().items():
            kept = self.new.get(name, column[:0])
            self.new[name] = column.new_zeros(self.capacity, *column.shape[1:])
            self.new[name][: len(kept)] = kept

    def sample(self, size: int, dataset_share: float | None) -> Batch:
        if dataset_share is None:  # every row is as likely as any other, old or new
            count = len(self.transitions.obs)
            is_old = torch.rand(size, device=self.device) < count / (count + self.size)
        else:
            is_old = torch.arange(size, device=self.device) < round(dataset_share * size)
        rows = torch.randint(2**62, (size,), device=self.device) % self.size
        columns = []
        for name, old in self.buffer.sample(size)._asdict().items():
            mask = is_old.view(size, *[1] * (old.ndim - 1))
            columns.append(torch.where(mask, old, self.new[name].index_select(0, rows)))
        return Batch(*columns)

    def fill_returns(self, length: int, args: Args) -> None:
        """Give R to the episode that has just ended, or to as much of it as the ring holds."""
        size = int(self.size)
        rows = torch.arange(self.end - min(length, size), self.end, device=self.device) % size
        rewards = self.new["reward"][rows].cpu().numpy()
        terminals = self.new["terminal"][rows].cpu().numpy()
        returns = returns_to_go(rewards, terminals, args)
        self.new["mc_return"][rows] = torch.from_numpy(returns).to(self.device)


@torch.no_grad()
def take_step(policy: tasks.Policy, collector: tasks.Collector, replay: Replay) -> None:
    """Play an action drawn from the actor, and store the row that the dataset would hold."""
    args = policy.agent.args
    obs = torch.from_numpy(policy.from_task(collector.observe(), learning=True)).to(replay.device)
    if collector.lengths[0] == 0:
        policy.reset()
    action = policy.agent.explore(obs)
    step = collector.step(policy.to_task(action.cpu().numpy()))
    reward = np.array(step.dataset_reward[0], float)
    replay.add(
        obs=obs[0],
        action=action[0],
        reward=float(scale_rewards(reward, replay.buffer.returns, args)),
        next_obs=torch.from_numpy(policy.from_task(step.next_obs[0], learning=True))[0],
        terminal=float(step.dataset_terminal[0]),  # a time limit is no terminal
        mc_return=-math.inf,  # no bound, until the episode ends and R is known
    )
    if step.ended[0]:
        replay.fill_returns(collector.lengths[0], args)


def regret(collector: tasks.Collector, final: runs.Figures) -> float | None:
    """The share of online episodes that failed. If the task ever flags success, in training or in
    the final evaluation, an episode that ends without the flag has failed."""
    won, finished = collector.progress.won, collector.progress.finished
    if not finished or (won is None and final["success_rate"] is None):
        return None
    return 1 - (won or 0) / finished


# ---- Evaluation and training ----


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
    if args.calibrate_online and not args.calibrate:
        raise runs.UserError("--calibrate-online keeps the bound that --no-calibrate removes")
    scored_actions = args.batch_size * (3 * args.num_actions + 1)
    activations = 2 * scored_actions * args.critic_layers * args.hidden_dim
    runs.check_memory(4 * activations, "lower --num-actions or --batch-size")
    dataset = data.load(args.env, args.dataset, units=args.units, like=runs.earlier_spaces(args))
    offline_steps = runs.place_switch(args, dataset.source, ONLINE_FLAGS)
    online_steps = args.steps - offline_steps
    args = runs.fill(args, offline_steps=offline_steps)
    buffer = Buffer(dataset, args, device)
    replay = Replay(buffer, capacity=min(args.buffer_size, online_steps))
    with device:
        agent = Agent(args, buffer.transitions)
    if args.pretrained:
        runs.load_pretrained(args.pretrained, agent)
    policy = tasks.Policy(agent, dataset.spaces)
    collector = tasks.Collector(lambda: make_env(args.env, args.dataset), dataset.spaces, args.seed)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def mix_and_update() -> Metrics:
        batch = replay.sample(args.batch_size, args.dataset_share)
        if not args.calibrate_online:
            batch = batch._replace(mc_return=torch.full_like(batch.mc_return, -math.inf))
        return agent.update(batch)

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    def final_score() -> runs.Figures:
        final = runs.with_offline_figures(score(args.final_eval_episodes), replay.at_switch, args)
        return final | {"regret": regret(collector, final)}

    # With its proposals an update is as long as tens of others, and repays compiling that soon
    update = speed.accelerate(sample_and_update, agent, args, updates=10 * offline_steps)
    update_online = speed.accelerate(mix_and_update, agent, args, updates=10 * online_steps)
    buffers = dict(buffer=replay, episodes=collector.progress)
    with collector, runs.Run(args, agent, dataset.spaces, dataset.source, **buffers) as run:
        if args.pretrained and run.step == 0:
            run.advance({}, offline_steps)
        while run.step < offline_steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())  # counts the step, and logs or checkpoints when that is due

        if 0 < offline_steps == run.step < args.steps:  # the switch
            replay.at_switch = run.evaluate(lambda: score(args.final_eval_episodes))
            torch.manual_seed(tasks.episode_seed(args.seed, 0))  # whichever run came before
        if offline_steps == run.step < args.steps:  # a column that was all 0 may now move
            agent.normalize.std[~buffer.transitions.obs.any(0)] = 1

        while run.step < args.steps:
            if run.step > offline_steps and run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            take_step(policy, collector, replay)
            for step, episode in collector.pop_finished(run.step + 1):
                run.log("episode", episode, step)
            run.advance(update_online())
        run.finish(final_score)


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
