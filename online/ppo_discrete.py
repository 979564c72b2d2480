"""PPO: Proximal Policy Optimization (Schulman et al., arXiv 1707.06347), for discrete actions.

Training plays a rollout, estimates its advantages, and then passes over it several times in
minibatches. With ρ the ratio of the new policy's probability to the old one's, A the standardised
advantage, H the entropy, and S(A) = -min(A ρ, A clip(ρ, 1 - ε, 1 + ε)), one optimiser minimises

    S(A)  -  α H  +  0.5 · L(V)

L(V) is ½ (V - R)², or that loss for V held within 0.2 of its old value, whichever is larger.
The policy is a softmax over the actions that the task allows. The settings are CleanRL's.

    python online/ppo_discrete.py --env CartPole-v1 --seed 0
"""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import runs, speed, tasks
from onefile_rl.runs import Count, Fraction, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, logs and evaluation's sizes
    env: str = "CartPole-v1"  # a Gymnasium id, or module:id, whose actions are Discrete
    steps: Count = 500_000  # steps over all copies of the task, rounded down to whole rollouts
    clip_coef: Positive = 0.2  # ε: how far ρ may move from 1 before the objective is clipped
    clip_vloss: bool = True  # clip the value loss too
    value_clip: Positive = 0.2  # how far V may move before its loss is clipped
    vf_coef: Weight = 0.5  # weight of the value loss
    ent_coef: Weight = 0.01  # α: weight of the entropy bonus
    target_kl: Positive | None = None  # if given, no further pass is made once the KL is above it
    discount: Fraction = 0.99  # γ
    gae_lambda: Fraction = 0.95  # λ
    lr: Positive = 2.5e-4  # Adam's rate
    anneal_lr: bool = True  # decay it linearly to 0 over the run
    adam_eps: Positive = 1e-5  # Adam's ε
    max_grad_norm: Annotated[float, "(0, inf]"] = 0.5  # clip on the norm of the whole gradient
    normalize: bool = True  # take the units out of observations and rewards; off on published tasks
    num_envs: Annotated[int, "[1, 65536]"] = 4  # copies of the task
    rollout_steps: Annotated[int, "[2, inf)"] = 128  # steps in each copy between updates
    epochs: Annotated[int, "[1, 10000]"] = 4  # passes over each rollout
    num_minibatches: Count = 4  # minibatches in a pass
    batch_size: Annotated[int | None, "[2, inf)"] = None  # if given, it replaces --num-minibatches
    layers: Count = 2  # hidden layers in the actor and in V
    hidden_dim: Count = 64  # units in a hidden layer
    subprocesses: bool = False  # step each copy in a process of its own
    device: str = "cpu"  # cpu, cuda, cuda:N or auto; networks this small stay by the simulator


class Rollout(NamedTuple):
    """Steps, indexed [time, copy], with raw observations and rewards."""

    obs: Tensor
    mask: Tensor  # true for the actions that are allowed
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # at an episode's end, its real last observation
    terminated: Tensor
    ended: Tensor  # by termination or by the time limit
    real: Tensor  # false where a batched simulator spent the step on a reset


class Batch(NamedTuple):
    """Steps in a flat list, with what the policy and V made of them before any update."""

    obs: Tensor  # normalised
    mask: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    returns: Tensor  # R: V's target, which is the value plus the advantage


class Normalizer(nn.Module):
    """Takes the units out of observations and rewards, by the statistics of all seen so far."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.active = args.normalize
        self.moments = nn.Buffer(torch.zeros(3, size + 1, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.scale = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))

    def add(self, obs: Tensor, reward: Tensor) -> None:
        if not self.active:
            return
        rows = torch.cat([obs, reward[:, None]], 1)
        count, mean, squares = self.moments  # Welford's sums
        mean.copy_(mean.where(count > 0, rows[0]))  # so that a large offset costs no precision
        shift = rows - mean
        mean += shift.sum(0) / count.add_(len(rows))
        squares += (shift * (rows - mean)).sum(0)
        variance = squares / count
        self.mean.copy_(mean[:-1])
        self.scale.copy_(variance.rsqrt().where(variance > 0, 0)[:-1])  # 0 until it has varied
        # Rewards get a root mean square of 1, as CartPole's have. A shift would change the task.
        power = variance[-1] + mean[-1].square()
        self.reward_scale.copy_(power.rsqrt().where(power > 0, 1))

    def forward(self, obs: Tensor) -> Tensor:
        return (((obs - self.mean) * self.scale).clamp(-10, 10) if self.active else obs).float()

    def before(self, net: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
        """The network on raw observations, in NumPy, which is quicker on a few rows."""
        forward = speed.in_numpy(net)
        if not self.active:
            return lambda obs: forward(obs.astype(np.float32))
        mean, scale = self.mean.numpy(force=True), self.scale.numpy(force=True)
        return lambda obs: forward(((obs - mean) * scale).clip(-10, 10).astype(np.float32))


def network(args: Args, inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    """The shape of the actor and of V, which share no weights."""
    net = nn.Sequential()
    for _ in range(args.layers):
        net.extend([orthogonal(nn.Linear(inputs, args.hidden_dim), math.sqrt(2)), nn.Tanh()])
        inputs = args.hidden_dim
    return net.append(orthogonal(speed.LastLinear(inputs, outputs), last_gain))


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def only_allowed(values: Tensor, mask: Tensor) -> Tensor:
    """So low for a forbidden action that no maximum or softmax takes it."""
    return values.masked_fill(~mask, -1e30)


def surrogate(advantage: Tensor, ratio: Tensor, epsilon: float) -> Tensor:
    """S: PPO's clipped objective for each step, as a loss."""
    return -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - epsilon, 1 + epsilon))


