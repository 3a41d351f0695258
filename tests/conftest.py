import os

# Before Ray loads: keep it on loopback, and send its cloud metadata requests to a closed local port.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    http_proxy="http://127.0.0.1:9",
    https_proxy="http://127.0.0.1:9",
    no_proxy="localhost,127.0.0.1",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    OMP_NUM_THREADS="1",
)
for name in ("REMOTE_SIM_TOKEN", "RAY_ADDRESS", "KUBERNETES_SERVICE_HOST"):
    os.environ.pop(name, None)

import contextlib  # noqa: E402

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.helpers import ROOT, Server  # noqa: E402

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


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


@pytest.fixture(scope="session")
def puppet_server():
    with Server("tests.sims:Puppet") as server:
        yield server


@pytest.fixture(scope="module")
def ray_cluster():
    import ray

    from bridge.rllib.training import ray_running

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bridge.rllib.training.granted_cpus", lambda: 8)
        with ray_running():
            yield ray
