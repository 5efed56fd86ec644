"""Runs the jobs of a build on this machine: one for each core at once, under one progress bar."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

import tqdm

from textmix.cache.build import planning
from textmix.cache.build.jobs import Job, Progress, Runner
from textmix.cache.build.publishing import TaskBuild, explained
from textmix.core.errors import TextmixError
from textmix.runtime import processes, settings, threads

Queue = dict[TaskBuild, list[Job]]  # The jobs to run, for each task.


def _serve(channel: processes.Channel) -> None:
    """A worker's life. A task comes before the first of its jobs."""
    while True:
        message = channel.receive()
        if not isinstance(message, Job):
            runner = Runner(*message)
            continue
        runner.run(message, channel.send)
        channel.send(None)


def _needs_processes(build: TaskBuild, jobs: list[Job]) -> bool:
    """Python steps hold the interpreter, so only processes run them side by side."""
    python_bytes = sum(job.size for job in jobs if build.plans[job.split].has_python)
    return python_bytes > planning.PYTHON_JOB_BYTES and settings.can_send(build.task)


class _Pool(contextlib.ExitStack):
    """What the threads of a build share. Each thread starts a process if a job needs one."""

    def __init__(self, queue: Queue, lanes: int):
        super().__init__()
        self.is_stopped = False
        self.runners = {
            build: build.runner(lanes)
            for build, jobs in queue.items()
            if lanes == 1 or not _needs_processes(build, jobs)
        }
        total = sum(job.size for jobs in queue.values() for job in jobs)
        # Other jobs keep the cores busy beside a small one, so handing on its blocks only costs.
        self._small_bytes = total // (2 * lanes) if lanes > 1 else -1
        self._bar = self.enter_context(
            tqdm.tqdm(total=total, desc="Caching", unit="B", unit_scale=True, delay=1, disable=None)
        )
        self._this_thread = threading.local()
        self._lock = threading.Lock()

    def _advance(self, size: int) -> None:
        with self._lock:
            self._bar.update(size)

    def _run_in_process(self, build: TaskBuild, job: Job, progress: Progress) -> None:
        thread = self._this_thread
        if not hasattr(thread, "worker"):
            worker = processes.Worker(_serve, environment={"TEXTMIX_THREADS": "1"})
            thread.worker = self.enter_context(worker)
            thread.build = None
        if thread.build is not build:
            thread.worker.send((build.task, build.listed))
            thread.build = build
        thread.worker.send(job)
        while (size := thread.worker.receive()) is not None:
            progress(size)

    def run(self, build: TaskBuild, job: Job) -> None:
        reported = 0

        def progress(size: int) -> None:
            nonlocal reported
            if self.is_stopped:
                raise TextmixError("Another job failed.")
            reported += size
            self._advance(size)

        with explained(job.task, job.folder):
            if build not in self.runners:
                self._run_in_process(build, job, progress)
            else:
                threads.work_alone(job.size <= self._small_bytes)
                self.runners[build].run(job, progress)
        self._advance(job.size - reported)


def run(queue: Queue, finish: Callable[[TaskBuild], None]) -> None:
    """Runs all jobs, and calls `finish` for each task as soon as its last one is done."""
    left = {build: len(jobs) for build, jobs in queue.items()}
    for build in queue:
        if not left[build]:
            finish(build)

    lanes = max(1, min(threads.count(), sum(left.values())))
    with _Pool(queue, lanes) as pool, ThreadPoolExecutor(lanes) as executor:
        builds_by_future = {
            executor.submit(pool.run, build, job): build
            for build, jobs in queue.items()
            for job in jobs
        }
        try:
            for future in as_completed(builds_by_future):
                future.result()
                build = builds_by_future[future]
                left[build] -= 1
                if not left[build]:
                    pool.runners.pop(build, None)  # It holds the source's listing.
                    finish(build)
        finally:
            pool.is_stopped = True
            executor.shutdown(cancel_futures=True)
