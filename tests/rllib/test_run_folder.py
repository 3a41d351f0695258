"""A run's folder loses nothing."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bridge import ConfigError, DivergenceError, load_policy
from bridge.rllib.runs.run_folder import RunFolder, find_checkpoint
from bridge.rllib.runs.saving import Saver
from sim_cli.records import Records
from tests.rllib.common import command, recommended
from tests.support.helpers import CLI, cli, eventually, require


def write(path):
    Path(path, "class_and_ctor_args.pkl").touch()


def test_an_interrupted_save_keeps_the_last_checkpoint(tmp_path, closing):
    def interrupted(path):
        write(path)
        raise KeyboardInterrupt

    folder = closing(RunFolder(tmp_path, is_resumed=False))
    good = folder.save(write, 1)
    with pytest.raises(KeyboardInterrupt):
        folder.save(interrupted, 2)
    assert find_checkpoint(tmp_path) == good
    newest = folder.save(write, 3)
    assert set(tmp_path.glob("checkpoint-*")) == {good, newest}


def test_a_run_deletes_only_what_it_wrote_and_keeps_its_best(tmp_path):
    with contextlib.closing(RunFolder(tmp_path, is_resumed=False)) as first:
        earlier = [first.save(write, iteration, score) for iteration, score in ((1, 5.0), (2, 1.0))]
    copy = shutil.copytree(earlier[1], tmp_path / "checkpoint-000002-best")
    with contextlib.closing(RunFolder(tmp_path, is_resumed=True)) as second:
        second.save(write, 2, 4.0)
        assert find_checkpoint(tmp_path / "best") == earlier[0]
        later = [second.save(write, iteration, score) for iteration, score in enumerate((9.0, 2.0, None, 0.0, 1.0), 3)]
    assert set(tmp_path.glob("checkpoint-*")) == {*earlier, copy, later[0], *later[-2:]}
    assert (find_checkpoint(tmp_path / "best"), find_checkpoint(tmp_path)) == (later[0], later[-1])


def test_a_second_trainer_is_refused(tmp_path, closing):
    closing(RunFolder(tmp_path, is_resumed=False))
    refused = cli("train", "local://CartPole-v1", f"--out={tmp_path}")
    assert (refused.returncode, "another trainer is writing to" in refused.stderr) == (1, True)


@pytest.mark.parametrize("name", ["progress.csv", "learning_curve.png", "best"])
def test_another_tools_files_are_refused_and_stay(name, tmp_path):
    (tmp_path / name).write_text("time/fps,rollout/ep_rew_mean\n1,2\n")
    with pytest.raises(ConfigError, match=f"{name} was not written by this run"):
        RunFolder(tmp_path, is_resumed=False)
    assert (tmp_path / name).read_text().endswith("1,2\n")


def test_a_url_is_no_folder(tmp_path):
    refused = cli("train", "local://CartPole-v1", "--out=s3://bucket/run", cwd=tmp_path)
    assert "must be a folder on this machine" in refused.stderr and not list(tmp_path.iterdir())


def test_the_curve_leaves_out_what_a_resume_went_back_over(tmp_path):
    rows = ["iteration,steps,return,steps_per_second,utilisation", "1,10,1,0,0", "2,20,2,0,0", "3,30,3,0,0", "4,4"]
    (tmp_path / "progress.csv").write_text("\n".join([*rows, "2,25,7,0,0"]))
    assert [(row["steps"], row["return"]) for row in Records(tmp_path).rows()] == [(10, 1), (25, 7)]


@pytest.mark.parametrize("weight", [float("nan"), 1e20])
def test_weights_that_have_diverged_are_never_saved(weight, counter, build_here, closing, tmp_path):
    algorithm = build_here(recommended({"target": counter, "init": {"length": 5}}))
    saver = Saver(algorithm, closing(RunFolder(tmp_path, is_resumed=False)), period_s=0)
    algorithm.train()
    saver.after_iteration(1.0)
    good = find_checkpoint(tmp_path)
    assert good.stat().st_mode & 0o077 == 0  # It holds `init`.
    algorithm.train()
    next(algorithm.learner_group._learner.module["default_policy"].parameters()).data[0, 0] = weight
    for save in (lambda: saver.after_iteration(2.0), lambda: saver.finish(is_inside_iteration=False)):
        with pytest.raises(DivergenceError, match="diverged by iteration 2"):
            save()
    assert list(tmp_path.glob("checkpoint-*")) == [good]


def test_a_full_disk_stops_neither_training_nor_the_last_save(tmp_path, cleanup):
    disk = tmp_path / "disk"
    disk.mkdir()
    is_mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]).returncode == 0
    require(is_mounted, "the right to mount a small disk")
    cleanup.callback(subprocess.run, ["umount", "-l", disk])
    arguments = [*CLI, "train", "local://CartPole-v1", "--env=max_instances=2", f"--out={disk}/run", "--save-every=0"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as trainer:
        cleanup.callback(trainer.kill)
        eventually(lambda: (disk / "run/latest").exists(), 120)
        for _ in range(4):  # The trainer may free some room by deleting its older checkpoints.
            with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
            assert any(line.startswith("iteration") for line in trainer.stdout)
        trainer.send_signal(signal.SIGTERM)
        out, err = trainer.communicate(timeout=120)
    assert "training goes on" in err and "Traceback" not in err
    [saved] = [line.split(" ", 1)[1] for line in out.splitlines() if line.startswith("checkpoint: ")]
    assert all(load_policy(folder)([0, 0, 0, 0]) in (0, 1) for folder in (saved, disk / "run"))


def test_a_policy_loads_without_the_training_code(counter, tmp_path):
    (tmp_path / "my_logging.py").write_text(
        "from ray.rllib.callbacks.callbacks import RLlibCallback\nclass Logger(RLlibCallback): pass\nLEVEL = 1"
    )
    script = f"""
import bridge, my_logging
from bridge.rllib.compat import without_cluster
config = bridge.recommended_config("{counter}", probe=False)
config.callbacks(my_logging.Logger, on_train_result=lambda **_: print(my_logging.LEVEL))
with without_cluster():
    config.build_algo().save_to_path("{tmp_path}/checkpoint")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert load_policy(tmp_path / "checkpoint")([0, 0, 0, 0]) in (0, 1, 2)
    resumed = command("train", counter, f"--resume={tmp_path}/checkpoint", f"--out={tmp_path}/run")
    assert "this run needs my_logging" in resumed.stderr and "Traceback" not in resumed.stderr
