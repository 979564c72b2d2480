"""Record Atari play in DQN Replay's file layout. The result is not the DQN Replay dataset.

    python tools/record_atari.py --env breakout --steps 50000 --out data/breakout
    python tools/record_atari.py --env pong --steps 50000 --out data/pong --run RUN

Without --run, the player is a script that reads the ball's position from the emulator's memory.
"""

import contextlib
import dataclasses
import gzip
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
import tyro
from tqdm import tqdm

from _scripts.episodes import play_episode
from _scripts.shipped import ROOT, load_script

Policy = Callable[[np.ndarray], Any]
NOOP, FIRE, RIGHT, LEFT = range(4)


@dataclasses.dataclass
class Options:
    env: str  # the game: pong or breakout, or with --run any
    out: Path  # files go under OUT/<Game>/1/replay_logs
    steps: int = 50_000  # frames to keep, one for each action
    epsilon: float = 0.1  # share of random actions
    run: Path | None = None  # play with this run's policy
    seed: int = 0
    shard_size: int = 1_000_000  # frames in a shard


def follow_ball(game: str, ale: Any) -> Policy:
    """Moves the paddle towards where the ball will be in a moment, allowing for the paddle's own momentum."""
    previous = np.zeros(2, int)

    def policy(_: np.ndarray) -> list[int]:
        ram = ale.getRAM().astype(int)
        if game == "Breakout":
            ball, paddle, in_play = ram[99], ram[72] + 8, ram[101] > 0
        else:  # in Pong, RIGHT is up
            ball, paddle, in_play = -ram[54], -ram[51] - 8, ram[54] > 0
        ball_speed, paddle_speed = (ball, paddle) - previous
        previous[:] = ball, paddle
        if not in_play:
            return [FIRE]
        if abs(ball_speed) >= 20:  # a serve is no speed
            ball_speed = 0
        offset = ball + ball_speed - paddle - paddle_speed / 2
        if abs(offset) <= 6:
            return [NOOP]
        return [RIGHT if offset > 0 else LEFT]

    return policy


class Shards:
    """Takes rows and writes them as shards. Frames wait on the disk, since a shard has 7 GB of them."""

    def __init__(self, script: Any, folder: Path, frames: IO[bytes]) -> None:
        self.script = script
        self.folder = folder
        self.frames = frames
        self.rows: list[tuple] = []
        self.number = 0

    def add(self, frame: np.ndarray, action: int, reward: float, terminal: bool) -> None:
        self.frames.write(frame.tobytes())
        self.rows.append((action, reward, terminal))

    @contextlib.contextmanager
    def open(self, column: str) -> Iterator[Any]:
        path = self.folder / f"$store$_{column}_ckpt.{self.number}.gz"
        with self.script.atomic(path) as part, gzip.open(part, "wb", compresslevel=3) as file:
            yield file

    def end_shard(self) -> None:
        for k, (column, dtype) in enumerate(dict(action=np.int32, reward=np.float32, terminal=np.uint8).items()):
            with self.open(column) as file:
                np.save(file, np.array([row[k] for row in self.rows], dtype))
        with self.open("observation") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(self.rows), 84, 84)}
            np.lib.format.write_array_header_1_0(file, header)
            self.frames.seek(0)
            shutil.copyfileobj(self.frames, file)
        self.frames.seek(0)
        self.frames.truncate()
        self.rows.clear()
        self.number += 1


class Recorder(gym.Wrapper):
    """Mixes in random actions, keeps each step, and cuts the game short once there are enough."""

    def __init__(self, env: gym.Env, options: Options, shards: Shards) -> None:
        super().__init__(env)
        self.options = options
        self.shards = shards
        self.rng = np.random.default_rng([options.seed, 1])
        self.bar = tqdm(total=options.steps, disable=None)
        self.left = options.steps
        self.returns: list[float] = []  # of the games that were finished

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        """Only the first game is seeded, and not as an evaluation is: no game is in both."""
        first = self.left == self.options.steps
        obs, info = self.env.reset(seed=self.options.seed if first else None)
        self.frame = obs[-1].copy()
        self.score = 0.0
        return obs, info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict]:
        if self.rng.random() < self.options.epsilon:
            action = self.rng.integers(gym.spaces.flatdim(self.action_space))
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.shards.add(self.frame, int(action), np.clip(float(reward), -1, 1), terminated)
        self.frame = obs[-1].copy()
        self.score += float(reward)
        self.left -= 1
        self.bar.update()
        if terminated or truncated:
            self.returns.append(self.score)
        truncated = truncated or not self.left
        # The layout can mark a game that is cut short only by a shard's edge
        if truncated or len(self.shards.rows) == self.options.shard_size:
            self.shards.end_shard()
        return obs, reward, terminated, truncated, info


def choose_player(script: Any, options: Options, game: str, env: Any) -> tuple[Policy, Any]:
    """A policy, and the settings that it plays under."""
    if not options.run:
        if game not in ("Pong", "Breakout"):
            raise script.UserError(f"the scripted player knows only pong and breakout; give --run for {game}")
        return follow_ball(game, env.unwrapped.ale), script.Args()
    args, spaces = script.load_settings(options.run)
    if spaces["actions"] != env.action_space.n:
        raise script.UserError(f"{options.run} was trained on {args.env}, whose actions are not {game}'s")
    return script.load_policy(options.run), args


def record(script: Any, options: Options) -> list[float]:
    """Returns the scores of the games that were finished."""
    if min(options.steps, options.shard_size) < 1 or options.seed < 0 or not 0 <= options.epsilon <= 1:
        raise script.UserError("--steps and --shard-size must be 1 or more, --seed 0 or more, and --epsilon in [0, 1]")
    game, _, _ = script.parse_name(options.env)
    folder = options.out.expanduser() / game / "1" / "replay_logs"
    if any(folder.glob("*.gz")):
        raise script.UserError(f"{folder} already holds shards; choose another --out")
    env = script.make_env(game)
    policy, args = choose_player(script, options, game, env)
    args = dataclasses.replace(args, seed=options.seed, eval_epsilon=0.0)  # the recorder adds its own
    folder.mkdir(parents=True, exist_ok=True)
    with env, tempfile.TemporaryFile(dir=folder) as frames:
        recorder = Recorder(env, options, Shards(script, folder, frames))
        with recorder.bar:
            while recorder.left:
                play_episode(script, policy, recorder, args, script.evaluation_seed(args, 10**9 + recorder.left))

    returns = recorder.returns
    note = {"format": 1, "recorded_by": "onefile-rl tools/record_atari.py", "player": str(options.run or "scripted")}
    note |= {"epsilon": options.epsilon, "seed": options.seed, "returns": returns}
    script.write(folder / "recording.json", note)
    mean = f", mean score {np.mean(returns):.1f}" if returns else ""
    print(f"wrote {folder}: {options.steps:,} frames, {len(returns)} finished games{mean}")
    return returns


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    path = options.run / "script.py" if options.run else ROOT / "atari/bc_atari.py"
    if not path.is_file() or not hasattr(script := load_script(path), "GAMES"):
        sys.exit(f"error: {options.run} is not the run folder of an Atari script")
    script.torch.set_num_threads(1)
    try:
        record(script, options)
    except (script.UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
