"""Patterns match the same files on a disk, on an object store and in an archive."""

import glob
import os
import socket
import zipfile

import hypothesis
import pytest
from hypothesis import strategies as st

from textmix import TextmixError, files

NAMES = ["a.txt", "b.gz", ".part-0.crc", "x/a.txt", "x/.h", "x/y/c.txt", ".git/a.txt", "z[1]/a.txt"]
PARTS = ["*", "**", "x", "y", "?", "*.txt", "a.txt", ".*", "[xa]*", "z[[]1]"]


@pytest.mark.slow
def test_patterns_match_what_pythons_glob_matches_on_every_store(tmp_path, store):
    with zipfile.ZipFile(archive := tmp_path / "all.zip", "w") as out:
        for name in NAMES:
            for root in (tmp_path / "d", f"memory://{tmp_path.name}"):
                files.write(files.join(root, name), b"1")
            store.objects[f"d/{name}"] = b"1"
            out.writestr(f"d/{name}", b"1")
    store.objects["d/x/"] = b""  # The marker that a console makes for a folder.
    roots = [
        str(tmp_path / "d"),
        f"memory:///{tmp_path.name}",
        "s3://faulty/d",
        f"zip://d::{archive}",
    ]

    @hypothesis.settings(max_examples=60)
    @hypothesis.given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("/".join))
    def check(pattern):
        found = set(glob.glob(pattern, root_dir=roots[0], recursive=True)) & set(NAMES)
        for root in roots:
            listed = [file.path for file in files.match(files.join(root, pattern))]
            assert listed == [files.join(root, name) for name in sorted(found)]

    check()


def test_a_folder_whose_listing_fails_is_an_error_and_not_left_out(store, monkeypatch):
    monkeypatch.setenv("TEXTMIX_RETRY_SECONDS", "0.1")
    store.objects.update({"d/a/1.txt": b"1", "d/b/2.txt": b"2"})
    store.fault = lambda request: 500 if request.key == "d/b/" else None
    for pattern in ("s3://faulty/d/*/*.txt", "s3://faulty/d/**"):
        with pytest.raises(TextmixError, match=r"list s3://faulty/d/b: HTTP 500.*RETRY_SECONDS"):
            files.match(pattern)


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("look", [files.exists, files.is_file, files.require, files.read])
@pytest.mark.parametrize(("fault", "cause"), [(403, "Access denied"), (500, "HTTP 500")])
def test_a_failure_is_never_taken_for_a_missing_file(
    store, monkeypatch, scheme, look, fault, cause
):
    monkeypatch.setenv("TEXTMIX_RETRY_SECONDS", "0")
    store.objects["a.txt"], store.fault = b"1", lambda request: fault
    with pytest.raises(TextmixError, match=f"faulty/a.txt: {cause}") as caught:
        look(f"{store.roots[scheme]}/a.txt")
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_missing_file_is_reported_as_missing(store, scheme):
    path = f"{store.roots[scheme]}/a.txt"
    assert not files.exists(path) and files.match(path) == files.match(f"{path}/*") == []
    with pytest.raises(FileNotFoundError, match=r"a\.txt: No such file"):
        files.read(path)


def test_a_server_that_is_down_is_not_a_missing_file(monkeypatch):
    monkeypatch.setenv("TEXTMIX_RETRY_SECONDS", "0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(TextmixError, match="Check the address"):
            files.exists(f"http://127.0.0.1:{closed.getsockname()[1]}/a.txt")


def test_a_local_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    for name in ("a", "b", "lost+found"):
        files.write(tmp_path / name / "1.txt", b"1")
    scandir, closed = os.scandir, ["lost+found"]

    def refusing(path):  # Permissions do not bind the root user, who may be running this test.
        if os.path.basename(path) in closed:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert len(files.match(tmp_path / "*/*.txt")) == 2
    closed.append("b")
    with pytest.raises(TextmixError, match="b: Access denied"):
        files.match(tmp_path / "*/*.txt")


def test_links_are_followed_once_and_a_broken_one_is_an_error(tmp_path):
    files.write(tmp_path / "a.txt", b"1")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "b.txt").symlink_to(tmp_path / "a.txt")
    assert [file.path for file in files.require(tmp_path / "**/a.txt")] == [f"{tmp_path}/a.txt"]
    assert len(files.require(tmp_path / "*.txt")) == len(files.require(tmp_path / "**")) == 1
    (tmp_path / "a.txt").unlink()
    with pytest.raises(TextmixError, match=r"b\.txt is a link to a missing file"):
        files.match(tmp_path / "*.txt")
