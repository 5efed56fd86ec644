"""Where a loader's lanes are read: on threads of this process, or in worker processes."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor

from textmix.engine import threads
from textmix.engine.errors import TextmixError
from textmix.loading.phases import Phase, Run
from textmix.loading.rows import LaneState, Reader

_MAX_THREADS = 8  # They only hand out work to the pools, so a few serve any number of lanes.


class Readers:
    """Opens the readers of a host's lanes. It starts no thread or process before the first."""

    def __init__(self, lanes: range, workers: int):
        self._lanes = lanes
        self._executor = ThreadPoolExecutor(
            min(len(lanes), threads.count(), _MAX_THREADS), "textmix-lanes"
        )
        self._process: int | None = None
        self._closed = False

    def check(self) -> None:
        if self._closed:
            raise TextmixError("This Loader is closed. Make a new one.")
        if self._process not in (None, os.getpid()):
            raise TextmixError(
                "This Loader was in use when its process forked, and its threads stayed behind. "
                "Make a new Loader in this process, and give it the old one's get_state()."
            )

    def open(self, run: Run, phase: Phase, lane: int, state: LaneState) -> tuple[Reader, Executor]:
        self._process = os.getpid()
        return run.reader(phase, lane, state), self._executor

    def close(self) -> None:
        self._closed = True
        if self._process == os.getpid():
            self._executor.shutdown(cancel_futures=True)
