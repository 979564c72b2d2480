"""Tiny tasks for tests. A script reaches one as --env toy_tasks:Name-v0."""

import gymnasium as gym
import numpy as np


class Steer(gym.Env):
    """The best action equals the observation, which drifts by itself. Any Box will do."""

    def __init__(self, low=-1.0, high=1.0, shape=(2,)):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape)
        self.action_space = gym.spaces.Box(
            np.float32(low), np.float32(high), shape if np.isscalar(low) else None
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.5, 0.5, self.observation_space.shape).astype(
            np.float32
        )
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(np.float32(action)), action
        reward = -float(np.square(action - self.state).mean())
        self.state = (0.9 * self.state + self.np_random.normal(0, 0.1, self.state.shape)).astype(
            np.float32
        )
        return self.state, reward, False, False, {}


gym.register("Steer-v0", Steer, max_episode_steps=10)
gym.register("Endless-v0", Steer)
gym.register("Lopsided-v0", Steer, max_episode_steps=10, kwargs=dict(low=[0, -30], high=[400, -10]))
gym.register(
    "Unbounded-v0",
    Steer,
    max_episode_steps=10,
    kwargs=dict(low=[-np.inf, 0], high=[np.inf, np.inf]),
)
gym.register("Fixed-v0", Steer, max_episode_steps=10, kwargs=dict(low=[-1, 3], high=[1, 3]))
gym.register("Matrix-v0", Steer, max_episode_steps=10, kwargs=dict(shape=(2, 3)))


class Count(gym.Env):
    """Shows (episode, step), and pays the step's number. Episodes terminate, or end at 5 steps."""

    observation_space, action_space = (
        gym.spaces.Box(0, np.inf, (2,)),
        gym.spaces.Box(-0.1, 0.1, (1,)),
    )

    def __init__(self, broken=None):
        self.broken = broken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.np_random.integers(10**6), 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        assert self.action_space.contains(np.float32(action)), action
        self.t += 1
        obs, reward = np.float32([self.episode, self.t]), float(self.t)
        if self.t == 5:
            obs, reward = (
                obs * (np.nan if self.broken == "obs" else 1),
                np.nan if self.broken == "reward" else reward,
            )
        return obs, reward, self.t == 1 + self.episode % 7, False, {}


gym.register("Count-v0", Count, max_episode_steps=5)
gym.register("NanObs-v0", Count, max_episode_steps=5, kwargs=dict(broken="obs"))
gym.register("NanReward-v0", Count, max_episode_steps=5, kwargs=dict(broken="reward"))


class Point(gym.Env):
    """A goal task: move a point to within 0.3 of the goal, which ends it. Actions are in [0, 2]."""

    action_space = gym.spaces.Box(0, 2, (2,))
    observation_space = gym.spaces.Dict(
        {
            key: gym.spaces.Box(-9, 9, (2,), np.float64)
            for key in ("observation", "achieved_goal", "desired_goal")
        }
    )

    def observe(self):
        return dict(observation=self.position, achieved_goal=self.position, desired_goal=self.goal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return self.observe(), {}

    def step(self, action):
        self.position = self.position + 0.2 * (action - 1)
        done = self.compute_terminated(self.position, self.goal, {})
        return self.observe(), done - 1.0, done, False, {"is_success": done}

    def compute_reward(self, achieved, goal, info):
        return (np.linalg.norm(achieved - goal, axis=-1) < 0.3) - 1.0

    def compute_terminated(self, achieved, goal, info):
        return bool(np.linalg.norm(achieved - goal) < 0.3)


gym.register("Point-v0", Point, max_episode_steps=20)


class Pick(Steer):
    """Steering by one of four corners."""

    def __init__(self):
        super().__init__()
        self.action_space = gym.spaces.Discrete(4)

    def step(self, action):
        assert self.action_space.contains(action), action
        corner = np.float32([action % 2 - 0.5, action // 2 - 0.5])
        reward = -float(np.square(corner - self.state).mean())
        self.state = np.float32(0.9 * self.state + self.np_random.normal(0, 0.1, 2))
        return self.state, reward, False, False, {}


class Doors(gym.Env):
    """Doors 5, 6 and 7 pay their number, but one is locked, which the observation does not show."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(3, start=5)

    def look(self):
        self.mask = np.int8(np.arange(3) != self.np_random.integers(3))
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action) and self.mask[action - 5], action
        obs, info = self.look()
        return obs, float(action), False, False, info


gym.register("Pick-v0", Pick, max_episode_steps=10)
gym.register("Doors-v0", Doors, max_episode_steps=10)
