"""One host of 512 on corpora of real size, with no option set. See `size_data`."""

import itertools
import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import textmix
from benchmarks import size_data, timing

HOSTS = 512
BATCH_SIZE = 1024
LENGTH = 4096
FAR_STEP = 10_000
_HOST = textmix.ShardInfo(317, HOSTS)


def _root(work: Path) -> Path:
    return work / "real_size"


def prepare(work: Path) -> None:
    size_data.prepare(_root(work))


def _register(root: Path, corpus: str) -> Any:
    """Registers a corpus as its user would."""
    if corpus == "cache":
        textmix.add_global_cache_dirs([root / "cache"], allow_stale=True)
        return size_data.cached_task(root)
    if corpus in ("parquet", "zst"):
        vocabulary = textmix.HuggingFaceVocabulary(root / "gpt2.json", eos_token="<|endoftext|>")
        ending = "parquet" if corpus == "parquet" else "jsonl.zst"
        return textmix.add_text_task(corpus, root / corpus / f"*.{ending}", vocabulary)
    if corpus != "raw":
        pattern = root / corpus / ("*.bin" if corpus == "megatron" else "*.ds")
        return textmix.add_token_task(corpus, pattern, size_data.VOCABULARY)

    tasks = [
        textmix.add_token_task(folder.name, folder / "*.bin", size_data.VOCABULARY, dtype="uint16")
        for folder in sorted((root / "raw").iterdir())
    ]
    return textmix.Mixture("raw", tasks, textmix.mixing_rate_num_tokens)


def _loader(provider: Any, shard: textmix.ShardInfo = _HOST, **options: Any) -> textmix.Loader:
    return textmix.Loader(
        provider,
        sequence_length=LENGTH,
        feature_converter=textmix.CausalLMFeatureConverter(),
        batch_size=BATCH_SIZE,
        shard_info=shard,
        use_cached=provider.name == "cached",
        **options,
    )


def _watch_memory() -> Callable[[], float]:
    """Returns what gives the peak of the private memory from now on."""
    readings = [timing.private_megabytes()]

    def watch() -> None:
        while True:
            readings[0] = max(readings[0], timing.private_megabytes())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: max(readings[0], timing.private_megabytes())


def _take(loader: textmix.Loader, steps: int) -> dict[str, float]:
    """Returns the seconds and the CPU seconds of each of some steps."""
    cpu = time.process_time()
    seconds = timing.seconds(lambda: sum(1 for _ in itertools.islice(loader, steps)))
    return {"seconds": seconds / steps, "cpu": (time.process_time() - cpu) / steps}


