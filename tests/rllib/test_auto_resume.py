"""`remote-sim train --auto-resume`, and the exit status of `train`."""

import json
import signal
import subprocess

import pytest

from bridge.rllib.runs.run_folder import find_checkpoint
from bridge.rllib.runs.run_record import RunRecord, comparable
from tests.rllib.common import command
from tests.support.helpers import CLI

SETTINGS = "train_batch_size_per_learner: 100\nnum_epochs: 1\nnum_envs_per_env_runner: 2\nnum_env_runners: 0\n"
JOB = [
    *("train", "local://tests.sims:Flaky", "--init={faults: [raise], one_in: 9}", "--no-probe"),
    *("--algo=ppo", "--config=settings.yaml", "--seed=3", "--out=run", "--auto-resume"),
]


@pytest.fixture(autouse=True)
def with_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.yaml").write_text(SETTINGS)


def test_a_job_is_evicted_and_killed_and_still_finishes_once(tmp_path):
    run = tmp_path / "run"
    with subprocess.Popen([*CLI, *JOB, "--stop-seconds=9000"], stdout=subprocess.PIPE, text=True) as trainer:
        assert any(line.startswith("iteration 3") for line in trainer.stdout)
        trainer.send_signal(signal.SIGTERM)
        trainer.communicate(timeout=60)
    saved = find_checkpoint(run)
    record = RunRecord.read(run)
    assert (trainer.returncode, record.finished, record.seconds > 0) == (143, None, True)
    assert int(saved.name.split("-")[1]) >= 2
    assert "one_in" in (run / "run.json").read_text() and "raise" not in (run / "run.json").read_text()

    for change, named in [
        ("--seed=4", "seed was 3, and is now 4"),
        ("--algo=dqn", "algo was 'PPO', and is now 'DQN'"),
        ("--init=one_in=8", "init.one_in has changed"),
    ]:
        refused = command(*JOB, change)
        assert (refused.exit_code, named in refused.output) == (2, True)
    (tmp_path / "settings.yaml").write_text(SETTINGS + "lr: 0.5")
    assert "config.lr was not set, and is now 0.5" in command(*JOB).output
    (tmp_path / "settings.yaml").write_text("# the same\r\n" + SETTINGS.replace("100", "1e2"))

    record.seconds = 9000.0
    record.write()
    resumed = command(*JOB, "--stop-seconds=9000", "--env=step_timeout_s=50")
    assert (resumed.exit_code, f"resuming the run in run from {saved.name}" in resumed.output) == (0, True)
    last = find_checkpoint(run)
    assert last != saved and list((run / "faults").glob("*.fault"))

    again = command(*JOB, "--stop-seconds=9000")
    assert (again.exit_code, "has finished" in again.output, find_checkpoint(run)) == (0, True, last)

    # What a kill before the first checkpoint leaves.
    for name in ("latest", "best"):
        (run / name).unlink(missing_ok=True)
    anew = command(*JOB, "--stop-iterations=1")
    assert (anew.exit_code, "from its start" in anew.output, "iteration 1 " in anew.output) == (0, True, True)


@pytest.mark.parametrize(
    "arguments",
    [["--auto-resume"], ["--env=colour=red"], ["--config=missing.yaml"], ["--config=wrong.yaml"], ["--out=other"]],
)
def test_wrong_options_and_settings_exit_with_2(arguments, tmp_path):
    (tmp_path / "wrong.yaml").write_text("learning_rate: 1\nenv_config: {}")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.json").write_text(json.dumps({"tool": "another"}))
    assert command("train", "local://CartPole-v1", *arguments).exit_code == 2
    assert not (tmp_path / "runs").exists()


def test_order_and_the_spelling_of_numbers_make_no_other_run():
    assert comparable({"a": [{"x": 1, "y": 2e3}], "b": 1}) == comparable({"b": 1.0, "a": [{"y": 2000, "x": 1}]})
    assert comparable({"a": "1"}) != comparable({"a": 1}) != comparable({"a": True})
