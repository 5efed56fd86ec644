"""Grain's measurements: the best of one process and of a worker for each core."""

import functools
import os
from pathlib import Path
from typing import Any

import grain
import numpy as np
import sentencepiece
from absl import flags

from benchmarks import data, timing

_EOS = 1
_BINS = 8  # More bins pack better, and more slowly.


@functools.cache
def _model(work: Path) -> Any:
    return sentencepiece.SentencePieceProcessor(str(work / "spiece.model"))


def _tokenized(line: str, prefix: str, work: Path) -> dict[str, np.ndarray]:
    left, right = line.split("\t")
    texts = {"inputs": prefix + left, "targets": right}
    return {k: np.array([*_model(work).encode(t)[:511], _EOS], np.int32) for k, t in texts.items()}


@functools.cache
def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


class _Tokens:
    """Copies of a task's tokens in memory-mapped files, which need no parsing."""

    def __init__(self, work: Path, name: str):
        examples = [_tokenized(x, data.PREFIXES[name], work) for x in data.lines(work, name, "tsv")]
        self._size, self._files = len(examples) * data.COPIES, {}
        for key in ("inputs", "targets"):
            rows = [example[key] for example in examples] * data.COPIES
            self._files[key] = [
                work / f"grain.{name}.{key}.{part}.npy" for part in ("ids", "edges")
            ]
            np.save(self._files[key][0], np.concatenate(rows))
            np.save(self._files[key][1], np.cumsum([0, *map(len, rows)]))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        found = {}
        for key, paths in self._files.items():
            ids, edges = map(_mapped, paths)
            found[key] = ids[edges[index] : edges[index + 1]]
        return found


def _converted(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    shifted = np.roll(batch["targets"], 1, axis=1) * (batch["targets_positions"] > 0)
    weights = (batch["targets_segment_ids"] > 0).astype(np.int32)
    return batch | {"decoder_input_tokens": shifted, "decoder_loss_weights": weights}


def _best(tasks: list[Any]) -> float:
    flags.FLAGS.mark_as_parsed()
    endless = [task.shuffle(seed).repeat() for seed, task in enumerate(tasks)]
    mixed = grain.MapDataset.mix(endless, list(data.RATES.values()))
    examples = mixed.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = grain.experimental.FirstFitPackIterDataset(
        examples, length_struct=data.PAIR_LENGTHS, num_packing_bins=_BINS
    )
    batches = rows.batch(data.BATCH_SIZE).map(_converted)
    workers = grain.MultiprocessingOptions(num_workers=len(os.sched_getaffinity(0)))
    return max(timing.speed(iter(each)) for each in (batches, batches.mp_prefetch(workers)))


def pairs(work: Path) -> float:
    sources = {name: grain.MapDataset.source(data.lines(work, name, "tsv")) for name in data.RATES}
    step = functools.partial(functools.partial, _tokenized, work=work)
    return _best([each.map(step(prefix=data.PREFIXES[name])) for name, each in sources.items()])


def cached_pairs(work: Path) -> float:
    return _best([grain.MapDataset.source(_Tokens(work, name)) for name in data.RATES])


if __name__ == "__main__":
    from benchmarks import side_grain  # Workers must find the functions under this name.

    timing.serve(vars(side_grain))