def _file_mix(loader: textmix.Loader, steps: int) -> Any:
    """Measures the first steps of this host's lane."""
    from textmix.inspection import file_mix

    point = loader._now.point()
    run = loader._now.timeline.run
    lane = textmix.ShardInfo(run.own_lanes[0], run.lanes)
    return file_mix.measure(point.engine, [lane], steps * BATCH_SIZE // run.lanes)._asdict()


def start_and_run(work: Path, corpus: str) -> dict[str, Any]:
    """Starts, takes some steps, and then goes to a far step and saves there."""
    peak = _watch_memory()
    with _loader(_register(_root(work), corpus)) as loader:
        next(loader)
        result: dict[str, Any] = {"first": time.time(), "first_cpu": time.process_time()}
        _take(loader, 300)
        result |= {"step": _take(loader, 1000), "megabytes": peak()}
        result |= {"batch": _file_mix(loader, 1), "100 batches": _file_mix(loader, 100)}

        steps = FAR_STEP - loader.step
        result["seek"] = timing.seconds(lambda: loader.seek(FAR_STEP)) / steps
        (_root(work) / f"{corpus}.json").write_text(json.dumps(loader.get_state()))
    return result


def restore(work: Path, corpus: str) -> dict[str, float]:
    with _loader(_register(_root(work), corpus)) as loader:
        loader.set_state(json.loads((_root(work) / f"{corpus}.json").read_text()))
        next(loader)
        return {"first": time.time(), "first_cpu": time.process_time()}


def sample(work: Path) -> float:
    """Returns the seconds of the README's sample, as a process of its own."""
    page = (Path(__file__).parents[1] / "README.md").read_text()
    folder = work / f"sample-{os.getpid()}"
    folder.mkdir()
    (folder / "sample.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    return timing.seconds(lambda: timing.run_python(folder, "sample.py"))


def from_the_start(work: Path, name: str, corpus: str) -> dict[str, Any]:
    """Runs a measurement in a new process. Its `first` then counts from that one's start."""
    command = [sys.executable, "-m", "benchmarks.side_size", str(work), name, corpus]
    started = time.time()
    result = json.loads(subprocess.check_output(command).splitlines()[-1])
    return result | {"first": result["first"] - started}


def warm_up(work: Path, corpus: str) -> None:
    """Compiles what a corpus needs, as only the first run after an installation does."""
    with _loader(_register(_root(work), corpus)) as loader:
        next(loader)


def all_rows(work: Path, corpus: str) -> dict[str, float]:
    """Times the steps of one host that makes the whole batch."""
    with _loader(_register(_root(work), corpus), textmix.ShardInfo(0, 1)) as loader:
        _take(loader, 20)
        return _take(loader, 120)


def tokens_read(work: Path, corpus: str) -> int:
    """Returns the bytes of tokens that counting, `seek`, `find` and a longer `inspect` read.

    `inspect` samples some documents, so what counts is how much more it reads for more steps.
    """
    from textmix.inspection import report
    from textmix.readers import token_files

    task = _register(_root(work), corpus)
    sizes = []
    read = token_files._SharedFiles.read

    def counted(self: Any, numbers: Any, starts: Any, counts: Any) -> Any:
        sizes.append(int(counts.sum()) * self.dtype.itemsize)
        return read(self, numbers, starts, counts)

    token_files._SharedFiles.read = counted  # type: ignore[method-assign]

    def inspected(steps: int) -> int:
        sizes.clear()
        report.inspect(
            task, sequence_length={"targets": LENGTH}, batch_size=BATCH_SIZE, steps=steps
        )
        return sum(sizes)

    further = inspected(200) - inspected(10)
    sizes.clear()
    textmix.mixing_rate_num_tokens(task)
    with _loader(task) as loader:
        loader.seek(200)
        loader.find(["00007.bin:1"])
    return sum(sizes) + max(further, 0)


def further_lane(work: Path, corpus: str, lanes: str) -> float:
    """Returns the peak memory of a host that has this many of 512 lanes."""
    peak = _watch_memory()
    shard = textmix.ShardInfo(0, HOSTS // int(lanes))
    with _loader(_register(_root(work), corpus), shard, lanes=HOSTS) as loader:
        _take(loader, 300)
    return peak()


def few_descriptors(work: Path) -> dict[str, float]:
    """Reads 30,000 indexed files for 1,000 steps, with at most 1,024 descriptors."""
    folder = _root(work) / "many"
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with _loader(textmix.add_token_task("many", folder / "*.bin", size_data.VOCABULARY)) as loader:
        _take(loader, 300)
        early = timing.private_megabytes()
        _take(loader, 700)
        return {"early": early, "late": timing.private_megabytes()}


def from_a_store(work: Path, corpus: str) -> dict[str, float]:
    """Returns what one host of 64 fetches for a step from a loopback S3 server."""
    from tests import object_store
    from textmix import files

    root = _root(work)
    object_store.etag = lambda data: f'"{len(data)}"'  # It would hash a whole file at each request.
    with object_store.serving() as store:
        contents: dict[int, bytes] = {}  # Hard links share theirs.
        for path in sorted((root / corpus).rglob("*.*")):
            if corpus == "cache" or int(path.name[:5]) < 256:
                inode = path.stat().st_ino
                contents[inode] = contents.get(inode) or path.read_bytes()
                store.objects[str(path.relative_to(root))] = contents[inode]

        url = f"{store.roots['s3']}/{corpus}"
        if corpus == "cache":
            task = size_data.cached_task(root)
            textmix.add_global_cache_dirs([url], allow_stale=True)
        else:
            task = textmix.add_token_task(corpus, f"{url}/*.bin", size_data.VOCABULARY)

        sizes = []
        read = files.read

        def counted(*arguments: Any) -> bytes:
            data = read(*arguments)
            sizes.append(len(data))
            return data

        files.read = counted  # type: ignore[assignment]
        steps = 150
        with _loader(task, textmix.ShardInfo(5, 64)) as loader:
            _take(loader, steps)
            sizes.clear()
            _take(loader, steps)
            own_bytes = 2 * LENGTH * BATCH_SIZE / 64
            return {"ratio": sum(sizes) / steps / own_bytes, "requests": len(sizes) / steps}


if __name__ == "__main__":
    timing.serve(globals())
