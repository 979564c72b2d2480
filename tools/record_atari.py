"""Record Atari play in DQN Replay's file layout. The result is not the DQN Replay dataset.

    python tools/record_atari.py --env breakout --steps 50000 --out data/breakout
    python tools/record_atari.py --env pong --steps 50000 --out data/pong --run RUN

Without --run, the player is a script that reads the ball's position from the emulator's memory.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from onefile_rl import files, runs, tasks
from onefile_rl.data.atari import Replay, game_of
from onefile_rl.runs import UserError
from onefile_rl.runs.flags import check_ranges
from onefile_rl.tools._command import run_tool
from onefile_rl.tools._play.saved import Saved

NOOP, FIRE, RIGHT, LEFT = range(4)


@dataclasses.dataclass
class Options:
    env: str  # the game: pong or breakout, or with --run any
    out: Path  # files go under OUT/<Game>/1/replay_logs
    steps: runs.Count = 50_000  # frames to keep, one for each action
    epsilon: runs.Fraction = 0.1  # share of random actions
    run: Path | None = None  # play with this run's policy
    seed: Annotated[int, "[0, 4294967295]"] = 0
    shard_size: runs.Count = 1_000_000  # frames in a shard


class BallFollower:
    """Moves the paddle to where the ball will be in a moment, allowing for its own momentum."""

    def __init__(self, game: str, env: Any) -> None:
        if game not in ("Pong", "Breakout"):
            raise UserError(f"the scripted player knows only pong and breakout; {game} needs --run")
        self.game = game
        self.ale = env.unwrapped.ale
        self.previous = np.zeros(2, int)

    def __call__(self, _: np.ndarray) -> list[int]:
        ram = self.ale.getRAM().astype(int)
        if self.game == "Breakout":
            ball, paddle, in_play = ram[99], ram[72] + 8, ram[101] > 0
        else:  # in Pong, RIGHT is up
            ball, paddle, in_play = -ram[54], -ram[51] - 8, ram[54] > 0
        ball_speed, paddle_speed = (ball, paddle) - self.previous
        self.previous[:] = ball, paddle
        if not in_play:
            return [FIRE]
        if abs(ball_speed) >= 20:  # a serve is no speed
            ball_speed = 0
        offset = ball + ball_speed - paddle - paddle_speed / 2
        if abs(offset) <= 6:
            return [NOOP]
        return [RIGHT if offset > 0 else LEFT]


def load_player(folder: Path, env: gym.Env) -> tasks.Policy:
    run = Saved(folder)
    if run.spaces["actions"] != gym.spaces.flatdim(env.action_space):
        raise UserError(f"{folder} was trained on {run.args.env}, which has other actions")
    return run.policy


def play(policy: Any, env: gym.Env, replay: Replay, options: Options) -> list[float]:
    """Returns the scores of the games that were finished."""
    runs.seed_everything(options.seed)  # for a policy that samples
    rng = np.random.default_rng([options.seed, 1])
    returns = []
    over = True
    for step in tqdm(range(options.steps), disable=None):
        if over:  # only the first game is seeded, and not as an evaluation is: no game is in both
            obs, _ = env.reset(seed=None if step else options.seed)
            score = 0.0
            if hasattr(policy, "reset"):
                policy.reset()
        frame = obs[-1]
        action = policy(obs[None])[0]
        if rng.random() < options.epsilon:
            action = rng.integers(gym.spaces.flatdim(env.action_space))
        obs, reward, terminated, truncated, _ = env.step(action)
        replay.add(
            observation=frame, action=action, reward=np.sign(float(reward)), terminal=terminated
        )
        score += float(reward)
        if over := terminated or truncated:
            returns.append(score)
        if truncated:
            replay.end_shard()
    replay.flush()
    return returns


def record(options: Options) -> list[float]:
    check_ranges(options)
    game = game_of(options.env)
    folder = options.out.expanduser() / game / "1" / "replay_logs"
    if any(folder.glob("*.gz")):
        raise UserError(f"{folder} already holds shards; choose another --out")
    with tasks.make_env(options.env) as env:
        policy = load_player(options.run, env) if options.run else BallFollower(game, env)
        replay = Replay(options.shard_size)
        replay.open(options.out.expanduser(), game)
        returns = play(policy, env, replay, options)

    note = dict(format=1, recorded_by="onefile-rl tools/record_atari.py", seed=options.seed)
    note |= dict(player=str(options.run or "scripted"), epsilon=options.epsilon, returns=returns)
    files.write(folder / "recording.json", note)
    mean = f", mean score {np.mean(returns):.1f}" if returns else ""
    print(f"wrote {folder}: {options.steps:,} frames, {len(returns)} finished games{mean}")
    return returns


if __name__ == "__main__":
    run_tool(record, Options, __doc__)
