"""FQL and QC-FQL: the authors' numbers, and what those do not reach."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import script
from test_reference import ROLES, TOLERANCE, reference, section

FQL = "offline/fql.py"


def parameter(agent, key):
    """The agent's tensor for a name such as q1_target/norm0/weight."""
    role, layer, kind = key.split("/")
    wanted = nn.LayerNorm if layer.startswith("norm") else nn.Linear
    layers = [each for each in agent.get_submodule(ROLES.get(role, role)).modules() if isinstance(each, wanted)]
    return getattr(layers[int(layer.removeprefix("norm"))], kind)


@pytest.mark.parametrize(
    ("name", "numbers", "settings"),
    [
        (FQL, "fql", dict(alpha=10.0)),
        (FQL, "fql_min", dict(alpha=1.0, min_target=True, normalize_q=True)),
    ],
)
def test_update_matches_the_authors(name, numbers, settings, monkeypatch):
    module, arrays = script(name), reference(numbers)
    data = module.Batch(**section(arrays, "data"), next_action=arrays["data/action"])
    width = len(arrays["initial/actor/0/bias"])
    agent = module.Agent(module.Args(hidden_dim=width, actor_lr=3e-3, critic_lr=3e-3, polyak=0.1, **settings), data)
    initial, final = section(arrays, "initial"), section(arrays, "final")
    assert len(initial) == len(final) == len(list(agent.parameters()))
    for key, value in initial.items():
        assert parameter(agent, key).shape == value.shape
        parameter(agent, key).data.copy_(value)

    normal, uniform = [], []
    monkeypatch.setattr(torch, "randn_like", lambda like: normal.pop(0).view_as(like))
    monkeypatch.setattr(torch, "rand_like", lambda like: uniform.pop(0).view_as(like))
    for k, rows in enumerate(arrays["batches"]):
        normal += [arrays[f"noise/{draw}"][k] for draw in ("next", "x0", "z")]
        uniform += [arrays["noise/t"][k]]
        if "chunk_length" in settings:
            rows = rows[:, None] + torch.arange(settings["chunk_length"])
        metrics = agent.update(module.Batch(*(column[rows] for column in data)))
        assert not normal and not uniform
        for key, expected in section(arrays, "expected").items():
            np.testing.assert_allclose(metrics[key].item(), expected[k], err_msg=f"{key}[{k}]", **TOLERANCE)
    for key, expected in final.items():
        np.testing.assert_allclose(parameter(agent, key).detach(), expected, err_msg=key, **TOLERANCE)
    action = agent.act_from(arrays["eval/obs"], arrays["eval/z"])
    np.testing.assert_allclose(action.detach().flatten(1), arrays["eval/action"], **TOLERANCE)
