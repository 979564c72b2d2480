"""Named sweeps."""

from typing import NamedTuple

from _scripts.shipped import ROOT


class Suite(NamedTuple):
    scripts: list[str]
    envs: list[str]
    flags: tuple[str, ...] = ()


BASELINES = ["iql", "td3_bc", "rebrac", "bc"]
ACTOR_CRITICS = ["cql", "awac", "edac"]  # these have published settings for Adroit, locomotion and the mazes
SUITES = {
    "adroit": Suite(
        ["tc_iql_adroit", "custom_adroit", "astar_iql_adroit", *BASELINES, *ACTOR_CRITICS, "fql", "dt"],
        [
            f"{task}-{kind}-v1"
            for task in ("pen", "door", "hammer", "relocate")
            for kind in ("human", "cloned", "expert")
        ],
    ),
    "locomotion": Suite(
        ["sgc_td3_bc", "hybrid_iql_td3_bc", "task_adaptive", *BASELINES, *ACTOR_CRITICS, "dt"],
        [
            f"{task}-{kind}-v2"
            for task in ("halfcheetah", "hopper", "walker2d")
            for kind in ("medium", "medium-replay", "medium-expert")
        ],
    ),
    "ant": Suite(BASELINES, [f"ant-{kind}-v2" for kind in ("medium", "medium-replay", "medium-expert")]),
    "antmaze": Suite(
        [*BASELINES, *ACTOR_CRITICS, "fql", "dt"],
        [
            f"antmaze-{kind}-v2"
            for kind in ("umaze", "umaze-diverse", "medium-play", "medium-diverse", "large-play", "large-diverse")
        ],
    ),
    "maze2d": Suite([*BASELINES, *ACTOR_CRITICS, "dt"], [f"maze2d-{size}-v1" for size in ("umaze", "medium", "large")]),
    "kitchen": Suite(BASELINES, [f"kitchen-{kind}-v0" for kind in ("complete", "partial", "mixed")]),
    "ogbench": Suite(  # the default task of each state-based set in the FQL paper
        [*BASELINES, "fql", "qc_fql"],
        [
            *(f"antmaze-{size}-navigate-singletask-v0" for size in ("large", "giant")),
            *(f"humanoidmaze-{size}-navigate-singletask-v0" for size in ("medium", "large")),
            "antsoccer-arena-navigate-singletask-v0",
            *(f"{world}-play-singletask-v0" for world in ("cube-single", "cube-double", "scene")),
            *(f"puzzle-{size}-play-singletask-v0" for size in ("3x3", "4x4")),
        ],
    ),
    "finetune": Suite(  # CORL's tasks; each script's defaults are its published protocol
        ["iql_finetune", "cal_ql_finetune", "fql_finetune", "rlpd"],
        [
            *(f"antmaze-{kind}-v2" for kind in ("umaze", "umaze-diverse", "medium-play", "medium-diverse")),
            *(f"antmaze-large-{kind}-v2" for kind in ("play", "diverse")),
            *(f"{task}-cloned-v1" for task in ("pen", "door", "hammer", "relocate")),
        ],
    ),
    "online": Suite(
        [f"{method}_continuous" for method in ("ppo", "awcpo", "awcpo_entropy", "rpo", "atrpo_en")],
        ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"],
    ),
    "atari": Suite(
        [f"{method}_atari" for method in ("diql", "dciql", "cql", "bc")],
        [f"{game}-mixed-v0" for game in ("breakout", "pong", "qbert")],
    ),
    "goal": Suite(["her_ddpg"], [f"Fetch{task}-v4" for task in ("Reach", "Push", "PickAndPlace", "Slide")]),
    "smoke": Suite(
        ["tc_iql_adroit", "bc"],
        [f"pen={ROOT / 'samples/pen.hdf5'}"],
        ("--steps=200", "--eval-every=50", "--eval-episodes=2", "--final-eval-episodes=5"),
    ),
}
SUITES["corl"] = Suite(  # CORL's table of offline scores: its 30 datasets, and its methods that are scripts here
    [*BASELINES, *ACTOR_CRITICS, "dt"],
    [env for name in ("locomotion", "maze2d", "antmaze", "adroit") for env in SUITES[name].envs],
)
