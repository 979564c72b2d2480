"""Ideas as a researcher writes them in a copy. test_idea_beta_policy.py has one for PPO."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import ROOT, differences, edited, load_script, metrics, outcome, read_json, train
from onefile_rl import runs

TASK = "toy_tasks:Steer-v0"
PARENT = "offline/custom_adroit.py"
TOP = "Metrics = dict[str, Tensor]\n"
INIT = "        self.updates = nn.Buffer(torch.tensor(0))\n"
ACT = "    def act(self, obs: Tensor) -> Tensor:\n        return self.actor(obs)\n"
COUNT = "        self.updates.add_(1)\n"
COLUMNS = "        columns = [torch.from_numpy("
LOOP = "            if run.evaluation_due():\n"
IMPORTS = TOP, f"{TOP}import collections, random, types\nimport numpy as np\n"


def diffs_in(page):
    def side(diff, other):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)

    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [(side(diff, "+"), side(diff, "-")) for diff in diffs]


CHUNKS = [
    (
        COLUMNS,
        """        ends = dataset.lengths.cumsum().repeat(dataset.lengths) - 1
        rows = np.minimum(np.arange(len(ends))[:, None] + np.arange(3), ends[:, None])
        dataset.columns["chunk"] = dataset.columns["action"][rows]
"""
        + COLUMNS,
    ),
    ("    reward: Tensor\n", "    reward: Tensor\n    chunk: Tensor\n"),
    (
        INIT,
        INIT
        + """        self.chunker = nn.Linear(obs_dim, transitions.chunk.shape[1] * action_dim)
        self.chunk_optimizer = speed.adam(self.chunker.parameters(), args.actor_lr)
        self.queue = []
""",
    ),
    (
        ACT,
        """    def reset(self):
        self.queue.clear()

    def act(self, obs):
        if not self.queue:
            self.queue += self.chunker(obs).tanh().chunk(3, -1)
        return self.queue.pop(0)
""",
    ),
    (
        COUNT,
        COUNT
        + """        chunk_loss = F.mse_loss(self.chunker(obs).tanh(), batch.chunk.flatten(1))
        speed.descend(self.chunk_optimizer, chunk_loss)
""",
    ),
]

SAMPLES = [
    (
        ACT,
        """    def act(self, obs):
        mean = self.actor(obs)
        return mean + 0.1 * np.random.rand() * self.actor.log_std.exp() * torch.randn_like(mean)
