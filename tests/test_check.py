"""tools/check.py on users' copies, sound and broken."""

import re
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT, edited
from onefile_rl.tools import check
from onefile_rl.tools._check import every_script, properties

INIT = "        self.updates = nn.Buffer(torch.tensor(0))\n"
TARGET = "target = batch.reward"
LOOP = "        while run.step < args.steps:"
TASK = """
import gymnasium as gym
import numpy as np

class Task(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))
    seeded = True

    def reset(self, seed=None, options=None):
        self.obs = np.random.default_rng(seed if self.seeded else None).random(2, np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action.sum()), False, False, {}

class Wild(Task):
    seeded = False

gym.register("Task-v0", Task, max_episode_steps=2)
gym.register("Wild-v0", Wild, max_episode_steps=2)
"""
# The user's own reader, of a format that nothing else knows
READER = """def read(path):
    table = np.loadtxt(path, np.float32, delimiter=";")
    np.savez(Path(path).with_suffix(".npz"), observations=table[:, :2], actions=table[:, 2:4],
             rewards=table[:, 4], terminals=np.arange(40) % 2, timeouts=np.zeros(40))
    return str(Path(path).with_suffix(".npz"))

def gap("""
MODEL = """        self.model = nn.Linear(obs_dim, obs_dim)
        self.model_optimizer = speed.adam(self.model.parameters(), 1e-2)
"""
MODEL_PHASE = """        for _ in run.phase("model", args.model_rounds):
            batch = buffer.sample(8)
            loss = F.mse_loss(agent.model(batch.obs), batch.next_obs)
            imagined.obs[:8] = agent.model(batch.obs).detach()
            run.advance({"loss": loss.detach(), "norm": speed.descend(agent.model_optimizer, loss)})
"""
WITH_MODEL = [
    ("    delta_coef:", "    model_rounds: Count = 10**9\n    delta_coef:"),
    (INIT, INIT + MODEL),
    ("    with runs.Run(", "    imagined = buffer.sample(8)\n    with runs.Run("),
    ("buffer=buffer", "buffer=buffer, imagined=imagined"),
    ("buffer.sample(args.batch_size)", "Batch(*map(torch.cat, zip(buffer.sample(8), imagined)))"),
]


@pytest.fixture
def complaints():
    Path("mine.py").write_text(TASK)
    np.savetxt("log.csv", np.random.default_rng(0).random((40, 5)), delimiter=";")

    def lines_of(*edits, env="mine:Task-v0", until=None):
        own = [("import sys", "import sys\nimport numpy as np"), ("def gap(", READER)]
        own += [("data.load(args.env, args.dataset,", "data.load(args.env, read(args.dataset),")]
        lines = []
        for line in properties.check(
            edited(Path(), *own, *edits), ["--env", env, "--dataset=log.csv"]
        ):
            lines += [] if line.startswith("ok") else [line]
            if until and until in line:
                break
        return "\n".join(lines)

    return lines_of


def test_a_shipped_script_gets_six_ok_lines_and_leaves_nothing(capsys):
    assert check.check(["ppo_continuous"]), capsys.readouterr().out
    assert [line[:2] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 6
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["offline/bc", "atari/bc_atari", "goal_conditioned/her_ddpg"])
def test_each_kind_of_script_has_a_task_that_needs_no_download(name, tmp_path):
    runs = properties.Runs(ROOT / f"{name}.py", [], tmp_path)
    assert (runs.train("run", stop_after=1) / "checkpoint.pt").exists()


def test_a_copy_with_its_own_reader_a_phase_and_a_second_buffer_passes(complaints):
    assert complaints(*WITH_MODEL, (LOOP, MODEL_PHASE + LOOP), until="reloaded") == ""


def test_a_phase_that_does_not_resume_is_caught(complaints):
    counting = MODEL_PHASE.replace("batch = buffer.sample(8)", "batch = buffer.sample(8); n += 1")
    phase = "        n = 0\n" + counting.replace("batch.next_obs", "n * batch.next_obs")
    assert "FAIL  resuming" in complaints(*WITH_MODEL, (LOOP, phase + LOOP), until="resuming")


def test_a_python_counter_passes_and_is_named_as_slow(complaints):
    counter = (TARGET, f"self.count += 1\n        {TARGET} + self.count")
    found = complaints((INIT, INIT + "        self.count = 0\n"), counter)
    assert re.fullmatch(r"slow  graph replay.*`agent.count`.*\nslow  compiles whole.*", found)


def test_a_task_that_ignores_its_seed_is_no_fault_of_the_script(complaints):
    assert complaints(env="mine:Wild-v0", until="one seed").startswith("skip  one seed")


@pytest.mark.parametrize(
    ("edits", "title"),
    [
        ([(TARGET, "target = undefined")], "it does not train"),
        (
            [("PRESETS:", "speed.descend = lambda _, loss: loss.detach()\nPRESETS:")],
            "reaches real updates",
        ),
        (
            [(TARGET, f"{TARGET} + NOISE"), ("PRESETS:", "NOISE = np.random.rand()\nPRESETS:")],
            "one seed",
        ),
        (
            [
                (
                    INIT,
                    f"{INIT}        m = transitions.obs.mean()\n        self.f = lambda x: x - m\n",
                ),
                ("return self.actor(obs)", "return self.actor(self.f(obs))"),
            ],
            "reloaded policy",
        ),
    ],
)
def test_faults_are_caught(complaints, edits, title):
    assert complaints(*edits, until=title).startswith(f"FAIL  {title}")


def rows_of(output):
    lines = [line for line in output.splitlines() if line.startswith("|")]
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(heading, row, strict=True)) for row in rows]


def test_the_table_shows_agreement_and_times_and_a_disagreement_fails(monkeypatch, capsys):
    """The compiler builds no C++. In this copy, a compiled update learns something else."""
    monkeypatch.setenv("ONEFILE_RL_TRACE", "1")
    text = (ROOT / "offline/bc.py").read_text()
    other = "buffer.sample(args.batch_size // (1 + torch.compiler.is_compiling()))"
    Path("other.py").write_text(text.replace("buffer.sample(args.batch_size)", other))
    assert not check.check(["--all", "--device", "cpu", "--jobs", "1", "other.py"])
    output = capsys.readouterr().out
    (row,) = rows_of(output)
    cells = [row[column] for column in every_script.AGREEMENTS]
    assert cells == ["ok", "exact", "**FAIL**", "ok"] and float(row["Eager, ms"]) > 0
    assert "FAIL  other.py, compiled: its weights are" in output
