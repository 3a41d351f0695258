"""When `remote-sim train` and `evaluate` stop, and with what exit status."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
from types import FrameType
from typing import Iterator, NamedTuple

import click

from sim_protocol.errors import ConfigError

# An iteration that is nearly over may finish.
_GRACE_S = 2.0


class TimeIsUp(KeyboardInterrupt):
    """Ends an iteration that would outlast `--stop-seconds`, by the way that Ctrl-C takes."""


class Termination:
    """Turns the first SIGTERM into a KeyboardInterrupt, so that an evicted trainer saves as after Ctrl-C.

    Attributes:
        is_requested: whether a SIGTERM has come.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self._may_interrupt = True

    def listen(self) -> None:
        """Installs the handler. Call it again after starting Ray, which installs its own."""
        signal.signal(signal.SIGTERM, self._handle)

    def stop_interrupting(self) -> None:
        """Lets the last save go on, whatever SIGTERM comes."""
        self._may_interrupt = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first = not self.is_requested
        self.is_requested = True
        if is_first and self._may_interrupt:
            raise KeyboardInterrupt


class _WrongSettings(click.ClickException):
    """Exits as a usage error does, so that a scheduler does not try again."""

    exit_code = 2


@contextlib.contextmanager
def exit_statuses(termination: Termination) -> Iterator[None]:
    """Exits with 2 for a ConfigError in the block, with 130 for Ctrl-C, and with 143 for SIGTERM."""
    try:
        yield
    except ConfigError as error:
        raise _WrongSettings(str(error)) from None
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        raise SystemExit(128 + (signal.SIGTERM if termination.is_requested else signal.SIGINT)) from None


class Stop(NamedTuple):
    """The `--stop-*` options."""

    mean_return: float | None
    steps: int | None
    iterations: int | None
    seconds: float | None

    def conditions(self) -> dict[str, float]:
        """Those that were given."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def is_behind(self, steps: int, iteration: int) -> bool:
        """Whether a run has reached its count of steps or of iterations."""
        return steps >= (self.steps or math.inf) or iteration >= (self.iterations or math.inf)

    def seconds_left(self, steps: int, iteration: int, elapsed_s: float, iteration_s: float, speed: float) -> float:
        """An estimate from the last iteration's length and speed. It is 0 or less once the run is to stop."""
        return min(
            math.inf if self.steps is None else (self.steps - steps) / max(speed, 1e-9),
            math.inf if self.iterations is None else (self.iterations - iteration) * iteration_s,
            math.inf if self.seconds is None else self.seconds - elapsed_s,
        )

    @contextlib.contextmanager
    def interrupting(self, elapsed_s: float) -> Iterator[None]:
        """Raises TimeIsUp in the block, shortly after the run's seconds are over."""
        if self.seconds is None:
            yield
            return
        is_over = threading.Event()

        def ring() -> None:
            is_over.set()
            os.kill(os.getpid(), signal.SIGTERM)

        def handle(number: int, frame: FrameType | None) -> None:
            if is_over.is_set() or not callable(earlier):
                raise KeyboardInterrupt
            earlier(number, frame)

        left_s = max(self.seconds - elapsed_s, 0)
        timer = threading.Timer(min(left_s + _GRACE_S, threading.TIMEOUT_MAX), ring)
        earlier = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handle)
        timer.start()
        try:
            yield
        except KeyboardInterrupt:
            if is_over.is_set():
                raise TimeIsUp from None
            raise
        finally:
            timer.cancel()
            timer.join()
            signal.signal(signal.SIGTERM, earlier)
