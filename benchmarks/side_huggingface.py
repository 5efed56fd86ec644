"""Hugging Face's measurements: `datasets`, a batched tokenizer, and TRL's `pack_dataset`."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import sentencepiece
import transformers
from trl.data_utils import pack_dataset

from benchmarks import data, timing, web_data

_LENGTH = data.LM_LENGTHS["targets"]
datasets.disable_caching()
datasets.disable_progress_bars()


def _tokenizers(work: Path) -> list[Callable[[dict[str, Any]], dict[str, Any]]]:
    fast = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = sentencepiece.SentencePieceProcessor(str(work / "spiece.model"))
    return [
        lambda batch: {"input_ids": fast(batch["text"], return_attention_mask=False)["input_ids"]},
        lambda batch: {"input_ids": model.encode(batch["text"], add_eos=True)},
    ]


def _epoch(tokens: Any, seed: int) -> int:
    """Shuffles, packs and pads one epoch, and returns its tokens. Nothing is shifted."""
    packed = pack_dataset(tokens.shuffle(seed, keep_in_memory=True), _LENGTH, "bfd")
    count = 0
    for table in packed.with_format("arrow").iter(data.BATCH_SIZE):
        rows = table["input_ids"].combine_chunks()
        real = np.arange(_LENGTH) < rows.value_lengths().to_numpy()[:, None]
        batch = np.zeros(real.shape, np.int32)
        batch[real] = rows.flatten().to_numpy()
        count += np.count_nonzero(real)
    return count


def _texts(work: Path) -> Any:
    return datasets.Dataset.from_dict({"text": data.lines(work, "wiki", "txt")})


def lm(work: Path) -> float:
    def epochs(tokenizer: Any) -> Iterator[int]:
        for seed in itertools.count():
            yield _epoch(texts.map(tokenizer, batched=True, remove_columns="text"), seed)

    texts = _texts(work)
    return max(timing.speed(epochs(tokenizer), int) for tokenizer in _tokenizers(work))


def cached_lm(work: Path) -> float:
    once = _texts(work).map(_tokenizers(work)[1], batched=True, remove_columns="text")
    datasets.concatenate_datasets([once] * data.COPIES).save_to_disk(work / "huggingface_cache")
    tokens = datasets.load_from_disk(work / "huggingface_cache")
    return timing.speed((_epoch(tokens, seed) for seed in itertools.count()), int)


def chat(work: Path) -> float:
    """Times one whole epoch, with one process or one for each core. It makes no loss mask."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(web_data.CHAT_MODEL)
    chats = datasets.Dataset.from_json(str(work / "chats.jsonl"), cache_dir=str(work / "datasets"))

    def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}

    def speed(processes: int | None) -> float:
        start = time.perf_counter()
        tokens = chats.map(tokenize, batched=True, remove_columns="messages", num_proc=processes)
        return _epoch(tokens, 0) / (time.perf_counter() - start) / 1e6

    return max(map(speed, [len(os.sched_getaffinity(0)), None]))


if __name__ == "__main__":
    timing.serve(globals())
