"""Single requests to each kind of store. Callers retry them and explain their errors.

fsspec's `glob`, `walk`, `exists` and `isfile` hide failures, and its `cat_file` checks neither the
range nor the version that it got. So only its `info` and `ls` are trusted here.
"""

import errno
import importlib
import os
import re
import stat
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec.asyn

from textmix.files import failures, paths
from textmix.files.failures import StorageError
from textmix.files.paths import File

T = TypeVar("T")
R = TypeVar("R")

_MAX_REQUESTS = 32
_MAX_SKIPPED_BYTES = 64 << 20  # From a server without ranges, each read downloads all before it.
_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 60
# The keys under which stores report a version. Caches hold digests of the first group's values.
_VERSION_KEYS = ("mtime", "ETag", "generation", "LastModified", "created")
_RARER_VERSION_KEYS = ("Last-Modified", "etag", "last_modified", "blob_id", "CRC", "modify")
# Those that say best whether the content is the same. Only the first that a store gives is used.
_TAG_KEYS = ("generation", "ETag", "etag", "blob_id", "CRC", "Last-Modified", "mtime", "created")
_MODEL_FILE = re.compile(
    r"(?!(datasets|spaces)/)(?P<model>[^/@]+/[^/@]+)(@(?!refs/)(?P<revision>[^/]+))?"
    r"/(?P<file>.+)"
)


class Entry(NamedTuple):
    """A name in a folder. `file` is None for a folder, or if the listing says too little."""

    name: str
    is_folder: bool
    file: File | None = None


def changed(file: File) -> StorageError:
    return StorageError(
        f"{file.path} was changed or replaced after it was listed, so its old and new records "
        "would mix. Leave files alone while a run reads them, and start the run again."
    )


def map_requests(request: Callable[[T], R], items: Sequence[T], urls: Iterable[str]) -> list[R]:
    """Calls `request` on each item, many at a time if any of the paths in `urls` is remote.

    These threads mostly wait, so they are more than the cores, and not those of the shared pool.
    """
    if not any(map(paths.is_remote, urls)):
        return list(map(request, items))
    return in_threads(request, items)


