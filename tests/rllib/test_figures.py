"""Returns and evaluations are true."""

import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter

from bridge import ConfigError, RemoteSimEnv, autoconfigure, load_policy, restore, set_reset_options
from tests import sims
from tests.rllib.common import base_config, command
from tests.rllib.test_algorithms import keep_samples, kept


@pytest.fixture
def local(build_here):
    return lambda config: build_here(autoconfigure(config.env_runners(num_env_runners=0), probe=False))


@pytest.mark.parametrize("spread_starts", [False, True])
def test_no_reported_mean_favours_short_episodes(spread_starts, local):
    config = base_config("local://tests.sims:Maze?per_process=60", lockstep=True, spread_starts=spread_starts)
    algorithm = local(
        config.env_runners(num_envs_per_env_runner=60).training(train_batch_size_per_learner=3000).debugging(seed=0)
    )
    means = [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(12)]
    assert np.isnan(means[:3]).all()  # Only short episodes have ended by then.
    reported = [mean for mean in means if not np.isnan(mean)]
    assert reported and all(-140 < mean < -60 for mean in reported)


def test_a_custom_evaluation_gets_an_episode_from_each_env(local):
    lengths = []

    def evaluate(algorithm, runners):
        lengths.extend(len(episode) for episode in runners.local_env_runner.sample())
        return {}, 0, 0

    config = base_config("local://tests.sims:Maze?per_process=40").debugging(seed=0)
    config.evaluation(evaluation_interval=1, custom_evaluation_function=evaluate, evaluation_duration=40)
    algorithm = local(config.evaluation(evaluation_config={"num_envs_per_env_runner": 40}))
    algorithm.evaluate()
    assert len(lengths) == 40 and 60 < np.mean(lengths) < 140


@pytest.mark.parametrize(
    "other",
    [
        {"env": sims.Counter, "env_config": {"length": 9}},
        {"env": "tests.sims:Counter-v0", "env_config": {"length": 9}},
        {"env": lambda _: RemoteSimEnv("local://tests.sims:Counter", init={"length": 9})},
        {"env_config": {"init": {"length": 9}}},
    ],
)
def test_evaluation_runs_the_simulator_that_it_was_given(other, counter, local):
    config = base_config(counter, init={"length": 4})
    result = local(config.evaluation(evaluation_interval=1, evaluation_duration=2, evaluation_config=other)).train()
    assert [part["env_runners"]["episode_len_mean"] for part in (result, result["evaluation"])] == [4, 9]


def test_another_env_gets_none_of_the_trainings_arguments(counter, local):
    config = base_config(counter, init={"length": 4})
    config.evaluation(evaluation_interval=1, evaluation_config={"env": sims.Counter, "env_config": {"jitter": True}})
    assert local(config).evaluate()["env_runners"]["episode_len_max"] > 4


def test_evaluation_on_other_spaces_is_refused(counter, local):
    config = base_config(counter).evaluation(evaluation_interval=1, evaluation_config={"env": "Pendulum-v1"})
    with pytest.raises(ConfigError, match="the policy was made for"):
        local(config).evaluate()


@pytest.mark.parametrize("env_config", [{"init": {"length": 200}}, {"init": {"length": 999}, "max_episode_steps": 200}])
def test_evaluation_by_timesteps_finishes_its_episodes(env_config, counter, local):
    config = base_config(counter, **env_config)
    algorithm = local(
        config.evaluation(evaluation_interval=1, evaluation_duration=600, evaluation_duration_unit="timesteps")
    )
    for _ in range(2):
        seen = algorithm.train()["evaluation"]["env_runners"]
        assert (seen["num_episodes"], seen["episode_len_mean"], seen["num_env_steps_sampled"]) == (3, 200, 600)


@pytest.mark.parametrize("runners", [0, 1])
def test_a_seeded_evaluation_has_the_trained_filter_and_the_same_episodes(runners, counter, build):
    config = base_config(counter).debugging(seed=0).callbacks(on_sample_end=keep_samples)
    config.env_runners(num_env_runners=0, env_to_module_connector=lambda *_: MeanStdFilter())
    algorithm = build(
        config.evaluation(evaluation_duration=3, evaluation_interval=1, evaluation_num_env_runners=runners)
    )

    def look(runner):
        pushes = runner._env_to_module.connectors[0].get_state()[None]["running_stats"][0]["num_pushes"]
        return [chunk.custom_data["seed"] for chunk in vars(runner).pop("kept")], pushes

    seen = []
    for _ in range(3):
        algorithm.train()
        seen += algorithm.eval_env_runner_group.foreach_env_runner(look, local_env_runner=not runners)
    assert seen[0][0] == seen[1][0] == seen[2][0] and len(set(seen[0][0])) == 3
    assert seen[2][1] > 600


