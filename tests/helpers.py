"""Small tasks and comparisons that many tests use."""

import numpy as np
import tensorflow as tf

import textmix

NUMBERS = textmix.PassThroughVocabulary(1 << 30, eos_id=1)
BYTES = textmix.ByteVocabulary()


def feature(**options):
    return textmix.Feature(NUMBERS, add_eos=False, **options)


def token_task(name, sequences, preprocessors=(), split="train"):
    """Registers a task whose `targets` are these lists of ids."""
    examples = [{"targets": np.array(tokens, np.int32)} for tokens in sequences]
    source = textmix.InMemoryDataSource(
        {split: examples} if examples else {split: [], "other": [{"targets": [1]}]}
    )
    return textmix.TaskRegistry.add(name, source, {"targets": feature()}, list(preprocessors))


def range_task(name, start, count, length=1, **options):
    """Registers a task whose examples repeat the ids from `start` on."""
    return token_task(name, [[start + i] * length for i in range(count)], **options)


def text_task(name, path, lines=None, before=(), after=(), vocabulary=BYTES, **options):
    """Registers a task over a text file that can be cached. With `lines`, writes the file."""
    if lines is not None:
        path.write_text("".join(f"{line}\n" for line in lines))
    steps = [
        textmix.preprocessors.template(targets="{text}"),
        *before,
        textmix.preprocessors.tokenize,
        textmix.CacheDatasetPlaceholder(),
        *after,
        textmix.preprocessors.append_eos,
    ]
    source = textmix.TextLineDataSource({"train": path}, **options)
    textmix.TaskRegistry.remove(name)
    return textmix.TaskRegistry.add(name, source, {"targets": textmix.Feature(vocabulary)}, steps)


def dataset_of(examples, dtype=tf.int32):
    """Returns a plain dataset of dicts of vectors."""
    columns = {key: [example[key] for example in examples] for key in examples[0]}
    ragged = {k: tf.ragged.constant(rows, dtype, ragged_rank=1) for k, rows in columns.items()}
    return tf.data.Dataset.from_tensor_slices(ragged).map(dict)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return list(map(plain, value))
    return value if isinstance(value, bytes) else np.asarray(value).tolist()


def read(dataset, count=-1):
    return [plain(element) for element in dataset.take(count).as_numpy_iterator()]


def firsts(dataset, count=-1):
    """Returns the first target of each example."""
    batches = dataset.take(count).map(lambda example: example["targets"][0]).batch(4096)
    return [first for batch in batches.as_numpy_iterator() for first in batch.tolist()]


def texts(dataset, count=-1):
    return [BYTES.decode(example["targets"]) for example in read(dataset, count)]


def unpacked(rows, keys=("targets",)):
    """Returns the examples in packed rows, each as a tuple of its features."""
    found = []
    for row in rows:
        ids = [np.array(row[f"{key}_segment_ids"]) for key in keys]
        for segment in range(1, max(each.max() for each in ids) + 1):
            pairs = zip(keys, ids, strict=True)
            found.append(tuple(np.array(row[k])[own == segment].tolist() for k, own in pairs))
    return found


def rows_of(batches):
    return [
        dict(zip(batch, row, strict=True))
        for batch in batches
        for row in zip(*batch.values(), strict=True)
    ]
