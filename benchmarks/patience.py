"""Tries the default waits, which the tests shorten. It takes ten minutes: `python -m benchmarks.patience`."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

from bridge import RemoteSimEnv, RemoteSimError
from tests.support.helpers import Server


def attempt(fault="", before_step=lambda server: None, **config):
    with Server("tests.sims:Puppet", "--init=step_s=0.001") as server, RemoteSimEnv(server.address, **config) as env:
        env.reset(options={"fault": fault, "at": 3001})
        for _ in range(3000):
            env.step(0)
        before_step(server)
        began = time.monotonic()
        try:
            outcome = "survived" if env.step(0)[0][1] == 3001 / 30 else "gave a wrong observation"
        except RemoteSimError as error:
            outcome = type(error).__name__
        return f"{outcome} after {time.monotonic() - began:.1f} s"


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(0.2)  # Its threads do not all stop at once.


CASES = {
    "90 s of computing": lambda: attempt("spin:90"),
    "90 s of disk writes in a child": lambda: attempt("child-writes:90"),
    "a client silent for 10 minutes": lambda: attempt(before_step=lambda server: time.sleep(600)),
    "a step that sleeps for ever": lambda: attempt("sleep"),
    "the same, through the relay": lambda: attempt("sleep", grpc_only=True),
    "a frozen server": lambda: attempt(before_step=freeze, grpc_only=True),
    "a segfault": lambda: attempt("segfault"),
}

if __name__ == "__main__":
    with ThreadPoolExecutor(len(CASES)) as threads:
        for name, outcome in zip(CASES, threads.map(lambda case: case(), CASES.values())):
            print(f"{name}: {outcome}", flush=True)
