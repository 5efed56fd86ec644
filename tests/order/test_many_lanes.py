"""Many lanes over many files. These tests count bytes read and examples seen, never time."""

import collections
import gzip
import itertools
import random
import threading

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.helpers import BYTES, token_task
from tests.loader.numbered import global_rows, hosts, make, rows, saved
from textmix import Mixture, Packing, ShardInfo, files
from textmix import preprocessors as steps
from textmix.core import streams
from textmix.definitions import source_pipeline
from textmix.files import storage
from textmix.inspection.report import inspect
from textmix.order import chunk_table, dealing, defaults
from textmix.order.orders import LaneOrder
from textmix.readers import chunked
from textmix.readers.budgets import Budget


@pytest.fixture
def fetched(monkeypatch):
    """The bytes that were read of each file."""
    found, read = collections.Counter(), files.read

    def counted(file, *span):
        data = read(file, *span)
        found[getattr(file, "path", file)] += len(data)
        return data

    monkeypatch.setattr(files, "read", counted)
    return found


@pytest.fixture
def large(monkeypatch):
    """Treats every split as one that no host can afford to read whole."""
    monkeypatch.setattr(chunk_table, "SMALL_BYTES", 0)


def write(folder, groups, ending=".gz"):
    folder.mkdir(exist_ok=True)
    for index, lines in enumerate(groups):
        data = "".join(f"{line}\n" for line in lines).encode()
        packed = {".gz": gzip.compress, ".zst": lambda d: pa.compress(d, "zstd", True), "": bytes}
        (folder / f"{index:05d}.txt{ending}").write_bytes(packed[ending](data))
    return f"{folder}/*"


def task(pattern, *more, name="t", **options):
    source = textmix.TextLineDataSource({"train": pattern})
    own = [steps.template(targets="{text}"), steps.tokenize, *more]
    return textmix.Task(name, source, {"targets": textmix.Feature(BYTES, False)}, own, **options)


def texts(batches):
    return [text for batch in batches for row in batch if (text := BYTES.decode(row))]


def labelled(files, lines, width=0):
    noise = random.Random(0)
    return [
        [f"{file}:{line}:{noise.randbytes(width // 2).hex()}" for line in range(lines)]
        for file in range(files)
    ]


def test_one_lane_of_256_reads_one_of_256_compressed_files(tmp_path, fetched):
    each = task(write(tmp_path / "d", labelled(256, 200, 100), ".zst"))
    options = {"batch_size": 256, "num_epochs": 1, "any_host": bool, "length": 8}
    loader = make(each, False, shard_info=ShardInfo(77, 256), **options)
    share = sum(path.stat().st_size for path in (tmp_path / "d").iterdir()) / 256
    assert fetched.total() < 256 * share / 30  # Samples identify the data.
    fetched.clear()
    assert len(set(texts(rows(loader)))) == 200
    assert len(fetched) == 1 and fetched.total() < 1.3 * share


def test_lanes_that_share_a_file_of_long_documents_all_get_some(tmp_path, large):
    """Each chunk of the unpacked file has fewer documents than there are lanes."""
    each = task(write(tmp_path / "d", labelled(1, 300, 20_000)))
    options = {"batch_size": 32, "num_epochs": 1, "lanes": 32, "length": 8}
    batches = list(make(each, False, **options))
    counts = sum(batch["decoder_loss_weights"][:, 0] for batch in batches)
    assert counts.sum() == 300 and counts.min() > 0


def test_each_of_256_lanes_is_dealt_about_4_of_1024_files():
    sizes = np.random.default_rng(0).integers(900, 1100, 1024)
    deal = dealing.Deal(sizes, 256, seed=5)
    for epoch in (0, 1, 40, 3):
        dealt = [deal.units(lane, epoch) for lane in range(256)]
        assert sorted(np.concatenate(dealt)) == list(range(1024))
        assert {len(each) for each in dealt} <= {3, 4, 5}
        again = dealing.Deal(sizes, 256, seed=5).units(9, epoch)
        assert again.tolist() == dealt[9].tolist()


@given(st.lists(st.integers(1, 50), max_size=40), st.integers(1, 9))
def test_each_unit_goes_to_the_lane_with_the_fewest_bytes(sizes, lanes):
    loads, wanted = [0] * lanes, []
    for size in sizes:
        wanted.append(lane := loads.index(min(loads)))
        loads[lane] += size
    found = dealing._to_lightest(np.array(sizes, np.int64), np.zeros(lanes, np.int64))
    assert found.tolist() == wanted


