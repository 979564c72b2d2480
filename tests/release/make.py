"""Make ccd3644.tar.xz, which tests/test_release.py reads, with the code of that release.

    git worktree add ../release ccd3644 && make -C ../release install
    ../release/.venv/bin/python tests/release/make.py

Each release's own tests/release/make.py made the archive of the one before it. In each archive:

    finished/       made-up data, and a run of each of COMMANDS in its default folder
    interrupted/    the same commands, stopped by a signal halfway
    sweep/          one run finished, one interrupted and one not started
    *-report/       the tables that tools/report.py made of finished/ and of sweep/
    acted.npz       observations, and the actions that each finished policy gave for them
    recorded.hdf5   what tools/play.py --record wrote
    my_idea.py      a user's copy of tc_iql_adroit.py
    index.json      the commands and folders

From 31e3672 on there are also policy.pt2 from tools/play.py --export, and converted.hdf5 from
tools/convert.py. ccd3644 has runs of edited copies in copies/. A sweep stores absolute paths, for
whose start the archive has @HERE@.
"""

import contextlib
import gzip
import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import torch

from onefile_rl import runs
from onefile_rl.tools import play, report
from onefile_rl.tools._scripts.shipped import ROOT, load_script

OUT = Path(__file__).resolve().parent
# The algorithms' settings stay at their defaults, so that a test notices when a later one moves
SMALL = "--hidden-dim 16 --device cpu --eval-episodes 1 --final-eval-episodes 2 --log-every 4"
OFFLINE = f"--steps 24 --eval-every 10 --batch-size 32 {SMALL}"
PENDULUM = f"--env Pendulum-v1 --dataset pendulum.hdf5 {OFFLINE}"
ON_POLICY = (
    "--env Pendulum-v1 --steps 512 --eval-every 192 --rollout-steps 64 --epochs 2 "
    f"--num-minibatches 4 {SMALL}"
)
COMMANDS = {
    "offline/tc_iql_adroit.py": f"--env pen --dataset pen.hdf5 {OFFLINE}",
    "offline/rebrac.py": PENDULUM,
    "offline/dt.py": f"{PENDULUM} --warmup-steps 2 --num-layers 1 --time-entries 40",
    "offline/iql_finetune.py": f"{PENDULUM} --offline-steps 6 --buffer-size 100",
    "online/ppo_continuous.py": ON_POLICY,
    "online/rpo_continuous.py": ON_POLICY,
    "online/sac_continuous.py": f"--env Pendulum-v1 --warmup-steps 4 {OFFLINE}",
    "atari/cql_atari.py": f"--env breakout --dataset frames --eval-max-frames 80 {OFFLINE}",
    "goal_conditioned/gcbc.py": PENDULUM,
    "goal_conditioned/her_ddpg.py": (
        "--env FetchReach-v4 --steps 300 --eval-every 150 --num-envs 1 --updates-per-cycle 2 "
        f"--buffer-size 120 --batch-size 32 {SMALL}"
    ),
}
SWEEP = (
    "--scripts iql --envs Pendulum-v1=pendulum.hdf5 --seeds 0 1 2 --out sweep --workers 1 "
    f"--threads 1 -- --steps 200 --eval-every 50 --batch-size 32 {SMALL} --log-every 50"
)
IDEA = {
    "    steps: Count": "    smooth_coef: Weight = 0.1  # keeps actions steady\n    steps: Count",
    "        self.actor_lr.fill_(": (
        '        terms["smooth_loss"] = F.mse_loss(self.actor(batch.next_obs), self.actor(obs))\n'
        '        actor_loss = actor_loss + args.smooth_coef * terms["smooth_loss"]\n'
        "        self.actor_lr.fill_("
    ),
}
# Copies whose policies differ from their parents', through a module that uses the package too
HELPER = "from onefile_rl.tasks import online\n\nmake_env = online.make_env\nGAIN = 0.5\n"
COPIES = {
    "online/ppo_continuous.py": {
        "make_env = online.make_env": "from mine import make_env",
        "nn.Tanh()": "nn.Softsign()",
    },
    "offline/iql_finetune.py": {
        "make_env = tasks.make_env": "from mine import GAIN\nmake_env = tasks.make_env",
        "return self.actor(self.normalize(obs))": "return GAIN * self.actor(self.normalize(obs))",
    },
}


