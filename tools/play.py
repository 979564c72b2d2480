"""Evaluate a saved policy, film it, record a dataset from it, or export it.

    python tools/play.py RUN
    python tools/play.py RUN --set target_return=1800
    python tools/play.py RUN --video pen.mp4
    python tools/play.py RUN --record pen.hdf5 --episodes 50 --noise 0.1
    python tools/play.py RUN --export policy.onnx

The policy is loaded by the run's own script.py, so play only runs whose code you trust.
"""

import copy
import dataclasses
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import tyro

from onefile_rl import files, runs
from onefile_rl.messages import UserError, blame, nearest
from onefile_rl.runs.evaluation import describe
from onefile_rl.runs.flags import check_ranges
from onefile_rl.runs.flags import settings as flag_values
from onefile_rl.tools._command import run_tool
from onefile_rl.tools._hdf5 import new_hdf5
from onefile_rl.tools._play.export import WRITERS, export
from onefile_rl.tools._play.saved import Saved
from onefile_rl.tools._scripts.words import spell

NO_DISPLAY = "without a display, MuJoCo needs libegl1, or libosmesa6 and MUJOCO_GL=osmesa"


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run folder
    episodes: Annotated[int | None, "[1, inf)"] = None  # None: the run's own, or one for a video
    seed: Annotated[int | None, "[0, inf)"] = None  # None: the run's own, as in its evaluation
    video: Path | None = None  # film the episodes, as .mp4 or .gif
    record: Path | None = None  # write the episodes as an HDF5 dataset in D4RL's layout
    noise: runs.Weight = 0.0  # recorded actions' σ, in half-ranges; or the share of random choices
    overwrite: bool = False  # replace an existing video, dataset or program
    set: tuple[str, ...] = ()  # NAME=VALUE: play with another value of a setting that acting reads
    export: Path | None = None  # write the policy as .onnx, or as .pt2 for PyTorch alone


class Recorder(gym.Wrapper):
    """Adds noise to each action, and keeps a row for each step."""

    def __init__(self, env: Any, noise: float, seed: int) -> None:
        super().__init__(env)
        self.rng = np.random.default_rng(seed)
        self.noise = noise

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.see(obs, info)
        self.rows: list[dict[str, Any]] = []
        return obs, info

    def see(self, obs: Any, info: dict[str, Any]) -> None:
        self.obs = np.float32(gym.spaces.flatten(self.observation_space, obs))  # type: ignore[arg-type]
        self.mask = info.get("action_mask")

    def shaken(self, action: np.ndarray, space: Any) -> dict[str, Any]:
        std = (
            self.noise
            * np.where(np.isfinite(space.high - space.low), space.high - space.low, 2)
            / 2
        )
        action = np.clip(action + self.rng.normal(0, std), space.low, space.high)
        return {"actions": action.astype(np.float32)}

    def drawn(self, action: int, space: Any) -> dict[str, Any]:
        """Now and then, any allowed action takes the place of the policy's."""
        mask = np.ones(space.n, bool) if self.mask is None else self.mask
        chances = self.noise * mask / mask.sum()
        chances[action - space.start] += 1 - self.noise
        choice = self.rng.choice(space.n, p=chances)
        row = {"actions": space.start + choice, "action_probabilities": np.float32(chances[choice])}
        return row if self.mask is None else row | {"action_masks": mask}

    def step(self, action: Any) -> Any:
        is_choice = isinstance(self.action_space, gym.spaces.Discrete)
        row = (self.drawn if is_choice else self.shaken)(action, self.action_space)
        obs, reward, terminated, truncated, info = self.env.step(row["actions"])
        row |= {"observations": self.obs, "rewards": np.float32(reward), "terminals": terminated}
        self.rows.append(row | {"timeouts": truncated and not terminated})
        self.see(obs, info)
        return obs, reward, terminated, truncated, info


class Camera(gym.Wrapper):
    """Gives every `stride`-th picture to a video writer."""

    def __init__(self, env: gym.Env, writer: Any, stride: int) -> None:
        super().__init__(env)
        self.writer = writer
        self.stride = stride
        self.steps = 0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if self.steps % self.stride == 0:
            self.writer.append_data(self.env.render())
        self.steps += 1
        return outcome


