"""Starts instances before there is a runner for them, so that they load while RLlib does."""

from __future__ import annotations

import threading
import uuid
from concurrent.futures import Future
from typing import Callable

from bridge.pool.pool import Pool
from bridge.settings import Settings
from bridge.survey import Survey, survey_target
from bridge.targets import open_target, release_target
from sim_protocol.v1 import simulator_pb2 as pb

_offered: list[Pool] = []


class HeadStart:
    """Surveys a target on a thread, and then starts as many instances as `expected` says.

    It keeps any server that this starts until it is closed.
    """

    def __init__(self, settings: Settings, *, probe: bool, expected: Callable[[Survey], int]) -> None:
        self._target = open_target(settings)
        self._is_open = True
        self._survey: Future[Survey] = Future()
        self._pool: Pool | None = None
        self._is_wanted = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(settings, probe, expected), daemon=True)
        self._thread.start()

    def _run(self, settings: Settings, probe: bool, expected: Callable[[Survey], int]) -> None:
        try:
            survey = survey_target(settings, probe=probe)
            if count := expected(survey):
                claim = pb.Claim(client=uuid.uuid4().hex, wanted=count)
                self._pool = Pool(settings, count, survey.description, claim, wants_masks=True)
                self._pool.start_all()
            self._survey.set_result(survey)
        except Exception as error:
            self._survey.set_exception(error)
        while self._pool and not self._is_wanted.is_set():
            self._pool.poll(0.05)  # A start that fails here fails again in the runner, which knows what to do.

    def survey(self) -> Survey:
        """Waits for the survey, and offers the instances to the next runner that is built in this process."""
        survey = self._survey.result()
        self._is_wanted.set()
        self._thread.join()
        if self._pool:
            _offered.append(self._pool)
        return survey

    def close(self) -> None:
        """Ends the instances that no runner took, and lets go of the servers."""
        self._is_wanted.set()
        if self._survey.done():
            self._thread.join()
            if self._pool:
                self._pool.close()
        _offered.clear()
        if self._is_open:
            self._is_open = False
            release_target(self._target)


def take_started(settings: Settings) -> Pool | None:
    """A pool for those settings whose instances have a head start, if one was offered."""
    return _offered.pop() if _offered and _offered[-1].settings == settings else None
