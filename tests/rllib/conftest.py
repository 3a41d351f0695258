import pytest

from bridge import autoconfigure
from tests.helpers import Server
from tests.rllib.common import local_runner


@pytest.fixture(scope="session")
def counter():
    with Server("tests.sims:Counter") as server:
        yield server.address


@pytest.fixture
def runner(cleanup):
    def make(config, **options):
        made = local_runner(config, **options)
        cleanup.callback(made.stop)
        return made

    return make


@pytest.fixture
def build(ray_cluster, cleanup):
    def make(config, **options):
        algorithm = autoconfigure(config, **options).build_algo()
        cleanup.callback(algorithm.stop)
        return algorithm

    return make
