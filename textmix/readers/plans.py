"""A plan is a stream of blocks that can be resumed, with the steps that are still to be run."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from textmix.core import specs
from textmix.core.blocks import PLACE, Block, Count
from textmix.core.errors import EmptyStreamError, TextmixError
from textmix.core.steps import Schema, Step, StreamTransform, Transform, describe
from textmix.core.streams import Opener, State, Stream, closed_at_exit
from textmix.fingerprints.tasks import Fingerprints
from textmix.readers.chunks import Location
from textmix.runtime import activity, threads
from textmix.runtime.workers import Remote

_DROPS = (Count.FILTERED, Count.OVERLONG, Count.EXCLUDED)


@dataclasses.dataclass(frozen=True)
class EmptyStreak:
    """What a stream has passed and dropped since it last gave an example."""

    passes: int = 0
    dropped: int = 0

    def after(self, amounts: np.ndarray) -> EmptyStreak:
        """Adds the amount of each `Count` of a block that had no example."""
        dropped = sum(int(amounts[kind]) for kind in _DROPS)
        dropped = max(dropped, int(amounts[Count.READ]))  # A subset counts no loss.
        return EmptyStreak(self.passes + int(amounts[Count.PASSES]), self.dropped + dropped)

    def check(self, plan: Plan) -> None:
        """Raises, where steps that drop every example would else spin for ever."""
        enough_passes = 0 if self.dropped >= 10_000 else 1000  # A random filter may yet keep one.
        if plan.endless and self.passes >= max(2 * plan.patience, enough_passes):
            steps = [step.name for step in plan.steps]
            raise EmptyStreamError(
                f"{plan.label}every example is dropped, so it cannot repeat endlessly. Check its "
                f"filters, lengths and `exclude`. The steps are {steps}."
            )


class Checkpoint(NamedTuple):
    """Where an iterator over a plan was: the format of its state, that state, and `Plan.origin`."""

    version: int
    state: State = None
    origin: State = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """A stream of blocks and the steps that follow it. Neighbouring steps run as one job.

    Attributes:
      start: Opens the stream before `steps`.
      schema: That of the examples after `steps`.
      steps: What is still to be done to the stream.
      label: Starts each error message, such as "Task 'a', split 'train': ".
      locate: Says where an example is, from its place.
      share: The part of the whole pipeline's work that this stream does.
      nondeterminism: Why the stream cannot be resumed exactly, if it cannot.
      tasks: The names that the task indices in blocks stand for.
      batch_size: Set if every block is a whole number of batches.
      per_example: Whether `start` reads a `tf.data.Dataset`, one example at a time.
      endless: Whether the stream repeats for ever.
      patience: How many epochs in a row may give this lane nothing, though the task has examples.
      remote: Runs the jobs in worker processes, if there are any.
      fingerprints: Gives all that decides the examples, for a saved state.
      origin: The orders and defaults with which the stream began. A checkpoint stores them.
      restore: Takes this plan and a checkpoint that has another origin. It gives the plan that
        goes on from there, and the state at which to open that.
    """

    start: Opener
    schema: Schema
    steps: tuple[Transform, ...] = ()
    label: str = ""
    locate: Callable[[int], Location | None] | None = None
    share: float = 1.0
    nondeterminism: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    batch_size: int | None = None
    per_example: bool = False
    endless: bool = False
    patience: int = 1
    remote: Remote | None = None
    fingerprints: Callable[[], Fingerprints] = Fingerprints
    origin: State = None
    restore: Callable[[Plan, Checkpoint], tuple[Plan, State]] | None = None

    def then(self, *transforms: Transform) -> Plan:
        if not transforms:
            return self

        reasons = [
            f"{self.label}step {step.name!r} {step.nondeterminism}"
            for step in transforms
            if isinstance(step, Step) and step.nondeterminism
        ]
        return dataclasses.replace(
            self,
            steps=(*self.steps, *transforms),
            schema=transforms[-1].schema,
            nondeterminism=(*self.nondeterminism, *reasons),
        )

    def sealed(self) -> Plan:
        """Returns the same stream with no steps left, to which others may be added."""
        return dataclasses.replace(self, start=self.open, steps=(), remote=None)

    def restored(self, checkpoint: Checkpoint) -> tuple[Plan, State]:
        """Returns the plan that goes on from a checkpoint, and the state at which to open it."""
        is_own = checkpoint.origin is not None and checkpoint.origin == self.origin
        if is_own or self.restore is None:
            return self, checkpoint.state
        return self.restore(self, checkpoint)

    def open(self, state: State = None) -> Stream:
        opener = self.start
        for index, transform in enumerate(self.steps):
            if isinstance(transform, StreamTransform):
                opener = transform.wrap(opener, self.share)
            elif index == 0 or isinstance(self.steps[index - 1], StreamTransform):
                opener = functools.partial(self._through_job, opener, index)
        return closed_at_exit(opener(state))

    def _through_job(self, opener: Opener, first: int, state: State) -> Stream:
        run: Callable[[Block], Block] = functools.partial(self.run_job, first)
        if self.remote:
            names = [step.name for step in self._job_steps(first)]
            run = functools.partial(self.remote.run, first, names=names)

        jobs = ((functools.partial(run, block), after) for block, after in opener(state))
        if self.remote:
            results = self.remote.in_parallel(jobs, self.share)
        else:
            results = threads.in_parallel(jobs, threads.lookahead(self.share))

        streak = EmptyStreak()
        for block, after in closed_at_exit(results):
            if len(block):
                streak = EmptyStreak()
            else:
                amounts = np.bincount(block.tally[:, 2], block.tally[:, 3], len(Count))
                streak = streak.after(amounts)
                streak.check(self)
            yield block, after

    def _job_steps(self, first: int) -> list[Any]:
        return list(itertools.takewhile(lambda step: isinstance(step, Step), self.steps[first:]))

    def run_job(self, first: int, block: Block) -> Block:
        """Runs the steps from an index up to the next stage."""
        return self.run(self._job_steps(first), block)

    def run(self, steps: Sequence[Step], block: Block) -> Block:
        """Runs steps on some of this plan's examples. An error names the step and the example."""
        for step in steps:
            if not len(block):
                return block.with_data(specs.empty(steps[-1].schema.spec))
            try:
                with activity.doing(f"{self.label}step {step.name!r}"):
                    block = step.run(block)
            except (Exception, SystemExit) as error:  # An exit would look like the end of the run.
                raise self._blame(step, block, error) from error
        return block

    def _blame(self, step: Step, block: Block, error: BaseException) -> TextmixError:
        """Finds the first example on which a step fails, by halving the block."""
        while len(block) > 1:
            for half in block.split(len(block) // 2):
                try:
                    step.run(half)
                except (Exception, SystemExit) as narrower:
                    block = half
                    error = narrower
                    break
            else:
                break

        where = self.where(block.meta[0, PLACE]) if len(block) == 1 else self.label
        return TextmixError(f"{where}step {step.name!r} failed: {describe(error)}")

    def where(self, place: int) -> str:
        """Returns how a message about one example starts."""
        location = self.locate(int(place)) if self.locate else None
        return f"{self.label}{location}: " if location else self.label
