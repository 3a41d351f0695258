"""Ctrl-C in the middle of a call."""

import os
import time

import pytest

from bridge import ConfigError, RemoteSimEnv, RemoteSimVectorEnv
from bridge.connections import inbox, server_connection, server_set
from bridge.pool import blocking
from tests import sims
from tests.integration.test_faults import assert_recovers
from tests.support.helpers import Interrupter, eventually


@pytest.mark.usefixtures("each_carrier")
def test_a_reply_that_comes_after_ctrl_c_is_never_used(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address))
    env.reset(options={"fault": f"interrupt:{os.getpid()}"})
    with pytest.raises(KeyboardInterrupt):
        env.step(2)
    with pytest.raises(ConfigError, match="interrupted"):
        env.step(0)
    assert_recovers(env)
    time.sleep(1)
    assert env.step(0)[0][1] == 2 / 30


def test_ctrl_c_on_any_line_that_handles_connections_costs_only_the_episode(serve, closing):
    server, interrupter = serve("tests.sims:Puppet"), Interrupter(blocking, server_set, inbox, server_connection)
    env, local = closing(RemoteSimVectorEnv(server.address)), sims.Puppet()

    def recover_and_step():
        env._blocking._is_interrupted = True
        env.reset(seed=10**6)
        env.step([2])

    while interrupter.cuts_short(recover_and_step):
        seed, line = len(interrupter.lines), interrupter.lines[-1]
        assert env.reset(seed=seed)[0][0].tolist() == local.reset(seed=seed)[0].tolist(), line
        assert env.step([1])[0][0].tolist() == local.step(1)[0].tolist(), line
    assert len(interrupter.lines) > 100
    assert eventually(lambda: server.status().load.used == 1)
