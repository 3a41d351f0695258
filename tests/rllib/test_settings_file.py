"""The file behind `train --config`."""

import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

from bridge import ConfigError
from bridge.rllib.autoconfig.configure import configure
from bridge.rllib.autoconfig.defaults import blank_config
from bridge.rllib.runs.settings_file import apply_settings
from sim_cli.options import read_settings


def configured(file, algorithm="PPO", **env_config):
    config = blank_config(algorithm, env_config)
    apply_settings(config, read_settings(str(file)), str(file))
    return config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama: 0.9", "unknown key 'gama' in .*; did you mean 'gamma'"),
        ("training: {num_epoch: 3}", "did you mean 'num_epochs'"),
        ("model_config: {fcnet_hidden: [4]}", "did you mean 'fcnet_hiddens'"),
        ("model: {fcnet_hiddens: [4]}", "no effect"),
        ("lr: 0,001", "must be a number, not '0,001'"),
        ("lr: 1\nlr: 2", "'lr' is given twice"),
        ("lr: [", "is unreadable"),
        ("gamma:", "`gamma` in .* has no value"),
        ("", "holds no settings"),
        ("learning_rate: 1", r"in \S*\. RLlib calls it `lr`"),
        ("algo: SAC", "with --algo"),
        ("zzz: 1", r"yaml\. The keys are the arguments"),
        ("observation_filter: MeanStdFilter", "no effect.*scale_observations"),
        ("num_gpus: 1", "no effect.*num_gpus_per_learner"),
        ("environment: {clip_rewards: true}", "no effect.*ClipReward"),
        ("action_mask_key: legal", "no effect.*action_mask"),
        ("evaluation_config: {observation_filter: MeanStdFilter}", "no effect"),
        ("model_config: {lstm_use_prev_action: true}", "no effect.*PrevActionsPrevRewards"),
        ("model_config: {use_lstm: 'false'}", "`use_lstm` in model_config in .* must be true or false"),
        ("model_config: {fcnet_hiddens: 64}", "must be a list of sizes"),
        ("model_config: {fcnet_activation: rleu}", "`fcnet_activation` in"),
        ("grad_clip: high", "`grad_clip` in .* must be a number"),
        ("num_epochs: 2.5", "must be a whole number"),
        ("num_epochs: 2\nnum_sgd_iter: 3", "`num_epochs` is given twice"),
        ("framework: tf2", "can only be torch"),
        ("env: CartPole-v1", "TARGET"),
        ("callbacks: nowhere:Logger", "must be module:Class.*nowhere"),
        ("callbacks: tests.sims:Counter", "no subclass of RLlibCallback"),
        (
            "cartpole-ppo: {env: CartPole-v1, run: PPO, config: {framework: torch, model: {fcnet_hiddens: [32]}}}",
            r"(?s)is a Tune experiment.*local://CartPole-v1.*\n`model` in .*`model_config`",
        ),
        ("- lr", "must hold `name: value` pairs"),
    ],
)
def test_a_mistake_in_the_settings_file_is_named(text, message, tmp_path):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        configured(tmp_path / "settings.yaml")


@pytest.mark.parametrize(
    "data",
    [
        b"lr: 3e-4\r\nnum_epochs: 1e1\r\n",
        "\ufefftraining:\n  lr: .0003\n  num_epochs: 10".encode(),
        "lr: 3.0E-4\nnum_epochs: 10".encode("utf-16"),
        b'{\n\t"lr": 3e-4,\n\t"num_epochs": 10\n}',
    ],
)
def test_settings_files_as_people_save_them(data, tmp_path):
    file = tmp_path / ("settings.json" if data.startswith(b"{") else "settings.yaml")
    file.write_bytes(data)
    config = configured(file)
    assert (config.lr, repr(config.num_epochs)) == (3e-4, "10")


@pytest.mark.parametrize(
    ("algorithm", "text"),
    [("DQN", "hiddens: [64]"), ("DQN", "noisy: true"), ("SAC", "q_model_config: {}"), ("IMPALA", "opt_type: rmsprop")],
)
def test_each_algorithm_names_what_it_would_ignore(algorithm, text, tmp_path):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(ConfigError, match="has no effect"):
        configured(tmp_path / "settings.yaml", algorithm)


class Logger(RLlibCallback):
    pass


def test_old_names_and_python_spellings_are_honoured(tmp_path):
    (tmp_path / "settings.yaml").write_text(
        "num_envs_per_worker: 3\nsgd_minibatch_size: 1e2\ngrad_clip: None\nframework: torch\nnum_gpus: 0\n"
        f"callbacks: {__name__}:Logger\nlr: [[0, 0.1], [100, 0.01]]\nrollout_fragment_length: auto"
    )
    config = configured(tmp_path / "settings.yaml")
    assert (config.num_envs_per_env_runner, repr(config.minibatch_size), config.grad_clip) == (3, "100", None)
    assert (config.callbacks_class, config.lr) == ([Logger], [[0, 0.1], [100, 0.01]])


def test_what_the_file_sets_stays_even_if_it_is_rllibs_default(tmp_path, counter, caplog):
    (tmp_path / "settings.yaml").write_text(
        "lr: 5e-5\nnum_epochs: 30\ntrain_batch_size: 4000\nkl_coeff: 0.2\nmodel_config: {fcnet_hiddens: [256, 256]}"
    )
    config = configure(configured(tmp_path / "settings.yaml", target=counter), probe=False, recommends=True)
    assert (config.lr, config.num_epochs, config.total_train_batch_size, config.use_kl_loss) == (5e-5, 30, 4000, True)
    assert (config.model_config["fcnet_hiddens"], config.clip_param) == ([256, 256], 0.2)
    assert caplog.text.count("as you set it") == 4
