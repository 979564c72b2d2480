"""Flags and presets, the run folder, checkpoints, logs and evaluation. See docs/api.md."""

from ..files import write
from ..generators import seed_everything
from ..limits import check_memory
from ..messages import UserError, say
from .evaluation import Figures, cpu_copy, evaluation_seeds, in_parallel, summarize
from .flags import (
    Count,
    Episodes,
    Flags,
    Fraction,
    Origin,
    Positive,
    Presets,
    Weight,
    apply_preset,
    fill,
)
from .identity import earlier_spaces
from .logs import spread
from .pretrained import place_switch, with_offline_figures
from .run import Run
from .start import main, set_up
from .state import load_checkpoint, load_pretrained
from .stored import blank_batch, load_settings, read_checkpoint

__all__ = [
    "Count",
    "Episodes",
    "Figures",
    "Flags",
    "Fraction",
    "Origin",
    "Positive",
    "Presets",
    "Run",
    "UserError",
    "Weight",
    "apply_preset",
    "blank_batch",
    "check_memory",
    "cpu_copy",
    "earlier_spaces",
    "evaluation_seeds",
    "fill",
    "in_parallel",
    "load_checkpoint",
    "load_pretrained",
    "load_settings",
    "main",
    "place_switch",
    "read_checkpoint",
    "say",
    "seed_everything",
    "set_up",
    "spread",
    "summarize",
    "with_offline_figures",
    "write",
]
