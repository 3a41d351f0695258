"""Trains PPO through a seeded storm of faults, and checks what it collects: `python -m benchmarks.soak`."""

import contextlib
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter as Tally
from pathlib import Path

import click
import numpy as np
import psutil

import sim_cli.quiet_ray  # noqa: F401
from benchmarks import places
from benchmarks.proxy import Proxy
from bridge import autoconfigure
from bridge.rllib.autoconfig.defaults import blank_config
from bridge.rllib.runs.ray_session import ray_running
from tests.support.helpers import CLI, Server, eventually, free_port, is_gone

IN_WORKERS = [
    "segfault", "kill", "exit", "raise", "nan", "sleep", "spin", "flood", "children", "leak", "no-second-reset",
    "hang-in-constructor", "hang-in-close",
]  # fmt: skip
OUTSIDE = ["kill-server", "freeze-server", "drop-packets", "add-delay"]
SHORT_WAITS = {"hang_timeout_s": 3, "max_call_s": 6, "start_timeout_s": 6, "heartbeat_timeout_s": 2}


class Storm:
    def __init__(self, folder, cleanup, seed):
        self.folder, self.cleanup, self.random = folder, cleanup, random.Random(seed)
        self.ports, self.injected, self.runner_pids = [free_port() for _ in range(4)], Tally(), []
        # Steps reach two servers by the relay, through a network that can fail; one by a Unix socket; and one by TCP.
        self.places = [*[places.Place("127.0.0.1")] * 3, cleanup.enter_context(places.namespace())]
        self.servers = [self.start_server(where) for where in range(4)]
        self.proxies = [cleanup.enter_context(Proxy(server.address)) for server in self.servers[:2]]
        self.addresses = [each.address for each in (*self.proxies, *self.servers[2:])]

    def start_server(self, where):
        place = self.places[where]
        listening = (f"--host={place.host}", f"--port={self.ports[where]}", "--insecure")
        options = (f"--init=folder={self.folder}", "--capacity=8", "--recycle-after=40")
        return self.cleanup.enter_context(
            Server(command=[*place.prefix, *CLI, "serve", "tests.sims:Haunted", *listening, *options])
        )

    def rage(self, faults, seconds):
        kinds = IN_WORKERS + OUTSIDE
        plan = [kinds[i % len(kinds)] for i in range(faults)] + ["kill-runner"] * max(faults // 50, 1)
        self.random.shuffle(plan)
        began = time.monotonic()
        for number, kind in enumerate(plan):
            time.sleep(max(began + seconds * number / len(plan) - time.monotonic(), 0))
            self.inject(kind, number, self.random.randrange(len(self.servers)))
            self.injected[kind] += 1

    def inject(self, kind, number, where):
        server, proxy = self.servers[where], self.proxies[where % len(self.proxies)]
        if kind in IN_WORKERS:
            (
                self.folder / "waiting" / f"{number}.{'start' if kind == 'hang-in-constructor' else 'step-' + kind}"
            ).touch()
        elif kind == "kill-runner":
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.random.choice(self.runner_pids), signal.SIGKILL)
        elif kind == "kill-server":
            server.process.kill()
            time.sleep(1)
            self.servers[where] = self.start_server(where)
        else:
            if kind == "freeze-server":
                server.process.send_signal(signal.SIGSTOP)
            proxy.is_dropping, proxy.round_trip_s = kind == "drop-packets", 0.05 * (kind == "add-delay")
            time.sleep(4)
            server.process.send_signal(signal.SIGCONT)
            proxy.is_dropping, proxy.round_trip_s = False, 0


