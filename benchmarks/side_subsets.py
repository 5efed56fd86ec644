"""Measures subsets of one cache, and prints their rows: `python -m benchmarks.side_subsets WORK`.

`WORK` is the folder that `benchmarks.run` has prepared.
"""

import itertools
import json
import os
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import textmix
from benchmarks import side_web, timing, web_data
from benchmarks.web_data import BATCH_SIZE, LENGTH

TOPICS = [f"topic{number}" for number in range(24)]
SCORES = range(20)
_DOCUMENT_CHARACTERS = 2200  # About 1,000 tokens.
_FILE_DOCUMENTS = 10_000


def corpus(work: Path) -> Path:
    """Returns a folder with `web`, cut into documents that have a random topic and score."""
    folder = work / "buckets"
    if folder.exists():
        return folder

    chance = random.Random(0)
    lines = []
    for texts in map(web_data.texts, web_data.corpora(work).values()):
        whole = "\n".join(texts)
        for start in range(0, len(whole), _DOCUMENT_CHARACTERS):
            record = {
                "id": str(len(lines)),
                "text": whole[start : start + _DOCUMENT_CHARACTERS],
                "topic": chance.choice(TOPICS),
                "score": chance.choice(SCORES),
            }
            lines.append(json.dumps(record) + "\n")

    folder.mkdir()
    for start in range(0, len(lines), _FILE_DOCUMENTS):
        (folder / f"{start:07d}.jsonl").write_text("".join(lines[start : start + _FILE_DOCUMENTS]))
    return folder


def buckets(web: textmix.Task) -> list[textmix.Task]:
    return [
        web.subset(f"{topic}_{score}", where=[("topic", "==", topic), ("score", "==", score)])
        for topic, score in itertools.product(TOPICS, SCORES)
    ]


def _speed(provider: Any) -> float:
    with side_web.loader(provider, use_cached=True) as batches:
        return timing.speed(batches, lambda _: BATCH_SIZE * LENGTH)


def _print_row(name: str, own: str, against: str, ratio: float, sign: str, target: float) -> None:
    is_met = ratio <= target if sign == "≤" else ratio >= target
    cells = [name, own, against, f"{ratio:.2f}", f"{sign} {target}", "yes" if is_met else "**no**"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(work: Path) -> None:
    cache = work / "buckets_cache"
    shutil.rmtree(cache, ignore_errors=True)
    os.environ["TEXTMIX_HOME"] = str(cache / "home")
    textmix.add_global_cache_dirs([cache])

    web = side_web.task(work, "web", corpus(work) / "*")
    build_seconds = timing.seconds(lambda: textmix.cache_task(web, cache))
    subsets = buckets(web)
    list_seconds = timing.seconds(lambda: textmix.cache_task(web, cache))
    stats = web.get_cached_stats()
    print(
        f"{stats['examples']:,} documents of {stats['targets_tokens'] // stats['examples']} tokens"
    )
    own = f"{list_seconds:.2f} s"
    against = f"building the cache {build_seconds:.2f}"
    _print_row("making 480 subsets", own, against, list_seconds / build_seconds, "≤", 0.5)

    whole = _speed(web)
    mixture = textmix.Mixture("buckets", subsets, textmix.mixing_rate_num_tokens)
    by_where = web.subset("by_where", where=[("topic", "==", TOPICS[0]), ("score", "<", 5)])
    for name, provider, target in [
        ("a mixture of all 480", mixture, 0.3),
        ("a subset of 1%, by where", by_where, 0.7),
        ("a subset of 1%, by fraction", web.subset("by_fraction", fraction=0.01), 0.7),
    ]:
        speed = _speed(provider)
        own = f"{speed:.0f} M tokens/s"
        _print_row(name, own, f"the whole task {whole:.0f}", speed / whole, "≥", target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
