"""Lists a prepared TFDS dataset's files as chunks, and decodes them as TFDS would."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core import example_parser

from textmix import files, fingerprints
from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files.storage import Storage
from textmix.formats import array_records, parquet_files, row_ranges, tfrecords
from textmix.formats.bad_records import BadRecords
from textmix.formats.row_ranges import RowRange
from textmix.readers.chunks import ChunkReader, Listing, Records
from textmix.tfdata import record_parsers, tensor_codec


def _format(builder: Any, config: Any) -> Any:
    return tfds.core.FileFormat(config.file_format or builder.info.file_format or "tfrecord")


def is_listable(builder: Any, config: Any) -> bool:
    """False for a builder that reads in its own way, as under `tfds.testing.mock_data`."""
    own = getattr(builder._as_dataset, "__module__", "") != tfds.core.DatasetBuilder.__module__
    return not own and _format(builder, config).value in ("tfrecord", "array_record", "parquet")


def _is_plain(feature: Any) -> bool:
    """Whether a feature's stored values need no decoding. A subclass may add some."""
    kinds = tfds.features
    if type(feature) in (kinds.FeaturesDict, kinds.Translation):
        return all(map(_is_plain, feature.values()))
    if type(feature) in (kinds.Sequence, kinds.TranslationVariableLanguages):
        return _is_plain(feature.feature)
    if type(feature) not in (kinds.Text, kinds.ClassLabel, kinds.Scalar, kinds.Tensor):
        return False
    stored = feature.get_serialized_info()
    decoded = feature.get_tensor_info()
    return isinstance(stored, kinds.TensorInfo) and stored.tf_dtype == decoded.tf_dtype


def _parser(features: Any, decoders: Any) -> record_parsers.Parser:
    if isinstance(decoders, tfds.decode.PartialDecoding):
        features = decoders.extract_features(features)
        decoders = decoders.decoders
    stored = features.get_serialized_info()
    single = example_parser.ExampleParser(stored)
    infos = tfds.core.utils.flatten_nest_dict(stored)
    flat = all(
        info.sequence_rank < 2 and (None not in info.shape or len(info.shape) == 1)
        for info in infos.values()
    )
    if decoders or not flat or not _is_plain(features):
        return record_parsers.one_by_one(
            lambda record: features.decode_example(single.parse_example(record), decoders=decoders)
        )
    wanted = {
        key: record_parsers.for_blocks(spec) for key, spec in single.flat_feature_specs.items()
    }

    def parse(records: tf.Tensor) -> Any:
        parsed = tf.io.parse_example(records, wanted)
        typed = {key: tf.cast(parsed[key], info.tf_dtype) for key, info in infos.items()}
        return tfds.core.utils.pack_as_nest_dict(typed, stored)

    return record_parsers.all_at_once(parse)


def _cut(listed: Sequence[files.File], counts: Sequence[int], kind: str) -> list[list[RowRange]]:
    if kind == "tfrecord":
        return tfrecords.cut(listed, Storage(""), counts)
    if kind == "array_record":
        return array_records.cut(listed, counts)
    return list(map(parquet_files.column_ranges, listed, itertools.repeat("data"), counts))


def _with_ids(chunk: ChunkReader, row_range: RowRange) -> ChunkReader:
    """Adds `tfds_id`: the file's name and the record's index in it."""

    def read() -> Iterator[Records]:
        first = row_range.first
        name = os.path.basename(row_range.path)
        for piece in chunk.read():
            size = len(piece.data)
            indices = pa.array(np.arange(first, first + size)).cast(pa.string())
            ids = pc.binary_join_element_wise(name, indices, "__").cast(pa.large_binary())
            yield Records(columns.struct(columns.fields(piece.data) | {"tfds_id": ids}, size))
            first += size

    return dataclasses.replace(chunk, read=read)


def listing(builder: Any, instructions: Sequence[Any], decoders: Any, config: Any) -> Listing:
    """Returns the records that TFDS's file instructions name, under a `tfds.ReadConfig`."""
    if config.experimental_interleave_sort_fn:
        instructions = config.experimental_interleave_sort_fn(instructions)
    kind = _format(builder, config)
    paths = [os.fspath(part.filename) for part in instructions]
    if config.file_format:
        convert = tfds.core.file_adapters.convert_path_to_file_format
        paths = [os.fspath(convert(path, kind)) for path in paths]
    counts = {path: part.examples_in_shard for path, part in zip(paths, instructions, strict=True)}
    listed = []
    for path in counts:
        if not (matches := files.match(path)):
            raise TextmixError(f"{path} is missing. Delete its folder and prepare it again.")
        listed.append(matches[0])
    cuts = dict(zip(counts, _cut(listed, list(counts.values()), kind.value), strict=True))
    parts = [
        row_range
        for path, part in zip(paths, instructions, strict=True)
        for row_range in row_ranges.within(cuts[path], part.skip, part.skip + part.take)
    ]
    parser = _parser(builder.info.features, decoders)
    spec = parser.spec
    bad = BadRecords(can_skip=False)
    chunks = [row_ranges.chunk(row_range, parser, bad, "record") for row_range in parts]
    if config.add_tfds_id:
        spec = spec | {"tfds_id": record_parsers.RECORD}
        chunks = list(map(_with_ids, chunks, parts))
    ranges = [(part.basename(), part.skip, part.take) for part in instructions]
    identity = fingerprints.digest(["tfds", ranges, tensor_codec.to_tf_spec(spec), decoders])
    return Listing(
        spec,
        chunks,
        listed,
        identity,
        nondeterminism=[parser.nondeterminism] if parser.nondeterminism else [],
    )
