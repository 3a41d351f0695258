import numpy as np
import pytest
from pettingzoo.classic import rps_v2, tictactoe_v3
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from bridge import ConfigError, RemoteSimEnv, RemoteSimMultiAgentEnv, autoconfigure, load_policy
from tests.rllib.common import base_config
from tests.support.helpers import assert_identical, eventually

PARALLEL = "local://pettingzoo.classic.rps_v2:parallel_env"
TURN_BASED = "local://examples.nim:Nim"
RELAY = "local://tests.sims:Relay"


def test_a_parallel_game_is_identical(closing):
    remote, local = closing(RemoteSimMultiAgentEnv(PARALLEL)), rps_v2.parallel_env()
    assert_identical(remote.reset(seed=0), local.reset(seed=0))
    while local.agents:
        actions = {agent: local.action_space(agent).sample() for agent in local.agents}
        observations, rewards, terminated, truncated, infos = remote.step(actions)
        assert (terminated.pop("__all__"), truncated.pop("__all__")) == (False, local.aec_env.unwrapped.num_moves == 14)
        expected = local.step(actions)
        assert_identical((observations, rewards, terminated, truncated, infos), tuple(map(dict, expected)))
    with pytest.raises(ConfigError, match="use RemoteSimMultiAgentEnv"):
        RemoteSimEnv(PARALLEL)


def test_a_turn_based_game_gives_every_player_its_last_word(closing):
    env, local = closing(RemoteSimMultiAgentEnv("local://pettingzoo.classic.tictactoe_v3:env")), tictactoe_v3.env()
    observations, _ = env.reset(seed=0)
    local.reset(seed=0)
    for square in (0, 3, 1, 4, 2):
        assert_identical(observations, {local.agent_selection: local.last()[0]})
        observations, rewards, terminated, _, _ = env.step({local.agent_selection: square})
        local.step(square)
    assert (rewards, set(terminated.values())) == ({"player_1": 1, "player_2": -1}, {True})


def agent_totals(chunks):
    totals = {}
    for chunk in chunks:
        for agent, own in chunk.agent_episodes.items():
            steps, gained = totals.setdefault(chunk.id_, {}).get(agent, (0, 0))
            totals[chunk.id_][agent] = (steps + len(own), gained + own.get_return())
    return [totals[chunk.id_] for chunk in chunks if chunk.is_terminated]


def test_agents_join_and_leave_across_fragments_and_faults(runner, tmp_path):
    own = runner(base_config(RELAY, init={"crash_one_in": 4}, fault_dir=tmp_path).debugging(seed=0))
    chunks = [chunk for _ in range(40) for chunk in own.sample(num_timesteps=7)]
    finished = agent_totals(chunks)
    assert len(finished) > 10
    assert all(total == {"early": (5, 5), "steady": (8, 8), "late": (6, 6)} for total in finished)
    for chunk in chunks:
        assert chunk.env_t == 3 if chunk.custom_data.get("lost") else not chunk.is_truncated
        for part in chunk.agent_episodes.values():
            assert (part.get_observations()[1:, 1] - 1).tolist() == part.get_actions().tolist()
    assert own.get_metrics()["episode_return_mean"].peek() == 19


def test_turns_survive_being_cut_anywhere(runner):
    own = runner(base_config(TURN_BASED))
    chunks = [chunk for size in np.random.default_rng(0).integers(1, 9, 80) for chunk in own.sample(num_timesteps=size)]
    finished = agent_totals(chunks)
    assert len(finished) > 10
    assert all(sorted(gained for _, gained in total.values()) == [-1, 1] for total in finished)


def test_a_crash_penalises_the_agents_that_acted(runner, tmp_path):
    own = runner(base_config(RELAY, init={"crash_one_in": 1}, crash_penalty=-9, fault_dir=tmp_path))
    assert agent_totals(own.sample(num_episodes=2)) == [{"early": (4, -6), "steady": (4, -6), "late": (2, -8)}] * 2


@pytest.mark.parametrize(
    ("target", "runners"), [(TURN_BASED, 1), (RELAY, 0), (PARALLEL, 0), ("local://tests.sims:rllib_pair", 0)]
)
def test_ppo_trains(target, runners, build, closing, tmp_path):
    config = base_config(target).environment(RemoteSimMultiAgentEnv)
    algorithm = build(config.env_runners(num_env_runners=runners, num_envs_per_env_runner=2))
    for _ in range(2):
        result = algorithm.train()
    assert (result["env_runners"]["num_env_steps_sampled"], "shared" in result["learners"]) == (200, True)
    env = closing(RemoteSimMultiAgentEnv(target))
    observations, _ = env.reset(seed=0)
    actions = load_policy(algorithm.save_to_path(tmp_path))(observations)
    assert actions.keys() == observations.keys()
    assert all(action in env.get_action_space(agent) for agent, action in actions.items())


