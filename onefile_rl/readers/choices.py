"""Discrete actions in a recording, with the masks and probabilities that it may have for them."""

from typing import Any

import numpy as np

from ..limits import check_memory

MASKS = ("action_masks", "action_mask", "infos/action_mask")  # ours first
Arrays = dict[str, Any]


def labels_in(file: Any) -> list[Any] | None:
    """The text or numbers for which a converted table's 'actions' stand."""
    stored = file.get("metadata/action_labels")
    if stored is None:
        return None
    return [x.decode() if isinstance(x, bytes) else x for x in stored[:].tolist()]


def further_widths(file: Any, choices: int) -> dict[str, int]:
    """Of the arrays that only discrete data has."""
    masks = [key for key in MASKS if key in file][:1]
    widths = dict.fromkeys([*masks, "next_action_masks"], choices) | {"action_probabilities": 1}
    return {key: width for key, width in widths.items() if key in file}


def count_from_zero(actions: np.ndarray, choices: list[Any]) -> np.ndarray:
    """Each action's place among the `choices`, which ascend."""
    places = np.searchsorted(choices, actions).clip(max=len(choices) - 1)
    if (unknown := np.asarray(choices)[places] != actions).any():
        found = f"'actions' has {actions[unknown.argmax()]:g} in row {unknown.argmax()}"
        raise ValueError(f"{found}, and the actions are {choices[0]:g} to {choices[-1]:g}")
    return places


def check(arrays: Arrays) -> None:
    """Once the actions are counted from 0."""
    rows = np.arange(len(arrays["actions"]))
    if "action_masks" in arrays:
        forbidden = ~arrays["action_masks"][rows, arrays["actions"]]
        if forbidden.any():
            meaning = "A mask is true for the actions that its own row's observation allows"
            raise ValueError(
                f"row {forbidden.argmax()} took an action that its mask forbids. {meaning}"
            )
    chance = arrays.get("action_probabilities", np.ones(1))
    if (impossible := (chance <= 0) | (chance > 1 + 1e-6)).any():
        found = f"{chance[impossible.argmax()]:g} in row {impossible.argmax()}"
        raise ValueError(f"'action_probabilities' has {found}; each is above 0, and at most 1")


def columns(arrays: Arrays, rows: np.ndarray, following: np.ndarray, choices: int) -> Arrays:
    """Of the transitions at these rows. Where the data lacks the next mask, at the end of an
    episode that was cut, the row's own stands in for it."""
    check_memory(3 * len(rows) * choices, "use fewer rows or fewer actions")
    masks = arrays.get("action_masks", np.ones((len(arrays["actions"]), choices), bool))
    later = arrays["next_action_masks"][rows] if "next_action_masks" in arrays else masks[following]
    found = {"action": arrays["actions"][rows], "next_action": arrays["actions"][following]}
    found |= {"mask": masks[rows], "next_mask": later | ~later.any(1, keepdims=True)}
    if "action_probabilities" in arrays:
        found["probability"] = arrays["action_probabilities"][rows]
    return found
