"""An exported file acts as `load_policy` does, where there is only ONNX Runtime and NumPy."""

import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner

from bridge import ConfigError, InvalidValueError, RemoteSimError, autoconfigure, load_policy
from bridge.fitting import leaves
from bridge.nested import build, leaf_at
from bridge.rllib import compat
from bridge.rllib.exporting import graph
from bridge.rllib.exporting.files import export_policy
from tests.rllib.common import base_config, command, recommended
from tests.rllib.test_spaces import ACTIONS, CHOICE, OBSERVATIONS, VECTOR, image, strict

ROWS = 5
STEPS = 3
# The keys are out of order, which is what goes wrong in an export by hand.
# Each image adds seconds to an export, so the kinds that differ only in their size are left out.
_SIMILAR = ("channels first", "a thin image", "images beside vectors", "a mission")
ANY_OBSERVATION = spaces.Dict(
    [
        *(pair for pair in reversed(OBSERVATIONS.items()) if pair[0] not in _SIMILAR),
        ("more", spaces.Tuple([spaces.Text(2), spaces.Discrete(3, start=5)])),
    ]
)
ANY_ACTION = spaces.Dict([*ACTIONS.items(), ("choices", spaces.Tuple([spaces.Discrete(4, start=-2), VECTOR]))])
MASKED = spaces.Dict([("z", VECTOR), ("action_mask", spaces.MultiBinary(3))])
LSTM = {"model_config": {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}}


def choosy(source):
    return {"target": "local://tests.sims:Choosy", "init": {"source": source}}


def stacking_and_filtering():
    config = base_config("local://tests.sims:screen").rl_module(model_config={"conv_filters": [[4, 2, 1]]})
    config.env_runners(env_to_module_connector=lambda *_: [MeanStdFilter(), FrameStackingEnvToModule(num_frames=3)])
    config.training(learner_connector=lambda *_: FrameStackingLearner(num_frames=3))
    return autoconfigure(config.env_runners(num_env_runners=0, num_envs_per_env_runner=2), probe=False)


CONFIGS = {
    "PPO, every space": lambda: recommended(strict(ANY_OBSERVATION, ANY_ACTION)),
    "PPO, recurrent, masks in the info": lambda: recommended(choosy("info"), probe=True, **LSTM),
    "PPO, connectors": stacking_and_filtering,
    "APPO, an image": lambda: recommended(strict(image(3, 30, 47), ACTIONS["half-bounded"]), "APPO"),
    "IMPALA, a choice": lambda: recommended(
        strict(spaces.Discrete(5, start=1), spaces.Box(-np.inf, np.inf, (2,))), "IMPALA"
    ),
    "DQN, masks from a method": lambda: recommended(choosy("method"), "DQN"),
    "SAC, a Box": lambda: recommended(strict(spaces.Tuple([VECTOR, CHOICE]), ACTIONS["doubles"]), "SAC"),
    "SAC, masks in the observation": lambda: recommended(strict(MASKED, CHOICE), "SAC"),
    "two policies": lambda: recommended({"target": "local://tests.judged_sims:Unlike"}, probe=True),
}
# Runs each file on the steps that it is given. Importing anything else fails.
DEPLOYED = """
import pickle, sys
sys.modules.update(dict.fromkeys(["ray", "torch", "gymnasium", "bridge", "sim_protocol", "onnx"]))
import numpy as np, onnxruntime
answers = []
for file, steps in pickle.load(sys.stdin.buffer):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    rows = len(next(iter(steps[0].values())))
    ports = [port for port in session.get_inputs() if port.name.startswith("state_in")]
    state = {port.name: np.zeros((rows, *port.shape[1:]), np.float32) for port in ports}
    answers.append([])
    for inputs in steps:
        outputs = dict(zip(names, session.run(None, {**inputs, **state})))
        state = {name: outputs[name.replace("state_in", "state_out")] for name in state}
        answers[-1].append(outputs)
pickle.dump(answers, sys.stdout.buffer)
"""


