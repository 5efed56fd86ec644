"""Building and publishing on NFS, on Lustre, and on the volumes of Kubernetes."""

import errno
import fcntl
import os

import pytest

import textmix
from tests.helpers import text_task, texts
from textmix import TextmixError, cache_task, get_dataset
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
