"""The product that skips zeros gives what PyTorch's own gives."""

import copy
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from helpers import script
from onefile_rl import speed
from onefile_rl.speed import sparse

pytestmark = pytest.mark.skipif(
    not (shutil.which("g++") and sparse.options()), reason="needs a C++ compiler and AVX2"
)
SIZES = st.sampled_from([1, 7, 8, 16, 23, 32, 64, 65, 130, 300])
LAYOUTS = st.sampled_from(["rows", "columns", "gaps", "repeated"])


def matrix(rows, columns, layout):
    return {
        "rows": torch.randn(rows, columns),
        "columns": torch.randn(columns, rows).T,
        "gaps": torch.randn(2 * rows, 3 * columns)[::2, ::3],
        "repeated": torch.randn(1, columns).expand(rows, -1),
    }[layout]


@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.booleans(), st.sampled_from(["", "relu", "gate"]))
def test_any_sizes_and_layouts(rows, depth, columns, a_layout, b_layout, biased, after):
    torch.manual_seed(0)
    a, b = matrix(rows, depth, a_layout), matrix(depth, columns, b_layout)
    a = a if a_layout == "repeated" else a.relu_()
    bias = torch.randn(columns) if biased else None
    gate = torch.randn(rows, columns).relu() if after == "gate" else None
    expected = a.double() @ b.double() + (bias if biased else 0)
    expected = expected.relu() if after == "relu" else expected
    expected = expected * (gate > 0) if after == "gate" else expected
    found = torch.empty(rows, columns)
    extras = [each for each in (bias, gate) if each is not None]
    sparse.product(a, b, *extras, biased=biased, relu=after == "relu", out=found)
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=1e-5)


def test_a_nan_is_not_taken_for_a_zero():
    a = torch.zeros(16, 16)
    a[3, 5] = torch.nan
    found = torch.empty(16, 64)
    sparse.product(a, torch.ones(16, 64), biased=False, relu=True, out=found)
    assert found.isnan().all(1).tolist() == [row == 3 for row in range(16)]


def test_a_compiled_update_uses_it_for_every_wide_product_and_equals_the_eager_one():
    torch.manual_seed(0)
    inputs = torch.randn(96, 20)
    first = nn.Sequential(nn.Linear(20, 80), nn.ReLU(), nn.Linear(80, 80), nn.ReLU(inplace=True))
    first.append(nn.Linear(80, 1))

    def train(compiled):
        net = copy.deepcopy(first)
        optimizer = speed.adam(net.parameters(), 1e-2, eps=1e-3)

        def step():
            return {"norm": speed.descend(optimizer, (net(inputs) - inputs[:, :1]).square().mean())}

        update = speed.accelerate(step, net, script().Args(compile=compiled), updates=0)
        for _ in range(5):
            calls = sparse.kernel.cache_info().hits
            update()
        products = sparse.kernel.cache_info().hits - calls
        assert products == (7 if compiled else 0)  # two forward, and five backward
        return net.state_dict()

    torch.testing.assert_close(train(compiled=True), train(compiled=False))
