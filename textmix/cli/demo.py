"""`textmix demo`."""

import contextlib
import importlib
import io
import time
from typing import Any

import numpy as np
from absl import flags, logging

from textmix.cli.show import print_row
from textmix.converters.encoder import EncDecFeatureConverter
from textmix.registry.batches import get_dataset
from textmix.registry.registries import MixtureRegistry

_SECONDS = 2


def run(values: flags.FlagValues) -> None:
    logging.set_verbosity(logging.ERROR)
    lengths = importlib.import_module("textmix_tasks.demo").SEQUENCE_LENGTH
    mixture = MixtureRegistry.get("demo_mix")
    print("demo_mix: Python's own documentation, mixed by characters", flush=True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        rates = mixture.rate_per_task_name  # TFDS prepares the data, and talks about it.
    for task in mixture.tasks:
        share = rates[task.name] / sum(rates.values())
        count = task.num_input_examples("train")
        print(f"  {task.name:<16} share {share:.1%}  {count:,} examples")
    options: dict[str, Any] = {"sequence_length": lengths, "shuffle": True, "num_epochs": None}
    rows = next(get_dataset(mixture, batch_size=32, **options).as_numpy_iterator())
    chosen = np.argmax(rows["targets_segment_ids"].max(axis=1) == 4)
    print()
    print_row({key: value[chosen] for key, value in rows.items()}, mixture.output_features)
    converter = EncDecFeatureConverter()
    dataset = get_dataset(mixture, feature_converter=converter, batch_size=32, **options)
    print("\nBatch shapes")
    for key, spec in sorted(dataset.element_spec.items()):
        print(f"  {key:<22} {spec.dtype.name} {tuple(spec.shape)}")
    batches = dataset.as_numpy_iterator()
    for _ in range(200):
        next(batches)
    real = np.zeros(2)
    count = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS:
        batch = next(batches)
        count += 32
        real += [np.count_nonzero(batch[f"{side}_segment_ids"]) for side in ("encoder", "decoder")]
    padding = 1 - real / count / [lengths["inputs"], lengths["targets"]]
    print(f"\nPadding: {padding[1]:.1%} of the targets, {padding[0]:.1%} of the inputs")
    print(f"Speed: {real.sum() / elapsed / 1e6:.1f} million tokens a second")
