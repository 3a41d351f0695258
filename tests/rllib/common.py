from collections import defaultdict

import numpy as np
from click.testing import CliRunner
from ray.rllib.algorithms.ppo import PPOConfig

from bridge import RemoteSimEnv, autoconfigure
from bridge.rllib.autoconfig.configure import configure
from bridge.rllib.autoconfig.defaults import blank_config
from bridge.rllib.runs.settings_file import apply_settings
from sim_cli import main
from tests import sims

SMALL_MODEL = {"fcnet_hiddens": [16]}


def command(*arguments):
    """Runs `remote-sim` in this process, which saves the seconds that loading RLlib takes."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def base_config(target, kind=PPOConfig, **env_config):
    config = kind().environment(RemoteSimEnv, env_config={"target": target, **env_config})
    config.rl_module(model_config=SMALL_MODEL).reporting(min_time_s_per_iteration=0)
    config.debugging(log_sys_usage=False)
    if kind is PPOConfig:
        config.training(train_batch_size_per_learner=200, minibatch_size=100, num_epochs=1)
    return config


def local_runner(config, envs=4):
    config = autoconfigure(config.env_runners(num_env_runners=0, num_envs_per_env_runner=envs), probe=False)
    return config.env_runner_cls(config=config, worker_index=0)


def assert_replays(chunks, **init):
    """Every step is the one that a local env gives, once and in order. Returns the chunks by episode."""
    episodes = defaultdict(list)
    for chunk in chunks:
        episodes[chunk.id_].append(chunk)
    assert len({parts[0].custom_data["seed"] for parts in episodes.values()}) == len(episodes)
    for parts in episodes.values():
        env, t = sims.Counter(**init), 0
        observation, _ = env.reset(seed=parts[0].custom_data["seed"], options=parts[0].get_infos(0)["options"])
        for chunk in parts:
            assert (len(chunk) > 0, chunk.t_started) == (True, t)
            assert not chunk.is_done or chunk is parts[-1]
            np.testing.assert_array_equal(chunk.get_observations(0), observation)
            for step in range(len(chunk)):
                observation, reward, terminated, _, _ = env.step(chunk.get_actions(step))
                np.testing.assert_array_equal(chunk.get_observations(step + 1), observation)
                assert chunk.get_rewards(step) == reward
            assert chunk.is_terminated == terminated
            t += len(chunk)
    return episodes


def recommended(env_config, algorithm="PPO", probe=False, **settings):
    """What `train` would use, made small."""
    small = {"train_batch_size_per_learner": 64, "min_time_s_per_iteration": 0, "num_envs_per_env_runner": 2}
    if algorithm in ("DQN", "SAC"):
        small.update(num_steps_sampled_before_learning_starts=16, min_sample_timesteps_per_iteration=40)
        small["train_batch_size_per_learner"] = 16
    config = blank_config(algorithm, env_config)
    apply_settings(config, {"num_env_runners": 0, **small, **settings}, "the test")
    return configure(config, probe=probe, recommends=True)
