"""Gradient steps in a form that the compiler and a CUDA graph can take whole."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def in_float32(x: Tensor) -> contextlib.AbstractContextManager:
    """Suspends any autocast. Merely to enter one takes time, and keeps a trace out of the cache."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


class LastLinear(nn.Linear):
    """A last layer, which stays in float32: bfloat16 would round a Q of 500 to an even number."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def first_state(weight: Tensor) -> dict[str, Tensor]:
    """PyTorch would add this in Adam's first step, which the compiler cannot do."""
    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), device=weight.device), **moments}


def adam(parameters: Iterable[Tensor], lr: float | Tensor, **options: Any) -> torch.optim.Adam:
    """PyTorch's Adam. On the fast path, a rate that changes must be a tensor."""
    weights = list(parameters)
    optimizer = torch.optim.Adam(weights, lr, fused=True, capturable=weights[0].is_cuda, **options)
    if not options.get("amsgrad"):
        optimizer.state.update({weight: first_state(weight) for weight in weights})
    return optimizer


def descend(
    optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = math.inf
) -> Tensor:
    """One gradient step on the optimiser's own weights. Returns the gradient's norm, unclipped."""
    groups = optimizer.param_groups
    weights = [(p, group) for group in groups for p in group["params"] if p.requires_grad]
    with in_float32(loss):
        grads = torch.autograd.grad(loss, [p for p, _ in weights], allow_unused=True)
    norm = torch.stack([torch.linalg.vector_norm(x) for x in grads if x is not None]).norm()
    compiling = torch.compiler.is_compiling() and type(optimizer) is torch.optim.Adam
    for (weight, group), grad in zip(weights, grads, strict=True):
        if grad is not None and max_grad_norm < math.inf:
            grad = grad * (max_grad_norm / (norm + 1e-6)).clamp(max=1)
        if not compiling:
            weight.grad = None if grad is None else grad.contiguous()
        elif grad is not None:
            adam_step(weight, grad, optimizer.state[weight], group)
    if not compiling:
        optimizer.step()
    return norm


@torch.no_grad()
def adam_step(weight: Tensor, grad: Tensor, state: dict, group: dict) -> None:
    """PyTorch's Adam, written out so that the compiler can fuse it with the gradient."""
    assert not (group["amsgrad"] or group["maximize"])
    if group["decoupled_weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    elif group["weight_decay"]:
        grad = grad + group["weight_decay"] * weight
    weight.sub_(adam_change(grad, state, group))


def adam_change(grad: Tensor, state: dict, group: dict) -> Tensor:
    beta1, beta2 = group["betas"]
    step = state["step"].add_(1)
    mean = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2)
    # Stacked, or the compiler would work out both powers again for every weight
    rate, scale = torch.stack([group["lr"] / (1 - beta1**step), (1 - beta2**step).rsqrt()])
    return rate * mean / (scale * square.sqrt() + group["eps"])
