"""Makes the next windows ahead of time: one thread schedules them, and others fill them."""

from __future__ import annotations

import collections
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from textmix.core.errors import TextmixError
from textmix.loader import batch_windows
from textmix.loader.batch_windows import BatchWindow
from textmix.loader.timelines import Mapper
from textmix.runtime import activity, cancelling, threads

_MAX_LANE_THREADS = 8  # They mostly hand out work to the pools, so a few serve any number of lanes.
_MAX_FILL_THREADS = 3


class _Job(NamedTuple):
    """A window on its way. `previous` is the window before it, as scheduled."""

    previous: Future[BatchWindow]
    scheduled: Future[BatchWindow]
    filled: Future[BatchWindow]
    stop: threading.Event

    def follows(self, window: BatchWindow) -> bool:
        previous = self.previous
        if not previous.done() or previous.cancelled() or previous.exception():
            return False
        return previous.result().end is window.end

    def cancel(self) -> None:
        self.stop.set()
        self.filled.cancel()
        self.scheduled.cancel()


class Prefetcher:
    """Makes the windows that follow any given one.

    It holds nothing that a state needs, so an interrupt or an error may stop it anywhere.
    """

    def __init__(self, has_task_ids: bool):
        self._has_task_ids = has_task_ids
        self._fill_threads = min(threads.count(), _MAX_FILL_THREADS)
        self._scheduler = ThreadPoolExecutor(1, "textmix-schedule")
        self._fillers = ThreadPoolExecutor(self._fill_threads, "textmix-fill")
        self._lane_pools: dict[int, ThreadPoolExecutor] = {}
        self._jobs: collections.deque[_Job] = collections.deque()
        self._process: int | None = None
        self._is_closed = False

    def check(self) -> None:
        if self._is_closed:
            raise TextmixError("This Loader is closed. Make a new one.")
        if self._process not in (None, os.getpid()):
            raise TextmixError(
                "This Loader was in use when its process forked, and its threads stayed behind. "
                "Make a new Loader in this process, and give it the old one's get_state()."
            )

    def _mapper(self, lanes: int) -> Mapper:
        size = min(lanes, threads.count(), _MAX_LANE_THREADS)
        if size == 1:
            return map
        if lanes not in self._lane_pools:
            is_crowded = size == threads.count() and lanes >= 4 * size
            start = threads.work_alone if is_crowded else None
            self._lane_pools[lanes] = ThreadPoolExecutor(size, "textmix-lanes", start)
        return self._lane_pools[lanes].map

    def _depth(self, previous: BatchWindow) -> int:
        """Returns how many windows to have under way. Raw text is read ahead by its readers."""
        is_stored = all(leaf.is_stored for leaf in previous.end.engine.leaves)
        return self._fill_threads + 1 if is_stored and previous.steps else 1

    def _submit(self, previous: Future[BatchWindow], mapper: Mapper) -> _Job:
        def schedule() -> BatchWindow:
            return batch_windows.scheduled(previous.result(), mapper)

        def fill() -> BatchWindow:
            return batch_windows.with_batches(scheduled.result(), has_task_ids)

        self.check()  # Another thread may have closed the loader while this one waited.
        has_task_ids = self._has_task_ids
        stop = threading.Event()
        scheduled = self._scheduler.submit(cancelling.run, schedule, stop)
        filled = self._fillers.submit(cancelling.run, fill, stop)
        return _Job(previous, scheduled, filled, stop)

    def start(self, previous: BatchWindow) -> Future[BatchWindow]:
        """Starts on the windows after `previous`, unless it has, and returns the first."""
        self._process = os.getpid()
        jobs = self._jobs
        while jobs and not jobs[0].follows(previous):
            jobs.popleft().cancel()

        mapper = self._mapper(len(previous.end.lanes))
        if not jobs:
            at_hand: Future[BatchWindow] = Future()
            at_hand.set_result(previous)
            jobs.append(self._submit(at_hand, mapper))
        for _ in range(len(jobs), self._depth(previous)):
            jobs.append(self._submit(jobs[-1].scheduled, mapper))
        return jobs[0].filled

    def after(self, previous: BatchWindow) -> BatchWindow:
        future = self.start(previous)
        try:
            return activity.patiently(future)
        except Exception:
            self.stop()  # The next call tries again.
            self.check()
            raise

    def stop(self) -> None:
        while self._jobs:
            self._jobs.pop().cancel()

    def close(self) -> None:
        """Returns at once, even if a step hangs."""
        self._is_closed = True
        if self._process == os.getpid():
            self.stop()
            for executor in (self._scheduler, self._fillers, *self._lane_pools.values()):
                executor.shutdown(wait=False, cancel_futures=True)
