"""How every library is timed, and how a measuring process reports."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

RUNS, WARM_UP_SECONDS, SECONDS = 3, 2.0, 3.0
PATIENCE_SECONDS = 60  # A peer's first batch is not awaited for longer, and counts as this.


def real_tokens(batch: Mapping[str, np.ndarray]) -> int:
    return sum(np.count_nonzero(ids) for key, ids in batch.items() if key.endswith("segment_ids"))


def consume(
    batches: Iterator[Any], seconds: float, count: Callable[[Any], int] = real_tokens
) -> float:
    """Reads for a while, and returns the millions of tokens a second."""
    tokens, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        tokens += count(next(batches))
    return tokens / elapsed / 1e6


def speed(
    batches: Iterator[Any], count: Callable[[Any], int] = real_tokens, seconds: float = SECONDS
) -> float:
    """Returns the median speed of several runs, after a warm-up that drains any buffers."""
    next(batches)
    consume(batches, WARM_UP_SECONDS, count)
    return statistics.median(consume(batches, seconds, count) for _ in range(RUNS))


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def run_python(folder: Path, script: str) -> None:
    subprocess.run([sys.executable, script], cwd=folder, check=True, capture_output=True)


def serve(measurements: Mapping[str, Any]) -> None:
    """Runs the measurement that the arguments name, and prints its result as JSON."""
    work, name, *arguments = sys.argv[1:]
    print("\n" + json.dumps(measurements[name](Path(work), *arguments)), flush=True)


def private_megabytes(process: int | str = "self") -> float:
    """Returns the memory of a process that no file on a disk backs. It needs Linux."""
    found = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return sum(map(int, found)) / 1024


def usage(process: int | str = "self") -> list[int]:
    """Returns the megabytes, threads and open files of a process."""
    counts = [len(os.listdir(f"/proc/{process}/{kind}")) for kind in ("task", "fd")]
    return [round(private_megabytes(process)), *counts]
