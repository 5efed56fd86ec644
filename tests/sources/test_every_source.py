"""What every source over files promises: even shards, a good shuffle, resuming, remote paths."""

import functools
import gzip
import json
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordWriter

import textmix
from textmix import ShardInfo
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.readers import shuffling
from textmix.readers.budgets import Budget

TEXT = {"text": tf.io.FixedLenFeature([], tf.string)}


def write_lines(header, form, opener=open):
    def write(path, texts):
        with opener(path, "wt") as out:
            out.write(header + "".join(form % text + "\n" for text in texts))

    return write


def write_records(open_writer):
    def write(path, texts):
        writer = open_writer(str(path))
        for text in texts:
            example = tf.train.Example()
            example.features.feature["text"].bytes_list.value.append(text.encode())
            writer.write(example.SerializeToString())
        writer.close()

    return write


def examples(files):
    return textmix.TFExampleDataSource(files, TEXT)


FORMATS = {
    "txt": (write_lines("", "%s"), textmix.TextLineDataSource),
    "jsonl": (write_lines("", '{"text": "%s"}'), textmix.JsonlDataSource),
    "jsonl.gz": (
        write_lines("", '{"text": "%s"}', functools.partial(gzip.open, compresslevel=1)),
        textmix.JsonlDataSource,
    ),
    "csv": (write_lines("id,text\n", '"1\n2",%s'), textmix.CsvDataSource),
    "en": (
        write_lines("", "%s"),
        lambda files: textmix.ParallelTextDataSource({"train": {"text": files["train"]}}),
    ),
    "parquet": (
        lambda path, texts: pq.write_table(pa.table({"text": texts}), path),
        textmix.ParquetDataSource,
    ),
    "tfrecord": (write_records(tf.io.TFRecordWriter), examples),
    "array_record": (
        write_records(lambda path: ArrayRecordWriter(path, "group_size:1,uncompressed")),
        examples,
    ),
}


@pytest.fixture(params=FORMATS)
def ending(request):
    return request.param


@pytest.fixture
def numbered(tmp_path, ending):
    """Returns a function that writes files of consecutive numbers, and gives their source."""

    def source(*sizes, width=1):
        for index, size in enumerate(sizes):
            first = sum(sizes[:index])
            noise = random.Random(0)  # It keeps compressed files large.
            texts = [f"{first + n} {noise.randbytes(width // 2).hex()}" for n in range(size)]
            FORMATS[ending][0](tmp_path / f"part-{index}.{ending}", texts)
        return FORMATS[ending][1]({"train": tmp_path / f"part-*.{ending}"})

    return source


def numbers(rows):
    return [int((row["text"] if isinstance(row, dict) else row).split()[0]) for row in rows]


@pytest.mark.slow
def test_two_files_on_three_unseeded_hosts_give_each_example_once(numbered, listed):
    source = numbered(10, 10)
    shards = [source.get_dataset("train", True, None, ShardInfo(n, 3)) for n in range(3)]
    assert sorted(n for shard in shards for n in numbers(listed(shard))) == list(range(20))


def test_three_files_of_ten_give_two_hosts_fifteen_each(numbered, read):
    source = numbered(10, 10, 10)
    shards = [numbers(read(source, shard=ShardInfo(index, 2))) for index in range(2)]
    assert shards == [list(range(15)), list(range(15, 30))]


def test_one_file_of_many_chunks_is_sharded_evenly(numbered, read):
    source = numbered(3001, width=300)
    shards = [numbers(read(source, shard=ShardInfo(index, 3))) for index in range(3)]
    assert shards == [list(range(1001)), list(range(1001, 2001)), list(range(2001, 3001))]


@pytest.mark.slow
def shuffled_epoch(source, share):
    lane = LaneOrder(defaults.choose(seed=1, shuffle=True, share=share), "")
    return shuffling.shuffled(source._open_split("train").epochs(lane, Budget(share))).plan(0)


def test_a_sorted_file_is_mixed_from_the_first_example_on(numbered):
    """The pool holds a tenth of the file, so only reading its chunks out of order can pass."""
    plan = shuffled_epoch(numbered(5000, width=4000), share=1 / 32)
    block, _ = next(plan.open())
    first = numbers(block.data.to_pylist()[:200])
    assert max(first) - min(first) > 2500


def test_reading_resumes_after_any_block(numbered):
    plan = shuffled_epoch(numbered(2000, 1000, width=400), share=1 / 256)
    whole = [(numbers(block.data.to_pylist()), state) for block, state in plan.open()]
    assert len(whole) > 2
    for index, (_, state) in enumerate(whole):
        rest = [numbers(b.data.to_pylist()) for b, _ in plan.open(json.loads(json.dumps(state)))]
        assert rest == [found for found, _ in whole[index + 1 :]]


@pytest.mark.slow
def test_a_task_over_the_source_is_cached_and_resumed(numbered, listed, tmp_path):
    def as_text(row):
        return {"text": row["text"] if isinstance(row, dict) else row}

    steps = [textmix.map_over_dataset(as_text), textmix.preprocessors.tokenize_and_append_eos]
    features = {"text": textmix.Feature(textmix.ByteVocabulary())}
    task = textmix.Task(
        "numbers", numbered(30, 9), features, [*steps, textmix.CacheDatasetPlaceholder()]
    )
    options = {"sequence_length": {"text": 8}, "batch_size": 2}
    with textmix.Loader(task, **options) as first, textmix.Loader(task, **options) as second:
        next(first)
        second.set_state(first.get_state())
        assert next(second)["text"].tolist() == next(first)["text"].tolist()
    textmix.cache_task(task, tmp_path / "cache")
    before = textmix.get_global_cache_dirs()
    textmix.set_global_cache_dirs([tmp_path / "cache"])
    try:
        cached = listed(textmix.get_dataset(task, use_cached=True))
    finally:
        textmix.set_global_cache_dirs(before)
    assert [row["text"] for row in cached] == [r["text"] for r in listed(textmix.get_dataset(task))]


@pytest.mark.slow
def test_remote_files_give_what_local_ones_give(numbered, read, bucket, ending, tmp_path):
    numbered(3000, 5, width=1000)
    for path in tmp_path.glob("part-*"):
        fsspec.filesystem("s3").pipe(f"{bucket}/{path.name}", path.read_bytes())
    source = FORMATS[ending][1]({"train": f"{bucket}/part-?.{ending}"})
    shards = [numbers(read(source, shard=ShardInfo(index, 2))) for index in range(2)]
    assert shards == [list(range(1503)), list(range(1503, 3005))]
