"""Write a policy as a torch.export program or in ONNX, once that acts as `load_policy` does."""

import contextlib
import copy
import inspect
import io
import json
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

from . import onnx_model
from .saved import Saved

STEPS = 100  # on which the two are compared
TOLERANCE = 1e-5
ONNX_TOLERANCE = 1e-4  # onnxruntime rounds otherwise than PyTorch
ONNX_FAR_TOLERANCE = 1e-2  # and far outside the episode a network's sums are huge
ADD_INPUTS = (
    "Give the agent a pure `act_from(obs, *inputs)` that `act` calls, and "
    "`example_inputs(batch_size)`, as offline/fql.py and offline/dt.py do"
)
ADD_TORCH = "The agent needs an `act_from(obs)` that does in PyTorch all that acting does"
ONLY_CALL = "Have `act` return just what `act_from` gives for its inputs"
NEAR_TIE = "Export a .pt2 program, or if the policy met a near tie, try another --seed"
PLAIN = "Acting must be plain PyTorch for any batch: no NumPy, .item() or `if tensor:`"


class Step(NamedTuple):
    obs: Any  # a batch of one
    action: np.ndarray
    inputs: list[Tensor] | None  # that the agent's `act_from` was given; None without a call
    mask: np.ndarray | None  # the discrete actions that the task allowed


def observations(policy: Any, obs: Any) -> dict[str, Tensor]:
    """A batch as the policy takes it, as the program's first inputs."""
    return dict(zip(policy.obs_names, map(torch.tensor, policy.arrays(obs)), strict=True))


def masks(policy: Any, steps: list[Step]) -> dict[str, Tensor]:
    """The program's next input, if the policy learned with masks."""
    if not policy.spaces.get("masked"):
        return {}
    rows = [np.ones(policy.spaces["actions"]) if x.mask is None else x.mask for x in steps]
    return {"mask": torch.from_numpy(np.array(rows, bool))}


def text_labels(policy: Any) -> list[str]:
    choices = getattr(policy, "spaces", {}).get("choices", [])  # a policy before 0.3 has no record
    return [label for label in choices if isinstance(label, str)]


def numbered(policy: Any, actions: np.ndarray) -> np.ndarray:
    """The policy's actions as a program gives them, with each text's number in its place."""
    labels = text_labels(policy)
    return np.array([labels.index(label) for label in actions] if labels else actions)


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


def trace(policy: Any, steps: list[Step], precise: bool = False) -> torch.export.ExportedProgram:
    """The program for any batch. PyTorch takes a size of 1 as fixed, so it is shown 2."""
    obs = np.concatenate([step.obs for step in steps[:2]])
    first = observations(policy, obs) | masks(policy, steps[:2])
    examples = first | example_inputs(policy, 2)
    if precise:
        raw = (*policy.obs_names, "observations")
        examples |= {name: x.double() for name, x in examples.items() if name in raw}
    batch = torch.export.Dim("batch", min=1)
    shapes = [{0: batch} for _ in first]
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


def contents(agent: Any) -> dict[str, Any]:
    """Something to compare for everything that the agent holds, by dotted name."""
    values = python_state(attributes.walk(agent, "self."))
    tensors = attributes.held(agent, torch.Tensor, "self.")
    found = {name: fingerprint(value) for name, value in values.items()}
    return found | {name: checksum(tensor) for name, tensor in tensors.items()}


def random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def rounded(obs: Any) -> Any:
    """Observations with float32 in place of float64. With goals, each is a dictionary."""
    if isinstance(obs, dict):
        return {key: rounded(np.asarray(part)) for key, part in obs.items()}
    if obs.dtype == object:
        return np.array([rounded(row) for row in obs])
    return obs.astype(np.float32) if obs.dtype == np.float64 else obs


def needs_float64(policy: Any, steps: list[Step]) -> bool:
    """Whether float32 would blur a column by a thousandth of its spread, as in 1e5 ± 1e-2."""
    if policy.units is None and not policy.greedy:  # such a policy begins by rounding to float32
        return False
    rows = np.concatenate([policy.arrays(step.obs)[0] for step in steps]).reshape(len(steps), -1)
    spread = (rows - rows[0]).std(0)
    if policy.units is not None:  # the data knows better, unless a column stood still in it
        std = np.array(policy.spaces["units"]["std"])
        spread = np.where(std > 0, std, spread)
    blur = np.abs(rows - rounded(rows)).max(0)
    return any(0 < size < 1000 * error for size, error in zip(spread, blur, strict=True))


