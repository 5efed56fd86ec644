"""What a cache of `web` takes: room, the time to build and extend it, and the time to open it."""

import collections
import json
import resource
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import textmix
from benchmarks import side_web, timing
from tests import object_store
from textmix import files
from textmix.cache.build import tasks as build


def _timed(action: Callable[[], Any]) -> dict[str, float]:
    cpu = time.process_time()
    seconds = timing.seconds(action)
    return {"seconds": seconds, "cpu": time.process_time() - cpu}


def _keeping_nothing(task: textmix.Task) -> textmix.Task:
    *before, _, after = task.preprocessors
    return task.replace(preprocessors=[*before, textmix.CacheDatasetPlaceholder(keep=()), after])


def _forget(folder: Path) -> Path:
    """Removes a cache, and the remembered digests of the source's files."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(files.home() / "memos", ignore_errors=True)
    return folder


def _warm_up(work: Path) -> None:
    """Loads the compiled code and the tokenizer, as the limit does before its clock starts."""
    lines = [json.dumps({"id": "a", "text": "warm " * 10_000}), json.dumps({"text": "up"})]
    (work / "warm.jsonl").write_text("\n".join(lines))
    textmix.cache_task(
        side_web.task(work, "warm", work / "warm.jsonl"), work / "warm", overwrite=True
    )


def build_web(work: Path, keep: str) -> dict[str, float]:
    """Builds the four corpora as `textmix cache` does, with all fields or with none."""
    tasks = side_web.mixture(work).tasks
    if keep == "none":
        tasks = list(map(_keeping_nothing, tasks))
    _warm_up(work)
    folder = _forget(work / f"cache-{keep}")
    result = _timed(lambda: build.cache_tasks(tasks, folder, build.Options()))

    textmix.set_global_cache_dirs([folder])
    every_stats = [task.get_cached_stats() for task in tasks]
    tokens = sum(stats["targets_tokens"] + stats["examples"] for stats in every_stats)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return result | {
        "speed": tokens / result["seconds"] / 1e6,
        "bytes": size / tokens,
        "tokens": tokens,
    }


def _dealt(work: Path, count: int) -> Path:
    """Returns a folder with all the corpora's lines dealt to this many files."""
    folder = work / f"dealt{count}"
    if not folder.exists():
        paths = sorted((work / "web/jsonl").glob("*/*"))
        lines = [line for path in paths for line in path.read_bytes().splitlines(keepends=True)]
        lines.sort(key=len)
        folder.mkdir()
        for index in range(count):
            (folder / f"{index:05d}.jsonl").write_bytes(b"".join(lines[index::count]))
    return folder


def add_one_file(work: Path) -> dict[str, dict[str, float]]:
    """Caches 100 files, and then again with one more, which sorts among them."""
    paths = sorted(_dealt(work, 101).iterdir())
    _warm_up(work)
    folder = _forget(work / "cache-growing")
    first = side_web.task(work, "growing", paths[:50] + paths[51:])
    second = side_web.task(work, "growing", paths)
    return {
        "first": _timed(lambda: textmix.cache_task(first, folder)),
        "again": _timed(lambda: textmix.cache_task(second, folder)),
    }


def _sharded(work: Path, shards: str) -> tuple[textmix.Task, Path]:
    task = side_web.task(work, "sharded", _dealt(work, 100) / "*")
    return task, work / f"cache-{shards}-shards"


def make_shards(work: Path, shards: str) -> None:
    task, folder = _sharded(work, shards)
    textmix.cache_task(task, folder, min_shards=int(shards), max_shards=int(shards))


def _first_batch(task: textmix.Task) -> dict[str, float]:
    def read() -> None:
        with side_web.loader(task, use_cached=True) as batches:
            next(batches)

    before = timing.private_megabytes()
    return _timed(read) | {"megabytes": timing.private_megabytes() - before}


def first_batch(work: Path, shards: str) -> dict[str, float]:
    """Times a new process from the making of its loader on. The tokenizer is loaded before."""
    task, folder = _sharded(work, shards)
    textmix.set_global_cache_dirs([folder])
    task.output_features["targets"].vocabulary.encode("")
    return _first_batch(task)


def first_batch_from_s3(work: Path, shards: str) -> dict[str, Any]:
    """The stand-in server runs in this process, and lists any number of objects in one reply."""
    task, folder = _sharded(work, shards)
    task.output_features["targets"].vocabulary.encode("")
    with object_store.serving() as store:
        for path in filter(Path.is_file, folder.rglob("*")):
            store.objects[f"cache/{path.relative_to(folder)}"] = path.read_bytes()
        textmix.set_global_cache_dirs([f"{store.roots['s3']}/cache"])
        result = _first_batch(task)
        return result | dict(collections.Counter(request.method for request in store.requests))


def plan(work: Path, count: str) -> dict[str, float]:
    """Plans a build over this many files of one short record each."""
    folder = work / f"small{count}"
    if not folder.exists():
        for number in range(int(count)):
            path = folder / f"{number // 1000:03d}/{number:06d}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f'{{"text": "document {number}"}}\n')
    task = side_web.task(work, "small", folder / "*/*")
    _warm_up(work)

    builds = []
    peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = _timed(lambda: builds.append(build.planned(task, work / "unbuilt", build.Options())))
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before) / 1024
    return result | {"megabytes": megabytes, "jobs": len(builds[0].jobs)}


if __name__ == "__main__":
    timing.serve(globals())
