"""The tokenizer's limit: a library's batch `encode` on all cores, and nothing else."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import data, timing, web_data


def limit(work: Path, workload: str) -> float:
    """Counts an EOS for each text, as the pipelines deliver one."""
    texts = data.lines(work, "wiki", "txt")
    if workload == "pairs":
        texts = [text for name in data.RATES for pair in data.pairs(work, name) for text in pair]
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(str(work / "spiece.model"))
    tokens = sum(map(len, model.encode(texts))) + len(texts)
    cores = len(os.sched_getaffinity(0))
    passes = (model.encode(texts, num_threads=cores) for _ in itertools.count())
    return timing.speed(passes, lambda _: tokens)


def _encoder(work: Path, library: str) -> Callable[[list[str]], int]:
    """Returns a new tokenizer's function that encodes texts, and counts their ids."""
    if library == "gigatoken":
        import awkward
        import gigatoken

        fast = gigatoken.Tokenizer(str(work / "gpt2.json"))
        return lambda texts: int(awkward.sum(awkward.num(fast.encode_batch(texts))))
    if library == "fastokens":
        flat = web_data.fastokens(work).encode_batch_flat
        return lambda texts: len(flat(texts)[0]) // 4
    import tokenizers

    compiled = tokenizers.Tokenizer.from_file(str(work / "gpt2.json")).compile()
    return lambda texts: sum(map(len, compiled.encode_batch(texts, add_special_tokens=False)))


def web(work: Path, library: str) -> float:
    """Encodes all of `web`, a corpus at a time."""
    batches = [list(web_data.texts(folder)) for folder in web_data.corpora(work).values()]
    encode = _encoder(work, library)
    encode(batches[0][:100])
    start = time.perf_counter()
    return (
        sum(encode(batch) + len(batch) for batch in batches) / (time.perf_counter() - start) / 1e6
    )


if __name__ == "__main__":
    timing.serve(globals())