def verify(*, env_runner, samples, **_):
    """Replays each chunk on a local env. It runs in the runners, and reports through files."""
    from tests.sims import Counter

    folder, twins = Path(env_runner.config.env_config["init"]["folder"]), vars(env_runner).setdefault("twins", {})
    lines = []
    for chunk in samples:
        seed = chunk.custom_data["seed"]
        if not chunk.t_started:
            twins[seed] = Counter()
            twins[seed].reset(seed=seed)
            lines.append(f"seed {seed}")
        twin = twins.pop(seed, None)
        is_right = twin and twin.steps == chunk.t_started and np.array_equal(twin.observe(), chunk.get_observations(0))
        for step in range(len(chunk) if is_right else 0):
            observation, reward, terminated, _, _ = twin.step(chunk.get_actions(step))
            is_right &= np.array_equal(observation, chunk.get_observations(step + 1)) and reward == chunk.get_rewards(
                step
            )
        lines.append(f"right {len(chunk)}" if is_right and terminated == chunk.is_terminated else f"wrong {len(chunk)}")
        if not chunk.is_done:
            twins[seed] = twin
    with (folder / f"report-{os.getpid()}").open("a") as report:
        report.write("".join(line + "\n" for line in lines))


def train_while(algorithm, storm, goes_on):
    began, steps, memory = time.monotonic(), 0, []
    while goes_on():
        steps += algorithm.train()["env_runners"]["num_env_steps_sampled"]
        storm.runner_pids = (
            algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)
            or storm.runner_pids
        )
        with contextlib.suppress(psutil.Error):
            pids = [os.getpid(), *storm.runner_pids, *(server.process.pid for server in storm.servers)]
            memory.append(sum(psutil.Process(pid).memory_full_info().uss for pid in pids) / 1e6)
    return steps / (time.monotonic() - began), memory


@click.command()
@click.option("--minutes", default=30.0)
@click.option("--faults", default=204)
@click.option("--seed", default=0)
def soak(minutes, faults, seed):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SOAK_MARK"] = name
        (folder / "waiting").mkdir()
        with contextlib.ExitStack() as cleanup:
            storm = Storm(folder, cleanup, seed)
            cleanup.enter_context(ray_running())
            env_config = {"target": storm.addresses, "init": {"folder": name}, **SHORT_WAITS}
            config = blank_config("PPO", {**env_config, "fault_dir": name, "max_instances": 28})
            config.training(train_batch_size_per_learner=2000, num_epochs=2, minibatch_size=500).debugging(seed=seed)
            config.env_runners(num_env_runners=2, num_cpus_per_env_runner=0.5).callbacks(on_sample_end=verify)
            algorithm = autoconfigure(config).build_algo()
            algorithm.train()
            calm_until = time.monotonic() + max(minutes * 2, 10)
            calm, _ = train_while(algorithm, storm, lambda: time.monotonic() < calm_until)
            weather = threading.Thread(target=storm.rage, args=(faults, minutes * 60), daemon=True)
            weather.start()
            stormy, memory = train_while(algorithm, storm, weather.is_alive)
            algorithm.stop()
            eventually(lambda: not any(server.status().load.used for server in storm.servers))
        time.sleep(6)
        lines = [line.split() for file in folder.glob("report-*") for line in file.read_text().splitlines()]
        seeds = [number for kind, number in lines if kind == "seed"]
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("SOAK_MARK") == name]
        problems = {
            "wrong transitions": sum(int(number) for kind, number in lines if kind == "wrong"),
            "repeated seeds": len(seeds) - len(set(seeds)),
            "processes left": sum(not is_gone(process.pid) for process in marked),
            "sockets left": sum(
                c.status in ("LISTEN", "ESTABLISHED")
                and bool({c.laddr.port, c.raddr and c.raddr.port} & set(storm.ports))
                for c in psutil.net_connections()
            ),
        }
        unused = len(list((folder / "waiting").iterdir()))
    fifth = max(len(memory) // 5, 1)
    figures = {
        "faults": sum(storm.injected.values()) - unused,
        "by kind": dict(storm.injected),
        "transitions checked": sum(int(number) for kind, number in lines if kind == "right"),
        "steps/s without faults": round(calm),
        "share of that with faults": round(stormy / calm, 3),
        "MB in each fifth of the run": [
            round(statistics.median(memory[i : i + fifth])) for i in range(0, len(memory) - fifth + 1, fifth)
        ],
        **problems,
    }
    click.echo("\n".join(f"{key}: {value}" for key, value in figures.items()))
    raise SystemExit(any(problems.values()))


if __name__ == "__main__":
    soak()
