import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import batch_size_of, bucketed_batch


def rows():
    return tf.data.Dataset.from_tensor_slices([1, 3, 2, 4, 1]).map(lambda n: tf.fill([n], n))


def test_members_of_a_batch_share_a_bucket():
    batches = bucketed_batch(rows(), tf.size, [3], 2, padding_values=-1)
    assert [batch.numpy().tolist() for batch in batches] == [
        [[1, -1], [2, 2]],
        [[3, 3, 3, -1], [4, 4, 4, 4]],
        [[1]],
    ]
    assert batch_size_of(batches) == 2


def test_without_padding_and_without_remainders():
    batches = bucketed_batch(rows(), tf.size, [2, 3, 4], 2, no_padding=True, drop_remainder=True)
    assert [batch.numpy().tolist() for batch in batches] == [[[1], [1]]]


def test_mistakes_are_refused():
    with pytest.raises(TextmixError, match="must increase"):
        bucketed_batch(rows(), tf.size, [4, 2], 2)
    with pytest.raises(TextmixError, match="already batched"):
        bucketed_batch(rows().padded_batch(2), tf.size, [2], 2)
