"""A task's dataset, as a script learns from it.

This is where the two meet: `readers` turns files into arrays, `tasks` makes the task, and the data
is checked against it here. `data.atari` does the same for frames.
"""

from .loading import Dataset, Share, Units, load

__all__ = ["Dataset", "Share", "Units", "load"]
