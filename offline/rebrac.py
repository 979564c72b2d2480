"""ReBRAC: Revisited Behaviour-Regularised Actor-Critic (Tarasov et al., arXiv 2305.09836).

TD3+BC with the distance from the data's action penalised in the critics' target as well as in the
actor:

    critics  (Q(s,a) - r - γ (Q(s',ã) - β_c ‖ã - a'‖²))²
    actor    βₐ ‖π(s) - a‖²  -  Q(s,π(s)) / E|Q|

Parent: td3_bc.py; besides the losses, the networks are deeper, the critics have LayerNorm,
a benchmark's observations are raw, the actor steps on odd updates, and its target lags a step
behind.

    python offline/rebrac.py --env hopper-medium-v2 --seed 0
"""

import copy
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import gymnasium as gym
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
    actor_beta: Weight = 0.4  # βₐ: weight of imitation in the actor's loss
    critic_beta: Weight = 0.01  # β_c: weight of the penalty in the critics' target
    target_noise: Weight = 0.2  # standard deviation of the noise on the target action
    noise_clip: Weight = 0.5  # that noise is clipped to ± this
    policy_delay: Count = 2  # updates for each actor step
    discount: Fraction = 0.99  # γ
    reward_scale: Positive = 1.0  # rewards are multiplied by this
    reward_shift: Annotated[float, "(-inf, inf)"] = 0.0  # added to rewards, after their scale
    polyak: Fraction = 0.005  # how far the targets move at each actor step
    actor_lr: Positive = 3e-4  # Adam's rate for the actor
    critic_lr: Positive = 3e-4  # Adam's rate for the critics
    activation: Literal["relu", "gelu"] = "relu"  # of the hidden layers
    layer_norm: bool = True  # after each hidden layer of the critics
    layer_norm_eps: Positive = field(default=1e-6, metadata={"former": 1e-5})  # its ε, as in Flax
    hidden_bias: Weight = 0.1  # where the hidden layers' biases start
    actor_init: Weight = 1e-3  # the actor's last layer starts uniform in ± this
    critic_init: Weight = 3e-3  # the critics' last layers start uniform in ± this
    actor_layers: Count = 3  # hidden layers in the actor
    critic_layers: Count = 3  # hidden layers in each critic
    hidden_dim: Count = 256  # units in a hidden layer
    batch_size: Count = 256  # transitions in an update


