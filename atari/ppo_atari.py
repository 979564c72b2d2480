"""PPO: Proximal Policy Optimization (Schulman et al., arXiv 1707.06347) on Atari.

Training plays a rollout, estimates its advantages, and then passes over it several times in
minibatches. With ρ the ratio of the new policy's probability to the old one's, A the standardised
advantage, H the entropy, and S(A) = -min(A ρ, A clip(ρ, 1 - ε, 1 + ε)), one optimiser minimises

    S(A)  -  α H  +  0.5 · L(V)

L(V) is ½ (V - R)², or that loss for V held within 0.1 of its old value, whichever is larger.
The policy and V are two heads on one encoder. The settings are CleanRL's.

    python atari/ppo_atari.py --env pong --seed 0
"""

import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Episodes, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "breakout"  # a game. As BreakoutNoFrameskip-v4, it has no sticky actions
    steps: Count = 10_000_000  # actions over all copies, rounded down to whole rollouts
    clip_coef: Positive = 0.1  # ε: how far ρ may move from 1 before the objective is clipped
    clip_vloss: bool = True  # clip the value loss too
    value_clip: Positive = 0.1  # how far V may move before its loss is clipped
    vf_coef: Weight = 0.5  # weight of the value loss
    ent_coef: Weight = 0.01  # α: weight of the entropy bonus
    target_kl: Positive | None = None  # if given, no further pass is made once the KL is above it
    discount: Fraction = 0.99  # γ
    gae_lambda: Fraction = 0.95  # λ
    lr: Positive = 2.5e-4  # Adam's rate
    anneal_lr: bool = True  # decay it linearly to 0 over the run
    adam_eps: Positive = 1e-5  # Adam's ε
    max_grad_norm: Annotated[float, "(0, inf]"] = 0.5  # clip on the norm of the whole gradient
    episodic_life: bool = True  # in the advantages, a lost life is a terminal
    num_envs: Annotated[int, "[1, 65536]"] = 8  # copies of the game
    rollout_steps: Count = 128  # steps in each copy between updates
    epochs: Annotated[int, "[1, 10000]"] = 4  # passes over each rollout
    num_minibatches: Count = 4  # minibatches in a pass
    batch_size: Annotated[int | None, "[2, inf)"] = None  # if given, it replaces --num-minibatches
    hidden_dim: Count = 512  # units in the encoder's last layer
    final_eval_episodes: Episodes = 10  # games behind the final score
    eval_epsilon: Annotated[Fraction, "scoring"] = 0.001  # share of random actions in evaluation
    eval_max_frames: Annotated[int, "[40, 2147483647]", "scoring"] = 108_000  # a game's limit


class Rollout(NamedTuple):
    """Steps, indexed [time, copy]. A state is four 84×84 uint8 frames."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    reward: Tensor  # its sign
    terminated: Tensor
    ended: Tensor  # by termination or by the time limit


class Batch(NamedTuple):
    """Steps in a flat list, with what the policy and V made of them before any update."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor  # R: V's target, which is the value plus the advantage


