"""Runs cache jobs: on this machine's cores, or on Apache Beam."""

import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import tqdm

from textmix.cache import jobs as cache_jobs
from textmix.cache.jobs import Job
from textmix.definitions import base
from textmix.definitions.protocols import TaskDefinition
from textmix.engine import threads
from textmix.engine.errors import TextmixError, import_extra
from textmix.reading.chunks import Listing


def run_here(
    task: TaskDefinition, jobs: Sequence[Job], listings: Mapping[str, Listing | None]
) -> None:
    """Each job reads and writes on a thread of its own. All share the pool for their steps."""
    lanes, stopped = max(1, min(threads.count(), len(jobs))), threading.Event()
    bar = tqdm.tqdm(total=len(jobs), desc=f"Caching {task.name}", unit="job", delay=1, disable=None)
    examples = [0] * len(jobs)

    def progress_of(index: int) -> Callable[[int], None]:
        def progress(count: int) -> None:
            if stopped.is_set():
                raise TextmixError("Another job failed.")
            examples[index] += count
            bar.set_postfix_str(f"{sum(examples):,} examples", refresh=False)
            bar.update(0)

        return progress

    with bar, ThreadPoolExecutor(lanes) as pool:
        futures = [
            pool.submit(cache_jobs.run, task, job, listings[job.split], lanes, progress_of(index))
            for index, job in enumerate(jobs)
        ]
        try:
            for future in as_completed(futures):
                future.result()
                bar.update()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


def _run_on_worker(job: Job, modules: Sequence[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    cache_jobs.run(base.find(job.task), job)


def run_on_beam(jobs: Sequence[Job], options: Sequence[str], modules: Sequence[str]) -> None:
    """Workers find the task by name, after they import the modules."""
    beam = import_extra("apache_beam", "beam")
    settings = beam.options.pipeline_options.PipelineOptions(list(options))
    with beam.Pipeline(options=settings) as pipeline:
        _ = pipeline | beam.Create(jobs, reshuffle=True) | beam.Map(_run_on_worker, list(modules))
