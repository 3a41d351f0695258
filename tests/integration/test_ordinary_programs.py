"""A simulator behaves in a worker as it does under `python`."""

import os
import socket
import subprocess
import sys
import threading
import time

import gymnasium as gym
import pytest

from bridge import (
    InvalidValueError,
    RemoteSimEnv,
    RemoteSimVectorEnv,
    SimulatorCrashError,
    SimulatorError,
    SimulatorStartError,
)
from bridge.targets.local import hosted_target
from sim_protocol.resources import granted_cpus
from tests.support.helpers import cli, eventually, is_gone
from tests.support.programs import write_program


@pytest.fixture
def run(tmp_path, monkeypatch, closing):
    """Gives an env of a program that is written into the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def start(body, first_lines="", options="", kind=RemoteSimEnv, **config):
        return closing(kind(f"local://{write_program(tmp_path, body, first_lines)}{options}", **config))

    return start


def test_a_process_pool_sees_what_the_constructor_loaded(run):
    env = run("""
        import multiprocessing
        TABLE = {}
        def look_up(key):
            return TABLE.get(key, 0)
        class Sim(Base):
            def __init__(self):
                TABLE.update({2: 4, 3: 9})
            def squares(self):
                with multiprocessing.Pool(2) as pool:
                    forked = pool.map(look_up, [2, 3])
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    return forked, pool.map(abs, [-1]), multiprocessing.current_process().name
    """)
    assert env.call("squares") == ([4, 9], [1], "MainProcess")


def test_its_surroundings_are_those_of_a_new_program(run):
    env = run("""
        import argparse, logging, os, resource, signal, sys, threading
        class Sim(Base):
            def surroundings(self):
                parser = argparse.ArgumentParser()
                parser.add_argument("--port", default=7)
                return {
                    "port": parser.parse_args().port,
                    "signals": [signal.getsignal(signal.SIGINT).__name__, signal.getsignal(signal.SIGCHLD).name],
                    "handlers": len(logging.root.handlers),
                    "threads": threading.active_count(),
                    "status": os.system("exit 3") >> 8,
                    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
                    "inherited": os.popen("ls /proc/self/fd").read().split(),
                    "grpc": "grpc" in sys.modules,
                }
    """)
    assert env.call("surroundings") == {
        "port": 7,
        "signals": ["default_int_handler", "SIG_DFL"],
        "handlers": 0,
        "threads": 1,
        "status": 3,
        "open_files": os.sysconf("SC_OPEN_MAX"),
        "inherited": ["0", "1", "2", "3"],
        "grpc": False,
    }


def test_it_may_close_and_reopen_its_output(run, tmp_path):
    body = """
        import os, sys
        class Sim(Base):
            def step(self, action):
                sys.stdout.close()
                sys.stdout = open(os.devnull, "w")
                print("still heard", file=sys.stderr)
                return super().step(action)
    """
    env = run(body, simulator_log=tmp_path / "log")
    env.reset()
    env.step(0)
    assert eventually(lambda: (tmp_path / "log").exists() and "still heard" in (tmp_path / "log").read_text())


@pytest.mark.parametrize("idle_thread", [False, True])
def test_it_ends_as_a_program_does_but_waits_for_no_idle_thread(idle_thread, run, tmp_path):
    body = """
        import atexit, threading, time
        class Sim(Base):
            def __init__(self, idle_thread):
                if idle_thread:
                    threading.Thread(target=threading.Event().wait).start()
            def reset(self, **arguments):
                global NEVER_CLOSED
                NEVER_CLOSED = open("buffered", "w")
                NEVER_CLOSED.write("kept")
                atexit.register(lambda: open("licence", "w").close())
                return super().reset(**arguments)
            def close(self):
                def write_results():
                    with open("results", "wb", 0) as file:
                        for _ in range(20):
                            file.write(b"x")
                            time.sleep(0.05)
                threading.Thread(target=write_results).start()
    """
    env = run(body, init={"idle_thread": idle_thread}, start_timeout_s=9)  # Below the 10 s that a close may take.
    env.reset()
    env.close()
    assert [(tmp_path / name).read_text() for name in ("licence", "results")] == ["", "x" * 20]
    assert idle_thread or (tmp_path / "buffered").read_text() == "kept"


THREADS = """
    import os, threadpoolctl
    class Sim(Base):
        def threads(self):
            return [each["num_threads"] for each in threadpoolctl.threadpool_info()], os.environ["OMP_NUM_THREADS"]
