"""Recorded transitions are the simulator's own, in RLlib's offline format."""

import signal
import subprocess
from collections import defaultdict

import msgpack_numpy
import numpy as np
import pytest
from gymnasium import spaces
from pyarrow import parquet
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.compression import unpack

from bridge import RemoteSimError
from bridge.rllib.offline.writer import Layout, TransitionWriter
from sim_protocol.spaces import Spaces
from tests import sims
from tests.rllib.common import base_config, command
from tests.support.helpers import CLI, eventually


def episodes_in(folder):
    episodes = defaultdict(list)
    for row in parquet.read_table(folder).to_pylist():
        episodes[row["eps_id"]].append(row)
    return [sorted(rows, key=lambda row: row["t"]) for rows in episodes.values()]


def assert_replays(rows, seed_shift=0):
    env = sims.Counter()
    observation, _ = env.reset(seed=rows[0]["seed"] + seed_shift)
    for t, row in enumerate(rows):
        assert (row["t"], row["obs"], row["actions"]) == (t, observation.tolist(), row["actions_for_env"])
        observation, reward, terminated, _, _ = env.step(row["actions"])
        assert (row["new_obs"], row["rewards"], row["terminateds"]) == (observation.tolist(), reward, terminated)


def test_every_sampled_step_is_recorded_before_any_connector(counter, runner, tmp_path):
    config = base_config(counter, max_episode_steps=12).env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    config.offline_data(output=f"local://{tmp_path}", output_write_episodes=False, output_max_rows_per_file=70)
    sampling = runner(config)
    steps = sum(len(chunk) for _ in range(2) for chunk in sampling.sample())
    sampling.stop()
    episodes = episodes_in(tmp_path)
    assert sum(map(len, episodes)) == steps
    for rows in episodes:
        assert_replays(rows)
        assert [row["truncateds"] for row in rows] == [row["t"] == 11 and not row["terminateds"] for row in rows]
    assert max(parquet.read_metadata(file).num_rows for file in tmp_path.rglob("*.parquet")) == 70


def test_rllibs_default_is_a_row_for_each_episode(counter, runner, tmp_path):
    sampling = runner(
        base_config(counter).env_runners(batch_mode="complete_episodes").offline_data(output=str(tmp_path))
    )
    sampled = {chunk.custom_data["seed"]: chunk for chunk in sampling.sample()}
    sampling.stop()
    items = parquet.read_table(tmp_path)["item"].to_pylist()
    assert len(items) == len(sampled)
    for item in items:
        episode = SingleAgentEpisode.from_state(msgpack_numpy.unpackb(item))
        original = sampled[episode.custom_data["seed"]]
        assert episode.is_terminated
        for field in ("observations", "actions", "rewards"):
            np.testing.assert_array_equal(getattr(episode, f"get_{field}")(), getattr(original, f"get_{field}")())


def test_evaluate_records_each_policy_and_each_agent(tmp_path):
    options = ["--episodes=3", "--env=max_instances=2", f"--record={tmp_path}"]
    command("evaluate", "random", "--target=local://tests.sims:Team", "--init=takes_turns=true", *options)
    for shift, agent in enumerate("ab"):
        episodes = episodes_in(tmp_path / "random" / agent)
        assert [rows[-1]["terminateds"] for rows in episodes] == [True] * 3
        for rows in episodes:
            assert_replays(rows, shift)


def test_what_was_written_is_readable_after_a_kill(tmp_path):
    train = [*CLI, "train", "local://tests.sims:Counter", "--init=step_s=0.005", "--env=max_instances=4", "--no-probe"]
    with subprocess.Popen([*train, "--record=kept"], cwd=tmp_path, stdout=subprocess.DEVNULL) as trainer:
        try:
            assert eventually(lambda: list(tmp_path.glob("kept/training/*.parquet")), 120)
        finally:
            trainer.send_signal(signal.SIGKILL)
    (tmp_path / "kept/training/.half-written.tmp").write_bytes(b"PAR1")
    episodes = episodes_in(tmp_path / "kept")
    assert episodes
    for rows in episodes:
        assert_replays(rows)


def write_one(folder, observation_space, action_space, action):
    observation = observation_space.sample()
    writer = TransitionWriter(folder, Spaces(observation_space, action_space), Layout())
    episode = writer.begin(0, (observation,))
    episode.acted(action)
    episode.stepped((observation, 1, False, False, {}), is_cut_off=False)
    return writer, observation


def test_actions_are_also_given_as_an_rllib_policy_would(tmp_path):
    actions = spaces.Dict(
        power=spaces.Box(0, 4, (2,)), gear=spaces.Discrete(3, start=5), free=spaces.Box(0, np.inf, (1,))
    )
    images = spaces.Box(0, 255, (3, 4, 2), np.uint8)
    writer, observation = write_one(tmp_path, images, actions, {"power": [1, 4], "gear": 7, "free": [9]})
    writer.close()
    [[row]] = episodes_in(tmp_path)
    np.testing.assert_equal(unpack(row["obs"]), observation)
    np.testing.assert_equal(unpack(row["actions"]), {"power": [-0.5, 1], "gear": 2, "free": [9]})
    np.testing.assert_equal(unpack(row["actions_for_env"]), {"power": [1, 4], "gear": 7, "free": [9]})


def test_a_failed_write_is_never_silent(tmp_path):
    writer, _ = write_one(tmp_path / "gone", spaces.Discrete(2), spaces.Discrete(2), 1)
    (tmp_path / "gone").rename(tmp_path / "moved")
    (tmp_path / "gone").touch()
    with pytest.raises(RemoteSimError, match="could not be recorded"):
        episode = writer.begin(2, (0,))
        episode.acted(1)
        episode.stepped((0, 1, True, False, {}), is_cut_off=False)
        writer.close()
