"""What a host of a large run reads, counted on small stand-ins. The benchmark has the real size."""

import itertools
import json
import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import textmix
from tests.token_files import VOCABULARY, bytes_in, count_reads, write_megatron
from textmix import ShardInfo, TextmixError
from textmix.files import storage
from textmix.formats import parquet_files
from textmix.inspection import measuring, report, tables
from textmix.order import kinds

BYTES = textmix.ByteVocabulary()


def loader_of(task, hosts=1, length=64, **options):
    options = {"batch_size": hosts, "shard_info": ShardInfo(0, hosts), **options}
    return textmix.Loader(task, sequence_length=length, **options)


def lanes_of(task, hosts, **options):
    return loader_of(task, hosts, **options).get_state()["settings"]["lanes"]


def linked(original, count):
    """Returns the pattern of so many hard links to a file."""
    folder = original.parent / f"links{original.suffix}"
    folder.mkdir()
    for number in range(count):
        os.link(original, folder / f"{number:04d}{''.join(original.suffixes)}")
    return folder / f"*{''.join(original.suffixes)}"


def raw_ids(documents, length=100):
    ids = np.random.default_rng(0).integers(1, 50_000, (documents, length), np.uint16)
    ids[:, -1] = 0
    return ids.ravel()


def upload(folder, store, prefix):
    for path in filter(os.path.isfile, folder.rglob("*")):
        store.objects[f"{prefix}/{path.relative_to(folder)}"] = path.read_bytes()
    return f"{store.roots['s3']}/{prefix}"


def test_hosts_share_a_lane_only_where_that_is_cheap(tmp_path, store):
    write_megatron(tmp_path / "a", [[[5, 6, 0]]] * 100)
    local = textmix.add_token_task("local", tmp_path / "a.bin", VOCABULARY)
    remote = textmix.add_token_task("remote", f"{upload(tmp_path, store, 'ids')}/a.bin", VOCABULARY)
    features = {"targets": textmix.Feature(VOCABULARY)}
    separated = textmix.TokenArrayDataSource(tmp_path / "a.bin", dtype="u2", eos_id=0)
    raw = textmix.add_token_task("raw", separated, VOCABULARY)
    ended = textmix.Task("ended", local.source, features, [textmix.preprocessors.append_eos])

    lanes = {
        task.name: [lanes_of(task, n) for n in (8, 16)] for task in (local, remote, raw, ended)
    }
    assert lanes == {"local": [1, 1], "remote": [1, 16], "raw": [8, 16], "ended": [1, 16]}
    assert lanes_of(textmix.Mixture("both", [local, raw], 1), 8) == 8


@pytest.mark.parametrize("use_cached", [True, False])
def test_a_host_of_many_fetches_about_its_own_rows(tmp_path, monkeypatch, store, use_cached):
    raw_ids(12_000, 1000).tofile(tmp_path / "a.bin")
    task = textmix.add_token_task("ids", tmp_path / "a.bin", VOCABULARY, dtype="u2", length=1000)
    if use_cached:
        textmix.cache_task(task, tmp_path / "cache")
        textmix.set_global_cache_dirs([upload(tmp_path / "cache", store, "cache")])
    else:
        pattern = f"{upload(tmp_path, store, 'ids')}/a.bin"
        task = textmix.add_token_task("remote", pattern, VOCABULARY, dtype="u2", length=1000)

    sizes = count_reads(monkeypatch)
    with loader_of(task, 64, 1000, use_cached=use_cached, num_epochs=1, any_host=bool) as loader:
        sizes.clear()
        own_bytes = 2 * 1000 * len(list(loader))
    assert own_bytes == pytest.approx(24e6 / 64, rel=0.01)
    assert sum(sizes.values()) < 2 * own_bytes


