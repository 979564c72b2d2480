"""From the estimators' evidence to a verdict. benchmarks/verdicts.py tests these thresholds."""

import math
from typing import NamedTuple

from onefile_rl.files import Json

VERDICTS = ("better", "unclear", "worse")
ERRORS = 2.8  # on each side of an estimate: Student's t for 95%, with five models
MISS_OF_SPREAD = 0.5  # an estimator may miss the logs' return by this share of the returns' spread,
MISS_OF_GAIN = 0.25  # or by this share of the difference that it finds
STRAYS = 0.1  # the most steps, as a share, at which the models may disagree unusually
UNTRIED = 0.5  # the most logged situations, as a share, in which its action may be an untried one
ENOUGH = 20  # episodes that the doubly robust estimate must be worth, to count in a verdict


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
    untried: float  # the share of logged situations in which its action is one that nobody tried
    # For discrete actions: weighted.Weighted, with "fitted" probabilities and any "logged" ones
    weighted: dict[str, list[float]] | None = None


def decide(found: Evidence) -> Json:
    """The verdict and its reason, with the returns of an episode."""
    margin = ERRORS * found.error + abs(found.miss)
    estimate = found.logged + found.gain
    result: Json = dict(logged=found.logged, estimate=estimate)
    result |= dict(low=estimate - margin, high=estimate + margin)
    if found.weighted:
        source = "logged" if "logged" in found.weighted else "fitted"
        middle, error, episodes, unseen = found.weighted[source]
        reach = ERRORS * error + unseen * MISS_OF_SPREAD * found.spread  # Q alone judges the unseen
        result["weighted"] = dict(logged=found.logged, estimate=middle, episodes=episodes)
        result["weighted"] |= dict(low=middle - reach, high=middle + reach)
        result["weighted"]["probabilities"] = source
    if reason := doubt(found, margin) or contradiction(result):
        return result | dict(verdict="unclear", reason=reason)
    verdict, more = ("better", "more") if found.gain > 0 else ("worse", "less")
    reason = (
        f"The estimators get the logs' own return right, they find that the policy earns {more}, "
        "and it stays in situations that the logs cover."
    )
    return result | dict(verdict=verdict, reason=reason)


def doubt(found: Evidence, margin: float) -> str | None:
    """Each test is written so that NaN fails it."""
    if not is_near(found.miss, found.spread, found.gain):
        return (
            f"The learned models miss the logs' own return by {abs(found.miss):.3g}, so they "
            "cannot be trusted with another policy's. More logs may help, or more of the state."
        )
    if not is_near(found.fqe_miss, found.fqe_spread, found.fqe_gain):
        return (
            "Fitted Q evaluation misses the logs' own return, so it cannot be trusted with another "
            "policy's. More logs may help, or more of the state."
        )
    if not found.strays <= STRAYS:
        return (
            f"The policy leaves what the logs cover: the models disagree at {found.strays:.0%} of "
            f"its steps, against {found.clone_strays:.0%} for a copy of the logs' own policy. "
            "Try one that stays nearer to the logged actions."
        )
    if not found.untried <= UNTRIED:
        return (
            f"In {found.untried:.0%} of the logged situations, the policy takes an action that was "
            "hardly ever tried there, so the logs cannot show what it does."
        )
    if not abs(found.gain) > margin:
        return "Its difference from the logs is within the uncertainty of the estimate."
    if not found.gain * found.fqe_gain > 0:
        return "The two estimators disagree on whether the policy gains or loses."
    if found.gain > 0 and not found.is_fair:
        return (
            "It seems better, but only on the rows that trained it, which flatter it. "
            "Train it again with --reserve 0.3."
        )
    return None


def contradiction(result: Json) -> str | None:
    weighted = result.get("weighted")
    if not weighted or weighted["episodes"] < ENOUGH:
        return None
    same_side = (weighted["estimate"] > result["logged"]) == (result["estimate"] > result["logged"])
    if same_side and weighted["low"] <= result["high"] and result["low"] <= weighted["high"]:
        return None
    return "The logged episodes that acted as the policy would do not bear the models out."


def is_near(miss: float, spread: float, gain: float) -> bool:
    return abs(miss) <= max(MISS_OF_SPREAD * spread, MISS_OF_GAIN * abs(gain))


def figures(result: Json) -> list[str]:
    """The logged return, the estimate and its ends, to two digits of the interval's width."""
    width = result["high"] - result["low"]
    digits = max(0, 1 - math.floor(math.log10(width))) if 0 < width < math.inf else 2
    return [f"{result[key]:,.{digits}f}" for key in ("logged", "estimate", "low", "high")]


def describe(result: Json) -> str:
    logged, estimate, low, high = figures(result)
    return f"Its estimated return is {estimate} ({low} to {high}), and the logs have {logged}."


def describe_weighted(weighted: Json) -> str:
    _, estimate, low, high = figures(weighted)
    found = (
        f"With {weighted['probabilities']} probabilities, the doubly robust estimate is {estimate}"
    )
    worth = f"Its weights are worth {weighted['episodes']:,.0f} of the episodes"
    counts = "." if weighted["episodes"] >= ENOUGH else ", too few to count in the verdict."
    return f"{found} ({low} to {high}). {worth}{counts}"
