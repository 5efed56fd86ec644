"""textmix's measurements on `web` and `chat`, through a `Loader`. None imports TensorFlow."""

import functools
import itertools
import re
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import textmix
from benchmarks import timing, web_data
from benchmarks.web_data import BATCH_SIZE, EOS_ID, LENGTH
from textmix import preprocessors

_WARM_UP_TOKENS = 4_000_000
_CONSUMED_TOKENS_A_SECOND = 1_000_000
_CONSUMED_STEPS = 600  # Each task fills its shuffle's pool at least twice.


def task(work: Path, name: str, files: Any, *steps: Any) -> textmix.Task:
    is_parquet = "parquet" in str(files)
    source = textmix.ParquetDataSource if is_parquet else textmix.JsonlDataSource
    vocabulary = textmix.HuggingFaceVocabulary(work / "gpt2.json", eos_token=web_data.EOS)
    steps += preprocessors.template(targets="{text}"), preprocessors.tokenize
    steps += textmix.CacheDatasetPlaceholder(), preprocessors.append_eos
    return textmix.Task(
        name, source({"train": files}), {"targets": textmix.Feature(vocabulary)}, steps
    )


def mixture(work: Path, ending: str = "jsonl", *steps: Any) -> textmix.Mixture:
    found = web_data.corpora(work, ending).items()
    tasks = [task(work, name, folder / "*", *steps) for name, folder in found]
    return textmix.Mixture("web", tasks, default_rate=1, rate_unit="tokens")


def loader(provider: Any, batch_size: int = BATCH_SIZE, **options: Any) -> textmix.Loader:
    converter = textmix.LMFeatureConverter(pack=textmix.Packing("concat"), bos_id=EOS_ID)
    shapes = {"sequence_length": {"targets": LENGTH}, "batch_size": batch_size}
    return textmix.Loader(provider, feature_converter=converter, **shapes, **options)


def cached(work: Path) -> textmix.Mixture:
    for each in (found := mixture(work)).tasks:
        textmix.cache_task(each, work / "cache")
    textmix.add_global_cache_dirs([work / "cache"])
    return found