@pytest.mark.parametrize("width", [0, 500])
def test_a_filter_on_sorted_data_makes_no_lane_repeat_itself(tmp_path, width):
    lines = [f"{n:05d}".ljust(width + 6 * (n >= 10_020), "x") for n in range(40_000)]

    def first_language(dataset):
        return steps.filter_by_length(dataset, max_length={"targets": max(width, 5)})

    loader = make(task(write(tmp_path / "d", [lines], ""), first_language), False, 5, 1000, lanes=8)
    seen = collections.Counter(texts(rows(loader, 10)))
    assert len(seen) > 9500 and max(seen.values()) <= 2
    assert loader.stats()["tasks"]["t"]["max_epochs"] == pytest.approx(1, abs=0.1)


def test_long_documents_before_short_ones_keep_their_share(tmp_path, large):
    lines = ["L" * 8000] * 1000 + ["s" * 20] * 100_000
    loader = make(task(write(tmp_path / "d", [lines], "")), False, 1, 1000, lanes=2)
    seen = collections.Counter(texts(rows(loader, 101)))
    assert seen["L"] / seen.total() == pytest.approx(0.01, abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("packing", [Packing("concat"), Packing(overflow="split")])
def test_every_batch_has_the_token_shares_of_books_and_posts(packing):
    lengths = np.random.default_rng(0).integers(100, 300, 3000)
    token_task("books", [np.full(2_000_000, 5)] * 2)
    token_task("posts", [np.full(size, 7) for size in lengths])
    mixture = Mixture("m", {"books": 1, "posts": 1}, rate_unit="tokens")
    for batch in itertools.islice(make(mixture, packing, 8192, 32), 30):
        tokens = batch["decoder_target_tokens"]
        assert 0.35 < np.count_nonzero(tokens == 5) / np.count_nonzero(tokens) < 0.65


def test_one_lane_mixes_64_files_at_once(tmp_path):
    groups = [[f"{topic:03d}".ljust(200, "x")] * 2700 for topic in range(256)]
    loader = make(task(write(tmp_path / "d", groups, ".zst")), False, 3, 256)
    assert len(set(texts(rows(loader, 100)))) >= 64


def test_a_loader_of_many_tasks_only_samples_their_files(tmp_path, fetched):
    write(tmp_path / "d", [["x" * 1023] * 1024] * 100, "")
    tasks = [task(tmp_path / f"d/{n:05d}.txt", name=f"t{n}") for n in range(100)]
    make(Mixture("m", tasks, 1), lanes=8)
    assert fetched.total() < 0.05 * (100 << 20)


def test_one_lane_of_8_reads_few_of_many_small_files_before_its_first_batch(tmp_path, fetched):
    each = task(write(tmp_path / "d", labelled(10_000, 10, 200), ""))
    next(make(each, length=256, shard_info=ShardInfo(3, 8)))
    assert len(fetched) < 500


@pytest.mark.parametrize("lines", [5, 3000])
def test_lanes_of_one_host_unpack_a_shared_file_once(tmp_path, fetched, large, monkeypatch, lines):
    monkeypatch.setattr(storage, "PIECE_BYTES", 1024)
    each = task(write(tmp_path / "d", labelled(2, lines, 100)))
    loader = make(each, False, 12, lanes=8, num_epochs=1, shuffle=False)
    fetched.clear()
    assert len(set(texts(rows(loader)))) == 2 * lines
    assert fetched == {str(path): path.stat().st_size for path in (tmp_path / "d").iterdir()}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 120), min_size=1, max_size=12).filter(any),
    st.sampled_from([(1, 1), (2, 2), (4, 1), (4, 2), (6, 3), (12, 4)]),
    st.sampled_from(["", ".gz"]),
    st.sampled_from(["large", "streamed", "in memory"]),
    st.booleans(),
    st.integers(0, 9),
)
def test_any_files_and_lanes_give_exact_epochs_and_exact_resuming(
    tmp_path_factory, sizes, layout, ending, kind, shuffle, stop
):
    groups = [[f"{file}:{line}" for line in range(size)] for file, size in enumerate(sizes)]
    each, (lanes, count) = task(write(tmp_path_factory.mktemp("d"), groups, ending)), layout
    options = {"packing": False, "batch_size": 24, "lanes": lanes, "shuffle": shuffle}
    with pytest.MonkeyPatch.context() as patch:
        for module in (storage, textmix.formats.lines):
            patch.setattr(module, "PIECE_BYTES", 32)
        patch.setattr(chunk_table, "SMALL_BYTES", 0 if kind == "large" else 1 << 20)
        patch.setattr(defaults, "_LOADED_RANGE", (0, 0) if kind == "streamed" else (1 << 20,) * 2)
        loaders = hosts(each, count, num_epochs=3, **options)
        first = global_rows(loaders, stop)
        states = list(map(saved, loaders))
        rest = global_rows(loaders)
        single = make(each, num_epochs=3, **options)
        single.set_state(states)
        assert rows(single) == rest
        once = texts(global_rows(hosts(each, count, num_epochs=1, **options)))
    assert sorted(texts(first + rest)) == sorted(once * 3)
    assert sorted(once) == sorted(line for lines in groups for line in lines)


