"""The files and caches behind the fixtures of format 3. Their bytes are pinned: change none.

Large files are written when a test first needs them. Hard links stand for many files.
"""

import io
import json
import os
import struct
import tarfile
from functools import partial

import numpy as np

import textmix
from tests.released import data as earlier
from tests.released.data import _stored_gzip, lines, long_texts, text, texts

FOLDER = earlier.FOLDERS[3]
EOS = 1
# Links lead to one of this many different files, so that a batch shows which file was read.
ORIGINALS = 5


def link(originals, folder, count, ending):
    for number in range(count):
        original = originals[(number + number // 7 + number // 61) % len(originals)]
        os.link(original, folder / f"part-{number:05}{ending}")


def linked(ending, count, content):
    """Returns a writer of `count` links, to files whose bytes `content` gives from a number."""

    def write(folder):
        originals = [folder / f"original-{number}" for number in range(min(ORIGINALS, count))]
        for number, original in enumerate(originals):
            original.write_bytes(content(number))
        link(originals, folder, count, ending)

    return write


def rows_of(number, count, width):
    return long_texts(number * count, (number + 1) * count, width)


def plain(count, width):
    return lambda number: lines(rows_of(number, count, width))


def packed(content):
    return lambda number: _stored_gzip(content(number))


def short_lines(number):
    return lines(f"{line * ORIGINALS + number:x}" for line in range(600_000))


def objects(count, width):
    """JSON Lines with ids, a bad line now and then, and a wide field that no step reads."""

    def content(number):
        rows = []
        for line in range(number * count, (number + 1) * count):
            record = {"id": f"doc-{line}", "text": text(line), "unused": "y" * (width + line % 89)}
            rows.append("{" if line % 211 == 210 else json.dumps(record))
        return lines(rows)

    return content


def table(count, width):
    return lambda number: lines(["id,text", *(f"0,{row}" for row in rows_of(number, count, width))])


def archive(count, width):
    def content(number):
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for index, row in enumerate(rows_of(number, count, width)):
                member = tarfile.TarInfo(f"pages/{index}.txt")
                member.size = len(row.encode())
                tar.addfile(member, io.BytesIO(row.encode()))
        return out.getvalue()

    return content


def documents(number, count, width):
    """Returns documents of ids that end in EOS. The first two ids tell them apart."""
    rows = []
    for index in range(number * count, (number + 1) * count):
        row = np.full(3 + width + index * 7 % 31, 2 + index % 97, np.uint16)
        row[:2] = 2 + index // 1000, 2 + index % 1000
        row[-1] = EOS
        rows.append(row)
    return rows


def raw_ids(count, width):
    return lambda number: np.concatenate(documents(number, count, width)).astype("<u2").tobytes()


def write_arrays(folder):
    ids = np.concatenate(documents(0, 400, 0)).astype("<i4")
    for name, array in [("vector", ids), ("matrix", ids[:6000].reshape(-1, 12))]:
        header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': {array.shape}, }}"
        header = header.ljust(117).encode() + b"\n"
        head = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header
        (folder / f"{name}.npy").write_bytes(head + array.tobytes())


def megatron_index(count, width):
    """The index of `raw_ids`, in which each document is two sequences."""

    def content(number):
        sizes = [[2, len(row) - 2] for row in documents(number, count, width)]
        lengths = np.array(sizes, "<i4").ravel()
        offsets = (2 * (np.cumsum(lengths, dtype=np.int64) - lengths)).astype("<i8")
        boundaries = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(boundaries))
        return header + lengths.tobytes() + offsets.tobytes() + boundaries.tobytes()

    return content


def megatron(files, count, width):
    def write(folder):
        linked(".bin", files, raw_ids(count, width))(folder)
        for original in folder.glob("original-*"):
            original.unlink()
        linked(".idx", files, megatron_index(count, width))(folder)

    return write


def records(files, count, width):
    def write(folder):
        import tensorflow as tf

        originals = [folder / f"original-{number}" for number in range(ORIGINALS)]
        for number, original in enumerate(originals):
            with tf.io.TFRecordWriter(str(original)) as writer:
                for row in rows_of(number, count, width):
                    writer.write(row.encode())
        link(originals, folder, files, ".tfrecord")

    return write


def stored(pattern, ending, count):
    """Links to files of the fixtures, whose bytes would depend on a library's version."""

    def write(folder):
        paths = sorted(earlier.FOLDER.glob(pattern))
        originals = [folder / f"original-{number}" for number in range(len(paths))]
        for path, original in zip(paths, originals, strict=True):
            original.write_bytes(path.read_bytes())
        link(originals, folder, count, ending)

    return write


def write_growing(version, folder):
    """The second version adds a file. The third adds one, edits one and removes one."""
    rows = texts(700)
    parts = {"a": rows[:150], "b": rows[150:300]}
    if version >= 2:
        parts["c"] = rows[300:420]
    if version >= 3:
        parts["a"] = [*rows[:100], *rows[600:640]]
        parts["d"] = rows[420:500]
        del parts["b"]
    for name, part in parts.items():
        (folder / f"part-{name}.txt").write_bytes(lines(part))


def write_long_growing(version, folder):
    (folder / "part-a.txt").write_bytes(lines(map(str, range(2600))))
    if version == 2:
        (folder / "part-b.txt").write_bytes(lines(map(str, range(2600, 3800))))


def write_huge_source(folder):
    for number in range(10):
        (folder / f"part-{number}.txt").write_bytes(plain(300, 36_000)(number))


ONE_GROUP = "format3/data/one_group-*.parquet"  # 4 MiB unpacked, in one row group.
SMALL_GROUPS = "format3/data/small_groups-*.parquet"  # 1 MiB, in 20.
# Each fills a folder with `part-*` files. The sizes lie on both sides of the limits at which the
# release changes how it cuts and deals a split.
WRITERS = {
    "text_1mb": linked(".txt", 3, plain(900, 400)),
    "text_5mb": linked(".txt", 3, plain(900, 1800)),
    "text_20mb": linked(".txt", 5, plain(600, 7000)),
    "text_80mb": linked(".txt", 20, plain(150, 27_000)),
    "text_27gb": linked(".txt", 3300, plain(1000, 8200)),
    "text_short_lines": linked(".txt", 5, short_lines),
    "text_huge_lines": linked(".txt", 14, plain(5, 1_000_000)),
    "text_tiny_files": linked(".txt", 1300, plain(3, 0)),
    "text_4500_lines": linked(".txt", 1, plain(4500, 10)),
    "text_110mb": write_huge_source,
    "gz_one_of_24mb": linked(".txt.gz", 1, packed(plain(3000, 8000))),
    "gz_four_of_2mb": linked(".txt.gz", 4, packed(plain(800, 2500))),
    "gz_three_of_8mb": linked(".txt.gz", 3, packed(plain(1000, 8000))),
    "gz_22_of_8mb": linked(".txt.gz", 22, packed(plain(200, 42_000))),
    "gz_300_small": linked(".txt.gz", 300, packed(plain(12, 100))),
    "jsonl_small": linked(".jsonl", 3, objects(250, 0)),
    "jsonl_20mb": linked(".jsonl", 5, objects(1000, 4000)),
    "jsonl_80mb": linked(".jsonl", 20, objects(1000, 4000)),
    "jsonl_gz": linked(".jsonl.gz", 40, packed(objects(300, 2000))),
    "csv_20mb": linked(".csv", 5, table(600, 7000)),
    "csv_70_files": linked(".csv", 70, table(60, 17_000)),
    "text_70_files": linked(".txt", 70, plain(60, 17_000)),
    "parquet_12mb": stored(ONE_GROUP, ".parquet", 3),
    "parquet_100mb": stored(ONE_GROUP, ".parquet", 25),
    "parquet_600mb": stored(ONE_GROUP, ".parquet", 150),
    "parquet_small_groups": stored(SMALL_GROUPS, ".parquet", 300),
    "tfrecord_100mb": records(25, 200, 20_000),
    "tfrecord_1200mb": records(300, 200, 20_000),
    "array_record_300": stored("data/*/rows.array_record", ".array_record", 300),
    "pages": linked(".txt", 40, plain(2, 0)),
    "pages_300": linked(".txt", 300, plain(2, 0)),
    "tar": linked(".tar", 3, archive(200, 0)),
    "tgz_large": linked(".tar.gz", 10, packed(archive(300, 9000))),
    "megatron_small": megatron(3, 300, 0),
    "megatron_20mb": megatron(5, 600, 3500),
    "megatron_80mb": megatron(20, 150, 14_000),
    "megatron_27gb": megatron(3300, 1000, 4100),
    "raw_small": linked(".raw", 3, raw_ids(300, 0)),
    "raw_20mb": linked(".raw", 5, raw_ids(600, 3500)),
    "raw_80mb": linked(".raw", 20, raw_ids(150, 14_000)),
    "raw_27gb": linked(".raw", 3300, raw_ids(1000, 4100)),
    "arrays": write_arrays,
    "format_1_and_2": earlier.write_large,
    **{f"growing_{version}": partial(write_growing, version) for version in (1, 2, 3)},
    **{f"long_growing_{version}": partial(write_long_growing, version) for version in (1, 2)},
}


class Store:
    """A temporary folder, into which data is written and fixtures are unpacked on first use."""

    def __init__(self, root):
        self.root = root

    def folder(self, name):
        folder = self.root / "data" / name
        if not folder.exists():
            folder.mkdir(parents=True)
            WRITERS[name](folder)
        return folder

    def files(self, name, pattern="part-*"):
        return {"train": str(self.folder(name) / pattern)}

    def unpacked(self, kind, name):
        folder = self.root / kind / name
        if not folder.exists():
            unpack(kind, name, folder)
        return folder

    def use_cache(self, name):
        textmix.add_global_cache_dirs([str(self.unpacked("caches", name))])


def unpack(kind, name, folder):
    with tarfile.open(FOLDER / kind / f"{name}.tar.xz") as tar:
        tar.extractall(folder, filter="data")
