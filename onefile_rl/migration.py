"""What earlier releases stored, in today's form. tools/_play/old_scripts.py is for their code."""

from collections.abc import Container

import numpy as np

from .files import Json


def complete_record(config: Json) -> Json:
    """The record of a run's task. Before 0.3 it had only sizes and bounds, and the rest follows
    from which of them and which flags a run has."""
    spaces = config["spaces"]
    if "seeding" in spaces:
        return spaces
    record = dict(action_low=[], action_high=[], goal_dim=0, actions=0, obs_dtype="float32")
    if "actions" in spaces:
        record |= dict(obs_dim=4 * 84 * 84, obs_shape=[4, 84, 84], obs_dtype="uint8")
    record |= spaces | {"seeding": "none" if spaces.get("ignores_seed") else "seed"}
    record.setdefault("obs_shape", [record["obs_dim"]])
    if "still" in spaces and not record["goal_dim"]:  # a policy with goals did not read it
        still = spaces["still"]
        limits = np.array([[-np.inf], [np.inf]]).repeat(spaces["obs_dim"], 1)
        limits[:, still["columns"]] = still["low"], still["high"]
        record["limits"] = dict(zip(("low", "high"), limits.tolist(), strict=True))
    return record


def score_kind(result: Json) -> str | None:
    """Of a result whose config.json does not say."""
    env = result["env"]
    if "reference_returns" in (result.get("dataset") or {}):
        return "own"
    if "goal1_success" in result:
        return "ogbench" if env.islower() and ":" not in env else None
    if "eval_max_frames" in result["args"]:
        return "human"
    signs = {":": "own", "/": "minari", "-singletask": "ogbench"}
    return next((kind for sign, kind in signs.items() if sign in env), "d4rl")


def settings(config: Json, flags: Container[str]) -> Json:
    """A run's settings, for a script with these flags. Before 0.3, two added up two weights."""
    args = config["args"]
    had_two = config.get("script") in ("rpo_continuous", "awcpo_entropy_continuous")
    if had_two and "alpha" in args and "alpha" not in flags:
        return args | {"ent_coef": args["ent_coef"] + args["alpha"]}
    return args


def collector_state(values: Json) -> Json:
    """A checkpoint's Python values. Before 0.3, each family of scripts kept its episodes in a form
    of its own."""

    def under(prefix: str) -> Json:
        return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}

    progress: Json = {}
    episodes = []
    for old in values.get("(episodes).episodes", []):  # the on-policy scripts
        seed, generator = old["origin"]
        episodes.append(old | dict(seed=seed, generator=generator, total=old["return"]))
    if old := under("(played).") | under("(buffer).progress."):  # HER; SAC and fine-tuning
        progress = dict(begun=old.get("episodes", 0), steps=old.get("steps", 0))
        progress["finished"] = old.get("judged", 0) + old.get("unjudged", 0)
        progress["won"] = old["judged"] - old.get("failed", 0) if "judged" in old else None
        values = values | {"(buffer).at_switch": old.get("at_switch", {})}
        if old.get("actions"):
            episodes.append(old | dict(length=len(old["actions"]), obs=old["obs"].ravel()))
    for k, episode in enumerate(episodes):
        episode["actions"] = bytearray(np.asarray(episode["actions"], float).tobytes())
        for key in episode.keys() & {"seed", "generator", "actions", "obs", "total", "length"}:
            progress[f"playing.{k}.{key}"] = episode[key]
    return values | {f"(episodes).{key}": x for key, x in progress.items()}
