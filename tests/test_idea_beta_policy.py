"""Another action distribution in PPO, written in the head of a copy: a Beta policy (Chou et al., ICML 2017)."""

import sys
from pathlib import Path

import pytest
import torch

import check
import play
from _scripts.blocks import split
from _scripts.shipped import ROOT
from helpers import edited, read_json

PPO = "online/ppo_continuous.py"
TASK = "toy_tasks:Lopsided-v0"  # which fails on an action outside its bounds, [0, 400] and [-30, -10]
BETA = """\
    def distribution(self, s: Tensor) -> torch.distributions.Beta:
        a, b = (1 + nn.functional.softplus(self.actor(s))).chunk(2, -1)
        return torch.distributions.Beta(a, b, validate_args=False)

    def act(self, obs: np.ndarray) -> np.ndarray:
        s = torch.tensor(self.normalize(obs), dtype=torch.float32)
        return self.to_task(self.distribution(s).mean.numpy())

    def sampler(self) -> Callable[[np.ndarray], np.ndarray]:
        return lambda s: self.distribution(torch.from_numpy(s)).sample().numpy()

    def to_task(self, sample: np.ndarray) -> np.ndarray:
        return self.low + sample.reshape(-1, *self.low.shape) * (self.high - self.low)

    def log_prob_and_entropy(self, s: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        beta = self.distribution(s)
        return beta.log_prob(sample).sum(-1), beta.entropy().sum(-1).mean()

"""


@pytest.fixture
def idea(tmp_path):
    text = (ROOT / PPO).read_text()
    gaussian = text[text.index("    def act(") : text.index("    @torch.no_grad()\n    def prepare(")]
    path = edited(
        tmp_path,
        ("hidden, action_dim, last_gain", "hidden, 2 * action_dim, last_gain"),
        ("        self.log_std = nn.Parameter(torch.zeros(action_dim))\n", ""),
        (gaussian, BETA),
        name=PPO,
    )
    assert split(path.read_bytes())[1:] == split(text.encode())[1:]
    return path


def test_it_passes_the_check(idea, capsys):
    """One of the checks is that a stopped run resumes exactly."""
    assert check.check(idea, ["--env", TASK], trace=False)
    lines = capsys.readouterr().out.splitlines()
    assert any("resuming" in line for line in lines) and all(line.startswith("ok") for line in lines), lines


def test_it_learns_and_reloads_in_play(idea, monkeypatch, capsys):
    checker = check.Checker(idea, Path(), env=TASK)
    settings = dict(steps=1024, lr=0.01, discount=0.0, eval_every=0, final_eval_episodes=3)
    before = read_json(checker.train("untrained", **settings | dict(steps=64, lr=1e-9)) / "result.json")
    folder = checker.train("run", **settings)
    after = read_json(folder / "result.json")
    assert before["return_mean"] / 4 < after["return_mean"] < 0
    assert "log_std" not in torch.load(folder / "checkpoint.pt")["agent"]

    monkeypatch.setattr(sys, "argv", ["play.py", str(folder)])
    play.main()
    assert f"return {after['return_mean']:.2f} over 3 episodes" in capsys.readouterr().out
