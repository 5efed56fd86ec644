"""Runs the jobs of a build on Apache Beam. Workers find each task by name."""

import importlib
import threading
import uuid
from collections.abc import Sequence
from typing import Any

from textmix.cache import identity
from textmix.cache.build.jobs import Job, Runner
from textmix.cache.build.pool import Queue
from textmix.core import providers
from textmix.core.errors import TextmixError, import_extra
from textmix.definitions import TaskDefinition
from textmix.runtime import settings

_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"

# A worker's runner, by its build and task. Dask makes the function anew for each job.
_RUNNERS: dict[tuple[str, str], Runner] = {}
_MOST_RUNNERS = 8
_LOCK = threading.Lock()


class _Worker:
    """Runs jobs with the launcher's settings and its list of files, but not its credentials."""

    def __init__(self, queue: Queue, modules: Sequence[str]):
        self._build = uuid.uuid4().hex
        self._modules = list(modules)
        self._settings = settings.Settings.capture().without_credentials()
        self._listed = {build.task.name: build.listed for build in queue}
        self._fingerprints = {build.task.name: build.fingerprint for build in queue}

    def _new_runner(self, name: str) -> Runner:
        self._settings.apply()
        for module in self._modules:
            importlib.import_module(module)
        self._settings.apply()  # The launcher's overrides win over those that a module sets.

        task = providers.find(name)
        assert isinstance(task, TaskDefinition)
        if changes := identity.changed_steps(self._fingerprints[name], identity.of_steps(task)):
            raise TextmixError(
                f"Task {name!r} is another one on a worker than on the launcher: "
                f"{'; '.join(changes)}. Give the workers the same code, and restart those that "
                "have imported an earlier one."
            )
        return Runner(task, self._listed[name])

    def run(self, job: Job) -> None:
        with _LOCK:
            runner = _RUNNERS.get((self._build, job.task)) or self._new_runner(job.task)
            _RUNNERS[self._build, job.task] = runner
            if len(_RUNNERS) > _MOST_RUNNERS:
                del _RUNNERS[next(iter(_RUNNERS))]
        runner.run(job)


def _parsed(beam: Any, flags: Sequence[str]) -> Any:
    """Adds what Dask needs. Beam knows no short name for it, and puts 128 jobs on one worker."""
    options = beam.options.pipeline_options
    flags = list(flags)
    runner = options.PipelineOptions(flags).view_as(options.StandardOptions).runner or ""
    if runner.rpartition(".")[2].lower() in ("dask", "daskrunner"):
        import_extra("distributed", "dask")
        importlib.import_module(_DASK_RUNNER.rpartition(".")[0])
        flags.append(f"--runner={_DASK_RUNNER}")
        if not any(flag.startswith(("--dask_partition_size", "--dask_npart")) for flag in flags):
            flags.append("--dask_partition_size=1")
    return options.PipelineOptions(flags)


def run(queue: Queue, flags: Sequence[str], modules: Sequence[str]) -> None:
    beam = import_extra("apache_beam", "beam")
    jobs = [job for task_jobs in queue.values() for job in task_jobs]
    if not jobs:
        return
    worker = _Worker(queue, modules)
    with beam.Pipeline(options=_parsed(beam, flags)) as pipeline:
        _ = pipeline | beam.Create(jobs, reshuffle=True) | "Cache" >> beam.Map(worker.run)
