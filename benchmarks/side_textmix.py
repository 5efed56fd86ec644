"""textmix's measurements of speed and padding."""

import importlib
import json
import math
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow  # noqa: F401  Importing it is no part of any time.

import textmix
from benchmarks import data, definitions, timing

_RAW_TOKENS = 568  # Of one example of span corruption, at 512 / 114.
_LANES_WARM_UP_SECONDS = 15  # Each lane fills buffers of its own, and then works in bursts.


def options(lengths: dict[str, int], **more: Any) -> dict[str, Any]:
    kind = textmix.EncDecFeatureConverter if "inputs" in lengths else textmix.LMFeatureConverter
    common = {"batch_size": data.BATCH_SIZE, "shuffle": True, "num_epochs": None}
    return {"sequence_length": lengths, "feature_converter": kind(), **common, **more}


def batches(name: str, lengths: dict[str, int], **more: Any) -> Iterator[Any]:
    return textmix.get_dataset(name, **options(lengths, **more)).as_numpy_iterator()


def cached(work: Path, name: str, overwrite: bool = False) -> str:
    for task in textmix.get_subtasks(name):
        textmix.cache_task(task, work / "cache", overwrite=overwrite)
    textmix.add_global_cache_dirs([work / "cache"])
    return name


def pairs(work: Path) -> float:
    return timing.speed(batches(definitions.pairs(textmix, work), data.PAIR_LENGTHS))


def lm(work: Path) -> dict[str, float]:
    names = {
        ending: definitions.wiki(textmix, work, ending) for ending in ("txt", "jsonl", "parquet")
    }
    return {ending: timing.speed(batches(name, data.LM_LENGTHS)) for ending, name in names.items()}


def spans(work: Path) -> float:
    found = batches(definitions.wiki(textmix, work, spans=True), {"inputs": 512, "targets": 114})
    return timing.speed(found, lambda _: data.BATCH_SIZE * _RAW_TOKENS)


def cached_pairs(work: Path) -> float:
    name = cached(work, definitions.pairs(textmix, work, data.COPIES))
    return timing.speed(batches(name, data.PAIR_LENGTHS, use_cached=True))


def cached_pairs_loader(work: Path) -> float:
    name = cached(work, definitions.pairs(textmix, work, data.COPIES))
    with textmix.Loader(name, **options(data.PAIR_LENGTHS, use_cached=True)) as loader:
        return timing.speed(loader)


def cached_lm(work: Path) -> float:
    name = cached(work, definitions.wiki(textmix, work, copies=data.COPIES))
    return timing.speed(batches(name, data.LM_LENGTHS, use_cached=True))


def cache_build(work: Path) -> float:
    """Each build starts with no memory of the files' checksums."""
    name, times = definitions.pairs(textmix, work, data.COPIES), []
    for _ in range(timing.RUNS):
        shutil.rmtree(work / "home", ignore_errors=True)
        times.append(timing.seconds(lambda: cached(work, name, overwrite=True)))
    stats = [task.get_cached_stats() for task in textmix.get_subtasks(name)]
    tokens = sum(s["inputs_tokens"] + s["targets_tokens"] + 2 * s["examples"] for s in stats)
    return tokens / statistics.median(times) / 1e6


def _over_bound(name: str, lengths: dict[str, int]) -> float:
    """Reads about five epochs' worth of the endless stream."""
    count = 3_000_000 * len(lengths) // lengths["targets"] // data.BATCH_SIZE
    tokens = np.zeros(len(lengths))
    for _, batch in zip(range(count), batches(name, lengths), strict=False):
        tokens += [np.count_nonzero(v) for k, v in sorted(batch.items()) if "segment_ids" in k]
    room = [lengths[key] for key in sorted(lengths, reverse=True)]  # The decoder's comes first.
    return count * data.BATCH_SIZE / math.ceil((tokens / room).max())


def packing(work: Path) -> dict[str, float]:
    wiki, mixture = definitions.wiki(textmix, work), definitions.pairs(textmix, work)
    found = {f"lm {size}": _over_bound(wiki, {"targets": size}) for size in (512, 2048)}
    for size in (128, 256, 512):
        found[f"pairs {size}"] = _over_bound(mixture, {"inputs": size, "targets": size})
    demo = importlib.import_module("textmix_tasks.demo")
    return found | {"demo_mix": _over_bound("demo_mix", demo.SEQUENCE_LENGTH)}


def first_batch(work: Path, tasks: str, use_cached: str = "") -> float:
    """The time includes textmix's own modules, which load on first use."""

    def run() -> None:
        textmix.add_global_cache_dirs([work / "cache"])
        wide = tasks != "pairs"
        name = (
            definitions.wide(textmix, work, int(tasks))
            if wide
            else definitions.pairs(textmix, work)
        )
        kept.append(batches(name, data.PAIR_LENGTHS, use_cached=bool(use_cached)))
        next(kept[0])

    kept: list[Any] = []
    return timing.seconds(run)


def cache_wide(work: Path, tasks: str) -> str:
    return cached(work, definitions.wide(textmix, work, int(tasks)))


def lanes(work: Path) -> dict[str, float]:
    on_the_fly = definitions.pairs(textmix, work)
    names = {
        "on the fly": on_the_fly,
        "cached": cached(work, definitions.pairs(textmix, work, data.COPIES)),
    }
    found = {}
    for kind, name in names.items():
        for count in (1, 8):
            more = {"lanes": count, "use_cached": kind == "cached"}
            with textmix.Loader(name, **options(data.PAIR_LENGTHS, **more)) as loader:
                timing.consume(loader, _LANES_WARM_UP_SECONDS)
                found[f"{kind} {count}"] = timing.speed(loader, seconds=3 * timing.SECONDS)
    return found


def restore(work: Path, use_cached: str = "") -> dict[str, float]:
    """Ten tasks on eight lanes, in rows of 64. The time runs to the next batch."""
    name = definitions.wide(textmix, work, 10, lines=8000)
    settings = options({"inputs": 64, "targets": 64}, lanes=8, use_cached=bool(use_cached))
    late, found = 100_000 if use_cached else 10_000, {}
    with textmix.Loader(cached(work, name), **settings) as loader:
        for label, step in [("early", 100), ("late", late)]:
            found["seek"] = timing.seconds(lambda step=step: loader.seek(step))
            found["bytes"] = len(json.dumps(state := loader.get_state()))

            def resume(state: Any = state) -> float:
                with textmix.Loader(name, **settings) as other:
                    return timing.seconds(lambda: (other.set_state(state), next(other)))

            found[label] = statistics.median(resume() for _ in range(timing.RUNS))
    return found


if __name__ == "__main__":
    timing.serve(globals())
