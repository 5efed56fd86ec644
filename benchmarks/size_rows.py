"""The rows of real size: one host of 512, with no option set."""

import statistics
from collections.abc import Iterator

from benchmarks.rows import Measure, Row

_INDEXED = ("megatron", "datatrove", "cache")
_STREAMED = ("raw", "parquet", "zst")


def _indexed(measure: Measure, corpus: str, run: dict) -> Iterator[Row]:
    for span, target in [("batch", 0.85), ("100 batches", 0.95)]:
        mix = run[span]
        name = f"{corpus}: files in {'a ' * (span == 'batch')}{span}"
        yield Row(name, "files", mix["files"], "a true shuffle", mix["true_shuffle"], target)

    alone = measure("size", "all_rows", corpus)
    ours = 1000 * run["step"]["cpu"]
    yield Row(f"{corpus}: CPU of a step", "ms", ours, "all rows", 1000 * alone["cpu"], 0.2, True)
    making = 10_000 * alone["seconds"]
    seeking = 10_000 * run["seek"]
    yield Row(f"{corpus}: seek over 10,000 steps", "s", seeking, "all rows", making, 0.15, True)


def real_size(measure: Measure) -> Iterator[Row]:
    measure("size", "prepare")
    sample = statistics.median(measure("size", "sample", run=run) for run in range(3))
    for corpus in (*_INDEXED, *_STREAMED):
        measure("size", "warm_up", corpus)
        run = measure("size", "from_the_start", "start_and_run", corpus)
        restore = measure("size", "from_the_start", "restore", corpus)["first"]
        yield Row(f"{corpus}: first batch", "s", run["first"], "README's sample", sample, 5, True)
        yield Row(f"{corpus}: restore", "s", restore, "first batch", run["first"], 3, True)
        yield Row(f"{corpus}: memory", "MB", run["megabytes"], target=1000, at_most=True)
        if corpus in _INDEXED:
            yield from _indexed(measure, corpus, run)
        else:
            name = f"{corpus}: files in a host's 100 steps"
            yield Row(name, "files", run["100 batches"]["files"], target=8)

    read = measure("size", "tokens_read", "megatron")
    yield Row("megatron: tokens read by seek, find, counting and inspect", "bytes", read)
    memory = measure("size", "few_descriptors")
    name = "30,000 Megatron files, 1,024 descriptors: memory at step 1,000"
    yield Row(name, "MB", memory["late"], "step 300", memory["early"], 1.1, True)

    for corpus in ("cache", "megatron"):
        fetched = measure("size", "from_a_store", corpus)
        name = f"{corpus} on S3, one host of 64"
        yield Row(f"{name}: bytes", "", fetched["ratio"], "those of its rows", 1, 2, True)
        yield Row(f"{name}: requests a step", "", fetched["requests"])

    for corpus in ("parquet", "zst"):
        one, many = (measure("size", "further_lane", corpus, lanes) for lanes in ("1", "8"))
        name = f"{corpus}: memory of each further lane"
        yield Row(name, "MB", (many - one) / 7, target=48, at_most=True)
