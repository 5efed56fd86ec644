"""Building and publishing on NFS, on Lustre, and on the volumes of Kubernetes."""

import errno
import fcntl
import os

import pytest

import textmix
from tests.helpers import text_task, texts
from textmix import ShardInfo, TextmixError, cache_task, get_dataset
from textmix.cache import identity
from textmix.cache.build import tasks as build
from textmix.cache.format import versions

LINES = [f"line {number}" for number in range(200)]


@pytest.fixture(autouse=True)
def cache(tmp_path):
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    return tmp_path / "cache"


def cached_lines():
    return texts(get_dataset("t", use_cached=True))


def test_overwriting_keeps_each_file_whose_digest_is_right(tmp_path, cache):
    text_task("t", tmp_path / "a.txt", LINES)
    cache_task("t", cache)
    fields, tokens = sorted(cache.glob("t/*.arrow"), key=lambda path: "tokens" in path.name)
    content = fields.read_bytes()
    fields.write_bytes(bytes(len(content)))

    with tokens.open("rb") as held_by_a_run:
        cache_task("t", cache, overwrite=True)
        assert os.path.samestat(os.fstat(held_by_a_run.fileno()), tokens.stat())
    assert fields.read_bytes() == content
    assert not list(cache.glob("t/.*.partial"))
    assert cached_lines() == LINES


def test_overwriting_uploads_no_equal_shard(tmp_path, store):
    text_task("t", tmp_path / "a.txt", LINES)
    cache_task("t", store.roots["s3"])
    store.requests.clear()
    cache_task("t", store.roots["s3"], overwrite=True)
    written = [request.key for request in store.requests if request.method == "PUT"]
    assert "t/manifest.json" in written
    assert not [key for key in written if key.endswith(".arrow")]


def fail_to_lock(monkeypatch, code):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_a_disk_without_locks_is_published_to_and_pruned(tmp_path, cache, monkeypatch, code):
    fail_to_lock(monkeypatch, code)
    for lines in (["old"], LINES):
        text_task("t", tmp_path / "a.txt", lines)
        cache_task("t", cache)
    assert versions.prune(str(cache / "t")).versions == 1
    assert cached_lines() == LINES


def test_any_other_fault_of_a_lock_is_an_error(tmp_path, cache, monkeypatch):
    fail_to_lock(monkeypatch, errno.EIO)
    text_task("t", tmp_path / "a.txt", LINES)
    with pytest.raises(TextmixError, match="Input/output error"):
        cache_task("t", cache)


@pytest.fixture
def data(tmp_path):
    """A small file, and one that `built` cuts into several jobs."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("old\n")
    (tmp_path / "data/b.txt").write_text(f"old {'x' * 9995}\n" * 100)
    text_task("t", tmp_path / "data/*.txt")
    return tmp_path / "data"


def built(cache, share=None):
    options = build.Options(min_shards=3, share=share)
    return build.cache_tasks([textmix.get_mixture_or_task("t")], cache, options)


def change_modes(folder):
    for path in folder.iterdir():
        before = path.stat().st_ctime
        while path.stat().st_ctime == before:  # The clock of a file system moves in ticks.
            path.chmod(0o664)


def first_words():
    return {line[:3] for line in cached_lines()}


def test_an_arrays_jobs_are_reused_although_each_pod_changes_the_modes(data, cache):
    jobs = 0
    for index in range(2):
        jobs += built(cache, ShardInfo(index, 2)).built.jobs
        change_modes(data)
    published = built(cache)
    assert (jobs, published.reused.jobs, published.built.jobs) == (4, 4, 0)
    assert len(cached_lines()) == 101


def test_publishing_reads_no_file_that_was_left_alone(data, cache, monkeypatch):
    built(cache, ShardInfo(0, 1))
    monkeypatch.setattr(identity, "content", lambda file: pytest.fail(f"{file.path} was read"))
    assert built(cache).built.jobs == 0


@pytest.mark.parametrize("share", [None, ShardInfo(0, 1), ShardInfo(0, 2), ShardInfo(1, 2)])
def test_a_file_that_is_replaced_with_its_size_and_time_kept_is_cached_again(data, cache, share):
    built(cache, share)
    for path in data.iterdir():
        before = path.stat()
        path.write_text(path.read_text().replace("old", "new"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    change_modes(data)
    built(cache)
    assert first_words() == {"new"}