class Watched:
    """Stands in for a policy, and keeps each of its steps. Python's profiling hook shows which
    noise or history the agent's `act` hands to its `act_from`."""

    def __init__(self, policy: Any, in_float32: bool = False) -> None:
        self.policy = policy
        self.in_float32 = in_float32
        self.steps: list[Step] = []
        self.inputs: list[Tensor] | None = None
        act_from = inspect.unwrap(getattr(type(policy.agent), "act_from", len))
        self.code = getattr(act_from, "__code__", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def __call__(self, obs: Any, *mask: np.ndarray | None) -> np.ndarray:
        self.inputs = None
        obs = rounded(obs) if self.in_float32 else obs
        given = copy.deepcopy(obs)
        earlier = sys.getprofile()
        sys.setprofile(self.notice)
        try:
            action = self.policy(obs, *mask)
        finally:
            sys.setprofile(earlier)
        self.steps.append(Step(given, numbered(self, action), self.inputs, *mask or [None]))
        return action

    def notice(self, frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is self.code:
            names, rest, _, values = inspect.getargvalues(frame)
            given = [values[name] for name in names[1:]] + [*values.get(rest or "", ())]
            self.inputs = copy.deepcopy(given)


def watch(run: Saved, watched: Watched) -> list[Step]:
    """The first steps of the run's own evaluation."""
    seeds = iter(runs.evaluation_seeds(run.args.seed, STEPS))
    with run.trial_env() as env:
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
            inputs = observations(policy, step.obs) | masks(policy, [step])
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
    mask = masks(policy, steps[::4])
    if further := example_inputs(policy, len(obs)):
        inputs = observations(policy, obs) | mask | further
        found, expected = program(*inputs.values()), act_from(policy, inputs)
        return [difference(actions_of(found), actions_of(expected))]
    batches = [obs, 30 * obs, -30 * obs] if obs.dtype.kind == "f" else [obs]
    found = [program(*(observations(policy, x) | mask).values()).numpy() for x in batches]
    expected = [run.policy(x, *map(Tensor.numpy, mask.values())) for x in batches]
    return [difference(x, numbered(policy, y)) for x, y in zip(found, expected, strict=True)]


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


def action_size(policy: Any, steps: list[Step]) -> float:
    """Rounding grows with the size of an action, and a task's may be in the thousands."""
    if policy.spaces["actions"]:  # a choice is the same or not
        return 0
    sizes = np.abs(np.concatenate([policy.low, policy.high, *[x.action for x in steps]], axis=None))
    return sizes[sizes < 1e30].max(initial=1)


def check_program(program: Any, policy: Any, run: Saved, steps: list[Step]) -> float:
    """Its largest difference from the policy, which must be no more than rounding."""
    module = program.module()
    largest = np.max(replay(module, policy, steps) + in_batches(module, policy, run, steps))
    if not largest <= TOLERANCE * action_size(policy, steps):
        advice = ONLY_CALL if example_inputs(policy, 1) else ADD_TORCH
        raise UserError(f"its actions would differ from load_policy's by {largest:.2g}. {advice}")
    return largest


def column_names(run: Saved) -> dict[str, list[str]]:
    found = {}
    if names := run.spaces.get("names"):
        found = {"observation_names": names["observations"], "action_names": names["actions"]}
    if names or text_labels(run):
        found |= {"action_labels": run.spaces["choices"]} if "choices" in run.spaces else {}
    return found


def metadata(run: Saved) -> dict[str, str]:
    return {key: json.dumps(names) for key, names in column_names(run).items()}


def write_program(run: Saved, policy: Any, steps: list[Step], path: Path) -> tuple[str, float]:
    with path.open("w+b") as file:
        torch.export.save(trace(policy, steps), file, extra_files=metadata(run))
        file.seek(0)
        program = torch.export.load(file)  # the very bytes are what is compared
    return signature(program), check_program(program, policy, run, steps)


def write_onnx(run: Saved, policy: Any, steps: list[Step], path: Path) -> tuple[str, float]:
    """An input of ONNX has one type. That is float32, which most callers have, where it will do."""
    precise = needs_float64(policy, steps)
    if not precise:  # the policy must see the same numbers as the model
        steps = watch(run, Watched(run.load_policy(), in_float32=True))
    program = trace(policy, steps, precise)
    check_program(program, policy, run, steps)  # so that a fault of the agent's is named as such
    model = onnx_model.convert(program, metadata(run), text_labels(policy))
    session = onnx_model.Session(model)
    near = np.max(replay(session, policy, steps))
    far = np.max(in_batches(session, policy, run, steps))
    for largest, tolerance in [(near, ONNX_TOLERANCE), (far, ONNX_FAR_TOLERANCE)]:
        if not largest <= tolerance * action_size(policy, steps):
            fault = f"in onnxruntime its actions would differ from load_policy's by {largest:.2g}"
            raise UserError(f"{fault}. {NEAR_TIE}")
    path.write_bytes(model)
    return session.signature(), near


WRITERS = {".onnx": write_onnx, ".pt2": write_program}


@torch.no_grad()
def write(run: Saved, path: Path, suffix: str) -> str:
    run.policy.agent.requires_grad_(False)
    policy = run.exportable()
    steps = watch_pure(run, policy)
    shapes, largest = WRITERS[suffix](run, policy, steps, path)
    lines = [f"{shapes}; at most {largest:.1g} from load_policy over {len(steps)} steps"]
    lines += [f"{key}, in order: {names!r}" for key, names in column_names(run).items()]
    return "\n".join(lines)


def export(run: Saved, path: Path, suffix: str) -> str:
    """The suffix chooses the format. `path` is a temporary file, which lacks it."""
    try:
        return write(run, path, suffix)
    except (UserError, OSError) as error:
        raise UserError(f"cannot export {run.folder}: {error}.") from error
    except Exception as error:  # PyTorch's own account runs to pages
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == run.script.__file__]
        place = f" (script.py, line {lines[-1]})" if lines else ""
        cause = f"{type(error).__name__}: {first_line(error)[:200]}{place}"
        raise UserError(f"cannot export {run.folder}: {cause}. {PLAIN}.") from error
