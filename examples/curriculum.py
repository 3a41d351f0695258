"""Trains from Python, and raises the setpoint as it goes. Run it from this folder."""

from bridge import recommended_config, set_reset_options

algo = recommended_config("local://boiler:Boiler").build_algo()
for setpoint in (40.0, 60.0, 80.0):
    set_reset_options(algo, {"setpoint": setpoint})
    for _ in range(5):
        result = algo.train()["env_runners"]
    print(f"setpoint {setpoint}: return {result['episode_return_mean']:.1f}")
algo.stop()
