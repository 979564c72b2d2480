"""The flags that every script has, and how presets fill in those that the user did not give."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import tyro

from ..files import Json
from ..messages import UserError, say
from .code import Source

# A flag's type carries its range, which is checked before training
Count = Annotated[int, "[1, inf)"]
Positive = Annotated[float, "(0, inf)"]
Weight = Annotated[float, "[0, inf)"]
Fraction = Annotated[float, "[0, 1]"]
Episodes = Annotated[int, "[1, 100000]"]
Origin = Annotated[str | None, "a run folder"]  # whose weights then count in this run's identity
Presets = dict[str, dict[str, Any]]

# Flags that change neither what is learned nor the final score. Data counts by content, not path.
INCIDENTAL = {"dataset", "run_dir", "resume", "track", "log_every", "keep_every", "stop_after"}
INCIDENTAL |= {"device", "threads", "compile", "cuda_graph", "subprocesses"}
INCIDENTAL |= {"eval_every", "eval_episodes", "eval_workers"}


class RemembersKeywords(type):
    """So that `Args(beta=3.0)` keeps its value under a preset, even if that is also the default."""

    def __call__(cls, **keywords: Any) -> Any:
        args = super().__call__(**keywords)
        if "implied" not in keywords:  # dataclasses.replace passes it on
            args.implied = {key: x for key, x in settings(args).items() if key not in keywords}
        return args


@dataclass
class Flags(metaclass=RemembersKeywords):
    env: str = ""  # the task
    steps: Count = 1_000_000  # the length of the run
    seed: Annotated[int, "[0, 4294967295]"] = 0  # of the weights, batches and episodes
    init: Origin = None  # start from the weights of this run folder
    init_parts: tuple[str, ...] = ()  # take only these of its agent's attributes, such as actor
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Annotated[int, "[1, 1024]"] = 1  # CPU threads for PyTorch
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"  # of the hidden layers' products
    compile: tyro.conf.DisallowNone[bool | None] = None  # compile the update; None: where it pays
    cuda_graph: bool = True  # on a GPU, replay the whole update as one CUDA graph
    eval_every: Annotated[int | None, "[0, inf)"] = None  # steps; None: steps / 20, 0: never
    eval_episodes: Episodes = 10  # episodes in each of those evaluations
    final_eval_episodes: Episodes = 100  # episodes behind the final score
    eval_workers: Annotated[int | None, "[1, 256]"] = None  # processes that play them; None: auto
    log_every: Count = 1000  # steps between logged losses
    keep_every: Annotated[int, "[0, inf)"] = 0  # steps between snapshots that are kept; 0: none
    stop_after: Annotated[int | None, "[1, inf)"] = None  # checkpoint and stop after so many turns
    run_dir: str | None = None  # None: runs/<script>/<env>/seed<k>-<hash>
    resume: bool = False  # carry on a run although its settings, data or code have changed
    track: bool = False  # also log to Weights & Biases

    # The settings that came from a default or a preset. Any other value is the user's own.
    implied: tyro.conf.Suppress[Json] = field(default_factory=dict, repr=False, compare=False)
    script: ClassVar[Source]

    def __init_subclass__(cls, script: str | None = None) -> None:
        if script:  # read now, as Python has just done, since the user may edit it during the run
            cls.script = Source(Path(script))


AnyFlags = TypeVar("AnyFlags", bound=Flags)


def flag_fields(args: Flags | type[Flags]) -> list[dataclasses.Field]:
    return [each for each in dataclasses.fields(args) if each.name != "implied"]


def notes_on(flag: dataclasses.Field) -> tuple:
    return getattr(flag.type, "__metadata__", ("",))


def settings(args: Flags) -> Json:
    return {each.name: getattr(args, each.name) for each in flag_fields(args)}


def given(args: Flags) -> Json:
    """The settings that the user chose."""
    values = settings(args).items()
    chosen = {key: x for key, x in values if key not in args.implied or x != args.implied[key]}
    automatic = [each.name for each in flag_fields(args) if each.default == "auto"]
    return {key: x for key, x in chosen.items() if not (key in automatic and x == "auto")}


def scoring(args: Flags | type[Flags]) -> set[str]:
    """The flags that change how the policy acts or is scored, and not what it learns."""
    marked = {each.name for each in flag_fields(args) if "scoring" in notes_on(each)}
    return {"final_eval_episodes", *marked}


def unhashed(args: Flags) -> set[str]:
    return INCIDENTAL | scoring(args)


def as_json(value: Any) -> Any:
    """A value as it reads back from config.json."""
    return json.loads(json.dumps(value, default=str))


def fill(args: AnyFlags, **values: Any) -> AnyFlags:
    """A copy with these values, except where the user has chosen one."""
    chosen = given(args)
    values = {key: value for key, value in values.items() if chosen.get(key) is None}
    return dataclasses.replace(args, **values, implied=args.implied | values)


def apply_preset(args: AnyFlags, presets: Presets, names: Iterable[str]) -> AnyFlags:
    """Fill in the row that --preset names, or else the first of `names` that has a row."""
    presets = {"default": {}} | presets
    name = given(args).get("preset") or next((x for x in names if x in presets), "default")
    if name not in presets:
        raise UserError(f"--preset must be auto or one of {', '.join(presets)}, not {name}")
    args = fill(type(args)(**given(args)), **presets[name], preset=name)
    if presets[name]:
        values = ", ".join(f"{key} {getattr(args, key)}" for key in presets[name])
        say(f"preset: {name} ({values})")
    return args


def origins(args: Flags) -> dict[str, Path]:
    """The other runs that this one starts from, by flag."""
    values = {
        each.name: getattr(args, each.name) for each in flag_fields(args) if each.type == Origin
    }
    return {name: Path(value).expanduser() for name, value in values.items() if value}


def check_ranges(args: Any) -> None:
    """Of any dataclass of flags: a script's, or a tool's."""
    for each in flag_fields(args):
        value = getattr(args, each.name)
        if value is None:
            continue
        flag = "--" + each.name.replace("_", "-")
        interval = str(notes_on(each)[0])
        if re.fullmatch(r"[\[(]\S+, \S+[\])]", interval):
            low, high = map(float, interval[1:-1].split(","))
            above = value >= low if interval[0] == "[" else value > low
            below = value <= high if interval[-1] == "]" else value < high
            if not (above and below):
                raise UserError(f"{flag} must be in {interval}, not {value}")
        if flag.endswith("-min") and not value <= getattr(args, each.name[:-3] + "max", math.inf):
            raise UserError(f"{flag} must not be above {flag[:-3]}max")


def parse(kind: type[AnyFlags], words: list[str], description: str | None = None) -> AnyFlags:
    """A command line, as the `Args` that has just its flags as keywords."""
    fields = kind.__dataclass_fields__
    for name in [each for each in Flags.__dataclass_fields__ if each not in ("env", "steps")]:
        fields[name] = fields.pop(name)  # --help lists the method's own flags first
    parsed = settings(tyro.cli(kind, args=words, description=description))
    named = {word[2:].partition("=")[0].replace("-", "_") for word in words if word[:2] == "--"}
    return kind(**{key: x for key, x in parsed.items() if key in named or f"no_{key}" in named})
