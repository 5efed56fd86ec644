"""Tells a missing file from a refusal and from a passing fault, and retries the last."""

import enum
import errno
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import tenacity
from absl import logging

from textmix.core.errors import TextmixError
from textmix.files.paths import PathLike

T = TypeVar("T")

_RETRY_VARIABLE = "TEXTMIX_RETRY_SECONDS"
_RETRY_SECONDS = 600.0
_UNREACHED_RETRY_SECONDS = 10.0  # A server that has never answered is more likely a wrong address.
_FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 15.0
_PASSING_ERRNOS = {  # Network disks give these too.
    *(errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE),
    *(errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOTCONN),
}
# The classes of the stores' client libraries, by name because those are optional.
_LASTING_CLASSES = {"SSLCertVerificationError", "ClientSSLError", "OfflineModeIsEnabled"}
_UNREACHED_CLASSES = {
    *("ClientConnectorError", "EndpointConnectionError", "ConnectionRefusedError", "ConnectError")
}
_PASSING_CLASSES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError"),
    *("HTTPClientError", "IncompleteRead", "IncompleteReadError", "ResponseParserError"),
    *("ChunkedEncodingError", "ChecksumError", "TransportError", "HttpProcessingError"),
}
_reached: set[str] = set()  # The servers and buckets that have answered this process.


class StorageError(TextmixError, OSError):
    """A file could not be listed, read or written. It says nothing about the file's content."""


class MissingFileError(StorageError, FileNotFoundError):
    """The store answered that there is no such file."""


class AccessDeniedError(StorageError, PermissionError):
    """The store refused the request, so whether the file exists is unknown."""


class _Cause(enum.Enum):
    MISSING = enum.auto()
    DENIED = enum.auto()
    PASSING = enum.auto()
    UNREACHED = enum.auto()
    OTHER = enum.auto()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    """Returns the status of the reply behind an error of aiohttp, botocore, httpx or gcsfs."""
    for each in _chain(error):
        if isinstance(reply := getattr(each, "response", None), dict):
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(reply, "status_code", None) or getattr(each, "status", None)
            status = status or getattr(each, "code", None)
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _cause(error: BaseException) -> _Cause:
    # The innermost error comes first, because fsspec wraps failures in FileNotFoundError.
    classes = {kind.__name__ for each in _chain(error) for kind in type(each).__mro__}
    status = http_status(error)
    innermost = [*_chain(error)][-1]
    if classes & _LASTING_CLASSES:
        return _Cause.OTHER
    if classes & _UNREACHED_CLASSES:
        return _Cause.UNREACHED
    if classes & _PASSING_CLASSES or status in (408, 429) or (status or 0) >= 500:
        return _Cause.OTHER if status == 501 else _Cause.PASSING
    if status in (401, 403) or "PermissionError" in classes or str(error).startswith("Forbidden"):
        return _Cause.DENIED
    if status in (404, 410):
        return _Cause.MISSING
    if status is not None:
        return _Cause.OTHER
    if isinstance(error, FileNotFoundError | NotADirectoryError) and isinstance(
        innermost, FileNotFoundError | NotADirectoryError | KeyError
    ):
        return _Cause.MISSING
    return _Cause.PASSING if getattr(error, "errno", None) in _PASSING_ERRNOS else _Cause.OTHER


def _server(path: str) -> str:
    server = re.search(r"\w+://[^/]*", path.rpartition("::")[2])
    return server[0] if server else ""


def _retry_seconds(error: BaseException, path: str) -> float:
    """Returns how long after the first failure a request is still tried again."""
    cause = _Cause.OTHER if isinstance(error, TextmixError) else _cause(error)
    if cause not in (_Cause.PASSING, _Cause.UNREACHED):
        return 0.0
    if not (setting := os.environ.get(_RETRY_VARIABLE)):
        unknown = cause is _Cause.UNREACHED and _server(path) not in _reached
        return _UNREACHED_RETRY_SECONDS if unknown else _RETRY_SECONDS
    if not re.fullmatch(r"\d+\.?\d*|\.\d+|inf", setting):
        raise TextmixError(f"{_RETRY_VARIABLE} must be 0 or more seconds, not {setting!r}.")
    return float(setting)


def _delays_exit() -> bool:
    """Returns whether Python is exiting and waits for this thread of a pool."""
    ours = threading.current_thread().name.startswith("textmix")
    return ours and getattr(threading, "_SHUTTING_DOWN", False)


def _detail(error: BaseException) -> str:
    status = http_status(error)
    if isinstance(error, FileNotFoundError):  # fsspec's wrapper says only the path.
        error = [*_chain(error)][-1]
    text = str(getattr(error, "strerror", None) or error).rstrip(". ")
    return f"HTTP {status}, {text}" if status else f"{type(error).__name__}: {text}".rstrip(": ")


def _explained(error: Exception, action: str, path: str, seconds: float) -> StorageError:
    start = f"Cannot {action} {path}:"
    cause = _cause(error)
    if cause is _Cause.MISSING:
        return MissingFileError(f"{start} No such file.")
    if cause is _Cause.DENIED:
        return AccessDeniedError(
            f"{start} Access denied ({_detail(error)}). Check its permissions and your credentials."
        )
    if cause is _Cause.OTHER:
        return StorageError(f"{start} {_detail(error)}.")
    return StorageError(
        f"{start} {_detail(error)}. It still failed after {math.ceil(seconds)} s of retries. Check "
        f"the address and the network, or set {_RETRY_VARIABLE} to keep trying for longer."
    )


def _again(action: str, path: str, request: Callable[[], T], first: Exception) -> T:
    """Repeats a request that has failed once, with randomized waits that double."""
    errors = [first]

    def is_over(state: tenacity.RetryCallState) -> bool:
        return _delays_exit() or (state.seconds_since_start or 0) >= _retry_seconds(errors[0], path)

    def attempt() -> T:
        logging.log_every_n_seconds(
            logging.WARNING, "Cannot %s %s: %s. Retrying.", 10, action, path, _detail(errors[0])
        )
        try:
            return request()
        except Exception as error:
            errors[0] = error
            raise

    retrying = tenacity.Retrying(
        stop=is_over,
        wait=tenacity.wait_random_exponential(_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS),
        retry=tenacity.retry_if_exception_type(Exception),
        reraise=True,
    )
    return retrying(attempt)


def retried(action: str, path: PathLike, request: Callable[[], T]) -> T:
    """Returns the result of a request, which is repeated for as long as its fault may pass.

    Args:
      action: A verb for messages, such as "read".
      path: The file or folder that the request is about.
      request: Asks the store once. It must be safe to repeat.

    Raises:
      StorageError: The request failed for good, or for longer than TEXTMIX_RETRY_SECONDS.
    """
    path = os.fspath(path)
    try:
        try:
            response = request()
        except Exception as error:
            if _delays_exit() or not _retry_seconds(error, path):
                raise
            response = _again(action, path, request, error)
    except TextmixError:
        raise
    except Exception as error:
        raise _explained(error, action, path, _retry_seconds(error, path)) from error
    if "://" in path:
        _reached.add(_server(path))
    return response
