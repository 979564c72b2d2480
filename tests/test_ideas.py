"""Ideas as a researcher writes them, in the head of a copy. test_idea_beta_policy.py has one for PPO."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import check
import play
from _scripts.blocks import split
from _scripts.shipped import ROOT, load_script
from check import Checker, differences, outcome
from helpers import TC_IQL, edited, metrics, read_json, script

TASK = "toy_tasks:Steer-v0"
INIT = "        self.updates = nn.Buffer(torch.tensor(0))\n"
ACT = "    def act(self, obs: Tensor) -> Tensor:\n        return self.actor(obs)\n"
COUNT = "        self.updates.add_(1)\n"
LAST_FIELD = "    terminal: Tensor\n"
COLUMNS = "    return Dataset(Batch(**columns), returns, lengths, spaces, source)\n"


def guides_idea():
    """The n-step returns and prioritised sampling of the guide, from its diffs."""

    def side(diff, other):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)

    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    return [(side(diff, "+"), side(diff, "-")) for diff in diffs]


CHUNKS = [
    (
        COLUMNS,
        """    ends = torch.tensor(lengths.cumsum().repeat(lengths) - 1, device=device)
    rows = torch.arange(len(ends), device=device)[:, None] + torch.arange(3, device=device)
    rows = torch.minimum(rows, ends[:, None])
    columns["chunk"] = columns["action"][rows]
"""
        + COLUMNS,
    ),
    (LAST_FIELD, LAST_FIELD + "    chunk: Tensor\n"),
    (
        INIT,
        INIT
        + """        self.chunker = mlp(obs_dim, actor_hidden, data.chunk.shape[1] * action_dim)
        self.chunk_optimizer = adam(self.chunker.parameters(), args.actor_lr)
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
        COUNT + "        descend(self.chunk_optimizer, F.mse_loss(self.chunker(s).tanh(), batch.chunk.flatten(1)))\n",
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
        "self.value_optimizer = adam(self.value.parameters(), args.value_lr)",
        """self.value_optimizer = torch.optim.AdamW(self.value.parameters(), args.value_lr)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.value_optimizer, 5, 0.5)
        self.count, self.best, self.losses = 0, None, []
        self.rng = np.random.default_rng(args.seed)""",
    ),
    (
        "value_grad = descend(self.value_optimizer, value_loss)",
        """self.value_optimizer.zero_grad()
        (value_loss * (1 + self.rng.random() + self.count / 10 + sum(self.losses[-3:]))).backward()
        self.value_optimizer.step()
        self.scheduler.step()
        self.count += 1
        self.losses.append(value_loss.item())
        self.best = value_loss.detach() if self.best is None else torch.minimum(self.best, value_loss.detach())
        value_grad = self.best.reshape(1, 1)""",
    ),
]

IDEAS = {
    "n-step and priorities": (guides_idea, "offline/custom_adroit.py"),
    "chunks": (lambda: CHUNKS, TC_IQL),
    "samples": (lambda: SAMPLES, TC_IQL),
    "draft": (lambda: DRAFT, TC_IQL),
}


def copy_with(idea):
    edits, parent = IDEAS[idea]
    path = edited(Path.cwd(), *edits(), name=parent)
    assert split(path.read_bytes())[1:] == split((ROOT / parent).read_bytes())[1:]
    return path


@pytest.mark.parametrize("idea", IDEAS)
def test_an_idea_trains_resumes_exactly_and_replays(idea, capsys):
    path = copy_with(idea)
    assert check.check(path, ["--env", TASK], trace=False), capsys.readouterr().out
    assert ("slow" in capsys.readouterr().out) == (idea == "draft")

    checker = Checker(path, Path.cwd(), env=TASK, final_eval_episodes=3)
    run = checker.train("run")
    assert (
        checker.output.getvalue().count("eagerly") == (idea == "draft") and "warning" not in checker.output.getvalue()
    )
    Path("made-up.hdf5").unlink()
    own = load_script(run / "script.py")
    play.play(own, play.Options(run))
    assert capsys.readouterr().out.strip() == own.describe(read_json(run / "result.json"))
    args, _ = own.load_settings(run)
    assert own.evaluate(own.load_policy(run), args, 3)["returns"] == read_json(run / "result.json")["returns"]


def test_priorities_are_saved_and_the_dataset_is_not():
    run = Checker(copy_with("n-step and priorities"), Path.cwd(), env=TASK).train("run")
    saved = torch.load(run / "checkpoint.pt")
    assert [name for name in [*saved["agent"], *saved["python"]] if "buffer" in name] == ["(buffer).priority"]


def test_the_guides_returns_stop_at_the_end_of_an_episode():
    module = load_script(copy_with("n-step and priorities"))
    row = torch.arange(5.0)
    columns = module.Batch(row[:, None], row[:, None], 10**row, row[:, None] + 1, row[:, None], (row == 4).float())
    data = module.Dataset(columns, np.zeros(2), np.array([2, 3]), {}, {})
    torch.manual_seed(0)
    rows, batch = data.sample_by_priority(module.Args(discount=0.5))
    found = torch.column_stack([rows, batch.reward, batch.next_obs, 0.5 * (1 - batch.terminal)]).unique(dim=0)
    assert found.tolist() == [[0, 6, 2, 0.25], [1, 10, 2, 0.5], [2, 3100, 5, 0], [3, 6000, 5, 0], [4, 10000, 5, 0]]


