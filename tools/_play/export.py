"""Write a policy as a torch.export program, once that is shown to act as `load_policy` does."""

import contextlib
import copy
import inspect
import io
import logging
import pickle
import random
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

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
ADD_TORCH = "Give the agent an `act_from(obs)` that does in PyTorch all that acting does"
ONLY_CALL = "Have `act` return just what `act_from` gives for its inputs"
PLAIN = "Acting must be plain PyTorch for any batch: no NumPy, .item() or `if tensor:`"


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)` would tie the program to the type of the example that it was traced on."""
    return torch.ops.aten._to_copy(x, dtype=dtype)


def on_policy_act(agent: Any) -> Callable[[Tensor], Tensor]:
    """Such an agent acts in NumPy, which cannot be traced, so this says the same in PyTorch. A copy
    that acts otherwise is found out when the two are compared."""
    stats = agent.obs_stats
    mean, std, low, high = map(torch.tensor, (stats.mean, stats.var + 1e-8, agent.low, agent.high))
    middle, radius = [torch.tensor(getattr(agent, name, 0)) for name in ("middle", "radius")]
    mappings: list[Callable[[Tensor], Tensor]] = [
        lambda sample: sample.clamp(low, high),
        lambda sample: (middle + radius * sample).clamp(low, high),
        lambda sample: (low + (1 + sample.tanh()) / 2 * (high - low)).clamp(low, high),
    ]
    probe = torch.stack([torch.full_like(low, sample) for sample in (-0.7, 0.3)])
    expected = torch.tensor(agent.to_task(probe.numpy()))
    to_task = min(mappings, key=lambda mapping: (mapping(probe) - expected).abs().max().item())

    def act(obs: Tensor) -> Tensor:
        if agent.args.normalize_obs:
            obs = ((obs - mean) / std.sqrt()).clamp(-stats.clip, stats.clip)
        return to_task(agent.actor(cast(obs, torch.float32)).reshape(-1, *low.shape))

    return act


class Acting:
    """What the policy does around its agent, in PyTorch."""

    def __init__(self, run: Saved) -> None:
        self.policy = run.policy
        self.agent = agent = run.policy.agent
        self.atari = "actions" in run.spaces
        self.on_policy = "rollout_steps" in vars(run.args) and "dataset" not in vars(run.args)
        self.obs_names = ["observation", "desired_goal"] if "goal_dim" in run.spaces else ["obs"]
        self.low = torch.tensor(run.spaces.get("action_low", 0.0))
        self.high = torch.tensor(run.spaces.get("action_high", 0.0))
        self.takes_inputs = hasattr(agent, "act_from")
        if self.takes_inputs:
            self.act = agent.act_from
        else:
            self.act = on_policy_act(agent) if self.on_policy else agent.act
        self.input_names = list(self.example_inputs(1))

    def observations(self, obs: Any) -> list[Tensor]:
        """A batch as the policy takes it, as the program's first inputs."""
        if len(self.obs_names) > 1:
            return [torch.tensor(np.array([row[key] for row in obs])) for key in self.obs_names]
        return [torch.tensor(np.asarray(obs))]

    def example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """The further inputs, in the order in which `act_from` takes them."""
        examples: dict = getattr(self.agent, "example_inputs", lambda _: {})(batch_size)
        names = list(inspect.signature(self.act).parameters)[len(self.obs_names) :]
        return {name: examples[name] for name in names} if set(names) == set(examples) else examples

    def __call__(self, *inputs: Tensor) -> Any:
        given = dict(zip(self.obs_names + self.input_names, inputs, strict=True))
        dtype = torch.uint8 if self.atari else torch.float64 if self.on_policy else torch.float32
        for name in self.obs_names:
            obs = cast(given[name], dtype)
            given[name] = obs if self.atari else obs.reshape(obs.shape[0], -1)
        if getattr(self.policy, "still", None):  # the data's constant columns, in a history too
            limits = torch.tensor(self.policy.obs_low), torch.tensor(self.policy.obs_high)
            given |= {key: given[key].clamp(*limits) for key in {"obs", "observations"} & {*given}}
        result = self.act(*given.values())
        if isinstance(result, tuple):  # what follows the action, such as a hidden state, is kept
            return self.to_task(result[0]), *result[1:]
        return self.to_task(result)

    def to_task(self, action: Tensor) -> Tensor:
        if self.atari or self.on_policy:  # their agents act in the task's own units
            return action
        low, high = self.low, self.high
        is_chunk = self.takes_inputs and action.ndim == 3 and action.shape[2] == low.numel()
        action = action.reshape(*action.shape[: 2 if is_chunk else 1], *low.shape)
        return ((high + low) / 2 + action * (high - low) / 2).clamp(low, high)


def symbolic_len(value: Any) -> Any:
    """Python's `len` gives a plain number, which would fix the size of the batch."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


def trace(run: Saved, acting: Acting, observations: list[Tensor]) -> torch.export.ExportedProgram:
    """The program for any batch. PyTorch takes a size of 1 as fixed, so the example has 2."""
    examples = dict(zip(acting.obs_names, observations, strict=True)) | acting.example_inputs(2)
    batch = torch.export.Dim("batch", min=1)
    shapes = [{0: batch} for _ in observations]
    for name, larger in acting.example_inputs(3).items():  # a recurrent state has its batch second
        shapes.append({k: batch for k, n in enumerate(larger.shape) if n != examples[name].size(k)})

    module: Any = nn.Module()  # without the agent, so that it holds only what acting reads
    module.forward = lambda *inputs: acting(*inputs)
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in examples]
    module.forward.__signature__ = inspect.Signature(parameters)
    complaints = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    with (
        mock.patch.object(run.script, "len", symbolic_len, create=True),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
        mock.patch.object(complaints, "disabled", True),
        contextlib.redirect_stderr(io.StringIO()),  # where a failure prints the graph so far
    ):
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
    inputs: dict[Any, Any] | None  # given to `act_from`, by position or name; None without a call


def contents(agent: Any) -> dict[str, Any]:
    """Something to compare for everything that the agent holds, by dotted name."""
    values = python_state(attributes.walk(agent, "self."))
    tensors = attributes.held(agent, torch.Tensor, "self.")
    found = {name: fingerprint(value) for name, value in values.items()}
    return found | {name: checksum(tensor) for name, tensor in tensors.items()}


def random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


class Watched:
    """Stands in for a policy, and keeps each of its steps."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.steps: list[Step] = []
        self.inputs: dict[Any, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def __call__(self, obs: Any) -> np.ndarray:
        self.inputs = None
        given = copy.deepcopy(obs)
        action = self.policy(obs)
        self.steps.append(Step(given, np.array(action), self.inputs))
        return action

    def act_from(self, *positional: Any, **named: Any) -> Any:
        self.inputs = copy.deepcopy(dict(enumerate(positional)) | named)
        return type(self.agent).act_from(self.agent, *positional, **named)


def watch(run: Saved, watched: Watched) -> list[Step]:
    """The first steps of the run's own evaluation."""
    seeds = iter(runs.evaluation_seeds(run.args.seed, STEPS))
    with run.make_env() as env:
        while (left := STEPS - len(watched.steps)) > 0:
            limited = gym.wrappers.TimeLimit(env, left)
            run.script.play_episode(watched, limited, run.args, next(seeds))
    return watched.steps


def watch_pure(run: Saved, acting: Acting) -> list[Step]:
    """Tracing would freeze a history, or a number drawn in NumPy, without a word."""
    before = contents(acting.agent)
    steps = watch(run, Watched(run.policy))
    if acting.takes_inputs:  # then `act` may keep and draw what it likes, but `act_from` may not
        twin = Watched(run.load_policy())  # so that the agent that is exported stays as it is
        twin.agent.act_from = twin.act_from
        steps = watch(run, twin)
        inputs = [*acting.observations(steps[0].obs), *acting.example_inputs(1).values()]
        before, generators = contents(acting.agent), random_states()
        acting(*inputs)
        culprit, remedy = "`act_from`", "Do that in `act`, and pass the result in as an input"
    else:
        generators = random_states()
        for step in steps:
            run.policy(step.obs)
        culprit, remedy = "acting", ADD_INPUTS
    after = contents(acting.agent)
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


def replay(program: Any, acting: Acting, steps: list[Step]) -> list[float]:
    """The program's difference at each step, given the noise or history that the policy had."""
    differences = []
    chunk: list[np.ndarray] = []  # what is left of the program's last answer
    for step in steps:
        inputs = acting.observations(step.obs)
        if step.inputs is not None or not (acting.input_names or chunk):
            given = step.inputs or {}
            names = enumerate(acting.input_names, len(inputs))
            inputs += [given[place if place in given else name] for place, name in names]
            chunk = list(actions_of(program(*inputs)).reshape(-1, *step.action.shape))
        if not chunk:
            raise UserError("an action did not come from `act_from`. Have `act` call it")
        differences.append(difference(chunk.pop(0), step.action))
    return differences


def in_batches(program: Any, acting: Acting, steps: list[Step]) -> list[float]:
    """Its difference on a whole batch, and on one far outside the episode, where clipping shows."""
    obs = np.concatenate([step.obs for step in steps[::4]])
    if acting.takes_inputs:
        inputs = [*acting.observations(obs), *acting.example_inputs(len(obs)).values()]
        return [difference(actions_of(program(*inputs)), actions_of(acting(*inputs)))]
    batches = [obs, 30 * obs, -30 * obs] if obs.dtype.kind == "f" else [obs]
    return [difference(program(*acting.observations(x)).numpy(), acting.policy(x)) for x in batches]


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
    acting = Acting(run)
    steps = watch_pure(run, acting)
    observations = acting.observations(np.concatenate([step.obs for step in steps[:2]]))
    with path.open("w+b") as file:
        torch.export.save(trace(run, acting, observations), file)
        file.seek(0)
        program = torch.export.load(file)  # the very bytes are what is compared
    module = program.module()
    largest = np.max(replay(module, acting, steps) + in_batches(module, acting, steps))
    # Rounding grows with the size of an action, and a task's may be in the thousands
    sizes = np.abs(np.concatenate([acting.low, acting.high, *[x.action for x in steps]], axis=None))
    if not largest <= TOLERANCE * sizes[sizes < 1e30].max(initial=1):
        advice = ONLY_CALL if acting.takes_inputs else ADD_TORCH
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
