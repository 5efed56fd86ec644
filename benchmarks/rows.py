"""The rows of the benchmark's table: what each measures, and what it must reach."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import web_data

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
        if self.target is None:
            return True
        return self.ratio <= self.target if self.at_most else self.ratio >= self.target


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
    ours = measure("textmix", "cached_pairs_loader")
    yield Row("cached-pairs, Loader", SPEED, ours, "Grain", measure("grain", "cached_pairs"), 50)
    ours = measure("textmix", "cached_lm")
    yield Row("cached-lm", SPEED, ours, "Hugging Face", measure("huggingface", "cached_lm"), 4)


def packing(measure: Measure) -> Iterator[Row]:
    for name, ratio in measure("textmix", "packing").items():
        target = {"lm": 1.005, "pairs": 1.02}.get(name.split()[0])
        yield Row(f"rows used, {name}", "", ratio, "lower bound", 1.0, target, at_most=True)


def memory(measure: Measure) -> Iterator[Row]:
    for action in ("build", "read", "read-cached"):
        small, large = (measure("resources", "peak_memory", action, n) for n in ("10", "100"))
        yield Row(f"memory, {action}, 100 copies", "MB", large, "10 copies", small, 1.2, True)


def start(measure: Measure) -> Iterator[Row]:
    ours, theirs = (_median(measure, side, "first_batch", "pairs") for side in ("textmix", "seqio"))
    yield Row("first batch, pairs", "s", ours, "SeqIO", theirs, 2, True)
    ours, theirs = (measure(side, "first_batch", "200") for side in ("textmix", "seqio"))
    yield Row("first batch, 200 tasks", "s", ours, "SeqIO", theirs, 0.5, True)
    measure("textmix", "cache_wide", "1000")
    few, many = (measure("textmix", "first_batch", count, "cached") for count in ("10", "1000"))
    yield Row("first batch, 1,000 cached tasks", "s", many, "10 tasks", few, 3, True)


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


def _median(measure: Measure, *arguments: str, key: str | None = None) -> float:
    """Returns the median of three new processes."""
    found = [measure(*arguments, run=run) for run in range(3)]
    return statistics.median(each[key] if key else each for each in found)


def _web(measure: Measure, *arguments: str, key: str = "speed", side: str = "web") -> float:
    return _median(measure, side, "web", *arguments, key=key)


def _bare(measure: Measure) -> float:
    return _median(measure, "bare", "web", key="speed")


def _web_limit(measure: Measure) -> float:
    libraries = [("limit", "tokenizers"), ("limit", "fastokens"), ("limit@peers", "gigatoken")]
    return max(_median(measure, side, "web", library) for side, library in libraries)


def web(measure: Measure) -> Iterator[Row]:
    ours = _web(measure, "jsonl")
    bare = _bare(measure)
    yield Row("web", SPEED, ours, "bare pipeline", bare, 0.75)
    yield Row("web", SPEED, ours, "limit", _web_limit(measure), 0.45)
    yield Row("web from .jsonl.zst", SPEED, _web(measure, "jsonl.zst"), "plain", ours, 0.8)
    yield Row("web from Parquet", SPEED, _web(measure, "parquet"), "plain", ours, 0.8)
    beside = _web(measure, "jsonl", side="web@peers")
    yield Row("web beside transformers", SPEED, beside, "bare pipeline", bare, 0.75)

    slow = measure("web", "longest_wait")
    waits = 1000 * slow["wait"], "a step", 1000 * slow["step"]
    yield Row("the longest wait for a batch of web", "ms", *waits, 0.1, True)


def zephon(measure: Measure) -> Iterator[Row]:
    yield Row(
        "web", SPEED, _web(measure, "jsonl"), "Zephon", max(measure("zephon", "web").values()), 10
    )


def chat(measure: Measure) -> Iterator[Row]:
    ours = _median(measure, "web@peers", "chat")
    yield Row("chat", SPEED, ours, "Hugging Face", measure("huggingface", "chat"), 6)
    short, long = (measure("long_chat", "turns", count) for count in ("200", "2000"))
    yield Row("a conversation of 2,000 turns", "CPU s", long, "200 turns", short, 15, True)


def workers(measure: Measure) -> Iterator[Row]:
    none, two = (measure("web", "python_step", count) for count in "02")
    yield Row("a Python step, 2 workers", SPEED, two, "no workers", none, 1.7)
    none, two = (1000 * _web(measure, "jsonl", count, key="cpu") for count in "02")
    yield Row(
        "CPU of the training process, 2 workers", "ms / M tokens", two, "none", none, 0.15, True
    )
    yield Row("its ceiling, on one core", SPEED, 1000 / two)


def start_up(measure: Measure) -> Iterator[Row]:
    ours, theirs = (
        _median(measure, "web", "start_up", each, key="seconds")
        for each in ("sample", "tensorflow")
    )
    yield Row("README's sample", "s", ours, "import tensorflow", theirs, 0.4, True)
    peak = _median(measure, "web", "start_up", "sample", key="megabytes")
    yield Row("README's sample, memory", "MB", peak, target=400, at_most=True)


def lanes(measure: Measure) -> Iterator[Row]:
    for count in ("256", "1024"):
        _, epoch = measure("scale", "lane_bytes", count).values()
        name = f"bytes a lane of 256 reads, {count} files"
        yield Row(f"{name}: each epoch", "", epoch, "its share", 1, 1.3, True)
    one, many = (measure("scale", "lane_memory", count) for count in ("1", "64"))
    yield Row("memory of each further lane", "MB", (many - one) / 63, target=48, at_most=True)
    one, many = (_median(measure, "web", "first_batch", count) for count in ("1", "64"))
    yield Row("first batch, 64 lanes", "s", many, "1 lane", one, 3, True)


def scale(measure: Measure) -> Iterator[Row]:
    for kind, cached in [("cached", ["cached"]), ("on the fly", [])]:
        early, late = measure("scale", "restore", *cached).values()
        yield Row(f"restore web, {kind}, step 100,000", "s", late, "step 100", early, 2, True)
    for size in ("2", "4"):
        fetched = measure("scale", "remote_cache", size)["mebibytes"]
        yield Row(f"fetched at the start, {size} GiB on S3", "MiB", fetched, "", 1, 256, True)
    for files, count in [("1024", "256"), ("1024", "1024"), ("10240", "1024")]:
        found = measure("scale", "host_of_many", files, count)
        for key, unit in [("first", "s"), ("read", "MB"), ("megabytes", "MB"), ("speed", SPEED)]:
            what = {"first": "first batch", "read": "read before it", "megabytes": "memory"}
            yield Row(f"8 of {count} lanes, {files} files: {what.get(key, key)}", unit, found[key])


def schedule(measure: Measure) -> Iterator[Row]:
    plain = measure("web", "plain_numpy")
    yield Row("cached-web", SPEED, measure("web", "from_cache"), "plain NumPy", plain, 2)

    seeking = measure("schedule", "seek")
    making = 100_000 * web_data.BATCH_SIZE * web_data.LENGTH / 1e6 / plain
    yield Row("seek to step 100,000", "s", seeking, "NumPy's batches", making, 0.05, True)
    finding = measure("schedule", "find")
    yield Row("find in 100,000 steps", "s", finding, "seek", seeking, 2, True)

    alone, shared = (measure("schedule", "step_cpu", hosts) for hosts in ("1", "64"))
    yield Row("CPU of a step, one host of 64", "ms", shared, "one host alone", alone, 0.15, True)

    for kind, use_cached in [("cached", "cached"), ("from files", "")]:
        times = measure("schedule", "steering", use_cached)
        name = f"set_rates and a batch, 100 tasks, {kind}"
        yield Row(name, "s", times["change"], "first batch", times["first"], 0.1, True)

    none, many = (measure("schedule", "excluding", count) for count in ("0", "10000000"))
    name = "cached-web, 10 million excluded ids"
    yield Row(name, SPEED, many["speed"], "none", none["speed"], 0.8)
    more = many["megabytes"] - none["megabytes"]
    yield Row(f"{name}: further memory", "MB", more, target=150, at_most=True)


def web_cache(measure: Measure) -> Iterator[Row]:
    whole = measure("cache", "build_web", "all")
    bare = measure("cache", "build_web", "none")
    yield Row("cache of web", "bytes a token", whole["bytes"], target=3.0, at_most=True)
    yield Row("cache of web, keep=()", "bytes a token", bare["bytes"], target=2.1, at_most=True)
    yield Row(
        "building the cache of web", SPEED, whole["speed"], "bare pipeline", _bare(measure), 0.55
    )

    times = measure("cache", "add_one_file")
    first, again = (times[build]["seconds"] for build in ("first", "again"))
    yield Row("caching one file more than 100", "s", again, "first build", first, 0.1, True)

    seconds = {}
    for shards in ("100", "10000"):
        measure("cache", "make_shards", shards)
        seconds[shards] = _median(measure, "cache", "first_batch", shards, key="seconds")
    yield Row(
        "first batch, 10,000 shards", "s", seconds["10000"], "100 shards", seconds["100"], 3, True
    )


_WEB = (schedule, web_cache, web, zephon, chat, workers, start_up, lanes, scale)
GROUPS = {
    each.__name__: each for each in (*_WEB, pairs, lm, spans, cache, packing, memory, start, loader)
}
