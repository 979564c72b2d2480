"""The benchmark that a task belongs to, over which a paper gives a mean."""

import re

from _report.runs import HUMAN, Run

OTHER = "Other tasks"
BY_FIRST_WORD = {
    "Locomotion": "halfcheetah|hopper|walker2d|ant|humanoid|swimmer",
    "Adroit": "pen|door|hammer|relocate|adroithand[a-z]+",
    "AntMaze": "antmaze",
    "Maze2d": "maze2d",
    "PointMaze": "pointmaze",
    "Kitchen": "kitchen",
    "Fetch": "fetch[a-z]+",
}


def ogbench_domain(env: str) -> str | None:
    """cube-double-play-singletask-task2-v0 is of cube-double-play."""
    return env.partition("-singletask")[0] if "-singletask" in env else None


def benchmark(run: Run) -> str:
    if run.kind == HUMAN:
        return "Atari"
    if domain := ogbench_domain(run.env):
        return domain
    task = run.env.split("/")[-2] if "/" in run.env else run.env  # a Minari id has the task before the dataset
    word = re.split("[-_]", task.lower())[0]
    return next((name for name, words in BY_FIRST_WORD.items() if re.fullmatch(words, word)), OTHER)
