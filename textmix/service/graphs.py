"""Sources as TensorFlow graphs, for the workers of a tf.data service, which have no textmix."""

import dataclasses
import functools
import gzip
import os
from collections.abc import Callable, Sequence
from typing import Any

import fsspec
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core import example_parser

from textmix import files
from textmix.core import seeds, specs
from textmix.core.errors import TextmixError
from textmix.formats import array_records, decoding, lines
from textmix.sources.base import DataSource
from textmix.sources.function import FileDataSource, FunctionDataSource
from textmix.sources.memory import InMemoryDataSource
from textmix.sources.records import ProtoDataSource, TFExampleDataSource
from textmix.sources.text import TextLineDataSource
from textmix.sources.tfds import TfdsDataSource
from textmix.tfdata import nondeterminism, tensor_codec, tfds_files
from textmix.tfdata.bridge import plain

_BLOCK_BYTES = 256 << 10
_MAX_GZIP_BYTES = 1 << 30  # A worker unpacks a text file in memory.
_END = b"the end of the file"


@dataclasses.dataclass(frozen=True)
class Graph:
    """A split as files that TensorFlow alone can read. A source with no files counts as one.

    Attributes:
      count: The number of files.
      records: Gives the records of the file whose index is in a tensor.
      decode: Makes an example of a record, if it is not one already.
      ordered: Whether `records` gives the same each time, so that workers can share a file.
    """

    count: int
    records: Callable[[tf.Tensor], tf.data.Dataset]
    decode: Callable[..., Any] | None = None
    ordered: bool = True


def _picker(*values: Sequence[Any]) -> Callable[[tf.Tensor], list[tf.Tensor]]:
    """Returns the function that takes one item from each list, of strings or of integers."""

    def pick(index: tf.Tensor) -> list[tf.Tensor]:
        kinds = [tf.string if not v or isinstance(v[0], bytes) else tf.int64 for v in values]
        return [tf.gather(tf.constant(*pair), index) for pair in zip(values, kinds, strict=True)]

    return pick


def _paths(paths: Sequence[str]) -> list[bytes]:
    schemes = {None, *tf.io.gfile.get_registered_schemes()}
    for path in paths:
        if fsspec.core.split_protocol(path)[0] not in schemes:
            raise TextmixError(
                f"TensorFlow has no file system for {path}. Copy the files to a folder that the "
                "workers share"
            )
    return [os.fsencode(path) for path in paths]


def _compressions(
    source: Any, source_files: Sequence[files.File], known: Sequence[str]
) -> list[bytes]:
    """Returns how each file is compressed, after refusing the options that need Python."""
    if source._bad.skips:
        raise TextmixError('on_error="skip" could not count what it skips. Remove that option')
    kinds = [source._storage.compression(file).upper() for file in source_files]
    for file, kind in zip(source_files, kinds, strict=True):
        if kind not in ("", *known):
            raise TextmixError(f"{file.path} is compressed with {kind}. Store it plain or as GZIP")
    return [kind.encode() for kind in kinds]


def _is_ordered(dataset: tf.data.Dataset) -> bool:
    findings = nondeterminism.examine(dataset)
    return not findings.disorder and not findings.seeds