def test_raw_files_are_counted_by_their_sizes_and_explained_by_their_offsets(tmp_path, monkeypatch):
    ids = raw_ids(40_000)
    ids.tofile(tmp_path / "a.bin")
    pattern = linked(tmp_path / "a.bin", 200)
    task = textmix.add_token_task("raw", pattern, VOCABULARY, dtype="u2")
    sizes = count_reads(monkeypatch)
    assert textmix.mixing_rate_num_tokens(task) == 200 * len(ids)
    assert bytes_in(sizes, ".bin") <= 200 * 4096  # The start of each file, for its header.

    loader = loader_of(task, 64, 100)
    row = next(loader)["targets"][0]
    loader.close()
    (segment,) = loader.explain()
    name, offset = segment.id.split("@")
    assert row.tolist() == ids[int(offset) :][:100].tolist()
    assert segment.path.endswith(name)
    assert bytes_in(sizes, ".bin") < 2 * ids.nbytes


@pytest.mark.parametrize("use_cached", [False, True])
def test_raw_documents_are_excluded_by_offset_and_old_numbers_are_refused(tmp_path, use_cached):
    np.save(tmp_path / "a.npy", np.array([5, 5, 0, 6, 0, 7, 7, 0], np.uint16))
    textmix.cache_task(textmix.add_token_task("ids", tmp_path / "a.npy", VOCABULARY), tmp_path)
    textmix.set_global_cache_dirs([tmp_path])

    def first_batch(listed):
        textmix.TaskRegistry.remove("ids")
        task = textmix.add_token_task("ids", tmp_path / "a.npy", VOCABULARY, exclude=[listed])
        return loader_of(task, length=6, shuffle=False, use_cached=use_cached)

    assert next(first_batch("a.npy@3"))["targets"].tolist() == [[5, 5, 0, 7, 7, 0]]
    loader = first_batch("a.npy:2")
    with pytest.raises(TextmixError, match=r"by their numbers.*'a\.npy@8120'"):
        next(loader)


@pytest.mark.parametrize(
    ("ids", "advice"),
    [([5, 9, 6, 7, 9], "eos_id=9"), ([9, 5, 9, 6, 7], "bos_id=9"), ([5, 6, 7], "Pass the id")],
)
def test_a_separator_that_is_nowhere_is_an_error(tmp_path, ids, advice):
    np.save(tmp_path / "a.npy", np.array(ids, np.uint16))
    loader = loader_of(textmix.add_token_task("ids", tmp_path / "a.npy", VOCABULARY))
    with pytest.raises(TextmixError, match=f"eos_id=0 is nowhere in a sample.*{advice}"):
        next(loader)


def write_text(path, count, width=1000):
    filling = random.Random(0)
    texts = [f"{number:06d}{filling.randbytes(width // 2 - 3).hex()}" for number in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=count // 10)
        return
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    path.write_bytes(pa.compress(lines, "zstd", asbytes=True) if path.suffix == ".zst" else lines)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "a.jsonl"])
def test_a_host_opens_few_of_many_files_and_mixes_at_least_eight(tmp_path, monkeypatch, name):
    write_text(tmp_path / name, 2500)
    task = textmix.add_text_task("web", linked(tmp_path / name, 1024), BYTES)
    sizes = count_reads(monkeypatch)

    with loader_of(task, 128, 1001) as loader:
        mixed = {loader.explain()[0].path for _ in itertools.islice(loader, 100)}
    assert len(mixed) >= 8
    assert len(sizes) < 64


