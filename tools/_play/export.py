"""Write a policy as a torch.export program, once that is shown to act as `load_policy` does."""

import inspect
import io
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from _play.program import Acting, trace
from _play.watching import Step, changes, random_states, watch

TOLERANCE = 1e-5
ADD_INPUTS = (
    "Give the agent a pure `act_from(obs, *inputs)` that `act` calls, and `example_inputs(batch_size)`, "
    "as offline/fql.py and offline/dt.py do"
)
ADD_TORCH = "Give the agent an `act_from(obs)` that does in PyTorch all that `act` does"


class Refusal(Exception):
    """No program can be trusted to act as this policy does."""


def agent_of(policy: Any) -> Any:
    if hasattr(policy, "agent"):
        return policy.agent
    # A policy of the first release is a function that closes over its agent
    function = inspect.unwrap(policy)
    return inspect.getclosurevars(function).nonlocals.get("agent") if inspect.isfunction(function) else None


def watch_stateless(script: Any, policy: Any, agent: Any, args: Any) -> list[Step]:
    """Tracing would freeze a history, or a number drawn in NumPy, without a word."""
    with changes(agent) as changed:
        steps = watch(script, policy, agent, args)
    if changed:
        raise Refusal(f"acting changes `{changed[0]}`. {ADD_INPUTS}")
    before = random_states()
    for step in steps:
        policy(step.obs)
    if random_states() != before:
        raise Refusal(f"`act` draws random numbers. {ADD_INPUTS}")
    return steps


def check_pure(acting: Acting, observations: list[Tensor]) -> None:
    inputs = acting.example_inputs(len(observations[0]))
    before = random_states()
    with changes(acting.agent) as changed:
        acting(*observations, *inputs.values())
    if changed:
        raise Refusal(f"`act_from` changes `{changed[0]}`. Keep that in `act`, and pass it in as an input")
    if random_states() != before:
        raise Refusal("`act_from` draws random numbers. Draw them in `act`, and pass them in as an input")


def actions_of(result: Any) -> np.ndarray:
    return (result[0] if isinstance(result, tuple) else result).numpy()


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    if found.size != expected.size:
        return np.inf
    return float(np.abs(found.reshape(expected.shape) - expected).max())


def replay(program: Any, acting: Acting, steps: list[Step]) -> list[float]:
    """The program's difference at each step, given the noise or history that the policy had then."""
    names = list(acting.example_inputs(1))
    differences = []
    chunk: list[np.ndarray] = []  # what is left of the program's last answer
    for step in steps:
        observations = acting.observations(step.obs)
        if step.inputs is not None or not (names or chunk):
            given = step.inputs or {}
            inputs = [given.get(k, given.get(name)) for k, name in enumerate(names, len(observations))]
            chunk = list(actions_of(program(*observations, *inputs)).reshape(-1, *step.action.shape))
        if not chunk:
            raise Refusal("`act` gave an action that did not come from `act_from`. Have `act` call it")
        differences.append(difference(chunk.pop(0), step.action))
    return differences


def in_batches(program: Any, acting: Acting, policy: Any, steps: list[Step]) -> list[float]:
    """Its difference on a whole batch, and on one far outside the episode, where clipping shows."""
    obs = np.concatenate([step.obs for step in steps[::4]])
    observations = acting.observations(obs)
    if acting.takes_inputs:
        inputs = [*observations, *acting.example_inputs(len(obs)).values()]
        return [difference(actions_of(program(*inputs)), actions_of(acting(*inputs)))]
    batches = [obs, 30 * obs, -30 * obs] if obs.dtype.kind == "f" else [obs]
    return [difference(actions_of(program(*acting.observations(batch))), policy(batch)) for batch in batches]


def action_scale(acting: Acting, steps: list[Step]) -> float:
    """Rounding grows with the size of an action, and a task's may be in the thousands."""
    if acting.family == "atari":
        return 1.0
    bounds = np.abs([acting.low.numpy(), acting.high.numpy()])
    return max(1.0, np.abs([step.action for step in steps]).max(), *bounds[bounds < 1e30])


def signature(program: torch.export.ExportedProgram) -> str:
    """Such as `obs [batch, 11], noise [batch, 3] -> actions [batch, 3]`."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def shaped(label: str, name: Any) -> str:
        sizes = [str(size) if isinstance(size, int) else "batch" for size in values[name].shape]
        return f"{label} [{', '.join(sizes)}]"

    inputs = [shaped(str(name), name) for name in program.graph_signature.user_inputs]
    action, *others = program.graph_signature.user_outputs
    outputs = [shaped("actions", action), *(shaped("state", name) for name in others)]
    return f"{', '.join(inputs)} -> {', '.join(outputs)}"


@torch.no_grad()
def build(script: Any, policy: Any, args: Any, spaces: dict[str, Any]) -> tuple[bytes, str]:
    agent = agent_of(policy)
    if agent is None:
        raise Refusal("what `load_policy` returns has no `.agent`. Return `as_policy(agent, spaces)`")
    agent.requires_grad_(False)
    acting = Acting(script, agent, spaces)
    steps = (watch if acting.takes_inputs else watch_stateless)(script, policy, agent, args)
    observations = acting.observations(np.concatenate([step.obs for step in steps[:2]]))
    if acting.takes_inputs:
        check_pure(acting, observations)

    file = io.BytesIO()
    torch.export.save(trace(script, acting, observations), file)
    content = file.getvalue()
    program = torch.export.load(io.BytesIO(content))  # the very bytes are what is compared
    module = program.module()
    largest = np.max(replay(module, acting, steps) + in_batches(module, acting, policy, steps))
    if not largest <= TOLERANCE * action_scale(acting, steps):
        advice = "Have `act` return just what `act_from` gives for its inputs" if acting.takes_inputs else ADD_TORCH
        raise Refusal(f"the program's actions differ from load_policy's by {largest:.2g}. {advice}")
    return content, f"{signature(program)}; at most {largest:.1g} from load_policy over {len(steps)} steps"


def export(script: Any, policy: Any, args: Any, run: Path, path: Path) -> str:
    _, spaces = script.load_settings(run)
    try:
        content, summary = build(script, policy, args, spaces)
    except Refusal as refusal:
        raise script.UserError(f"cannot export {run}: {refusal}.") from None
    except script.UserError:
        raise
    except Exception as error:  # PyTorch's own account runs to pages
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script.__file__]
        place = f" (script.py, line {frames[-1].lineno})" if frames else ""
        cause = str(error).strip().partition("\n")[0][:200]
        advice = "Acting must be plain PyTorch for any batch, in `act` or `act_from`: no NumPy, .item() or `if tensor:`"
        raise script.UserError(f"cannot export {run}: {type(error).__name__}: {cause}{place}. {advice}.") from error
    path.write_bytes(content)
    return summary
