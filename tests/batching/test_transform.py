import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import transform_dataset


def run(size, map_fn=None, is_training=True, shuffle=False, take=-1, **options):
    batches = transform_dataset(
        tf.data.Dataset.range(size), map_fn, 2, is_training, shuffle, **options
    )
    return [batch.tolist() for batch in batches.take(take).as_numpy_iterator()]


def test_evaluation_neither_shuffles_nor_repeats_nor_drops():
    assert run(5, is_training=False, shuffle=True) == [[0, 1], [2, 3], [4]]


def test_the_map_gets_batches_unless_it_comes_first():
    options = {"repeat": False, "post_batch_map_fn": lambda x: x + 10}
    assert run(4, tf.rank, **options) == [11, 11]
    assert run(4, tf.rank, map_before_batch=True, **options) == [[10, 10], [10, 10]]


def test_steps_are_skipped_once():
    assert run(4, skip_steps=3, take=4) == [[2, 3], [0, 1], [2, 3], [0, 1]]


def test_each_epoch_is_a_new_seeded_permutation():
    batches = run(10, shuffle=True, seed=1, take=10)
    stream = [n for batch in batches for n in batch]
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]
    assert run(10, shuffle=True, seed=1, skip_steps=6, take=4) == batches[6:]


def test_negative_skips_are_refused():
    with pytest.raises(TextmixError, match="skip_steps"):
        run(4, skip_steps=-1)
