"""A dataset's figures, and what looks wrong in it."""

import numpy as np

from _convert.continuity import Ruler, flat, spread_over
from _convert.episodes import Episodes


def counted(episodes: Episodes) -> np.ndarray:
    """For each episode, whether its return counts: it is finished, and no stray row."""
    stray = (episodes.lengths() == 1) & ~episodes.terminal[episodes.last]
    return episodes.finished[episodes.last] & ~stray


def figures(episodes: Episodes) -> list[str]:
    lengths = episodes.lengths()
    starts = np.cumsum(lengths) - lengths
    returns = np.add.reduceat(episodes.steps["rewards"].astype(np.float64), starts)[counted(episodes)]
    terminals = episodes.terminal[episodes.last].sum()
    transitions = (episodes.terminal | ~episodes.last).sum()
    left_out = len(lengths) - len(returns)
    lines = [
        f"episodes: {len(lengths):,} ({terminals:,} end in a terminal, {left_out:,} are unfinished or stray)",
        f"steps: {lengths.sum():,}, which give {transitions:,} transitions",
        f"lengths: {lengths.min():,} to {lengths.max():,}, mean {lengths.mean():,.1f}",
    ]
    if len(returns):
        lines.append(f"returns: {returns.min():.1f} to {returns.max():.1f}, mean {returns.mean():.1f}")
    for name in ("observations", "actions", "rewards"):
        array = episodes.steps[name]
        shape = f", shape {array.shape[1:]}" if array.ndim > 1 else ""
        lines.append(f"{name}: {float(array.min()):.4g} to {float(array.max()):.4g}{shape}")
    return lines


def some(numbers: np.ndarray) -> str:
    return ", ".join(map(str, numbers[:10])) + (", ..." if len(numbers) > 10 else "")


def doubts_about_order(episodes: Episodes) -> list[str]:
    notes = []
    lengths, obs = episodes.lengths(), episodes.steps["observations"]
    if not episodes.limits_known:
        notes.append(
            "Nothing marks the time limits, so the figures here may run episodes together. "
            "Add --horizon with the task's limit."
        )
    if singles := (lengths == 1).sum():
        notes.append(
            f"Episodes of a single row: {singles:,}. Ends in a row may be those of environments that took turns "
            "(see --envs). Unless it is terminal, such a row counts in no return."
        )
    if "next_observations" in episodes.steps:
        unmoved = (flat(episodes.steps["next_observations"]) == flat(obs)).all(1)
        if unmoved.mean() > 0.9:
            notes.append("'next_observations' equals 'observations'. Did the recorder keep a reference, not a copy?")
        return notes
    inner = np.flatnonzero(~episodes.last)
    if len(inner) > 30:
        rows = inner[spread_over(len(inner))]
        strangers = np.random.default_rng(0).integers(len(obs), size=len(rows))
        ruler = Ruler(obs)
        if ruler.typical(rows, 1) > 0.6 * ruler.typical(rows, strangers - rows):
            notes.append(
                "Neighbouring observations are unrelated, so the rows may not be in time order. If several "
                "environments took turns, give their number as --envs. Shuffled rows must be saved again in order."
            )
    return notes


def doubts_about_values(episodes: Episodes) -> list[str]:
    notes = []
    for name in ("observations", "actions"):
        array = flat(episodes.steps[name])
        constant = np.flatnonzero(array.min(0) == array.max(0))
        if len(constant):
            notes.append(f"These dimensions of '{name}' never change: {some(constant)}.")
    if episodes.steps["actions"].dtype.kind != "f":
        notes.append("The actions are whole numbers. The offline scripts are for continuous actions.")
    rewards = episodes.steps["rewards"]
    if rewards.min() == rewards.max():
        notes.append(f"Every reward is {float(rewards[0]):g}.")
    return notes


def doubts(episodes: Episodes) -> list[str]:
    return doubts_about_order(episodes) + doubts_about_values(episodes)
