"""A read gives the listed version's bytes or an error, whatever the store does."""

import gzip
import itertools
import os
import zipfile

import pytest

import textmix
from textmix import TextmixError, files

LINES = [f"{number:07d} {'x' * 92}" for number in range(50_000)]  # Several remote chunks.
DATA = "".join(f"{line}\n" for line in LINES).encode()


def read_lines(path):
    listing = textmix.TextLineDataSource({"train": path})._listing("train")
    pieces = [piece.data.to_pylist() for chunk in listing.chunks for piece in chunk.read()]
    return [line.decode() if isinstance(line, bytes) else line for each in pieces for line in each]


def faults_in_turn(*faults):
    waiting = itertools.chain(faults, itertools.repeat(None))
    return lambda request: next(waiting)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("fault", [500, "cut", "drop"])
def test_passing_faults_are_retried_and_logged(store, scheme, fault, caplog, monkeypatch):
    monkeypatch.setattr("absl.logging._log_timer_per_token", {})
    store.objects["a.txt"] = DATA
    (file,) = files.match(f"{store.roots[scheme]}/a.txt")
    store.fault = faults_in_turn(*[fault] * 4)
    assert files.read(file, 5, 900_000) == DATA[5:900_000]
    assert "faulty/a.txt" in caplog.text and "Retrying" in caplog.text


def test_writes_and_removals_are_retried(store):
    store.fault = faults_in_turn(500, "drop")
    files.write("s3://faulty/a.txt", b"abc")
    assert store.objects == {"a.txt": b"abc"}
    store.fault = faults_in_turn(500)
    files.remove("s3://faulty/a.txt")
    assert store.objects == {}


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_server_that_ignores_ranges_gives_each_line_once(store, scheme, monkeypatch):
    store.objects["a.txt"], store.fault = DATA, lambda request: "ignore range"
    path = f"{store.roots[scheme]}/a.txt"
    assert read_lines(path) == LINES
    monkeypatch.setattr("textmix.files.stores._MAX_SKIPPED_BYTES", 1 << 20)
    with pytest.raises(TextmixError, match="ignores requests for a range"):
        read_lines(path)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_read_costs_one_request(store, scheme):
    store.objects["a.txt"] = b"abcdef"
    (file,) = files.match(path := f"{store.roots[scheme]}/a.txt")
    store.requests.clear()
    assert [files.read(file, 2, 99), files.read(path), files.read(path, 4, 99)] == [
        b"cdef",
        b"abcdef",
        b"ef",
    ]
    assert len(store.requests) == 3


@pytest.mark.parametrize("place", ["disk", "memory", "s3", "http"])
@pytest.mark.parametrize("new", [b"ABCDEF", b"A", b"ABCDEFGH"])
def test_a_replaced_file_is_an_error(store, tmp_path, place, new):
    root = {"disk": tmp_path, "memory": f"memory://{tmp_path.name}", **store.roots}[place]
    written = files.join(store.roots["s3"] if place == "http" else root, "a.txt")
    files.write(written, b"abcdef")
    (file,) = files.match(files.join(root, "*" if place != "http" else "a.txt"))
    assert files.read(file, 2, 4) == b"cd"
    files.write(written, new)
    with pytest.raises(TextmixError, match=r"a\.txt was changed or replaced"):
        files.read(file, 2, 4)


def test_a_replacement_that_keeps_size_and_time_is_seen_and_a_chmod_is_harmless(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"abc")
    (other := tmp_path / "b.txt").write_bytes(b"xyz")
    (file,), before = files.match(path), path.stat()
    path.chmod(0o400)
    assert files.read(file) == b"abc"
    while (
        other.stat().st_ctime_ns <= before.st_ctime_ns or other.stat().st_mtime != before.st_mtime
    ):
        os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)
    with pytest.raises(TextmixError, match="changed or replaced"):
        files.read(file)


def test_members_of_an_archive_and_signed_urls_are_read_by_their_own_ending(tmp_path, store):
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as out:
        out.writestr("x.txt", DATA)
        out.writestr("y.gz", gzip.compress(b"last\n"))
    store.objects.update({"a.zip": archive.read_bytes(), "y.gz": gzip.compress(b"last\n")})
    assert read_lines(f"zip://x.txt::{archive}") == LINES
    assert read_lines(f"zip://*::{archive}") == [*LINES, "last"]
    assert read_lines("zip://y.gz::s3://faulty/a.zip") == ["last"]
    assert read_lines(f"{store.roots['http']}/y.gz?signature=a.b") == ["last"]


def test_a_wrong_retry_time_is_explained(store, monkeypatch):
    monkeypatch.setenv("TEXTMIX_RETRY_SECONDS", "5m")
    store.fault = lambda request: 500
    with pytest.raises(TextmixError, match="TEXTMIX_RETRY_SECONDS must be 0 or more"):
        files.read("s3://faulty/a.txt")
