import dataclasses
import functools
import gzip
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from onefile_rl import runs
from onefile_rl.tools._scripts.shipped import ROOT, SCRIPTS, load_script

DISCRETE = [name for name in SCRIPTS if name.endswith(("_discrete.py", "qn.py"))]
OFFLINE = [name for name in SCRIPTS if name.startswith("offline/") and name not in DISCRETE]
ONLINE = [name for name in SCRIPTS if "po_" in name and "_continuous" in name]  # PPO's family
ATARI = [name for name in SCRIPTS if name.startswith("atari/")]
TC_IQL = "offline/tc_iql_adroit.py"
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    ["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "mujoco", "h5py", "tyro"]
)

# Each is used where a script has the flag. There are enough steps to replay each of two graphs.
SMALL = dict(hidden_dim=16, batch_size=32, steps=32, warmup_steps=2, device="cpu", log_every=1)
SMALL |= dict(eval_every=16, eval_episodes=1, final_eval_episodes=1, eval_workers=1)
SMALL |= dict(second_dim=16, update_every=1, target_every=8)
SMALL |= dict(offline_steps=5, utd=2)  # so that most of a fine-tuning run is online
ON_POLICY = dict(steps=512, eval_every=256, rollout_steps=64, epochs=2, num_minibatches=4)
HINDSIGHT = dict(steps=400, eval_every=200, num_envs=1, updates_per_cycle=2, buffer_size=80)


@functools.cache
def script(name=TC_IQL):
    return load_script(ROOT / name)


def edited(folder, *replacements, name=TC_IQL):
    """A user's copy of a script, with each (old, new) applied."""
    text = (ROOT / name).read_text()
    for old, new in replacements:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / "idea.py").write_text(text)
    return folder / "idea.py"


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return Path(path)


def transitions(env, lengths=(40, 25, 40, 9, 31, 40)):
    """Random play, in D4RL's layout. Every second episode is said to end in a terminal."""
    rng = np.random.default_rng(0)
    space = env.action_space
    rows = []
    for k, length in enumerate(lengths):
        obs, _ = env.reset(seed=k)
        for t in range(length):
            if hasattr(space, "n"):
                action = rng.integers(space.n)
            else:
                action = np.float32(rng.uniform(space.low.clip(-10, 10), space.high.clip(-10, 10)))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            last = terminated or truncated or t == length - 1
            rows.append((obs, action, reward, last and k % 2 == 1, last and k % 2 == 0))
            obs = next_obs
            if last:
                break
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def write_shard(folder, arrays, number=0):
    """In DQN Replay's own layout."""
    folder.mkdir(parents=True, exist_ok=True)
    for column, array in arrays.items():
        with gzip.open(folder / f"$store$_{column}_ckpt.{number}.gz", "wb", 1) as file:
            np.save(file, array)
    return folder


def atari_rows(rows=60, actions=3):
    """Noise for frames, in games of 25 steps."""
    rng = np.random.default_rng(0)
    return {
        "observation": rng.integers(256, size=(rows, 84, 84), dtype=np.uint8),
        "action": rng.integers(actions, size=rows, dtype=np.int32),
        "reward": rng.normal(size=rows).astype(np.float32),
        "terminal": (np.arange(rows) % 25 == 24).astype(np.uint8),
    }


def small(module, **overrides):
    """Settings for a tiny run of a script, with any data that it needs in the working folder."""
    names = {field.name for field in dataclasses.fields(module.Args)}
    settings = {name: value for name, value in SMALL.items() if name in names}
    is_discrete = "def only_allowed" in Path(module.__file__).read_text()
    task = "CartPole-v1" if is_discrete else "Pendulum-v1"
    if "episodic_life" in names:
        settings |= dict(env="pong", batch_size=4, eval_max_frames=80)
        if "rollout_steps" in names:
            settings |= dict(num_envs=1, rollout_steps=8, epochs=1, steps=48)
    elif "rollout_steps" in names:
        del settings["batch_size"]
        settings |= ON_POLICY | dict(env=task, num_envs=1)
    elif "goal_strategy" in names:
        settings |= HINDSIGHT
    elif "shards" in names:
        settings |= dict(batch_size=4, eval_max_frames=80, shards=(0,))
        if "dataset" not in overrides:
            settings["dataset"] = str(write_shard(Path("made-up"), atari_rows()))
    else:
        settings["env"] = overrides.get("env", task)
        if "dataset" in names and "dataset" not in overrides:
            settings["dataset"] = "made-up.hdf5"
            with module.make_env(settings["env"]) as env:
                write_hdf5("made-up.hdf5", transitions(env))
    return settings | overrides


def train(name=TC_IQL, run_dir="run", **overrides):
    """A tiny run in this process, of a shipped script's name or of a copy's path."""
    module = script(name) if isinstance(name, str) else load_script(name)
    args = module.Args(**small(module, **overrides), run_dir=run_dir and str(run_dir))
    try:
        module.train(args)
    except SystemExit as stop:
        assert stop.code == 75
    return run_dir and Path(run_dir)


def outcome(folder):
    """All that a finished run computed, by name."""
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    state = {key: checkpoint[key] for key in ("agent", "optimizers", "step")}
    changed = [name for name in checkpoint["changed"] if name != "_obstacles"]
    state["python"] = {name: checkpoint["python"][name] for name in changed}
    values = {keystr(path): value for path, value in tree_leaves_with_path(state)}
    values["metrics.jsonl"] = (folder / "metrics.jsonl").read_text()
    values["the final returns"] = read_json(folder / "result.json")["returns"]
    return values


def differences(one, other):
    def same(x, y):
        return type(x) is type(y) and (torch.equal(x, y) if torch.is_tensor(x) else x == y)

    return [name for name in one | other if not same(one.get(name), other.get(name))]


def flags(settings):
    words = []
    for key, value in settings.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def read_json(path):
    return json.loads(Path(path).read_text())


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    files = [path for path in Path(folder).iterdir() if path.is_file() and path.name != ".lock"]
    return {path.name: path.read_bytes() for path in files}


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_memory(module):
    """For `launch`: writes to the file `peak` how many bytes `train` added at most."""
    unmeasured = module.train

    def measured(args):
        module.make_env(args.env)
        before = resident("VmRSS")
        unmeasured(args)
        Path("peak").write_text(str(resident("VmHWM") - before))

    module.train = measured


def _main(path, words, prepare, environment, folder, log):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, str(Path(path).absolute().parent))  # as Python does for a script
    multiprocessing.set_start_method("fork", force=True)  # the script is no importable module
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    module = load_script(path)
    if prepare:
        prepare(module)
    runs.main(module.Args, module.train, words, module.__doc__)


def launch(path, settings, prepare=None, log="output.txt"):
    """A script as a command, in a process forked from one that has already imported PyTorch."""
    words = flags(settings) if isinstance(settings, dict) else settings
    arguments = (path, words, prepare, dict(os.environ), Path.cwd(), log)
    process = FORKSERVER.Process(target=_main, args=arguments)
    process.start()
    return process


def finish(process, log="output.txt"):
    """Its exit code and output."""
    process.join(300)
    process.kill()
    return process.exitcode, Path(log).read_text()
