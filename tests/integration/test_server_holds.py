"""A server lets in only its user, and goes on through what clients, simulators and its machine do to it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from bridge import (
    ConfigError,
    InvalidValueError,
    RemoteSimEnv,
    RemoteSimError,
    RemoteSimVectorEnv,
    SimulatorCrashError,
    SimulatorError,
)
from sim_server.options import Hosting
from sim_server.processes.launcher import Launcher
from sim_server.processes.monitor import WorkerMonitor
from sim_server.processes.worker_process import WorkerProcess
from tests.integration.test_faults import assert_recovers
from tests.integration.test_server import health
from tests.support.helpers import CLI, cli, eventually, free_port, require
from tests.support.programs import write_program


def test_a_default_server_lets_in_only_clients_that_can_read_its_token(serve, closing, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    server = serve("tests.sims:Puppet")
    [file] = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert str(file) in server.log() and file.read_text() not in server.log()
    monkeypatch.setenv("REMOTE_SIM_TOKEN", "meant-for-a-cluster")
    for host in ("127.0.0.1", "localhost"):
        assert_recovers(closing(RemoteSimEnv(f"{host}:{server.port}")))
    monkeypatch.delenv("REMOTE_SIM_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path / "another-user"))
    with pytest.raises(ConfigError, match="it needs a token"):
        RemoteSimEnv(server.address, init={"on_start": "raise"})
    assert_recovers(closing(RemoteSimEnv(server.address, token_file=file)))
    server.process.send_signal(signal.SIGINT)
    assert (server.process.wait(30), file.exists()) == (0, False)


def test_a_token_in_the_clear_is_said_once(serve):
    logs = [serve("CartPole-v1", f"--host={host}", env={"REMOTE_SIM_TOKEN": "t"}).log() for host in ("0.0.0.0", "::1")]
    assert [log.count("in the clear") for log in logs] == [1, 0]


def test_no_private_attribute_can_be_reached(closing):
    env = closing(RemoteSimEnv("local://CartPole-v1"))
    attempts = [
        ("get_wrapper_attr", ("_np_random",), {}),
        ("get_wrapper_attr", (), {"name": "__dict__"}),
        ("set_wrapper_attr", ("_max_episode_steps", 1), {}),
        ("set_wrapper_attr", ("step", 1), {}),
        ("has_wrapper_attr", ("_elapsed_steps",), {}),
    ]
    for name, positional, named in attempts:
        with pytest.raises(InvalidValueError, match="not a public attribute"):
            env.call(name, *positional, **named)
    assert env.call("get_wrapper_attr", "gravity") == 9.8


@pytest.mark.parametrize("grpc_only", [False, True])
def test_a_large_init_and_option_reach_many_instances(grpc_only, serve, closing, tmp_path):
    body = """
        class Sim(Base):
            def __init__(self, mesh=b""):
                self.size = len(mesh)
            def reset(self, *, seed=None, options=None):
                return np.array([self.size + len(options["mesh"])], float), {}
    """
    server = serve(write_program(tmp_path, body), "--per-process=32", cwd=tmp_path)
    mesh = {"mesh": bytes(10**7)}
    env = closing(RemoteSimVectorEnv(server.address, num_envs=32, init=mesh, grpc_only=grpc_only))
    assert env.reset(options=mesh)[0].tolist() == [[2e7]] * 32


INFOS = """
    import os, psutil
    class Sim(Base):
        history = []
        def step(self, action):
            self.history += [0.5] * 10
            web = [{} for _ in range(30)]
            for node in web:
                node.update(enumerate(web), own=1)
            huge = action == 2 and [{1: [None] * 600_000}, {"a": np.zeros(250 << 20, np.uint8)}, {"k" * 17_000_000: 1}]
            info = huge[int(self.which)] if action == 2 else {"web": web[0]} if action else {"history": self.history}
            return np.zeros(1), 0.0, False, False, info
        def memory(self):
            return psutil.Process().memory_info().rss
