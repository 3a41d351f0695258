"""`remote-sim check --debug`: one instance in this very process, with the terminal as its own."""

from __future__ import annotations

import os
import pdb
import sys
import traceback

import click

from bridge.settings import Settings
from bridge.targets.base import split_options
from bridge.targets.owned import SERVER_OPTIONS
from bridge.tools.bounds import first_outside
from bridge.tools.random_actions import random_action
from sim_protocol.errors import ConfigError, InvalidValueError, RemoteSimError
from sim_protocol.spaces import MASK_KEY, Spaces
from sim_protocol.spaces.conform import Conformance
from sim_protocol.values.flatten import prune
from sim_protocol.values.plain import to_numbers
from sim_protocol.values.rows import Rows
from sim_server.options import Hosting
from sim_server.worker import loading
from sim_server.worker.calls import mask_method

_SEED = 1


def run_in_foreground(settings: Settings, steps: int) -> None:
    """Runs the episode that `check` runs. On a terminal, an exception opens the debugger where it was raised."""
    scheme, _, rest = settings.target.partition("://")
    if scheme.lower() != "local":
        raise ConfigError("--debug runs the simulator in this process, so it needs a local:// target")
    name, _ = split_options(rest, SERVER_OPTIONS)
    sys.argv[:] = [name]
    os.environ["REMOTE_SIM_INSTANCE"] = "0"
    try:
        env, spaces = loading.Factory(Hosting(name)).build(settings.init or {}, settings.render_mode or "")
        try:
            taken = _run_episode(env, spaces, settings, steps)
        finally:
            getattr(env, "close", lambda: None)()
    except RemoteSimError:
        raise
    except Exception as error:
        traceback.print_exc()
        if sys.stdin.isatty():
            pdb.post_mortem(error.__traceback__)
        raise SystemExit(1) from None
    click.echo(f"ok    {taken} random steps fit the spaces. Run `check` without --debug for the other tests")


def _run_episode(env: loading.Simulator, spaces: Spaces, settings: Settings, steps: int) -> int:
    conformance = Conformance(spaces)
    read_mask = None if spaces.multi_agent else mask_method(env)
    spaces.action.seed(0)
    result = loading.reset(env, spaces, _SEED, settings.reset_options)
    for taken in range(steps + 1):
        rows = Rows.of((*result[:4], prune(result[4], "info", {})), "result", to_numbers)
        conformance.check_results(rows)
        [result] = rows.values()
        if problem := first_outside(spaces.observation, result[0]):
            raise InvalidValueError(f"after {taken} steps, {problem}")
        if taken == steps or spaces.ends_episode(result):
            break
        if read_mask:
            result = (*result[:4], {MASK_KEY: read_mask()})
        result = loading.as_step_result(env.step(random_action(spaces, result, obeys_masks=settings.action_masks)))
    return taken
