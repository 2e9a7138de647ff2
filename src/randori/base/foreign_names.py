"""What Stable-Baselines3, RLlib and muzero-general call the settings, for error messages."""

from collections.abc import Collection

from randori.base.errors import UsageError, unknown

# Their names, by ours. Where a name is under several, the first that an algorithm has is meant.
_THEIRS = {
    "envs": "n_envs num_envs num_envs_per_env_runner num_envs_per_worker",
    "rollout": "n_steps num_steps rollout_fragment_length",
    "minibatch": "batch_size minibatch_size sgd_minibatch_size",
    "batch": "train_batch_size train_batch_size_per_learner",
    "epochs": "n_epochs num_epochs num_sgd_iter",
    "lr": "learning_rate lr_init lr_schedule lr_decay_rate",
    "schedule_steps": "lr_decay_steps",
    "gamma": "discount",
    "gae_lambda": "lambda lambda_",
    "trace_lambda": "lambda lambda_",
    "clip": "clip_range clip_param",
    "max_kl": "target_kl kl_target",
    "entropy_bonus": "ent_coef entropy_coeff entropy_coeff_schedule",
    "value_weight": "vf_coef vf_loss_coeff value_loss_weight",
    "max_grad_norm": "grad_clip",
    "max_rho": "vtrace_clip_rho_threshold",
    "max_reward": "clip_reward clip_rewards",
    "hidden": "net_arch fcnet_hiddens policy_kwargs model model_config fc_representation_layers",
    "dynamics_hidden": "fc_dynamics_layers",
    "latent": "encoding_size",
    "activation": "activation_fn fcnet_activation",
    "shared_network": "vf_share_layers share_features_extractor",
    "encoder": "features_extractor_class",
    "encoder_args": "features_extractor_kwargs",
    "initial_std": "log_std_init",
    "memory": "use_lstm",
    "memory_size": "lstm_cell_size lstm_hidden_size",
    "sequence": "max_seq_len",
    "frames": "n_stack stacked_observations",
    "normalise_observations": "norm_obs observation_filter",
    "normalise_returns": "norm_reward",
    "eval_steps": "eval_freq evaluation_interval",
    "eval_episodes": "n_eval_episodes evaluation_duration",
    "checkpoint_seconds": "save_freq checkpoint_freq",
    "tensorboard": "tensorboard_log",
    "policies": "policy_mapping_fn",
    "epsilon": "exploration_initial_eps exploration_final_eps exploration_fraction",
    "simulations": "num_simulations",
    "prior_weight": "pb_c_init",
    "noise_alpha": "root_dirichlet_alpha",
    "noise_share": "root_exploration_fraction",
    "temperature": "visit_softmax_temperature_fn temperature_threshold",
    "unroll": "num_unroll_steps",
    "bins": "support_size",
    "optimiser": "optimizer",
    "replay_size": "buffer_size replay_buffer_size",
    "her": "replay_buffer_class goal_selection_strategy",
    "initial_temperature": "ent_coef initial_alpha",
    "quantiles": "n_quantiles num_atoms",
    "td_steps": "n_step",
    "replay_games": "buffer_size replay_buffer_size",
    "replay_fill": "learning_starts num_steps_sampled_before_learning_starts",
    "priority_power": "per per_alpha prioritized_replay_alpha",
    "reanalyse_values": "use_last_model_value",
    "target_updates": "target_update_interval target_network_update_freq tau",
    "updates_per_step": "ratio gradient_steps train_freq training_intensity",
}
_FLAGS = {
    "steps": "total_timesteps",
    "updates": "training_steps",
    "workers": "num_workers num_env_runners num_rollout_workers",
    "device": "num_gpus train_on_gpu",
    "env-arg": "env_config env_kwargs",
}
# Where the value does not carry over.
_UNITS = {
    "log_std_init": "is not a logarithm",
    "use_lstm": "takes lstm or gru",
    "stacked_observations": "is stacked_observations + 1",
    "support_size": "is 2 * support_size + 1",
    "evaluation_interval": "counts steps",
    "tau": "is 1 / tau",
}
_WITHOUT_EQUIVALENT = (
    "clip_range_vf vf_clip_param kl_coeff use_kl_loss use_gae use_sde normalize_advantage "
    "batch_mode framework verbose pb_c_base max_moves checkpoint_interval"
)


def unknown_setting(name: str, known: Collection[str], otherwise: str = "") -> UsageError:
    """The error for a setting that is not among `known`. It may be another library's."""
    word = str(name).casefold().replace("-", "_")
    start = f"Unknown setting {name!r}."
    ours = [own for own, theirs in _THEIRS.items() if word in theirs.split()]
    if found := next((own for own in ours if own in known), None):
        unit = "counts episodes" if found == "replay_games" else _UNITS.get(word)
        unit = f" It {unit}." if unit else ""
        return UsageError(f"{start} Did you mean {found!r}?{unit}")
    if flag := next((own for own, theirs in _FLAGS.items() if word in theirs.split()), None):
        return UsageError(f"{start} Did you mean --{flag}?")
    if ours or word in _WITHOUT_EQUIVALENT.split():
        return UsageError(f"{start} This algorithm has none like it: see `randori list ALGO`.")
    return unknown("setting", name, known, otherwise)
