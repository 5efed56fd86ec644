"""Zephon's measurement of `web`."""

import itertools
import os
from pathlib import Path

import transformers
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource, TokenEstimation

from benchmarks import timing, web_data


def _speed(work: Path, ending: str, runner: str, parallelism: int) -> float:
    folders = web_data.corpora(work, ending)
    source = StaticMixtureWorkSource(
        datasets=[Dataset.from_path(name, str(folder)) for name, folder in folders.items()],
        mixture=MixtureSpec(dict.fromkeys(folders, 1 / len(folders))),
        chunk_size=1024,
        shuffle_within_shard=True,
        token_estimation=TokenEstimation(),
    )
    path = str(work / "gpt2.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=path, eos_token=web_data.EOS)
    options = {"add_attention_mask": False, "special_tokens": "eos", "parallelism": parallelism}
    pipeline = (
        Pipeline(source)
        .tokenize(tokenizer, field="text", **options)
        .pack_flat(web_data.LENGTH, algorithm="wrap")
        .batch(web_data.BATCH_SIZE)
        .options(runner=runner, prefetch_batches=4)
    )
    batches = iter(pipeline)
    try:
        arrays = (batch.to_training(return_labels=True) for batch in batches)
        return timing.speed(arrays, lambda _: web_data.BATCH_SIZE * web_data.LENGTH, 5)
    finally:
        batches.close()


def web(work: Path) -> dict[str, float]:
    """Returns the speed with each runner, and with one tokenizer or one for each core."""
    settings = itertools.product(["threads", "process"], {1, len(os.sched_getaffinity(0))})
    return {f"{runner} {count}": _speed(work, "jsonl", runner, count) for runner, count in settings}


if __name__ == "__main__":
    timing.serve(globals())
