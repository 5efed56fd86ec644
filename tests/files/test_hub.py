"""Data sets at `hf://` paths, on a stand-in for the Hub that listens on loopback."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import fsspec
import pytest

import textmix
from tests.helpers import BYTES, texts
from textmix import TextmixError, files, preprocessors

API = "/api/datasets/team/corpus"
ROOT = "hf://datasets/team/corpus"


def blob_id(data):
    return hashlib.sha1(data).hexdigest()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def entries(self):
        entries = {}
        for path, data in self.server.files.items():
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
            if self.server.kind == "large":
                entries[path]["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 9}
            if folder := path.rpartition("/")[0]:
                entries[folder] = {"type": "directory", "path": folder, "oid": "0"}
        return entries

    def send_range(self, data, etag):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        part = data[first : last + 1]
        self.server.sent_bytes += len(part)
        content_range = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
        self.reply(
            206 if part else 416, part, {"ETag": f'"{etag}"', "Content-Range": content_range}
        )

    def send_file(self, name):
        data = self.server.files[name]
        if self.server.statuses:
            self.reply(self.server.statuses.pop())
        elif self.server.kind == "large":
            self.reply(302, headers={"Location": f"/cdn/{name}", "X-Linked-ETag": sha256(data)})
        else:
            self.send_range(data, blob_id(data) if self.server.kind == "small" else "mirrored")

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        if path.startswith(f"{API}/tree/main"):
            folder = path.removeprefix(f"{API}/tree/main").strip("/")
            entries = self.entries().items()
            self.reply(200, [entry for name, entry in entries if name.rpartition("/")[0] == folder])
        elif path.startswith(API):
            self.reply(200, {"id": "team/corpus", "sha": "0" * 40})
        elif path.startswith("/cdn/"):
            self.send_range(self.server.files[path.removeprefix("/cdn/")], "of the other host")
        else:
            self.send_file(path.removeprefix("/datasets/team/corpus/resolve/main/"))

    def do_POST(self):
        self.server.lookups += 1
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        entries = [entry for name, entry in self.entries().items() if name in form["paths"]]
        if self.server.kind == "mirror":
            self.reply(405)
        else:
            self.reply(200, entries)


@pytest.fixture(params=["small", "large", "mirror"])
def hub(request, monkeypatch):
    """Serves `files` as the Hub does those in git or in LFS, or as a mirror with its own ETags."""
    pytest.importorskip("huggingface_hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(kind=request.param, files={}, statuses=[], sent_bytes=0, lookups=0)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_address[1]}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": endpoint, "token": False})
        yield server
        server.shutdown()


def lines(word, count):
    return "".join(f"{word} {number:07d} {'x' * 500}\n" for number in range(count)).encode()


def task_over(pattern):
    source = textmix.TextLineDataSource({"train": f"{ROOT}/{pattern}"})
    steps = [preprocessors.template(targets="{text}"), preprocessors.tokenize]
    return textmix.Task("t", source, {"targets": textmix.Feature(BYTES, add_eos=False)}, steps)


@pytest.mark.slow
def test_an_epoch_fetches_about_the_files_size(hub):
    hub.files["data/a.txt"] = data = lines("old", 6000)
    hub.files["data/notes.md"] = b"Not data"
    dataset = textmix.get_dataset(task_over("data/*.txt"), sequence_length={"targets": 11})
    assert texts(dataset) == [f"old {number:07d}" for number in range(6000)]
    assert len(data) <= hub.sent_bytes < 1.25 * len(data)
    assert hub.kind == "mirror" or hub.lookups < 5


@pytest.mark.parametrize("replacement", [lines("new", 10), lines("new", 1)])
def test_a_file_that_is_replaced_during_a_run_is_an_error(hub, replacement):
    hub.files["a.txt"] = lines("old", 10)
    (listed,) = files.require(f"{ROOT}/a.txt")
    assert files.read(listed, 0, 3) == b"old"

    hub.files["a.txt"] = replacement
    with pytest.raises(TextmixError, match=r"a\.txt was changed or replaced"):
        files.read(listed, 1026, 1029)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["a.txt", "*.txt"])
def test_a_new_run_sees_the_files_as_they_are_now(hub, pattern):
    for word in ("old", "new"):
        hub.files["a.txt"] = word.encode()
        assert texts(textmix.get_dataset(task_over(pattern))) == [word]


def test_a_passing_fault_is_retried_and_a_refusal_is_not(hub):
    hub.files["a.txt"] = b"text"
    (listed,) = files.require(f"{ROOT}/a.txt")
    hub.statuses += [503, 429]
    assert files.read(listed) == b"text"
    hub.statuses += [403]
    with pytest.raises(files.AccessDeniedError):
        files.read(listed)


@pytest.mark.parametrize("action", [files.require, files.read, lambda path: files.write(path, b"")])
def test_a_bucket_is_refused_with_what_is_supported(action):
    with pytest.raises(TextmixError, match=r"team/corpus/a.txt: .*hf://datasets/.*not its buckets"):
        action("hf://buckets/team/corpus/a.txt")
