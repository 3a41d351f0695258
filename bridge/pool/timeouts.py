"""How long to wait for a call: slow is not dead. No I/O."""

from __future__ import annotations

import enum
from collections import defaultdict

from bridge.settings import Settings


class Phase(enum.Enum):
    START = "start"
    RESET = "reset"
    STEP = "step"
    CALL = "call"

    __hash__ = object.__hash__  # Enum's own is Python code, and this is looked up for every reply.


class CallTimeouts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._slowest_s: defaultdict[Phase, float] = defaultdict(float)

    def saw(self, phase: Phase, seconds: float) -> None:
        if seconds > self._slowest_s[phase]:
            self._slowest_s[phase] = seconds

    def is_unusual(self, phase: Phase, waited_s: float) -> bool:
        return waited_s > max(10.0, 3 * self._slowest_s[phase])

    def reason_to_stop(self, phase: Phase, waited_s: float, idle_s: float) -> str | None:
        settings, key = self._settings, f"{phase.value}_timeout_s"
        if (own_limit := getattr(settings, key, None)) is not None:
            return f"took longer than `{key}` ({own_limit:g} s)" if waited_s > own_limit else None
        if waited_s > settings.max_call_s:
            return f"took longer than `max_call_s` ({settings.max_call_s:g} s)"
        if idle_s > max(settings.hang_timeout_s, 10 * self._slowest_s[phase]):
            return f"hung: it used no CPU and moved no bytes for {idle_s:.0f} s (`hang_timeout_s`)"
        return None
