"""DT: Decision Transformer (Chen et al., arXiv 2106.01345), as CORL runs it.

Imitation by a causal transformer that reads the last K steps as tokens R, s, a, R, s, a, ..., where
R is the return that was still to come. It has no critic, and one loss:

    (DT(R, s, a, ..., R, s) - a)²

To act, R starts at --target-return and falls by each reward. CORL's batch of 4096 is meant for a
GPU: on a CPU, add --batch-size 64 --actor-lr 1e-4.

    python offline/dt.py --env hopper-medium-v2 --seed 0
"""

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
from onefile_rl.runs import Count, Positive, Weight  # their ranges are checked

Metrics = dict[str, Tensor]
make_env = tasks.make_env


@dataclass
class Args(runs.Flags, script=__file__):  # Flags has the seed, device, logs and evaluation's sizes
    env: str = "hopper-medium-v2"  # a benchmark or Minari set; with --dataset, any task or none
    dataset: str | None = None  # train on this HDF5 or .npz file, or Minari folder
    units: data.Units = "auto"  # of observations; auto standardises them, except on a benchmark
    reserve: data.Share | None = None  # of episodes, kept for estimate.py; 0.3 with --env none
    preset: str = "auto"  # the row of PRESETS to take; auto goes by --env
    steps: Count = 100_000  # updates
    # The return to ask for. None: the best in the data.
    target_return: Annotated[float | None, "(-inf, inf)", "scoring"] = None
    # Returns are multiplied by this. None: 1 / the data's largest |R|.
    return_scale: Annotated[float | None, "(0, inf)"] = None
    context_length: Count = 20  # K: steps that the transformer reads
    time_entries: Count = 1020  # steps with an embedding of their own; later ones share the last
    actor_lr: Positive = 1e-4  # AdamW's rate
    warmup_steps: Count = 10_000  # updates over which the rate climbs to that
    weight_decay: Weight = 1e-4  # AdamW's, on every parameter
    max_grad_norm: Annotated[float, "(0, inf]"] = 0.25  # cap on the gradient's norm
    dropout: Annotated[float, "[0, 1)"] = 0.1  # on the tokens, attention and residual branches
    num_layers: Count = 3  # transformer blocks
    num_heads: Count = 1  # attention heads in a block
    hidden_dim: Count = 128  # width of a token; a block's MLP is four times as wide
    batch_size: Count = 64  # windows in an update


# CORL's settings, where they differ from the defaults, which have the paper's batch and rate. A
# flag overrides its preset.
LARGE_BATCH = dict(batch_size=4096, actor_lr=8e-4)
PRESETS: runs.Presets = {
    "halfcheetah": LARGE_BATCH | dict(target_return=12_000.0, return_scale=0.001),
    "hopper": LARGE_BATCH | dict(target_return=3_600.0, return_scale=0.001),
    "walker2d": LARGE_BATCH | dict(target_return=5_000.0, return_scale=0.001),
    "pen": LARGE_BATCH | dict(target_return=3_100.0, return_scale=1.0),
    "door": LARGE_BATCH | dict(target_return=2_900.0, return_scale=1.0),
    "hammer": LARGE_BATCH | dict(target_return=12_800.0, return_scale=1.0),
    "relocate": LARGE_BATCH | dict(target_return=4_300.0, return_scale=1.0),
    "maze2d": LARGE_BATCH | dict(target_return=280.0, return_scale=1.0),
    "antmaze": dict(target_return=1.0, return_scale=1.0),
}


def preset_names(env: str) -> list[str]:
    """Minari's AntMaze pays at each step at the goal, so D4RL's target of 1 asks for failure."""
    return [] if env.startswith("D4RL/antmaze/") else tasks.preset_names(env)


class Batch(NamedTuple):
    """Steps (R, s, a), with actions in [-1, 1]. A sample is a window, shaped [batch, K, ...]."""

    obs: Tensor
    action: Tensor
    return_to_go: Tensor  # R: the undiscounted sum of this step's reward and all later ones
    time: Tensor  # the step's index in its trajectory
    valid: Tensor  # 1 on a real step, 0 on padding


