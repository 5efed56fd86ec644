"""The rows of the benchmark's table: what each measures, and what it must reach."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from typing import Any

Measure = Callable[..., Any]  # Takes a side, a measurement and its arguments.


@dataclasses.dataclass(frozen=True)
class Row:
    """Compares `ours` with `other`. With `at_most`, a lower ratio is better."""

    name: str
    unit: str
    ours: float
    against: str = ""
    other: float = 1.0
    target: float | None = None
    at_most: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.other

    @property
    def met(self) -> bool:
        return self.target is None or (self.ratio <= self.target) == self.at_most


SPEED = "M tokens/s"


def pairs(measure: Measure) -> Iterator[Row]:
    ours = measure("textmix", "pairs")
    yield Row("pairs", SPEED, ours, "SeqIO", measure("seqio", "pairs"), 10)
    yield Row("pairs", SPEED, ours, "Grain", measure("grain", "pairs"), 4)
    yield Row("pairs", SPEED, ours, "limit", measure("limit", "limit", "pairs"), 0.75)


def lm(measure: Measure) -> Iterator[Row]:
    found = measure("textmix", "lm")
    yield Row("lm", SPEED, found["txt"], "SeqIO", measure("seqio", "lm"), 4)
    yield Row("lm", SPEED, found["txt"], "Hugging Face", measure("huggingface", "lm"), 4)
    yield Row("lm", SPEED, found["txt"], "limit", measure("limit", "limit", "lm"), 0.75)
    yield Row("lm from JSON Lines", SPEED, found["jsonl"], "plain text", found["txt"], 0.8)
    yield Row("lm from Parquet", SPEED, found["parquet"], "plain text", found["txt"], 0.8)


def spans(measure: Measure) -> Iterator[Row]:
    yield Row(
        "spans", SPEED, measure("textmix", "spans"), "limit", measure("limit", "limit", "lm"), 0.6
    )


def cache(measure: Measure) -> Iterator[Row]:
    limit = measure("limit", "limit", "pairs")
    yield Row("cache-build", SPEED, measure("textmix", "cache_build"), "limit", limit, 0.6)
    ours = measure("textmix", "cached_pairs")
    yield Row("cached-pairs", SPEED, ours, "SeqIO", measure("seqio", "cached_pairs"), 30)
    yield Row("cached-pairs", SPEED, ours, "Grain", measure("grain", "cached_pairs"), 30)
    ours = measure("textmix", "cached_lm")
    yield Row("cached-lm", SPEED, ours, "Hugging Face", measure("huggingface", "cached_lm"), 4)


def packing(measure: Measure) -> Iterator[Row]:
    for name, ratio in measure("textmix", "packing").items():
        target = 1.005 if name.startswith("lm") else 1.02
        yield Row(f"rows used, {name}", "", ratio, "lower bound", 1.0, target, at_most=True)


def memory(measure: Measure) -> Iterator[Row]:
    for action in ("build", "read", "read-cached"):
        small, large = (measure("resources", "peak_memory", action, n) for n in ("10", "100"))
        yield Row(f"memory, {action}, 100 copies", "MB", large, "10 copies", small, 1.2, True)


def start(measure: Measure) -> Iterator[Row]:
    def median(*arguments: str) -> float:
        return statistics.median(measure(*arguments, run=run) for run in range(3))

    ours, theirs = (median(side, "first_batch", "pairs") for side in ("textmix", "seqio"))
    yield Row("first batch, pairs", "s", ours, "SeqIO", theirs, 2, True)
    ours, theirs = (measure(side, "first_batch", "200") for side in ("textmix", "seqio"))
    yield Row("first batch, 200 tasks", "s", ours, "SeqIO", theirs, 0.5, True)
    measure("textmix", "cache_wide", "1000")
    few, many = (measure("textmix", "first_batch", count, "cached") for count in ("10", "1000"))
    yield Row("first batch, 1,000 cached tasks", "s", many, "10 tasks", few, 5 + 5 / few, True)


def loader(measure: Measure) -> Iterator[Row]:
    found = measure("textmix", "restore", "cached")
    yield Row(
        "restore, cached, step 100,000", "s", found["late"], "step 100", found["early"], 2, True
    )
    yield Row("state, cached", "KB", found["bytes"] / 1000, target=64, at_most=True)
    yield Row("seek, cached, step 100,000", "s", found["seek"])
    found = measure("textmix", "restore")
    yield Row("restore, on the fly, step 10,000", "s", found["late"], "step 100", found["early"])
    yield Row("state, on the fly", "KB", found["bytes"] / 1000)
    yield Row("seek, on the fly, step 10,000", "s", found["seek"])
    found = measure("textmix", "lanes")
    for kind in ("on the fly", "cached"):
        yield Row(f"8 lanes, {kind}", SPEED, found[f"{kind} 8"], "1 lane", found[f"{kind} 1"], 0.7)


def serial(measure: Measure) -> Iterator[Row]:
    found = measure("resources", "serial_share")
    yield Row("pairs, CPU time with the lock", "%", 100 * found["lock"], target=10, at_most=True)
    yield Row(
        "pairs, CPU time outside the pool", "%", 100 * found["outside"], target=10, at_most=True
    )
    yield Row("pairs, ceiling from the lock", SPEED, found["ceiling"])


GROUPS = {
    group.__name__: group
    for group in (pairs, lm, spans, cache, packing, memory, start, loader, serial)
}
