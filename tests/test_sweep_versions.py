"""A sweep whose code, data or simulator changes, and one that an earlier release began."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from helpers import ROOT, read_json, snapshot
from onefile_rl.files import sha256
from onefile_rl.tools._sweep import manifest
from sweeping import TINY, benchmark, events, folders, planned

WORDS = ["--scripts", "idea.py", "--no-check", "--envs", "a", "--seeds", 0, 1]
FLAGS = ["--", "--failing-seed", 1]
TEXT = (ROOT / "tests/counting_script.py").read_text()
CHANGED = TEXT.replace("    note: str", "    extra: int = 4\n    note: str")


@pytest.fixture
def stopped():
    """The folder of seed 1, which has a checkpoint. Seed 0 has finished."""
    Path("idea.py").write_text(TEXT)
    benchmark(*WORDS, *FLAGS, code=1)
    return folders()[1].absolute()


def test_an_older_versions_run_is_named_and_adopted(stopped):
    Path("idea.py").write_text(CHANGED)
    before = Path("sweep/manifest.json").read_bytes()
    assert f"note: {stopped} holds this run unfinished" in benchmark(*WORDS, "--dry-run", *FLAGS)
    for other in (["--beta", 2], ["--extra", 5]):
        assert "note:" not in benchmark(*WORDS, "--dry-run", "--resume", *FLAGS, *other)
    assert f"--resume --run-dir={stopped}" in benchmark(*WORDS, "--dry-run", "--resume", *FLAGS)
    assert Path("sweep/manifest.json").read_bytes() == before

    benchmark(*WORDS, "--resume", *FLAGS, code=1)
    Path("repaired").touch()
    assert "note:" not in benchmark(*WORDS, *FLAGS)  # it stays adopted
    last = events("end")[-1]
    assert (last["run_dir"], last["resume"], last["extra"]) == (str(stopped), True, 4)

    benchmark("--seeds", 0, 1)  # the old version's seed 1 is no longer to be run
    assert "3 runs: 3 finished" in benchmark("status") and len(events("end")) == 3
    content = read_json("sweep/manifest.json")
    assert content["format"] == 1 and ["adopted" in run for run in content["runs"]] == [
        False,
        True,
        False,
    ]


def test_a_fresh_start_gives_way_to_a_run_that_has_got_further(stopped):
    (stopped / "metrics.jsonl").write_text(json.dumps({"step": 900}) + "\n")
    Path("idea.py").write_text(CHANGED)
    words = [*WORDS[:-2], 1]
    assert "--resume would carry it on" in benchmark(*words, *FLAGS, code=1)
    fresh = folders()[-1]
    Path("repaired").touch()
    benchmark(*words, "--resume", *FLAGS)
    assert events("end")[-1]["run_dir"] == str(stopped) and len(folders()) == 2
    assert not fresh.exists() and list(
        Path("sweep/.forgotten").rglob(f"{fresh.name}/checkpoint.pt")
    )


def test_a_run_in_progress_is_not_adopted(stopped, monkeypatch):
    Path("idea.py").write_text(CHANGED)
    monkeypatch.setattr(
        manifest, "state", lambda folder, queue: manifest.State("pending", queued=True)
    )
    assert f"{stopped} is running or queued" in benchmark(*WORDS, "--resume", *FLAGS, code=1)
    assert len(folders()) == 2


def test_unfinished_runs_get_a_mended_script(stopped):
    Path("idea.py").write_text(TEXT + "# mended\n")
    output = benchmark(*WORDS, *FLAGS, code=1)
    (frozen,) = Path("sweep/scripts").glob("*/idea.py")
    assert frozen.read_text().endswith("# mended\n") and "new version" not in output
    assert [event["run_dir"] for event in events("start")[2:]] == [str(stopped)]


def test_seeds_and_new_versions_join_a_sweep():
    words = WORDS[:-2]
    Path("idea.py").write_text(TEXT)
    benchmark(*words, 0)
    Path("idea.py").write_text(TEXT.replace("args.beta + args.seed", "100"))
    assert "joins as a new version" in benchmark(*words, 0)
    Path("idea.py").unlink()
    benchmark("--seeds", 1)  # of both versions, from their frozen copies
    first = manifest.load(Path("sweep"))[0]
    benchmark(
        "--scripts", Path("sweep", first.frozen), "--envs", "a", "--seeds", 2
    )  # more-seeds.sh
    assert [read_json(each / "result.json")["score"] for each in folders()] == [1, 100, 2, 100, 3]


def test_a_flag_at_its_default_is_another_setting_only_if_a_preset_may_set_it():
    words = ["--scripts", "tc_iql_adroit", "--envs", "antmaze-umaze-v2", "--seeds", 0, "--"]
    plain, fixed, preset, count = (
        planned(*words, *flags)[0].setting
        for flags in (
            [],
            ["--polyak", 0.005, "--threads", 3],
            ["--beta", 3],
            ["--final-eval-episodes", 100],
        )
    )
    assert plain == fixed and len({plain, preset, count}) == 3


ROBOT = """
from pathlib import Path
import gymnasium as gym
import numpy as np

