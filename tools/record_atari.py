"""Record Atari play in DQN Replay's file layout. The result is not the DQN Replay dataset.

    python tools/record_atari.py --env breakout --steps 50000 --out data/breakout
    python tools/record_atari.py --env pong --steps 50000 --out data/pong --run RUN

Without --run, the player is a script that reads the ball's position from the emulator's memory.
"""

import dataclasses
import gzip
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tqdm import tqdm

from _scripts.shipped import ROOT, load_script

Player = Callable[[np.ndarray], int]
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


def follow_ball(game: str, ale: Any) -> Player:
    """Moves the paddle towards where the ball will be in a moment, allowing for the paddle's own momentum."""
    previous = np.zeros(2, int)

    def player(_: np.ndarray) -> int:
        ram = ale.getRAM().astype(int)
        if game == "Breakout":
            ball, paddle, in_play = ram[99], ram[72] + 8, ram[101] > 0
        else:  # in Pong, RIGHT is up
            ball, paddle, in_play = -ram[54], -ram[51] - 8, ram[54] > 0
        ball_speed, paddle_speed = (ball, paddle) - previous
        previous[:] = ball, paddle
        offset = ball + (ball_speed if abs(ball_speed) < 20 else 0) - paddle - paddle_speed / 2  # a serve is no speed
        return FIRE if not in_play else RIGHT if offset > 6 else LEFT if offset < -6 else NOOP

    return player


def steps(env: Any, player: Player, epsilon: float, seed: int, returns: list[float]) -> Iterator[tuple]:
    """Endless (stack, action, clipped reward, terminated, truncated). Each game's score is added to `returns`."""
    rng, score = np.random.default_rng([seed, 1]), 0.0
    obs, _ = env.reset(seed=seed)
    while True:
        action = player(obs)
        action = int(rng.integers(env.action_space.n)) if rng.random() < epsilon else action
        following, reward, terminated, truncated, _ = env.step(action)
        score += reward
        if terminated or truncated:
            returns.append(score)
            following, score = env.reset()[0], 0.0
        yield obs, action, np.clip(reward, -1, 1), terminated, truncated
        obs = following


def write_shard(script: Any, rows: Iterator[tuple], folder: Path, number: int) -> int:
    """Write rows until they run out or a game is cut short: the layout can mark that only by a shard's edge."""
    small = []
    with tempfile.TemporaryFile(dir=folder) as frames:
        for stack, action, reward, terminated, truncated in rows:
            frames.write(stack[-1].tobytes())
            small.append((action, reward, terminated))
            if truncated:
                break
        frames.seek(0)
        columns = dict(action=np.int32, reward=np.float32, terminal=np.uint8, observation=np.uint8)
        for k, (column, dtype) in enumerate(columns.items()):
            path = folder / f"$store$_{column}_ckpt.{number}.gz"
            with script.atomic(path) as part, gzip.open(part, "wb", compresslevel=3) as file:
                if column == "observation":
                    header = {"descr": "|u1", "fortran_order": False, "shape": (len(small), 84, 84)}
                    np.lib.format.write_array_header_1_0(file, header)
                    shutil.copyfileobj(frames, file)
                else:
                    np.save(file, np.array([row[k] for row in small], dtype))
    return len(small)


def choose_player(script: Any, options: Options, game: str, env: Any) -> Player:
    if not options.run:
        if game not in ("Pong", "Breakout"):
            raise script.UserError(f"the scripted player knows only pong and breakout; give --run for {game}")
        return follow_ball(game, env.unwrapped.ale)
    config = script.read_json(options.run / "config.json")
    if config["spaces"] != {"actions": env.action_space.n}:
        raise script.UserError(f"{options.run} was trained on {config['args']['env']}, whose actions are not {game}'s")
    policy = script.load_policy(options.run)
    return lambda obs: int(policy(obs[None])[0])


def record(script: Any, options: Options) -> list[float]:
    """Returns the scores of the games that were finished."""
    if min(options.steps, options.shard_size) < 1 or options.seed < 0 or not 0 <= options.epsilon <= 1:
        raise script.UserError("--steps and --shard-size must be 1 or more, --seed 0 or more, and --epsilon in [0, 1]")
    game = script.parse_name(options.env)[0]
    env, folder = script.make_env(game), options.out.expanduser() / game / "1" / "replay_logs"
    if any(folder.glob("*.gz")):
        raise script.UserError(f"{folder} already holds shards; choose another --out")
    returns: list[float] = []
    play = steps(env, choose_player(script, options, game, env), options.epsilon, options.seed, returns)
    folder.mkdir(parents=True, exist_ok=True)
    left, number = options.steps, 0
    while left:
        size = min(left, options.shard_size)
        rows = iter(tqdm(itertools.islice(play, size), total=size, disable=None))
        left, number = left - write_shard(script, rows, folder, number), number + 1
    note = {"format": 1, "recorded_by": "onefile-rl tools/record_atari.py", "player": str(options.run or "scripted")}
    script.write(
        folder / "recording.json", note | {"epsilon": options.epsilon, "seed": options.seed, "returns": returns}
    )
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