def blocky_frames(*shape):
    """Random frames that compress well."""
    coarse = np.random.default_rng(0).integers(2, size=(*shape, 4, 4), dtype=np.uint8)
    return 255 * coarse.repeat(21, -1).repeat(21, -2)


def random_play(name, episodes=3, length=15):
    """In D4RL's layout."""
    env = load_script(ROOT / "offline/bc.py").make_env(name)
    env.action_space.seed(0)
    rows = []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for step in range(length):
            action = env.action_space.sample()
            next_obs, reward, *_ = env.step(action)
            rows.append((np.float32(obs), action, reward, False, step == length - 1))
            obs = next_obs
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def write_data(folder):
    folder.mkdir()
    for name, env in dict(pen="pen", pendulum="Pendulum-v1").items():
        with h5py.File(folder / f"{name}.hdf5", "w") as file:
            file.update(random_play(env))
    rng = np.random.default_rng(0)
    rows = dict(observation=blocky_frames(60), action=rng.integers(3, size=60))
    rows |= dict(reward=rng.normal(size=60), terminal=np.arange(60) % 25 == 24)
    (folder / "frames").mkdir()
    for column, array in rows.items():
        with gzip.open(folder / f"frames/$store$_{column}_ckpt.0.gz", "wb") as file:
            np.save(file, array)


def thin_encoder(script):
    """Start all but three channels of each convolution at zero. They get no gradient and stay
    there, so a checkpoint of 2 MB compresses to 50 kB. The rest start large, so that the action
    depends on the frames."""

    class Encoder(script.Encoder):
        @torch.no_grad()
        def __init__(self, hidden_dim):
            super().__init__(hidden_dim)
            for conv in self.convs:
                conv.weight[3:] = 0
                conv.weight[:, 3:] = 0
                conv.weight *= 8
                conv.bias.zero_()
            by_channel = self.linear.weight.view(hidden_dim, -1, 64)
            by_channel[..., 3:] = 0
            by_channel -= by_channel.mean(1, keepdim=True)
            by_channel *= 8

    script.Encoder = Encoder


class StopsHalfway(runs.Run):
    def advance(self, *arguments, **options):
        if self.step >= self.args.steps / 2:
            signal.raise_signal(signal.SIGUSR1)
        super().advance(*arguments, **options)


def train(name, folder, interrupt, path=None):
    """Returns the run's folder, relative to `folder`."""
    script = load_script(path or ROOT / name)
    if name.startswith("atari/"):
        thin_encoder(script)
    stopping = mock.patch.object(runs, "Run", StopsHalfway if interrupt else runs.Run)
    with contextlib.chdir(folder), contextlib.suppress(SystemExit), stopping:
        script.train(runs.parse(script.Args, COMMANDS[name].split()))
    (run,) = folder.glob(f"runs/{Path(name).stem}/*/seed0-*")
    assert (run / "checkpoint.pt").exists()
    assert (run / "result.json").exists() != interrupt
    return run.relative_to(folder)


def act(name, run):
    """Arrays for acted.npz."""
    script = load_script(ROOT / name)
    policy = script.load_policy(run)
    spaces = runs.load_settings(run, script.Args)[1]
    rng = np.random.default_rng(0)
    if name.startswith("atari/"):
        candidates = blocky_frames(500, 4)
        actions = policy(candidates)
        assert len(set(actions)) > 1
        obs = np.concatenate([candidates[actions == action][:4] for action in np.unique(actions)])
    else:
        obs = rng.normal(size=(8, spaces["obs_dim"])).astype(np.float32)
    if not name.startswith("goal_conditioned/"):
        torch.manual_seed(0)  # for a policy that samples
        return {f"{name}:obs": obs, f"{name}:actions": policy(obs)}
    goals = rng.normal(size=(8, spaces["goal_dim"])).astype(np.float32)
    arrays = {
        f"{name}:obs": obs,
        f"{name}:goals": goals,
        f"{name}:actions": policy({"observation": obs, "desired_goal": goals}),
    }
    if (run / "actor.pt").exists():
        actor = load_script(ROOT / "goal_conditioned/her_actor.py").HERActor.load(run / "actor.pt")
        arrays["actor.pt:actions"] = actor.get_action(obs, goals)
    return arrays


