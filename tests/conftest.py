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


@pytest.fixture(params=["lane", "stream"])
def each_route(request, monkeypatch):
    """Steps take a lane by default here, and the stream where the server is in a container."""
    if request.param == "stream":
        monkeypatch.setattr("bridge.connections.server_connection.connect_lane", lambda key: None)


@pytest.fixture(scope="session")
def puppet_server():
    with Server("tests.sims:Puppet") as server:
        yield server


@pytest.fixture(scope="module")
def ray_cluster():
    import ray

    from bridge.rllib.runs.ray_session import ray_running

    with ray_running(least_cpus=8):
        yield ray