def save(config, folder):
    """Trains a little, and then shakes the weights, so that actions depend on every input."""
    with compat.without_cluster():
        algorithm = config.build_algo()
        try:
            algorithm.train()
            torch.manual_seed(0)
            for module in compat.local_learner(algorithm).module.values():
                for weights in filter(lambda weights: weights.ndim > 1, module.parameters()):
                    weights.data += torch.randn_like(weights) / weights[0].numel() ** 0.5 / 2
            algorithm.save_to_path(folder)
        finally:
            algorithm.stop()
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a config's checkpoint and its files, and makes each only once."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("export")
            made[name] = save(CONFIGS[name](), folder / "run"), export_policy(folder / "run", folder / "policy.onnx")
        return made[name]

    return get


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def name_of(path, count):
    if count == 1:
        return "obs"
    return ".".join(map(str, path if isinstance(path[0], str) else ["obs", *path]))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_file_alone_gives_the_policys_actions(name, exported):
    checkpoint, files = exported(name)
    policy = load_policy(checkpoint)
    random = np.random.default_rng(1)
    cases = []
    expected = []
    for file in files:
        root = file.agents[:1]
        seen = leaf_at(policy.spaces.observation, root)
        actions = leaf_at(policy.spaces.action, root)
        arrays = [(path, leaf) for path, leaf in leaves(seen) if not isinstance(leaf, spaces.Text)]
        seen.seed(1)
        policy.reset()
        cases.append((str(file.path), []))
        for _ in range(STEPS):
            rows = [seen.sample() for _ in range(ROWS)]
            inputs = {
                name_of(path, len(arrays)): np.array([leaf_at(row, path) for row in rows], leaf.dtype)
                for path, leaf in arrays
            }
            masks = None
            if "masks in the info" in name or "method" in name or root == ["picker"]:
                masks = inputs["action_mask"] = (random.random((ROWS, actions.n)) < 0.5).astype(np.float32)
            cases[-1][1].append(inputs)
            if root:
                infos = [{root[0]: {} if masks is None else {"action_mask": masks[row]}} for row in range(ROWS)]
                chosen = np.array([own[root[0]] for own in policy([{root[0]: row} for row in rows], info=infos)])
            else:
                chosen = policy(rows, action_mask=masks)
            expected.append((actions, chosen))
    done = subprocess.run([sys.executable, "-I", "-c", DEPLOYED], input=pickle.dumps(cases), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    answers = [outputs for steps in pickle.loads(done.stdout) for outputs in steps]
    assert len(answers) == STEPS * len(files)
    for outputs, (actions, chosen) in zip(answers, expected):
        found = build(actions, lambda path, _, outputs=outputs: outputs[".".join(map(str, ["action", *path]))])
        for path, leaf in leaves(actions):
            np.testing.assert_allclose(leaf_at(found, path), leaf_at(chosen, path), rtol=1e-4, atol=1e-5)
            assert leaf_at(found, path).dtype == leaf.dtype
            assert all(leaf.contains(np.asarray(row)) for row in leaf_at(found, path))
    assert len({repr(chosen) for _, chosen in expected}) > 1


def test_the_metadata_has_the_spaces_and_no_secret_or_path(exported):
    _, [file] = exported("DQN, masks from a method")
    found = metadata(file.path)
    assert found["observation_space"] == {"obs": {"type": "Box", "shape": [2], "dtype": "float32", "low": 0, "high": 1}}
    assert found["action_space"] == {"action": {"type": "Discrete", "shape": [], "dtype": "int64", "n": 6, "start": 10}}
    assert found["remote_sim"]["init_keys"] == ["source"]
    assert not any(text in file.path.read_bytes() for text in (b"Choosy", b"site-packages", b'"method"'))
    onnx.checker.check_model(file.path, full_check=True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("PPO, recurrent, masks in the info", ["local://tests.sims:Choosy", "--init=source=info"]),
        ("two policies", ["local://tests.judged_sims:Unlike"]),
    ],
)
def test_play_and_evaluate_take_the_file(name, arguments, exported):
    checkpoint, files = exported(name)
    out = checkpoint.parent / "policy.onnx"
    assert [file.path.name for file in files] in (["policy.onnx"], ["policy-picker.onnx", "policy-pusher.onnx"])
    played = [command("play", policy, *arguments, "--episodes=2") for policy in (checkpoint, out)]
    assert (played[0].exit_code, played[0].stdout) == (0, played[1].stdout)
    results = checkpoint.parent / "results.csv"
    options = ["--episodes=4", "--env=max_instances=3", f"--out={results}"]
    compared = command("evaluate", checkpoint, files[-1].path, "--target", *arguments, *options)
    assert compared.exit_code == 0, compared.output
    returns = np.loadtxt(results, delimiter=",", skiprows=1, usecols=3).reshape(2, 4)
    np.testing.assert_allclose(*returns, rtol=1e-5)