"""


def test_infos_cost_what_their_size_does_and_an_oversized_one_fails_its_step(serve, closing, tmp_path):
    server = serve(write_program(tmp_path, INFOS), cwd=tmp_path)
    env, bystander = closing(RemoteSimEnv(server.address)), closing(RemoteSimEnv(server.address))
    env.reset()
    bystander.reset()
    before = env.call("memory"), psutil.Process().memory_info().rss
    assert [len(env.step(0)[4]["history"]) for _ in range(400)][-1] == 4000
    assert max(env.call("memory") - before[0], psutil.Process().memory_info().rss - before[1]) < 30e6
    assert env.step(1)[4]["web"]["own"] == 1
    for which in range(3):
        env.call("set_wrapper_attr", "which", which)
        with pytest.raises(InvalidValueError, match="cannot be sent"):
            env.step(2)
    assert (env.step(0)[1], bystander.step(0)[1]) == (0, 0)


def test_a_client_cannot_take_the_servers_last_descriptors(serve, closing):
    server = serve(command=["prlimit", "--nofile=200:200", *CLI, "serve", "tests.sims:Puppet", "--port=0"])
    running = closing(RemoteSimEnv(server.address, grpc_only=True))
    running.reset()
    with contextlib.closing(RemoteSimVectorEnv(server.address, num_envs=60, grpc_only=True)) as greedy:
        with pytest.raises(RemoteSimError, match="limit of open files"):
            greedy.reset()
        strangers = [closing(socket.create_connection(("127.0.0.1", server.port))) for _ in range(300)]
        assert running.step(0)[0][1] == 1 / 30
        assert_recovers(running)
        for stranger in strangers:
            stranger.close()
    assert eventually(lambda: server.status().load.used == 1)
    assert_recovers(closing(RemoteSimEnv(server.address)))


def test_the_fork_servers_death_and_a_cleaned_temp_folder_harm_nobody(serve, closing, tmp_path):
    temp = tmp_path / ("t" * 85)
    temp.mkdir()
    server = serve("tests.sims:Puppet", env={"TMPDIR": str(temp)})
    running = closing(RemoteSimEnv(server.address))
    running.reset(options={"fault": "segfault", "at": 2})
    [fork_server] = psutil.Process(server.process.pid).children()
    fork_server.kill()
    shutil.rmtree(temp)
    assert_recovers(closing(RemoteSimEnv(server.address)))
    assert running.step(0)[0][1] == 1 / 30
    with pytest.raises(SimulatorCrashError, match="SIGSEGV"):
        running.step(0)


def test_liveness_fails_once_no_process_can_be_started(serve, closing):
    script = """
import os, sys
from sim_server.processes import launcher
ask, asked = launcher._ForkServer.ask, []
def ask_once(self, descriptors):
    asked.append(1)
    if len(asked) > 1:
        raise OSError("no more processes")
    ask(self, descriptors)
launcher._ForkServer.ask = ask_once
from sim_cli import main; main()
"""
    server = serve(command=[sys.executable, "-c", script, "serve", "CartPole-v1", "--port=0"])
    with pytest.raises(RemoteSimError, match="no more proc"):
        closing(RemoteSimVectorEnv(server.address, num_envs=3)).reset()
    assert eventually(lambda: not health(server.address, "liveness"))


def test_a_failed_worker_start_leaks_no_descriptor(monkeypatch, closing):
    launcher = closing(Launcher(Hosting("CartPole-v1")))
    before = psutil.Process().num_fds()
    monkeypatch.setattr(threading.Thread, "start", lambda _: (_ for _ in ()).throw(RuntimeError("no thread")))
    for _ in range(20):
        with pytest.raises(RuntimeError, match="no thread"):
            WorkerProcess(launcher, 1, print)
    assert psutil.Process().num_fds() <= before + 1


def test_a_storm_of_signals_cannot_deadlock_the_server(serve):
    server = serve("CartPole-v1")
    while server.process.poll() is None:
        server.process.terminate()
        time.sleep(0.0005)
    assert "stopping" in server.log()


def test_workers_are_the_first_to_go_when_memory_runs_out(puppet_server, closing):
    pid = closing(RemoteSimEnv(puppet_server.address)).reset()[1]["pid"]
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"


def test_the_largest_worker_is_stopped_before_its_cgroup_is_full(tmp_path):
    class Family:
        def __init__(self, size):
            self.size, self.why_killed = size, ""

        def memory_bytes(self):
            return self.size

        def kill(self, why):
            self.why_killed = why

        def sample(self, now):
            pass

    cgroup = tmp_path / "sys/fs/cgroup"
    cgroup.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    for name, text in {"max": "1000000000", "oom.group": "1", "stat": "anon 500000000\nfile 499000000"}.items():
        (cgroup / f"memory.{name}").write_text(text)
    monitor, small, large = WorkerMonitor(tmp_path), Family(10**8), Family(8 * 10**8)
    with monitor.watching(small), monitor.watching(large):
        monitor._guard_memory()
        assert not large.why_killed  # Cached files are no danger.
        (cgroup / "memory.stat").write_text("anon 950000000\nfile 1000")
        assert "stopped at 800 MB" in eventually(lambda: large.why_killed)
        monitor._guard_memory()
        assert not small.why_killed


def test_a_suspended_owner_loses_no_episode():
    script = """
