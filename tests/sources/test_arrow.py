import collections
import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from textmix import Chunk, ShardInfo, TextmixError, preprocessors
from textmix.cache.build import tasks as build
from textmix.files.storage import PIECE_BYTES
from textmix.formats import record_batches
from textmix.readers.chunks import Records

BYTES = textmix.ByteVocabulary()


class Shelves(textmix.ArrowDataSource):
    """Each shelf is a list of dicts, with its version."""

    def __init__(self, shelves, batch_rows=7, **options):
        super().__init__(["train"], **options)
        self.shelves = shelves
        self.batch_rows = batch_rows
        self.asked = []

    def list_chunks(self, split):
        return [
            Chunk(name, len(json.dumps(records)), version)
            for name, (version, records) in self.shelves.items()
        ]

    def read_chunk(self, chunk, fields):
        self.asked.append((chunk.name, fields))
        records = self.shelves[chunk.name][1]
        for start in range(0, len(records), self.batch_rows):
            yield pa.RecordBatch.from_pylist(records[start : start + self.batch_rows])


def shelf(name, count, width=0, with_ids=True):
    records = [{"text": f"{name}{n}".ljust(width, "."), "year": n} for n in range(count)]
    if with_ids:
        records = [record | {"id": f"id-{name}{n}"} for n, record in enumerate(records)]
    return "1", records


def task_of(source, **options):
    steps = [
        preprocessors.template(targets="{text}"),
        preprocessors.tokenize,
        textmix.CacheDatasetPlaceholder(keep=[]),
        preprocessors.append_eos,
    ]
    return textmix.Task("shelves", source, {"targets": textmix.Feature(BYTES)}, steps, **options)


def loader_of(task, length=16, **options):
    options = {"batch_size": 4, "num_epochs": 1} | options
    return textmix.Loader(task, sequence_length={"targets": length}, **options)


def texts(batches):
    documents = []
    for batch in batches:
        for row, segments in zip(batch["targets"], batch["targets_segment_ids"], strict=True):
            numbers = range(1, segments.max() + 1)
            documents += [BYTES.decode(row[segments == n]).rstrip(".") for n in numbers]
    return documents


def names(**counts):
    return sorted(f"{name}{n}" for name, count in counts.items() for n in range(count))


def test_an_epoch_is_shuffled_and_has_each_record_once():
    task = task_of(Shelves({"a": shelf("a", 50), "b": shelf("b", 0), "c": shelf("c", 50)}))
    shuffled = texts(loader_of(task))
    assert sorted(shuffled) == names(a=50, c=50)
    assert {text[0] for text in shuffled[:20]} == {"a", "c"}


def test_only_the_needed_fields_are_asked_for():
    source = Shelves({"a": shelf("a", 5), "b": shelf("b", 5)})
    list(loader_of(task_of(source)))
    assert ("b", ["text"]) in source.asked
    assert ("b", None) not in source.asked


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_run_resumes_on_other_hosts_whatever_the_sizes_of_the_batches(shuffle, monkeypatch):
    monkeypatch.setattr("textmix.order.chunk_table.SMALL_BYTES", 0)
    shelves = {name: shelf(name, 700, width=1000) for name in "abc"}

    def hosts(count, batch_rows):
        task = task_of(Shelves(shelves, batch_rows))
        options = {"batch_size": 64, "lanes": 2, "shuffle": shuffle}
        return [
            loader_of(task, 1024, shard_info=ShardInfo(host, count), **options)
            for host in range(count)
        ]

    before = hosts(2, batch_rows=700)
    given_before = [text for host in before for text in texts(itertools.islice(host, 12))]
    (after,) = hosts(1, batch_rows=33)
    after.set_state([host.get_state() for host in before])
    assert sorted(given_before + texts(after)) == names(a=700, b=700, c=700)


def test_documents_are_excluded_by_their_id_or_else_by_chunk_and_row():
    with_ids = task_of(Shelves({"a": shelf("a", 4)}), exclude=["id-a2"])
    assert sorted(texts(loader_of(with_ids))) == ["a0", "a1", "a3"]

    without = task_of(Shelves({"x/a": shelf("a", 4, with_ids=False)}), exclude=["x/a:1"])
    loader = loader_of(without, shuffle=False)
    assert texts([next(loader)]) == ["a1", "a2", "a3"]
    assert [segment.id for segment in loader.explain()] == ["x/a:2", "x/a:3", "x/a:4"]


