"""Unpacks gzip, zlib, bzip2, xz and Zstandard files of any number of streams.

The file objects of these libraries end without an error at padding or damage between two streams,
or refuse a large window. So this module drives their decompressors itself.
"""

import bz2
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError)
_FED_BYTES = 64 << 10  # A decompressor copies the input that it has not used yet.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(["gzip", "zlib"], lambda: zlib.decompressobj(32 + zlib.MAX_WBITS)),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}


def unpacked(packed: Iterable[bytes], compression: str, size: int) -> Iterator[bytes]:
    """Yields the content, `size` bytes at a time. Zero bytes after a stream are padding."""
    stream: Any = None
    is_first = True
    held = []
    room = size
    for data in (part[at : at + _FED_BYTES] for part in packed for at in _starts(part)):
        while stream or (data := data if is_first else data.lstrip(b"\0")):
            stream = stream or _DECOMPRESSORS[compression]()
            is_first = False
            held.append(stream.decompress(data, room))
            wants_input = (room := room - len(held[-1])) > 0
            if not room:
                yield b"".join(held)
                held = []
                room = size
            if stream.eof:
                data = stream.unused_data
                stream = None
            elif wants_input:
                break
            else:
                data = getattr(stream, "unconsumed_tail", b"")
    if stream:
        raise EOFError("it ends in the middle of a stream")
    if room < size:
        yield b"".join(held)


def _starts(part: bytes) -> range:
    return range(0, len(part), _FED_BYTES)
