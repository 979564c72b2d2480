"""Evaluate a saved policy, film it, or record a dataset from it.

    python tools/play.py RUN
    python tools/play.py RUN --video pen.mp4
    python tools/play.py RUN --record pen.hdf5 --episodes 50 --noise 0.1

The policy is loaded by the run's own script.py, so play only runs whose code you trust.
"""

import copy
import dataclasses
import itertools
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import imageio.v2 as imageio
import numpy as np
import tyro
from gymnasium.spaces import flatten

from _scripts.shipped import load_script

Policy = Callable[[np.ndarray], np.ndarray]
COLUMNS = dict(observations=np.float32, actions=np.float32, rewards=np.float32, terminals=bool, timeouts=bool)


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder
    episodes: int | None = None  # None: as many as the run's final evaluation, or one for a video
    seed: int | None = None  # None: the run's own, which repeats its final evaluation
    video: Path | None = None  # film the episodes, as .mp4 or .gif
    record: Path | None = None  # write the episodes as an HDF5 dataset in D4RL's layout
    noise: float = 0.0  # Gaussian noise on recorded actions, as a share of half their range
    overwrite: bool = False  # replace an existing video or dataset


def episode(env: Any, policy: Policy, seed: int) -> Iterator[tuple]:
    """One row of COLUMNS for each step."""
    obs, over = env.reset(seed=seed)[0], False
    while not over:
        before, action = copy.deepcopy(obs), policy(np.asarray(obs)[None])[0]
        obs, reward, terminated, truncated, _ = env.step(action)
        over = terminated or truncated
        yield before, action, reward, terminated, truncated and not terminated


def with_noise(policy: Policy, space: Any, noise: float, seed: int) -> Policy:
    rng = np.random.default_rng(seed)
    std = noise * np.where(np.isfinite(space.high - space.low), (space.high - space.low) / 2, 1)
    return lambda obs: np.clip(policy(obs) + rng.normal(0, std), space.low, space.high).astype(np.float32)


def record(env: Any, policy: Policy, seeds: list[int], path: Path, provenance: dict[str, Any]) -> str:
    episodes = []
    for seed in seeds:
        rows = ((flatten(env.observation_space, obs), *rest) for obs, *rest in episode(env, policy, seed))
        columns = zip(*rows, strict=True)
        episodes.append({key: np.array(x, dtype) for (key, dtype), x in zip(COLUMNS.items(), columns, strict=True)})
    with h5py.File(path, "w") as file:
        file.attrs.update(format=1, recorded_by="onefile-rl tools/play.py", policy=json.dumps(provenance))
        for key in COLUMNS:
            file.create_dataset(key, data=np.concatenate([e[key] for e in episodes]), compression="gzip", shuffle=True)
    steps, mean = sum(len(e["rewards"]) for e in episodes), np.mean([e["rewards"].sum() for e in episodes])
    return f"{len(episodes)} episodes, {steps:,} rows, mean return {mean:.1f}"


def film(env: Any, policy: Policy, seeds: list[int], path: Path, suffix: str) -> str:
    fps = env.metadata.get("render_fps", 30)
    stride, frames = math.ceil(fps / 50), 0  # players cannot show a simulator's full rate
    settings: dict[str, Any] = {"fps": fps / stride, "macro_block_size": 2}
    if suffix == ".gif":
        settings = {"duration": 1000 * stride / fps, "loop": 0}
    with tempfile.TemporaryDirectory() as folder:  # the encoder goes by the file's suffix, which `path` lacks
        with imageio.get_writer(video := Path(folder, f"video{suffix}"), mode="I", **settings) as writer:
            for seed in seeds:
                for _ in itertools.islice(episode(env, policy, seed), 0, None, stride):
                    writer.append_data(env.render())
                    frames += 1
        shutil.copyfile(video, path)
    env.close()
    return f"{frames} frames"


def problem(options: Options) -> str | None:
    if not (options.run / "script.py").is_file():
        return f"{options.run} is not a run folder: it has no script.py"
    if options.episodes is not None and options.episodes < 1:
        return "--episodes must be 1 or more"
    if options.seed is not None and options.seed < 0:
        return "--seed must be 0 or more"
    if not 0 <= options.noise < math.inf or (options.noise and not options.record):
        return "--noise must be 0 or more, and goes with --record"
    if options.video and options.video.suffix.lower() not in (".mp4", ".gif"):
        return "--video must end in .mp4 or .gif"
    for path in (options.video, options.record):
        if path and path.exists() and not options.overwrite:
            return f"{path} exists; choose another name, or add --overwrite"
    return None


def play(script: Any, options: Options) -> None:
    args, _ = script.load_settings(options.run)
    args = args if options.seed is None else dataclasses.replace(args, seed=options.seed)
    policy, episodes = script.load_policy(options.run), options.episodes or args.final_eval_episodes
    task = [args.env, args.dataset] if hasattr(args, "dataset") else [args.env]
    if options.record and hasattr(script, "GAMES"):
        raise script.UserError("--record is for continuous actions; record Atari play with tools/record_atari.py --run")
    if options.record:
        env, config = script.make_env(*task), script.read_json(options.run / "config.json")
        provenance = {"script": config["script"], "trained_on": config["dataset"], "env": args.env}
        provenance |= {"steps": args.steps, "seed": args.seed, "noise": options.noise}
        # Not the evaluation's seeds, or a policy trained on these episodes would be tested on them
        seeds = [script.evaluation_seed(args, 10**9 + k) for k in range(episodes)]
        with script.atomic(options.record) as part:
            part.touch()  # a folder that cannot be written to fails before the episodes are played
            summary = record(
                env, with_noise(policy, env.action_space, options.noise, args.seed), seeds, part, provenance
            )
        print(f"wrote {options.record}: {summary}")
    if options.video:
        limit = {"max_frames": args.eval_max_frames} if hasattr(args, "eval_max_frames") else {}
        seeds = [script.evaluation_seed(args, k) for k in range(options.episodes or 1)]
        env = script.make_env(*task, render_mode="rgb_array", **limit)
        try:
            env.reset(seed=0)
            env.render()
        except Exception as error:
            advice = "Without a display, MuJoCo needs EGL (libegl1), or OSMesa (libosmesa6) and MUJOCO_GL=osmesa."
            raise script.UserError(f"cannot draw {args.env}: {error}\n{advice}") from error
        with script.atomic(options.video) as part:
            summary = film(env, policy, seeds, part, options.video.suffix.lower())
        print(f"wrote {options.video}: {summary}")
    if not (options.record or options.video):
        print(script.describe(script.evaluate(policy, args, episodes)))


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if cause := problem(options):
        sys.exit(f"error: {cause}")
    if options.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    script = load_script(options.run / "script.py")
    script.torch.set_num_threads(1)
    try:
        play(script, options)
    except (script.UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
