"""Write a policy as a torch.export program, once that is shown to act as `load_policy` does."""

import contextlib
import copy
import inspect
import io
import pickle
import random
import sys
import traceback
import types
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from onefile_rl import attributes, runs
from onefile_rl.messages import UserError, first_line
from onefile_rl.runs.state import checksum, fingerprint, python_state

from .saved import Saved

STEPS = 100  # on which the two are compared
TOLERANCE = 1e-5
ADD_INPUTS = (
    "Give the agent a pure `act_from(obs, *inputs)` that `act` calls, and "
    "`example_inputs(batch_size)`, as offline/fql.py and offline/dt.py do"
)
ADD_TORCH = "The agent needs an `act_from(obs)` that does in PyTorch all that acting does"
ONLY_CALL = "Have `act` return just what `act_from` gives for its inputs"
PLAIN = "Acting must be plain PyTorch for any batch: no NumPy, .item() or `if tensor:`"


def observations(policy: Any, obs: Any) -> dict[str, Tensor]:
    """A batch as the policy takes it, as the program's first inputs."""
    return dict(zip(policy.obs_names, map(torch.tensor, policy.arrays(obs)), strict=True))


def example_inputs(policy: Any, batch_size: int) -> dict[str, Tensor]:
    """The further inputs, in the order in which the agent's `act_from` takes them."""
    if not hasattr(policy.agent, "example_inputs"):
        return {}
    examples = policy.agent.example_inputs(batch_size)
    names = list(inspect.signature(policy.agent.act_from).parameters)[len(policy.obs_names) :]
    return {name: examples[name] for name in names} if set(names) == set(examples) else examples


def act_from(policy: Any, inputs: dict[str, Tensor]) -> Any:
    further = {name: x for name, x in inputs.items() if name not in policy.obs_names}
    return policy.act_from(*[inputs[name] for name in policy.obs_names], **further)


def trace(policy: Any, obs: Any) -> torch.export.ExportedProgram:
    """The program for any batch. PyTorch takes a size of 1 as fixed, so `obs` has 2."""
    examples = observations(policy, obs) | example_inputs(policy, 2)
    batch = torch.export.Dim("batch", min=1)
    shapes = [{0: batch} for _ in policy.obs_names]
    for name, larger in example_inputs(policy, 3).items():  # a recurrent state has its batch second
        shapes.append({k: batch for k, n in enumerate(larger.shape) if n != examples[name].size(k)})

    module: Any = nn.Module()  # without the agent, so that it holds only what acting reads
    module.forward = lambda *inputs: act_from(policy, dict(zip(examples, inputs, strict=True)))
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in examples]
    module.forward.__signature__ = inspect.Signature(parameters)
    torch.distributions.Distribution.set_default_validate_args(False)  # its checks read values
    with contextlib.redirect_stderr(io.StringIO()):  # where a failure prints the graph so far
        inputs = tuple(x.clone() for x in examples.values())
        program = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
    for name, weight in program.constants.items():
        program.constants[name] = weight.detach().clone()  # a view would bring all that it views
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has this machine's paths
    return program


class Step(NamedTuple):
    obs: Any  # a batch of one
    action: np.ndarray
    inputs: list[Tensor] | None  # that the agent's `act_from` was given; None without a call


def contents(agent: Any) -> dict[str, Any]:
    """Something to compare for everything that the agent holds, by dotted name."""
    values = python_state(attributes.walk(agent, "self."))
    tensors = attributes.held(agent, torch.Tensor, "self.")
    found = {name: fingerprint(value) for name, value in values.items()}
    return found | {name: checksum(tensor) for name, tensor in tensors.items()}


def random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


class Watched:
    """Stands in for a policy, and keeps each of its steps. Python's profiling hook shows which
    noise or history the agent's `act` hands to its `act_from`."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.steps: list[Step] = []
        self.inputs: list[Tensor] | None = None
        act_from = inspect.unwrap(getattr(type(policy.agent), "act_from", len))
        self.code = getattr(act_from, "__code__", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def __call__(self, obs: Any) -> np.ndarray:
        self.inputs = None
        given = copy.deepcopy(obs)
        earlier = sys.getprofile()
        sys.setprofile(self.notice)
        try:
            action = self.policy(obs)
        finally:
            sys.setprofile(earlier)
        self.steps.append(Step(given, np.array(action), self.inputs))
        return action

    def notice(self, frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is self.code:
            names, rest, _, values = inspect.getargvalues(frame)
            given = [values[name] for name in names[1:]] + [*values.get(rest or "", ())]
            self.inputs = copy.deepcopy(given)


def watch(run: Saved, watched: Watched) -> list[Step]:
    """The first steps of the run's own evaluation."""
    seeds = iter(runs.evaluation_seeds(run.args.seed, STEPS))
    with run.make_env() as env:
        while (left := STEPS - len(watched.steps)) > 0:
            limited = gym.wrappers.TimeLimit(env, left)
            run.script.play_episode(watched, limited, run.args, next(seeds))
    return watched.steps


