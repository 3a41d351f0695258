"""`remote-sim train` and `play`."""

import json
import os
import signal
import subprocess
from types import SimpleNamespace

import imageio
import psutil
import pytest

from bridge import ConfigError, load_policy
from bridge.rllib.checkpoints import find_checkpoint
from bridge.rllib.runs.ray_session import save_checkpoint
from sim_cli.train import _config
from tests import ROOT
from tests.helpers import CLI, cli, eventually, is_gone


def test_cartpole_passes_400_and_plays(tmp_path):
    trained = cli(
        "train",
        "local://CartPole-v1?per_process=16",
        f"--config={ROOT}/examples/cartpole.yaml",
        "--stop-return=400",
        cwd=tmp_path,
        timeout=500,
    )
    assert trained.returncode == 0, trained.stderr
    [run] = (tmp_path / "runs").iterdir()
    assert float((run / "progress.csv").read_text().splitlines()[-1].split(",")[2]) >= 400
    assert all(word in trained.stdout for word in ("return", "steps/s", "busy", "The limit is"))
    assert imageio.v3.imread(run / "learning_curve.png").shape[:2] == (400, 700)
    assert b"episode_return_mean" in next((run / "tensorboard").iterdir()).read_bytes()
    played = cli("play", run, "local://CartPole-v1", "--episodes=1", "--max-steps=100", f"--video={tmp_path}/a.mp4")
    assert "mean return 100.00" in played.stdout
    assert imageio.v3.imread(tmp_path / "a.mp4").shape == (100, 400, 600, 3)


def test_ctrl_c_saves_and_leaves_nothing_and_the_run_resumes(tmp_path):
    (tmp_path / "small.json").write_text(
        json.dumps({"training": {"train_batch_size_per_learner": 2e2, "num_epochs": 1}})
    )
    command = [*CLI, "train", "local://tests.sims:Counter", "--config=small.json", "--out=run", "--init=length=7"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as trainer:
        assert any(line.startswith("iteration 2") for line in trainer.stdout)
        family = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]
        pids = {process.pid for process in family}
        listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"}
        os.killpg(trainer.pid, signal.SIGINT)
        out, err = trainer.communicate(timeout=60)
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert (trainer.returncode, "checkpoint: " in out, "Traceback" in err) == (130, True, False), err
    assert eventually(lambda: all(is_gone(process.pid) for process in family))

    assert "holds another run" in cli(*command[3:], cwd=tmp_path).stderr
    done = int(find_checkpoint(tmp_path / "run").name.split("-")[1])
    resumed = cli(
        "train",
        "local://tests.sims:Counter?per_process=2",
        "--resume=run",
        f"--stop-iterations={done + 1}",
        "--init=jitter=true",
        cwd=tmp_path,
    )
    assert resumed.stdout.startswith(f"iteration {done + 1} "), resumed.stderr
    assert load_policy(tmp_path / "run").env_config["init"] == {"length": 7, "jitter": True}
    again = cli("train", "local://tests.sims:Counter", "--resume=run", "--stop-steps=200", cwd=tmp_path)
    assert again.stdout.startswith(f"nothing to do: the run is already at iteration {done + 1}"), again.stderr

    flaky = ("local://tests.sims:Flaky", "--init={faults: [raise, segfault], one_in: 2}")
    played = cli("play", "run", *flaky, "--episodes=8", cwd=tmp_path)
    lost, finished = played.stderr.count(", is lost: "), played.stdout.count(" in 7 steps")
    assert (played.returncode, 0 < lost < 8, lost + finished) == (1, True, 8), played.stderr
    assert "mean return" in played.stdout and "Deprecat" not in played.stderr


def test_a_start_failure_shows_its_traceback_once(tmp_path):
    done = cli("train", "local://tests.sims:Puppet", "--init=on_start=raise", "--algo=dqn", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("ZeroDivisionError: the solver diverged")) == (1, 1)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_save_keeps_the_last_checkpoint(tmp_path):
    def saving(iteration, error=None):
        def save_to_path(path):
            os.mkdir(path)
            open(os.path.join(path, "class_and_ctor_args.pkl"), "w").close()
            if error:
                raise error

        return SimpleNamespace(iteration=iteration, save_to_path=save_to_path)

    good = save_checkpoint(saving(1), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(saving(2, KeyboardInterrupt), tmp_path)
    assert find_checkpoint(tmp_path) == good
    newest = save_checkpoint(saving(3), tmp_path)
    assert set(tmp_path.glob("checkpoint-*")) == {good, newest}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama: 0.9", "unknown key 'gama' in .*; did you mean 'gamma'"),
        ("training: {num_epoch: 3}", "did you mean 'num_epochs'"),
        ("model_config: {fcnet_hidden: [4]}", "did you mean 'fcnet_hiddens'"),
        ("model: {fcnet_hiddens: [4]}", "no effect"),
        ("lr: 0,001", "must be a number, not '0,001'"),
        ("lr: 1\nlr: 2", "'lr' is given twice"),
        ("lr: [", "is unreadable"),
        ("gamma:", "`gamma` in .* has no value"),
        ("", "holds no settings"),
        ("learning_rate: 1", r"in \S*\. RLlib calls it `lr`"),
        ("algo: SAC", "with --algo"),
        ("zzz: 1", r"yaml\. The keys are the arguments"),
        ("- lr", "must hold `name: value` pairs"),
    ],
)
def test_a_mistake_in_the_settings_file_is_named(text, message, tmp_path):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        _config({}, None, str(tmp_path / "settings.yaml"), None)


@pytest.mark.parametrize(
    "data",
    [
        b"lr: 3e-4\r\nnum_epochs: 1e1\r\n",
        "\ufefftraining:\n  lr: .0003\n  num_epochs: 10".encode(),
        "lr: 3.0E-4\nnum_epochs: 10".encode("utf-16"),
        b'{\n\t"lr": 3e-4,\n\t"num_epochs": 10\n}',
    ],
)
def test_settings_files_as_people_save_them(data, tmp_path):
    file = tmp_path / ("settings.json" if data.startswith(b"{") else "settings.yaml")
    file.write_bytes(data)
    config = _config({}, None, str(file), None)
    assert (config.lr, repr(config.num_epochs)) == (3e-4, "10")


def test_a_checkpoint_of_format_1_opens(tmp_path, ray_cluster):
    """The archive was written by the first release, and must never be regenerated."""
    import shutil

    from bridge import restore

    shutil.unpack_archive(ROOT / "tests/rllib/checkpoint-format-1.tar.xz", tmp_path)
    policy = load_policy(tmp_path)
    assert [int(policy(state)) for state in range(16)] == json.loads((tmp_path / "actions.json").read_text())
    algorithm = restore(tmp_path, probe=False)
    assert algorithm.train()["training_iteration"] == 2
    algorithm.stop()