def find_trajectories(dataset: data.Dataset) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows and the returns to go of each stretch of steps whose end is known."""
    reward, terminal = dataset.columns["reward"], dataset.columns["terminal"]
    episodes = np.split(np.arange(len(reward)), dataset.lengths.cumsum()[:-1])
    trajectories = []
    for episode, total in zip(episodes, dataset.returns, strict=True):
        # A benchmark drops the row that a time limit cuts, but `total` still has its reward
        dropped_reward = total - reward[episode].sum(dtype=float)
        # AntMaze's and OGBench's recordings go on after a terminal, where the task would stop
        for rows in np.split(episode, np.flatnonzero(terminal[episode]) + 1):
            if not len(rows):
                continue
            afterwards = 0.0 if terminal[rows[-1]] else dropped_reward
            if not np.isnan(afterwards):  # else the recording stopped before the return was known
                to_go = reward[rows][::-1].cumsum(dtype=float)[::-1] + afterwards
                trajectories.append((rows, to_go))
    return trajectories


class Buffer:
    """The trajectories, one after another. Whatever training changes here is checkpointed."""

    def __init__(self, dataset: data.Dataset, args: Args, device: torch.device) -> None:
        trajectories = find_trajectories(dataset)
        if not trajectories:
            problem = "no episode in the data is finished, so no return is known"
            raise runs.UserError(f"{problem}; mark its terminals or timeouts")
        kept = np.concatenate([rows for rows, _ in trajectories])
        if left_out := dataset.lengths.sum() - len(kept):
            runs.say(f"{left_out:,} steps of unfinished episodes are left out: they have no return")
        arrays = {
            "obs": dataset.columns["obs"][kept],
            "action": dataset.columns["action"][kept],
            "return_to_go": np.concatenate([to_go for _, to_go in trajectories], dtype=np.float32),
            "time": np.concatenate([np.arange(len(rows)) for rows, _ in trajectories]),
            "valid": np.ones(len(kept), np.float32),
        }
        columns = [torch.from_numpy(arrays[name]).to(device) for name in Batch._fields]
        self.transitions = Batch(*columns)
        self.returns = np.array([to_go[0] for _, to_go in trajectories])
        self.context_length = args.context_length

    def sample(self, size: int) -> Batch:
        """Windows that start at any step, with zeros after their trajectory's end."""
        time = self.transitions.time
        first = torch.randint(len(time), (size, 1), device=time.device)
        ahead = torch.arange(self.context_length, device=time.device)
        rows = (first + ahead).clamp(max=len(time) - 1)
        inside = time[rows] == time[first] + ahead  # time starts again where a trajectory ends
        window = [column[rows] for column in self.transitions]
        return Batch(*[part * (inside if part.ndim == 2 else inside[..., None]) for part in window])


class Dropout(nn.Dropout):
    """PyTorch's, but from uniform numbers, which a CPU draws twice as fast as Bernoulli ones."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or not (self.training and 0 < self.p < 1):
            return super().forward(x)
        return x * torch.rand_like(x, dtype=torch.float32).ge_(self.p).div_(1 - self.p)


class Block(nn.Module):
    """Attention and then an MLP, each on a residual branch that starts with a LayerNorm."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.hidden_dim
        self.heads = args.num_heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = Dropout(args.dropout)

    def forward(self, tokens: Tensor, visible: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # [batch, head, token, width / heads]
        dropout = self.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, visible, dropout)
        tokens = tokens + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(tokens)))))


