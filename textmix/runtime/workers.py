"""Worker processes that run a task's steps on blocks.

A worker has no position: it gets a block, and returns a block. So the results do not depend on how
many there are, and the job of one that dies is simply run again.
"""

import collections
import itertools
import math
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa
from absl import logging

from textmix.core import projection
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.runtime import activity, processes, settings, shared_memory, threads

_MAX_RESTARTS = 3
_RESTART_SECONDS = 600


class _Job(NamedTuple):
    """What a worker is asked to do.

    Attributes:
      plan: The number of the plan whose steps it runs.
      make_plan: A pickled function that gives that plan, unless the worker has it.
      shared: The entries of `Workers.shared` that the worker has not got yet.
      first: The index of the first step.
      block: The examples.
      unused: The regions of the worker's memory that the parent is done with.
    """

    plan: int
    make_plan: bytes | None
    shared: dict[Any, Any]
    first: int
    block: shared_memory.Parcel
    unused: list[tuple[int, int]]


def _packed(sender: shared_memory.Sender, block: Block) -> shared_memory.Parcel:
    data = pa.concat_arrays([block.data])  # A slice would bring all its parent's values along.
    return sender.pack((data, block.meta, block.tally))


def _unpacked(receiver: shared_memory.Receiver, parcel: shared_memory.Parcel) -> Block:
    data, meta, tally = receiver.unpack(parcel)
    return Block(data, meta.copy(), tally.copy())


def _serve(channel: processes.Channel) -> None:
    if threads.count() == 1:
        threads.work_alone()
    receiver = shared_memory.Receiver(channel.receive_descriptor())
    sender = shared_memory.Sender(channel.receive_descriptor())
    makers: dict[int, bytes] = {}
    plans: dict[int, Any] = {}
    shared: dict[Any, Any] = {}
    while True:
        job = channel.receive()
        sender.take_back(job.unused)
        shared |= job.shared
        if job.make_plan:
            makers[job.plan] = job.make_plan
        try:
            if job.plan not in plans:
                plans[job.plan] = pickle.loads(makers[job.plan])(shared)
            block = plans[job.plan].run_job(job.first, _unpacked(receiver, job.block))
            parcel = _packed(sender, block)
        except Exception as error:
            channel.send_error(error)
        else:
            del block
            channel.send((parcel, receiver.unused()))


class _Process:
    """One life of a worker, and what it has been told."""

    def __init__(self, cores: int):
        environment = {"TEXTMIX_THREADS": str(cores), projection.RECORD_VARIABLE: projection.RECORD}
        self.worker = processes.Worker(_serve, environment=environment)
        self._files = [shared_memory.nameless_file(), shared_memory.nameless_file()]
        self._sender = shared_memory.Sender(self._files[0].fileno())
        self._receiver = shared_memory.Receiver(self._files[1].fileno())
        for file in self._files:
            self.worker.send_descriptor(file.fileno())
        self._known_plans: set[int] = set()
        self._known_keys: set[Any] = set()

    def run(self, remote: "Remote", shared: dict[Any, Any], first: int, block: Block) -> Block:
        make_plan = None
        news = {}
        if remote.number not in self._known_plans:
            make_plan = remote.pickled()
            news = {key: shared[key] for key in set(shared) - self._known_keys}

        parcel = _packed(self._sender, block)
        self.worker.send(
            _Job(remote.number, make_plan, news, first, parcel, self._receiver.unused())
        )
        self._known_plans.add(remote.number)
        self._known_keys.update(news)

        result, unused = self.worker.receive()
        self._sender.take_back(unused)
        return _unpacked(self._receiver, result)

    def close(self) -> None:
        self.worker.close()
        for file in self._files:
            file.close()


class Workers:
    """Some worker processes. They start with the first job.

    Attributes:
      shared: What every function that makes a plan gets, in the worker. Entries are only added.
    """

    def __init__(self, count: int, shared: dict[Any, Any]):
        self.count = count
        self.shared = shared
        self.pool = ThreadPoolExecutor(count, "textmix-worker")
        self._cores = max(threads.count() // count, 1)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._processes: list[_Process] = []
        self._deaths: collections.deque[float] = collections.deque(maxlen=_MAX_RESTARTS + 1)
        self._is_closed = False

    def remote(self, make_plan: Callable[[dict[Any, Any]], Any], label: str) -> "Remote":
        """Returns what runs the jobs of the plan that a function makes in each worker."""
        return Remote(self, next(self._numbers), make_plan, label)

    def _take(self) -> _Process:
        with self._lock:
            if self._is_closed:
                raise TextmixError("This Loader is closed. Make a new one.")
            while len(self._processes) < self.count:
                self._processes.append(_Process(self._cores))
                self._idle.put(self._processes[-1])
        return self._idle.get_nowait()  # The pool has as many threads as there are processes.

    def _bury(self, process: _Process, error: processes.WorkerDied, label: str) -> None:
        with self._lock:
            self._processes.remove(process)
        process.close()
        if self._is_closed:
            return

        now = time.monotonic()
        self._deaths.append(now)
        if len(self._deaths) > _MAX_RESTARTS and now - self._deaths[0] < _RESTART_SECONDS:
            raise TextmixError(
                f"{label}{error} Workers were started again {_MAX_RESTARTS} times. Run with "
                "workers=0 to see what ends them."
            ) from error
        logging.warning("%s Starting it again, with the same job.", error)

    def run(self, remote: "Remote", first: int, block: Block) -> Block:
        while True:
            process = self._take()
            try:
                result = process.run(remote, self.shared, first, block)
            except processes.WorkerDied as error:
                self._bury(process, error, remote.label)
                continue
            except BaseException:
                self._idle.put(process)
                raise
            self._idle.put(process)
            return result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.worker.kill()
        self.pool.shutdown(cancel_futures=True)
        while self._processes:
            self._processes.pop().close()


class Remote:
    """Runs one task's jobs in the workers. See `Plan.remote`."""

    def __init__(
        self, workers: Workers, number: int, make_plan: Callable[[dict[Any, Any]], Any], label: str
    ):
        self.number = number
        self.label = label
        self._workers = workers
        self._make_plan = make_plan

    def pickled(self) -> bytes:
        return settings.dumps(self._make_plan)

    def run(self, first: int, block: Block, names: list[str]) -> Block:
        """Runs the steps from an index on. The names are theirs, for a caller who waits long."""
        with activity.doing(f"{self.label}one of the steps {names}, in a worker,"):
            return self._workers.run(self, first, block)

    def in_parallel(
        self, jobs: Iterable[tuple[Callable[[], Block], Any]], share: float
    ) -> Iterator[tuple[Block, Any]]:
        """Like `threads.in_parallel`, for a stream with this share of the work."""
        depth = math.ceil(2 * self._workers.count * share)
        return threads.in_parallel(jobs, depth, self._workers.pool)