def test_a_large_shuffle_buffer_mixes_more_files(tmp_path):
    write_text(tmp_path / "a.jsonl", 2500)
    pattern = linked(tmp_path / "a.jsonl", 1024)
    task = textmix.add_text_task("web", pattern, BYTES, shuffle_buffer_size=2_000_000)
    with loader_of(task, 256, 1001, batch_size=256 * 100) as loader:
        next(loader)
        assert len({segment.path for segment in loader.explain()}) > 25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_chunks_that_are_dealt_by_number_give_each_document_once(
    tmp_path, monkeypatch, name, shuffle
):
    monkeypatch.setattr(kinds, "_MANY_CHUNKS", 0)
    monkeypatch.setattr(kinds, "_MANY_CHUNKS_EACH", 1)
    monkeypatch.setattr(storage, "PIECE_BYTES", 256)
    monkeypatch.setattr(parquet_files, "PIECE_BYTES", 256)
    monkeypatch.setattr(parquet_files, "_FEW_FILES", 1)
    for number, count in enumerate([90, 10, 47]):  # Their row groups differ in size and number.
        write_text(tmp_path / f"{number}{name}", count, 20)
    task = textmix.add_text_task("web", tmp_path / f"*{name}", BYTES)
    assert task.source._listing("train").recut("fine").has_many_chunks(4)

    def hosts(count):
        options = {"batch_size": 4, "lanes": 4, "num_epochs": 2, "shuffle": shuffle}
        return [
            loader_of(task, length=21, shard_info=ShardInfo(n, count), **options)
            for n in range(count)
        ]

    def documents(host, steps=None):
        return [
            (each.epoch, each.id, int(BYTES.decode(batch["targets"][each.row, :6].tolist())) + 1)
            for batch in itertools.islice(host, steps)
            for each in host.explain()
        ]

    before = hosts(2)
    given = [document for host in before for document in documents(host, 11)]
    for host in hosts(4):
        host.set_state([each.get_state() for each in before])
        given += documents(host)
    assert sorted(given) == sorted(
        (epoch, f"{number}{name}:{line}", line)
        for epoch in range(2)
        for number, count in enumerate([90, 10, 47])
        for line in range(1, count + 1)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "a.jsonl"])
def test_inspect_estimates_a_large_split_and_reports_its_shuffle(tmp_path, monkeypatch, name):
    monkeypatch.setattr(measuring, "_SCANNED_BYTES", 1 << 20)
    write_text(tmp_path / name, 1000)
    task = textmix.add_text_task("web", linked(tmp_path / name, 2000), BYTES)
    sizes = count_reads(monkeypatch)

    options = {"sequence_length": {"targets": 1001}, "sample_size": 50}
    made = report.inspect(task, batch_size=200, lanes=2, **options)
    assert made["tasks"][0]["examples"] == pytest.approx(2_000_000, rel=0.05)
    assert len(sizes) < 500

    shuffle = made["shuffle"]
    assert (shuffle["rows"], shuffle["all_files"]) == (200, 2000)
    assert shuffle["true_shuffle"] == pytest.approx(2000 * (1 - np.exp(-0.1)), rel=0.01)
    assert 50 < shuffle["files"] <= 128
    assert f"draws from {shuffle['files']} of 2,000 files" in tables.as_text(made)


def test_subsets_of_one_cache_count_its_shards_once(tmp_path):
    records = [{"text": "a", "half": number % 2} for number in range(400)]
    source = textmix.InMemoryDataSource({"train": records})
    task = textmix.add_text_task("t", source, textmix.ByteVocabulary())
    textmix.cache_task(task, tmp_path, min_shards=4, max_shards=4)
    textmix.add_global_cache_dirs([tmp_path])
    halves = [task.subset(f"half{half}", where=[("half", "==", half)]) for half in (0, 1)]
    made = report.inspect(textmix.Mixture("both", halves, 1), use_cached=True)
    assert made["shuffle"]["files"] == made["shuffle"]["all_files"] == 4


def test_a_long_count_of_many_footers_is_exact(tmp_path):
    write_text(tmp_path / "a.parquet", 1000)
    task = textmix.add_text_task("web", linked(tmp_path / "a.parquet", 300), BYTES)
    assert textmix.mixing_rate_num_examples(task) == 300_000


@pytest.mark.slow
def test_more_indexed_files_than_descriptors_are_read(tmp_path, python):
    write_megatron(tmp_path / "a", [[[5] * 999 + [0]]] * 100)
    for ending in (".bin", ".idx"):
        for number in range(3000):
            os.link(tmp_path / f"a{ending}", tmp_path / f"part{number}{ending}")

    script = """
import itertools, os, resource, textmix
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
task = textmix.add_token_task("ids", "part*.bin", textmix.PassThroughVocabulary(10, eos_id=0))
loader = textmix.Loader(task, sequence_length=1000, batch_size=64)
assert all((batch["targets"][:, :999] == 5).all() for batch in itertools.islice(loader, 200))
"""
    python("-c", script)
