"""tools/play.py --export in ONNX, and what both formats do for a run from logs alone."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from helpers import ROOT, read_json, script, train, transitions, write_hdf5
from onefile_rl import runs
from onefile_rl.tools._play import onnx_model
from onefile_rl.tools._play.saved import Saved
from test_export import BC, BRIEF, FQL, PPO, case, export, quick_tracing, unseen_observations

pytestmark = pytest.mark.usefixtures(quick_tracing.__name__)
NAMES = dict(observations=["p [Pa]", "Tür, °C", '"x"\x1b[2J'], actions=["valve"], reward="profit")


def act(session, inputs):
    names = [port.name for port in session.get_inputs()]
    return session.run(["action"], dict(zip(names, map(np.asarray, inputs), strict=True)))[0]


def from_logs(name, mean=None, **settings):
    """A run as `--env none` leaves it, with named columns and with its dataset gone."""
    run = train(name, **BRIEF | settings)
    config = read_json(run / "config.json")
    config["args"]["env"] = "none"
    config["spaces"] |= dict(names=NAMES, time_limit=None, seeding=None)
    if mean:
        config["spaces"]["units"] = dict(mean=mean, std=[1e-2, 1e-9, 1])
    (run / "config.json").write_text(json.dumps(config))
    Path(config["args"]["dataset"]).unlink()
    return run


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        (FQL, BRIEF, "obs float32 [batch, 3], noise float32 [batch, 1]"),
        (PPO, dict(steps=64), "obs float32 [batch, 3]"),
    ],
)
def test_a_model_acts_as_the_policy_on_any_batch(name, settings, inputs, capfd):
    folder = train(name, **settings)
    capfd.readouterr()
    export(folder, "out/policy.onnx")
    out, err = capfd.readouterr()
    assert out.startswith(f"wrote out/policy.onnx: {inputs} -> action float32 [batch, 1]; ")
    assert out.count("\n") == 1 and not err
    (path,) = Path("out").iterdir()
    assert str(ROOT).encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path)
    run = Saved(folder)
    obs = unseen_observations(run)
    for size in (1, 7):
        given, expected = case(run.policy, obs[:size])
        np.testing.assert_allclose(act(session, given), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "offset", "dtype"), [(BC, 0.3, "float32"), ("offline/dt.py", 1e5, "float64")]
)
def test_a_run_from_logs_keeps_its_names_and_takes_float64_if_it_must(name, offset, dtype, capsys):
    mean = [offset, 1e-9, 0]
    tiny = dict(context_length=3, num_layers=1) if name != BC else {}
    folder = from_logs(name, mean, **tiny)
    export(folder, "policy.onnx")
    out = capsys.readouterr().out
    assert f"obs {dtype} [batch, 3]" in out
    assert f"observation_names, in order: {NAMES['observations']}" in out and "\x1b" not in out

    session = onnxruntime.InferenceSession("policy.onnx")
    stored = session.get_modelmeta().custom_metadata_map
    assert json.loads(stored["observation_names"]) == NAMES["observations"]
    assert json.loads(stored["action_names"]) == ["valve"]
    obs = np.random.default_rng(0).normal(mean, [1e-2, 1e-9, 1], (5, 3)).astype(dtype)
    given, expected = case(Saved(folder).policy, obs)
    given = [x.numpy().astype(dtype) if x.shape[1:] == (2, 3) else x for x in given]  # the history
    np.testing.assert_allclose(act(session, given), expected, atol=1e-5)


def test_a_program_from_raw_logs_keeps_its_names():
    arrays = transitions(script(BC).make_env("Pendulum-v1"))
    arrays["observations"][:, 2] = 0.25
    folder = from_logs(BC, units="raw", dataset=str(write_hdf5("still.hdf5", arrays)))
    export(folder, set=("seed=3",))
    stored = {"observation_names": "", "action_names": ""}
    torch.export.load("policy.pt2", extra_files=stored)
    assert list(map(json.loads, stored.values())) == [NAMES["observations"], ["valve"]]

    with Saved(folder).trial_env() as env:
        drawn = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    assert np.all(drawn[:, 2] == 0.25) and np.all(drawn[:, :2].std(0) > 0.1)


def test_a_model_that_acts_otherwise_is_not_kept(monkeypatch):
    call = onnx_model.Session.__call__
    monkeypatch.setattr(onnx_model.Session, "__call__", lambda *inputs: call(*inputs) + 1e-3)
    run = train(BC, **BRIEF)
    Path("policy.onnx").write_text("mine")
    with pytest.raises(runs.UserError, match=r"in onnxruntime .* differ .* by 0\.001"):
        export(run, "policy.onnx", overwrite=True)
    assert [path.read_text() for path in Path().glob("*policy.onnx*")] == ["mine"]
