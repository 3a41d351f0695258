"""The settings that RLlib accepts but its new API stack, or this package's runner, never reads.

Each has what to write instead, where there is something. They were found by watching which attributes of a
config are read while each algorithm trains, and then checked against RLlib's source.
"""

from __future__ import annotations

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

_LEAVE_OUT = "leave it out"
_ADAM = "the optimizer is always Adam, so leave it out"
_IN_MODEL = "use `model_config`, with keys such as `fcnet_hiddens`"

_FOR_ALL = {
    "model": _IN_MODEL,
    "lr_schedule": "give `lr` a list of [step, rate] pairs",
    "entropy_coeff_schedule": "give `entropy_coeff` a list of [step, value] pairs",
    "exploration_config": "use `explore`, or DQN's `epsilon`",
    "observation_filter": "`train` scales observations by itself; see `scale_observations` in `model_config`",
    "clip_rewards": "`train` scales rewards by itself; to clip them, wrap the simulator in Gymnasium's ClipReward",
    "num_gpus": "use `num_gpus_per_learner`",
    "action_mask_key": "masks are read from the key `action_mask`, so rename it in the simulator",
    "render_env": "use `remote-sim play --video`",
    "is_atari": "wrap the simulator in Gymnasium's AtariPreprocessing",
    "optimizer": _ADAM,
    "store_buffer_in_checkpoints": "checkpoints never hold the buffer, so leave it out",
    **dict.fromkeys(
        ("gym_env_vectorize_mode", "remote_worker_envs", "remote_env_batch_wait_ms"),
        "instances always run side by side, so leave it out",
    ),
    "restart_failed_sub_environments": "failed instances are always replaced, so leave it out",
    **dict.fromkeys(
        (
            "_fake_gpus", "compress_observations", "enable_tf1_exec_eagerly", "fake_sampler", "observation_fn",
            "keep_per_episode_custom_metrics", "metrics_episode_collection_timeout_s", "ope_split_batch_by_episode",
            "policy_map_capacity", "policy_states_are_swappable", "preprocessor_pref", "sample_collector",
            "sampler_perf_stats_ema_coef", "update_worker_filter_stats", "use_worker_filter_stats",
            "disable_env_checking",
        ),
        _LEAVE_OUT,
    ),
}  # fmt: skip
_FOR_REPLAY = dict.fromkeys(
    ("minibatch_size", "num_epochs", "shuffle_batch_per_epoch"), "use `training_intensity` for more updates"
)
_BY_ALGORITHM = {
    PPOConfig: {"use_gae": "advantages are always estimated; `lambda: 1` gives plain returns"},
    APPOConfig: dict.fromkeys(("use_gae", "lambda_", "target_worker_clipping", "learner_queue_size"), _LEAVE_OUT),
    IMPALAConfig: {
        **dict.fromkeys(("opt_type", "decay", "momentum", "epsilon", "_separate_vf_optimizer", "_lr_vf"), _ADAM),
        **dict.fromkeys(
            (
                "learner_queue_timeout", "minibatch_buffer_size", "num_multi_gpu_tower_stacks",
                "replay_buffer_num_slots", "timeout_s_aggregator_manager",
            ),
            _LEAVE_OUT,
        ),
    },
    DQNConfig: {
        **_FOR_REPLAY,
        "hiddens": "use `head_fcnet_hiddens` in `model_config`",
        **dict.fromkeys(("noisy", "sigma0", "categorical_distribution_temperature"), "explore with `epsilon`"),
        **dict.fromkeys(("adam_epsilon", "before_learn_on_batch"), _LEAVE_OUT),
    },
    SACConfig: {
        **_FOR_REPLAY,
        **dict.fromkeys(("policy_model_config", "q_model_config"), _IN_MODEL),
        **dict.fromkeys(("lr", "optimization_config", "optimization"), "use `actor_lr`, `critic_lr` and `alpha_lr`"),
        **dict.fromkeys(("_deterministic_loss", "_use_beta_distribution"), _LEAVE_OUT),
    },
}  # fmt: skip
_HEAD_INITIALIZERS = [
    f"head_fcnet_{part}_initializer{ending}" for part in ("kernel", "bias") for ending in ("", "_kwargs")
]


def ignored_settings(config: AlgorithmConfig) -> dict[str, str]:
    """The settings that have no effect on a config's algorithm, each with what to do instead."""
    offline = [name for name in vars(config) if "offline_eval" in name or name == "offline_loss_for_module_fn"]
    ignored = {**dict.fromkeys(offline, "there is no offline data, so leave it out"), **_FOR_ALL}
    for kind, own in _BY_ALGORITHM.items():
        if isinstance(config, kind):
            ignored.update(own)
    return ignored


def ignored_model_settings(config: AlgorithmConfig, names: list[str]) -> dict[str, str]:
    """Likewise for the keys of `model_config`, whose `names` are given."""
    ignored = dict.fromkeys(
        ("lstm_use_prev_action", "lstm_use_prev_reward"), "add RLlib's PrevActionsPrevRewards connector in Python"
    )
    if not isinstance(config, DQNConfig):
        ignored.update(dict.fromkeys(_HEAD_INITIALIZERS, "only DQN reads it"))
    if not isinstance(config, SACConfig):
        ignored.update({name: "only SAC reads it" for name in names if name.startswith("fusionnet_")})
    if isinstance(config, (DQNConfig, SACConfig)):
        ignored["vf_share_layers"] = "only PPO, APPO and IMPALA read it"
    if isinstance(config, DQNConfig):
        ignored.update(dict.fromkeys(("free_log_std", "log_std_clip_param"), "DQN has no continuous actions"))
    return ignored