def watch_pure(run: Saved, policy: Any) -> list[Step]:
    """Tracing would freeze a history, or a number drawn in NumPy, without a word."""
    before = contents(policy.agent)
    if example_inputs(policy, 1):  # then `act` may keep and draw what it likes
        steps = watch(run, Watched(run.load_policy()))  # on a twin, so that ours stays as it is
        inputs = observations(policy, steps[0].obs) | example_inputs(policy, 1)
        generators = random_states()
        act_from(policy, inputs)
        culprit, remedy = "`act_from`", "Do that in `act`, and pass the result in as an input"
    else:
        steps = watch(run, Watched(run.policy))
        generators = random_states()
        for step in steps:
            run.policy(step.obs)
        culprit, remedy = "acting", ADD_INPUTS
    after = contents(policy.agent)
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise UserError(f"{culprit} changes `{changed[0]}`. {remedy}")
    if random_states() != generators:
        raise UserError(f"{culprit} draws random numbers. {remedy}")
    return steps


def actions_of(result: Any) -> np.ndarray:
    return (result[0] if isinstance(result, tuple) else result).numpy()


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    same_size = found.size == expected.size
    return float(np.abs(found.ravel() - expected.ravel()).max()) if same_size else np.inf


def replay(program: Any, policy: Any, steps: list[Step]) -> list[float]:
    """The program's difference at each step, given the noise or history that the policy had."""
    differences = []
    names = list(example_inputs(policy, 1))
    chunk: list[np.ndarray] = []  # what is left of the program's last answer
    for step in steps:
        if step.inputs is not None or not (names or chunk):
            inputs = observations(policy, step.obs)
            inputs |= dict(zip(names, (step.inputs or [])[len(inputs) :], strict=False))
            if "observations" in inputs and policy.units is not None:  # the program takes them raw
                mean, std = torch.tensor(policy.units)
                inputs["observations"] = mean + std * inputs["observations"]
            chunk = list(actions_of(program(*inputs.values())).reshape(-1, *step.action.shape))
        if not chunk:
            raise UserError("an action did not come from `act_from`. Have `act` call it")
        differences.append(difference(chunk.pop(0), step.action))
    return differences


def in_batches(program: Any, policy: Any, run: Saved, steps: list[Step]) -> list[float]:
    """Its difference on a whole batch, and on one far outside the episode, where clipping shows."""
    obs = np.concatenate([step.obs for step in steps[::4]])
    if further := example_inputs(policy, len(obs)):
        inputs = observations(policy, obs) | further
        found, expected = program(*inputs.values()), act_from(policy, inputs)
        return [difference(actions_of(found), actions_of(expected))]
    batches = [obs, 30 * obs, -30 * obs] if obs.dtype.kind == "f" else [obs]
    found = [program(*observations(policy, x).values()).numpy() for x in batches]
    return list(map(difference, found, map(run.policy, batches)))


def signature(program: torch.export.ExportedProgram) -> str:
    """Such as `obs [batch, 11], noise [batch, 3] -> actions [batch, 3]`."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def shaped(label: object, name: Any) -> str:
        sizes = [str(size) if isinstance(size, int) else "batch" for size in values[name].shape]
        return f"{label} [{', '.join(sizes)}]"

    inputs = [shaped(name, name) for name in program.graph_signature.user_inputs]
    action, *others = program.graph_signature.user_outputs
    outputs = [shaped("actions", action), *(shaped("state", name) for name in others)]
    return f"{', '.join(inputs)} -> {', '.join(outputs)}"


@torch.no_grad()
def write_program(run: Saved, path: Path) -> str:
    run.policy.agent.requires_grad_(False)
    policy = run.exportable()
    steps = watch_pure(run, policy)
    with path.open("w+b") as file:
        torch.export.save(trace(policy, np.concatenate([x.obs for x in steps[:2]])), file)
        file.seek(0)
        program = torch.export.load(file)  # the very bytes are what is compared
    module = program.module()
    largest = np.max(replay(module, policy, steps) + in_batches(module, policy, run, steps))
    # Rounding grows with the size of an action, and a task's may be in the thousands
    sizes = np.abs(np.concatenate([policy.low, policy.high, *[x.action for x in steps]], axis=None))
    if not largest <= TOLERANCE * sizes[sizes < 1e30].max(initial=1):
        advice = ONLY_CALL if example_inputs(policy, 1) else ADD_TORCH
        raise UserError(f"its actions would differ from load_policy's by {largest:.2g}. {advice}")
    return f"{signature(program)}; at most {largest:.1g} from load_policy over {len(steps)} steps"


def export(run: Saved, path: Path) -> str:
    try:
        return write_program(run, path)
    except (UserError, OSError) as error:
        raise UserError(f"cannot export {run.folder}: {error}.") from error
    except Exception as error:  # PyTorch's own account runs to pages
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == run.script.__file__]
        place = f" (script.py, line {lines[-1]})" if lines else ""
        cause = f"{type(error).__name__}: {first_line(error)[:200]}{place}"
        raise UserError(f"cannot export {run.folder}: {cause}. {PLAIN}.") from error
