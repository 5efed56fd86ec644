"""How every library is timed, and how a measuring process reports."""

import json
import statistics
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


def serve(measurements: Mapping[str, Any]) -> None:
    """Runs the measurement that the arguments name, and prints its result as JSON."""
    work, name, *arguments = sys.argv[1:]
    print("\n" + json.dumps(measurements[name](Path(work), *arguments)), flush=True)
