"""Runs a sample of a task through its own steps, one at a time, and keeps what each gave."""

import dataclasses
import itertools
from collections.abc import Callable

from textmix.compiler import tasks
from textmix.compiler.resources import TaskData
from textmix.compiler.tasks import Outputs, Trimming
from textmix.compiler.trees import Compiler
from textmix.core import blocks, providers, specs, trimming
from textmix.core.blocks import Block
from textmix.core.steps import Schema, Step, Transform
from textmix.core.streams import Cursor
from textmix.definitions import Provider, TaskDefinition
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.preprocessors.pipeline import Pipeline
from textmix.readers.plans import Plan
from textmix.readers.shuffling import shuffled

_SAMPLE_BYTES = 32 << 20
_GROWTH = 8  # A sample grows by this factor, twice at most, where few examples come of it.
_COUNTED_SAMPLES = 25  # A stream of unknown length is counted up to this many samples.


@dataclasses.dataclass(frozen=True)
class Part:
    """A preprocessor, or the source, or the task's final trimming.

    Attributes:
      name: What the report calls it.
      schema: That of the examples after it.
      transforms: The block steps that it added.
      records: If it starts a stream, as the source and a step on a real dataset do, one epoch.
      row_bytes: About how large one of those is after `transforms`, if they fetch its data.
      slowness: Why it handles one example at a time, if it does.
    """

    name: str
    schema: Schema
    transforms: tuple[Transform, ...] = ()
    records: Plan | None = None
    row_bytes: float = 1.0
    slowness: str | None = None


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
        return self.results[-1][0].schema


def is_opaque(task: Provider) -> bool:
    """Returns whether a provider makes its dataset in a way of its own."""
    return not isinstance(task, TaskDefinition) or providers.is_overridden(task, "get_dataset")


def _of_steps(name: str, schema: Schema, transforms: tuple[Transform, ...]) -> Part:
    loops = any(isinstance(step, Step) and step.per_example for step in transforms)
    return Part(name, schema, transforms, slowness="loop" if loops else None)


def _opaque_parts(compiler: Compiler, task: Provider, outputs: Outputs) -> list[Part]:
    trims = outputs.trimming is Trimming.ALL
    untrimmed = dataclasses.replace(outputs, trimming=Trimming.STEPS) if trims else outputs
    plan = compiler.examples(task, untrimmed)
    slowness = "source" if plan.per_example else None
    source = Part("get_dataset", plan.schema, records=plan, slowness=slowness)

    lengths = {
        key: size for key, size in (outputs.lengths or {}).items() if key in plan.schema.spec
    }
    if not lengths or not trims:
        return [source, Part("trim", plan.schema)]
    trim = trimming.trim_step(plan.schema, lengths)
    return [source, Part("trim", trim.schema, (trim,))]


def _reading(
    name: str, pipeline: Pipeline, lane: LaneOrder, compiler: Compiler, share: float
) -> Part:
    """Returns the part that reads a pipeline's source, with all its fields."""
    lane_epochs = shuffled(pipeline.source.epochs(lane, compiler.budget(share)))
    plan = lane_epochs.plan(0)
    slowness = None
    if lane_epochs.per_example:
        slowness = "dataset" if pipeline.has_dataset_steps else "source"

    transforms = (*plan.steps, *pipeline.transforms)
    records = dataclasses.replace(plan, steps=(), schema=lane_epochs.schema)
    return Part(name, pipeline.schema, transforms, records, lane_epochs.row_bytes, slowness)


def parts_of(compiler: Compiler, task: Provider, outputs: Outputs, share: float) -> list[Part]:
    """Returns the parts of the same pipeline that `get_dataset` builds."""
    if is_opaque(task):
        return _opaque_parts(compiler, task, outputs)
    assert isinstance(task, TaskDefinition)

    given = compiler.arguments
    order = defaults.choose(
        seed=given.seed,
        shuffle=given.shuffle,
        is_indexed=given.use_cached or task.source._gives_ids,
        reads_fields=given.use_cached,
        share=share,
        buffer=task.shuffle_buffer_size,
    )
    lane = LaneOrder(order, task.name)
    data = TaskData(task, given.split, given.use_cached)
    if task._subset and given.use_cached:
        # Each of its documents may lie in another slab of compressed fields, so those stay unread.
        outputs = dataclasses.replace(outputs, keep=())
    compiled = compiler.resources.compiled(data, outputs, order)
    source = compiled.pipeline.narrowed.source if compiled.base else compiled.source

    pipeline = tasks.first_steps(task, source, compiled.cache)
    parts = [_reading("cache" if given.use_cached else "source", pipeline, lane, compiler, share)]
    for step in compiled.pipeline.recorded:
        pipeline = pipeline.extended(step)
        name = step.preprocessor.name
        if step.transforms is None:
            parts.append(_reading(name, pipeline, lane, compiler, share))
        else:
            parts.append(_of_steps(name, pipeline.schema, step.transforms))

    last_steps = compiled.pipeline.transforms[len(pipeline.transforms) :]
    return [*parts, _of_steps("trim", compiled.pipeline.schema, last_steps)]


def _through(plan: Plan, transform: Transform, block: Block) -> Block:
    """Applies a transform as a plan does, so that an error names the example."""
    alone = dataclasses.replace(plan, start=lambda state: iter([(block, None)]), steps=())
    results = [each for each, _ in alone.then(transform).open()]
    return blocks.concatenate(results) if results else Block.of(specs.empty(transform.schema.spec))


def _leg(parts: list[Part], size: int, count_to: int) -> Leg:
    first = parts[0]
    plan = first.records
    assert plan is not None
    cursor = Cursor(plan.open)
    read = cursor.fitting(min(size, max(int(_SAMPLE_BYTES / first.row_bytes), 1)), _SAMPLE_BYTES)
    taken = [Block.of(specs.empty(plan.schema.spec)), *cursor.parts(read)]
    if whole := not cursor.ready():
        taken += [block for block, _ in cursor.ending()]

    block = blocks.concatenate(taken)
    changes = []
    results = []
    for part in parts:
        for transform in part.transforms:
            before = block
            block = _through(plan, transform, before)
            changes.append((transform, before, block))
        results.append((part, block))

    def count() -> int | None:
        counted = read
        while counted <= count_to and (ready := cursor.ready()):
            counted += sum(map(len, cursor.parts(ready)))
        return None if cursor.ready() else counted

    return Leg(changes, results, read, whole, count)


def sample(parts: list[Part], size: int) -> list[Leg]:
    """Reads about `size` examples at each part that reads, and follows them from there."""
    starts = [index for index, part in enumerate(parts) if part.records]
    legs = []
    for start, stop in itertools.pairwise([*starts, len(parts)]):
        for wanted in (size, size * _GROWTH, size * _GROWTH**2):
            leg = _leg(parts[start:stop], wanted, size * _COUNTED_SAMPLES)
            if leg.whole or leg.read < wanted or len(leg.block) * _GROWTH >= size:
                break
        legs.append(leg)
    return legs
