"""`textmix inspect`."""

import contextlib
import json
import sys

from absl import flags

from textmix import files
from textmix.cli import choosing
from textmix.converters.naming import parse_lengths
from textmix.inspection import page, report, tables

_OPTIONS = (
    "split",
    "feature_converter",
    "batch_size",
    "steps",
    "sample_size",
    "seed",
    "use_cached",
    "lanes",
    "packing",
    "overflow",
    "bos_id",
)


def run(values: flags.FlagValues) -> None:
    provider = choosing.provider(values)
    lengths = parse_lengths(values.sequence_length)
    options = {name: getattr(values, name) for name in _OPTIONS}
    with contextlib.redirect_stdout(sys.stderr):  # What a source prints would spoil the JSON.
        inspected = report.inspect(provider, sequence_length=lengths, **options)
    if lengths is None:
        inspected["notes"].append("These lengths are a default. Set them with --sequence_length.")
    print(
        json.dumps(inspected, allow_nan=False) if values.json else tables.as_text(inspected),
        flush=True,
    )
    if values.html:
        files.write(values.html, page.as_html(inspected).encode())
        print(f"Wrote {values.html}.", file=sys.stderr)
