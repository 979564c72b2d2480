"""Each file of a sweep in turn cut short, zeroed in the middle and removed. Nothing good is ever overwritten."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from _scripts.shipped import ROOT
from helpers import snapshot
from sweeping import COUNTING, benchmark, events, folders

WORDS = [*COUNTING, "--envs", "a", "--seeds", 0, 1, "--", "--failing-seed", 1]


@pytest.fixture(scope="module")
def half_done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half-done")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        benchmark(*WORDS, code=1)
    return folder


@pytest.fixture(autouse=True)
def runs(isolated, half_done, monkeypatch):
    """The folders of a finished run and an unfinished one, which will finish when it is started again."""
    shutil.copytree(half_done / "sweep", "sweep")
    path = Path("sweep/manifest.json")
    path.write_text(path.read_text().replace(str(half_done), os.getcwd()))
    Path("repaired").touch()
    monkeypatch.setattr("report.write", lambda *_: None)  # it has tests of its own for damage
    done, left = folders()
    before = (done / "result.json").read_bytes()
    yield done, left
    assert (done / "result.json").read_bytes() == before


@pytest.fixture(params=["cut", "zeroed", "removed"])
def damage(request):
    def spoil(path):
        content = path.read_bytes()
        half = len(content) // 2
        path.unlink()
        if request.param == "cut":
            path.write_bytes(content[: content.rfind(b"\n\n\n", 0, half) if path.suffix == ".py" else half])
        elif request.param == "zeroed":
            path.write_bytes(content[:half] + bytes(8) + content[half + 8 :])
        return path.exists()

    return spoil


def names_once(output, path):
    return sum(path.name in line and path.parent.name in line for line in output.splitlines()) == 1


def test_the_manifest(damage):
    path = Path("sweep/manifest.json")
    there = damage(path)
    before = snapshot("sweep")
    for words in (["status"], ["--seeds", 2], *([WORDS] if there else [])):
        output = benchmark(*words, code=1)
        assert names_once(output, path) and len(output.splitlines()) == 1
    assert {name: snapshot("sweep")[name] for name in before} == before
    path.unlink(missing_ok=True)  # as the message says
    benchmark(*WORDS)
    assert [event["seed"] for event in events("start")] == [1]


def test_a_manifest_in_a_newer_format_is_left_alone():
    Path("sweep/manifest.json").write_text('{"format": 2}')
    assert "newer format" in benchmark(*WORDS, code=1)
    assert Path("sweep/manifest.json").read_text() == '{"format": 2}'


@pytest.mark.parametrize("name", ["job.json", "output.log"])
def test_a_runs_record_and_log(runs, damage, name):
    for folder in runs:
        damage(folder / name)
    assert "2 runs: 1 finished" in benchmark("status")
    benchmark()
    assert [event["seed"] for event in events("end")] == [1]


def test_a_frozen_script(damage):
    (path,) = Path("sweep/scripts").glob("*/*.py")
    damage(path)
    assert "2 runs: 1 finished" in benchmark("status")
    output = benchmark(code=1)
    assert names_once(output, path) and len(output.splitlines()) == 1
    benchmark(*WORDS)
    assert [event["seed"] for event in events("end")] == [1]


def test_a_result(runs, damage):
    benchmark()
    path = runs[1] / "result.json"
    if damage(path):
        before = snapshot(runs[1])
        assert names_once(benchmark("status"), path) and names_once(benchmark(*WORDS, code=1), path)
        assert snapshot(runs[1]) == before
        path.unlink()  # as the message says
    assert "2 runs: 1 finished" in benchmark("status")
    benchmark(*WORDS)
    assert "2 runs: 2 finished" in benchmark("status")


@pytest.mark.parametrize("whole", [True, False])
def test_a_read_only_folder_gets_one_line(runs, whole):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")
    ordinary = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    folder = Path("sweep") if whole else runs[1]
    folder.chmod(0o555)
    main = f"import sys; sys.path.append({str(ROOT / 'tools')!r}); import sweep, types\n"
    main += "sys.modules['report'] = types.SimpleNamespace(write=lambda *_: None); sweep.main()"
    command = [*ordinary, sys.executable, "-c", main, "--out", "sweep"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    folder.chmod(0o755)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    (line,) = [line for line in process.stderr.splitlines() if "Permission denied" in line]
    assert str(folder) in line
