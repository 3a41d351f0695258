"""Faults as one runner meets them. Each test also checks the data."""

import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest

from benchmarks.proxy import Proxy
from bridge import InvalidValueError, NoServerError, SimulatorCrashError, SimulatorError, SimulatorStartError
from bridge.rllib.recording import columns
from bridge.rllib.recording.columns import ColumnRecorder
from bridge.rllib.recording.live import LiveRecorder
from bridge.rllib.sampling import metrics
from bridge.tools.fault_file import FaultFile, load_fault
from tests.rllib.common import assert_replays, base_config
from tests.rllib.test_data import RECORDERS, using
from tests.support.helpers import Interrupter, cli, eventually, free_port


@pytest.fixture
def config(tmp_path):
    return lambda target, **more: base_config(target, fault_dir=tmp_path / "faults", **more)


def collect(own, calls, size=100):
    return [chunk for _ in range(calls) for chunk in own.sample(num_timesteps=size)]


def health(own):
    return {name: stats.peek() for name, stats in own.get_metrics()["remote_sim"].items()}


@pytest.mark.parametrize(
    ("recorder", "each_carrier"),
    [(ColumnRecorder, "unix"), (LiveRecorder, "tcp"), (ColumnRecorder, "relay")],
    indirect=["each_carrier"],
)
@pytest.mark.usefixtures("each_carrier")
def test_every_kind_of_worker_fault_costs_only_the_rest_of_its_episode(recorder, config, runner, caplog):
    faults = ["raise", "segfault", "kill", "exit", "sleep", "spin", "nan", "flood"]
    made = config("local://tests.sims:Flaky", init={"faults": faults}, step_timeout_s=1).debugging(seed=0)
    own = runner(using(recorder, made), envs=6)
    chunks = collect(own, 25)
    finished = [parts for parts in assert_replays(chunks).values() if parts[-1].is_terminated]
    lost = [chunk for chunk in chunks if chunk.custom_data.get("lost")]
    assert lost and all(chunk.is_truncated and chunk.t < 3 for chunk in lost)
    logged = own.get_metrics()
    assert logged["remote_sim"]["episodes_lost"].peek() >= max(len(lost), 25)
    assert logged["num_episodes"].peek() == len(finished)
    assert logged["episode_len_min"].peek() >= 3
    assert len(caplog.records) < 12


def test_sampling_goes_on_after_ctrl_c_on_any_line_of_the_bookkeeping(config, runner, counter):
    own, interrupter = runner(config(counter, init={"length": 7}), envs=1), Interrupter(columns, metrics)
    chunks = collect(own, 1, 10)
    while interrupter.cuts_short(lambda: chunks.extend(collect(own, 1, 10))):
        chunks.extend(collect(own, 1, 10))
    assert len(interrupter.lines) > 80
    assert_replays(chunks, length=7)


def test_a_fault_can_be_replayed(config, runner, puppet_server, tmp_path, caplog):
    options = {"fault": "raise", "at": 4, "on": 2}
    own = runner(config(puppet_server.address, reset_options=options, init={"length": 8}))
    eventually(lambda: collect(own, 1) and (tmp_path / "faults").exists())
    file = sorted((tmp_path / "faults").iterdir())[0]
    assert "remote-sim replay " in caplog.text and file.stat().st_mode & 0o077 == 0
    again = cli("replay", file, puppet_server.address)
    assert again.returncode == 1
    assert "at step 4, with the action np.int32(2)" in again.stderr and "the solver diverged" in again.stderr
    assert "4 steps ran without a fault" in cli("replay", file, "local://tests.sims:Counter").stdout


def test_the_trainer_saves_the_faults_of_a_remote_runner(config, build, ray_cluster, monkeypatch, tmp_path):
    savers, save = [], FaultFile.save
    monkeypatch.setattr(FaultFile, "save", lambda file, folder: savers.append(os.getpid()) or save(file, folder))
    result = build(config("local://tests.sims:Flaky").env_runners(num_env_runners=1).debugging(seed=0)).train()
    files = list((tmp_path / "faults").iterdir())
    assert 0 < result["env_runners"]["remote_sim"]["faults"] == len(files) == len(savers)
    assert "diverged" in load_fault(str(files[0]))["error"]


