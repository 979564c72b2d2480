"""What ours is timed against: each library in an environment of its own, and the first release's scripts."""

import importlib.metadata
import site
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

from _scripts.shipped import ROOT

FIRST_RELEASE = "24db3d4"
REQUIREMENTS = {
    "d3rlpy": ["d3rlpy==2.8.1"],
    "stable-baselines3": ["stable-baselines3==2.9.2"],
    "jax": ["jax==0.10.2", "optax==0.2.9"],
    "sbx-rl": ["sbx-rl==0.28.0"],
}


class Unavailable(Exception):
    """A contestant cannot take part. The others still do."""


def output(*command: Any) -> bytes:
    words = [str(word) for word in command]
    try:
        process = subprocess.run(words, capture_output=True)
    except OSError as error:
        raise Unavailable(f"cannot run {words[0]}: {error.strerror}") from error
    if process.returncode:
        raise Unavailable(f"{' '.join(words)} failed:\n{process.stderr[-2000:].decode(errors='replace')}")
    return process.stdout


def peer_python(peer: str, home: Path) -> Path:
    """The environment borrows this one's packages, so PyTorch is the same and is not fetched again."""
    requirements = REQUIREMENTS[peer]
    folder = home.expanduser().absolute() / requirements[0].replace("==", "-")
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        print(f"installing {' '.join(requirements)} in {folder}", file=sys.stderr, flush=True)
        venv.create(folder, with_pip=True)
        packages = next(folder.glob("lib/*/site-packages"))
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        our_torch = f"torch=={importlib.metadata.version('torch')}"
        output(python, "-m", "pip", "install", "--no-compile", our_torch, *requirements)
        (folder / "installed").touch()
    return python


def released_script(name: str, folder: Path) -> Path:
    """A script as it was first released, from this clone's history."""
    path = folder / "first-release" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(output("git", "-C", ROOT, "show", f"{FIRST_RELEASE}:{name}"))
    return path