# What differs from the defaults. A flag overrides its preset. D4RL's rows are the authors', but
# maze2d's is CORL's, and OGBench's are from Park et al., arXiv 2502.02538. Each pair was tuned on
# its whole dataset, and on other data the actor may leave the data and fail. So the default βₐ
# imitates at least as strongly as TD3+BC does, whatever the size of the action.
LOCOMOTION = dict(batch_size=1024, actor_lr=1e-3, critic_lr=1e-3)
ANTMAZE = dict(critic_lr=5e-5, discount=0.999, reward_scale=100.0)
LARGE = dict(actor_layers=4, critic_layers=4, hidden_dim=512)
OGBENCH = LARGE | dict(activation="gelu", hidden_bias=0.0, final_eval_episodes=50)
PRESETS: runs.Presets = {
    "pen-human": dict(actor_beta=0.1, critic_beta=0.5),
    "pen-cloned": dict(actor_beta=0.05, critic_beta=0.5),
    "pen-expert": dict(actor_beta=0.01, critic_beta=0.01),
    "door-human": dict(actor_beta=0.1, critic_beta=0.1),
    "door-cloned": dict(actor_beta=0.01, critic_beta=0.1),
    "door-expert": dict(actor_beta=0.05, critic_beta=0.01),
    "hammer-human": dict(actor_beta=0.01, critic_beta=0.5),
    "hammer-cloned": dict(actor_beta=0.1, critic_beta=0.5),
    "hammer-expert": dict(actor_beta=0.01, critic_beta=0.01),
    "relocate-human": dict(actor_beta=0.1, critic_beta=0.01),
    "relocate-cloned": dict(actor_beta=0.1, critic_beta=0.01),
    "relocate-expert": dict(actor_beta=0.05, critic_beta=0.01),
    "halfcheetah-random": LOCOMOTION | dict(actor_beta=0.001, critic_beta=0.1),
    "halfcheetah-medium": LOCOMOTION | dict(actor_beta=0.001, critic_beta=0.01),
    "halfcheetah-medium-replay": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.001),
    "halfcheetah-medium-expert": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.1),
    "halfcheetah-expert": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.01),
    "halfcheetah-full-replay": LOCOMOTION | dict(actor_beta=0.001, critic_beta=0.1),
    "hopper-random": LOCOMOTION | dict(actor_beta=0.001, critic_beta=0.01),
    "hopper-medium": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.01),
    "hopper-medium-replay": LOCOMOTION | dict(actor_beta=0.05, critic_beta=0.5),
    "hopper-medium-expert": LOCOMOTION | dict(actor_beta=0.1, critic_beta=0.01),
    "hopper-expert": LOCOMOTION | dict(actor_beta=0.1, critic_beta=0.1),
    "hopper-full-replay": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.01),
    "walker2d-random": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.0),
    "walker2d-medium": LOCOMOTION | dict(actor_beta=0.05, critic_beta=0.1),
    "walker2d-medium-replay": LOCOMOTION | dict(actor_beta=0.05, critic_beta=0.01),
    "walker2d-medium-expert": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.01),
    "walker2d-expert": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.5),
    "walker2d-full-replay": LOCOMOTION | dict(actor_beta=0.01, critic_beta=0.01),
    "antmaze-umaze": ANTMAZE | dict(actor_beta=0.003, critic_beta=0.002),
    "antmaze-umaze-diverse": ANTMAZE | dict(actor_beta=0.003, critic_beta=0.001),
    "antmaze-medium-play": ANTMAZE | dict(actor_beta=0.001, critic_beta=0.0005),
    "antmaze-medium-diverse": ANTMAZE | dict(actor_beta=0.001, critic_beta=0.0),
    "antmaze-large-play": ANTMAZE | dict(actor_beta=0.002, critic_beta=0.001),
    "antmaze-large-diverse": ANTMAZE | dict(actor_beta=0.002, critic_beta=0.002),
    "maze2d": dict(actor_beta=0.003, critic_beta=0.001),
    "ogbench": OGBENCH,
    "ogbench-antmaze-large": OGBENCH | dict(actor_beta=0.003, critic_beta=0.01),
    "ogbench-antmaze-giant": OGBENCH | dict(actor_beta=0.003, critic_beta=0.01, discount=0.995),
    "ogbench-pointmaze-giant": OGBENCH | dict(discount=0.995),
    "ogbench-humanoidmaze": OGBENCH | dict(actor_beta=0.01, critic_beta=0.01, discount=0.995),
    "ogbench-antsoccer": OGBENCH | dict(actor_beta=0.01, critic_beta=0.01, discount=0.995),
    "ogbench-cube-single": OGBENCH | dict(actor_beta=1.0, critic_beta=0.0),
    "ogbench-cube-double": OGBENCH | dict(actor_beta=0.1, critic_beta=0.0),
    "ogbench-scene": OGBENCH | dict(actor_beta=0.1, critic_beta=0.01),
    "ogbench-puzzle": OGBENCH | dict(actor_beta=0.3, critic_beta=0.01),
}


