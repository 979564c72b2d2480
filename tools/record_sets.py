"""From one SAC run, write D4RL's five kinds of set, with the returns that score 0 and 100.

    python tools/record_sets.py RUN --out data/pendulum --rows 20000

It imports the run's own script.py, so use only runs whose code you trust.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import tyro

from onefile_rl import files, runs, tasks
from onefile_rl.files import Json
from onefile_rl.messages import UserError
from onefile_rl.runs.flags import check_ranges
from onefile_rl.tools._command import run_tool
from onefile_rl.tools._hdf5 import new_hdf5
from onefile_rl.tools._play.saved import Saved
from onefile_rl.tools.record_d4rl import write_rows

SETS = ("random", "medium", "expert", "medium-replay", "medium-expert")
KEYS = dict(obs="observations", action="actions", reward="rewards", next_obs="next_observations")
KEYS |= dict(terminal="terminals", timeout="timeouts")


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a finished run of online/sac_continuous.py
    out: Path  # the folder to write the five files to
    rows: runs.Count = 1_000_000  # steps to record for each of random, medium and expert
    medium_score: float = 33.0  # from uniform actions' 0 to the finished one's 100
    episodes: runs.Count = 100  # behind each reference return; an earlier actor plays a fifth


def sampling(run: Saved, weights: torch.Tensor | None) -> tasks.Policy:
    """A policy that samples its actions, from an actor with these weights or else uniformly."""
    runs.seed_everything(run.args.seed)
    agent = run.script.Agent(run.args, run.spaces).eval()
    if weights is not None:
        torch.nn.utils.vector_to_parameters(weights, agent.actor.parameters())
    agent.act = agent.act_uniformly if weights is None else agent.explore
    return tasks.Policy(agent, run.spaces)


def choose(run: Saved, saved: Json, options: Options) -> tuple[list[tasks.Policy], Json]:
    """The random, medium and expert policies, and the files' notes on them."""
    final = torch.nn.utils.parameters_to_vector(run.policy.agent.actor.parameters())
    random, expert = sampling(run, None), sampling(run, final)
    low, high = (run.script.evaluate(x, run.args, options.episodes) for x in (random, expert))
    worst, best = low["return_mean"], high["return_mean"]
    print(f"reference returns: {worst:.1f} uniform, {best:.1f} finished")
    few = -(-options.episodes // 5)  # on the same seeds as these, so that luck mostly cancels
    zero, full = np.mean(low["returns"][:few]), np.mean(high["returns"][:few])
    if best <= worst or full <= zero:
        raise UserError("the finished policy is no better than uniform actions; raise its --steps")
    actors = {int(k.split(".")[1]): x for k, x in saved.items() if k.startswith("actors.")}
    scores = {}
    for step, weights in sorted((actors | {run.args.steps: final}).items()):
        total = run.script.evaluate(sampling(run, weights), run.args, few)["return_mean"]
        scores[step] = 100 * (total - zero) / (full - zero)
        if scores[step] >= options.medium_score:
            break
    step = min(scores, key=lambda each: abs(scores[each] - options.medium_score))
    found = f"the actor of step {step:,}, which scores {scores[step]:.0f}"
    if not abs(scores[step] - options.medium_score) <= 20:
        raise UserError(f"the nearest to medium is {found}; give that as --medium-score to take it")
    if step > run.args.buffer_size:
        raise UserError(f"medium is {found}, but the run kept only its first --buffer-size rows")
    print(f"medium: {found}")
    notes = dict(ref_min_score=worst, ref_max_score=best, medium_step=step, task=run.args.env)
    return [random, sampling(run, actors.get(step, final)), expert], notes


def as_stored(row: Json, policy: tasks.Policy) -> Json:
    stored = {key: np.asarray(row[name]) for name, key in KEYS.items()}
    return stored | {"actions": policy.to_task(stored["actions"]).ravel()}


def play(collector: tasks.Collector, policy: tasks.Policy) -> Iterator[Json]:
    while True:
        obs = collector.observe()
        action = policy(obs)
        step = collector.step(action)
        terminal = step.dataset_terminal[0]
        row = (obs[0], action.ravel(), step.dataset_reward[0], step.next_obs[0], terminal)
        yield dict(zip(KEYS.values(), [*row, step.ended[0] and not terminal], strict=True))


def record(options: Options) -> None:
    check_ranges(options)
    paths = {name: options.out.expanduser() / f"{name}.hdf5" for name in SETS}
    if taken := [path for path in paths.values() if path.exists()]:
        raise UserError(f"{taken[0]} already exists; choose another --out")
    run = Saved(options.run.expanduser())
    saved = runs.read_checkpoint(run.folder)["agent"]
    saved = {name.removeprefix("(buffer)."): x for name, x in saved.items()}
    if "columns.timeout" not in saved or not (run.folder / "result.json").exists():  # its rows
        raise UserError(f"{run.folder} is not a finished run of sac_continuous.py")
    policies, notes = choose(run, saved, options)
    notes |= {"regenerated": True} if tasks.is_benchmark(run.args.env) else {}

    with contextlib.ExitStack() as stack:  # all five appear, or none
        parts = {name: stack.enter_context(files.atomic(path)) for name, path in paths.items()}
        sets = {name: stack.enter_context(new_hdf5(part)) for name, part in parts.items()}
        for name in SETS:
            sets[name].update({f"metadata/{key}": value for key, value in notes.items()})
        for k, policy in enumerate(policies):
            seed = run.args.seed + (k + 1) * 2**32  # which no run has, so the episodes are new
            with tasks.Collector(run.make_env, run.spaces, seed) as collector:
                write_rows(sets[SETS[k]], play(collector, policy), options.rows)
        replay = ({x: saved[f"columns.{x}"][k] for x in KEYS} for k in range(notes["medium_step"]))
        rows = (as_stored(row, run.policy) for row in replay)
        write_rows(sets["medium-replay"], rows, notes["medium_step"])
        ends = np.flatnonzero(sets["medium"]["terminals"][:] | sets["medium"]["timeouts"][:])
        half = ends[-1] + 1 if len(ends) else options.rows  # so that the join is an episode's end
        for key in KEYS.values():
            sets["medium-expert"][key] = np.concatenate([sets[x][key][:half] for x in SETS[1:3]])
    print("wrote", *paths.values(), sep="\n  ")


if __name__ == "__main__":
    run_tool(record, Options, __doc__)
