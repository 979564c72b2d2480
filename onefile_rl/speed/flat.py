"""For networks so small that the cost is per tensor and per call, and not per number."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from .optimizers import LastLinear, adam_change, first_state, in_float32


class FlatAdam(torch.optim.Adam):
    """Adam on one flat tensor, of which the weights become views, so a weight can belong to only
    one. A rate that changes must be a tensor."""

    def __init__(self, parameters: Iterable[Tensor], lr: float | Tensor, eps: float = 1e-8) -> None:
        self.weights = [weight for weight in parameters if weight.requires_grad]
        self.flat = nn.utils.parameters_to_vector(self.weights).detach()
        nn.utils.vector_to_parameters(self.flat, self.weights)
        super().__init__([self.flat], lr, eps=eps, fused=True, capturable=self.flat.is_cuda)
        self.state[self.flat] = first_state(self.flat)

    def descend(self, loss: Tensor, max_grad_norm: float = math.inf) -> Tensor:
        """One step down the gradient, whose norm is clipped. Returns the norm before that."""
        with in_float32(loss):
            grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        grad = torch.cat([each.flatten() for each in grads])
        norm = grad.norm()
        self.follow(grad * (max_grad_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.weights:
            weight.grad = None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """After `backward()`, as with any optimiser."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.weights]
        self.follow(torch.cat([each.flatten() for each in grads]))

    @torch.no_grad()
    def follow(self, grad: Tensor) -> None:
        if not torch.compiler.is_compiling():
            self.flat.grad = grad
            torch.optim.Adam.step(self)
            return
        self.subtract(adam_change(grad, self.state[self.flat], self.param_groups[0]))

    def subtract(self, change: Tensor) -> None:
        assert not (self.param_groups[0]["weight_decay"] or self.param_groups[0]["maximize"])
        if not torch.compiler.is_compiling():
            self.flat.sub_(change)
            return
        parts = change.split([weight.numel() for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):  # it knows of no view
            weight.sub_(part.view_as(weight))


class FlatRAdam(FlatAdam):
    """Rectified Adam (Liu et al., arXiv 1908.03265), as PyTorch has it. It shrinks the early steps,
    whose second moment rests on few gradients, and makes the first five with momentum alone."""

    @torch.no_grad()
    def follow(self, grad: Tensor) -> None:
        group, state = self.param_groups[0], self.state[self.flat]
        beta1, beta2 = group["betas"]
        step = state["step"].add_(1).double()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2)
        limit = 2 / (1 - beta2) - 1
        decayed = beta2**step
        rho = limit - 2 * step * decayed / (1 - decayed)
        ratio = (rho - 4) * (rho - 2) / rho * (limit / (limit - 4) / (limit - 2))
        adaptive = (ratio * (1 - decayed)).sqrt() / (square.sqrt() + group["eps"])
        self.subtract(group["lr"] / (1 - beta1**step) * mean * adaptive.where(rho > 5, 1))


def layer_in_numpy(layer: nn.Module) -> Callable[[np.ndarray], np.ndarray] | None:
    # A bias is kept as a row, since NumPy adds equal shapes in half the time that it broadcasts
    weights = [
        np.atleast_2d(x.numpy(force=True).T) for x in layer._parameters.values() if x is not None
    ]

    def linear(x: np.ndarray) -> np.ndarray:
        x = x.dot(weights[0])
        if len(weights) == 2:
            x += weights[1]
        return x

    def layer_norm(x: np.ndarray) -> np.ndarray:
        x = x - x.sum(-1, keepdims=True) / x.shape[-1]
        variance = (x * x).sum(-1, keepdims=True) / x.shape[-1]
        return x / np.sqrt(variance + layer.eps) * weights[0] + weights[1]

    if type(layer) is nn.LayerNorm and len(weights) == 2 and len(layer.normalized_shape) == 1:
        return layer_norm
    plain = {nn.Linear: linear, LastLinear: linear, nn.Tanh: np.tanh, nn.ReLU: relu}
    return plain.get(type(layer))  # type: ignore[return-value]


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def in_numpy(net: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """The network, for acting until its next update. On a few rows NumPy is several times quicker
    than PyTorch, which runs any network that is not linear layers, LayerNorm, tanh and ReLU."""
    layers: list = list(map(layer_in_numpy, net)) if type(net) is nn.Sequential else [None]
    if None in layers:
        device = next(net.parameters()).device
        return torch.no_grad()(lambda x: net(torch.from_numpy(x).to(device)).numpy(force=True))

    def forward(x: np.ndarray) -> np.ndarray:
        for layer in layers:
            x = layer(x)
        return x

    return forward
