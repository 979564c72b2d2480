import argparse
import functools
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tyro._unsafe_cache

from _scripts.shipped import ROOT, SCRIPTS, load_script

OFFLINE = [name for name in SCRIPTS if name.startswith("offline/")]
ONLINE = [name for name in SCRIPTS if name.startswith("online/")]
ATARI = [name for name in SCRIPTS if name.startswith("atari/")]
TC_IQL = "offline/tc_iql_adroit.py"
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["torch._dynamo", "tensorboard", "gymnasium_robotics", "h5py", "tyro"])
# Under pytest, tyro audits its cache at random, and trips over Usual(0.99) == 0.99. The parse is right either way.
tyro._unsafe_cache.sys = argparse.Namespace(modules=())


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
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def read_json(path):
    return json.loads(Path(path).read_text())


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file() and path.name != ".lock"}


def load(path, env="Pendulum-v1", module=None):
    module = module or script()
    return module.load_dataset(module.Args(env=env, dataset=path and str(path)), torch.device("cpu"))


linux_only = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's memory counters")


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_memory(module):
    """For `launch`: writes to the file `peak` how many bytes `train` added to the process at most."""
    train = module.train

    def measured(args):
        module.make_env(args.env)
        before = resident("VmRSS")
        train(args)
        Path("peak").write_text(str(resident("VmHWM") - before))

    module.train = measured


def _main(path, words, prepare, environment, folder, log):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # the script is no importable module
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    module = load_script(path)
    sys.argv = [str(path), *words]
    if prepare:
        prepare(module)
    module.main()


def launch(path, settings, prepare=None, log="output.txt"):
    """A script's `main` in a process of its own, forked from one that has already imported PyTorch."""
    process = FORKSERVER.Process(target=_main, args=(path, flags(settings), prepare, dict(os.environ), Path.cwd(), log))
    process.start()
    return process


def finish(process, log="output.txt"):
    """Its exit code and output."""
    process.join(300)
    process.kill()
    return process.exitcode, Path(log).read_text()
