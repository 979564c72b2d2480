"""A benchmark's cache, where a download arrives only when it is whole."""

import http.client
import os
import tomllib
import urllib.request
import zipfile
from pathlib import Path

import h5py
from tqdm import tqdm

from ..files import atomic, sha256
from ..messages import UserError, say
from .arrays import DAMAGE

HOSTS = tomllib.loads(Path(__file__).with_name("hosts.toml").read_text())
TIMEOUT = 30  # seconds of silence from the server


def fetch(benchmark: str, file: str, checksum: str | None = None) -> Path:
    """The cached copy of `file`, which is a path on the server. It has `checksum`, if given."""
    host = HOSTS[benchmark]
    cache = os.environ.get(f"{benchmark}_DATASET_DIR") or host["cache"]
    path = Path(cache, Path(file).name).expanduser()
    if path.exists():
        if checksum and sha256(path) != checksum:
            raise UserError(
                f"by its checksum, {path} is not the file that {benchmark} published. Move it away "
                "to have that downloaded, or train on it as your own data with --dataset."
            )
        return path

    chosen = os.environ.get(f"{benchmark}_URL", "").rstrip("/")
    urls = [f"{chosen or host['server']}/{file}"]
    if chosen or checksum or host["endorsed"]:
        urls.append(f"{chosen or host['mirror']}/{path.name}")
    failures = []
    for url in dict.fromkeys(urls):
        try:
            with atomic(path) as part:
                save(url, part)
                verify(part, path.suffix, checksum)
            return path
        except (*DAMAGE, http.client.HTTPException) as error:
            failures.append(f"cannot download {url}: {error}")
    remedy = f"Put the file at {path}, or set {benchmark}_URL to a server that you trust."
    raise UserError("\n".join([*failures, remedy]))


def save(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT) as response, path.open("wb") as file:
        say(f"downloading {url}")
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            while chunk := response.read(1 << 20):
                bar.update(file.write(chunk))
        if file.tell() < size:
            raise OSError("it was cut short")


def verify(path: Path, suffix: str, checksum: str | None) -> None:
    """An HDF5 file knows its own length, and an archive has checksums of its own."""
    if not (zipfile.is_zipfile(path) if suffix == ".npz" else h5py.is_hdf5(path)):
        raise ValueError(f"the reply is not a whole {suffix} file")
    if suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("an array in it has the wrong checksum")
    else:
        h5py.File(path, locking=False).close()
    if checksum and sha256(path) != checksum:
        raise ValueError("it has the wrong checksum")
