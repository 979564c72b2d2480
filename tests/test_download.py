"""D4RL's cache and downloads, against a server on loopback."""

import hashlib
import http.server
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from _scripts.fake_data import transitions, write_hdf5
from _scripts.shipped import ROOT
from helpers import TC_IQL, finish, launch, load, read_json, script

NAME, FILE = "hopper-medium-replay-v2", "hopper_medium_replay-v2.hdf5"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, mode = self.server, self.server.mode
        server.paths.append(self.path)
        body = b"<html>Please log in</html>" if mode == "html" else server.body
        missing = mode == "flat" and self.path.count("/") > 2
        self.send_response(403 if mode == "refused" else 404 if missing else 200)
        if mode != "cut, no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        if mode == "stalled":
            server.over.wait(30)
        if mode == "together":
            server.halfway.wait(30)
        if not mode.startswith(("cut", "stalled")):
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = write_hdf5(Path("served"), transitions(script().make_env("hopper"))).read_bytes()
        server.mode, server.paths, server.over, server.halfway = "whole", [], threading.Event(), threading.Barrier(2)
        monkeypatch.setenv("D4RL_URL", f"http://127.0.0.1:{server.server_port}/base/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def cache():
    return Path(os.environ["D4RL_DATASET_DIR"])


def test_a_name_is_downloaded_once(server, cache):
    assert load(None, NAME).source == load(None, NAME).source
    assert server.paths == [f"/base/gym_mujoco_v2/{FILE}"]
    assert (cache / FILE).read_bytes() == server.body


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("cut", "cut short"),
        ("cut, no length", "truncated"),
        ("refused", "403"),
        ("html", "not an HDF5"),
        ("stalled", "timed out"),
    ],
)
def test_a_bad_download_never_reaches_the_cache(server, cache, monkeypatch, mode, cause):
    server.mode = mode
    if mode == "stalled":
        monkeypatch.setattr(script(), "DOWNLOAD_TIMEOUT", 1)
    with pytest.raises(script().UserError, match=cause) as error:
        load(None, NAME)
    assert f"Put the file at {cache / FILE}" in str(error.value) and not list(cache.iterdir())
    server.mode = "whole"
    assert load(None, NAME).lengths.sum() > 0


def test_a_flat_mirror_must_serve_the_official_file(server, cache, monkeypatch, capsys):
    server.mode = "flat"
    with pytest.raises(script().UserError, match="wrong checksum"):
        load(None, NAME)
    assert not list(cache.iterdir()) and server.paths[-1] == f"/base/{FILE}"
    monkeypatch.setattr(script(), "CHECKSUMS", f"{hashlib.sha256(server.body).hexdigest()[:14]} " * 30)
    assert load(None, NAME).lengths.sum() > 0 and "warning" not in capsys.readouterr().out


def test_an_unofficial_file_under_an_official_name_is_warned_about_every_time(server, capsys):
    load(None, NAME), load(None, NAME)
    assert capsys.readouterr().out.count("is not the file that D4RL published") == 2


def test_the_scripts_checksums_are_d4rls(data):
    lines = [line.split() for line in (data / "d4rl-checksums.tsv").read_text().splitlines()[1:]]
    official = {words[0]: max(words, key=lambda word: len(word) == 64) for words in lines}
    for name, file in script().D4RL_FILES.items():
        assert script().is_official(name, official[Path(file).name]), name


def test_two_downloads_at_once(server, cache):
    server.mode = "together"
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(script().fetch_d4rl, [NAME] * 2))
    assert len(server.paths) == 2 and paths == [cache / FILE] * 2
    assert list(cache.iterdir()) == [cache / FILE] and paths[0].read_bytes() == server.body


def test_the_names_are_d4rls(data):
    official = [line.split()[0] for line in (data / "d4rl-checksums.tsv").read_text().splitlines()[1:]]
    assert sorted(Path(file).name for file in script().D4RL_FILES.values()) == sorted(official)


def test_the_readme_command_uses_d4rls_own_cache(data, tmp_path, monkeypatch):
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".d4rl/datasets").mkdir(parents=True)
    shutil.copy(data / "d4rl-excerpts/pen-human-v1.hdf5", ".d4rl/datasets")
    settings = dict(env="pen-human-v1", seed=0, steps=5, eval_every=0, final_eval_episodes=2)
    code, output = finish(launch(ROOT / TC_IQL, settings))
    assert code == 0 and "2 episodes, 398 transitions" in output and "final: score" in output
    (result,) = Path("runs/tc_iql_adroit/pen-human-v1").glob("seed0-*/result.json")
    assert read_json(result)["dataset"]["name"] == "pen-human-v1"