import bridge, os, signal
env = bridge.RemoteSimVectorEnv("local://tests.sims:Counter", num_envs=2, init={"length": 9}, step_timeout_s=5)
env.reset()
env.send([0, 0])
print(flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
print(env.recv(2)[1][:, 1] * 30, env.step([0, 0])[0][:, 1] * 30)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as owner:
        owner.stdout.readline()
        time.sleep(23)  # Past the 20 s after which other servers drop a silent client.
        owner.send_signal(signal.SIGCONT)
        assert owner.stdout.read() == "[1. 1.] [2. 2.]\n"


def test_talkative_instances_need_no_room_in_the_temp_folder(serve, closing, tmp_path):
    require(os.geteuid() == 0, "root, to mount a small folder")
    mount = f'mount -t tmpfs -o size=64k none {tmp_path} && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, "sh", *CLI, "serve", "tests.sims:Puppet", "--port=0"]
    env = closing(RemoteSimVectorEnv(serve(command=command, env={"TMPDIR": str(tmp_path)}).address, num_envs=8))
    env.reset(options={"fault": "flood"})
    assert env.step([0] * 8)[0][:, 1].tolist() == [1 / 30] * 8


def test_an_edited_simulator_is_warned_of(serve, closing, tmp_path, caplog):
    server = serve(write_program(tmp_path, "class Sim(Base):\n    gain = 1"), cwd=tmp_path)
    (tmp_path / "program.py").touch()
    assert closing(RemoteSimEnv(server.address)).call("gain") == 1
    assert "has changed" not in server.log()
    write_program(tmp_path, "class Sim(Base):\n    gain = 22")
    assert closing(RemoteSimEnv(server.address)).call("gain") == 22
    assert all("program.py has changed" in log for log in (server.log(), caplog.text))


def test_instance_numbers_are_unique_whatever_the_temp_folder(serve, closing, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    addresses = [serve("tests.sims:Puppet", "--capacity=2", env={"TMPDIR": str(folder)}).address for folder in folders]
    seen = closing(RemoteSimVectorEnv(target=addresses, num_envs=4)).call("surroundings")
    assert len({own["number"] for own in seen}) == 4


def test_the_folders_of_a_killed_container_go_at_the_next_start(serve, closing, tmp_path):
    env = closing(RemoteSimEnv(serve("tests.sims:Puppet", env={"TMPDIR": str(tmp_path)}).address))
    in_use, abandoned = Path(env.call("surroundings")["folder"]), tmp_path / "remote-sim-tmp-old"
    abandoned.mkdir()
    for folder in (in_use, abandoned):
        os.utime(folder, (0, 0))
    serve("tests.sims:Puppet", env={"TMPDIR": str(tmp_path)})
    assert eventually(lambda: not abandoned.exists())
    assert in_use.exists()


def test_terminal_escapes_stay_text(serve, closing, tmp_path):
    body = r"""
        class Sim(Base):
            def step(self, action):
                print("\x1b]0;title\x07\x9b2J")
                raise ValueError("over\r\x1b[2Jcleared")
    """
    name = write_program(tmp_path, body)
    server = serve(name, cwd=tmp_path)
    env = closing(RemoteSimEnv(server.address))
    env.reset()
    with pytest.raises(SimulatorError) as caught:
        env.step(0)
    checked = cli("check", f"local://{name}", "--steps=1", cwd=tmp_path)
    eventually(lambda: "title" in server.log() and "cleared" in server.log())
    for text in (
        str(caught.value),
        server.log(),
        checked.stdout + checked.stderr,
        cli("status", server.address).stdout,
    ):
        assert r"\x1b[2Jcleared" in text
        assert not set(text) & set("\x1b\x07\x9b")


def test_servers_that_refuse_the_token_are_named(serve, closing, caplog, monkeypatch):
    servers = [serve("CartPole-v1", env={"REMOTE_SIM_TOKEN": token}) for token in ("old", "new")]
    monkeypatch.setenv("REMOTE_SIM_TOKEN", "new")
    env = closing(RemoteSimEnv(target=[server.address for server in servers]))
    assert eventually(lambda: env.reset() and "1 of 2 servers cannot be used" in caplog.text)
    assert f"{servers[0].address}: the token is wrong" in caplog.text


def test_metrics_and_the_data_port_answer_on_both_kinds_of_address(serve):
    require(socket.has_dualstack_ipv6(), "IPv6")
    ports = free_port(), free_port()
    serve("CartPole-v1", "--host=0.0.0.0", "--insecure", f"--metrics-port={ports[0]}", f"--data-port={ports[1]}")
    for host in ("127.0.0.1", "::1"):
        for port in ports:
            with socket.create_connection((host, port)) as connection:
                assert connection.getpeername()[:2] == (host, port)


def test_as_a_first_process_it_heeds_an_early_sigterm():
    require(os.geteuid() == 0, "root, for a process namespace")
    with subprocess.Popen(["unshare", "--pid", "--fork", *CLI, "serve", "CartPole-v1", "--port=0"]) as outer:
        [first] = eventually(psutil.Process(outer.pid).children)
        eventually(lambda: any("numpy" in mapped.path for mapped in first.memory_maps()))
        first.terminate()
        assert outer.wait(30) in (0, 143)


def test_numbers_in_a_long_list_keep_their_types(puppet_server, closing):
    options = {"floats": [0.5] * 100, "scalars": [np.float32(2)] * 100, "pairs": [{"a": (1, "x")}] * 100}
    seen = closing(RemoteSimEnv(puppet_server.address)).reset(options=options)[1]["options"]
    assert (seen, type(seen["scalars"][99])) == (options, np.float32)
