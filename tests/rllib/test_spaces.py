"""Ordinary simulators train as they are: any spaces, and action masks."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.classic import tictactoe_v3

from bridge import ConfigError, InvalidValueError, load_policy, recommended_config
from bridge.masks import legal_choices, sample_legal
from bridge.rllib.recording.spaces import PolicySpaces
from sim_protocol.spaces import Spaces
from tests import sims
from tests.rllib.common import command, recommended
from tests.support.helpers import cli

VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


OBSERVATIONS = {
    "atari": image(210, 160, 3),
    "channels first": image(3, 30, 47),
    "grey": image(20, 20),
    "stacked": image(2, 24, 24, 3),
    "a thin image": spaces.Box(0, 1, (5, 300, 1)),
    "images beside vectors": spaces.Dict(z=image(7, 7, 3), speed=VECTOR, a=image(1, 33, 33), gear=CHOICE),
    "a mission": spaces.Dict(image=image(7, 7, 3), mission=spaces.Text(9), more=spaces.Tuple([spaces.Text(2), CHOICE])),
    "integers": spaces.Box(0, 10**6, (3,), np.int64),
    "booleans": spaces.Box(0, 1, (3,), np.bool_),
    "a board": spaces.Box(0, 1, (3, 3, 2), np.int8),
    "matrices": spaces.Tuple(
        [spaces.Box(0, 9, (2, 5)), spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiBinary([2, 2])]
    ),
    "a scalar": spaces.Box(0, 9, ()),
}
ACTIONS = {
    "a scalar": spaces.Box(2, 3, ()),
    "bits": spaces.MultiBinary(3),
    "half-bounded": spaces.Box(np.float32([5, -np.inf, 0, -np.inf]), np.float32([np.inf, -7, 1, np.inf])),
    "integers": spaces.Box(-2, 4, (2,), np.int32),
    "matrices": spaces.Dict(b=spaces.Box(0, 1, (2, 2)), a=spaces.MultiDiscrete([[2, 3]], start=[[4, -1]])),
    "doubles": spaces.Box(0.1, 0.3, (2,), np.float64),
}


def trains_and_plays(algorithm, observation, action, folder):
    result = algorithm.train()["env_runners"]
    assert result["num_env_steps_sampled"] > 0 and result["remote_sim"]["faults"] == 0
    policy = load_policy(algorithm.save_to_path(folder))
    assert policy(observation.sample()) in action


def strict(observation, action):
    return {"target": "local://tests.sims:Strict", "init": {"pickled": pickle.dumps((observation, action))}}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_any_observation_trains(name, build_here, tmp_path):
    algorithm = build_here(recommended(strict(OBSERVATIONS[name], CHOICE)))
    trains_and_plays(algorithm, OBSERVATIONS[name], CHOICE, tmp_path)


@pytest.mark.parametrize("name", ACTIONS)
def test_any_action_trains_and_stays_inside_its_space(name, build_here, tmp_path):
    trains_and_plays(build_here(recommended(strict(VECTOR, ACTIONS[name]))), VECTOR, ACTIONS[name], tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "action", "settings"),
    [
        ("APPO", ACTIONS["bits"], {}),
        ("IMPALA", ACTIONS["half-bounded"], {}),
        ("DQN", CHOICE, {}),
        ("SAC", ACTIONS["a scalar"], {}),
        ("PPO", ACTIONS["a scalar"], {"model_config": {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}}),
        ("PPO", CHOICE, {"model_config": {"conv_filters": [[4, 3, 2]], "scale_observations": False}}),
    ],
)
def test_each_algorithm_takes_images_beside_vectors(algorithm, action, settings, build_here, tmp_path):
    observation = OBSERVATIONS["images beside vectors"]
    built = build_here(recommended(strict(observation, action), algorithm, **settings))
    trains_and_plays(built, observation, action, tmp_path)
    assert any("cnn" in name for name in built.get_module().state_dict())


@given(st.sampled_from(["a scalar", "half-bounded", "integers"]), st.floats(-1e6, 1e6))
def test_whatever_the_policy_gives_is_inside_the_space(name, output):
    seen = PolicySpaces(Spaces(VECTOR, ACTIONS[name]), {"left_out": []})
    assert seen.to_simulator(np.full(seen.action_space.shape, output, np.float32)) in ACTIONS[name]


def test_a_leaf_that_is_left_out_is_named(caplog):
    recommended_config(strict(OBSERVATIONS["a mission"], CHOICE), probe=False)
    assert [line.split()[0] for line in caplog.text.splitlines() if "left out" in line] == [
        'observation["mission"]',
        'observation["more"][0]',
    ]


@pytest.mark.parametrize(
    ("observation", "action", "algorithm", "message"),
    [
        (spaces.Text(5), CHOICE, "PPO", "observation is a Text, which the default model cannot take. Wrap"),
        (VECTOR, spaces.Dict(say=spaces.Text(5)), "PPO", r'action\["say"\] is a Text'),
        (VECTOR, ACTIONS["half-bounded"], "SAC", "SAC needs Discrete or bounded Box actions.*try PPO"),
    ],
)
def test_what_cannot_be_trained_gets_one_line(observation, action, algorithm, message):
    with pytest.raises(ConfigError, match=message):
        recommended_config(strict(observation, action), algorithm, probe=False)


def test_check_says_what_cannot_be_trained():
    checked = cli("check", "local://tests.sims:Messy")
    assert "FAIL  training: action is a Tally, which the default model cannot give" in checked.stdout


EVALUATED = {"evaluation_interval": 1, "evaluation_duration": 3}


@pytest.mark.parametrize(
    ("source", "algorithm", "settings"),
    [
        ("observation", "PPO", EVALUATED),
        ("info", "PPO", {"model_config": {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}}),
        ("additive", "PPO", {}),
        ("method", "PPO", EVALUATED),
        ("method", "APPO", {}),
        ("info", "IMPALA", {}),
        ("method", "DQN", EVALUATED),
        ("observation", "DQN", {"double_q": False, "replay_buffer_config": {"type": "EpisodeReplayBuffer"}}),
        ("info", "SAC", {}),
    ],
)
def test_action_masks_are_obeyed(source, algorithm, settings, build_here, tmp_path):
    env_config = {"target": "local://tests.sims:Choosy", "init": {"source": source}}
    built = build_here(recommended(env_config, algorithm, probe=True, **settings))
    for _ in range(2):
        result = built.train()
        for section in (result, result.get("evaluation", result)):
            assert section["env_runners"]["remote_sim"]["faults_lifetime"] == 0
    assert all(np.isfinite(weights).all() for weights in built.get_module().get_state().values())
    built.save_to_path(tmp_path)
    for explore in (False, True):
        policy, env = load_policy(tmp_path, explore=explore), sims.Choosy(source)
        observation, info = env.reset(seed=0)
        for _ in range(8):
            mask = env.action_masks() if source == "method" else None
            observation, _, _, _, info = env.step(policy(observation, info=info, action_mask=mask))
    if source != "observation":
        with pytest.raises(InvalidValueError, match="trained with action masks"):
            policy(observation)


@pytest.mark.parametrize(("algorithm", "column"), [("DQN", "qf_next_preds"), ("SAC", "action_probs_next")])
def test_replay_algorithms_do_not_bootstrap_from_illegal_actions(algorithm, column, build_here):
    built = build_here(recommended({"target": "local://tests.sims:Choosy", "init": {"source": "info"}}, algorithm))
    module, seen = built.learner_group._learner.module["default_policy"], []
    forward = module._forward_train
    module._forward_train = lambda batch: seen.append(forward(batch)) or seen[-1]
    built.train()
    is_illegal = (seen[-1][column] == (0 if algorithm == "SAC" else -np.inf)).sum(1)
    assert set(is_illegal.tolist()) == {4}


def test_play_obeys_masks_that_come_from_a_method(build_here, tmp_path):
    env_config = {"target": "local://tests.sims:Choosy", "init": {"source": "method"}}
    build_here(recommended(env_config)).save_to_path(tmp_path)
    played = command("play", tmp_path, env_config["target"], "--explore")
    assert (played.exit_code, played.stdout.count("in 8 steps")) == (0, 5), played.stderr


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_no_game_of_tic_tac_toe_ends_on_an_illegal_move(algorithm, build_here, tmp_path):
    built = build_here(recommended({"target": "local://pettingzoo.classic.tictactoe_v3:env"}, algorithm))
    results = [built.train()["env_runners"] for _ in range(3)]
    assert (results[-1]["episode_return_min"], results[-1]["episode_len_min"] >= 5) == (0, True)
    policy, game = load_policy(built.save_to_path(tmp_path), explore=True), tictactoe_v3.env()
    game.reset()
    while not game.last()[2]:
        agent, observation = game.agent_selection, game.last()[0]
        move = policy({agent: observation})[agent]
        assert observation["action_mask"][move]
        game.step(move)


def test_a_mask_that_does_not_fit_is_named():
    env_config = {"target": "local://tests.sims:Choosy", "init": {"source": "short"}}
    with pytest.raises(ConfigError, match=r"needs 6 flags.*`action_masks`"):
        recommended_config(env_config)


def test_masks_of_nested_actions_follow_the_order_of_the_logits():
    space = spaces.Dict([("z", spaces.MultiDiscrete([2, 3])), ("a", CHOICE), ("m", spaces.Box(0, 1, (1,)))])
    legal = legal_choices(space, {"z": ([0, 1], [0, 0, 0]), "a": [0, 0, 1]})
    assert legal.astype(int).tolist() == [0, 0, 1, 1, 1, 0, 1, 1, 1, 1]
    drawn = sample_legal(space, legal)
    assert (drawn in space, drawn["a"], drawn["z"][0]) == (True, 2, 1)
