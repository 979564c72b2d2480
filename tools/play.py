"""Evaluate a saved policy, film it, record a dataset from it, or export it.

    python tools/play.py RUN
    python tools/play.py RUN --set target_return=1800
    python tools/play.py RUN --video pen.mp4
    python tools/play.py RUN --record pen.hdf5 --episodes 50 --noise 0.1
    python tools/play.py RUN --export policy.pt2

The policy is loaded by the run's own script.py, so play only runs whose code you trust.
"""

import dataclasses
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import imageio.v2 as imageio
import numpy as np
import tyro

from _play.export import agent_of, export
from _scripts.blocks import family
from _scripts.episodes import evaluation_env, play_episode
from _scripts.shipped import load_script

COLUMNS = dict(observations=np.float32, actions=np.float32, rewards=np.float32, terminals=bool, timeouts=bool)


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder
    episodes: int | None = None  # None: as many as the run's final evaluation, or one for a video
    seed: int | None = None  # None: the run's own, which repeats its final evaluation
    video: Path | None = None  # film the episodes, as .mp4 or .gif
    record: Path | None = None  # write the episodes as an HDF5 dataset in D4RL's layout
    noise: float = 0.0  # Gaussian noise on recorded actions, as a share of half their range
    overwrite: bool = False  # replace an existing video, dataset or program
    set: tuple[str, ...] = ()  # NAME=VALUE: play with another value of a setting that acting reads
    export: Path | None = None  # write the policy as a .pt2 program, which loads with PyTorch alone


class Recorder(gym.Wrapper):
    """Adds Gaussian noise to each action, and keeps one row of COLUMNS for each step."""

    def __init__(self, env: Any, noise: float, seed: int) -> None:
        super().__init__(env)
        self.rng = np.random.default_rng(seed)
        self.low, self.high = env.action_space.low, env.action_space.high
        self.std = noise * np.where(np.isfinite(self.high - self.low), (self.high - self.low) / 2, 1)
        self.rows: list[tuple] = []

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.obs = gym.spaces.flatten(self.observation_space, obs)
        return obs, info

    def step(self, action: Any) -> Any:
        action = np.clip(action + self.rng.normal(0, self.std), self.low, self.high).astype(np.float32)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rows.append((self.obs, action, reward, terminated, truncated and not terminated))
        self.obs = gym.spaces.flatten(self.observation_space, obs)
        return obs, reward, terminated, truncated, info


class Camera(gym.Wrapper):
    """Gives every `stride`-th picture of an episode to a video writer."""

    def __init__(self, env: gym.Env, writer: Any, stride: int) -> None:
        super().__init__(env)
        self.writer, self.stride = writer, stride
        self.frames = 0

    def reset(self, **options: Any) -> Any:
        self.steps = 0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if self.steps % self.stride == 0:
            self.writer.append_data(self.env.render())
            self.frames += 1
        self.steps += 1
        return outcome


def record(script: Any, policy: Any, args: Any, options: Options, path: Path) -> str:
    config = script.read_json(options.run / "config.json")
    provenance = {"script": config["script"], "trained_on": config["dataset"], "env": args.env}
    provenance |= {"steps": args.steps, "seed": args.seed, "noise": options.noise}
    episodes = []
    with Recorder(evaluation_env(script, args), options.noise, args.seed) as env:
        for k in range(options.episodes or args.final_eval_episodes):
            # Not the evaluation's seeds, or a policy trained on these episodes would be tested on them
            play_episode(script, policy, env, args, script.evaluation_seed(args, 10**9 + k))
            columns = zip(COLUMNS.items(), zip(*env.rows, strict=True), strict=True)
            episodes.append({key: np.array(column, dtype) for (key, dtype), column in columns})
            env.rows.clear()
    with h5py.File(path, "w") as file:
        file.attrs.update(format=1, recorded_by="onefile-rl tools/play.py", policy=json.dumps(provenance))
        for key in COLUMNS:
            file.create_dataset(key, data=np.concatenate([e[key] for e in episodes]), compression="gzip", shuffle=True)
    steps = sum(len(episode["rewards"]) for episode in episodes)
    mean = np.mean([episode["rewards"].sum() for episode in episodes])
    return f"{len(episodes)} episodes, {steps:,} rows, mean return {mean:.1f}"


