"""Tasks as users write them, each with one thing that Gymnasium allows or that goes wrong."""

import functools
import struct

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from onefile_rl import tasks


def roll_out(module, args, rollouts=1, agent=None):
    """An agent, its rollouts end to end, and the episodes that ended."""
    make = functools.partial(module.make_env, args.env)
    spaces = tasks.read_spaces(make)
    agent = agent or module.Agent(args, spaces)
    with tasks.Collector(make, spaces, args.seed, args.num_envs, args.subprocesses, True) as envs:
        parts = [module.play_rollout(agent, envs) for _ in range(rollouts)]
    logged = [
        (at, {x: row[x] for x in ("return", "length")})
        for at, row in envs.pop_finished(envs.progress.steps)
    ]
    return agent, module.Rollout(*map(torch.cat, zip(*parts, strict=True))), logged


class Clock(gym.Env):
    """Shows the step's number, and pays 1 for each of its four steps."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, observation_space=None, observe=None, action_space=None, reward=1.0):
        self.observation_space = (
            self.observation_space if observation_space is None else observation_space
        )
        self.action_space = action_space or self.action_space
        self.observe = observe or (lambda t: np.float32([t]))
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(self.t), {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype, (
            action
        )
        self.t += 1
        return self.observe(self.t), self.reward, np.array([self.t == 4]), False, {}


class SameMemory(Clock):
    """Writes every observation into one array, and scribbles on the action."""

    def __init__(self):
        super().__init__(observe=self.overwrite)
        self.array = np.zeros(1, np.float32)

    def overwrite(self, t):
        self.array[:] = t
        return self.array

    def step(self, action):
        result = super().step(action)
        action[:] = np.nan
        return result


class OneInstance(Clock):
    """Like a simulator that holds a port or a licence."""

    in_use = False

    def __init__(self):
        if OneInstance.in_use:
            raise RuntimeError("the simulator is already in use")
        super().__init__()
        OneInstance.in_use = True

    def close(self):
        OneInstance.in_use = False


class OneWorld(Clock):
    """Any number can be made, but all drive the same simulator."""

    clock = 0
    t = property(lambda _: OneWorld.clock, lambda _, t: setattr(OneWorld, "clock", t))


class OneConnection(Clock):
    """Closing any copy disconnects them all."""

    def __init__(self):
        super().__init__()
        OneConnection.connected = True

    def step(self, action):
        if not OneConnection.connected:
            raise RuntimeError("not connected to the physics server")
        return super().step(action)

    def close(self):
        OneConnection.connected = False


class OldInterface(Clock):
    def step(self, action):
        return super().step(action)[:4]


class Market(Clock):
    """Ignores its seed: it seeds a generator of its own, once."""

    def __init__(self, draw=None):
        super().__init__()
        self.draw = draw or np.random.default_rng(42).random

    def reset(self, *, seed=None, options=None):
        self.reward = self.draw()
        return super().reset()


class SmallSeed(Clock):
    def reset(self, *, seed=None, options=None):
        struct.pack("<i", seed or 0)
        return super().reset()


class Year(Clock):
    """Ends its own episodes, after many steps."""

    def step(self, action):
        self.t += 1
        return np.zeros(1), 1.0, False, self.t == 10_050, {}


class Lottery(Clock):
    """Reports success only when it is won."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()

    def step(self, action):
        won = self.np_random.random() < 0.3
        return np.zeros(1), float(won), True, False, {"is_success": True} if won else {}


class Thermostat(Clock):
    """Pays the action, as a share of its range."""

    def step(self, action):
        space = self.action_space
        self.reward = (float(action[0]) - space.low[0]) / (space.high[0] - space.low[0])
        return super().step(action)


RANGES = {"Far": (16, 30), "Vast": (-1e5, 1e5), "Narrow": (-1e-4, 1e-4), "Fine": (1e6, 1e6 + 1e-3)}
for name, (low, high) in RANGES.items():
    box = spaces.Box(low, high, (1,), np.float64 if name == "Fine" else np.float32)
    gym.register(f"{name}-v0", Thermostat, kwargs=dict(action_space=box))
gym.register("GlobalMarket-v0", lambda: Market(np.random.random))

VARIETIES = {
    "ArrayReward": dict(reward=np.array([1.0])),
    "TwoRewards": dict(reward=np.ones(2)),
    "Scalars": dict(
        observation_space=spaces.Box(0, 9, ()), observe=float, action_space=spaces.Box(-1, 1, ())
    ),
    "Image": dict(
        observation_space=spaces.Box(0, 255, (2, 2), np.uint8),
        observe=lambda t: np.uint8([[t, 255]] * 2),
    ),
    "Doubles": dict(action_space=spaces.Box(-0.1, 0.1, (2, 1), np.float64)),
    "Halves": dict(action_space=spaces.Box(-1, 1, (2,), np.float16)),
    "Whole": dict(action_space=spaces.Box(3, 9, (2,), np.int64)),
    "Discrete": dict(observation_space=spaces.Discrete(5, start=1), observe=lambda t: t + 1),
    "Nested": dict(
        observation_space=spaces.Dict(
            b=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]), a=Clock.observation_space
        ),
        observe=lambda t: {"a": [t], "b": (t % 2, [1])},
    ),
    "Sequence": dict(observation_space=spaces.Sequence(spaces.Discrete(2))),
    "WrongSize": dict(observe=lambda t: np.zeros(3)),
    "Wide": dict(
        observation_space=spaces.Box(0, 9, (100_000,)), observe=lambda t: np.zeros(100_000)
    ),
}
for name, options in VARIETIES.items():
    gym.register(f"{name}-v0", Clock, kwargs=options)
for task in (
    Clock,
    SameMemory,
    OneInstance,
    OneWorld,
    OneConnection,
    OldInterface,
    Market,
    SmallSeed,
    Year,
    Lottery,
):
    gym.register(f"{task.__name__}-v0", task)
