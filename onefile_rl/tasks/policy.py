"""An agent as its task sees it. The mapping between the two works in NumPy and in PyTorch."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .spec import Spaces

Array = TypeVar("Array", np.ndarray, Tensor)


def like(x: Any, *constants: np.ndarray) -> list[Any]:
    return [torch.tensor(each) if isinstance(x, Tensor) else each for each in constants]


def cast(x: Any, dtype: str) -> Any:
    if isinstance(x, Tensor):  # `x.to` would tie a program to the type that it was traced on
        return torch.ops.aten._to_copy(x, dtype=getattr(torch, dtype))
    return x.astype(dtype)


class Policy:
    """A function from a batch of raw observations to actions in the task's own units.

    The agent's `act` takes tensors, and gives actions in [-1, 1] or the numbers of choices. An
    agent that has `greedy` does all of its own mapping, in NumPy.
    """

    def __init__(self, agent: Any, spaces: Spaces) -> None:
        self.agent = agent
        self.spaces = spaces
        self.device = next(agent.parameters()).device
        self.greedy = agent.greedy() if hasattr(agent, "greedy") else None
        self.obs_shape = spaces.get("obs_shape", [spaces["obs_dim"]])
        self.obs_names = ["observation", "desired_goal"] if spaces.get("goal_dim") else ["obs"]
        self.low = np.array(spaces["action_low"], np.float32)
        self.high = np.array(spaces["action_high"], np.float32)
        # The agent has learned nothing of a column that stood still in the data, and its
        # normaliser would magnify the least drift. So such a column is held to the data's range.
        self.limits = None
        if still := spaces.get("still"):
            self.limits = np.array([[-np.inf], [np.inf]], np.float32).repeat(spaces["obs_dim"], 1)
            self.limits[:, still["columns"]] = still["low"], still["high"]

    def reset(self, *arguments: Any) -> None:
        """Tell the agent that an episode starts, if it has a `reset` to hear that."""
        if hasattr(self.agent, "reset"):
            self.agent.reset(*arguments)

    def from_task(self, obs: Array, learning: bool = False) -> Array:
        """Observations as the agent is to see them. Say so if it is `learning` from these: it then
        begins to see a column beyond the data's range, on a logarithmic scale."""
        rows = cast(obs, self.spaces.get("obs_dtype", "float32")).reshape(-1, *self.obs_shape)
        if self.limits is None:
            return rows
        held = rows.clip(*like(rows, *self.limits))
        if learning:
            self.notice(rows - held)
        if not hasattr(self.agent, "beyond_data"):
            return held
        (gain,) = like(rows, self.agent.beyond_data)
        asinh: Any = torch.asinh if isinstance(rows, Tensor) else np.arcsinh
        return held + asinh(gain * (rows - held))

    def notice(self, excess: Any) -> None:
        """A column's unit is the first excess that training meets. The agent keeps its inverse, so
        that a checkpoint does."""
        gain = vars(self.agent).setdefault("beyond_data", np.zeros(excess.shape[1], np.float32))
        size = np.abs(excess).max(0)
        new = (gain == 0) & (size > 0)
        gain[new] = 1 / size[new]

    def to_task(self, action: Array) -> Array:
        if self.spaces.get("actions"):
            return action
        low, high = like(action, self.low, self.high)
        scaled = (high + low) / 2 + action.reshape(-1, *low.shape) * (high - low) / 2
        return scaled.clip(low, high)

    def arrays(self, obs: Any) -> list[np.ndarray]:
        """An array for each of `obs_names`. With goals, `obs` is a list of the task's dictionaries,
        or one dictionary of arrays."""
        if not self.spaces.get("goal_dim"):
            return [np.asarray(obs)]
        if isinstance(obs, dict):
            return [np.asarray(obs[key]) for key in self.obs_names]
        return [np.array([row[key] for row in obs]) for key in self.obs_names]

    def agent_inputs(self, obs: Any, goal: Any = None) -> list[Any]:
        if goal is None:
            return [self.from_task(obs)]
        return [self.from_task(obs), cast(goal, "float32").reshape(-1, self.spaces["goal_dim"])]

    @torch.no_grad()
    def act(self, obs: Any) -> np.ndarray:
        """The agent's actions, before they are mapped to the task's units."""
        inputs = [torch.from_numpy(x).to(self.device) for x in self.agent_inputs(*self.arrays(obs))]
        return self.agent.act(*inputs).cpu().numpy()

    def __call__(self, obs: Any) -> np.ndarray:
        if self.greedy:
            return self.greedy(np.asarray(obs).reshape(-1, *self.obs_shape))
        return self.to_task(self.act(obs))

    def act_from(self, *observed: Tensor, **inputs: Tensor) -> Any:
        """The policy in plain PyTorch, which is what is exported. `inputs` are the noise or history
        that the agent's `act_from` takes, with any past `observations` raw."""
        act = getattr(self.agent, "act_from", None) or self.agent.act
        if self.greedy:
            return act(cast(observed[0], "float64").reshape(-1, *self.obs_shape), *inputs.values())
        if "observations" in inputs:
            past = inputs["observations"]
            inputs["observations"] = self.from_task(past).reshape(past.shape)
        result = act(*self.agent_inputs(*observed), *inputs.values())
        action, *state = result if isinstance(result, tuple) else [result]
        mapped = self.to_task(action)
        if action.ndim == 3 and action.shape[2] == self.low.size:  # a chunk of several steps
            mapped = mapped.reshape(*action.shape[:2], *self.low.shape)
        return (mapped, *state) if state else mapped
