"""The data behind the released fixtures. Its bytes are in their fingerprints: change none."""

import json
import struct
import zlib
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "fixtures/released"
# The caches and states of each format.
FOLDERS = {1: FOLDER, 2: FOLDER / "format2", 3: FOLDER / "format3"}
# An epoch of up to 512 examples is ordered in another way than a longer one.
SIZES = {"small": 20, "medium": 600}
WORDS = ["a", "be", "sea", "dune", "é", "fog", "go", "hill", "ice", "jay", "kelp", "低"]


def text(number):
    words = [WORDS[(number * 7 + i * i + number // 5) % 12] for i in range(1 + number * 5 % 7)]
    return " ".join([str(number), *words])


def texts(count):
    return [text(number) for number in range(count)]


def lines(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def _stored_gzip(content):
    """Returns a gzip file of stored blocks, whose bytes depend on no compressor's version."""
    parts = [b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"]
    for start in range(0, len(content), 60_000):
        block, last = content[start : start + 60_000], start + 60_000 >= len(content)
        parts += [struct.pack("<BHH", last, len(block), len(block) ^ 0xFFFF), block]
    return b"".join([*parts, struct.pack("<II", zlib.crc32(content), len(content))])


def long_texts(start, stop, width):
    return [f"{text(n)} {'x' * (width + n % 97)}" for n in range(start, stop)]


def write_large(folder):
    """Writes the files that are too large to commit."""
    import tensorflow as tf

    rows = long_texts(0, 3000, 400)  # Several chunks of 256 KiB.
    (folder / "chunks.txt").write_bytes(lines(rows))
    (folder / "other.txt").write_bytes(lines(reversed(rows)))
    (folder / "chunks.jsonl").write_bytes(lines(json.dumps({"text": row}) for row in rows))
    (folder / "chunks.csv").write_bytes(lines(["id,text", *(f"0,{row}" for row in rows)]))
    with tf.io.TFRecordWriter(str(folder / "chunks.tfrecord")) as writer:
        for row in rows:
            writer.write(row.encode())
    (folder / "spooled.txt.gz").write_bytes(_stored_gzip(lines(long_texts(0, 3000, 1000))))
    for part in range(16):
        content = lines(long_texts(part * 200, part * 200 + 200, 1500))
        (folder / f"many-{part:02}.txt.gz").write_bytes(_stored_gzip(content))
    for part in range(20):  # Over 64 MiB: dealt by size, and several shuffle pools a lane.
        content = lines(long_texts(part * 150, part * 150 + 150, 23_000))
        (folder / f"huge-{part:02}.txt").write_bytes(content)
        (folder / f"huge-{part:02}.txt.gz").write_bytes(_stored_gzip(content))
