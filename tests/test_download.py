"""The benchmarks' downloads, against a server on loopback."""

import hashlib
import http.server
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from helpers import transitions, write_hdf5
from onefile_rl import tasks
from onefile_rl.data import load
from onefile_rl.messages import UserError
from onefile_rl.readers import download
from onefile_rl.readers.checksums import D4RL_FILES, SHA256

ANT, ANT_FILE = "ant-medium-v2", "ant_medium-v2.hdf5"
CUBE_FILE = "cube-single-play-v0.npz"


def fetch(benchmark):
    if benchmark == "OGBENCH":
        return download.fetch("OGBENCH", CUBE_FILE)
    return download.fetch("D4RL", D4RL_FILES[ANT], SHA256[ANT])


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
        if mode == "together":
            server.halfway.wait(30)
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
    monkeypatch.setitem(SHA256, ANT, hashlib.sha256(hdf5).hexdigest())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {
            f"/base/gym_mujoco_v2/{ANT_FILE}": hdf5,
            f"/base/{CUBE_FILE}": npz.getvalue(),
        }
        server.mode, server.paths, server.over = "whole", [], threading.Event()
        server.halfway = threading.Barrier(2)
        for variable in ("D4RL_URL", "OGBENCH_URL"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_port}/base/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def test_a_name_is_downloaded_once(server, capsys):
    get_dataset = tasks.make(ANT).get_wrapper_attr("get_dataset")
    assert not server.paths
    assert get_dataset()["metadata/sha256"] == get_dataset()["metadata/sha256"] == SHA256[ANT]
    assert server.paths == [f"/base/gym_mujoco_v2/{ANT_FILE}"]
    assert os.listdir(os.environ["D4RL_DATASET_DIR"]) == [ANT_FILE]
    assert capsys.readouterr().out.startswith("downloading http://127.0.0.1")


def test_a_chosen_server_may_be_flat(server):
    server.files[f"/base/{ANT_FILE}"] = server.files.pop(f"/base/gym_mujoco_v2/{ANT_FILE}")
    assert fetch("D4RL").read_bytes() == server.files[f"/base/{ANT_FILE}"]


def test_the_default_caches_are_the_benchmarks_own(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.delenv("OGBENCH_DATASET_DIR")
    assert fetch("D4RL") == tmp_path / ".d4rl/datasets" / ANT_FILE
    assert fetch("OGBENCH") == tmp_path / ".ogbench/data" / CUBE_FILE


@pytest.mark.parametrize("benchmark", ["D4RL", "OGBENCH"])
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
def test_a_bad_download_never_reaches_the_cache(server, monkeypatch, benchmark, mode, cause):
    server.mode = mode
    cache = os.environ[f"{benchmark}_DATASET_DIR"]
    with monkeypatch.context() as patch, pytest.raises(UserError, match=cause) as error:
        if mode == "stalled":
            patch.setattr(download, "TIMEOUT", 0.2)
        fetch(benchmark)
    remedy = str(error.value).splitlines()[-1]
    assert remedy.startswith(f"Put the file at {cache}") and f"{benchmark}_URL" in remedy
    assert not os.listdir(cache)
    server.mode = "whole"
    assert fetch(benchmark).read_bytes() in server.files.values()


def test_two_downloads_at_once(server):
    server.mode = "together"
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(fetch, ["D4RL"] * 2)
    assert len(server.paths) == 2 and list(first.parent.iterdir()) == [first] == [second]
    assert first.read_bytes() in server.files.values()


def test_a_cached_file_with_another_checksum_is_refused_unless_it_is_named_as_ones_own(server):
    path = fetch("D4RL")
    write_hdf5(path, transitions(tasks.make(ANT), lengths=(30, 30)))
    with pytest.raises(UserError, match=r"not the file that D4RL published\. Move it.*--dataset"):
        load(ANT)
    assert load(ANT, str(path)).source["name"] == ANT_FILE
    path.unlink()
    assert load(ANT).source["sha256"] == SHA256[ANT]


@pytest.fixture
def mirror(server, monkeypatch):
    """Each benchmark's own server has lost its files, and the mirror has them."""
    base = f"http://127.0.0.1:{server.server_port}"
    for name in ("D4RL", "OGBENCH"):
        monkeypatch.setitem(download.HOSTS[name], "server", f"{base}/down")
        monkeypatch.setitem(download.HOSTS[name], "mirror", f"{base}/mirror")
        monkeypatch.delenv(f"{name}_URL")
    server.files = {f"/mirror/{Path(path).name}": body for path, body in server.files.items()}
    return server


@pytest.mark.parametrize("benchmark", ["D4RL", "OGBENCH"])
def test_the_mirror_stands_in_under_the_same_checks(mirror, benchmark):
    mirror.mode = "altered"
    with pytest.raises(UserError, match=r"down/.*404.*\n.*mirror/.*wrong checksum"):
        fetch(benchmark)
    mirror.mode = "whole"
    assert fetch(benchmark).read_bytes() in mirror.files.values()


def test_a_set_that_the_mirror_lacks_can_be_put_in_the_cache_by_hand(mirror):
    path = Path(os.environ["OGBENCH_DATASET_DIR"], "scene-play-v0.npz")
    with pytest.raises(UserError, match=r"down/scene.*404.*\n.*mirror/scene.*404") as error:
        download.fetch("OGBENCH", path.name)
    assert f"Put the file at {path}," in str(error.value)
    path.write_bytes(mirror.files[f"/mirror/{CUBE_FILE}"])
    assert download.fetch("OGBENCH", path.name) == path and len(mirror.paths) == 2


def test_a_strangers_mirror_is_not_asked_for_a_file_with_no_known_checksum(mirror):
    with pytest.raises(UserError, match="404"):
        load("maze2d-umaze-v1")
    assert mirror.paths == ["/down/maze2d/maze2d-umaze-sparse-v1.hdf5"]


@pytest.mark.parametrize("benchmark", ["D4RL", "OGBENCH"])
def test_a_chosen_server_is_the_only_one_tried(mirror, monkeypatch, benchmark):
    monkeypatch.setenv(f"{benchmark}_URL", f"http://127.0.0.1:{mirror.server_port}/mine")
    with pytest.raises(UserError, match="404"):
        fetch(benchmark)
    assert {path.split("/")[1] for path in mirror.paths} == {"mine"}
