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
        group, state = self.param_groups[0], self.state[self.flat]
        assert not (group["weight_decay"] or group["maximize"])
        parts = adam_change(grad, state, group).split([weight.numel() for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):
            weight.sub_(part.view_as(weight))


def in_numpy(net: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """The network, for acting until its next update. On a few rows NumPy is several times quicker
    than PyTorch, which runs any network that is not linear layers and tanh."""
    plain = {nn.Linear, LastLinear, nn.Tanh}
    if type(net) is not nn.Sequential or any(type(layer) not in plain for layer in net):
        device = next(net.parameters()).device
        return torch.no_grad()(lambda x: net(torch.from_numpy(x).to(device)).numpy(force=True))
    # A bias is kept as a row, since NumPy adds equal shapes in half the time that it broadcasts
    layers = [[np.atleast_2d(x.numpy(force=True).T) for x in layer.parameters()] for layer in net]

    def forward(x: np.ndarray) -> np.ndarray:
        for weights in layers:  # a matrix and any bias, or nothing for a tanh
            x = x.dot(weights[0]) if weights else np.tanh(x)
            if len(weights) == 2:
                x += weights[1]
        return x

    return forward
