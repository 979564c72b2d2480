"""A made-up plant, and a table of logs from it, to try docs/logs.md on.

    python samples/plant.py plant.csv

A heated tank is run in batches of 100 minutes. A valve lets in cold feed, and product leaves faster
when the tank is fuller. Profit is highest at a level of 2 m and 70 °C, less the cost of heating.
The operators are cautious and a little erratic, and keep the tank too cool.
"""

import argparse
import csv
import datetime
from typing import Any

import gymnasium as gym
import numpy as np

COLUMNS = ("level", "temperature", "pressure", "feed_temperature")
MINUTES = 100  # in a batch


class Plant(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (len(COLUMNS),), np.float64)
    action_space = gym.spaces.Box(np.float32([0, 0]), np.float32([100, 50]))  # %, and kW

    def observe(self) -> np.ndarray:
        pressure = 101_325 + 9810 * self.level + self.np_random.normal(0, 200)  # in pascals
        return np.array([self.level, self.temperature, pressure, self.feed])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.level, self.temperature, self.feed = self.np_random.uniform((1, 50, 15), (3, 75, 25))
        self.minute = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        valve, heater = np.clip(action, self.action_space.low, self.action_space.high).tolist()
        off_target = 2 * (self.level - 2) ** 2 + ((self.temperature - 70) / 8) ** 2
        profit = 5 - off_target - 0.02 * heater
        cooling = (0.02 + 0.0008 * valve) * (self.temperature - self.feed)
        noise = self.np_random.normal(0, (0.02, 0.3, 0.1))
        self.level += 0.004 * valve - 0.1 * self.level + noise[0]
        self.temperature += 0.1 * heater - cooling + noise[1]
        self.feed += 0.02 * (20 - self.feed) + noise[2]
        self.minute += 1
        return self.observe(), float(profit), False, self.minute == MINUTES, {}


def operator(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    level, temperature = obs[:2]
    intended = np.array([45 + 10 * (2 - level), 22 + 0.5 * (60 - temperature)])
    return (intended + rng.normal(0, (15, 8))).clip(0, (100, 50)).round(1)


def write_logs(path: str, batches: int) -> None:
    plant, rng = Plant(), np.random.default_rng(0)
    with open(path, "x", newline="") as file:
        table = csv.writer(file)
        table.writerow(["batch", "time", *COLUMNS, "valve", "heater", "profit"])
        for batch in range(batches):
            obs, _ = plant.reset(seed=batch)
            for minute in range(MINUTES):
                time = datetime.datetime(2025, 1, 1) + datetime.timedelta(hours=3 * batch)
                time += datetime.timedelta(minutes=minute)
                action = operator(obs, rng)
                next_obs, profit, *_ = plant.step(action)
                table.writerow([batch + 1, time, *obs.round(3), *action, round(profit, 3)])
                obs = next_obs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="the CSV file to write")
    parser.add_argument("--batches", type=int, default=100)
    options = parser.parse_args()
    try:
        write_logs(options.out, options.batches)
    except OSError as error:
        parser.exit(1, f"error: {error}\n")
