"""Environments and their scores, the record of a task, the collector and the policy.

docs/api.md describes these names, and docs/data.md what a task may offer beyond Gymnasium's
interface. A simulator is imported only when one of its tasks is made.
"""

from .batches import open_copies
from .benchmarks.catalog import NAMES, is_benchmark, preset_names
from .collect import Collector, episode_seed
from .environments import is_published, make, make_env, normalized_score
from .policy import Policy
from .spec import Spaces, action_bounds, read_spaces

__all__ = [
    "NAMES",
    "Collector",
    "Policy",
    "Spaces",
    "action_bounds",
    "episode_seed",
    "is_benchmark",
    "is_published",
    "make",
    "make_env",
    "normalized_score",
    "open_copies",
    "preset_names",
    "read_spaces",
]