class Encoder(nn.Module):
    """The network of the Nature DQN paper, up to its last hidden layer."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList()
        self.convs.append(nn.Conv2d(4, 32, kernel_size=8, stride=4))
        self.convs.append(nn.Conv2d(32, 64, kernel_size=4, stride=2))
        self.convs.append(nn.Conv2d(64, 64, kernel_size=3, stride=1))
        self.linear = nn.Linear(7 * 7 * 64, hidden_dim)

    def forward(self, frames: Tensor) -> Tensor:
        channels_last = torch.stack(frames.unbind(1), -1)  # in memory, which convolves faster
        features = channels_last.permute(0, 3, 1, 2).float().div_(255)
        for conv in self.convs:
            features = conv(features).relu_()
        return self.linear(features.permute(0, 2, 3, 1).flatten(1)).relu_()


def orthogonal(layer: Any, gain: float) -> None:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def surrogate(advantage: Tensor, ratio: Tensor, epsilon: float) -> Tensor:
    """S: PPO's clipped objective for each step, as a loss."""
    return -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - epsilon, 1 + epsilon))


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, actions: int) -> None:
        super().__init__()
        self.args = args
        self.encoder = Encoder(args.hidden_dim)
        self.actor = speed.LastLinear(args.hidden_dim, actions)
        self.value = speed.LastLinear(args.hidden_dim, 1)
        for layer in (*self.encoder.convs, self.encoder.linear):
            orthogonal(layer, math.sqrt(2))
        orthogonal(self.actor, 0.01)
        orthogonal(self.value, 1.0)
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = speed.adam(self.parameters(), self.lr, eps=args.adam_eps)

    def act(self, obs: Tensor) -> Tensor:
        return self.actor(self.encoder(obs)).argmax(-1)

    def log_probs_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(obs)
        return self.actor(features).log_softmax(-1), self.value(features).squeeze(-1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        """One gradient step on one minibatch."""
        args = self.args
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        log_probs, value = self.log_probs_and_value(batch.obs)
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        log_ratio = log_probs.gather(1, batch.action[:, None])[:, 0] - batch.log_prob
        ratio = log_ratio.exp()
        kl = (ratio - 1 - log_ratio).mean()  # an estimate of KL(old policy ‖ new policy)

        epsilon = args.clip_coef
        policy_loss = surrogate(advantage, ratio, epsilon).mean()
        value_loss = self.value_loss(value, batch)
        loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss
        grad_norm = speed.descend(self.optimizer, loss, args.max_grad_norm)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": kl,
            "clip_fraction": ((ratio.detach() - 1).abs() > epsilon).float().mean(),
            "grad_norm": grad_norm,
        }

    def value_loss(self, value: Tensor, batch: Batch) -> Tensor:
        error = (value - batch.returns).square()
        if self.args.clip_vloss:  # V gains nothing by moving far from its old value
            change = (value - batch.value).clamp(-self.args.value_clip, self.args.value_clip)
            error = torch.maximum(error, (batch.value + change - batch.returns).square())
        return 0.5 * error.mean()


def make_env(name: str, max_frames: int = 108_000, **options: Any) -> gym.Env:
    return tasks.make_env(name, max_frames=max_frames, **options)


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    """A whole game, with all its lives and unclipped rewards."""
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    rng = np.random.default_rng([seed, 1])
    obs, _ = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        action = policy(obs[None])[0]
        if rng.random() < args.eval_epsilon:
            action = rng.integers(gym.spaces.flatdim(env.action_space))
        obs, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        if terminated or truncated:
            return {"return": total, "score": tasks.normalized_score(env, total)}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env, args.eval_max_frames) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces["actions"])
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval(), spaces)


@torch.no_grad()
def play_rollout(agent: Agent, collector: tasks.Collector) -> tuple[Rollout, Tensor]:
    """Carry each game on with samples of the policy. The second result is each step's V(s')."""
    args = agent.args
    device = agent.lr.device

    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=device)

    rows = []
    at_limits = torch.zeros(args.rollout_steps, args.num_envs, device=device)
    # In the update's precision, or ρ would not start at 1
    with torch.autocast(device.type, torch.bfloat16, args.precision == "bfloat16"):
        for t in range(args.rollout_steps):
            obs = tensor(collector.observe())
            log_probs, value = agent.log_probs_and_value(obs)
            action = torch.multinomial(log_probs.exp(), 1)
            step = collector.step(action[:, 0].cpu().numpy())
            terminated = np.logical_or(
                step.terminated, np.array(step.lost_life) & args.episodic_life
            )
            ended = terminated | step.ended
            if (ended & ~terminated).any():  # a time limit, where the next row is another game's
                _, at_limits[t] = agent.log_probs_and_value(tensor(step.next_obs))
            outcome = map(tensor, (np.sign(step.reward, dtype=np.float32), terminated, ended))
            rows.append((obs, action[:, 0], log_probs.gather(1, action)[:, 0], value, *outcome))
        _, last_value = agent.log_probs_and_value(tensor(collector.observe()))
    rollout = Rollout(*map(torch.stack, zip(*rows, strict=True)))
    following = torch.cat([rollout.value[1:], last_value[None]])
    return rollout, at_limits.where(rollout.ended, following)


