"""`textmix export`."""

import contextlib
import functools
import glob
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import tqdm
from absl import flags, logging

from textmix import files, tfdata
from textmix.cli import choosing
from textmix.compiler import arguments
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.tasks import Outputs, Trimming
from textmix.converters.naming import parse_lengths
from textmix.core import columns, specs
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.reports import Reporter
from textmix.definitions import Provider
from textmix.formats import writers
from textmix.readers.plans import Plan
from textmix.registry import batches

_ENDINGS = {"tfrecord": "tfrecord", "parquet": "parquet", "megatron": "idx", "npy": "npy"}
_DOCUMENT_WRITERS = {"megatron": writers.MegatronWriter, "npy": writers.NpyWriter}
_HELD_BYTES = 128 << 20  # What the row groups of all Parquet files hold before they are written.
_Export = tuple[Plan, Callable[[Path], writers.Writer], dict[str, Any]]


class _TFRecordWriter(writers.Writer):
    def __init__(self, stem: Path, spec: specs.Spec):
        self._out = tf.io.TFRecordWriter(f"{stem}.tfrecord")
        self._spec = spec

    def write(self, data: pa.Array) -> None:
        for row in zip(*specs.to_arrays(self._spec, data), strict=True):
            example = dict(zip(sorted(self._spec), row, strict=True))
            self._out.write(tfdata.tfexample.dict_to_tfexample(example).SerializeToString())

    def __exit__(self, *_: object) -> None:
        self._out.close()


def _rows(provider: Provider, given: DatasetArguments, values: flags.FlagValues) -> _Export:
    if (lengths := given.sequence_length) is None:
        raise TextmixError("Rows need lengths. Pass --sequence_length, such as targets=512.")
    plan = batches.rows_plan(provider, given, choosing.converter(values, lengths))
    if values.format == "tfrecord":
        return plan, functools.partial(_TFRecordWriter, spec=plan.schema.spec), {}
    kind = specs.empty(plan.schema.spec).type
    size = min(_HELD_BYTES // values.num_shards, 16 << 20)
    return plan, functools.partial(writers.ParquetWriter, kind=kind, group_bytes=size), {}


def _documents(provider: Provider, given: DatasetArguments, values: flags.FlagValues) -> _Export:
    if choosing.converter(values, ()):
        raise TextmixError(f"--format={values.format} holds whole documents. Drop the converter.")
    plan = batches.examples_plan(provider, given, Outputs(given.sequence_length, (), Trimming.NONE))
    features = {key: provider.output_features[key] for key in plan.schema.spec}
    feature, *others = features.values()
    if others or feature.rank != 1 or not plan.schema.spec[min(features)].dtype.is_integer:
        raise TextmixError(
            f"--format={values.format} holds one sequence of ids a document, but {provider.name!r} "
            f"has the features {list(features)}. Export a task with one, or use --format=parquet."
        )
    if values.format == "npy" and not feature.add_eos:
        logging.warning("An .npy file marks the end of a document only by EOS, and add_eos is off.")
    dtype = np.dtype("<u2" if feature.vocabulary.vocab_size <= 1 << 16 else "<i4")
    details = {"dtype": dtype.name, "eos_id": feature.vocabulary.eos_id}
    return plan, functools.partial(_DOCUMENT_WRITERS[values.format], dtype=dtype), details


def _write(plan: Plan, shards: list[writers.Writer], unit: str) -> int:
    """Gives the examples to the shards in turn, and returns their number."""
    reporter = Reporter(plan.tasks)
    done = 0
    ways = len(shards)
    with tqdm.tqdm(unit=f" {unit}", delay=1) as bar:
        for block, _ in plan.open():
            reporter.add(block)
            for first in range(min(len(block), ways)):
                own = columns.take(block.data, np.arange(first, len(block), ways))
                shards[(done + first) % ways].write(own)
            done += len(block)
            bar.update(len(block))
    reporter.finish()
    return done


def _publish(path: Path, folder: str) -> None:
    if not files.is_remote(folder):
        path.replace(path.parent.with_name(path.name))
        return
    with path.open("rb") as content, files.replacing(files.join(folder, path.name)) as out:
        shutil.copyfileobj(content, out)


def run(values: flags.FlagValues) -> None:
    """No file appears until all examples are written."""
    provider = choosing.provider(values)
    lengths = parse_lengths(values.sequence_length)
    folder = values.output_dir
    split = quote(values.split, safe="")
    count = values.num_shards
    if old := files.list_files(files.join(glob.escape(folder), f"*.{_ENDINGS[values.format]}*")):
        raise TextmixError(f"{old[0]} exists, and readers would mix it in. Use an empty folder.")
    given = arguments.checked(
        values.split,
        lengths,
        shuffle=values.shuffle,
        seed=values.seed,
        num_epochs=values.num_epochs,
        use_cached=values.use_cached,
    )
    unit = "documents" if values.format in _DOCUMENT_WRITERS else "rows"
    plan, writer, details = (_rows if unit == "rows" else _documents)(provider, given, values)
    beside = None if files.is_remote(folder) else Path(files.locate(folder)[1])
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=beside) as scratch:
        with contextlib.ExitStack() as stack:
            stems = [Path(scratch, f"{split}-{n:05d}-of-{count:05d}") for n in range(count)]
            total = _write(plan, [stack.enter_context(writer(stem)) for stem in stems], unit)
        for path in (paths := sorted(Path(scratch).iterdir())):
            _publish(path, folder)
    features = specs.to_json(plan.schema.spec)["parts"]
    description = {unit: total, "files": [p.name for p in paths], "features": features, **details}
    files.write(files.join(folder, "export.json"), json.dumps(description, indent=1).encode())
    print(f"Wrote {total:,} {unit} to {len(paths)} files in {folder}. export.json describes them.")