def test_shards_of_get_dataset_never_overlap_under_different_seeds(tmp_path, large):
    each = task(write(tmp_path / "d", labelled(7, 30)))

    def shard(index, seed):
        found = textmix.get_dataset(each, shuffle=True, seed=seed, shard_info=ShardInfo(index, 3))
        return [example["text"] for example in found.as_numpy_iterator()]

    parts = [shard(index, seed=index) for index in range(3)]
    assert len({text for part in parts for text in part}) == sum(map(len, parts)) == 210
    assert shard(0, seed=9) != parts[0]


@pytest.fixture
def stored_twice(tmp_path):
    """Returns the same task on local files and behind a URL."""

    class Bucket(DirFileSystem):
        protocol = "bucket"

        def __init__(self, **options):
            super().__init__(str(tmp_path), fsspec.filesystem("file"))

    noise = random.Random(0)
    lines = [f"{n:06d}" + "x" * noise.randint(0, 200) for n in range(30_000)]
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return task(write(tmp_path / "d", [lines], "")), task("bucket://d/00000.txt")


def test_a_state_of_local_files_continues_behind_a_url(stored_twice, large):
    local, remote = (make(each, lanes=2, length=64) for each in stored_twice)
    rows(local, 50)
    remote.set_state(saved(local))
    assert rows(remote, 300) == rows(local, 300)


def test_a_restore_keeps_the_shuffle_buffer_of_the_save(tmp_path, large):
    pattern = write(tmp_path / "d", labelled(1, 12_000, 200), "")
    small, wide = (
        make(
            task(pattern, shuffle_buffer_size=size),
            False,
            8,
            512,
            lanes=256,
            shard_info=ShardInfo(0, 256),
        )
        for size in (1, 1_000_000)
    )
    rows(small, 3)
    wide.set_state(saved(small))
    assert rows(wide, 20) == rows(small, 20)


def test_a_shuffle_mixes_at_least_its_buffer(tmp_path, large):
    each = task(write(tmp_path / "d", labelled(1, 20_000, 200), ""))

    def spread(size):
        order = defaults.choose(seed=0, shuffle=True, share=1 / 1000, buffer=size)
        plan = source_pipeline(each, "train").plan(LaneOrder(order, "t"), Budget(1 / 1000))
        block = streams.Cursor(plan.open).take(500)
        return len(set(block.meta[:, textmix.core.blocks.PLACE] >> chunked.RECORD_BITS))

    assert spread(1) == 1 and spread(1_000_000) == 16


def test_seek_starts_from_a_restored_step_however_far_the_run_goes_on():
    token_task("t", [[5] * 3] * 50)
    loader = make("t", batch_size=1, length=4)
    loader.seek(20_000)
    again = make("t", batch_size=1, length=4)
    again.set_state(saved(loader))
    rows(again, 8300)
    assert 20_000 in [snapshot.step for snapshot in again._now.timeline.snapshots]


@pytest.mark.parametrize(
    ("sizes", "kind"),
    [([50] * 2, "few_files"), ([900] + [20] * 9, "uneven_files"), ([50] * 8, None)],
)
def test_inspect_and_the_log_warn_of_files_that_suit_the_lanes_badly(
    tmp_path, large, caplog, sizes, kind
):
    each = task(write(tmp_path / "d", [labelled(1, size, 60)[0] for size in sizes]))
    found = inspect(each, sequence_length={"targets": 128}, lanes=8)["warnings"]
    assert [warning["kind"] for warning in found] == [kind] * bool(kind)
    caplog.clear()
    make(each, lanes=8)
    assert caplog.text.count("more files of about equal size") == bool(kind)


def test_each_footer_of_a_small_split_is_read_once_and_in_parallel(store):
    for number in range(200):
        pq.write_table(pa.table({"targets": [[number + 2]]}), out := pa.BufferOutputStream())
        store.objects[f"data/{number}.parquet"] = out.getvalue().to_pybytes()
    waiting = threading.Barrier(2, timeout=60)
    # The first file and the largest come alone. The next two reads each wait for the other.
    meetings = iter([int, int, waiting.wait, waiting.wait])

    def meet(request):
        if request.key.endswith(".parquet"):
            next(meetings, int)()

    store.fault = meet
    source = textmix.ParquetDataSource({"train": f"{store.roots['s3']}/data/*"})
    vocabulary = textmix.PassThroughVocabulary(400)
    features = {"targets": textmix.Feature(vocabulary, add_eos=False, dtype=np.int64)}
    textmix.Loader(
        textmix.Task("t", source, features), sequence_length={"targets": 4}, batch_size=8, lanes=8
    )
    reads = collections.Counter(r.key for r in store.requests if r.key.endswith(".parquet"))
    assert not waiting.broken and len(reads) == 200
    assert set(reads.values()) == {2}  # The fingerprint reads so small a split too.
