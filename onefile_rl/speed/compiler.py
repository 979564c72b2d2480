"""Handing an update to PyTorch's compiler whole."""

import os
import platform
import re
import types
import zlib
from collections.abc import Callable
from pathlib import Path

import torch

from .graphs import Metrics


class Uncompilable(Exception):
    """The compiler refused the update before any of it ran."""


def processor() -> str:
    """Its maker and all of its instructions, and those of them that PyTorch is allowed."""
    path = Path("/proc/cpuinfo")
    first_core = path.read_text().partition("\n\n")[0] if path.exists() else ""
    facts = re.findall(r"(?m)^(?:vendor_id|flags|Features)\s*: (.*)", first_core)
    return " ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *facts])


def cache_by_processor() -> None:
    """The compiler builds for the processor at hand, but leaves that out of its cache's keys. A
    cluster's other nodes would crash on what they find there, or compute NaN."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folder = Path(cache_dir())
    own = f"processor-{zlib.crc32(processor().encode()):08x}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder if folder.name == own else folder / own)


def compile_whole(function: Callable[..., Metrics], device: str) -> Callable[..., Metrics]:
    """This leans on PyTorch's private names, so the caller must expect any error from it."""
    cache_by_processor()
    # The compiler keeps a few versions of each piece of code and then gives up. With its own copy
    # of the code, an update does not share that allowance with earlier runs in this process.
    code = function.__code__.replace()
    function = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    options: dict = {"compile_threads": 1, "deterministic": True}  # no kernel wins by timing
    if device == "cpu":
        options["fallback_random"] = True  # PyTorch's own random numbers are the quicker
    else:
        options["loop_ordering_after_fusion"] = False  # it fails on Polyak's step in torch 2.11
    if "ONEFILE_RL_TRACE" in os.environ:
        compiled = torch.compile(function, fullgraph=True, dynamic=False, backend="eager")
    else:
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    # Gradients are traced with the rest, and a change to a Python value is an error at once
    tracing = torch._dynamo.config.patch(trace_autograd_ops=True, side_effect_replay_policy="error")
    compiled = tracing(compiled)
    refusal = torch._dynamo.exc.TorchDynamoException

    def call(*variant: object) -> Metrics:
        try:
            return compiled(*variant)
        except refusal as error:
            raise Uncompilable(str(error)) from error

    return call