class Robot(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        prize = float((Path(__file__).parent / "parts/prize.txt").read_text())
        return np.zeros(1, np.float32), prize * 1, False, False, {}

gym.register("Robot-v0", Robot, max_episode_steps=1)
"""
STUDY = ["--scripts", "code/idea.py", "--no-check", "--envs", "lab.robot:Robot-v0=data.hdf5"]
SHORT = ["--", *TINY, "--steps=4"]


def write_data(path, seed=0):
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        file.update(observations=rng.uniform(-1, 1, (40, 1)), actions=rng.uniform(-1, 1, (40, 1)))
        file.update(next_observations=rng.uniform(-1, 1, (40, 1)), rewards=np.ones(40))
        file.update(terminals=np.ones(40, bool), timeouts=np.zeros(40, bool))


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def returns():
    return [read_json(folder / "result.json")["return_mean"] for folder in folders()]


@pytest.fixture
def study():
    """A copy of a script with a helper module, and a task that reads a file beside it."""
    Path("lab/parts").mkdir(parents=True)
    Path("lab/__init__.py").touch()
    Path("lab/robot.py").write_text(ROBOT)
    Path("lab/parts/prize.txt").write_text("2")
    Path("code").mkdir()
    Path("code/helper.py").write_text("BONUS = 10.0\n")
    shutil.copy(ROOT / "offline/bc.py", "code/idea.py")
    edit("code/idea.py", "total = 0.0", "from helper import BONUS as total")
    write_data("data.hdf5")


def test_a_change_to_a_helper_or_the_task_gives_a_new_result_and_spares_the_frozen_code(study):
    words = [*STUDY, "--seeds", 0, *SHORT]
    assert "[cpu]" in benchmark(*words, in_forks=True)
    edit("code/helper.py", "10.0", "20.0  # more")
    benchmark(*words, in_forks=True)
    edit("code/helper.py", "# more", "# a comment is no change")
    assert "1 runs: 1 finished" in benchmark(*words, in_forks=True)
    edit("lab/robot.py", "prize * 1", "prize * 3")
    benchmark(*words, in_forks=True)
    assert returns() == [12, 22, 26]

    benchmark("--seeds", 1, in_forks=True)
    assert returns() == [12, 22, 26] * 2
    for entry in manifest.load(Path("sweep")):
        assert read_json(f"sweep/{entry.name}/config.json")["identity"]["code"] == entry.code


def test_a_job_imports_the_frozen_package(study):
    benchmark(*STUDY, "--seeds", 0, *SHORT, in_forks=True)
    (package,) = Path("sweep/scripts").glob("*/onefile_rl/__init__.py")
    package.write_text("print('the frozen one')\n")
    benchmark("--seeds", 1)
    assert "the frozen one" in (folders()[1] / "output.log").read_text() and returns() == [12, 12]


def test_other_weights_behind_init_give_a_new_run_of_that_seed_alone(study):
    benchmark(*STUDY, "--seeds", 0, 1, *SHORT, out="first", in_forks=True)
    zero, one = folders("first")
    words = [*STUDY, "--seeds", 0, 1, *SHORT, "--init", str(zero).replace("seed0", "seed{seed}")]
    benchmark(*words, in_forks=True)
    before = (one / "checkpoint.pt").read_bytes()
    shutil.copy(zero / "checkpoint.pt", one)
    assert "other init_weights" in benchmark(*words, in_forks=True)
    assert [folder.name[:5] for folder in folders()] == ["seed0", "seed1", "seed1"]
    assert "2 runs: 2 finished" in benchmark(*words, in_forks=True)
    (one / "checkpoint.pt").write_bytes(before)
    assert "2 runs: 2 finished" in benchmark(*words, in_forks=True)
    assert "seed2" in benchmark("--seeds", 2, code=1) and len(folders()) == 3


def test_data_that_no_flag_names_counts_by_its_content(study):
    """As a cached file does, or one inside a dataset's folder."""
    edit("code/idea.py", "data.load(args.env, args.dataset,", "data.load(args.env, 'data.hdf5',")
    words = [*STUDY[:-1], "lab.robot:Robot-v0", "--seeds", 0, *SHORT]
    benchmark(*words, in_forks=True)
    write_data("data.hdf5", seed=1)
    assert "other data" in benchmark(*words, in_forks=True)
    assert len({read_json(each / "config.json")["identity"]["data"] for each in folders()}) == 2


@pytest.mark.parametrize(("key", "then"), [("simulators", {"mujoco": "2.1"}), ("task_version", 0)])
def test_a_run_on_another_simulator_or_task_version_is_not_handed_back(study, key, then):
    words = [*STUDY, "--seeds", 0, *SHORT]
    benchmark(*words, in_forks=True)
    config = read_json(folders()[0] / "config.json")
    config["identity"][key] = then
    (folders()[0] / "config.json").write_text(json.dumps(config))
    before = snapshot(folders()[0])
    assert f"other {key}" in benchmark(*words, in_forks=True)
    assert returns() == [12, 12] and snapshot(folders()[0]) == before


def test_a_dataset_file_counts_by_its_content():
    words = ["--scripts", ROOT / "tests/counting_script.py", "--no-check", "--seeds", 0, "--envs"]
    for path, content in (("one", "x"), ("moved", "x"), ("moved", "changed")):
        Path(path).write_text(content)
        benchmark(*words, f"a={path}")
    assert len(events("end")) == 2
    assert "leaving out 1 runs" in benchmark("--seeds", 1) and len(events("end")) == 3


@pytest.fixture(params=["24db3d4", "31e3672"])
def released(request):
    """A sweep of an earlier release: one run finished, one stopped, and one not begun."""
    shutil.unpack_archive(ROOT / f"tests/release/{request.param}.tar.xz")
    edit("sweep/manifest.json", "@HERE@", str(Path.cwd()))
    return folders()


def test_a_released_sweep_finishes_and_names_the_way_to_more_seeds(released):
    assert "3 runs: 1 finished" in benchmark("status")
    before = snapshot(released[0])
    benchmark(in_forks=True)
    assert "resuming at step" in (released[1] / "output.log").read_text()
    assert "--scripts" in benchmark("--seeds", 0, 3, code=1)
    assert "3 runs: 3 finished" in benchmark("status") and snapshot(released[0]) == before


def test_a_released_sweeps_run_is_adopted(released):
    entry = manifest.load(Path("sweep"))[1]
    with h5py.File("pendulum.hdf5", "r+") as file:  # the first release took data outside the Box
        file["observations"][:] = file["observations"][:].clip(-1, 1)
    edit("sweep/manifest.json", entry.data, sha256(Path("pendulum.hdf5")))
    words = ["--scripts", "iql", "--envs", entry.env, "--seeds", 1, "--resume", "--", *entry.flags]
    assert "carries on with today's code" in benchmark(*words, in_forks=True)
    assert "resuming at step" in (released[1] / "output.log").read_text()
    assert "1 runs: 1 finished" in benchmark(*words, in_forks=True) and folders() == released
