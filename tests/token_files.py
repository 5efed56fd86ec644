"""Writes token files with an index, and counts what is read of files."""

import collections
import itertools
import struct
from pathlib import Path

import numpy as np

import textmix
from textmix import files
from textmix.files import ranges

VOCABULARY = textmix.PassThroughVocabulary(1 << 16, eos_id=0)


def write_megatron(prefix, documents, code=8, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [np.array(each, dtype) for document in documents for each in document]
    offsets = [0, *itertools.accumulate(each.nbytes for each in sequences)][:-1]
    edges = [0, *itertools.accumulate(map(len, documents))]
    count = len(sequences)
    tables = struct.pack(f"<{count}i{count + len(edges)}q", *map(len, sequences), *offsets, *edges)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, len(edges))
    prefix.with_suffix(".idx").write_bytes(header + tables)
    prefix.with_suffix(".bin").write_bytes(b"".join(each.tobytes() for each in sequences))
    return textmix.MegatronDataSource({"train": prefix})


def write_datatrove(prefix, documents, dtype="<u2"):
    np.array([token for each in documents for token in each], dtype).tofile(f"{prefix}.ds")
    np.cumsum(list(map(len, documents))).astype("<u8").tofile(f"{prefix}.ds.index")


def count_reads(monkeypatch):
    """Returns the bytes that are read from now on, by the file's path."""
    sizes = collections.Counter()
    read = files.read
    from_disk = ranges._from_disk

    def counted_read(file, *bounds):
        data = read(file, *bounds)
        sizes[str(getattr(file, "path", file))] += len(data)
        return data

    def counted_from_disk(file, starts, counts):
        sizes[file.path] += sum(counts)
        return from_disk(file, starts, counts)

    monkeypatch.setattr(files, "read", counted_read)
    monkeypatch.setattr(ranges, "_from_disk", counted_from_disk)
    return sizes


def bytes_in(sizes, ending):
    return sum(size for path, size in sizes.items() if Path(path).suffix == ending)