def test_a_batch_remembers_each_rows_episode(exported):
    checkpoint, [file] = exported("PPO, connectors")
    steps = np.random.default_rng(0).normal(0, 0.1, (40, 3, 2, 2, 1)).astype(np.float32)
    alone = load_policy(checkpoint)
    expected = np.zeros((40, 3))
    for row in range(3):
        for t in range(40):
            if t == 0 or t % 3 == row:
                alone.reset()
            expected[t, row] = alone(steps[t, row])
    for policy in (load_policy(checkpoint), load_policy(file.path)):
        for t in range(40):
            policy.reset(np.arange(3) == t % 3)
            assert policy(steps[t]).tolist() == expected[t].tolist()
        with pytest.raises(InvalidValueError, match="remembers 3 episodes, but 2 observations came"):
            policy(steps[0, :2])


def test_a_vector_envs_batch_and_info_are_taken_and_a_nan_is_refused(exported):
    checkpoint, [file] = exported("PPO, recurrent, masks in the info")
    observations = np.full((6, 2), 0.5, np.float32)
    info = {"action_mask": np.eye(6, dtype=bool), "_action_mask": np.ones(6, bool)}
    for policy in (load_policy(checkpoint), load_policy(file.path)):
        assert policy(observations, info=info).tolist() == [10, 11, 12, 13, 14, 15]
        with pytest.raises(InvalidValueError, match=r"observation\[1\] is nan in row 4"):
            policy(np.where(np.arange(12).reshape(6, 2) == 9, np.nan, observations), info=info)
        policy.reset()
        with pytest.raises(InvalidValueError, match=r"observation\[0\] is nan$"):
            policy([np.nan, 0], info={"action_mask": np.ones(6)})


def test_a_file_that_acts_differently_is_not_kept(exported, tmp_path, monkeypatch):
    checkpoint, _ = exported("SAC, a Box")
    right = graph.for_simulator
    monkeypatch.setattr(graph, "for_simulator", lambda *args, **kwargs: right(*args, **kwargs) + 0.001)
    (tmp_path / "policy.onnx").write_text("the earlier one")
    with pytest.raises(RemoteSimError, match="where the checkpoint gives"):
        export_policy(checkpoint, tmp_path / "policy.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the earlier one"]
    with pytest.raises(ConfigError, match="cannot be opened as an ONNX model"):
        load_policy(tmp_path / "policy.onnx")


class Doubling(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.set_observations(at_indices=-1, new_data=2 * episode.get_observations(-1))
        return batch


def test_a_connector_that_cannot_be_included_is_refused(counter, tmp_path):
    config = base_config(counter).env_runners(num_env_runners=0, env_to_module_connector=lambda *_: Doubling())
    save(autoconfigure(config.env_runners(num_envs_per_env_runner=2), probe=False), tmp_path / "run")
    refused = command("export", tmp_path / "run", f"--out={tmp_path}/policy.onnx")
    assert (refused.exit_code, "the connector Doubling cannot be included" in refused.output) == (1, True)
    assert not (tmp_path / "policy.onnx").exists()