class DecisionTransformer(nn.Module):
    """Predicts each action of a window from the tokens before it. It scales s and R itself."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        width = args.hidden_dim
        action_dim = transitions.action.shape[1]
        self.return_scale = nn.Buffer(torch.tensor(args.return_scale or 1.0))
        self.obs_mean = nn.Buffer(transitions.obs.mean(0))
        self.obs_std = nn.Buffer(transitions.obs.std(0, correction=0) + 1e-6)
        self.embed_time = nn.Embedding(args.time_entries, width)
        self.embed_return = nn.Linear(1, width)
        self.embed_obs = nn.Linear(transitions.obs.shape[1], width)
        self.embed_action = nn.Linear(action_dim, width)
        self.norm_in = nn.LayerNorm(width)
        self.dropout = Dropout(args.dropout)
        self.blocks = nn.ModuleList(Block(args) for _ in range(args.num_layers))
        self.norm_out = nn.LayerNorm(width)
        self.head = speed.LastLinear(width, action_dim)

        for name, layer in self.named_modules():
            if name.endswith("qkv"):  # CORL's stays as nn.MultiheadAttention draws it
                nn.init.xavier_uniform_(layer.weight)
            elif isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)

    def forward(self, window: Batch) -> Tensor:
        time = self.embed_time(window.time.clamp(max=self.embed_time.num_embeddings - 1))
        returns = self.embed_return(self.return_scale * window.return_to_go[:, :, None]) + time
        obs = self.embed_obs((window.obs - self.obs_mean) / self.obs_std) + time
        actions = self.embed_action(window.action) + time
        tokens = torch.stack([returns, obs, actions], 2).flatten(1, 2)

        # A token sees the real tokens before it, and itself: a softmax over nothing would be NaN
        position = torch.arange(tokens.shape[1], device=tokens.device)
        real = window.valid[:, position // 3] > 0
        earlier = position < position[:, None]
        itself = position == position[:, None]
        visible = (earlier & real[:, None, None]) | itself

        tokens = self.dropout(self.norm_in(tokens))
        for block in self.blocks:
            tokens = block(tokens, visible)
        return self.head(self.norm_out(tokens[:, 1::3])).tanh()  # read from the s tokens


def slide(window: Tensor, newest: Tensor) -> Tensor:
    """Add a step to a window, and drop its oldest."""
    return torch.cat([window, newest[:, None]], 1)[:, 1:]


class Agent(nn.Module):
    """Whatever you add here is checkpointed. `transitions` is the whole dataset."""

    def __init__(self, args: Args, transitions: Batch) -> None:
        super().__init__()
        self.args = args
        self.actor = DecisionTransformer(args, transitions)
        self.updates = nn.Buffer(torch.tensor(0))
        self.actor_lr = nn.Buffer(torch.tensor(args.actor_lr))
        self.actor_optimizer = speed.adam(
            self.actor.parameters(),
            self.actor_lr,
            weight_decay=args.weight_decay,
            decoupled_weight_decay=True,
        )
        self.reset()

    # Any PyTorch works here. To be compiled or graphed, it must keep what changes in tensors,
    # change them in place and never read one (.item(), `if tensor:`); see tools/check.py.
    def update(self, batch: Batch) -> Metrics:
        args = self.args
        error = (self.actor(batch) - batch.action).square()
        actor_loss = (batch.valid[:, :, None] * error).mean()

        self.updates.add_(1)
        warmup = (self.updates / args.warmup_steps).clamp(max=1)
        self.actor_lr.fill_(args.actor_lr).mul_(warmup)
        actor_grad = speed.descend(self.actor_optimizer, actor_loss, args.max_grad_norm)
        padding = 1 - batch.valid.mean()
        return {"actor_loss": actor_loss, "actor_grad_norm": actor_grad, "padding": padding}

    def reset(self, target_return: float | None = None) -> None:
        """Start an episode that is to earn `target_return`, by default the run's own."""
        if target_return is None:
            target_return = self.args.target_return or 0.0
        self.return_to_go = target_return
        self.time = 0
        self.history: dict[str, Tensor] = {}

    def receive(self, reward: float) -> None:
        """Hear what the last action earned."""
        self.return_to_go -= reward

    def act(self, obs: Tensor) -> Tensor:
        history = self.history or self.example_inputs(len(obs))
        if len(history["mask"]) != len(obs):
            raise runs.UserError("the history is of another number of episodes; call reset() first")
        ones = obs.new_ones(len(obs))
        history["returns_to_go"] = slide(history["returns_to_go"], self.return_to_go * ones)
        history["times"] = slide(history["times"], self.time * ones.long())
        action = self.act_from(obs, **history)
        history["observations"] = slide(history["observations"], obs)
        history["actions"] = slide(history["actions"], action)
        history["mask"] = slide(history["mask"], ones)
        self.history = history
        self.time += 1
        return action

    def act_from(
        self,
        obs: Tensor,
        returns_to_go: Tensor,  # K steps, oldest first, of which this step is the last
        observations: Tensor,  # the K - 1 earlier steps
        actions: Tensor,  # the K - 1 earlier steps
        times: Tensor,  # K steps
        mask: Tensor,  # 0 on those of the K - 1 steps that are from before the episode
    ) -> Tensor:
        """The action at `obs`. It keeps nothing itself, so it can be exported."""
        window = Batch(
            obs=torch.cat([observations, obs[:, None]], 1),
            action=F.pad(actions, (0, 0, 0, 1)),  # comes after the last s, which cannot see it
            return_to_go=returns_to_go,
            time=times,
            valid=F.pad(mask, (0, 1), value=1),
        )
        return self.actor(window)[:, -1]

    def example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """What `act_from` takes after the observation, as it is at an episode's first step."""
        steps = self.args.context_length
        zeros = self.actor.obs_mean.new_zeros
        return {
            "returns_to_go": zeros(batch_size, steps) + (self.args.target_return or 0.0),
            "observations": zeros(batch_size, steps - 1, self.actor.embed_obs.in_features),
            "actions": zeros(batch_size, steps - 1, self.actor.embed_action.in_features),
            "times": zeros(batch_size, steps, dtype=torch.long),
            "mask": zeros(batch_size, steps - 1),
        }


