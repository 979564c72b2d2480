"""Judge offline policies from their logs alone: are they better than whoever made the logs?

    python tools/estimate.py RUN [RUN ...]

A RUN is a run folder, or a folder of them such as a sweep's. Each gets an estimate.json and an
estimate.png. docs/logs.md has the method, and what no estimate can see.

The policy is loaded by the run's own script.py, so judge only runs whose code you trust.
"""

import dataclasses
from pathlib import Path
from typing import Annotated

import torch
import tyro

from onefile_rl import data, files
from onefile_rl.files import Json
from onefile_rl.messages import UserError, blame
from onefile_rl.runs.flags import check_ranges
from onefile_rl.runs.stored import read_json
from onefile_rl.tools._command import run_tool
from onefile_rl.tools._estimate import picture
from onefile_rl.tools._estimate.episodes import Episodes
from onefile_rl.tools._estimate.judge import UPDATES, Judge
from onefile_rl.tools._estimate.verdict import decide, describe, describe_weighted
from onefile_rl.tools._play.saved import Saved


@dataclasses.dataclass
class Options:
    runs: tyro.conf.Positional[list[Path]]  # run folders, or folders of them
    dataset: str | None = None  # where the runs' file is now, if it has moved
    updates: Annotated[int, "[1, inf)"] = UPDATES  # in each of the estimators' fits


def find_runs(places: list[Path]) -> dict[Path, Json]:
    """The finished runs, with their configs."""
    found: dict[Path, Json] = {}
    for place in places:
        folders = [path.parent for path in sorted(place.rglob("result.json"))]
        if not folders:
            raise UserError(f"{place} holds no finished run")
        found |= {folder: read_json(folder / "config.json") for folder in folders}
    for folder, config in found.items():
        spaces = config["spaces"]
        if (
            not config.get("dataset")
            or "eval_max_frames" in config["args"]
            or spaces.get("goal_dim")
        ):
            raise UserError(f"{folder} is not the run of a script in offline/")
    return found


def fit_judge(config: Json, options: Options) -> Judge:
    path = options.dataset or config["args"]["dataset"]
    if path and not Path(path).expanduser().exists():
        raise UserError(f"the run's data, {path}, is not there; give its place as --dataset")
    discrete = bool(config["spaces"].get("actions"))
    dataset = data.load(config["args"]["env"], path, units="standard", discrete=discrete)
    if dataset.source["sha256"] != config["dataset"]["sha256"]:
        raise UserError(f"{path} is not the data that the run learned from; give that as --dataset")
    logs = Episodes(dataset, config["dataset"].get("reserve", 0))
    print(f"fitting the estimators to {logs.lengths[logs.fitted].sum():,} rows", flush=True)
    return Judge(logs, options.updates)


def estimate(options: Options) -> None:
    check_ranges(options)
    torch.set_num_threads(1)  # so that an estimate repeats on any machine of a kind
    torch.set_flush_denormal(True)
    judges: dict[tuple, Judge] = {}
    for folder, config in find_runs(options.runs).items():
        policy = Saved(folder).policy
        key: tuple = (
            config["args"]["env"],
            config["dataset"]["sha256"],
            config["dataset"].get("reserve"),
        )
        key += (config["spaces"].get("actions"),)
        if key not in judges:
            judges[key] = fit_judge(config, options)
        with blame(f"cannot play the policy of {folder} in many episodes at once"):
            finding = judges[key].examine(policy)
        result = decide(finding.evidence)
        details = {"updates": options.updates, "evidence": finding.evidence._asdict()}
        files.write(folder / "estimate.json", {"format": 1, **result, **details})
        files.write(folder / "estimate.png", picture.draw(judges[key].logs, finding, result))
        print(f"\n{folder}: {result['verdict']}\n{describe(result)}\n{result['reason']}")
        if "weighted" in result:
            print(describe_weighted(result["weighted"]))
        print(f"picture: {folder / 'estimate.png'}", flush=True)


if __name__ == "__main__":
    run_tool(estimate, Options, __doc__)
