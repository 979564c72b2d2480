"""tools/copies.py, on small made-up scripts."""

import codecs
import dataclasses
import stat
import sys
import types
from pathlib import Path

import pytest

import copies
from _scripts import blocks
from _scripts.shipped import load_script

SHIPPED = ["offline/a.py", "offline/b.py", "offline/c.py", "online/d.py", "online/e.py"]
HEAD = '''"""Script {name}, with a β."""

from dataclasses import dataclass


@dataclass
class Args:
    steps: int = 3


def train(args):
    return double(args.steps)


'''
TASKS = """# ==== Tasks and data ====

import math

FAMILY = "{family}"


def double(x):
    return math.floor(2 * x)


"""
RUN_FOLDER = """# ==== Run folder ====

SECONDS = 180


def main():
    args = Args()
    return [train(args) for _ in range(len(__file__))][0]
"""


def text_of(name):
    return HEAD.format(name=name) + TASKS.format(family=Path(name).parent) + RUN_FOLDER


@pytest.fixture(autouse=True)
def shipped(isolated, monkeypatch):
    for name in SHIPPED:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text_of(name).encode())
    monkeypatch.setattr(copies, "ROOT", Path.cwd())
    monkeypatch.setattr(copies, "SCRIPTS", SHIPPED)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        """What it printed, and its error if any."""
        monkeypatch.setattr(sys, "argv", ["copies.py", *map(str, words)])
        try:
            copies.main()
        except SystemExit as stop:
            return capsys.readouterr().out, stop.code
        return capsys.readouterr().out, None

    return run


def change(path, old, new):
    content = Path(path).read_bytes()
    assert content.count(old.encode()) == 1
    Path(path).write_bytes(content.replace(old.encode(), new.encode()))


def change_shipped(old, new):
    for name in SHIPPED:
        change(name, old, new)


def users_copy(name="mine.py", parent="offline/a.py"):
    Path(name).write_bytes(text_of(parent).replace("steps: int = 3", "steps: int = 5  # mine \t").encode())
    return Path(name)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_heads_may_differ_and_so_may_the_first_blocks_of_two_folders(command):
    change("offline/a.py", "steps: int = 3", "steps: int = 4")
    assert command() == ("the copies in 5 scripts agree\n", None)


def test_the_odd_block_is_named_with_a_short_diff(command):
    change("offline/a.py", "import math\n", "import math\nimport os\n")
    change("online/e.py", "SECONDS = 180\n", "SECONDS = 60\n" + "# more\n" * 100)
    first, second = copies.differences(Path())
    assert first.startswith("the tasks-and-data block of offline/a.py differs") and "+import os" in first
    assert second.startswith("the run-folder block of online/e.py differs") and "-SECONDS = 180" in second
    assert len(second.splitlines()) < 20
    assert first in command()[1]


def test_a_difference_in_line_endings_is_shown():
    change("offline/b.py", "SECONDS = 180\n", "SECONDS = 180\r\n")
    assert "+SECONDS = 180\\r" in copies.differences(Path())[0]


def test_a_block_that_names_another_family_is_reported():
    for name in ("online/d.py", "online/e.py"):
        change(name, '"online"', '"atari"')
    assert copies.differences(Path())[0] == 'online/d.py: its FAMILY must be "online"'


def test_a_fix_is_spread_whole_to_the_shipped_scripts_alone(command):
    mine = users_copy("offline/mine.py")
    before = mine.read_bytes()
    Path("offline/b.py").chmod(0o750)
    change("offline/a.py", "import math\n", "import math\nimport os\n")
    change("offline/a.py", "SECONDS = 180", "SECONDS = 60")

    assert command("--from", "offline/a.py")[1] is None

    for name in SHIPPED:
        expected = text_of(name).replace("SECONDS = 180", "SECONDS = 60")
        if name.startswith("offline/"):
            expected = expected.replace("import math\n", "import math\nimport os\n")
        assert Path(name).read_bytes() == expected.encode()
    assert stat.S_IMODE(Path("offline/b.py").stat().st_mode) == 0o750
    assert mine.read_bytes() == before
    assert {path.name for path in Path("offline").iterdir()} == {"a.py", "b.py", "c.py", "mine.py"}
    assert "not a shipped script" in command("--from", mine)[1]


@pytest.mark.parametrize(("old", "new"), [("SECONDS = 180", "SECONDS = ("), ("# ==== Run folder", "# Run folder")])
def test_a_broken_script_is_not_spread(command, old, new):
    change("offline/a.py", old, new)
    before = everything()
    assert command("--from", "offline/a.py")[1].startswith("error: cannot copy from offline/a.py")
    assert everything() == before


