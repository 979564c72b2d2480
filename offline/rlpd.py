"""RLPD: Reinforcement Learning with Prior Data (Ball et al., arXiv 2302.02948).

SAC from scratch, with half of each batch from a dataset. To learn from few steps it makes many
critic updates after each, which an ensemble with LayerNorm keeps from diverging. With ã from the
policy:

    critics  (Qᵢ(s,a) - r - γ (1 - d) (min of M random targets at (s',ã') - α log π(ã'|s')))²
    actor    α log π(ã|s) - mean of the Qᵢ(s,ã)

--dataset-share 0 draws no row from the dataset, which shows what the dataset is worth.

    python offline/rlpd.py --env antmaze-umaze-v2 --seed 0
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive  # their ranges are checked

Metrics = dict[str, Tensor]
Acting = Callable[[Tensor], Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "hopper-medium-v2"  # a benchmark's or Minari's name; with --dataset, any task
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 250_000  # steps in the task
    warmup_steps: Annotated[int, "[0, inf)"] = 5000  # of those, with uniform actions and no update
    dataset_share: Fraction = 0.5  # of each batch; the rest is new rows
    buffer_size: Count = 1_000_000  # new rows that are kept; the oldest make way
    utd: Count = 20  # critic updates after each step; the actor and α make one
    num_critics: Count = 10  # N
    num_targets: Count = 2  # M: targets whose minimum is bootstrapped from
    backup_entropy: bool = True  # bootstrap from the policy's entropy too
    discount: Fraction = 0.99  # γ
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor and log α
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    log_std_min: float = -20.0  # lower clamp on log σ
    log_std_max: float = 2.0  # upper clamp on log σ
    actor_layers: Count = 2  # hidden layers in the actor
    critic_layers: Count = 2  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, which are the paper's for locomotion. A flag overrides its preset.
# OGBench's rows follow Park et al., arXiv 2502.02538, and Li et al., arXiv 2507.07969.
DEEP = dict(actor_layers=3, critic_layers=3, backup_entropy=False)
ADROIT = DEEP | dict(steps=1_000_000)  # published for Adroit with sparse rewards, not D4RL's
OGBENCH = dict(
    steps=1_000_000,
    utd=1,
    backup_entropy=False,
    actor_layers=4,
    critic_layers=4,
    hidden_dim=512,
    final_eval_episodes=50,
)
PRESETS: runs.Presets = {
    "locomotion": {},
    "antmaze": DEEP | dict(num_targets=1, reward_shift=-1.0, steps=300_000),
    "adroit": ADROIT,
    "pensparse": ADROIT,
    "doorsparse": ADROIT,
    "hammersparse": ADROIT,
    "relocatesparse": ADROIT,
    "ogbench": OGBENCH,
    "ogbench-antmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(discount=0.995),
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = [torch.from_numpy(dataset.columns[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        self.transitions.action.clamp_(-1 + 1e-5, 1 - 1e-5)
        self.transitions.reward.mul_(args.reward_scale).add_(args.reward_shift)

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


class Actor(nn.Module):
    """The distribution of tanh(u), with u from N(mean, σ)."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.log_std_range = (args.log_std_min, args.log_std_max)
        self.net = nn.Sequential()
        inputs = obs_dim
        for _ in range(args.actor_layers):
            self.net.extend([nn.Linear(inputs, args.hidden_dim), nn.ReLU(inplace=True)])
            inputs = args.hidden_dim
        self.mean = speed.LastLinear(inputs, action_dim)
        self.log_std = speed.LastLinear(inputs, action_dim)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.net(obs)
        return self.mean(hidden), self.log_std(hidden).clamp(*self.log_std_range)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log-density."""
        mean, log_std = self(obs)
        noise = torch.randn_like(mean)
        raw = mean + log_std.exp() * noise  # u
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh²u), but finite
        return raw.tanh(), (log_normal - log_slope).sum(-1)


class Ensemble(nn.Module):
    """N critics, with a LayerNorm before each ReLU. A layer's weights are (critic, input, output),
    so it is one batched product."""

    def __init__(self, args: Args, inputs: int) -> None:
        super().__init__()
        count = args.num_critics
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for outputs in [args.hidden_dim] * args.critic_layers + [1]:
            bound = math.sqrt(6 / (inputs + outputs))  # Xavier's
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.zeros(count, 1, outputs))
            inputs = outputs
        shape = (count, 1, args.hidden_dim)
        self.norm_scales = nn.ParameterList(torch.ones(shape) for _ in range(args.critic_layers))
        self.norm_shifts = nn.ParameterList(torch.zeros(shape) for _ in range(args.critic_layers))

    def forward(self, obs: Tensor, action: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        """Q as (critic, row), from the chosen critics alone."""
        last_bias = self.biases[-1][chosen]
        hidden = torch.cat([obs, action], -1).expand(len(last_bias), -1, -1)
        for layer in range(len(self.norm_scales)):
            hidden = torch.baddbmm(self.biases[layer][chosen], hidden, self.weights[layer][chosen])
            hidden = F.layer_norm(hidden, hidden.shape[-1:], eps=1e-6)
            shift = self.norm_shifts[layer][chosen]
            hidden = torch.addcmul(shift, hidden, self.norm_scales[layer][chosen]).relu_()
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would round a Q of 500
            return torch.baddbmm(last_bias, hidden.float(), self.weights[-1][chosen]).squeeze(-1)


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, rate: float) -> None:
    torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        obs_dim = transitions.obs.shape[1]
        self.action_dim = transitions.action.shape[1]
        self.actor = Actor(args, obs_dim, self.action_dim)
        self.critic = Ensemble(args, obs_dim + self.action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(0.0))
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.alpha_optimizer = speed.adam([self.log_alpha], args.actor_lr)

    def act(self, obs: Tensor) -> Tensor:
        mean, _ = self.actor(obs)
        return mean.tanh()

    def explore(self, obs: Tensor) -> Tensor:
        action, _ = self.actor.sample(obs)
        return action

    def act_uniformly(self, obs: Tensor) -> Tensor:
        return 2 * torch.rand(len(obs), self.action_dim, device=obs.device) - 1

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, actor_steps: bool = True) -> Metrics:
        args = self.args
        obs = batch.obs
        alpha = self.log_alpha.detach().exp()

        # Q: the minimum of a few targets is less pessimistic than that of all
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
            chosen = torch.rand(args.num_critics, device=obs.device).argsort()[: args.num_targets]
            next_q = self.critic_target(batch.next_obs, next_action, chosen).amin(0)
            if args.backup_entropy:
                next_q = next_q - alpha * next_log_prob
            target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        q = self.critic(obs, batch.action)
        critic_loss = (q - target).square().mean()
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        polyak(self.critic_target, self.critic, args.polyak)
        if not actor_steps:
            return {"critic_loss": critic_loss}

        # π: SAC's actor, with α tuned to hold its entropy at minus half the action's dimensions
        policy_action, log_prob = self.actor.sample(obs)
        actor_loss = (alpha * log_prob - self.critic(obs, policy_action).mean(0)).mean()
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        entropy = -log_prob.detach().mean()
        alpha_loss = self.log_alpha.exp() * (entropy + self.action_dim / 2)
        speed.descend(self.alpha_optimizer, alpha_loss)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "alpha_loss": alpha_loss,
            "alpha": alpha,
            "entropy": entropy,
            **runs.spread(q=q),
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }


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

    def sample(self, size: int, dataset_share: float) -> Batch:
        is_old = torch.arange(size, device=self.device) < round(dataset_share * size)
        rows = torch.randint(2**62, (size,), device=self.device) % self.size
        columns = []
        for name, old in self.buffer.sample(size)._asdict().items():
            mask = is_old.view(size, *[1] * (old.ndim - 1))
            columns.append(torch.where(mask, old, self.new[name].index_select(0, rows)))
        return Batch(*columns)


@torch.no_grad()
def take_step(
    policy: tasks.Policy, collector: tasks.Collector, replay: Replay, explore: Acting
) -> None:
    """Play an action, and store the row that the dataset would hold."""
    args = policy.agent.args
    obs = torch.from_numpy(policy.from_task(collector.observe(), learning=True)).to(replay.device)
    if collector.lengths[0] == 0:
        policy.reset()
    action = explore(obs)
    step = collector.step(policy.to_task(action.cpu().numpy()))
    replay.add(
        obs=obs[0],
        action=action[0],
        reward=step.dataset_reward[0] * args.reward_scale + args.reward_shift,
        next_obs=torch.from_numpy(policy.from_task(step.next_obs[0], learning=True))[0],
        terminal=float(step.dataset_terminal[0]),  # a time limit is no terminal
    )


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
    args = runs.apply_preset(args, PRESETS, tasks.preset_names(args.env))
    args, device = runs.set_up(args)
    if args.num_targets > args.num_critics:
        raise runs.UserError(f"--num-targets {args.num_targets} must not be above --num-critics")
    if args.warmup_steps >= args.steps:
        raise runs.UserError(f"--steps must be above --warmup-steps {args.warmup_steps}")
    dataset = data.load(args.env, args.dataset, units=args.units, like=runs.earlier_spaces(args))
    buffer = Buffer(dataset, args, device)
    replay = Replay(buffer, capacity=min(args.buffer_size, args.steps))
    with device:
        agent = Agent(args, buffer.transitions)
    policy = tasks.Policy(agent, dataset.spaces)
    collector = tasks.Collector(lambda: make_env(args.env, args.dataset), dataset.spaces, args.seed)

    def collect(explore: Acting) -> None:
        take_step(policy, collector, replay, explore)
        for step, episode in collector.pop_finished(run.step + 1):
            run.log("episode", episode, step)

    def mix_and_update(actor_steps: bool) -> Metrics:
        return agent.update(replay.sample(args.batch_size, args.dataset_share), actor_steps)

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    def final_score() -> runs.Figures:
        final = runs.with_offline_figures(score(args.final_eval_episodes), {}, args)
        return final | {"regret": regret(collector, final)}

    updates = args.utd * (args.steps - args.warmup_steps)
    update = speed.accelerate(mix_and_update, agent, args, updates=updates)
    buffers = dict(buffer=replay, episodes=collector.progress)
    with collector, runs.Run(args, agent, dataset.spaces, dataset.source, **buffers) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            if run.step < args.warmup_steps:
                collect(agent.act_uniformly)
                run.advance({})
            else:
                collect(agent.explore)
                for _ in range(args.utd - 1):
                    update(False)  # the critics alone
                run.advance(update(True))
        run.finish(final_score)


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
