"""An agent as its task sees it. The mapping between the two works in NumPy and in PyTorch."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .spec import Spaces

Array = TypeVar("Array", np.ndarray, Tensor)


def like(x: Any, *constants: np.ndarray) -> list[Any]:
    return [torch.tensor(each) if isinstance(x, Tensor) else each for each in constants]


def rows_of(table: Any, *keys: str, dtype: type) -> Any:
    return np.array([table[key] for key in keys], dtype) if table else None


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
        self.choices = np.array(spaces["choices"]) if "choices" in spaces else None
        self.goal_columns = slice(*spaces.get("goal_columns", [None]))
        self.units = rows_of(spaces.get("units"), "mean", "std", dtype=np.float64)
        self.limits = rows_of(spaces.get("limits"), "low", "high", dtype=np.float32)
        if self.units is not None:
            self.units[1, self.units[1] == 0] = 1  # a column that stood still has no unit yet

    def reset(self, *arguments: Any) -> None:
        """Tell the agent that an episode starts, if it has a `reset` to hear that."""
        if hasattr(self.agent, "reset"):
            self.agent.reset(*arguments)

    def from_task(self, obs: Array, learning: bool = False) -> Array:
        """Observations as the agent is to see them. Say so if it is `learning` from these: it then
        begins to see a column beyond the data's limits, on a logarithmic scale."""
        rows = obs.reshape(-1, *self.obs_shape)
        if learning and self.limits is not None:
            self.notice(self.standardized(rows, slice(None)))
        return self.held(self.standardized(rows, slice(None)), slice(None))

    def standardized(self, rows: Array, columns: slice) -> Array:
        if self.units is not None:
            mean, std = like(rows, *self.units[:, columns])
            rows = (cast(rows, "float64") - mean) / std
        return cast(rows, self.spaces.get("obs_dtype", "float32"))

    def held(self, rows: Array, columns: slice) -> Array:
        if self.limits is None:
            return rows
        held = rows.clip(*like(rows, *self.limits[:, columns]))
        if not hasattr(self.agent, "beyond_data"):
            return held
        (gain,) = like(rows, self.agent.beyond_data[columns])
        asinh: Any = torch.asinh if isinstance(rows, Tensor) else np.arcsinh
        return held + asinh(gain * (rows - held))

    def notice(self, rows: Any) -> None:
        """Beyond its limits, a column's unit is a share of their width, or for a constant one its
        first real move. The agent keeps the inverse, so that a checkpoint does."""
        low, high = self.limits
        gain = vars(self.agent).setdefault("beyond_data", np.zeros_like(low))
        excess = np.abs(rows - rows.clip(low, high)).max(0)
        size = np.nan_to_num(low, neginf=0) if self.units is None else self.units[0] / self.units[1]
        new = (gain == 0) & (excess > 1e-6 * np.abs(size))
        gain[new] = 1 / np.where(high > low, (high - low) / 8, excess)[new]

    def to_task(self, action: Array) -> Array:
        if self.spaces.get("actions"):
            # A tensor can hold no text, so an exported program gives such a label's number
            if self.choices is None or (
                isinstance(action, Tensor) and self.choices.dtype.kind == "U"
            ):
                return action
            return like(action, self.choices)[0][action]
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
        goal = self.standardized(goal.reshape(-1, self.spaces["goal_dim"]), self.goal_columns)
        return [self.from_task(obs), self.held(goal, self.goal_columns)]

    @torch.no_grad()
    def act(self, obs: Any, mask: Any = None) -> np.ndarray:
        """The agent's actions, before they are mapped to the task's units."""
        arrays = self.agent_inputs(*self.arrays(obs)) + self.masks(mask)
        return self.agent.act(*[torch.from_numpy(x).to(self.device) for x in arrays]).cpu().numpy()

    def masks(self, mask: Any) -> list[np.ndarray]:
        """As the agent's further inputs: a row for each observation, or one for them all."""
        if mask is None:
            return []
        rows = np.array(mask, bool, ndmin=2)
        if rows.shape[1] != self.spaces["actions"] or not rows.any(1).all():
            raise ValueError(f"a mask has {self.spaces['actions']} entries, and allows some action")
        return [rows]

    def __call__(self, obs: Any, mask: Any = None) -> np.ndarray:
        if not self.greedy:
            return self.to_task(self.act(obs, mask))
        action = self.greedy(np.asarray(obs).reshape(-1, *self.obs_shape), *self.masks(mask))
        return self.to_task(action) if self.spaces.get("actions") else action

    def act_from(self, *observed: Tensor, **inputs: Tensor) -> Any:
        """The policy in plain PyTorch, which is what is exported. `inputs` are the noise, mask or
        history that the agent's `act_from` takes, with any past `observations` raw."""
        act = getattr(self.agent, "act_from", None) or self.agent.act
        if self.greedy:
            obs = cast(observed[0], "float64").reshape(-1, *self.obs_shape)
            action = act(obs, *inputs.values())
            return self.to_task(action) if self.spaces.get("actions") else action
        if "observations" in inputs:
            past = inputs["observations"]
            inputs["observations"] = self.from_task(past).reshape(past.shape)
        result = act(*self.agent_inputs(*observed), *inputs.values())
        action, *state = result if isinstance(result, tuple) else [result]
        mapped = self.to_task(action)
        if action.ndim == 3 and action.shape[2] == self.low.size:  # a chunk of several steps
            mapped = mapped.reshape(*action.shape[:2], *self.low.shape)
        return (mapped, *state) if state else mapped