def _timed(batches: Iterator[Any], tokens: int) -> dict[str, float]:
    """Reads that many tokens in all. Rows of `concat` are full, so they need no counting."""
    size = next(batches)["decoder_target_tokens"].size
    for _ in range(_WARM_UP_TOKENS // size):
        next(batches)
    steps, start, cpu = (tokens - _WARM_UP_TOKENS) // size, time.perf_counter(), time.process_time()
    for _ in range(steps):
        next(batches)
    millions, cpu = steps * size / 1e6, time.process_time() - cpu
    return {"speed": millions / (time.perf_counter() - start), "cpu": cpu / millions}


def web(work: Path, ending: str = "jsonl", workers: str = "0") -> dict[str, float]:
    """Times an epoch after its first batch. `cpu` is in seconds a million tokens."""
    with loader(mixture(work, ending), num_epochs=1, workers=int(workers)) as batches:
        next(batches)
        start = time.perf_counter()
        cpu_start = time.process_time()
        millions = sum(batch["decoder_target_tokens"].size for batch in batches) / 1e6
        seconds = time.perf_counter() - start
        return {"speed": millions / seconds, "cpu": (time.process_time() - cpu_start) / millions}


def first_batch(work: Path, lanes: str) -> float:
    start = time.perf_counter()
    with loader(mixture(work), 64, lanes=int(lanes)) as batches:
        next(batches)
        return time.perf_counter() - start


def longest_wait(work: Path) -> dict[str, float]:
    """Returns the longest wait for a batch after the first, and the step of a slow consumer."""
    step_seconds = BATCH_SIZE * LENGTH / _CONSUMED_TOKENS_A_SECOND
    waits = []
    with loader(mixture(work)) as batches:
        next(batches)
        for _ in range(_CONSUMED_STEPS):
            time.sleep(step_seconds)
            waits.append(timing.seconds(lambda: next(batches)))
    return {"wait": max(waits), "step": step_seconds}


def _clean(example: dict[str, Any]) -> dict[str, Any]:
    """Drops lines that are mostly not words, as a filter of web text does."""
    kept = []
    for line in example["text"].splitlines():
        words = re.findall(r"\w+|[^\w\s]", line)
        if sum(word.isalnum() for word in words) * 4 >= len(words):
            kept.append(line)
    return {"text": "\n".join(kept)}


def python_step(work: Path, workers: str) -> float:
    found = mixture(work, "jsonl", preprocessors.map_python(_clean))
    with loader(found, workers=int(workers)) as batches:
        return _timed(batches, 24_000_000)["speed"]


def from_cache(work: Path) -> float:
    with loader(cached(work), use_cached=True) as batches:
        return timing.speed(batches, lambda _: BATCH_SIZE * LENGTH)


def _plain_batches(maps: list[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Takes each row from a random place of a corpus, and finds its documents by their EOS."""
    draw, places = np.random.default_rng(0), np.arange(LENGTH, dtype=np.int32)
    while True:
        chosen = zip(itertools.cycle(maps), draw.random(BATCH_SIZE))
        starts = [(ids, int(share * (len(ids) - LENGTH - 1))) for ids, share in chosen]
        rows = np.stack([ids[at : at + LENGTH + 1] for ids, at in starts], dtype=np.int32)
        opens = rows[:, :-1] == EOS_ID
        opens[:, 0] = True
        yield {
            "decoder_input_tokens": rows[:, :-1].copy(),
            "decoder_target_tokens": rows[:, 1:].copy(),
            "decoder_loss_weights": np.ones(opens.shape, np.int32),
            "decoder_segment_ids": np.cumsum(opens, axis=1, dtype=np.int32),
            "decoder_positions": places - np.maximum.accumulate(opens * places, axis=1),
        }


def plain_numpy(work: Path) -> float:
    maps = []
    for each in cached(work).tasks:
        with loader(each, use_cached=True, num_epochs=1, shuffle=False) as batches:
            ids = [batch["decoder_target_tokens"].astype(np.uint16).ravel() for batch in batches]
        np.save(path := work / f"{each.name}.npy", np.concatenate(ids))
        maps.append(np.asarray(np.load(path, mmap_mode="r")))
    return timing.speed(_plain_batches(maps), lambda _: BATCH_SIZE * LENGTH)


def chat(work: Path) -> float:
    """Times one whole epoch, from the loader's making on. The tokenizer is loaded before."""
    vocabulary = textmix.HuggingFaceVocabulary(web_data.CHAT_MODEL)
    features = {"targets": textmix.Feature(vocabulary, add_eos=False)}
    features["loss_mask"] = textmix.ContinuousFeature(aligned_with="targets")
    steps = [functools.partial(preprocessors.chat, template="auto")]
    source = textmix.JsonlDataSource({"train": work / "chats.jsonl"})
    vocabulary.encode("")
    start = time.perf_counter()
    batches = textmix.Loader(
        textmix.Task("chat", source, features, steps),
        sequence_length={"targets": LENGTH},
        feature_converter=textmix.CausalLMFeatureConverter(),
        batch_size=BATCH_SIZE,
        num_epochs=1,
    )
    return sum(map(timing.real_tokens, batches)) / (time.perf_counter() - start) / 1e6


def start_up(work: Path, what: str) -> dict[str, float]:
    """Runs the README's sample, or only imports TensorFlow, in a new process."""
    page = (Path(__file__).parents[1] / "README.md").read_text()
    sample = page.partition("```python\n")[2].partition("```")[0]
    folder = work / "sample"  # The sample reads every JSON Lines file in its folder.
    folder.mkdir(exist_ok=True)
    (folder / "sample.py").write_text(sample if what == "sample" else "import tensorflow")
    seconds = timing.seconds(lambda: timing.run_python(folder, "sample.py"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return {"seconds": seconds, "megabytes": peak / 1024}


if __name__ == "__main__":
    timing.serve(globals())
