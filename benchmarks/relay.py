"""The relay and TLS against the release's, across a network namespace: `python -m benchmarks.relay [CASE...]`."""

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import places
from benchmarks.harness import ROOT, remote_sim, run_cases
from tests.integration.test_targets import write_certificates
from tests.support.released import released_tree

# Each line of input asks for one round. It runs in either version's folder.
CLIENT = """
import json, sys
from benchmarks.envs import stepper
from benchmarks.harness import rate
from bridge import RemoteSimEnv, RemoteSimVectorEnv
config = json.loads(sys.argv[1])
env = (RemoteSimVectorEnv if config["num_envs"] > 1 else RemoteSimEnv)(config)
step = stepper(env, getattr(env, "single_action_space", env.action_space).sample())
for _ in sys.stdin:
    print(rate(step, 0.4), flush=True)
"""


def against_release(workload, count, *options, tls):
    with contextlib.ExitStack() as cleanup:
        place, config = cleanup.enter_context(places.namespace()), {"num_envs": count, "grpc_only": True}
        if tls:
            files = write_certificates(Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
            options = (*options, f"--tls-cert={files.pop('tls_cert')}", f"--tls-key={files.pop('tls_key')}")
            config.update(files)
        clients = {}
        for name, folder in (("now", ROOT), ("release", released_tree())):
            config["target"] = cleanup.enter_context(remote_sim(workload, *options, place=place, cwd=folder)).address
            command = [sys.executable, "-c", CLIENT, json.dumps(config)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            clients[name] = cleanup.enter_context(subprocess.Popen(command, cwd=folder, **pipes))
        rates = {name: [] for name in clients}
        for _ in range(8):
            for name, client in clients.items():
                client.stdin.write(b"\n")
                rates[name].append(float(client.stdout.readline()))
    medians = {name: statistics.median(values[1:]) for name, values in rates.items()}
    return {**medians, "x the release": medians["now"] / medians["release"]}


WORKLOADS = {
    "pendulum-1": ("pendulum", 1),
    "pendulum-64-packed": ("pendulum", 64, "--per-process=32"),
    "frames-1": ("Frames", 1),
    "frames-8": ("Frames", 8),
    "nested-16": ("Nested", 16),
}
CASES = {
    f"{way}-{name}": functools.partial(against_release, *arguments, tls=way == "tls")
    for way in ("relay", "tls")
    for name, arguments in WORKLOADS.items()
}

if __name__ == "__main__":
    run_cases(CASES)
