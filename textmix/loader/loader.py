"""The loader: batches that can be resumed exactly, on any number of hosts."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from textmix import files
from textmix.compiler import arguments as dataset_arguments
from textmix.compiler.resources import HostResources
from textmix.converters.base import FeatureConverter
from textmix.core import providers
from textmix.core.errors import TextmixError, check_positive
from textmix.core.shards import ShardInfo
from textmix.guards import start_checks
from textmix.loader import (
    arguments,
    batch_windows,
    caches,
    list_checks,
    passes,
    restoring,
    saves,
    searching,
    starting,
    states,
    statistics,
    steering,
    tracing,
)
from textmix.loader.batch_windows import BatchWindow
from textmix.loader.log import Change
from textmix.loader.prefetching import Prefetcher
from textmix.loader.repeated_calls import RepeatedCalls
from textmix.loader.runs import as_json
from textmix.loader.timelines import Point, Timeline
from textmix.loader.tracing import Segment
from textmix.readers.exclusions import Exclusions, as_texts
from textmix.registry.mixture import Mixture
from textmix.registry.task import Task
from textmix.runtime.workers import Workers
from textmix.vocabularies.feature import Feature


class _Cursor(NamedTuple):
    """Where a loader is. A step replaces it at once, so no one ever sees half a step.

    Attributes:
      window, offset: The batches at hand, and how many of them are given.
      final: Once a finite run has ended, the point that counts what came after its last row.
    """

    window: BatchWindow
    offset: int = 0
    final: Point | None = None

    @property
    def timeline(self) -> Timeline:
        return self.window.timeline

    @property
    def step(self) -> int:
        return self.window.start.step + self.offset

    def point(self) -> Point:
        return self.window.point(self.offset)


class Loader:
    """Iterates over dicts of NumPy arrays: this host's slice of each global batch.

    The global batches are the same on any number of hosts that divides the batch size.

    Args:
      name: A registered name, a Task or a Mixture.
      split: The split to read.
      sequence_length: The most tokens of each feature, or a number for the one token feature.
      batch_size: The rows of a global batch.
      feature_converter: Makes the model's features. Without one, the output features are packed.
      shuffle: Whether to shuffle, anew in each epoch.
      seed: Fixes the order and every random step. All hosts give the same.
      num_epochs: None is endless. In a finite run every host makes as many steps, with rows of
        padding where it has no more data.
      shard_info: This host's index, and the number of hosts.
      lanes: How many schedules each fill a slice of the batch. The default is 1 if the hosts can
        cheaply share an index of every task, and else the number of hosts. A restore takes it
        from the save.
      use_cached: Whether to read the tasks' caches.
      any_host: In a finite run, every host calls this at each step with whether it has data, and
        it returns whether any has. Without it, a host that runs out schedules the others' lanes.
      workers: How many processes run the tasks' steps. With 0, threads of this process do.
        The batches and the states are the same for every number.
      task_ids: Whether batches have `task_ids`: for each target position an index into
        `task_names`, or -1 on padding.
    """

    def __init__(
        self,
        name: str | Task | Mixture,
        split: str = "train",
        *,
        sequence_length: Mapping[str, int] | int,
        batch_size: int,
        feature_converter: FeatureConverter | None = None,
        shuffle: bool = True,
        seed: int = 0,
        num_epochs: int | None = None,
        shard_info: ShardInfo | None = None,
        lanes: int | None = None,
        use_cached: bool = False,
        any_host: Callable[[bool], bool] | None = None,
        workers: int = 0,
        task_ids: bool = False,
    ):
        if seed is None:
            raise TextmixError("A Loader needs a seed, the same on every host and every restart.")
        provider = providers.find(name)
        given = dataset_arguments.checked(
            split,
            dataset_arguments.lengths_by_feature(provider, sequence_length),
            shuffle=shuffle,
            seed=seed,
            num_epochs=num_epochs,
            shard_info=shard_info,
            use_cached=use_cached,
        )

        listed: files.Listed = {}
        worker_count = arguments.checked_step("workers", workers)
        self._workers = Workers(worker_count, listed) if worker_count else None
        resources = HostResources(listed, self._workers)
        timeline, point = starting.start(
            provider, feature_converter, given, batch_size, lanes, resources
        )
        if task_ids:
            tracing.check_task_ids(point.engine)

        self._fresh = timeline.run
        self._stated_lanes = lanes
        self._any_host = any_host
        self._lock = threading.RLock()
        self._prefetcher = Prefetcher(bool(task_ids))
        self._logbook = statistics.Logbook()
        self._caches = caches.Watch()
        self._restore_count = 0
        self._saver = saves.Saver(self.shard_info)
        self._repeated_calls = RepeatedCalls(timeline.log, point.step)
        self._known_end: tuple[Timeline | None, int] = None, 0
        self._now = _Cursor(BatchWindow(timeline, point, point))

    @property
    def step(self) -> int:
        """The number of batches given so far, which is the index of the next."""
        return self._now.step

    @property
    def restore_count(self) -> int:
        """How often it has been restored. An adapter compares the hosts' states after each."""
        return self._restore_count

    @property
    def task_names(self) -> tuple[str, ...]:
        """The names of the tasks, sorted. The values of `task_ids` are indices into them."""
        return self._fresh.task_names

    @property
    def shard_info(self) -> ShardInfo:
        """This host's index, and the number of hosts."""
        return self._fresh.arguments.shard

    @property
    def batch_size(self) -> int:
        """The rows of the next global batch."""
        return self._now.point().phase.batch_size

    @property
    def sequence_length(self) -> dict[str, int]:
        """The most tokens of each feature, in the next batch."""
        return dict(self._now.point().phase.sequence_length)

    @property
    def output_features(self) -> Mapping[str, Feature]:
        """The features of the task or mixture, with their vocabularies."""
        return self._fresh.provider.output_features

    @property
    def feature_converter(self) -> FeatureConverter | None:
        """What makes the model's features. None if the output features are only packed."""
        return self._fresh.converter

    @property
    def may_end(self) -> bool:
        """Whether the batches can run out, as they do with `num_epochs`."""
        return self._now.window.start.engine.may_end

    @property
    def starts_with_all_lanes(self) -> bool:
        """Whether this host schedules every lane of a new run, so that its state alone resumes it.

        A restore does not change the answer, although it takes the lanes from the save.
        """
        return len(self._fresh.own_lanes) == self._fresh.lanes

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> dict[str, np.ndarray]:
        self._prefetcher.check()
        before = after = None
        try:
            with self._lock:
                before = self._now
                batch, after = self._after(before)
                self._now = after
            return batch
        except BaseException:
            if before and self._now is after:  # Interrupted before the caller had the batch.
                self._now = before
            raise

    def _after(self, now: _Cursor) -> tuple[dict[str, np.ndarray], _Cursor]:
        """Returns the batch at a cursor, and the cursor after it."""
        if now.step == 0:
            with files.pinned(dict(self._fresh.resources.listed)):
                start_checks.check(self._fresh.provider, self._fresh.arguments.split)
            list_checks.check_names(now.timeline.run, now.window.start.phase, self.task_names)

        window = now.window
        offset = now.offset
        if offset == window.steps:
            self._caches.before_batch(window.timeline.run, window.end.phase)
            window = self._prefetcher.after(window)
            offset = 0

        if self._has_ended(window, offset):
            final = window.point(offset + 1)
            self._now = now._replace(final=final)
            self._logbook.finish(final)
            if now.step == 0:
                logging.warning("%sthe run has ended before its first batch.", final.engine.label)
            raise StopIteration

        if offset == 0:
            self._prefetcher.start(window)
            self._logbook.note(window.end)
            if window.timeline.is_due_for_snapshot(window.start.step, window.end.step):
                self._remember(window.timeline, window.end)
        return window.batch(offset), _Cursor(window, offset + 1)

    def _has_ended(self, window: BatchWindow, offset: int) -> bool:
        has_rows = offset < window.live_steps
        if self._any_host and window.start.engine.may_end:
            return not self._any_host(has_rows)
        return not has_rows and window.start.step + offset >= self._end_of_others(window.timeline)

    def _end_of_others(self, timeline: Timeline) -> int:
        if self._known_end[0] is not timeline:
            run = timeline.run
            others = [lane for lane in range(run.lanes) if lane not in run.own_lanes]
            self._known_end = timeline, timeline.end(others)
        return self._known_end[1]

    def _remember(self, timeline: Timeline, point: Point) -> None:
        timeline.remember(point.step, point.phase, point.states())

    def _go_to(self, timeline: Timeline, point: Point) -> None:
        self._now = _Cursor(BatchWindow(timeline, point, point))
        self._prefetcher.stop()

    def _point_at(self, now: _Cursor, step: int) -> Point:
        """Returns where this host's lanes are before a step. It must be within the run."""
        timeline = now.timeline
        self._remember(timeline, now.point())
        point = timeline.point_at(step, timeline.run.own_lanes)
        if point.last_rows < step:
            end = max(point.last_rows, self._end_of_others(timeline))
            if end < step:
                raise TextmixError(f"Cannot reach step {step}: the run ends after {end} steps.")
        self._remember(timeline, point)
        return point

    def seek(self, step: int) -> None:
        """Makes `step` the next batch. Later batches come with the same changes as before.

        It schedules the steps from the nearest earlier point that this loader has seen. For
        tasks that are indexed, that reads no tokens.
        """
        step = arguments.checked_step("step", step)
        self._prefetcher.check()
        with self._lock:
            timeline = self._now.timeline
            point = self._point_at(self._now, step)
            self._go_to(timeline, timeline.opened(step, point.phase, point.states()))

    def start_next_pass(self) -> None:
        """Starts again at step 0, in a new order if the loader shuffles. Every host calls it.

        The last rates and shapes stay, and the statistics start from zero.
        """
        self._prefetcher.check()
        with self._lock:
            self._go_to(*passes.next_pass(self._now.timeline, self._now.point().phase))

    def explain(self, step: int | None = None) -> list[Segment]:
        """Returns the segments of this host's part of a batch, by default the last one given.

        An earlier or later batch is scheduled again, as `seek` would. The loader's position stays.
        """
        with self._lock:
            now = self._now
            if step is None and not now.step:
                raise TextmixError("The loader has given no batch yet. Name a step: explain(0).")
            step = now.step - 1 if step is None else arguments.checked_step("step", step)
            tracing.refuse_untraceable(now.window.start.engine, "Tracing rows to their tasks")

            timeline = now.timeline
            start = now.window.start
            placed = now.window.placed
            if not start.step <= step < now.step:
                start = self._point_at(now, step)
                placed, after = timeline.moved(start, 1)
                if after.last_rows <= step and self._end_of_others(timeline) <= step:
                    raise TextmixError(f"There is no step {step}: the run ends after {step} steps.")

        rows = timeline.run.own_rows(start.phase)
        segments = []
        for share in batch_windows.own_shares(timeline, start, placed, rows):
            chosen = np.flatnonzero(share.rows // len(rows) == step - start.step)
            segments += tracing.segments(start.engine, share, chosen, start.step, len(rows))
        return tracing.in_order(segments)

    def find(self, ids: Iterable[str | int], *, start: int = 0) -> list[Segment]:
        """Returns each place where one of some documents has been in the run so far, on any host.

        It schedules the steps from `start` on again. For indexed tasks, that reads no tokens.
        """
        documents = Exclusions.of(as_texts(ids))
        now = self._now
        start = arguments.checked_step("start", start)
        return searching.find(now.timeline, documents, range(start, now.step))

    def _change(self, change: Change) -> None:
        self._prefetcher.check()
        with self._lock:
            change = as_json(change)
            if self._repeated_calls.take(change, self._now.timeline.log, self.step):
                logging.warning("The restored state holds %s already, so it counts once.", change)
                return
            self._prefetcher.stop()  # Its threads would compete with the change.
            point = self._now.point()
            if "rates" in change:
                steering.check(point, change["rates"], self._now.timeline.run.lanes)
            self._go_to(*restoring.changed(self._now.timeline, point, change))

    def set_rates(self, rates: Mapping[str, float]) -> None:
        """Mixes at new rates, by task name, from the next batch on. A task not named pauses.

        Every host calls it at the same step. Each task continues where it was. The rates replace
        those of the present stage and any sub-mixtures, and later stages still begin. Where
        stages that do not begin at steps would spoil that, it raises.
        """
        self._change({"rates": arguments.checked_rates(rates, self._fresh.provider)})

    def set_shape(
        self,
        *,
        batch_size: int | None = None,
        sequence_length: Mapping[str, int] | int | None = None,
    ) -> None:
        """Changes the global batch size or the lengths, from the next batch on.

        Every host calls it at the same step. Saves keep the new shape, and a loader that is made
        with the old one restores them with no further argument.
        """
        change: dict[str, Any] = {}
        if batch_size is not None:
            check_positive("batch_size", batch_size)
            change["batch_size"] = int(batch_size)
        if sequence_length is not None:
            lengths = dataset_arguments.lengths_by_feature(self._fresh.provider, sequence_length)
            change["sequence_length"] = arguments.checked_lengths(lengths)
        if not change:
            raise TextmixError("set_shape needs a batch_size, a sequence_length, or both.")
        self._change(change)

    def skip(self, steps: int) -> None:
        """Passes over the data of so many batches, as after a spike of the loss.

        Every host calls it at the same step. `step`, the stages and the statistics do not move.
        After a restore, a skip that the save already holds at this step is not made again.
        """
        if steps := arguments.checked_step("steps", steps):
            self._change({"skip": steps})

    def get_state(self) -> dict[str, Any]:
        """Returns this host's state as plain JSON data. A signal handler may call it."""
        now = self._now
        return states.state_of(now.timeline, now.point())

    def set_state(
        self,
        state: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
    ) -> None:
        """Continues from a state, or from a list of all hosts' states if their number changed.

        A state of other data or settings is refused. `ignore` may name "data", "preprocessors",
        "features" and "feature_converter", for a change that you know keeps the examples in place.

        With `allow_changes`, the mixture's name, rates, stages and tasks, the batch size, the
        lengths and the excluded documents may differ. Each task continues where it was, and a new
        one starts at its beginning. The newest version of each cache is taken in, and its added
        files come before any repeats.
        """
        self._prefetcher.check()
        saved = states.merged(state)
        with self._lock:
            timeline, point = restoring.restored(
                saved, self._fresh, self._stated_lanes, ignore, allow_changes
            )
            timeline.take_snapshots(self._now.timeline)
            self._caches = caches.Watch(saved.fingerprints if saved.step else ())
            self._repeated_calls = RepeatedCalls(timeline.log, point.step)
            starting.log_shared_work(timeline.run, point.engine)
            self._go_to(timeline, point)
            self._restore_count += 1

    def save(self, directory: files.PathLike) -> None:
        """Adds this host's state to a folder that all hosts share. Earlier saves stay.

        It raises if another host has saved this step with other data, arguments or changes.
        """
        state = self.get_state()
        digests = {
            digest for change in state["log"] for digest in change.get("exclude", {}).values()
        }
        for path, content in self._fresh.lists.unsaved(directory, digests).items():
            saves.write_file(path, content)
        self._saver.write(directory, state)

    def restore(
        self,
        directory: files.PathLike,
        *,
        step: int | None = None,
        missing_ok: bool = False,
        ignore: Collection[str] = (),
        allow_changes: bool = False,
    ) -> None:
        """Continues from the whole save that was written last, or from that of a step.

        With `missing_ok`, a run that has never finished a save starts afresh. `ignore` and
        `allow_changes` are those of `set_state`.
        """

        def needed(lanes: int) -> range:
            if self.may_end and not self._any_host:
                return range(lanes)  # A host that runs out then goes on from the others' states.
            if allow_changes and self._fresh.arguments.use_cached:
                return range(lanes)  # All lanes take in a newer version at one epoch.
            return dataclasses.replace(self._fresh, lanes=lanes).own_lanes

        folder = saves.Folder(directory)
        self._saver.begin_launch(folder)
        try:
            saved = folder.read(step, needed)
        except saves.NoSave as error:
            if missing_ok and error.is_fresh:
                logging.info("%s holds no save, so the run starts afresh.", directory)
                return
            raise
        self._fresh.lists.folders.append(directory)
        self.set_state(saved, ignore=ignore, allow_changes=allow_changes)

    def stats(self, *, all_hosts: bool = False) -> dict[str, Any]:
        """Returns what this host's batches have held since step 0.

        The keys are `step`, `padding` (a share of all positions) and `tasks`. Each task has
        `examples`, `tokens`, `epochs`, `max_epochs`, `tokens_cut`, `examples_without_loss`,
        `examples_split_off`, `examples_dropped` and `dropped_by_reason`. Hosts that share a lane
        each report an even part of its counts, so the hosts' figures add up.

        With `all_hosts`, the figures are those of the whole run. The host must make every lane.
        """
        now = self._now
        run = now.timeline.run
        if all_hosts and len(run.own_lanes) < run.lanes:
            raise TextmixError(
                f"This host makes {len(run.own_lanes)} of the run's {run.lanes} lanes, so it does "
                "not know the others' counts. Add up stats() over the hosts."
            )
        return statistics.summary(run, now.point(), now.final, all_hosts)

    def close(self) -> None:
        """Stops reading ahead. The state and the statistics can still be read."""
        self._prefetcher.close()
        if self._workers:
            self._workers.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
