"""Random tables, written by other libraries in each format, are read back whole and in shards."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix

pytestmark = pytest.mark.usefixtures("tiny_pieces")

TRICKY = st.sampled_from([*'",;\t|\n\r \\{}\0\ufeff\u2028é日🤗', "NA", "007", "2024-01-02", "null"])
TEXT = st.lists(TRICKY | st.text(max_size=20), max_size=6).map("".join)
LINE = TEXT.map(lambda text: "-" + text.replace("\n", "").replace("\r", "").replace("\0", ""))
INTEGER = st.integers(-(2**63), 2**63 - 1)
RECORD = st.fixed_dictionaries(
    {
        "text": TEXT,
        "number": INTEGER,
        "score": st.floats(allow_nan=False),
        "flag": st.booleans(),
        "meta": st.fixed_dictionaries({"grid": st.lists(st.lists(TEXT, max_size=2), max_size=2)}),
        "turns": st.lists(st.fixed_dictionaries({"role": TEXT, "n": INTEGER}), max_size=2),
    }
)
FULL = {
    "text": "",
    "number": 0,
    "score": 0.5,
    "flag": True,
    "meta": {"grid": [["a"]]},
    "turns": [{"role": "user", "n": 1}],
}
RECORDS = st.lists(RECORD, max_size=12).map(lambda records: [FULL, *records])
ENDS = st.sampled_from(["\n", "\r\n"])
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
WAYS = st.integers(2, 5)


@pytest.fixture
def check(read):
    def reads_as(source, expected, ways):
        assert read(source) == expected
        assert source.num_input_examples("train") == len(expected)
        shards = [read(source, shard=textmix.ShardInfo(index, ways)) for index in range(ways)]
        assert [row for shard in shards for row in shard] == expected
        assert max(map(len, shards)) - min(map(len, shards)) <= 1
        assert sorted(map(repr, read(source, shuffle=True))) == sorted(map(repr, read(source)))

    return reads_as


@pytest.fixture
def save(write):
    return lambda data, packed: write(gzip.compress(data), "a.gz") if packed else write(data)


def with_turns_as_lists(record):
    return record | {"turns": {key: [t[key] for t in record["turns"]] for key in ("n", "role")}}


@pytest.mark.slow
@given(st.lists(LINE | st.just(""), max_size=20), ENDS, ENCODINGS, st.booleans(), WAYS, st.data())
def test_text_lines(save, check, lines, end, encoding, packed, ways, data):
    header, last = data.draw(st.integers(0, 3)), data.draw(st.sampled_from(["", "last"]))
    text = "".join(line + end for line in lines) + last
    files = save(text.encode(encoding), packed)
    source = textmix.TextLineDataSource(files, header, encoding=encoding)
    check(source, (lines + [last] * bool(last))[header:], ways)


@pytest.mark.slow
@given(st.lists(st.tuples(LINE, LINE | st.just("")), max_size=20), ENDS, st.booleans(), WAYS)
def test_parallel_text(save, check, pairs, end, packed, ways):
    left = save(end.join(pair[0] for pair in pairs).encode("utf-8-sig"), False)
    right = save("".join(pair[1] + "\n" for pair in pairs).encode(), packed)
    source = textmix.ParallelTextDataSource({"train": {"a": left["train"], "b": right["train"]}})
    check(source, [{"a": a, "b": b} for a, b in pairs], ways)


@pytest.mark.slow
@given(RECORDS, ENDS, ENCODINGS, st.booleans(), st.booleans(), WAYS)
def test_json_lines(save, check, records, end, encoding, packed, escaped, ways):
    text = end.join(json.dumps(record, ensure_ascii=escaped) for record in records)
    source = textmix.JsonlDataSource(save(text.encode(encoding), packed), encoding=encoding)
    check(source, list(map(with_turns_as_lists, records)), ways)


@pytest.mark.slow
@given(RECORDS, st.data())
def test_json_lines_beside_a_bad_one_keep_their_values(write, read, skipped, records, data):
    lines = list(map(json.dumps, records))
    bad = data.draw(st.sampled_from(["{", "[]", "{}", '{"text": 1}', lines[0] + lines[0], "3"]))
    lines.insert(data.draw(st.integers(1, len(lines))), bad)
    source = textmix.JsonlDataSource(write("\n".join(lines)), on_error="skip")
    assert read(source) == list(map(with_turns_as_lists, records))
    assert skipped(source) == 1


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(st.tuples(LINE, TEXT, TEXT), max_size=12),
    st.sampled_from(",;\t|"),
    ENDS,
    ENCODINGS,
    st.booleans(),
    WAYS,
)
def test_csv(save, check, rows, delimiter, end, encoding, packed, ways):
    text = io.StringIO(newline="")
    quoting = csv.QUOTE_ALL if end == "\n" else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerows([("first", "second", "third"), *rows])
    source = textmix.CsvDataSource(
        save(text.getvalue().encode(encoding), packed), encoding=encoding
    )
    # A line end within a field is LF, however the file was saved.
    expected = [[field.replace("\r\n", "\n") for field in row] for row in rows]
    check(source, [dict(zip(("first", "second", "third"), r, strict=True)) for r in expected], ways)


@pytest.mark.slow
@given(st.lists(st.tuples(LINE, TEXT), min_size=1, max_size=8), WAYS)
def test_csv_with_a_space_after_each_comma(write, check, rows, ways):
    rows = [[field.replace("\r", "") for field in row] for row in rows]
    lines = [", ".join('"' + field.replace('"', '""') + '"' for field in row) for row in rows]
    source = textmix.CsvDataSource(write("\n".join(["a, b", *lines])))
    check(source, [{"a": a, "b": b} for a, b in rows], ways)


@pytest.mark.slow
@given(RECORDS, st.integers(1, 20), WAYS)
def test_parquet(write, check, records, group, ways):
    files = write(b"")
    pq.write_table(pa.Table.from_pylist(records), files["train"], row_group_size=group)
    check(textmix.ParquetDataSource(files), list(map(with_turns_as_lists, records)), ways)


@settings(max_examples=5)
@given(RECORDS, WAYS)
def test_hugging_face(check, records, ways):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset(pa.Table.from_pylist(records)).select(range(len(records))[::-1])
    source = textmix.HuggingFaceDataSource({"train": rows})
    check(source, list(map(with_turns_as_lists, records[::-1])), ways)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["", "GZIP", "ZLIB", "array_record"])
@settings(max_examples=6)
@given(st.lists(st.tuples(TEXT, st.lists(INTEGER, max_size=9)), max_size=20), WAYS)
def test_tf_examples(write, check, storage, rows, ways):
    files = write(b"")
    if storage == "array_record":
        writer, storage = ArrayRecordWriter(str(files["train"]), "group_size:3"), None
    else:
        writer = tf.io.TFRecordWriter(str(files["train"]), storage)
    for text, numbers in rows:
        example = tf.train.Example()
        example.features.feature["text"].bytes_list.value.append(text.encode())
        example.features.feature["numbers"].int64_list.value.extend(numbers)
        writer.write(example.SerializeToString())
    writer.close()
    features = {
        "text": tf.io.FixedLenFeature([], tf.string),
        "numbers": tf.io.RaggedFeature(tf.int64),
    }
    source = textmix.TFExampleDataSource(files, features, compression_type=storage)
    check(source, [{"text": text, "numbers": numbers} for text, numbers in rows], ways)
