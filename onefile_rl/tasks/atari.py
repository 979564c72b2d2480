"""Atari games, in the emulator that their data was recorded in.

A game is played whole with unclipped rewards, and seen as its last four frames, with zeros before
the first.
"""

from typing import Any

import ale_py
import gymnasium as gym

from .benchmarks.catalog import NOT_STICKY, atari_game

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
RANDOM_AND_HUMAN = {"Breakout": (1.7, 30.5), "Pong": (-20.7, 14.6), "Qbert": (163.9, 13455.0)}


def emulator_options(max_frames: int = 108_000, **options: Any) -> dict[str, Any]:
    options |= dict(obs_type="grayscale", max_num_frames_per_episode=max_frames)
    return options | dict(disable_env_checker=True)


def stickiness(name: str) -> float:
    """The chance that the emulator repeats the last action, and ignores the new one."""
    return 0.0 if name.endswith(NOT_STICKY) else 0.25


def make(name: str, **options: Any) -> gym.Env:
    """As for DQN Replay."""
    options = emulator_options(frameskip=1, repeat_action_probability=stickiness(name), **options)
    env = gym.make(f"ALE/{atari_game(name)}-v5", **options)
    return Game(gym.wrappers.AtariPreprocessing(env, noop_max=30, frame_skip=4))


def make_vector(name: str, copies: int, max_frames: int = 108_000) -> Any:
    """The same game in ALE's own vector environment, which steps its copies on all cores."""
    return ale_py.AtariVectorEnv(
        gym.spec(f"ALE/{atari_game(name)}-v5").kwargs["game"],
        copies,
        max_num_frames_per_episode=max_frames,
        repeat_action_probability=stickiness(name),
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
        reward_clipping=False,
        use_fire_reset=False,
    )


def as_recorded(source: Any, **options: Any) -> gym.Env:
    """The emulator as a Minari dataset saw it, with its own frame skip and sticky actions."""
    env = source.recover_environment(eval_env=True, **emulator_options(**options))
    noops = 30 // env.spec.kwargs.get("frameskip", 4)
    return Game(gym.wrappers.AtariPreprocessing(env, noop_max=noops, frame_skip=1))


class Game(gym.Wrapper):
    """Its score is 0 for random play and 100 for a human."""

    score_kind = "human"

    def __init__(self, env: Any) -> None:
        super().__init__(gym.wrappers.FrameStackObservation(env, 4, padding_type="zero"))
        self.metadata = env.metadata | {"render_fps": 15}
        self.ref_min_score, self.ref_max_score = RANDOM_AND_HUMAN.get(env.spec.name, (0, 0))
        self.ale = env.unwrapped.ale

    def step(self, action: int) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        lives = self.ale.lives()
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"lost_life": self.ale.lives() < lives}
