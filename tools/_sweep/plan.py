"""Turn scripts, tasks and flags into a sweep's runs."""

import contextlib
import dataclasses
import itertools
import os
import re
import typing
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from onefile_rl.files import Json
from onefile_rl.messages import UserError, nearest

from .._scripts import forked
from .._scripts.shipped import load_script
from .._scripts.words import by_flag, field_name, is_among, spell, value_of, without
from . import freeze
from .manifest import Entry, digest, fingerprint

OWNED = {"env": "--envs", "seed": "--seeds", "run_dir": "--out"}  # a flag, and the sweep's option
Grid = dict[str, list[str]]


class Script(NamedTuple):
    path: Path
    fields: list[str]
    device: str  # by default
    files: freeze.Files  # none if it is frozen already


class Plan(NamedTuple):
    entries: list[Entry]
    scripts: dict[str, Script]  # by Entry.frozen
    older: dict[tuple[str, str], list[Entry]]  # by script and setting, runs that differ in code


def read_script(path: Path) -> Script:
    def outline() -> tuple[list[str], str]:
        script = load_script(path)
        if not (hasattr(script, "Args") and hasattr(script, "train")):
            raise UserError("it lacks Args or train; start from a copy of a shipped script")
        return [field.name for field in dataclasses.fields(script.Args)], script.Args.device

    blame = f"cannot use {path}; repair it, or repeat --scripts: "
    fields, device = forked.ask(outline, path, blame)
    return Script(path, fields, device, {})


def share_out(scripts: list[Script], flags: list[str], grid: Grid, tasks: list[str]) -> None:
    """Say which scripts lack a flag, and refuse one that they all lack."""
    from onefile_rl.runs.their_flags import translate

    if flags and not flags[0].startswith("--"):
        raise UserError(f"{flags[0]}, after `--`, is not a flag")
    given = [word.partition("=")[0] for word in flags if word.startswith("--")]
    given += [f"--{name.replace('_', '-')}" for name in grid]
    given += ["--dataset" for task in tasks if "=" in task]
    for flag in dict.fromkeys(given):
        if field_name(flag) in OWNED:
            raise UserError(f"the sweep sets {flag} itself; use {OWNED[field_name(flag)]}")
        lacking = [script.path.name for script in scripts if not is_among(flag, script.fields)]
        if len(lacking) == len(scripts):
            known = sorted({name for script in scripts for name in script.fields})
            hint = nearest(flag, [f"--{name.replace('_', '-')}" for name in known])
            theirs = translate([flag], known).strip()
            raise UserError(f"no script has the flag {flag}.{f' {theirs}' if theirs else hint}")
        if lacking:
            print(f"# {flag} is left out for {', '.join(lacking)}")


def grid_words(name: str, value: str, kind: Any) -> list[str]:
    if re.search(r"\bbool\b", str(kind)) and value.lower() in ("true", "false"):
        is_switch = kind is bool or "DisallowNone" in str(kind)
        return spell({name: value.lower() == "true" if is_switch else value.title()})
    if {tuple, list} & set(map(typing.get_origin, (kind, *typing.get_args(kind)))):
        return [f"--{name.replace('_', '-')}", *value.split()]
    return spell({name: value})


def study(path: Path, tasks: list[str], flags: list[str], grid: Grid, earlier: list[Entry]) -> Json:
    """In a fork: the deciding settings of the grid's points and of earlier runs, and the code."""
    from onefile_rl import runs
    from onefile_rl.runs import code
    from onefile_rl.runs.flags import INCIDENTAL, given, parse, scoring
    from onefile_rl.tasks.benchmarks import catalog

    script = load_script(path)
    fields = {field.name: field for field in dataclasses.fields(script.Args)}
    text_and_presets = path.read_text() + str(getattr(script, "PRESETS", ""))

    def deciding(words: list[str]) -> Json:
        """A flag at its default decides nothing, unless a preset or the data might have set it."""
        args = parse(script.Args, words)
        runs.set_up(dataclasses.replace(args, device="cpu"))
        settings = {}
        for name, value in given(args).items():
            may_be_set = re.search(rf"""\b{name} *=[^=]|["']{name}["']""", text_and_presets)
            is_chosen = value != fields[name].default or may_be_set
            if (name in grid) if name in INCIDENTAL else is_chosen:
                settings[name] = value
        return settings

    own_flags = [group for group in by_flag(flags) if is_among(group[0], fields)]
    shared = without(list(itertools.chain(*own_flags)), grid)
    axes = [
        [grid_words(name, value, fields[name].type) for value in values]
        for name, values in grid.items()
        if name in fields
    ]
    points = [[*shared, *itertools.chain(*point)] for point in itertools.product(*axes)]
    found: Json = {"points": [(words, deciding(words)) for words in points], "earlier": {}}
    found["scoring"] = scoring(script.Args)
    for entry in earlier:
        with contextlib.suppress(Exception, SystemExit):  # the script has lost one of its flags
            found["earlier"][entry.name] = deciding(entry.flags)
    source = code.Source(path)
    for task in tasks:
        env = task.partition("=")[0]
        modules = source.modules(env).items()
        own = {name: file for name, (file, _) in modules if not code.is_installed(file)}
        found[f"code of {task}"] = source.hash(env, catalog.fingerprint(env)), own
    return found


def expand(plan: Plan, script: Script, options: Namespace, earlier: list[Entry]) -> set[str]:
    """Adds one script's runs for seed 0, and returns their versions. It might adopt `earlier`."""
    path, tasks, flags, grid = script.path, options.envs, options.flags, options.grid
    earlier = [entry for entry in earlier if entry.script == path.stem]
    blame = f"{path.name} refuses its flags: "
    found = forked.ask(lambda: study(path, tasks, flags, grid, earlier), path, blame)
    for task in tasks:
        env, paired, file = task.partition("=")
        version, modules = found[f"code of {task}"]
        files = freeze.collect(path, {name: Path(x) for name, x in modules.items()}, options.out)
        for words, settings in found["points"]:
            if paired and (not file or value_of(words, "dataset")):
                raise UserError(f"--envs {task} needs a file, and no other --dataset")
            dataset = (file or value_of(words, "dataset")) if "dataset" in script.fields else None
            dataset = dataset and str(Path(dataset).expanduser().absolute())
            words = without(words, ["dataset"]) + spell({"dataset": dataset} if dataset else {})
            data = fingerprint(dataset)
            setting = digest([version, env, settings, data])
            entry = Entry(path.stem, version, env, setting, 0, words, os.getcwd(), data)
            learning = {name: x for name, x in settings.items() if name not in found["scoring"]}
            if learning != settings:
                entry = dataclasses.replace(
                    entry, trained_as=digest([version, env, learning, data])
                )
            plan.entries.append(entry)
            plan.scripts[entry.frozen] = script._replace(files=files)
            alike = [old for old in earlier if found["earlier"].get(old.name) == settings]
            twins = [old for old in alike if (old.env, old.data) == (env, data)]
            plan.older[path.stem, setting] = [old for old in twins if old.code != version]
    return {found[f"code of {task}"][0] for task in tasks}
