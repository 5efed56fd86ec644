"""Corpora of real size, as hard links to one real file of each kind. They take 1.5 GB of disk.

megatron, datatrove, cache   1 trillion tokens in 4,096 files
raw                          5 trillion tokens in 65 tasks of files with EOS
parquet, zst                 30,000 files of 100 MB of text
"""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import textmix
from textmix.cache.format import manifest
from textmix.formats import megatron

EOS_ID = 50256
INDEXED_FILES = 4096
FILE_TOKENS = 10**12 // INDEXED_FILES
RAW_TASKS = 65
TEXT_FILES = 30_000
_TEXT_DOCUMENTS = 22_000  # Over 100 MB.
_ROW_GROUPS = 100
VOCABULARY = textmix.PassThroughVocabulary(EOS_ID + 1, eos_id=EOS_ID)


def _lengths(count: int) -> np.ndarray:
    """Returns lengths around 1,000, of which a few are far longer, as on the web."""
    return np.random.default_rng(0).lognormal(np.log(1000) - 0.5, 1, count).astype(np.int64) + 2


def _link(original: Path, folder: Path, count: int, ending: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        os.link(original, folder / f"{number:05d}{ending}")


def link_megatron(root: Path, folder: Path, count: int) -> None:
    _link(root / "one.bin", folder, count, ".bin")
    _link(root / "one.idx", folder, count, ".idx")


def _write_tokens(root: Path) -> None:
    lengths = _lengths(FILE_TOKENS // 900)
    lengths = lengths[: np.searchsorted(np.cumsum(lengths), FILE_TOKENS) + 1]
    ends = np.cumsum(lengths)
    ids = np.random.default_rng(1).integers(EOS_ID, size=ends[-1], dtype=np.uint16)
    ids[ends - 1] = EOS_ID
    ids.tofile(root / "one.bin")
    ends.astype("<u8").tofile(root / "one.ds.index")
    with (root / "one.idx").open("wb") as out:
        megatron.write_index(out, lengths, ids.dtype)

    link_megatron(root, root / "megatron", INDEXED_FILES)
    _link(root / "one.bin", root / "datatrove", INDEXED_FILES, ".ds")
    _link(root / "one.ds.index", root / "datatrove", INDEXED_FILES, ".ds.index")

    shares = 1 / np.arange(1, RAW_TASKS + 1)  # A few tasks have most of the tokens.
    counts = np.ceil(5 * INDEXED_FILES * shares / shares.sum()).astype(int)
    for task, count in enumerate(counts):
        _link(root / "one.bin", root / "raw" / f"task{task:02d}", count, ".bin")


def cached_task(root: Path) -> textmix.Task:
    return textmix.add_token_task("cached", root / "one.bin", VOCABULARY)


def _write_cache(root: Path) -> None:
    """Caches one file, and then lists its shard many times in the manifest."""
    textmix.cache_task(cached_task(root), root / "one_shard", min_shards=1, max_shards=1)
    built = root / "one_shard/cached"
    cache = manifest.read(str(built))
    split = cache.splits["train"]
    (shard,) = split.shards
    assert shard.tokens and split.weight

    folder = root / "cache/cached"
    _link(built / shard.file, folder, INDEXED_FILES, ".arrow")
    _link(built / shard.tokens.file, folder, INDEXED_FILES, ".tokens.arrow")
    shards = []
    for number in range(INDEXED_FILES):
        tokens = dataclasses.replace(shard.tokens, file=f"{number:05d}.tokens.arrow")
        shards.append(dataclasses.replace(shard, file=f"{number:05d}.arrow", tokens=tokens))

    stats = {key: n * (1 if "max" in key else INDEXED_FILES) for key, n in split.stats.items()}
    weight = split.weight * INDEXED_FILES
    split = dataclasses.replace(split, shards=shards, stats=stats, weight=weight)
    cache = dataclasses.replace(cache, splits={"train": split})
    (folder / manifest.NAME).write_bytes(cache.to_bytes())


def _write_text(root: Path, tokenizer: Path) -> None:
    """Each word is one token of GPT-2's, and the common ones come most often."""
    pieces = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    words = [piece[1:] for piece in pieces if piece[0] == "Ġ" and piece[1:].isascii()]
    words = [word for word in words if word.isalpha()]
    chances = 1 / np.arange(10, len(words) + 10)

    edges = np.append(0, np.cumsum(_lengths(_TEXT_DOCUMENTS)))
    chosen = np.random.default_rng(2).choice(len(words), edges[-1], p=chances / chances.sum())
    documents = pa.ListArray.from_arrays(edges.astype(np.int32), pa.array(words).take(chosen))
    texts = pc.binary_join(documents, " ")
    table = pa.table({"id": [f"doc-{number}" for number in range(len(texts))], "text": texts})

    rows = len(table) // _ROW_GROUPS
    pq.write_table(table, root / "one.parquet", row_group_size=rows, compression="zstd")
    lines = "".join(json.dumps(record) + "\n" for record in table.to_pylist())
    (root / "one.jsonl.zst").write_bytes(pa.compress(lines.encode(), "zstd", asbytes=True))
    _link(root / "one.parquet", root / "parquet", TEXT_FILES, ".parquet")
    _link(root / "one.jsonl.zst", root / "zst", TEXT_FILES, ".jsonl.zst")


def prepare(root: Path) -> None:
    import huggingface_hub  # The timed processes import this module, and do not need that one.

    if (root / "done").exists():
        return
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    tokenizer = huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    shutil.copyfile(tokenizer, root / "gpt2.json")

    _write_tokens(root)
    link_megatron(root, root / "many", 30_000)
    _write_cache(root)
    _write_text(root, root / "gpt2.json")
    (root / "done").touch()
