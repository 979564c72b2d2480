"""Make fixtures.tar.xz and names.json, which tests/test_release.py reads, with the code of the first release.

    git worktree add ../first-release 24db3d4
    python tests/release/make.py ../first-release

In the archive:

    finished/      made-up data, and a run of each of COMMANDS in its default folder
    interrupted/   the same commands, stopped by a signal halfway
    sweep/         one run finished, one interrupted and one not started
    *-report/      the tables that tools/report.py made of finished/ and of sweep/
    acted.npz      observations, and the actions that each finished policy and actor.pt gave for them
    recorded.hdf5  what tools/play.py --record wrote
    my_idea.py     a user's copy of tc_iql_adroit.py
    index.json     the commands and folders

A sweep stores absolute paths. The archive has @HERE@ in place of the folder that it was made in.
"""

import ast
import contextlib
import io
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import tyro

OUT = Path(__file__).resolve().parent
CHECKOUT = Path(sys.argv[1]).resolve()
sys.path.insert(0, str(CHECKOUT / "tools"))
sys.dont_write_bytecode = True

import made_up  # noqa: E402
from shipped import SCRIPTS, load_script  # noqa: E402

import play  # noqa: E402
import report  # noqa: E402

# Every setting of the algorithms stays at its default, so that a test notices when a later default replaces it
SMALL = "--hidden-dim 16 --device cpu --eval-episodes 1 --final-eval-episodes 2 --log-every 4"
OFFLINE = f"--steps 24 --eval-every 10 {SMALL}"
ATARI = f"--env breakout --dataset frames --batch-size 4 --eval-max-frames 80 {OFFLINE}"
COMMANDS = {
    "offline/tc_iql_adroit.py": f"--env pen --dataset pen.hdf5 --batch-size 32 {OFFLINE}",
    "offline/rebrac.py": f"--env Pendulum-v1 --dataset pendulum.hdf5 {OFFLINE}",
    "online/ppo_continuous.py": (
        f"--env Pendulum-v1 --steps 512 --eval-every 192 --rollout-steps 64 --epochs 2 --num-minibatches 4 {SMALL}"
    ),
    "atari/diql_atari.py": ATARI,
    "atari/dciql_atari.py": ATARI,
    "goal_conditioned/her_ddpg.py": (
        "--env FetchReach-v4 --steps 300 --eval-every 150 --num-envs 1 --updates-per-cycle 2 --buffer-size 120 "
        f"--batch-size 32 {SMALL}"
    ),
}
SWEEP = (
    "--scripts iql --envs Pendulum-v1=pendulum.hdf5 --seeds 0 1 2 --out sweep --workers 1 --threads 1 "
    f"-- --steps 200 --eval-every 50 --batch-size 32 {SMALL} --log-every 50"
)
IDEA = {
    "class Args:\n": "class Args:\n    smooth_coef: Weight = 0.1  # weight of the term that keeps actions steady\n",
    "        self.actor_lr.fill_(": (
        '        terms["smooth_loss"] = (self.actor(s2) - self.actor(s)).square().mean()\n'
        '        actor_loss = actor_loss + args.smooth_coef * terms["smooth_loss"]\n'
        "        self.actor_lr.fill_("
    ),
}


def blocky_frames(*shape):
    """Random frames that compress well."""
    coarse = np.random.default_rng(0).integers(2, size=(*shape, 4, 4), dtype=np.uint8)
    return 255 * coarse.repeat(21, -1).repeat(21, -2)


def write_data(folder):
    folder.mkdir()
    make_env = load_script(CHECKOUT / "offline/bc.py").make_env
    made_up.write_hdf5(folder / "pen.hdf5", made_up.transitions(make_env("pen"), (20, 9, 15)))
    made_up.write_hdf5(folder / "pendulum.hdf5", made_up.transitions(make_env("Pendulum-v1")))
    made_up.write_shard(folder / "frames", made_up.atari_rows() | {"observation": blocky_frames(60)})


def thin_encoder(script):
    """Start all but three channels of each convolution at zero. They get no gradient and stay there, so a checkpoint
    of 2 MB compresses to 50 kB. The rest start large, so that the action depends on the frames."""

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


def stop_halfway(script):
    class Run(script.Run):
        def advance(self, *arguments):
            if self.step >= self.args.steps / 2:
                signal.raise_signal(signal.SIGUSR1)
            super().advance(*arguments)

    script.Run = Run


