"""A script's three parts, and its family."""

import dataclasses
import re
from typing import Any, NamedTuple

TASKS_DIVIDER = "# ==== Tasks and data"
RUN_FOLDER_DIVIDER = "# ==== Run folder"
FAMILIES = ("offline", "online", "atari", "goal_conditioned")  # each is also a folder of shipped scripts
# A script of the first release names no family, but has a flag that no other family has
TELLING_FLAGS = {"rollout_steps": "online", "goal_strategy": "goal_conditioned", "shards": "atari"}


class ShapeError(ValueError):
    """The file is not a head and two blocks."""


class Parts(NamedTuple):
    """Joined, they are the file. Each block starts with its divider line."""

    head: bytes
    tasks: bytes
    run_folder: bytes


def find_divider(lines: list[bytes], divider: str) -> int:
    found = [number for number, line in enumerate(lines) if line.startswith(divider.encode())]
    if not found:
        raise ShapeError(f"it has no line that starts `{divider}`")
    if len(found) > 1:
        raise ShapeError(f"lines {found[0] + 1} and {found[1] + 1} both start `{divider}`")
    return found[0]


def split(source: bytes) -> Parts:
    lines = source.splitlines(keepends=True)
    first = find_divider(lines, TASKS_DIVIDER)
    second = find_divider(lines, RUN_FOLDER_DIVIDER)
    if second < first:
        raise ShapeError(f"`{RUN_FOLDER_DIVIDER}` comes before `{TASKS_DIVIDER}`")
    return Parts(b"".join(lines[:first]), b"".join(lines[first:second]), b"".join(lines[second:]))


def named_family(parts: Parts) -> str:
    """The family that the first block names, read without running the script."""
    for line in parts.tasks.splitlines():
        match = re.match(rb"""FAMILY *= *["'](\w+)["']""", line)
        if match and match[1].decode() in FAMILIES:
            return match[1].decode()
    raise ShapeError(f"its first block does not set FAMILY to one of {', '.join(FAMILIES)}")


def family(script: Any) -> str:
    """The family of an imported script."""
    if hasattr(script, "FAMILY"):
        return script.FAMILY
    flags = {field.name for field in dataclasses.fields(script.Args)}
    for flag, name in TELLING_FLAGS.items():
        if flag in flags:
            return name
    return "offline"
