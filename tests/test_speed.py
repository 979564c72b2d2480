"""The speed tool's bookkeeping. Nothing here asserts how long anything takes."""

import json
import os
import re
import sys

import pytest
import torch
import tyro

import speed
from _scripts.shipped import ROOT
from _speed import workloads
from _speed.timed import Products
from helpers import script

PEER = f"""#!{sys.executable}
import json, os, sys
if "_speed.jax_baselines" in sys.argv:
    sys.exit("no JAX here")
print("noise\\nreply", json.dumps(dict(warm_up=1, peak=123e6)), flush=True)
for line in sys.stdin:
    with open(os.environ["TURNS"], "a") as turns:
        print(json.dumps([os.getpid(), sorted(os.sched_getaffinity(0))]), file=turns)
    print("reply", json.dumps(dict(rate=0.5, peak=123e6)), flush=True)
"""


def test_the_floor_counts_each_product_forward_and_backward_and_nothing_else():
    layer, x = torch.nn.Linear(3, 5), torch.ones(7, 3)
    with Products() as products:
        for _ in range(2):
            layer(x).relu().sum().backward()
    assert {name: count for (name, _), count in products.counts.items()} == {"addmm": 2, "mm": 2}


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_each_script_takes_its_workloads_flags(name):
    work = workloads.WORKLOADS[name]
    flags = [*work.flags.split(), "--precision", "bfloat16", "--no-compile", "--no-cuda-graph"]
    assert tyro.cli(script(work.script).Args, args=flags).compile is False


@pytest.mark.skipif(sys.platform != "linux", reason="pins processes")
def test_contestants_take_turns_on_one_core_and_a_missing_one_is_named(tmp_path, monkeypatch, capsys):
    peer = tmp_path / "python"
    peer.write_text(PEER)
    peer.chmod(0o755)
    work = workloads.WORKLOADS["td3_bc"]
    small = work._replace(flags=f"--env pen --dataset {ROOT / 'samples/pen.hdf5'} --hidden-dim 8 --no-compile")
    monkeypatch.setitem(workloads.WORKLOADS, "td3_bc", small)
    monkeypatch.setenv("TURNS", str(tmp_path / "turns"))
    words = ["td3_bc", "--rounds", 3, "--seconds", 0, "--peer-python", peer, "--cache", "cache", "--profile"]
    monkeypatch.setattr(sys, "argv", ["speed.py", *map(str, words), "--against", "jax", "d3rlpy"])
    with pytest.raises(SystemExit, match="did not take part"):
        speed.main()

    shown = capsys.readouterr().out
    ours = float(re.search(r"ours +(\S+) steps", shown)[1])
    ratio = float(re.search(r"d3rlpy .* peak  123 MB  ours is (\S+)×", shown)[1])
    assert abs(ratio - ours / 0.5) < 0.11 and "× the floor" in shown
    assert re.search(r"profile: products \d+%, other kernels \d+%, Python and autograd -?\d+%", shown)
    assert re.search(r"JAX baseline is left out: .*\nno JAX here", shown)
    first, *others = map(json.loads, (tmp_path / "turns").read_text().splitlines())
    assert others == [first] * 2 and first[1] == [max(os.sched_getaffinity(0))]
