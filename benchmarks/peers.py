"""d3rlpy, Stable-Baselines3 and sbx-rl with our scripts' networks and batches.

speed.py runs this file with the Python of the peer's own environment.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from progress import Work, repeat


def learning(model: Any, steps: int) -> Work:
    def work() -> int:
        model.learn(steps, reset_num_timesteps=False)
        return steps

    return work


def ppo(device: str) -> Work:
    """Stable-Baselines3's defaults are ppo_continuous.py's, but for the options given here."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("HalfCheetah-v5"))
    return learning(PPO("MlpPolicy", env, clip_range_vf=0.2, seed=0, device=device), 2048)


def ppo_discrete(device: str) -> Work:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env("CartPole-v1", n_envs=4)
    settings: dict[str, Any] = dict(n_steps=128, batch_size=128, n_epochs=4, learning_rate=2.5e-4)
    settings |= dict(ent_coef=0.01, clip_range_vf=0.2)
    return learning(PPO("MlpPolicy", env, seed=0, device=device, **settings), 512)


def dqn(device: str) -> Work:
    from stable_baselines3 import DQN

    settings: dict[str, Any] = dict(buffer_size=10_000, batch_size=128, learning_rate=2.5e-4)
    settings |= dict(train_freq=10, target_update_interval=500, exploration_initial_eps=0.05)
    settings |= dict(policy_kwargs=dict(net_arch=[120, 84]))
    return learning(DQN("MlpPolicy", "CartPole-v1", seed=0, device=device, **settings), 500)


def sbx_ppo(device: str) -> Work:
    """The same defaults. sbx-rl does not clip the value loss."""
    from jax_baselines import check_backend
    from sbx import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    check_backend(device)
    return learning(PPO("MlpPolicy", VecNormalize(make_vec_env("HalfCheetah-v5")), seed=0), 2048)


def sac(device: str) -> Work:
    """Its defaults are sac_continuous.py's sizes, with one update of each network for each step."""
    from stable_baselines3 import SAC

    work = learning(SAC("MlpPolicy", "HalfCheetah-v5", seed=0, device=device), 20)
    for _ in range(5):
        work()  # its 100 uniform steps, after which it starts to learn
    return work


def td3(device: str) -> Work:
    from stable_baselines3 import TD3
    from stable_baselines3.common.noise import NormalActionNoise

    settings: dict[str, Any] = dict(learning_rate=3e-4, policy_kwargs=dict(net_arch=[256, 256]))
    settings["action_noise"] = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
    work = learning(TD3("MlpPolicy", "HalfCheetah-v5", seed=0, device=device, **settings), 20)
    for _ in range(5):
        work()  # its 100 uniform steps
    return work


def her(device: str) -> Work:
    """Four environments, 40 updates of 512 after each 200 steps, three hidden layers of 256."""
    import gymnasium_robotics  # noqa: F401
    from stable_baselines3 import DDPG, HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("FetchReach-v4", n_envs=4), norm_reward=False)
    settings: dict[str, Any] = dict(
        batch_size=512, train_freq=50, gradient_steps=40, learning_starts=201, gamma=0.98
    )
    settings |= dict(replay_buffer_class=HerReplayBuffer, policy_kwargs=dict(net_arch=[256] * 3))
    work = learning(DDPG("MultiInputPolicy", env, seed=0, device=device, **settings), 200)
    work()  # the first episodes, after which it starts to learn
    return work


def updating(model: Any, sample: Callable[[], Any], steps: int = 1) -> Work:
    def work() -> int:
        for _ in range(steps):
            model.update(sample())
        return steps

    return work


def on_cheetah(config: Any, device: str, **settings: Any) -> tuple[Any, Any]:
    """A model, and made-up data with HalfCheetah's sizes."""
    import d3rlpy

    rng = np.random.default_rng(0)
    rows = 50_000
    obs = rng.normal(size=(rows, 17)).astype(np.float32)
    action = rng.uniform(-1, 1, (rows, 6)).astype(np.float32)
    data = d3rlpy.dataset.MDPDataset(
        obs, action, rng.normal(size=rows), np.arange(rows) % 1000 == 999
    )
    scaler = d3rlpy.preprocessing.StandardObservationScaler(obs.mean(0), obs.std(0))
    model = config(observation_scaler=scaler, **settings).create(device)
    model.create_impl((17,), 6)
    return model, data


def actor_critic(name: str, device: str, layers: int = 2, steps: int = 1, **settings: Any) -> Work:
    """Hidden layers of 256, two critics, and batches of 256."""
    import d3rlpy

    for network in ("actor", "critic"):
        settings[f"{network}_encoder_factory"] = d3rlpy.models.VectorEncoderFactory([256] * layers)
    model, data = on_cheetah(
        getattr(d3rlpy.algos, f"{name}Config"), device, batch_size=256, **settings
    )
    return updating(model, lambda: data.sample_transition_batch(256), steps)


def iql(device: str) -> Work:
    return actor_critic("IQL", device)


def td3_bc(device: str) -> Work:
    return actor_critic("TD3PlusBC", device, steps=2)  # the actor takes every second one


def awac(device: str) -> Work:
    return actor_critic("AWAC", device, layers=3)


def cql_continuous(device: str) -> Work:
    """Ten actions from each of the three sources, and a fixed weight."""
    return actor_critic("CQL", device, layers=3, n_action_samples=10, alpha_learning_rate=0.0)


def dt(device: str) -> Work:
    """Three blocks of width 128 with one head, linear embeddings, and 64 windows of 20 steps."""
    import d3rlpy

    settings: dict[str, Any] = dict(
        batch_size=64, context_size=20, num_layers=3, num_heads=1, activation_type="gelu"
    )
    settings["encoder_factory"] = d3rlpy.models.VectorEncoderFactory(
        [128], exclude_last_activation=True
    )
    settings["optim_factory"] = d3rlpy.optimizers.AdamWFactory(
        weight_decay=1e-4, clip_grad_norm=0.25
    )
    model, data = on_cheetah(d3rlpy.algos.DecisionTransformerConfig, device, **settings)
    return updating(model, lambda: data.sample_trajectory_batch(64, 20))


def cql(device: str) -> Work:
    """d3rlpy's DiscreteCQL with one Nature DQN critic, stacking frames as it samples them."""
    import d3rlpy

    rng = np.random.default_rng(0)
    rows = 2000
    frames = rng.integers(256, size=(rows, 1, 84, 84), dtype=np.uint8)
    columns = frames, rng.integers(4, size=rows), rng.normal(size=rows), np.arange(rows) % 25 == 24
    data = d3rlpy.dataset.MDPDataset(
        *columns, transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4)
    )
    scaler = d3rlpy.preprocessing.PixelObservationScaler()
    model = d3rlpy.algos.DiscreteCQLConfig(
        batch_size=32, learning_rate=3e-4, observation_scaler=scaler
    ).create(device)
    model.create_impl((4, 84, 84), 4)
    return updating(model, lambda: data.sample_transition_batch(32))


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def main() -> None:
    offline = (iql, td3_bc, awac, cql_continuous, dt, cql)
    online = (ppo, ppo_discrete, dqn, sbx_ppo, sac, td3, her)
    workloads = {each.__name__: each for each in (*offline, *online)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work = workloads[options.workload]("cuda:0" if options.device == "cuda" else options.device)
    repeat(work, wait)


if __name__ == "__main__":
    main()
