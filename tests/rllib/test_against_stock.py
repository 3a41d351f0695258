"""Draws configs, runs each in lockstep and under stock RLlib with local envs, and compares what comes of them.

Both sides get the same weights and episode seeds, and take the likeliest actions. Stock RLlib spends a
step of its own on each reset, so the two cut their batches at different places: whole episodes are compared.
"""

import copy
import random
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms import appo, dqn, impala, ppo, sac
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.env_to_module import PrevActionsPrevRewards
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from bridge import RemoteSimEnv, autoconfigure
from tests import sims

ALGORITHMS = [ppo.PPOConfig, appo.APPOConfig, impala.IMPALAConfig, dqn.DQNConfig, sac.SACConfig]
EPISODES = 5
UNCOMPARED = {"weights_seq_no", "infos"}
BY_STEPS = {"evaluation_duration": 70, "evaluation_duration_unit": "timesteps"}


class LocalTeam(MultiAgentEnv):
    def __init__(self, seeds, init):
        self.team, self.seeds = sims.Team(**init), seeds
        self.possible_agents = self.agents = list(self.team.possible_agents)
        self.observation_spaces = {agent: self.team.get_observation_space(agent) for agent in self.agents}
        self.action_spaces = {agent: self.team.get_action_space(agent) for agent in self.agents}
        super().__init__()

    def reset(self, *, seed=None, options=None):
        return self.team.reset(seed=next(self.seeds, 0))

    def step(self, actions):
        return self.team.step(actions)


class LocalCounter(gym.Wrapper):
    def __init__(self, seeds, limit):
        super().__init__(gym.wrappers.TimeLimit(sims.Counter(), limit or 10**6))
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.seeds, 0))


def drawn_config(number):
    """A config for stock RLlib that still needs its env, and the env config of the same simulator."""
    draw, kind = random.Random(number), ALGORITHMS[number % len(ALGORITHMS)]
    is_replay, is_team = kind in (dqn.DQNConfig, sac.SACConfig), number % 3 == 1
    config = kind().debugging(seed=number, log_sys_usage=False).learners(num_learners=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=1, explore=False, rollout_fragment_length=20)
    config.env_runners(batch_mode=draw.choice(["truncate_episodes", "complete_episodes"]))
    config.training(train_batch_size_per_learner=20, **({"minibatch_size": 20} if kind is ppo.PPOConfig else {}))
    model = {"fcnet_hiddens": [8]}
    if not is_replay and draw.random() < 0.4:
        model.update(use_lstm=True, lstm_cell_size=4, max_seq_len=draw.choice([3, 7]))
    config.rl_module(model_config=model)
    config.evaluation(evaluation_interval=1, evaluation_config={"explore": False, "num_envs_per_env_runner": 1})
    config.evaluation(**draw.choice([{"evaluation_duration": 3}, BY_STEPS]))
    if is_team:
        config.multi_agent(policies={"p", "q"}, policy_mapping_fn=lambda agent, *_: "p" if agent == "a" else "q")
        if is_replay:
            config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
        return config, {"target": "local://tests.sims:Team", "init": {"takes_turns": draw.random() < 0.5}}
    if draw.random() < 0.5:
        config.env_runners(
            env_to_module_connector=lambda *_: [
                PrevActionsPrevRewards(n_prev_actions=1, n_prev_rewards=1),
                FlattenObservations(),
            ]
        )
    return config, {"target": "local://tests.sims:Counter", "max_episode_steps": draw.choice([None, 12])}


def whole_episodes(runner):
    """The chunks of the first episodes, from as many rounds as those take."""
    chunks = defaultdict(list)
    while sum(parts[-1].is_done for parts in chunks.values()) < EPISODES:
        for chunk in runner.sample():
            chunks[chunk.id_].append(chunk)
    return list(chunks.values())[:EPISODES]


def steps_of(parts):
    """For each agent, its steps in order, with how its last chunk ends."""
    steps = defaultdict(list)
    for chunk in parts:
        for own in getattr(chunk, "agent_episodes", {"": chunk}).values():
            for t in range(len(own)):
                ends = [t == len(own) - 1 and flag for flag in (own.is_terminated, own.is_truncated)]
                seen = [*own.get_observations(t), *own.get_observations(t + 1)]
                steps[own.agent_id, own.module_id].append([*seen, own.get_actions(t), own.get_rewards(t), *ends])
    return steps


def train_batch(algorithm, episodes):
    learner = algorithm.learner_group._learner
    return learner._make_batch_if_necessary(TrainingData(episodes=copy.deepcopy(episodes))).policy_batches


@pytest.mark.parametrize("number", range(15))
def test_the_learner_and_the_metrics_get_what_they_would_from_stock_rllib(number, build_here):
    config, env_config = drawn_config(number)
    remote = config.copy().environment(
        RemoteSimEnv, env_config={**env_config, "lockstep": True, "spread_starts": False}
    )
    ours = build_here(autoconfigure(remote, probe=False))
    sampled = whole_episodes(ours.env_runner)
    outcomes = ours.env_runner.take_report()[1][:EPISODES]
    entire = ours.env_runner.sample(num_episodes=2)
    evaluated, draw = ours.evaluate()["env_runners"], ours.eval_env_runner.run_state
    draw.restart()  # Its seeds then come once more.

    def local(seeds):
        if config.is_multi_agent:
            return LocalTeam(iter(seeds), env_config["init"])
        return LocalCounter(iter(seeds), env_config["max_episode_steps"])

    tune.register_env("against-stock", lambda _: local([]))
    stock = build_here(config.environment("against-stock", disable_env_checking=True))
    stock.learner_group.set_weights(ours.learner_group.get_weights())
    stock.env_runner_group.sync_weights(from_worker_or_learner_group=stock.learner_group, inference_only=True)

    def give(runner, seeds):
        env = runner.env.unwrapped.envs[0]
        while "seeds" not in vars(env):
            env = env.env
        env.seeds, runner._needs_initial_reset = iter(seeds), True

    for parts, outcome in zip(sampled, outcomes):
        give(stock.env_runner, [parts[0].custom_data["seed"]])
        [expected] = stock.env_runner.sample(num_episodes=1)
        got, wanted = steps_of(parts), steps_of([expected])
        assert got.keys() == wanted.keys()
        for agent in wanted:
            np.testing.assert_allclose(got[agent], wanted[agent], atol=1e-5)
        assert (outcome.length, outcome.total) == (len(expected), pytest.approx(expected.get_return()))
    assert len(outcomes) == EPISODES

    for episode in entire:
        give(stock.env_runner, [episode.custom_data["seed"]])
        got, wanted = train_batch(ours, [episode]), train_batch(stock, stock.env_runner.sample(num_episodes=1))
        assert got.keys() == wanted.keys()
        for module, rows in wanted.items():
            assert got[module].keys() - UNCOMPARED == rows.keys() - UNCOMPARED
            for column in rows.keys() - UNCOMPARED:
                torch.testing.assert_close(got[module][column], rows[column], atol=1e-3, rtol=1e-3, check_dtype=False)

    give(stock.eval_env_runner, [draw.seeds.draw() for _ in range(70)])
    expected = stock.evaluate()["env_runners"]
    for name in ("num_episodes", "episode_return_mean", "episode_len_mean", "num_env_steps_sampled"):
        assert evaluated[name] == pytest.approx(expected[name]), name
