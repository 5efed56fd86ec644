"""What a host of a large run costs: bytes read, memory, and time to start or resume."""

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import textmix
from benchmarks import side_web, timing, web_data
from benchmarks.web_data import LENGTH
from tests import object_store
from textmix import files


def _counting_reads() -> list[int]:
    """Returns a list that gets the size of everything that the file layer reads from now on."""
    sizes, read = [], files.read

    def counted(*arguments: Any) -> bytes:
        sizes.append(len(data := read(*arguments)))
        return data

    files.read = counted
    return sizes


def lane_bytes(work: Path, count: str) -> dict[str, float]:
    """Returns what a host with one lane of 256 reads, over its share of the files.

    `start` is what it reads once, to find the fields and to fingerprint the data.
    """
    folder, lanes = web_data.shards(work, int(count)), range(0, 256, 8)
    task = side_web.task(work, "shards", folder / "*")
    task.output_features["targets"].vocabulary.encode("")
    sizes, start = _counting_reads(), 0
    for lane in lanes:
        options = {"shard_info": textmix.ShardInfo(lane, 256), "num_epochs": 1, "any_host": bool}
        start -= sum(sizes)
        with side_web.loader(task, 256, **options) as batches:
            start += sum(sizes)
            list(batches)
    shares = sum(path.stat().st_size for path in folder.iterdir()) / 256 * len(lanes)
    return {"start": start / shares, "epoch": (sum(sizes) - start) / shares}


def host_of_many(work: Path, count: str, lanes: str) -> dict[str, float]:
    """Runs the 8 lanes of one host, among this many lanes and compressed files."""
    task = side_web.task(work, "shards", web_data.shards(work, int(count)) / "*")
    task.output_features["targets"].vocabulary.encode("")
    options = {"shard_info": textmix.ShardInfo(0, int(lanes) // 8), "lanes": int(lanes)}
    sizes, start = _counting_reads(), time.perf_counter()
    with side_web.loader(task, 4 * int(lanes), **options) as batches:
        next(batches)
        found = {"first": time.perf_counter() - start, "read": sum(sizes) / 1e6}
        found["speed"] = timing.speed(batches)
        state = len(json.dumps(batches.get_state())) / 1e3
        return found | {"megabytes": timing.private_megabytes(), "state": state}


def lane_memory(work: Path, lanes: str) -> float:
    """Returns the peak of the process while it gives 60 million tokens of `web` from gzip."""
    with side_web.loader(side_web.mixture(work, "jsonl.gz"), 64, lanes=int(lanes)) as batches:
        steps = itertools.islice(batches, 60_000_000 // 64 // LENGTH)
        return max(timing.private_megabytes() for _ in steps)


def restore(work: Path, use_cached: str = "") -> dict[str, float]:
    """Restores `web` at steps 100 and 100,000, in batches of 8 rows of 128 on 8 lanes."""
    mixture, found = side_web.cached(work), {}
    converter = textmix.LMFeatureConverter(pack=textmix.Packing("concat"), bos_id=web_data.EOS_ID)
    options = {"sequence_length": {"targets": 128}, "batch_size": 8, "lanes": 8}
    options |= {"feature_converter": converter, "use_cached": bool(use_cached)}
    with textmix.Loader(mixture, **options) as loader:
        for step in (100, 100_000):
            loader.seek(step)

            def resume(state: Any = loader.get_state()) -> float:  # noqa: B008
                with textmix.Loader(mixture, **options) as other:
                    return timing.seconds(lambda: (other.set_state(state), next(other)))

            found[str(step)] = statistics.median(resume() for _ in range(5))
    return found


def _random_documents(work: Path, gibibytes: int) -> Iterator[Path]:
    for index in range(8 * gibibytes):
        if not (path := work / f"ids{index}.npy").exists():
            np.save(path, np.random.default_rng(index).integers(50_000, size=1 << 25, dtype="u2"))
        yield path


@contextlib.contextmanager
def _on_store(work: Path, gibibytes: str) -> Iterator[tuple[textmix.Task, Any]]:
    """Gives a task whose cache of random ids is on a loopback S3 server, and that server."""
    source = textmix.TokenArrayDataSource(list(_random_documents(work, int(gibibytes))), length=700)
    feature = textmix.Feature(textmix.PassThroughVocabulary(1 << 16), add_eos=False)
    task = textmix.Task("ids", source, {"targets": feature}, [textmix.CacheDatasetPlaceholder()])
    textmix.cache_task(task, folder := work / f"cache{gibibytes}")
    with object_store.serving() as store:
        for path in filter(Path.is_file, folder.rglob("*")):
            store.objects[f"cache/{path.relative_to(folder)}"] = path.read_bytes()
        textmix.set_global_cache_dirs([f"{store.roots['s3']}/cache"])
        yield task, store


def remote_cache(work: Path, gibibytes: str) -> dict[str, float]:
    """Returns what one host of 32 fetches before its first batch."""
    with _on_store(work, gibibytes) as (task, _):
        options = {"shard_info": textmix.ShardInfo(3, 32), "lanes": 256, "use_cached": True}
        sizes = _counting_reads()
        start = time.perf_counter()
        with side_web.loader(task, 1024, **options) as batches:
            next(batches)
            return {"mebibytes": sum(sizes) / 2**20, "seconds": time.perf_counter() - start}


def soak(work: Path, minutes: str = "20") -> list[Any]:
    """Returns the speed and each process's `usage`, after each tenth of `web` on 2 workers."""
    found = []
    with side_web.loader(side_web.mixture(work), workers=2) as batches:
        for _ in range(10):
            speed = round(timing.consume(batches, float(minutes) * 6), 1)
            listed = Path("/proc/self/task").glob("*/children")
            workers = sorted(each for path in listed for each in path.read_text().split())
            found.append([speed, *map(timing.usage, ["self", *workers])])
    return found


if __name__ == "__main__":
    timing.serve(globals())
