"""Loading the numbers in reference/ into an agent, and comparing its updates with them."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

TOLERANCE = dict(atol=2e-5, rtol=2e-5)
ROLES = {f"q{k}{target}": f"critic{target}.q{k}" for k in (1, 2) for target in ("", "_target")}


def reference(name):
    with np.load(Path(__file__).parent / "reference" / f"{name}.npz") as file:
        return {key: torch.from_numpy(file[key]) for key in file}


def section(arrays, prefix):
    return {
        key.removeprefix(f"{prefix}/"): value
        for key, value in arrays.items()
        if key.startswith(f"{prefix}/")
    }


def parameter(agent, key):
    """The agent's tensor for a name such as q1_target/0/weight."""
    if key == "log_std":
        return next(value for name, value in agent.named_parameters() if name.endswith("log_std"))
    role, layer, kind = key.split("/")
    network = getattr(agent, "learner", agent).get_submodule(ROLES.get(role, role))
    layer_type = nn.LayerNorm if layer.startswith("norm") else nn.Linear
    layers = [module for module in network.modules() if isinstance(module, layer_type)]
    return getattr(layers[int(layer.removeprefix("norm"))], kind)


def build(module, arrays, settings, *inputs):
    """An agent with the reference's width and initial weights."""
    settings = settings | dict(hidden_dim=16, second_dim=16)
    agent = module.Agent(
        module.Args(**{k: v for k, v in settings.items() if hasattr(module.Args, k)}), *inputs
    )
    initial = section(arrays, "initial")
    assert len(initial) == len(list(agent.parameters()))
    for key, value in initial.items():
        assert parameter(agent, key).shape == value.shape
        parameter(agent, key).data.copy_(value)
    return agent


def compare(agent, arrays, update):
    """Run `update(k, rows)` on each batch, and compare its metrics and the final weights."""
    for k, rows in enumerate(arrays["batches"]):
        metrics = update(k, rows)
        for key, expected in section(arrays, "expected").items():
            if expected[k].isnan():
                assert key not in metrics
            else:
                np.testing.assert_allclose(
                    metrics[key].item(), expected[k], err_msg=f"{key}[{k}]", **TOLERANCE
                )
    assert section(arrays, "final")
    for key, expected in section(arrays, "final").items():
        np.testing.assert_allclose(
            parameter(agent, key).detach(), expected, err_msg=key, **TOLERANCE
        )