class Agent(nn.Module):
    """Whatever you add here is checkpointed."""

    def __init__(self, args: Args, spaces: tasks.Spaces) -> None:
        super().__init__()
        self.args = args
        self.actions = spaces["actions"]
        self.normalize = Normalizer(args, spaces["obs_dim"])
        self.actor = network(args, spaces["obs_dim"], self.actions, last_gain=0.01)
        self.value = network(args, spaces["obs_dim"], 1, last_gain=1.0)
        self.lr = nn.Buffer(torch.tensor(args.lr))
        self.optimizer = speed.FlatAdam(self.parameters(), self.lr, eps=args.adam_eps)

    def greedy(self) -> Callable[..., np.ndarray]:
        """What tasks.Policy evaluates: from raw observations to the likeliest allowed action."""
        values = self.normalize.before(self.actor)
        return lambda obs, mask=True: np.where(mask, values(obs), -np.inf).argmax(-1)

    def act_from(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """What `greedy` does, in PyTorch, so that it can be exported."""
        values = self.actor(self.normalize(obs))
        return (values if mask is None else only_allowed(values, mask)).argmax(-1)

    def log_probs(self, obs: Tensor, mask: Tensor) -> Tensor:
        return only_allowed(self.actor(obs), mask).log_softmax(-1)

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        """One gradient step on one minibatch."""
        args = self.args
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        log_probs = self.log_probs(batch.obs, batch.mask)
        value = self.value(batch.obs).squeeze(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        log_ratio = log_probs.gather(1, batch.action[:, None])[:, 0] - batch.log_prob
        ratio = log_ratio.exp()
        kl = (ratio - 1 - log_ratio).mean()  # an estimate of KL(old policy ‖ new policy)

        epsilon = args.clip_coef
        policy_loss = surrogate(advantage, ratio, epsilon).mean()
        value_loss = self.value_loss(value, batch)
        loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss
        grad_norm = self.optimizer.descend(loss, args.max_grad_norm)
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


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, info = env.reset(seed=seed)
    policy.reset()  # calls the agent's `reset`, where one that keeps a history clears it
    total = 0.0
    while True:
        action = policy(obs[None], info.get("action_mask"))[0]
        obs, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        if terminated or truncated:
            score = tasks.normalized_score(env, total, info["success"])  # None if the task has none
            return {"return": total, "score": score, "success_rate": info["success"]}


def evaluate(policy: tasks.Policy, args: Args, episodes: int) -> runs.Figures:
    """The means over episodes. Each has its own seed, so any number of processes gives the same."""

    def play(seeds: list[int]) -> list[runs.Figures]:
        with make_env(args.env) as env:
            played = [play_episode(policy, env, args, seed) for seed in seeds]
        return played

    seeds = runs.evaluation_seeds(args.seed, episodes)
    return runs.summarize(runs.in_parallel(play, seeds, args))


def load_policy(run_dir: str | Path) -> tasks.Policy:
    """The saved policy, on the CPU, with the statistics that it was trained with."""
    args, spaces = runs.load_settings(run_dir, Args)
    agent = Agent(args, spaces)
    runs.load_checkpoint(run_dir, agent)
    return tasks.Policy(agent.eval().requires_grad_(False), spaces)


def play_rollout(agent: Agent, collector: tasks.Collector) -> Rollout:
    """Carry each copy's episodes on with samples of the policy."""
    logits = agent.normalize.before(agent.actor)
    # The largest logit plus Gumbel noise is a sample of the softmax, and noise can be drawn ahead
    shape = (agent.args.rollout_steps, agent.args.num_envs, agent.actions)
    gumbel = -torch.empty(shape, dtype=torch.float64).exponential_().log()
    rows = []
    for noise in gumbel.numpy():
        obs, mask = collector.observe(), collector.masks()
        action = np.where(mask, logits(obs) + noise, -np.inf).argmax(-1)
        step = collector.step(action)
        ends = step.terminated, step.ended, step.real
        rows.append((obs, mask, action, step.reward, step.next_obs, *ends))
    columns = [torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)]
    return Rollout(*[column.to(agent.lr.device) for column in columns])


def gae(args: Args, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
    """Generalised advantages: V's errors from each step on, summed with weights (γλ)^k. A time
    limit still bootstraps from V, but no sum runs into the next episode."""
    error = rollout.reward + args.discount * ~rollout.terminated * next_value - value
    advantage = error.cpu().numpy()
    decay = (args.discount * args.gae_lambda * ~rollout.ended).cpu().numpy()
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.from_numpy(advantage).to(value.device)


@torch.no_grad()
def with_advantages(agent: Agent, rollout: Rollout) -> Batch:
    """The old values and log-probabilities are far cheaper for a whole rollout than at each step.
    They are computed in the update's precision, or ρ would not start at 1."""
    obs = agent.normalize(rollout.obs)
    with torch.autocast(agent.lr.device.type, torch.bfloat16, agent.args.precision == "bfloat16"):
        value = agent.value(obs).squeeze(-1)
        next_value = agent.value(agent.normalize(rollout.next_obs)).squeeze(-1)
        log_probs = agent.log_probs(obs, rollout.mask)
    log_prob = log_probs.gather(-1, rollout.action[..., None])[..., 0]
    reward = (agent.normalize.reward_scale * rollout.reward).float()
    advantage = gae(agent.args, rollout._replace(reward=reward), value, next_value)
    batch = Batch(obs, rollout.mask, rollout.action, log_prob, value, advantage, value + advantage)
    return Batch(*[column.flatten(0, 1) for column in batch])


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
    if tasks.is_published(args.env):
        args = runs.fill(args, normalize=False)
    args, device = runs.set_up(args)
    rollout_size = args.rollout_steps * args.num_envs
    batch_size = minibatch_size(args)
    make = functools.partial(make_env, args.env)
    spaces = tasks.read_spaces(make, "discrete")
    step_bytes = 40 * spaces["obs_dim"] + 30 * spaces["actions"] + 8 * args.hidden_dim
    runs.check_memory(rollout_size * step_bytes, "lower --num-envs or --rollout-steps")
    with device:
        agent = Agent(args, spaces)

    minibatch: list[Tensor] = []  # refilled in place, since a CUDA graph reads fixed addresses
    updates = args.epochs * args.steps // batch_size
    update = speed.accelerate(lambda: agent.update(Batch(*minibatch)), agent, args, updates=updates)
    collector = tasks.open_copies(make, spaces, args.seed, args.num_envs, args.subprocesses)

    def score(episodes: int) -> runs.Figures:
        collector.make_way()  # for a simulator of which there is only one
        return evaluate(tasks.Policy(runs.cpu_copy(agent), spaces), args, episodes)

    with collector, runs.Run(args, agent, spaces, episodes=collector.progress) as run:
        while run.step + rollout_size <= args.steps:
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))

            rollout = play_rollout(agent, collector)
            for step, episode in collector.pop_finished(run.step + rollout_size):
                run.log("episode", episode, step)
            agent.normalize.add(rollout.obs[rollout.real], rollout.reward[rollout.real])
            batch = with_advantages(agent, rollout)

            decay = 1 - run.step / args.steps if args.anneal_lr else 1
            agent.lr.fill_(args.lr * decay)
            if not minibatch:
                minibatch.extend(column[:batch_size].clone() for column in batch)
            real = rollout.real.flatten().nonzero()[:, 0]  # some of which make up for the others
            for _ in range(args.epochs):
                order = real[torch.randperm(rollout_size, device=device) % len(real)]
                for columns in zip(*[x[order].split(batch_size) for x in batch], strict=True):
                    for place, column in zip(minibatch, columns, strict=True):
                        place.copy_(column)
                    metrics = update()
                if args.target_kl and metrics["approx_kl"] > args.target_kl:
                    break

            # The losses that are logged are those of the last minibatch
            metrics = metrics | {"explained_variance": explained_variance(batch)}
            run.advance(metrics, rollout_size)  # counts the steps, and logs or checkpoints when due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
