"""Handing an update to PyTorch's compiler whole."""

import math
import os
import types
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .graphs import Step
from .products import processor

OPTIONS = {"compile_threads": 1, "deterministic": True}  # no kernel wins by timing
GPU_OPTIONS = {"loop_ordering_after_fusion": False}  # it fails on Polyak's step in torch 2.11
CPU_OPTIONS = {
    "fallback_random": True,  # PyTorch's own random numbers are the quicker
    "pattern_matcher": False,  # it would put each bias back into its product
    "cpp_wrapper": True,  # no Python between one kernel and the next
}


def thin_product(a: Tensor, b: Tensor) -> Tensor:
    """A critic's last layer and its gradients, as loops that join with their neighbours."""
    if 1 not in (*a.shape[-2:], b.shape[-1]):
        return NotImplemented
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def bias_apart(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias joins the activation's loop. A library would first copy it into every row."""
    return a @ b + bias if alpha == beta == 1 else NotImplemented


def quick_tanh(x: Tensor) -> Tensor:
    """To within 2e-7. The library's tanh is several times slower, and is part of each GELU."""
    return 2 / (1 + torch.exp2(-2 / math.log(2) * x)) - 1


aten = torch.ops.aten
REWRITES = {  # for the compiler, on a CPU
    aten.tanh.default: quick_tanh,
    aten.mm.default: thin_product,
    aten.bmm.default: thin_product,
    aten.addmm.default: bias_apart,
    aten.baddbmm.default: bias_apart,
}


def cache_by_processor() -> None:
    """The compiler's cache is keyed neither by the processor that it builds for nor by our
    rewrites. A cluster's other nodes would crash on what they find there, or compute NaN."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folder = Path(cache_dir())
    key = processor().encode() + Path(__file__).read_bytes()
    own = f"processor-{zlib.crc32(key):08x}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder if folder.name == own else folder / own)


def compile_for_cpu(graph: torch.fx.GraphModule, inputs: list) -> Any:
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import decompositions

    # Passed as an argument, the rewrites would keep every update out of the cache
    with mock.patch.dict(decompositions, REWRITES):
        return compile_fx(graph, inputs, config_patches=OPTIONS | CPU_OPTIONS)


def compile_whole(function: Step, device: str) -> Step:
    """This leans on PyTorch's private names, so the caller must expect any error from it."""
    cache_by_processor()
    # The compiler keeps a few versions of each piece of code and then gives up. With its own copy
    # of the code, an update does not share that allowance with earlier runs in this process.
    code = function.__code__.replace()
    function = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    how: dict = {"options": OPTIONS | GPU_OPTIONS}
    if "ONEFILE_RL_TRACE" in os.environ:
        how = {"backend": "eager"}
    elif device == "cpu":
        how = {"backend": compile_for_cpu}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, **how)
    # Gradients are traced with the rest, and a change to a Python value is an error at once
    tracing = {"trace_autograd_ops": True, "side_effect_replay_policy": "error"}
    return torch._dynamo.config.patch(tracing | {"record_runtime_overhead": False})(compiled)
