import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from helpers import ROOT

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import


def pytest_configure(config):
    # Where PyTorch sees a GPU, a process that has made a backward pass cannot fork and make another
    if config.getoption("markexpr") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of PyTorch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `pytest -m cuda`")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty working folder and caches, and nothing to reach but a closed port on loopback."""
    monkeypatch.chdir(tmp_path)
    for name in (
        "D4RL_DATASET_DIR",
        "MINARI_DATASETS_PATH",
        "WANDB_CACHE_DIR",
        "WANDB_CONFIG_DIR",
        "WANDB_DATA_DIR",
    ):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("OGBENCH_DATASET_DIR", str(tmp_path / "ogbench_dataset_dir"))
    monkeypatch.setenv("OGBENCH_URL", "http://127.0.0.1:1")
    monkeypatch.setenv(
        "SLURM_CONF", os.devnull
    )  # or Slurm's commands would look for a real cluster
    variables = dict(D4RL_URL="http://127.0.0.1:1", HF_HUB_OFFLINE="1", no_proxy="127.0.0.1")
    for name, value in (
        variables | dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # a run adds its working folder
    imported = set(sys.modules)
    yield
    for name in (
        set(sys.modules) - imported
    ):  # or the next test's mine.py would be taken for this one's
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(
            str(tmp_path)
        ):
            del sys.modules[name]
    torch.set_flush_denormal(False)  # a run turns it on for its whole process


@pytest.fixture(scope="session")
def data():
    """The folder of real test data, which is not part of the repository."""
    folder = ROOT / Path(os.environ.get("ONEFILE_RL_TEST_DATA", "../shared/data"))
    if not folder.is_dir():
        (pytest.fail if os.environ.get("ONEFILE_RL_REQUIRE_DATA") == "1" else pytest.skip)(
            f"no test data at {folder}"
        )
    return folder.resolve()
