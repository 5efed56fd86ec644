"""`textmix show`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import flags

from textmix.cli import choosing
from textmix.converters.naming import parse_lengths
from textmix.inspection.text import decoded, printable
from textmix.preprocessors.roles import Features
from textmix.providers.batches import get_dataset

_DEFAULT_LENGTH = 128


def print_row(row: Mapping[str, np.ndarray], features: Features) -> None:
    """Prints each segment of a packed row."""
    keys = [key for key in features if f"{key}_segment_ids" in row]
    ids = {key: row[f"{key}_segment_ids"] for key in keys}
    used = ", ".join(f"{k} {np.count_nonzero(ids[k])} of {len(ids[k])} tokens" for k in keys)
    print(f"A packed row: {used}")
    for segment in range(1, max(int(each.max()) for each in ids.values()) + 1):
        print(f"  segment {segment}")
        for key in keys:
            print(f"    {key}: {printable(decoded(row[key][ids[key] == segment], features[key]))}")


def _print_example(example: Mapping[str, Any], features: Features) -> None:
    for key in (key for key in features if key in example):
        value = example[key]
        if isinstance(value, np.ndarray) and value.ndim:
            print(f"  {key} ({len(value)} tokens): {printable(decoded(value, features[key]))}")
            print(f"    {printable(str(value[:20].tolist()))}{' …' if len(value) > 20 else ''}")
        else:
            print(f"  {key}: {printable(str(value))}")


def run(values: flags.FlagValues) -> None:
    provider = choosing.provider(values)
    features = provider.output_features
    lengths = parse_lengths(values.sequence_length)
    if lengths is None:
        lengths = {k: _DEFAULT_LENGTH for k, f in features.items() if f.rank and not f.aligned_with}
        print(f"Lengths: {lengths}. Set them with --sequence_length.")
    options = {name: getattr(values, name) for name in ("split", "shuffle", "seed", "use_cached")}
    examples = get_dataset(provider, sequence_length=lengths, **options).take(values.examples)
    for number, example in enumerate(examples.as_numpy_iterator(), 1):
        print(f"Example {number}")
        _print_example(example, features)
    if all(feature.rank for feature in features.values()):
        batches = get_dataset(provider, sequence_length=lengths, batch_size=1, **options)
        if (batch := next(batches.as_numpy_iterator(), None)) is None:
            print(f"{provider.name} has no examples in the split {values.split!r}.")
        else:
            print_row({key: rows[0] for key, rows in batch.items()}, features)
