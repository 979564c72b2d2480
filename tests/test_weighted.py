"""The doubly robust estimate, and the verdict on a discrete policy."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import read_json, train, write_hdf5
from onefile_rl.tools import estimate
from onefile_rl.tools._estimate import weighted
from onefile_rl.tools._estimate.verdict import Evidence, decide

LENGTHS = st.lists(st.integers(1, 6), min_size=2, max_size=6).map(np.array)


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(weighted, "DRAWS", 20)
    monkeypatch.setattr("onefile_rl.tools._estimate.model.IMAGINED_STEPS", 0)


@given(LENGTHS, st.integers(0, 99))
def test_it_is_the_papers_sum_over_padded_episodes(lengths, seed):
    rng = np.random.default_rng(seed)
    ratio = rng.choice([0, 0.5, 3], lengths.sum())
    columns = [ratio, *rng.normal(size=(3, lengths.sum()))]
    going = np.arange(lengths.max()) < lengths[:, None]
    rho, reward, q, v = padded = np.zeros((4, *going.shape))
    padded[:, going] = columns
    weights = np.where(going, rho, 1).cumprod(1)
    share = weights / np.maximum(weights.sum(0), 1e-300)
    earlier = np.c_[np.full(len(lengths), 1 / len(lengths)), share[:, :-1]]
    found = weighted.doubly_robust(lengths, *columns)
    assert found.estimate == pytest.approx((share * (reward - q) + earlier * v).sum())
    assert found.episodes == pytest.approx(
        1 / np.square(share[:, -1]).sum() if share[:, -1].any() else 0
    )


def test_for_the_logs_own_policy_it_is_their_mean_return_and_long_products_do_not_overflow():
    lengths, zeros = np.array([1000, 1000]), np.zeros(2000)
    for ratio in (1, 100):
        found = weighted.doubly_robust(
            lengths, zeros + ratio, np.repeat([1, 3], 1000), zeros, zeros
        )
        assert (found.estimate, found.episodes) == pytest.approx((2000, 2))


@pytest.mark.parametrize(
    ("logged", "verdict"),
    [
        ([15, 1, 50, 0], "better"),
        ([9, 3, 50, 0], "unclear"),
        ([11, 0.1, 50, 0], "unclear"),
        ([9, 3, 2, 0], "better"),
    ],
)
def test_enough_episodes_that_tell_otherwise_overrule_the_models(logged, verdict):
    figures = dict(logged=10, spread=1, gain=5, error=0.1, miss=0, fqe_spread=1, fqe_gain=1)
    figures |= dict(fqe_miss=0, strays=0, clone_strays=0, untried=0, is_fair=True)
    evidence = Evidence(**figures, weighted=dict(fitted=[15, 1, 50, 0], logged=logged))
    assert decide(evidence)["verdict"] == verdict


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_a_masked_policy_is_judged_near_its_true_return(has_probabilities):
    """Action k pays k. The best is allowed half the time, so the best policy earns 1.5 a step."""
    rng = np.random.default_rng(0)
    allowed = rng.random(1600) < 0.5
    actions = rng.integers(2 + allowed)
    last = np.arange(1600) % 2 == 1
    obs = np.c_[np.repeat(rng.normal(size=800), 2), last]
    arrays = dict(observations=obs, actions=actions, rewards=actions, terminals=last)
    arrays |= dict(timeouts=last & False, action_masks=np.c_[np.ones((1600, 2)), allowed])
    arrays |= dict(action_probabilities=1 / (2 + allowed)) if has_probabilities else {}
    write_hdf5("logs.hdf5", arrays)
    chosen = dict(env="none", dataset="logs.hdf5", steps=100, lr=0.01, alpha=0.1, log_every=100)
    run = train("offline/cql_discrete.py", **chosen)
    estimate.estimate(estimate.Options([run], updates=150))
    result = read_json(run / "estimate.json")
    assert result["verdict"] == "better" and Path(run, "estimate.png").exists()
    for found in (result, result["weighted"]):
        assert 2 < found["low"] < 3 < found["high"] < 4
    assert result["weighted"]["probabilities"] == ("logged" if has_probabilities else "fitted")
