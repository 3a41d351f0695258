"""The other trainers, each on one task until it is killed: `python -m benchmarks.rivals.trainers NAME TASK SEED`."""

import functools
import sys
import tempfile

import gymnasium as gym
import numpy as np

from benchmarks import tasks

ENVS = 32
PADDING = ((1, 1), (1, 1), (0, 0))


def has_images(task):
    return len(tasks.TASKS[task].make().observation_space.shape) == 3


class ChannelsFirst(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        height, width, channels = env.observation_space.shape
        self.observation_space = gym.spaces.Box(0, 255, (channels, height, width), np.uint8)

    def observation(self, observation):
        return observation.transpose(2, 0, 1)


def sample_factory_env(task, *args, **kwargs):
    return ChannelsFirst(tasks.remote(task)) if has_images(task) else tasks.remote(task)


def sample_factory(task, seed, options=(), envs=ENVS):
    """It normalises observations and returns by default."""
    import multiprocessing

    import torch

    torch.jit.script = lambda scripted: scripted  # This torch has no TorchScript.
    from sample_factory.algo.utils import multiprocessing_utils
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import run_rl

    # Spawned, each of its workers would load torch anew, which takes minutes here.
    multiprocessing_utils.get_mp_ctx = lambda serial: multiprocessing.get_context("fork")
    for module in list(sys.modules.values()):
        if module.__name__.startswith("sample_factory") and hasattr(module, "get_mp_ctx"):
            module.get_mp_ctx = multiprocessing_utils.get_mp_ctx
    multiprocessing.get_context = functools.partial(lambda get, method=None: get("fork"), multiprocessing.get_context)
    register_env(task, sample_factory_env)
    arguments = [
        f"--env={task}", f"--seed={seed}", f"--train_dir={tempfile.mkdtemp(dir='.')}", "--device=cpu",
        "--use_rnn=False",
        f"--num_workers={envs}", "--num_envs_per_worker=1", "--worker_num_splits=1", "--recurrence=1",
        "--decorrelate_experience_max_seconds=0", "--decorrelate_envs_on_one_worker=False", *options,
        *(["--obs_scale=255", "--encoder_conv_mlp_layers", "128"] if has_images(task) else []),
    ]  # fmt: skip
    parser, _ = parse_sf_args(arguments)
    run_rl(parse_full_cfg(parser, arguments))


SAMPLE_FACTORY_EXAMPLE = ["--batch_size=512", "--reward_scale=0.1", "--with_vtrace=False"]
SAMPLE_FACTORY_TUNED = [
    "--batch_size=256", "--num_batches_per_epoch=2", "--num_epochs=5", "--rollout=16", "--learning_rate=1e-3",
    "--gamma=0.98", "--gae_lambda=0.8", "--ppo_clip_ratio=0.2", "--encoder_mlp_layers", "64", "64",
]  # fmt: skip


def stable_baselines(task, seed, is_tuned=False):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    envs = SubprocVecEnv([lambda: tasks.remote(task)] * ENVS, start_method="fork")
    settings = {}
    if is_tuned:
        torch.set_num_threads(1)
        envs = VecNormalize(envs, norm_obs=not has_images(task), gamma=0.98)
        settings = {"n_steps": 16, "batch_size": 256, "learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.8}
        settings["n_epochs"] = 4 if has_images(task) else 20
    PPO("CnnPolicy" if has_images(task) else "MlpPolicy", envs, seed=seed, **settings).learn(10**9)


def rllib(task, seed):
    import sim_cli.quiet_ray  # noqa: F401

    # isort: split
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig

    from bridge.rllib.runs.ray_session import ray_running

    def make(config):
        env = tasks.remote(task)
        if has_images(task):  # Its default model takes only floats, and only a few sizes.
            space = gym.spaces.Box(0, 1, (42, 42, 3))
            env = gym.wrappers.TransformObservation(env, lambda image: np.pad(image / np.float32(255), PADDING), space)
        return env

    with ray_running():
        tune.register_env(task, make)
        config = PPOConfig().environment(task).debugging(seed=seed)
        config.env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS, gym_env_vectorize_mode="async")
        algorithm = config.build_algo()
        while True:
            algorithm.train()


DOCUMENTED = {
    "sample-factory": functools.partial(sample_factory, options=SAMPLE_FACTORY_EXAMPLE),
    "stable-baselines3": stable_baselines,
    "rllib": rllib,
}
TUNED = {
    # With as many envs as remote-sim takes, which is quicker for it than 32.
    "sample-factory-tuned": functools.partial(sample_factory, options=SAMPLE_FACTORY_TUNED, envs=64),
    "stable-baselines3-tuned": functools.partial(stable_baselines, is_tuned=True),
}

if __name__ == "__main__":
    {**DOCUMENTED, **TUNED}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
