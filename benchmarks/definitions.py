"""The workloads' tasks, as a SeqIO user writes them. `lib` is textmix or SeqIO."""

import functools
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks import data


def _features(lib: Any, work: Path, *keys: str) -> dict[str, Any]:
    vocabulary = lib.SentencePieceVocabulary(str(work / "spiece.model"), 100)
    return {key: lib.Feature(vocabulary) for key in keys}


def _steps(lib: Any, first: Any, *objective: Any) -> list[Any]:
    steps = lib.preprocessors
    mark = lib.CacheDatasetPlaceholder()
    return [first, steps.tokenize, mark, *objective, steps.append_eos_after_trim]


def _pair_tasks(lib: Any, work: Path, files: dict[str, tuple[Path, str]]) -> None:
    @lib.map_over_dataset
    def parse(line: tf.Tensor, prefix: str) -> dict[str, tf.Tensor]:
        left, right = tf.io.decode_csv(line, ["", ""], field_delim="\t", use_quote_delim=False)
        return {"inputs": tf.strings.join([prefix, left]), "targets": right}

    features = _features(lib, work, "inputs", "targets")
    for name, (path, prefix) in files.items():
        steps = _steps(lib, functools.partial(parse, prefix=prefix))
        lib.TaskRegistry.add(name, lib.TextLineDataSource({"train": str(path)}), features, steps)


def pairs(lib: Any, work: Path, copies: int = 1) -> str:
    files = {
        f"{name}{copies}": (data.path(work, name, "tsv", copies), prefix)
        for name, prefix in data.PREFIXES.items()
    }
    _pair_tasks(lib, work, files)
    rates = [(f"{name}{copies}", rate) for name, rate in data.RATES.items()]
    return lib.MixtureRegistry.add(f"pairs{copies}", rates).name


def wide(lib: Any, work: Path, count: int, lines: int = 200) -> str:
    """Registers a mixture of many small tasks."""
    paths = data.small_files(work, count, lines)
    files = {f"small{lines}_{i}": (path, f"task {i}: ") for i, path in enumerate(paths)}
    _pair_tasks(lib, work, files)
    return lib.MixtureRegistry.add("wide", list(files), default_rate=1).name


def wiki(lib: Any, work: Path, ending: str = "txt", copies: int = 1, spans: bool = False) -> str:
    @lib.map_over_dataset
    def as_targets(record: Any) -> dict[str, tf.Tensor]:
        return {"targets": record if ending == "txt" else record["text"]}

    kind = {"txt": "TextLine", "jsonl": "Jsonl", "parquet": "Parquet"}[ending]
    source = getattr(lib, f"{kind}DataSource")(
        {"train": str(data.path(work, "wiki", ending, copies))}
    )
    features = _features(lib, work, *["inputs"] * spans, "targets")
    steps = _steps(lib, as_targets, *[lib.preprocessors.span_corruption] if spans else [])
    return lib.TaskRegistry.add(f"wiki_{ending}{copies}", source, features, steps).name
