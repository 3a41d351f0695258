import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.helpers import Server

# Ray lowers its workers' priority, and the tests beside them would then leave them almost no CPU.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_signal_handlers():
    """Ray and Tune never remove theirs, and Tune's swallows a Ctrl-C. A shell's `&` ignores it too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def closing(cleanup):
    return lambda thing: cleanup.enter_context(contextlib.closing(thing))


@pytest.fixture
def serve(cleanup):
    """Starts `remote-sim serve` with those arguments."""
    return lambda *arguments, **options: cleanup.enter_context(Server(*arguments, **options))


@pytest.fixture(params=["unix", "tcp", "relay"])
def each_carrier(request, monkeypatch):
    """Steps take a Unix socket by default here, TCP to another machine, and the relay where no other way is open."""
    monkeypatch.setattr("bridge.connections.direct._known", {})
    if request.param == "tcp":
        monkeypatch.setattr("bridge.connections.direct.unix_address", lambda key: None)
    if request.param == "relay":
        monkeypatch.setattr("bridge.targets.base.Target.data_addresses", lambda *_: [])
    return request.param


@pytest.fixture(scope="session")
def puppet_server():
    """It needs no token, so that proxies and raw streams can use it too."""
    with Server("tests.sims:Puppet", "--insecure") as server:
        yield server


@pytest.fixture(scope="module")
def ray_cluster():
    import ray

    from bridge.rllib.runs.ray_session import ray_running

    with ray_running(least_cpus=8):
        yield ray
