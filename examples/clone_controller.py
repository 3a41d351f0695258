"""Starts PPO from a hand-written controller: record it, clone it with RLlib's BC, and train on from the clone.

Run it in this folder, as `python clone_controller.py`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import ray
from boiler import Boiler
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig

from bridge import RemoteSimEnv, autoconfigure

TARGET = "local://boiler:Boiler?per_process=8"
FOLDER = Path(sys.argv[1] if sys.argv[1:] else "runs/cloned").resolve()
# Both algorithms need the same layers, so that the weights fit.
MODEL = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "vf_share_layers": False, "free_log_std": True}


def remote_sim(*arguments):
    subprocess.run([sys.executable, "-m", "sim_cli", *map(str, arguments)], check=True)


# 1. Record the controller. Each policy gets a folder of its own in the recording.
remote_sim("evaluate", "thermostat:control", "--target", TARGET, "--episodes=20", "--record", FOLDER / "transitions")

# 2. Clone it. RLlib reads the files with two processes of its own, so Ray must count more CPUs than that.
ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False)
bc = BCConfig().environment(observation_space=Boiler.observation_space, action_space=Boiler.action_space)
bc.offline_data(input_=str(FOLDER / "transitions/thermostat-control"), dataset_num_iters_per_learner=300)
bc.training(lr=0.01, train_batch_size_per_learner=250).rl_module(model_config=MODEL)
cloning = bc.build_algo()
cloning.train()
clone = cloning.learner_group.get_weights()["default_policy"]
cloning.stop()
del cloning  # Its reader must go before Ray does.

# 3. Give PPO's policy the clone's weights. Its critic starts from nothing, so the learning rate is low.
config = PPOConfig().environment(RemoteSimEnv, env_config={"target": TARGET}).rl_module(model_config=MODEL)
config.training(lr=1e-5, train_batch_size_per_learner=1000, num_epochs=2).env_runners(num_env_runners=0)
ppo = autoconfigure(config).build_algo()
weights = ppo.learner_group.get_weights()["default_policy"]
for name, value in clone.items():
    ppo_name = name.replace("_encoder.", "encoder.actor_encoder.", 1).replace("_pi_head.", "pi.", 1)
    assert weights[ppo_name].shape == value.shape
    weights[ppo_name] = value
weights["pi.log_std"] = np.full(1, -1.5, np.float32)  # The clone is sure of itself, but PPO must explore.
ppo.learner_group.set_weights({"default_policy": weights})
ppo.env_runner_group.sync_weights(from_worker_or_learner_group=ppo.learner_group, inference_only=True)
for _ in range(2):
    ppo.train()
ppo.save_to_path(FOLDER / "ppo")
ppo.stop()
ray.shutdown()

# 4. Compare them.
remote_sim("evaluate", FOLDER / "ppo", "thermostat:control", "random", "--out", FOLDER / "results.csv")
