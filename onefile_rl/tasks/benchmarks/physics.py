"""The physics in which the benchmarks were recorded, on a later MuJoCo."""

import contextlib
import enum
import functools
import io
import types
from typing import Any

import mujoco
import numpy as np

from ...messages import UserError

with contextlib.redirect_stderr(io.StringIO()):  # its notice is about what d4rl.Adroit corrects
    from gymnasium_robotics.utils import mujoco_utils
    from gymnasium_robotics.utils.rotations import quat2mat

NEWEST = (4, 2)  # the latest MuJoCo that the tests have held to D4RL's recordings
RUNGE_KUTTA = np.array([[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 6, 0], [1, 2, 2, 1]]) / 6

# Gymnasium-Robotics compares joint types with NumPy's integers, which a recent MuJoCo's enum no
# longer equals. Neither Kitchen nor Fetch could be built.
if np.int32(mujoco.mjtJoint.mjJNT_HINGE) not in (mujoco.mjtJoint.mjJNT_HINGE,):
    JOINTS = {name: int(value) for name, value in mujoco.mjtJoint.__members__.items()}
    mujoco_utils.mujoco = types.SimpleNamespace(**vars(mujoco))
    mujoco_utils.mujoco.mjtJoint = enum.IntEnum("mjtJoint", JOINTS)  # type: ignore[misc]


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in mujoco.__version__.split(".")[:2])


def check_version(newest: tuple[int, int] = NEWEST) -> None:
    if not (3, 4) <= version() <= newest:
        cause = f"the benchmark's physics is not known to hold on MuJoCo {mujoco.__version__}"
        raise UserError(f"{cause}; run pip install 'mujoco>=3.4,<{newest[0]}.{newest[1] + 1}'")


def restore_contacts(model: mujoco.MjModel) -> None:
    check_version()
    if version() >= (3, 5):  # a contact's margin was the larger of its geoms', and is their sum
        model.geom_margin[:] /= 2
    if hasattr(mujoco.mjtDisableBit, "mjDSBL_MULTICCD"):  # two convex geoms touched at one point
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)


def restore(env: Any) -> None:
    restore_contacts(env.model)
    # From version 4, MuJoCo's Runge-Kutta method turns a free body differently
    runge_kutta = env.model.opt.integrator == int(mujoco.mjtIntegrator.mjINT_RK4)
    if version() >= (4, 0) and runge_kutta and env.model.nq > env.model.nv:
        env._step_mujoco_simulation = functools.partial(old_runge_kutta, env.model, env.data)


def old_runge_kutta(model: mujoco.MjModel, data: mujoco.MjData, ctrl: Any, frames: int) -> None:
    data.ctrl[:] = ctrl
    step = model.opt.timestep
    for _ in range(frames):
        qpos, qvel = data.qpos.copy(), data.qvel.copy()
        slopes = np.zeros((4, 2, model.nv))  # the velocity and acceleration at each stage
        for stage, weights in enumerate(RUNGE_KUTTA):
            mujoco.mj_forward(model, data)
            slopes[stage] = data.qvel, data.qacc
            velocity, acceleration = (weights @ slopes.reshape(4, -1)).reshape(2, -1)
            data.qpos[:] = qpos
            mujoco.mj_integratePos(model, data.qpos, velocity, step)
            data.qvel[:] = qvel + step * acceleration
        data.qacc_warmstart[:] = data.qacc
        data.time += step


def old_capsule(size: np.ndarray, density: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Radius, length and mass. D4RL was recorded in a MuJoCo that weighed a capsule (radius r,
    half-length h) as a cylinder of length 2h + r."""
    radius = size[..., :1]
    length = 2 * size[..., 1:2] + radius
    return radius, length, density * np.pi * radius**2 * length


def restore_walker(model: mujoco.MjModel, total_mass: float | None) -> None:
    """For a robot that is all capsules, of which a body may have several."""
    for body in range(1, model.nbody):
        geoms = model.geom_bodyid == body
        radius, length, mass = old_capsule(model.geom_size[geoms], density=1000)
        model.body_mass[body] = mass.sum()
        model.body_ipos[body] = (mass * model.geom_pos[geoms]).sum(0) / mass.sum()
        frame = quat2mat(model.body_iquat[body])  # geoms share it, so the tensor is rotated into it
        axis = quat2mat(model.geom_quat[geoms])[:, :, 2] @ frame
        arm = (model.geom_pos[geoms] - model.body_ipos[body]) @ frame
        own = (3 * radius**2 + length**2) / 12 * (1 - axis**2) + radius**2 / 2 * axis**2
        model.body_inertia[body] = (mass * (own + (arm**2).sum(1, keepdims=True) - arm**2)).sum(0)
    if total_mass:
        mujoco.mj_setTotalmass(model, total_mass)
    mujoco.mj_setConst(model, mujoco.MjData(model))


def restore_ant(model: mujoco.MjModel) -> None:
    """Each of the ant's capsules is alone in its body, whose inertial frame is the capsule's."""
    capsules = model.geom_type == int(mujoco.mjtGeom.mjGEOM_CAPSULE)
    radius, length, mass = old_capsule(model.geom_size[capsules], density=5.0)
    across = mass * (3 * radius**2 + length**2) / 12
    bodies = model.geom_bodyid[capsules]
    model.body_mass[bodies] = mass[:, 0]
    model.body_inertia[bodies] = np.hstack([across, across, mass * radius**2 / 2])
    mujoco.mj_setConst(model, mujoco.MjData(model))