def film(script: Any, policy: Any, args: Any, options: Options, path: Path) -> str:
    env = evaluation_env(script, args, render_mode="rgb_array")
    try:
        env.reset(seed=0)
        env.render()
    except Exception as error:
        advice = "Without a display, MuJoCo needs EGL (libegl1), or OSMesa (libosmesa6) and MUJOCO_GL=osmesa."
        raise script.UserError(f"cannot draw {args.env}: {error}\n{advice}") from error
    suffix = Path(options.video or "").suffix.lower()
    fps = env.metadata.get("render_fps", 30)
    stride = math.ceil(fps / 50)  # players cannot show a simulator's full rate
    settings: dict[str, Any] = {"fps": fps / stride, "macro_block_size": 2}
    if suffix == ".gif":
        settings = {"duration": 1000 * stride / fps, "loop": 0}
    with env, tempfile.TemporaryDirectory() as folder:
        video = Path(folder, f"video{suffix}")  # the encoder goes by the suffix, which `path` lacks
        with imageio.get_writer(video, mode="I", **settings) as writer:
            camera = Camera(env, writer, stride)
            for k in range(options.episodes or 1):
                play_episode(script, policy, camera, args, script.evaluation_seed(args, k))
        shutil.copyfile(video, path)
    return f"{camera.frames} frames"


def write_program(script: Any, policy: Any, args: Any, options: Options, path: Path) -> str:
    return export(script, policy, args, options.run, path)


def with_settings(script: Any, args: Any, settings: tuple[str, ...]) -> Any:
    """The run's settings, with each NAME=VALUE read as the script reads that flag."""
    flags = []
    for setting in settings:
        name, _, value = setting.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if name not in vars(args) or not value:
            raise script.UserError(f"--set takes NAME=VALUE, not {setting}.{script.nearest(name, vars(args))}")
        if isinstance(getattr(args, name), bool) and value.lower() in ("true", "false"):
            flags.append(f"--{name}" if value.lower() == "true" else f"--no-{name}")
        else:
            flags.append(f"--{name}={value}")
    return tyro.cli(script.Args, default=args, args=flags) if flags else args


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
    if options.export and options.export.suffix != ".pt2":
        return "--export must end in .pt2"
    for path in (options.video, options.record, options.export):
        if path and path.exists() and not options.overwrite:
            return f"{path} exists; choose another name, or add --overwrite"
    return None


def play(script: Any, options: Options) -> None:
    args, _ = script.load_settings(options.run)
    args = with_settings(script, args, options.set)
    if options.seed is not None:
        args = dataclasses.replace(args, seed=options.seed)
    policy = script.load_policy(options.run)
    if options.set:
        agent = agent_of(policy)
        if not hasattr(agent, "args"):
            raise script.UserError("--set needs a policy whose agent keeps its settings in `self.args`")
        vars(agent.args).update(vars(args))  # in place, since the agent's networks may share it
    if options.record and family(script) == "atari":
        raise script.UserError("--record is for continuous actions; record Atari play with tools/record_atari.py --run")
    for path, write in ((options.export, write_program), (options.record, record), (options.video, film)):
        if path:
            with script.atomic(path) as part:
                part.touch()  # a folder that cannot be written to fails before the episodes are played
                summary = write(script, policy, args, options, part)
            print(f"wrote {path}: {summary}")
    if not (options.export or options.record or options.video):
        print(script.describe(script.evaluate(policy, args, options.episodes or args.final_eval_episodes)))


def load_runs_script(run: Path) -> Any:
    try:
        script = load_script(run / "script.py")
    except (SyntaxError, ValueError, NameError) as error:
        sys.exit(f"error: {run / 'script.py'} is damaged: {error}")
    if not hasattr(script, "main"):
        sys.exit(f"error: {run / 'script.py'} is cut short")
    return script


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if cause := problem(options):
        sys.exit(f"error: {cause}")
    if options.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    script = load_runs_script(options.run)
    script.torch.set_num_threads(1)
    try:
        play(script, options)
    except (script.UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
