"""Sort runs into the methods and tasks that may be pooled, and give each a label."""

import json
import re
from collections import Counter
from typing import Any

from _report.checksums import is_unofficial
from _report.runs import Run, group
from _scripts.shipped import INCIDENTAL

PLACING = {"env", "seed", "run_dir", "dataset", "resume"}  # they say which run it is, not which method
SELECTING = ("fraction", "shards", "replay_run")  # they choose the data, so they name the task
ORIGINS = ("init", "pretrained")  # paths of other runs, which differ from seed to seed


def settings_among(flags: dict[str, Any]) -> dict[str, Any]:
    """A warm start makes another method. Pre-training elsewhere does not: it equals running both parts in one go."""
    ignored = {*INCIDENTAL, *PLACING, *SELECTING, *ORIGINS}
    settings = {key: value for key, value in flags.items() if key not in ignored}
    return settings | ({"init": "given"} if flags.get("init") else {})


def differing(dictionaries: list[dict[str, Any]]) -> set[str]:
    first = dictionaries[0]
    return {
        key for other in dictionaries[1:] for key in first.keys() | other.keys() if first.get(key) != other.get(key)
    }


def differing_args(runs: list[Run]) -> set[str]:
    """A run that is older than a setting had its default, so lacking one is no difference."""
    keys = differing([run.args for run in runs]) - set(ORIGINS)
    return {key for key in keys if len(differing([{key: run.args[key]} for run in runs if key in run.args]))}


def general_path(run: Run, key: str) -> str | None:
    """The path less what differs between one method's seeds and tasks."""
    if not run.args.get(key):
        return None
    task_folder = re.sub(r"[^\w.-]", "_", run.env)
    parts = ["*" if part == task_folder else part for part in str(run.args[key]).split("/")]
    return re.sub(r"seed\d+(-[0-9a-f]{8})?", "seed*", "/".join(parts))


def separate_origins(runs: list[Run], key: str) -> None:
    """Only where one seed was started from several runs is the origin something that was varied."""

    def ambiguous() -> bool:
        same_seed = group(runs, lambda run: (run.method_key, run.task_key, run.seed)).values()
        return any(len({run.args.get(key) for run in same}) > 1 for same in same_seed)

    if not any(run.args.get(key) for run in runs):
        return
    if ambiguous():
        for run in runs:
            run.settings[key] = general_path(run, key)
    if ambiguous():
        for run in runs:
            run.settings[key] = run.args.get(key)


def separate(runs: list[Run]) -> None:
    """Runs that would share a cell but differ in some setting become different methods. Even a setting such as
    --threads counts where a grid has put one seed's runs with several of its values side by side."""
    for versions in group(runs, lambda run: (run.script, run.code)).values():
        telling: set[str] = set()
        for cell in group(versions, lambda run: (run.method_key, run.task_key)).values():
            telling |= differing_args(cell) - INCIDENTAL
            for same_seed in group(cell, lambda run: (run.seed, run.folder.parent)).values():
                telling |= differing_args(same_seed)
        for run in versions:
            run.settings |= {key: run.args.get(key) for key in telling - PLACING - set(SELECTING)}
        for key in ORIGINS:
            separate_origins(versions, key)


def spell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(spell, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def spelled(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={spell(value)}" for key, value in settings.items()]


def used(run: Run, key: str) -> str:
    """A setting's value, whether it was given or not."""
    return spell(run.settings.get(key, run.args.get(key)))


def label_methods(runs: list[Run]) -> None:
    """By the script, its version if it has several, and the flags in which the methods differ."""
    methods = list(group(runs, lambda run: run.method_key).values())
    varied = {
        key
        for key in differing([method[0].settings for method in methods])
        if len({json.dumps(run.args[key]) for run in runs if key in run.args}) > 1
    }
    budgets = any(len({run.args["steps"] for run in same}) > 1 for same in group(runs, lambda run: run.kind).values())
    uses: Counter[str] = Counter()
    for family in group(methods, lambda method: method[0].script).values():
        always = differing([method[0].settings for method in family]) | ({"steps"} if budgets else set())
        for method in family:
            label = method_label(method, family, always | (varied & method[0].settings.keys()))
            uses[label] += 1  # unequal values can read the same
            for run in method:
                run.method = label + (f" #{uses[label]}" if uses[label] > 1 else "")


def family_label(run: Run, codes: set[str], words: list[str]) -> str:
    """`codes` are all the versions of its script."""
    version = f"@{run.code[:6]}" if len(codes) > 1 else ""
    return " ".join([run.script + version, *words, *["(resumed with changes)"] * bool(run.changes)])


def method_label(method: list[Run], family: list[list[Run]], keys: set[str]) -> str:
    first = method[0]
    flags = [f"{key}={value_of(key, method, family)}" for key in sorted(keys) if key in first.args]
    return family_label(first, {other[0].code for other in family}, flags)


def value_of(key: str, method: list[Run], family: list[list[Run]]) -> str:
    """A flag that was not given shows its default, or `preset` where that varies by task or equals a given value."""
    if key in method[0].settings:
        return spell(method[0].settings[key])
    values = {spell(run.args.get(key)) for run in method}
    given = {
        spell(other[0].settings[key])
        for other in family
        if key in other[0].settings and other[0].code == method[0].code
    }
    return "preset" if len(values) > 1 or values & given else values.pop()


def provenance(run: Run) -> str:
    """The mark of data that goes by a benchmark's name and is not its file."""
    if run.regenerated:
        return "regenerated"
    return "unofficial" if run.sha256 and is_unofficial(run.env, run.data, run.sha256) else ""


def label_tasks(runs: list[Run]) -> None:
    """By the environment, the dataset's name, and as much more as tells two datasets or versions apart."""
    tasks = list(group(runs, lambda run: run.task_key).values())
    versions = Counter(env for env, _ in {(run.env, run.task_version) for run in runs})

    def name(run: Run) -> str:
        notes = [run.data if run.data != run.env else ""]
        notes += [f"{key}={spell(run.args[key])}" for key in SELECTING if run.args.get(key) not in (None, 1.0)]
        notes += [provenance(run), f"task version {run.task_version}" if versions[run.env] > 1 else ""]
        return f"{run.env} ({', '.join(filter(None, notes))})" if any(notes) else run.env

    for label, namesakes in group(tasks, lambda task: name(task[0])).items():
        ambiguous = len({task[0].sha256 for task in namesakes}) > 1
        for run in (run for task in namesakes for run in task):
            run.task = label + (f" sha256 {run.sha256[:8]}" if ambiguous else "")


def natural_order(label: str) -> list[Any]:
    """So that beta=3 comes before beta=10."""
    return [float(part) if k % 2 else part for k, part in enumerate(re.split(r"(?<==)(-?\d+\.?\d*(?:e-?\d+)?)", label))]