def report_figures(folder):
    """The report's tables, beside the folder."""
    out = folder.with_name(f"{folder.name}-report")
    report.write(folder)
    (folder / "report").rename(out)
    for path in out.iterdir():
        if path.name not in ("runs.csv", "scores.csv"):
            path.unlink()


def half_a_sweep(root):
    shutil.copy(root / "finished/pendulum.hdf5", root)
    command = [sys.executable, "-B", ROOT / "tools/sweep.py", *SWEEP.split()]
    process = subprocess.Popen(command, cwd=root)
    while not any(root.glob("sweep/iql/*/seed1-*/checkpoint.pt")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 75
    assert len(list(root.glob("sweep/iql/*/*/result.json"))) == 1
    report_figures(root / "sweep")
    for path in [*root.glob("sweep/**/*.json"), *root.glob("sweep/**/*.log")]:
        text = path.read_text().replace(str(root), "@HERE@")
        path.write_text(text.replace(f'"{socket.gethostname()}"', '"localhost"'))
    for path in root.glob("sweep/**/checkpoint.pt"):
        state = torch.load(path)
        for key in ("args.dataset", "args.run_dir"):
            state["python"][key] = state["python"][key].replace(str(root), "@HERE@")
        torch.save(state, path)


def convert(root):
    """From Gymnasium's names."""
    names = ("obs", "action", "reward", "terminated", "truncated")
    np.savez(root / "raw.npz", **dict(zip(names, random_play("Pendulum-v1").values(), strict=True)))
    command = [sys.executable, "-B", ROOT / "tools/convert.py", "raw.npz", "--out"]
    subprocess.run([*command, "converted.hdf5"], cwd=root, check=True)
    (root / "raw.npz").unlink()


def users_copy(name, edits, path):
    text = (ROOT / name).read_text()
    for old, new in edits.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text)


def runs_of_copies(root):
    """Only the run folders are kept, so they must hold all of the user's code."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "work")
        write_data(folder)
        (folder / "mine.py").write_text(HELPER)
        sys.path.append(str(folder))
        for name, edits in COPIES.items():
            path = folder / Path(name).name
            users_copy(name, edits, path)
            shutil.copytree(folder / train(name, folder, False, path), root / "copies" / path.stem)


def pack(root, archive):
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            if path.suffix == ".pyc":
                continue
            content = path.read_bytes()
            for private in (root, ROOT, OUT, Path(sys.prefix)):
                assert bytes(private) not in content, f"{path} names {private}"
            entry = tarfile.TarInfo(str(path.relative_to(root)))
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def make(root):
    write_data(root / "finished")
    write_data(root / "interrupted")
    index, acted = {}, {}
    for name, command in COMMANDS.items():
        folder = train(name, root / "finished", interrupt=False)
        assert train(name, root / "interrupted", interrupt=True) == folder
        index[name] = {"command": command, "folder": str(folder)}
        acted |= act(name, root / "finished" / folder)
    np.savez(root / "acted.npz", **acted)
    (root / "index.json").write_text(json.dumps({"runs": index, "sweep": SWEEP}, indent=2))

    with contextlib.chdir(root / "finished"):
        run = Path(index["offline/rebrac.py"]["folder"])
        options = play.Options(run, 2, record=root / "recorded.hdf5", export=root / "policy.pt2")
        play.play(options)
    report_figures(root / "finished")
    half_a_sweep(root)
    convert(root)
    users_copy("offline/tc_iql_adroit.py", IDEA, root / "my_idea.py")
    runs_of_copies(root)
    pack(root, OUT / "ccd3644.tar.xz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch).resolve())
