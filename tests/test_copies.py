import shutil

import pytest

import copies
from _scripts.shipped import ROOT, SCRIPTS
from helpers import TC_IQL, python


@pytest.fixture
def root(tmp_path):
    for folder in {name.split("/")[0] for name in SCRIPTS} | {"tools"}:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_fix_is_reported_and_then_spread_to_the_shipped_scripts_alone(root):
    mine = shutil.copy(root / TC_IQL, root / "offline/mine.py")
    before = {name: (root / name).read_text() for name in SCRIPTS}
    fix = "    loss.backward(inputs=parameters)\n", "    # a fix\n    loss.backward(inputs=parameters)\n"
    for old, new in (fix, ("CHECKPOINT_SECONDS = 180", "CHECKPOINT_SECONDS = 60")):
        change(root / TC_IQL, old, new)
    report = python("tools/copies.py")
    assert report.returncode == 1
    assert f"descend differs: {TC_IQL} | " in report.stderr and "CHECKPOINT_SECONDS differs" in report.stderr

    assert python("tools/copies.py", "--from", TC_IQL).returncode == 0
    for name, text in before.items():
        text = text.replace("CHECKPOINT_SECONDS = 180", "CHECKPOINT_SECONDS = 60")
        assert (root / name).read_text() == (text.replace(*fix) if name.startswith("offline/") else text)
    assert mine.read_text() == before[TC_IQL]
    assert "not a shipped script" in python("tools/copies.py", "--from", mine).stderr


def test_a_script_has_its_own_args_agent_and_train(root):
    change(root / TC_IQL, "    device = set_up(args)\n", "    device = set_up(args)  # changed\n")
    change(root / TC_IQL, "= 0.99", "= 0.9")
    assert copies.differences(root) == []
