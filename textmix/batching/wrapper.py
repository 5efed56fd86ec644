"""A data set of samples that describes itself and yields batches in several ways."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from textmix.batching.checks import check_finite, seed_sequence
from textmix.batching.poisson import draw_poisson
from textmix.batching.store import SampleStore, memory_limit
from textmix.batching.transform import SHUFFLE_BUFFER_BATCHES
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.tfdata.batch_detection import is_batched

_PARTS = ("inputs", "labels", "weights")
_SHAPE_ERRORS = ("Cannot batch tensors with different shapes", "Cannot add tensor to the batch")
_BATCHERS = {
    "default": tf.data.Dataset.batch,
    "padded": tf.data.Dataset.padded_batch,
    "ragged": tf.data.Dataset.ragged_batch,
}


@dataclasses.dataclass(frozen=True)
class DataSpecs:
    """What a `TensorflowDataset` holds.

    Attributes:
        n_samples: The number of samples.
        features_shape: The shape of one sample's inputs, with None for a size that may vary.
            Nested inputs give shapes in the same nesting.
        classes: The labels' values, or None unless labels are one integer, bool or string tensor.
        data_type: The name of the inputs' dtype, nested like the inputs.
    """

    n_samples: int
    features_shape: Any
    classes: set[Any] | None
    data_type: Any


class TensorflowDataset:
    """Wraps samples of the form inputs, (inputs, labels) or (inputs, labels, weights).

    Each part may be nested. `batch_mode` is "default" for samples of one shape, "padded" or
    "ragged". `buffer_size` is the shuffle buffer, by default 10 batches.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        buffer_size: int | None = None,
        batch_mode: str = "default",
        seed: int | None = None,
    ) -> None:
        if batch_mode not in _BATCHERS:
            raise TextmixError(
                f"Unknown batch_mode {batch_mode!r}. {choices(batch_mode, _BATCHERS, 'modes')}"
            )
        if buffer_size is not None:
            check_positive("buffer_size", buffer_size)
        if is_batched(dataset):
            warnings.warn(
                "The data set is already batched, so each batch counts as one sample. Call "
                ".unbatch() first.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._samples = _name_parts(dataset)
        self._buffer_size = buffer_size
        self._batcher = _BATCHERS[batch_mode]
        self._random = np.random.default_rng(seed_sequence(seed))

    def get_data_specs(self) -> DataSpecs:
        """Describes the samples. The first call reads them once."""
        return self._specs

    def generate_batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        drop_remainder: bool = True,
        replacement: bool = False,
        poisson: bool = False,
    ) -> Iterator[tuple[Any, Any, Any]]:
        """Yields one epoch of (inputs, labels, weights), with None for absent parts.

        An epoch has `n_samples / batch_size` batches, rounded down if `drop_remainder` and else
        up. Each call continues the seeded generator. `replacement` draws each row from all
        samples. `poisson`, which overrides it, takes each sample into each batch independently
        with probability `batch_size / n_samples`; a batch may then be empty. Both hold all
        samples in memory, up to half of the machine's.
        """
        check_positive("batch_size", batch_size)
        random = self._random.spawn(1)[0]  # An epoch does not depend on how far others were read.
        if not (replacement or poisson):
            samples = self._samples
            if shuffle:
                buffer_size = self._buffer_size or SHUFFLE_BUFFER_BATCHES * batch_size
                samples = samples.shuffle(buffer_size, seed=int(random.integers(2**31 - 1)))
            return _as_triples(self._batcher(samples, batch_size, drop_remainder=drop_remainder))
        size = self._store.size
        if poisson and batch_size > size:
            raise TextmixError(
                f"Poisson batches of {batch_size} need as many samples, but there are {size}. "
                "Lower batch_size."
            )
        starts = range(0, size - size % batch_size if drop_remainder else size, batch_size)
        draws = (
            draw_poisson(random, size, batch_size / size)
            if poisson
            else random.integers(size, size=min(batch_size, size - start))
            for start in starts
        )
        return _as_triples(map(self._gather, draws))

    @functools.cached_property
    def _store(self) -> SampleStore:
        return SampleStore(self._samples, memory_limit())

    @functools.cached_property
    def _gather(self) -> Callable[[np.ndarray], dict[str, Any]]:
        store = self._store
        batcher = self._batcher
        return tf.function(
            lambda indices: store.batch(indices, batcher),
            input_signature=[tf.TensorSpec([None], tf.int64)],
            autograph=False,
        )

    @functools.cached_property
    def _specs(self) -> DataSpecs:
        check_finite(self._samples)
        spec = self._samples.element_spec
        labels = spec.get("labels")
        discrete = isinstance(labels, tf.TensorSpec | tf.RaggedTensorSpec) and (
            labels.dtype.is_integer or labels.dtype in (tf.bool, tf.string)
        )

        def label_values(sample: dict[str, Any]) -> tf.Tensor:
            values = sample["labels"] if discrete else tf.zeros([0])
            return tf.reshape(getattr(values, "flat_values", values), [-1])

        count = 0
        classes = set()
        for rows in self._samples.map(label_values).ragged_batch(1024):
            count += rows.shape[0]
            classes.update(getattr(rows, "flat_values", rows).numpy().ravel().tolist())
        return DataSpecs(
            count,
            tf.nest.map_structure(
                lambda leaf: None if leaf.shape.rank is None else tuple(leaf.shape.as_list()),
                spec["inputs"],
            ),
            classes if discrete else None,
            tf.nest.map_structure(lambda leaf: leaf.dtype.name, spec["inputs"]),
        )


def _name_parts(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the samples as dicts of the parts that they have."""
    spec = dataset.element_spec
    if isinstance(spec, tuple) and not 1 <= len(spec) <= len(_PARTS):
        raise TextmixError(
            f"A sample is inputs, (inputs, labels) or (inputs, labels, weights), but these have "
            f"{len(spec)} parts. Nest several inputs in a tuple or dict of their own."
        )

    def name(*parts: Any) -> dict[str, Any]:
        if isinstance(spec, tuple) and type(spec) is not tuple:  # A named tuple comes whole.
            parts = parts[0]
        return {key: part for key, part in zip(_PARTS, parts, strict=False) if part is not None}

    return dataset.map(name)


def _as_triples(batches: Iterable[dict[str, Any]]) -> Iterator[tuple[Any, Any, Any]]:
    try:
        for batch in batches:
            yield batch["inputs"], batch.get("labels"), batch.get("weights")
    except tf.errors.InvalidArgumentError as error:
        if not any(text in error.message for text in _SHAPE_ERRORS):
            raise
        raise TextmixError(
            f"The samples differ in shape. Pass batch_mode='padded' or 'ragged'. {error.message}"
        ) from error
