"""What the learner is given, and what the recommended learner makes of it."""

import copy

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.learner.training_data import TrainingData

from bridge import autoconfigure, recommended_config, restore, set_reset_options
from bridge.rllib.learning.adam import FlatAdam
from bridge.rllib.learning.scaling import Standardizer
from bridge.rllib.recording.forward import draw_quickly
from tests.rllib.common import assert_replays, base_config, recommended
from tests.rllib.test_algorithms import keep_samples, kept


def test_instances_are_spread_over_a_long_episode_also_after_a_resume(build_here, tmp_path):
    config = base_config("local://tests.sims:Counter", init={"length": 200}, lockstep=True).debugging(seed=0)
    config.env_runners(num_envs_per_env_runner=20).callbacks(on_sample_end=keep_samples)
    algorithm = build_here(autoconfigure(config.training(train_batch_size_per_learner=400), probe=False))
    for is_resumed in (False, True):
        if is_resumed:
            algorithm = restore(algorithm.save_to_path(tmp_path), probe=False)
        results = [algorithm.train()["env_runners"] for _ in range(16)]
        chunks = kept(algorithm)
        assert_replays(chunks, length=200)
        assert len({chunk.t // 50 for chunk in chunks[-20:]}) >= 4
        cut = [chunk for chunk in chunks if chunk.custom_data.get("cut")]
        assert cut and all(chunk.is_truncated for chunk in cut)
        assert (results[-1]["episode_len_min"], results[-1]["remote_sim"]["episodes_lost_lifetime"]) == (200, 0)
    algorithm.stop()


def test_stacked_frames_reach_back_into_the_previous_chunk(runner):
    config = base_config("local://tests.sims:Screen-v0").rl_module(model_config={"conv_filters": [[4, 2, 1]]})
    config.env_runners(env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=4))
    own = runner(config.learners(learner_connector=lambda *_: FrameStackingLearner(num_frames=4)))
    chunks = [chunk for _ in range(20) for chunk in own.sample(num_timesteps=8) if chunk.t_started >= 3]
    assert len(chunks) > 20
    for chunk in chunks:
        assert chunk.get_observations(slice(-3, 0), neg_index_as_lookback=True, fill=0.0).all()


@pytest.mark.parametrize("instances", [4, 40])
def test_complete_episodes_all_come_from_the_current_weights(instances, counter, runner):
    own = runner(base_config(counter, init={"length": 25}).env_runners(batch_mode="complete_episodes"), envs=instances)
    for update in range(1, 4):
        own.set_state({"rl_module": own.module.get_state(), "weights_seq_no": update})
        chunks = own.sample()
        assert [len(chunk) for chunk in chunks] == [25] * 8
        assert {number for chunk in chunks for number in chunk.get_extra_model_outputs("weights_seq_no")} == {update}


@pytest.mark.parametrize("target", ["tests.sims:Counter", "examples.boiler:Boiler", "examples.nim:Nim"])
def test_the_quick_batch_is_the_one_that_rllibs_connectors_make(target, build_here):
    algorithm = build_here(recommended({"target": f"local://{target}"}))
    algorithm.train()
    learner, episodes = algorithm.learner_group._learner, algorithm.env_runner.sample(num_timesteps=300)
    [quick] = learner._batch_from_columns(copy.deepcopy(episodes)).policy_batches.values()
    [stock] = TorchLearner._make_batch_if_necessary(learner, TrainingData(episodes=episodes)).policy_batches.values()
    for column in ("obs", "actions", "action_logp", "action_dist_inputs", "value_targets"):
        np.testing.assert_allclose(quick[column], stock[column][stock["loss_mask"]], rtol=1e-4, atol=1e-4)
    assert np.corrcoef(quick["advantages"], stock["advantages"][stock["loss_mask"]])[0, 1] > 0.9999


def test_the_policy_keeps_exploring_until_its_first_reward(build_here):
    algorithm = build_here(recommended({"target": "local://tests.sims:Sparse"}))

    def weights():
        module = algorithm.learner_group._learner.module["default_policy"]
        return torch.nn.utils.parameters_to_vector(module.parameters()).detach()

    initial = weights()
    assert algorithm.train()["learners"]["default_policy"]["entropy"] == pytest.approx(np.log(3), abs=0.1)
    assert weights().equal(initial)
    set_reset_options(algorithm, {"level": 1})
    while not algorithm.train()["env_runners"].get("episode_return_max", 0) > 0:
        pass
    assert not weights().equal(initial)


def test_flat_adam_follows_torchs():
    ours, theirs = (torch.nn.Linear(3, 2) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    optimizers = FlatAdam(ours.parameters(), max_norm=1.0), torch.optim.Adam(theirs.parameters(), eps=1e-5)
    for inputs in torch.randn(20, 5, 3):
        for model, optimizer in zip((ours, theirs), optimizers):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            if model is theirs:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("target", ["CartPole-v1", "Pendulum-v1"])
def test_quickly_drawn_actions_follow_the_modules_distribution(target, runner):
    module, inputs = runner(base_config(f"local://{target}")).module, torch.tensor([[0.5, -1.0]]).repeat(20_000, 1)
    outputs = {"action_dist_inputs": inputs}
    assert draw_quickly(module, outputs)
    distribution = module.get_exploration_action_dist_cls().from_logits(inputs)
    np.testing.assert_allclose(outputs["action_logp"], distribution.logp(torch.tensor(outputs["actions"])), atol=1e-4)
    assert -outputs["action_logp"].mean() == pytest.approx(distribution.entropy()[0].item(), abs=0.03)


def test_features_are_standardized_whatever_their_units_but_flags_stay():
    draw, standardizer = torch.Generator().manual_seed(0), Standardizer(4)
    rows = torch.randn(900, 4, generator=draw) * torch.tensor([1e-9, 1e4, 0, 1]) + torch.tensor([0, 5e5, 7, 0])
    rows[:, 3] = rows[:, 3] > 2
    for batch in rows.split(200):
        standardizer.update(batch)
    scaled = standardizer(rows)
    np.testing.assert_allclose(scaled[:, :3].mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(scaled[:, :3].std(0), [1, 1, 0], atol=1e-2)
    assert torch.equal(scaled[:, 3], rows[:, 3])


def test_the_defaults_learn_a_badly_scaled_task_and_a_resumed_run_keeps_them(build_here, tmp_path):
    env_config = {"target": "local://benchmarks.tasks:instant", "init": {"name": "pressure"}, "lockstep": True}
    config = recommended_config(env_config).debugging(seed=0).reporting(min_time_s_per_iteration=0)
    algorithm = build_here(config)
    returns = [algorithm.train()["env_runners"].get("episode_return_mean") for _ in range(30)]
    assert returns[-1] > -150_000  # A random policy gets about -1,000,000.
    resumed = restore(algorithm.save_to_path(tmp_path), max_instances=2)
    for name in ("lr", "num_epochs", "total_train_batch_size", "model_config", "learner_class"):
        assert getattr(resumed.config, name) == getattr(config, name)
    assert resumed.train()["env_runners"]["episode_return_mean"] > -200_000
    resumed.stop()


def test_simulators_go_on_while_ppo_learns_and_no_step_is_lost(build_here):
    config = recommended(
        {"target": "local://tests.sims:Counter", "init": {"step_s": 0.003}}, num_epochs=50, kl_target=9
    )
    algorithm = build_here(config.callbacks(on_sample_end=keep_samples))
    assert [algorithm.train()["env_runners"]["num_env_steps_sampled"] for _ in range(6)] == [64] * 6
    chunks = kept(algorithm)
    assert_replays(chunks)
    numbers = np.concatenate([chunk.get_extra_model_outputs("weights_seq_no") for chunk in chunks])
    # Without overlap, only the two steps in flight would be from the first weights, besides the first batch.
    assert (len(numbers), (numbers == 0).sum() > 64 + 2) == (6 * 64, True)


@pytest.mark.parametrize(("frequency", "share"), [(1, 1), (8, 1 / 8)])
def test_target_networks_are_updated_as_often_as_with_one_env(frequency, share, build_here):
    config = base_config("local://Pendulum-v1", SACConfig).env_runners(num_envs_per_env_runner=32)
    config.training(
        target_network_update_freq=frequency, train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=0
    )
    config.rl_module(model_config={"fcnet_hiddens": [8], "fusionnet_hiddens": [8]})
    learned = build_here(autoconfigure(config, probe=False)).train()["learners"]["default_policy"]
    assert learned["num_target_updates"] == share * learned["num_module_steps_trained_lifetime"] / 8


@pytest.mark.parametrize("envs", [7, 31, 33])
def test_impalas_calls_add_up_to_the_batch_that_was_asked_for(envs, counter, runner):
    own = runner(base_config(counter, IMPALAConfig), envs=envs)
    calls = -(-500 // (envs * own.config.get_rollout_fragment_length()))  # As RLlib counts them.
    assert 500 <= sum(len(chunk) for _ in range(calls) for chunk in own.sample()) <= 501


def test_a_turn_based_batch_has_the_agent_steps_that_were_asked_for(build_here):
    config = base_config("local://examples.nim:Nim").multi_agent(count_steps_by="agent_steps")
    algorithm = build_here(autoconfigure(config.env_runners(num_envs_per_env_runner=4), probe=False))
    for _ in range(3):
        assert 200 <= sum(algorithm.train()["env_runners"]["num_agent_steps_sampled"].values()) <= 204


def test_dqn_trains_on_episodes_of_one_step(build_here, counter):
    assert "learners" in build_here(recommended({"target": counter, "init": {"length": 1}}, "DQN")).train()


def test_torch_keeps_to_one_thread_for_a_small_model(build_here, counter):
    torch.set_num_threads(2)
    build_here(recommended({"target": counter})).train()
    assert torch.get_num_threads() == 1


def test_sacs_likeliest_action_is_the_median_of_those_that_it_trains_on(build_here):
    module = build_here(recommended_config({"target": "local://Pendulum-v1"}, algo="SAC")).get_module()
    distribution = module.get_inference_action_dist_cls().from_logits(torch.tensor([[0.9, -3.0]] * 5001))
    likeliest = distribution.to_deterministic().sample()[0].item()
    assert likeliest == pytest.approx(distribution.sample().median().item(), abs=0.01)
