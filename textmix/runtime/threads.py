"""The pool of threads that all pipelines of a process share."""

import collections
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from textmix.core.errors import TextmixError
from textmix.runtime import quotas

T = TypeVar("T")
_MAX_JOBS = 32  # Bounds a stream's buffers on a machine with many cores.
_REMOTE_READS = 32  # How many requests to an object store may be under way.
_PATIENCE = 0.05  # How many seconds a result may wait while further jobs are started.
_THIS_THREAD = threading.local()


def work_alone(is_alone: bool = True) -> None:
    """Has this thread run its jobs itself, with none ahead, as other lanes keep all cores busy."""
    _THIS_THREAD.is_alone = is_alone


def count() -> int:
    """Returns TEXTMIX_THREADS, or else the number of cores that this process may use."""
    if setting := os.environ.get("TEXTMIX_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise TextmixError(f"TEXTMIX_THREADS must be 1 or more, not {setting!r}.")
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, quotas.core_limit() or cores)


def lookahead(share: float) -> int:
    """Returns how many jobs a stream with this share of all the work keeps in flight.

    That is its share of the cores, rounded, and one more so that no core waits for the reader.
    """
    return min(math.floor(count() * share + 0.5) + 1, _MAX_JOBS)


@functools.cache
def _pool(size: int, process: int, job: str = "steps") -> ThreadPoolExecutor:
    """A forked process inherits no threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(size, thread_name_prefix=f"textmix-{job}")


def _submit(pool: ThreadPoolExecutor, job: Callable[[], T]) -> Future[T]:
    try:
        return pool.submit(job)
    except RuntimeError:  # The main thread has ended, and another one still reads.
        done: Future[T] = Future()
        done.set_result(job())
        return done


def read_depth(share: float, remote: bool) -> int:
    """Returns how many chunks a stream with this share of all the work starts ahead."""
    return max(lookahead(share), math.ceil(_REMOTE_READS * share) if remote else 1)


class _Deferred(Future[T]):
    """A job that the thread which asks for its result runs itself."""

    def __init__(self, job: Callable[[], T]):
        super().__init__()
        self._job = job

    def result(self, timeout: float | None = None) -> T:
        return self._job()


def read_ahead(job: Callable[[], T], remote: bool) -> Future[T]:
    """Starts a job that reads. Such jobs wait for storage, so they have threads of their own."""
    if getattr(_THIS_THREAD, "is_alone", False) and not remote:
        return _Deferred(job)
    size = max(count(), _REMOTE_READS) if remote else count()
    return _submit(_pool(size, os.getpid(), "reads"), job)


def in_background(job: Callable[[], T]) -> Callable[[], T]:
    """Starts a job that may wait for other jobs, and returns what gives its result.

    If no thread has taken it up by then, the caller runs it. So no such job waits for a thread.
    """
    future = _submit(_pool(count(), os.getpid(), "background"), job)
    return lambda: job() if future.cancel() else future.result()


def in_parallel(
    jobs: Iterable[tuple[Callable[[], T], Any]], depth: int, pool: ThreadPoolExecutor | None = None
) -> Iterator[tuple[T, Any]]:
    """Runs (job, tag) pairs ahead of the reader, and yields (result, tag) in order.

    A job must not wait for another job. An error in `jobs` is raised in its turn.
    """
    if getattr(_THIS_THREAD, "is_alone", False) and pool is None:
        yield from ((job(), tag) for job, tag in jobs)
        return
    pool = pool or _pool(count(), os.getpid())
    flying: collections.deque[tuple[Future[T], Any]] = collections.deque()
    waiting = iter(jobs)
    failure: Exception | None = None
    delivered = 0
    try:
        while True:
            # Starting with one job brings the first result soonest, and wastes least if the
            # reader stops.
            deadline = time.monotonic() + _PATIENCE
            while failure is None and len(flying) <= min(depth, delivered // 2):
                if flying and flying[0][0].done() and time.monotonic() > deadline:
                    break
                try:
                    job, tag = next(waiting)
                    flying.append((_submit(pool, job), tag))
                except Exception as error:
                    failure = error
            if not flying:
                break
            future, tag = flying.popleft()
            delivered += 1
            yield future.result(), tag
    finally:
        for future, _ in flying:
            future.cancel()
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure
