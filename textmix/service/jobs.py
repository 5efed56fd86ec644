"""Runs a task's source and preprocessors on the workers of a tf.data service.

A split is cut into *parts*, which the dispatcher hands out. A worker reads a part, applies every
step to it, and sends the examples in pieces. So what a part gives, its random draws included,
does not depend on the worker that takes it.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from textmix.core import providers, seeds, specs, tf_private
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.steps import Schema, describe, select
from textmix.core.streams import State, Stream
from textmix.definitions import MixtureDefinition, Provider, TaskDefinition, label_of
from textmix.order.orders import LaneOrder
from textmix.preprocessors.pipeline import Pipeline, Preprocessor
from textmix.readers.budgets import Budget
from textmix.readers.splits import Epochs, OpenSplit
from textmix.service import graphs
from textmix.tfdata import extending, mapping, nondeterminism, tensor_codec
from textmix.tfdata.bridge import plain
from textmix.tfdata.iterators import PIECE_ROWS

_MIN_PARTS = 8  # Fewer files than this are each shared by several workers.
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "GeneratorDataset"}
_UNSAVED = (
    "the workers of a tf.data service give their examples in no fixed order. Use a Loader, or "
    "read it without service=."
)


def check_provider(provider: Provider, split: str, use_cached: bool, address: object) -> None:
    """Refuses a task or mixture in whose reading the service would take no part."""
    if not isinstance(address, str) or not re.fullmatch(r"[\w+]+://\S+", address):
        raise TextmixError(
            f"service must be a dispatcher's address, as 'grpc://host:port', not {address!r}."
        )
    label = label_of(provider, split)
    if use_cached:
        raise TextmixError(
            f"{label}the workers of a tf.data service cannot read a cache. Pass use_cached=True "
            "or service=, not both."
        )
    if isinstance(provider, TaskDefinition) and provider._subset:
        with _refusing(label, "a subset"):
            raise TextmixError("its workers know no ids. Make a task with a filter among its steps")
    for method in ("get_dataset", "get_task_dataset"):
        if hasattr(provider, method) and providers.is_overridden(provider, method):
            with _refusing(label, f"{type(provider).__name__}.{method}"):
                raise TextmixError("it is Python code. Move its work into preprocessors")
    stages = provider._stages.values() if isinstance(provider, MixtureDefinition) else ()
    for member in dict.fromkeys(member for stage in stages for member, _ in stage):
        check_provider(member, split, use_cached, address)


@contextlib.contextmanager
def _refusing(label: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = describe(error).rsplit("TextmixError: ", 1)[-1].strip().rstrip(".")
        raise TextmixError(
            f"{label}{what} cannot run on a tf.data service: {reason}. Or read it without service=."
        ) from error


def _refuse_python(nodes: Iterable[Any]) -> None:
    if any(node.op in _PYTHON_OPS for node in nodes):
        raise TextmixError(
            "it calls Python, as tf.py_function, a generator, most vocabularies' encode_tf and "
            "textmix's own datasets do. Write it with TensorFlow's ops, and make tokenize a "
            "preprocessor of its own"
        )


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The preprocessors so far, each traced once as a function of a part and its salt.

    Attributes:
      spec: That of the graph's examples. Its static shapes may be less exact than `schema`'s.
      schema: That of the same examples without the service.
      plain: The names of the steps that see a part as a whole.
      makers: As in `Pipeline`.
    """

    spec: specs.Spec
    schema: Schema
    functions: tuple[Any, ...] = ()
    plain: tuple[str, ...] = ()
    makers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def then(self, name: str, graph: Callable[[Any], Any], schema: Schema | None) -> "_Steps":
        def salted(dataset: tf.data.Dataset, salt: tf.Tensor) -> tf.data.Dataset:
            token = mapping.GRAPH_SALT.set(salt)
            try:
                result = graph(dataset)
            finally:
                mapping.GRAPH_SALT.reset(token)
            if not isinstance(result, tf.data.Dataset):
                raise TextmixError(f"it returned {type(result).__name__}. Return a tf.data.Dataset")
            return result

        signature = (
            tf.data.DatasetSpec(tensor_codec.to_tf_spec(self.spec)),
            tf.TensorSpec([], tf.int64),
        )
        function = tf.function(salted, autograph=False).get_concrete_function(*signature)
        _refuse_python(nondeterminism.nodes(function.graph))
        spec = tensor_codec.from_tf_spec(function.structured_outputs.element_spec)
        schema = schema or self.schema.with_spec(spec)
        if specs.empty(spec).type != specs.empty(schema.spec).type:
            raise TextmixError(f"it would give {spec} there, not {schema.spec}. Rewrite it")
        old, new = (s.spec if isinstance(s.spec, Mapping) else {} for s in (self.schema, schema))
        changed = {key: name for key in (*old, *new) if old.get(key) != new.get(key)}
        return _Steps(
            spec, schema, (*self.functions, function), self.plain, {**self.makers, **changed}
        )

    def apply(self, step: Preprocessor, task_seed: int) -> "_Steps":
        seed = seeds.derive(task_seed, step.index)
        try:
            with seeds.map_seed_manager(seed):
                transforms = extending.record(step.function, self.schema)
        except Exception as error:
            raise TextmixError(f"step {step.name!r} failed: {describe(error)}") from error
        with _refusing("", f"step {step.name!r}"), seeds.map_seed_manager(seed):
            if transforms is None:
                steps = self.then(step.name, step.function, None)
                return dataclasses.replace(steps, plain=(*self.plain, step.name))
            steps = self
            for change in transforms:
                if not (graph := getattr(change, "graph", None)):
                    raise TextmixError(
                        "it has no form in TensorFlow's ops. Use the task's cache instead"
                    )
                steps = steps.then(step.name, graph, change.schema)
            return steps