def record(run: Saved, options: Options, path: Path) -> str:
    if run.spaces["obs_dtype"] == "uint8":
        raise UserError("--record is not for Atari's frames; use tools/record_atari.py --run")
    if run.spaces["actions"] and options.noise > 1:
        raise UserError("with discrete actions --noise is a share of the steps, so at most 1")
    args = run.args
    source = {"script": run.config["script"], "trained_on": run.config["dataset"], "env": args.env}
    source |= {"steps": args.steps, "seed": args.seed, "noise": options.noise}
    episodes = []
    with Recorder(run.make_env(), options.noise, args.seed) as env:
        for k in range(options.episodes or args.final_eval_episodes):
            # Not evaluation's seeds, or a policy trained on these episodes would be tested on them
            seeds = np.random.SeedSequence([args.seed, 10**9 + k], spawn_key=[1])
            run.script.play_episode(run.policy, env, args, int(seeds.generate_state(1)[0]))
            episodes.append({key: np.array([row[key] for row in env.rows]) for key in env.rows[0]})
    with new_hdf5(path) as file:
        file.attrs.update(format=1, recorded_by="onefile-rl tools/play.py")
        file.attrs["policy"] = json.dumps(source)
        for key in episodes[0]:
            column = np.concatenate([episode[key] for episode in episodes])
            file.create_dataset(key, data=column, compression="gzip", shuffle=True)
    mean = np.mean([episode["rewards"].sum() for episode in episodes])
    return f"{len(episodes)} episodes, {len(column):,} rows, mean return {mean:.1f}"


def film(run: Saved, options: Options, path: Path) -> str:
    env = run.make_env(render_mode="rgb_array")
    with blame(f"cannot draw {run.args.env} ({NO_DISPLAY})"):
        env.reset(seed=0)
        env.render()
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
            for seed in runs.evaluation_seeds(run.args.seed, options.episodes or 1):
                run.script.play_episode(run.policy, camera, run.args, seed)
        shutil.copyfile(video, path)
    return f"{math.ceil(camera.steps / stride)} frames"


def change_settings(run: Saved, settings: tuple[str, ...]) -> None:
    """Each NAME=VALUE is read as the script reads that flag."""
    flags = []
    names = []
    known = flag_values(run.args)
    for setting in settings:
        name, _, value = setting.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if name not in known or not value:
            raise UserError(f"--set takes NAME=VALUE, not {setting}.{nearest(name, known)}")
        names.append(name)
        is_switch = isinstance(known[name], bool) and value.lower() in ("true", "false")
        flags += spell({name: value.lower() == "true" if is_switch else value})
    run.args = tyro.cli(run.script.Args, default=run.args, args=flags)
    run.changed = vars(run.args)
    check_ranges(run.args)
    run.policy = run.load_policy()
    read = settings_read(run) | {"env", "dataset", "seed", "final_eval_episodes", "eval_workers"}
    if unread := [name for name in names if name not in read]:
        cause = "is not read while the policy acts, so --set would change nothing"
        raise UserError(f"{unread[0]} {cause}; train again to change it")


def settings_read(run: Saved) -> set[str]:
    """The names of those that making the task and playing an episode look at."""
    read = set()

    class Noting(run.script.Args):  # type: ignore[name-defined]
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    policy = run.load_policy()  # a twin, which is thrown away
    twin = copy.copy(run)
    twin.args = copy.copy(run.args)
    for args in (twin.args, getattr(policy.agent, "args", twin.args)):
        args.__class__ = Noting
    with twin.trial_env() as env:
        run.script.play_episode(policy, env, twin.args, 0)
    return read


def check(options: Options) -> None:
    check_ranges(options)
    if options.noise and not options.record:
        raise UserError("--noise goes with --record")
    if options.video and options.video.suffix.lower() not in (".mp4", ".gif"):
        raise UserError("--video must end in .mp4 or .gif")
    if options.export and options.export.suffix not in WRITERS:
        raise UserError("--export must end in .onnx or .pt2")
    for path in (options.video, options.record, options.export):
        if path and path.exists() and not options.overwrite:
            raise UserError(f"{path} exists; choose another name, or add --overwrite")


def play(options: Options) -> None:
    check(options)
    if options.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    run = Saved(options.run)
    if options.set:
        change_settings(run, options.set)
    if options.seed is not None:
        run.args = dataclasses.replace(run.args, seed=options.seed)
    for path, write in [
        (options.export, lambda part: export(run, part, Path(options.export or "").suffix)),
        (options.record, lambda part: record(run, options, part)),
        (options.video, lambda part: film(run, options, part)),
    ]:
        if path:
            with files.atomic(path) as part:
                part.touch()  # a folder that cannot be written to fails before any episode
                summary = write(part)
            print(f"wrote {path}: {summary}")
    if not (options.export or options.record or options.video):
        result = run.evaluate(options.episodes)
        if ends := (run.config["dataset"] or {}).get("reference_returns"):  # its file may be gone
            result["score"] = 100 * (result["return_mean"] - ends[0]) / (ends[1] - ends[0])
        print(describe(result))


if __name__ == "__main__":
    run_tool(play, Options, __doc__)
