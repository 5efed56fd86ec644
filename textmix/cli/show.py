"""`textmix show`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from absl import flags

from textmix.cli import choosing
from textmix.compiler import arguments
from textmix.compiler.tasks import Outputs
from textmix.converters.naming import parse_lengths
from textmix.core import specs
from textmix.inspection import drawing
from textmix.inspection.text import decoded, printable
from textmix.preprocessors.roles import Features
from textmix.readers.plans import Plan
from textmix.registry.batches import examples_plan, rows_plan

_DEFAULT_LENGTH = 128


def print_row(row: Mapping[str, np.ndarray], features: Features) -> None:
    """Prints each segment of a packed row."""
    parts = {key: part for key in features if (part := drawing.row_part(row, key))}
    keys = list(parts)
    ids = {key: part[1] for key, part in parts.items()}
    used = ", ".join(f"{k} {np.count_nonzero(ids[k])} of {len(ids[k])} tokens" for k in keys)
    print(f"A packed row: {used}")
    for segment in range(1, max(int(each.max()) for each in ids.values()) + 1):
        print(f"  segment {segment}")
        for key in keys:
            tokens, _, loss = parts[key]
            own = ids[key] == segment
            print(f"    {key}: {printable(decoded(tokens[own], features[key]))}")
            if loss is not None:
                print(f"      loss on {np.count_nonzero(loss[own])} of {own.sum()} tokens")


def _examples(plan: Plan) -> Iterator[dict[str, Any]]:
    """Yields a plan's examples, with each dense sequence as an array."""
    dense = {key for key, spec in plan.schema.spec.items() if specs.is_dense(spec) and spec.rank}
    for block, _ in plan.open():
        for example in block.data:
            yield {k: np.array(v) if k in dense else v for k, v in example.as_py().items()}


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
    given = arguments.checked(
        values.split,
        lengths,
        shuffle=values.shuffle,
        seed=values.seed,
        use_cached=values.use_cached,
    )
    given = dataclasses.replace(given, is_preview=True)
    examples = _examples(examples_plan(provider, given, Outputs(lengths)))
    for number, example in enumerate(itertools.islice(examples, values.examples), 1):
        print(f"Example {number}")
        _print_example(example, features)
    if all(feature.rank for feature in features.values()):
        plan = rows_plan(provider, given, choosing.converter(values, lengths))
        if (row := next(_examples(plan), None)) is None:
            print(f"{provider.name} has no examples in the split {values.split!r}.")
        else:
            print_row(row, features)
