"""Plans: what a pipeline will do, known before any data is read."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix.engine import columns, specs, threads
from textmix.engine.blocks import PLACE, TASK, Block, Count
from textmix.engine.demand import Demand, FieldUse
from textmix.engine.errors import EmptyStreamError, TextmixError, choices
from textmix.engine.lazy import tf
from textmix.engine.streams import Opener, State, Stream, closed_at_exit


@dataclasses.dataclass(frozen=True)
class PaddingSpec:
    """What padding and packing must know of a feature, beyond its type.

    Attributes:
      pad_id: The value that fills a row.
      strips: Whether `pad_id`s at the end of an example are padding already.
      aligned_with: The feature with which this one has a value for each token.
      cut_early: Whether long examples were cut before mixing, so that packing must keep the mix.
      bos_id: The vocabulary's BOS, if it has one.
    """

    pad_id: int = 0
    strips: bool = True
    aligned_with: str | None = None
    cut_early: bool = False
    bos_id: int | None = None


@dataclasses.dataclass(frozen=True)
class Schema:
    """The element spec of the examples, and the roles of those features that have one."""

    spec: specs.Spec
    roles: Mapping[str, PaddingSpec] = dataclasses.field(default_factory=dict)

    def with_spec(self, spec: specs.Spec) -> Schema:
        return Schema(spec, self.roles)

    def features(self, user: str) -> dict[str, Any]:
        """Returns the spec as a dict, for a step that needs one."""
        if not isinstance(self.spec, Mapping):
            raise TextmixError(
                f"{user} needs examples that are dicts of features, but they are {self.spec}. "
                "Add a step before it that returns a dict, such as {'targets': line}."
            )
        return dict(self.spec)

    def feature(self, key: str, user: str) -> Any:
        if key not in (features := self.features(user)):
            hint = choices(key, features, "features")
            raise TextmixError(f"{user} names {key!r}, which the examples lack. {hint}")
        return features[key]

    def followers(self, key: str) -> list[str]:
        """Returns the features that are aligned with one."""
        return [k for k, role in self.roles.items() if role.aligned_with == key and k in self.spec]


@dataclasses.dataclass(frozen=True)
class Step:
    """A pure function from a block to a block. Steps run on many threads at once.

    Attributes:
      name: What messages call it.
      schema: That of its result.
      run: The function. It treats each example on its own, and never sees an empty block.
      per_example: Whether it loops over the examples, which is slow.
      nondeterminism: Why it may give another result when run again, if it may.
      graph: The same work in TensorFlow alone, for remote workers, if there is such a form.
      python: Whether it runs a user's Python code, and so holds the interpreter lock.
      use: What it does with each field. With None, it reads them all.
      narrowed: Gives the step anew for a demand on its result, if it can spare work.
    """

    name: str
    schema: Schema
    run: Callable[[Block], Block]
    per_example: bool = False
    nondeterminism: str | None = None
    graph: Callable[[tf.data.Dataset], tf.data.Dataset] | None = None
    python: bool = False
    use: FieldUse | None = None
    narrowed: Callable[[Demand], Step] | None = None


@dataclasses.dataclass(frozen=True)
class Stage:
    """A change to a whole stream, such as packing. `wrap` also gets the stream's share."""

    name: str
    schema: Schema
    wrap: Callable[[Opener, float], Opener]


Transform = Step | Stage


