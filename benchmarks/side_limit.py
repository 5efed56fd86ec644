"""The tokenizer's limit: sentencepiece's batch `encode` on all cores, and nothing else."""

import itertools
import os
from pathlib import Path

import sentencepiece

from benchmarks import data, timing


def limit(work: Path, workload: str) -> float:
    """Counts an EOS for each text, as the pipelines deliver one."""
    texts = data.lines(work, "wiki", "txt")
    if workload == "pairs":
        texts = [text for name in data.RATES for pair in data.pairs(work, name) for text in pair]
    model = sentencepiece.SentencePieceProcessor(str(work / "spiece.model"))
    tokens = sum(map(len, model.encode(texts))) + len(texts)
    cores = len(os.sched_getaffinity(0))
    passes = (model.encode(texts, num_threads=cores) for _ in itertools.count())
    return timing.speed(passes, lambda _: tokens)


if __name__ == "__main__":
    timing.serve(globals())
