"""EDAC: Ensemble-Diversified Actor-Critic (An et al., arXiv 2110.01548). --eta 0 gives SAC-N.

SAC with N critics, whose minimum Q is low wherever they disagree, as they do away from the data. So
that few critics are enough, their slopes in the action, gᵢ = ∇ₐQᵢ / |∇ₐQᵢ|, are kept apart:

    critics  Σᵢ (Qᵢ(s,a) - r - γ (Q(s',ã') - α log π(ã'|s')))²  +  η Σ_{i≠j} gᵢ·gⱼ / (N - 1)
    actor    α log π(ã|s) - Q(s,ã)

    python offline/edac.py --env halfcheetah-medium-v2 --seed 0
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor, nn

from onefile_rl import data, runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = (
        "halfcheetah-medium-v2"  # a benchmark or Minari set; with --dataset, any task or none
    )
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 3_000_000  # updates
    num_critics: Annotated[int, "[2, inf)"] = 10  # N
    eta: Weight = 1.0  # η: weight of the diversity term; 0: SAC-N, with SAC-N's presets
    discount: Fraction = 0.99  # γ
    normalize_reward: bool = False  # first standardise rewards by the dataset's statistics
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each update
    actor_lr: Positive = 3e-4  # Adam's rate for the actor and log α
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    log_std_min: float = -5.0  # lower clamp on log σ
    log_std_max: float = 2.0  # upper clamp on log σ
    actor_layers: Count = 3  # hidden layers in the actor
    critic_layers: Count = 3  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults, which are for halfcheetah-medium. Locomotion and Adroit are the
# paper's, and D4RL's mazes are CORL's. Neither has settings for OGBench, whose long mazes take the
# discount that is usual there. A flag overrides its preset.
PEN = dict(normalize_reward=True, actor_lr=3e-5, steps=200_000)
OGBENCH = dict(final_eval_episodes=50)
OGBENCH_PRESETS: runs.Presets = {
    "ogbench": OGBENCH,
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-antmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(discount=0.995),
}
PRESETS: runs.Presets = {
    "halfcheetah-random": dict(eta=0.0),
    "halfcheetah-medium-expert": dict(eta=5.0),
    "hopper": dict(num_critics=50),
    "hopper-random": dict(num_critics=50, eta=0.0),
    "walker2d-expert": dict(eta=5.0),
    "walker2d-medium-expert": dict(eta=5.0),
    "antmaze": {},
    "maze2d": dict(eta=0.1),
    "adroit": dict(num_critics=50, eta=200.0),
    "pen": PEN | dict(num_critics=20, eta=10.0),
    "pen-human": PEN | dict(num_critics=20, eta=1000.0),
    **OGBENCH_PRESETS,
}
SAC_N_PRESETS: runs.Presets = {
    "hopper": dict(num_critics=200),
    "hopper-random": dict(num_critics=500),
    "hopper-medium": dict(num_critics=500),
    "hopper-expert": dict(num_critics=500),
    "hopper-medium-replay": dict(num_critics=200),
    "hopper-medium-expert": dict(num_critics=200),
    "walker2d": dict(num_critics=20),
    "walker2d-expert": dict(num_critics=100),
    "antmaze": dict(num_critics=25),
    "maze2d": dict(num_critics=25),
    "adroit": dict(num_critics=100),
    "pen": PEN | dict(num_critics=100),
    **OGBENCH_PRESETS,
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
        reward = dataset.columns["reward"]
        if args.normalize_reward:
            reward = (reward - reward.mean()) / (reward.std() + 1e-5)
        arrays = dataset.columns | {"reward": reward * args.reward_scale + args.reward_shift}
        columns = [torch.from_numpy(arrays[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)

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
        bound = 1 / math.sqrt(args.hidden_dim)  # the authors' range, for the first layer too
        for _ in range(args.actor_layers):
            layer = nn.Linear(inputs, args.hidden_dim)
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.constant_(layer.bias, 0.1)
            self.net.extend([layer, nn.ReLU(inplace=True)])
            inputs = args.hidden_dim
        heads = speed.LastLinear(inputs, 2 * action_dim)
        nn.init.uniform_(heads.weight, -1e-3, 1e-3)
        nn.init.uniform_(heads.bias, -1e-3, 1e-3)
        self.net.append(heads)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(obs).chunk(2, -1)
        return mean, log_std.clamp(*self.log_std_range)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """An action for each state, and its log-density."""
        mean, log_std = self(obs)
        noise = torch.randn_like(mean)
        action = (mean + log_std.exp() * noise).tanh()
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = (1 - action.square() + 1e-6).log()
        return action, (log_normal - log_slope).sum(-1)


class Ensemble(nn.Module):
    """N critics. A layer's weights are (critic, input, output), so it is one batched product."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        count = args.num_critics
        width = args.hidden_dim
        inputs = obs_dim + action_dim
        for _ in range(args.critic_layers):
            bound = 1 / math.sqrt(inputs)
            self.weights.append(torch.empty(count, inputs, width).uniform_(-bound, bound))
            self.biases.append(torch.full((count, 1, width), 0.1))
            inputs = width
        self.last_weight = nn.Parameter(torch.empty(count, 1, width).uniform_(-3e-3, 3e-3))
        self.last_bias = nn.Parameter(torch.empty(count, 1, 1).uniform_(-3e-3, 3e-3))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q as (critic, row). Actions are (row, dimension), or (critic, row, dimension)."""
        features = torch.cat([obs.expand(*action.shape[:-1], -1), action], -1)
        features = features.expand(len(self.last_bias), -1, -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            features = torch.baddbmm(bias, features, weight).relu_()
        with torch.autocast(obs.device.type, enabled=False):  # bfloat16 would round a Q of 500
            return torch.baddbmm(self.last_bias, features.float(), self.last_weight.mT).squeeze(-1)


def diversity_loss(slopes: Tensor) -> Tensor:
    """Σ_{i≠j} gᵢ·gⱼ is |Σ gᵢ|² - Σ |gᵢ|², which takes N terms where the pairs would take N²."""
    directions = slopes / (slopes.norm(dim=-1, keepdim=True) + 1e-10)  # g
    pairs = directions.sum(0).square().sum(-1) - directions.square().sum((0, 2))
    return pairs.mean() / (len(directions) - 1)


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
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = Ensemble(args, obs_dim, action_dim)
        # As in the authors' code, the targets start as networks of their own, not as copies
        self.critic_target = Ensemble(args, obs_dim, action_dim).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(0.0))
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)
        self.alpha_optimizer = speed.adam([self.log_alpha], args.actor_lr)

    def act(self, obs: Tensor) -> Tensor:
        mean, _ = self.actor(obs)
        return mean.tanh()

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        obs, action = batch.obs, batch.action

        # π: SAC's actor, with α tuned to hold its entropy at minus the number of action dimensions
        policy_action, log_prob = self.actor.sample(obs)
        alpha = self.log_alpha.detach().exp()
        policy_q = self.critic(obs, policy_action)
        actor_loss = (alpha * log_prob - policy_q.amin(0)).mean()
        alpha_loss = -self.log_alpha * (log_prob.detach().mean() - action.shape[-1])

        # Q: every critic learns towards the lowest of the targets
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
            next_q = self.critic_target(batch.next_obs, next_action).amin(0)
            next_value = next_q - alpha * next_log_prob
            target = batch.reward + args.discount * (1 - batch.terminal) * next_value
        if args.eta:  # a copy for each critic, so that one backward pass gives each its own slope
            action = action.repeat(args.num_critics, 1, 1).requires_grad_()
        q = self.critic(obs, action)
        td_loss = (q - target).square().mean(-1).sum()
        critic_loss = td_loss
        terms = {}
        if args.eta:
            (slopes,) = torch.autograd.grad(q.sum(), action, create_graph=True)
            terms["diversity_loss"] = diversity_loss(slopes)
            critic_loss = td_loss + args.eta * terms["diversity_loss"]

        # The actor's gradient passes through the critics, so it is taken before they change
        actor_grad = speed.descend(self.actor_optimizer, actor_loss)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        speed.descend(self.alpha_optimizer, alpha_loss)
        polyak(self.critic_target, self.critic, args.polyak)
        return {
            "critic_loss": critic_loss,
            "td_loss": td_loss,
            **terms,
            "actor_loss": actor_loss,
            "alpha_loss": alpha_loss,
            "alpha": alpha,
            "entropy": -log_prob.mean(),
            **runs.spread(q=q),
            "q_std": q.std(0).mean(),
            "q_policy_std": policy_q.std(0).mean(),
            "critic_grad_norm": critic_grad,
            "actor_grad_norm": actor_grad,
        }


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
    presets = PRESETS if args.eta else SAC_N_PRESETS
    args = runs.apply_preset(args, presets, tasks.preset_names(args.env))
    args, device = runs.set_up(args)
    per_layer = args.hidden_dim * (5 * args.hidden_dim + 2 * args.batch_size)  # with Adam's state
    runs.check_memory(4 * args.num_critics * args.critic_layers * per_layer, "lower --num-critics")
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