"""


@pytest.mark.parametrize("count", [1, 2])
def test_a_thread_count_on_its_first_line_holds(count, run):
    env = run(THREADS, f"import os; os.environ['OMP_NUM_THREADS'] = '{count}'", kind=RemoteSimVectorEnv, num_envs=count)
    assert env.call("threads") == (([count], str(count)),) * count


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_share_the_cores_by_default(workers, run):
    share = max(int(granted_cpus() / workers), 1)
    assert run(THREADS, kind=RemoteSimVectorEnv, num_envs=workers).call("threads")[0][1] == str(share)


@pytest.mark.parametrize(
    ("constructor", "init", "seen"),
    [
        ("(self, config={'gain': 3}): self.seen = config", None, {"gain": 3}),
        ("(self, config={'gain': 3, 'a': 1}): self.seen = config", {"a": 2}, {"gain": 3, "a": 2}),
        ("(self, config=None): self.seen = {'gain': 3} if config is None else config", None, {"gain": 3}),
        ("(self, config=None): self.seen = config.get('gain', 5)", None, 5),
        ("(self, cfg='plant.yaml'): self.seen = cfg", None, "plant.yaml"),
    ],
)
def test_the_default_of_its_config_holds(constructor, init, seen, run):
    assert run(f"class Sim(Base):\n    def __init__{constructor}", init=init).call("seen") == seen


SOLVER = """
    import subprocess, time
    class Sim(Base):
        def reset(self, **arguments):
            self.solver = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            return super().reset(**arguments)
        def step(self, action):
            open("began", "w").close()
            time.sleep(3 if action else 1000)
            open("finished", "w").close()
            return super().step(action)
        def close(self):
            if hasattr(self, "solver"):
                time.sleep(0 if open("began").read() else 1.5)
                answer = self.solver.communicate(b"returned")[0]
                open("licence", "wb").write(answer)
"""


def test_a_close_lets_the_step_finish_and_leaves_it_its_solver(run, tmp_path):
    env = run(SOLVER, kind=RemoteSimVectorEnv)
    env.reset()
    env.send([1])
    eventually((tmp_path / "began").exists)
    env.close()
    assert ((tmp_path / "finished").exists(), (tmp_path / "licence").read_text()) == (True, "returned")


def test_a_hung_step_is_interrupted_and_close_still_has_its_solver(run, tmp_path):
    env = run(SOLVER, step_timeout_s=0.5, on_lost="truncate")
    env.reset()
    assert env.step(0)[3]
    env.close()
    assert (tmp_path / "licence").read_text() == "returned"


def test_daemons_end_with_their_instance_and_finished_ones_are_reaped(run):
    env = run("""
        import os, subprocess, time
        class Sim(Base):
            def daemons(self):
                start = "setsid sleep {} >/dev/null 2>&1 & echo $!"
                pids = [int(subprocess.check_output(["/bin/sh", "-c", start.format(s)], env={})) for s in (600, 0)]
                while os.path.exists(f"/proc/{pids[1]}"):
                    time.sleep(0.01)
                return pids[0]
    """)
    daemon = env.call("daemons")
    assert not is_gone(daemon)
    env.close()
    assert is_gone(daemon)


def test_a_forked_child_that_exits_takes_nothing_with_it(run, tmp_path):
    env = run("""
        import os, sys
        class Sim(Base):
            def step(self, action):
                self.has_stepped = True
                if not os.fork():
                    sys.exit()
                os.wait()
                return super().step(action)
            def close(self):
                if hasattr(self, "has_stepped"):
                    open("closed", "w").close()
    """)
    env.reset()
    assert [env.step(0)[1] for _ in range(2)] == [0, 0]
    assert not (tmp_path / "closed").exists()


@pytest.mark.parametrize("work", ["receives", "waits_for_a_background_solver"])
def test_quiet_work_is_not_taken_for_a_hang(work, run, closing):
    listener = closing(socket.create_server(("127.0.0.1", 0)))

    def trickle():
        with listener.accept()[0] as connection:
            for _ in range(40):
                connection.send(b"x")
                time.sleep(0.1)

    if work == "receives":
        threading.Thread(target=trickle, daemon=True).start()
    body = f"""
        import os, socket, time
        class Sim(Base):
            def step(self, action):
                if action:
                    self.{work}()
                return super().step(action)
            def receives(self):
                with socket.create_connection({listener.getsockname()}) as connection:
                    while connection.recv(100):
                        pass
            def waits_for_a_background_solver(self):
                os.mkfifo("done")
                os.system("(timeout 4 sh -c 'while :; do :; done'; echo > done) &")
                open("done").read()
    """
    env = run(body, hang_timeout_s=1.2)
    env.reset()
    assert [env.step(action)[1] for action in (0, 1)] == [0, 0]


DECK = """
    import time
    class Sim(Base):
        def step(self, action):
            value = self.np_random.random() + float(open("model.txt").read())
            with open("deck.in", "w") as deck:
                deck.write(repr(value))
            time.sleep(0.02)
            return np.array([float(open("deck.in").read() or 0)]), 0.0, False, False, {}