def in_threads(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map_requests`, wherever the files are."""
    if len(items) < 2:
        return list(map(request, items))
    pool = ThreadPoolExecutor(_MAX_REQUESTS, thread_name_prefix="textmix-files")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Disk:
    """Local files. Each method takes a path within the store, such as `inner`."""

    def __init__(self, path: paths.PathLike):
        self.inner = paths.local_path(path)

    def url(self, inner: str) -> str:
        return inner

    def describe(self, inner: str) -> File | None:
        """Returns a file as it is now, or None for a folder or a device."""
        try:
            status = os.stat(inner)
        except OSError as error:
            if error.errno == errno.ELOOP:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        version = str([status.st_mtime, getattr(status, "st_birthtime", status.st_ctime)])
        tag = status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        return File(inner, status.st_size, version, tag)

    def entries(self, inner: str) -> list[Entry]:
        try:
            with os.scandir(inner) as scanned:
                return [Entry(entry.name, _is_folder(entry)) for entry in scanned]
        except PermissionError:
            if os.path.basename(inner) == "lost+found":  # The top folder of a disk has one.
                return []
            raise

    def names(self, prefix: str) -> list[str]:
        return [name for name in os.listdir(self.inner) if name.startswith(prefix)]

    def read(self, start: int, stop: int | None, listed: File | None) -> bytes:
        with open(self.inner, "rb") as file:
            if start:
                file.seek(start)
            data = file.read(-1 if stop is None else stop - start)
            now = os.fstat(file.fileno())
        if listed:
            check_unchanged(listed, now)
        return data


def check_unchanged(listed: File, now: os.stat_result) -> None:
    """Raises if a local file is no longer the one that was listed."""
    if listed.tag:
        written, touched, inode = listed.tag
        # Alone, a new ctime is a chmod, and a new inode is a network disk that was remounted.
        replaced = now.st_ctime_ns != touched and now.st_ino != inode
        if replaced or now.st_size != listed.size or now.st_mtime_ns != written:
            raise changed(listed)


def time_written(file: File) -> object:
    """Returns when a local file was last written, as it was listed."""
    written, _, _ = file.tag
    return written


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno == errno.ELOOP:  # A link that leads back to its own folder ends here.
            return False
        raise


def _tag(info: Mapping[str, Any]) -> tuple[str, ...]:
    for key in _TAG_KEYS:
        if value := info.get(key):
            value = value.timestamp() if hasattr(value, "timestamp") else value
            return key, str(value).removeprefix("W/").strip('"')
    return ()


class Remote:
    """Any file system of fsspec's. A read is followed by a look at the file's version."""

    def __init__(self, path: paths.PathLike):
        self._system, self.inner = paths.locate(path)
        self._archive = paths.split_archive(path)[1]

    def url(self, inner: str) -> str:
        return self._system.unstrip_protocol(inner) + self._archive

    def _info(self, inner: str) -> Mapping[str, Any]:
        return self._system.info(inner)

    def _infos_in(self, inner: str) -> list[Mapping[str, Any]]:
        return self._system.ls(inner, detail=True)

    def _tag(self, info: Mapping[str, Any]) -> tuple[str, ...]:
        return _tag(info)

    def _file(self, inner: str, info: Mapping[str, Any]) -> File | None:
        if info["type"] != "file" or info.get("size") is None or _is_transcoded(info):
            return None
        stamps = [info[key] for key in _VERSION_KEYS if key in info]
        stamps = stamps or [info[key] for key in _RARER_VERSION_KEYS if key in info]
        return File(self.url(inner), info["size"], str(stamps) if stamps else "", self._tag(info))

    def describe(self, inner: str) -> File | None:
        info = self._info(inner)
        if _is_transcoded(info):
            raise StorageError(
                f"{self.url(inner)} is stored with Content-Encoding: gzip, so the store unpacks it "
                "and cannot serve its parts. Clear that header, and give the name the ending .gz "
                "or pass compression_type='GZIP'."
            )
        if info["type"] == "file" and info.get("size") is None:
            raise StorageError(
                f"The server does not tell the size of {self.url(inner)}. Download the file, or "
                "serve it with a Content-Length and no Content-Encoding."
            )
        return self._file(inner, info)

    def entries(self, inner: str) -> list[Entry]:
        prefix = inner.strip("/") + "/" if inner.strip("/") else ""
        entries = []
        for info in self._infos_in(inner):
            whole = info["name"].strip("/")
            # A store may also list the folder's own marker, and a web page has other links.
            if whole.startswith(prefix) and (name := whole[len(prefix) :]) and "/" not in name:
                is_folder = info["type"] == "directory"
                entries.append(Entry(name, is_folder, self._file(info["name"], info)))
        return entries

    def names(self, prefix: str) -> list[str]:
        return [entry.name for entry in self.entries(self.inner) if entry.name.startswith(prefix)]

    def _check_unchanged(self, listed: File) -> None:
        info = self._info(self.inner)
        _check_version(listed, info.get("size"), self._tag(info))

    def read(self, start: int, stop: int | None, listed: File | None) -> bytes:
        whole = start == 0 and stop is None
        data = self._system.cat_file(self.inner, start=None if whole else start, end=stop)
        if listed:
            self._check_unchanged(listed)
        return data


def _is_transcoded(info: Mapping[str, Any]) -> bool:
    """Returns whether Google Cloud Storage, or its client, would unpack an object in transit."""
    return info.get("contentEncoding") == "gzip"


def _range_header(start: int, stop: int | None) -> str | None:
    if stop is not None:
        return f"bytes={start}-{stop - 1}"
    return f"bytes={start}-" if start else None


def _check_version(listed: File | None, size: int | None, tag: tuple[str, ...]) -> None:
    if listed is None:
        return
    comparable = tag and tag[:1] == listed.tag[:1]
    if size not in (None, listed.size) or (comparable and tag != listed.tag):
        raise changed(listed)


class _OverHttp(Remote):
    """A store whose reply says which range and version it holds, so one request is enough."""

    async def _get(self, wanted: str | None, body: Callable[[Any, Any], Any]) -> bytes:
        """Asks for a range, and returns the result of `body` on the reply's headers and stream."""
        raise NotImplementedError

    def read(self, start: int, stop: int | None, listed: File | None) -> bytes:
        async def body(headers: Mapping[str, str], stream: Any) -> bytes:
            length = headers.get("Content-Length")
            first = 0
            size = int(length) if length else None
            if given := re.match(r"bytes (\d+)-\d+/(\d+)?", headers.get("Content-Range") or ""):
                first = int(given[1])
                size = int(given[2]) if given[2] else None
            _check_version(listed, size, _tag(headers))
            if not 0 <= start - first <= _MAX_SKIPPED_BYTES:
                raise StorageError(
                    f"The server of {self.url(self.inner)} ignores requests for a range of bytes. "
                    "Download the file, or use a server that honours the header Range."
                )
            ends = [end for end in (stop, size) if end is not None]
            return await _take(stream, start - first, min(ends) - first if ends else None, size)

        wanted = _range_header(start, stop)
        try:
            return fsspec.asyn.sync(self._system.loop, self._get, wanted, body)
        except Exception as error:
            if failures.http_status(error) != 416:  # The range starts after the file's end.
                raise
            if listed:
                raise changed(listed) from error
            return b""


async def _take(stream: Any, start: int, stop: int | None, size: int | None) -> bytes:
    """Returns a range of a reply's body. It must be whole if the file's size is known."""
    parts = []
    position = 0
    while stop is None or position < stop:
        if not (part := await stream.read(1 << 20)):
            if size is not None:
                raise ConnectionError(f"the reply ended after {position} of {stop} bytes")
            break
        parts.append(part[max(start - position, 0) : None if stop is None else stop - position])
        position += len(part)
    return b"".join(parts)


class S3(_OverHttp):
    def names(self, prefix: str) -> list[str]:
        """The store picks the names, as a long run's folder takes hundreds of requests to list."""
        bucket, key, _ = self._system.split_path(self.inner)
        folder = f"{key.rstrip('/')}/" if key else ""
        options = {"Bucket": bucket, "Prefix": folder + prefix, "Delimiter": "/"}
        options |= self._system.req_kw
        names = []
        while True:
            reply = self._system.call_s3("list_objects_v2", **options)
            names += [entry["Key"].removeprefix(folder) for entry in reply.get("Contents", ())]
            if not reply.get("IsTruncated"):
                return names
            options["ContinuationToken"] = reply["NextContinuationToken"]

    async def _get(self, wanted: str | None, body: Callable[[Any, Any], Any]) -> bytes:
        bucket, key, version = self._system.split_path(self.inner)
        options = {"Bucket": bucket, "Key": key, "Range": wanted, "VersionId": version}
        options = {name: value for name, value in options.items() if value} | self._system.req_kw
        reply = await self._system._call_s3("get_object", **options)  # The async `call_s3`.
        headers = {"ETag": reply.get("ETag"), "Content-Range": reply.get("ContentRange")}
        headers["Content-Length"] = str(reply.get("ContentLength", ""))
        try:
            return await body(headers, reply["Body"])
        finally:
            reply["Body"].close()


class Web(_OverHttp):
    async def _get(self, wanted: str | None, body: Callable[[Any, Any], Any]) -> bytes:
        import aiohttp  # fsspec has found it, or there would be no file system.

        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
        options = {"timeout": timeout, **self._system.kwargs, "auto_decompress": False}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        options["headers"] |= {"Range": wanted} if wanted else {}
        session = await self._system.set_session()
        async with session.get(self._system.encode_url(self.inner), **options) as reply:
            reply.raise_for_status()
            return await body(reply.headers, reply.content)


class Hub(Remote):
    """The Hugging Face Hub. A model's whole file comes through its cache, which works offline.

    Its file system keeps listings for good, and reads 5 MiB ahead of each range. So listings are
    always refreshed, and ranges are requested here.
    """

    def _info(self, inner: str) -> Mapping[str, Any]:
        is_root = not self._system.resolve_path(inner).path_in_repo
        try:
            return self._system.info(inner, refresh=True, expand_info=not is_root)
        except Exception as error:
            if failures.http_status(error) not in (405, 501):
                raise
        # A mirror may take no POST, which asks about one path. The whole folder is listed then.
        self._infos_in(inner.rpartition("/")[0])
        return self._system.info(inner)

    def _infos_in(self, inner: str) -> list[Mapping[str, Any]]:
        return self._system.ls(inner, detail=True, refresh=True)

    def _tag(self, info: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the ETag with which the Hub serves a file."""
        if large_file := info.get("lfs"):
            return "ETag", large_file["sha256"]
        return _tag({"ETag": info.get("blob_id") or info.get("xet_hash")})

    def read(self, start: int, stop: int | None, listed: File | None) -> bytes:
        named = _MODEL_FILE.fullmatch(self.inner)
        if listed or start or stop is not None or not named:
            return self._read_range(start, stop, listed)
        hub = importlib.import_module("huggingface_hub")  # fsspec has found it.
        revision = named["revision"] and urllib.parse.unquote(named["revision"])
        return Path(
            hub.hf_hub_download(named["model"], named["file"], revision=revision)
        ).read_bytes()

    def _read_range(self, start: int, stop: int | None, listed: File | None) -> bytes:
        utils = importlib.import_module("huggingface_hub.utils")
        headers = utils.build_hf_headers(token=self._system.token)
        headers["Accept-Encoding"] = "identity"
        if wanted := _range_header(start, stop):
            headers["Range"] = wanted
        url = self._system.url(self.inner)
        reply = utils.http_backoff(
            "GET", url, headers=headers, timeout=_SILENCE_SECONDS, max_retries=0
        )
        if reply.status_code != 416:  # That range starts after the file's end.
            utils.hf_raise_for_status(reply)

        if listed:
            # A large file comes from another host, and the redirect to it names its version.
            replies = [*reply.history, reply]
            linked = [step.headers.get("X-Linked-ETag") for step in replies]
            served = next(filter(None, linked), reply.headers.get("ETag"))
            if _tag({"ETag": served}) != listed.tag:  # A mirror may have ETags of its own.
                self._check_unchanged(listed)
        if reply.status_code == 416:
            return b""
        return reply.content if reply.status_code == 206 else reply.content[start:stop]


Store = Disk | Remote
_BY_PROTOCOL = {"http": Web, "https": Web, "s3": S3, "s3a": S3, "hf": Hub}


def of(path: paths.PathLike) -> Store:
    """Returns the store that holds a path. Opening an archive reads it, so this may fail."""
    if not paths.is_remote(path):
        return Disk(path)
    return _BY_PROTOCOL.get(os.fspath(path).partition("://")[0], Remote)(path)