def train(name, folder, interrupt):
    """Returns the run's folder, relative to `folder`."""
    script = load_script(CHECKOUT / name)
    if name.startswith("atari/"):
        thin_encoder(script)
    if interrupt:
        stop_halfway(script)
    with contextlib.chdir(folder), contextlib.suppress(SystemExit):
        script.train(tyro.cli(script.Args, args=COMMANDS[name].split()))
    (run,) = folder.glob(f"runs/{Path(name).stem}/*/seed0-*")
    assert (run / "checkpoint.pt").exists()
    assert (run / "result.json").exists() != interrupt
    return run.relative_to(folder)


def act(name, run):
    """Arrays for acted.npz."""
    script = load_script(CHECKOUT / name)
    policy = script.load_policy(run)
    spaces = script.load_settings(run)[1]
    rng = np.random.default_rng(0)
    if name.startswith("atari/"):
        candidates = blocky_frames(500, 4)
        actions = policy(candidates)
        assert len(set(actions)) > 1
        obs = np.concatenate([candidates[actions == action][:4] for action in np.unique(actions)])
    else:
        obs = rng.normal(size=(8, spaces["obs_dim"])).astype(np.float32)
    if not name.startswith("goal_conditioned/"):
        return {f"{name}:obs": obs, f"{name}:actions": policy(obs)}
    goals = rng.normal(size=(8, spaces["goal_dim"])).astype(np.float32)
    actor = load_script(CHECKOUT / "goal_conditioned/her_actor.py").HERActor.load(run / "actor.pt")
    return {
        f"{name}:obs": obs,
        f"{name}:goals": goals,
        f"{name}:actions": policy({"observation": obs, "desired_goal": goals}),
        "actor.pt:actions": actor.get_action(obs, goals),
    }


def report_figures(folder):
    """The report's tables, beside the folder."""
    out = folder.with_name(f"{folder.name}-report")
    report.write(folder, out=out)
    for path in out.iterdir():
        if path.suffix not in (".csv", ".md"):
            path.unlink()


def half_a_sweep(root):
    shutil.copy(root / "finished/pendulum.hdf5", root)
    process = subprocess.Popen([sys.executable, "-B", CHECKOUT / "tools/sweep.py", *SWEEP.split()], cwd=root)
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


def users_copy(path):
    text = (CHECKOUT / "offline/tc_iql_adroit.py").read_text()
    for old, new in IDEA.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    path.write_text(text)


def defined_names(text):
    names = set()
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names |= {part.id for part in ast.walk(target) if isinstance(part, ast.Name)}
    return names


def list_names():
    """For each script, the top-level names that users were given, and the others."""
    manual = "".join(page.read_text() for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")])
    documented = set(re.findall(r"`(\w+)(?:\([^`]*\))?`", manual)) | {"UserError", "main"}
    names = {}
    for name in [*SCRIPTS, "goal_conditioned/her_actor.py"]:
        text = (CHECKOUT / name).read_text()
        head = text.partition("\n# ====")[0]
        used = {node.id for node in ast.walk(ast.parse(head)) if isinstance(node, ast.Name)}
        public = defined_names(text) & (defined_names(head) | used | documented)
        names[name] = {"public": " ".join(sorted(public)), "other": " ".join(sorted(defined_names(text) - public))}
    return names


def pack(root, archive):
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            content = path.read_bytes()
            for private in (root, CHECKOUT, OUT, Path(sys.prefix)):
                assert bytes(private) not in content, f"{path} names {private}"
            entry = tarfile.TarInfo(str(path.relative_to(root)))
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def make(root):
    write_data(root / "finished")
    write_data(root / "interrupted")
    runs, acted = {}, {}
    for name, command in COMMANDS.items():
        folder = train(name, root / "finished", interrupt=False)
        assert train(name, root / "interrupted", interrupt=True) == folder
        runs[name] = {"command": command, "folder": str(folder)}
        acted |= act(name, root / "finished" / folder)
    np.savez(root / "acted.npz", **acted)
    (root / "index.json").write_text(json.dumps({"runs": runs, "sweep": SWEEP}, indent=2))

    recording = root / "finished" / runs["offline/rebrac.py"]["folder"]
    play.play(load_script(recording / "script.py"), play.Options(recording, 2, record=root / "recorded.hdf5"))
    report_figures(root / "finished")
    half_a_sweep(root)
    users_copy(root / "my_idea.py")
    pack(root, OUT / "fixtures.tar.xz")
    (OUT / "names.json").write_text(json.dumps(list_names(), indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch).resolve())
