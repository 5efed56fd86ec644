"""The bare pipeline: `web` with the libraries that textmix uses, and none of its duties.

A thread for each core reads 1 MiB, parses it with Arrow, encodes it with fastokens and fills the
five arrays. It has no shuffle, no check and no state.
"""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from benchmarks import timing, web_data
from benchmarks.web_data import EOS_ID, LENGTH

_READ_BYTES = 1 << 20
_ONLY_TEXT = pyarrow.json.ParseOptions(
    explicit_schema=pa.schema({"text": pa.large_string()}), unexpected_field_behavior="ignore"
)


def _ranges(work: Path) -> Iterator[tuple[Path, int]]:
    for folder in web_data.corpora(work).values():
        for path in sorted(folder.iterdir()):
            yield from ((path, start) for start in range(0, path.stat().st_size, _READ_BYTES))


def _lines(path: Path, start: int) -> bytes:
    """Returns the lines that start within a megabyte of a file."""
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        size = start + _READ_BYTES - file.tell()
        if size <= 0:
            return b""
        block = file.read(size)
        return block if block.endswith(b"\n") else block + file.readline()


def _rows(ids: np.ndarray, ends: np.ndarray) -> dict[str, np.ndarray]:
    """Lays documents end to end, each with its EOS. What fills no whole row is left out."""
    stream = np.insert(ids, ends, EOS_ID)
    count = (len(stream) - 1) // LENGTH
    inputs = stream[: count * LENGTH].reshape(count, LENGTH)
    places = np.arange(LENGTH, dtype=np.int32)
    opens = inputs == EOS_ID
    opens[:, 0] = True
    return {
        "decoder_input_tokens": inputs,
        "decoder_target_tokens": stream[1 : count * LENGTH + 1].reshape(count, LENGTH).copy(),
        "decoder_loss_weights": np.ones(opens.shape, np.int32),
        "decoder_segment_ids": np.cumsum(opens, axis=1, dtype=np.int32),
        "decoder_positions": places - np.maximum.accumulate(opens * places, axis=1),
    }


def web(work: Path) -> dict[str, float]:
    """Times all of `web`, after its first megabyte."""
    os.environ["FASTOKENS_BPE_THREADS"] = "1"
    tokenizer: Any = web_data.fastokens(work)

    def tokens_of(part: tuple[Path, int]) -> int:
        block = _lines(*part)
        if not block:
            return 0
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        table = pyarrow.json.open_json(pa.BufferReader(block), reading, _ONLY_TEXT).read_all()
        ids, bounds = tokenizer.encode_batch_flat(table["text"].to_pylist())
        rows = _rows(np.frombuffer(ids, np.int32), np.frombuffer(bounds, np.int64)[1:])
        return rows["decoder_target_tokens"].size

    first, *others = _ranges(work)
    tokens_of(first)
    start = time.perf_counter()
    cpu_start = time.process_time()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        millions = sum(pool.map(tokens_of, others)) / 1e6
    seconds = time.perf_counter() - start
    return {"speed": millions / seconds, "cpu": (time.process_time() - cpu_start) / millions}


if __name__ == "__main__":
    timing.serve(globals())
