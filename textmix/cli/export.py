"""`textmix export`."""

import contextlib
import glob
import json
import tempfile
from pathlib import Path
from urllib.parse import quote

import tensorflow as tf
import tqdm
from absl import flags

from textmix import files
from textmix.cli import choosing
from textmix.converters.naming import parse_lengths
from textmix.engine import specs
from textmix.engine.errors import TextmixError
from textmix.engine.reports import Reporter
from textmix.engine.requests import read_request
from textmix.providers import batches
from textmix.tfdata.tfexample import dict_to_tfexample


def run(values: flags.FlagValues) -> None:
    """Rows go to the files in turn. No file appears until all rows are written."""
    provider, lengths = choosing.provider(values), parse_lengths(values.sequence_length)
    if lengths is None:
        raise TextmixError("Rows need lengths. Pass --sequence_length, such as targets=512.")
    folder, split, count = values.output_dir, quote(values.split, safe=""), values.num_shards
    if old := files.list_files(files.join(glob.escape(folder), "*.tfrecord*")):
        raise TextmixError(f"{old[0]} exists, and readers would mix it in. Use an empty folder.")
    options = {"shuffle": values.shuffle, "use_cached": values.use_cached}
    request = read_request(values.split, lengths, values.seed, None, values.num_epochs, **options)
    plan = batches.rows_plan(provider, request, choosing.converter(values, lengths))
    names = [f"{split}-{index:05d}-of-{count:05d}.tfrecord" for index in range(count)]
    keys, reporter, rows = sorted(plan.schema.spec), Reporter(plan.tasks), 0
    beside = None if files.is_remote(folder) else Path(files.locate(folder)[1])
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=beside) as scratch:
        with contextlib.ExitStack() as stack, tqdm.tqdm(unit=" rows", delay=1) as bar:
            writers = [stack.enter_context(tf.io.TFRecordWriter(f"{scratch}/{n}")) for n in names]
            for block, _ in plan.open():
                reporter.add(block)
                for row in zip(*specs.to_arrays(plan.schema.spec, block.data), strict=True):
                    example = dict_to_tfexample(dict(zip(keys, row, strict=True)))
                    writers[rows % count].write(example.SerializeToString())
                    rows += 1
                bar.update(len(block))
        reporter.finish()
        system, inner = files.locate(folder)
        for name in names:
            (system.mv if beside else system.put_file)(f"{scratch}/{name}", files.join(inner, name))
    features = specs.to_json(plan.schema.spec)["parts"]
    description = {"rows": rows, "files": names, "features": features}
    files.write(files.join(folder, "export.json"), json.dumps(description, indent=1).encode())
    print(f"Wrote {rows:,} rows to {count} files in {folder}. export.json lists their features.")
