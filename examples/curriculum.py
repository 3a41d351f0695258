"""Trains with your own RLlib config, and raises the setpoint as it goes. Run it from this folder."""

from ray.rllib.algorithms.ppo import PPOConfig

from bridge import RemoteSimEnv, autoconfigure, set_reset_options

config = (
    PPOConfig()
    .environment(RemoteSimEnv, env_config={"target": "local://boiler:Boiler"})
    .training(train_batch_size_per_learner=1000, num_epochs=4, lr=3e-4)
)
algo = autoconfigure(config).build_algo()
for setpoint in (40.0, 60.0, 80.0):
    set_reset_options(algo, {"setpoint": setpoint})
    result = algo.train()["env_runners"]
    print(f"setpoint {setpoint}: return {result['episode_return_mean']:.1f}")
algo.stop()
