"""Sort runs into the methods and tasks that may be pooled, and give each a label, or the name that
the user has for it."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from onefile_rl.files import Json
from onefile_rl.messages import UserError
from onefile_rl.readers.checksums import SHA256

from .runs import HUMAN, OGBENCH, Run, group

# These change neither what a run learns nor how it is finally scored
INCIDENTAL = {"device", "threads", "compile", "cuda_graph", "subprocesses", "track", "stop_after"}
INCIDENTAL |= {"eval_every", "eval_episodes", "eval_workers", "log_every", "keep_every"}
SELECTING = ("fraction", "shards", "replay_run")  # these choose the data, so they name the task
ORIGINS = ("init", "pretrained")  # paths of other runs, which differ from seed to seed
PLACING = {"env", "seed", "run_dir", "dataset", "resume", *SELECTING, *ORIGINS}  # never settings
WORD = r"[^\s@]+"
Word = str | tuple[str, float | str]
Names = list[list[str]]  # pairs of some words of a label, and the name that takes their place


def differing(dictionaries: list[Json]) -> set[str]:
    keys = {key for each in dictionaries for key in each}
    return {key for key in keys if len({json.dumps(each.get(key)) for each in dictionaries}) > 1}


def conflicting(dictionaries: Iterable[Json]) -> set[str]:
    """A run that is older than a setting had its default, so lacking a key is no difference."""
    pairs = {(key, json.dumps(value)) for each in dictionaries for key, value in each.items()}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def libraries(run: Run) -> set[str]:
    """Those whose version can change what the task does."""
    if run.kind == HUMAN:
        return {"gymnasium", "ale-py"}
    if re.match(r"(Pendulum|MountainCar|LunarLander|BipedalWalker)\w*-v", run.env):
        return {"gymnasium"}
    perhaps_ogbench = run.kind == OGBENCH or ":" in run.env
    return {"gymnasium", "gymnasium-robotics", "mujoco", *["ogbench"] * perhaps_ogbench}


def separate_origins(runs: list[Run], key: str) -> None:
    """The origin was varied if one seed started from several runs, or one path held two runs."""
    started = [run for run in runs if run.args.get(key)]
    for general in (True, False):  # at first, less what differs between a method's seeds and tasks
        seeds = group(runs, lambda run: (run.method_key, run.task_key, run.seed)).values()
        if any(key in differing([run.args for run in same]) for same in seeds):
            for run in started:
                task = re.sub(r"[^\w.-]", "_", run.env)
                path = "/".join("*" if part == task else part for part in run.args[key].split("/"))
                path = re.sub(r"seed\d+(-[0-9a-f]{8})?", "seed*", path)
                run.settings[key] = path if general else run.args[key]
    for same in group(started, lambda run: run.args[key]).values():
        if len({run.weights[key] for run in same}) > 1:
            for run in same:
                run.settings[key] = f"{run.settings.get(key, 'given')}#{run.weights[key]!s:.6}"


def separate(runs: list[Run]) -> None:
    """Runs that would share a cell but differ in more than their seed get keys of their own."""
    for same in group(runs, lambda run: run.env).values():
        telling = conflicting(run.simulators for run in same) & libraries(same[0])
        edited = len({run.task_code for run in same} - {""}) > 1
        for run in same:
            run.simulators = {key: value for key, value in run.simulators.items() if key in telling}
            run.task_code = run.task_code if edited else ""
            run.settings = {key: run.flags[key] for key in run.flags.keys() - INCIDENTAL - PLACING}
            if run.flags.get("init"):  # --pretrained equals running both parts in one go
                run.settings["init"] = "given"
    for version in group(runs, lambda run: (run.script, run.code)).values():
        telling = set()
        for cell in group(version, lambda run: (run.method_key, run.task_key)).values():
            telling |= conflicting(run.args for run in cell) - INCIDENTAL
            # Even --threads counts where a grid has put several of its values side by side
            for same in group(cell, lambda run: (run.seed, run.folder.parent)).values():
                telling |= conflicting(run.args for run in same)
        for run in version:
            run.settings |= {key: run.args.get(key) for key in telling - PLACING}
        for key in ORIGINS:
            separate_origins(version, key)


def spell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(spell, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def used(runs: list[Run], key: str) -> str:
    """A setting's value, whether it was given or not, or `preset` where it varies by task."""
    values = {spell(run.settings.get(key, run.args.get(key))) for run in runs}
    return values.pop() if len(values) == 1 else "preset"


def label(run: Run, words: list[str], taken: Counter[str]) -> str:
    text = " ".join([run.version, *words, *["(resumed with changes)"] * (run.changes != "[]")])
    taken[text] += 1  # unequal things can read the same
    return f"{text} #{taken[text]}" if taken[text] > 1 else text