@RECORDERS
@pytest.mark.usefixtures("each_carrier")
def test_a_crash_can_end_the_episode_with_a_penalty(recorder, config, runner, puppet_server):
    options = {"fault": "segfault", "at": 2, "on": 2}
    made = config(puppet_server.address, reset_options=options, crash_penalty=-50, init={"length": 5})
    own = runner(using(recorder, made))
    episodes = own.sample(num_episodes=40, random_actions=True)
    crashed = [episode for episode in episodes if episode.get_actions(1) == 2]
    assert crashed and all((len(e), e.get_rewards(-1), e.is_terminated) == (2, -50, True) for e in crashed)
    assert_replays([episode for episode in episodes if episode not in crashed], length=5)
    assert own.get_metrics()["episode_return_min"].peek() <= -49


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("raise", SimulatorError, "(?s)in a row.*in misbehave.*diverged.*`crash_penalty`"),
        ("segfault", SimulatorCrashError, "(?s)in a row.*SIGSEGV"),
        ("nan", InvalidValueError, r"(?s)127\.0\.0\.1:\d+.*observation\[2\] is nan"),
    ],
)
@pytest.mark.parametrize("packing", [1, 4])
def test_a_simulator_that_keeps_failing_stops_the_run(fault, error, message, packing, config, runner):
    own = runner(config(f"local://tests.sims:Puppet?per_process={packing}", reset_options={"fault": fault, "at": 3}))
    with pytest.raises(error, match=message):
        collect(own, 100)


def test_a_simulator_that_never_resets_stops_the_run_soon(config, runner, puppet_server):
    with pytest.raises(SimulatorError, match="diverged"):
        runner(config(puppet_server.address, reset_options={"in_reset": "raise"})).sample()


def test_one_that_cannot_be_reset_twice_is_replaced(config, runner, puppet_server):
    assert_replays(
        collect(runner(config(puppet_server.address, init={"on_reset": "once", "length": 20})), 3), length=20
    )


def test_a_withdrawn_licence_is_retried_with_back_off(config, runner, tmp_path):
    own = runner(config("local://tests.sims:Licensed", init={"folder": str(tmp_path)}, server_wait_s=6), envs=1)
    chunks = collect(own, 1)
    (tmp_path / "refuse").touch()
    threading.Timer(3, (tmp_path / "refuse").unlink).start()
    assert_replays(chunks + collect(own, 2))
    gaps = np.diff(np.loadtxt(tmp_path / "refusals"))
    assert 1 <= len(gaps) <= 4 and gaps[-1] > 0.45
    (tmp_path / "refuse").touch()
    with pytest.raises(SimulatorStartError, match=r"(?s)no simulator has run for 6 s.*no licence is available"):
        collect(own, 2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, "network"])
def test_a_lost_server_truncates_even_with_a_penalty(how, config, runner, serve, cleanup):
    servers = [serve("tests.sims:Counter", "--init={length: 1000000, step_s: 0.005}", "--insecure") for _ in range(2)]
    proxy = cleanup.enter_context(Proxy(servers[0].address, round_trip_s=0.05))
    own = runner(config([proxy.address, servers[1].address], crash_penalty=-50, heartbeat_timeout_s=1.5))
    chunks = collect(own, 3)
    if how == "network":
        proxy.is_dropping = True
    else:
        servers[0].process.send_signal(how)
    while servers[1].status().load.used < 4:
        chunks += collect(own, 1)
    assert len(assert_replays(chunks + collect(own, 3), length=10**6)) == 6
    assert (health(own)["episodes_lost"], any(chunk.is_terminated for chunk in chunks)) == (2, False)


def test_with_every_server_gone_training_waits_and_then_says_why(config, runner, serve):
    port = free_port()
    first = serve("tests.sims:Counter", port=port)
    own = runner(config(first.address, server_wait_s=5))
    chunks, returned = collect(own, 1), []
    first.process.kill()
    threading.Timer(1, lambda: returned.append(serve("tests.sims:Counter", port=port))).start()
    assert_replays(chunks + collect(own, 2))
    returned[0].process.kill()
    began = time.monotonic()
    with pytest.raises(NoServerError, match=rf"(?s)no simulator has run for 5 s.*127.0.0.1:{port}"):
        collect(own, 2)
    assert time.monotonic() - began >= 5


@pytest.mark.usefixtures("each_carrier")
def test_a_draining_server_loses_no_episode(config, runner, serve):
    old, new = (serve("tests.sims:Counter", "--init=step_s=0.002") for _ in range(2))
    own = runner(config([old.address, new.address]))
    chunks = collect(own, 1)
    old.process.terminate()
    while old.process.poll() is None:
        chunks += collect(own, 1)
    assert_replays(chunks)
    assert (health(own)["episodes_lost"], type(own._sampler.loop.recorder)) == (0, ColumnRecorder)


