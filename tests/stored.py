"""Tables of stored ids, and the examples that a model gets from a task."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import textmix

E = 50256
GPT2_IDS = textmix.PassThroughVocabulary(50_257, eos_id=E)


def write_table(path, records):
    """Writes Parquet or JSON Lines, by the path's ending. Returns the path."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def loader(task, length=16, converter=None, **options):
    lengths = length if isinstance(length, dict) else {"targets": length}
    converter = converter or textmix.CausalLMFeatureConverter(pack=False)
    options = {"batch_size": 1, "shuffle": False, "num_epochs": 1} | options
    return textmix.Loader(task, sequence_length=lengths, feature_converter=converter, **options)


def given(task, key="input_ids", **options):
    """Returns a feature of each example, as a transformers model gets it, without padding."""
    with loader(task, **options) as batches:
        return [batch[key][batch["segment_ids"] > 0].tolist() for batch in batches]
