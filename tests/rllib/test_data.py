"""What one runner collects, step by step."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from bridge import RemoteSimEnv
from bridge.rllib.recording.columns import ColumnRecorder
from bridge.rllib.recording.live import LiveRecorder
from tests import sims
from tests.rllib.common import assert_replays, base_config

RECORDERS = pytest.mark.parametrize("recorder", [ColumnRecorder, LiveRecorder])


def using(recorder, config):
    return config.callbacks(on_episode_step=lambda **_: None) if recorder is LiveRecorder else config


@RECORDERS
@pytest.mark.parametrize("packing", [1, 4])
def test_no_step_is_lost_invented_or_counted_twice(recorder, packing, serve, runner):
    server = serve("tests.sims:Counter", "--init={step_s: 0.001, jitter: true}", f"--per-process={packing}")
    own = runner(using(recorder, base_config(server.address).env_runners(episode_lookback_horizon=3)), envs=6)
    sizes = np.random.default_rng(0).integers(1, 60, 25).tolist()
    samples = [own.sample(num_timesteps=size) for size in sizes]
    assert type(own._sampler.loop.recorder) is recorder
    assert [sum(map(len, chunks)) for chunks in samples] == sizes
    episodes = assert_replays([chunk for chunks in samples for chunk in chunks])
    own.stop()  # Workers then report every step that took a lane.
    assert sum(sizes) <= server.status().steps <= sum(sizes) + 6

    for parts in episodes.values():
        actions = [action for chunk in parts for action in chunk.get_actions()]
        for chunk in parts[1:]:
            earlier = min(chunk.t_started, 3)
            assert (
                list(chunk.get_actions(slice(-earlier, 0), neg_index_as_lookback=True))
                == actions[chunk.t_started - earlier : chunk.t_started]
            )
    finished = [parts for parts in episodes.values() if parts[-1].is_done]
    metrics = own.get_metrics()
    assert (metrics["num_env_steps_sampled"].peek(), metrics["num_episodes"].peek()) == (sum(sizes), len(finished))
    reported = [
        sum(chunk.get_return() for chunk in parts)
        for parts in finished
        if parts[0].custom_data["seed"] not in {waiting.seed for waiting in own._sampler.metrics._unreported}
    ]
    assert metrics["episode_return_mean"].peek() == pytest.approx(np.mean(reported))


def same_seeds_as(seeds, name):
    class Reseeded(gym.Wrapper):
        def __init__(self, config):
            super().__init__(gym.make(name))

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(seeds, 0))

    return Reseeded


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("CartPole-v1", lambda config: config),
        ("Pendulum-v1", lambda config: config),
        ("Pendulum-v1", lambda config: using(LiveRecorder, config)),
        (
            "CartPole-v1",
            lambda config: config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5}),
        ),
        (
            "tests.sims:Screen-v0",
            lambda config: config.env_runners(
                env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=3)
            ).rl_module(model_config={"conv_filters": [[4, 2, 1]]}),
        ),
    ],
)
def test_in_lockstep_episodes_equal_the_stock_runners(name, change, runner, cleanup):
    config = change(base_config(f"local://{name}", lockstep=True).env_runners(explore=False).debugging(seed=1))
    own = runner(config, envs=3)
    ours = own.sample(num_episodes=3)
    config.environment(same_seeds_as(iter([e.custom_data["seed"] for e in ours]), name))
    stock = SingleAgentEnvRunner(config=config, worker_index=0)
    cleanup.callback(stock.stop)
    stock.module.set_state(own.module.get_state())
    theirs = {episode.get_observations(0).tobytes(): episode for episode in stock.sample(num_timesteps=700)}
    for episode in ours:
        expected = theirs[episode.get_observations(0).tobytes()]
        assert (len(episode), episode.is_terminated, episode.is_truncated) == (
            len(expected),
            expected.is_terminated,
            expected.is_truncated,
        )
        assert episode.extra_model_outputs.keys() == expected.extra_model_outputs.keys()
        for column in ("observations", "actions", "rewards"):
            got, wanted = getattr(episode, column).get(), getattr(expected, column).get()
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted, atol=1e-4)  # Torch rounds differently for each batch size.
    assert set(stock.get_metrics()) - set(own.get_metrics()) <= {
        "env_reset_timer", "env_step_timer", "env_to_module_connector", "module_to_env_connector",
        "env_to_module_sum_episodes_length_in", "env_to_module_sum_episodes_length_out",
    }  # fmt: skip


def test_a_seeded_lockstep_run_repeats_exactly(counter, runner):
    def run():
        own = runner(base_config(counter, lockstep=True, init={"step_s": 0.001, "jitter": True}).debugging(seed=3))
        return [(c.custom_data["seed"], c.get_actions().tolist()) for _ in range(3) for c in own.sample()]

    assert run() == run()


@RECORDERS
def test_a_step_in_flight_keeps_the_weights_it_was_drawn_with(recorder, counter, runner):
    own = runner(using(recorder, base_config(counter, init={"length": 99})), envs=1)
    own.sample(num_timesteps=5)
    own.set_state({"rl_module": {k: v * 0 for k, v in own.module.get_state().items()}, "weights_seq_no": 7})
    [chunk] = own.sample(num_timesteps=3)
    assert chunk.get_extra_model_outputs("weights_seq_no").tolist() == [0, 7, 7]
    assert chunk.get_extra_model_outputs("action_dist_inputs").any(axis=1).tolist() == [True, False, False]


@RECORDERS
def test_complete_episodes(recorder, counter, runner):
    own = runner(using(recorder, base_config(counter).env_runners(batch_mode="complete_episodes")))
    samples = [own.sample() for _ in range(3)]
    assert all(200 <= sum(map(len, chunks)) < 200 + 4 * 30 for chunks in samples)
    assert all(chunk.is_done and not chunk.t_started for chunks in samples for chunk in chunks)
    assert_replays([chunk for chunks in samples for chunk in chunks])


def test_episodes_count_in_the_order_they_started(counter, runner):
    own, started = runner(base_config(counter), envs=4), []
    draw = own.run_state.seeds.draw
    own.run_state.seeds.draw = lambda: started.append(draw()) or started[-1]
    assert [episode.custom_data["seed"] for episode in own.sample(num_episodes=10)] == started
    assert len(started) == 10


def test_episodes_are_collected_with_fewer_instances_than_slots(serve, runner, closing):
    server = serve("tests.sims:Counter", "--capacity=3")
    own = runner(base_config(server.address), envs=3)
    for _ in range(2):
        closing(RemoteSimEnv(server.address)).reset()
    assert len(assert_replays(own.sample(num_episodes=5))) == 5


def test_an_endless_env_is_cut_off_where_episodes_must_end(counter, runner, monkeypatch, caplog):
    monkeypatch.setattr("bridge.rllib.sampling.loop.DEFAULT_STEP_CAP", 40)
    own = runner(base_config(counter, init={"length": 10**9}))
    assert [(len(episode), episode.is_truncated) for episode in own.sample(num_episodes=2)] == [(40, True)] * 2
    assert "max_episode_steps" in caplog.text


def test_a_slow_reset_stalls_nobody_else(serve, counter, runner):
    stuck = serve("tests.sims:Counter", "--init=reset_s=600", "--capacity=1")
    own = runner(base_config([counter, stuck.address]), envs=3)
    assert sum(map(len, own.sample())) == 200
    assert (stuck.status().load.used, stuck.status().steps) == (1, 0)


def test_each_observation_passes_a_connector_exactly_once(counter, runner):
    own = runner(base_config(counter).env_runners(env_to_module_connector=lambda *_: MeanStdFilter()))
    chunks = [chunk for _ in range(3) for chunk in own.sample()]
    seen = own._env_to_module.connectors[0].get_state()[None]["running_stats"][0]["num_pushes"]
    unreturned_resets = sum(e is not None and e.t == 0 for e in own._ongoing_episodes)
    assert seen == 600 + len({chunk.id_ for chunk in chunks}) + unreturned_resets


def test_callbacks_see_each_episode_whole(counter, runner):
    heard = []

    class Listener(RLlibCallback):
        def on_environment_created(self, *, env, **_):
            heard.append(env.single_action_space)

        def on_episode_start(self, *, episode, **_):
            episode.custom_data["steps"] = 0

        def on_episode_step(self, *, episode, **_):
            episode.custom_data["steps"] += 1

        def on_episode_end(self, *, episode, prev_episode_chunks, **_):
            heard.append(episode.custom_data["steps"] == episode.t == len(episode) + sum(map(len, prev_episode_chunks)))

    own = runner(base_config(counter).callbacks(Listener))
    finished = sum(chunk.is_done for _ in range(10) for chunk in own.sample(num_timesteps=20))
    assert heard == [sims.Counter.action_space, *[True] * finished]
    assert finished > 3


@RECORDERS
def test_start_is_shifted_both_ways_and_nested_dicts_are_flattened(recorder, runner):
    chunks = runner(using(recorder, base_config("local://tests.sims:Shifted"))).sample()
    assert {info["got"] for chunk in chunks for info in chunk.get_infos()[1:]} == {-1, 0, 1}
    for chunk in chunks:
        assert (chunk.get_actions() - 1).tolist() == chunk.get_rewards().tolist()
        assert chunk.get_observations()[1:, 2:].argmax(axis=1).tolist() == chunk.get_actions().tolist()


@RECORDERS
def test_random_actions_are_drawn_anew_for_each_step(recorder, counter, runner):
    own = runner(using(recorder, base_config(counter)), envs=1)
    chunks = own.sample(num_timesteps=100, random_actions=True)
    assert {int(action) for chunk in chunks for action in chunk.get_actions()} == {0, 1, 2}


def test_random_actions(counter, runner):
    own = runner(base_config(counter))
    assert_replays(own.sample(num_timesteps=50, random_actions=True))
    assert "action_logp" in own.sample(num_timesteps=5)[0].extra_model_outputs
