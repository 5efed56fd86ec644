import pytest
import tensorflow as tf

import textmix
from textmix import batching


@pytest.fixture
def task():
    return textmix.Task(
        "t",
        textmix.InMemoryDataSource({"train": [{"text": t} for t in ["a", "ccc", "b", "ddd"]]}),
        {"text": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)},
        [textmix.preprocessors.tokenize],
    )


def test_blocks_inside_the_engine_are_not_batches(task):
    assert not batching.is_batched(task.get_dataset())
    assert not batching.is_batched(textmix.get_dataset(task).take(1))
    batches = textmix.get_dataset(task, sequence_length={"text": 4}, batch_size=2)
    assert batching.batch_size_of(batches) == batching.batch_size_of(batches.take(1)) == 2
    assert not batching.is_batched(batches.unbatch())


def test_a_tasks_examples_can_be_bucketed(task):
    examples = task.get_dataset(shuffle=False)
    batches = batching.bucketed_batch(examples, lambda e: tf.size(e["text"]), [2], 2)
    assert [batch["text"].numpy().tolist() for batch in batches] == [
        [[100], [101]],
        [[102] * 3, [103] * 3],
    ]


def test_a_tasks_examples_can_be_poisson_sampled(task):
    batch = next(iter(batching.poisson_batches(task.get_dataset(), 1, 5, seed=0)))
    assert sorted(batch.samples["text"].numpy().tolist()) == [
        [0, 0, 0],
        [100, 0, 0],
        [101, 0, 0],
        [102] * 3,
        [103] * 3,
    ]


def test_packing_batches_is_an_error():
    batches = tf.data.Dataset.from_tensors({"ids": [5, 1]}).batch(1)
    with pytest.raises(textmix.TextmixError, match="batched"):
        textmix.trim_and_pack_dataset(batches, {"ids": 4})
