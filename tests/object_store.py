"""A stand-in for an object store, on loopback, that fails as a test tells it to.

It speaks enough of S3 for s3fs to list, read, write and remove objects. The same objects can be
read as plain `http://` URLs.
"""

import contextlib
import dataclasses
import functools
import hashlib
import http.server
import re
import threading
import urllib.parse
from xml.sax.saxutils import escape

import fsspec
import pytest

BUCKET = "faulty"
CODES = {403: "AccessDenied", 404: "NoSuchKey", 416: "InvalidRange", 500: "InternalError"}


@dataclasses.dataclass(frozen=True)
class Request:
    method: str  # GET, HEAD, PUT, DELETE or LIST.
    key: str  # For LIST, the prefix.


@functools.lru_cache(1024)
def etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=()):
        if status >= 400:
            body = f"<Error><Code>{CODES[status]}</Code><Message>No</Message></Error>".encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent_sizes.append(len(body))
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def listing(self, prefix, delimiter):
        parts, folders = [], set()
        for key, data in sorted(self.server.objects.copy().items()):
            if key.startswith(prefix) and delimiter and "/" in (rest := key[len(prefix) :]):
                folders.add(prefix + rest.partition("/")[0] + "/")
            elif key.startswith(prefix):
                parts.append(
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>"
                    f"<ETag>{etag(data)}</ETag></Contents>"
                )
        parts += [f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders]
        text = f"<ListBucketResult><KeyCount>{len(parts)}</KeyCount>{''.join(parts)}"
        self.reply(200, f"{text}<IsTruncated>false</IsTruncated></ListBucketResult>".encode())

    def send_object(self, data):
        headers = {"ETag": etag(data)}
        if self.fault == "gzip encoding":
            headers["Content-Encoding"] = "gzip"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or self.fault == "ignore range":
            return self.reply(200, data, headers)
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.reply(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        self.reply(206, data[start:stop], headers)

    def serve(self):
        url, objects = urllib.parse.urlsplit(self.path), self.server.objects
        query = dict(urllib.parse.parse_qsl(url.query))
        key = urllib.parse.unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        listing = "list-type" in query
        request = Request(*("LIST", query.get("prefix", "")) if listing else (self.command, key))
        self.server.requests.append(request)
        self.fault = self.server.fault(request)
        self.close_connection = self.fault in ("cut", "drop")
        if self.fault == "drop":
            pass
        elif isinstance(self.fault, int):
            self.reply(self.fault)
        elif listing:
            self.listing(request.key, query.get("delimiter"))
        elif self.command == "PUT":
            objects[key] = body
            self.reply(200, headers={"ETag": etag(body)})
        elif self.command == "DELETE":
            objects.pop(key, None)
            self.reply(204)
        elif key in objects:
            self.send_object(objects[key])
        else:
            self.reply(404 if key else 200)

    do_GET = do_HEAD = do_PUT = do_DELETE = serve


class ObjectStore(http.server.ThreadingHTTPServer):
    """Holds `objects` by key, and notes all `requests`.

    `fault` is called with each request. It returns None, a status, "drop" for no reply, "cut" for
    half of the reply, "ignore range", or "gzip encoding" to send that Content-Encoding.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.requests, self.fault = {}, [], lambda request: None
        self.sent_sizes = []
        self.address = f"http://127.0.0.1:{self.server_address[1]}"
        self.roots = {"s3": f"s3://{BUCKET}", "http": f"{self.address}/{BUCKET}"}

    def handle_error(self, request, address):
        """Clients hang up on replies that they do not want."""


@contextlib.contextmanager
def serving():
    """Runs a store, and points `s3://` at it, with the clients' own retries turned off."""
    s3fs = pytest.importorskip("s3fs")
    with ObjectStore() as store, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint_url": store.address, "key": "test", "secret": "test"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setitem(fsspec.config.conf, "s3", options)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        try:
            yield store
        finally:
            store.shutdown()