@dataclasses.dataclass(frozen=True)
class Plan:
    """A stream of blocks and the steps that follow it. Neighbouring steps run as one job.

    Attributes:
      start: Opens the stream before `steps`.
      schema: That of the examples after `steps`.
      steps: What is still to be done to each block.
      label: Starts each error message, such as "Task 'a', split 'train': ".
      locate: Says where an example is, from its task's index and its place.
      share: The part of the whole pipeline's work that this stream does.
      nondeterminism: Why the stream cannot be resumed exactly, if it cannot.
      tasks: The names that the task indices in blocks stand for.
      batch_size: Set if every block is a whole number of batches.
      per_example: Whether `start` reads a `tf.data.Dataset`, one example at a time.
      endless: Whether the stream repeats for ever.
      untraceable: What stands between the tasks and these rows and loses their tallies, if any.
      under_format_1: Gives the plan with which a checkpoint of state format 1 continues.
      patience: How many epochs in a row may give this lane nothing, though the task has examples.
      shuffled: Whether an epoch's examples come in a random order already.
      dealt: Whether each epoch gives this lane other examples.
      all_records: Gives the records of all lanes, if the host holds them in memory.
      weight: Gives the size of some examples, by which they fill a shuffle's pool.
      epochs_identical: Says whether the epochs after the first are small, with the same examples.
      fingerprints: Gives each thing that decides the examples, by name, for a saved state.
      sizes: Gives how many examples a pass over each task reads, or None if that is unknown.
    """

    start: Opener
    schema: Schema
    steps: tuple[Step, ...] = ()
    label: str = ""
    locate: Callable[[int, int], Any] | None = None
    share: float = 1.0
    nondeterminism: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    batch_size: int | None = None
    per_example: bool = False
    endless: bool = False
    untraceable: str | None = None
    under_format_1: Callable[[], Plan] | None = None
    patience: int = 1
    shuffled: bool = False
    dealt: bool = False
    all_records: Callable[[], Block] | None = None
    weight: Callable[[Any], int] = columns.weight
    epochs_identical: Callable[[], bool] = bool
    fingerprints: Mapping[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    sizes: Mapping[str, Callable[[], int | None]] = dataclasses.field(default_factory=dict)

    def then(self, *transforms: Transform) -> Plan:
        plan = self
        if released := self.under_format_1:
            plan = dataclasses.replace(plan, under_format_1=lambda: released().then(*transforms))
        for change in transforms:
            if isinstance(change, Stage):
                start = change.wrap(plan.open, plan.share)
                plan = dataclasses.replace(plan, start=start, steps=(), schema=change.schema)
                continue
            found = (
                [f"{plan.label}step {change.name!r} {change.nondeterminism}"]
                if change.nondeterminism
                else []
            )
            plan = dataclasses.replace(
                plan,
                steps=(*plan.steps, change),
                schema=change.schema,
                nondeterminism=(*plan.nondeterminism, *found),
            )
        return plan

    def open(self, state: State = None) -> Stream:
        if not self.steps:
            return closed_at_exit(self.start(state))
        jobs = ((functools.partial(self._run, block), after) for block, after in self.start(state))
        stream = threads.in_parallel(jobs, threads.lookahead(self.share))
        return closed_at_exit(self._watched(stream) if self.endless else stream)

    def _watched(self, stream: Stream) -> Stream:
        """Raises, where steps that drop every example would else spin for ever."""
        passes = dropped = 0
        for block, after in stream:
            if len(block):
                passes = dropped = 0
            else:
                kinds, amounts = block.tally[:, 2], block.tally[:, 3]
                passes += amounts[kinds == Count.PASSES].sum()
                dropped += amounts[(kinds == Count.FILTERED) | (kinds == Count.OVERLONG)].sum()
            if passes >= max(2 * self.patience, 0 if dropped >= 10_000 else 1000):
                raise EmptyStreamError(
                    f"{self.label}every example is dropped, so it cannot repeat endlessly. Check "
                    f"its filters and lengths. The steps are {[s.name for s in self.steps]}."
                )
            yield block, after

    def _run(self, block: Block) -> Block:
        for step in self.steps:
            if not len(block):
                return block.with_data(specs.empty(self.schema.spec))
            try:
                block = step.run(block)
            except Exception as error:
                raise self._blame(step, block, error) from error
        return block

    def _blame(self, step: Step, block: Block, error: Exception) -> TextmixError:
        """Finds the first example on which a step fails, by halving the block."""
        while len(block) > 1:
            for half in block.split(len(block) // 2):
                try:
                    step.run(half)
                except Exception as narrower:
                    block, error = half, narrower
                    break
            else:
                break
        known = self.locate if len(block) == 1 else None
        where = known(int(block.meta[0, TASK]), int(block.meta[0, PLACE])) if known else ""
        place = f"{where}: " if where else ""
        return TextmixError(f"{self.label}{place}step {step.name!r} failed: {describe(error)}")


def describe(error: BaseException) -> str:
    """Returns an error's message, without TensorFlow's account of the graph."""
    if isinstance(error, TextmixError):
        return str(error)
    if "tensorflow" not in sys.modules or not isinstance(error, tf.errors.OpError):
        return f"{type(error).__name__}: {error}"
    message = error.message.split("\n\t [[")[0]
    if "TextmixError: " in message:
        return message.split("TextmixError: ", 1)[1].split("\nTraceback")[0]
    if "assertion failed: [" in message:
        return message.split("assertion failed: [", 1)[1].removesuffix("]")
    if message.startswith("Graph execution error"):
        return message.rsplit("\n\n", 1)[-1]
    return message.rsplit("}} ", 1)[-1].split(" [Op:")[0]


def select(schema: Schema, keys: Sequence[str]) -> Step:
    """Returns the step that keeps only these features."""
    return Step(
        "select",
        schema.with_spec({key: schema.spec[key] for key in keys}),
        lambda block: block.with_features({key: block[key] for key in keys}),
        graph=lambda dataset: dataset.map(lambda example: {key: example[key] for key in keys}),
        use=FieldUse(),
    )