def test_trainers_share_servers_evenly_and_make_room_for_evaluation(config, runner, serve):
    servers = [serve("tests.sims:Counter", "--capacity=3", "--init=step_s=0.002") for _ in range(2)]
    addresses = [server.address for server in servers]
    first = runner(config(addresses), envs=6)
    collect(first, 2)
    assert first._pool.held == 6
    second = runner(config(addresses), envs=6)
    deadline = time.monotonic() + 30
    while first._pool.held > 3 and time.monotonic() < deadline:
        collect(first, 1)
    collect(second, 3)
    assert [own._pool.held for own in (first, second)] == [3, 3]

    evaluating = config(addresses)
    evaluating.in_evaluation = True
    assert len(runner(evaluating, envs=1).sample(num_episodes=2)) == 2  # Neither trainer is running.


@pytest.mark.parametrize("room", [2, 8])
def test_one_broken_server_does_not_stop_the_run(room, config, runner, serve):
    good = serve("tests.sims:Flaky", "--init={length: 60, step_s: 0.01, one_in: 1000000000}", f"--capacity={room}")
    broken = serve("tests.sims:Flaky", "--init={length: 60, one_in: 1}", "--capacity=8")
    assert_replays(collect(runner(config([good.address, broken.address])), 5), length=60)
    assert good.status().load.used == min(room, 4)


@pytest.mark.usefixtures("each_carrier")
@pytest.mark.parametrize("fault", ["segfault", "sleep"])
def test_in_a_packed_process_only_the_culprit_is_penalised(fault, config, runner):
    options = {"fault": fault, "at": 3, "on": 2}
    target = "local://tests.sims:Puppet?per_process=4"
    made = config(target, init={"length": 5}, reset_options=options, step_timeout_s=0.3, crash_penalty=-50)
    own, chunks = runner(made.debugging(seed=0)), []
    eventually(lambda: chunks.extend(collect(own, 1, 20)) or any(chunk.custom_data.get("lost") for chunk in chunks))
    chunks += collect(own, 1, 8)
    penalised = [chunk for chunk in chunks if chunk.get_rewards(-1) == -50]
    assert penalised and all((chunk.t, chunk.get_actions(-1)) == (3, 2) for chunk in penalised)


def test_a_penalty_does_not_hide_a_simulator_that_always_fails(config, runner, puppet_server):
    with pytest.raises(SimulatorError, match="in a row"):
        collect(runner(config(puppet_server.address, reset_options={"fault": "raise"}, crash_penalty=-1), envs=2), 9)


def test_a_number_too_large_for_the_learner_is_a_fault(config, runner, puppet_server):
    result = pickle.dumps((np.array([0, 1e60, 0, 0]), 0.0, False, False, {}))
    with pytest.raises(InvalidValueError, match=r"observation\[1\] is 1e\+60"):
        collect(runner(config(puppet_server.address, reset_options={"result": result})), 1)


def test_refusals_do_not_stop_a_run_whose_one_licence_is_still_loading(config, runner, tmp_path):
    own = runner(config("local://tests.sims:OneSeat", init={"seat": str(tmp_path / "seat")}), envs=4)
    assert_replays(collect(own, 1))


def test_an_idle_instance_takes_over_an_episode_that_lost_its_server(config, runner, serve):
    quick = serve("tests.sims:Counter", "--capacity=1")
    stuck = serve("tests.sims:Counter", "--capacity=1", "--init=step_s=600")
    own = runner(config([quick.address, stuck.address], server_wait_s=5), envs=2)
    threading.Timer(1.5, stuck.process.kill).start()
    assert len(assert_replays(own.sample(num_episodes=2))) == 2


@pytest.mark.usefixtures("each_carrier")
def test_workers_that_all_crash_once_do_not_stop_the_run(config, runner, serve):
    server = serve("tests.sims:Counter", "--init={length: 1000000, step_s: 0.2}")
    own = runner(config(server.address), envs=16)
    chunks = collect(own, 2, 32)
    for pid in {chunk.get_infos(0)["pid"] for chunk in chunks}:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.status().faults >= 12)  # So their slots are empty again before the faults are read.
    assert_replays(chunks + collect(own, 2, 32), length=10**6)
    assert health(own)["episodes_lost"] >= 12


def test_a_server_whose_workers_crash_is_avoided(config, runner, serve):
    good, crashing = (
        serve("tests.sims:Flaky", f"--init={{length: 9, one_in: {one_in}, faults: [segfault]}}")
        for one_in in (10**9, 1)
    )
    own = runner(config([good.address, crashing.address]))
    eventually(lambda: collect(own, 1) and good.status().load.used == 4)
    assert health(own)["episodes_lost"] <= 4
