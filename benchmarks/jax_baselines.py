"""IQL and TD3+BC in JAX and Optax, with the networks, batches and losses of iql.py and td3_bc.py.

As in JAX-CORL (github.com/nissymori/JAX-CORL), the data stays on the device, and one jitted call
samples for and takes several updates. They log no diagnostics. speed.py runs this file with the
Python of JAX's own environment.
"""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from progress import repeat

OBS, ACTION, ROWS = 17, 6, 50_000  # HalfCheetah's sizes
HIDDEN = (256, 256)
BATCH = 256
UPDATES_PER_CALL = 8
ADAM = optax.adam(3e-4)
COSINE_ADAM = optax.adam(optax.cosine_decay_schedule(3e-4, 1_000_000))
State = dict[str, Any]


class Batch(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminal: Any


class Learner(NamedTuple):
    weights: Any
    moments: Any


def new_mlp(key: Any, inputs: int, outputs: int) -> list[tuple[Any, Any]]:
    sizes = list(itertools.pairwise([inputs, *HIDDEN, outputs]))
    layers = []
    for own_key, (rows, columns) in zip(jax.random.split(key, len(sizes)), sizes, strict=True):
        matrix = jax.random.uniform(own_key, (rows, columns), minval=-1, maxval=1) / math.sqrt(rows)
        layers.append((matrix, jnp.zeros(columns)))
    return layers


def mlp(layers: list[tuple[Any, Any]], x: Any) -> Any:
    for matrix, bias in layers[:-1]:
        x = jax.nn.relu(x @ matrix + bias)
    matrix, bias = layers[-1]
    return x @ matrix + bias


def q_value(layers: Any, s: Any, a: Any) -> Any:
    return mlp(layers, jnp.concatenate([s, a], -1))[:, 0]


def least_q(critics: Any, s: Any, a: Any) -> Any:
    return jnp.minimum(q_value(critics[0], s, a), q_value(critics[1], s, a))


def learner(weights: Any, optimizer: Any = ADAM) -> Learner:
    return Learner(weights, optimizer.init(weights))


def descend(old: Learner, grads: Any, optimizer: Any = ADAM) -> Learner:
    changes, moments = optimizer.update(grads, old.moments)
    return Learner(optax.apply_updates(old.weights, changes), moments)


def fit_critics(critic: Learner, batch: Batch, y: Any) -> Learner:
    def loss(critics: Any) -> Any:
        return sum(
            jnp.square(q_value(each, batch.obs, batch.action) - y).mean() for each in critics
        )

    return descend(critic, jax.grad(loss)(critic.weights))


def new_critics(key: Any, inputs: int) -> State:
    critics = [new_mlp(each, inputs, 1) for each in jax.random.split(key)]
    return {"critic": learner(critics), "critic_target": jax.tree.map(jnp.copy, critics)}


def new_iql(key: Any, data: Batch) -> State:
    obs_dim, action_dim = data.obs.shape[1], data.action.shape[1]
    keys = jax.random.split(key, 3)
    actor = {"mean": new_mlp(keys[0], obs_dim, action_dim), "log_std": jnp.zeros(action_dim)}
    return {
        "actor": learner(actor, COSINE_ADAM),
        "value": learner(new_mlp(keys[1], obs_dim, 1)),
        **new_critics(keys[2], obs_dim + action_dim),
    }


def update_iql(state: State, batch: Batch, key: Any, count: int) -> State:
    s, a, r, s2, d = batch
    q = least_q(state["critic_target"], s, a)
    y = r + 0.99 * (1 - d) * mlp(state["value"].weights, s2)[:, 0]

    def value_loss(value: Any) -> tuple[Any, Any]:
        u = q - mlp(value, s)[:, 0]
        return (jnp.where(u < 0, 0.3, 0.7) * u**2).mean(), u

    value_grads, u = jax.grad(value_loss, has_aux=True)(state["value"].weights)
    w = jnp.minimum(jnp.exp(3 * u), 100)

    def actor_loss(actor: Any) -> Any:
        log_std = jnp.clip(actor["log_std"], -20, 2)
        z = (a - jnp.tanh(mlp(actor["mean"], s))) / jnp.exp(log_std)
        return (w * (0.5 * z**2 + log_std).sum(-1)).mean()

    critic = fit_critics(state["critic"], batch, y)
    return {
        "actor": descend(state["actor"], jax.grad(actor_loss)(state["actor"].weights), COSINE_ADAM),
        "value": descend(state["value"], value_grads),
        "critic": critic,
        "critic_target": optax.incremental_update(critic.weights, state["critic_target"], 0.005),
    }


def new_td3_bc(key: Any, data: Batch) -> State:
    obs_dim, action_dim = data.obs.shape[1], data.action.shape[1]
    keys = jax.random.split(key)
    actor = new_mlp(keys[0], obs_dim, action_dim)
    return {
        "actor": learner(actor),
        "actor_target": jax.tree.map(jnp.copy, actor),
        **new_critics(keys[1], obs_dim + action_dim),
    }


def update_td3_bc(state: State, batch: Batch, key: Any, count: int) -> State:
    s, a, r, s2, d = batch
    noise = jnp.clip(0.2 * jax.random.normal(key, a.shape), -0.5, 0.5)
    a2 = jnp.clip(jnp.tanh(mlp(state["actor_target"], s2)) + noise, -1, 1)
    critic = fit_critics(
        state["critic"], batch, r + 0.99 * (1 - d) * least_q(state["critic_target"], s2, a2)
    )
    if count % 2 == 0:
        return state | {"critic": critic}

    def actor_loss(actor: Any) -> Any:
        pi = jnp.tanh(mlp(actor, s))
        q = q_value(critic.weights[0], s, pi)
        return jnp.square(pi - a).mean() - 2.5 * q.mean() / jax.lax.stop_gradient(jnp.abs(q).mean())

    actor = descend(state["actor"], jax.grad(actor_loss)(state["actor"].weights))
    return {
        "actor": actor,
        "critic": critic,
        "actor_target": optax.incremental_update(actor.weights, state["actor_target"], 0.005),
        "critic_target": optax.incremental_update(critic.weights, state["critic_target"], 0.005),
    }


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def several_updates(
    update: Callable[..., State], state: State, data: Batch, key: Any
) -> tuple[State, Any]:
    for count in range(UPDATES_PER_CALL):
        key, rows_key, own_key = jax.random.split(key, 3)
        rows = jax.random.randint(rows_key, (BATCH,), 0, len(data.obs))
        state = update(state, Batch(*(column[rows] for column in data)), own_key, count)
    return state, key


@jax.jit
def made_up_data(key: Any) -> Batch:
    keys = jax.random.split(key, 3)
    obs = jax.random.normal(keys[0], (ROWS + 1, OBS))
    action = jax.random.uniform(keys[1], (ROWS, ACTION), minval=-1, maxval=1)
    return Batch(obs[:-1], action, jax.random.normal(keys[2], (ROWS,)), obs[1:], jnp.zeros(ROWS))


def check_backend(device: str) -> None:
    if device != "cpu" and jax.default_backend() != "gpu":
        sys.exit(f"this JAX has no GPU support: run {sys.executable} -m pip install 'jax[cuda13]'")


def main() -> None:
    methods = {"iql": (new_iql, update_iql), "td3_bc": (new_td3_bc, update_td3_bc)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=methods)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, help="unused: XLA takes the cores that it is given")
    options = parser.parse_args()
    check_backend(options.device)
    new, update = methods[options.workload]
    key = jax.random.key(0)
    data = made_up_data(key)
    state = jax.jit(new)(key, data)

    def work() -> int:
        nonlocal state, key
        earlier = key
        state, key = several_updates(update, state, data, key)
        earlier.block_until_ready()  # one call ahead of the device, so that a round ends on time
        return UPDATES_PER_CALL

    repeat(work, lambda: jax.block_until_ready(state))


if __name__ == "__main__":
    main()
