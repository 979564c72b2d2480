"""The tasks' names, and what a name tells."""

import functools
import importlib
import os
import re
import tomllib
from pathlib import Path

import gymnasium as gym

from ...hashing import digest, package_hash
from ...readers.checksums import D4RL_FILES

FACTS = tomllib.loads(Path(__file__).with_name("facts.toml").read_text())
MODULES = {  # behind the tasks of each maker
    "d4rl": ["d4rl", "mazes", "kitchen", "physics"],
    "ogbench": ["ogbench", "physics"],
    "minari": ["minari", "physics", "../atari"],
    "atari": ["../atari"],
    "dmc": ["dmc"],
}
NOT_STICKY = "NoFrameskip-v4"  # the end of an Atari game's name, as CleanRL plays it
ADROIT = ("pen", "door", "hammer", "relocate")
LOCOMOTION = ("hopper", "walker2d", "halfcheetah")
OGBENCH_SETS = [f"{world}-{kind}" for world, kinds in FACTS["ogbench"].items() for kind in kinds]
OGBENCH_TASKS = ("", "-task1", "-task2", "-task3", "-task4", "-task5")  # "" is a set's default one
OGBENCH_NAMES = [f"{name}-singletask{task}-v0" for name in OGBENCH_SETS for task in OGBENCH_TASKS]
GOAL_NAMES = [f"{name}-v0" for name in OGBENCH_SETS]
NAMES = [*D4RL_FILES, *FACTS["minari"], *OGBENCH_NAMES, *GOAL_NAMES]


def is_minari(name: str) -> bool:
    store = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    return ":" not in name and name not in gym.registry and ("/" in name or (store / name).is_dir())


def maker(name: str) -> str | None:
    """The module of this package that makes the task. None leaves it to Gymnasium."""
    if name in (*D4RL_FILES, *ADROIT, *LOCOMOTION):
        return "d4rl"
    if name in OGBENCH_NAMES or name in GOAL_NAMES:
        return "ogbench"
    if ":" in name or (name in gym.registry and not re.search(f"^ALE/|{NOT_STICKY}$", name)):
        return None
    if control_task(name):
        return "dmc"
    return "atari" if atari_game(name) else "minari" if is_minari(name) else None


def control_task(name: str) -> tuple[str, str] | None:
    """DeepMind Control's domain and task, from cheetah-run or dm_control/cheetah-run-v0."""
    found = re.fullmatch(r"(dm_control/)?(\w+)-(\w+)(?(1)(?:-v0)?)", name)
    if not found or found[2] not in FACTS["control_domains"]:
        return None
    is_d4rl = found[2] == "hopper" and found[3] not in ("hop", "stand")  # with a slip in its name
    return None if is_d4rl else (found[2], found[3])


@functools.cache
def atari_games() -> dict[str, str]:
    """Each game's name in the emulator, by that name in lower case."""
    importlib.import_module("ale_py")  # which registers them
    return {x.name.lower(): x.name for x in gym.registry.values() if x.namespace == "ALE"}


def atari_game(name: str) -> str | None:
    """From breakout, breakout-mixed-v0, ALE/Breakout-v5 or BreakoutNoFrameskip-v4."""
    game = re.sub(f"^ALE/|-(mixed|medium|expert)-v[0-4]$|-v5$|{NOT_STICKY}$|[-_]", "", name)
    return atari_games().get(game.lower())


def is_benchmark(name: str) -> bool:
    """D4RL, Minari's D4RL sets, OGBench, Atari and DeepMind Control, which run as published."""
    return name.startswith("D4RL/") or maker(name) not in (None, "minari")


def fingerprint(name: str) -> str:
    """A hash of the code and the tables that make this benchmark's task, and no other's."""
    modules = MODULES.get(maker(name) or "", [])
    texts = [package_hash(Path(__file__).parent / f"{module}.py") for module in modules]
    tables = [FACTS["d4rl"], FACTS["maps"]] if "d4rl" in modules else []
    return digest([*texts, ascii(tables)]) if modules else ""


def short_name(name: str) -> str:
    """pen-human for both pen-human-v1 and D4RL/pen/human-v2, and pen for AdroitHandPen-v1.
    OGBench's names get `ogbench-` in front, since its antmaze is not D4RL's."""
    short = re.sub(r"^(d4rl/|mujoco/|adroithand)|-v\d+$", "", name.lower()).replace("/", "-")
    return f"ogbench-{short}" if "-singletask" in short else short


def preset_names(name: str) -> list[str]:
    """The most specific first: hopper-medium-replay, hopper-medium, hopper, locomotion."""
    if control_task(name):  # whose hopper is not D4RL's
        return []
    if name in GOAL_NAMES:  # antmaze-giant-stitch, antmaze-giant, antmaze-stitch, antmaze
        *world, kind, _ = name.split("-")
        return ["-".join(part) for part in ([*world, kind], world, [world[0], kind], world[:1])]
    words = short_name(name).split("-")
    names = ["-".join(words[:count]) for count in range(len(words), 0, -1)]
    if words[0] in (*ADROIT, *LOCOMOTION, "ant"):
        names.append("adroit" if words[0] in ADROIT else "locomotion")
    return names
