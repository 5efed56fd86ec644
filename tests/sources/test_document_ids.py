import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import textmix
from textmix.core import columns
from textmix.core.blocks import DOCUMENT, PLACE
from textmix.core.projection import RECORD, Projection
from textmix.core.shards import WHOLE
from textmix.formats import id_fields
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.readers import document_ids, shuffling
from textmix.readers.budgets import Budget
from textmix.sources import names

ONLY_TEXT = Projection(read=frozenset({("text",)}))


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(f"{json.dumps(record)}\n" if record else "\n" for record in records).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def blocks_of(source, id_field, shuffle=False, share=1.0, shard=WHOLE):
    split = source._open_split("train").projected(ONLY_TEXT)
    split = split.with_ids(id_field) if id_field else split
    order = defaults.choose(seed=0, shuffle=shuffle, share=share, lanes=shard.num_shards)
    plan = shuffling.shuffled(split.epochs(LaneOrder(order, "t", shard), Budget(share))).plan(0)
    return plan, [block for block, _ in plan.open()]


def ids_of(source, id_field="id", **options):
    """Returns each record's id, after checking it against its hash."""
    plan, blocks = blocks_of(source, id_field, **options)
    meta = np.concatenate([block.meta for block in blocks])
    ids = [plan.locate(place).id for place in meta[:, PLACE]]
    assert document_ids.hashes(ids).tolist() == meta[:, DOCUMENT].tolist()
    return ids


def test_hashes_never_change_and_seldom_collide():
    assert document_ids.hashes(["a", "en/part-3.jsonl:412"]).tolist() == [
        377321347280394298,
        3777964799744701436,
    ]
    many = document_ids.hashes(pa.array([f"part-{n % 997}:{n}" for n in range(300_000)]))
    assert len(np.unique(many)) == 300_000 and many.all()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_record_is_named_by_its_field_or_else_by_its_file_and_line(tmp_path, name):
    stated = ["x", 7, None, 'é"\n', "", "y"]
    records = [{"text": "t", "id": value} for value in stated] + [None, {"text": "t"}]
    write_jsonl(tmp_path / "en" / name, records)
    source = textmix.JsonlDataSource({"train": tmp_path / "*/*"})
    wanted = ["x", "7", f"en/{name}:3", 'é"\n', f"en/{name}:5", "y", f"en/{name}:8"]
    assert ids_of(source) == wanted
    assert sorted(ids_of(source, shuffle=True)) == sorted(wanted)


def test_a_table_gives_ids_of_any_type_and_depth(tmp_path):
    rows = [{"text": "t", "id": number, "meta": {"url": f"u{number}"}} for number in (0, None, 5)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    source = textmix.ParquetDataSource({"train": tmp_path / "a.parquet"})
    assert ids_of(source) == ["0", "a.parquet:2", "5"]
    assert ids_of(source, "meta.url") == ["u0", "uNone", "u5"]


def test_examples_in_memory_are_named_by_their_field_or_their_number():
    source = textmix.InMemoryDataSource({"train": [{"text": "t", "key": n} for n in (8, 9)]})
    assert ids_of(source, "key") == ["8", "9"]
    assert ids_of(source) == ["1", "2"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_lines_are_right_in_every_range_of_a_large_file(tmp_path, shuffle):
    sizes = np.random.default_rng(0).choice([0, 3000, 600_000], 300, p=[0.1, 0.89, 0.01])
    records = [{"text": f"{n + 1} {'x' * size}"} if size else None for n, size in enumerate(sizes)]
    write_jsonl(tmp_path / "a.jsonl", records)
    source = textmix.JsonlDataSource({"train": tmp_path / "a.jsonl"})
    _, blocks = blocks_of(source, "id", shuffle=shuffle)
    lines = [text.split()[0].decode() for block in blocks for text in block["text"].to_pylist()]
    assert ids_of(source, shuffle=shuffle) == [f"a.jsonl:{line}" for line in lines]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "holdout"])
def test_asking_for_ids_changes_neither_the_order_nor_the_fields(tmp_path, kind):
    records = [{"id": f"{n}{'-' * 300}", "text": f"{n} {'x' * 400}"} for n in range(8000)]
    if kind == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a")
        source = textmix.ParquetDataSource({"train": tmp_path / "a"})
    else:
        write_jsonl(tmp_path / "a", records)
        source = textmix.JsonlDataSource({"train": tmp_path / "a"})
    if kind == "holdout":
        source = source.with_holdout(key="text", validation=0.1)
    options = {"shuffle": True, "share": 0.01, "shard": textmix.ShardInfo(1, 2)}
    _, plain = blocks_of(source, None, **options)
    _, identified = blocks_of(source, "id", **options)
    assert len(plain) > 1
    assert [block.data for block in identified] == [block.data for block in plain]
    for block in identified:
        wanted = [text.split()[0].decode() + "-" * 300 for text in block["text"].to_pylist()]
        assert block.meta[:, DOCUMENT].tolist() == document_ids.hashes(wanted).tolist()


KEYS = st.sampled_from(["id", "meta", 'x"id', "id\\"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('id"\\:,{}[] é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(KEYS, VALUES), min_size=1), st.booleans())
def test_the_scanner_finds_what_a_json_parser_does(records, is_compact):
    separators = (",", ":") if is_compact else (" , ", " : ")
    texts = [json.dumps(record, separators=separators) for record in records]
    data = columns.struct({RECORD: pa.array(texts, pa.large_binary())}, len(texts))
    for path in [("id",), ("meta", "id")]:
        values = records
        for key in path:
            values = [value.get(key) if isinstance(value, dict) else None for value in values]
        wanted = [str(value).encode() if type(value) in (str, int) else b"" for value in values]
        assert id_fields.stated_ids(data, path).to_pylist() == wanted


@pytest.mark.parametrize(
    ("patterns", "paths", "wanted"),
    [
        (["/d/a/*"], ["/d/a/x"], ["x"]),
        (["/d/*/*"], ["/d/a/x"], ["a/x"]),
        (["/d/a/x"], ["/d/a/x"], ["x"]),
        (["/d/a/*", "/d/b/*"], ["/d/a/x", "/d/b/y"], ["a/x", "b/y"]),
        (["/d/a/x", "/d/**/y"], ["/d/a/x", "/d/b/c/y"], ["a/x", "b/c/y"]),
        (["/d/*", "/e/*"], ["/d/x", "/e/x"], ["/d/x", "/e/x"]),
        (["/d/*", "memory:///d/*"], ["/d/x", "memory:///d/x"], ["/d/x", "memory:///d/x"]),
        (["memory:///*"], ["memory:///x"], ["x"]),
    ],
)
def test_a_file_is_named_below_the_folder_that_all_patterns_share(patterns, paths, wanted):
    assert list(names.file_names(paths, patterns).values()) == wanted


def test_a_kept_folder_names_the_files_beside_it_and_released_runs_keep_short_names():
    paths = ["/d/a/x", "/d/b/x", "/e/f/g/y"]
    patterns = ["/d/a/*", "/d/b/*", "/e/**/y"]
    kept = names.file_names(paths, patterns, names.Naming("/d/a"))
    assert list(kept.values()) == ["x", "../b/x", "/e/f/g/y"]
    assert list(names.file_names(paths, patterns, names.SHORT).values()) == ["x", "b/x", "f/g/y"]