""",
    )
]

DRAFT = [
    (
        "self.value_optimizer = speed.adam(self.value.parameters(), args.value_lr)",
        """self.value_optimizer = torch.optim.AdamW(self.value.parameters(), args.value_lr)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.value_optimizer, 5, 0.5)
        self.count, self.best, self.losses = 0, None, []
        self.rng = np.random.default_rng(args.seed)""",
    ),
    (
        "value_grad = speed.descend(self.value_optimizer, value_loss)",
        """self.value_optimizer.zero_grad()
        (value_loss * (1 + self.rng.random() + self.count / 10 + sum(self.losses[-3:]))).backward()
        self.value_optimizer.step()
        self.scheduler.step()
        self.count += 1
        self.losses.append(value_loss.item())
        loss = value_loss.detach()
        self.best = loss if self.best is None else torch.minimum(self.best, loss)
        value_grad = self.best.reshape(1, 1)""",
    ),
]

IDEAS = {
    "n-step and priorities": diffs_in("docs/guide.md"),
    "model phase": [
        *diffs_in("docs/own-ideas.md"),
        ("] = 1000  # updates of", "] = 12  # updates of"),
    ],
    "chunks": CHUNKS,
    "samples": SAMPLES,
    "draft": DRAFT,
}


def copy_with(*edits):
    return edited(Path.cwd(), IMPORTS, *edits, name=PARENT)


def resumes_exactly(path, *stops):
    for turns in stops:
        assert not (train(path, env=TASK, stop_after=turns) / "result.json").exists()
    return differences(outcome(train(path, env=TASK)), outcome(Path("whole"))) == []


def reloads(run):
    own = load_script(run / "script.py")
    args, _ = runs.load_settings(run, own.Args)
    played = own.evaluate(own.load_policy(run), args, 1)
    return played["returns"] == read_json(run / "result.json")["returns"]


@pytest.mark.parametrize("idea", IDEAS)
def test_an_idea_trains_resumes_exactly_replays_and_reloads(idea, monkeypatch, capsys):
    path = copy_with(*IDEAS[idea])
    whole = train(path, "whole", env=TASK)
    monkeypatch.setenv("ONEFILE_RL_CPU_GRAPH", "1")
    assert resumes_exactly(path, 7, 6, 9)
    output = capsys.readouterr().out
    assert output.count("eagerly") == 5 * (idea == "draft") and "warning" not in output
    Path("made-up.hdf5").unlink()
    assert reloads(whole)


def test_priorities_are_saved_and_the_dataset_is_not():
    saved = torch.load(
        train(copy_with(*IDEAS["n-step and priorities"]), env=TASK) / "checkpoint.pt"
    )
    assert [name for name in saved["agent"] | saved["python"] if "buffer" in name] == [
        "(buffer).priority"
    ]


def test_the_guides_returns_stop_at_the_end_of_an_episode():
    module = load_script(copy_with(*IDEAS["n-step and priorities"]))
    row = np.arange(5, dtype=np.float32)
    columns = dict.fromkeys(["obs", "action", "next_action"], row[:, None])
    columns |= dict(reward=10**row, next_obs=row[:, None] + 1, terminal=np.float32(row == 4))
    args = module.Args(discount=0.5)
    buffer = module.Buffer(SimpleNamespace(columns=columns, lengths=np.array([2, 3])), args, "cpu")
    torch.manual_seed(0)
    rows, batch = buffer.sample_by_priority(args)
    found = torch.column_stack([rows, batch.reward, batch.next_obs, 0.5 * (1 - batch.terminal)])
    expected = [[0, 6, 2, 0.25], [1, 10, 2, 0.5], [2, 3100, 5, 0], [3, 6000, 5, 0], [4, 1e4, 5, 0]]
    assert found.unique(dim=0).tolist() == expected


def test_a_phase_is_logged_once_and_another_run_starts_from_its_model():
    path = copy_with(*IDEAS["model phase"])
    assert torch.load(train(path, env=TASK, stop_after=7) / "checkpoint.pt")["phases"] == {
        "model": 7
    }
    first = train(path, env=TASK)
    assert [row["step"] for row in metrics(first) if "model/loss" in row] == list(range(1, 13))

    settings = dict(env=TASK, seed=1, model_steps=0, init="run")
    second = outcome(train(path, "second", init_parts=("model",), **settings))
    alone = outcome(train(path, "alone", **settings | dict(init=None)))
    model, actor = "['agent']['model.weight']", "['agent']['actor.net.0.weight']"
    assert torch.equal(second[model], outcome(first)[model])
    assert torch.dist(second[actor], alone[actor]) < torch.dist(
        second[actor], outcome(first)[actor]
    )
    with pytest.raises(runs.UserError, match=r"modle is no part of this agent, which has .*model"):
        train(path, "third", init_parts=("modle",), **settings)


def test_a_phase_that_breaks_early_or_repeats_in_the_main_loop_resumes_exactly():
    fit = "run.advance(agent.fit_model(buffer.sample(args.batch_size)))\n"
    again = f"""            for _ in run.phase("again", 3 * (run.step // 8)):
                {fit}"""
    edits = (fit, f"{fit}            if _ == 5:\n                break\n"), (LOOP, again + LOOP)
    path = copy_with(*IDEAS["model phase"], *edits)
    train(path, "whole", env=TASK)
    assert resumes_exactly(path, 5, 11, 10)


@pytest.mark.parametrize("idea", ["samples", "chunks"])
def test_evaluation_is_the_same_in_any_number_of_processes_and_leaves_training_alone(idea):
    path = copy_with(*IDEAS[idea])
    settings = dict(env=TASK, final_eval_episodes=5)
    other = outcome(train(path, "other", eval_workers=3, eval_every=5, **settings))
    assert differences(other, outcome(train(path, **settings))) == ["metrics.jsonl"]
    assert len(set(other["the final returns"])) == 5


def added(init, update):
    lines = ["".join(f"        {line}\n" for line in block) for block in (init, update)]
    return copy_with((INIT, INIT + lines[0]), (COUNT, COUNT + lines[1]))


NUDGE = "self.value[0].bias.data.add_(1e-2 * float({}))"
STATES = {
    "a tensor for each row": (
        "torch.ones(len(transitions.obs))",
        "self.x.mul_(0.9)",
        "self.x.sum()",
    ),
    "a tensor that grows": (
        "torch.zeros(0)",
        "self.x = torch.cat([self.x, q[:1]])",
        "self.x.sum()",
    ),
    "an array": ("np.zeros(3)", "self.x += 0.1", "self.x.sum()"),
    "a bounded queue": ("collections.deque(maxlen=3)", "self.x.append(q[0])", "sum(self.x)"),
    "a dictionary": ("collections.Counter()", "self.x[1, 'k'] += 1", "self.x[1, 'k']"),
    "an object": ("types.SimpleNamespace(n=0)", "self.x.n += 1", "self.x.n"),
    "a late attribute": ("0", "self.y = getattr(self, 'y', 0) + 1", "self.y"),
    "a setting": ("0", "args.beta *= 0.9", "args.beta"),
    "PyTorch's generator": ("torch.Generator()", "pass", "torch.rand((), generator=self.x)"),
    "the global generators": ("0", "pass", "np.random.rand() + random.random()"),
    "SGD": (
        "torch.optim.SGD(self.value.parameters(), 0.01, momentum=0.9)",
        "speed.descend(self.x, self.value(obs).square().mean())",
        "0",
    ),
}


@pytest.mark.parametrize("kind", STATES)
def test_any_state_resumes_exactly_and_loads_without_its_data(kind):
    first, update, value = STATES[kind]
    path = added([f"self.x = {first}"], [update, NUDGE.format(value)])
    assert reloads(train(path, "whole", env=TASK))
    assert resumes_exactly(path, 20)


@pytest.mark.parametrize(
    "change",
    [
        "buffer.transitions.reward.data[run.step] += 1",
        "buffer.transitions.reward.numpy()[run.step] += 1",
        "np.random.shuffle(buffer.transitions.obs.numpy())",
    ],
)
def test_a_buffer_that_changes_behind_pytorchs_back_resumes_exactly(change):
    path = copy_with((LOOP, f"            {change}\n{LOOP}"))
    train(path, "whole", env=TASK)
    assert resumes_exactly(path, 20)


def test_a_checksum_notices_a_swap_anywhere_in_a_large_tensor():
    tensor = torch.arange(9999.0)
    sums = {runs.state.checksum(tensor)}
    for one, other in [(0, 2), (0, 2042), (9997, 9998)]:
        tensor[[one, other]] = tensor[[other, one]]
        sums.add(runs.state.checksum(tensor))
    assert len(sums) == 4


@pytest.mark.parametrize("stop_after", [16, 20])
@pytest.mark.parametrize("setting", ["args.beta", "agent.value_optimizer.param_groups[0]['lr']"])
def test_a_schedule_in_a_local_variable_is_noticed_on_resume(setting, stop_after):
    start = "    update = speed.accelerate("
    schedule = f"            scale *= 0.99\n            {setting} = scale\n"
    path = copy_with((start, f"    scale = 0.1\n{start}"), (LOOP, schedule + LOOP))
    train(path, env=TASK, stop_after=stop_after)
    with pytest.raises(runs.UserError, match=r"cannot resume exactly.*local or global variable"):
        train(path, env=TASK)
    result = read_json(train(path, env=TASK, resume=True) / "result.json")
    assert result["resumed_with_changes"][0]["step"] == stop_after


def test_a_number_taken_from_the_data_reaches_the_reloaded_policy():
    mean = f"{INIT}        self.mean = transitions.obs.mean().item()\n"
    assert reloads(
        train(copy_with((INIT, mean), ("actor(obs)", "actor(obs - self.mean)")), env=TASK)
    )


def test_what_cannot_be_saved_or_logged_is_named_once(capsys):
    extra = '"one": q[:1, None], "many": q, "word": "x", "numpy": np.float32([2]), "value_loss":'
    ticks = f"{INIT}        self.ticks = iter(range(9))\n"
    row = metrics(train(copy_with((INIT, ticks), ('"value_loss":', extra)), env=TASK))[0]
    assert row["train/numpy"] == 2 and "train/one" in row and "train/many" not in row
    output = capsys.readouterr().out
    names = ("`ticks` cannot be saved", "train/many", "train/word")
    assert [output.count(name) for name in names] == [1, 1, 1]