def label_methods(runs: list[Run]) -> None:
    """By the script, its version if it has several, and the flags in which the methods differ."""
    varied = differing([run.settings for run in runs]) & conflicting(run.args for run in runs)
    kinds = group(runs, lambda run: run.kind).values()
    budgets = {"steps" for same in kinds if len({run.args["steps"] for run in same}) > 1}
    taken: Counter[str] = Counter()
    for own in group(runs, lambda run: run.script).values():
        always = differing([run.settings for run in own]) | budgets
        given = {(run.code, key, used([run], key)) for run in own for key in run.settings}
        several = len({run.code for run in own}) > 1
        for method in group(own, lambda run: run.method_key).values():
            first, words = method[0], []
            for key in sorted((always | varied & first.settings.keys()) & first.args.keys()):
                value = used(method, key)
                misleads = key not in first.settings and (first.code, key, value) in given
                words.append(f"{key}={'preset' if misleads else value}")
            first.version = f"{first.script}@{first.code[:6]}" if several else first.script
            text = label(first, words, taken)
            for run in method:
                run.version, run.setting, run.method = first.version, text, text


def provenance(run: Run) -> str:
    """The mark of data that goes by a benchmark's name and is not its file."""
    if run.regenerated:
        return "regenerated"
    names = run.env, run.data.removesuffix(".hdf5").replace("_", "-")
    other = run.sha256 and any(SHA256.get(name, run.sha256) != run.sha256 for name in names)
    return "unofficial" if other else ""


def label_tasks(runs: list[Run]) -> None:
    """By the environment, the dataset's name, and as much more as tells two tasks apart."""
    versions = Counter(env for env, _ in {(run.env, run.task_version) for run in runs})
    for same in group(runs, lambda run: run.task_key).values():
        run = same[0]
        selecting = [key for key in SELECTING if run.args.get(key) not in (None, 1.0)]
        notes = [run.data if run.data != run.env else ""]
        notes += [*(f"{key}={spell(run.args[key])}" for key in selecting), provenance(run)]
        notes.append(f"task version {run.task_version}" if versions[run.env] > 1 else "")
        notes.append(f"code {run.task_code[:6]}" if run.task_code else "")
        notes += map(" ".join, sorted(run.simulators.items()))
        for run in same:
            run.task = f"{run.env} ({', '.join(filter(None, notes))})" if any(notes) else run.env
    for namesakes in group(runs, lambda run: run.task).values():
        if len({run.sha256 for run in namesakes}) > 1:
            for run in namesakes:
                run.task += f" sha256 {run.sha256[:8]}"


def natural_order(text: str) -> list[float | str]:
    """So that beta=3 comes before beta=10."""
    parts = re.split(r"((?:(?<==)|^)-?\d+\.?\d*(?:e-?\d+)?)", text)
    return [float(part) if k % 2 else part for k, part in enumerate(parts)]


def read_word(word: str) -> Word:
    """So that `actor-lr=1e-3` is `actor_lr=0.001`."""
    flag, equals, value = word.partition("=")
    try:
        return (flag.replace("-", "_"), float(value)) if equals else word
    except ValueError:
        return flag.replace("-", "_"), value.lower()


def words_of(label: str) -> set[Word]:
    text = Path(label).stem if label.endswith(".py") else label  # a script may go by its file
    return set(map(read_word, re.findall(WORD, text)))


def matches(wanted: str | None, labels: list[str]) -> list[str]:
    """The label that is wanted, or else all that have its words."""
    if not wanted or wanted in labels:
        return [wanted] if wanted else []
    return [label for label in labels if words_of(wanted) <= words_of(label)]


def renamed(label: str, names: Names) -> str:
    """The closest match applies. The rest stays, so that no mark such as `tuned` is lost."""
    fitting = [(words_of(old), new) for old, new in names if words_of(old) <= words_of(label)]
    if not fitting:
        return label
    words, name = max(fitting, key=lambda pair: len(pair[0]))
    parts = re.finditer(rf"\s*@?({WORD})", f" {label}")
    return name + "".join(part[0] for part in parts if read_word(part[1]) not in words)


def rename(runs: list[Run], names: Names, order: list[str]) -> dict[str, int]:
    """Rename the runs' methods and tasks. Returns each new name's place in --order."""
    old = list(dict.fromkeys([*(run.method for run in runs), *(run.task for run in runs)]))
    new = {label: renamed(label, names) for label in old}
    for name, same in group(old, new.__getitem__).items():
        if len(same) > 1:
            raise UserError(f"--name would call both {same[0]} and {same[1]} {name}")
    ranks: dict[str, int] = {}
    for rank, wanted in enumerate([*order, *(label for label, _ in names)]):
        found = [new[label] for label in matches(wanted, old)]
        option = "--order" if rank < len(order) else "--name"
        if option == "--order":  # it takes old labels and new names alike
            found = found or matches(wanted, list(new.values()))
            ranks = dict.fromkeys(found, rank) | ranks
        if not (found and wanted.strip()):
            raise UserError(f"{option} {wanted} is none of the methods and tasks: {'; '.join(old)}")
    for run in runs:
        run.method, run.task = new[run.method], new[run.task]
    return {name: ranks.get(name, len(order)) for name in new.values()}
