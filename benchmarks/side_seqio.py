"""SeqIO's measurements. Its in-memory cache is off, as no library may replay earlier epochs."""

import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sentencepiece
import seqio
import tensorflow as tf

from benchmarks import data, definitions, timing


def _batches(name: str, lengths: dict[str, int], use_cached: bool = False) -> Iterator[Any]:
    options = {"use_cached": use_cached, "seed": 0, "num_epochs": None, "try_in_mem_cache": False}
    examples = seqio.get_mixture_or_task(name).get_dataset(lengths, **options)
    kind = seqio.EncDecFeatureConverter if "inputs" in lengths else seqio.LMFeatureConverter
    rows = kind(pack=True, apply_length_check=False)(examples, lengths)
    batches = rows.batch(data.BATCH_SIZE, drop_remainder=True)
    return batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def pairs(work: Path) -> float:
    return timing.speed(_batches(definitions.pairs(seqio, work), data.PAIR_LENGTHS))


def lm(work: Path) -> float:
    return timing.speed(_batches(definitions.wiki(seqio, work), data.LM_LENGTHS))


def _write_cache(work: Path, name: str, folder: Path) -> None:
    """Writes tokens alone, in the layout of SeqIO's caches, with a shard for each copy."""
    model = sentencepiece.SentencePieceProcessor(str(work / "spiece.model"))
    found, keys = data.pairs(work, name), ("inputs", "targets")
    folder.mkdir(parents=True, exist_ok=True)
    shards = [folder / f"train.tfrecord-{i:05d}-of-{data.COPIES:05d}" for i in range(data.COPIES)]
    with tf.io.TFRecordWriter(str(shards[0])) as out:
        for pair in found:
            example = tf.train.Example()
            for key, text in zip(keys, pair, strict=True):
                example.features.feature[key].int64_list.value.extend(model.encode(text))
            out.write(example.SerializeToString())
    for shard in shards[1:]:
        shard.write_bytes(shards[0].read_bytes())
    features = {key: {"dtype": "int32", "shape": [None]} for key in keys}
    info = {"features": features, "num_shards": data.COPIES, "seqio_version": seqio.__version__}
    (folder / "info.train.json").write_text(json.dumps(info))
    (folder / "stats.train.json").write_text(json.dumps({"examples": len(found) * data.COPIES}))
    (folder / "COMPLETED").touch()


def cached_pairs(work: Path) -> float:
    for name in data.RATES:
        _write_cache(work, name, work / "seqio_cache" / f"{name}{data.COPIES}")
    seqio.add_global_cache_dirs([str(work / "seqio_cache")])
    name = definitions.pairs(seqio, work, data.COPIES)
    return timing.speed(_batches(name, data.PAIR_LENGTHS, use_cached=True))


def _give_up() -> None:
    print(f"\n{timing.PATIENCE_SECONDS}", flush=True)
    os._exit(0)


def first_batch(work: Path, tasks: str) -> float:
    def run() -> None:
        wide = tasks != "pairs"
        name = definitions.wide(seqio, work, int(tasks)) if wide else definitions.pairs(seqio, work)
        kept.append(_batches(name, data.PAIR_LENGTHS))
        next(kept[0])

    kept: list[Any] = []
    (timer := threading.Timer(timing.PATIENCE_SECONDS, _give_up)).start()
    found = timing.seconds(run)
    timer.cancel()
    return found


if __name__ == "__main__":
    timing.serve(globals())