def test_the_env_works_in_the_stock_runner(ray_cluster, cleanup):
    config = base_config("local://tests.sims:rllib_pair").environment(RemoteSimMultiAgentEnv)
    config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_: "p").env_runners(num_env_runners=0)
    cleanup.callback((algorithm := config.build_algo()).stop)
    assert algorithm.train()["env_runners"]["num_env_steps_sampled"] == 200


def test_an_unknown_policy_id_is_named_before_and_during_sampling(runner):
    config = base_config(RELAY).multi_agent(policies={"p", "q"}, policy_mapping_fn=lambda agent, _: agent)
    with pytest.raises(ConfigError, match=r"maps the agent 'early' to 'early', but the policies are \['p', 'q'\]"):
        autoconfigure(config)
    config.multi_agent(policy_mapping_fn=lambda agent, episode: "typo" if episode and episode.env_t else "p")
    with pytest.raises(ConfigError, match="maps the agent 'late' to 'typo'"):
        runner(config.multi_agent(policies={"p"})).sample()


def test_a_wrapper_around_a_multi_agent_simulator_applies(closing):
    env = closing(RemoteSimMultiAgentEnv("local://tests.sims:wrapped_pair"))
    env.reset()
    assert env.step({0: 0, 1: 0})[1] == {0: 7, 1: 7}


@pytest.mark.parametrize("is_sloppy", [False, True])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        # Each step lists who is seen, who terminates and who is truncated. A star is the whole episode.
        ([("a", "", ""), ("ab", "a", ""), ("b", "", ""), ("b", "b*", "")], {"a": (1, "ends"), "b": (2, "ends")}),
        (
            [("a", "", ""), ("a", "a", ""), ("", "", ""), ("c", "", ""), ("c", "*", "")],
            {"a": (1, "ends"), "c": (1, "ends")},
        ),
        ([("ab", "", ""), ("ab", "a", ""), ("b", "", "b*")], {"a": (1, "ends"), "b": (2, "is cut")}),
        ([("a", "", ""), ("b", "", ""), ("a", "", ""), ("b", "", "*")], {"a": (2, "is cut"), "b": (1, "is cut")}),
        (
            [("abc", "", ""), ("abc", "a", ""), ("abc", "ab", "c")],
            {"a": (1, "ends"), "b": (2, "ends"), "c": (2, "is cut")},
        ),
    ],
)
def test_the_simulators_flags_alone_end_an_episode(script, expected, is_sloppy, runner):
    own = runner(base_config("local://tests.sims:Shifts", init={"script": script, "is_sloppy": is_sloppy}), envs=1)
    length = len(script) - 1
    for size in (length, 1):  # The second time, it is handed over after every step.
        chunks = [chunk for _ in range(length // size) for chunk in own.sample(num_timesteps=size)]
        seen = {}
        for agent, part in [pair for chunk in chunks for pair in chunk.agent_episodes.items()]:
            ending = "ends" if part.is_terminated else "is cut" if part.is_truncated else "goes on"
            seen[agent] = (seen.get(agent, (0,))[0] + len(part), ending)
        assert (seen, chunks[-1].env_t, chunks[-1].is_done) == (expected, length, True)


def test_an_agent_that_comes_back_is_refused_in_one_line(runner):
    script = [("ab", "", ""), ("ab", "a", ""), ("ab", "", "")]
    with pytest.raises(ConfigError, match="'a' is observed after its episode ended"):
        runner(base_config("local://tests.sims:Shifts", init={"script": script})).sample()


def test_a_lost_turn_based_step_is_one_that_rllib_takes(closing, caplog):
    script = [("a", "", ""), ("b", "", "")]  # The step after these raises.
    env = closing(RemoteSimMultiAgentEnv("local://tests.sims:Shifts", init={"script": script}, on_lost="truncate"))
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "p")
    episode.add_env_reset(observations=env.reset()[0])
    for actions in ({"a": 1}, {"b": 1}):
        observations, rewards, terminated, truncated, infos = env.step(actions)
        episode.add_env_step(observations, actions, rewards, infos, terminateds=terminated, truncateds=truncated)
    assert [(len(own), own.is_truncated) for own in episode.agent_episodes.values()] == [(1, True)] * 2
    assert "an episode was truncated" in caplog.text


def test_a_runner_can_add_instances(cleanup):
    config = autoconfigure(base_config("local://tests.sims:Relay").env_runners(num_env_runners=0), probe=False)
    config.num_envs_per_env_runner = config.remote_sim["chosen"]["num_envs_per_env_runner"] = 1
    config.remote_sim["most_envs"] = 2
    sampling = config.env_runner_cls(config=config, worker_index=0)
    cleanup.callback(sampling.stop)
    sampling.sample(num_timesteps=1)
    sampling._sampler.loop.wanted = 2
    sampling._pool.claim(2)
    assert eventually(
        lambda: (
            sampling.sample(num_timesteps=20) and all(sampling._ongoing_episodes[slot] is not None for slot in (0, 1))
        )
    )