def _stripes(graph: graphs.Graph, steps: _Steps, hosts: int) -> int:
    """Returns into how many parts each file is cut, each of which takes every n-th record."""
    if graph.ordered and not steps.plain and 0 < graph.count < _MIN_PARTS * hosts:
        even = hosts // math.gcd(hosts, graph.count)
        return even * math.ceil(_MIN_PARTS / (graph.count * even))
    if 0 < graph.count < hosts:
        cause = f"step {steps.plain[0]!r} needs whole files" if steps.plain else "it shuffles"
        raise TextmixError(
            f"{hosts} hosts cannot share the source's {graph.count} file(s) on a tf.data service, "
            f"because {cause}. Give each host a file at least, or read it without service=."
        )
    return 1


def _examples(graph: graphs.Graph, part: tf.Tensor, stripes: int) -> tf.data.Dataset:
    records = graph.records(part // stripes).shard(stripes, part % stripes)
    return records.map(graph.decode) if graph.decode else records


def _pieces(dataset: tf.data.Dataset, spec: specs.Spec) -> tf.data.Dataset:
    """Returns the encoded examples, many at a time, and then an empty piece."""

    def encoded(example: Any) -> tuple[tf.Tensor, ...]:
        return tensor_codec.encode_element(spec, example)

    def flat(*parts: Any) -> tuple[tf.Tensor, ...]:
        return tuple(getattr(part, "flat_values", part) for part in parts)

    pieces = dataset.map(plain(encoded)).ragged_batch(PIECE_ROWS).map(plain(flat))
    end = tuple(tf.zeros([0, *part.shape[1:]], part.dtype) for part in pieces.element_spec)
    return pieces.concatenate(tf.data.Dataset.from_tensors(end))


class _ServedSplit(OpenSplit):
    """A task's examples after its preprocessors, as the service at an address gives them."""

    def __init__(
        self, name: str, graph_of: Callable[[int], graphs.Graph], steps: _Steps, address: str
    ):
        self.name = name
        self.schema = steps.schema
        self.graph_of = graph_of
        self.steps = steps
        self.address = address

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        return _ServedEpochs(self, lane, budget)


class _ServedEpochs(Epochs):
    """Passes over this host's parts. Each part ends with an empty piece, so that losses show."""

    def __init__(self, split: _ServedSplit, lane: LaneOrder, budget: Budget):
        super().__init__(split.name, split.schema, lane, budget)
        self._served = split
        self.nondeterminism = (self.label + _UNSAVED,)

        self._first = self._dataset(0)
        with _refusing("", "a dataset that one of its steps reads"):
            _refuse_python(tf_private.nodes_of(self._first[0]))
        file_count = self._graph(0).count
        if split.steps.plain and file_count > 1:
            logging.warning(
                "%son a tf.data service, %s sees each of the %d files on its own.",
                self.label,
                " and ".join(f"step {name!r}" for name in split.steps.plain),
                file_count,
            )

    def _graph(self, epoch: int) -> graphs.Graph:
        # All hosts must see one order, even if each has a seed of its own.
        seed = self.lane.order.seed if self.lane.lanes == 1 else 0
        return self._served.graph_of(seeds.derive(seed, self.lane.task, epoch))

    def _dataset(self, epoch: int) -> tuple[tf.data.Dataset, int]:
        """Returns what the workers run in an epoch, and its number of parts."""
        lane = self.lane
        graph = self._graph(epoch)
        steps = self._served.steps
        stripes = _stripes(graph, steps, lane.lanes)
        parts = np.arange(lane.shard.index, graph.count * stripes, lane.lanes)
        if lane.order.shuffle:
            parts = parts[seeds.permutation(len(parts), lane.seed("parts", epoch))]
        salts = seeds.scramble(parts, lane.key_seed("parts", epoch)).view(np.int64)

        def read(part: tf.Tensor, salt: tf.Tensor) -> tf.data.Dataset:
            dataset = _examples(graph, part, stripes)
            for function in steps.functions:
                dataset = function(dataset, salt)
            return _pieces(dataset, steps.spec).enumerate()

        return tf.data.Dataset.from_tensor_slices((parts, salts)).flat_map(plain(read)), len(parts)

    def _iterator(self, dataset: tf.data.Dataset) -> Iterator[Any]:
        options = tf.data.Options()
        # Callbacks that wait for this iterator may hold all the threads of the shared pool.
        options.threading.private_threadpool_size = 2
        # A job's end shows only when the client asks. The public `distribute` asks once a second,
        # which stalls each epoch. With many hosts or tasks, that is all the dispatcher should bear.
        refresh_ms = int(min(50 * self.lane.lanes / self.budget.share, 1000))
        job = tf_private.distribute(self._served.address, refresh_ms)
        with tf.device("/CPU:0"):
            return iter(dataset.apply(job).with_options(options))

    def open(self, epoch: int, state: State) -> Stream:
        dataset, part_count = self._dataset(epoch) if epoch else self._first
        seed = self.lane.seed("keys", epoch)
        ended_parts = 0
        missing_pieces = 0
        given = 0
        try:
            for number, (marks, *parts) in self._iterator(dataset):
                if len(marks):
                    data = tensor_codec.decode_examples(self._served.steps.spec, parts, len(marks))
                    yield Block.of(data, seed, given), given
                    given += len(marks)
                    missing_pieces -= 1
                else:
                    ended_parts += 1
                    missing_pieces += int(number)
        except tf.errors.OpError as error:
            message = f"{self.label}the tf.data service failed: {describe(error)}"
            raise TextmixError(message) from error

        if ended_parts != part_count or missing_pieces:
            message = (
                f"{self.label}a worker of the tf.data service was lost with examples of epoch "
                f"{epoch}: {ended_parts} of {part_count} parts were read to their end."
            )
            if self.lane.order.is_finite:
                raise TextmixError(f"{message} Read it again.")
            logging.warning("%s", message)


def pipeline(
    task: TaskDefinition,
    split: str,
    preprocessors: Sequence[Preprocessor],
    keep: Sequence[str] | None,
    seed: int,
    address: str,
) -> Pipeline:
    """Returns a task's examples after its preprocessors, as the service at an address gives them.

    `keep` has the features that are wanted beside the output features. None wants all.
    """
    if task.requires_caching:
        raise TextmixError(
            "it may only be read from its cache. Pass use_cached=True, not service=."
        )
    with _refusing("", f"the source {type(task.source).__name__}"):
        graph_of = graphs.graph_of(task.source, split)
        graph = graph_of(seed)
        probe = tf.data.Dataset.range(1).flat_map(plain(lambda part: _examples(graph, part, 1)))
        _refuse_python(tf_private.nodes_of(probe))

    spec = tensor_codec.from_tf_spec(probe.element_spec)
    steps = _Steps(spec, Schema(spec))
    for preprocessor in preprocessors:
        steps = steps.apply(preprocessor, seed)

    made = steps.schema.features("A task")
    features = task.output_features
    if keep is not None and made.keys() >= features.keys():  # The others need not travel.
        kept = select(steps.schema, [key for key in made if key in features or key in keep])
        steps = steps.then(kept.name, kept.graph, kept.schema)  # type: ignore[arg-type]

    served = _ServedSplit(split, graph_of, steps, address)
    return Pipeline(task.name, served, steps.schema, makers=steps.makers)
