"""What ours is timed against: each library in an environment of its own, and earlier commits."""

import importlib.metadata
import io
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PEERS = Path("~/.cache/onefile-rl/peers")
RELEASES = {"0.2.0": "f552c02"}
REQUIREMENTS = {
    "d3rlpy": ["d3rlpy==2.8.1"],
    "stable-baselines3": ["stable-baselines3==2.9.2"],
    "jax": ["jax==0.10.2", "optax==0.2.9"],
    "sbx-rl": ["sbx-rl==0.28.0"],
}


class Unavailable(Exception):
    """A contestant cannot take part. The others still do."""


def output(*command: str | Path) -> bytes:
    words = [str(word) for word in command]
    try:
        process = subprocess.run(words, capture_output=True)
    except OSError as error:
        raise Unavailable(f"cannot run {words[0]}: {error.strerror}") from error
    if process.returncode:
        reason = process.stderr[-2000:].decode(errors="replace")
        raise Unavailable(f"{' '.join(words)} failed:\n{reason}")
    return process.stdout


def peer_python(peer: str, home: Path) -> Path:
    """The environment borrows this one's packages, so PyTorch is the same and is not fetched."""
    requirements = REQUIREMENTS[peer]
    folder = home.expanduser().absolute() / requirements[0].replace("==", "-")
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        print(f"installing {' '.join(requirements)} in {folder}", file=sys.stderr, flush=True)
        venv.create(folder, with_pip=True)
        packages = next(folder.glob("lib/*/site-packages"))
        borrowed = [path for path in sys.path if path.endswith("-packages")]
        (packages / "borrowed.pth").write_text("\n".join(borrowed))
        our_torch = f"torch=={importlib.metadata.version('torch')}"
        output(python, "-m", "pip", "install", "--no-compile", our_torch, *requirements)
        (folder / "installed").touch()
    return python


def checkout(commit: str, folder: Path) -> Path:
    """The files of a release or a commit in this clone's history."""
    archive = output("git", "-C", ROOT, "archive", "--format=zip", RELEASES.get(commit, commit))
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    return folder
