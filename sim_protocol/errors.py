"""Errors, split by who is at fault. Each takes one message, so that all of them cross Ray."""

from __future__ import annotations

from sim_protocol.text import printable
from sim_protocol.v1.simulator_pb2 import Failure


class RemoteSimError(Exception):
    """The base of every error raised by remote-sim."""

    env_ids: list[int]  # A vector env sets it to the envs that failed.

    def __init__(self, message: str = "") -> None:
        super().__init__(printable(message))  # It may quote a simulator or a server.


class ConfigError(RemoteSimError, ValueError):
    """A setting, or the order of calls, cannot work."""


class InvalidValueError(RemoteSimError, ValueError):
    """A value does not fit its space, or cannot be sent."""


class ProtocolError(RemoteSimError):
    """The other side broke the protocol."""


class NoServerError(RemoteSimError):
    """No server of the target can be used."""


class CapacityError(NoServerError):
    """The servers have too few free instances."""


class SimulatorError(RemoteSimError):
    """The simulator raised an exception. The message holds its traceback."""


class SimulatorStartError(SimulatorError):
    """The simulator could not be imported or built."""


class DivergenceError(RemoteSimError):
    """Training has made the weights or the loss infinite, NaN or huge."""


class InstanceLostError(RemoteSimError):
    """The instance is gone. The next reset takes another."""


class SimulatorCrashError(InstanceLostError):
    """The simulator's process ended during a call."""


class SimulatorTimeoutError(InstanceLostError, TimeoutError):
    """The simulator hung or passed a time limit, and was stopped."""


ERROR_FOR_CAUSE: dict[int, type[RemoteSimError]] = {
    Failure.RAISED: SimulatorError,
    Failure.INVALID: InvalidValueError,
    Failure.CANNOT_START: SimulatorStartError,
    Failure.CRASHED: SimulatorCrashError,
    Failure.LOST: InstanceLostError,
    Failure.FULL: CapacityError,
}
SURVIVED = (Failure.RAISED, Failure.INVALID)


def costs_only_the_episode(error: Exception) -> bool:
    """Whether a new episode may well work after this error."""
    return isinstance(error, (InstanceLostError, SimulatorError)) and not isinstance(error, SimulatorStartError)
