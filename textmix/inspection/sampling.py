"""Runs a sample of a task through its own steps, one at a time, and keeps what each gave."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from textmix.compiler import provider_plan
from textmix.compiler import tasks as task_plan
from textmix.core import blocks, providers, specs, trimming
from textmix.core.blocks import Block
from textmix.core.steps import Schema, Step, Transform
from textmix.core.streams import Cursor
from textmix.preprocessors.pipeline import Pipeline
from textmix.readers import epochs
from textmix.readers.plans import Plan
from textmix.readers.requests import ReadRequest

_SAMPLE_BYTES = 32 << 20
_GROWTH = 8  # A sample grows by this factor, twice at most, where few examples come of it.
_COUNTED_SAMPLES = 25  # A stream of unknown length is counted up to this many samples.


@dataclasses.dataclass(frozen=True)
class Part:
    """A preprocessor, or the source, or the task's final trimming.

    Attributes:
      name: What the report calls it.
      pipeline: The task up to and with this part.
      transforms: The block steps that it added.
      reads: Whether it starts a stream, as the source and a step on a real dataset do.
    """

    name: str
    pipeline: Pipeline
    transforms: tuple[Transform, ...]
    reads: bool

    @property
    def slowness(self) -> str | None:
        """Why the part handles one example at a time, if it does."""
        if self.reads and self.pipeline.source(0).per_example:
            return "dataset" if self.pipeline.staged else "source"
        looping = any(isinstance(each, Step) and each.per_example for each in self.transforms)
        return "loop" if looping else None


@dataclasses.dataclass(frozen=True)
class Leg:
    """A sample on its way from a part that reads to the last part before the next such.

    Attributes:
      changes: Each transform, with the sample before it and after it.
      results: Each part, with the sample after it.
      read: How many examples the sample began with.
      whole: Whether they were all that there are.
      count: Counts all that there are, or gives None if they are too many.
    """

    changes: list[tuple[Transform, Block, Block]]
    results: list[tuple[Part, Block]]
    read: int
    whole: bool
    count: Callable[[], int | None]

    @property
    def block(self) -> Block:
        return self.results[-1][1]

    @property
    def schema(self) -> Schema:
        return self.results[-1][0].pipeline.schema


def is_opaque(task: Any) -> bool:
    """Returns whether a provider makes its dataset in a way of its own."""
    return not hasattr(task, "_steps") or providers.is_overridden(task, "get_dataset")


def _opaque_parts(task: Any, request: ReadRequest) -> list[Part]:
    plan = provider_plan.plan_for(task, request.wanting(trims=False))
    pipeline = Pipeline(lambda epoch: plan, plan.schema, shuffled=True)
    lengths = {k: n for k, n in (request.sequence_length or {}).items() if k in plan.schema.spec}
    trim = (trimming.trim_step(plan.schema, lengths),) if lengths and request.wanted.trims else ()
    return [
        Part("get_dataset", pipeline, (), True),
        Part("trim", pipeline.then(*trim), trim, False),
    ]


def parts_of(task: Any, request: ReadRequest) -> list[Part]:
    """Returns the parts of the same pipeline that `get_dataset` builds."""
    if is_opaque(task):
        return _opaque_parts(task, request)
    request.once((task.name, "EOS"), lambda: itertools.count(1))  # The report warns of it instead.
    pipeline = task_plan._origin(task, request)[0]
    parts = [Part("cache" if request.use_cached else "source", pipeline, pipeline.transforms, True)]

    def add(name: str, after: Pipeline) -> None:
        before = parts[-1].pipeline
        reads = len(after.staged) > len(before.staged)
        parts.append(Part(name, after, after.transforms[len(before.transforms) :], reads))

    steps = [] if request.use_cached else task._steps(True, None)
    for step in [*steps, *task._steps(False, request.sequence_length)]:
        step = task_plan._untrimmed(step, task) if request.wanted.keep_overlong else step
        add(step.name, parts[-1].pipeline.apply(step, request))
    add("trim", task_plan._finished(parts[-1].pipeline, task, request))
    return parts


def _through(plan: Plan, transform: Transform, block: Block) -> Block:
    """Applies a transform as a plan does, so that an error names the example."""
    alone = dataclasses.replace(plan, start=lambda state: iter([(block, None)]), steps=())
    found = [each for each, _ in alone.then(transform).open()]
    return blocks.concatenate(found) if found else Block.of(specs.empty(transform.schema.spec))


def _leg(parts: list[Part], request: ReadRequest, size: int, count_to: int) -> Leg:
    first = parts[0].pipeline
    plan = (first.source if first.shuffled else epochs.shuffled(first.source, request))(0)
    cursor = Cursor(plan.open)
    read = cursor.fitting(min(size, max(int(_SAMPLE_BYTES / first.row_bytes), 1)), _SAMPLE_BYTES)
    taken = [Block.of(specs.empty(plan.schema.spec)), *cursor.parts(read)]
    if whole := not cursor.ready():
        taken += [block for block, _ in cursor.ending()]
    block, changes, results = blocks.concatenate(taken), [], []
    for part in parts:
        for transform in part.transforms:
            changes.append((transform, block, block := _through(plan, transform, block)))
        results.append((part, block))

    def count() -> int | None:
        found = read
        while found <= count_to and (ready := cursor.ready()):
            found += sum(map(len, cursor.parts(ready)))
        return None if cursor.ready() else found

    return Leg(changes, results, read, whole, count)


def sample(parts: list[Part], request: ReadRequest, size: int) -> list[Leg]:
    """Reads about `size` examples at each part that reads, and follows them from there."""
    starts = [index for index, part in enumerate(parts) if part.reads]
    legs = []
    for start, stop in itertools.pairwise([*starts, len(parts)]):
        for wanted in (size, size * _GROWTH, size * _GROWTH**2):
            leg = _leg(parts[start:stop], request, wanted, size * _COUNTED_SAMPLES)
            if leg.whole or leg.read < wanted or len(leg.block) * _GROWTH >= size:
                break
        legs.append(leg)
    return legs
