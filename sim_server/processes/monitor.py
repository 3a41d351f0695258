"""One thread that looks in on every worker in turn. A thread for each would cost far more in wake-ups."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from typing import Callable, Iterator

_ROUND_S = 0.5


class WorkerMonitor:
    def __init__(self) -> None:
        self._looks: set[Callable[[], None]] = set()
        self._looking = threading.Lock()
        threading.Thread(target=self._go_round, daemon=True).start()

    @contextlib.contextmanager
    def calling(self, look: Callable[[], None]) -> Iterator[None]:
        """Once the block is left, `look` neither runs nor will."""
        self._looks.add(look)
        try:
            yield
        finally:
            with self._looking:
                self._looks.remove(look)

    def _go_round(self) -> None:
        while True:
            time.sleep(_ROUND_S)
            for look in self._looks.copy():
                with self._looking:
                    try:
                        if look in self._looks:
                            look()
                    except Exception:
                        logging.getLogger(__name__).exception("a worker could not be looked at")
