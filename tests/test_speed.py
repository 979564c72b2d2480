"""The speed tool's bookkeeping. Nothing here asserts how long anything takes."""

import json
import re

import torch

from _scripts.shipped import ROOT
from _speed.timed import Products
from helpers import python


def test_the_floor_counts_each_product_forward_and_backward_and_nothing_else():
    layer, x = torch.nn.Linear(3, 5), torch.ones(7, 3)
    with Products() as products:
        for _ in range(2):
            layer(x).relu().sum().backward()
    assert {name: count for (name, _), count in products.counts.items()} == {"addmm": 2, "mm": 2}


def test_a_workload_is_timed_beside_its_peer(tmp_path):
    peer = tmp_path / "python"
    peer.write_text(f"#!/bin/sh\necho '{json.dumps({'rates': [0.5], 'peak': 123e6})}'\n")
    peer.chmod(0o755)
    timed = python(ROOT / "tools/speed.py", "td3_bc", "--rounds", 1, "--peer-python", peer)
    assert timed.returncode == 0, timed.stderr
    ours, ratio = (float(re.search(pattern, timed.stdout)[1]) for pattern in (r"ours +(\S+) steps", r"ours is (\S+)×"))
    assert abs(ratio - ours / 0.5) < 0.11 and "peak  123 MB" in timed.stdout and "× the floor" in timed.stdout
    assert re.search(r"profile: products \d+%, other kernels \d+%, Python and autograd -?\d+%", timed.stdout)