"""


def test_a_shared_file_is_found_by_check_and_train_and_cured_by_private_dirs(tmp_path):
    target = f"local://{write_program(tmp_path, DECK)}"
    (tmp_path / "model.txt").write_text("5")
    checked = cli("check", target, "--steps=10", cwd=tmp_path)
    assert "FAIL  independence" in checked.stdout and "--private-dirs" in checked.stdout
    probe = f"from bridge.survey import *; survey_target(Settings.parse('{target}%s'), probe=True)"
    refused = cli_python(probe % "", tmp_path)
    assert "ConfigError: instances of program:Sim disturb each other" in refused.stderr
    (tmp_path / "deck.in").write_text("original")
    assert cli("check", f"{target}?private_dirs=true", "--steps=10", cwd=tmp_path).returncode == 0
    assert cli_python(probe % "?private_dirs=true", tmp_path).returncode == 0
    assert (tmp_path / "deck.in").read_text() == "original"


def cli_python(script, folder):
    return subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("class Sim(Base):\n    action_space = None", "`action_space` of program:Sim is not set"),
        ("def Sim():\n    return gym.vector.SyncVectorEnv([Base] * 2)", "is a batched VectorEnv"),
        ("class Sim:\n    reset = step = observation_spec = print", "shimmy.DmControlCompatibilityV0"),
        (
            "Env = type('Env', (), {'__module__': 'gym.core'})\nclass Sim(Env):\n    reset = step = print",
            "shimmy.GymV21CompatibilityV0",
        ),
    ],
)
def test_other_kinds_of_simulator_are_refused_by_name(body, message, run):
    with pytest.raises(SimulatorStartError, match=message):
        run(body)


def test_the_old_interface_is_told_of_the_wrapper(run):
    env = run("""
        class Sim(Base):
            def reset(self):
                return np.zeros(1)
    """)
    with pytest.raises(SimulatorError, match=r"must take `seed` and `options`.*shimmy"):
        env.reset()


def test_labels_and_masks_are_kept_or_refused(run):
    env = run("""
        import pandas as pd
        class Sim(Base):
            def step(self, action):
                masked = np.ma.array([1.0, 2.0], mask=[False, True])
                info = {"kpi": pd.Series({"kwh": 3.0}), "table": pd.DataFrame({"a": [1]}, index=["r"]), "m": masked}
                return [pd.Series([7.0], ["level"]), masked[:1], masked[1:]][action], 0.0, False, False, info
    """)
    env.reset()
    observation, *_, info = env.step(0)
    assert (observation.tolist(), info["kpi"], info["table"]) == ([7.0], {"kwh": 3.0}, {"a": {"r": 1}})
    assert (info["m"]["data"].tolist(), info["m"]["mask"].tolist()) == ([1, 2], [False, True])
    assert env.step(1)[0].tolist() == [1.0]
    with pytest.raises(InvalidValueError, match="observation cannot be sent: it has masked elements"):
        env.step(2)


def test_debugging_stops_at_a_breakpoint_and_the_element_out_of_bounds_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # Ray sets it.
    body = """
        class Sim(Base):
            observation_space = gym.spaces.Box(0, 1, (40, 40))
            def reset(self, **arguments):
                return np.zeros((40, 40), np.float32), {}
            def step(self, action):
                grid = np.zeros((40, 40), np.float32)
                grid[17, 23] = 1.5
                if "--debug" in __import__("psutil").Process().cmdline():
                    breakpoint()
                return grid, 0.0, False, False, {}
    """
    target = f"local://{write_program(tmp_path, body)}"
    named = "observation[17, 23] is 1.5, outside its bounds of 0.0 to 1.0"
    assert named in cli("check", target, cwd=tmp_path).stdout
    debugged = cli("check", target, "--debug", cwd=tmp_path, input="p float(grid.sum()) * 2\nc\n")
    assert ("(Pdb) 3.0" in debugged.stdout, named in debugged.stderr, debugged.returncode) == (True, True, 1)


def test_a_class_that_no_worker_could_import_is_hosted(closing):
    table = os.urandom(300_000)  # More than a command line or a pipe holds.

    class OnlyHere(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("CartPole-v1"))
            self.table = table

    env = closing(RemoteSimEnv(hosted_target(OnlyHere)))
    assert (env.reset()[0].shape, env.call("table")) == ((4,), table)
    assert env._blocking.settings.target_name == "local://OnlyHere"


def test_workers_also_run_as_new_pythons_as_on_other_systems(serve, closing, tmp_path):
    script = "from sim_server import platform; platform.CAN_FORK = False; from sim_cli import main; main()"
    server = serve(command=[sys.executable, "-c", script, "serve", "tests.sims:Puppet", "--port=0"])
    for grpc_only in (False, True):
        env = closing(RemoteSimEnv(server.address, grpc_only=grpc_only))
        env.reset(options={"fault": "segfault", "at": 2})
        assert "sim_server.worker.main" in server.family()[-1].cmdline()
        folder = env.call("surroundings")["folder"]
        assert env.step(0)[0][1] == 1 / 30
        with pytest.raises(SimulatorCrashError, match=r"(?s)SIGSEGV.*last words"):
            env.step(0)
        assert not os.path.exists(folder)