class Batch(NamedTuple):
    """Transitions (s, a, r, s', a', d), with actions in [-1, 1]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor  # where an episode has none, the action itself
    terminal: Tensor  # 1 on a true terminal, and 0 at a time limit


class Buffer:
    """The dataset, in time order. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        columns = [torch.from_numpy(dataset.columns[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        self.transitions.reward.mul_(args.reward_scale).add_(args.reward_shift)

    def sample(self, size: int) -> Batch:
        obs = self.transitions.obs
        rows = torch.randint(len(obs), (size,), device=obs.device)
        return Batch(*[column.index_select(0, rows) for column in self.transitions])


def hidden_layer(args: Args, inputs: int) -> list[nn.Module]:
    linear = nn.Linear(inputs, args.hidden_dim)
    nn.init.constant_(linear.bias, args.hidden_bias)
    activation = nn.GELU(approximate="tanh") if args.activation == "gelu" else nn.ReLU(inplace=True)
    return [linear, activation]


def last_layer(inputs: int, outputs: int, bound: float) -> nn.Linear:
    """It starts small, so that the first outputs are near 0."""
    linear = speed.LastLinear(inputs, outputs)
    nn.init.uniform_(linear.weight, -bound, bound)
    nn.init.uniform_(linear.bias, -bound, bound)
    return linear


def actor_network(args: Args, obs_dim: int, action_dim: int) -> nn.Sequential:
    """π(s), a deterministic action in [-1, 1]."""
    net = nn.Sequential()
    inputs = obs_dim
    for _ in range(args.actor_layers):
        net.extend(hidden_layer(args, inputs))
        net.append(nn.Identity())  # holds the place of a norm, so checkpoints number layers alike
        inputs = args.hidden_dim
    return net.extend([last_layer(inputs, action_dim, args.actor_init), nn.Tanh()])


def critic_network(args: Args, inputs: int) -> nn.Sequential:
    """From `inputs` numbers to one value: the shape of each Q."""
    net = nn.Sequential()
    for _ in range(args.critic_layers):
        net.extend(hidden_layer(args, inputs))
        inputs = args.hidden_dim
        net.append(nn.LayerNorm(inputs, args.layer_norm_eps) if args.layer_norm else nn.Identity())
    return net.append(last_layer(inputs, 1, args.critic_init))


class TwinCritic(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.q1 = critic_network(args, obs_dim + action_dim)
        self.q2 = critic_network(args, obs_dim + action_dim)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([obs, action], -1)
        return self.q1(inputs).squeeze(-1), self.q2(inputs).squeeze(-1)

    def min(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.minimum(*self(obs, action))


def smooth(action: Tensor, noise: float, noise_clip: float) -> Tensor:
    """TD3's target smoothing, which keeps the critics from rewarding narrow peaks."""
    offset = (noise * torch.randn_like(action)).clamp(-noise_clip, noise_clip)
    return (action + offset).clamp(-1, 1)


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
        self.actor = actor_network(args, obs_dim, action_dim)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic = TwinCritic(args, obs_dim, action_dim)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = speed.adam(self.actor.parameters(), args.actor_lr)
        self.critic_optimizer = speed.adam(self.critic.parameters(), args.critic_lr)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(obs)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch, step_actor: bool) -> Metrics:
        args = self.args
        obs, action, next_obs = batch.obs, batch.action, batch.next_obs

        # Q: bootstraps from the target policy's action, less its distance from the data's
        target_action = smooth(self.actor_target(next_obs), args.target_noise, args.noise_clip)
        penalty = args.critic_beta * (target_action - batch.next_action).square().sum(-1)
        next_q = self.critic_target.min(next_obs, target_action) - penalty
        target = batch.reward + args.discount * (1 - batch.terminal) * next_q
        q1, q2 = self.critic(obs, action)
        critic_loss = F.mse_loss(q1, target) + F.mse_loss(q2, target)
        critic_grad = speed.descend(self.critic_optimizer, critic_loss)
        metrics = {"critic_loss": critic_loss, **runs.spread(q=q1), "critic_grad_norm": critic_grad}
        if not step_actor:
            return metrics

        # As in the authors' code, the actor's target moves towards the weights from before the step
        polyak(self.actor_target, self.actor, args.polyak)
        metrics |= self.actor_losses(batch)
        actor_grad = speed.descend(self.actor_optimizer, metrics["actor_loss"])
        polyak(self.critic_target, self.critic, args.polyak)
        return metrics | {"actor_grad_norm": actor_grad}

    def actor_losses(self, batch: Batch) -> Metrics:
        """π follows Q, on a scale that does not depend on the rewards, and imitates the data."""
        policy_action = self.actor(batch.obs)
        policy_q = self.critic.min(batch.obs, policy_action)
        bc_loss = (policy_action - batch.action).square().sum(-1).mean()
        q_loss = -policy_q.mean() / policy_q.detach().abs().mean()
        return {"actor_loss": self.args.actor_beta * bc_loss + q_loss, "bc_loss": bc_loss}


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
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    buffer = Buffer(dataset, args, device)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update(step_actor: bool) -> Metrics:
        return agent.update(buffer.sample(args.batch_size), step_actor)

    def measure_actor() -> Metrics:
        losses = agent.actor_losses(buffer.sample(args.batch_size))
        grads = torch.autograd.grad(losses["actor_loss"], list(agent.actor.parameters()))
        return losses | {"actor_grad_norm": nn.utils.get_total_norm(grads)}

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=args.steps)
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            step_actor = run.step % args.policy_delay == 0  # updates 1, 3, 5, as the authors' does
            metrics = update(step_actor)
            if run.logging_due() and not step_actor:  # or even steps would never log the actor
                metrics = metrics | run.play(measure_actor)
            run.advance(metrics)  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
