"""Tasks as users write them, each with one thing that Gymnasium allows or that goes wrong."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Clock(gym.Env):
    """Shows the step's number, and pays 1 for each of its four steps."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, observation_space=None, observe=None, action_space=None, reward=1.0):
        self.observation_space = self.observation_space if observation_space is None else observation_space
        self.action_space = action_space or self.action_space
        self.observe = observe or (lambda t: np.float32([t]))
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(self.t), {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype, action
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


VARIETIES = {
    "ArrayReward": dict(reward=np.array([1.0])),
    "TwoRewards": dict(reward=np.ones(2)),
    "Scalars": dict(observation_space=spaces.Box(0, 9, ()), observe=float, action_space=spaces.Box(-1, 1, ())),
    "Image": dict(observation_space=spaces.Box(0, 255, (2, 2), np.uint8), observe=lambda t: np.uint8([[t, 255]] * 2)),
    "Doubles": dict(action_space=spaces.Box(-0.1, 0.1, (2, 1), np.float64)),
    "Halves": dict(action_space=spaces.Box(-1, 1, (2,), np.float16)),
    "Discrete": dict(observation_space=spaces.Discrete(5, start=1), observe=lambda t: t + 1),
    "Nested": dict(
        observation_space=spaces.Dict(
            b=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]), a=Clock.observation_space
        ),
        observe=lambda t: {"a": [t], "b": (t % 2, [1])},
    ),
    "Sequence": dict(observation_space=spaces.Sequence(spaces.Discrete(2))),
    "WrongSize": dict(observe=lambda t: np.zeros(3)),
    "Wide": dict(observation_space=spaces.Box(0, 9, (100_000,)), observe=lambda t: np.zeros(100_000)),
}
for name, options in VARIETIES.items():
    gym.register(f"{name}-v0", Clock, kwargs=options)
for task in (Clock, SameMemory, OneInstance, OneWorld, OneConnection, OldInterface):
    gym.register(f"{task.__name__}-v0", task)
