"""Sources over TFRecord and ArrayRecord files."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import tensorflow as tf

from textmix import files, fingerprints
from textmix.core.errors import TextmixError
from textmix.files.storage import Storage
from textmix.formats import array_records, row_ranges, tfrecords
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.formats.row_ranges import RowRange
from textmix.readers import spooling
from textmix.readers.chunks import Listing
from textmix.sources.patterns import PatternSource
from textmix.tfdata import nondeterminism, record_parsers, tf_dataset

Reader = Callable[[Any], tf.data.Dataset]
_FEATURES = (
    tf.io.FixedLenFeature,
    tf.io.FixedLenSequenceFeature,
    tf.io.RaggedFeature,
    tf.io.SparseFeature,
    tf.io.VarLenFeature,
)


class _RecordSource(PatternSource):
    """Files of serialized records. Their first bytes tell ArrayRecord from TFRecord."""

    _reader_cls: Reader
    _storage: Storage
    _bad: BadRecords

    @abc.abstractmethod
    def _parser(self) -> tuple[record_parsers.Parser, Any]:
        """Returns the parser, and the code or values that identify it."""

    def _read_with_class(self, path: str) -> Iterator[pa.Array]:
        try:
            yield from tf_dataset.pieces(self._reader_cls(tf.constant(path)))
        except TextmixError as error:
            raise TextmixError(f"{path}: {error}") from error

    def _ranges(self, split_files: Sequence[files.File]) -> list[list[RowRange]]:
        if self._reader_cls is not tf.data.TFRecordDataset:
            read = self._read_with_class
            return [
                [RowRange(f.path, functools.partial(read, f.path), f.size)] for f in split_files
            ]
        if array_records.is_array_record(split_files[0]):
            return array_records.cut(split_files)
        return tfrecords.cut(split_files, self._storage)

    def _list(self, split: str) -> Listing:
        split_files = self._files(split)
        parser, identity = self._parser()
        reasons = [parser.nondeterminism]
        if self._reader_cls is not tf.data.TFRecordDataset:
            sample = self._reader_cls(tf.constant(split_files[0].path))
            if sample.element_spec != tf.TensorSpec([], tf.string):
                raise TextmixError(f"reader_cls must give strings, not {sample.element_spec}.")
            reasons.append(nondeterminism.examine(sample).disorder)
            identity = [identity, self._reader_cls]
        parts = [row_range for of_file in self._ranges(split_files) for row_range in of_file]
        chunks = [row_ranges.chunk(row_range, parser, self._bad, "record") for row_range in parts]
        return Listing(
            parser.spec,
            chunks if any(reasons) else spooling.spread(chunks),
            split_files,
            fingerprints.digest(["records", identity, self._bad.skips]),
            self._bad.max_share,
            [reason for reason in reasons if reason],
        )


class TFExampleDataSource(_RecordSource):
    """Reads `tf.train.Example`s from TFRecord files, plain or compressed, or ArrayRecord files.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      feature_description: What `tf.io.parse_single_example` takes.
      reader_cls: Makes a dataset of records from a path, for another format.
      num_input_examples: The number of examples in each split. By default they are counted.
      caching_permitted: Whether tasks over this source may be cached.
      file_shuffle_buffer_size: Changes nothing.
      cycle_length: Changes nothing.
      block_length: Changes nothing.
      performs_internal_shuffling: Whether `reader_cls` shuffles the records itself.
      compression_type: "GZIP", "ZLIB", "ZSTD", "BZ2", "XZ" or "". By default, the file's ending.
      buffer_size: How many bytes to fetch at a time.
      on_error: "skip" counts and skips the records that do not fit the description.
      max_skipped_share: The share of skipped records past which reading stops.
    """

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        feature_description: Mapping[str, Any],
        reader_cls: Reader = tf.data.TFRecordDataset,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        file_shuffle_buffer_size: int | None = None,
        cycle_length: int = 16,
        block_length: int = 16,
        performs_internal_shuffling: bool = False,
        *,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(
            split_to_filepattern, num_input_examples, caching_permitted, performs_internal_shuffling
        )
        given = feature_description.values() if isinstance(feature_description, Mapping) else ()
        if not given or not all(isinstance(feature, _FEATURES) for feature in given):
            raise TextmixError(
                "feature_description must be a dict such as "
                f"{{'text': tf.io.FixedLenFeature([], tf.string)}}, not {feature_description!r}."
            )
        self.feature_description = dict(feature_description)
        self._fields = list(feature_description)
        self._reader_cls = reader_cls
        self._storage = Storage(compression_type, buffer_size)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _parser(self) -> tuple[record_parsers.Parser, Any]:
        described = {k: (type(v).__name__, v) for k, v in self.feature_description.items()}
        return record_parsers.examples(self.feature_description), described


class ProtoDataSource(_RecordSource):
    """Reads records of any kind, and decodes each with `decode_proto_fn(record)`.

    The other arguments are those of `TFExampleDataSource`.
    """

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        decode_proto_fn: Callable[[tf.Tensor], Any],
        reader_cls: Reader = tf.data.TFRecordDataset,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        file_shuffle_buffer_size: int | None = None,
        cycle_length: int = 16,
        block_length: int = 16,
        *,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        if not callable(decode_proto_fn):
            raise TextmixError(f"decode_proto_fn must be a function, not {decode_proto_fn!r}.")
        self._decode_proto_fn = decode_proto_fn
        self._reader_cls = reader_cls
        self._storage = Storage(compression_type, buffer_size)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _parser(self) -> tuple[record_parsers.Parser, Any]:
        return record_parsers.one_by_one(self._decode_proto_fn), self._decode_proto_fn
