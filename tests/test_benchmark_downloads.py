"""The benchmarks' downloads, against a server on loopback."""

import hashlib
import http.server
import io
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from onefile_rl import tasks
from onefile_rl.tasks import catalog, d4rl, download, ogbench

from _scripts.fake_data import transitions, write_hdf5

ANT, ANT_FILE = "ant-medium-v2", "ant_medium-v2.hdf5"
CUBE, CUBE_FILE = "cube-single-play-singletask-task3-v0", "cube-single-play-v0.npz"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, mode = self.server, self.server.mode
        server.paths.append(self.path)
        body = b"<html>Please log in</html>" if mode == "html" else server.files.get(self.path)
        if body is None or mode == "refused":
            return self.send_error(403 if mode == "refused" else 404)
        self.send_response(200)
        if mode != "cut, no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        half = len(body) // 2
        self.wfile.write(body[:half])
        if mode == "stalled":
            server.over.wait(30)
        elif mode == "altered":
            self.wfile.write(bytes([body[half] ^ 1]) + body[half + 1 :])
        elif not mode.startswith("cut"):
            self.wfile.write(body[half:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    hdf5 = write_hdf5(Path("served"), transitions(tasks.make(ANT))).read_bytes()
    np.savez(npz := io.BytesIO(), observations=np.arange(1000))
    monkeypatch.setitem(catalog.SHA256, ANT, hashlib.sha256(hdf5).hexdigest())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {f"/base/gym_mujoco_v2/{ANT_FILE}": hdf5, f"/base/{CUBE_FILE}": npz.getvalue()}
        server.mode, server.paths, server.over = "whole", [], threading.Event()
        for variable in ("D4RL_URL", "OGBENCH_URL"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_port}/base/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def test_a_name_is_downloaded_once(server, capsys):
    get_dataset = tasks.make(ANT).get_wrapper_attr("get_dataset")
    assert not server.paths
    assert get_dataset()["metadata/sha256"] == get_dataset()["metadata/sha256"] == catalog.SHA256[ANT]
    assert server.paths == [f"/base/gym_mujoco_v2/{ANT_FILE}"]
    assert os.listdir(os.environ["D4RL_DATASET_DIR"]) == [ANT_FILE]
    assert capsys.readouterr().out.startswith("downloading http://127.0.0.1")


def test_a_flat_mirror_serves_as_well(server):
    server.files[f"/base/{ANT_FILE}"] = server.files.pop(f"/base/gym_mujoco_v2/{ANT_FILE}")
    assert d4rl.fetch(ANT).read_bytes() == server.files[f"/base/{ANT_FILE}"]
    with pytest.raises(OSError, match="404"):
        d4rl.fetch("kitchen-mixed-v0")


def test_the_default_caches_are_the_benchmarks_own(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.delenv("OGBENCH_DATASET_DIR")
    assert d4rl.fetch(ANT) == tmp_path / ".d4rl/datasets" / ANT_FILE
    assert ogbench.fetch(CUBE) == tmp_path / ".ogbench/data" / CUBE_FILE


@pytest.mark.parametrize(("module", "name", "prefix"), [(d4rl, ANT, "D4RL"), (ogbench, CUBE, "OGBENCH")])
@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("cut", "cut short"),
        ("cut, no length", "truncated|not a whole"),
        ("refused", "403"),
        ("html", "the reply is not"),
        ("altered", "wrong checksum"),
        ("stalled", "timed out"),
    ],
)
def test_a_bad_download_never_reaches_the_cache(server, monkeypatch, module, name, prefix, mode, cause):
    server.mode = mode
    cache = os.environ[f"{prefix}_DATASET_DIR"]
    with monkeypatch.context() as patch, pytest.raises(OSError, match=cause) as error:
        if mode == "stalled":
            patch.setattr(download, "TIMEOUT", 0.2)
        module.fetch(name)
    _, remedy = str(error.value).splitlines()
    assert remedy.startswith(f"Put the file at {cache}") and f"{prefix}_URL" in remedy and not os.listdir(cache)
    server.mode = "whole"
    assert module.fetch(name).read_bytes() in server.files.values()


def test_a_closed_port():
    with pytest.raises(OSError, match=r"cannot download http://127\.0\.0\.1:1/maze2d/.*refused"):
        d4rl.fetch("maze2d-umaze-v1")
