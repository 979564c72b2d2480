"""The training scripts that this project ships, and how a tool imports one, or a user's copy."""

import sys
import tomllib
import types
import uuid
from pathlib import Path
from typing import Any

from onefile_rl.messages import UserError, nearest

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
SCRIPTS: list[str] = SHIPPED["scripts"]


def find_script(name: str) -> Path:
    """A file, or a shipped script by its name."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser().absolute()
    for script in map(Path, SCRIPTS):
        if name in (str(script), script.name, script.stem):
            return ROOT / script
    stems = [Path(script).stem for script in SCRIPTS]
    raise UserError(f"there is no script {name}.{nearest(name, stems)}")


def load_script(path: Path, **names: Any) -> Any:
    """Import a script afresh, as a new process would, without leaving bytecode beside it."""
    module = types.ModuleType(f"script_{uuid.uuid4().hex}")
    vars(module).update(names, __file__=str(path))
    sys.modules[module.__name__] = module  # dataclasses and tyro look it up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