def test_a_chunk_is_played_through_and_dropped_at_a_reset():
    run = Checker(copy_with("chunks"), Path.cwd(), env=TASK).train("run")
    policy = load_script(run / "script.py").load_policy(run)
    here, elsewhere = np.zeros((1, 2)), np.ones((1, 2))
    chunk = [policy(here) for _ in range(3)]
    np.testing.assert_array_equal([policy(here), policy(elsewhere)], chunk[:2])
    policy.reset()
    np.testing.assert_array_equal(policy(here), chunk[0])


@pytest.mark.parametrize("idea", ["samples", "chunks"])
def test_evaluation_is_the_same_in_any_number_of_processes_and_leaves_training_alone(idea):
    checker = Checker(copy_with(idea), Path.cwd(), env=TASK, final_eval_episodes=5)
    other = outcome(checker.train("other", eval_workers=3, eval_every=5, eval_episodes=2))
    assert differences(other, checker.baseline) == ["metrics.jsonl"]
    assert len(set(other["the final returns"])) == 5


def added(init, update):
    lines = ["".join(f"        {line}\n" for line in block) for block in (init, update)]
    return edited(Path.cwd(), (INIT, INIT + lines[0]), (COUNT, COUNT + lines[1]))


NUDGE = "self.value[0].bias.data.add_(1e-2 * float({}))"
STATES = {
    "a tensor for each row": (["self.x = torch.ones(len(data.obs))"], ["self.x.mul_(0.9)"], "self.x.sum()"),
    "a tensor that grows": (["self.x = torch.zeros(0)"], ["self.x = torch.cat([self.x, r[:1]])"], "self.x.sum()"),
    "an array": (["self.x = np.zeros(3)"], ["self.x += 0.1"], "self.x.sum()"),
    "a bounded queue": (["self.x = deque(maxlen=3)"], ["self.x.append(r[0])"], "sum(self.x)"),
    "a dictionary": (["self.x = Counter()"], ["self.x[int(r[0] > 0), 'k'] += 1"], "self.x[1, 'k']"),
    "an object": (["self.x = types.SimpleNamespace(n=0)"], ["self.x.n += 1"], "self.x.n"),
    "a late attribute": ([], ["self.x = getattr(self, 'x', 0) + 1"], "self.x"),
    "a setting": ([], ["args.beta *= 0.9"], "args.beta"),
    "PyTorch's generator": (["self.x = torch.Generator().manual_seed(1)"], [], "torch.rand((), generator=self.x)"),
    "the global generators": ([], [], "np.random.rand() + random.random()"),
    "SGD and a plateau": (
        [
            "self.x = torch.optim.SGD(self.value.parameters(), 0.01, momentum=0.9)",
            "self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.x, factor=0.7, patience=2)",
        ],
        ["descend(self.x, self.value(s).square().mean())", "self.plateau.step(r.mean())"],
        "0",
    ),
}


@pytest.mark.parametrize("kind", STATES)
def test_any_state_resumes_exactly_and_loads_without_its_data(kind):
    init, update, value = STATES[kind]
    checker = Checker(added(init, [*update, NUDGE.format(value)]), Path.cwd(), env=TASK)
    checker.resuming_equals_no_interruption()
    assert "warning" not in checker.output.getvalue()
    checker.reloaded_policy_acts_the_same()


def test_a_number_taken_from_the_data_reaches_the_reloaded_policy():
    edits = (INIT, f"{INIT}        self.m = data.obs.mean().item()\n"), ("actor(obs)", "actor(obs - self.m)")
    checker = Checker(edited(Path.cwd(), *edits), Path.cwd(), env=TASK)
    checker.reloaded_policy_acts_the_same()
    assert checker.run.agent.m != 0


def test_what_cannot_be_saved_or_logged_is_named_once():
    update = ["terms |= {'one': r[:1, None], 'many': r, 'word': 'x', 'numpy': np.float32([2])}"]
    checker = Checker(added(["self.ticks = iter(range(9))"], update), Path.cwd(), env=TASK)
    row = metrics(checker.train("run"))[0]
    assert row["train/numpy"] == 2 and "train/one" in row and "train/many" not in row
    output = checker.output.getvalue()
    assert [output.count(name) for name in ("`ticks` cannot be saved", "train/many", "train/word")] == [1, 1, 1]
    assert output.index("ticks") < output.index("step 1 ")


def test_a_rate_that_the_training_loop_changes_late_is_not_frozen_into_a_graph():
    late = "            group = agent.value_optimizer.param_groups[0]\n            if run.step == 20:\n"
    late += "                group['lr'] = 0.1\n            run.advance(update())\n"
    checker = Checker(edited(Path.cwd(), ("            run.advance(update())\n", late)), Path.cwd(), env=TASK)
    with pytest.raises(check.Slow, match=r"value_optimizer\.lr0"):  # raised only if the outcome is the eager one
        checker.graph_replay_equals_eager()


def test_a_plain_function_is_still_a_policy():
    args = script().Args(env=TASK)
    calls = []
    result = script().evaluate(lambda obs: calls.append(obs) or obs.clip(-1, 1), args, 3)
    assert result["returns"] == [0, 0, 0] and len(calls) == 30