def test_play_goes_as_training_ended(counter, local, tmp_path):
    algorithm = local(base_config(counter, init={"length": 500}, max_episode_steps=12, reset_options={"level": 1}))
    set_reset_options(algorithm, {"level": 5})
    algorithm.train()
    played = command("play", algorithm.save_to_path(tmp_path), counter, "--episodes=2")
    assert played.stdout.startswith("scenario: {'level': 5}\n") and played.stdout.count("in 12 steps") == 2, (
        played.stderr
    )


def test_without_a_local_runner_a_restored_run_keeps_its_scenario_and_seeds(counter, build, cleanup, tmp_path):
    config = base_config(counter).env_runners(num_env_runners=1, create_local_env_runner=False).debugging(seed=0)
    algorithm = build(config.callbacks(on_sample_end=keep_samples), probe=False)
    set_reset_options(algorithm, {"level": 2})
    algorithm.train()
    seeds = {chunk.custom_data["seed"] for chunk in kept(algorithm)}
    cleanup.callback((restored := restore(algorithm.save_to_path(tmp_path), probe=False)).stop)
    restored.train()
    chunks = kept(restored)
    assert not seeds & {chunk.custom_data["seed"] for chunk in chunks}
    assert {chunk.get_observations(0)[3] for chunk in chunks} == {2}
    assert load_policy(tmp_path).env_config["reset_options"] == {"level": 2}


@pytest.mark.parametrize("runners", [0, 1])
def test_rllibs_curriculum_recipe_takes_effect(runners, counter, build):
    config = base_config(counter, init={"length": 4}).env_runners(num_env_runners=runners)
    algorithm = build(config.callbacks(on_sample_end=keep_samples), probe=False)
    algorithm.train()
    kept(algorithm)

    def change(runner):
        runner.config.environment(env_config={"init": {"length": 9}, "reset_options": {"level": 3}})
        runner.make_env()

    algorithm.env_runner_group.foreach_env_runner(change)
    algorithm.train()
    finished = [chunk for chunk in kept(algorithm) if chunk.is_done]
    assert {(chunk.t, chunk.get_observations(0)[3]) for chunk in finished} == {(9, 3)}


def test_callbacks_that_are_set_after_autoconfigure_join_ours(counter, build_here):
    heard = []

    class Listener(PPOConfig().callbacks_class):
        def on_train_result(self, *, result, **_):
            heard.append(result["env_runners"]["remote_sim"]["utilisation"])

    build_here(autoconfigure(base_config(counter), probe=False).callbacks(Listener)).train()
    assert len(heard) == 1


class Negate(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            episode.set_observations(new_data=-episode.get_observations(-1), at_indices=-1)
        return batch


class NegatingConfig(PPOConfig):
    def build_env_to_module_connector(self, *args, **kwargs):
        pipeline = super().build_env_to_module_connector(*args, **kwargs)
        pipeline.prepend(Negate())
        return pipeline


def test_connectors_that_a_config_subclass_adds_are_run(counter, runner):
    chunks = runner(base_config(counter, NegatingConfig)).sample(num_timesteps=50)
    assert all((chunk.get_observations()[:, 0] < 0).all() for chunk in chunks)


@pytest.mark.parametrize("packing", [1, 2])
def test_a_lockstep_run_repeats_where_the_simulator_uses_global_generators(packing, runner):
    def run():
        config = base_config(f"local://tests.sims:UsesGlobalRandom?per_process={packing}", lockstep=True)
        return np.concatenate([chunk.get_observations() for chunk in runner(config.debugging(seed=3)).sample()])

    first = run()
    np.testing.assert_array_equal(first, run())
    assert len(set(first[:, 0])) == 4 and len(set(first[:, 1:3].flat)) == first[:, 1:3].size