def gae(args: Args, rollout: Rollout, next_value: Tensor) -> Tensor:
    """Generalised advantages: V's errors from each step on, summed with weights (γλ)^k. A time
    limit still bootstraps from V, but no sum runs into the next episode."""
    error = rollout.reward + args.discount * ~rollout.terminated * next_value - rollout.value
    advantage = error.cpu().numpy()
    decay = (args.discount * args.gae_lambda * ~rollout.ended).cpu().numpy()
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.from_numpy(advantage).to(next_value.device)


def explained_variance(batch: Batch) -> Tensor:
    """1 if V predicted the rollout's returns exactly, and 0 if no better than a constant."""
    return 1 - ((batch.returns - batch.value).var() + 1e-12) / (batch.returns.var() + 1e-12)


def minibatch_size(args: Args) -> int:
    size = args.rollout_steps * args.num_envs
    rollout = f"a rollout of {size} steps (--rollout-steps × --num-envs)"
    parts = args.batch_size or args.num_minibatches
    batch_size = args.batch_size or size // parts
    if size % parts or batch_size < 2:
        flag = f"--batch-size {parts}" if args.batch_size else f"--num-minibatches {parts}"
        raise runs.UserError(f"{flag} does not divide {rollout} into minibatches of 2 or more")
    if args.steps < size:
        raise runs.UserError(f"--steps {args.steps} is less than {rollout}; raise it")
    return batch_size


def train(args: Args) -> None:
    args, device = runs.set_up(args)
    rollout_size = args.rollout_steps * args.num_envs
    batch_size = minibatch_size(args)
    needed = 60_000 * rollout_size + 400_000 * batch_size  # bytes of frames, and of activations
    runs.check_memory(needed, "lower --num-envs or --rollout-steps")
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make, "atari")
    with device:
        agent = Agent(args, spaces["actions"])

    minibatch: list[Tensor] = []  # refilled in place, since a CUDA graph reads fixed addresses
    # updates=0: convolutions gain too little from compiling, so only --compile asks for it
    update = speed.accelerate(lambda: agent.update(Batch(*minibatch)), agent, args, updates=0)
    collector = tasks.open_copies(make, spaces, args.seed, args.num_envs)

    def score(episodes: int) -> runs.Figures:
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    with collector, runs.Run(args, agent, spaces, episodes=collector.progress) as run:
        while run.step + rollout_size <= args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))

            rollout, next_value = play_rollout(agent, collector)
            for step, episode in collector.pop_finished(run.step + rollout_size):
                run.log("episode", episode, step)
            advantage = gae(args, rollout, next_value)
            played = rollout.obs, rollout.action, rollout.log_prob, rollout.value
            batch = Batch(
                *[x.flatten(0, 1) for x in (*played, advantage, rollout.value + advantage)]
            )

            decay = 1 - run.step / args.steps if args.anneal_lr else 1
            agent.lr.fill_(args.lr * decay)
            if not minibatch:
                minibatch.extend(column[:batch_size].clone() for column in batch)
            for _ in range(args.epochs):
                for rows in torch.randperm(rollout_size, device=device).split(batch_size):
                    for place, column in zip(minibatch, batch, strict=True):
                        torch.index_select(column, 0, rows, out=place)
                    metrics = update()
                if args.target_kl and metrics["approx_kl"] > args.target_kl:
                    break

            # The losses that are logged are those of the last minibatch
            metrics = metrics | {"explained_variance": explained_variance(batch)}
            run.advance(metrics, rollout_size)  # counts the steps, and logs or checkpoints when due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
