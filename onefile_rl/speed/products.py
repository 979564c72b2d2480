"""Which library multiplies an update's matrices. The processor decides, and never a timing."""

import contextlib
import functools
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

WIDE = 128  # units in a layer, below which oneDNN's 10 µs for each call outweigh its speed


def processor() -> str:
    """Its maker and all of its instructions, and those of them that PyTorch is allowed."""
    path = Path("/proc/cpuinfo")
    first_core = path.read_text().partition("\n\n")[0] if path.exists() else ""
    facts = re.findall(r"(?m)^(?:vendor_id|flags|Features)\s*: (.*)", first_core)
    return " ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *facts])


@contextlib.contextmanager
def onednn_products() -> Iterator[None]:
    """PyTorch hands float32 products to oneDNN only along with leave to round them to bfloat16.
    oneDNN uses that leave only on Intel's AMX, and elsewhere computes in full float32."""
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = setting.fp32_precision
    setting.fp32_precision = "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


@functools.cache
def onednn_leads() -> bool:
    """MKL, PyTorch's default, leaves AMD's AVX-512 unused, and so reaches half of its speed."""
    facts = set(processor().split())
    if not {"AuthenticAMD", "AVX512", "avx512_bf16"} <= facts or "amx_bf16" in facts:
        return False
    fine = torch.full((256, 256), 1 + 2**-23, device="cpu")  # which any rounding would make 1
    with contextlib.suppress(AttributeError, RuntimeError), onednn_products():
        return torch.equal(fine @ torch.eye(256, device="cpu"), fine)
    return False


@contextlib.contextmanager
def quickest_products() -> Iterator[None]:
    """For wide layers on a CPU."""
    with onednn_products() if onednn_leads() else contextlib.nullcontext():
        yield


def suits_onednn(agent: nn.Module) -> bool:
    matrices = [weight for weight in agent.parameters() if weight.ndim > 1 and weight.is_cpu]
    return any(min(weight.shape[-2:]) >= WIDE for weight in matrices) and onednn_leads()
