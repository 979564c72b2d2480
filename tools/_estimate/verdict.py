"""From the estimators' evidence to a verdict. benchmarks/verdicts.py tests these thresholds."""

from typing import NamedTuple

from onefile_rl.files import Json

MISS_OF_SPREAD = 0.5
MISS_OF_GAIN = 0.5
STRAYS = 0.02


class Evidence(NamedTuple):
    is_fair: bool  # the estimators were fitted to episodes that the policy never saw
    logged: float  # the mean return of a logged episode
    spread: float  # the standard deviation of those returns
    gain: float  # of the policy over the logs, in the models
    error: float  # that gain's standard error
    miss: float  # the same gain for a copy of the logs' own policy, which is truly 0
    fqe_spread: float  # these three are fitted Q evaluation's, in discounted returns
    fqe_gain: float
    fqe_miss: float
    strays: float  # the share of imagined steps at which the models disagree unusually
    clone_strays: float  # the same for the copy


def decide(found: Evidence) -> Json:
    margin = 2 * found.error + abs(found.miss)
    estimate = found.logged + found.gain
    return dict(
        logged=found.logged,
        estimate=estimate,
        low=estimate - margin,
        high=estimate + margin,
        verdict="unclear",
        reason="",
    )
