"""`remote-sim train` and `play`."""

import json
import os
import shutil
import signal
import subprocess

import imageio
import psutil
import pytest

from bridge import load_policy, restore
from bridge.rllib.runs.run_folder import find_checkpoint
from tests import ROOT
from tests.rllib.common import command
from tests.support.helpers import CLI, cli, eventually, is_gone


def test_cartpole_passes_400_and_plays(tmp_path):
    trained = cli(
        "train",
        "local://CartPole-v1?per_process=16",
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
    played = command("play", run, "local://CartPole-v1", "--episodes=1", "--max-steps=100", f"--video={tmp_path}/a.mp4")
    assert "mean return 100.0," in played.stdout
    assert imageio.v3.imread(tmp_path / "a.mp4").shape == (100, 400, 600, 3)


def test_ctrl_c_saves_and_leaves_nothing_and_the_run_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.json").write_text(
        json.dumps({"training": {"train_batch_size_per_learner": 2e2, "num_epochs": 1}, "num_env_runners": 1})
    )
    arguments = [*CLI, "train", "local://tests.sims:Counter", "--config=small.json", "--out=run", "--init=length=7"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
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

    assert "holds another run" in command(*arguments[3:]).stderr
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


@pytest.mark.parametrize("number", [1, 2])
def test_a_checkpoint_of_each_format_opens(number, tmp_path, ray_cluster):
    """Each archive was written when its format was new, and must never be regenerated."""
    shutil.unpack_archive(ROOT / f"tests/rllib/checkpoint-format-{number}.tar.xz", tmp_path)
    policy = load_policy(tmp_path)
    assert [int(policy(state)) for state in range(16)] == json.loads((tmp_path / "actions.json").read_text())
    algorithm = restore(tmp_path, probe=False)
    assert algorithm.train()["training_iteration"] == 2
    algorithm.stop()


def test_a_multi_agent_checkpoint_of_the_first_release_opens(tmp_path, ray_cluster):
    """The release wrote this archive, which must never be regenerated."""
    shutil.unpack_archive(ROOT / "tests/rllib/checkpoint-format-1-multi-agent.tar.xz", tmp_path)
    policy = load_policy(tmp_path)
    for observations, actions in json.loads((tmp_path / "actions.json").read_text()):
        assert {agent: int(action) for agent, action in policy(observations).items()} == actions
    algorithm = restore(tmp_path, probe=False)
    assert algorithm.train()["training_iteration"] == 2
    algorithm.stop()


@pytest.mark.parametrize("runners", [0, 1])
def test_a_long_iteration_shows_its_steps_and_ends_with_the_runs_seconds(runners, tmp_path):
    (tmp_path / "long.yaml").write_text(
        f"train_batch_size_per_learner: 1e7\nnum_env_runners: {runners}\nnum_cpus_per_env_runner: 99"
    )
    arguments = ("--config=long.yaml", "--env={max_instances: 1, reset_options: {fault: flood}}", "--init=step_s=0.01")
    done = cli("train", "local://tests.sims:Puppet", *arguments, "--stop-seconds=12", "--out=run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "steps so far" in done.stdout and "stopped inside iteration 1" in done.stdout
    assert "chatter" in (tmp_path / "run/simulators.log").read_text() and "chatter" not in done.stdout + done.stderr
    assert load_policy(tmp_path / "run")([0, 0, 0, 0], action_mask=[0, 1, 0]) == 1


def test_a_few_short_episodes_do_not_stop_a_run(tmp_path):
    done = cli("train", "local://tests.sims:Maze", "--stop-return=-40", "--stop-steps=20000", "--seed=0", cwd=tmp_path)
    [run] = (tmp_path / "runs").iterdir()
    assert int((run / "progress.csv").read_text().splitlines()[-1].split(",")[1]) >= 20_000, done.stdout
    # Nothing but the table of settings.
    assert [
        line for line in done.stderr.splitlines()[1:] if not line.startswith("  ") and "instances" not in line
    ] == []