def test_a_holdout_takes_its_records_out_of_train():
    source = Shelves({"a": shelf("a", 200)}).with_holdout(validation=0.2, key="id")
    train = texts(loader_of(task_of(source)))
    validation = texts(loader_of(task_of(source), split="validation"))
    assert sorted(train + validation) == names(a=200)
    assert 20 < len(validation) < 60


@pytest.mark.slow
def test_workers_give_the_same_batches():
    task = task_of(Shelves({"a": shelf("a", 60)}))
    with loader_of(task, workers=1) as loader:
        assert texts(loader) == texts(loader_of(task))


def test_a_cache_reads_only_the_chunks_that_are_new_or_have_changed(tmp_path):
    source = Shelves({name: shelf(name, 20) for name in "abc"})
    task = task_of(source)
    textmix.cache_task(task, tmp_path)
    textmix.set_global_cache_dirs([tmp_path])

    source.shelves["c"] = "2", shelf("x", 20)[1]  # It has the same size.
    source.shelves["d"] = shelf("d", 20)
    with pytest.raises(TextmixError, match="stale: the source files changed"):
        next(loader_of(task, use_cached=True))

    source.asked.clear()
    summary = build.cache_tasks([task], tmp_path, build.Options())
    assert (summary.reused.jobs, summary.built.jobs) == (2, 2)
    assert "b" not in collections.Counter(name for name, _ in source.asked)
    assert sorted(texts(loader_of(task, use_cached=True))) == names(a=20, b=20, x=20, d=20)


def test_a_state_is_refused_once_a_chunk_has_another_version():
    source = Shelves({"a": shelf("a", 20)})
    state = loader_of(task_of(source)).get_state()
    source.shelves["a"] = "2", source.shelves["a"][1]
    with pytest.raises(TextmixError, match="the data of shelves changed"):
        loader_of(task_of(source)).set_state(state)


def test_a_null_is_an_error_or_is_skipped_and_counted():
    _, records = shelf("a", 30)
    records[11]["text"] = None
    with pytest.raises(TextmixError, match="a, row 12: the field 'text' is null"):
        list(loader_of(task_of(Shelves({"a": ("1", records)}))))

    loader = loader_of(task_of(Shelves({"a": ("1", records)}, on_error="skip")))
    assert len(texts(loader)) == 29
    assert loader.stats()["tasks"]["shelves"]["dropped_by_reason"]["malformed"] == 1


def test_a_field_with_another_type_in_a_later_chunk_is_an_error():
    source = Shelves({"a": shelf("a", 3), "b": ("1", [{"text": 5}])})
    with pytest.raises(TextmixError, match="'text' has one type in a and another in b"):
        list(loader_of(task_of(source)))


@pytest.mark.parametrize(
    "methods, message",
    [
        ({"list_chunks": lambda self, split: ["a"]}, "must give textmix.Chunks, not 'a'"),
        ({"list_chunks": lambda self, split: [Chunk("a", 1)] * 2}, "2 chunks named 'a'"),
        ({"list_chunks": lambda self, split: [Chunk("a", None)]}, "must be a number of bytes"),
        ({"list_chunks": lambda self, split: []}, "the split is empty"),
        ({"read_chunk": lambda self, chunk, fields: [{"text": "a"}]}, "must yield pyarrow.Record"),
        ({"read_chunk": lambda self, chunk, fields: 1 / 0}, "chunk 'a': ZeroDivisionError"),
    ],
)
def test_a_mistake_in_a_subclass_is_named(methods, message):
    source = type("Broken", (Shelves,), methods)({"a": shelf("a", 3)})
    with pytest.raises(TextmixError, match=f"Task 'shelves', split 'train': .*{message}"):
        loader_of(task_of(source))


@settings(max_examples=40)
@given(st.lists(st.integers(0, 3), max_size=12), st.lists(st.integers(0, 12), max_size=5))
def test_pieces_end_at_the_same_records_however_those_were_batched(sizes, cuts):
    data = pa.array([b"x" * (size * PIECE_BYTES // 2) for size in sizes], pa.large_binary())
    rows = np.arange(len(sizes))

    def pieces(edges):
        parts = [Records(data[a:b], 1, rows[a:b]) for a, b in itertools.pairwise(edges)]
        even = list(record_batches.in_even_pieces(parts))
        assert sum(piece.skipped for piece in even) == len(parts)
        return [piece.rows.tolist() for piece in even]

    whole = pieces([0, len(sizes)])
    assert list(itertools.chain(*whole)) == rows.tolist()
    assert pieces([0, *sorted(min(cut, len(sizes)) for cut in cuts), len(sizes)]) == whole
