import sys

import pytest

from bridge import autoconfigure
from bridge.rllib.runs.ray_session import ray_for
from tests.rllib.common import local_runner
from tests.support.helpers import Server


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Commands that run in this process add their working folder to it."""
    monkeypatch.setattr(sys, "path", list(sys.path))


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


@pytest.fixture
def build_here(cleanup):
    """Builds a config that is ready, as `train` does where no part of it is remote."""

    def make(config):
        cleanup.enter_context(ray_for(config))
        algorithm = config.build_algo()
        cleanup.callback(algorithm.stop)
        return algorithm

    return make
