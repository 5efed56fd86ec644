"""TFRecord and ArrayRecord files."""

import functools
import gzip

import pytest
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordWriter

from textmix import ProtoDataSource, TextmixError, TFExampleDataSource

TEXT = {"text": tf.io.FixedLenFeature([], tf.string)}


def example(text, numbers=()):
    message = tf.train.Example()
    message.features.feature["text"].bytes_list.value.append(text)
    message.features.feature["numbers"].int64_list.value.extend(numbers)
    return message.SerializeToString()


@pytest.fixture
def records(write):
    def new_file(serialized, name="data", compression=""):
        files = write(b"", name)
        with tf.io.TFRecordWriter(str(files["train"]), compression) as writer:
            for record in serialized:
                writer.write(record)
        return files

    return new_file


@pytest.mark.parametrize(
    "more",
    [
        {"numbers": tf.io.VarLenFeature(tf.int64)},
        {"numbers": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)},
        {"numbers": tf.io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True)},
        {"other": tf.io.RaggedFeature(tf.int64, "numbers")},
        {"absent": tf.io.FixedLenFeature([2], tf.float32, [0.5, 1.5])},
    ],
)
def test_examples_are_those_that_tensorflow_parses(records, listed, more):
    files = records([example(b"a", [1, 2]), example(b""), example(b"\xff", [3, 0, 0, 4])])
    parse = functools.partial(tf.io.parse_single_example, features=TEXT | more)
    expected = tf.data.TFRecordDataset(str(files["train"])).map(parse)
    dataset = TFExampleDataSource(files, TEXT | more).get_dataset("train", shuffle=False)
    assert dataset.element_spec == expected.element_spec
    assert listed(dataset) == listed(expected)


def test_a_proto_source_decodes_each_record(records, read):
    def decode(record):
        return {"words": tf.strings.split(record)}

    source = ProtoDataSource(records([b"a b", b"", b"c"]), decode)
    assert read(source) == [{"words": ["a", "b"]}, {"words": []}, {"words": ["c"]}]


def test_compression_comes_from_the_ending_the_argument_or_the_reader(records, read):
    assert read(TFExampleDataSource(records([example(b"a")], "a.gz", "GZIP"), TEXT)) == [
        {"text": "a"}
    ]
    files = records([example(b"a")], compression="GZIP")
    with pytest.raises(TextmixError, match="compression_type='GZIP'"):
        read(TFExampleDataSource(files, TEXT))
    reader = functools.partial(tf.data.TFRecordDataset, compression_type="GZIP")
    assert read(TFExampleDataSource(files, TEXT, reader)) == [{"text": "a"}]


@pytest.mark.parametrize("bad", [b"not a proto", b""])
def test_a_record_that_does_not_fit_is_named_or_counted(records, read, skipped, bad):
    files = records([example(b"a"), example(b"b"), bad, example(b"c")])
    with pytest.raises(TextmixError, match="0-data, record 3: cannot parse"):
        read(TFExampleDataSource(files, TEXT))
    source = TFExampleDataSource(files, TEXT, on_error="skip")
    assert ([row["text"] for row in read(source)], skipped(source)) == (["a", "b", "c"], 1)


def test_any_changed_byte_and_any_cut_is_an_error(records, write):
    data = records([b"first", b"second record"])["train"].read_bytes()

    def read(damaged):
        (chunk,) = TFExampleDataSource(write(damaged), TEXT, on_error="skip")._list("train").chunks
        return list(chunk.read())

    for at in range(22, len(data)):
        with pytest.raises(TextmixError, match="record 2: the checksum is wrong"):
            read(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with pytest.raises(TextmixError, match="record 2: the file is cut short"):
            read(data[:at])


def test_a_record_of_ten_megabytes_is_read_and_one_past_the_limit_refused(records, write, read):
    texts = ["short", "word " * 2_000_000, "short"]
    files = records([example(text.encode()) for text in texts])
    assert [row["text"] for row in read(TFExampleDataSource(files, TEXT))] == texts
    start = records([bytes(65 << 20)])["train"].read_bytes()[:1000]
    with pytest.raises(TextmixError, match=r"record 1: .* limit of 64 MiB"):
        read(TFExampleDataSource(write(gzip.compress(start), "a.gz"), TEXT))


def test_an_array_record_file_that_is_cut_short_is_named(write, read):
    files = write(b"")
    writer = ArrayRecordWriter(str(files["train"]), "group_size:1")
    writer.write(example(b"a"))
    writer.close()
    with pytest.raises(TextmixError, match="1-data as ArrayRecord"):
        read(TFExampleDataSource(write(files["train"].read_bytes()[:200]), TEXT))


def test_a_wrong_description_is_refused_at_once():
    with pytest.raises(TextmixError, match="feature_description must be a dict"):
        TFExampleDataSource({"train": "unread"}, {"text": tf.string})