def play_episode(policy: tasks.Policy, env: gym.Env, args: Args, seed: int) -> runs.Figures:
    runs.seed_everything(seed)  # so that a policy that samples repeats too
    obs, _ = env.reset(seed=seed)
    policy.reset(args.target_return)
    total = 0.0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy(obs[None])[0])
        total += float(reward)
        # R counts in the data's rewards, which Kitchen's task does not pay
        policy.agent.receive(float(info.get("dataset_reward", reward)))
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


def check_network(args: Args) -> None:
    if args.hidden_dim % args.num_heads:
        raise runs.UserError(f"--num-heads {args.num_heads} must divide --hidden-dim")
    tokens = 3 * args.context_length
    per_token = 16 * args.hidden_dim + args.num_heads * tokens  # kept for a block's gradient
    activations = args.batch_size * tokens * args.num_layers * per_token
    embeddings = 4 * args.time_entries * args.hidden_dim  # with their gradient and Adam's state
    remedy = "lower --batch-size, --context-length or --time-entries"
    runs.check_memory(4 * (activations + embeddings), remedy)


def train(args: Args) -> None:
    args = runs.apply_preset(args, PRESETS, preset_names(args.env))
    args, device = runs.set_up(args)
    check_network(args)
    like = runs.earlier_spaces(args)
    dataset = data.load(args.env, args.dataset, units=args.units, reserve=args.reserve, like=like)
    buffer = Buffer(dataset, args, device)
    largest = buffer.transitions.return_to_go.abs().max().item() or 1.0
    if args.target_return is None:
        args = runs.fill(args, target_return=float(buffer.returns.max()))
        runs.say(f"target return: {args.target_return:g}, the best in the data")
    if args.return_scale is None:
        args = runs.fill(args, return_scale=1 / largest)
    with device:
        agent = Agent(args, buffer.transitions)

    def sample_and_update() -> Metrics:
        return agent.update(buffer.sample(args.batch_size))

    def score(episodes: int) -> runs.Figures:  # of a copy in evaluation mode
        return evaluate(tasks.Policy(runs.cpu_copy(agent), dataset.spaces), args, episodes)

    update = speed.accelerate(sample_and_update, agent, args, updates=0)  # compiling gains little
    with runs.Run(args, agent, dataset.spaces, dataset.source, buffer=buffer) as run:
        while run.step < args.steps:  # a resumed run starts where it stopped
            if run.evaluation_due():
                run.evaluate(lambda: score(args.eval_episodes))
            run.advance(update())  # counts the step, and logs or checkpoints when that is due
        run.finish(lambda: score(args.final_eval_episodes))


if __name__ == "__main__":
    runs.main(Args, train, sys.argv[1:], __doc__)
