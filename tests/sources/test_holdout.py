"""`with_holdout` takes splits out of `train`, and a record stays in its split for good."""

import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import textmix
from textmix import ShardInfo, TextmixError, utils
from textmix import preprocessors as p

RECORDS = [{"site": f"s{n % 50}", "text": f"text {n}"} for n in range(1000)]


def held_out(value, low, high):
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return low <= int(hashlib.sha256(f"0:{text}".encode()).hexdigest(), 16) / 2**256 < high


def jsonl(write, records=RECORDS):
    return textmix.JsonlDataSource(write("".join(json.dumps(r) + "\n" for r in records)))


@pytest.fixture(params=["jsonl", "parquet", "csv", "memory", "function"])
def source(request, write, tmp_path):
    table = pa.Table.from_pylist(RECORDS)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=300)
    rows = "".join(f"{r['text']},{r['site']}\n" for r in RECORDS)
    return {
        "jsonl": lambda: jsonl(write),
        "parquet": lambda: textmix.ParquetDataSource({"train": tmp_path / "a.parquet"}),
        "csv": lambda: textmix.CsvDataSource(write(f"text,site\n{rows}")),
        "memory": lambda: textmix.InMemoryDataSource({"train": RECORDS}),
        "function": lambda: textmix.FunctionDataSource(
            lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(table.to_pydict()),
            ["train"],
        ),
    }[request.param]()


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "site"])
def test_the_hash_alone_decides_in_every_format(source, read, key):
    found = source.with_holdout(key=key, validation=0.1, test=0.2)
    assert found.splits == ("train", "validation", "test")
    for split, bounds in {"validation": (0, 0.1), "test": (0.1, 0.3), "train": (0.3, 1)}.items():
        expected = [r for r in RECORDS if held_out(r[key] if key else r, *bounds)]
        shards = [read(found, split, ShardInfo(n, 3), shuffle=True) for n in range(3)]
        assert read(found, split) == expected
        assert sorted(str(r) for shard in shards for r in shard) == sorted(map(str, expected))
        assert found.num_input_examples(split) in (None, len(expected))


@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize(
    "step", [p.template(targets="{text}"), p.map_python(lambda r: {"targets": r["text"]})]
)
def test_a_task_over_a_holdout_is_cached_and_traced(source, tmp_path, step, use_cached):
    vocabulary = textmix.ByteVocabulary()
    steps = [step, p.tokenize, textmix.CacheDatasetPlaceholder()]
    features = {"targets": textmix.Feature(vocabulary, add_eos=False)}
    task = textmix.Task("held", source.with_holdout(validation=0.1), features, steps)
    if use_cached:
        textmix.cache_task(task, tmp_path / "cache")
        textmix.set_global_cache_dirs([tmp_path / "cache"])
    options = {"sequence_length": {"targets": 9}, "batch_size": 200, "num_epochs": 1}
    loader = textmix.Loader(task, "validation", use_cached=use_cached, lanes=2, **options)
    texts = [vocabulary.decode(row) for row in next(loader)["targets"] if row.any()]
    assert sorted(texts) == sorted(r["text"] for r in RECORDS if held_out(r, 0, 0.1))
    assert loader.stats()["tasks"]["held"]["examples_dropped"] == 0
    if isinstance(source, textmix.JsonlDataSource):
        assert [f"text {each.line - 1}" for each in loader.explain()] == texts


def test_the_order_of_keys_and_null_fields_move_nothing(write, read):
    rewritten = [{"text": r["text"], "note": None, "site": r["site"]} for r in RECORDS]
    sources = [jsonl(write, each).with_holdout(test=0.5) for each in (RECORDS, rewritten)]
    steps = [p.template(targets="{text}"), p.tokenize]
    features = {"targets": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)}
    tasks = [textmix.Task("t", source, features, steps) for source in sources]
    old, new = (
        [e["text"].numpy() for e in t.get_dataset(None, "test", shuffle=False)] for t in tasks
    )
    assert old == new


def test_a_second_holdout_draws_anew_and_other_splits_stay(write, read):
    lines = write("".join(f"{n}\n" for n in range(2000)))
    source = textmix.TextLineDataSource(lines | {"extra": lines["train"]})
    source = source.with_holdout(validation=0.2).with_holdout(test=0.25)
    found = {split: read(source, split) for split in source.splits}
    assert sorted(found["train"] + found["validation"] + found["test"]) == sorted(found["extra"])
    assert 340 < len(found["test"]) < 460


def test_wrong_arguments_are_explained(write, read):
    for shares in ({}, {"a": 0}, {"a": 0.5, "b": 0.5}, {"a": "1%"}):
        with pytest.raises(TextmixError, match="shares above 0"):
            jsonl(write).with_holdout(**shares)
    with pytest.raises(TextmixError, match="'train' already"):
        jsonl(write).with_holdout(train=0.5)
    with pytest.raises(TextmixError, match=r"key='sight'.*'site'"):
        read(jsonl(write).with_holdout(key="sight", test=0.5))


@pytest.mark.parametrize("key", [["text"], ("text", "site")])
def test_a_list_of_fields_is_hashed_as_a_record_of_those_alone(source, read, key):
    expected = [r for r in RECORDS if held_out({name: r[name] for name in key}, 0, 0.1)]
    assert read(source.with_holdout(key=key, validation=0.1), "validation") == expected


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "tfrecord"])
def test_a_source_of_some_fields_asks_for_the_key_that_keeps_its_split(write, read, tmp_path, kind):
    if kind == "jsonl":
        lines = write("".join(json.dumps(r) + "\n" for r in RECORDS))
        narrow = textmix.JsonlDataSource(lines, fields=["text"])
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
        narrow = textmix.ParquetDataSource({"train": tmp_path / "a.parquet"}, fields=["text"])
    elif kind == "tfrecord":
        with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
            for record in RECORDS:
                writer.write(utils.dict_to_tfexample(record).SerializeToString())
        described = {"text": tf.io.FixedLenFeature([], tf.string)}
        narrow = textmix.TFExampleDataSource({"train": tmp_path / "a.tfrecord"}, described)
    else:
        rows = "".join(f"{r['text']},{r['site']}\n" for r in RECORDS)
        narrow = textmix.CsvDataSource(write(f"text,site\n{rows}"), columns=["text"])

    split = narrow.with_holdout(key=["text"], validation=0.1)
    for lacking_key in (narrow, split):
        with pytest.raises(TextmixError, match=r"needs a key.*key=\['text'\]"):
            lacking_key.with_holdout(test=0.1)
    texts = [{"text": r["text"]} for r in RECORDS]
    assert read(split, "validation") == [r for r in texts if held_out(r, 0, 0.1)]


def test_a_list_of_fields_takes_dotted_paths_and_refuses_unknown_ones(write, read):
    source = jsonl(write, [{"meta": record, "n": n} for n, record in enumerate(RECORDS)])
    held = read(source.with_holdout(key=["meta.site"], test=0.3), "test")
    expected = [r for r in RECORDS if held_out({"meta": {"site": r["site"]}}, 0, 0.3)]
    assert [record["meta"] for record in held] == expected
    with pytest.raises(TextmixError, match=r"key='meta\.sight'"):
        read(source.with_holdout(key=["n", "meta.sight"], test=0.3))
    with pytest.raises(TextmixError, match="list of names"):
        source.with_holdout(key=[], test=0.3)
