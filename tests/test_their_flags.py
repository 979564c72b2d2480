"""The page for those who come from CORL and CleanRL, against the errors and the real flags."""

import dataclasses
import itertools
import re

import pytest

from helpers import ROOT, SCRIPTS, script
from onefile_rl import runs
from onefile_rl.runs.their_flags import TABLES, translate

SHARED, SWITCHES, RENAMED, CAVEATS, ADVICE = TABLES.values()
PAGE = (ROOT / "docs/from-corl-and-cleanrl.md").read_text()
# The flags of the files that the page links to, by our counterpart
CORL = "project group name config_path batch_size "
STEPPED = CORL + "env seed device discount buffer_size normalize eval_freq n_episodes "
STEPPED += "checkpoints_path load_model "
IN_EPOCHS = CORL + "hidden_dim gamma tau actor_learning_rate critic_learning_rate num_epochs "
IN_EPOCHS += "num_updates_on_epoch normalize_reward eval_episodes eval_every train_seed eval_seed "
IQL = STEPPED + "tau beta iql_tau iql_deterministic normalize_reward actor_dropout "
CQL = f"""
        {STEPPED} alpha_multiplier use_automatic_entropy_tuning backup_entropy policy_lr qf_lr
        bc_steps soft_target_update_rate target_update_period cql_n_actions cql_importance_sample
        cql_lagrange cql_temp cql_alpha cql_target_action_gap cql_max_target_backup
        cql_clip_diff_min cql_clip_diff_max orthogonal_init normalize_reward q_n_hidden_layers
        reward_scale reward_bias
    """
TUNING = "eval_seed offline_iterations online_iterations "
CLEANRL = "exp_name seed torch_deterministic cuda track wandb_project_name wandb_entity "
CLEANRL += "capture_video env_id total_timesteps learning_rate num_envs gamma batch_size "
SHARING = "save_model upload_model hf_entity "
ROLLOUTS = CLEANRL + "num_steps anneal_lr num_minibatches update_epochs max_grad_norm "
ROLLOUTS += "minibatch_size num_iterations "
PPO = ROLLOUTS + "gae_lambda norm_adv clip_coef clip_vloss ent_coef vf_coef target_kl "
EPSILON = "start_e end_e exploration_fraction "
OFF_POLICY = CLEANRL + SHARING + "buffer_size tau learning_starts "
DQN = OFF_POLICY + EPSILON + "target_network_frequency train_frequency"
THEIRS = {
    "offline/bc.py": STEPPED + "max_timesteps frac max_traj_len",
    "offline/td3_bc.py": f"""
        {STEPPED} max_timesteps alpha expl_noise tau policy_noise noise_clip policy_freq
        normalize_reward
    """,
    "offline/iql.py": IQL + "max_timesteps vf_lr qf_lr actor_lr",
    "offline/awac.py": f"""
        {CORL} env_name hidden_dim learning_rate gamma tau awac_lambda num_train_ops buffer_size
        normalize_reward eval_frequency n_test_episodes checkpoints_path deterministic_torch seed
        test_seed device
    """,
    "offline/cql.py": CQL + "max_timesteps policy_log_std_multiplier",
    "offline/edac.py": f"""
        {IN_EPOCHS} num_critics eta alpha_learning_rate max_action buffer_size env_name
        checkpoints_path deterministic_torch log_every device
    """,
    "offline/dt.py": f"""
        {CORL} embedding_dim num_layers num_heads seq_len episode_len attention_dropout
        residual_dropout embedding_dropout max_action env_name learning_rate betas weight_decay
        clip_grad update_steps warmup_steps reward_scale num_workers target_returns eval_episodes
        eval_every checkpoints_path deterministic_torch train_seed eval_seed device
    """,
    "offline/rebrac.py": f"""
        {IN_EPOCHS} actor_n_hiddens critic_n_hiddens actor_bc_coef critic_bc_coef actor_ln
        critic_ln policy_noise noise_clip policy_freq normalize_q dataset_name normalize_states
    """,
    "offline/iql_finetune.py": IQL + TUNING + "expl_noise noise_clip",
    "offline/cal_ql_finetune.py": CQL + TUNING + "cql_alpha_online mixing_ratio is_sparse_reward",
    "online/ppo_continuous.py": PPO + SHARING,
    "online/ppo_discrete.py": PPO,
    "atari/ppo_atari.py": PPO,
    "online/pqn.py": ROLLOUTS + EPSILON + "q_lambda",
    "online/dqn.py": DQN,
    "atari/dqn_atari.py": DQN,
    "online/td3_continuous.py": f"""
        {OFF_POLICY} policy_noise exploration_noise policy_frequency noise_clip
    """,
}
# The counterpart has nothing for these: it ranks by plain returns, or has no such noise or scaling
NO_SUCH_SETTING = {
    "offline/bc.py": {"discount"},
    "offline/td3_bc.py": {"expl_noise"},
    "offline/rebrac.py": {"normalize_states"},
    "offline/iql_finetune.py": {"noise_clip"},
    "online/dqn.py": {"num_envs"},
    "atari/dqn_atari.py": {"num_envs", "tau"},
    "online/td3_continuous.py": {"num_envs"},
}


