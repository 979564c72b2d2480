"""The optimiser's step, and the fast path: compiling an update and replaying it as a CUDA graph."""

from .flat import FlatAdam, FlatRAdam, in_numpy
from .optimizers import LastLinear, adam, descend
from .updates import accelerate

__all__ = ["FlatAdam", "FlatRAdam", "LastLinear", "accelerate", "adam", "descend", "in_numpy"]