def _plain_bytes(path: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
    odd = size % _BLOCK_BYTES
    whole = tf.data.FixedLengthRecordDataset(path, _BLOCK_BYTES, footer_bytes=odd)
    rest = tf.data.FixedLengthRecordDataset(path, tf.maximum(odd, 1), header_bytes=size - odd)
    return whole.concatenate(rest)


def _gzip_bytes(path: tf.Tensor) -> tf.data.Dataset:
    # TensorFlow takes a file that is cut short for a whole one, so a member of ours must follow
    # it. A long comment in that member keeps TensorFlow from stopping at an empty one before it.
    ours = gzip.compress(_END, mtime=0)
    comment = tf.fill([1024], "x" * 512)
    header = [ours[:3], b"\x10", ours[4:10], tf.strings.reduce_join(comment), b"\0"]
    packed = tf.strings.join([tf.io.read_file(path), *header, ours[10:]])
    text = tf.io.decode_compressed(packed, "GZIP")
    size = tf.maximum(tf.size(tf.io.decode_raw(text, tf.uint8), tf.int64) - len(_END), 0)
    end = tf.strings.substr(text, size, tf.constant(len(_END), tf.int64))
    message = tf.strings.join([path, " is cut short. Write it again."])
    with tf.control_dependencies([tf.debugging.Assert(end == _END, [message])]):
        starts = tf.data.Dataset.range(0, tf.identity(size), _BLOCK_BYTES)
    return starts.map(
        plain(lambda at: tf.strings.substr(text, at, tf.minimum(size - at, _BLOCK_BYTES)))
    )


def _lines(blocks: tf.data.Dataset) -> tf.data.Dataset:
    """Cuts bytes into lines. `TextLineDataset` would also drop each CR inside a line."""

    def cut(state: Any, block: tf.Tensor) -> Any:
        first, held = state
        marked = first & (tf.strings.substr(block, 0, 3) == b"\xef\xbb\xbf")
        ending = tf.where((block == "") & (held != ""), "\n", "")
        block = tf.strings.substr(block, tf.where(marked, 3, 0), _BLOCK_BYTES)
        lines = tf.strings.split([tf.strings.join([held, block, ending])], "\n").values
        return (False, lines[-1]), tf.strings.regex_replace(lines[:-1], r"\r\z", "")

    ended = blocks.concatenate(tf.data.Dataset.from_tensors(""))
    return ended.scan((True, ""), plain(cut)).unbatch()


def _text(source: TextLineDataSource, split: str) -> Graph:
    if source._encoding != "utf-8":
        raise TextmixError(f"its encoding is {source._encoding}. Convert the files to UTF-8")
    source_files = [file for file in source._files(split) if file.size]
    kinds = _compressions(source, source_files, ["GZIP"])
    pick = _picker(
        _paths([file.path for file in source_files]), [file.size for file in source_files], kinds
    )
    for file, kind in zip(source_files, kinds, strict=True):
        if kind and file.size > _MAX_GZIP_BYTES:
            raise TextmixError(f"{file.path} is a GZIP file of over 1 GiB. Unpack or divide it")
        text = lines.PlainText(file, source._storage, "utf-8", source._header)
        next(text.blocks(), None)  # The start of a file shows a wrong encoding, or an archive.
        if text.ends_lines_in_cr:
            raise TextmixError(f"the lines of {file.path} end in CR alone. Save it with LF or CRLF")

    def records(index: tf.Tensor) -> tf.data.Dataset:
        path, size, kind = pick(index)
        blocks = tf.cond(kind == "", lambda: _plain_bytes(path, size), lambda: _gzip_bytes(path))
        numbered = _lines(blocks).enumerate(1).skip(source._header)
        return numbered.map(plain(lambda number, line: (path, number, line)))

    def checked(path: tf.Tensor, number: tf.Tensor, line: tf.Tensor) -> tf.Tensor:
        valid = tf.strings.unicode_transcode(line, "UTF-8", "UTF-8") == line

        def refuse() -> tf.Tensor:
            where = [path, ", line ", tf.strings.as_string(number), ": "]
            message = tf.strings.join([*where, decoding.invalid("utf-8")])
            with tf.control_dependencies([tf.debugging.Assert(valid, [message])]):
                return tf.identity(line)

        return tf.cond(valid, lambda: line, refuse)

    if not source_files:
        return Graph(1, lambda _: tf.data.Dataset.from_tensors("").take(0))
    return Graph(len(source_files), records, plain(checked))


def _each_file(read: Callable[[tf.Tensor], Any], source_files: Sequence[files.File]) -> Graph:
    pick = _picker(_paths([file.path for file in source_files]))
    ordered = _is_ordered(read(tf.constant(source_files[0].path)))
    return Graph(len(source_files), lambda index: read(*pick(index)), ordered=ordered)


def _records(source: TFExampleDataSource | ProtoDataSource, split: str) -> Graph:
    source_files = source._files(split)
    if isinstance(source, ProtoDataSource):
        decode = source._decode_proto_fn
    else:
        parse = functools.partial(tf.io.parse_single_example, features=source.feature_description)
        decode = plain(lambda record: parse(record))
    if source._reader_cls is not tf.data.TFRecordDataset:
        _compressions(source, [], [])
        return dataclasses.replace(_each_file(source._reader_cls, source_files), decode=decode)
    kinds = _compressions(source, source_files, ["GZIP", "ZLIB"])
    pick = _picker(_paths([file.path for file in source_files]), kinds)
    if array_records.is_array_record(source_files[0]):
        raise TextmixError(f"{source_files[0].path} is an ArrayRecord file. Store it as TFRecord")
    return Graph(len(source_files), lambda index: tf.data.TFRecordDataset(*pick(index)), decode)


def _tfds(source: TfdsDataSource, split: str) -> Graph:
    loader = source.tfds_dataset
    builder = loader._prepared(split)
    config = loader.read_config
    kind = tfds_files._format(builder, config)
    if kind.value != "tfrecord" or not tfds_files.is_listable(builder, config):
        raise TextmixError(
            f"{builder.info.full_name} is not stored as TFRecord. Prepare it with "
            'file_format="tfrecord"'
        )
    parts = loader.files(split)
    features = builder.info.features
    decoders = loader._decoders
    paths = [os.fspath(part.filename) for part in parts]
    if config.file_format:
        convert = tfds.core.file_adapters.convert_path_to_file_format
        paths = [os.fspath(convert(path, kind)) for path in paths]
    if isinstance(decoders, tfds.decode.PartialDecoding):
        features = decoders.extract_features(features)
        decoders = decoders.decoders
    parser = example_parser.ExampleParser(features.get_serialized_info())
    names = [os.fsencode(os.path.basename(path)) for path in paths]
    pick = _picker(_paths(paths), names, [p.skip for p in parts], [p.take for p in parts])

    def records(index: tf.Tensor) -> tf.data.Dataset:
        path, name, skip, take = pick(index)
        numbered = tf.data.TFRecordDataset(path).enumerate().skip(skip).take(take)
        return numbered.map(plain(lambda number, record: (name, number, record)))

    def decode(name: tf.Tensor, number: tf.Tensor, record: tf.Tensor) -> Any:
        example = features.decode_example(parser.parse_example(record), decoders=decoders)
        if not config.add_tfds_id:
            return example
        return example | {"tfds_id": tf.strings.join([name, "__", tf.strings.as_string(number)])}

    return Graph(len(parts), records, decode)


def _memory(source: InMemoryDataSource, split: str) -> Graph:
    spec = source._list(split).spec
    data = source._data[split][1] if split in source._data else specs.empty(spec)
    leaves = specs.leaves(spec)
    encoded = [
        tensor_codec.indexed(
            list(map(tf.constant, tensor_codec.encode(leaf, column), tensor_codec.dtypes(leaf)))
        )
        for leaf, column in zip(leaves, specs.leaf_columns(spec, data), strict=True)
    ]

    def example(index: tf.Tensor) -> Any:
        tensors = (
            tensor_codec.example_at(*pair, index) for pair in zip(leaves, encoded, strict=True)
        )
        return tensor_codec.element_of(spec, tensors)

    return Graph(1, lambda _: tf.data.Dataset.range(len(data)), plain(example))


def _function(source: FunctionDataSource, split: str, seed: int) -> Graph:
    with seeds.map_seed_manager(seed):
        dataset = source._make(split, False, seed % 2**31)
    if not isinstance(dataset, tf.data.Dataset):
        raise TextmixError(f"it returned {type(dataset).__name__}. Return a tf.data.Dataset")
    return Graph(1, lambda _: dataset, ordered=_is_ordered(dataset))


def _files(source: FileDataSource, split: str) -> Graph:
    return _each_file(source._reader, files.require(source._split_to_filepattern[split]))


_READERS: dict[Any, Callable[[Any, str], Graph]] = {
    TextLineDataSource: _text,
    TFExampleDataSource: _records,
    ProtoDataSource: _records,
    TfdsDataSource: _tfds,
    FileDataSource: _files,
    InMemoryDataSource: _memory,
}


def graph_of(source: DataSource, split: str) -> Callable[[int], Graph]:
    """Returns a split's graph for each seed. An error ends with a remedy, and no full stop."""
    kinds = (*_READERS, FunctionDataSource)
    if not isinstance(source, kinds) or source._is_overridden():  # type: ignore[attr-defined]
        names = ", ".join(kind.__name__ for kind in kinds)
        raise TextmixError(f"it is read by Python code. Use one of {names}")
    if isinstance(source, FunctionDataSource):
        return functools.lru_cache(1)(functools.partial(_function, source, split))
    graph = next(make for k, make in _READERS.items() if isinstance(source, k))(source, split)
    return lambda seed: graph