def fields(name):
    return [field.name for field in dataclasses.fields(script(name).Args)]


def rows(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def names(cell):
    return [flag.replace("-", "_") for flag in re.findall(r"`--([\w-]+)`", cell)]


def plain(text):
    return text.replace("`", "").lower()


def test_the_page_has_the_tables_of_the_errors():
    renamed = {}
    for theirs, ours, caveat in rows("Flags with other names"):
        renamed |= dict.fromkeys(names(theirs), (names(ours), plain(caveat)))
    assert renamed == {
        name: (ours.split(), plain(CAVEATS.get(name, ""))) for name, ours in RENAMED.items()
    }
    advice = {plain(text): names(theirs) for theirs, text in rows("Flags that we do not have")}
    assert advice == {plain(text): theirs for text, theirs in ADVICE.items()}
    assert {re.search(r"`(.*?)`", ours)[1] for _, ours in rows("Scripts")} == set(THEIRS)


def test_every_name_in_the_tables_is_a_real_flag():
    ours = {field for name in {*SCRIPTS, *THEIRS} for field in fields(name)}
    theirs = {"rpo_alpha", *" ".join(THEIRS.values()).split()}
    assert {*" ".join(RENAMED.values()).split(), *SHARED, *SWITCHES} <= ours
    assert {*RENAMED, *itertools.chain(*ADVICE.values()), *SHARED, *SWITCHES} <= theirs


@pytest.mark.parametrize("name", THEIRS)
def test_each_of_their_flags_is_ours_or_gets_an_answer(name):
    answers = {flag: translate([f"--{flag}", "1"], fields(name)) for flag in THEIRS[name].split()}
    assert {flag for flag, line in answers.items() if not line} == set(answers) & set(fields(name))
    assert {
        flag for flag, line in answers.items() if "no such setting" in line
    } == NO_SUCH_SETTING.get(name, set())


def test_the_pages_defaults_are_ours():
    for name, flag, _, ours in rows("Defaults that differ"):
        module = script(name.strip("`"))
        (field,) = names(flag)
        presets = getattr(module, "PRESETS", {})
        value = presets.get("default", {}).get(field, getattr(module.Args, field))
        assert "data's" in ours if value is None else str(value) == ours, (name, flag)


@pytest.mark.parametrize(
    ("words", "name", "expected"),
    [
        ("--iql_tau 0.9", "offline/iql.py", "use --expectile."),
        ("--iql-tau=0.9", "offline/iql.py", "use --expectile."),
        ("--learning-rate 1", "offline/awac.py", "use --actor-lr and --critic-lr."),
        ("--learning-rate 1", "online/ppo_continuous.py", "use --lr."),
        ("--no-cuda", "online/ppo_continuous.py", "use --device (give cpu or cuda)."),
        ("--normalize False", "offline/iql.py", "write --normalize or --no-normalize."),
        ("--normalize --steps x --colour red gamma", "offline/iql.py", ""),
    ],
)
def test_translate(words, name, expected):
    lines = translate(words.split(), fields(name)).splitlines()
    assert [line.endswith(expected) for line in lines] == ([True] if expected else [])


def test_a_script_prints_the_pages_example(capsys):
    name, *words = re.search(r"\$ python (.*)", PAGE)[1].split()
    shown = re.findall(r"    (--.*\n)", PAGE)
    with pytest.raises(SystemExit, match="2"):
        runs.main(script(name).Args, script(name).train, words, None)
    assert len(shown) == 2 and capsys.readouterr().err.endswith("".join(shown))