def test_a_failed_write_leaves_the_script_whole(command, monkeypatch):
    def half_written(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError("No space left on device")

    change("offline/a.py", "SECONDS = 180", "SECONDS = 60")
    before = everything()
    monkeypatch.setattr(Path, "write_bytes", half_written)
    assert "No space left" in command("--from", "offline/a.py")[1]
    assert everything() == before


@pytest.mark.parametrize(("mark", "ending"), [(b"", b"\n"), (b"", b"\r\n"), (codecs.BOM_UTF8, b"\r\n"), (b"", b"\r")])
def test_an_update_keeps_the_head_and_the_earlier_file(command, mark, ending):
    mine = users_copy(parent="online/d.py")
    before = mark + mine.read_bytes().replace(b"\n", ending)
    mine.write_bytes(before)
    mine.chmod(0o700)
    change_shipped("2 * x", "3 * x")
    change_shipped("SECONDS = 180", "SECONDS = 60")

    output, error = command("--update", mine)

    assert error is None and "mine.py.before-update-1" in output
    assert mine.read_bytes() == before.replace(b"2 * x", b"3 * x").replace(b"= 180", b"= 60")
    assert load_script(mine).main() == 15
    assert stat.S_IMODE(mine.stat().st_mode) == 0o700
    assert command("--update", mine) == ("mine.py: already up to date\n", None)

    change_shipped("3 * x", "4 * x")
    command("--update", mine)
    assert Path("mine.py.before-update-1").read_bytes() == before
    assert b"3 * x" in Path("mine.py.before-update-2").read_bytes()


def test_an_update_goes_through_a_link(command):
    Path("link.py").symlink_to(users_copy())
    change_shipped("2 * x", "3 * x")
    command("--update", "link.py")
    assert Path("link.py").is_symlink() and b"3 * x" in Path("mine.py").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("# ==== Tasks and data ====", "# " + "=" * 118, "goes on working as it is"),
        ("SECONDS = 180", "# ==== Run folder", "both start `# ==== Run folder`"),
        ('"offline"', '"other"', "does not set FAMILY"),
        ("def train(args):", "def train(args", "line 11"),
        ("def train(args):", "def fit(args):", "its head lacks train"),
        ("return double(args.steps)", "return math.sqrt(args.steps)", "its head uses math"),
        ("def train(args):", "def floor():\n    pass\n\n\ndef train(args):", "would replace its head's own floor"),
    ],
)
def test_a_copy_that_would_not_work_is_refused_in_a_line(command, old, new, cause):
    change(users_copy(), old, new)
    change_shipped("import math", "from math import floor")
    change_shipped("math.floor", "floor")
    before = everything()
    error = command("--update", "mine.py")[1]
    assert error.startswith("error: mine.py is left as it was") and cause in error and "\n" not in error
    assert everything() == before


def test_a_flag_that_the_new_blocks_read_must_be_in_args(command):
    mine = users_copy()
    change_shipped("    steps: int = 3\n", "    steps: int = 3\n    keep_every: int = 0\n")
    change_shipped("    args = Args()\n", "    args = Args()\n    print(args.keep_every)\n")
    assert "its Args lacks keep_every" in command("--update", mine)[1]
    change(mine, "class Args:\n", "class Args:\n    keep_every: int = 0\n")
    assert command("--update", mine)[1] is None


def test_one_refusal_does_not_hold_up_the_other_copies(command):
    mine = users_copy()
    change_shipped("2 * x", "3 * x")
    assert "absent.py" in command("--update", "absent.py", mine)[1]
    assert b"3 * x" in mine.read_bytes()


def test_no_copy_is_updated_from_scripts_that_disagree(command):
    change("offline/a.py", "2 * x", "3 * x")
    assert "do not agree" in command("--update", users_copy())[1]


@pytest.mark.parametrize(
    ("flag", "family"),
    [("beta", "offline"), ("rollout_steps", "online"), ("shards", "atari"), ("goal_strategy", "goal_conditioned")],
)
def test_the_family_is_guessed_only_where_none_is_named(flag, family):
    args = dataclasses.make_dataclass("Args", [flag])
    assert blocks.family(types.SimpleNamespace(Args=args)) == family
    assert blocks.family(types.SimpleNamespace(Args=args, FAMILY="atari")) == "atari"
