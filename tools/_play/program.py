"""A policy as one PyTorch module, from raw observations to the task's actions, and its tracing."""

import contextlib
import inspect
import io
import logging
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from _scripts.blocks import family

GOAL_INPUTS = ("observation", "desired_goal")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)` would tie the program to the type of the example that it was traced on."""
    return torch.ops.aten._to_copy(x, dtype=dtype)


def from_unit_range(action: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((high + low) / 2 + action * (high - low) / 2).clamp(low, high)


def squashed(sample: Tensor, low: Tensor, high: Tensor) -> Tensor:
    share = (1 + sample.tanh()) / 2
    return (low + share * (high - low)).clamp(low, high)


class Acting:
    """What a family's `load_policy` does around the agent, in PyTorch."""

    def __init__(self, script: Any, agent: Any, spaces: dict[str, Any]) -> None:
        self.family = family(script)
        self.agent = agent
        self.takes_inputs = hasattr(agent, "act_from")
        self.obs_names = GOAL_INPUTS if self.family == "goal_conditioned" else ("obs",)
        self.low = torch.tensor(spaces.get("action_low", 0.0), dtype=torch.float32)
        self.high = torch.tensor(spaces.get("action_high", 0.0), dtype=torch.float32)
        self.act: Callable[..., Any] = agent.act_from if self.takes_inputs else agent.act
        self.obs_dtype = {"atari": torch.uint8, "online": torch.float64}.get(self.family, torch.float32)
        if self.family == "online" and not self.takes_inputs:
            self.act = self.online_act()

    def online_act(self) -> Callable[[Tensor], Tensor]:
        """An online agent acts in NumPy, which cannot be traced, so this says the same in PyTorch.
        A copy that acts otherwise is found out when the two are compared."""
        agent = self.agent
        mean = torch.tensor(agent.obs_stats.mean)
        std = torch.tensor(np.sqrt(agent.obs_stats.var + 1e-8))
        clip = agent.obs_stats.clip
        probe = torch.full_like(self.low, 0.3)
        squashes = np.allclose(agent.to_task(probe.numpy()), squashed(probe, self.low, self.high))

        def act(obs: Tensor) -> Tensor:
            if agent.args.normalize_obs:
                obs = ((obs - mean) / std).clamp(-clip, clip)
            sample = agent.actor(cast(obs, torch.float32)).reshape(-1, *self.low.shape)
            return squashed(sample, self.low, self.high) if squashes else sample.clamp(self.low, self.high)

        return act

    def observations(self, obs: Any) -> list[Tensor]:
        """A batch as `load_policy` takes it, as the program's first inputs."""
        if self.family == "goal_conditioned":
            return [torch.tensor(np.array([row[key] for row in obs])) for key in GOAL_INPUTS]
        return [torch.tensor(np.asarray(obs))]

    def example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """The further inputs, in the order in which `act_from` takes them."""
        if not hasattr(self.agent, "example_inputs"):
            return {}
        examples = self.agent.example_inputs(batch_size)
        names = list(inspect.signature(self.act).parameters)[len(self.obs_names) :]
        if set(names) == set(examples):
            return {name: examples[name] for name in names}
        return examples

    def __call__(self, *inputs: Tensor) -> Any:
        count = len(self.obs_names)
        observations = [cast(x, self.obs_dtype) for x in inputs[:count]]
        if self.family != "atari":
            observations = [x.reshape(x.shape[0], -1) for x in observations]
        result = self.act(*observations, *inputs[count:])
        if isinstance(result, tuple):  # what follows the action, such as a hidden state, is left as it is
            return self.to_task(result[0]), *result[1:]
        return self.to_task(result)

    def to_task(self, action: Tensor) -> Tensor:
        if self.family in ("atari", "online"):  # their agents act in the task's own units
            return action
        is_chunk = self.takes_inputs and action.ndim == 3 and action.shape[2] == self.low.numel()
        rows = action.shape[:2] if is_chunk else action.shape[:1]
        return from_unit_range(action.reshape(*rows, *self.low.shape), self.low, self.high)


def as_module(acting: Acting, names: list[str]) -> nn.Module:
    """The agent is no submodule, so that the program holds only the tensors that acting reads."""

    def forward(*inputs: Tensor) -> Any:
        return acting(*inputs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = nn.Module()
    module.forward = forward
    return module


def symbolic_len(value: Any) -> Any:
    """Python's `len` gives a plain number, which would fix the size of the batch."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


def trace(script: Any, acting: Acting, observations: list[Tensor]) -> torch.export.ExportedProgram:
    """The program for a batch of any size. PyTorch takes a size of 1 as fixed, so the example has 2."""
    examples = {name: x[:2].clone() for name, x in zip(acting.obs_names, observations, strict=True)}
    examples |= {name: x.clone() for name, x in acting.example_inputs(2).items()}
    batch = torch.export.Dim("batch", min=1)
    shapes = [{0: batch} for _ in observations]
    for name, larger in acting.example_inputs(3).items():  # a recurrent state has its batch second
        shapes.append({axis: batch for axis, size in enumerate(larger.shape) if size != examples[name].shape[axis]})
    with (
        mock.patch.object(script, "len", symbolic_len, create=True),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),  # it reads values
        contextlib.redirect_stderr(io.StringIO()),  # where a failure prints the graph so far
        mock.patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True),
    ):
        module = as_module(acting, list(examples))
        program = torch.export.export(module, tuple(examples.values()), dynamic_shapes=shapes, strict=False)
    for name, weight in program.constants.items():
        program.constants[name] = weight.detach().clone()  # a view would bring all that it is a view of
    return program
